//! The RoCE firmware channel: commands on the CMDQ, replies and events on the CREQ.
//!
//! A command fills whole slots of the CMDQ. Its reply is one CREQ entry; a reply that needs more
//! room also fills the side buffer that the command names.

mod congestion;
mod creq;
mod function;
mod memory;
mod path;
mod qp;
mod queue;
mod stats;

pub use congestion::*;
pub use creq::*;
pub use function::*;
pub use memory::*;
pub use path::*;
pub use qp::*;
pub use queue::*;
pub use stats::*;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::layout::{Decode, U16, U32, U64, Value};

/// Bytes in a CMDQ slot, in a CREQ entry, and in the unit of every size in a [`Header`].
pub const SLOT_SIZE: usize = 16;
/// The CMDQ depth that firmware is known to work with.
pub const CMDQ_SLOTS: usize = 8192;
/// The bits of a cookie that count commands. Firmware echoes all sixteen.
pub const COOKIE_MASK: u16 = 0x1fff;

/// The mailbox in BAR0.
pub mod mailbox {
    /// Takes a [`CmdqInit`](super::CmdqInit), as four 32-bit writes.
    pub const INIT: usize = 0x600;
    /// Takes the count of slots written, which runs free in 16 bits.
    pub const PRODUCER: usize = 0x60c;
    /// Set in the first producer value after [`INIT`].
    pub const PRODUCER_FIRST: u32 = 1 << 31;
    /// Takes [`TRIGGER_VALUE`] after each producer value.
    pub const TRIGGER: usize = 0x700;
    /// Makes firmware look at the producer.
    pub const TRIGGER_VALUE: u32 = 1;
}

crate::layout! {
    /// Tells firmware where the CMDQ is, and which ring is the CREQ.
    pub struct CmdqInit: 16 {
        cmdq_pbl: U64,
        /// Slots in bits 15:2, page-list level in bits 1:0.
        size_level: U16,
        creq_ring_id: U16,
        producer: U32,
    }

    /// The start of every command.
    pub struct Header: 16 {
        opcode: u8,
        /// In slots; but in bytes inside a TLV, whose own header counts the slots.
        cmd_size: u8,
        flags: U16,
        cookie: U16,
        /// Of the side buffer, in slots.
        resp_size: u8,
        _reserved: u8,
        resp_addr: U64,
    }

    /// The start of every side buffer.
    pub struct SideHeader: 8 { opcode: u8, status: u8, cookie: U16, flags: U16, resp_size: u8, _reserved: u8 }
}

impl CmdqInit {
    const SIZE_SHIFT: u32 = 2;
    const LEVEL_MASK: u16 = 0x3;

    /// Describes a CMDQ that is contiguous from `address`.
    pub fn contiguous(address: u64, slots: u16, creq_ring_id: u16) -> Self {
        Self {
            cmdq_pbl: address.into(),
            size_level: (slots << Self::SIZE_SHIFT).into(),
            creq_ring_id: creq_ring_id.into(),
            producer: 0.into(),
        }
    }

    /// The depth of the CMDQ.
    pub fn slots(&self) -> u16 {
        self.size_level.get() >> Self::SIZE_SHIFT
    }

    /// The level of its page list.
    pub fn level(&self) -> u8 {
        (self.size_level.get() & Self::LEVEL_MASK) as u8
    }
}

/// Where a queue's memory is described: the level of its page list and the size of its pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Paging {
    /// 0: the address is the data's; 1: a table's; 2: a directory's.
    pub level: u8,
    /// The base 2 logarithm of the page size.
    pub page_shift: u32,
}

impl Paging {
    /// The page sizes of queues, indexed by their code.
    const PAGE_SHIFTS: [u32; 6] = [12, 13, 16, 21, 23, 30];

    /// Packs the level below the page code, which starts at bit `code_at`.
    fn pack(self, code_at: u32) -> Option<u8> {
        let code = Self::PAGE_SHIFTS
            .iter()
            .position(|&shift| shift == self.page_shift)?;
        Some((code as u8) << code_at | self.level)
    }

    fn unpack(bits: u32, code_at: u32) -> Option<Self> {
        let page_shift = *Self::PAGE_SHIFTS.get((bits >> code_at) as usize)?;
        Some(Self {
            level: (bits & ((1 << code_at) - 1)) as u8,
            page_shift,
        })
    }

    /// As [`CreateQp`] takes it. `None` if queues cannot have that page size.
    pub fn to_qp_field(self) -> Option<u8> {
        self.pack(4)
    }

    /// From a field of [`CreateQp`]. `None` for an unknown page code.
    pub fn from_qp_field(field: u8) -> Option<Self> {
        Self::unpack(field.into(), 4)
    }

    /// As [`CreateCq`] and [`CreateSrq`] take it. `None` if queues cannot have that page size.
    pub fn to_queue_field(self) -> Option<u8> {
        self.pack(2)
    }

