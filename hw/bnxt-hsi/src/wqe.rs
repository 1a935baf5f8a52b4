//! Work queue entries, and the retransmission tables that follow a send queue.
//!
//! A WQE is a 32-byte header, then scatter/gather entries or inline data, in 16-byte slots.

use crate::layout;
use crate::layout::{U16, U32, U64};

/// The unit in which work queues are measured.
pub const SLOT_SIZE: usize = 16;
/// The slots that a header takes.
pub const HEADER_SLOTS: usize = 2;
/// The slots of a send or receive WQE in static mode, and of any SRQ entry.
pub const STATIC_SLOTS: usize = 8;
/// The most scatter/gather entries in a static WQE.
pub const STATIC_MAX_SGES: usize = 6;
/// The most scatter/gather entries in a variable WQE.
pub const VARIABLE_MAX_SGES: usize = 13;
/// A variable-mode send queue has a multiple of this many slots.
pub const VARIABLE_SLOT_ALIGN: usize = 256;
/// The local key with which an address is a bus address, on a QP that allows it.
pub const RESERVED_LKEY: u32 = 0xffff_ffff;
/// The bits of a receive's tag that its completion echoes.
pub const TAG_MASK: u32 = 0x000f_ffff;
/// The bits of a packet sequence number.
pub const PSN_MASK: u32 = 0x00ff_ffff;
/// The bits of a QP number.
pub const QPN_MASK: u32 = 0x00ff_ffff;
/// The bits of an address handle's id.
pub const AH_MASK: u32 = 0x000f_ffff;
/// The size of an entry in the inbound and outbound read request queues.
pub const READ_QUEUE_ENTRY_SIZE: usize = 32;

/// Values of a header's `wqe_type`.
#[allow(missing_docs, reason = "the names are those of the verbs")]
pub mod kind {
    pub const SEND: u8 = 0x00;
    pub const SEND_WITH_IMMEDIATE: u8 = 0x01;
    pub const SEND_WITH_INVALIDATE: u8 = 0x02;
    pub const WRITE: u8 = 0x04;
    pub const WRITE_WITH_IMMEDIATE: u8 = 0x05;
    pub const READ: u8 = 0x06;
    pub const COMPARE_AND_SWAP: u8 = 0x08;
    pub const FETCH_AND_ADD: u8 = 0x0b;
    pub const LOCAL_INVALIDATE: u8 = 0x0c;
    pub const FAST_REGISTER: u8 = 0x0d;
    pub const BIND: u8 = 0x0e;
    pub const RECEIVE: u8 = 0x80;

    /// The name of a WQE type, for logs and dumps.
    pub const fn name(kind: u8) -> &'static str {
        match kind {
            SEND => "send",
            SEND_WITH_IMMEDIATE => "send_with_imm",
            SEND_WITH_INVALIDATE => "send_with_inv",
            WRITE => "rdma_write",
            WRITE_WITH_IMMEDIATE => "rdma_write_with_imm",
            READ => "rdma_read",
            COMPARE_AND_SWAP => "atomic_cmp_and_swp",
            FETCH_AND_ADD => "atomic_fetch_and_add",
            LOCAL_INVALIDATE => "local_inv",
            FAST_REGISTER => "reg_mr",
            BIND => "bind_mw",
            RECEIVE => "recv",
            _ => "unknown",
        }
    }
}

/// Bits of a send header's `flags`.
pub mod flags {
    /// Write a CQE when this request completes.
    pub const SIGNAL: u8 = 0x01;
    /// Start only when earlier reads and atomics have completed.
    pub const READ_FENCE: u8 = 0x02;
    /// Start only when all earlier requests have completed.
    pub const FENCE: u8 = 0x04;
    /// Set the solicited-event bit on the wire.
    pub const SOLICITED: u8 = 0x08;
    /// The payload follows the header, in place of scatter/gather entries.
    pub const INLINE: u8 = 0x10;
}

/// Bits of [`Bind`]'s `access` and `window_flags`.
#[allow(missing_docs, reason = "the names are those of the verbs")]
pub mod bind {
    pub const ACCESS_REMOTE_READ: u8 = 0x02;
    pub const ACCESS_REMOTE_WRITE: u8 = 0x04;
    pub const ACCESS_REMOTE_ATOMIC: u8 = 0x08;
    pub const WINDOW_ZERO_BASED: u8 = 0x01;
    pub const WINDOW_TYPE_2: u8 = 0x02;
}

