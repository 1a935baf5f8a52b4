//! Keeps each polling core's occupancy in the hub, for `pmd-ctl stats` and QP records.

use std::sync::Arc;
use std::time::Duration;

use bnxt_diag::{CacheOccupancy, Hub};
use bnxt_fabric::affinity;
use bnxt_perfmon::{self as perfmon, Target};

use super::{Monitor, Sampler, Source, this_thread};
use crate::NicBuilder;

const INTERVAL: Duration = Duration::from_secs(1);
const NEEDS_CONSENT: &str = "resctrl is not mounted; mount it, or use `--cache-source msr` \
    (`Source::Msr` in a program), which taints the kernel";

/// No failure here reaches the caller: the network matters more than its statistics.
#[derive(Clone)]
pub(crate) struct CoreMonitor {
    monitor: perfmon::Monitor,
    hub: Arc<Hub>,
    polling_cpus: Vec<usize>,
}

impl CoreMonitor {
    /// `None` if it was not asked for or cannot be had, and then the hub says why.
    pub(crate) fn open(settings: &NicBuilder, hub: &Arc<Hub>) -> Option<Self> {
        let polling_cpus = settings.cpus.clone();
        let source = settings.cache_source?;
        let options = Monitor::builder()
            .source(source)
            .polling_cpus(polling_cpus.clone())
            .0;
        let opened = affinity::start_aside(&polling_cpus, || perfmon::Monitor::open(&options))
            .map_err(|error| error.to_string())
            .and_then(|monitor| check_consent(source, monitor.source()).map(|()| monitor));
        match opened {
            Ok(monitor) => {
                monitor
                    .warnings()
                    .iter()
                    .for_each(|warning| tracing::warn!("{warning}"));
                Some(Self {
                    monitor,
                    hub: Arc::clone(hub),
                    polling_cpus,
                })
            }
            Err(error) => {
                if source != Source::Auto {
                    tracing::warn!("cache occupancy is not measured: {error}");
                }
                for core in 0..settings.core_count() {
                    hub.set_cache_occupancy(core, CacheOccupancy::unmeasured(&error));
                }
                None
            }
        }
    }

    /// Measures the calling thread, which is about to become `core`, until the result is dropped.
    pub(crate) fn watch_this_core(&self, core: usize, cpu: Option<usize>) -> Option<Sampler> {
        let target = match (self.monitor.source(), cpu) {
            (perfmon::Source::Msr, Some(cpu)) => Target::Cpus(vec![cpu]),
            _ => this_thread(),
        };
        self.watch(core, &target)
    }

    fn watch(&self, core: usize, target: &Target) -> Option<Sampler> {
        let hub = Arc::clone(&self.hub);
        let publish =
            move |reading: &perfmon::Reading| hub.set_cache_occupancy(core, reading.into());
        // Aside, or the sampler would inherit the core's CPU and its monitoring group.
        let start = || perfmon::Sampler::start(self.monitor.watch(target)?, INTERVAL, publish);
        let started = affinity::start_aside(&self.polling_cpus, start).inspect_err(|error| {
            tracing::warn!("core {core}'s cache occupancy is not measured: {error}");
            self.hub
                .set_cache_occupancy(core, CacheOccupancy::unmeasured(error));
        });
        started.ok().map(Sampler)
    }
}

/// A default must not taint the kernel. Opening a monitor writes no register, so this is in time.
fn check_consent(asked: Source, chosen: perfmon::Source) -> Result<(), String> {
    match (asked, chosen) {
        (Source::Auto, perfmon::Source::Msr) => Err(NEEDS_CONSENT.to_owned()),
        _ => Ok(()),
    }
}

#[cfg(test)]
#[path = "cores_tests.rs"]
mod tests;
