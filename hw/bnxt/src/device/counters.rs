//! The card's own counters.

use bnxt_dma::{DmaBuf, PAGE_SIZE};
use bnxt_hsi::hwrm::{
    ContextCounters, PortQstatsRequest, PortRxCounters, PortTxCounters, StatCtxAllocRequest,
    VnicQcapsResponse,
};
use bnxt_hsi::layout::U64;
use bnxt_hsi::rcfw::{FuncAttributes, QueryRoceStats, QueryRoceStatsExt};
use bnxt_hsi::regs::Chip;

use super::Device;
use crate::Error;
use crate::firmware::{Firmware, Held};

/// How often the card writes a block of counters.
const PERIOD_MS: u32 = 1000;
const PORT_RX_AT: usize = PAGE_SIZE / 2;

/// Creates the blocks of counters that the card writes by itself.
pub(super) struct CounterBlocks {
    size: usize,
}

impl CounterBlocks {
    /// A card that can merge received packets has more counters, whether or not that is used.
    pub(super) fn new(chip: Chip, vnic: &VnicQcapsResponse) -> Self {
        let more = match (vnic.max_aggs_supported.get(), chip) {
            (0, _) => 0,
            (_, Chip::P5) => 1,
            (_, Chip::P7) => 2,
        };
        Self {
            size: size_of::<ContextCounters>() + more * size_of::<U64>(),
        }
    }

    pub(super) fn for_ethernet(&self, firmware: &mut Firmware) -> Result<(u32, DmaBuf), Error> {
        self.create(firmware, Held::EthernetCounters, 0)
    }

    pub(super) fn for_roce(&self, firmware: &mut Firmware) -> Result<(u32, DmaBuf), Error> {
        self.create(
            firmware,
            Held::RoceCounters,
            StatCtxAllocRequest::STAT_CTX_FLAGS_ROCE,
        )
    }

    fn create(
        &self,
        firmware: &mut Firmware,
        role: fn(u32) -> Held,
        stat_ctx_flags: u8,
    ) -> Result<(u32, DmaBuf), Error> {
        let block = firmware.dma.alloc(self.size, "counters")?;
        let request = StatCtxAllocRequest {
            stats_dma_addr: block.iova().into(),
            stats_dma_length: (self.size as u16).into(),
            update_period_ms: PERIOD_MS.into(),
            stat_ctx_flags,
            ..Default::default()
        };
        let id = firmware.call(request)?.stat_ctx_id.get();
        firmware.hold(role(id));
        Ok((id, block))
    }
}

impl Device {
    /// The card's counters by name. Those of packets and bytes may be a second old.
    pub fn counters(&mut self) -> Result<Vec<(&'static str, u64)>, Error> {
        self.firmware.begin("reading the counters");
        let errors = self.firmware.query(QueryRoceStats::default())?;
        let roce: ContextCounters = self.roce.counters.read(0);
        let ethernet: ContextCounters = self.ethernet.counters.read(0);
        let mut counters = vec![
            ("roce_tx_packets", roce.tx_ucast_pkts),
            ("roce_tx_bytes", roce.tx_ucast_bytes),
            ("roce_tx_discards", roce.tx_discard_pkts),
            ("roce_rx_packets", roce.rx_ucast_pkts),
            ("roce_rx_bytes", roce.rx_ucast_bytes),
            ("roce_rx_discards", roce.rx_discard_pkts),
            ("roce_rx_errors", roce.rx_error_pkts),
            (
                "retransmissions",
                sum(&[errors.to_retransmits, errors.seq_err_naks_rcvd]),
            ),
            ("ack_timeouts", errors.to_retransmits),
            ("sequence_naks_received", errors.seq_err_naks_rcvd),
            ("rnr_naks_received", errors.rnr_naks_rcvd),
            ("retries_exceeded", errors.max_retry_exceeded),
            ("duplicate_requests", errors.dup_req),
            ("out_of_sequence_drops", errors.res_oos_drop_count),
            ("remote_access_errors", errors.remote_access_err),
            ("local_protection_errors", errors.local_protection_err),
            (
                "pci_errors",
                sum(&[errors.res_tx_pci_err, errors.res_rx_pci_err]),
            ),
            ("doorbell_losses", self.lost_doorbells.count.into()),
            ("engine_errors", self.firmware.function_errors().into()),
            (
                "ethernet_tx_frames",
                sum(&[
                    ethernet.tx_ucast_pkts,
                    ethernet.tx_mcast_pkts,
                    ethernet.tx_bcast_pkts,
                ]),
            ),
            (
                "ethernet_rx_frames",
                sum(&[
                    ethernet.rx_ucast_pkts,
                    ethernet.rx_mcast_pkts,
                    ethernet.rx_bcast_pkts,
                ]),
            ),
            ("ethernet_rx_discards", ethernet.rx_discard_pkts),
            ("ethernet_errors", self.ethernet.errors.into()),
        ];
        if self.attributes.dev_cap_flags.get() & FuncAttributes::CAP_EXT_STATS != 0 {
            counters.extend(self.congestion_counters()?);
        }
        if !self.info.is_virtual {
            counters.extend(self.port_counters()?);
        }
        Ok(counters
            .into_iter()
            .map(|(name, count)| (name, count.get()))
            .collect())
    }

