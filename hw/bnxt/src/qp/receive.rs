//! A QP's own receive queue, with what is remembered of each request.

use super::slots::{Slot, Slots};
use crate::queues::{DoorbellWriter, ReceiveRing, Sge};

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct RecvEntry {
    pub id: u64,
    /// One more than the buffer's length; 0 while nothing is posted. So one comparison checks that
    /// a completion names an outstanding receive, and fits it.
    pub length_bound: u32,
    /// On an SRQ, while nothing is posted: the next free tag.
    pub next_free: u32,
}

impl<B> Slot<RecvEntry, B> {
    /// Remembers a receive of `len` bytes, which is less than `u32::MAX`.
    #[inline(always)]
    pub(super) fn fill(&mut self, id: u64, len: u32, buffer: Option<B>) {
        self.put(buffer);
        self.entry.id = id;
        self.entry.length_bound = len.wrapping_add(1);
    }

    /// Ends the receive, if there is one and `length` bytes fit it.
    #[inline(always)]
    pub(super) fn complete(&mut self, length: u32) -> Option<(u64, Option<B>)> {
        if length >= self.entry.length_bound {
            return None;
        }
        self.entry.length_bound = 0;
        Some((self.entry.id, self.take()))
    }
}

/// What may arrive in a receive queue. It follows from the QP's state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
// Wide, so that it holds the niche of `Option<RecvQueue>`, and one comparison checks both.
#[repr(u32)]
pub(super) enum Intake {
    Messages,
    Datagrams,
    NotYet,
    /// The QP has failed.
    Closed,
}

impl Intake {
    #[inline(always)]
    pub fn of(is_datagram: bool) -> Self {
        if is_datagram {
            Self::Datagrams
        } else {
            Self::Messages
        }
    }
}

/// A receive queue. Before each post the caller checks [`room`](Self::room) and the QP's state.
#[derive(Debug)]
pub struct RecvQueue<B> {
    pub(super) intake: Intake,
    pub(super) ring: ReceiveRing,
    /// As many as the ring has entries, so that a receive's tag is its slot's index, and the slot
    /// after the last receive is always empty.
    pub(super) slots: Slots<RecvEntry, B>,
    /// The card's code for the failure of the oldest receive, which the flush will report.
    pub(super) failure: Option<u8>,
    /// How many receives have failed or been flushed.
    pub(super) failed: u32,
}

impl<B> RecvQueue<B> {
    pub(super) fn new(ring: ReceiveRing) -> Self {
        Self {
            slots: Slots::new(ring.size()),
            intake: Intake::NotYet,
            ring,
            failure: None,
            failed: 0,
        }
    }

    /// How many more receives fit.
    #[inline(always)]
    pub fn room(&self) -> u32 {
        self.ring.room()
    }

    /// How many receives have succeeded. The count wraps.
    pub fn delivered(&self) -> u32 {
        self.ring.oldest().wrapping_sub(self.failed)
    }

    /// The most SGEs in one receive.
    #[inline(always)]
    pub fn max_sges(&self) -> usize {
        self.ring.sges() as usize
    }

    /// Writes a receive with one SGE, of at most 2 GiB.
    #[inline(always)]
    pub fn post(&mut self, id: u64, data: Sge, buffer: Option<B>) {
        let number = self.ring.posted();
        self.ring.post(data);
        self.slots.slot(number).fill(id, data.len, buffer);
    }

    /// Writes a receive with up to [`max_sges`](Self::max_sges).
    #[inline]
    pub fn post_scatter(&mut self, id: u64, data: impl Iterator<Item = Sge>, buffer: Option<B>) {
        let number = self.ring.posted();
        let len = self.ring.post_scatter(data);
        self.slots.slot(number).fill(id, len, buffer);
    }

    /// Writes a receive for each SGE, with ids counting up.
    // As a parameter the queue is known not to overlap the ring, so it stays in registers.
    #[inline]
    pub fn post_each(&mut self, first_id: u64, data: impl Iterator<Item = Sge>) {
        let mut id = first_id;
        for sge in data {
            self.post(id, sge, None);
            id = id.wrapping_add(1);
        }
    }

    /// Hands everything posted to the card.
    #[inline(always)]
    pub fn ring(&self, doorbell: &mut DoorbellWriter) {
        self.ring.ring(doorbell);
    }

    /// Ends the oldest receive, if it has this tag and `length` bytes fit it.
    #[inline(always)]
    pub(super) fn complete(&mut self, tag: u32, length: u32) -> Option<(u64, Option<B>)> {
        let oldest = self.ring.oldest();
        if tag != self.slots.index(oldest) {
            return None;
        }
        let ended = self.slots.slot(oldest).complete(length)?;
        self.ring.retire();
        Some(ended)
    }

    /// Whether the oldest outstanding receive has this tag.
    pub(super) fn is_next(&self, tag: u32) -> bool {
        self.ring.outstanding() > 0 && tag == self.ring.next_tag()
    }

    pub(super) fn reset(&mut self) {
        self.slots.clear();
        self.ring.reset();
        (self.failure, self.failed) = (None, 0);
    }
}
