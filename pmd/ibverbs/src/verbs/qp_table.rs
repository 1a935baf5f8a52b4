//! The QPs that complete on one CQ, found from the handle in a CQE.

use std::sync::Arc;

use bnxt_driver::qp::{self, NoBuffer, Queues};

use super::qp::Qp;
use super::srq::Srq;

/// A table without collisions. A handle's low bits are a small number that no other QP of the
/// device has, so it need only grow until those differ.
pub(super) struct ByHandle<T> {
    /// A power of two of them.
    slots: Vec<Option<(u64, Arc<T>)>>,
    mask: usize,
}

impl<T> ByHandle<T> {
    pub(super) fn new() -> Self {
        Self {
            slots: vec![None],
            mask: 0,
        }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Arc<T>> {
        self.slots.iter().flatten().map(|(_, value)| value)
    }

    #[inline(always)]
    pub(super) fn get(&self, handle: u64) -> Option<&T> {
        let (key, value) = self.slots.get(handle as usize & self.mask)?.as_ref()?;
        (*key == handle).then_some(&**value)
    }

    pub(super) fn insert(&mut self, handle: u64, value: Arc<T>) {
        while self.slots[handle as usize & self.mask].is_some() {
            let doubled = vec![None; 2 * self.slots.len()];
            self.mask = doubled.len() - 1;
            for (key, value) in std::mem::replace(&mut self.slots, doubled)
                .into_iter()
                .flatten()
            {
                self.slots[key as usize & self.mask] = Some((key, value));
            }
        }
        self.slots[handle as usize & self.mask] = Some((handle, value));
    }

    pub(super) fn remove(&mut self, handle: u64) {
        self.slots[handle as usize & self.mask].take_if(|(key, _)| *key == handle);
    }
}

/// Only `CqQueue::add` fills one, whose caller promises that each QP and its SRQ are in the CQ's
/// family.
impl Queues<NoBuffer> for ByHandle<Qp> {
    #[inline(always)]
    fn qp(&mut self, handle: u64) -> Option<&mut qp::Qp<NoBuffer>> {
        // SAFETY: the table is reached only under its family's lock, which is the QP's too, and it
        // lends one queue at a time.
        Some(&mut unsafe { self.get(handle)?.queues.unlocked() }?.qp)
    }

    #[inline(always)]
    fn srq(&mut self, handle: u64) -> Option<&mut qp::Srq<NoBuffer>> {
        let srq = std::ptr::with_exposed_provenance::<Srq>(handle as usize);
        // SAFETY: an SRQ's handle is its address. It comes from a QP of this table, which keeps the
        // SRQ alive, and never from the card. The rest is as above.
        Some(&mut unsafe { (*srq).queue.unlocked() }?.srq)
    }
}
