//! The flush and error paths, CQEs that make no sense, and successes while they are traced.

use bnxt_diag::{Class, CompletionStatus, Direction, DropReason, Failure};
use bnxt_driver::queues::{Completion, Cqe, RecvCompletion, WqeCopy};
use bnxt_hsi::cqe::{STATUS_OK, receive_flags};
use bnxt_hsi::wqe::kind::RECEIVE;

use super::qp::{Tenancy, find};
use super::reap::ConsumeOnPanic;
use super::srq::Srq;
use super::{Common, Failed, Poller, QueueHandle, Sink, status};

/// Why a CQE was refused.
type Objection = &'static str;

const NO_SUCH_SEND: Objection = "the card completed a send that was not outstanding";
const NO_SUCH_RECEIVE: Objection =
    "the card completed a receive that was not outstanding, or with more bytes than it holds";
const WRONG_QUEUE: Objection = "the card completed a receive of a kind that this QP does not have";

impl Poller {
    /// Consumes the next CQE, whatever it holds.
    #[cold]
    #[inline(never)]
    pub(super) fn reap_unusual(&mut self, cqe: Cqe, sink: &mut impl Sink) {
        // The QP may be newer than the last poll.
        self.take_orders();
        let completion = cqe.parse();
        let handle = QueueHandle(match completion {
            Completion::Sent { handle, .. } | Completion::Terminal { handle, .. } => handle,
            Completion::Received(receipt) => receipt.handle,
            Completion::Unknown => 0,
        });
        let known = self
            .tenancies
            .get(handle.index())
            .is_some_and(|entry| entry.handle == handle.0);
        let outcome = match completion {
            _ if !known || handle.0 == 0 => Err("the card named no QP"),
            Completion::Sent {
                consumer, status, ..
            } => self.end_sends(handle, consumer, status, cqe, sink),
            Completion::Received(receipt) => self.end_receive(handle, &receipt, cqe, sink),
            Completion::Terminal { consumer, .. } => {
                self.end_qp(handle, consumer, sink);
                Ok(())
            }
            Completion::Unknown => Ok(()),
        };
        if let Err(objection) = outcome {
            self.refuse(handle, objection, cqe);
        }
        self.common.cq.advance(&mut self.common.ringer);
    }

    /// Counts a CQE that matches no work request. A QP that it names can no longer be trusted to
    /// complete its work, so it fails.
    fn refuse(&mut self, handle: QueueHandle, objection: Objection, cqe: Cqe) {
        self.common.probe.dropped(DropReason::BadCompletion, 1);
        self.blame(
            handle,
            CompletionStatus::GeneralErr,
            0,
            cqe,
            None,
            Some(objection),
        );
    }

    /// Winds a QP down, and keeps the evidence if this is its first error.
    fn blame(
        &mut self,
        handle: QueueHandle,
        status: CompletionStatus,
        vendor_status: u8,
        cqe: Cqe,
        wqe: Option<WqeCopy>,
        detail: Option<Objection>,
    ) {
        self.wind_down(handle);
        let Some(qp) = find(&mut self.qps, handle) else {
            return;
        };
        let evidence = &mut qp.state.end.evidence;
        if evidence.cqe.is_none() && status.class() == Class::Error {
            (evidence.status, evidence.vendor_status) = (status, vendor_status);
            (evidence.cqe, evidence.wqe, evidence.detail) = (Some(cqe), wqe, detail);
        }
    }

    fn end_sends(
        &mut self,
        handle: QueueHandle,
        consumer: u16,
        vendor_status: u8,
        cqe: Cqe,
        sink: &mut impl Sink,
    ) -> Result<(), Objection> {
        let status = status::of_send(vendor_status);
        let Some(qp) = find(&mut self.qps, handle) else {
            return (status.class() == Class::Flush)
                .then_some(())
                .ok_or(NO_SUCH_SEND);
        };
        let ring = &qp.state.sq;
        if qp.state.end.flushed {
            self.blame(handle, status, vendor_status, cqe, None, None);
            return Ok(());
        }
        if vendor_status == STATUS_OK {
            let count = ring.count_before(consumer).ok_or(NO_SUCH_SEND)?;
            self.common.trace_success(Direction::Send);
            self.common.complete_sends(handle, qp, count, sink);
            return Ok(());
        }
        if ring.outstanding() == 0 {
            return Err(NO_SUCH_SEND);
        }
        // Without a usable index, blame the oldest request, as Linux's library always does.
        let succeeded = ring.count_before_failed(consumer, |number| qp.sends.note(number).wqe);
        self.common
            .complete_sends(handle, qp, succeeded.unwrap_or(0), sink);
        let wqe = qp.state.sq.wqe(qp.sends.note(qp.state.sq.oldest()).wqe);
        self.blame(handle, status, vendor_status, cqe, Some(wqe), None);
        if let Some(qp) = find(&mut self.qps, handle) {
            let unwinding = ConsumeOnPanic(&mut self.common);
            unwinding
                .0
                .fail_send(handle, qp, status, vendor_status, sink);
            unwinding.cancel();
        }
        Ok(())
    }

