//! What the two halves of a poller tell each other.

use std::sync::atomic::{AtomicBool, Ordering};

use bnxt_driver::Transition;
use bnxt_driver::qp::{Cause, Cq, Vacant};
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

/// Two queues that are long enough for everything that can be said at once.
#[derive(Debug)]
pub(super) struct Mailbox {
    /// Whether the next poll has more to do than take CQEs, so that it tests one flag for all that.
    woken: AtomicBool,
    orders: ArrayQueue<Order>,
    reports: ArrayQueue<Report>,
}

impl Mailbox {
    pub(super) fn new(sizes: PollerSizes) -> Self {
        let capacity = (sizes.qps + sizes.srqs) as usize * MESSAGES_PER_QUEUE + OTHER_MESSAGES;
        Self {
            woken: AtomicBool::new(false),
            orders: ArrayQueue::new(capacity),
            reports: ArrayQueue::new(capacity),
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

    pub(super) fn wake(&self) {
        self.woken.swap(true, Ordering::AcqRel);
    }

    #[inline(always)]
    pub(super) fn is_woken(&self) -> bool {
        self.woken.load(Ordering::Relaxed)
    }

    /// Call it before taking orders, so that a later order raises the flag again.
    pub(super) fn clear_wake(&self) {
        self.woken.swap(false, Ordering::AcqRel);
    }
}
