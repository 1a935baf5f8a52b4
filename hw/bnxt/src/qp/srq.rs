//! A shared receive queue. Its receives complete in any order, so each has a tag from a free list.

use super::receive::RecvEntry;
use super::slots::Slots;
use crate::queues::{DoorbellWriter, Sge, SharedReceiveRing, Snapshot};
use crate::{Device, DoorbellPage, Error, PdId, SrqId};

/// A shared receive queue. Before each post the caller checks [`room`](Self::room).
///
/// If it is dropped instead of destroyed, it lasts as long as its device.
#[derive(Debug)]
pub struct Srq<B> {
    ring: SharedReceiveRing,
    slots: Slots<RecvEntry, B>,
    id: SrqId,
    handle: u64,
    depth: u32,
    room: u32,
    /// The head of the list of free tags.
    free: u32,
}

impl<B> Srq<B> {
    /// Makes one for `depth` receives, which its owner's [`Queues`](super::Queues) will find by
    /// `handle`.
    pub fn new(
        device: &mut Device,
        pd: PdId,
        page: &DoorbellPage,
        handle: u64,
        depth: u32,
    ) -> Result<Self, Error> {
        let ring =
            SharedReceiveRing::new(device.dma(), depth).map_err(Error::ring("creating an SRQ"))?;
        match device.create_srq(pd, (&ring).into(), page.index()) {
            Ok(id) => Ok(Self::from_ring(ring, id, handle, depth)),
            Err(error) => Err(error.releasing(|| ring.release())),
        }
    }

    pub(super) fn from_ring(
        mut ring: SharedReceiveRing,
        id: SrqId,
        handle: u64,
        depth: u32,
    ) -> Self {
        ring.set_id(id.0);
        let mut slots = Slots::<RecvEntry, B>::new(depth);
        for tag in 0..depth {
            slots.slot(tag).entry.next_free = tag + 1;
        }
        Self {
            ring,
            slots,
            id,
            handle,
            depth,
            room: depth,
            free: 0,
        }
    }

    /// Destroys one that no QP uses, and drops its buffers.
    pub fn destroy(mut self, device: &mut Device) -> Result<(), Error> {
        device.destroy_srq(self.id)?;
        self.slots.clear();
        self.ring.release();
        Ok(())
    }

    /// What firmware calls it.
    pub fn id(&self) -> SrqId {
        self.id
    }

    /// What its owner calls it.
    #[inline(always)]
    pub fn handle(&self) -> u64 {
        self.handle
    }

    /// How many more receives fit.
    #[inline(always)]
    pub fn room(&self) -> u32 {
        self.room
    }

    /// The most SGEs in one receive.
    #[inline(always)]
    pub fn max_sges(&self) -> usize {
        self.ring.sges() as usize
    }

    /// Writes a receive with one SGE, of at most 2 GiB.
    #[inline(always)]
    pub fn post(&mut self, id: u64, data: Sge, buffer: Option<B>) {
        self.ring.post(self.free, data);
        self.remember(id, data.len, buffer);
    }

    /// Writes a receive with up to [`max_sges`](Self::max_sges).
    #[inline]
    pub fn post_scatter(&mut self, id: u64, data: impl Iterator<Item = Sge>, buffer: Option<B>) {
        let len = self.ring.post_scatter(self.free, data);
        self.remember(id, len, buffer);
    }

    #[inline(always)]
    fn remember(&mut self, id: u64, len: u32, buffer: Option<B>) {
        let slot = self.slots.slot(self.free);
        slot.fill(id, len, buffer);
        self.free = slot.entry.next_free;
        self.room -= 1;
    }

    /// Hands everything posted to the card.
    #[inline(always)]
    pub fn ring(&self, doorbell: &mut DoorbellWriter) {
        self.ring.ring(doorbell);
    }

    /// Makes good its doorbell, after [`Event::DoorbellsLost`](crate::Event::DoorbellsLost).
    pub fn ring_again(&self, doorbell: &mut DoorbellWriter) {
        if self.room < self.depth {
            self.ring(doorbell);
        }
    }

    /// Ends the receive with this tag, if it is outstanding and `length` bytes fit it.
    #[inline(always)]
    pub(super) fn complete(&mut self, tag: u32, length: u32) -> Option<(u64, Option<B>)> {
        let slot = self.slots.slot(tag);
        if tag >= self.depth {
            return None;
        }
        let ended = slot.complete(length)?;
        slot.entry.next_free = self.free;
        self.free = tag;
        self.room += 1;
        Some(ended)
    }

    /// Ends every receive, giving its id and buffer. No QP may be able to take one.
    pub fn drain(&mut self) -> impl Iterator<Item = (u64, Option<B>)> {
        let tags = if self.room < self.depth {
            self.depth
        } else {
            0
        };
        (0..tags).filter_map(|tag| self.complete(tag, 0))
    }

    /// Keeps its buffers out of use for good, as the card could not be stopped.
    pub fn leak_buffers(&mut self) {
        self.slots.leak_buffers();
    }

    pub(super) fn snapshot(&self) -> Snapshot {
        self.ring.snapshot(self.depth - self.room)
    }
}