    fn congestion_counters(&mut self) -> Result<[(&'static str, U64); 4], Error> {
        // The last part of a PCI address.
        let function = self
            .info
            .name
            .rsplit_once('.')
            .and_then(|(_, number)| number.parse().ok());
        let function_id = match function.unwrap_or(0u32) {
            number if self.info.is_virtual => {
                QueryRoceStatsExt::VF_VALID | number << QueryRoceStatsExt::VF_NUMBER_SHIFT
            }
            number => number,
        };
        let mut query = QueryRoceStatsExt {
            function_id: function_id.into(),
            ..Default::default()
        };
        query.header.flags = QueryRoceStatsExt::FLAG_FUNCTION_ID.into();
        let counters = self.firmware.query(query)?;
        Ok([
            ("out_of_buffer_drops", counters.rx_out_of_buffer_pkts),
            ("ecn_marked_packets", counters.rx_ecn_marked_pkts),
            ("cnps_sent", counters.tx_cnp_pkts),
            ("cnps_received", counters.rx_cnp_pkts),
        ])
    }

    /// None for a function that may not see the port's.
    fn port_counters(&mut self) -> Result<Vec<(&'static str, U64)>, Error> {
        let request = PortQstatsRequest {
            port_id: self.port_id.into(),
            tx_stat_host_addr: self.port_counters.iova().into(),
            rx_stat_host_addr: (self.port_counters.iova() + PORT_RX_AT as u64).into(),
            ..Default::default()
        };
        match self.firmware.call(request) {
            Err(Error::Refused { .. }) => return Ok(Vec::new()),
            reply => reply?,
        };
        let tx: PortTxCounters = self.port_counters.read(0);
        let rx: PortRxCounters = self.port_counters.read(PORT_RX_AT);
        Ok(vec![
            ("port_tx_frames", tx.tx_total_frames),
            (
                "port_tx_pause_frames",
                sum(&[tx.tx_pause_frames, tx.tx_pfc_frames]),
            ),
            ("port_rx_frames", rx.rx_total_frames),
            (
                "port_rx_pause_frames",
                sum(&[rx.rx_pause_frames, rx.rx_pfc_frames]),
            ),
            ("port_rx_crc_errors", rx.rx_fcs_err_frames),
            ("port_rx_oversize_frames", rx.rx_ovrsz_frames),
            ("port_rx_discards", rx.rx_stat_discard),
        ])
    }
}

fn sum(counters: &[U64]) -> U64 {
    counters
        .iter()
        .fold(0u64, |sum, count| sum.wrapping_add(count.get()))
        .into()
}
