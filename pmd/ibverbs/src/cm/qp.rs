//! An id's QP and SRQ, and the attributes that take a QP to its peer.

use std::ptr;

use libc::c_int;

use super::abi::*;
use super::id::{Id, qp_type};
use super::{checked, made};
use crate::call::{self, Result, argument, ensure, fail, output};
use crate::object::Object;
use crate::verbs::{self, PORT};

/// 655 ms, as in Linux. Programs with few RNR retries count on it.
const RNR_TIMER: u8 = 0;

impl Id {
    /// The QP that rdma_cm moves through its states. A program may put its own there.
    pub(super) fn qp(&self) -> Option<*mut ibv_qp> {
        // SAFETY: only the program's own calls write it.
        Some(unsafe { (*self.raw()).qp }).filter(|qp| !qp.is_null())
    }
}

/// What a QP needs for the step to `qp_state`, and the mask of that.
fn attributes(id: &Id, qp_state: u32) -> Result<(ibv_qp_attr, u32)> {
    let state = id.state();
    let limits = state.hca()?.nic.limits;
    let mut attr = ibv_qp_attr {
        qp_state,
        port_num: PORT,
        ..Default::default()
    };
    let mask = match (qp_state, state.agreed) {
        (IBV_QPS_INIT, _) if id.is_datagram() => {
            attr.qkey = RDMA_UDP_QKEY;
            IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY
        }
        (IBV_QPS_RTR, _) if id.is_datagram() => 0,
        (IBV_QPS_RTS, _) if id.is_datagram() => IBV_QP_SQ_PSN,
        (IBV_QPS_INIT, agreed) => {
            attr.qp_access_flags = match agreed.map(|agreed| agreed.responder_resources) {
                None => 0,
                Some(0) => IBV_ACCESS_REMOTE_WRITE,
                Some(_) => {
                    IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC
                }
            };
            IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS
        }
        (IBV_QPS_RTR, Some(agreed)) => {
            attr.ah_attr = state.ah_attr();
            attr.path_mtu = agreed.mtu as u32;
            attr.dest_qp_num = agreed.dest_qpn;
            attr.rq_psn = agreed.receive_psn;
            attr.max_dest_rd_atomic = agreed.responder_resources.min(limits.read_depth_in);
            attr.min_rnr_timer = RNR_TIMER;
            IBV_QP_AV
                | IBV_QP_PATH_MTU
                | IBV_QP_DEST_QPN
                | IBV_QP_RQ_PSN
                | IBV_QP_MAX_DEST_RD_ATOMIC
                | IBV_QP_MIN_RNR_TIMER
        }
        (IBV_QPS_RTS, Some(agreed)) => {
            attr.sq_psn = agreed.send_psn;
            attr.timeout = state.options.ack_timeout.unwrap_or(agreed.ack_timeout);
            attr.retry_cnt = agreed.retry_count;
            attr.rnr_retry = agreed.rnr_retry_count;
            attr.max_rd_atomic = agreed.initiator_depth.min(limits.read_depth_out);
            IBV_QP_SQ_PSN
                | IBV_QP_TIMEOUT
                | IBV_QP_RETRY_CNT
                | IBV_QP_RNR_RETRY
                | IBV_QP_MAX_QP_RD_ATOMIC
        }
        (IBV_QPS_RTR | IBV_QPS_RTS, None) => {
            return state.stage.refuse("the peer's request or response first");
        }
        _ => {
            return fail!(
                EINVAL,
                "qp_state is {qp_state}; use IBV_QPS_INIT, IBV_QPS_RTR or IBV_QPS_RTS"
            );
        }
    };
    Ok((attr, mask | IBV_QP_STATE))
}

/// Takes the id's QP, if it has one, through those states.
fn advance(id: &Id, states: &[u32]) -> Result<()> {
    let Some(qp) = id.qp() else { return Ok(()) };
    states.iter().try_for_each(|&state| {
        let (mut attr, mask) = attributes(id, state)?;
        // SAFETY: an id's QP is alive.
        checked(unsafe { verbs::ibv_modify_qp(qp, &mut attr, mask) })
    })
}

/// It starts from INIT again, since only the peer's message settles its access flags.
pub(super) fn start(id: &Id) -> Result<()> {
    advance(id, &[IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS])
}

/// Flushes the id's QP, if it has one.
pub(super) fn stop(id: &Id) -> Result<()> {
    let mut attr = ibv_qp_attr {
        qp_state: IBV_QPS_ERR,
        ..Default::default()
    };
    // SAFETY: an id's QP is alive.
    let modify = |qp| checked(unsafe { verbs::ibv_modify_qp(qp, &mut attr, IBV_QP_STATE) });
    id.qp().map_or(Ok(()), modify)
}

