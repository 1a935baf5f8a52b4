//! The software ring beside a hardware one, where requests and their buffers wait.

use std::mem::{self, ManuallyDrop};

use super::{Qp, Srq};

/// The buffer type of an owner whose requests carry only an id.
#[derive(Debug)]
pub enum NoBuffer {}

/// One work request. Its buffer leaves only by [`take`](Self::take): any other way leaks it, since
/// the card may still write there.
#[derive(Debug)]
pub(super) struct Slot<Entry, B> {
    buffer: ManuallyDrop<Option<B>>,
    pub entry: Entry,
}

impl<Entry, B> Slot<Entry, B> {
    /// Gives a slot that has no buffer one, or leaves it without.
    #[inline(always)]
    pub fn put(&mut self, buffer: Option<B>) {
        debug_assert!(self.buffer.is_none());
        if buffer.is_some() {
            self.buffer = ManuallyDrop::new(buffer);
        }
    }

    /// Takes the buffer out, once the card is done with it.
    #[inline(always)]
    pub fn take(&mut self) -> Option<B> {
        self.buffer.take()
    }
}

/// A circle of slots, addressed by free-running numbers.
#[derive(Debug)]
pub(super) struct Slots<Entry, B> {
    slots: Box<[Slot<Entry, B>]>,
    /// One less than the number of slots.
    mask: u32,
}

impl<Entry: Default, B> Slots<Entry, B> {
    /// Allocates at least `count` slots: a power of two.
    pub fn new(count: u32) -> Self {
        let count = count
            .checked_next_power_of_two()
            .expect("a queue's size fits 32 bits");
        let empty = |_| Slot {
            buffer: ManuallyDrop::new(None),
            entry: Entry::default(),
        };
        Self {
            slots: (0..count).map(empty).collect(),
            mask: count - 1,
        }
    }

    /// Forgets every request, and drops its buffer. The card must be done with them all.
    pub fn clear(&mut self) {
        for slot in &mut self.slots {
            drop(slot.take());
            slot.entry = Entry::default();
        }
    }

    /// Keeps every buffer out of use for good.
    pub fn leak_buffers(&mut self) {
        self.slots
            .iter_mut()
            .filter_map(Slot::take)
            .for_each(mem::forget);
    }

    /// `number`, modulo the number of slots.
    #[inline(always)]
    pub fn index(&self, number: u32) -> u32 {
        number & self.mask
    }

    #[inline(always)]
    pub fn slot(&mut self, number: u32) -> &mut Slot<Entry, B> {
        // SAFETY: the masked number is at most `mask`, the index of the last slot.
        unsafe { self.slots.get_unchecked_mut((number & self.mask) as usize) }
    }

    #[inline(always)]
    pub fn entry(&self, number: u32) -> &Entry {
        // SAFETY: as in `slot`.
        unsafe {
            &self
                .slots
                .get_unchecked((number & self.mask) as usize)
                .entry
        }
    }
}

/// A queue that holds no buffer, and so may change threads even if its buffers may not.
#[derive(Debug)]
pub struct Vacant<Queue>(Box<Queue>);

const _: () = {
    const fn is_send<T: Send>() {}
    is_send::<Qp<NoBuffer>>();
    is_send::<Srq<NoBuffer>>();
};

// SAFETY: only its buffers could tie a queue to a thread, as the check above shows. `into_vacant`
// leaves it none, and it can get none before `into_inner`.
unsafe impl<B> Send for Vacant<Qp<B>> {}
// SAFETY: as for a QP.
unsafe impl<B> Send for Vacant<Srq<B>> {}

impl<Queue> Vacant<Queue> {
    /// Binds the queue to the calling thread, without allocating.
    pub fn into_inner(self) -> Box<Queue> {
        self.0
    }

    /// The queue, to look at.
    pub fn get(&self) -> &Queue {
        &self.0
    }
}

impl<B> Qp<B> {
    /// Readies it for another thread, leaking any buffer that it still holds.
    pub fn into_vacant(mut self: Box<Self>) -> Vacant<Self> {
        self.leak_buffers();
        Vacant(self)
    }
}

impl<B> Srq<B> {
    /// Readies it for another thread, leaking any buffer that it still holds.
    pub fn into_vacant(mut self: Box<Self>) -> Vacant<Self> {
        self.leak_buffers();
        Vacant(self)
    }
}
