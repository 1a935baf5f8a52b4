//! What the two sources of counts have in common.

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use crate::helper::Helpers;
use crate::{DomainError, Error};

/// Where counts come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// The CPU's registers, through `/dev/cpu/N/msr`.
    Msr,
    /// The kernel's resctrl file system.
    Resctrl,
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Msr => "msr",
            Self::Resctrl => "resctrl",
        })
    }
}

/// Whose use of the cache is counted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    /// Whatever runs on these CPUs.
    Cpus(Vec<usize>),
    /// Every thread of a process, and those that it starts. Needs resctrl.
    Process(u32),
    /// One thread, by the kernel's id. Needs resctrl.
    Thread(u32),
    /// A resctrl group that exists already. `/`, the default group, works with either source.
    Group(String),
}

/// The discriminant is the CPU's event id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Event {
    Occupancy = 1,
    TotalTraffic,
    LocalTraffic,
}

/// One domain's answer.
#[derive(Clone, Debug)]
pub(crate) struct Count {
    /// One for each sub-NUMA node, as each wraps by itself.
    pub units: Vec<u64>,
    pub bytes_per_unit: u64,
    /// Where a traffic counter wraps. The kernel's do not.
    pub width: Option<u32>,
    pub taken: Instant,
}

impl Count {
    pub fn bytes(&self) -> Result<u64, DomainError> {
        let units = self
            .units
            .iter()
            .try_fold(0, |sum: u64, units| sum.checked_add(*units));
        units
            .and_then(|units| units.checked_mul(self.bytes_per_unit))
            .ok_or(DomainError::Unreadable)
    }
}

pub(crate) type Answer = Result<Count, DomainError>;

/// One group's counters, in every domain.
pub(crate) trait Probe: Send + Sync {
    /// Runs on the helper of `domain`, which is pinned to `cpu` if it could be. May block.
    fn read(&self, domain: u32, cpu: Option<usize>, event: Event) -> Answer;

    /// Runs on a caller that is pinned to `cpu`, in `domain`. `None` if that might block.
    fn read_directly(&self, domain: u32, cpu: usize, event: Event) -> Option<Answer>;
}

/// A target whose counting has begun.
pub(crate) struct Attached {
    pub probe: Arc<dyn Probe>,
    /// Dropping it undoes whatever was done to the machine.
    pub undo: Option<Box<dyn Send + Sync>>,
}

pub(crate) trait Backend: Send + Sync {
    fn source(&self) -> Source;
    fn domains(&self) -> Vec<u32>;
    fn counts(&self, event: Event) -> bool;
    /// What an operator with these polling CPUs should know.
    fn warnings(&self, polling: &[usize]) -> Vec<String>;
    fn attach(&self, target: &Target, helpers: &Helpers) -> Result<Attached, Error>;
}
