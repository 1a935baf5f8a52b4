//! Commands about queue pairs.

use super::{Header, SideHeader};
use crate::layout::{U16, U32, U64};

/// Values of [`CreateQp::kind`].
pub mod qp_kind {
    /// Reliable connected.
    pub const RC: u8 = 2;
    /// Unreliable datagram.
    pub const UD: u8 = 4;
    /// QP1, which is driven like a UD QP.
    pub const GSI: u8 = 7;
}

/// Bits of [`CreateQp::qp_flags`].
pub mod qp_flags {
    /// Receives come from `srq_id`.
    pub const SRQ_USED: u32 = 0x1;
    /// Every send completes, signalled or not.
    pub const FORCE_COMPLETION: u32 = 0x2;
    /// Work requests may use [`RESERVED_LKEY`](crate::rcfw::RESERVED_LKEY).
    pub const RESERVED_LKEY_ENABLE: u32 = 0x4;
    /// Work requests may register memory.
    pub const FAST_REGISTER: u32 = 0x8;
    /// WQEs are packed, and the send queue is counted in slots.
    pub const VARIABLE_WQE: u32 = 0x10;
    /// The QP counts towards the extended statistics.
    pub const EXT_STATS: u32 = 0x80;
}

/// The states of a QP.
#[allow(missing_docs, reason = "named as in verbs")]
pub mod qp_state {
    pub const RESET: u8 = 0;
    pub const INIT: u8 = 1;
    pub const RTR: u8 = 2;
    pub const RTS: u8 = 3;
    pub const SQD: u8 = 4;
    pub const SQE: u8 = 5;
    pub const ERR: u8 = 6;
}

/// Bits of [`ModifyQp::access`]. Read and write are the other way round in an MR's.
#[allow(missing_docs, reason = "named as in verbs")]
pub mod qp_access {
    pub const LOCAL_WRITE: u8 = 0x1;
    pub const REMOTE_WRITE: u8 = 0x2;
    pub const REMOTE_READ: u8 = 0x4;
    pub const REMOTE_ATOMIC: u8 = 0x8;
}

/// Bits of [`ModifyQp::modify_mask`].
#[allow(missing_docs, reason = "each selects the field of its name")]
pub mod modify {
    pub const STATE: u32 = 0x1;
    pub const SQD_ASYNC_NOTIFY: u32 = 0x2;
    pub const ACCESS: u32 = 0x4;
    pub const PKEY: u32 = 0x8;
    pub const QKEY: u32 = 0x10;
    pub const DGID: u32 = 0x20;
    pub const FLOW_LABEL: u32 = 0x40;
    pub const SGID_INDEX: u32 = 0x80;
    pub const HOP_LIMIT: u32 = 0x100;
    pub const TRAFFIC_CLASS: u32 = 0x200;
    pub const DEST_MAC: u32 = 0x400;
    pub const PATH_MTU: u32 = 0x1000;
    pub const TIMEOUT: u32 = 0x2000;
    pub const RETRY_CNT: u32 = 0x4000;
    pub const RNR_RETRY: u32 = 0x8000;
    pub const RQ_PSN: u32 = 0x1_0000;
    pub const MAX_RD_ATOMIC: u32 = 0x2_0000;
    pub const MIN_RNR_TIMER: u32 = 0x4_0000;
    pub const SQ_PSN: u32 = 0x8_0000;
    pub const MAX_DEST_RD_ATOMIC: u32 = 0x10_0000;
    pub const SQ_SIZE: u32 = 0x20_0000;
    pub const RQ_SIZE: u32 = 0x40_0000;
    pub const SQ_SGE: u32 = 0x80_0000;
    pub const RQ_SGE: u32 = 0x100_0000;
    pub const MAX_INLINE_DATA: u32 = 0x200_0000;
    pub const DEST_QP_ID: u32 = 0x400_0000;
    pub const SRC_MAC: u32 = 0x800_0000;
    pub const VLAN_ID: u32 = 0x1000_0000;
    pub const TOS_DSCP: u32 = 0x8000_0000;
}

/// The one partition key.
pub const DEFAULT_PKEY: u16 = 0xffff;
/// Bytes in an entry of an RC QP's ORRQ or IRRQ, which track reads and atomics in flight.
pub const READ_QUEUE_ENTRY_SIZE: usize = 32;
/// The most reads and atomics in flight whose IRRQ slots can still be counted in a byte.
pub const MAX_READ_DEPTH: u8 = 126;

/// The ORRQ slots that `depth` outgoing reads need. `depth` is at most [`MAX_READ_DEPTH`].
pub const fn orrq_slots(depth: u8) -> u8 {
    depth + 1
}

/// The IRRQ slots that `depth` incoming reads need. `depth` is at most [`MAX_READ_DEPTH`].
pub const fn irrq_slots(depth: u8) -> u8 {
    2 * depth + 2
}

