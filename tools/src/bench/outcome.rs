//! The results of one round.

use std::time::Duration;

use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

/// What one end counted.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct Tally {
    pub sent: u64,
    pub received: u64,
    pub corrupt: u64,
    /// From its first send until the last was known to have arrived.
    pub elapsed: Duration,
    /// Messages per second in its best stretch.
    pub peak_rate: f64,
}

impl Tally {
    /// Both ends together.
    pub(super) fn and(self, other: Self) -> Self {
        Self {
            sent: self.sent + other.sent,
            received: self.received + other.received,
            corrupt: self.corrupt + other.corrupt,
            elapsed: self.elapsed.max(other.elapsed),
            peak_rate: self.peak_rate + other.peak_rate,
        }
    }
}

/// One element of `results` in the JSON.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Outcome {
    pub test: String,
    /// `ud`, `cm` or `rc`.
    pub mode: String,
    pub size: usize,
    pub sent: u64,
    pub received: u64,
    pub corrupt: u64,
    pub seconds: f64,
    #[serde(flatten)]
    pub figures: Figures,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub(super) enum Figures {
    Bandwidth {
        mpps: f64,
        gbps: f64,
        peak_gbps: f64,
    },
    Latency {
        latency_us: Latency,
    },
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Latency {
    pub min: f64,
    pub p50: f64,
    pub p99: f64,
    pub p999: f64,
    pub max: f64,
    pub mean: f64,
    pub stdev: f64,
}

pub(super) const NANOSECONDS_PER_MICROSECOND: f64 = 1e3;

impl Figures {
    /// The rates of what was received.
    pub(super) fn bandwidth(size: usize, tally: &Tally) -> Self {
        let gbps = |rate: f64| rate * size as f64 * f64::from(u8::BITS) / 1e9;
        let rate = tally.received as f64 / tally.elapsed.max(Duration::from_nanos(1)).as_secs_f64();
        // The sender knows how far the receiver has got, but not what was lost on the way.
        let delivered = tally.received as f64 / tally.sent.max(1) as f64;
        let peak_gbps = gbps(rate.max(tally.peak_rate * delivered));
        Self::Bandwidth {
            mpps: rate / 1e6,
            gbps: gbps(rate),
            peak_gbps,
        }
    }

    pub(super) fn latency(nanoseconds: &Histogram<u64>) -> Self {
        let us = |value: u64| value as f64 / NANOSECONDS_PER_MICROSECOND;
        let latency_us = Latency {
            min: us(nanoseconds.min()),
            p50: us(nanoseconds.value_at_quantile(0.5)),
            p99: us(nanoseconds.value_at_quantile(0.99)),
            p999: us(nanoseconds.value_at_quantile(0.999)),
            max: us(nanoseconds.max()),
            mean: nanoseconds.mean() / NANOSECONDS_PER_MICROSECOND,
            stdev: nanoseconds.stdev() / NANOSECONDS_PER_MICROSECOND,
        };
        Self::Latency { latency_us }
    }
}
