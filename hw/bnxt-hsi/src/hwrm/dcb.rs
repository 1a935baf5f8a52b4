//! Class-of-service queues: priorities, DSCP, bandwidth and priority flow control.

use super::{RequestHeader, ResponseHeader};
use crate::layout;
use crate::layout::{U16, U32, U64};

layout! {
    /// Lists the port's class-of-service queues.
    pub struct QueueQportcfgRequest: 24 {
        header: RequestHeader,
        flags: U32,
        port_id: U16,
        drv_qmap_cap: u8,
        _reserved0: [u8; 1],
    }

    /// The reply to [`QueueQportcfgRequest`].
    pub struct QueueQportcfgResponse: 168 {
        header: ResponseHeader,
        max_configurable_queues: u8,
        max_configurable_lossless_queues: u8,
        queue_cfg_allowed: u8,
        queue_cfg_info: u8,
        queue_pfcenable_cfg_allowed: u8,
        queue_pri2cos_cfg_allowed: u8,
        queue_cos2bw_cfg_allowed: u8,
        queues: [CosQueue; 8],
        queue_id0_service_profile_type: u8,
        _names: [u8; 128],
        /// Of the queues after the first.
        service_profile_types: [u8; 7],
        valid: u8,
    }

    /// Asks for the queue of each priority.
    pub struct QueuePri2cosQcfgRequest: 24 {
        header: RequestHeader,
        flags: U32,
        port_id: u8,
        _reserved0: [u8; 3],
    }

    /// The reply to [`QueuePri2cosQcfgRequest`].
    pub struct QueuePri2cosQcfgResponse: 24 {
        header: ResponseHeader,
        cos_queue_ids: [u8; 8],
        queue_cfg_info: u8,
        _reserved0: [u8; 6],
        valid: u8,
    }

    /// Sets the queue of each priority whose bit is in `enables`.
    pub struct QueuePri2cosCfgRequest: 40 {
        header: RequestHeader,
        flags: U32,
        enables: U32,
        port_id: u8,
        cos_queue_ids: [u8; 8],
        _reserved0: [u8; 7],
    }

    /// Asks which priorities have flow control, a bit of `flags` each.
    pub struct QueuePfcenableQcfgRequest: 24 {
        header: RequestHeader,
        port_id: U16,
        _reserved0: [u8; 6],
    }

    /// The reply to [`QueuePfcenableQcfgRequest`].
    pub struct QueuePfcenableQcfgResponse: 16 {
        header: ResponseHeader,
        flags: U32,
        _reserved0: [u8; 3],
        valid: u8,
    }

    /// Turns flow control on for the priorities whose bit is in `flags`.
    pub struct QueuePfcenableCfgRequest: 24 {
        header: RequestHeader,
        flags: U32,
        port_id: U16,
        _reserved0: [u8; 2],
    }

    /// Asks whether DSCP values can be mapped to priorities.
    pub struct QueueDscpQcapsRequest: 24 {
        header: RequestHeader,
        port_id: u8,
        _reserved0: [u8; 7],
    }

    /// The reply to [`QueueDscpQcapsRequest`].
    pub struct QueueDscpQcapsResponse: 16 {
        header: ResponseHeader,
        num_dscp_bits: u8,
        _reserved0: [u8; 1],
        max_entries: U16,
        _reserved1: [u8; 3],
        valid: u8,
    }

    /// Has the [`DscpMapping`]s written to a buffer.
    pub struct QueueDscp2priQcfgRequest: 32 {
        header: RequestHeader,
        dest_data_addr: U64,
        port_id: u8,
        _reserved0: [u8; 1],
        dest_data_buffer_size: U16,
        _reserved1: [u8; 4],
    }

    /// The reply to [`QueueDscp2priQcfgRequest`].
    pub struct QueueDscp2priQcfgResponse: 16 {
        header: ResponseHeader,
        entry_cnt: U16,
        default_pri: u8,
        _reserved0: [u8; 4],
        valid: u8,
    }

    /// Applies an array of [`DscpMapping`]s.
    pub struct QueueDscp2priCfgRequest: 40 {
        header: RequestHeader,
        src_data_addr: U64,
        flags: U32,
        enables: U32,
        port_id: u8,
        default_pri: u8,
        entry_cnt: U16,
        _reserved0: [u8; 4],
    }

    /// Asks how the queues share the link.
    pub struct QueueCos2bwQcfgRequest: 24 {
        header: RequestHeader,
        port_id: U16,
        _reserved0: [u8; 6],
    }

    /// The reply to [`QueueCos2bwQcfgRequest`].
    pub struct QueueCos2bwQcfgResponse: 112 {
        header: ResponseHeader,
        queue_id0: u8,
        _reserved0: [u8; 3],
        queue0: Bandwidth,
        others: [QueueBandwidth; 7],
        _reserved1: [u8; 4],
        valid: u8,
    }

    /// Sets the share of each queue whose bit is in `enables`.
    pub struct QueueCos2bwCfgRequest: 128 {
        header: RequestHeader,
        flags: U32,
        enables: U32,
        port_id: U16,
        queue_id0: u8,
        _reserved0: u8,
        queue0: Bandwidth,
        others: [QueueBandwidth; 7],
        _reserved1: [u8; 5],
    }

    /// Has a [`StructureHeader`] and its entries written to a buffer.
    pub struct FwGetStructuredDataRequest: 32 {
        header: RequestHeader,
        dest_data_addr: U64,
        data_len: U16,
        structure_id: U16,
        subtype: U16,
        count: u8,
        _reserved0: [u8; 1],
    }

    /// The reply to [`FwGetStructuredDataRequest`].
    pub struct FwGetStructuredDataResponse: 16 {
        header: ResponseHeader,
        hdr_cnt: u8,
        _reserved0: [u8; 6],
        valid: u8,
    }

    /// Replaces a table with the [`StructureHeader`] and entries in a buffer.
    pub struct FwSetStructuredDataRequest: 32 {
        header: RequestHeader,
        src_data_addr: U64,
        data_len: U16,
        hdr_cnt: u8,
        _reserved0: [u8; 5],
    }

    /// Precedes the `count` entries of a table, which take `len` bytes.
    pub struct StructureHeader: 16 {
        struct_id: U16,
        len: U16,
        version: u8,
        count: u8,
        subtype: U16,
        next_offset: U16,
        _reserved0: [u8; 6],
    }

    /// An entry of the table [`StructureHeader::DCBX_APP`]: the priority of one protocol.
    pub struct AppPriority: 8 {
        /// In network byte order.
        protocol_id: [u8; 2],
        protocol_selector: u8,
        priority: u8,
        valid: u8,
        _reserved0: [u8; 3],
    }

    /// One queue's share of the link.
    pub struct Bandwidth: 11 {
        min_bw: U32,
        max_bw: U32,
        tsa_assign: u8,
        pri_lvl: u8,
        bw_weight: u8,
    }

    /// A queue and its share of the link.
    pub struct QueueBandwidth: 12 { queue_id: u8, bandwidth: Bandwidth }

    /// A class-of-service queue and what it is meant for.
    pub struct CosQueue: 2 { id: u8, service_profile: u8 }

    /// Gives a DSCP value a priority; a `mask` of zero removes the mapping.
    pub struct DscpMapping: 3 { dscp: u8, mask: u8, priority: u8 }
}

