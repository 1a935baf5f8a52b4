//! Objects that a program holds by a pointer to their public head.

use std::cell::UnsafeCell;
use std::mem::{self, ManuallyDrop};
use std::sync::{Arc, Weak};

use crate::call::{Result, ensure, fail};

/// The C struct at the start of an object. The program may read and write it, so it is reached
/// only through a pointer, and nothing that safety rests on is read back from it.
#[repr(transparent)]
pub(crate) struct Head<T>(UnsafeCell<T>);

// SAFETY: it gives out only raw pointers, whose users answer for their accesses.
unsafe impl<T> Send for Head<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Head<T> {}

impl<T> Head<T> {
    pub(crate) fn new(head: T) -> Self {
        Self(UnsafeCell::new(head))
    }

    pub(crate) fn get(&self) -> *mut T {
        self.0.get()
    }
}

/// An object that lives in an `Arc`.
///
/// # Safety
///
/// It must have a `Raw` at `OFFSET`.
pub(crate) unsafe trait Object: Sized {
    /// The C struct that the program points to.
    type Raw;
    const OFFSET: usize = 0;

    /// What the program knows it by.
    fn raw(&self) -> *mut Self::Raw {
        (&raw const *self)
            .wrapping_byte_add(Self::OFFSET)
            .cast_mut()
            .cast()
    }

    /// For the data path, where the header has already followed the pointer.
    ///
    /// # Safety
    ///
    /// `raw` must be that of an object that lives for `'a`.
    #[inline(always)]
    unsafe fn at<'a>(raw: *mut Self::Raw) -> &'a Self {
        // SAFETY: the caller's promise.
        unsafe { &*raw.byte_sub(Self::OFFSET).cast() }
    }

    /// Keeps its memory for good, but not its value, since the program still points to it.
    fn abandon(self: &Arc<Self>) {
        mem::forget(Arc::downgrade(self));
    }

    /// The object that the argument called `name` points to; none if it has been abandoned, and
    /// EINVAL if the pointer is null.
    ///
    /// # Safety
    ///
    /// `raw` must be null, or that of a live or an abandoned object.
    unsafe fn remains(name: &str, raw: *mut Self::Raw) -> Result<Option<Arc<Self>>> {
        ensure!(!raw.is_null(), EINVAL, "{name} is NULL");
        let object = raw.wrapping_byte_sub(Self::OFFSET).cast_const().cast();
        // SAFETY: the caller's promise, by which an `Arc` or a `Weak` keeps the allocation. No
        // count is given up.
        Ok(ManuallyDrop::new(unsafe { Weak::from_raw(object) }).upgrade())
    }

    /// As [`remains`](Self::remains), for a call that needs it alive.
    ///
    /// # Safety
    ///
    /// As for that.
    unsafe fn shared(name: &str, raw: *mut Self::Raw) -> Result<Arc<Self>> {
        // SAFETY: the caller's promise.
        match unsafe { Self::remains(name, raw) }? {
            Some(object) => Ok(object),
            None => fail!(EINVAL, "{name} was destroyed when its context was closed"),
        }
    }

    /// As [`shared`](Self::shared), for an argument that may be null.
    ///
    /// # Safety
    ///
    /// As for that.
    unsafe fn optional(raw: *mut Self::Raw) -> Option<Arc<Self>> {
        // SAFETY: the caller's promise.
        (!raw.is_null()).then(|| unsafe { Self::shared("", raw) }.ok())?
    }
}
