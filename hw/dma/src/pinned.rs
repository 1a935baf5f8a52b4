//! Memory of the application's, mapped for a device.

use std::io::{self, Write};
use std::process;
use std::sync::{Arc, Weak};

use crate::space::Shared;
use crate::{DmaSpace, Error, HostPages, PAGE_SIZE, SpaceId};

/// What a device may do with pinned memory. The IOMMU enforces it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceAccess {
    /// Only read it.
    Read,
    /// Read and write it.
    ReadWrite,
}

/// A range of the application's memory that a device can reach, contiguous at [`iova`](Self::iova).
///
/// Dropping it cuts the device off and unpins the pages, but keeps the IOVAs out of use, because
/// the device may still aim at them. Call [`release`](Self::release) once it no longer does.
///
/// If the device may still aim at them and the IOMMU will not cut it off, dropping it aborts the
/// process: nothing else keeps the device out of memory that is about to be used again.
#[derive(Debug)]
pub struct Pinned {
    space: Weak<Shared>,
    pub(crate) space_id: SpaceId,
    iova: u64,
    len: usize,
    access: DeviceAccess,
    is_released: bool,
}

impl DmaSpace {
    /// Pins the pages that `len` bytes at `start` touch, and maps them for the device. The range
    /// may have any alignment, overlap others, and be unmapped by the program at any time.
    ///
    /// Its IOVA agrees with `start` up to [`Self::MAX_ALIGN`], so it can be listed in hugepages.
    ///
    /// # Safety
    ///
    /// With [`DeviceAccess::ReadWrite`], whatever is mapped at the bytes that the device is told to
    /// write must be free to change under the program, until the result is dropped.
    pub unsafe fn pin(
        &self,
        start: *const u8,
        len: usize,
        access: DeviceAccess,
    ) -> Result<Pinned, Error> {
        self.pin_pages(start, len, access, false)
    }

    /// As [`pin`](Self::pin) for reading and writing, but a software NIC copies faster.
    ///
    /// # Safety
    ///
    /// As for [`pin`](Self::pin); and the range must stay mapped and writable until the result is
    /// dropped.
    pub unsafe fn pin_lasting(&self, start: *mut u8, len: usize) -> Result<Pinned, Error> {
        self.pin_pages(start, len, DeviceAccess::ReadWrite, true)
    }

    fn pin_pages(
        &self,
        start: *const u8,
        len: usize,
        access: DeviceAccess,
        is_lasting: bool,
    ) -> Result<Pinned, Error> {
        let (address, offset) = (start.addr(), start.addr() % PAGE_SIZE);
        let end = (address.checked_add(len))
            .and_then(|end| end.checked_next_multiple_of(PAGE_SIZE))
            .filter(|_| len > 0)
            .ok_or(Error::Range { address, len })?;
        let pages = HostPages {
            start: start.wrapping_sub(offset).cast_mut(),
            len: end - (address - offset),
            access,
            is_lasting,
        };
        Ok(Pinned {
            iova: self.0.pin(pages)? + offset as u64,
            space_id: self.id(),
            space: Arc::downgrade(&self.0),
            len,
            access,
            is_released: false,
        })
    }
}

impl Pinned {
    /// The device's address of the first byte.
    pub fn iova(&self) -> u64 {
        self.iova
    }

    /// The size that was asked for.
    pub fn size(&self) -> usize {
        self.len
    }

    /// What the device may do.
    pub fn access(&self) -> DeviceAccess {
        self.access
    }

    /// Unmaps it, and lets its IOVAs be used again.
    pub fn release(mut self) {
        self.is_released = true;
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // A space outlives its device's DMA, and unmaps everything when it goes.
        let Some(space) = self.space.upgrade() else {
            return;
        };
        let offset = self.iova as usize % PAGE_SIZE;
        let len = (offset + self.len).next_multiple_of(PAGE_SIZE);
        if let Err(reason) = space.unpin(self.iova - offset as u64, len, self.is_released)
            && !self.is_released
        {
            let _ = writeln!(
                io::stderr(),
                "taking {len} bytes of registered memory from the card: firmware has not let go of \
                 them, and the IOMMU will not unmap them: {reason}. The process ends, so that the \
                 card cannot corrupt it. Allow it the ioctl VFIO_IOMMU_UNMAP_DMA"
            );
            process::abort();
        }
    }
}
