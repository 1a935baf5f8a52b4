//! Mapped memory that a device may change at any time.
//!
//! No reference into it is ever formed here. Words move by atomic access and everything else by
//! a copy that may race, so a reader checks its own copy, which cannot change after the check.

use std::fs::File;
use std::io;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, Ordering};

use memmap2::{Advice, MmapOptions, MmapRaw};

use crate::{HostPages, racy};

/// Translates a device's addresses.
///
/// # Safety
///
/// Packets are lent as slices of the memory given to [`map`](Self::map). An implementation must
/// touch that memory only as the device would, where the driver has told it to, and must keep the
/// pages alive, by a pin or by the `Arc`, for as long as the device can reach them. It must
/// drop [`HostPages`] by the time that they are unmapped, or that its device is closed.
pub unsafe trait Iommu: Send + Sync {
    /// The addresses that may be mapped, in ascending order.
    fn ranges(&self) -> Vec<RangeInclusive<u64>>;

    /// Makes all of `memory` readable and writable at `iova`.
    fn map(&self, iova: u64, memory: &Arc<Mapping>) -> io::Result<()>;

    /// Makes `pages` readable at `iova`, and writable if they say so.
    fn pin(&self, iova: u64, pages: HostPages) -> io::Result<()>;

    /// Undoes one [`map`](Self::map) or [`pin`](Self::pin), unless that has been done. After a
    /// failure the device may still reach the pages.
    fn unmap(&self, iova: u64, len: usize) -> io::Result<()>;
}

/// An IOMMU with nothing behind it, for memory that no device will use.
#[derive(Debug)]
pub struct NoDevice(pub Vec<RangeInclusive<u64>>);

impl Default for NoDevice {
    fn default() -> Self {
        Self(vec![0..=u64::MAX])
    }
}

// SAFETY: it never touches or keeps the memory.
unsafe impl Iommu for NoDevice {
    fn ranges(&self) -> Vec<RangeInclusive<u64>> {
        self.0.clone()
    }

    fn map(&self, _iova: u64, _memory: &Arc<Mapping>) -> io::Result<()> {
        Ok(())
    }

    fn pin(&self, _iova: u64, pages: HostPages) -> io::Result<()> {
        pages.check()
    }

    fn unmap(&self, _iova: u64, _len: usize) -> io::Result<()> {
        Ok(())
    }
}

/// An owned, writable memory mapping.
///
/// Every accessor panics on a range outside the mapping or a misaligned word: callers check
/// offsets that come from outside first.
#[derive(Debug)]
pub struct Mapping(MmapRaw);

impl Mapping {
    /// Zeroed ordinary memory, backed when first touched.
    pub fn anonymous(len: usize) -> io::Result<Self> {
        Ok(Self(MmapOptions::new().len(len).map_anon()?.into()))
    }

    /// A shared mapping of part of `file`.
    pub fn of_file(file: &File, offset: u64, len: usize) -> io::Result<Self> {
        let map = MmapOptions::new().offset(offset).len(len).map_raw(file)?;
        Ok(Self(map))
    }

    /// Zeroed hugepages of `page_size` bytes, all present, and on `node` if one is given.
    pub(crate) fn huge(len: usize, page_size: usize, node: Option<u32>) -> io::Result<Self> {
        let page_bits = page_size.ilog2() as u8;
        let mut options = MmapOptions::new();
        let mapping = Self(options.len(len).huge(Some(page_bits)).map_anon()?.into());
        // After a fork, copy-on-write would move our side away from the pages that the device has.
        mapping.0.advise(Advice::DontFork)?;
        if let Some(node) = node {
            mapping.bind_to(node)?;
        }
        // A node that is short shows as an error here, rather than as SIGBUS on first touch.
        match mapping.0.advise(Advice::PopulateWrite) {
            // Before Linux 5.14 this advice is unknown; the IOMMU's pinning then finds a shortage.
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => Ok(mapping),
            Err(error) if error.raw_os_error() == Some(libc::EFAULT) => {
                Err(io::Error::from_raw_os_error(libc::ENOMEM))
            }
            result => result.map(|()| mapping),
        }
    }

    fn bind_to(&self, node: u32) -> io::Result<()> {
        let mut mask = vec![0u64; (node / u64::BITS) as usize + 1];
        mask[(node / u64::BITS) as usize] = 1 << (node % u64::BITS);
        // The kernel reads one bit fewer than it is told.
        let mask_bits = mask.len() * u64::BITS as usize + 1;
        let (address, len, mask) = (self.as_ptr(), self.len(), mask.as_ptr());
        // SAFETY: the range is our own mapping, and the kernel reads no more than the mask holds.
        let result = unsafe {
            libc::syscall(
                libc::SYS_mbind,
                address,
                len,
                libc::MPOL_BIND,
                mask,
                mask_bits,
                0,
            )
        };
        match (result, io::Error::last_os_error()) {
            (0, _) => Ok(()),
            // A kernel without NUMA support has only the one node.
            (_, error) if error.raw_os_error() == Some(libc::ENOSYS) => Ok(()),
            (_, error) => Err(error),
        }
    }

    /// The first byte.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.0.as_mut_ptr()
    }

    /// The size in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether the size is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    #[inline]
    fn range(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(
            offset <= self.len() && len <= self.len() - offset,
            "outside the mapping"
        );
        self.as_ptr().wrapping_add(offset)
    }

    /// Copies out of the mapping.
    #[inline]
    pub fn copy_out(&self, offset: usize, into: &mut [u8]) {
        let source = self.range(offset, into.len());
        // SAFETY: `range` checked the source.
        unsafe { racy::read(source, into) }
    }

    /// Copies into the mapping.
    #[inline]
    pub fn copy_in(&self, offset: usize, bytes: &[u8]) {
        let target = self.range(offset, bytes.len());
        // SAFETY: `range` checked the target, which is writable.
        unsafe { racy::write(target, bytes) }
    }

    /// Sets `len` bytes to `byte`.
    pub fn fill(&self, offset: usize, len: usize, byte: u8) {
        let target = self.range(offset, len);
        // SAFETY: `range` checked the target, which is writable.
        unsafe { racy::fill(target, byte, len) }
    }
}

macro_rules! word_access {
    ($($word:ty, $atomic:ty, $load:ident, $store:ident;)*) => {
        impl Mapping {$(
            /// Reads an aligned little-endian word in one access, before any later read.
            #[inline]
            pub fn $load(&self, offset: usize) -> $word {
                let word = self.range(offset, size_of::<$word>()).cast::<$atomic>();
                assert!(word.is_aligned(), "misaligned word");
                // SAFETY: in range and aligned, and an atomic may change under its reference.
                <$word>::from_le(unsafe { &*word }.load(Ordering::Acquire))
            }

            /// Writes an aligned little-endian word in one access, after every earlier write.
            #[inline]
            pub fn $store(&self, offset: usize, value: $word) {
                let word = self.range(offset, size_of::<$word>()).cast::<$atomic>();
                assert!(word.is_aligned(), "misaligned word");
                // SAFETY: in range and aligned, and an atomic may change under its reference.
                unsafe { &*word }.store(value.to_le(), Ordering::Release);
            }
        )*}
    };
}

word_access! {
    u8, AtomicU8, load_u8, store_u8;
    u32, AtomicU32, load_u32, store_u32;
    u64, AtomicU64, load_u64, store_u64;
}
