//! The success path: CQEs that complete exactly what was expected.
//!
//! Each CQE is a private copy, and is checked in full before anything changes. One that fails a
//! check is left for [`Cq::poll_one`].

use super::{Cq, Handler, Qp, QpTraffic, Queues, SendCompletion};
use crate::Qpn;
use crate::queues::{Cqe, Head, SendRing, Shape};

/// Why [`Cq::poll_successes`] returned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pause {
    /// The CQ is empty, the budget is spent or the handler is full.
    Done,
    /// The next CQE needs [`Cq::poll_one`].
    SlowPath,
}

/// Marks every way to its call as unlikely; `cold_path` marks only the nearest branch.
///
/// The compiler otherwise takes each check for an even chance, and after a few of them stops
/// inlining.
#[cold]
#[inline(never)]
pub fn rarely() {
    std::hint::black_box(());
}

/// Held while a handler hears of a receive. If it panics and the CQE stayed, the next poll would
/// take the CQE for that of a later request, and could lend a buffer that the card holds.
struct ConsumeOnPanic<'a>(&'a mut Cq);

impl Drop for ConsumeOnPanic<'_> {
    fn drop(&mut self) {
        self.0.consume();
    }
}

/// Held while a handler hears of a send. If it panics or is full, the sends from `next` on become
/// outstanding again, and the next poll finds their CQE still there.
struct ResumeLater<'a> {
    ring: &'a mut SendRing,
    next: u32,
    succeeded: &'a mut usize,
}

impl Drop for ResumeLater<'_> {
    fn drop(&mut self) {
        *self.succeeded -= self.ring.oldest().wrapping_sub(self.next) as usize;
        self.ring.unretire(self.next);
    }
}

impl Cq {
    /// Reports successes, to a handler that is not full. Once `budget` CQEs have been
    /// [`polled`](Self::polled), it stops at the CQ's next doorbell.
    #[inline(always)]
    pub fn poll_successes<B>(
        &mut self,
        queues: &mut impl Queues<B>,
        budget: usize,
        handler: &mut impl Handler<B>,
    ) -> Pause {
        let mut head = self.ring.head();
        // Each step gives the next CQE's head, or a made-up one that ends the loop.
        while head.is_written() {
            if head.is(Shape::message(false, false)) {
                head = self.poll_messages::<false, false, B>(head, queues, budget, handler);
                // Messages and their replies' acknowledgements often alternate.
                if !head.is_sent() {
                    continue;
                }
            } else if !head.is_sent() {
                head = if head.is(Shape::message(true, false)) {
                    self.poll_messages::<true, false, B>(head, queues, budget, handler)
                } else if head.is(Shape::message(false, true)) {
                    self.poll_messages::<false, true, B>(head, queues, budget, handler)
                } else if head.is(Shape::message(true, true)) {
                    self.poll_messages::<true, true, B>(head, queues, budget, handler)
                } else {
                    return Pause::SlowPath;
                };
                continue;
            }
            head = self.poll_sends(head, queues, budget, handler);
        }
        Pause::Done
    }

    #[inline(always)]
    fn poll_sends<B>(
        &mut self,
        head: Head,
        queues: &mut impl Queues<B>,
        budget: usize,
        handler: &mut impl Handler<B>,
    ) -> Head {
        let request = self.ring.read::<2>(head).request();
        let handle = request.qp_handle.get();
        let Some(qp) = queues.qp(handle) else {
            return slow_path();
        };
        let Some(count) = qp.sq.ring.count_before(request.sq_consumer.get()) else {
            return slow_path();
        };
        if !self.complete_sends(handle, qp, count, handler) {
            return Head::UNWRITTEN;
        }
        self.next(budget, handler)
    }

    /// Consumes a run of messages on one QP, which is looked up once.
    #[inline(always)]
    fn poll_messages<const DATAGRAM: bool, const SHARED: bool, B>(
        &mut self,
        head: Head,
        queues: &mut impl Queues<B>,
        budget: usize,
        handler: &mut impl Handler<B>,
    ) -> Head {
        let first = self.read_message::<DATAGRAM>(head);
        let Some(qp) = queues.qp(first.receive(DATAGRAM).handle) else {
            return slow_path();
        };
        let qpn = qp.qpn();
        if qp.expected != Shape::message(DATAGRAM, SHARED) {
            slow_path()
        } else if !SHARED && let Some(rq) = &mut qp.rq {
            self.run::<DATAGRAM, SHARED, B>(
                first,
                qpn,
                budget,
                handler,
                #[inline(always)]
                |tag, length| counted(rq.complete(tag, length), &mut qp.traffic, length),
            )
        } else if SHARED
            && let Some(srq) = qp.info.srq
            && let Some(srq) = queues.srq(srq)
        {
            let (handle, mut traffic) = (first.receive(DATAGRAM).handle, QpTraffic::default());
            // The SRQ is borrowed from `queues`, so the QP is looked up again after the run.
            let head = self.run::<DATAGRAM, SHARED, B>(
                first,
                qpn,
                budget,
                handler,
                #[inline(always)]
                |tag, length| counted(srq.complete(tag, length), &mut traffic, length),
            );
            if let Some(qp) = queues.qp(handle) {
                qp.traffic.received += traffic.received;
                qp.traffic.received_bytes += traffic.received_bytes;
            }
            head
        } else {
            slow_path()
        }
    }

