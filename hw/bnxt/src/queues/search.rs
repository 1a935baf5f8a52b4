//! The table in which the card looks up a PSN when it retransmits.

use std::mem::offset_of;

use bnxt_hsi::wqe::{MsnSearch, PSN_MASK, PsnSearch, SLOT_SIZE};

use super::WqeMode;
use super::ring::{Ring, RingMemory};

/// The bytes in a PSN.
const PSN_LEN: usize = 3;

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

/// A send queue's PSNs. An RC queue has one of the two rings: as two options rather than an enum,
/// they take no more tests than needed.
#[derive(Debug)]
pub(super) struct SearchTable {
    by_index: Option<Ring<{ size_of::<PsnSearch>() }>>,
    by_message: Option<Ring<{ size_of::<MsnSearch>() }>>,
    /// Turns a WQE's offset into that of its entry in `by_index`.
    index_shift: u32,
    /// The next PSN. It has no higher bits if there is `by_index`.
    psn: u32,
    mtu: u32,
    mtu_shift: u32,
}

impl SearchTable {
    /// The table at `offset` in `memory`, or none for a queue without a `layout`.
    pub(super) fn new(memory: &RingMemory, offset: usize, layout: Option<TableLayout>) -> Self {
        let mut table = Self {
            by_index: None,
            by_message: None,
            index_shift: 0,
            psn: 0,
            mtu: u32::MAX,
            mtu_shift: 0,
        };
        match layout {
            None => {}
            Some(layout) if layout.msn => {
                table.by_message = Some(memory.ring(offset, layout.len()));
            }
            Some(layout) => {
                // An entry's slot never changes, so it is written once.
                let ring = table.by_index.insert(memory.ring(offset, layout.len()));
                for index in 0..layout.size {
                    let entry = PsnSearch::new(0, 0, 0, (index * layout.unit_slots) as u16);
                    ring.unit(index * size_of::<PsnSearch>())
                        .write::<0, _>(entry);
                }
                table.index_shift =
                    (layout.unit_slots * SLOT_SIZE / size_of::<PsnSearch>()).ilog2();
            }
        }
        table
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
        if let Some(table) = &mut self.by_index {
            next &= PSN_MASK;
            let opcode = u32::from(kind) << PSN_MASK.count_ones();
            let entry = table.unit(start >> self.index_shift);
            entry.write::<{ offset_of!(PsnSearch, opcode_start_psn) }, _>((first | opcode).to_le());
            entry.write::<{ offset_of!(PsnSearch, flags_next_psn) }, _>(next.to_le());
        } else if let Some(table) = &mut self.by_message {
            // Each PSN is stored with a byte too many, which the next field overwrites.
            let entry = table.unit(number as usize * size_of::<MsnSearch>());
            entry.write::<0, _>(first.to_le());
            entry.write::<PSN_LEN, _>(next.to_le());
            entry.write::<{ 2 * PSN_LEN }, _>(((start / SLOT_SIZE) as u16).to_le());
        }
        self.psn = next;
    }
}
