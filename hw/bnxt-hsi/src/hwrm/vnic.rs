//! Virtual NICs, and the filters that steer received frames to them.

use super::{RequestHeader, ResponseHeader};
use crate::layout;
use crate::layout::{U16, U32, U64};

layout! {
    /// Asks what a VNIC can do.
    pub struct VnicQcapsRequest: 24 {
        header: RequestHeader,
        enables: U32,
        _reserved0: [u8; 4],
    }

    /// The reply to [`VnicQcapsRequest`].
    pub struct VnicQcapsResponse: 24 {
        header: ResponseHeader,
        mru: U16,
        _reserved0: [u8; 2],
        flags: U32,
        max_aggs_supported: U16,
        _reserved1: [u8; 5],
        valid: u8,
    }

    /// Creates a VNIC.
    pub struct VnicAllocRequest: 24 {
        header: RequestHeader,
        flags: U32,
        virtio_net_fid: U16,
        _reserved0: [u8; 2],
    }

    /// The reply to [`VnicAllocRequest`].
    pub struct VnicAllocResponse: 16 {
        header: ResponseHeader,
        vnic_id: U32,
        _reserved0: [u8; 3],
        valid: u8,
    }

    /// Destroys a VNIC.
    pub struct VnicFreeRequest: 24 {
        header: RequestHeader,
        vnic_id: U32,
        _reserved0: [u8; 4],
    }

    /// Sets a VNIC's rings, largest frame and RoCE mode.
    pub struct VnicCfgRequest: 48 {
        header: RequestHeader,
        flags: U32,
        enables: U32,
        vnic_id: U16,
        dflt_ring_grp: U16,
        rss_rule: U16,
        cos_rule: U16,
        lb_rule: U16,
        mru: U16,
        default_rx_ring_id: U16,
        default_cmpl_ring_id: U16,
        queue_id: U16,
        rx_csum_v2_mode: u8,
        l2_cqe_mode: u8,
        _reserved0: [u8; 4],
    }

    /// Changes a VNIC's largest frame.
    pub struct VnicUpdateRequest: 32 {
        header: RequestHeader,
        vnic_id: U32,
        enables: U32,
        vnic_state: u8,
        metadata_format_type: u8,
        mru: U16,
        _reserved0: [u8; 4],
    }

    /// Sets how frames are split between packet and aggregation buffers.
    pub struct VnicPlcmodesCfgRequest: 40 {
        header: RequestHeader,
        flags: U32,
        enables: U32,
        vnic_id: U32,
        jumbo_thresh: U16,
        hds_offset: U16,
        hds_threshold: U16,
        max_bds: U16,
        _reserved0: [u8; 4],
    }

    /// Asks how a VNIC places frames in buffers.
    pub struct VnicPlcmodesQcfgRequest: 24 { header: RequestHeader, vnic_id: U32, _reserved0: [u8; 4] }

    /// The reply to [`VnicPlcmodesQcfgRequest`], with the flags of [`VnicPlcmodesCfgRequest`].
    pub struct VnicPlcmodesQcfgResponse: 24 {
        header: ResponseHeader,
        flags: U32,
        _reserved0: [u8; 11],
        valid: u8,
    }

    /// Creates an RSS context.
    pub struct VnicRssCosLbCtxAllocRequest: 16 {
        header: RequestHeader,
    }

    /// The reply to [`VnicRssCosLbCtxAllocRequest`].
    pub struct VnicRssCosLbCtxAllocResponse: 16 {
        header: ResponseHeader,
        rss_cos_lb_ctx_id: U16,
        _reserved0: [u8; 5],
        valid: u8,
    }

    /// Destroys an RSS context.
    pub struct VnicRssCosLbCtxFreeRequest: 24 {
        header: RequestHeader,
        rss_cos_lb_ctx_id: U16,
        _reserved0: [u8; 6],
    }

    /// Gives an RSS context its hash key, and its table of (receive, completion) ring ids.
    pub struct VnicRssCfgRequest: 48 {
        header: RequestHeader,
        hash_type: U32,
        vnic_id: U16,
        ring_table_pair_index: u8,
        hash_mode_flags: u8,
        ring_grp_tbl_addr: U64,
        hash_key_tbl_addr: U64,
        rss_ctx_idx: U16,
        flags: u8,
        ring_select_mode: u8,
        _reserved0: [u8; 4],
    }

    /// Steers a destination MAC address to the VNIC `dst_id`.
    pub struct CfaL2FilterAllocRequest: 96 {
        header: RequestHeader,
        flags: U32,
        enables: U32,
        l2_addr: [u8; 6],
        num_vlans: u8,
        t_num_vlans: u8,
        l2_addr_mask: [u8; 6],
        l2_ovlan: U16,
        l2_ovlan_mask: U16,
        l2_ivlan: U16,
        l2_ivlan_mask: U16,
        _reserved0: [u8; 2],
        t_l2_addr: [u8; 6],
        _reserved1: [u8; 2],
        t_l2_addr_mask: [u8; 6],
        t_l2_ovlan: U16,
        t_l2_ovlan_mask: U16,
        t_l2_ivlan: U16,
        t_l2_ivlan_mask: U16,
        src_type: u8,
        _reserved2: [u8; 1],
        src_id: U32,
        tunnel_type: u8,
        _reserved3: [u8; 1],
        dst_id: U16,
        mirror_vnic_id: U16,
        pri_hint: u8,
        _reserved4: [u8; 5],
        l2_filter_id_hint: U64,
    }

    /// The reply to [`CfaL2FilterAllocRequest`].
    pub struct CfaL2FilterAllocResponse: 24 {
        header: ResponseHeader,
        l2_filter_id: U64,
        _reserved0: [u8; 7],
        valid: u8,
    }

    /// Removes a MAC filter.
    pub struct CfaL2FilterFreeRequest: 24 {
        header: RequestHeader,
        l2_filter_id: U64,
    }

    /// Chooses the broadcast and multicast frames that a VNIC takes.
    pub struct CfaL2SetRxMaskRequest: 56 {
        header: RequestHeader,
        vnic_id: U32,
        mask: U32,
        mc_tbl_addr: U64,
        num_mc_entries: U32,
        _reserved0: [u8; 4],
        vlan_tag_tbl_addr: U64,
        num_vlan_tags: U32,
        _reserved1: [u8; 4],
    }
}

