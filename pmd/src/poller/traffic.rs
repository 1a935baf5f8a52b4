//! Each QP's traffic, for `pmd-ctl res`.
//!
//! A QP counts in its own fields, which costs a message least. Now and then the control path asks,
//! and the core copies them to where other threads can read them.

use std::time::{Duration, Instant};

use bnxt_diag::Traffic;

use super::{Poller, PollerControl, Qp, QueueHandle};

const INTERVAL: Duration = Duration::from_millis(250);

pub(super) fn of(qp: &Qp) -> Traffic {
    let received = qp.traffic.received;
    Traffic {
        tx_messages: widen(qp.traffic.sent, qp.sq.posted()),
        tx_bytes: qp.traffic.sent_bytes,
        rx_messages: (qp.rq.as_ref()).map_or(received, |rq| widen(received, rq.delivered())),
        rx_bytes: qp.traffic.received_bytes,
    }
}

/// A queue's 32-bit `count` in full, given an `earlier` value of it.
fn widen(earlier: u64, count: u32) -> u64 {
    earlier + u64::from(count.wrapping_sub(earlier as u32))
}

impl PollerControl {
    /// Call it on each turn. It wakes no core: one that sleeps has published before it did.
    pub(crate) fn ask_for_traffic(&mut self, now: Instant) {
        if self
            .traffic_asked
            .is_none_or(|asked| now >= asked + INTERVAL)
        {
            self.traffic_asked = Some(now);
            self.mailbox.ask_for_traffic();
        }
    }
}

impl Poller {
    pub(super) fn publish_traffic(&mut self) {
        for qp in self.queues.qps.iter_mut() {
            let traffic = of(qp);
            (qp.traffic.sent, qp.traffic.received) = (traffic.tx_messages, traffic.rx_messages);
            let handle = QueueHandle(qp.info().handle);
            self.common.mailbox.meter(handle).set(traffic);
        }
    }
}
