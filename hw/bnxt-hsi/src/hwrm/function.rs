//! The PCI function: its capabilities, reservations and driver.

use super::{RequestHeader, ResponseHeader};
use crate::layout;
use crate::layout::{U16, U32};

layout! {
    /// Frees everything that the function holds.
    pub struct FuncResetRequest: 24 {
        header: RequestHeader,
        enables: U32,
        vf_id: U16,
        func_reset_level: u8,
        _reserved0: [u8; 1],
    }

    /// Asks what the function can do.
    pub struct FuncQcapsRequest: 24 {
        header: RequestHeader,
        fid: U16,
        _reserved0: [u8; 6],
    }

    /// The reply to [`FuncQcapsRequest`].
    pub struct FuncQcapsResponse: 144 {
        header: ResponseHeader,
        fid: U16,
        port_id: U16,
        flags: U32,
        mac_address: [u8; 6],
        max_rsscos_ctx: U16,
        max_cmpl_rings: U16,
        max_tx_rings: U16,
        max_rx_rings: U16,
        max_l2_ctxs: U16,
        max_vnics: U16,
        first_vf_id: U16,
        max_vfs: U16,
        max_stat_ctx: U16,
        _reserved1: [u8; 24],
        max_mcast_filters: U32,
        _reserved2: [u8; 4],
        max_hw_ring_grps: U32,
        _reserved3: [u8; 4],
        flags_ext: U32,
        _reserved4: [u8; 4],
        flags_ext2: U32,
        _reserved5: [u8; 51],
        valid: u8,
    }

    /// Asks what the function has been granted.
    pub struct FuncQcfgRequest: 24 {
        header: RequestHeader,
        fid: U16,
        _reserved0: [u8; 6],
    }

    /// The reply to [`FuncQcfgRequest`].
    pub struct FuncQcfgResponse: 160 {
        header: ResponseHeader,
        fid: U16,
        port_id: U16,
        vlan: U16,
        flags: U16,
        mac_address: [u8; 6],
        pci_id: U16,
        alloc_rsscos_ctx: U16,
        alloc_cmpl_rings: U16,
        alloc_tx_rings: U16,
        alloc_rx_rings: U16,
        alloc_l2_ctx: U16,
        alloc_vnics: U16,
        admin_mtu: U16,
        mru: U16,
        stat_ctx_id: U16,
        port_partition_type: u8,
        port_pf_cnt: u8,
        dflt_vnic_id: U16,
        max_mtu_configured: U16,
        _reserved0: [u8; 8],
        evb_mode: u8,
        options: u8,
        _reserved1: [u8; 2],
        alloc_mcast_filters: U32,
        alloc_hw_ring_grps: U32,
        _reserved2: [u8; 2],
        alloc_stat_ctx: U16,
        alloc_msix: U16,
        registered_vfs: U16,
        l2_doorbell_bar_size_kb: U16,
        _reserved4: [u8; 1],
        always_1: u8,
        _reserved5: [u8; 4],
        legacy_l2_db_size_kb: U16,
        _reserved6: [u8; 3],
        db_page_size: u8,
        roce_vnic_id: U16,
        _reserved7: [u8; 8],
        host_mtu: U16,
        _reserved8: [u8; 57],
        valid: u8,
    }

    /// Reserves resources and changes settings of the function.
    pub struct FuncCfgRequest: 160 {
        header: RequestHeader,
        fid: U16,
        num_msix: U16,
        flags: U32,
        enables: U32,
        admin_mtu: U16,
        mru: U16,
        num_rsscos_ctxs: U16,
        num_cmpl_rings: U16,
        num_tx_rings: U16,
        num_rx_rings: U16,
        num_l2_ctxs: U16,
        num_vnics: U16,
        num_stat_ctxs: U16,
        num_hw_ring_grps: U16,
        dflt_mac_addr: [u8; 6],
        dflt_vlan: U16,
        dflt_ip_addr: [U32; 4],
        min_bw: U32,
        max_bw: U32,
        async_event_cr: U16,
        vlan_antispoof_mode: u8,
        allowed_vlan_pris: u8,
        evb_mode: u8,
        options: u8,
        num_mcast_filters: U16,
        schq_id: U16,
        mpc_chnls: U16,
        partition_min_bw: U32,
        partition_max_bw: U32,
        tpid: U16,
        host_mtu: U16,
        flags2: U32,
        enables2: U32,
        port_kdnet_mode: u8,
        db_page_size: u8,
        physical_slot_number: U16,
        num_ktls_tx_key_ctxs: U32,
        num_ktls_rx_key_ctxs: U32,
        num_quic_tx_key_ctxs: U32,
        num_quic_rx_key_ctxs: U32,
        roce_max_av_per_vf: U32,
        roce_max_cq_per_vf: U32,
        roce_max_mrw_per_vf: U32,
        roce_max_qp_per_vf: U32,
        roce_max_srq_per_vf: U32,
        roce_max_gid_per_vf: U32,
        xid_partition_cfg: U16,
        _reserved0: [u8; 2],
    }

    /// What [`FuncCfgRequest`] is to a physical function. Firmware asks the latter's driver first.
    pub struct FuncVfCfgRequest: 72 {
        header: RequestHeader,
        enables: U32,
        mtu: U16,
        guest_vlan: U16,
        async_event_cr: U16,
        dflt_mac_addr: [u8; 6],
        flags: U32,
        num_rsscos_ctxs: U16,
        num_cmpl_rings: U16,
        num_tx_rings: U16,
        num_rx_rings: U16,
        num_l2_ctxs: U16,
        num_vnics: U16,
        num_stat_ctxs: U16,
        num_hw_ring_grps: U16,
        _reserved0: [u8; 8],
        num_msix: U16,
        _reserved1: [u8; 10],
    }

    /// Asks how much of each resource the function may reserve.
    pub struct FuncResourceQcapsRequest: 24 {
        header: RequestHeader,
        fid: U16,
        _reserved0: [u8; 6],
    }

    /// The reply to [`FuncResourceQcapsRequest`].
    pub struct FuncResourceQcapsResponse: 88 {
        header: ResponseHeader,
        max_vfs: U16,
        max_msix: U16,
        _reserved0: [u8; 2],
        min_rsscos_ctx: U16,
        max_rsscos_ctx: U16,
        min_cmpl_rings: U16,
        max_cmpl_rings: U16,
        min_tx_rings: U16,
        max_tx_rings: U16,
        min_rx_rings: U16,
        max_rx_rings: U16,
        min_l2_ctxs: U16,
        max_l2_ctxs: U16,
        min_vnics: U16,
        max_vnics: U16,
        min_stat_ctx: U16,
        max_stat_ctx: U16,
        min_hw_ring_grps: U16,
        max_hw_ring_grps: U16,
        _reserved1: [u8; 2],
        flags: U16,
        min_msix: U16,
        _reserved2: [u8; 35],
        valid: u8,
    }

    /// Announces a driver and the events that it wants, a bit for each event id.
    pub struct FuncDrvRgtrRequest: 112 {
        header: RequestHeader,
        flags: U32,
        enables: U32,
        os_type: U16,
        ver_maj_8b: u8,
        ver_min_8b: u8,
        ver_upd_8b: u8,
        _reserved0: [u8; 3],
        timestamp: U32,
        _reserved1: [u8; 4],
        vf_req_fwd: [U32; 8],
        async_event_fwd: [U32; 8],
        ver_maj: U16,
        ver_min: U16,
        ver_upd: U16,
        ver_patch: U16,
    }

    /// The reply to [`FuncDrvRgtrRequest`].
    pub struct FuncDrvRgtrResponse: 16 {
        header: ResponseHeader,
        flags: U32,
        _reserved0: [u8; 3],
        valid: u8,
    }

    /// Withdraws the driver; firmware then lets go of the host's memory.
    pub struct FuncDrvUnrgtrRequest: 24 {
        header: RequestHeader,
        flags: U32,
        _reserved0: [u8; 4],
    }

    /// Reports that the interface goes up or down.
    pub struct FuncDrvIfChangeRequest: 24 {
        header: RequestHeader,
        flags: U32,
        _reserved0: [u8; 4],
    }

    /// The reply to [`FuncDrvIfChangeRequest`].
    pub struct FuncDrvIfChangeResponse: 16 {
        header: ResponseHeader,
        flags: U32,
        _reserved0: [u8; 3],
        valid: u8,
    }

    /// Says that the doorbells lost in that epoch have been rung again.
    pub struct FuncDbrRecoveryCompletedRequest: 24 {
        header: RequestHeader,
        epoch: U32,
        _reserved0: [u8; 4],
    }

    /// Asks where to read how much room the doorbell FIFO has.
    pub struct FuncDbrPacingQcfgRequest: 16 {
        header: RequestHeader,
    }

    /// The reply to [`FuncDbrPacingQcfgRequest`].
    pub struct FuncDbrPacingQcfgResponse: 64 {
        header: ResponseHeader,
        flags: u8,
        _reserved0: [u8; 7],
        dbr_stat_db_fifo_reg: U32,
        _reserved1: [u8; 8],
        dbr_stat_db_fifo_reg_fifo_room_mask: U32,
        dbr_stat_db_fifo_reg_fifo_room_shift: u8,
        _reserved2: [u8; 11],
        dbr_stat_db_max_fifo_depth: U32,
        _reserved3: [u8; 4],
        pacing_threshold: U32,
        _reserved4: [u8; 7],
        valid: u8,
    }
}

