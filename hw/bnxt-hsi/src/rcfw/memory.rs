//! Commands about memory regions and windows.

use super::{Header, Paging};
use crate::layout::{U16, U32, U64};

/// The local key that makes an address a bus address, on a QP that enables it.
pub const RESERVED_LKEY: u32 = 0xffff_ffff;

/// What a key stands for.
pub mod key_kind {
    /// A memory region.
    pub const MR: u8 = 0;
    /// A region that work requests register.
    pub const PHYSICAL_MR: u8 = 1;
    /// A window of type 1.
    pub const WINDOW_1: u8 = 2;
    /// A window of type 2A.
    pub const WINDOW_2A: u8 = 3;
    /// A window of type 2B.
    pub const WINDOW_2B: u8 = 4;
}

/// Bits of [`RegisterMr::access`]. Read and write are the other way round in a QP's.
#[allow(missing_docs, reason = "named as in verbs")]
pub mod mr_access {
    pub const LOCAL_WRITE: u8 = 0x1;
    pub const REMOTE_READ: u8 = 0x2;
    pub const REMOTE_WRITE: u8 = 0x4;
    pub const REMOTE_ATOMIC: u8 = 0x8;
    pub const WINDOW_BIND: u8 = 0x10;
    pub const ZERO_BASED: u8 = 0x20;
}

crate::layout! {
    /// Allocates a key, which is the reply's `xid`.
    pub struct AllocateMrw: 32 {
        header: Header,
        handle: U64,
        /// One of [`key_kind`].
        kind: u8,
        access: u8,
        steering_tag: U16,
        pd_id: U32,
    }

    /// Frees a key, and whatever is registered under it.
    pub struct DeallocateKey: 24 { header: Header, kind: u8, _pad: [u8; 3], key: U32 }

    /// Puts memory behind a key.
    pub struct RegisterMr: 56 {
        header: Header,
        /// See [`RegisterMr::paging`].
        log2_pg_size_lvl: u8,
        access: u8,
        log2_pbl_pg_size: U16,
        /// With [`RegisterMr::FLAG_ALLOCATE`], the PD instead; the key is then the reply's `xid`.
        key: U32,
        pbl: U64,
        va: U64,
        mr_size: U64,
        steering_tag: U16,
        _reserved: [u8; 6],
    }

    /// Takes the memory away from a key, and keeps the key.
    pub struct DeregisterMr: 24 { header: Header, lkey: U32, _pad: U32 }
}

impl RegisterMr {
    /// Header flag: allocate the key too.
    pub const FLAG_ALLOCATE: u16 = 0x1;
    /// The page sizes that firmware documents for regions, as base 2 logarithms.
    pub const PAGE_SHIFTS: [u32; 8] = [12, 13, 16, 18, 20, 21, 22, 30];

    const PAGE_SHIFT_AT: u32 = 2;
    const PAGE_SHIFT_MASK: u8 = 0x1f;
    const LEVEL_MASK: u8 = 0x3;

    /// The level of the page list, and the size of the region's pages.
    pub fn paging(&self) -> Paging {
        let page_shift = (self.log2_pg_size_lvl >> Self::PAGE_SHIFT_AT) & Self::PAGE_SHIFT_MASK;
        Paging {
            level: self.log2_pg_size_lvl & Self::LEVEL_MASK,
            page_shift: page_shift.into(),
        }
    }

    /// The inverse of [`RegisterMr::paging`].
    pub fn set_paging(&mut self, paging: Paging) {
        self.log2_pg_size_lvl = (paging.page_shift as u8) << Self::PAGE_SHIFT_AT | paging.level;
    }
}
