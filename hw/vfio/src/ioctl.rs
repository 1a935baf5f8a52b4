//! The VFIO system calls that we use, each behind a safe function.

use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

use bnxt_dma::{HostPages, Mapping, PAGE_SIZE};
use vfio_bindings::bindings::vfio::*;

use crate::EventFd;

/// Offsets from `VFIO_BASE`. A container and a device reuse some numbers.
mod request {
    pub const CHECK_EXTENSION: u32 = 1;
    pub const SET_IOMMU: u32 = 2;
    pub const GROUP_SET_CONTAINER: u32 = 4;
    pub const GROUP_GET_DEVICE_FD: u32 = 6;
    pub const DEVICE_GET_REGION_INFO: u32 = 8;
    pub const DEVICE_SET_IRQS: u32 = 10;
    pub const DEVICE_RESET: u32 = 11;
    pub const IOMMU_GET_INFO: u32 = 12;
    pub const IOMMU_MAP_DMA: u32 = 13;
    pub const IOMMU_UNMAP_DMA: u32 = 14;
}

/// # Safety
///
/// `argument` must be what `request` takes: a plain value, or the address of memory that stays
/// valid, and writable if the kernel answers in it, for the size that the request uses.
unsafe fn ioctl(file: &File, request: u32, argument: usize) -> io::Result<i32> {
    let number = (u32::from(VFIO_TYPE) << u8::BITS) | (VFIO_BASE + request);
    // SAFETY: the caller's promise.
    match unsafe { libc::ioctl(file.as_raw_fd(), number as libc::Ioctl, argument) } {
        ..0 => Err(io::Error::last_os_error()),
        result => Ok(result),
    }
}

fn address_of<T: ?Sized>(value: &mut T) -> usize {
    std::ptr::from_mut(value).expose_provenance()
}

pub fn has_type1_iommu(container: &File) -> io::Result<bool> {
    let kind = VFIO_TYPE1v2_IOMMU as usize;
    // SAFETY: the request takes a plain value.
    unsafe { ioctl(container, request::CHECK_EXTENSION, kind) }.map(|answer| answer > 0)
}

pub fn set_type1_iommu(container: &File) -> io::Result<()> {
    // SAFETY: the request takes a plain value.
    unsafe { ioctl(container, request::SET_IOMMU, VFIO_TYPE1v2_IOMMU as usize) }.map(drop)
}

pub fn join_container(group: &File, container: &File) -> io::Result<()> {
    let mut descriptor = container.as_raw_fd();
    // SAFETY: the request reads one descriptor.
    unsafe {
        ioctl(
            group,
            request::GROUP_SET_CONTAINER,
            address_of(&mut descriptor),
        )
    }
    .map(drop)
}

pub fn open_device(group: &File, name: &CStr) -> io::Result<File> {
    let name = name.as_ptr().expose_provenance();
    // SAFETY: the request reads a C string, and returns a new descriptor that nothing else owns.
    unsafe { ioctl(group, request::GROUP_GET_DEVICE_FD, name).map(|fd| File::from_raw_fd(fd)) }
}

pub fn region(device: &File, index: u32) -> io::Result<vfio_region_info> {
    let mut info = vfio_region_info {
        argsz: size_of::<vfio_region_info>() as u32,
        index,
        ..Default::default()
    };
    // SAFETY: the request writes at most `argsz` bytes.
    unsafe {
        ioctl(
            device,
            request::DEVICE_GET_REGION_INFO,
            address_of(&mut info),
        )
    }?;
    Ok(info)
}

pub fn reset(device: &File) -> io::Result<()> {
    // SAFETY: the request takes no argument.
    unsafe { ioctl(device, request::DEVICE_RESET, 0) }.map(drop)
}

pub fn eventfd() -> io::Result<OwnedFd> {
    // SAFETY: the call takes no pointer.
    match unsafe { libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK) } {
        ..0 => Err(io::Error::last_os_error()),
        // SAFETY: the descriptor is new, so nothing else owns it.
        descriptor => Ok(unsafe { OwnedFd::from_raw_fd(descriptor) }),
    }
}

/// Not by libc's `write`, in which `pthread_cancel` could end a C program's thread as it posts.
pub fn add_one(eventfd: &File) {
    let one = 1_u64.to_ne_bytes();
    // SAFETY: the buffer has that length.
    unsafe { libc::syscall(libc::SYS_write, eventfd.as_raw_fd(), &one, one.len()) };
}