    /// Consumes a CQE. Returns whether the card was told, as it is now and then.
    #[inline(always)]
    pub(super) fn consume(&mut self) -> bool {
        self.ring.advance(&mut self.doorbell)
    }

    /// Consumes a CQE, and gives the next one's head unless the poll is over.
    #[inline(always)]
    fn next<B>(&mut self, budget: usize, handler: &impl Handler<B>) -> Head {
        // The budget is looked at only where the CQ rings anyway.
        if (self.consume() && self.polled() >= budget) || handler.is_full() {
            return Head::UNWRITTEN;
        }
        self.ring.head()
    }

    /// Only a datagram's CQE has anything for us in its third word.
    #[inline(always)]
    fn read_message<const DATAGRAM: bool>(&self, head: Head) -> Cqe {
        if DATAGRAM {
            self.ring.read::<3>(head)
        } else {
            self.ring.read::<2>(head)
        }
    }

    /// Delivers `cqe` and its successors for as long as they are messages for the same QP.
    #[inline(always)]
    fn run<const DATAGRAM: bool, const SHARED: bool, B>(
        &mut self,
        mut cqe: Cqe,
        qpn: Qpn,
        budget: usize,
        handler: &mut impl Handler<B>,
        mut complete: impl FnMut(u32, u32) -> Option<(u64, Option<B>)>,
    ) -> Head {
        let handle = cqe.receive(DATAGRAM).handle;
        loop {
            let completion = cqe.receive(DATAGRAM);
            let tag = if DATAGRAM {
                completion.tag
            } else {
                cqe.unmasked_tag()
            };
            let Some((id, buffer)) = complete(tag, completion.length) else {
                return slow_path();
            };
            self.counts.receives += 1;
            let buffer = self.hand_back(buffer);
            let unwinding = ConsumeOnPanic(self);
            handler.received(handle, qpn, id, &completion, buffer);
            std::mem::forget(unwinding);
            let head = self.next(budget, handler);
            if !head.is(Shape::message(DATAGRAM, SHARED)) {
                return head;
            }
            cqe = self.read_message::<DATAGRAM>(head);
            if cqe.receive(DATAGRAM).handle != handle {
                return head;
            }
        }
    }

    /// Ends the QP's `count` oldest sends, which have succeeded. Returns false if the handler
    /// filled up first.
    #[inline(always)]
    pub(super) fn complete_sends<B>(
        &mut self,
        handle: u64,
        qp: &mut Qp<B>,
        count: u32,
        handler: &mut impl Handler<B>,
    ) -> bool {
        let (sq, qpn) = (&mut qp.sq, qp.info.qpn);
        let mut number = sq.ring.oldest();
        let end = number.wrapping_add(count);
        sq.retire(count);
        self.counts.sends += count as usize;
        while number != end {
            let slot = sq.slots.slot(number);
            if slot.entry.silent > 0 {
                number =
                    number.wrapping_add(end.wrapping_sub(number).min(slot.entry.silent.into()));
                continue;
            }
            number = number.wrapping_add(1);
            let buffer = self.hand_back(slot.take());
            if slot.entry.signalled {
                let completion = SendCompletion {
                    qpn,
                    opcode: slot.entry.opcode,
                    length: sq.ring.length(slot.entry.wqe, slot.entry.opcode),
                };
                let rest = ResumeLater {
                    ring: &mut sq.ring,
                    next: number,
                    succeeded: &mut self.counts.sends,
                };
                handler.sent(handle, slot.entry.id, completion, buffer);
                if handler.is_full() && number != end {
                    return false;
                }
                std::mem::forget(rest);
            }
        }
        true
    }
}

#[inline(always)]
fn counted<T>(receive: Option<T>, traffic: &mut QpTraffic, length: u32) -> Option<T> {
    let receive = receive?;
    traffic.count_receive(length);
    Some(receive)
}

/// Leaves the current CQE for [`Cq::poll_one`].
#[inline(always)]
fn slow_path() -> Head {
    rarely();
    Head::SHAPELESS
}
