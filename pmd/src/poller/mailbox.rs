//! What the two halves of a poller tell each other.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use bnxt_diag::Meter;
use bnxt_driver::qp::{Cause, Cq, Vacant};
use bnxt_driver::{DoorbellReplay, EventFd, Transition};
use crossbeam_queue::ArrayQueue;

use super::{PollerSizes, Qp, QueueHandle, Srq};

/// From the control path to the core.
#[derive(Debug)]
pub(super) enum Order {
    AdoptQp(Vacant<Qp>),
    /// The QP is ready to send.
    Connect(QueueHandle, Transition),
    /// The QP is to be flushed.
    Stopped {
        qp: QueueHandle,
        cause: Option<Cause>,
        /// Whether the card could not be stopped, so that no buffer may be used again.
        is_runaway: bool,
    },
    AdoptSrq(Vacant<Srq>),
    /// No QP uses the SRQ any more.
    CloseSrq(QueueHandle),
    /// Follows a `Stopped` for every QP.
    Replace(Box<Replacement>),
    /// Follows a `Stopped` for every QP, and is the last order.
    Shut {
        is_runaway: bool,
    },
}

/// From the core to the control path.
#[derive(Debug)]
pub(super) enum Report {
    /// The QP must be stopped.
    Failed(QueueHandle),
    /// The QP's sends have completed, and it is to be closed.
    Finished(QueueHandle),
    RetiredQp(Vacant<Qp>),
    RetiredSrq(Vacant<Srq>),
    Replaced(Box<Replacement>),
}

/// A new CQ on its way to the core, or the failed one on its way back.
///
/// The SRQs are replaced too: nobody knows which receives the lost CQEs had taken from them.
#[derive(Debug)]
pub(super) struct Replacement {
    pub cq: Cq,
    /// Each has the handle of the one that it replaces.
    pub srqs: Vec<Option<Vacant<Srq>>>,
}

/// The most messages about one queue in either direction, before its slot is used again.
const MESSAGES_PER_QUEUE: usize = 3;
/// A replacement, and the order to shut.
const OTHER_MESSAGES: usize = 2;

/// The control path has sent something, or the core has work left over.
const HAS_WORK: u8 = 1;
/// Successes are traced, or a QP closes with its last send. Only the slow path looks for those.
const IS_WATCHFUL: u8 = 2;
const WANTS_TRAFFIC: u8 = 4;

/// Two queues that are long enough for everything that can be said at once.
#[derive(Debug)]
pub(super) struct Mailbox {
    /// Why the next poll must take the slow path, so that it tests one byte for all the reasons.
    reasons: AtomicU8,
    /// What the core sleeps on.
    descriptor: EventFd,
    orders: ArrayQueue<Order>,
    reports: ArrayQueue<Report>,
    /// By slot.
    meters: Box<[Arc<Meter>]>,
    /// Present while the core has yet to ring its queues again.
    pub(super) replay: ArrayQueue<DoorbellReplay>,
}

impl Mailbox {
    pub(super) fn new(sizes: PollerSizes, descriptor: EventFd) -> Self {
        let capacity = (sizes.qps + sizes.srqs) as usize * MESSAGES_PER_QUEUE + OTHER_MESSAGES;
        Self {
            reasons: AtomicU8::new(0),
            descriptor,
            orders: ArrayQueue::new(capacity),
            reports: ArrayQueue::new(capacity),
            meters: (0..sizes.qps).map(|_| Arc::default()).collect(),
            replay: ArrayQueue::new(1),
        }
    }

    pub(super) fn order(&self, order: Order) {
        let queued = self.orders.push(order);
        debug_assert!(queued.is_ok());
        self.wake();
    }

    pub(super) fn report(&self, report: Report) {
        let queued = self.reports.push(report);
        debug_assert!(queued.is_ok());
    }

    pub(super) fn next_order(&self) -> Option<Order> {
        self.orders.pop()
    }

    pub(super) fn next_report(&self) -> Option<Report> {
        self.reports.pop()
    }

    pub(super) fn ask_for_traffic(&self) {
        self.reasons.fetch_or(WANTS_TRAFFIC, Ordering::AcqRel);
    }

    pub(super) fn meter(&self, qp: QueueHandle) -> &Arc<Meter> {
        &self.meters[qp.index()]
    }

    /// For the control path: makes the core look, whether it polls or waits.
    pub(super) fn wake(&self) {
        self.note_work();
        self.descriptor.signal();
    }

    pub(super) fn note_work(&self) {
        self.reasons.fetch_or(HAS_WORK, Ordering::AcqRel);
    }

    /// Has the next poll take the slow path, though there is no work for it yet.
    pub(super) fn leave_fast_path(&self) {
        self.reasons.fetch_or(IS_WATCHFUL, Ordering::AcqRel);
    }

    pub(super) fn has_work(&self) -> bool {
        self.reasons.load(Ordering::Acquire) & HAS_WORK != 0
    }

    #[inline(always)]
    pub(super) fn needs_slow_path(&self) -> bool {
        self.reasons.load(Ordering::Relaxed) != 0
    }

    /// Call it before taking orders, so that a later order is noted again. Returns whether the
    /// control path has asked for the QPs' traffic.
    pub(super) fn clear_reasons(&self) -> bool {
        self.reasons.swap(0, Ordering::AcqRel) & WANTS_TRAFFIC != 0
    }
}
