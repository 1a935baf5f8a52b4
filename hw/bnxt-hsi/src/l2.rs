//! Descriptors and completions of the Ethernet rings.

#![allow(missing_docs, reason = "codes and flags are explained by their names")]

use crate::layout;
use crate::layout::{U16, U32, U64};

/// Every ring that `RING_ALLOC` creates is made of entries of this size.
pub const ENTRY_SIZE: usize = 16;
/// Bit 0 of this byte of each entry that the card writes is 1 on the first lap, then alternates.
pub const VALID_BYTE: usize = 8;
/// The card does not send a shorter frame; the host pads it.
pub const MIN_TX_LENGTH: usize = 52;

/// What an entry that the card wrote is: the low bits of its first byte.
pub mod kind {
    pub const MASK: u16 = 0x3f;
    pub const TX: u16 = 0x00;
    pub const RX: u16 = 0x11;
    pub const RX_AGGREGATION: u16 = 0x12;
    pub const RX_V3: u16 = 0x17;
    pub const COMMAND_DONE: u16 = 0x20;
    pub const ASYNC_EVENT: u16 = 0x2e;
}

layout! {
    /// One buffer of a frame to send. A frame's first has the count, hint and `opaque`.
    pub struct TxDescriptor: 16 { flags_type: U16, length: U16, opaque: U32, address: U64 }

    /// Follows a first [`TxDescriptor`] of type `TYPE_LONG`, and counts as a descriptor.
    pub struct TxDescriptorExtension: 16 {
        flags: U16,
        /// For segmentation: the length of the headers, in 16-bit words.
        header_size: U16,
        mss: U32,
        cfa_action: U32,
        /// With `META_VLAN`: the low half is a tag to insert.
        cfa_meta: U32,
    }

    /// An empty buffer on a receive or aggregation ring.
    pub struct RxDescriptor: 16 { flags_type: U16, length: U16, opaque: U32, address: U64 }

    /// Says that a frame, and those before it, have left their buffers.
    pub struct TxCompletion: 16 {
        flags_type: U16,
        _reserved0: [u8; 2],
        opaque: U32,
        errors_valid: U16,
        _reserved1: [u8; 6],
    }

    /// A received frame. A [`RxCompletionExtension`] follows, then any [`AggregationCompletion`]s.
    pub struct RxCompletion: 16 {
        flags_type: U16,
        /// Of the whole frame, or of its first buffer if there are aggregation buffers.
        length: U16,
        opaque: U32,
        aggregations_valid: u8,
        rss_hash_type: u8,
        payload_offset: u8,
        metadata1: u8,
        rss_hash: U32,
    }

    /// The second half of a [`RxCompletion`].
    pub struct RxCompletionExtension: 16 {
        flags2: U32,
        /// With `FLAGS2_VLAN`: the stripped tag, and its TPID in the high half.
        metadata: U32,
        errors_valid: U16,
        cfa_code: U16,
        timestamp: U32,
    }

    /// A further buffer of a received frame.
    pub struct AggregationCompletion: 16 {
        flags_type: U16,
        length: U16,
        opaque: U32,
        valid: U32,
        _reserved0: [u8; 4],
    }
}

impl TxDescriptor {
    pub const TYPE_MASK: u16 = 0x3f;
    pub const TYPE_SHORT: u16 = 0x00;
    pub const TYPE_LONG: u16 = 0x10;
    pub const PACKET_END: u16 = 1 << 6;
    pub const NO_COMPLETION: u16 = 1 << 7;
    /// How many descriptors the frame has; 0 stands for 32.
    pub const COUNT_MASK: u16 = 0x1f << Self::COUNT_SHIFT;
    pub const COUNT_SHIFT: u16 = 8;
    pub const LENGTH_HINT_MASK: u16 = 3 << 13;

    /// The hint bits for a frame of `length` bytes.
    pub const fn length_hint(length: usize) -> u16 {
        let class = match length {
            0..512 => 0,
            512..1024 => 1,
            1024..2048 => 2,
            _ => 3,
        };
        class << Self::LENGTH_HINT_MASK.trailing_zeros()
    }
}

impl TxDescriptorExtension {
    pub const TRANSPORT_CHECKSUM: u16 = 1 << 0;
    pub const IP_CHECKSUM: u16 = 1 << 1;
    pub const SEGMENTATION: u16 = 1 << 5;
    pub const META_KEY_MASK: u32 = 0xf << 28;
    pub const META_VLAN: u32 = 1 << 28;
    /// The inserted tag's TPID is 0x8100; without this, 0x88a8.
    pub const META_TPID_8021Q: u32 = 1 << 16;
}

impl RxDescriptor {
    pub const TYPE_MASK: u16 = 0x3f;
    pub const TYPE_PACKET: u16 = 0x04;
    pub const TYPE_AGGREGATION: u16 = 0x06;
    /// The card may write padding after the frame, to the end of a cache line.
    pub const END_PADDING: u16 = 1 << 7;
}

impl TxCompletion {
    pub const ERROR: u16 = 1 << 6;
    pub const ERRORS_BAD_FORMAT: u16 = 2 << 1;
    pub const ERRORS_DMA: u16 = 1 << 6;
}

impl RxCompletion {
    pub const ERROR: u16 = 1 << 6;
    pub const PLACEMENT_JUMBO: u16 = 1 << 7;
    pub const AGGREGATIONS_MASK: u8 = 0x1f << Self::AGGREGATIONS_SHIFT;
    pub const AGGREGATIONS_SHIFT: u8 = 1;
    /// In `metadata1` of [`kind::RX_V3`]: a tag was stripped, and is in the extension's `cfa_code`.
    pub const V3_VLAN: u8 = 1 << 7;
    /// In `metadata1` of [`kind::RX_V3`]: the tag's TPID was 0x8100; without this, 0x88a8.
    pub const V3_TPID_8021Q: u8 = 1 << 4;
}

impl RxCompletionExtension {
    pub const FLAGS2_VLAN: u32 = 1 << 4;
    pub const ERRORS_BUFFER_MASK: u16 = 7 << 1;
    pub const ERRORS_DID_NOT_FIT: u16 = 1 << 1;
    pub const ERRORS_CRC: u16 = 1 << 8;
}
