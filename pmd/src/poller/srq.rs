//! A shared receive queue as its core holds it.

use bnxt_dma::{EmptyShelf, Packet, Shelf};
use bnxt_driver::queues::{Sge, SharedReceiveRing, Snapshot};

use super::QueueHandle;
use super::qp::{ReceiveNote, fill};

/// An SRQ that holds no packet, on its way to or from its core.
#[derive(Debug)]
pub(super) struct IdleSrq {
    pub handle: QueueHandle,
    pub depth: u32,
    /// Both are `None` while the core has them; the box then waits there to carry them back.
    pub parts: Option<(SharedReceiveRing, EmptyShelf<ReceiveNote>)>,
}

#[derive(Debug)]
pub(super) struct Srq {
    pub handle: QueueHandle,
    pub ring: SharedReceiveRing,
    shelf: Shelf<ReceiveNote>,
    depth: u32,
    room: u32,
    /// The head of the list of free tags.
    free: u32,
    carrier: Box<IdleSrq>,
}

impl Srq {
    pub(super) fn bind(mut carrier: Box<IdleSrq>) -> Option<Self> {
        let (ring, shelf) = carrier.parts.take()?;
        let mut shelf = shelf.into_shelf();
        for tag in 0..carrier.depth {
            shelf.slot(tag).note.next_free = tag + 1;
        }
        Some(Self {
            handle: carrier.handle,
            ring,
            shelf,
            depth: carrier.depth,
            room: carrier.depth,
            free: 0,
            carrier,
        })
    }

    /// Leaks any packet that it still holds.
    pub(super) fn unbind(mut self) -> Box<IdleSrq> {
        self.carrier.parts = Some((self.ring, self.shelf.into_empty()));
        self.carrier
    }

    /// The SRQ that `handle` names in `table`, if it is still there.
    #[inline(always)]
    pub(super) fn find(table: &mut [Option<Self>], handle: QueueHandle) -> Option<&mut Self> {
        table
            .get_mut(handle.index())?
            .as_mut()
            .filter(|srq| srq.handle == handle)
    }

    #[inline(always)]
    pub(super) fn room(&self) -> u32 {
        self.room
    }

    /// The caller has checked [`room`](Self::room).
    #[inline(always)]
    pub(super) fn post(&mut self, buffer: Sge, id: u64, packet: Option<Packet>) {
        let tag = self.free;
        let slot = self.shelf.slot(tag);
        fill(slot, buffer, id, packet);
        self.free = slot.note.next_free;
        self.room -= 1;
        self.ring.post(tag, buffer);
    }

    /// Ends the receive with this tag, if it is outstanding and `length` bytes fit it.
    #[inline(always)]
    pub(super) fn complete(&mut self, tag: u32, length: u32) -> Option<(u64, Option<Packet>)> {
        let slot = self.shelf.slot(tag);
        if tag >= self.depth || length >= slot.note.length_bound {
            return None;
        }
        slot.note.length_bound = 0;
        slot.note.next_free = self.free;
        self.free = tag;
        self.room += 1;
        Some((slot.note.id, slot.take()))
    }

    /// Frees every packet, once the card can no longer reach them. Returns how many there were.
    pub(super) fn free_packets(&mut self) -> usize {
        self.shelf.drain().count()
    }

    pub(super) fn snapshot(&self) -> Snapshot {
        self.ring.snapshot(self.depth - self.room)
    }
}
