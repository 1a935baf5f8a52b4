//! Ending the requests of a QP that has stopped. As in Linux, the host makes these completions.

use bnxt_hsi::cqe::{receive_status, request_status};

use super::{Cause, Cq, Failed, Handler, Qp, Queues, Srq, WcStatus};
use crate::queues::{Completion, Opcode};
use crate::{QpState, Qpn};

/// A stopped QP that has requests to flush on a CQ.
#[derive(Clone, Copy, Debug)]
pub(super) struct PendingFlush {
    qp: u64,
    /// Once the CQ has consumed this many CQEs, or is empty, it has seen all from before the stop.
    due: u64,
}

impl Cq {
    /// Puts a QP that [`Device::stop_qp`](crate::Device::stop_qp) has stopped in the error state,
    /// and has later polls flush those of its queues that complete here.
    ///
    /// Call it again after posting to such a QP, in place of ringing.
    pub fn flush_qp<B>(&mut self, queues: &mut impl Queues<B>, handle: u64, cause: Option<Cause>) {
        self.leave_service(queues, handle, QpState::Error);
        let Some(qp) = queues.qp(handle) else {
            return;
        };
        qp.set_state(QpState::Error);
        let evidence = &mut qp.evidence;
        evidence.cause = evidence.cause.or(cause);
        if let (Some(cause), None) = (evidence.cause, evidence.cqe) {
            evidence.status = cause.status();
        }
        if !self.flushes.iter().any(|flush| flush.qp == handle) {
            let due = self.ring.consumed() + u64::from(self.size());
            self.flushes.push_back(PendingFlush { qp: handle, due });
        }
    }

    /// Moves a QP that has not failed yet to `state`, and keeps a copy of its rings. Returns
    /// whether it was such a QP.
    pub(super) fn leave_service<B>(
        &self,
        queues: &mut impl Queues<B>,
        handle: u64,
        state: QpState,
    ) -> bool {
        let srq = queues.qp(handle).and_then(|qp| qp.info.srq);
        let shared = srq.and_then(|srq| Some(queues.srq(srq)?.snapshot()));
        let Some(qp) = queues.qp(handle).filter(|qp| !qp.state().has_failed()) else {
            return false;
        };
        let receives = qp.rq.as_ref().map(|rq| rq.ring.snapshot()).or(shared);
        qp.evidence.queues = Some((qp.sq.snapshot(), receives, self.ring.snapshot()));
        qp.evidence.state = qp.state();
        qp.set_state(state);
        true
    }

    /// Counts each flush's wait afresh, for a new ring.
    pub(super) fn postpone_flushes(&mut self) {
        let due = self.ring.consumed() + u64::from(self.size());
        self.flushes.iter_mut().for_each(|flush| flush.due = due);
    }

    /// Whether some QP waits to be flushed.
    #[inline(always)]
    pub fn is_flushing(&self) -> bool {
        !self.flushes.is_empty()
    }

    /// Flushes the next QP, and gives its handle. It gives none if the handler fills up first, or
    /// while CQEs wait that may report successes from before the stop.
    #[cold]
    #[inline(never)]
    pub fn flush_next<B>(
        &mut self,
        queues: &mut impl Queues<B>,
        handler: &mut impl Handler<B>,
    ) -> Option<u64> {
        // It stays listed until it has been flushed, in case the handler panics.
        let PendingFlush { qp: handle, due } = *self.flushes.front()?;
        if self.ring.consumed() < due && self.has_cqe() {
            return None;
        }
        if let Some(qp) = queues.qp(handle) {
            while self.flush_one(qp, handler)? {}
        }
        self.flushes.pop_front();
        Some(handle)
    }

    /// Ends one request, sends first. Returns whether there was one, unless the handler is full.
    fn flush_one<B>(&mut self, qp: &mut Qp<B>, handler: &mut impl Handler<B>) -> Option<bool> {
        let here = self.id();
        let has_send = qp.info.send_cq == here && qp.sq.outstanding() > 0;
        let rq = qp.rq.as_mut();
        let rq = rq.filter(|rq| qp.info.receive_cq == here && rq.ring.outstanding() > 0);
        if (has_send || rq.is_some()) && handler.is_full() {
            return None;
        }
        let (id, opcode, buffer, status, vendor_status) = if has_send {
            let code = qp.sq.failure.take().unwrap_or(request_status::FLUSHED);
            let slot = qp.sq.slots.slot(qp.sq.ring.oldest());
            let (entry, buffer) = (slot.entry, slot.take());
            qp.sq.retire(1);
            (
                entry.id,
                entry.opcode,
                buffer,
                WcStatus::of_send(code),
                code,
            )
        } else if let Some(rq) = rq {
            let code = rq.failure.take().unwrap_or(receive_status::FLUSHED);
            let slot = rq.slots.slot(rq.ring.oldest());
            let (id, buffer) = (std::mem::take(&mut slot.entry).id, slot.take());
            rq.ring.retire();
            rq.failed = rq.failed.wrapping_add(1);
            (
                id,
                Opcode::Receive,
                buffer,
                WcStatus::of_receive(code),
                code,
            )
        } else {
            return Some(false);
        };
        qp.evidence.has_lost_send |= has_send;
        qp.evidence.flushed += u64::from(status == WcStatus::WrFlushErr);
        let failed = Failed {
            opcode,
            status,
            vendor_status,
            ..self.flushed_receive(id, qp.qpn())
        };
        handler.failed(qp.info.handle, failed, self.hand_back(buffer));
        Some(true)
    }

    /// Flushes an SRQ whose QPs have all stopped, once this CQ has none of their entries left. The
    /// handler is given the handle `qp`, and must have room.
    pub fn flush_srq<B>(&mut self, srq: &mut Srq<B>, qp: u64, handler: &mut impl Handler<B>) {
        for (id, buffer) in srq.drain() {
            handler.failed(qp, self.flushed_receive(id, Qpn(0)), self.hand_back(buffer));
        }
    }

    fn flushed_receive(&self, id: u64, qpn: Qpn) -> Failed {
        Failed {
            id,
            opcode: Opcode::Receive,
            status: WcStatus::WrFlushErr,
            vendor_status: receive_status::FLUSHED,
            qpn,
            cq: self.id(),
            consumed: self.ring.consumed(),
        }
    }

    /// Forgets the completions of a QP that firmware has reset or destroyed. The receives that it
    /// took from `srq` become free.
    pub fn discard<B>(&mut self, handle: u64, mut srq: Option<&mut Srq<B>>) {
        self.flushes.retain(|flush| flush.qp != handle);
        self.ring.discard(|cqe| match cqe.parse() {
            Completion::Sent { handle: named, .. } | Completion::Terminal { handle: named, .. } => {
                named == handle
            }
            Completion::Received(receive) if receive.handle == handle => {
                let ended = srq.as_mut().and_then(|srq| srq.complete(receive.tag, 0));
                let buffers = ended.and_then(|(_, buffer)| buffer).iter().count();
                self.buffers = self.buffers.wrapping_sub(buffers);
                true
            }
            _ => false,
        });
    }
}