impl FuncQcapsResponse {
    pub const FLAGS_ROCE_V2_SUPPORTED: u32 = 1 << 4;
    pub const FLAGS_LINK_ADMIN_STATUS_SUPPORTED: u32 = 1 << 19;
    pub const FLAGS_WCB_PUSH_MODE: u32 = 1 << 20;
    pub const FLAGS_HOT_RESET_CAPABLE: u32 = 1 << 22;
    pub const FLAGS_ERROR_RECOVERY_CAPABLE: u32 = 1 << 23;
    pub const FLAGS_NOTIFY_VF_DEF_VNIC_CHNG_SUPPORTED: u32 = 1 << 26;
    pub const FLAGS_EXT_BS_V2_SUPPORTED: u32 = 1 << 26;
    pub const FLAGS_EXT2_DBR_PACING_EXT_SUPPORTED: u32 = 1 << 3;
    pub const FLAGS_EXT2_SW_DBR_DROP_RECOVERY_SUPPORTED: u32 = 1 << 4;
    pub const FLAGS_EXT2_DBR_PACING_V0_SUPPORTED: u32 = 1 << 8;
}

impl FuncQcfgResponse {
    pub const FLAGS_FW_DCBX_AGENT_ENABLED: u16 = 1 << 2;
    pub const FLAGS_FW_LLDP_AGENT_ENABLED: u16 = 1 << 4;
    pub const FLAGS_MULTI_HOST: u16 = 1 << 5;
    /// The id in `vlan`, which is the tag that a virtual function's PF imposes.
    pub const VLAN_ID_MASK: u16 = 0xfff;
    pub const FLAGS_TRUSTED_VF: u16 = 1 << 6;
    pub const FLAGS_ENABLE_RDMA_SRIOV: u16 = 1 << 14;
    pub const PORT_PARTITION_TYPE_SPF: u8 = 0;
    /// The types under which the port is divided among functions.
    pub const PORT_PARTITION_TYPES_NPAR: std::ops::RangeInclusive<u8> = 2..=5;
}

