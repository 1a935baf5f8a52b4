//! Bookkeeping of the free parts of one region.

use std::collections::BTreeMap;

/// Offsets that were never handed out, and those that came back.
#[derive(Debug)]
pub(crate) struct Extents {
    len: usize,
    /// Everything from here on has never been handed out.
    fresh: usize,
    /// Start to end of what came back, with neighbours joined.
    returned: BTreeMap<usize, usize>,
}

impl Extents {
    pub(crate) fn new(len: usize) -> Self {
        Self {
            len,
            fresh: 0,
            returned: BTreeMap::new(),
        }
    }

    pub(crate) fn fresh_len(&self) -> usize {
        self.len - self.fresh
    }

    /// Whether all that was handed out has come back.
    pub(crate) fn is_unused(&self) -> bool {
        self.returned.get(&0) == Some(&self.fresh)
    }

    pub(crate) fn take_fresh(&mut self, len: usize, align: usize) -> Option<usize> {
        let start = self.fresh.next_multiple_of(align);
        let end = start.checked_add(len).filter(|&end| end <= self.len)?;
        self.give_back(self.fresh, start);
        self.fresh = end;
        Some(start)
    }

    pub(crate) fn take_returned(&mut self, len: usize, align: usize) -> Option<usize> {
        let fits = |from: usize, to: usize| to.saturating_sub(from.next_multiple_of(align)) >= len;
        let (&from, &to) = self.returned.iter().find(|&(&from, &to)| fits(from, to))?;
        let start = from.next_multiple_of(align);
        self.returned.remove(&from);
        self.give_back(from, start);
        self.give_back(start + len, to);
        Some(start)
    }

    pub(crate) fn give_back(&mut self, mut start: usize, end: usize) {
        if start == end {
            return;
        }
        let end = self.returned.remove(&end).unwrap_or(end);
        if let Some((&from, &to)) = self.returned.range(..start).next_back()
            && to == start
        {
            start = from;
        }
        self.returned.insert(start, end);
    }
}
