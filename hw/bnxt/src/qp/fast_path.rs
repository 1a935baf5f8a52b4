//! The success path: CQEs that complete exactly what was expected.
//!
//! Each CQE is a private copy, and is checked in full before anything changes. One that fails a
//! check is left for [`Cq::poll_one`].

use super::receive::Intake;
use super::{Cq, Handler, Qp, QpTraffic, Queues, SendCompletion};
use crate::Qpn;
use crate::queues::{Cqe, Head, RecvCompletion, SendRing, Shape};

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

/// The receive CQEs that one loop takes. Each loop is compiled for its own kind.
#[derive(Clone, Copy)]
struct Kind {
    is_datagram: bool,
    is_shared: bool,
    /// They have no flags, so there is no immediate or key to decode.
    is_bare: bool,
}

const MESSAGES: Kind = Kind {
    is_datagram: false,
    is_shared: false,
    is_bare: false,
};
const BARE: Kind = Kind {
    is_bare: true,
    ..MESSAGES
};
const DATAGRAMS: Kind = Kind {
    is_datagram: true,
    ..MESSAGES
};
const SHARED_MESSAGES: Kind = Kind {
    is_shared: true,
    ..MESSAGES
};
const SHARED_DATAGRAMS: Kind = Kind {
    is_shared: true,
    ..DATAGRAMS
};

impl Kind {
    #[inline(always)]
    fn shape(self) -> Shape {
        Shape::message(self.is_datagram, self.is_shared)
    }

    #[inline(always)]
    fn admits(self, head: Head) -> bool {
        if self.is_bare {
            head.is_bare_message()
        } else {
            head.is(self.shape())
        }
    }

    #[inline(always)]
    fn decode(self, cqe: Cqe) -> RecvCompletion {
        let mut completion = cqe.receive(self.is_datagram);
        if self.is_bare {
            (
                completion.flags,
                completion.immediate,
                completion.invalidated_key,
            ) = (0, None, None);
        }
        completion
    }
}

/// Held while a handler hears of a receive. If it panics and the CQE stayed, the next poll would
/// take the CQE for that of a later request, and could lend a buffer that the card holds.
struct ConsumeOnPanic<'a>(&'a mut Cq);

impl Drop for ConsumeOnPanic<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.consume();
    }
}

/// Held while a handler hears of a send. If it panics or is full, the sends from `next` on become
/// outstanding again, and the next poll finds their CQE still there.
struct ResumeLater<'a> {
    ring: &'a mut SendRing,
    next: u32,
    succeeded: &'a mut u32,
}

impl Drop for ResumeLater<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        let taken_back = self.ring.oldest().wrapping_sub(self.next);
        *self.succeeded = self.succeeded.wrapping_sub(taken_back);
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
        loop {
            if head.is_bare_message() {
                head = self.poll_messages(BARE, head, queues, budget, handler);
            }
            // Messages and their replies' acknowledgements often alternate.
            if head.is_sent() {
                head = self.poll_sends(head, queues, budget, handler);
            } else if head.is_written() && !head.is_bare_message() {
                head = if DATAGRAMS.admits(head) {
                    self.poll_messages(DATAGRAMS, head, queues, budget, handler)
                } else if SHARED_MESSAGES.admits(head) {
                    self.poll_messages(SHARED_MESSAGES, head, queues, budget, handler)
                } else if SHARED_DATAGRAMS.admits(head) {
                    self.poll_messages(SHARED_DATAGRAMS, head, queues, budget, handler)
                } else if MESSAGES.admits(head) {
                    self.poll_messages(MESSAGES, head, queues, budget, handler)
                } else {
                    return Pause::SlowPath;
                };
            }
            if !head.is_written() {
                // Makes the loop count as hot, so that the compiler inlines more of a handler.
                std::hint::cold_path();
                return Pause::Done;
            }
        }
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
    fn poll_messages<B>(
        &mut self,
        kind: Kind,
        head: Head,
        queues: &mut impl Queues<B>,
        budget: usize,
        handler: &mut impl Handler<B>,
    ) -> Head {
        let first = self.read_message(kind, head);
        let Some(qp) = queues.qp(kind.decode(first).handle) else {
            return slow_path();
        };
        let (qpn, intake) = (qp.qpn(), Intake::of(kind.is_datagram));
        if !kind.is_shared
            && let Some(rq) = &mut qp.rq
            && rq.intake == intake
        {
            self.run(
                kind,
                first,
                qpn,
                budget,
                handler,
                #[inline(always)]
                |tag, length| {
                    let receive = rq.complete(tag, length)?;
                    qp.traffic.received_bytes += u64::from(length);
                    Some(receive)
                },
            )
        } else if kind.is_shared
            && qp.intake() == intake
            && let Some(srq) = qp.info.srq
            && let Some(srq) = queues.srq(srq)
        {
            let (handle, mut traffic) = (kind.decode(first).handle, QpTraffic::default());
            // The SRQ is borrowed from `queues`, so the QP is looked up again after the run.
            let head = self.run(
                kind,
                first,
                qpn,
                budget,
                handler,
                #[inline(always)]
                |tag, length| {
                    let receive = srq.complete(tag, length)?;
                    traffic.count_receive(length);
                    Some(receive)
                },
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
    fn read_message(&self, kind: Kind, head: Head) -> Cqe {
        if kind.is_datagram {
            self.ring.read::<3>(head)
        } else {
            self.ring.read::<2>(head)
        }
    }

    /// Delivers `cqe` and its successors for as long as they are messages for the same QP.
    #[inline(always)]
    fn run<B>(
        &mut self,
        kind: Kind,
        mut cqe: Cqe,
        qpn: Qpn,
        budget: usize,
        handler: &mut impl Handler<B>,
        mut complete: impl FnMut(u32, u32) -> Option<(u64, Option<B>)>,
    ) -> Head {
        let handle = kind.decode(cqe).handle;
        loop {
            let completion = kind.decode(cqe);
            let tag = if kind.is_datagram {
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
            if !kind.admits(head) {
                return head;
            }
            cqe = self.read_message(kind, head);
            if kind.decode(cqe).handle != handle {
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
        self.counts.sends = self.counts.sends.wrapping_add(count);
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

/// Leaves the current CQE for [`Cq::poll_one`].
#[inline(always)]
fn slow_path() -> Head {
    rarely();
    Head::SHAPELESS
}
