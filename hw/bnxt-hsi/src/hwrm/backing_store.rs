//! Host memory that the card keeps its contexts in.

use super::{RequestHeader, ResponseHeader};
use crate::layout;
use crate::layout::{U16, U32, U64};

layout! {
    /// Asks for the sizes of all context tables (version 1).
    pub struct FuncBackingStoreQcapsRequest: 16 {
        header: RequestHeader,
    }

    /// The reply to [`FuncBackingStoreQcapsRequest`].
    pub struct FuncBackingStoreQcapsResponse: 104 {
        header: ResponseHeader,
        qp_max_entries: U32,
        qp_min_qp1_entries: U16,
        qp_max_l2_entries: U16,
        qp_entry_size: U16,
        srq_max_l2_entries: U16,
        srq_max_entries: U32,
        srq_entry_size: U16,
        cq_max_l2_entries: U16,
        cq_max_entries: U32,
        cq_entry_size: U16,
        vnic_max_vnic_entries: U16,
        vnic_max_ring_table_entries: U16,
        vnic_entry_size: U16,
        stat_max_entries: U32,
        stat_entry_size: U16,
        tqm_entry_size: U16,
        tqm_min_entries_per_ring: U32,
        tqm_max_entries_per_ring: U32,
        mrav_max_entries: U32,
        mrav_entry_size: U16,
        tim_entry_size: U16,
        tim_max_entries: U32,
        mrav_num_entries_units: U16,
        tqm_entries_multiple: u8,
        ctx_kind_initializer: u8,
        ctx_init_mask: U16,
        qp_init_offset: u8,
        srq_init_offset: u8,
        cq_init_offset: u8,
        vnic_init_offset: u8,
        tqm_fp_rings_count: u8,
        stat_init_offset: u8,
        mrav_init_offset: u8,
        _reserved0: [u8; 15],
        fast_qpmd_qp_num_entries: U16,
        _reserved1: [u8; 5],
        valid: u8,
    }

    /// Hands over all context tables (version 1).
    ///
    /// `page_attributes` and `page_dirs` are indexed by the number of the `ENABLES_` bit.
    /// `tqm_num_entries` starts with the slow path.
    pub struct FuncBackingStoreCfgRequest: 336 {
        header: RequestHeader,
        flags: U32,
        enables: U32,
        page_attributes: [u8; 16],
        page_dirs: [U64; 16],
        qp_num_entries: U32,
        srq_num_entries: U32,
        cq_num_entries: U32,
        stat_num_entries: U32,
        tqm_num_entries: [U32; 9],
        mrav_num_entries: U32,
        tim_num_entries: U32,
        qp_num_qp1_entries: U16,
        qp_num_l2_entries: U16,
        qp_entry_size: U16,
        srq_num_l2_entries: U16,
        srq_entry_size: U16,
        cq_num_l2_entries: U16,
        cq_entry_size: U16,
        vnic_num_vnic_entries: U16,
        vnic_num_ring_table_entries: U16,
        vnic_entry_size: U16,
        stat_entry_size: U16,
        tqm_entry_size: U16,
        mrav_entry_size: U16,
        tim_entry_size: U16,
        further_tables: [u8; 78],
        qp_num_fast_qpmd_entries: U16,
    }

    /// Asks for the size of one kind of context table (version 2).
    pub struct FuncBackingStoreQcapsV2Request: 24 {
        header: RequestHeader,
        kind: U16,
        _reserved0: [u8; 6],
    }

    /// The reply to [`FuncBackingStoreQcapsV2Request`].
    pub struct FuncBackingStoreQcapsV2Response: 56 {
        header: ResponseHeader,
        kind: U16,
        entry_size: U16,
        flags: U32,
        instance_bit_map: U32,
        ctx_init_value: u8,
        ctx_init_offset: u8,
        entry_multiple: u8,
        _reserved0: [u8; 1],
        max_num_entries: U32,
        min_num_entries: U32,
        next_valid_type: U16,
        subtype_valid_cnt: u8,
        _reserved1: [u8; 1],
        split_entries: [U32; 4],
        _reserved2: [u8; 3],
        valid: u8,
    }

    /// Hands over one instance of one kind of context table (version 2).
    pub struct FuncBackingStoreCfgV2Request: 64 {
        header: RequestHeader,
        kind: U16,
        instance: U16,
        flags: U32,
        page_dir: U64,
        num_entries: U32,
        entry_size: U16,
        page_size_pbl_level: u8,
        subtype_valid_cnt: u8,
        split_entries: [U32; 4],
        enables: U32,
        next_bs_offset: U32,
    }
}

impl FuncBackingStoreQcapsResponse {
    pub const CTX_INIT_MASK_QP: u16 = 1 << 0;
    pub const CTX_INIT_MASK_SRQ: u16 = 1 << 1;
    pub const CTX_INIT_MASK_CQ: u16 = 1 << 2;
    pub const CTX_INIT_MASK_VNIC: u16 = 1 << 3;
    pub const CTX_INIT_MASK_STAT: u16 = 1 << 4;
    pub const CTX_INIT_MASK_MRAV: u16 = 1 << 5;
}

impl FuncBackingStoreCfgRequest {
    pub const FLAGS_MRAV_RESERVATION_SPLIT: u32 = 1 << 1;
    pub const ENABLES_QP: u32 = 1 << 0;
    pub const ENABLES_SRQ: u32 = 1 << 1;
    pub const ENABLES_CQ: u32 = 1 << 2;
    pub const ENABLES_VNIC: u32 = 1 << 3;
    pub const ENABLES_STAT: u32 = 1 << 4;
    pub const ENABLES_TQM_SP: u32 = 1 << 5;
    pub const ENABLES_TQM_RING0: u32 = 1 << 6;
    pub const ENABLES_MRAV: u32 = 1 << 14;
    pub const ENABLES_TIM: u32 = 1 << 15;
    pub const ENABLES_QP_FAST_QPMD: u32 = 1 << 21;
}

impl FuncBackingStoreQcapsV2Response {
    pub const FLAGS_ENABLE_CTX_KIND_INIT: u32 = 1 << 0;
    pub const FLAGS_TYPE_VALID: u32 = 1 << 1;
}

impl FuncBackingStoreCfgV2Request {
    pub const FLAGS_BS_CFG_ALL_DONE: u32 = 1 << 1;
}

/// The low bits of a page attribute hold the page list's level; the rest, a page size code.
pub const PAGE_ATTRIBUTE_LEVEL_BITS: u8 = 4;
/// The logarithm of the page size, by page size code.
pub const PAGE_SHIFTS: [u8; 6] = [12, 13, 16, 21, 23, 30];
/// A context's initialiser lies at this many bytes times the offset that firmware reports.
pub const CONTEXT_INIT_OFFSET_UNIT: usize = 4;

/// Kinds of context table, as version 2 numbers them.
pub mod context_kind {
    pub const QP: u16 = 0x0;
    pub const SRQ: u16 = 0x1;
    pub const CQ: u16 = 0x2;
    pub const VNIC: u16 = 0x3;
    pub const STAT: u16 = 0x4;
    pub const SP_TQM_RING: u16 = 0x5;
    pub const FP_TQM_RING: u16 = 0x6;
    pub const MRAV: u16 = 0xe;
    pub const TIM: u16 = 0xf;
    pub const INVALID: u16 = 0xffff;
}
