//! Giving a CQ more room while it is in use.

use super::Cq;
use crate::queues::CompletionRing;
use crate::{Device, Error};

const STEP: &str = "resizing a CQ";

impl Cq {
    /// How many CQEs wait to be polled.
    pub fn waiting(&self) -> u32 {
        self.ring.waiting().count() as u32
    }

    /// Spends the room beyond `capacity` entries on ringing less often. It then holds only that
    /// many, so call this again after a [`resize`](Self::resize).
    pub fn use_spare_room(&mut self, capacity: u32) {
        self.ring.use_spare_room(capacity, &mut self.doorbell);
    }

    /// Makes it hold `capacity` entries, and keeps those that wait. Its ring only ever grows: what
    /// arrives during the move might not fit a smaller one.
    pub fn resize(&mut self, device: &mut Device, capacity: u32) -> Result<(), Error> {
        crate::error::at_least(
            STEP,
            "the size, which must hold the waiting completions,",
            capacity,
            self.waiting(),
        )?;
        if capacity <= CompletionRing::capacity_of(self.size()) {
            return Ok(());
        }
        let mut ring = CompletionRing::new(device.dma(), capacity).map_err(Error::ring(STEP))?;
        if let Err(error) = device.resize_cq(self.id(), (&ring).into(), || self.ring.is_cut_off()) {
            return Err(error.releasing(|| ring.release()));
        }
        ring.take_over(&self.ring, &mut self.doorbell);
        std::mem::replace(&mut self.ring, ring).release();
        self.postpone_flushes();
        Ok(())
    }
}
