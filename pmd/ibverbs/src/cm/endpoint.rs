//! Endpoints: synchronous ids that one call makes ready.

use std::ptr;
use std::sync::Arc;

use libc::c_int;

use super::abi::*;
use super::channel::{Channel, Event};
use super::id::{self, Id, Stage};
use super::{address, qp, resolve};
use crate::call::{self, Failure, Result, argument, ensure};
use crate::object::Object;

/// # Safety
///
/// The pointers must be as for `rdma_create_ep`.
unsafe fn prepare(
    id: &Arc<Id>,
    info: &rdma_addrinfo,
    pd: *mut ibv_pd,
    mut init: Option<&mut ibv_qp_init_attr>,
) -> Result<()> {
    if let Some(init) = &mut init {
        init.qp_type = info.ai_qp_type;
    }
    // SAFETY: the caller's promise, and the program does not have the id yet.
    unsafe {
        if info.ai_flags & RAI_PASSIVE != 0 {
            resolve::bind(id, address::required("ai_src_addr", info.ai_src_addr)?)?;
            id.qp_pattern.get().write(init.copied());
            if !pd.is_null() {
                (*id.raw()).pd = pd;
            }
            return Ok(());
        }
        let source = address::optional("ai_src_addr", info.ai_src_addr)?;
        let peer = address::required("ai_dst_addr", info.ai_dst_addr)?;
        resolve::resolve_address(id, source, peer, resolve::DEFAULT_TIMEOUT)?;
        resolve::resolve_route(id)?;
        init.map_or(Ok(()), |init| qp::create(id, pd, init))
    }
}

pub(super) unsafe extern "C" fn rdma_create_ep(
    out: *mut *mut rdma_cm_id,
    info: *const rdma_addrinfo,
    pd: *mut ibv_pd,
    init: *mut ibv_qp_init_attr,
) -> c_int {
    // SAFETY: the call's contract.
    call::minus_one("rdma_create_ep", || unsafe {
        ensure!(!out.is_null(), EINVAL, "id is NULL");
        let info = argument("res", info)?;
        let id = id::create(None, info.ai_port_space, ptr::null_mut())?;
        let prepared = prepare(&id, info, pd, init.as_mut());
        match prepared {
            Ok(()) => out.write(id.raw()),
            Err(_) => id.destroy(),
        }
        prepared
    })
}

pub(super) unsafe extern "C" fn rdma_destroy_ep(raw: *mut rdma_cm_id) {
    // SAFETY: the call's contract.
    unsafe {
        qp::rdma_destroy_qp(raw);
        qp::rdma_destroy_srq(raw);
        id::rdma_destroy_id(raw);
    }
}

/// Gives a request the QP that its listener has a pattern for.
///
/// # Safety
///
/// The program must be in a call on `listener`.
unsafe fn take_request(listener: &Id, mut event: Box<Event>) -> Result<*mut rdma_cm_id> {
    if event.listener.is_none() {
        let outcome = event.outcome().and(Err(Failure::quiet(libc::EINVAL)));
        listener.keep_event(Some(event));
        return outcome;
    }
    let id = Arc::clone(&event.id);
    id.keep_event(Some(event));
    // SAFETY: the caller's promise, and the program does not have the new id yet.
    unsafe {
        if let Some(mut init) = *listener.qp_pattern.get()
            && let Err(failure) = qp::create(&id, (*listener.raw()).pd, &mut init)
        {
            id.destroy();
            return Err(failure);
        }
    }
    Ok(id.raw())
}

pub(super) unsafe extern "C-unwind" fn rdma_get_request(
    listener: *mut rdma_cm_id,
    id: *mut *mut rdma_cm_id,
) -> c_int {
    const CALL: &str = "rdma_get_request";
    // SAFETY: the call's contract.
    unsafe {
        let channel = call::or(CALL, ptr::null(), || {
            ensure!(!id.is_null(), EINVAL, "id is NULL");
            let listener = Id::owned(listener)?;
            listener.release_event();
            let state = listener.state();
            ensure!(
                state.channel.is_private,
                EINVAL,
                "the listener has an event channel; use rdma_get_cm_event"
            );
            match state.stage {
                Stage::Listening => Ok(Arc::into_raw(Arc::clone(&state.channel))),
                ref stage => stage.refuse("rdma_listen first"),
            }
        });
        if channel.is_null() {
            return -1;
        }
        let taken = Channel::next(channel);
        call::minus_one(CALL, || {
            let event = taken.map_err(|errno| Failure::quiet(errno as c_int))?;
            id.write(take_request(Id::at(listener), event)?);
            Ok(())
        })
    }
}
