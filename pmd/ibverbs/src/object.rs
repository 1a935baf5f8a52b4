//! Objects that a program holds by a pointer to their public head.

use std::cell::UnsafeCell;
use std::sync::Arc;

use crate::call::{Result, ensure};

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

    /// The object that the argument called `name` points to, or EINVAL if it is null.
    ///
    /// # Safety
    ///
    /// `raw` must be null, or that of a live object.
    unsafe fn shared(name: &str, raw: *mut Self::Raw) -> Result<Arc<Self>> {
        ensure!(!raw.is_null(), EINVAL, "{name} is NULL");
        let object = raw.wrapping_byte_sub(Self::OFFSET).cast_const().cast();
        // SAFETY: the caller's promise, and every such object lives in an `Arc`.
        unsafe {
            Arc::<Self>::increment_strong_count(object);
            Ok(Arc::from_raw(object))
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
