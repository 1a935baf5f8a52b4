//! The completion loop of one core: a CQ, and the QPs and SRQs that complete on it.
//!
//! A poller has two halves. Its [`PollerControl`] lives with the device: it makes queues, hands them
//! over and destroys them. The [`Poller`] lives on a polling core: it posts and polls, and never
//! allocates, frees, locks or waits. They talk through a [`Mailbox`].
//!
//! A QP ends in the same way whatever the cause:
//!
//! 1. Somebody notices. The core sees a failed CQE and tells the control path, or that gets a
//!    firmware event or a request to close.
//! 2. The control path has firmware stop the QP, and tells the core.
//! 3. The core empties the CQ, reports what is still outstanding as failed or flushed, frees the
//!    buffers and hands the QP back.
//! 4. The control path records the QP in the dump, and destroys it.

mod control;
mod create;
mod finish;
mod handles;
mod mailbox;
mod orders;
mod queues;
mod receiver;
mod sender;
mod sink;
mod traffic;

use std::sync::Arc;

use bnxt_diag::{Class, Direction, Probe};
use bnxt_dma::SpaceId;
use bnxt_driver::Arm;
pub(crate) use bnxt_driver::qp::rarely;
use bnxt_driver::qp::{Counts, Cq, Pause, slot_of};
use bnxt_driver::queues::DoorbellWriter;

pub(crate) use control::{Ended, PollerControl};
pub(crate) use create::{PollerSizes, QpPlan, ReceivePlan};
use mailbox::{Mailbox, Replacement};
use queues::QueueTable;
pub(crate) use receiver::Receiver;
pub(crate) use sender::{Refusal, Refused, Sender};
use sink::{Discard, SinkHandler};
pub(crate) use sink::{Failed, Sink};

type Qp = bnxt_driver::qp::Qp<bnxt_dma::Packet>;
type Srq = bnxt_driver::qp::Srq<bnxt_dma::Packet>;

/// Names a queue: its slot in a table, under a generation that the process does not repeat.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct QueueHandle(u64);

impl QueueHandle {
    /// Names no queue, as no generation is 0.
    pub(crate) const NONE: Self = Self(0);

    /// Its slot in the poller's table of QPs, or of SRQs: below the size of that table.
    #[inline(always)]
    pub(crate) fn index(self) -> usize {
        slot_of(self.0)
    }
}

/// A poller on its way to the thread that will poll it.
#[derive(Debug)]
pub(crate) struct IdlePoller {
    common: Common,
    sizes: PollerSizes,
}

/// What all of a poller's queues share.
#[derive(Debug)]
struct Common {
    cq: Cq,
    doorbell: DoorbellWriter,
    probe: Probe,
    mailbox: Arc<Mailbox>,
    space: SpaceId,
    /// The requests posted to send queues since [`Poller::take_sent`], and their bytes.
    sent: u32,
    sent_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Running,
    /// Every QP has been stopped for good, and all work is yet to be flushed.
    Draining,
    Shut,
}

/// The polling half of a poller.
#[derive(Debug)]
pub(crate) struct Poller {
    common: Common,
    queues: QueueTable,
    /// What takes the CQ's place once that has been drained, if it has failed.
    replacement: Option<Box<Replacement>>,
    phase: Phase,
    /// The QPs that close once their sends have completed.
    finishing: Vec<QueueHandle>,
}

/// Has the next poll finish what a sink's panic cut short.
struct ResumeOnPanic<'a>(&'a Mailbox);

impl Drop for ResumeOnPanic<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0.note_work();
        }
    }
}

impl Poller {
    /// Binds the poller to the calling thread. Posting and polling allocate nothing more.
    pub(crate) fn new(idle: IdlePoller) -> Self {
        Self {
            common: idle.common,
            queues: QueueTable::new(idle.sizes),
            replacement: None,
            phase: Phase::Running,
            finishing: Vec::new(),
        }
    }

    /// Reports CQEs to `sink`, and flushes a bounded number of QPs. After `budget` CQEs it stops at
    /// the CQ's next doorbell.
    ///
    /// Returns how many CQEs and other things it dealt with: 0 means that the poller is idle. The
    /// probe hears of successes at the next [`publish`](Self::publish).
    #[inline(always)]
    pub(crate) fn poll(&mut self, budget: usize, sink: impl Sink) -> usize {
        self.watch_tracing();
        self.poll_unwatched(budget, sink)
    }

    /// While successes are traced, makes the next poll take the slow path, which alone traces.
    #[inline(always)]
    pub(crate) fn watch_tracing(&self) {
        if self.common.probe.tracing().any_success() {
            std::hint::cold_path();
            self.common.mailbox.leave_fast_path();
        }
    }

