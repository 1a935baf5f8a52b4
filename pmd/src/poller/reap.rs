//! The success path: CQEs that complete exactly what was expected.
//!
//! Each CQE is a private copy, and is checked in full before anything changes. One that fails a
//! check is left for [`Poller::reap_unusual`].

use bnxt_dma::Packet;
use bnxt_driver::queues::{Cqe, Head, SendRing, Shape};

use super::qp::{Qp, find, find_receiving};
use super::srq::Srq;
use super::{Common, Poller, QueueHandle, Sink, rarely};

/// Why reaping stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stop {
    /// The CQ is empty, or the budget is spent.
    Done,
    /// The next CQE needs a closer look.
    Unusual,
}

/// Held while a sink hears of a receive or a failure. If the sink panics and the CQE stayed, the
/// next poll would take it for that of a later request, and could lend a buffer that the card holds.
pub(super) struct ConsumeOnPanic<'a>(pub &'a mut Common);

impl ConsumeOnPanic<'_> {
    #[inline(always)]
    pub(super) fn cancel(self) {
        std::mem::forget(self);
    }
}

impl Drop for ConsumeOnPanic<'_> {
    fn drop(&mut self) {
        self.0.cq.advance(&mut self.0.ringer);
    }
}

/// Held while a sink hears of a send. If the sink panics, the sends from `next` on become
/// outstanding again, and the next poll finds their CQE still there.
struct ResumeOnPanic<'a> {
    ring: &'a mut SendRing,
    next: u32,
    succeeded: &'a mut usize,
}

impl Drop for ResumeOnPanic<'_> {
    fn drop(&mut self) {
        *self.succeeded -= self.ring.oldest().wrapping_sub(self.next) as usize;
        self.ring.unretire(self.next);
    }
}

impl Poller {
    #[inline(always)]
    pub(super) fn reap(&mut self, budget: usize, sink: &mut impl Sink) -> Stop {
        let mut head = self.common.cq.head();
        // Each step gives the next CQE's head, or a made-up one that ends the loop.
        while head.is_written() {
            if head.is(Shape::message(false, false)) {
                head = self.reap_messages::<false, false>(head, budget, sink);
                // Messages and their replies' acknowledgements often alternate.
                if !head.is_sent() {
                    continue;
                }
            } else if !head.is_sent() {
                head = if head.is(Shape::message(true, false)) {
                    self.reap_messages::<true, false>(head, budget, sink)
                } else if head.is(Shape::message(false, true)) {
                    self.reap_messages::<false, true>(head, budget, sink)
                } else if head.is(Shape::message(true, true)) {
                    self.reap_messages::<true, true>(head, budget, sink)
                } else {
                    return Stop::Unusual;
                };
                continue;
            }
            head = self.reap_sends(head, budget, sink);
        }
        Stop::Done
    }

    #[inline(always)]
    fn reap_sends(&mut self, head: Head, budget: usize, sink: &mut impl Sink) -> Head {
        let request = self.common.cq.read::<2>(head).request();
        let handle = QueueHandle(request.qp_handle.get());
        let Some(qp) = find(&mut self.qps, handle) else {
            return unusual();
        };
        let Some(count) = qp.state.sq.count_before(request.sq_consumer.get()) else {
            return unusual();
        };
        self.common.complete_sends(handle, qp, count, sink);
        self.common.next(budget)
    }

    /// Consumes a run of messages on one QP, which is looked up once.
    #[inline(always)]
    fn reap_messages<const DATAGRAM: bool, const SHARED: bool>(
        &mut self,
        head: Head,
        budget: usize,
        sink: &mut impl Sink,
    ) -> Head {
        let common = &mut self.common;
        let first = common.read_message::<DATAGRAM>(head);
        let handle = first.receipt(DATAGRAM).handle;
        if SHARED
            && let Some(qp) = find_receiving::<DATAGRAM, _>(&mut self.qps, handle)
            && let Some(srq) = qp.state.srq
            && let Some(srq) = Srq::find(&mut self.srqs, srq)
        {
            common.run::<DATAGRAM, SHARED>(
                first,
                budget,
                sink,
                #[inline(always)]
                |tag, length| srq.complete(tag, length),
            )
        } else if !SHARED
            && let Some(own) = find_receiving::<DATAGRAM, _>(&mut self.own_queues, handle)
        {
            common.run::<DATAGRAM, SHARED>(
                first,
                budget,
                sink,
                #[inline(always)]
                |tag, length| own.complete(tag, length),
            )
        } else {
            unusual()
        }
    }
}

