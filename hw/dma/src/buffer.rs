//! A piece of DMA memory for a ring, a table or a command.

use std::fmt;
use std::sync::{Arc, Weak};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::Mapping;
use crate::space::Shared;

/// DMA memory that is copied into and out of, never borrowed.
///
/// Dropping it keeps the memory out of use until its space goes, because the device may still
/// write there. Call [`release`](Self::release) once the device has confirmed that it will not.
///
/// Every accessor panics on a range outside the buffer or a misaligned word.
pub struct DmaBuf {
    pub(crate) memory: Arc<Mapping>,
    pub(crate) space: Weak<Shared>,
    pub(crate) offset: usize,
    pub(crate) len: usize,
    /// How much of its region it occupies.
    pub(crate) taken: usize,
    pub(crate) iova: u64,
}

impl DmaBuf {
    /// The device's address of the first byte.
    #[inline]
    pub fn iova(&self) -> u64 {
        self.iova
    }

    /// The size that was asked for.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the size is zero.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The host's address of the first byte, valid while the buffer lives.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.memory.as_ptr().wrapping_add(self.offset)
    }

    /// Lets the memory be allocated again.
    pub fn release(self) {
        if let Some(space) = self.space.upgrade() {
            space.give_back(&self);
        }
    }

    #[inline]
    fn locate(&self, offset: usize, len: usize) -> usize {
        assert!(
            offset <= self.len && len <= self.len - offset,
            "outside the buffer"
        );
        self.offset + offset
    }

    /// Copies a value out.
    #[inline]
    pub fn read<T: FromBytes + IntoBytes>(&self, offset: usize) -> T {
        let mut value = T::new_zeroed();
        self.copy_out(offset, value.as_mut_bytes());
        value
    }

    /// Copies a value in.
    #[inline]
    pub fn write<T: IntoBytes + Immutable + ?Sized>(&self, offset: usize, value: &T) {
        self.copy_in(offset, value.as_bytes());
    }

    /// Copies bytes out.
    #[inline]
    pub fn copy_out(&self, offset: usize, into: &mut [u8]) {
        self.memory.copy_out(self.locate(offset, into.len()), into);
    }

    /// Copies bytes in.
    #[inline]
    pub fn copy_in(&self, offset: usize, bytes: &[u8]) {
        self.memory.copy_in(self.locate(offset, bytes.len()), bytes);
    }

    /// Sets `len` bytes to `byte`.
    pub fn fill(&self, offset: usize, len: usize, byte: u8) {
        self.memory.fill(self.locate(offset, len), len, byte);
    }
}

macro_rules! word_access {
    ($($word:ty, $load:ident, $store:ident;)*) => {
        impl DmaBuf {$(
            #[doc = concat!("As [`Mapping::", stringify!($load), "`].")]
            #[inline]
            pub fn $load(&self, offset: usize) -> $word {
                self.memory.$load(self.locate(offset, size_of::<$word>()))
            }

            #[doc = concat!("As [`Mapping::", stringify!($store), "`].")]
            #[inline]
            pub fn $store(&self, offset: usize, value: $word) {
                self.memory.$store(self.locate(offset, size_of::<$word>()), value);
            }
        )*}
    };
}

word_access! {
    u8, load_u8, store_u8;
    u32, load_u32, store_u32;
    u64, load_u64, store_u64;
}

impl fmt::Debug for DmaBuf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DmaBuf({:#x}, {} bytes)", self.iova, self.len)
    }
}