/// The places of the CQs that an id makes for a QP that names none, with those of their channels.
fn own_cqs(id: &Id) -> [(*mut *mut ibv_cq, *mut *mut ibv_comp_channel); 2] {
    let head = id.raw();
    // SAFETY: they are within the head.
    unsafe {
        [
            (&raw mut (*head).send_cq, &raw mut (*head).send_cq_channel),
            (&raw mut (*head).recv_cq, &raw mut (*head).recv_cq_channel),
        ]
    }
}

/// Destroys the object at `place`, if there is one.
///
/// # Safety
///
/// `place` must be valid, and hold null or what `destroy` takes.
unsafe fn clear<T>(place: *mut *mut T, destroy: unsafe extern "C" fn(*mut T) -> c_int) {
    // SAFETY: the caller's promise.
    unsafe {
        let object = place.replace(ptr::null_mut());
        if !object.is_null() {
            destroy(object);
        }
    }
}

pub(super) fn destroy_qp(id: &Id) {
    // SAFETY: the program is in a call on this id, and each field is null or alive.
    unsafe {
        clear(&raw mut (*id.raw()).qp, verbs::ibv_destroy_qp);
        // Programs put their one CQ or channel in both places, for the helpers of rdma_verbs.h.
        let [(send_cq, send_channel), (recv_cq, recv_channel)] = own_cqs(id);
        if *send_cq == *recv_cq {
            *send_cq = ptr::null_mut();
        }
        if *send_channel == *recv_channel {
            *send_channel = ptr::null_mut();
        }
        clear(send_cq, verbs::ibv_destroy_cq);
        clear(recv_cq, verbs::ibv_destroy_cq);
        clear(send_channel, verbs::ibv_destroy_comp_channel);
        clear(recv_channel, verbs::ibv_destroy_comp_channel);
    }
}

pub(super) fn destroy_srq(id: &Id) {
    // SAFETY: as above.
    unsafe { clear(&raw mut (*id.raw()).srq, verbs::ibv_destroy_srq) }
}

/// `pd`, or the id's own for null.
///
/// # Safety
///
/// `pd` must be null or alive.
unsafe fn domain(id: &Id, pd: *mut ibv_pd) -> Result<*mut ibv_pd> {
    let context = id.hca()?.context;
    // SAFETY: the caller's promise, and an id with a device has a PD.
    unsafe {
        let pd = if pd.is_null() { (*id.raw()).pd } else { pd };
        ensure!(
            argument("pd", pd)?.context == context,
            EINVAL,
            "pd is of another context; allocate it on id->verbs"
        );
        Ok(pd)
    }
}

/// # Safety
///
/// The pointers must be as for `rdma_create_qp_ex`.
unsafe fn create_ex(id: &Id, init: &mut ibv_qp_init_attr_ex) -> Result<()> {
    ensure!(id.qp().is_none(), EINVAL, "the id has a QP already");
    ensure!(
        init.qp_type == qp_type(id.space),
        EINVAL,
        "qp_type is {}; use IBV_QPT_RC with RDMA_PS_TCP, and IBV_QPT_UD with RDMA_PS_UDP",
        init.qp_type
    );
    let (head, mut filled) = (id.raw(), *init);
    if init.comp_mask & IBV_QP_INIT_ATTR_PD == 0 {
        (filled.pd, filled.comp_mask) = (ptr::null_mut(), init.comp_mask | IBV_QP_INIT_ATTR_PD);
    }
    // SAFETY: the caller's promise; and the program is in a call on this id.
    unsafe {
        filled.pd = domain(id, filled.pd)?;
        if filled.srq.is_null() {
            filled.srq = (*head).srq;
        }
        let context = (*filled.pd).context;
        let mut build = || {
            let wanted = [
                (&mut filled.send_cq, init.cap.max_send_wr),
                (&mut filled.recv_cq, init.cap.max_recv_wr),
            ];
            for ((cq, depth), (own, channel)) in wanted.into_iter().zip(own_cqs(id)) {
                if cq.is_null() && (*own).is_null() {
                    *channel = made(verbs::ibv_create_comp_channel(context))?;
                    let depth = depth.max(1);
                    *own = made(verbs::ibv_create_cq(
                        context,
                        depth,
                        head.cast(),
                        *channel,
                        0,
                    ))?;
                }
                if cq.is_null() {
                    *cq = *own;
                }
            }
            (*head).qp = made(verbs::create_qp_ex(context, &mut filled))?;
            match id.is_datagram() {
                true => start(id),
                false => advance(id, &[IBV_QPS_INIT]),
            }
        };
        build().inspect_err(|_| destroy_qp(id))?;
        (*head).pd = filled.pd;
    }
    *init = filled;
    Ok(())
}

