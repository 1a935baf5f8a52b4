//! Figures for each domain, their sum, and rates from two looks at the traffic counters.

use std::time::Duration;

use crate::DomainError;
use crate::source::{Answer, Count};

/// The narrowest traffic counter, which takes over a second to wrap.
pub(crate) const BASE_WIDTH: u32 = 24;
/// Take [`Counters`] this often and no wrap is missed on any CPU.
pub const MAX_COUNTER_GAP: Duration = Duration::from_secs(1);
/// What scheduling may add to that gap before the narrowest counter is distrusted.
const GAP_TOLERANCE: f64 = 1.5;

/// A figure from each domain, or the reason why there is none.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reading {
    /// By cache id, in order.
    pub domains: Vec<(u32, Result<u64, DomainError>)>,
}

impl Reading {
    /// The sum of the domains that gave a figure. `None` if none did.
    pub fn total(&self) -> Option<u64> {
        self.domains
            .iter()
            .filter_map(|(_, figure)| figure.ok())
            .reduce(u64::saturating_add)
    }

    /// Whether every domain gave a figure. If not, [`Self::total`] is too low.
    pub fn is_complete(&self) -> bool {
        self.domains.iter().all(|(_, figure)| figure.is_ok())
    }
}

/// Which memory traffic is counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Traffic {
    /// To and from all memory.
    Total,
    /// To and from the domain's own memory.
    Local,
}

/// One look at a group's traffic counters. It means something only beside another.
#[derive(Clone, Debug)]
pub struct Counters(pub(crate) Vec<(u32, Answer)>);

impl Counters {
    /// Bytes per second since an earlier look at the same counters.
    pub fn rate_since(&self, earlier: &Self) -> Reading {
        let domain = |(id, now): &(u32, Answer)| {
            let before = earlier.0.iter().find(|(other, _)| other == id);
            let rate = match (before.map(|(_, before)| before), now) {
                (_, Err(error)) | (Some(Err(error)), _) => Err(*error),
                (Some(Ok(before)), Ok(now)) => rate(before, now).ok_or(DomainError::Discontinuous),
                (None, Ok(_)) => Err(DomainError::Discontinuous),
            };
            (*id, rate)
        };
        Reading {
            domains: self.0.iter().map(domain).collect(),
        }
    }
}

fn rate(before: &Count, now: &Count) -> Option<u64> {
    let gap = now.taken.checked_duration_since(before.taken)?;
    let longest_gap = |width: u32| {
        MAX_COUNTER_GAP.as_secs_f64() * GAP_TOLERANCE * (1u64 << (width - BASE_WIDTH)) as f64
    };
    if now
        .width
        .is_some_and(|width| gap.as_secs_f64() > longest_gap(width))
    {
        return None;
    }
    let moved = |(before, after): (&u64, &u64)| match now.width {
        Some(width) => Some(u128::from(after.wrapping_sub(*before) & ((1 << width) - 1))),
        None => after.checked_sub(*before).map(u128::from),
    };
    let units: u128 = before
        .units
        .iter()
        .zip(&now.units)
        .map(moved)
        .sum::<Option<_>>()?;
    let bytes = units * u128::from(now.bytes_per_unit);
    let rate = bytes
        .checked_mul(Duration::from_secs(1).as_nanos())?
        .checked_div(gap.as_nanos())?;
    rate.try_into().ok()
}
