//! The sizes and ids of this particular card.
//!
//! Wherever firmware is free to choose, the choice here is not the obvious one, so that a driver
//! that assumes instead of asking fails.

use bnxt_hsi::regs::Chip;

pub const CONTROL_BAR_SIZE: usize = 64 << 10;
pub const DOORBELL_BAR_SIZE: usize = 1 << 20;
pub const MSIX_BAR: u8 = 4;
pub const MSIX_BAR_SIZE: usize = 64 << 10;
pub const MSIX_VECTORS: u16 = 64;

pub const FUNCTION_ID: u16 = 1;
pub const FIRST_VF_ID: u16 = 0x11;
pub const PORT_ID: u16 = 0;
/// The largest Ethernet payload, unless the wire allows less.
pub const MAX_MTU: u16 = 9500;

/// How many the card has of each kind of ring, and of statistics contexts.
pub const MAX_RINGS: u16 = 64;
/// The most VNICs, and the most RSS contexts.
pub const MAX_VNICS: u16 = 8;
pub const MAX_FILTERS: u16 = 32;
pub const MAX_MULTICAST_ADDRESSES: u32 = 64;

// No two kinds of object share an id, so that one cannot pass for another.
pub const FIRST_NQ_ID: u16 = 0x080;
pub const FIRST_COMPLETION_RING_ID: u16 = 0x100;
pub const FIRST_TX_RING_ID: u16 = 0x180;
pub const FIRST_RX_RING_ID: u16 = 0x200;
pub const FIRST_STAT_CONTEXT_ID: u16 = 0x280;
pub const FIRST_VNIC_ID: u16 = 0x300;
pub const FIRST_RSS_CONTEXT_ID: u16 = 0x380;
pub const FIRST_FILTER_ID: u16 = 0x400;
pub const FIRST_GID_INDEX: u16 = 0x020;
pub const FIRST_QPN: u16 = 0x500;
pub const FIRST_CQ_ID: u16 = 0x2600;
pub const FIRST_SRQ_ID: u16 = 0x6700;
pub const FIRST_AH_ID: u16 = 0x7000;
pub const FIRST_KEY_INDEX: u16 = 0xb100;

/// The RoCE objects that the largest backing store has room for.
pub const MAX_QPS: u32 = 8192;
pub const MAX_CQS: u32 = 2 * MAX_QPS;
pub const MAX_SRQS: u32 = 1024;
pub const MAX_MRS: u32 = 8192;
pub const MAX_AHS: u32 = 8192;

pub const MAX_GIDS: u32 = 64;
pub const MAX_PDS: u32 = 65_536;
pub const MAX_DOORBELL_PAGES: u32 = 128;
/// Of a send queue, a receive queue or an SRQ.
pub const MAX_QUEUE_ENTRIES: u16 = 32_768;
pub const MAX_CQ_ENTRIES: u32 = (1 << 20) - 1;
pub const MAX_MR_SIZE: u64 = 1 << 39;

/// How much of the doorbell BAR is the Ethernet driver's. On P7, user pages follow it.
pub const L2_DOORBELL_SPACE: usize = 256 << 10;

pub const fn doorbell_fifo_depth(chip: Chip) -> u32 {
    match chip {
        Chip::P5 => chip.doorbell_fifo_depth(),
        Chip::P7 => 4096,
    }
}
