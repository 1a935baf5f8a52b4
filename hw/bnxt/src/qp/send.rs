//! A QP's send queue, with what is remembered of each request.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use super::slots::Slots;
use crate::queues::{
    DoorbellWriter, Opcode, Operation, Position, Request, SendRing, Sge, Snapshot,
};

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(super) struct SendEntry {
    pub id: u64,
    pub wqe: Position,
    pub opcode: Opcode,
    /// Whether the poster wants to hear of its success.
    pub signalled: bool,
    /// How many requests from this one on are known to leave nothing to do when they succeed: they
    /// are not signalled, and have no buffer.
    pub silent: u16,
}

/// How far a datagram queue has got. The device reads it, to keep an address handle for as long as
/// a request may name it.
#[derive(Debug, Default)]
pub(crate) struct SendProgress {
    posted: AtomicU32,
    retired: AtomicU32,
}

impl SendProgress {
    /// The number of the next request.
    pub(crate) fn posted(&self) -> u32 {
        self.posted.load(Ordering::Acquire)
    }

    /// Whether some request before that number is outstanding.
    pub(crate) fn is_before(&self, number: u32) -> bool {
        let retired = self.retired.load(Ordering::Acquire);
        (1..=self.posted().wrapping_sub(retired)).contains(&number.wrapping_sub(retired))
    }
}

/// A send queue. Before each post the caller checks [`room`](Self::room) and the QP's state.
#[derive(Debug)]
pub struct SendQueue<B> {
    pub(super) ring: SendRing,
    pub(super) slots: Slots<SendEntry, B>,
    pub(super) progress: Arc<SendProgress>,
    /// The card's code for the failure of the oldest request, which the flush will report.
    pub(super) failure: Option<u8>,
}

impl<B> SendQueue<B> {
    pub(super) fn new(ring: SendRing) -> Self {
        Self {
            slots: Slots::new(ring.room()),
            ring,
            progress: Arc::default(),
            failure: None,
        }
    }

    /// How many more requests fit.
    #[inline(always)]
    pub fn room(&self) -> u32 {
        self.ring.room()
    }

    /// The number of the next request. They count up from 0, and wrap.
    #[inline(always)]
    pub fn posted(&self) -> u32 {
        self.ring.posted()
    }

    /// How many requests have not completed.
    #[inline(always)]
    pub fn outstanding(&self) -> u32 {
        self.ring.outstanding()
    }

    /// The most inline data in one request.
    #[inline(always)]
    pub fn max_inline(&self) -> usize {
        self.ring.max_inline()
    }

    /// The most SGEs in one request.
    #[inline(always)]
    pub fn max_sges(&self) -> usize {
        self.ring.sges() as usize
    }

    /// Writes a request with one SGE.
    #[inline(always)]
    pub fn post(&mut self, request: &Request, id: u64, data: Sge, buffer: Option<B>) -> Position {
        let number = self.posted();
        let wqe = self.ring.post(request, data);
        self.remember(number, request, id, wqe, buffer);
        self.publish_posted(request);
        wqe
    }

    /// Writes a request with up to [`max_sges`](Self::max_sges), of less than 4 GiB together.
    #[inline]
    pub fn post_gather(
        &mut self,
        request: &Request,
        id: u64,
        data: impl Iterator<Item = Sge>,
        buffer: Option<B>,
    ) -> Position {
        let number = self.posted();
        let wqe = self.ring.post_gather(request, data);
        self.remember(number, request, id, wqe, buffer);
        self.publish_posted(request);
        wqe
    }

    /// Writes a send or a write with a copy of up to [`max_inline`](Self::max_inline) bytes.
    #[inline(always)]
    pub fn post_inline(&mut self, request: &Request, id: u64, data: &[u8]) -> Position {
        let number = self.posted();
        let wqe = self.ring.post_inline(request, data);
        self.remember(number, request, id, wqe, None);
        self.publish_posted(request);
        wqe
    }

