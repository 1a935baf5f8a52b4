//! CQEs that report a failure or make no sense, and successes that the fast path leaves.

use bnxt_hsi::cqe::receive_status;

use super::{Cq, Failed, Handler, Queues, WcStatus};
use crate::queues::{Completion, Cqe, Opcode, RecvCompletion, WqeCopy};
use crate::{QpState, Qpn};

/// Why a CQE was refused.
type Refusal = &'static str;

const NO_SUCH_QP: Refusal = "the card named no QP";
const NO_SUCH_SEND: Refusal = "the card completed a send that was not outstanding";
const NO_SUCH_RECEIVE: Refusal =
    "the card completed a receive that was not outstanding, or with more bytes than it holds";
const WRONG_QUEUE: Refusal = "the card completed a receive of a kind that this QP does not have";

/// What is left to do about a CQE once it has been checked.
enum Verdict<B> {
    /// The handler filled up before its last send, so it stays in the CQ.
    Unfinished,
    Settled,
    /// A receive has ended, with this id and buffer.
    Receive(RecvCompletion, u64, Option<B>),
    /// The QP has failed. The copy is of the request that is to blame.
    QpError(WcStatus, u8, Option<WqeCopy>),
}

impl Cq {
    /// Deals with the next CQE, whatever it holds, for a handler that is not full. Returns whether
    /// there was one.
    #[cold]
    #[inline(never)]
    pub fn poll_one<B>(
        &mut self,
        queues: &mut impl Queues<B>,
        handler: &mut impl Handler<B>,
    ) -> bool {
        let Some(cqe) = self.ring.peek() else {
            return false;
        };
        let (handle, verdict) = match cqe.parse() {
            Completion::Sent {
                handle,
                consumer,
                status,
            } => (
                handle,
                self.check_sends(queues, handle, consumer, status, handler),
            ),
            Completion::Received(receive) => {
                (receive.handle, check_receive(queues, receive, handler))
            }
            Completion::Terminal { handle, consumer } => (
                handle,
                Ok(self.check_terminal(queues, handle, cqe, consumer, handler)),
            ),
            Completion::Discarded => (0, Ok(Verdict::Settled)),
            Completion::Unknown => (0, Err(NO_SUCH_QP)),
        };
        match verdict {
            Ok(Verdict::Unfinished) => return true,
            Ok(Verdict::Settled) => {}
            Ok(Verdict::Receive(receive, id, buffer)) => {
                self.end_receive(queues, cqe, &receive, id, buffer, handler);
                return true;
            }
            Ok(Verdict::QpError(status, vendor_status, wqe)) => {
                self.fail_qp(queues, handle, handler);
                blame(queues, handle, cqe, (status, vendor_status), wqe, None);
            }
            // A QP that it names can no longer be trusted to complete its work.
            Err(refusal) => {
                handler.refused();
                self.fail_qp(queues, handle, handler);
                blame(
                    queues,
                    handle,
                    cqe,
                    (WcStatus::GeneralErr, 0),
                    None,
                    Some(refusal),
                );
            }
        }
        self.consume();
        true
    }

    fn check_sends<B>(
        &mut self,
        queues: &mut impl Queues<B>,
        handle: u64,
        consumer: u16,
        vendor_status: u8,
        handler: &mut impl Handler<B>,
    ) -> Result<Verdict<B>, Refusal> {
        let status = WcStatus::of_send(vendor_status);
        let qp = match queues.qp(handle) {
            Some(qp) if status == WcStatus::WrFlushErr && qp.sq.failure.is_some() => {
                return Ok(Verdict::Settled);
            }
            Some(qp) => qp,
            None if status == WcStatus::WrFlushErr => return Ok(Verdict::Settled),
            None => return Err(NO_SUCH_QP),
        };
        let sq = &qp.sq;
        let succeeded = if status == WcStatus::Success {
            let count = sq.ring.count_before(consumer).ok_or(NO_SUCH_SEND)?;
            handler.traced(true, self.id(), self.ring.consumed());
            count
        } else if sq.outstanding() == 0 && !qp.state().has_failed() {
            return Err(NO_SUCH_SEND);
        } else if sq.failure.is_some() {
            0
        } else {
            // Without a usable index, blame the oldest request, as Linux's library always does.
            let position = |number| sq.slots.entry(number).wqe;
            sq.ring.count_before_failed(consumer, position).unwrap_or(0)
        };
        if !self.complete_sends(handle, qp, succeeded, handler) {
            return Ok(Verdict::Unfinished);
        }
        if status == WcStatus::Success {
            return Ok(Verdict::Settled);
        }
        let wqe = qp.sq.oldest().map(|wqe| qp.sq.ring.wqe(wqe));
        if wqe.is_some() {
            qp.sq.failure.get_or_insert(vendor_status);
        }
        Ok(Verdict::QpError(status, vendor_status, wqe))
    }

    /// The card has stopped the QP, and says how far its sends had got.
    fn check_terminal<B>(
        &mut self,
        queues: &mut impl Queues<B>,
        handle: u64,
        cqe: Cqe,
        consumer: Option<u16>,
        handler: &mut impl Handler<B>,
    ) -> Verdict<B> {
        if let Some(qp) = queues.qp(handle)
            && qp.info.send_cq == self.id()
            // After a failed CQE the index is no evidence that later sends succeeded.
            && qp.evidence.cqe.is_none()
            && qp.sq.failure.is_none()
            && let Some(count) = consumer.and_then(|at| qp.sq.ring.count_before(at))
            && !self.complete_sends(handle, qp, count, handler)
        {
            return Verdict::Unfinished;
        }
        if let Some(qp) = queues.qp(handle) {
            qp.evidence.terminal = Some(cqe);
        }
        Verdict::QpError(WcStatus::WrFlushErr, 0, None)
    }

