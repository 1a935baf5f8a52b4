//! The last records, in memory.

use std::collections::VecDeque;
use std::os::unix::net::UnixDatagram;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{AnyRecord, DumpLevel, MrRecord, QpRecord, Record};

/// How many records the ring keeps.
pub const RING_RECORDS: usize = 1024;

/// Records from the ring or the file, oldest first.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dump {
    /// Older records that made room for these.
    pub overwritten: u64,
    /// Records that were skipped, as only a newer program knows their kind.
    #[serde(default)]
    pub unknown: u64,
    /// The QPs.
    pub entries: Vec<QpRecord>,
    /// The memory regions.
    pub memory_regions: Vec<MrRecord>,
}

impl Dump {
    /// Keeps a record that has been read, or counts it as unknown.
    pub(crate) fn add(&mut self, AnyRecord(record): AnyRecord) {
        self.unknown += u64::from(record.is_none());
        self.extend(record);
    }
}

impl Extend<Record> for Dump {
    fn extend<I: IntoIterator<Item = Record>>(&mut self, records: I) {
        for record in records {
            match record {
                Record::Qp(qp) => self.entries.push(qp),
                Record::Mr(mr) => self.memory_regions.push(mr),
            }
        }
    }
}

/// Records are numbered from 0 and never change, so a reader copies pointers and lets go.
#[derive(Default)]
pub(crate) struct Ring {
    pub(crate) level: DumpLevel,
    /// Tells the file's writer of each record. It never blocks.
    pub(super) announcer: Option<UnixDatagram>,
    records: VecDeque<Arc<Record>>,
    overwritten: u64,
}

impl Ring {
    pub(crate) fn push(&mut self, record: Record) {
        if self.records.len() == RING_RECORDS {
            self.records.pop_front();
            self.overwritten += 1;
        }
        self.records.push_back(Arc::new(record));
        if let Some(announcer) = &self.announcer {
            // If its queue is full, the writer is about to look anyway.
            let _ = announcer.send(&[0]);
        }
    }

    /// The number that the next record will get.
    pub(crate) fn end(&self) -> u64 {
        self.overwritten + self.records.len() as u64
    }

    /// The records numbered `from` and up, and how many of those are gone.
    pub(crate) fn since(&self, from: u64) -> (Vec<Arc<Record>>, u64) {
        let seen = from.saturating_sub(self.overwritten) as usize;
        let records = self.records.iter().skip(seen).cloned().collect();
        (records, self.overwritten.saturating_sub(from))
    }
}
