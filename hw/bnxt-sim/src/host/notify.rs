//! Notification queues and their MSI-X interrupts.

use bnxt_hsi::doorbell::{Doorbell, Kind, Path};
use bnxt_hsi::l2::ENTRY_SIZE;
use bnxt_hsi::regs::Chip;
use bnxt_vfio::EventFd;

use super::{Memory, Ring};

#[derive(Default)]
pub(crate) struct Interrupts {
    /// The eventfd of each vector, where somebody waits for it.
    pub vectors: Vec<Option<EventFd>>,
    pub raised: u64,
    /// A bit for each vector that was raised while it had no eventfd.
    pending: u64,
}

impl Interrupts {
    fn raise(&mut self, vector: u16) {
        self.raised += 1;
        self.pending |= 1 << vector;
        self.deliver_pending();
    }

    /// DPDK arms its queue before it enables MSI-X, and waits for what has come meanwhile.
    pub fn deliver_pending(&mut self) {
        for (vector, eventfd) in self.vectors.iter().enumerate() {
            if let Some(eventfd) = eventfd.as_ref().filter(|_| self.pending >> vector & 1 == 1) {
                self.pending &= !(1 << vector);
                eventfd.signal();
            }
        }
    }

    pub fn forget_pending(&mut self) {
        self.pending = 0;
    }
}

pub(crate) struct NotificationQueue {
    ring: Ring,
    /// `None` if it is polled.
    pub vector: Option<u16>,
    is_armed: bool,
}

impl NotificationQueue {
    pub fn new(ring: Ring, vector: Option<u16>) -> Self {
        Self {
            ring,
            vector,
            is_armed: false,
        }
    }

    pub fn post(
        &mut self,
        memory: &mut Memory,
        interrupts: &mut Interrupts,
        entry: [u8; ENTRY_SIZE],
    ) -> bool {
        let posted = self.ring.post(memory, &[entry]);
        self.interrupt_if_due(interrupts);
        posted
    }

    pub fn ring(
        &mut self,
        memory: &mut Memory,
        interrupts: &mut Interrupts,
        chip: Chip,
        doorbell: Doorbell,
    ) {
        let has_epoch = chip == Chip::P7 || doorbell.path() == Some(Path::Roce);
        self.ring.ring(memory, doorbell, has_epoch);
        match (doorbell.kind(), chip) {
            (Kind::NqArm, _) => self.is_armed = true,
            // Only P7 has a doorbell of its own for masking.
            (Kind::Nq, Chip::P7) => {}
            _ => self.is_armed = false,
        }
        self.interrupt_if_due(interrupts);
    }

    fn interrupt_if_due(&mut self, interrupts: &mut Interrupts) {
        if let Some(vector) = self.vector
            && self.is_armed
            && self.ring.pending() > 0
        {
            self.is_armed = false;
            interrupts.raise(vector);
        }
    }
}
