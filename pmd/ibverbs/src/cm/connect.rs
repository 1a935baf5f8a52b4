//! The calls that make, refuse and end a connection, or look up a datagram service.

use std::sync::Arc;
use std::time::Duration;

use bnxt_driver::Limits;
use bnxt_fabric::PathState;
use bnxt_ibcm::mad::{
    REJ_PRIVATE_LEN, REP_PRIVATE_LEN, SIDR_REP_PRIVATE_LEN, SIDR_REQ_PRIVATE_LEN,
};
use bnxt_ibcm::{Endpoint, LookupAnswer, RejectReason, rdma_cm};
use libc::c_int;

use super::abi::*;
use super::agent::answer_lookup;
use super::channel::Event;
use super::id::{Id, Request, Stage};
use super::qp;
use crate::call::{self, Failure, Result, ensure, fail, within};

const MAX_RETRIES: u8 = 7;
/// Of the control thread: one posts a datagram, and the card has taken it when the third begins.
const TURNS_TO_SEND: u64 = 3;
const FLUSH_PAUSE: Duration = Duration::from_micros(50);
const FLUSH_LIMIT: Duration = Duration::from_secs(1);

impl From<bnxt_ibcm::Error> for Failure {
    fn from(error: bnxt_ibcm::Error) -> Self {
        let errno = match error {
            bnxt_ibcm::Error::Full { .. } => libc::ENOMEM,
            bnxt_ibcm::Error::ServiceInUse(_) => libc::EADDRINUSE,
            _ => libc::EINVAL,
        };
        Self::new(errno, error)
    }
}

/// # Safety
///
/// `start` must be null, or have `len` bytes for `'a`.
unsafe fn private_data<'a>(start: *const u8, len: u8, limit: usize) -> Result<&'a [u8]> {
    if start.is_null() {
        return Ok(&[]);
    }
    let len = within("private_data_len", len.into(), 0..=limit)?;
    // SAFETY: the caller's promise.
    Ok(unsafe { std::slice::from_raw_parts(start, len) })
}

/// The argument `conn_param`, with its default, and with the id's own QP if it has one.
///
/// # Safety
///
/// `param` must be null or valid.
unsafe fn parameters(id: &Id, param: *const rdma_conn_param) -> Result<rdma_conn_param> {
    ensure!(
        !param.is_null() || id.qp().is_some() || id.is_datagram(),
        EINVAL,
        "conn_param is NULL and the id has no QP; call rdma_create_qp, or give qp_num"
    );
    let default = rdma_conn_param {
        responder_resources: RDMA_MAX_RESP_RES,
        initiator_depth: RDMA_MAX_INIT_DEPTH,
        retry_count: MAX_RETRIES,
        rnr_retry_count: MAX_RETRIES,
        ..Default::default()
    };
    // SAFETY: the caller's promise, and an id's QP is alive.
    unsafe {
        let mut param = param.as_ref().copied().unwrap_or(default);
        if let Some(qp) = id.qp() {
            (param.qp_num, param.srq) = ((*qp).qp_num, (!(*qp).srq.is_null()).into());
        }
        Ok(param)
    }
}

/// What we offer the peer. `most` is what "as many reads as possible" means, in and out.
fn endpoint(param: &rdma_conn_param, limits: &Limits, most: (u8, u8)) -> Result<Endpoint> {
    let depth = |field, value, unlimited, most: u8, limit| match value == unlimited {
        true => Ok(most.min(limit)),
        false => within(field, value, 0..=limit),
    };
    Ok(Endpoint {
        srq: param.srq != 0,
        responder_resources: depth(
            "responder_resources",
            param.responder_resources,
            RDMA_MAX_RESP_RES,
            most.0,
            limits.read_depth_in,
        )?,
        initiator_depth: depth(
            "initiator_depth",
            param.initiator_depth,
            RDMA_MAX_INIT_DEPTH,
            most.1,
            limits.read_depth_out,
        )?,
        retry_count: param.retry_count.min(MAX_RETRIES),
        rnr_retry_count: param.rnr_retry_count.min(MAX_RETRIES),
        ..Endpoint::new(param.qp_num)
    })
}