    /// Arms the CQ. Returns false if a poll has something to do already.
    pub(crate) fn prepare_wait(&mut self) -> bool {
        self.publish_traffic();
        self.common.cq.arm(Arm::All);
        !(self.is_flushing() || self.common.cq.has_cqe() || self.common.mailbox.has_work())
    }

    /// Whether a poll has work to flush.
    pub(crate) fn is_flushing(&mut self) -> bool {
        self.catch_up();
        self.common.cq.is_flushing() || self.replacement.is_some() || self.phase == Phase::Draining
    }

    /// As [`poll`](Self::poll), for an owner that calls [`watch_tracing`](Self::watch_tracing) now
    /// and then.
    #[inline(always)]
    pub(crate) fn poll_unwatched(&mut self, budget: usize, mut sink: impl Sink) -> usize {
        self.common.cq.begin_poll();
        if !self.common.mailbox.needs_slow_path()
            && self.poll_successes(budget, &mut sink) == Pause::Done
        {
            return self.common.cq.polled();
        }
        self.poll_slowly(budget, sink)
    }

    #[inline(always)]
    fn poll_successes(&mut self, budget: usize, sink: &mut impl Sink) -> Pause {
        let (cq, mut handler) = self.common.polling(sink);
        cq.poll_successes(&mut self.queues, budget, &mut handler)
    }

    /// Returns whether there was a CQE.
    fn poll_one(&mut self, sink: &mut impl Sink) -> bool {
        // Its QP may be newer than the last poll.
        if !self.common.cq.has_cqe() {
            return false;
        }
        self.take_orders();
        let (cq, mut handler) = self.common.polling(sink);
        cq.poll_one(&mut self.queues, &mut handler)
    }

    /// Takes the sink by value, so that the fast path can keep it in registers.
    #[cold]
    #[inline(never)]
    fn poll_slowly(&mut self, budget: usize, mut sink: impl Sink) -> usize {
        let mailbox = Arc::clone(&self.common.mailbox);
        let wants_traffic = mailbox.clear_reasons();
        let _unwinding = ResumeOnPanic(&mailbox);
        // Notices come first, so that a connection is announced ahead of its messages.
        let mut work = self.take_orders() + self.wake_sink(&mut sink);
        let is_traced = self.common.probe.tracing().any_success();
        while self.common.cq.polled() < budget
            && (is_traced || self.poll_successes(budget, &mut sink) == Pause::SlowPath)
            && self.poll_one(&mut sink)
        {}
        // And again, as one that was sent before its QP was stopped must come before the QP's end.
        work += self.common.cq.polled() + self.wake_sink(&mut sink);
        work += self.flush(&mut sink);
        self.replay_doorbells();
        // A notice may have been about an order that came after the first look.
        work += self.take_orders();
        self.report_finished();
        if wants_traffic {
            self.publish_traffic();
        }
        if self.is_flushing() {
            mailbox.note_work();
        }
        self.watch_tracing();
        work
    }

    fn wake_sink(&mut self, sink: &mut impl Sink) -> usize {
        sink.woken(|qp| self.queues.qps.get(qp.0).is_some())
    }

    /// Adds the latest successes to the probe's counts, and returns them.
    #[inline]
    pub(crate) fn publish(&mut self) -> Counts {
        let Common { cq, probe, .. } = &mut self.common;
        let counts = std::mem::take(&mut cq.counts);
        probe.completed(Direction::Send, Class::Success, counts.sends.into());
        probe.completed(Direction::Receive, Class::Success, counts.receives as u64);
        counts
    }

    /// The requests posted to send queues since the last call, and their bytes.
    pub(crate) fn take_sent(&mut self) -> (u32, u64) {
        let Common {
            sent, sent_bytes, ..
        } = &mut self.common;
        (std::mem::take(sent), std::mem::take(sent_bytes))
    }

    /// How many pool buffers the card holds.
    #[inline]
    pub(crate) fn posted_packets(&self) -> usize {
        self.common.cq.buffers
    }

    /// The probe that counts this poller's completions, for its owner's counts too.
    #[inline(always)]
    pub(crate) fn probe(&self) -> &Probe {
        &self.common.probe
    }
}

impl Common {
    #[inline(always)]
    fn polling<'a, S: Sink>(&'a mut self, sink: &'a mut S) -> (&'a mut Cq, SinkHandler<'a, S>) {
        let handler = SinkHandler {
            sink,
            probe: &self.probe,
            mailbox: &self.mailbox,
        };
        (&mut self.cq, handler)
    }
}

/// Frees the buffers of whatever has been stopped. All others leak: the card may use them.
impl Drop for Poller {
    fn drop(&mut self) {
        self.take_orders();
        self.flush(&mut Discard);
        self.publish();
    }
}
