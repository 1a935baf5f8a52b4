//! Asking a CQ for a notification.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use bnxt_hsi::doorbell::{Doorbell, Kind};

use crate::queues::{CompletionRing, DoorbellWriter};

/// Which completions are to notify.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arm {
    /// Any.
    All,
    /// A failure, or the receive of a message that its sender marked as solicited.
    Solicited,
}

/// How often a queue has notified, above the toggle of the latest entry. The thread that drains
/// the NQ writes it, and the one that arms the queue reads it.
#[derive(Clone, Debug, Default)]
pub(super) struct Notifications(Arc<AtomicU32>);

impl Notifications {
    pub(super) fn record(&self, toggle: u8) {
        let count = u32::from(self.count().wrapping_add(1));
        (self.0).store(count << u8::BITS | u32::from(toggle), Ordering::Release);
    }

    /// It wraps as firmware's count does.
    pub(super) fn count(&self) -> u16 {
        (self.0.load(Ordering::Acquire) >> u8::BITS) as u16
    }

    pub(super) fn toggle(&self) -> u8 {
        self.0.load(Ordering::Acquire) as u8
    }
}

/// What the owner of a CQ needs in order to arm it.
#[derive(Debug, Default)]
pub struct Arming {
    notifications: Notifications,
    /// The latest doorbell, and the notifications that had been seen by then.
    latest: Option<(Doorbell, u32)>,
}

impl Arming {
    pub(super) fn new(notifications: Notifications) -> Self {
        Self {
            notifications,
            latest: None,
        }
    }

    /// Repeats the latest request, unless it has been answered.
    pub fn ring_again(&mut self, ring: &CompletionRing, writer: &mut DoorbellWriter) {
        let seen = self.notifications.0.load(Ordering::Acquire);
        if let Some((doorbell, _)) = self.latest.take_if(|latest| latest.1 == seen) {
            let arm = match doorbell.kind() {
                Kind::CqArmSolicited => Arm::Solicited,
                _ => Arm::All,
            };
            self.arm(ring, arm, writer);
        }
    }

    /// Asks for one notification, of a completion that is still unread in `ring` or yet to come.
    /// Asking again before anything has changed rings no doorbell.
    pub fn arm(&mut self, ring: &CompletionRing, arm: Arm, writer: &mut DoorbellWriter) {
        let kind = match arm {
            Arm::All => Kind::CqArmAll,
            Arm::Solicited => Kind::CqArmSolicited,
        };
        let seen = self.notifications.0.load(Ordering::Acquire);
        let (consumed, size) = (ring.position(), ring.size());
        let doorbell = Doorbell::roce(kind, ring.id())
            .with_index(consumed % size)
            .with_epoch(consumed & size != 0)
            .with_toggle(seen as u8);
        if self.latest.replace((doorbell, seen)) != Some((doorbell, seen)) {
            writer.ring(doorbell);
        }
    }
}
