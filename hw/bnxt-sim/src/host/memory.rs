//! DMA, checked against the mappings that the IOMMU has been given.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use bnxt_dma::{HostPages, Mapping, Span, Window};
use zerocopy::{FromBytes, IntoBytes};

use crate::violation::{ViolationKind, Violations};

/// Lookups are remembered for each 2 MiB of address space, modulo this many.
const HINTS: usize = 256;
const HINT_SHIFT: u32 = 21;

/// An access failed. The violation has been recorded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct DmaFault;

/// Which way DMA goes, as the card sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transfer {
    /// From the host's memory.
    Read,
    /// To the host's memory.
    Write,
}

/// Sees, and may change, the bytes of every DMA. It is also told what they are, in words.
pub type DmaTap = Box<dyn FnMut(Transfer, &'static str, &mut [u8]) + Send>;

#[derive(Clone)]
struct Region {
    iova: u64,
    window: Window,
    is_writable: bool,
}

impl Region {
    fn end(&self) -> u64 {
        self.iova + self.window.size() as u64
    }

    /// The `len` bytes at `iova`, if they all lie here.
    #[inline(always)]
    fn place(&self, iova: u64, len: usize) -> Option<Span<'_>> {
        self.window.span(iova.wrapping_sub(self.iova), len)
    }

    fn part(&self, range: Range<u64>) -> Self {
        let (offset, len) = (range.start - self.iova, range.end - range.start);
        Self {
            iova: range.start,
            window: self.window.part(offset as usize, len as usize),
            is_writable: self.is_writable,
        }
    }
}

/// The host's memory, as the card sees it. `what` names the thing accessed, for the violation.
pub(crate) struct Memory {
    /// In ascending order, without overlap.
    regions: Vec<Region>,
    /// Copies of some of the writable ones.
    hints: [Option<Region>; HINTS],
    /// The application's memory, by IOVA. It is never hinted, and holds only data.
    pinned: BTreeMap<u64, HostPages>,
    /// While there is one, there are no hints, so that it costs the fast paths nothing.
    tap: Option<DmaTap>,
    pub violations: Violations,
    /// See [`Counters`](crate::Counters).
    pub descriptor_lines: u64,
    pub cqes: u64,
}

impl Default for Memory {
    fn default() -> Self {
        Self {
            regions: Vec::new(),
            hints: [const { None }; HINTS],
            pinned: BTreeMap::new(),
            tap: None,
            violations: Violations::default(),
            descriptor_lines: 0,
            cqes: 0,
        }
    }
}

impl Memory {
    /// Shows all of `mapping` at `iova`, in place of whatever was there.
    pub fn map(&mut self, iova: u64, mapping: Arc<Mapping>) {
        self.map_as(iova, mapping, true);
    }

    /// As [`Self::map`], for memory that the card may be allowed only to read.
    pub fn map_as(&mut self, iova: u64, mapping: Arc<Mapping>, is_writable: bool) {
        let len = (mapping.len() as u64).min(u64::MAX - iova);
        self.unmap(iova, len);
        let index = self.regions.partition_point(|region| region.iova < iova);
        let window = Window::new(mapping).part(0, len as usize);
        self.regions.insert(
            index,
            Region {
                iova,
                window,
                is_writable,
            },
        );
    }

    /// Shows `pages` at `iova`, where there is nothing.
    pub fn pin(&mut self, iova: u64, pages: HostPages) {
        self.pinned.insert(iova, pages);
    }

    pub fn set_tap(&mut self, tap: Option<DmaTap>) {
        self.tap = tap;
        self.hints.fill(None);
    }

    /// Removes a range, which may cover any number of mappings or parts of them.
    pub fn unmap(&mut self, iova: u64, len: u64) {
        let end = iova.saturating_add(len);
        self.pinned
            .extract_if(iova..end, |_, _| true)
            .for_each(drop);
        let first = self.regions.partition_point(|region| region.end() <= iova);
        let last = self.regions.partition_point(|region| region.iova < end);
        if first >= last {
            return;
        }
        self.hints.fill(None);
        let (low, high) = (&self.regions[first], &self.regions[last - 1]);
        let below = (low.iova < iova).then(|| low.part(low.iova..iova));
        let above = (high.end() > end).then(|| high.part(end..high.end()));
        self.regions
            .splice(first..last, below.into_iter().chain(above));
    }

