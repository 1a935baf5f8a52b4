//! A reading of every counter.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

use crate::completion::kind_index;
use crate::probe::Slot;
use crate::{Class, Counter, Direction, DropReason, Gauge};

/// The name of the device counter that `pmd-ctl top` shows as retransmissions.
pub const RETRANSMISSIONS: &str = "retransmissions";

/// Completions by class.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Completions {
    /// Work that was done.
    pub success: u64,
    /// Work handed back because its QP had stopped.
    pub flush: u64,
    /// Work that failed.
    pub error: u64,
}

impl Completions {
    /// The count for one class.
    pub fn of(&self, class: Class) -> u64 {
        match class {
            Class::Success => self.success,
            Class::Flush => self.flush,
            Class::Error => self.error,
        }
    }
}

/// Where the buffers are. The application holds those that are neither free nor posted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Buffers {
    /// All of them.
    pub total: u64,
    /// In a pool.
    pub free: u64,
    /// With the device.
    pub posted: u64,
}

/// The sum of some probes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Tally {
    /// Each [`Counter`], by name.
    pub counters: BTreeMap<String, u64>,
    /// Sends and receives together.
    pub completions: Completions,
    /// Sends alone.
    pub send_completions: Completions,
    /// Receives alone.
    pub receive_completions: Completions,
    /// Each [`DropReason`], by name.
    pub drops: BTreeMap<String, u64>,
    /// Where the buffers are.
    pub buffers: Buffers,
}

impl Tally {
    pub(crate) fn of<'a>(slots: impl Iterator<Item = &'a Slot> + Clone) -> Self {
        let sum = |read: &dyn Fn(&Slot) -> u64| slots.clone().map(read).sum::<u64>();
        let [send, receive] = Direction::ALL.map(|direction| {
            let [success, flush, error] = Class::ALL.map(|class| {
                sum(&|slot| slot.completions[kind_index(direction, class)].load(Relaxed))
            });
            Completions {
                success,
                flush,
                error,
            }
        });
        let gauge = |gauge: Gauge| sum(&|slot| slot.gauges[gauge as usize].load(Relaxed));
        let counter = |&counter: &Counter| {
            let value = sum(&|slot| slot.counters[counter as usize].load(Relaxed));
            (counter.name().to_owned(), value)
        };
        let drops = |&reason: &DropReason| {
            let value = sum(&|slot| slot.drops[reason as usize].load(Relaxed));
            (reason.name().to_owned(), value)
        };
        Self {
            counters: Counter::ALL.iter().map(counter).collect(),
            completions: Completions {
                success: send.success + receive.success,
                flush: send.flush + receive.flush,
                error: send.error + receive.error,
            },
            send_completions: send,
            receive_completions: receive,
            drops: DropReason::ALL.iter().map(drops).collect(),
            buffers: Buffers {
                total: gauge(Gauge::BuffersTotal),
                free: gauge(Gauge::BuffersFree),
                posted: gauge(Gauge::BuffersPosted),
            },
        }
    }

    /// The value of one counter.
    pub fn counter(&self, counter: Counter) -> u64 {
        self.counters.get(counter.name()).copied().unwrap_or(0)
    }

    /// Packets dropped for one reason.
    pub fn dropped(&self, reason: DropReason) -> u64 {
        self.drops.get(reason.name()).copied().unwrap_or(0)
    }

    /// Packets dropped for any reason.
    pub fn total_dropped(&self) -> u64 {
        self.drops.values().sum()
    }
}

/// One polling core's share.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CoreStats {
    /// The core's index.
    pub core: usize,
    /// The CPU that it is pinned to.
    pub cpu: Option<usize>,
    /// The L3 cache that it holds, if that was asked for.
    pub cache: Option<crate::CacheOccupancy>,
    /// Its counters.
    #[serde(flatten)]
    pub tally: Tally,
}

/// The answer to `pmd-ctl stats`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Stats {
    /// Microseconds since the instance started, for working out rates.
    pub uptime_us: u64,
    /// The cores and the control thread together.
    #[serde(flatten)]
    pub total: Tally,
    /// Each core.
    pub cores: Vec<CoreStats>,
    /// The control thread.
    pub control: Tally,
    /// The device's own counters, by name.
    pub device: BTreeMap<String, u64>,
    /// Records ever added to the dump ring.
    pub dump_records: u64,
    /// Trace records overwritten while somebody was reading them.
    pub trace_overruns: u64,
    /// Lines of the log that were dropped, as its reader had stalled or its disk was full.
    pub log_lines_dropped: u64,
    /// Datagrams that the kernel dropped at a full UDP socket, while there was a TUN interface. The
    /// kernel does not say which interface they came by, so they are not among the drops.
    pub kernel_socket_drops: u64,
}