    /// From a field of [`CreateCq`] or [`CreateSrq`]. `None` for an unknown page code.
    pub fn from_queue_field(field: u32) -> Option<Self> {
        Self::unpack(field, 2)
    }
}

/// A command that goes on the CMDQ.
pub trait Command: FromBytes + IntoBytes + Immutable + Decode + Default {
    /// One of [`opcode`].
    const OPCODE: u8;
    /// Its name in firmware's documents.
    const NAME: &'static str;
    /// The value of [`Header::cmd_size`].
    const CMD_SIZE: u8 = size_of::<Self>().div_ceil(SLOT_SIZE) as u8;

    /// Its header, which for a TLV command is not at the start.
    fn header_mut(&mut self) -> &mut Header;
}

/// A command that firmware answers in a side buffer.
pub trait Query: Command {
    /// What firmware writes there.
    type Answer: FromBytes + IntoBytes + Immutable + Decode;
}

macro_rules! commands {
    ($($name:ident = $opcode:literal, $type:ident $(($cmd_size:expr))? $(-> $answer:ty)?;)*) => {
        /// Values of [`Header::opcode`], echoed in [`Reply::event`].
        #[allow(missing_docs, reason = "each is documented by its command")]
        pub mod opcode {
            $(pub const $name: u8 = $opcode;)*
        }

        $(
            impl Command for $type {
                const OPCODE: u8 = $opcode;
                const NAME: &'static str = stringify!($name);
                $(const CMD_SIZE: u8 = $cmd_size;)?

                fn header_mut(&mut self) -> &mut Header {
                    &mut self.header
                }
            }
            $(impl Query for $type { type Answer = $answer; })?
        )*

        /// The name and fields of the command that fills `slots`, unless it is unknown or short.
        pub fn decode(slots: &[u8]) -> Option<(&'static str, Vec<(String, Value)>)> {
            match Frame::peek(slots)?.header.opcode {
                $($opcode => Some((stringify!($name), $type::read_from_prefix(slots).ok()?.0.decode())),)*
                _ => None,
            }
        }
    };
}

commands! {
    CREATE_QP = 0x01, CreateQp;
    DESTROY_QP = 0x02, DestroyQp;
    MODIFY_QP = 0x03, ModifyQp;
    QUERY_QP = 0x04, QueryQp -> QpAttributes;
    CREATE_SRQ = 0x05, CreateSrq;
    DESTROY_SRQ = 0x06, DestroySrq;
    QUERY_SRQ = 0x08, QuerySrq -> SrqAttributes;
    CREATE_CQ = 0x09, CreateCq;
    DESTROY_CQ = 0x0a, DestroyCq;
    RESIZE_CQ = 0x0c, ResizeCq;
    ALLOCATE_MRW = 0x0d, AllocateMrw;
    DEALLOCATE_KEY = 0x0e, DeallocateKey;
    REGISTER_MR = 0x0f, RegisterMr;
    DEREGISTER_MR = 0x10, DeregisterMr;
    ADD_GID = 0x11, AddGid;
    DELETE_GID = 0x12, DeleteGid;
    CREATE_AH = 0x15, CreateAh;
    DESTROY_AH = 0x16, DestroyAh;
    MODIFY_GID = 0x17, ModifyGid;
    INITIALIZE_FW = 0x80, InitializeFw;
    DEINITIALIZE_FW = 0x81, DeinitializeFw;
    QUERY_FUNC = 0x83, QueryFunc -> FuncAttributes;
    QUERY_VERSION = 0x8b, QueryVersion;
    MODIFY_ROCE_CC = 0x8c, ModifyRoceCc(ModifyRoceCc::BASE_LEN);
    QUERY_ROCE_CC = 0x8d, QueryRoceCc -> RoceCc;
    QUERY_ROCE_STATS = 0x8e, QueryRoceStats -> RoceStats;
    QUERY_ROCE_STATS_EXT = 0x92, QueryRoceStatsExt -> RoceStatsExt;
}

/// What the first slots of a command say, whether or not it is wrapped in a TLV.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame {
    /// The command's header.
    pub header: Header,
    /// How many slots it fills.
    pub slots: u8,
}

impl Frame {
    /// Bytes that are always enough for [`Frame::peek`].
    pub const PEEK_LEN: usize = 2 * SLOT_SIZE;

    /// Reads the start of a command. `None` if `bytes` ends first.
    pub fn peek(bytes: &[u8]) -> Option<Self> {
        let (tlv, rest) = TlvHeader::read_from_prefix(bytes).ok()?;
        if tlv.discriminator == TlvHeader::DISCRIMINATOR {
            let (header, _) = Header::read_from_prefix(rest).ok()?;
            return Some(Self {
                header,
                slots: tlv.total_slots,
            });
        }
        let (header, _) = Header::read_from_prefix(bytes).ok()?;
        Some(Self {
            header,
            slots: header.cmd_size,
        })
    }
}

#[cfg(test)]
mod tests;
