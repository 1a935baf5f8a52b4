//! Ethernet rings and notification queues.

use super::{RequestHeader, ResponseHeader};
use crate::layout;
use crate::layout::{U16, U32, U64};

layout! {
    /// Creates a ring. `page_size` is a logarithm; `length` counts 16-byte entries.
    pub struct RingAllocRequest: 88 {
        header: RequestHeader,
        enables: U32,
        ring_type: u8,
        cmpl_coal_cnt: u8,
        flags: U16,
        page_tbl_addr: U64,
        fbo: U32,
        page_size: u8,
        page_tbl_depth: u8,
        schq_id: U16,
        length: U32,
        logical_id: U16,
        cmpl_ring_id: U16,
        queue_id: U16,
        rx_buf_size: U16,
        rx_ring_id: U16,
        nq_ring_id: U16,
        ring_arb_cfg: U16,
        steering_tag: U16,
        _reserved0: [u8; 4],
        stat_ctx_id: U32,
        _reserved1: [u8; 4],
        max_bw: U32,
        int_mode: u8,
        mpc_chnls_type: u8,
        _reserved2: [u8; 2],
        cq_handle: U64,
    }

    /// The reply to [`RingAllocRequest`].
    pub struct RingAllocResponse: 16 {
        header: ResponseHeader,
        ring_id: U16,
        logical_ring_id: U16,
        _reserved0: [u8; 3],
        valid: u8,
    }

    /// Destroys a ring. `ring_type` is the one that it was created with.
    pub struct RingFreeRequest: 32 {
        header: RequestHeader,
        ring_type: u8,
        flags: u8,
        ring_id: U16,
        prod_idx: U32,
        opaque: U32,
        _reserved0: [u8; 4],
    }

    /// Asks for the limits of interrupt coalescing.
    pub struct RingAggintQcapsRequest: 16 {
        header: RequestHeader,
    }

    /// The reply to [`RingAggintQcapsRequest`].
    pub struct RingAggintQcapsResponse: 48 {
        header: ResponseHeader,
        cmpl_params: U32,
        nq_params: U32,
        _reserved0: [u8; 2],
        num_cmpl_dma_aggr_max: U16,
        _reserved1: [u8; 2],
        num_cmpl_dma_aggr_during_int_max: U16,
        _reserved2: [u8; 2],
        cmpl_aggr_dma_tmr_max: U16,
        _reserved3: [u8; 2],
        cmpl_aggr_dma_tmr_during_int_max: U16,
        _reserved4: [u8; 2],
        int_lat_tmr_min_max: U16,
        _reserved5: [u8; 2],
        int_lat_tmr_max_max: U16,
        _reserved6: [u8; 2],
        num_cmpl_aggr_int_max: U16,
        timer_units: U16,
        _reserved7: [u8; 1],
        valid: u8,
    }

    /// Sets a completion ring's or notification queue's coalescing.
    pub struct RingCmplRingCfgAggintParamsRequest: 40 {
        header: RequestHeader,
        ring_id: U16,
        flags: U16,
        num_cmpl_dma_aggr: U16,
        num_cmpl_dma_aggr_during_int: U16,
        cmpl_aggr_dma_tmr: U16,
        cmpl_aggr_dma_tmr_during_int: U16,
        int_lat_tmr_min: U16,
        int_lat_tmr_max: U16,
        num_cmpl_aggr_int: U16,
        enables: U16,
        _reserved0: [u8; 4],
    }
}

impl RingAllocRequest {
    pub const ENABLES_RX_RING_ID_VALID: u32 = 1 << 6;
    pub const ENABLES_NQ_RING_ID_VALID: u32 = 1 << 7;
    pub const ENABLES_RX_BUF_SIZE_VALID: u32 = 1 << 8;
    pub const RING_TYPE_L2_CMPL: u8 = 0;
    pub const RING_TYPE_TX: u8 = 1;
    pub const RING_TYPE_RX: u8 = 2;
    pub const RING_TYPE_RX_AGG: u8 = 4;
    pub const RING_TYPE_NQ: u8 = 5;
    pub const FLAGS_RX_SOP_PAD: u16 = 1 << 0;
    pub const INT_MODE_MSIX: u8 = 2;
    pub const INT_MODE_POLL: u8 = 3;
}

impl RingCmplRingCfgAggintParamsRequest {
    pub const FLAGS_IS_NQ: u16 = 1 << 2;
}
