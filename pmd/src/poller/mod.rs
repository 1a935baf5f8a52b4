//! The completion loop: one CQ, and the queues that complete on it.
//!
//! A poller has two halves. Its [`PollerControl`] lives with the device: it makes queues, hands them over
//! and destroys them. The [`Poller`] lives on a polling core: it posts and reaps, and never allocates,
//! frees, locks or waits. They talk through a [`Mailbox`].
//!
//! A QP ends in the same way whatever the cause:
//!
//! 1. Somebody notices. The core sees a failed CQE and tells the keeper, or the keeper gets a
//!    firmware event or a request to close. From then on the core refuses to post.
//! 2. The keeper has firmware stop the QP, and tells the core.
//! 3. The core empties the CQ and reports what is still outstanding as flushed. It need not wait
//!    for step 2 to do so, but it keeps the buffers until then.
//! 4. The core frees the buffers and hands the rings back.
//! 5. The keeper records the QP in the dump, destroys it and releases the rings.

mod connect;
mod control;
mod create;
mod mailbox;
mod places;
mod post;
mod qp;
mod reap;
mod receiver;
mod record;
mod srq;
mod unusual;
mod wind_down;

use std::collections::VecDeque;
use std::sync::Arc;

use bnxt_diag::{Class, CompletionStatus, Direction, Probe};
use bnxt_dma::{Packet, SpaceId};
use bnxt_driver::queues::{CompletionRing, DoorbellWriter, RecvCompletion, place_of};
use bnxt_fabric::status;

pub(crate) use control::{Ended, PollerControl};
pub(crate) use create::{PollerSizes, QpPlan, ReceivePlan};
use mailbox::Mailbox;
pub(crate) use post::{Refusal, Refused, Sender};
use qp::{OwnQueues, Qps, Tenancy};
use reap::Stop;
pub(crate) use receiver::Receiver;
use srq::Srq;

/// Names a queue: its place in a table, under a serial number that the process does not repeat.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct QueueHandle(u64);

impl QueueHandle {
    /// Its place in the poller's table of QPs, or of SRQs: below the size of that table.
    #[inline(always)]
    pub(crate) fn index(self) -> usize {
        place_of(self.0)
    }
}

/// Marks every way to its call as unlikely; `cold_path` marks only the nearest branch.
///
/// The compiler otherwise takes each check for an even chance, and after a few of them stops
/// inlining.
#[cold]
#[inline(never)]
pub(crate) fn rarely() {
    std::hint::black_box(());
}

/// Receives what a poller reaps. Every work request ends in exactly one of the first three calls,
/// except that a send that succeeds unsignalled ends in none.
pub(crate) trait Sink {
    /// A signalled send of this [`wqe::kind`](bnxt_hsi::wqe::kind) succeeded.
    fn sent(&mut self, qp: QueueHandle, id: u64, kind: u8, packet: Option<Packet>);

    /// A message arrived. A packet's window starts where it was posted, and has the message's
    /// length; none, if the message was an RDMA write.
    fn received(
        &mut self,
        qp: QueueHandle,
        id: u64,
        receipt: &RecvCompletion,
        packet: Option<Packet>,
    );

    /// A work request failed or was flushed. Its buffer goes back to the pool when it is safe.
    fn failed(&mut self, qp: QueueHandle, failure: Failed);

    /// The QP is gone, and its handle is stale. `status` is its first error, or `Success`.
    fn closed(&mut self, qp: QueueHandle, status: CompletionStatus);

    /// Looks at the owner's own queues from the control side, after [`PollerControl::wake`] and at other
    /// times. Returns how many things it found.
    fn woken(&mut self) -> usize {
        0
    }
}

/// A work request that was not done.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Failed {
    pub id: u64,
    pub direction: Direction,
    /// Its [`wqe::kind`](bnxt_hsi::wqe::kind).
    pub kind: u8,
    pub status: CompletionStatus,
    pub vendor_status: u8,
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
    cq: CompletionRing,
    ringer: DoorbellWriter,
    probe: Probe,
    mailbox: Arc<Mailbox>,
    space: SpaceId,
    /// The packets on all shelves.
    packets: usize,
    succeeded: Succeeded,
    /// The QPs that have something left to do before they can go, each at most once.
    winding_down: VecDeque<QueueHandle>,
    /// The latest point in the CQ that any of them waits for.
    latest_due: u64,
}

/// The work requests that have succeeded since the probe was last told.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Succeeded {
    pub sends: usize,
    pub receives: usize,
}

