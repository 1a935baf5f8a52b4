//! Socket addresses, between C and Rust.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use libc::{c_int, sockaddr, sockaddr_storage};
use nix::sys::socket::{SockaddrIn, SockaddrIn6, SockaddrLike, SockaddrStorage};

use super::abi::ibv_gid;
use crate::call::{Result, ensure, fail};

/// Whether it is 127.0.0.1 or ::1. The rest of 127.0.0.0/8 holds the default wire's addresses.
pub(super) fn is_localhost(ip: IpAddr) -> bool {
    ip == Ipv4Addr::LOCALHOST || ip == Ipv6Addr::LOCALHOST
}

/// Whether it leaves the choice of a device open.
pub(super) fn is_wildcard(ip: IpAddr) -> bool {
    ip.is_unspecified() || is_localhost(ip)
}

/// The address of that family which names no device and no port.
pub(super) fn any_like(ip: IpAddr) -> SocketAddr {
    match ip {
        IpAddr::V4(_) => (Ipv4Addr::UNSPECIFIED, 0).into(),
        IpAddr::V6(_) => (Ipv6Addr::UNSPECIFIED, 0).into(),
    }
}

pub(super) fn gid(ip: IpAddr) -> ibv_gid {
    ibv_gid {
        raw: bnxt_ibcm::mad::gid(ip),
    }
}

/// The argument called `name`, unless it is null or AF_UNSPEC.
///
/// # Safety
///
/// It must be null, or as long as its family needs.
pub(super) unsafe fn optional(name: &str, raw: *const sockaddr) -> Result<Option<SocketAddr>> {
    if raw.is_null() {
        return Ok(None);
    }
    // SAFETY: the caller's promise.
    let address: Option<SocketAddr> = unsafe {
        match c_int::from((*raw).sa_family) {
            libc::AF_UNSPEC => None,
            libc::AF_INET => SockaddrIn::from_raw(raw, None).map(Into::into),
            libc::AF_INET6 => SockaddrIn6::from_raw(raw, None).map(Into::into),
            other => {
                return fail!(
                    EAFNOSUPPORT,
                    "{name} has family {other}; use AF_INET or AF_INET6"
                );
            }
        }
    };
    Ok(address.map(|address| (address.ip().to_canonical(), address.port()).into()))
}

/// As [`optional`], for an argument that must be there.
///
/// # Safety
///
/// As for that.
pub(super) unsafe fn required(name: &str, raw: *const sockaddr) -> Result<SocketAddr> {
    ensure!(!raw.is_null(), EINVAL, "{name} is NULL");
    // SAFETY: the caller's promise.
    unsafe { optional(name, raw) }?.map_or_else(
        || fail!(EINVAL, "{name} has no family; use AF_INET or AF_INET6"),
        Ok,
    )
}

/// All zeros for none.
pub(super) fn stored(address: Option<SocketAddr>) -> sockaddr_storage {
    // SAFETY: it is plain bytes, and has room for any address.
    unsafe {
        let mut storage: sockaddr_storage = std::mem::zeroed();
        if let Some(address) = address.map(SockaddrStorage::from) {
            (&raw mut storage)
                .cast::<u8>()
                .copy_from(address.as_ptr().cast(), address.len() as usize);
        }
        storage
    }
}
