//! The QPs that complete on one CQ, found from the handle in a CQE.

use std::cell::Cell;
use std::sync::Arc;

use bnxt_driver::qp::{self, NoBuffer, Queues};

use super::qp::Qp;
use super::srq::Srq;

/// With fewer slots, no handle would be out of place in one.
const FEWEST_SLOTS: usize = 2;

struct Slot {
    /// If there is no QP, a handle that belongs in another slot, and so is never found.
    handle: u64,
    qp: Option<Arc<Qp>>,
}

impl Slot {
    fn vacant(index: usize) -> Self {
        Self {
            handle: !index as u64,
            qp: None,
        }
    }
}

/// A table without collisions. A handle's low bits are a small number that no other QP of the
/// device has, so it need only grow until those differ.
pub(super) struct QpTable {
    /// A power of two of them.
    slots: Box<[Slot]>,
    /// One less than that.
    mask: usize,
}

impl QpTable {
    pub(super) fn new() -> Self {
        Self::with_slots(FEWEST_SLOTS)
    }

    fn with_slots(count: usize) -> Self {
        Self {
            slots: (0..count).map(Slot::vacant).collect(),
            mask: count - 1,
        }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Arc<Qp>> {
        self.slots.iter().flat_map(|slot| &slot.qp)
    }

    /// # Safety
    ///
    /// The QP and its SRQ must be in the family of the table's CQ. The QP must be removed under the
    /// same hold of the lock in which it is destroyed.
    pub(super) unsafe fn insert(&mut self, qp: Arc<Qp>) {
        let handle = qp.handle;
        while self.slots[handle as usize & self.mask].qp.is_some() {
            let old = std::mem::replace(self, Self::with_slots(2 * self.slots.len()));
            for slot in old.slots.into_iter().filter(|slot| slot.qp.is_some()) {
                let index = slot.handle as usize & self.mask;
                self.slots[index] = slot;
            }
        }
        let qp = Some(qp);
        self.slots[handle as usize & self.mask] = Slot { handle, qp };
    }

    pub(super) fn remove(&mut self, handle: u64) {
        let index = handle as usize & self.mask;
        if self.slots[index].handle == handle {
            self.slots[index] = Slot::vacant(index);
        }
    }

    #[inline(always)]
    pub(super) fn lookup(&mut self) -> Lookup<'_> {
        Lookup {
            table: self,
            latest: Cell::new(None),
        }
    }
}

/// Lends a poll its queues, one at a time. A table is reached only under its family's lock.
pub(super) struct Lookup<'a> {
    table: &'a QpTable,
    /// The QP that was found last, and so the one whose completions are being reported.
    pub latest: Cell<Option<&'a Qp>>,
}

impl Queues<NoBuffer> for &Lookup<'_> {
    #[inline(always)]
    fn qp(&mut self, handle: u64) -> Option<&mut qp::Qp<NoBuffer>> {
        let QpTable { slots, mask } = self.table;
        // SAFETY: the mask is the index of the last slot.
        let slot = unsafe { slots.get_unchecked(handle as usize & mask) };
        if slot.handle != handle {
            return None;
        }
        // SAFETY: a vacant slot's handle is never found there.
        let qp = unsafe { slot.qp.as_deref().unwrap_unchecked() };
        self.latest.set(Some(qp));
        // SAFETY: as `insert` was promised, the QP is whole, and its lock is the one that is held.
        Some(&mut unsafe { qp.queues.unlocked().unwrap_unchecked() }.qp)
    }

    #[inline(always)]
    fn srq(&mut self, handle: u64) -> Option<&mut qp::Srq<NoBuffer>> {
        let srq = std::ptr::with_exposed_provenance::<Srq>(handle as usize);
        // SAFETY: an SRQ's handle is its address. It comes from a QP of this table, which keeps the
        // SRQ alive, and never from the card. The rest is as above.
        Some(&mut unsafe { (*srq).queue.unlocked() }?.srq)
    }
}
