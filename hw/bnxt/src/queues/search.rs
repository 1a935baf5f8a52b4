//! The table in which the card looks up a PSN when it retransmits.

use std::mem::offset_of;

use bnxt_hsi::wqe::{MsnSearch, PSN_MASK, PsnSearch, SLOT_SIZE};

use super::WqeMode;
use super::ring::{Ring, RingMemory};

/// The bytes in a PSN.
const PSN_LEN: usize = 3;
/// The size of the smallest table, which a queue that needs none has.
pub(super) const UNIT: usize = size_of::<MsnSearch>();

/// What an RC send queue's table is like.
#[derive(Clone, Copy, Debug)]
pub(super) struct TableLayout {
    /// Whether it has an entry for each message, rather than for each doorbell index.
    pub msn: bool,
    pub mode: WqeMode,
    /// The queue's doorbell indices.
    pub size: usize,
    /// The slots from one of those to the next.
    pub unit_slots: usize,
}

impl TableLayout {
    /// The table's size in bytes.
    pub(super) fn len(self) -> usize {
        match (self.msn, self.mode) {
            (false, _) => self.size * size_of::<PsnSearch>(),
            (true, WqeMode::Static) => self.size * size_of::<MsnSearch>(),
            (true, WqeMode::Variable) => self.size / 2 * size_of::<MsnSearch>(),
        }
    }
}

/// A send queue's PSNs.
#[derive(Debug)]
pub(super) struct SearchTable {
    /// In units that hold all that a post writes of either kind of entry.
    entries: Ring<UNIT>,
    /// Whether it has an entry for each doorbell index, rather than for each message.
    is_by_index: bool,
    /// Turns a WQE's offset into that of its entry, if `is_by_index`.
    index_shift: u32,
    /// The next PSN. It has no higher bits if `is_by_index`.
    psn: u32,
    mtu: u32,
    mtu_shift: u32,
}

impl SearchTable {
    /// The table at `offset` in `memory`. A queue without a `layout` has one [`UNIT`] there.
    pub(super) fn new(memory: &RingMemory, offset: usize, layout: Option<TableLayout>) -> Self {
        let mut index_shift = 0;
        let by_index = layout.filter(|layout| !layout.msn);
        if let Some(layout) = by_index {
            // An entry's slot never changes, so it is written once.
            let mut ring = memory.ring::<{ size_of::<PsnSearch>() }>(offset, layout.len());
            for index in 0..layout.size {
                let entry = PsnSearch::new(0, 0, 0, (index * layout.unit_slots) as u16);
                ring.unit(index * size_of::<PsnSearch>())
                    .write::<0, _>(entry);
            }
            index_shift = (layout.unit_slots * SLOT_SIZE / size_of::<PsnSearch>()).ilog2();
        }
        Self {
            entries: memory.ring(offset, layout.map_or(UNIT, TableLayout::len)),
            is_by_index: by_index.is_some(),
            index_shift,
            psn: 0,
            mtu: u32::MAX,
            mtu_shift: 0,
        }
    }

    /// Sets the first PSN, and the path MTU in bytes: a power of two.
    pub(super) fn connect(&mut self, psn: u32, mtu: u32) {
        self.psn = psn & PSN_MASK;
        self.mtu = mtu.max(1);
        self.mtu_shift = self.mtu.ilog2();
    }

    /// Gives the next PSNs to request `number`, whose WQE of this `kind` is at byte `start` and
    /// moves `len` bytes. An empty message takes one.
    #[inline(always)]
    pub(super) fn record(&mut self, kind: u8, number: u32, start: usize, len: u32) {
        let first = self.psn;
        let mut next = first.wrapping_add(1);
        if len > self.mtu {
            std::hint::cold_path();
            next = next.wrapping_add((len - 1) >> self.mtu_shift);
        }
        if self.is_by_index {
            next &= PSN_MASK;
            let opcode = u32::from(kind) << PSN_MASK.count_ones();
            let entry = self.entries.unit(start >> self.index_shift);
            entry.write::<{ offset_of!(PsnSearch, opcode_start_psn) }, _>((first | opcode).to_le());
            entry.write::<{ offset_of!(PsnSearch, flags_next_psn) }, _>(next.to_le());
        } else {
            // Each PSN is stored with a byte too many, which the next field overwrites.
            let entry = self.entries.unit(number as usize * size_of::<MsnSearch>());
            entry.write::<0, _>(first.to_le());
            entry.write::<PSN_LEN, _>(next.to_le());
            entry.write::<{ 2 * PSN_LEN }, _>(((start / SLOT_SIZE) as u16).to_le());
        }
        self.psn = next;
    }
}
