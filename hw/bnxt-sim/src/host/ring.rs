//! A ring that `RING_ALLOC` created.

use bnxt_hsi::doorbell::Doorbell;
use bnxt_hsi::l2::{ENTRY_SIZE, VALID_BYTE};
use zerocopy::{FromBytes, IntoBytes};

use super::{DmaFault, Memory, PageList};
use crate::violation::ViolationKind;

/// Linux's threads race to ring a consumer doorbell, so one may lag by up to this part of a lap.
const STALE_FRACTION: u64 = 4;

/// Who fills a ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Writer {
    Host,
    Card,
}

pub(crate) struct Ring {
    name: &'static str,
    writer: Writer,
    pages: PageList,
    length: u64,
    /// How many entries the host's doorbells have announced, ever.
    host_count: u64,
    /// How many entries the card has read or written, ever.
    card_count: u64,
}

impl Ring {
    pub fn new(name: &'static str, writer: Writer, pages: PageList, length: u32) -> Self {
        Self {
            name,
            writer,
            pages,
            length: length.into(),
            host_count: 0,
            card_count: 0,
        }
    }

    /// Entries that have been written and not yet read.
    pub fn pending(&self) -> usize {
        self.host_count.abs_diff(self.card_count) as usize
    }

    /// Moves the host's index.
    pub fn ring(&mut self, memory: &mut Memory, doorbell: Doorbell, has_epoch: bool) {
        let index = u64::from(doorbell.index());
        let period = if has_epoch {
            2 * self.length
        } else {
            self.length
        };
        let position = index + u64::from(doorbell.epoch()) * self.length;
        let advance = (position + period - self.host_count % period) % period;
        let limit = match self.writer {
            // Without an epoch, a full ring would look empty.
            Writer::Host => self.card_count + self.length - u64::from(!has_epoch),
            Writer::Card => self.card_count,
        };
        let is_stale =
            self.writer == Writer::Card && period - advance <= self.length / STALE_FRACTION;
        if index < self.length && self.host_count + advance <= limit {
            self.host_count += advance;
        } else if index >= self.length || !is_stale {
            let message = format!(
                "{} {} of {} entries: index {index} with epoch {} cannot follow entry {} while \
                 the card is at entry {}",
                self.name,
                doorbell.xid(),
                self.length,
                u8::from(doorbell.epoch()),
                self.host_count,
                self.card_count
            );
            memory.violations.record(ViolationKind::Doorbell, message);
        }
    }

    /// Reads the entry `ahead` places after the card's index.
    pub fn peek<T: FromBytes + IntoBytes>(
        &self,
        memory: &mut Memory,
        ahead: usize,
    ) -> Result<T, DmaFault> {
        let mut entry = T::new_zeroed();
        let offset = self.offset_of(self.card_count + ahead as u64);
        memory.read_paged(&self.pages, offset, entry.as_mut_bytes(), self.name)?;
        Ok(entry)
    }

    /// Moves the card's index past entries that it has read.
    pub fn consume(&mut self, count: usize) {
        self.card_count += count.min(self.pending()) as u64;
    }

    /// Writes all of `entries` with the valid bit of their lap, or none if they do not fit.
    pub fn post(&mut self, memory: &mut Memory, entries: &[[u8; ENTRY_SIZE]]) -> bool {
        if (self.pending() + entries.len()) as u64 >= self.length {
            let Self { name, length, .. } = self;
            let message = format!("a {name} of {length} entries is full");
            memory.violations.record(ViolationKind::Overflow, message);
            return false;
        }
        entries.iter().copied().all(|mut entry| {
            let is_odd_lap = (self.card_count / self.length) % 2 == 1;
            entry[VALID_BYTE] = entry[VALID_BYTE] & !1 | u8::from(!is_odd_lap);
            let offset = self.offset_of(self.card_count);
            self.card_count += 1;
            memory
                .publish_paged(&self.pages, offset, &entry, VALID_BYTE, self.name)
                .is_ok()
        })
    }

    fn offset_of(&self, count: u64) -> u64 {
        count % self.length * ENTRY_SIZE as u64
    }
}