    /// Consumes the CQE of a receive, and reports it.
    fn end_receive<B>(
        &mut self,
        queues: &mut impl Queues<B>,
        cqe: Cqe,
        receive: &RecvCompletion,
        id: u64,
        buffer: Option<B>,
        handler: &mut impl Handler<B>,
    ) {
        let (handle, status) = (receive.handle, WcStatus::of_receive(receive.status));
        if status != WcStatus::Success && !is_oversize_datagram(receive) {
            self.fail_qp(queues, handle, handler);
            blame(queues, handle, cqe, (status, receive.status), None, None);
        }
        let qpn = queues.qp(handle).map_or(Qpn(0), |qp| {
            if status == WcStatus::Success {
                qp.traffic.received += u64::from(qp.rq.is_none());
                qp.traffic.received_bytes += u64::from(receive.length);
            } else if let Some(rq) = &mut qp.rq {
                rq.failed = rq.failed.wrapping_add(1);
            }
            qp.evidence.flushed += u64::from(status == WcStatus::WrFlushErr);
            qp.qpn()
        });
        let (cq, consumed, buffer) = (self.id(), self.ring.consumed(), self.hand_back(buffer));
        // First, in case the handler panics.
        self.consume();
        if status == WcStatus::Success {
            self.counts.receives += 1;
            handler.traced(false, cq, consumed);
            return handler.received(handle, qpn, id, receive, buffer);
        }
        let failed = Failed {
            id,
            opcode: Opcode::Receive,
            status,
            vendor_status: receive.status,
            qpn,
            cq,
            consumed,
        };
        handler.failed(handle, failed, buffer);
    }

    fn fail_qp<B>(&self, queues: &mut impl Queues<B>, handle: u64, handler: &mut impl Handler<B>) {
        if self.leave_service(queues, handle, QpState::Failing) {
            handler.qp_failed(handle);
        }
    }
}

/// Any host can cause this, so it ends only its receive. If the card stops the QP too, it says so.
fn is_oversize_datagram(receive: &RecvCompletion) -> bool {
    receive.source_qpn.is_some() && WcStatus::of_receive(receive.status) == WcStatus::LocLenErr
}

fn check_receive<B>(
    queues: &mut impl Queues<B>,
    mut receive: RecvCompletion,
    handler: &mut impl Handler<B>,
) -> Result<Verdict<B>, Refusal> {
    // An SRQ's tags show no gap, so no message is delivered after a CQE that may have been one.
    let qp = queues.qp(receive.handle);
    if qp.is_some_and(|qp| qp.rq.is_none() && qp.evidence.refusal.is_some()) {
        if WcStatus::of_receive(receive.status) == WcStatus::Success {
            handler.withheld();
        }
        receive.status = receive_status::FLUSHED;
    }
    let status = WcStatus::of_receive(receive.status);
    let srq = match queues.qp(receive.handle) {
        Some(qp) if qp.is_datagram() != receive.source_qpn.is_some() => return Err(WRONG_QUEUE),
        Some(qp) if qp.rq.is_none() != receive.is_from_srq() => return Err(WRONG_QUEUE),
        Some(qp) => qp.info.srq,
        None if status == WcStatus::WrFlushErr => queues.former_srq(receive.handle),
        None => return Err(NO_SUCH_QP),
    };
    // An RDMA write's length is that of the write, and a failure's means nothing.
    let length = if receive.is_write() || status != WcStatus::Success {
        0
    } else {
        receive.length
    };
    let ended = if let Some(srq) = srq {
        // A stop does not hand an SRQ's receives back, so only this CQE can end this one.
        queues
            .srq(srq)
            .and_then(|srq| srq.complete(receive.tag, length))
    } else {
        let rq = queues.qp(receive.handle).and_then(|qp| qp.rq.as_mut());
        let Some(rq) = rq.filter(|rq| rq.failure.is_none()) else {
            return Ok(Verdict::Settled);
        };
        if status == WcStatus::WrFlushErr {
            return Ok(Verdict::QpError(status, receive.status, None));
        }
        if status.is_error() && !is_oversize_datagram(&receive) && rq.is_next(receive.tag) {
            rq.failure = Some(receive.status);
            return Ok(Verdict::QpError(
                status,
                receive.status,
                Some(rq.ring.oldest_wqe()),
            ));
        }
        rq.complete(receive.tag, length)
    };
    let (id, buffer) = ended.ok_or(NO_SUCH_RECEIVE)?;
    Ok(Verdict::Receive(receive, id, buffer))
}

/// Keeps the evidence, if this is the QP's first error.
fn blame<B>(
    queues: &mut impl Queues<B>,
    handle: u64,
    cqe: Cqe,
    (status, vendor_status): (WcStatus, u8),
    wqe: Option<WqeCopy>,
    refusal: Option<Refusal>,
) {
    let evidence = queues.qp(handle).map(|qp| &mut qp.evidence);
    if let Some(evidence) = evidence.filter(|evidence| evidence.cqe.is_none() && status.is_error())
    {
        (evidence.status, evidence.vendor_status) = (status, vendor_status);
        (evidence.cqe, evidence.wqe, evidence.refusal) = (Some(cqe), wqe, refusal);
    }
}
