//! Rates per second, from two readings of the counters.

use std::collections::BTreeMap;

use bnxt_diag::{Class, Counter, RETRANSMISSIONS, Stats, Tally};
use serde::Serialize;

use crate::output::{row, scaled};

const BITS_PER_BYTE: f64 = 8.0;

/// The rates of one core, or of all.
#[derive(Debug, Serialize)]
pub(super) struct Flow {
    pub tx_packets: f64,
    pub tx_bits: f64,
    pub rx_packets: f64,
    pub rx_bits: f64,
    pub completions: BTreeMap<&'static str, f64>,
    pub drops: BTreeMap<String, f64>,
}

impl Flow {
    fn between(before: &Tally, after: &Tally, seconds: f64) -> Self {
        let rate = |count: &dyn Fn(&Tally) -> u64| {
            count(after).saturating_sub(count(before)) as f64 / seconds
        };
        let counter = |counter| rate(&|tally| tally.counter(counter));
        let completions = |class: Class| (class.name(), rate(&|tally| tally.completions.of(class)));
        Self {
            tx_packets: counter(Counter::TxPackets),
            tx_bits: counter(Counter::TxBytes) * BITS_PER_BYTE,
            rx_packets: counter(Counter::RxPackets),
            rx_bits: counter(Counter::RxBytes) * BITS_PER_BYTE,
            completions: Class::ALL.map(completions).into(),
            drops: by_name(&before.drops, &after.drops, seconds),
        }
    }

    pub(super) fn headings() -> Vec<String> {
        row![
            "TX PPS", "TX b/s", "RX PPS", "RX b/s", "OK/s", "FLUSH/s", "ERR/s", "DROP/s"
        ]
    }

    pub(super) fn cells(&self) -> Vec<String> {
        let traffic = [self.tx_packets, self.tx_bits, self.rx_packets, self.rx_bits];
        let completions = Class::ALL.map(|class| self.completions[class.name()]);
        let drops = self.drops.values().fold(0.0, |sum, rate| sum + rate);
        traffic
            .into_iter()
            .chain(completions)
            .chain([drops])
            .map(scaled)
            .collect()
    }
}

type Counts = BTreeMap<String, u64>;

/// A device's counters restart when it is reopened, which reads as a rate of zero.
fn by_name(before: &Counts, after: &Counts, seconds: f64) -> BTreeMap<String, f64> {
    let rate = |(name, count): (&String, &u64)| {
        let growth = count.saturating_sub(*before.get(name).unwrap_or(count));
        (name.clone(), growth as f64 / seconds)
    };
    after.iter().map(rate).collect()
}

/// Every rate of an instance.
#[derive(Debug, Serialize)]
pub(super) struct Rates {
    pub seconds: f64,
    #[serde(flatten)]
    pub total: Flow,
    /// In the order of [`Stats::cores`].
    pub cores: Vec<Flow>,
    pub retransmissions: Option<f64>,
}

impl Rates {
    pub(super) fn between(before: &Stats, after: &Stats) -> Self {
        let seconds = after.uptime_us.saturating_sub(before.uptime_us).max(1) as f64 / 1e6;
        let core = |now: &bnxt_diag::CoreStats| {
            let earlier = before
                .cores
                .iter()
                .find(|core| core.core == now.core)
                .unwrap_or(now);
            Flow::between(&earlier.tally, &now.tally, seconds)
        };
        Self {
            seconds,
            total: Flow::between(&before.total, &after.total, seconds),
            cores: after.cores.iter().map(core).collect(),
            retransmissions: by_name(&before.device, &after.device, seconds)
                .remove(RETRANSMISSIONS),
        }
    }
}

/// The JSON of `stats -i` and `top`: the counters, and their rates over the last interval.
#[derive(Serialize)]
pub(super) struct Sample<'a> {
    #[serde(flatten)]
    pub stats: &'a Stats,
    pub rates: &'a Rates,
}
