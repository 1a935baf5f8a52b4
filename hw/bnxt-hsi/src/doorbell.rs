//! Doorbells: the 64-bit stores to BAR2 that move a ring's index.

/// Size of a doorbell page. Page `n` lies `n` pages after the first.
pub const PAGE_SIZE: usize = 4096;

/// The ring index.
pub const INDEX_MASK: u64 = 0x00ff_ffff;
/// Flips each time the index wraps, so that the card can discard a stale doorbell.
pub const EPOCH: u64 = 1 << 24;
/// Set on every RoCE doorbell, and on P7's Ethernet ones.
pub const VALID: u64 = 1 << 58;

const TOGGLE_SHIFT: u32 = 25;
const TOGGLE_MASK: u64 = 0b11;
const XID_SHIFT: u32 = 32;
const XID_MASK: u64 = 0x000f_ffff;
const PATH_SHIFT: u32 = 56;
const PATH_MASK: u64 = 0b11;
const KIND_SHIFT: u32 = 60;

/// Which half of the card a doorbell is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Path {
    /// The RDMA engine.
    Roce = 0,
    /// The Ethernet rings.
    L2 = 1,
}

/// What a doorbell announces.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The producer of a send queue, or of an Ethernet transmit ring.
    Sq = 0,
    /// The producer of a receive queue.
    Rq = 1,
    /// The producer of a shared receive queue, or of an Ethernet receive ring.
    Srq = 2,
    /// Asks for an event when a shared receive queue falls below the index.
    SrqArm = 3,
    /// The consumer of a completion queue.
    Cq = 4,
    /// As `Cq`, and asks for a notification at the next solicited completion.
    CqArmSolicited = 5,
    /// As `Cq`, and asks for a notification at the next completion.
    CqArmAll = 6,
    /// Allows a completion queue to be armed.
    CqArmEnable = 7,
    /// Allows a shared receive queue to be armed.
    SrqArmEnable = 8,
    /// Acknowledges the end of a resized completion queue.
    CqCutoffAck = 9,
    /// The consumer of a notification queue.
    Nq = 10,
    /// As `Nq`, and enables its interrupt.
    NqArm = 11,
    /// Opens a work request that is pushed through a write-combined page.
    PushStart = 12,
    /// Closes a pushed work request.
    PushEnd = 13,
    /// As `Nq`, and masks its interrupt.
    NqMask = 14,
    /// Does nothing.
    Null = 15,
}

impl Kind {
    const BY_CODE: [Self; 16] = [
        Self::Sq,
        Self::Rq,
        Self::Srq,
        Self::SrqArm,
        Self::Cq,
        Self::CqArmSolicited,
        Self::CqArmAll,
        Self::CqArmEnable,
        Self::SrqArmEnable,
        Self::CqCutoffAck,
        Self::Nq,
        Self::NqArm,
        Self::PushStart,
        Self::PushEnd,
        Self::NqMask,
        Self::Null,
    ];
}

/// The value of one doorbell store.
///
/// ```
/// use bnxt_hsi::doorbell::{Doorbell, Kind};
///
/// let doorbell = Doorbell::roce(Kind::Rq, 7).with_index(3).with_epoch(true);
/// assert_eq!(doorbell.0, 0x1400_0007_0100_0003);
/// assert_eq!((doorbell.kind(), doorbell.xid(), doorbell.index()), (Kind::Rq, 7, 3));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Doorbell(pub u64);

impl Doorbell {
    const fn new(path: Path, kind: Kind, xid: u32) -> Self {
        let xid = (xid as u64 & XID_MASK) << XID_SHIFT;
        Self((kind as u64) << KIND_SHIFT | (path as u64) << PATH_SHIFT | xid)
    }

    /// A doorbell for the RDMA object `xid`, at index 0.
    pub const fn roce(kind: Kind, xid: u32) -> Self {
        Self::new(Path::Roce, kind, xid).with_valid(true)
    }

    /// A doorbell for the Ethernet ring `xid`, at index 0. P7 also wants the valid bit and epoch.
    pub const fn l2(kind: Kind, xid: u32) -> Self {
        Self::new(Path::L2, kind, xid)
    }

    const fn with_bit(self, bit: u64, set: bool) -> Self {
        Self(self.0 & !bit | if set { bit } else { 0 })
    }

    /// Replaces the index.
    pub const fn with_index(self, index: u32) -> Self {
        Self(self.0 & !INDEX_MASK | index as u64 & INDEX_MASK)
    }

    /// Replaces the epoch.
    pub const fn with_epoch(self, epoch: bool) -> Self {
        self.with_bit(EPOCH, epoch)
    }

    /// Replaces the valid bit.
    pub const fn with_valid(self, valid: bool) -> Self {
        self.with_bit(VALID, valid)
    }

    /// Replaces the toggle, which echoes the latest notification when arming.
    pub const fn with_toggle(self, toggle: u8) -> Self {
        let toggle = (toggle as u64 & TOGGLE_MASK) << TOGGLE_SHIFT;
        Self(self.0 & !(TOGGLE_MASK << TOGGLE_SHIFT) | toggle)
    }

    /// What it announces.
    pub const fn kind(self) -> Kind {
        Kind::BY_CODE[(self.0 >> KIND_SHIFT) as usize]
    }

    /// Which half of the card it is for, unless it names neither.
    pub const fn path(self) -> Option<Path> {
        match self.0 >> PATH_SHIFT & PATH_MASK {
            0 => Some(Path::Roce),
            1 => Some(Path::L2),
            _ => None,
        }
    }

    /// The id of the queue or ring.
    pub const fn xid(self) -> u32 {
        (self.0 >> XID_SHIFT & XID_MASK) as u32
    }

    /// The producer or consumer index.
    pub const fn index(self) -> u32 {
        (self.0 & INDEX_MASK) as u32
    }

    /// Whether the index has wrapped an odd number of times.
    pub const fn epoch(self) -> bool {
        self.0 & EPOCH != 0
    }

    /// Whether the valid bit is set.
    pub const fn valid(self) -> bool {
        self.0 & VALID != 0
    }

    /// The echoed toggle.
    pub const fn toggle(self) -> u8 {
        (self.0 >> TOGGLE_SHIFT & TOGGLE_MASK) as u8
    }
}
