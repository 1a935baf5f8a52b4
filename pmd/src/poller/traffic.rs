//! Each QP's traffic, for `pmd-ctl res`.
//!
//! A QP counts in its own fields, which costs a message least. Now and then the control path asks,
//! and the core copies them to where other threads can read them.

use std::time::{Duration, Instant};

use bnxt_diag::Traffic;

use super::{Poller, PollerControl, Qp, QueueHandle};

const INTERVAL: Duration = Duration::from_millis(250);

pub(super) fn of(qp: &Qp) -> Traffic {
    Traffic {
        tx_messages: qp.traffic.sent + u64::from(unfolded_sends(qp)),
        tx_bytes: qp.traffic.sent_bytes,
        rx_messages: qp.traffic.received,
        rx_bytes: qp.traffic.received_bytes,
    }
}

/// The send queue numbers its requests anyway, but in 32 bits.
fn unfolded_sends(qp: &Qp) -> u32 {
    qp.sq.posted().wrapping_sub(qp.traffic.sent as u32)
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
            qp.traffic.sent += u64::from(unfolded_sends(qp));
            self.common
                .mailbox
                .meter(QueueHandle(qp.info().handle))
                .set(of(qp));
        }
    }
}
