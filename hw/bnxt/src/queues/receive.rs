//! Receive queues, a QP's own and shared.
//!
//! Their headers are written once; posting stores only the segment, and an SRQ's tag.

use std::mem::offset_of;

use bnxt_dma::DmaSpace;
use bnxt_hsi::doorbell::Kind;
use bnxt_hsi::wqe::{HEADER_SLOTS, Receive, SLOT_SIZE, STATIC_SLOTS, kind};

use super::ring::{Ring, RingMemory, Unit};
use super::ringer::QueueDoorbell;
use super::{DoorbellWriter, RingAddress, RingError, Sge, Snapshot, WqeCopy, WqeMode, check_size};

/// The part of a WQE that we use, and its stride in variable mode: one cache line.
const USED: usize = 64;
const STATIC_STRIDE: usize = STATIC_SLOTS * SLOT_SIZE;
const SEGMENT_OFFSET: usize = HEADER_SLOTS * SLOT_SIZE;
/// Sizes have 16 bits, and one entry stays free so that a full ring does not look empty.
const MAX_DEPTH: u32 = (1 << 15) - 1;

/// What both kinds of queue share.
#[derive(Debug)]
struct Entries {
    ring: Ring<USED>,
    stride: u32,
    posted: u32,
    bell: QueueDoorbell,
    memory: RingMemory,
}

impl Entries {
    fn new(dma: &DmaSpace, bell: Kind, stride: usize, depth: u32) -> Result<Self, RingError> {
        check_size("the receive queue depth", depth, 1, MAX_DEPTH)?;
        let size = (depth + 1).next_power_of_two();
        let len = size as usize * stride;
        let memory = RingMemory::new(dma, len, "a receive queue")?;
        let mut ring: Ring<USED> = memory.ring(0, len);
        for index in 0..size {
            let header = Receive {
                wqe_type: kind::RECEIVE,
                wqe_size: HEADER_SLOTS as u8 + 1,
                tag: index.into(),
                ..Receive::default()
            };
            ring.unit(index as usize * stride).write::<0, _>(header);
        }
        Ok(Self {
            ring,
            stride: stride as u32,
            posted: 0,
            bell: QueueDoorbell::new(bell, size),
            memory,
        })
    }

    #[inline(always)]
    fn position(&self, number: u32) -> usize {
        number.wrapping_mul(self.stride) as usize
    }

    /// Returns the WQE.
    #[inline(always)]
    fn post(&mut self, buffer: Sge) -> Unit<'_, USED> {
        let position = self.position(self.posted);
        self.posted = self.posted.wrapping_add(1);
        let wqe = self.ring.unit(position);
        wqe.write::<SEGMENT_OFFSET, _>(buffer.entry());
        wqe
    }

    fn snapshot(&self, outstanding: u32) -> Snapshot {
        let producer = self.position(self.posted);
        let consumer = self.position(self.posted.wrapping_sub(outstanding));
        Snapshot::of(
            &self.ring,
            self.memory.address(),
            self.stride as usize,
            producer,
            consumer,
        )
    }

    fn release(self) {
        drop(self.ring);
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
    /// Allocates an empty ring for `depth` receives.
    pub fn new(dma: &DmaSpace, mode: WqeMode, depth: u32) -> Result<Self, RingError> {
        let stride = match mode {
            WqeMode::Static => STATIC_STRIDE,
            WqeMode::Variable => USED,
        };
        Ok(Self {
            entries: Entries::new(dma, Kind::Rq, stride, depth)?,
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
        self.entries.bell.size()
    }

    /// The scatter/gather entries that a WQE has room for, which tells firmware the stride.
    pub fn sges(&self) -> u32 {
        (self.entries.stride as usize / SLOT_SIZE - HEADER_SLOTS) as u32
    }

    /// Names the QP that firmware made of it.
    pub fn set_id(&mut self, qpn: u32) {
        self.entries.bell.set_id(qpn);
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

    /// Hands everything posted to the card.
    #[inline(always)]
    pub fn ring(&self, ringer: &mut DoorbellWriter) {
        ringer.ring(self.entries.bell.at(self.entries.posted));
    }

    /// The tag that the next completion must carry, if a receive is outstanding.
    #[inline(always)]
    pub fn next_tag(&self) -> u32 {
        self.entries.bell.index(self.oldest)
    }

    /// Frees the oldest receive.
    #[inline(always)]
    pub fn retire(&mut self) {
        debug_assert!(self.outstanding() > 0);
        self.oldest = self.oldest.wrapping_add(1);
    }

    /// A copy of the start of the oldest WQE.
    pub fn oldest_wqe(&self) -> WqeCopy {
        WqeCopy::of(&self.entries.ring, self.entries.position(self.oldest))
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
        Entries::new(dma, Kind::Srq, STATIC_STRIDE, depth).map(Self)
    }

    /// Its page list, for firmware.
    pub fn address(&self) -> RingAddress {
        self.0.memory.address()
    }

    /// Its size in WQEs, for firmware.
    pub fn size(&self) -> u32 {
        self.0.bell.size()
    }

    /// Names the queue that firmware made of it.
    pub fn set_id(&mut self, id: u32) {
        self.0.bell.set_id(id);
    }

    /// Writes a receive whose completion will carry `tag`.
    #[inline(always)]
    pub fn post(&mut self, tag: u32, buffer: Sge) {
        self.0
            .post(buffer)
            .write::<{ offset_of!(Receive, tag) }, _>(tag.to_le());
    }

    /// Hands everything posted to the card.
    #[inline(always)]
    pub fn ring(&self, ringer: &mut DoorbellWriter) {
        ringer.ring(self.0.bell.at(self.0.posted));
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
