//! A ring of completion records. The writer overwrites the oldest and never looks at a reader.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

use serde::{Deserialize, Serialize};

use super::wall_clock;
use crate::completion::{kind_index, kinds};
use crate::{Class, CompletionStatus, Direction};

/// Entries in each ring. One is always reserved for the record being written.
const ENTRIES: usize = 4096;

/// A set of the six trace classes: success, flush and error, for sends and for receives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Vec<(Direction, Class)>", into = "Vec<(Direction, Class)>")]
pub struct TraceClasses(u8);

impl TraceClasses {
    /// No class.
    pub const NONE: Self = Self(0);
    /// What is on until somebody says otherwise.
    pub const ERRORS: Self = Self::NONE
        .with(Direction::Send, Class::Error)
        .with(Direction::Receive, Class::Error);

    /// This set and one more class.
    #[must_use]
    pub const fn with(self, direction: Direction, class: Class) -> Self {
        Self(self.0 | 1 << kind_index(direction, class))
    }

    /// The classes of either set.
    #[must_use]
    pub const fn union(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    /// Whether the set has this class.
    #[inline]
    pub const fn contains(self, direction: Direction, class: Class) -> bool {
        self.0 & 1 << kind_index(direction, class) != 0
    }

    /// Whether successes are traced in either direction.
    #[inline]
    pub const fn any_success(self) -> bool {
        self.contains(Direction::Send, Class::Success)
            | self.contains(Direction::Receive, Class::Success)
    }

    /// The classes in the set.
    pub fn iter(self) -> impl Iterator<Item = (Direction, Class)> {
        kinds().filter(move |&(direction, class)| self.contains(direction, class))
    }

    pub(crate) const fn bits(self) -> u8 {
        self.0
    }

    #[inline]
    pub(super) const fn from_bits(bits: u8) -> Self {
        Self(bits)
    }
}

impl From<Vec<(Direction, Class)>> for TraceClasses {
    fn from(kinds: Vec<(Direction, Class)>) -> Self {
        let add = |set: Self, (direction, class)| set.with(direction, class);
        kinds.into_iter().fold(Self::NONE, add)
    }
}

impl From<TraceClasses> for Vec<(Direction, Class)> {
    fn from(classes: TraceClasses) -> Self {
        classes.iter().collect()
    }
}

/// A completion that did not succeed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Failure {
    /// The queue that it came from.
    pub direction: Direction,
    /// The CQ's id.
    pub cq: u32,
    /// The completion's id.
    pub completion: u64,
    /// The QP's number.
    pub qpn: u32,
    /// `WrFlushErr` makes it a flush; anything else, an error.
    pub status: CompletionStatus,
    /// The card's own status code.
    pub vendor_status: u8,
}

/// One traced completion. A success has none of the optional fields.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TraceRecord {
    /// The core that reaped it, or none for the control thread.
    pub core: Option<usize>,
    /// The queue that it came from.
    pub direction: Direction,
    /// The path that it took.
    pub class: Class,
    /// The CQ's id.
    pub cq: u32,
    /// The completion's id.
    pub completion: u64,
    /// When it was reaped, in nanoseconds since 1970.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub time_ns: Option<u64>,
    /// The QP's number.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub qpn: Option<u32>,
    /// The verbs status.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub status: Option<CompletionStatus>,
    /// The card's own status code.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub vendor_status: Option<u8>,
}

#[derive(Default)]
struct Entry {
    /// From the lowest byte: direction, status, vendor status, a spare byte, then the CQ.
    tag: AtomicU64,
    completion: AtomicU64,
    qpn: AtomicU64,
    time_ns: AtomicU64,
}

fn tag(direction: Direction, status: CompletionStatus, vendor_status: u8, cq: u32) -> u64 {
    let codes = u32::from_le_bytes([direction as u8, status as u8, vendor_status, 0]);
    u64::from(cq) << u32::BITS | u64::from(codes)
}

impl Entry {
    fn read(&self, core: Option<usize>) -> TraceRecord {
        let tag = self.tag.load(Relaxed);
        let [direction, status, vendor_status, ..] = tag.to_le_bytes();
        let status = CompletionStatus::from_code(status);
        let failed = status != CompletionStatus::Success;
        TraceRecord {
            core,
            direction: Direction::ALL[usize::from(direction)],
            class: status.class(),
            cq: (tag >> u32::BITS) as u32,
            completion: self.completion.load(Relaxed),
            time_ns: failed.then(|| self.time_ns.load(Relaxed)),
            qpn: failed.then(|| self.qpn.load(Relaxed) as u32),
            status: failed.then_some(status),
            vendor_status: failed.then_some(vendor_status),
        }
    }
}

pub(crate) struct TraceRing {
    written: AtomicU64,
    entries: Box<[Entry]>,
}

impl TraceRing {
    pub(super) fn new() -> Self {
        Self {
            written: AtomicU64::new(0),
            entries: (0..ENTRIES).map(|_| Entry::default()).collect(),
        }
    }

    #[cold]
    pub(super) fn push_success(&self, direction: Direction, cq: u32, completion: u64) {
        self.push(|entry| {
            let tag = tag(direction, CompletionStatus::Success, 0, cq);
            entry.tag.store(tag, Relaxed);
            entry.completion.store(completion, Relaxed);
        });
    }

    pub(super) fn push_failure(&self, failure: Failure) {
        let Failure {
            direction, status, ..
        } = failure;
        self.push(|entry| {
            let tag = tag(direction, status, failure.vendor_status, failure.cq);
            entry.tag.store(tag, Relaxed);
            entry.completion.store(failure.completion, Relaxed);
            entry.qpn.store(failure.qpn.into(), Relaxed);
            entry.time_ns.store(wall_clock(), Relaxed);
        });
    }

    fn push(&self, fill: impl FnOnce(&Entry)) {
        let position = self.written.load(Relaxed);
        // A reader that sees any of the new fields must also see that the old record is gone.
        fence(Release);
        fill(self.entry(position));
        self.written.store(position + 1, Release);
    }

    fn entry(&self, position: u64) -> &Entry {
        &self.entries[position as usize % ENTRIES]
    }

    /// The position of the oldest record that is still whole.
    pub(crate) fn oldest(&self) -> u64 {
        self.written().saturating_sub(ENTRIES as u64 - 1)
    }

    /// The position of the next record.
    pub(crate) fn written(&self) -> u64 {
        self.written.load(Acquire)
    }

    /// Appends the records from `cursor` on and moves it past them. Returns how many were
    /// overwritten before they could be read.
    pub(crate) fn read(
        &self,
        core: Option<usize>,
        cursor: &mut u64,
        out: &mut Vec<TraceRecord>,
    ) -> u64 {
        let (wanted, end) = (*cursor, self.written());
        let start = self.oldest().clamp(wanted, end);
        let copies: Vec<_> = (start..end).map(|at| self.entry(at).read(core)).collect();
        fence(Acquire);
        let first_whole = self.oldest().clamp(start, end);
        out.extend(copies.into_iter().skip((first_whole - start) as usize));
        *cursor = end;
        first_whole - wanted
    }
}