/// Waits for the id's last word to leave. Nobody will repeat it if the program exits at once.
fn flush(id: &Id) -> Result<()> {
    let hca = id.hca()?;
    let Some(peer) = id.state().peer else {
        return Ok(());
    };
    let clock = &hca.nic.control.backend.clock;
    let (deadline, mut sent_by) = (clock.now() + FLUSH_LIMIT, None);
    while clock.now() < deadline && hca.nic.control.end().is_none() {
        let (path, turns) =
            hca.with(|agent, services| Ok((services.path(peer.ip()), agent.turns)))?;
        let is_resolved = !matches!(path, PathState::Pending);
        if is_resolved && turns >= *sent_by.get_or_insert(turns + TURNS_TO_SEND) {
            break;
        }
        clock.sleep(FLUSH_PAUSE);
    }
    Ok(())
}

fn connect(id: &Arc<Id>, param: &rdma_conn_param, data: &[u8]) -> Result<()> {
    let hca = id.hca()?;
    hca.with(|agent, services| {
        let mut state = id.state();
        let Stage::RouteResolved = state.stage else {
            return state.stage.refuse("RDMA_CM_EVENT_ROUTE_RESOLVED first");
        };
        let offer = || {
            endpoint(param, &hca.nic.limits, (u8::MAX, u8::MAX)).map(|endpoint| Endpoint {
                ack_timeout: state.options.ack_timeout(),
                traffic_class: state.options.tos,
                ..endpoint
            })
        };
        let request = Request {
            endpoint: (!id.is_datagram()).then(offer).transpose()?,
            private_data: data.to_vec(),
            repeats: 0,
        };
        agent.request(services, id, &mut state, request)
    })?;
    id.complete()
}

/// Answers the peer's REP.
fn establish(id: &Arc<Id>) -> Result<()> {
    id.hca()?.with(|agent, services| {
        let mut state = id.state();
        let Stage::Responded(connection) = state.stage else {
            return state.stage.refuse("RDMA_CM_EVENT_CONNECT_RESPONSE first");
        };
        services.cm.confirm(connection, &[])?;
        agent.establish(services, &mut state, connection);
        Ok(())
    })
}

/// Starts the id's QP and answers the REP. After a failure, the id has no more events.
pub(super) fn finish(id: &Arc<Id>) -> Result<()> {
    qp::start(id).and_then(|()| establish(id)).inspect_err(|_| {
        // The first failure is the one to report.
        let _ = qp::stop(id);
        let _ = end(id);
        id.state().channel.take_events_of(id);
    })
}

fn accept(id: &Arc<Id>, param: &rdma_conn_param, data: &[u8]) -> Result<()> {
    const NEEDS: &str = "the id of an RDMA_CM_EVENT_CONNECT_REQUEST whose peer still waits";
    let hca = id.hca()?;
    if id.is_datagram() {
        let answer = LookupAnswer {
            qpn: param.qp_num,
            qkey: RDMA_UDP_QKEY,
            private_data: data.to_vec(),
        };
        hca.with(|_, services| {
            let mut state = id.state();
            let Stage::Asked(token) = state.stage else {
                return state.stage.refuse(NEEDS);
            };
            state.stage = Stage::Answered(Ok(answer));
            answer_lookup(services, token, &state.stage)
        })?;
        id.release_event();
        return flush(id);
    }
    let (connection, granted) = {
        let state = &mut *id.state();
        let (&Stage::Requested(connection), Some(agreed)) = (&state.stage, &mut state.agreed)
        else {
            return state.stage.refuse(NEEDS);
        };
        let asked = (agreed.responder_resources, agreed.initiator_depth);
        let granted = endpoint(param, &hca.nic.limits, asked)?;
        agreed.responder_resources = granted.responder_resources;
        agreed.initiator_depth = granted.initiator_depth;
        (connection, granted)
    };
    qp::start(id)?;
    hca.with(|_, services| {
        (services.cm).accept(connection, &granted, data, services.now)?;
        id.state().stage = Stage::Accepted(connection);
        Ok(())
    })
    .inspect_err(|_| drop(qp::stop(id)))?;
    id.complete()
}

fn reject(id: &Arc<Id>, data: &[u8]) -> Result<()> {
    id.hca()?.with(|agent, services| {
        let mut state = id.state();
        match state.stage {
            Stage::Requested(connection) | Stage::Responded(connection) => {
                (services.cm).reject(connection, RejectReason::CONSUMER, data, services.now)?;
                agent.close(services, connection);
                state.stage = Stage::Ended;
                Ok(())
            }
            Stage::Asked(token) => {
                state.stage = Stage::Answered(Err(data.to_vec()));
                answer_lookup(services, token, &state.stage)
            }
            _ => (state.stage).refuse("a request or a response whose peer still waits"),
        }
    })
}