/// Enables an MSI-X vector for each of `events`; none disables MSI-X.
pub fn set_msix(device: &File, events: &[EventFd]) -> io::Result<()> {
    let data = match events {
        [] => VFIO_IRQ_SET_DATA_NONE,
        _ => VFIO_IRQ_SET_DATA_EVENTFD,
    };
    // The words of a `vfio_irq_set`, and then a descriptor for each vector.
    let size = size_of::<vfio_irq_set>() + events.len() * size_of::<u32>();
    let (flags, first, count) = (data | VFIO_IRQ_SET_ACTION_TRIGGER, 0, events.len() as u32);
    let mut words = vec![size as u32, flags, VFIO_PCI_MSIX_IRQ_INDEX, first, count];
    words.extend(
        events
            .iter()
            .map(|event| event.as_fd().as_raw_fd().cast_unsigned()),
    );
    // SAFETY: the request reads `size` bytes, which `words` has.
    match unsafe { ioctl(device, request::DEVICE_SET_IRQS, address_of(&mut words[..])) }? {
        0 => Ok(()),
        // The kernel enables none then, and says how many it could have.
        free => Err(io::Error::other(format!("the host has only {free} free"))),
    }
}

/// Lets the container's devices read and write `memory`, whose pages the kernel pins.
pub fn map_dma(container: &File, iova: u64, memory: &Mapping) -> io::Result<()> {
    let address = memory.as_ptr().expose_provenance();
    // SAFETY: a `Mapping` may change at any time.
    unsafe { map(container, iova, address, memory.len(), true) }
}

/// As [`map_dma`], for the application's pages.
pub fn pin(container: &File, iova: u64, pages: &HostPages) -> io::Result<()> {
    let (address, len) = (pages.address(), pages.size());
    // SAFETY: whoever made writable `HostPages` has promised that they may change.
    unsafe { map(container, iova, address, len, pages.is_writable()) }
}

/// # Safety
///
/// If the memory is to be writable, it must be free to change under the program.
unsafe fn map(
    container: &File,
    iova: u64,
    address: usize,
    len: usize,
    is_writable: bool,
) -> io::Result<()> {
    let write = if is_writable {
        VFIO_DMA_MAP_FLAG_WRITE
    } else {
        0
    };
    let mut map = vfio_iommu_type1_dma_map {
        argsz: size_of::<vfio_iommu_type1_dma_map>() as u32,
        flags: VFIO_DMA_MAP_FLAG_READ | write,
        vaddr: address as u64,
        iova,
        size: len as u64,
    };
    // SAFETY: the request reads `argsz` bytes. The pin keeps the pages from being reused even
    // after they are unmapped.
    unsafe { ioctl(container, request::IOMMU_MAP_DMA, address_of(&mut map)) }.map(drop)
}

pub fn unmap_dma(container: &File, iova: u64, len: usize) -> io::Result<()> {
    let mut unmap = vfio_iommu_type1_dma_unmap {
        argsz: size_of::<vfio_iommu_type1_dma_unmap>() as u32,
        iova,
        size: len as u64,
        ..Default::default()
    };
    // SAFETY: the request writes at most `argsz` bytes.
    unsafe { ioctl(container, request::IOMMU_UNMAP_DMA, address_of(&mut unmap)) }.map(drop)
}

/// The addresses that the container can map; `None` before Linux 5.4.
pub fn iova_ranges(container: &File) -> io::Result<Option<Vec<RangeInclusive<u64>>>> {
    // Room for some 250 ranges; hosts have two or three.
    let mut info = [0u8; PAGE_SIZE];
    info[..size_of::<u32>()].copy_from_slice(&(PAGE_SIZE as u32).to_ne_bytes());
    // SAFETY: the request writes at most the size given in the first word.
    unsafe { ioctl(container, request::IOMMU_GET_INFO, address_of(&mut info)) }?;
    Ok(ranges_in(&info))
}

/// Finds the IOVA ranges in the capability chain of a `vfio_iommu_type1_info`.
fn ranges_in(info: &[u8]) -> Option<Vec<RangeInclusive<u64>>> {
    type Capability = vfio_iommu_type1_info_cap_iova_range;
    fn field<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
        bytes.get(at..)?.first_chunk().copied()
    }
    let word = |at| field(info, at).map(|bytes| u32::from_ne_bytes(bytes) as usize);
    let address = |at| field(info, at).map(u64::from_ne_bytes);

    let first = word(offset_of!(vfio_iommu_type1_info, cap_offset));
    let next =
        |&at: &usize| word(at + offset_of!(vfio_info_cap_header, next)).filter(|&next| next > at);
    let at = std::iter::successors(first.filter(|&at| at != 0), next).find(|&at| {
        let id = field(info, at).map(u16::from_ne_bytes);
        id == Some(VFIO_IOMMU_TYPE1_INFO_CAP_IOVA_RANGE as u16)
    })?;
    (0..word(at + offset_of!(Capability, nr_iovas))?)
        .map(|index| at + size_of::<Capability>() + index * size_of::<vfio_iova_range>())
        .map(|range| Some(address(range)?..=address(range + offset_of!(vfio_iova_range, end))?))
        .collect()
}

#[cfg(test)]
mod tests;
