//! Counters that the card writes to host memory.

use super::{RequestHeader, ResponseHeader};
use crate::layout;
use crate::layout::{U16, U32, U64};

layout! {
    /// Creates a [`ContextCounters`] block that the card refreshes every period.
    pub struct StatCtxAllocRequest: 48 {
        header: RequestHeader,
        stats_dma_addr: U64,
        update_period_ms: U32,
        stat_ctx_flags: u8,
        _reserved0: [u8; 1],
        stats_dma_length: U16,
        flags: U16,
        steering_tag: U16,
        stat_ctx_id: U32,
        alloc_seq_id: U16,
        _reserved1: [u8; 6],
    }

    /// The reply to [`StatCtxAllocRequest`].
    pub struct StatCtxAllocResponse: 16 {
        header: ResponseHeader,
        stat_ctx_id: U32,
        _reserved0: [u8; 3],
        valid: u8,
    }

    /// Destroys a statistics context.
    pub struct StatCtxFreeRequest: 24 {
        header: RequestHeader,
        stat_ctx_id: U32,
        _reserved0: [u8; 4],
    }

    /// The reply to [`StatCtxFreeRequest`].
    pub struct StatCtxFreeResponse: 16 {
        header: ResponseHeader,
        stat_ctx_id: U32,
        _reserved0: [u8; 3],
        valid: u8,
    }

    /// Zeroes a statistics context.
    pub struct StatCtxClrStatsRequest: 24 { header: RequestHeader, stat_ctx_id: U32, _reserved0: [u8; 4] }

    /// Reads a statistics context.
    pub struct StatCtxQueryRequest: 24 {
        header: RequestHeader,
        stat_ctx_id: U32,
        flags: u8,
        _reserved0: [u8; 3],
    }

    /// The reply to [`StatCtxQueryRequest`]. Each direction has packets to one, several and all
    /// hosts, discards, errors, and the bytes of the first three.
    pub struct StatCtxQueryResponse: 176 {
        header: ResponseHeader,
        tx: [U64; 8],
        rx: [U64; 8],
        _reserved0: [u8; 39],
        valid: u8,
    }

    /// Has the port's counters written to two buffers.
    pub struct PortQstatsRequest: 40 {
        header: RequestHeader,
        port_id: U16,
        flags: u8,
        _reserved0: [u8; 5],
        tx_stat_host_addr: U64,
        rx_stat_host_addr: U64,
    }

    /// The reply to [`PortQstatsRequest`] and [`PortQstatsExtRequest`]: how much was written.
    pub struct PortQstatsResponse: 16 {
        header: ResponseHeader,
        tx_stat_size: U16,
        rx_stat_size: U16,
        _reserved0: [u8; 3],
        valid: u8,
    }

    /// Has up to so many bytes of further counters, by priority and queue, written to two buffers.
    pub struct PortQstatsExtRequest: 40 {
        header: RequestHeader,
        port_id: U16,
        tx_stat_size: U16,
        rx_stat_size: U16,
        flags: u8,
        _reserved0: [u8; 1],
        tx_stat_host_addr: U64,
        rx_stat_host_addr: U64,
    }

    /// The traffic of the rings, or of RoCE, that share a statistics context.
    pub struct ContextCounters: 160 {
        rx_ucast_pkts: U64,
        rx_mcast_pkts: U64,
        rx_bcast_pkts: U64,
        rx_discard_pkts: U64,
        rx_error_pkts: U64,
        rx_ucast_bytes: U64,
        rx_mcast_bytes: U64,
        rx_bcast_bytes: U64,
        tx_ucast_pkts: U64,
        tx_mcast_pkts: U64,
        tx_bcast_pkts: U64,
        tx_error_pkts: U64,
        tx_discard_pkts: U64,
        tx_ucast_bytes: U64,
        tx_mcast_bytes: U64,
        tx_bcast_bytes: U64,
        tpa_pkts: U64,
        tpa_bytes: U64,
        tpa_events: U64,
        tpa_aborts: U64,
    }

    /// What the port has sent.
    pub struct PortTxCounters: 408 {
        _reserved0: [u8; 88],
        tx_good_frames: U64,
        tx_total_frames: U64,
        _reserved1: [u8; 24],
        tx_pause_frames: U64,
        tx_pfc_frames: U64,
        _reserved2: [u8; 232],
        tx_bytes: U64,
        _reserved3: [u8; 8],
        tx_stat_discard: U64,
        _reserved4: [u8; 8],
    }

    /// What the port has received.
    pub struct PortRxCounters: 528 {
        _reserved0: [u8; 88],
        rx_total_frames: U64,
        _reserved1: [u8; 24],
        rx_fcs_err_frames: U64,
        _reserved2: [u8; 8],
        rx_pause_frames: U64,
        rx_pfc_frames: U64,
        _reserved3: [u8; 56],
        rx_ovrsz_frames: U64,
        _reserved4: [u8; 56],
        rx_good_frames: U64,
        _reserved5: [u8; 208],
        rx_bytes: U64,
        _reserved6: [u8; 16],
        rx_stat_discard: U64,
        _reserved7: [u8; 8],
    }
}

impl StatCtxAllocRequest {
    pub const STAT_CTX_FLAGS_ROCE: u8 = 1 << 0;
}
