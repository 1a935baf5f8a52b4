//! Where packets wait while the device uses them.

use std::mem::{self, ManuallyDrop};

use crate::Packet;

/// A place for one packet, with a note about its work request.
///
/// A packet leaves only by [`take`](Self::take). Any other way leaks it, since the device may
/// still write there.
#[derive(Debug, Default)]
pub struct Slot<Note> {
    packet: ManuallyDrop<Option<Packet>>,
    /// For the owner to fill.
    pub note: Note,
}

impl<Note> Slot<Note> {
    /// Fills a slot that is empty.
    #[inline(always)]
    pub fn put(&mut self, packet: Option<Packet>) {
        debug_assert!(self.packet.is_none());
        self.packet = ManuallyDrop::new(packet);
    }

    /// Empties the slot, once the device is done with its packet.
    #[inline(always)]
    pub fn take(&mut self) -> Option<Packet> {
        // Looking first spares a store where there is none.
        self.packet.as_ref()?;
        self.packet.take()
    }
}

/// A circle of slots, addressed by free-running numbers.
#[derive(Debug)]
pub struct Shelf<Note> {
    slots: Box<[Slot<Note>]>,
    /// One less than the number of slots.
    mask: u32,
}

impl<Note> Shelf<Note> {
    /// `number`, modulo the shelf's size.
    #[inline(always)]
    pub fn index(&self, number: u32) -> u32 {
        number & self.mask
    }

    /// The slot for `number`, modulo the shelf's size.
    #[inline(always)]
    pub fn slot(&mut self, number: u32) -> &mut Slot<Note> {
        // SAFETY: the masked number is at most `mask`, the index of the last slot.
        unsafe { self.slots.get_unchecked_mut((number & self.mask) as usize) }
    }

    /// The note for `number`, modulo the shelf's size.
    #[inline(always)]
    pub fn note(&self, number: u32) -> &Note {
        // SAFETY: as in `slot`.
        unsafe { &self.slots.get_unchecked((number & self.mask) as usize).note }
    }

    /// Takes every packet off, once the device is done with them all.
    pub fn drain(&mut self) -> impl Iterator<Item = Packet> {
        self.slots.iter_mut().filter_map(Slot::take)
    }

    /// Unbinds the shelf from this thread, leaking what is still on it.
    pub fn into_empty(mut self) -> EmptyShelf<Note> {
        self.drain().for_each(mem::forget);
        EmptyShelf(self)
    }
}

/// A shelf with no packet on it, which may therefore change threads.
#[derive(Debug)]
pub struct EmptyShelf<Note>(Shelf<Note>);

// SAFETY: no slot holds a packet, and none can be reached before `into_shelf`.
unsafe impl<Note: Send> Send for EmptyShelf<Note> {}

impl<Note: Default> EmptyShelf<Note> {
    /// Allocates at least `slots` slots: a power of two.
    pub fn new(slots: u32) -> Self {
        let size = slots
            .checked_next_power_of_two()
            .expect("a shelf's size fits 32 bits");
        Self(Shelf {
            slots: (0..size).map(|_| Slot::default()).collect(),
            mask: size - 1,
        })
    }

    /// Binds the shelf to the calling thread, without allocating.
    pub fn into_shelf(self) -> Shelf<Note> {
        self.0
    }
}
