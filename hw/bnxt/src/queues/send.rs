//! The send queue.

use bnxt_dma::DmaSpace;
use bnxt_hsi::doorbell::Kind;
use bnxt_hsi::wqe::{
    HEADER_SLOTS, SLOT_SIZE, STATIC_MAX_SGES, STATIC_SLOTS, VARIABLE_SLOT_ALIGN, flags,
};

use super::doorbell::QueueDoorbell;
use super::ring::{Ring, RingMemory};
use super::search::{self, SearchTable, TableLayout};
use super::{
    DoorbellWriter, Format, Opcode, Operation, Request, RingAddress, RingError, Sge, Snapshot,
    WqeCopy, WqeMode, check_size,
};

/// The slots of a WQE with one segment.
const PLAIN_SLOTS: usize = HEADER_SLOTS + 1;
/// WQEs that Linux keeps free in a static ring.
pub(crate) const STATIC_RESERVE: u32 = 128;
/// Slot numbers have 16 bits, of which all ones means "none".
const MAX_SLOTS: u32 = 1 << 15;
const FLAGS_OFFSET: usize = std::mem::offset_of!(bnxt_hsi::wqe::Send, flags);
const LENGTH_OFFSET: usize = std::mem::offset_of!(bnxt_hsi::wqe::Send, length);

/// What a send queue must hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SendShape {
    /// The most requests outstanding.
    pub depth: u32,
    /// The most SGEs in each.
    pub sges: u32,
    /// The most bytes of inline data in each.
    pub inline: u32,
    /// Whether it is for an RC QP, which needs a retransmission table.
    pub reliable: bool,
}

/// Where a WQE starts in its ring.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Position(usize);

/// A send queue.
///
/// Requests are numbered from 0 as they are posted. The ring has room for `depth` of the largest,
/// so counting requests is enough to know when it is full.
#[derive(Debug)]
pub struct SendRing {
    slots: Ring<SLOT_SIZE>,
    table: SearchTable,
    /// The bytes posted, free-running.
    position: usize,
    posted: u32,
    oldest: u32,
    /// `depth` beyond `oldest`: the number that may not be posted yet.
    full_at: u32,
    /// The least bytes that a WQE with one segment takes.
    plain_step: usize,
    /// The logarithm of the bytes that the doorbell counts as one.
    unit_shift: u32,
    doorbell: QueueDoorbell,
    mode: WqeMode,
    data_slots: usize,
    memory: RingMemory,
}

impl SendRing {
    /// The most requests in a ring of static WQEs.
    pub(crate) const STATIC_DEPTH: u32 = MAX_SLOTS / STATIC_SLOTS as u32 - STATIC_RESERVE - 1;

    /// Allocates an empty ring.
    pub fn new(dma: &DmaSpace, format: Format, shape: SendShape) -> Result<Self, RingError> {
        let mode = format.wqe_mode;
        check_size("the inline size", shape.inline, 0, Self::inline_limit(mode))?;
        check_size(
            "the number of SGEs in a send",
            shape.sges,
            0,
            mode.max_sges(),
        )?;
        let (data_slots, reserve, unit_slots, plain_slots) = match mode {
            WqeMode::Static => (STATIC_MAX_SGES, STATIC_RESERVE, STATIC_SLOTS, STATIC_SLOTS),
            WqeMode::Variable => {
                let inline_slots = (shape.inline as usize).div_ceil(SLOT_SIZE);
                (
                    inline_slots.max(shape.sges as usize).max(1),
                    0,
                    1,
                    PLAIN_SLOTS,
                )
            }
        };
        let wqe_slots = (HEADER_SLOTS + data_slots) as u32;
        // One more stays free, so that a full ring does not look empty.
        let most = MAX_SLOTS / wqe_slots - reserve - 1;
        check_size("the send queue depth", shape.depth, 1, most)?;
        let slots = ((shape.depth + reserve + 1) * wqe_slots).next_power_of_two() as usize;
        let slots = slots.max(VARIABLE_SLOT_ALIGN);

        let (len, size) = (slots * SLOT_SIZE, slots / unit_slots);
        let layout = TableLayout {
            msn: format.msn_table,
            mode,
            size,
            unit_slots,
        };
        let layout = shape.reliable.then_some(layout);
        let table_len = layout.map_or(0, TableLayout::len);
        let (listed, total) = (len + table_len, len + table_len.max(search::UNIT));
        let memory = RingMemory::with_spare(dma, listed, total, "a send queue")?;
        Ok(Self {
            slots: memory.ring(0, len),
            table: SearchTable::new(&memory, len, layout),
            position: 0,
            posted: 0,
            full_at: shape.depth,
            oldest: 0,
            plain_step: plain_slots * SLOT_SIZE,
            unit_shift: (unit_slots * SLOT_SIZE).ilog2(),
            doorbell: QueueDoorbell::new(Kind::Sq, size as u32),
            mode,
            data_slots,
            memory,
        })
    }