impl FuncCfgRequest {
    pub const FLAGS_TX_ASSETS_TEST: u32 = 1 << 13;
    pub const FLAGS_RX_ASSETS_TEST: u32 = 1 << 14;
    pub const FLAGS_CMPL_ASSETS_TEST: u32 = 1 << 15;
    pub const FLAGS_RSSCOS_CTX_ASSETS_TEST: u32 = 1 << 16;
    pub const FLAGS_STAT_CTX_ASSETS_TEST: u32 = 1 << 18;
    pub const FLAGS_VNIC_ASSETS_TEST: u32 = 1 << 19;
    pub const FLAGS_NQ_ASSETS_TEST: u32 = 1 << 23;
    pub const ENABLES_NUM_RSSCOS_CTXS: u32 = 1 << 2;
    pub const ENABLES_NUM_CMPL_RINGS: u32 = 1 << 3;
    pub const ENABLES_NUM_TX_RINGS: u32 = 1 << 4;
    pub const ENABLES_NUM_RX_RINGS: u32 = 1 << 5;
    pub const ENABLES_NUM_VNICS: u32 = 1 << 7;
    pub const ENABLES_NUM_STAT_CTXS: u32 = 1 << 8;
    pub const ENABLES_ASYNC_EVENT_CR: u32 = 1 << 14;
    pub const ENABLES_CACHE_LINESIZE: u32 = 1 << 20;
    pub const ENABLES_NUM_MSIX: u32 = 1 << 21;
    pub const OPTIONS_CACHE_LINESIZE_SIZE_64: u8 = 0;
}

impl FuncVfCfgRequest {
    /// A bit for each kind of resource: firmware only says whether it could be reserved.
    pub const FLAGS_ASSETS_TESTS: u32 = 0xff;
    pub const ENABLES_ASYNC_EVENT_CR: u32 = 1 << 2;
    pub const ENABLES_DFLT_MAC_ADDR: u32 = 1 << 3;
    pub const ENABLES_NUM_RSSCOS_CTXS: u32 = 1 << 4;
    pub const ENABLES_NUM_CMPL_RINGS: u32 = 1 << 5;
    pub const ENABLES_NUM_TX_RINGS: u32 = 1 << 6;
    pub const ENABLES_NUM_RX_RINGS: u32 = 1 << 7;
    pub const ENABLES_NUM_L2_CTXS: u32 = 1 << 8;
    pub const ENABLES_NUM_VNICS: u32 = 1 << 9;
    pub const ENABLES_NUM_STAT_CTXS: u32 = 1 << 10;
}

impl FuncDrvRgtrRequest {
    pub const FLAGS_16BIT_VER_MODE: u32 = 1 << 2;
    pub const FLAGS_HOT_RESET_SUPPORT: u32 = 1 << 4;
    pub const FLAGS_ERROR_RECOVERY_SUPPORT: u32 = 1 << 5;
    pub const FLAGS_MASTER_SUPPORT: u32 = 1 << 6;
    pub const ENABLES_OS_TYPE: u32 = 1 << 0;
    pub const ENABLES_VER: u32 = 1 << 1;
    pub const ENABLES_ASYNC_EVENT_FWD: u32 = 1 << 4;
    pub const OS_TYPE_LINUX: u16 = 36;
}

impl FuncDrvRgtrResponse {
    pub const FLAGS_IF_CHANGE_SUPPORTED: u32 = 1 << 0;
}

impl FuncDrvIfChangeRequest {
    pub const FLAGS_UP: u32 = 1 << 0;
}

impl FuncDrvIfChangeResponse {
    pub const FLAGS_RESC_CHANGE: u32 = 1 << 0;
    pub const FLAGS_HOT_FW_RESET_DONE: u32 = 1 << 1;
}
