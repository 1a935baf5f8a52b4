//! How much L3 cache threads hold, and how much memory traffic they cause.
//!
//! This needs Intel RDT or AMD PQoS, and no NIC. Each L3 cache is a *domain* with a helper thread
//! of its own. A read asks all of them at once, and waits for its deadline at most.
//!
//! ```no_run
//! let monitor = pmd::cache::Monitor::builder().polling_cpus([2, 3]).open()?;
//! let reading = monitor.watch_cpus([2, 3])?.occupancy();
//! for (domain, bytes) in reading.domains() {
//!     println!("L3 {domain}: {bytes:?}");
//! }
//! # Ok::<(), pmd::Error>(())
//! ```

mod cores;
mod reading;

use std::fmt;
use std::path::Path;
use std::time::Duration;

use bnxt_perfmon::{self as perfmon, Target};

use crate::{Error, Result};
pub(crate) use cores::CoreMonitor;
pub use reading::{Counters, DomainError, Reading, Sampler, Summary};

/// Where counts come from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Source {
    /// resctrl where it is mounted. Elsewhere a [`Monitor`] uses the registers, and
    /// [warns](Monitor::warnings) that they taint the kernel; a
    /// [NIC's cores](crate::NicBuilder::cache_occupancy) are not measured.
    #[default]
    Auto,
    /// The CPU's registers, through `/dev/cpu/N/msr`. Domains are read in parallel, and only on the
    /// helpers' CPUs. It needs root, and taints the kernel.
    Msr,
    /// The kernel's resctrl file system, which reads one domain at a time on CPUs of its choice.
    Resctrl,
}

/// The settings for a [`Monitor`].
#[derive(Clone, Debug)]
#[must_use]
pub struct MonitorBuilder(perfmon::Options);

impl MonitorBuilder {
    /// Chooses the source.
    pub fn source(mut self, source: Source) -> Self {
        self.0.source = match source {
            Source::Auto => None,
            Source::Msr => Some(perfmon::Source::Msr),
            Source::Resctrl => Some(perfmon::Source::Resctrl),
        };
        self
    }

    /// Where resctrl is, if `/proc/mounts` does not say.
    pub fn resctrl(mut self, directory: impl AsRef<Path>) -> Self {
        self.0.resctrl = Some(directory.as_ref().to_owned());
        self
    }

    /// CPUs that the helpers stay off, wherever a domain has another.
    pub fn polling_cpus(mut self, cpus: impl IntoIterator<Item = usize>) -> Self {
        self.0.polling_cpus = cpus.into_iter().collect();
        self
    }

    /// How long a read waits for its domains: 100 ms by default, an hour at most.
    pub fn deadline(mut self, deadline: Duration) -> Self {
        self.0.deadline = deadline;
        self
    }

    /// Starts the helpers, or says why this machine cannot be measured.
    pub fn open(self) -> Result<Monitor> {
        perfmon::Monitor::open(&self.0)
            .map(Monitor)
            .map_err(Error::host)
    }
}

/// A source of counts. Its helpers end once it, its clones and its groups are dropped.
#[derive(Clone)]
pub struct Monitor(perfmon::Monitor);

impl Monitor {
    /// Begins the settings.
    pub fn builder() -> MonitorBuilder {
        MonitorBuilder(perfmon::Options::default())
    }

    /// The source in use, which is never [`Source::Auto`].
    pub fn source(&self) -> Source {
        match self.0.source() {
            perfmon::Source::Msr => Source::Msr,
            perfmon::Source::Resctrl => Source::Resctrl,
        }
    }

    /// Ways in which reading may disturb the polling CPUs, taint the kernel or go wrong, each with
    /// its remedy.
    pub fn warnings(&self) -> impl Iterator<Item = &str> {
        self.0.warnings().iter().map(String::as_str)
    }

    /// Counts the cache lines that these CPUs fill from now on.
    pub fn watch_cpus(&self, cpus: impl IntoIterator<Item = usize>) -> Result<Group> {
        self.watch(&Target::Cpus(cpus.into_iter().collect()))
    }

    /// Counts the cache lines that a process fills from now on. It needs resctrl.
    pub fn watch_process(&self, pid: u32) -> Result<Group> {
        self.watch(&Target::Process(pid))
    }

    /// Counts the cache lines that the calling thread fills from now on. It needs resctrl.
    pub fn watch_this_thread(&self) -> Result<Group> {
        self.watch(&this_thread())
    }

    /// Reads a resctrl group that exists already. `/`, the default group, works with any source.
    pub fn watch_group(&self, name: &str) -> Result<Group> {
        self.watch(&Target::Group(name.to_owned()))
    }

    fn watch(&self, target: &Target) -> Result<Group> {
        self.0
            .watch(target)
            .map(Group)
            .map_err(|error| match error {
                perfmon::Error::NoCpus => Error::invalid(error.to_string()),
                _ => Error::host(error),
            })
    }
}

fn this_thread() -> Target {
    Target::Thread(nix::unistd::gettid().as_raw().cast_unsigned())
}

/// CPUs or threads that are being counted. Dropping it puts the machine back as it was.
///
/// Any number of threads may read it at once. Reading waits, so a polling core uses a [`Sampler`].
pub struct Group(perfmon::Group);

impl Group {
    /// Bytes of L3 that it holds.
    pub fn occupancy(&self) -> Reading {
        Reading(self.0.occupancy())
    }

    /// Its counters of all memory traffic, if the CPU has them.
    pub fn total_traffic(&self) -> Option<Counters> {
        self.0.counters(perfmon::Traffic::Total).map(Counters)
    }

    /// Its counters of traffic with each domain's own memory, if the CPU has them.
    pub fn local_traffic(&self) -> Option<Counters> {
        self.0.counters(perfmon::Traffic::Local).map(Counters)
    }

    /// Reads its occupancy every `interval` on a new thread, which inherits the caller's CPUs.
    pub fn sample(self, interval: Duration) -> Result<Sampler> {
        perfmon::Sampler::start(self.0, interval, |_| {})
            .map(Sampler)
            .map_err(Error::host)
    }
}

impl fmt::Debug for Monitor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Monitor({:?})", self.source())
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group").finish_non_exhaustive()
    }
}