    /// The most inline data that any ring in this mode takes.
    pub const fn inline_limit(mode: WqeMode) -> u32 {
        mode.max_sges() * SLOT_SIZE as u32
    }

    /// Its page list, for firmware.
    pub fn address(&self) -> RingAddress {
        self.memory.address()
    }

    /// Its size, for firmware: in WQEs if they are static, else in slots.
    pub fn size(&self) -> u32 {
        self.doorbell.size()
    }

    /// The scatter/gather entries that a WQE has room for, for firmware.
    #[inline(always)]
    pub fn sges(&self) -> u32 {
        self.data_slots as u32
    }

    /// The most inline data that a request may have.
    #[inline]
    pub fn max_inline(&self) -> usize {
        self.data_slots * SLOT_SIZE
    }

    /// Names the QP that firmware made of it.
    pub fn set_id(&mut self, qpn: u32) {
        self.doorbell.set_id(qpn);
    }

    /// Gives an RC queue the first PSN and the path MTU in bytes, as firmware was told them.
    pub fn connect(&mut self, psn: u32, mtu: u32) {
        self.table.connect(psn, mtu);
    }

    /// How many more requests fit.
    #[inline(always)]
    pub fn room(&self) -> u32 {
        self.full_at.wrapping_sub(self.posted)
    }

    /// The number of the next request.
    #[inline(always)]
    pub fn posted(&self) -> u32 {
        self.posted
    }

    /// The number of the oldest request that has not completed.
    #[inline(always)]
    pub fn oldest(&self) -> u32 {
        self.oldest
    }

    /// How many requests have not completed.
    #[inline(always)]
    pub fn outstanding(&self) -> u32 {
        self.posted.wrapping_sub(self.oldest)
    }

    /// Writes a request. The caller has checked [`room`](Self::room).
    #[inline(always)]
    pub fn post(&mut self, request: &Request, data: Sge) -> Position {
        debug_assert!(self.room() > 0);
        let (wqe, number) = self.take(self.plain_step);
        // Without its flags the first word is often a constant, and so one store.
        let bare = Request {
            flags: 0,
            ..*request
        };
        let [first, second] = bare.header(PLAIN_SLOTS as u8, data.len);
        let (start, segment) = (wqe.0, data.entry());
        if let Some(slots) = self.slots.span::<{ PLAIN_SLOTS * SLOT_SIZE }>(start) {
            slots.write::<0, _>(first[0]);
            slots.write::<FLAGS_OFFSET, _>(request.flags);
            slots.write::<{ size_of::<u64>() }, _>(first[1]);
            slots.write::<SLOT_SIZE, _>(second);
            slots.write::<{ HEADER_SLOTS * SLOT_SIZE }, _>(segment);
        } else {
            std::hint::cold_path();
            self.slots
                .unit(start + HEADER_SLOTS * SLOT_SIZE)
                .write::<0, _>(segment);
            self.slots.unit(start + SLOT_SIZE).write::<0, _>(second);
            let slot = self.slots.unit(start);
            slot.write::<0, _>(first);
            slot.write::<FLAGS_OFFSET, _>(request.flags);
        }
        self.fill_table(request, number, start, data.len);
        wqe
    }

    /// Writes a request with as many of `data` as a WQE has room for. The caller has checked
    /// [`room`](Self::room).
    #[inline]
    pub fn post_gather(&mut self, request: &Request, data: impl Iterator<Item = Sge>) -> Position {
        debug_assert!(self.room() > 0);
        let (mut slots, mut length) = (HEADER_SLOTS, 0_u32);
        for sge in data.take(self.data_slots) {
            let at = self.position.wrapping_add(slots * SLOT_SIZE);
            self.slots.unit(at).write::<0, _>(sge.entry());
            (slots, length) = (slots + 1, length.wrapping_add(sge.len));
        }
        let (wqe, number) = self.take((slots * SLOT_SIZE).max(1 << self.unit_shift));
        let [first, second] = request.header(slots as u8, length);
        self.slots.unit(wqe.0).write::<0, _>(first);
        self.slots.unit(wqe.0 + SLOT_SIZE).write::<0, _>(second);
        self.fill_table(request, number, wqe.0, length);
        wqe
    }

    /// Writes a send or a write with its data. The caller has checked [`room`](Self::room) and
    /// [`max_inline`](Self::max_inline).
    #[inline]
    pub fn post_inline(&mut self, request: &Request, data: &[u8]) -> Position {
        debug_assert!(self.room() > 0 && data.len() <= self.max_inline());
        let request = Request {
            flags: request.flags | if data.is_empty() { 0 } else { flags::INLINE },
            ..*request
        };
        let slots = HEADER_SLOTS + data.len().div_ceil(SLOT_SIZE);
        let step = (slots * SLOT_SIZE).max(1 << self.unit_shift);
        let (wqe, number) = self.take(step);
        self.fill_table(&request, number, wqe.0, data.len() as u32);

        let mut at = wqe.0;
        let mut append = |slot: [u8; SLOT_SIZE]| {
            self.slots.unit(at).write::<0, _>(slot);
            at += SLOT_SIZE;
        };
        let [first, second] = request.header(slots as u8, data.len() as u32);
        append(zerocopy::transmute!(first));
        append(zerocopy::transmute!(second));
        let (whole, rest) = data.as_chunks::<SLOT_SIZE>();
        whole.iter().copied().for_each(&mut append);
        if !rest.is_empty() {
            let mut slot = [0; SLOT_SIZE];
            slot[..rest.len()].copy_from_slice(rest);
            append(slot);
        }
        wqe
    }