layout! {
    /// A scatter/gather entry.
    pub struct Sge: 16 { address: U64, lkey: U32, length: U32 }

    /// The header of a send. `qkey`, `dest_qpn` and `ah_id` are for datagram QPs.
    pub struct Send: 32 {
        wqe_type: u8,
        flags: u8,
        /// The slots in use, the header's included.
        wqe_size: u8,
        _reserved0: u8,
        /// The immediate, which goes out big-endian, or the key to invalidate.
        immediate: U32,
        length: U32,
        qkey: U32,
        dest_qpn: U32,
        ah_id: U32,
        _reserved1: U64,
    }

    /// The header of an RDMA write or read.
    pub struct Rdma: 32 {
        wqe_type: u8,
        flags: u8,
        wqe_size: u8,
        _reserved0: u8,
        immediate: U32,
        length: U32,
        _reserved1: U32,
        remote_address: U64,
        rkey: U32,
        _reserved2: U32,
    }

    /// The header of an atomic. One scatter/gather entry follows, for the old value.
    pub struct Atomic: 32 {
        wqe_type: u8,
        flags: u8,
        /// Reserved: Linux's kernel driver leaves it 0, and its library sets it.
        wqe_size: u8,
        _reserved: u8,
        rkey: U32,
        remote_address: U64,
        /// The value to swap in, or to add.
        swap: U64,
        /// The value to compare with. Linux's kernel driver puts an addend here, unlike its library.
        compare: U64,
    }

    /// The header of a local invalidate.
    pub struct LocalInvalidate: 32 {
        wqe_type: u8,
        flags: u8,
        _reserved0: U16,
        lkey: U32,
        _reserved1: [u8; 24],
    }

    /// The header of a memory window bind.
    pub struct Bind: 32 {
        wqe_type: u8,
        flags: u8,
        access: u8,
        _reserved0: u8,
        window_flags: u8,
        _reserved1: [u8; 3],
        parent_lkey: U32,
        window_key: U32,
        address: U64,
        /// Of which the low 40 bits count.
        length: U64,
    }

    /// The header of a receive, on an RQ or an SRQ.
    pub struct Receive: 32 {
        wqe_type: u8,
        flags: u8,
        wqe_size: u8,
        _reserved0: [u8; 5],
        /// Echoed by the completion, within [`TAG_MASK`].
        tag: U32,
        _reserved1: [u8; 20],
    }

    /// An entry of the PSN search table: one per doorbell index of an RC send queue.
    pub struct PsnSearch: 16 {
        /// The first PSN, below the opcode in the top byte.
        opcode_start_psn: U32,
        /// The PSN after the last, below flags in the top byte.
        flags_next_psn: U32,
        /// Where the WQE starts. In static mode Linux's kernel driver counts slots here, and its
        /// library counts WQEs.
        start_slot: U16,
        _reserved: [u8; 6],
    }

    /// An entry of the MSN table: one per message that an RC send queue puts on the wire.
    pub struct MsnSearch: 8 { start_slot_next_psn_start_psn: U64 }
}

const PSN_BITS: u32 = 24;

impl PsnSearch {
    /// The entry for a WQE that takes the PSNs from `start_psn` up to `next_psn`.
    #[inline]
    pub fn new(opcode: u8, start_psn: u32, next_psn: u32, start_slot: u16) -> Self {
        Self {
            opcode_start_psn: (u32::from(opcode) << PSN_BITS | start_psn & PSN_MASK).into(),
            flags_next_psn: (next_psn & PSN_MASK).into(),
            start_slot: start_slot.into(),
            _reserved: [0; 6],
        }
    }

    /// The first PSN.
    pub fn start_psn(&self) -> u32 {
        self.opcode_start_psn.get() & PSN_MASK
    }

    /// The PSN after the last.
    pub fn next_psn(&self) -> u32 {
        self.flags_next_psn.get() & PSN_MASK
    }
}

impl MsnSearch {
    /// The entry for a message that takes the PSNs from `start_psn` up to `next_psn`.
    #[inline]
    pub fn new(start_psn: u32, next_psn: u32, start_slot: u16) -> Self {
        let packed = u64::from(start_slot) << (2 * PSN_BITS)
            | u64::from(next_psn & PSN_MASK) << PSN_BITS
            | u64::from(start_psn & PSN_MASK);
        Self {
            start_slot_next_psn_start_psn: packed.into(),
        }
    }

    /// The first PSN.
    pub fn start_psn(&self) -> u32 {
        self.start_slot_next_psn_start_psn.get() as u32 & PSN_MASK
    }

    /// The PSN after the last.
    pub fn next_psn(&self) -> u32 {
        (self.start_slot_next_psn_start_psn.get() >> PSN_BITS) as u32 & PSN_MASK
    }

    /// Where the WQE starts, counted as in [`PsnSearch`].
    pub fn start_slot(&self) -> u16 {
        (self.start_slot_next_psn_start_psn.get() >> (2 * PSN_BITS)) as u16
    }
}

/// Bits of a page list's 64-bit entries, below the page's address.
pub mod page_entry {
    /// The entry names a page.
    pub const VALID: u64 = 0x1;
    /// The last page of a ring.
    pub const LAST: u64 = 0x2;
    /// The page before the last of a ring.
    pub const NEXT_TO_LAST: u64 = 0x4;
    /// The page's address.
    pub const ADDRESS_MASK: u64 = !0xfff;
}