impl VnicQcapsResponse {
    pub const FLAGS_VLAN_STRIP_CAP: u32 = 1 << 1;
    pub const FLAGS_ROCE_DUAL_VNIC_CAP: u32 = 1 << 3;
    pub const FLAGS_ROCE_MIRRORING_CAPABLE_VNIC_CAP: u32 = 1 << 6;
}

impl VnicAllocRequest {
    pub const FLAGS_DEFAULT: u32 = 1 << 0;
}

impl VnicCfgRequest {
    pub const FLAGS_VLAN_STRIP_MODE: u32 = 1 << 1;
    pub const FLAGS_ROCE_DUAL_VNIC_MODE: u32 = 1 << 3;
    pub const FLAGS_ROCE_ONLY_VNIC_MODE: u32 = 1 << 4;
    pub const FLAGS_ROCE_MIRRORING_CAPABLE_VNIC_MODE: u32 = 1 << 6;
    pub const ENABLES_DEFAULT_RX_RING_ID: u32 = 1 << 5;
    pub const ENABLES_DEFAULT_CMPL_RING_ID: u32 = 1 << 6;
}

impl VnicUpdateRequest {
    pub const ENABLES_MRU_VALID: u32 = 1 << 1;
}

impl VnicPlcmodesCfgRequest {
    pub const FLAGS_JUMBO_PLACEMENT: u32 = 1 << 1;
}

impl VnicRssCfgRequest {
    pub const HASH_TYPE_IPV4: u32 = 1 << 0;
    pub const HASH_TYPE_TCP_IPV4: u32 = 1 << 1;
    pub const HASH_TYPE_UDP_IPV4: u32 = 1 << 2;
    pub const HASH_TYPE_IPV6: u32 = 1 << 3;
    pub const HASH_TYPE_TCP_IPV6: u32 = 1 << 4;
    pub const HASH_TYPE_UDP_IPV6: u32 = 1 << 5;
    pub const HASH_MODE_FLAGS_DEFAULT: u8 = 1;
    pub const FLAGS_IPSEC_HASH_TYPE_CFG_SUPPORT: u8 = 1 << 2;
}

impl CfaL2FilterAllocRequest {
    pub const FLAGS_PATH_RX: u32 = 1 << 0;
    pub const FLAGS_OUTERMOST: u32 = 1 << 3;
    pub const FLAGS_TRAFFIC_MASK: u32 = 48;
    pub const FLAGS_TRAFFIC_L2: u32 = 1 << 4;
    pub const FLAGS_TRAFFIC_ROCE: u32 = 1 << 5;
    pub const ENABLES_L2_ADDR: u32 = 1 << 0;
    pub const ENABLES_L2_ADDR_MASK: u32 = 1 << 1;
    pub const ENABLES_L2_IVLAN: u32 = 1 << 4;
    pub const ENABLES_DST_ID: u32 = 1 << 15;
}

impl CfaL2SetRxMaskRequest {
    pub const MASK_MCAST: u32 = 1 << 1;
    pub const MASK_ALL_MCAST: u32 = 1 << 2;
    pub const MASK_BCAST: u32 = 1 << 3;
    pub const MASK_PROMISCUOUS: u32 = 1 << 4;
}

impl VnicRssCfgRequest {
    /// Pairs of ring ids in one context's table.
    pub const TABLE_ENTRIES: usize = 64;
    pub const KEY_LENGTH: usize = 40;
}