    #[inline(always)]
    pub fn read(&mut self, iova: u64, into: &mut [u8], what: &'static str) -> Result<(), DmaFault> {
        let Some(span) = self.hinted(iova, into.len()) else {
            return self.read_in_pieces(iova, into, what);
        };
        span.copy_out(into);
        Ok(())
    }

    /// Programs wait for a write by watching its last word or byte, so those are stored last.
    #[inline(always)]
    pub fn write(&mut self, iova: u64, bytes: &[u8], what: &'static str) -> Result<(), DmaFault> {
        let Some(span) = self.hinted(iova, bytes.len()) else {
            return self.write_in_pieces(iova, bytes, what);
        };
        span.deliver(bytes);
        Ok(())
    }

    #[inline]
    pub fn read_obj<T: FromBytes + IntoBytes>(
        &mut self,
        iova: u64,
        what: &'static str,
    ) -> Result<T, DmaFault> {
        let mut object = T::new_zeroed();
        self.read(iova, object.as_mut_bytes(), what)?;
        Ok(object)
    }

    /// Writes an entry that the host polls for: the 8-byte word that holds `valid_byte` goes last,
    /// in one store. That word must be whole and aligned.
    #[inline(always)]
    pub fn publish(
        &mut self,
        iova: u64,
        entry: &[u8],
        valid_byte: usize,
        what: &'static str,
    ) -> Result<(), DmaFault> {
        const WORD: usize = size_of::<u64>();
        let (before, rest) = entry.split_at(valid_byte / WORD * WORD);
        let len = entry.len();
        let place = match self.hinted(iova, len) {
            None if self.tap.is_some() => {
                return self.publish_tapped(iova, entry, valid_byte, what);
            }
            None => self
                .search(iova, Transfer::Write)
                .and_then(|region| region.place(iova, len)),
            place => place,
        };
        match (place, rest.split_first_chunk()) {
            (Some(span), Some((word, after))) if span.is_aligned() => {
                // Wider loads would stall on an entry that has just been stored in words.
                for (index, word) in before.as_chunks::<WORD>().0.iter().enumerate() {
                    span.copy_in(index * WORD, word);
                }
                span.copy_in(before.len() + WORD, after);
                span.store(before.len(), *word);
                Ok(())
            }
            _ => Err(self.fault(iova, len, what, "is misaligned or not mapped")),
        }
    }

    /// Checks that a range is mapped, without touching it.
    pub fn probe(&mut self, iova: u64, len: usize, what: &'static str) -> Result<(), DmaFault> {
        self.each_piece(Transfer::Read, iova, len, what, |_, _| {})
    }

    #[cold]
    fn read_in_pieces(
        &mut self,
        iova: u64,
        into: &mut [u8],
        what: &'static str,
    ) -> Result<(), DmaFault> {
        match self.pinned_at(iova, into.len()) {
            Some((pages, offset)) => pages.read(offset, into),
            None => self.each_piece(Transfer::Read, iova, into.len(), what, |span, piece| {
                span.copy_out(&mut into[piece])
            })?,
        }
        if let Some(tap) = &mut self.tap {
            tap(Transfer::Read, what, into);
        }
        Ok(())
    }

    #[cold]
    fn write_in_pieces(
        &mut self,
        iova: u64,
        bytes: &[u8],
        what: &'static str,
    ) -> Result<(), DmaFault> {
        let mut bytes = Cow::from(bytes);
        if let Some(tap) = &mut self.tap {
            tap(Transfer::Write, what, bytes.to_mut());
        }
        match self.pinned_at(iova, bytes.len()) {
            Some((pages, offset)) if pages.is_writable() => {
                pages.write(offset, &bytes);
                Ok(())
            }
            Some(_) => Err(self.fault(iova, bytes.len(), what, "is not mapped for writing")),
            None => self.each_piece(Transfer::Write, iova, bytes.len(), what, |span, piece| {
                span.deliver(&bytes[piece])
            }),
        }
    }