/// Leaves the current CQE for a closer look.
#[inline(always)]
fn unusual() -> Head {
    rarely();
    Head::SHAPELESS
}

impl Common {
    /// Consumes a CQE. The budget is looked at only where the CQ rings anyway.
    #[inline(always)]
    fn next(&mut self, budget: usize) -> Head {
        if self.cq.advance(&mut self.ringer) && self.cq.polled() >= budget {
            return Head::UNWRITTEN;
        }
        self.cq.head()
    }

    /// Only a datagram's CQE has anything for us in its third word.
    #[inline(always)]
    fn read_message<const DATAGRAM: bool>(&self, head: Head) -> Cqe {
        if DATAGRAM {
            self.cq.read::<3>(head)
        } else {
            self.cq.read::<2>(head)
        }
    }

    /// Delivers `cqe` and its successors for as long as they are messages for the same QP.
    #[inline(always)]
    fn run<const DATAGRAM: bool, const SHARED: bool>(
        &mut self,
        mut cqe: Cqe,
        budget: usize,
        sink: &mut impl Sink,
        mut complete: impl FnMut(u32, u32) -> Option<(u64, Option<Packet>)>,
    ) -> Head {
        let handle = cqe.receipt(DATAGRAM).handle;
        loop {
            let receipt = cqe.receipt(DATAGRAM);
            let tag = if DATAGRAM {
                receipt.tag
            } else {
                cqe.unmasked_tag()
            };
            let Some((id, packet)) = complete(tag, receipt.length) else {
                return unusual();
            };
            let packet = self.count_receive(packet, receipt.length);
            let unwinding = ConsumeOnPanic(self);
            sink.received(QueueHandle(handle), id, &receipt, packet);
            unwinding.cancel();
            let head = self.next(budget);
            if !head.is(Shape::message(DATAGRAM, SHARED)) {
                return head;
            }
            cqe = self.read_message::<DATAGRAM>(head);
            if cqe.receipt(DATAGRAM).handle != handle {
                return head;
            }
        }
    }

    /// Counts a receive that has succeeded, and gives its packet the message's length.
    #[inline(always)]
    pub(super) fn count_receive(
        &mut self,
        mut packet: Option<Packet>,
        length: u32,
    ) -> Option<Packet> {
        self.succeeded.receives += 1;
        if let Some(packet) = &mut packet {
            self.packets -= 1;
            packet.set_len_clamped(length as usize);
        }
        packet
    }

    /// Ends the QP's `count` oldest sends, which have succeeded.
    #[inline(always)]
    pub(super) fn complete_sends(
        &mut self,
        handle: QueueHandle,
        qp: &mut Qp,
        count: u32,
        sink: &mut impl Sink,
    ) {
        let mut number = qp.state.sq.oldest();
        let end = number.wrapping_add(count);
        qp.state.sq.retire(count);
        self.succeeded.sends += count as usize;
        while number != end {
            let slot = qp.sends.slot(number);
            if slot.note.quiet > 0 {
                number = number.wrapping_add(end.wrapping_sub(number).min(slot.note.quiet.into()));
                continue;
            }
            number = number.wrapping_add(1);
            let packet = slot.take();
            if packet.is_some() {
                self.packets -= 1;
            }
            if slot.note.signalled {
                let unwinding = ResumeOnPanic {
                    ring: &mut qp.state.sq,
                    next: number,
                    succeeded: &mut self.succeeded.sends,
                };
                sink.sent(handle, slot.note.id, slot.note.kind, packet);
                std::mem::forget(unwinding);
            }
        }
    }
}
