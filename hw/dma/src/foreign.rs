//! Memory that the application has handed over, kept alive for as long as a device can reach it.

use std::any::Any;
use std::fmt;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::slice;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::{DeviceAccess, DmaSpace, Error, Pinned, racy};

/// A box whose contents are borrowed for as long as it lives. As a raw pointer it can be moved
/// without claiming them.
struct Owner(NonNull<dyn Any + Send>);

impl Owner {
    fn new<M: Send + 'static>(memory: M) -> (Self, NonNull<M>) {
        let memory = NonNull::from(Box::leak(Box::new(memory)));
        (Self(memory), memory)
    }

    fn into_box(self) -> Box<dyn Any + Send> {
        // SAFETY: the pointer came from a box, and is used no more.
        unsafe { Box::from_raw(ManuallyDrop::new(self).0.as_ptr()) }
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        // SAFETY: as in `into_box`.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

/// The application's memory, pinned. Like a [`DmaBuf`](crate::DmaBuf) it is copied into and out of.
///
/// Dropping it cuts the device off before its owner is dropped, and forgetting it leaks both.
/// Every accessor panics on a range outside it, a misaligned word, or a write to shared memory.
pub struct ForeignBuf {
    /// First, so that it is dropped before the owner.
    pinned: Pinned,
    start: *mut u8,
    owner: Owner,
}

// SAFETY: the owner may change threads, and the bytes are only reached by accesses that may race.
unsafe impl Send for ForeignBuf {}
// SAFETY: a shared reference never reaches the owner.
unsafe impl Sync for ForeignBuf {}
impl std::panic::UnwindSafe for ForeignBuf {}
impl std::panic::RefUnwindSafe for ForeignBuf {}

impl ForeignBuf {
    /// Takes `memory`, for the device to read and write. A failure gives it back.
    pub fn owned<M>(space: &DmaSpace, memory: M) -> Result<Self, (Error, M)>
    where
        M: AsMut<[u8]> + Send + 'static,
    {
        let (owner, mut memory) = Owner::new(memory);
        // SAFETY: nothing else has the box. It stays where it is, untouched, until the pin is gone,
        // so this one exclusive borrow lasts until then.
        let pinned = unsafe {
            let bytes: *mut [u8] = memory.as_mut().as_mut();
            (space.pin_lasting(bytes.cast(), bytes.len())).map(|pinned| (pinned, bytes.cast()))
        };
        match pinned {
            Ok((pinned, start)) => Ok(Self {
                pinned,
                start,
                owner,
            }),
            Err(error) => Err((error, unbox(owner.into_box()))),
        }
    }

    /// Shares `memory` with the device, which can only read it.
    pub fn shared<M>(space: &DmaSpace, memory: Arc<M>) -> Result<Self, Error>
    where
        M: AsRef<[u8]> + Send + Sync + ?Sized + 'static,
    {
        let bytes: *const [u8] = M::as_ref(&memory);
        // SAFETY: the device cannot write. The `Arc` keeps the borrow valid: while there is this
        // one, no other can reach its contents mutably.
        let pinned = unsafe { space.pin(bytes.cast(), bytes.len(), DeviceAccess::Read) }?;
        Ok(Self {
            pinned,
            start: bytes.cast_mut().cast(),
            owner: Owner::new(memory).0,
        })
    }

    /// `len` bytes at `start`, for the device to read and write.
    ///
    /// # Safety
    ///
    /// They must be initialised, and stay writable and free to change until the result is dropped.
    /// If it is made a [`Pool`](crate::Pool), nothing else may access them.
    pub unsafe fn raw(space: &DmaSpace, start: *mut u8, len: usize) -> Result<Self, Error> {
        Ok(Self {
            // SAFETY: the caller's promise.
            pinned: unsafe { space.pin_lasting(start, len) }?,
            start,
            owner: Owner::new(()).0,
        })
    }

    /// Where the device finds it.
    pub fn pinned(&self) -> &Pinned {
        &self.pinned
    }

    /// Whether it is not shared memory.
    pub fn is_writable(&self) -> bool {
        self.pinned.access() == DeviceAccess::ReadWrite
    }

    /// Cuts the device off. `frees_iovas` is as for [`Pinned::release`].
    pub fn unpin(self, frees_iovas: bool) -> Unpinned {
        if frees_iovas {
            self.pinned.release();
        } else {
            drop(self.pinned);
        }
        Unpinned(self.owner.into_box())
    }

    /// The host's address of the first byte.
    pub fn as_ptr(&self) -> *mut u8 {
        self.start
    }

    fn range(&self, offset: usize, len: usize) -> *mut u8 {
        let size = self.pinned.size();
        assert!(offset <= size && len <= size - offset, "outside the memory");
        self.start.wrapping_add(offset)
    }

    fn word(&self, offset: usize) -> *mut u64 {
        let word = self.range(offset, size_of::<u64>()).cast::<u64>();
        assert!(word.is_aligned(), "misaligned word");
        word
    }

    /// Copies bytes out.
    pub fn copy_out(&self, offset: usize, into: &mut [u8]) {
        let from = self.range(offset, into.len());
        if self.is_writable() {
            // SAFETY: `range` checked the source.
            unsafe { racy::read(from, into) }
        } else {
            // SAFETY: it is part of the slice that `shared` borrowed, which nothing writes.
            into.copy_from_slice(unsafe { slice::from_raw_parts(from, into.len()) });
        }
    }

    /// Copies bytes in.
    pub fn copy_in(&self, offset: usize, bytes: &[u8]) {
        assert!(self.is_writable(), "the memory is shared");
        // SAFETY: `range` checked the target, which is writable.
        unsafe { racy::write(self.range(offset, bytes.len()), bytes) }
    }

    /// As [`Mapping::load_u64`](crate::Mapping::load_u64).
    pub fn load_u64(&self, offset: usize) -> u64 {
        let word = self.word(offset);
        u64::from_le(if self.is_writable() {
            // SAFETY: in range and aligned, and an atomic may change under its reference.
            unsafe { AtomicU64::from_ptr(word) }.load(Ordering::Acquire)
        } else {
            // SAFETY: in range and aligned, and nothing writes shared memory.
            unsafe { word.read() }
        })
    }

    /// As [`Mapping::store_u64`](crate::Mapping::store_u64).
    pub fn store_u64(&self, offset: usize, value: u64) {
        assert!(self.is_writable(), "the memory is shared");
        // SAFETY: in range, aligned and writable.
        unsafe { AtomicU64::from_ptr(self.word(offset)) }.store(value.to_le(), Ordering::Release);
    }
}

impl fmt::Debug for ForeignBuf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ForeignBuf({:?})", self.pinned)
    }
}

/// What a [`ForeignBuf`] held, out of the device's reach.
#[derive(Debug)]
pub struct Unpinned(Box<dyn Any + Send>);

impl Unpinned {
    /// Panics unless [`ForeignBuf::owned`] was given an `M`.
    pub fn into_inner<M: 'static>(self) -> M {
        unbox(self.0)
    }
}

fn unbox<M: 'static>(owner: Box<dyn Any + Send>) -> M {
    *owner.downcast().expect("the type that was handed over")
}