    /// The application's pages that hold all `len` bytes at `iova`, and the offset in them.
    fn pinned_at(&self, iova: u64, len: usize) -> Option<(&HostPages, usize)> {
        let (start, pages) = self.pinned.range(..=iova).next_back()?;
        let offset = (iova - start) as usize;
        (len <= pages.size().checked_sub(offset)?).then_some((pages, offset))
    }

    #[cold]
    #[inline(never)]
    fn publish_tapped(
        &mut self,
        iova: u64,
        entry: &[u8],
        valid_byte: usize,
        what: &'static str,
    ) -> Result<(), DmaFault> {
        let (mut tap, mut entry) = (self.tap.take(), entry.to_vec());
        if let Some(tap) = &mut tap {
            tap(Transfer::Write, what, &mut entry);
        }
        let published = self.publish(iova, &entry, valid_byte, what);
        self.set_tap(tap);
        published
    }

    /// Calls `visit` with each part of a range, and its place in the range.
    fn each_piece(
        &mut self,
        transfer: Transfer,
        iova: u64,
        len: usize,
        what: &'static str,
        mut visit: impl FnMut(Span<'_>, Range<usize>),
    ) -> Result<(), DmaFault> {
        let mut done = 0;
        while done < len {
            // No region reaches the top of the address space, so this fails before it can wrap.
            let address = iova + done as u64;
            let found = self.search(address, transfer).and_then(|region| {
                let part = (region.end() - address).min((len - done) as u64) as usize;
                Some((region.place(address, part)?, part))
            });
            let Some((span, part)) = found else {
                let problem = match transfer {
                    Transfer::Read => "is not mapped",
                    Transfer::Write => "is not mapped for writing",
                };
                return Err(self.fault(iova, len, what, problem));
            };
            visit(span, done..done + part);
            done += part;
        }
        Ok(())
    }

    #[inline(always)]
    fn hinted(&self, iova: u64, len: usize) -> Option<Span<'_>> {
        self.hints[hint_of(iova)].as_ref()?.place(iova, len)
    }

    /// The first region that ends after `iova`, if it allows `transfer`. It becomes the hint.
    #[cold]
    fn search(&mut self, iova: u64, transfer: Transfer) -> Option<&Region> {
        let index = self.regions.partition_point(|region| region.end() <= iova);
        let region = self.regions.get(index)?;
        let may_hint = self.tap.is_none() && region.is_writable;
        self.hints[hint_of(iova)] = may_hint.then(|| region.clone());
        (region.is_writable || transfer == Transfer::Read).then_some(region)
    }

    #[cold]
    fn fault(&mut self, iova: u64, len: usize, what: &str, problem: &str) -> DmaFault {
        let message = format!("{what} ({len} bytes at {iova:#x}) {problem}");
        self.violations.record(ViolationKind::Dma, message);
        DmaFault
    }
}

#[inline]
fn hint_of(iova: u64) -> usize {
    (iova >> HINT_SHIFT) as usize % HINTS
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_read_only_mapping_is_read_and_never_written() {
        const IOVA: u64 = 1 << 32;
        let (mut memory, mapping) = (Memory::default(), Mapping::anonymous(4096).unwrap());
        mapping.store_u64(0, 7);
        memory.map_as(IOVA, Arc::new(mapping), false);
        assert_eq!(memory.read_obj(IOVA, "a test"), Ok(7u8));
        assert_eq!(memory.write(IOVA, &[1], "a test"), Err(DmaFault));
        assert_eq!(memory.publish(IOVA, &[1; 8], 0, "a test"), Err(DmaFault));
        assert_eq!(memory.read_obj(IOVA, "a test"), Ok(7u8));
    }
}
