//! `ibv_post_recv` and `ibv_post_srq_recv`. A request with one SGE takes a short way.

use std::hint::cold_path;

use bnxt_driver::QpState;
use libc::c_int;

use super::locks::Held;
use super::post::{List, for_each, posting, single};
use super::qp::{Qp, QpQueues};
use super::srq::{Srq, SrqQueue};
use crate::abi::*;
use crate::call::{self, ensure, fail};
use crate::object::Object;

const POST_RECV: &str = "ibv_post_recv";
const POST_SRQ_RECV: &str = "ibv_post_srq_recv";

/// Writes requests with one SGE to an RQ or an SRQ, which have the same methods. If the list has
/// no other, it rings, and returns 0 from the caller.
macro_rules! post_singles {
    ($queue:expr, $next:ident, $doorbell:expr) => {
        while $queue.room() != 0
            && let Some(buffer) = single((*$next).sg_list, (*$next).num_sge)
        {
            $queue.post((*$next).wr_id, buffer, None);
            $next = (*$next).next;
            if $next.is_null() {
                $queue.ring($doorbell);
                return 0;
            }
        }
    };
}

/// Writes any requests, as far as it can.
macro_rules! write_any {
    ($queue:expr, $next:expr) => {
        for_each($next, |wr| {
            ensure!(
                $queue.room() != 0,
                ENOMEM,
                "the receive queue is full; poll its CQ, or make it larger"
            );
            let list = List::new(wr.sg_list, wr.num_sge, $queue.max_sges())?;
            $queue.post_scatter(wr.wr_id, list.iter(), None);
            Ok(wr.next)
        })
    };
}

/// Goes on with a post, whatever it meets. It rings even if nothing is new, which does no harm.
///
/// # Safety
///
/// As for `ibv_post_recv`, and the lock must have been taken for this QP.
#[inline(never)]
unsafe fn post_rest(
    qp: &Qp,
    rest: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
    held: Held,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        posting(POST_RECV, rest, bad, |next| {
            qp.post(held, |QpQueues { qp, doorbell, .. }, _| {
                let state = qp.state();
                ensure!(
                    state != QpState::Reset,
                    EINVAL,
                    "the QP is in RESET; it takes receives from INIT on"
                );
                let Some(rq) = &mut qp.rq else {
                    return fail!(EINVAL, "the QP has an SRQ; use ibv_post_srq_recv");
                };
                let outcome = write_any!(rq, next);
                if !state.has_failed() {
                    rq.ring(doorbell);
                }
                outcome
            })
        })
    }
}

pub(super) unsafe extern "C" fn post_recv(
    qp: *mut ibv_qp,
    mut next: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the call's contract.
    call::guarded::<{ libc::EIO }>(POST_RECV, || unsafe {
        let qp = Qp::at(qp);
        let mut held = qp.queues.family.lock();
        let (queues, _) = held.own(&qp.queues);
        if let QpState::Init | QpState::Rtr | QpState::Rts | QpState::Sqd = queues.qp.state()
            && let Some(rq) = &mut queues.qp.rq
            && !next.is_null()
        {
            post_singles!(rq, next, &mut queues.doorbell);
        }
        cold_path();
        post_rest(qp, next, bad, held)
    })
}

pub(super) unsafe extern "C" fn post_srq_recv(
    srq: *mut ibv_srq,
    mut next: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the call's contract.
    call::guarded::<{ libc::EIO }>(POST_SRQ_RECV, || unsafe {
        let queue = &Srq::at(srq).queue;
        let mut held = queue.family.lock();
        let (SrqQueue { srq, doorbell }, _) = held.own(queue);
        if !next.is_null() {
            post_singles!(srq, next, doorbell);
        }
        cold_path();
        posting(POST_SRQ_RECV, next, bad, |next| {
            let mut held = held;
            let (SrqQueue { srq, doorbell }, _) = held.own(queue);
            let outcome = write_any!(srq, next);
            srq.ring(doorbell);
            outcome
        })
    })
}
