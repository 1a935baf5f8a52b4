//! Pages of the application's, as an IOMMU is given them.

use std::{fs, io, ptr};

use crate::{DeviceAccess, PAGE_SIZE, racy};

/// Whole pages that the driver did not allocate. The program may unmap them at any time.
///
/// A card goes on using the pinned pages then. A device in this process cannot pin, so it lets the
/// kernel make each copy: where the pages are gone, it reads zeros and its writes are lost.
#[derive(Debug)]
pub struct HostPages {
    pub(crate) start: *mut u8,
    pub(crate) len: usize,
    pub(crate) access: DeviceAccess,
    /// They stay mapped, so they can be copied without the kernel.
    pub(crate) is_lasting: bool,
}

// SAFETY: every access is atomic or the kernel's, so any thread may make it.
unsafe impl Send for HostPages {}

/// `process_vm_readv` or `process_vm_writev`.
type Transfer = unsafe extern "C" fn(
    libc::pid_t,
    *const libc::iovec,
    libc::c_ulong,
    *const libc::iovec,
    libc::c_ulong,
    libc::c_ulong,
) -> isize;

impl HostPages {
    /// The host's address of the first page.
    pub fn address(&self) -> usize {
        self.start.expose_provenance()
    }

    /// The size in bytes.
    pub fn size(&self) -> usize {
        self.len
    }

    /// Whether the device may write to them.
    pub fn is_writable(&self) -> bool {
        self.access == DeviceAccess::ReadWrite
    }

    /// Refuses what the kernel would not pin, and a sandbox that forbids the kernel's copies.
    pub fn check(&self) -> io::Result<()> {
        if self.is_lasting {
            return Ok(());
        }
        if let Some(obstacle) = self.obstacle() {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, obstacle));
        }
        // SAFETY: the kernel writes one byte, to a local.
        let probed = unsafe { transfer(libc::process_vm_readv, [0].as_mut_ptr(), self.start, [1]) };
        probed.map(drop).map_err(|reason| {
            let problem = format!(
                "the software NIC cannot read it with process_vm_readv: {reason}. Register \
                 ordinary memory, and allow that system call in the sandbox"
            );
            io::Error::new(reason.kind(), problem)
        })
    }

    /// What in the process's memory map keeps these pages from being pinned, with the remedy.
    pub fn obstacle(&self) -> Option<String> {
        let maps = fs::read("/proc/thread-self/maps").ok()?;
        let (mut next, end) = (self.start.addr(), self.start.addr() + self.len);
        for line in String::from_utf8_lossy(&maps).lines() {
            let mut fields = line.split(['-', ' ']);
            let mut address = || usize::from_str_radix(fields.next()?, 16).ok();
            let (from, to) = (address()?, address()?);
            let rights = line.split(' ').nth(1)?;
            if to <= next {
                continue;
            } else if from > next {
                break;
            } else if self.is_writable() && !rights.contains('w') {
                return Some(format!(
                    "the memory at {next:#x} is not writable. Register it without write access"
                ));
            } else if !rights.contains(['r', 'w']) {
                return Some(format!(
                    "the memory at {next:#x} is not readable. Leave guard pages out of the range"
                ));
            } else if to >= end {
                return None;
            }
            next = to;
        }
        Some(format!(
            "nothing is mapped at {next:#x}. Check the address and the length"
        ))
    }

    fn range(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(
            offset <= self.len && len <= self.len - offset,
            "outside the pages"
        );
        self.start.wrapping_add(offset)
    }

    /// Reads as the device. Panics on a range outside the pages.
    pub fn read(&self, offset: usize, into: &mut [u8]) {
        let (source, len) = (self.range(offset, into.len()), into.len());
        if self.is_lasting {
            // SAFETY: the range is inside pages that stay mapped for as long as `self` lives.
            return unsafe { racy::read(source, into) };
        }
        into.fill(0);
        // SAFETY: the kernel writes only to `into`.
        unsafe { transfer_present(libc::process_vm_readv, into.as_mut_ptr(), source, [len]) }
    }

    /// Writes as the device, the last word and bytes last. Panics on a range outside the pages, or
    /// if they are not writable.
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        assert!(self.is_writable(), "the pages are read-only");
        let target = self.range(offset, bytes.len());
        if self.is_lasting {
            // SAFETY: the range is inside pages that stay mapped for as long as `self` lives.
            return unsafe { racy::write_tail_last(target, bytes) };
        }
        let (body, word, odd) = racy::split_tail(target.addr(), bytes);
        let last = odd.len().min(1);
        let word_len = word.map_or(0, |word| word.len());
        let parts = [body.len(), word_len, odd.len() - last, last];
        let source = bytes.as_ptr().cast_mut();
        // SAFETY: the kernel only reads `bytes`, and whoever pinned the pages allows this write.
        unsafe { transfer_present(libc::process_vm_writev, source, target, parts) }
    }
}

/// Has the kernel copy consecutive `parts`, in order, and returns how many bytes it could.
///
/// # Safety
///
/// `local` must be valid for the sum of `parts`, and the side that `call` writes free to change.
unsafe fn transfer<const N: usize>(
    call: Transfer,
    local: *mut u8,
    pinned: *mut u8,
    parts: [usize; N],
) -> io::Result<usize> {
    let vector = |start: *mut u8, iov_len| libc::iovec {
        iov_base: start.cast(),
        iov_len,
    };
    let mut total = 0;
    let remote = parts.map(|len| {
        total += len;
        vector(pinned.wrapping_add(total - len), len)
    });
    let local = vector(local, total);
    // SAFETY: the caller's promise. The thread's id serves even once the main thread has ended.
    let done = unsafe {
        let (local, remote) = (ptr::from_ref(&local), remote.as_ptr());
        call(libc::gettid(), local, 1, remote, N as libc::c_ulong, 0)
    };
    usize::try_from(done).map_err(|_| io::Error::last_os_error())
}

/// As [`transfer`], but goes on after each page that is gone.
///
/// # Safety
///
/// As for [`transfer`].
unsafe fn transfer_present<const N: usize>(
    call: Transfer,
    local: *mut u8,
    pinned: *mut u8,
    parts: [usize; N],
) {
    let len: usize = parts.iter().sum();
    // SAFETY: the caller's promise.
    let mut done = unsafe { transfer(call, local, pinned, parts) }.unwrap_or(0);
    while done < len {
        let (local, pinned) = (local.wrapping_add(done), pinned.wrapping_add(done));
        let part = (PAGE_SIZE - pinned.addr() % PAGE_SIZE).min(len - done);
        // SAFETY: this is a part of the same ranges.
        let _ = unsafe { transfer(call, local, pinned, [part]) };
        done += part;
    }
}
