//! Answers the libc calls by which programs look for a device outside libibverbs.
//!
//! UCX skips a device that has no node in `/dev`, and takes a GID for RoCEv1 unless sysfs says
//! otherwise. libfabric offers connections only on a device that has an interface.
//!
//! These stand in for libc's functions throughout the program, in signal handlers and allocators
//! too. So a path that is not ours costs one comparison, and goes on by the call's `at` form.

use std::ffi::{CStr, c_void};
use std::fs::File;
use std::io::{Seek, Write};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::IntoRawFd;
use std::{mem, ptr};

use libc::{AT_FDCWD, c_char, c_int, ifaddrs, mode_t};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::socket::{SockaddrLike, SockaddrStorage};

use crate::call::{self, Result};
use crate::nic::{self, Device, Nic};
use crate::verbs::GIDS;

const NODES: &[u8] = b"/dev/infiniband/pmd";
/// A character device that anyone may read and write.
const STAND_IN_NODE: &CStr = c"/dev/null";
const SYSFS: &[u8] = b"/sys/class/infiniband/pmd";
const GID_TYPES: &str = "ports/1/gid_attrs/types/";
const PKEY: &str = "ports/1/pkeys/0";

unsafe extern "C-unwind" {
    /// Declared here because `pthread_cancel` unwinds out of it.
    fn openat(folder: c_int, path: *const c_char, flags: c_int, ...) -> c_int;
}

/// What follows the device's name and a slash, if `path` is `prefix` and a device's number.
///
/// # Safety
///
/// `path` must be null, or a C string that lives for `'a`.
unsafe fn below_device<'a>(path: *const c_char, prefix: &[u8]) -> Option<&'a str> {
    // SAFETY: the caller's promise.
    let path = (!path.is_null()).then(|| unsafe { CStr::from_ptr(path) })?;
    let rest = str::from_utf8(path.to_bytes().strip_prefix(prefix)?).ok()?;
    let (number, rest) = rest.split_once('/').unwrap_or((rest, ""));
    (number.parse::<usize>().ok()? < nic::devices().ok()?.len()).then_some(rest)
}

/// # Safety
///
/// `path` must be null, or a C string.
unsafe fn node_or(path: *const c_char) -> *const c_char {
    // SAFETY: the caller's promise.
    match unsafe { below_device(path, NODES) } {
        Some("") => STAND_IN_NODE.as_ptr(),
        _ => path,
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn stat(path: *const c_char, status: *mut libc::stat) -> c_int {
    // SAFETY: the call's contract.
    unsafe { libc::fstatat(AT_FDCWD, node_or(path), status, 0) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn stat64(path: *const c_char, status: *mut libc::stat64) -> c_int {
    // SAFETY: the call's contract.
    unsafe { libc::fstatat64(AT_FDCWD, node_or(path), status, 0) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn access(path: *const c_char, mode: c_int) -> c_int {
    // SAFETY: the call's contract. glibc's `faccessat` uses a newer call, which sandboxes refuse.
    unsafe { libc::syscall(libc::SYS_faccessat, AT_FDCWD, node_or(path), mode) as c_int }
}

/// What a file in a device's folder holds.
fn sysfs_text(file: &str) -> Option<&'static str> {
    match file.strip_prefix(GID_TYPES).map(str::parse) {
        Some(Ok(..GIDS)) => Some("RoCE v2\n"),
        _ => (file == PKEY).then_some("0xffff\n"),
    }
}

fn file_of(text: &str) -> Result<c_int> {
    let mut file = File::from(memfd_create(c"pmd-sysfs", MFdFlags::MFD_CLOEXEC)?);
    file.write_all(text.as_bytes())?;
    file.rewind()?;
    Ok(file.into_raw_fd())
}

/// In C the mode is optional. It then has some value, which libc does not look at.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn open(path: *const c_char, flags: c_int, mode: mode_t) -> c_int {
    // SAFETY: the call's contract.
    match unsafe { below_device(path, SYSFS) }.and_then(sysfs_text) {
        Some(text) => call::or("open", -1, || file_of(text)),
        // SAFETY: the call's contract.
        None => unsafe { openat(AT_FDCWD, path, flags, mode) },
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn open64(path: *const c_char, flags: c_int, mode: mode_t) -> c_int {
    // SAFETY: the call's contract, which on a 64-bit machine is that of `open`.
    unsafe { open(path, flags, mode) }
}

/// An entry of `getifaddrs`, with what it points to.
#[repr(C)]
struct Interface {
    entry: ifaddrs,
    address: SockaddrStorage,
    netmask: SockaddrStorage,
}

impl Interface {
    /// `freeifaddrs` knows it by its name, which is the device's own string.
    fn leak(device: &Device, nic: &Nic) -> *mut ifaddrs {
        let socket = |address: IpAddr| SocketAddr::new(address, 0).into();
        let interface = Box::leak(Box::new(Self {
            // SAFETY: it has only numbers and pointers.
            entry: unsafe { mem::zeroed() },
            address: socket(nic.ip.addr()),
            netmask: socket(nic.ip.netmask()),
        }));
        interface.entry.ifa_name = device.c_name();
        interface.entry.ifa_flags = (libc::IFF_UP | libc::IFF_RUNNING).cast_unsigned();
        interface.entry.ifa_addr = interface.address.as_ptr().cast_mut();
        interface.entry.ifa_netmask = interface.netmask.as_ptr().cast_mut();
        ptr::from_mut(interface).cast()
    }
}

/// libc's function of that name.
///
/// # Safety
///
/// `F` must be the type of a pointer to it.
unsafe fn next<F>(name: &CStr) -> F {
    // SAFETY: the caller's promise; and libc comes after this library, which depends on it.
    unsafe { mem::transmute_copy::<*mut c_void, F>(&libc::dlsym(libc::RTLD_NEXT, name.as_ptr())) }
}

/// Adds the devices that this process has opened. They come last, since the kernel does not have
/// their addresses, and programs take the first interface for their sockets.
#[unsafe(no_mangle)]
unsafe extern "C" fn getifaddrs(list: *mut *mut ifaddrs) -> c_int {
    // SAFETY: the call's contract; and each link is in the list that libc has just made.
    call::uncancelled(|| unsafe {
        let status = next::<unsafe extern "C" fn(*mut *mut ifaddrs) -> c_int>(c"getifaddrs")(list);
        if status != 0 {
            return status;
        }
        let mut link = list;
        for device in nic::listed() {
            let Some(nic) = device.opened() else { continue };
            while !(*link).is_null() {
                link = &raw mut (**link).ifa_next;
            }
            *link = Interface::leak(device, &nic);
        }
        0
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn freeifaddrs(mut list: *mut ifaddrs) {
    // SAFETY: the call's contract; and only `Interface::leak` makes an entry with such a name.
    unsafe {
        let mut link = &raw mut list;
        while let Some(&ifaddrs {
            ifa_name, ifa_next, ..
        }) = (*link).as_ref()
        {
            if nic::listed().iter().any(|ours| ours.c_name() == ifa_name) {
                drop(Box::from_raw(link.replace(ifa_next).cast::<Interface>()));
            } else {
                link = &raw mut (**link).ifa_next;
            }
        }
        next::<unsafe extern "C" fn(*mut ifaddrs)>(c"freeifaddrs")(list);
    }
}
