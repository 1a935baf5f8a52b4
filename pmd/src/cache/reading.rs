//! What a group's domains answer.

use std::fmt;

use bnxt_perfmon as perfmon;

/// Why one domain gave no figure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct DomainError(perfmon::DomainError);

impl DomainError {
    /// A name that never changes, such as `error`, `unavailable`, `timed_out`, `busy` or `no_rmid`.
    pub fn name(&self) -> &'static str {
        self.0.name()
    }
}

/// A figure from each domain, or the reason why there is none.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reading(pub(super) perfmon::Reading);

impl Reading {
    /// Each domain's cache id and figure, in order.
    pub fn domains(&self) -> impl Iterator<Item = (u32, Result<u64, DomainError>)> {
        self.0
            .domains
            .iter()
            .map(|&(id, figure)| (id, figure.map_err(DomainError)))
    }

    /// The sum of the domains that gave a figure. `None` if none did.
    pub fn total(&self) -> Option<u64> {
        self.0.total()
    }

    /// Whether every domain gave a figure. If not, [`total`](Self::total) is too low.
    pub fn is_complete(&self) -> bool {
        self.0.is_complete()
    }
}

/// One look at a group's traffic counters. It means something only beside another.
#[derive(Clone, Debug)]
pub struct Counters(pub(super) perfmon::Counters);

impl Counters {
    /// Bytes per second since an earlier look at the same counters.
    ///
    /// Some CPUs' counters wrap within seconds, so look every second.
    pub fn rate_since(&self, earlier: &Self) -> Reading {
        Reading(self.0.rate_since(&earlier.0))
    }
}

/// The sum of one reading.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Summary {
    /// Bytes in the domains that answered.
    pub bytes: u64,
    /// Whether all did.
    pub complete: bool,
}

/// A group that is read in the background until this is dropped.
pub struct Sampler(pub(super) perfmon::Sampler);

impl Sampler {
    /// The newest sum, at the cost of one load. `None` before the first, or if no domain answered.
    #[inline]
    pub fn latest(&self) -> Option<Summary> {
        self.0.latest().map(|sum| Summary {
            bytes: sum.bytes,
            complete: sum.complete,
        })
    }
}

impl fmt::Debug for Sampler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Sampler({:?})", self.latest())
    }
}