crate::layout! {
    /// Creates a QP. The reply's `xid` is its number.
    pub struct CreateQp: 104 {
        header: Header,
        /// Echoed in completions.
        handle: U64,
        qp_flags: U32,
        kind: u8,
        /// See [`Paging::to_qp_field`](super::Paging::to_qp_field).
        sq_pg_size_lvl: u8,
        rq_pg_size_lvl: u8,
        _pad: u8,
        dpi: U32,
        /// In WQEs, or in slots with [`qp_flags::VARIABLE_WQE`].
        sq_size: U32,
        /// In WQEs.
        rq_size: U32,
        /// SGEs in bits 3:0; above them, the offset of the first WQE in its page.
        sq_fwo_sge: U16,
        rq_fwo_sge: U16,
        send_cq_id: U32,
        recv_cq_id: U32,
        srq_id: U32,
        pd_id: U32,
        sq_pbl: U64,
        rq_pbl: U64,
        irrq_addr: U64,
        orrq_addr: U64,
        request_xid: U32,
        steering_tag: U16,
        _reserved: U16,
    }

    /// Destroys a QP.
    pub struct DestroyQp: 24 { header: Header, qp_id: U32, _pad: U32 }

    /// Changes a QP's state or attributes. Addresses are in wire order.
    pub struct ModifyQp: 144 {
        header: Header,
        modify_mask: U32,
        qp_id: U32,
        /// See [`ModifyQp::state`] and [`ModifyQp::network`].
        network_state: u8,
        access: u8,
        pkey: U16,
        qkey: U32,
        dgid: [u8; 16],
        flow_label: U32,
        sgid_index: U16,
        hop_limit: u8,
        traffic_class: u8,
        dest_mac: [u8; 6],
        tos: u8,
        /// See [`ModifyQp::path_mtu_code`].
        path_mtu: u8,
        timeout: u8,
        retry_cnt: u8,
        rnr_retry: u8,
        min_rnr_timer: u8,
        rq_psn: U32,
        sq_psn: U32,
        /// In [`orrq_slots`].
        max_rd_atomic: u8,
        /// In [`irrq_slots`].
        max_dest_rd_atomic: u8,
        enable_cc: U16,
        sq_size: U32,
        rq_size: U32,
        sq_sge: U16,
        rq_sge: U16,
        max_inline_data: U32,
        dest_qp_id: U32,
        pingpong_push_dpi: U32,
        src_mac: [u8; 6],
        vlan: U16,
        irrq_addr: U64,
        orrq_addr: U64,
        ext_modify_mask: U32,
        ext_stats_ctx_id: U32,
        schq_id: U16,
        _reserved: [u8; 6],
    }

    /// Asks for a QP's state and attributes.
    pub struct QueryQp: 24 { header: Header, qp_id: U32, _pad: U32 }

    /// The answer to [`QueryQp`], in the units of [`ModifyQp`].
    pub struct QpAttributes: 104 {
        header: SideHeader,
        xid: U32,
        /// One of [`qp_state`], in bits 3:0.
        state: u8,
        access: u8,
        pkey: U16,
        qkey: U32,
        _reserved: U32,
        dgid: [u8; 16],
        flow_label: U32,
        sgid_index: U16,
        hop_limit: u8,
        traffic_class: u8,
        dest_mac: [u8; 6],
        /// The MTU's code in bits 15:12.
        path_mtu_dest_vlan_id: U16,
        timeout: u8,
        retry_cnt: u8,
        rnr_retry: u8,
        min_rnr_timer: u8,
        rq_psn: U32,
        sq_psn: U32,
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        tos: u8,
        enable_cc: u8,
        sq_size: U32,
        rq_size: U32,
        sq_sge: U16,
        rq_sge: U16,
        max_inline_data: U32,
        dest_qp_id: U32,
        port_id: U16,
        _pad: u8,
        stat_collection_id: u8,
        src_mac: [u8; 6],
        vlan: U16,
    }
}

impl CreateQp {
    /// The SGE count's bits in `sq_fwo_sge` and `rq_fwo_sge`.
    pub const SGE_MASK: u16 = 0xf;
}

impl ModifyQp {
    /// The path MTUs in bytes, indexed by their code.
    pub const PATH_MTUS: [u16; 5] = [256, 512, 1024, 2048, 4096];

    const STATE_MASK: u8 = 0xf;
    const NETWORK_AT: u32 = 6;
    const PATH_MTU_AT: u32 = 4;

    /// The new state: one of [`qp_state`].
    pub fn state(&self) -> u8 {
        self.network_state & Self::STATE_MASK
    }

    /// One of [`network`](super::network). No mask bit selects it, so each command repeats it.
    pub fn network(&self) -> u8 {
        self.network_state >> Self::NETWORK_AT
    }

    /// The inverse of [`ModifyQp::network`] and [`ModifyQp::state`].
    pub fn set_network_and_state(&mut self, network: u8, state: u8) {
        self.network_state = network << Self::NETWORK_AT | state;
    }

    /// An index into [`ModifyQp::PATH_MTUS`].
    pub fn path_mtu_code(&self) -> u8 {
        self.path_mtu >> Self::PATH_MTU_AT
    }

    /// The inverse of [`ModifyQp::path_mtu_code`].
    pub fn set_path_mtu_code(&mut self, code: u8) {
        self.path_mtu = code << Self::PATH_MTU_AT;
    }
}

impl QpAttributes {
    /// The bits of `state` that hold one of [`qp_state`].
    pub const STATE_MASK: u8 = ModifyQp::STATE_MASK;
    /// Where the MTU's code starts in `path_mtu_dest_vlan_id`.
    pub const PATH_MTU_AT: u32 = 12;
}
