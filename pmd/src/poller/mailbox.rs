//! What the two halves of a poller tell each other.

use std::sync::atomic::{AtomicBool, Ordering};

use bnxt_diag::CompletionStatus;
use crossbeam_queue::ArrayQueue;

use super::qp::IdleQp;
use super::srq::IdleSrq;
use super::{PollerSizes, QueueHandle};

/// From the keeper to the core.
#[derive(Debug)]
pub(super) enum Order {
    AdoptQp(QueueHandle, IdleQp),
    /// The QP is ready to send.
    Connect {
        qp: QueueHandle,
        psn: u32,
        mtu: u32,
    },
    /// The QP is over. `confirmed` says that the card will leave its buffers alone.
    Stopped {
        qp: QueueHandle,
        cause: CompletionStatus,
        confirmed: bool,
    },
    AdoptSrq(Box<IdleSrq>),
    /// Firmware has destroyed the SRQ.
    DropSrq(QueueHandle),
    /// Follows a `Stopped` for every QP, and is the last order.
    Shut {
        confirmed: bool,
    },
}

/// From the core to the keeper.
#[derive(Debug)]
pub(super) enum Report {
    /// The QP must be stopped.
    Failed(QueueHandle),
    RetiredQp(QueueHandle, IdleQp),
    RetiredSrq(Box<IdleSrq>),
}

/// The most messages about one queue in either direction, before its place is used again.
const MESSAGES_PER_QUEUE: usize = 3;

/// Two queues that are long enough for everything that can be said at once.
#[derive(Debug)]
pub(super) struct Mailbox {
    /// Whether the core has orders or chores, so that a poll tests one flag for both.
    attention: AtomicBool,
    orders: ArrayQueue<Order>,
    reports: ArrayQueue<Report>,
}

impl Mailbox {
    pub(super) fn new(sizes: PollerSizes) -> Self {
        let capacity = (sizes.qps + sizes.srqs) as usize * MESSAGES_PER_QUEUE + 1;
        Self {
            attention: AtomicBool::new(false),
            orders: ArrayQueue::new(capacity),
            reports: ArrayQueue::new(capacity),
        }
    }

    pub(super) fn order(&self, order: Order) {
        let queued = self.orders.push(order);
        debug_assert!(queued.is_ok());
        self.ask_attention();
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

    pub(super) fn ask_attention(&self) {
        self.attention.swap(true, Ordering::AcqRel);
    }

    #[inline(always)]
    pub(super) fn needs_attention(&self) -> bool {
        self.attention.load(Ordering::Relaxed)
    }

    /// Call it before taking orders, so that a later order raises the flag again.
    pub(super) fn clear_attention(&self) {
        self.attention.swap(false, Ordering::AcqRel);
    }
}