/// Ends a connection to which both ends have agreed. Its event does not wait for the peer's DREP.
fn end(id: &Arc<Id>) -> Result<()> {
    id.hca()?.with(|agent, services| {
        let mut state = id.state();
        match state.stage {
            Stage::Responded(connection)
            | Stage::Accepted(connection)
            | Stage::Established(connection) => {
                // Data may have overtaken the RTU, and then the peer expects a DREQ, not a REJ.
                services.cm.established_by_packet(connection);
                agent.close(services, connection);
                let event = Event::new(id, RDMA_CM_EVENT_DISCONNECTED);
                agent.disconnected(services, &mut state, event);
                Ok(())
            }
            Stage::Bound
            | Stage::Listening
            | Stage::Resolving
            | Stage::AddressResolved
            | Stage::RouteResolved => state.stage.refuse("a connection"),
            _ => Ok(()),
        }
    })
}

pub(super) unsafe extern "C" fn rdma_connect(
    id: *mut rdma_cm_id,
    param: *const rdma_conn_param,
) -> c_int {
    // SAFETY: the call's contract.
    call::minus_one("rdma_connect", || unsafe {
        let id = Id::owned(id)?;
        let param = parameters(&id, param)?;
        let limit = match id.is_datagram() {
            true => SIDR_REQ_PRIVATE_LEN - rdma_cm::HEADER_LEN,
            false => rdma_cm::MAX_REQUEST_DATA,
        };
        let data = private_data(param.private_data, param.private_data_len, limit)?;
        connect(&id, &param, data)
    })
}

pub(super) unsafe extern "C" fn rdma_establish(id: *mut rdma_cm_id) -> c_int {
    call::minus_one("rdma_establish", || {
        // SAFETY: the call's contract.
        let id = unsafe { Id::owned(id) }?;
        ensure!(
            id.qp().is_none(),
            EINVAL,
            "the id has a QP of its own, so rdma_get_cm_event does this"
        );
        establish(&id)
    })
}

pub(super) unsafe extern "C" fn rdma_accept(
    id: *mut rdma_cm_id,
    param: *const rdma_conn_param,
) -> c_int {
    // SAFETY: the call's contract.
    call::minus_one("rdma_accept", || unsafe {
        let id = Id::owned(id)?;
        let param = parameters(&id, param)?;
        let limit = match id.is_datagram() {
            true => SIDR_REP_PRIVATE_LEN,
            false => REP_PRIVATE_LEN,
        };
        let data = private_data(param.private_data, param.private_data_len, limit)?;
        accept(&id, &param, data)
    })
}

pub(super) unsafe extern "C" fn rdma_reject(
    id: *mut rdma_cm_id,
    data: *const u8,
    len: u8,
) -> c_int {
    // SAFETY: the call's contract.
    call::minus_one("rdma_reject", || unsafe {
        let id = Id::owned(id)?;
        let limit = match id.is_datagram() {
            true => SIDR_REP_PRIVATE_LEN,
            false => REJ_PRIVATE_LEN,
        };
        reject(&id, private_data(data, len, limit)?)?;
        flush(&id)
    })
}

pub(super) unsafe extern "C" fn rdma_notify(id: *mut rdma_cm_id, event: u32) -> c_int {
    call::minus_one("rdma_notify", || {
        // SAFETY: the call's contract.
        let id = unsafe { Id::owned(id) }?;
        ensure!(
            event == IBV_EVENT_COMM_EST,
            EINVAL,
            "event is {event}; use IBV_EVENT_COMM_EST"
        );
        id.hca()?.with(|_, services| match id.state().stage {
            Stage::Accepted(connection) => {
                services.cm.established_by_packet(connection);
                Ok(())
            }
            Stage::Established(_) => fail!(EISCONN, "the id is connected already"),
            ref stage => stage.refuse("rdma_accept first"),
        })
    })
}

pub(super) unsafe extern "C" fn rdma_disconnect(id: *mut rdma_cm_id) -> c_int {
    call::minus_one("rdma_disconnect", || {
        // SAFETY: the call's contract.
        let id = unsafe { Id::owned(id) }?;
        qp::stop(&id)?;
        end(&id)?;
        id.complete_at_once();
        flush(&id)
    })
}
