//! Receive queues, a QP's own and shared.

use std::mem::offset_of;

use bnxt_dma::DmaSpace;
use bnxt_hsi::doorbell::Kind;
use bnxt_hsi::wqe::{HEADER_SLOTS, Receive, SLOT_SIZE, STATIC_MAX_SGES, kind};

use super::doorbell::QueueDoorbell;
use super::ring::{Ring, RingMemory, Unit, Wqes};
use super::{DoorbellWriter, RingAddress, RingError, Sge, Snapshot, WqeCopy, WqeMode, check_size};

/// The size of the smallest WQE that we use: one cache line.
const LEAST: usize = 64;
const SGE_OFFSET: usize = HEADER_SLOTS * SLOT_SIZE;
const SIZE_OFFSET: usize = offset_of!(Receive, wqe_size);
const TAG_OFFSET: usize = offset_of!(Receive, tag);
/// Sizes have 16 bits, and one entry stays free so that a full ring does not look empty.
const MAX_DEPTH: u32 = (1 << 15) - 1;
/// No message is longer, so more room in a receive makes no difference.
const MAX_MESSAGE: u32 = 1 << 31;

/// What both kinds of queue share. A WQE's type, and its tag in a QP's own queue, are written once.
#[derive(Debug)]
struct Entries {
    wqes: Wqes<LEAST>,
    posted: u32,
    doorbell: QueueDoorbell,
    /// The same memory as `wqes`.
    slots: Ring<SLOT_SIZE>,
    memory: RingMemory,
}

impl Entries {
    fn new(dma: &DmaSpace, doorbell: Kind, sges: usize, depth: u32) -> Result<Self, RingError> {
        check_size("the receive queue depth", depth, 1, MAX_DEPTH)?;
        let (size, stride) = (
            (depth + 1).next_power_of_two(),
            SGE_OFFSET + sges * SLOT_SIZE,
        );
        let len = size as usize * stride.next_power_of_two();
        // The card is told of the pages that it uses, so that the last ones are marked as such.
        let memory = RingMemory::with_spare(dma, size as usize * stride, len, "a receive queue")?;
        let mut wqes = memory.wqes(size, stride);
        for index in 0..size {
            wqes.wqe(index).write::<0, _>(Receive {
                wqe_type: kind::RECEIVE,
                tag: index.into(),
                ..Receive::default()
            });
        }
        Ok(Self {
            wqes,
            posted: 0,
            doorbell: QueueDoorbell::new(doorbell, size),
            slots: memory.ring(0, len),
            memory,
        })
    }

    #[inline(always)]
    fn sges(&self) -> usize {
        self.wqes.stride() / SLOT_SIZE - HEADER_SLOTS
    }

    /// Takes the next WQE, for that many SGEs.
    #[inline(always)]
    fn take(&mut self, sges: usize) -> Unit<'_, LEAST> {
        let number = self.posted;
        self.posted = number.wrapping_add(1);
        let wqe = self.wqes.wqe(number);
        wqe.write::<SIZE_OFFSET, _>((HEADER_SLOTS + sges) as u8);
        wqe
    }

    /// Returns the WQE.
    #[inline(always)]
    fn post(&mut self, buffer: Sge) -> Unit<'_, LEAST> {
        let wqe = self.take(1);
        wqe.write::<SGE_OFFSET, _>(buffer.entry());
        wqe
    }

    /// Writes as many SGEs as fit into the next WQE. Returns how many, and the bytes that they hold.
    #[inline(always)]
    fn scatter(&mut self, buffers: impl Iterator<Item = Sge>) -> (usize, u32) {
        let (start, mut count, mut len) = (self.wqes.offset(self.posted) + SGE_OFFSET, 0, 0_u32);
        for buffer in buffers.take(self.sges()) {
            self.slots
                .unit(start + count * SLOT_SIZE)
                .write::<0, _>(buffer.entry());
            (count, len) = (count + 1, len.saturating_add(buffer.len));
        }
        (count, len.min(MAX_MESSAGE))
    }

    fn snapshot(&self, outstanding: u32) -> Snapshot {
        Snapshot::of(
            &self.slots,
            self.memory.address(),
            (self.doorbell.size(), self.wqes.stride()),
            self.wqes.offset(self.posted),
            self.wqes.offset(self.posted.wrapping_sub(outstanding)),
        )
    }

    fn release(self) {
        drop((self.wqes, self.slots));
        self.memory.release();
    }
}

/// A QP's own receive queue. Receives are numbered from 0, and complete in that order. Each one's
/// tag is its number modulo the ring's size.
#[derive(Debug)]
pub struct ReceiveRing {
    entries: Entries,
    oldest: u32,
    depth: u32,
}

impl ReceiveRing {
    /// Allocates an empty ring for `depth` receives, with room for at least `sges` in each.
    pub fn new(dma: &DmaSpace, mode: WqeMode, depth: u32, sges: u32) -> Result<Self, RingError> {
        check_size("the number of SGEs in a receive", sges, 0, mode.max_sges())?;
        let sges = match mode {
            WqeMode::Static => STATIC_MAX_SGES,
            WqeMode::Variable => (sges as usize).max((LEAST - SGE_OFFSET) / SLOT_SIZE),
        };
        Ok(Self {
            entries: Entries::new(dma, Kind::Rq, sges, depth)?,
            oldest: 0,
            depth,
        })
    }

