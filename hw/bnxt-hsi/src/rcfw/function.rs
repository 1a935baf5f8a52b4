//! Commands about the RoCE function as a whole.

use super::{Header, SideHeader};
use crate::layout::{U16, U32, U64};

crate::layout! {
    /// Asks for firmware's version, which comes in a [`VersionReply`](super::VersionReply).
    pub struct QueryVersion: 16 { header: Header }

    /// Asks for the function's limits and capabilities.
    pub struct QueryFunc: 16 { header: Header }

    /// The answer to [`QueryFunc`].
    pub struct FuncAttributes: 160 {
        header: SideHeader,
        max_mr_size: U64,
        /// Without QP1.
        max_qp: U32,
        max_qp_wr: U16,
        dev_cap_flags: U16,
        max_cq: U32,
        max_cqe: U32,
        max_pd: U32,
        max_sge: u8,
        max_srq_sge: u8,
        max_qp_rd_atom: u8,
        max_qp_init_rd_atom: u8,
        max_mr: U32,
        max_mw: U32,
        max_raw_eth_qp: U32,
        max_ah: U32,
        max_fmr: U32,
        max_srq_wr: U32,
        max_pkeys: U32,
        max_inline_data: U32,
        max_map_per_fmr: u8,
        /// In 4 KiB pages, less one.
        l2_db_space_size: u8,
        max_srq: U16,
        max_gid: U32,
        tqm_alloc_reqs: [u8; 48],
        max_dpi: U32,
        max_sge_var_wqe: u8,
        dev_cap_ext_flags: u8,
        max_inline_data_var_wqe: U16,
        start_qid: U32,
        max_msn_table_size: u8,
        _reserved: u8,
        dev_cap_ext_flags_2: U16,
        _later: [u8; 16],
    }

    /// Starts the RoCE function. Only queries may come before it.
    pub struct InitializeFw: 112 {
        header: Header,
        /// For context tables, which only older chips take here.
        table_paging: [u8; 6],
        /// The base 2 logarithm of a doorbell page's size, less 12.
        log2_dbr_pg_size: U16,
        table_directories: [u8; 48],
        table_entries: [u8; 16],
        max_qp_per_vf: U32,
        max_mrw_per_vf: U32,
        max_srq_per_vf: U32,
        max_cq_per_vf: U32,
        max_gid_per_vf: U32,
        stat_ctx_id: U32,
    }

    /// Stops the RoCE function.
    pub struct DeinitializeFw: 16 { header: Header }
}

impl FuncAttributes {
    /// `dev_cap_flags`: [`QueryRoceStatsExt`](super::QueryRoceStatsExt) works.
    pub const CAP_EXT_STATS: u16 = 0x10;
    /// `dev_cap_flags`: [`RegisterMr`](super::RegisterMr) can allocate its own key.
    pub const CAP_MR_REGISTER_ALLOC: u16 = 0x20;
    /// `dev_cap_flags`: UD completions have the second layout of VLAN metadata.
    pub const CAP_CQE_V2: u16 = 0x80;
    /// `dev_cap_flags`: hardware, not firmware, resends requests.
    pub const CAP_HW_REQUESTER_RETX: u16 = 0x200;
    /// `dev_cap_flags`: hardware, not firmware, resends responses.
    pub const CAP_HW_RESPONDER_RETX: u16 = 0x400;
    /// `dev_cap_ext_flags`: the function has no atomic operations.
    pub const EXT_NO_ATOMICS: u8 = 0x1;
    /// `dev_cap_ext_flags_2`: which table retransmission reads.
    pub const EXT2_RETRANSMISSION_MASK: u16 = 0x30;
    /// A value of that field: an MSN table that the host fills.
    pub const EXT2_HOST_MSN_TABLE: u16 = 0x10;

    /// Whether an RC send queue is followed by an MSN table instead of a PSN table.
    pub fn has_host_msn_table(&self) -> bool {
        self.dev_cap_ext_flags_2.get() & Self::EXT2_RETRANSMISSION_MASK == Self::EXT2_HOST_MSN_TABLE
    }
}

impl InitializeFw {
    /// Header flag: the driver can work with hardware retransmission.
    pub const FLAG_HW_REQUESTER_RETX: u16 = 0x2;
}
