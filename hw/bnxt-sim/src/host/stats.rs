//! Statistics contexts: counters that the card copies to the host now and then.

use std::time::{Duration, Instant};

use bnxt_hsi::hwrm::ContextCounters;
use zerocopy::IntoBytes;

use super::Memory;

/// What became of a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Traffic {
    TxUnicast,
    TxMulticast,
    TxBroadcast,
    TxError,
    RxUnicast,
    RxMulticast,
    RxBroadcast,
    RxDiscard,
    RxError,
}

pub(crate) struct StatContext {
    pub counters: ContextCounters,
    address: u64,
    /// Zero for never.
    period: Duration,
    due: Instant,
}

impl StatContext {
    pub fn new(address: u64, period: Duration, now: Instant) -> Self {
        Self {
            counters: ContextCounters::default(),
            address,
            period,
            due: now + period,
        }
    }

    #[inline]
    pub fn count(&mut self, traffic: Traffic, length: usize) {
        let all = &mut self.counters;
        let (frames, bytes) = match traffic {
            Traffic::TxUnicast => (&mut all.tx_ucast_pkts, Some(&mut all.tx_ucast_bytes)),
            Traffic::TxMulticast => (&mut all.tx_mcast_pkts, Some(&mut all.tx_mcast_bytes)),
            Traffic::TxBroadcast => (&mut all.tx_bcast_pkts, Some(&mut all.tx_bcast_bytes)),
            Traffic::TxError => (&mut all.tx_error_pkts, None),
            Traffic::RxUnicast => (&mut all.rx_ucast_pkts, Some(&mut all.rx_ucast_bytes)),
            Traffic::RxMulticast => (&mut all.rx_mcast_pkts, Some(&mut all.rx_mcast_bytes)),
            Traffic::RxBroadcast => (&mut all.rx_bcast_pkts, Some(&mut all.rx_bcast_bytes)),
            Traffic::RxDiscard => (&mut all.rx_discard_pkts, None),
            Traffic::RxError => (&mut all.rx_error_pkts, None),
        };
        *frames += 1;
        if let Some(bytes) = bytes {
            *bytes += length as u64;
        }
    }

    pub fn report_if_due(&mut self, memory: &mut Memory, now: Instant) {
        if self.period.is_zero() || now < self.due {
            return;
        }
        self.due = now + self.period;
        if memory
            .write(
                self.address,
                self.counters.as_bytes(),
                "a statistics context",
            )
            .is_err()
        {
            self.period = Duration::ZERO;
        }
    }
}