    fn end_receive(
        &mut self,
        handle: QueueHandle,
        receipt: &RecvCompletion,
        cqe: Cqe,
        sink: &mut impl Sink,
    ) -> Result<(), Objection> {
        let status = status::of_receive(receipt.status);
        let Tenancy { srq, .. } = self.tenancies[handle.index()];
        let qp = find(&mut self.qps, handle);
        let datagram = receipt.source_qpn.is_some();
        if srq.is_some() != (receipt.flags & receive_flags::SRQ != 0) {
            return Err(WRONG_QUEUE);
        }
        match &qp {
            Some(qp) if qp.state.datagram != datagram => return Err(WRONG_QUEUE),
            None if status.class() != Class::Flush => return Err(NO_SUCH_RECEIVE),
            _ => {}
        }
        // An RDMA write's length is that of the write, and a failure's means nothing.
        let is_write = !datagram && receipt.flags & receive_flags::RDMA_WRITE != 0;
        let length = if is_write || receipt.status != STATUS_OK {
            0
        } else {
            receipt.length
        };

        let mut wqe = None;
        let ended = match (srq, qp) {
            (Some(srq), _) => {
                Srq::find(&mut self.srqs, srq).and_then(|srq| srq.complete(receipt.tag, length))
            }
            (None, Some(qp)) if !qp.state.end.flushed => find(&mut self.own_queues, handle)
                .and_then(|own| {
                    wqe = Some(own.ring.oldest_wqe());
                    own.complete(receipt.tag, length)
                }),
            (None, _) => {
                self.blame(handle, status, receipt.status, cqe, None, None);
                return Ok(());
            }
        };
        let (id, packet) = ended.ok_or(NO_SUCH_RECEIVE)?;
        if receipt.status == STATUS_OK {
            self.common.trace_success(Direction::Receive);
            let packet = self.common.count_receive(packet, length);
            let unwinding = ConsumeOnPanic(&mut self.common);
            sink.received(handle, id, receipt, packet);
            unwinding.cancel();
            return Ok(());
        }
        self.common.packets -= usize::from(packet.is_some());
        self.blame(handle, status, receipt.status, cqe, wqe, None);
        let state = find(&mut self.qps, handle).map(|qp| &mut qp.state);
        let qpn = state.map_or(0, |state| {
            state.end.evidence.flushed += u64::from(status.class() == Class::Flush);
            state.qpn
        });
        let failed = Failed::receive(id, status, receipt.status);
        let unwinding = ConsumeOnPanic(&mut self.common);
        unwinding.0.fail(handle, qpn, failed, sink);
        unwinding.cancel();
        Ok(())
    }

    /// The card will write no more CQEs for this QP, so its flush is due at once.
    fn end_qp(&mut self, handle: QueueHandle, consumer: Option<u16>, sink: &mut impl Sink) {
        if let Some(qp) = find(&mut self.qps, handle)
            // After a failed send the index is no evidence that later ones succeeded.
            && qp.state.end.evidence.cqe.is_none()
            && let Some(count @ 1..) = consumer.and_then(|at| qp.state.sq.count_before(at))
        {
            self.common.complete_sends(handle, qp, count, sink);
        }
        self.wind_down(handle);
        if let Some(qp) = find(&mut self.qps, handle) {
            qp.state.end.terminated = true;
        }
    }
}

impl Failed {
    pub(super) fn receive(id: u64, status: CompletionStatus, vendor_status: u8) -> Self {
        Self {
            id,
            direction: Direction::Receive,
            kind: RECEIVE,
            status,
            vendor_status,
        }
    }
}

impl Common {
    fn trace_success(&self, direction: Direction) {
        self.probe
            .trace_success(direction, self.cq.id(), self.cq.consumed());
    }

    /// Ends the oldest send without success. Its packet stays shelved until the QP has stopped.
    pub(super) fn fail_send(
        &mut self,
        handle: QueueHandle,
        qp: &mut super::qp::Qp,
        status: CompletionStatus,
        vendor_status: u8,
        sink: &mut impl Sink,
    ) {
        let state = &mut qp.state;
        let note = qp.sends.note(state.sq.oldest());
        let (id, kind, direction) = (note.id, note.kind, Direction::Send);
        state.sq.retire(1);
        state.end.evidence.flushed += u64::from(status.class() == Class::Flush);
        self.fail(
            handle,
            state.qpn,
            Failed {
                id,
                direction,
                kind,
                status,
                vendor_status,
            },
            sink,
        );
    }

    /// Counts, traces and reports a flush or an error.
    pub(super) fn fail(&self, handle: QueueHandle, qpn: u32, failed: Failed, sink: &mut impl Sink) {
        self.probe.failed(Failure {
            direction: failed.direction,
            cq: self.cq.id(),
            completion: self.cq.consumed(),
            qpn,
            status: failed.status,
            vendor_status: failed.vendor_status,
        });
        sink.failed(handle, failed);
    }
}