/// # Safety
///
/// The pointers must be as for `rdma_create_qp`.
pub(super) unsafe fn create(id: &Id, pd: *mut ibv_pd, init: &mut ibv_qp_init_attr) -> Result<()> {
    let mut extended = ibv_qp_init_attr_ex {
        qp_context: init.qp_context,
        send_cq: init.send_cq,
        recv_cq: init.recv_cq,
        srq: init.srq,
        cap: init.cap,
        qp_type: init.qp_type,
        sq_sig_all: init.sq_sig_all,
        comp_mask: IBV_QP_INIT_ATTR_PD,
        pd,
        ..Default::default()
    };
    // SAFETY: the caller's promise.
    unsafe { create_ex(id, &mut extended) }?;
    (init.send_cq, init.recv_cq) = (extended.send_cq, extended.recv_cq);
    (init.srq, init.cap) = (extended.srq, extended.cap);
    Ok(())
}

pub(super) unsafe extern "C" fn rdma_create_qp(
    id: *mut rdma_cm_id,
    pd: *mut ibv_pd,
    init: *mut ibv_qp_init_attr,
) -> c_int {
    // SAFETY: the call's contract.
    call::minus_one("rdma_create_qp", || unsafe {
        argument("qp_init_attr", init)?;
        create(&*Id::owned(id)?, pd, &mut *init)
    })
}

pub(super) unsafe extern "C" fn rdma_create_qp_ex(
    id: *mut rdma_cm_id,
    init: *mut ibv_qp_init_attr_ex,
) -> c_int {
    // SAFETY: the call's contract.
    call::minus_one("rdma_create_qp_ex", || unsafe {
        argument("qp_init_attr", init)?;
        create_ex(&*Id::owned(id)?, &mut *init)
    })
}

pub(super) unsafe extern "C" fn rdma_destroy_qp(id: *mut rdma_cm_id) {
    // SAFETY: the call's contract.
    call::or("rdma_destroy_qp", (), || unsafe {
        Id::shared("id", id).map(|id| destroy_qp(&id))
    })
}

pub(super) unsafe extern "C" fn rdma_init_qp_attr(
    id: *mut rdma_cm_id,
    attr: *mut ibv_qp_attr,
    mask: *mut u32,
) -> c_int {
    // SAFETY: the call's contract.
    call::minus_one("rdma_init_qp_attr", || unsafe {
        let qp_state = argument("qp_attr", attr)?.qp_state;
        let (values, selected) = attributes(&*Id::owned(id)?, qp_state)?;
        output("qp_attr_mask", mask, selected)?;
        output("qp_attr", attr, values)
    })
}

/// # Safety
///
/// The pointers must be as for `rdma_create_srq`.
unsafe fn create_srq(id: &Id, pd: *mut ibv_pd, init: *mut ibv_srq_init_attr) -> Result<()> {
    // SAFETY: the caller's promise; and the program is in a call on this id.
    unsafe {
        let head = id.raw();
        ensure!((*head).srq.is_null(), EINVAL, "the id has an SRQ already");
        (*head).srq = made(verbs::ibv_create_srq(domain(id, pd)?, init))?;
    }
    Ok(())
}

pub(super) unsafe extern "C" fn rdma_create_srq(
    id: *mut rdma_cm_id,
    pd: *mut ibv_pd,
    init: *mut ibv_srq_init_attr,
) -> c_int {
    // SAFETY: the call's contract.
    call::minus_one("rdma_create_srq", || unsafe {
        create_srq(&*Id::owned(id)?, pd, init)
    })
}

pub(super) unsafe extern "C" fn rdma_create_srq_ex(
    id: *mut rdma_cm_id,
    init: *mut srq_init_attr_ex,
) -> c_int {
    // SAFETY: the call's contract, and the extended attributes start as the plain ones do.
    call::minus_one("rdma_create_srq_ex", || unsafe {
        let given = *argument("attr", init)?;
        let has = |bit| given.comp_mask & bit != 0;
        ensure!(
            !has(IBV_SRQ_INIT_ATTR_TYPE) || given.srq_type == IBV_SRQT_BASIC,
            EOPNOTSUPP,
            "srq_type is {}; use IBV_SRQT_BASIC",
            given.srq_type
        );
        let pd = has(IBV_SRQ_INIT_ATTR_PD).then_some(given.pd);
        create_srq(&*Id::owned(id)?, pd.unwrap_or_default(), init.cast())
    })
}

pub(super) unsafe extern "C" fn rdma_destroy_srq(id: *mut rdma_cm_id) {
    // SAFETY: the call's contract.
    call::or("rdma_destroy_srq", (), || unsafe {
        Id::shared("id", id).map(|id| destroy_srq(&id))
    })
}