    /// Its page list, for firmware.
    pub fn address(&self) -> RingAddress {
        self.entries.memory.address()
    }

    /// Its size in WQEs, for firmware.
    pub fn size(&self) -> u32 {
        self.entries.doorbell.size()
    }

    /// The scatter/gather entries that a WQE has room for, which tells firmware the stride.
    #[inline(always)]
    pub fn sges(&self) -> u32 {
        self.entries.sges() as u32
    }

    /// Names the QP that firmware made of it.
    pub fn set_id(&mut self, qpn: u32) {
        self.entries.doorbell.set_id(qpn);
    }

    /// The number of the next receive.
    #[inline(always)]
    pub fn posted(&self) -> u32 {
        self.entries.posted
    }

    /// The number of the oldest receive that has not completed.
    #[inline(always)]
    pub fn oldest(&self) -> u32 {
        self.oldest
    }

    /// How many receives have not completed.
    #[inline(always)]
    pub fn outstanding(&self) -> u32 {
        self.entries.posted.wrapping_sub(self.oldest)
    }

    /// How many more receives fit.
    #[inline(always)]
    pub fn room(&self) -> u32 {
        self.depth - self.outstanding()
    }

    /// Writes a receive. The caller has checked [`room`](Self::room).
    #[inline(always)]
    pub fn post(&mut self, buffer: Sge) {
        debug_assert!(self.room() > 0);
        self.entries.post(buffer);
    }

    /// Writes a receive into several buffers, and returns the longest message that fits them. The
    /// caller has checked [`room`](Self::room).
    #[inline]
    pub fn post_scatter(&mut self, buffers: impl Iterator<Item = Sge>) -> u32 {
        debug_assert!(self.room() > 0);
        let (count, len) = self.entries.scatter(buffers);
        if count == 0 {
            // As in Linux: here the card wants one SGE, even if it is empty.
            self.entries.post(Sge {
                address: 0,
                key: 0,
                len: 0,
            });
        } else {
            self.entries.take(count);
        }
        len
    }

    /// Empties it, as firmware does when the QP is reset.
    pub fn reset(&mut self) {
        (self.entries.posted, self.oldest) = (0, 0);
    }

    /// Hands everything posted to the card.
    #[inline(always)]
    pub fn ring(&self, writer: &mut DoorbellWriter) {
        writer.ring(self.entries.doorbell.at(self.entries.posted));
    }

    /// The tag that the next completion must carry, if a receive is outstanding.
    #[inline(always)]
    pub fn next_tag(&self) -> u32 {
        self.entries.doorbell.index(self.oldest)
    }

    /// Frees the oldest receive.
    #[inline(always)]
    pub fn retire(&mut self) {
        debug_assert!(self.outstanding() > 0);
        self.oldest = self.oldest.wrapping_add(1);
    }

    /// A copy of the start of the oldest WQE.
    pub fn oldest_wqe(&self) -> WqeCopy {
        WqeCopy::of(&self.entries.slots, self.entries.wqes.offset(self.oldest))
    }

    /// A copy of the ring around the oldest receive.
    pub fn snapshot(&self) -> Snapshot {
        self.entries.snapshot(self.outstanding())
    }

    /// Lets its memory be used again, once firmware has destroyed the QP.
    pub fn release(self) {
        self.entries.release();
    }
}

/// A shared receive queue. Its receives complete in any order, so the caller hands out their tags,
/// and keeps no more outstanding than the depth that it asked for.
#[derive(Debug)]
pub struct SharedReceiveRing(Entries);

impl SharedReceiveRing {
    /// Allocates an empty ring for `depth` receives.
    pub fn new(dma: &DmaSpace, depth: u32) -> Result<Self, RingError> {
        Entries::new(dma, Kind::Srq, STATIC_MAX_SGES, depth).map(Self)
    }

    /// Its page list, for firmware.
    pub fn address(&self) -> RingAddress {
        self.0.memory.address()
    }

    /// Its size in WQEs, for firmware.
    pub fn size(&self) -> u32 {
        self.0.doorbell.size()
    }

    /// Names the queue that firmware made of it.
    pub fn set_id(&mut self, id: u32) {
        self.0.doorbell.set_id(id);
    }

    /// Writes a receive whose completion will carry `tag`.
    #[inline(always)]
    pub fn post(&mut self, tag: u32, buffer: Sge) {
        self.0.post(buffer).write::<TAG_OFFSET, _>(tag.to_le());
    }

    /// The same into several buffers. Returns the longest message that fits them.
    #[inline]
    pub fn post_scatter(&mut self, tag: u32, buffers: impl Iterator<Item = Sge>) -> u32 {
        let (count, len) = self.0.scatter(buffers);
        self.0.take(count).write::<TAG_OFFSET, _>(tag.to_le());
        len
    }

    /// The scatter/gather entries that a WQE has room for.
    #[inline(always)]
    pub fn sges(&self) -> u32 {
        self.0.sges() as u32
    }

    /// Hands everything posted to the card.
    #[inline(always)]
    pub fn ring(&self, writer: &mut DoorbellWriter) {
        writer.ring(self.0.doorbell.at(self.0.posted));
    }

    /// A copy of the ring around the oldest of the last `outstanding` receives.
    pub fn snapshot(&self, outstanding: u32) -> Snapshot {
        self.0.snapshot(outstanding)
    }

    /// Lets its memory be used again, once firmware has destroyed the queue.
    pub fn release(self) {
        self.0.release();
    }
}
