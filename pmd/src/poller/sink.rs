//! Where a poller's completions go.

use std::sync::Arc;

use bnxt_diag::{CompletionStatus, Direction, DropReason, Failure, Probe};
use bnxt_dma::Packet;
use bnxt_driver::qp::{self, Handler, SendCompletion};
use bnxt_driver::queues::{Opcode, RecvCompletion};
use bnxt_driver::{CqId, Qpn};
use bnxt_fabric::record;

use super::QueueHandle;
use super::mailbox::{Mailbox, Report};

/// Hears what a poller finds. Every work request ends in exactly one of the first three calls,
/// except that a send that succeeds unsignalled ends in none.
pub(crate) trait Sink {
    /// A signalled request of a send queue succeeded.
    fn sent(&mut self, qp: QueueHandle, id: u64, opcode: Opcode, packet: Option<Packet>);

    /// A message arrived. A packet's window starts where it was posted, and has the message's
    /// length; none, if the message was an RDMA write.
    fn received(
        &mut self,
        qp: QueueHandle,
        id: u64,
        completion: &RecvCompletion,
        packet: Option<Packet>,
    );

    /// A work request failed or was flushed. The card is done with its memory, and its packet is
    /// back in the pool.
    fn failed(&mut self, qp: QueueHandle, failure: Failed);

    /// The QP is gone, and its handle is stale. `status` is its first error, or `Success`.
    fn closed(&mut self, qp: QueueHandle, status: CompletionStatus);

    /// Looks at the owner's own queues from the control path, after
    /// [`PollerControl::wake`](super::PollerControl::wake) and at other times. `is_open` tells
    /// whether a QP has yet to be reported as closed. Returns how many things it found.
    fn woken(&mut self, is_open: impl FnMut(QueueHandle) -> bool) -> usize;
}

/// A work request that was not done.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Failed {
    pub id: u64,
    pub direction: Direction,
    pub opcode: Opcode,
    pub status: CompletionStatus,
    pub vendor_status: u8,
}

/// Counts and traces what the CQ reports, and passes it on to a sink.
pub(super) struct SinkHandler<'a, S> {
    pub sink: &'a mut S,
    pub probe: &'a Probe,
    pub mailbox: &'a Arc<Mailbox>,
}

impl<S: Sink> Handler<Packet> for SinkHandler<'_, S> {
    #[inline(always)]
    fn sent(&mut self, qp: u64, id: u64, completion: SendCompletion, packet: Option<Packet>) {
        self.sink
            .sent(QueueHandle(qp), id, completion.opcode, packet);
    }

    #[inline(always)]
    fn received(
        &mut self,
        qp: u64,
        _: Qpn,
        id: u64,
        completion: &RecvCompletion,
        mut packet: Option<Packet>,
    ) {
        if let Some(packet) = &mut packet {
            let len = if completion.is_write() {
                0
            } else {
                completion.length
            };
            packet.set_len_clamped(len as usize);
        }
        self.sink.received(QueueHandle(qp), id, completion, packet);
    }

    fn failed(&mut self, qp: u64, failed: qp::Failed, packet: Option<Packet>) {
        drop(packet);
        let failure = record::failure(&failed);
        self.probe.failed(failure);
        let Failure {
            direction,
            status,
            vendor_status,
            ..
        } = failure;
        let failed = Failed {
            id: failed.id,
            direction,
            opcode: failed.opcode,
            status,
            vendor_status,
        };
        self.sink.failed(QueueHandle(qp), failed);
    }

    fn qp_failed(&mut self, qp: u64) {
        self.mailbox.report(Report::Failed(QueueHandle(qp)));
    }

    fn refused(&mut self) {
        self.probe.dropped(DropReason::BadCompletion, 1);
    }

    fn withheld(&mut self) {
        self.probe.dropped(DropReason::ReceiveFailed, 1);
    }

    fn traced(&mut self, is_send: bool, cq: CqId, consumed: u64) {
        let direction = if is_send {
            Direction::Send
        } else {
            Direction::Receive
        };
        self.probe.trace_success(direction, cq.0, consumed);
    }
}

/// The sink of a poller whose owner has gone.
pub(super) struct Discard;

impl Sink for Discard {
    fn sent(&mut self, _: QueueHandle, _: u64, _: Opcode, _: Option<Packet>) {}
    fn received(&mut self, _: QueueHandle, _: u64, _: &RecvCompletion, _: Option<Packet>) {}
    fn failed(&mut self, _: QueueHandle, _: Failed) {}
    fn closed(&mut self, _: QueueHandle, _: CompletionStatus) {}

    fn woken(&mut self, _: impl FnMut(QueueHandle) -> bool) -> usize {
        0
    }
}
