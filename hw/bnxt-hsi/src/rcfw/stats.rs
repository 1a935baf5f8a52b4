//! Commands that read the RoCE counters.

use super::{Header, SideHeader};
use crate::layout::{U32, U64};

crate::layout! {
    /// Asks for the transport's error counters.
    pub struct QueryRoceStats: 24 { header: Header, function_id: U32, _reserved: U32 }

    /// Asks for the counters of packets by operation.
    pub struct QueryRoceStatsExt: 24 { header: Header, function_id: U32, _reserved: U32 }

    /// The answer to [`QueryRoceStats`].
    pub struct RoceStats: 368 {
        header: SideHeader,
        num_counters: U32,
        _reserved: U32,
        to_retransmits: U64,
        seq_err_naks_rcvd: U64,
        max_retry_exceeded: U64,
        rnr_naks_rcvd: U64,
        missing_resp: U64,
        unrecoverable_err: U64,
        bad_resp_err: U64,
        local_qp_op_err: U64,
        local_protection_err: U64,
        mem_mgmt_op_err: U64,
        remote_invalid_req_err: U64,
        remote_access_err: U64,
        remote_op_err: U64,
        dup_req: U64,
        res_exceed_max: U64,
        res_length_mismatch: U64,
        res_exceeds_wqe: U64,
        res_opcode_err: U64,
        res_rx_invalid_rkey: U64,
        res_rx_domain_err: U64,
        res_rx_no_perm: U64,
        res_rx_range_err: U64,
        res_tx_invalid_rkey: U64,
        res_tx_domain_err: U64,
        res_tx_no_perm: U64,
        res_tx_range_err: U64,
        res_irrq_oflow: U64,
        res_unsup_opcode: U64,
        res_unaligned_atomic: U64,
        res_rem_inv_err: U64,
        res_mem_error: U64,
        res_srq_err: U64,
        res_cmp_err: U64,
        res_invalid_dup_rkey: U64,
        res_wqe_format_err: U64,
        res_cq_load_err: U64,
        res_srq_load_err: U64,
        res_tx_pci_err: U64,
        res_rx_pci_err: U64,
        res_oos_drop_count: U64,
        active_qp_count_p0: U64,
        active_qp_count_p1: U64,
        active_qp_count_p2: U64,
        active_qp_count_p3: U64,
    }

    /// The answer to [`QueryRoceStatsExt`].
    pub struct RoceStatsExt: 232 {
        header: SideHeader,
        tx_atomic_req_pkts: U64,
        tx_read_req_pkts: U64,
        tx_read_res_pkts: U64,
        tx_write_req_pkts: U64,
        tx_send_req_pkts: U64,
        tx_roce_pkts: U64,
        tx_roce_bytes: U64,
        rx_atomic_req_pkts: U64,
        rx_read_req_pkts: U64,
        rx_read_res_pkts: U64,
        rx_write_req_pkts: U64,
        rx_send_req_pkts: U64,
        rx_roce_pkts: U64,
        rx_roce_bytes: U64,
        rx_roce_good_pkts: U64,
        rx_roce_good_bytes: U64,
        rx_out_of_buffer_pkts: U64,
        rx_out_of_sequence_pkts: U64,
        tx_cnp_pkts: U64,
        rx_cnp_pkts: U64,
        rx_ecn_marked_pkts: U64,
        tx_cnp_bytes: U64,
        rx_cnp_bytes: U64,
        seq_err_naks_rcvd: U64,
        rnr_naks_rcvd: U64,
        missing_resp: U64,
        to_retransmit: U64,
        dup_req: U64,
    }
}

impl QueryRoceStatsExt {
    /// Header flag: `function_id` applies.
    pub const FLAG_FUNCTION_ID: u16 = 0x2;
    /// In `function_id`: it names a virtual function.
    pub const VF_VALID: u32 = 1 << 24;
    /// Where in `function_id` that function's number starts.
    pub const VF_NUMBER_SHIFT: u32 = 8;
}
