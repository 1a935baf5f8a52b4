//! The core's side of handing queues over: taking orders, flushing and retiring.

use bnxt_driver::QpState;
use bnxt_driver::qp::Cause;

use super::mailbox::{Order, Report};
use super::{Phase, Poller, QueueHandle, Sink};

/// The most QPs that one poll flushes, unless it is draining the whole CQ.
const QPS_PER_POLL: usize = 8;

impl Poller {
    /// Makes sure that queues which the control path has made, connected or stopped since the last
    /// poll are known as such.
    #[inline(always)]
    pub(crate) fn catch_up(&mut self) {
        if self.common.mailbox.needs_slow_path() {
            self.take_orders();
        }
    }

    /// Carries out the control path's orders, which touches no sink. Returns how many there were.
    #[cold]
    #[inline(never)]
    pub(super) fn take_orders(&mut self) -> usize {
        let mut taken = 0;
        while let Some(order) = self.common.mailbox.next_order() {
            taken += 1;
            match order {
                Order::AdoptQp(qp) => self.queues.adopt(qp.into_inner()),
                Order::Connect(qp, transition) => {
                    if let Some(qp) = self.queues.qps.get(qp.0) {
                        qp.apply(transition);
                    }
                }
                Order::Stopped {
                    qp,
                    cause,
                    is_runaway,
                } => self.begin_flush(qp, cause, is_runaway),
                Order::AdoptSrq(srq) => self
                    .queues
                    .srqs
                    .insert(srq.get().handle(), srq.into_inner()),
                Order::CloseSrq(handle) => {
                    if let Some(mut srq) = self.queues.srqs.remove(handle.0) {
                        self.common.cq.buffers -=
                            srq.drain().filter_map(|(_, packet)| packet).count();
                        self.common
                            .mailbox
                            .report(Report::RetiredSrq(srq.into_vacant()));
                    }
                }
                Order::Replace(replacement) => self.replacement = Some(replacement),
                Order::Shut { is_runaway } => {
                    if is_runaway {
                        self.queues
                            .srqs
                            .iter_mut()
                            .for_each(|srq| srq.leak_buffers());
                    }
                    self.phase = Phase::Draining;
                }
            }
        }
        taken
    }

    /// Rings every queue again, if the card has lost doorbells.
    pub(super) fn replay_doorbells(&mut self) {
        let Some(_replay) = self.common.mailbox.replay.pop() else {
            return;
        };
        // Queues that failed are about to be replaced, or the whole device to be closed.
        if self.phase != Phase::Running || self.replacement.is_some() {
            return;
        }
        self.common.cq.ring_again();
        let doorbell = &mut self.common.doorbell;
        for srq in self.queues.srqs.iter_mut() {
            srq.ring_again(doorbell);
        }
        for qp in self.queues.qps.iter_mut() {
            super::sender::signal_forgotten_batch(qp);
            qp.ring_again(doorbell);
        }
    }

    fn begin_flush(&mut self, handle: QueueHandle, cause: Option<Cause>, is_runaway: bool) {
        let Some(qp) = self.queues.qps.get(handle.0) else {
            return;
        };
        if is_runaway {
            qp.leak_buffers();
        }
        let cq = match &mut self.replacement {
            Some(replacement) if replacement.cq.id() == qp.info().send_cq => &mut replacement.cq,
            _ => &mut self.common.cq,
        };
        cq.flush_qp(&mut self.queues, handle.0, cause);
    }

    /// Flushes and retires QPs that have been stopped. Returns how much it did.
    pub(super) fn flush(&mut self, sink: &mut impl Sink) -> usize {
        let mut work = 0;
        if self.replacement.is_some() {
            work += self.drain(sink);
            self.replace_queues();
        }
        if self.phase == Phase::Draining {
            // The owner may never poll again, so everything is due now.
            work += self.drain(sink);
            self.phase = Phase::Shut;
        }
        work + (0..QPS_PER_POLL)
            .take_while(|_| self.retire_next(sink))
            .count()
    }

    /// Ends all work on a CQ whose QPs have all been stopped. Returns how much it did.
    fn drain(&mut self, sink: &mut impl Sink) -> usize {
        let (cq, mut handler) = self.common.polling(sink);
        // A card that wrote CQEs without end must not hold the core.
        let polled = (0..cq.size()).take_while(|_| cq.poll_one(&mut self.queues, &mut handler));
        let mut work = 1 + polled.count();
        for srq in self.queues.srqs.iter_mut() {
            // A completion must name a QP, so these name one that used the SRQ, if any is left.
            let stopped = self
                .queues
                .qps
                .iter_mut()
                .filter(|qp| qp.state() == QpState::Error);
            let user = stopped
                .map(|qp| *qp.info())
                .find(|info| info.srq == Some(srq.handle()));
            cq.flush_srq(
                srq,
                user.map_or(QueueHandle::NONE.0, |info| info.handle),
                &mut handler,
            );
        }
        while self.retire_next(sink) {
            work += 1;
        }
        work
    }

    /// Flushes the next stopped QP and hands it back, if one is due.
    fn retire_next(&mut self, sink: &mut impl Sink) -> bool {
        let (cq, mut handler) = self.common.polling(sink);
        let Some(handle) = cq.flush_next(&mut self.queues, &mut handler) else {
            return false;
        };
        if let Some(qp) = self.queues.qps.remove(handle) {
            let status = self.closing_status(QueueHandle(handle), &qp);
            self.common
                .mailbox
                .report(Report::RetiredQp(qp.into_vacant()));
            sink.closed(QueueHandle(handle), status);
        }
        true
    }

    /// Swaps the drained CQ and SRQs for the new ones, and hands them back.
    fn replace_queues(&mut self) {
        let Some(mut replacement) = self.replacement.take() else {
            return;
        };
        let (old, new) = (&mut self.common.cq, &mut replacement.cq);
        (new.counts, new.buffers) = (old.counts, old.buffers);
        std::mem::swap(old, new);
        for carried in &mut replacement.srqs {
            let handle = carried.as_ref().map(|srq| srq.get().handle());
            if let Some(old) = handle.and_then(|handle| self.queues.srqs.remove(handle))
                && let Some(new) = carried.replace(old.into_vacant())
            {
                self.queues
                    .srqs
                    .insert(new.get().handle(), new.into_inner());
            }
        }
        self.common.mailbox.report(Report::Replaced(replacement));
    }
}