    /// Writes `request` once for each SGE, with ids counting up. Returns where the last one is.
    // As a parameter the queue is known not to overlap the ring, so it stays in registers.
    #[inline]
    pub fn post_each(
        &mut self,
        request: &Request,
        first_id: u64,
        data: impl Iterator<Item = Sge>,
    ) -> Option<Position> {
        let (first, mut id, mut last) = (self.posted(), first_id, None);
        for sge in data {
            let number = self.posted();
            let wqe = self.ring.post(request, sge);
            self.remember(number, request, id, wqe, None);
            (id, last) = (id.wrapping_add(1), Some(wqe));
        }
        if !request.is_signalled() {
            self.mark_silent(first, self.posted());
        }
        self.publish_posted(request);
        last
    }

    /// Lets a poll pass over the requests from `first` up to `end` in one step. They must be
    /// outstanding, unsignalled and without buffers.
    #[inline(always)]
    pub fn mark_silent(&mut self, first: u32, end: u32) {
        if first != end {
            // A queue is less than 2^15 deep.
            self.slots.slot(first).entry.silent = end.wrapping_sub(first) as u16;
        }
    }

    /// Writes `request` once for each buffer, with the id 0.
    #[inline(always)]
    pub fn post_buffers(&mut self, request: &Request, buffers: impl Iterator<Item = (Sge, B)>) {
        for (sge, buffer) in buffers {
            let number = self.posted();
            let wqe = self.ring.post(request, sge);
            self.remember(number, request, 0, wqe, Some(buffer));
        }
        self.publish_posted(request);
    }

    #[inline(always)]
    fn remember(
        &mut self,
        number: u32,
        request: &Request,
        id: u64,
        wqe: Position,
        buffer: Option<B>,
    ) {
        let (slot, signalled) = (self.slots.slot(number), request.is_signalled());
        slot.entry = SendEntry {
            id,
            wqe,
            opcode: request.opcode(),
            signalled,
            silent: 0,
        };
        slot.put(buffer);
    }

    #[inline(always)]
    fn publish_posted(&self, request: &Request) {
        if let Operation::Datagram(_) = request.operation {
            self.progress.posted.store(self.posted(), Ordering::Release);
        }
    }

    /// Where the latest request is.
    #[inline(always)]
    pub fn newest(&self) -> Position {
        self.slots.entry(self.posted().wrapping_sub(1)).wqe
    }

    /// Whether the card has been asked for a CQE for this request.
    pub fn is_signalled(&self, wqe: Position) -> bool {
        self.ring.is_signalled(wqe)
    }

    /// Asks the card for a CQE for a request that has not been rung yet. That frees the requests up
    /// to it; a handler still hears only of those that were posted as signalled.
    #[inline(always)]
    pub fn signal(&mut self, wqe: Position) {
        self.ring.signal(wqe);
    }

    /// Hands everything posted to the card.
    #[inline(always)]
    pub fn ring(&self, doorbell: &mut DoorbellWriter) {
        self.ring.ring(doorbell);
    }

    /// Frees the `count` oldest requests.
    #[inline(always)]
    pub(super) fn retire(&mut self, count: u32) {
        self.ring.retire(count);
        self.progress
            .retired
            .store(self.ring.oldest(), Ordering::Release);
    }

    /// Where the oldest outstanding request is.
    pub(super) fn oldest(&self) -> Option<Position> {
        (self.outstanding() > 0).then(|| self.slots.entry(self.ring.oldest()).wqe)
    }

    pub(super) fn snapshot(&self) -> Snapshot {
        self.ring.snapshot(self.oldest())
    }

    pub(super) fn reset(&mut self) {
        self.slots.clear();
        self.ring.reset();
        self.failure = None;
        self.progress.posted.store(0, Ordering::Release);
        self.progress.retired.store(0, Ordering::Release);
    }
}
