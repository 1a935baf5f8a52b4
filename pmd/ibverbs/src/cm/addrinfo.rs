//! `rdma_getaddrinfo`. Each part of a result is on the C heap, since programs replace them.

use std::{mem, ptr};

use libc::{c_char, c_int, sockaddr, socklen_t};

use super::abi::*;
use super::id::qp_type;
use super::{device, made};
use crate::call::{self, Result, ensure, output};

/// A copy of an address, with its length.
///
/// # Safety
///
/// `address` must be null, or have `len` bytes.
unsafe fn copied(address: *const sockaddr, len: socklen_t) -> Result<(*mut sockaddr, socklen_t)> {
    if address.is_null() || len == 0 {
        return Ok((ptr::null_mut(), 0));
    }
    // SAFETY: the caller's promise, and the copy has room.
    unsafe {
        let copy = made(libc::malloc(len as usize))?;
        copy.copy_from(address.cast(), len as usize);
        Ok((copy.cast(), len))
    }
}

/// Fills in `info`, and returns 0 or the code of `getaddrinfo`.
///
/// # Safety
///
/// The pointers must be as for `rdma_getaddrinfo`.
unsafe fn fill(
    info: &mut rdma_addrinfo,
    node: *const c_char,
    service: *const c_char,
    hints: &rdma_addrinfo,
) -> Result<c_int> {
    let has = |flag| hints.ai_flags & flag != 0;
    let given_or = |given, default| if given == 0 { default } else { given };
    let space = match hints.ai_qp_type {
        IBV_QPT_UD => RDMA_PS_UDP,
        _ => RDMA_PS_TCP,
    };
    info.ai_port_space = given_or(hints.ai_port_space, space);
    info.ai_qp_type = given_or(hints.ai_qp_type, qp_type(info.ai_port_space));
    (info.ai_flags, info.ai_family) = (hints.ai_flags, hints.ai_family);
    let mut source = (hints.ai_src_addr, hints.ai_src_len);
    let mut peer = (hints.ai_dst_addr, hints.ai_dst_len);
    // SAFETY: the caller's promise; an `addrinfo` may be zeros; and the list is used before it goes.
    unsafe {
        let mut found = ptr::null_mut();
        if !node.is_null() || !service.is_null() {
            let flag_if = |ours, flag| if has(ours) { flag } else { 0 };
            let wanted = libc::addrinfo {
                ai_flags: flag_if(RAI_PASSIVE, libc::AI_PASSIVE)
                    | flag_if(RAI_NUMERICHOST, libc::AI_NUMERICHOST),
                ai_family: hints.ai_family,
                ai_socktype: match info.ai_qp_type {
                    IBV_QPT_UD => libc::SOCK_DGRAM,
                    _ => libc::SOCK_STREAM,
                },
                ..mem::zeroed()
            };
            let code = libc::getaddrinfo(node, service, &wanted, &mut found);
            if code != 0 {
                return Ok(code);
            }
            let first = ((*found).ai_addr, (*found).ai_addrlen);
            info.ai_family = (*found).ai_family;
            match has(RAI_PASSIVE) {
                true => (source, peer) = (first, (ptr::null_mut(), 0)),
                false => peer = first,
            }
        }
        let mut copy_both = || {
            (info.ai_src_addr, info.ai_src_len) = copied(source.0, source.1)?;
            (info.ai_dst_addr, info.ai_dst_len) = copied(peer.0, peer.1)?;
            Ok(0)
        };
        let outcome = copy_both();
        if !found.is_null() {
            libc::freeaddrinfo(found);
        }
        outcome
    }
}

pub(super) unsafe extern "C" fn rdma_getaddrinfo(
    node: *const c_char,
    service: *const c_char,
    hints: *const rdma_addrinfo,
    result: *mut *mut rdma_addrinfo,
) -> c_int {
    // SAFETY: the call's contract, and an `rdma_addrinfo` may be zeros.
    call::or("rdma_getaddrinfo", -1, || unsafe {
        ensure!(!result.is_null(), EINVAL, "res is NULL");
        ensure!(
            !(node.is_null() && service.is_null() && hints.is_null()),
            EINVAL,
            "node, service and hints are all NULL"
        );
        device::check_any()?;
        let hints = hints.as_ref().copied().unwrap_or_default();
        let info = made(libc::calloc(1, size_of::<rdma_addrinfo>()))?.cast::<rdma_addrinfo>();
        let outcome = fill(&mut *info, node, service, &hints);
        match outcome {
            Ok(0) => output("res", result, info)?,
            _ => rdma_freeaddrinfo(info),
        }
        outcome
    })
}

pub(super) unsafe extern "C" fn rdma_freeaddrinfo(mut list: *mut rdma_addrinfo) {
    // SAFETY: the call's contract.
    unsafe {
        while let Some(&info) = list.as_ref() {
            let parts = [
                info.ai_src_addr.cast(),
                info.ai_dst_addr.cast(),
                info.ai_src_canonname.cast(),
                info.ai_dst_canonname.cast(),
                info.ai_route,
                info.ai_connect,
                list.cast(),
            ];
            parts.into_iter().for_each(|part| libc::free(part));
            list = info.ai_next;
        }
    }
}
