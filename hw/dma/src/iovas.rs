//! Bookkeeping of the device addresses that are in use.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

/// Below this nothing is mapped, so that a null or truncated address faults.
const FIRST_IOVA: u64 = 1 << 32;

/// The start and the length of each range that is taken.
#[derive(Debug, Default)]
pub(crate) struct Iovas(BTreeMap<u64, u64>);

impl Iovas {
    /// The lowest free address in `ranges` with room for `len` bytes that lies `phase` bytes past a
    /// multiple of `align`.
    pub(crate) fn find(
        &self,
        ranges: &[RangeInclusive<u64>],
        len: u64,
        align: u64,
        phase: u64,
    ) -> Option<u64> {
        let from = |lowest: u64| {
            (lowest.saturating_sub(phase))
                .checked_next_multiple_of(align)?
                .checked_add(phase)
        };
        ranges.iter().find_map(|range| {
            let mut start = from(FIRST_IOVA.max(*range.start()))?;
            for (&taken, &taken_len) in self.0.range(range.clone()) {
                if start.checked_add(len)? <= taken {
                    break;
                }
                start = start.max(from(taken + taken_len)?);
            }
            (start.checked_add(len)? - 1 <= *range.end()).then_some(start)
        })
    }

    pub(crate) fn take(&mut self, iova: u64, len: usize) {
        self.0.insert(iova, len as u64);
    }

    pub(crate) fn give_back(&mut self, iova: u64) {
        self.0.remove(&iova);
    }

    pub(crate) fn taken(&self) -> impl Iterator<Item = (u64, usize)> {
        self.0.iter().map(|(&iova, &len)| (iova, len as usize))
    }
}