    /// Takes `step` bytes of the ring for the next request. Returns its place and its number.
    #[inline(always)]
    fn take(&mut self, step: usize) -> (Position, u32) {
        let (start, number) = (self.slots.offset(self.position), self.posted);
        self.position = self.position.wrapping_add(step);
        self.posted = number.wrapping_add(1);
        (Position(start), number)
    }

    /// Records which PSNs the WQE at byte `start` takes, unless it is a datagram's.
    #[inline(always)]
    fn fill_table(&mut self, request: &Request, number: u32, start: usize, len: u32) {
        if !matches!(request.operation, Operation::Datagram(_)) {
            self.table.record(request.kind(), number, start, len);
        }
    }

    /// Whether a request asks for a CQE.
    pub fn is_signalled(&self, wqe: Position) -> bool {
        self.slots.read::<FLAGS_OFFSET, u8>(wqe.0) & flags::SIGNAL != 0
    }

    /// Asks for a CQE for a request that has not been rung yet.
    #[inline(always)]
    pub fn signal(&mut self, wqe: Position) {
        let old: u8 = self.slots.read::<FLAGS_OFFSET, _>(wqe.0);
        self.slots
            .unit(wqe.0)
            .write::<FLAGS_OFFSET, _>(old | flags::SIGNAL);
    }

    /// Hands everything posted to the card.
    #[inline(always)]
    pub fn ring(&self, writer: &mut DoorbellWriter) {
        writer.ring(self.doorbell.at((self.position >> self.unit_shift) as u32));
    }

    /// How many outstanding requests lie before a CQE's index, unless it is beyond them all.
    #[inline(always)]
    pub fn count_before(&self, consumer: u16) -> Option<u32> {
        let count = self
            .doorbell
            .index(u32::from(consumer).wrapping_sub(self.oldest()));
        (count <= self.outstanding()).then_some(count)
    }

    /// How many outstanding requests lie before the one that a failed CQE blames, if it blames
    /// any. `position` tells where the request with a given number was posted.
    pub fn count_before_failed(
        &self,
        consumer: u16,
        position: impl Fn(u32) -> Position,
    ) -> Option<u32> {
        match self.mode {
            WqeMode::Static => self.count_before(consumer)?.checked_sub(1),
            WqeMode::Variable => (0..self.outstanding()).find(|&count| {
                let start = position(self.oldest().wrapping_add(count)).0;
                start / SLOT_SIZE == usize::from(consumer)
            }),
        }
    }

    /// Frees the `count` oldest requests.
    #[inline(always)]
    pub fn retire(&mut self, count: u32) {
        debug_assert!(count <= self.outstanding());
        self.oldest = self.oldest.wrapping_add(count);
        self.full_at = self.full_at.wrapping_add(count);
    }

    /// Takes back the last [`retire`](Self::retire), for the requests from `number` on.
    #[inline]
    pub fn unretire(&mut self, number: u32) {
        self.full_at = self.full_at.wrapping_sub(self.oldest.wrapping_sub(number));
        self.oldest = number;
    }

    /// The bytes that a request moves.
    #[inline(always)]
    pub fn length(&self, wqe: Position, opcode: Opcode) -> u32 {
        match opcode {
            Opcode::FetchAdd | Opcode::CompareSwap => size_of::<u64>() as u32,
            _ => u32::from_le(self.slots.read::<LENGTH_OFFSET, _>(wqe.0)),
        }
    }

    /// Empties it, as firmware does when the QP is reset.
    pub fn reset(&mut self) {
        self.full_at = self.full_at.wrapping_sub(self.oldest);
        (self.position, self.posted, self.oldest) = (0, 0, 0);
    }

    /// A copy of the start of a WQE.
    pub fn wqe(&self, wqe: Position) -> WqeCopy {
        WqeCopy::of(&self.slots, wqe.0)
    }

    /// A copy of the ring around `oldest`, the first outstanding request if there is one.
    pub fn snapshot(&self, oldest: Option<Position>) -> Snapshot {
        let consumer = oldest.map_or(self.position, |wqe| wqe.0);
        let stride = 1 << self.unit_shift;
        Snapshot::of(
            &self.slots,
            self.address(),
            (self.size(), stride),
            self.position,
            consumer,
        )
    }

    /// Lets its memory be used again, once firmware has destroyed the QP.
    pub fn release(self) {
        drop((self.slots, self.table));
        self.memory.release();
    }
}