/// The polling half of a poller.
#[derive(Debug)]
pub(crate) struct Poller {
    common: Common,
    qps: Qps,
    own_queues: OwnQueues,
    /// By place, the latest QP there.
    tenancies: Box<[Tenancy]>,
    srqs: Box<[Option<Srq>]>,
    /// Set once the keeper has shut the poller: whether the card confirmed that every QP stopped.
    shut: Option<bool>,
}

impl Poller {
    /// Binds the poller to the calling thread. This is the last time that it allocates.
    pub(crate) fn new(idle: IdlePoller) -> Self {
        let IdlePoller { common, sizes } = idle;
        Self {
            common,
            qps: Qps::new(sizes.qps),
            own_queues: OwnQueues::new(sizes.qps),
            tenancies: vec![Tenancy::default(); sizes.qps as usize].into(),
            srqs: (0..sizes.srqs).map(|_| None).collect(),
            shut: None,
        }
    }

    /// Reaps CQEs into `sink`, and does a bounded share of winding QPs down. After `budget` CQEs it
    /// stops at the CQ's next doorbell.
    ///
    /// Returns how many CQEs and other things it dealt with: 0 means that the poller is idle. The
    /// probe hears of successes at the next [`publish`](Self::publish).
    #[inline(always)]
    pub(crate) fn poll(&mut self, budget: usize, sink: impl Sink) -> usize {
        self.watch_tracing();
        self.poll_unwatched(budget, sink)
    }

    /// Sends later polls the careful way while successes are traced.
    #[inline(always)]
    pub(crate) fn watch_tracing(&self) {
        if self.common.probe.tracing().any_success() {
            std::hint::cold_path();
            self.common.mailbox.ask_attention();
        }
    }

    /// Whether a poll has QPs to wind down.
    pub(crate) fn has_chores(&mut self) -> bool {
        !self.catch_up().common.winding_down.is_empty()
    }

    /// As [`poll`](Self::poll), for an owner that calls [`watch_tracing`](Self::watch_tracing) now
    /// and then.
    #[inline(always)]
    pub(crate) fn poll_unwatched(&mut self, budget: usize, mut sink: impl Sink) -> usize {
        self.common.cq.begin_poll();
        if !self.common.mailbox.needs_attention() && self.reap(budget, &mut sink) != Stop::Unusual {
            return self.common.cq.polled();
        }
        self.poll_with_care(budget, sink)
    }

    /// Takes the sink by value, so that the common path can keep it in registers.
    #[cold]
    #[inline(never)]
    fn poll_with_care(&mut self, budget: usize, mut sink: impl Sink) -> usize {
        let mut work = sink.woken();
        let traces_success = self.common.probe.tracing().any_success();
        while self.common.cq.polled() < budget
            && (traces_success || self.reap(budget, &mut sink) == Stop::Unusual)
            && let Some(cqe) = self.common.cq.peek()
        {
            self.reap_unusual(cqe, &mut sink);
        }
        work += self.common.cq.polled();
        if self.common.mailbox.needs_attention() {
            work += self.attend(&mut sink);
        }
        self.watch_tracing();
        work
    }

    /// Adds the latest successes to the probe's counts, and returns them.
    #[inline]
    pub(crate) fn publish(&mut self) -> Succeeded {
        let common = &mut self.common;
        let succeeded @ Succeeded { sends, receives } = std::mem::take(&mut common.succeeded);
        common
            .probe
            .completed(Direction::Send, Class::Success, sends as u64);
        common
            .probe
            .completed(Direction::Receive, Class::Success, receives as u64);
        succeeded
    }

    /// How many pool buffers the card holds.
    #[inline]
    pub(crate) fn posted_packets(&self) -> usize {
        self.common.packets
    }

    /// The probe that counts this poller's completions, for its owner's counts too.
    #[inline(always)]
    pub(crate) fn probe(&self) -> &Probe {
        &self.common.probe
    }
}

/// Frees the buffers of whatever the keeper has stopped. All others leak: the card may use them.
impl Drop for Poller {
    fn drop(&mut self) {
        self.attend(&mut Discard);
        self.publish();
    }
}

struct Discard;

impl Sink for Discard {
    fn sent(&mut self, _: QueueHandle, _: u64, _: u8, _: Option<Packet>) {}
    fn received(&mut self, _: QueueHandle, _: u64, _: &RecvCompletion, _: Option<Packet>) {}
    fn failed(&mut self, _: QueueHandle, _: Failed) {}
    fn closed(&mut self, _: QueueHandle, _: CompletionStatus) {}
}
