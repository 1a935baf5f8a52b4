//! The success path: CQEs that complete exactly what was expected.
//!
//! Each CQE is a private copy, and is checked in full before anything changes. One that fails a
//! check is left for [`Lane::reap_unusual`].

use bnxt_diag::{Class, Direction};
use bnxt_dma::{Packet, Shelf};
use bnxt_driver::queues::{Completion, Cqe, ReceiveRing};
use bnxt_hsi::cqe::{STATUS_OK, kind, receive_flags};

use super::qp::{Entry, Qp, ReceiveNote};
use super::srq::Srq;
use super::{Common, Handle, Lane, Sink};

impl Lane {
    /// Returns how many CQEs it consumed.
    #[inline(always)]
    pub(super) fn reap(&mut self, budget: usize, sink: &mut impl Sink) -> usize {
        let mut left = budget;
        while left > 0 {
            let Some(cqe) = self.common.cq.peek() else {
                break;
            };
            let consumed = match cqe.kind() {
                kind::REQUEST => self.reap_sends(&cqe, sink),
                kind::RECEIVE_RC => self.reap_receives::<false>(cqe, left, sink),
                kind::RECEIVE_UD => self.reap_receives::<true>(cqe, left, sink),
                _ => None,
            };
            left -= consumed.unwrap_or_else(|| self.reap_unusual(cqe, sink));
        }
        budget - left
    }

    #[inline(always)]
    fn reap_sends(&mut self, cqe: &Cqe, sink: &mut impl Sink) -> Option<usize> {
        let Completion::Sent {
            handle,
            consumer,
            status: STATUS_OK,
        } = cqe.parse()
        else {
            return None;
        };
        let qp = Entry::find(&mut self.qps, Handle(handle))?;
        let count = qp.state.sq.count_before(consumer)?;
        self.common.complete_sends(Handle(handle), qp, count, sink);
        self.common.advance();
        Some(1)
    }

    /// Consumes a run of receives on one QP, which is looked up once.
    #[inline(always)]
    fn reap_receives<const DATAGRAM: bool>(
        &mut self,
        first: Cqe,
        budget: usize,
        sink: &mut impl Sink,
    ) -> Option<usize> {
        let handle = Handle(first.receipt(DATAGRAM).handle);
        let qp = Entry::find(&mut self.qps, handle).filter(|qp| qp.state.datagram == DATAGRAM)?;
        let count = match &mut qp.state.rq {
            Some(ring) => {
                let complete = |tag, length| complete_own(ring, &mut qp.receives, tag, length);
                self.common
                    .run::<DATAGRAM, 0>(first, budget, complete, sink)
            }
            None => {
                let srq = Srq::find(&mut self.srqs, qp.state.srq?)?;
                let complete = |tag, length| srq.complete(tag, length);
                self.common
                    .run::<DATAGRAM, { receive_flags::SRQ }>(first, budget, complete, sink)
            }
        };
        (count > 0).then_some(count)
    }
}

/// Ends the oldest receive of a QP's own queue, if it has this tag and `length` bytes fit it.
#[inline(always)]
pub(super) fn complete_own(
    ring: &mut ReceiveRing,
    shelf: &mut Shelf<ReceiveNote>,
    tag: u32,
    length: u32,
) -> Option<(u64, Option<Packet>)> {
    let slot = shelf.slot(ring.oldest());
    if tag != ring.next_tag() || length >= slot.note.length_bound {
        return None;
    }
    slot.note.length_bound = 0;
    ring.retire();
    Some((slot.note.id, slot.take()))
}

impl Common {
    #[inline(always)]
    pub(super) fn advance(&mut self) {
        self.cq.advance(&mut self.ringer);
    }

    /// Delivers `cqe` and its successors for as long as they are plain messages for the same QP.
    #[inline(always)]
    fn run<const DATAGRAM: bool, const SRQ_FLAG: u16>(
        &mut self,
        mut cqe: Cqe,
        budget: usize,
        mut complete: impl FnMut(u32, u32) -> Option<(u64, Option<Packet>)>,
        sink: &mut impl Sink,
    ) -> usize {
        let handle = cqe.receipt(DATAGRAM).handle;
        let mut count = 0;
        while cqe.is_message::<DATAGRAM, SRQ_FLAG>() {
            let receipt = cqe.receipt(DATAGRAM);
            if receipt.handle != handle {
                break;
            }
            let Some((id, packet)) = complete(receipt.tag, receipt.length) else {
                break;
            };
            self.advance();
            count += 1;
            let packet = self.unshelve(packet, receipt.length);
            sink.received(Handle(handle), id, &receipt, packet);
            match self.cq.peek() {
                Some(next) if count < budget => cqe = next,
                _ => break,
            }
        }
        self.count_receives(self.cq.consumed() - count as u64, count);
        count
    }

    /// Gives a packet the length of its message, which has been checked against its buffer.
    #[inline(always)]
    pub(super) fn unshelve(&mut self, packet: Option<Packet>, length: u32) -> Option<Packet> {
        let mut packet = packet?;
        self.packets -= 1;
        packet.set_len_clamped(length as usize);
        Some(packet)
    }

    /// Counts and traces `count` CQEs, from number `first` on, as receives.
    #[inline(always)]
    pub(super) fn count_receives(&self, first: u64, count: usize) {
        self.probe
            .completed(Direction::Receive, Class::Success, count as u64);
        if self.probe.tracing().any_success() {
            self.trace(Direction::Receive, first, count);
        }
    }

    /// Ends the QP's `count` oldest sends, which the current CQE says have succeeded.
    #[inline(always)]
    pub(super) fn complete_sends(
        &mut self,
        handle: Handle,
        qp: &mut Qp,
        count: u32,
        sink: &mut impl Sink,
    ) {
        self.probe
            .completed(Direction::Send, Class::Success, count.into());
        if self.probe.tracing().any_success() {
            self.trace(Direction::Send, self.cq.consumed(), 1);
        }
        let ring = &mut qp.state.sq;
        for _ in 0..count {
            let slot = qp.sends.slot(ring.oldest());
            ring.retire(1);
            let packet = slot.take();
            self.packets -= usize::from(packet.is_some());
            if slot.note.signalled {
                sink.sent(handle, slot.note.id, slot.note.kind, packet);
            }
        }
    }

    #[cold]
    #[inline(never)]
    fn trace(&self, direction: Direction, first: u64, count: usize) {
        for completion in (first..).take(count) {
            self.probe
                .trace_success(direction, self.cq.id(), completion);
        }
    }
}
