//! librdmacm.
//!
//! An `Id` is a program's listener or one end of its connection. Calls move it from one `Stage` to
//! the next, and so does each device's [`Agent`] on the control thread, which posts events on the
//! id's `Channel`. A QP changes state only on the program's own threads, inside a call.
//!
//! Locks are taken in this order: the control thread's, a listener's, an id's, a channel's.

mod abi;
mod address;
mod addrinfo;
mod agent;
mod channel;
mod connect;
mod device;
mod endpoint;
mod id;
mod ports;
mod qp;
mod resolve;
#[cfg(test)]
mod tests;

use libc::{c_int, nfds_t, pollfd};

pub(crate) use agent::Agent;

use crate::call::{Failure, Result};
use crate::export::{export, unsupported};

/// The outcome of a verbs call that returns errno. That call has explained itself.
fn checked(code: c_int) -> Result<()> {
    match code {
        0 => Ok(()),
        errno => Err(Failure::quiet(errno)),
    }
}

/// The same for one that returns an object.
fn made<T>(object: *mut T) -> Result<*mut T> {
    match object.is_null() {
        true => Err(Failure::quiet(nix::errno::Errno::last_raw())),
        false => Ok(object),
    }
}

/// There are no rsockets, so every descriptor is the kernel's.
unsafe extern "C-unwind" fn rpoll(fds: *mut pollfd, count: nfds_t, timeout: c_int) -> c_int {
    unsafe extern "C-unwind" {
        /// Declared here because `pthread_cancel` unwinds out of it.
        fn poll(fds: *mut pollfd, count: nfds_t, timeout: c_int) -> c_int;
    }
    // SAFETY: the two calls have one contract.
    unsafe { poll(fds, count, timeout) }
}

export! {
    "@@RDMACM_1.0" {
        addrinfo::{rdma_getaddrinfo, rdma_freeaddrinfo}
        channel::{
            rdma_create_event_channel, rdma_destroy_event_channel, rdma_get_cm_event,
            rdma_ack_cm_event, rdma_event_str, rdma_migrate_id,
        }
        connect::{rdma_connect, rdma_accept, rdma_reject, rdma_notify, rdma_disconnect}
        device::{rdma_get_devices, rdma_free_devices}
        endpoint::{rdma_create_ep, rdma_destroy_ep, rdma_get_request}
        id::{rdma_create_id, rdma_destroy_id, rdma_set_option, rdma_get_src_port, rdma_get_dst_port}
        qp::{
            rdma_create_qp, rdma_create_qp_ex, rdma_destroy_qp, rdma_create_srq,
            rdma_create_srq_ex, rdma_destroy_srq,
        }
        resolve::{rdma_bind_addr, rdma_listen, rdma_resolve_addr, rdma_resolve_route}
        self::{rpoll}
        unsupported::minus_one => [
            rdma_join_multicast rdma_leave_multicast rsocket rbind rlisten raccept rconnect
            rshutdown rclose rrecv rrecvfrom rrecvmsg rsend rsendto rsendmsg rread rreadv rwrite
            rwritev rselect rgetpeername rgetsockname rsetsockopt rgetsockopt rfcntl riomap riounmap
            riowrite
        ]
    }
    "@@RDMACM_1.1" {
        unsupported::minus_one => [rdma_join_multicast_ex]
    }
    "@@RDMACM_1.2" {
        connect::{rdma_establish}
        qp::{rdma_init_qp_attr}
    }
    "@@RDMACM_1.3" {
        unsupported::minus_one => [rdma_get_remote_ece rdma_reject_ece rdma_set_local_ece]
    }
    "@@RDMACM_1.4" {
        unsupported::minus_one => [rdma_query_addrinfo rdma_resolve_addrinfo rdma_write_cm_event]
    }
    "@@RDMACM_1.5" {
        unsupported::minus_one => [repoll_create repoll_ctl repoll_wait]
    }
}