impl QueueQportcfgResponse {
    /// The profile only says whether a queue is lossless; its type says what it is for.
    pub const QUEUE_CFG_INFO_USE_PROFILE_TYPE: u8 = 1 << 1;
    pub const QUEUE_CFG_INFO_ASYM_CFG: u8 = 1;
}

impl QueuePri2cosQcfgRequest {
    pub const FLAGS_IVLAN: u32 = 1 << 1;
}

impl QueuePri2cosCfgRequest {
    pub const FLAGS_PATH_BIDIR: u32 = 1 << 1;
    pub const FLAGS_IVLAN: u32 = 1 << 2;
}

impl CosQueue {
    /// Both fields of a place that holds no queue.
    pub const UNKNOWN: u8 = 0xff;
    pub const LOSSY: u8 = 0;
    pub const LOSSLESS_ROCE: u8 = 1;
    pub const LOSSY_ROCE_CNP: u8 = 2;
    pub const TYPE_ROCE: u8 = 1 << 0;
    pub const TYPE_NIC: u8 = 1 << 1;
    pub const TYPE_CNP: u8 = 1 << 2;
}

impl Bandwidth {
    pub const TSA_ETS: u8 = 1;
    /// Marks `min_bw` or `max_bw` as hundredths of a percent.
    pub const UNIT_PERCENT_1_100: u32 = 1 << 29;
}

impl DscpMapping {
    pub const EXACT_MASK: u8 = 0x3f;
}

impl StructureHeader {
    pub const DCBX_APP: u16 = 0x421;
    /// The subtype of the settings that the host has made.
    pub const HOST_OPERATIONAL: u16 = 0x300;
}

impl AppPriority {
    pub const UDP_PORT: u8 = 3;
}
