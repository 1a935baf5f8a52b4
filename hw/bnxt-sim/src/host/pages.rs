//! Page lists, walked and checked once, when a command hands them over.

use bnxt_hsi::layout::U64;
use bnxt_hsi::wqe::page_entry::{ADDRESS_MASK, LAST, NEXT_TO_LAST, VALID};

use super::{DmaFault, Memory};
use crate::profile;
use crate::violation::ViolationKind;

const ENTRY_SIZE: u64 = size_of::<u64>() as u64;
/// A table is one 4 KiB page, whatever the size of the pages that it lists.
const ENTRIES_PER_TABLE: u64 = 512;
const PAGE_SHIFTS: std::ops::RangeInclusive<u8> = 12..=40;
/// A level 2 directory may be many pages long: enough for the largest region, unaligned.
const MAX_PAGES: u64 = (profile::MAX_MR_SIZE >> *PAGE_SHIFTS.start()) + 1;
/// The shift of a list that is one contiguous range.
const CONTIGUOUS: u8 = 63;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PageListKind {
    /// A queue: its last two pages are marked, and all its pages are mapped.
    Ring,
    /// A memory region or context table: no page is marked.
    Plain,
}

#[derive(Clone, Debug)]
pub(crate) struct PageList {
    pages: Box<[u64]>,
    shift: u8,
    len: u64,
    /// The first page, and how many bytes follow it without a gap; on hugepages, all.
    head: (u64, u64),
}

impl PageList {
    fn new(pages: Box<[u64]>, shift: u8, len: u64) -> Self {
        let adjacent = pages
            .windows(2)
            .take_while(|pair| pair[0].wrapping_add(1 << shift) == pair[1]);
        let run = len.min((adjacent.count() as u64 + 1) << shift);
        Self {
            head: (pages.first().copied().unwrap_or(0), run),
            pages,
            shift,
            len,
        }
    }

    /// `len` bytes from `iova` on, unchecked.
    pub fn contiguous(iova: u64, len: u64) -> Self {
        Self::new(Box::new([iova]), CONTIGUOUS, len.min(1 << CONTIGUOUS))
    }

    /// The IOVA of `len` bytes at `offset`, if they lie before the first gap.
    #[inline(always)]
    fn in_head(&self, offset: u64, len: usize) -> Option<u64> {
        let (first, run) = self.head;
        (offset < run && len as u64 <= run - offset).then(|| first.wrapping_add(offset))
    }

    /// The IOVA of the byte at `offset`, and how many bytes are contiguous from there.
    #[inline]
    pub fn locate(&self, offset: u64) -> Option<(u64, u64)> {
        let left = self.len.checked_sub(offset).filter(|left| *left != 0)?;
        let page = self.pages.get((offset >> self.shift) as usize)?;
        let within = offset & ((1 << self.shift) - 1);
        Some((
            page.wrapping_add(within),
            left.min((1 << self.shift) - within),
        ))
    }
}

/// A page list as a command describes it.
struct Walk {
    base: u64,
    level: u8,
    page_size: u64,
    what: &'static str,
}

impl Walk {
    #[cold]
    fn refuse(&self, memory: &mut Memory, problem: String) -> DmaFault {
        let Self {
            what, level, base, ..
        } = self;
        let message = format!("the level {level} page list of {what}, at {base:#x}, {problem}");
        memory.violations.record(ViolationKind::PageList, message);
        DmaFault
    }

    fn valid_entry(&self, memory: &mut Memory, table: u64, index: u64) -> Result<u64, DmaFault> {
        let address = table.wrapping_add(index * ENTRY_SIZE);
        let entry = memory.read_obj::<U64>(address, self.what)?.get();
        if entry & VALID == 0 {
            let problem = format!("has {entry:#x}, not marked valid, as entry {index} of a table");
            return Err(self.refuse(memory, problem));
        }
        Ok(entry)
    }

    /// The address of the table that lists `page`.
    fn table(&self, memory: &mut Memory, page: u64) -> Result<u64, DmaFault> {
        match self.level {
            1 if page < ENTRIES_PER_TABLE => Ok(self.base),
            2 if page < MAX_PAGES => {
                Ok(self.valid_entry(memory, self.base, page / ENTRIES_PER_TABLE)? & ADDRESS_MASK)
            }
            _ => Err(self.refuse(memory, format!("cannot hold {} pages", page + 1))),
        }
    }

    /// The entries of `count` pages; for a ring, also those that follow up to the last.
    fn entries(
        &self,
        memory: &mut Memory,
        count: u64,
        kind: PageListKind,
    ) -> Result<Vec<u64>, DmaFault> {
        let mut entries: Vec<u64> = Vec::new();
        let is_open = |entries: &[u64]| entries.last().is_some_and(|entry| entry & LAST == 0);
        let mut table = self.base;
        while (entries.len() as u64) < count || kind == PageListKind::Ring && is_open(&entries) {
            let page = entries.len() as u64;
            if page.is_multiple_of(ENTRIES_PER_TABLE) {
                table = self.table(memory, page)?;
            }
            entries.push(self.valid_entry(memory, table, page % ENTRIES_PER_TABLE)?);
        }
        for (index, entry) in entries.iter().enumerate() {
            let marks = match (kind, entries.len() - index) {
                (PageListKind::Ring, 1) => LAST,
                (PageListKind::Ring, 2) => NEXT_TO_LAST,
                _ => 0,
            };
            if entry % self.page_size != VALID | marks {
                let problem = format!(
                    "has {entry:#x} for page {index} of {}; expected a multiple of {:#x} plus {:#x}",
                    entries.len(),
                    self.page_size,
                    VALID | marks
                );
                return Err(self.refuse(memory, problem));
            }
        }
        Ok(entries)
    }
}

impl Memory {
    /// Walks the list at `base`, of pages of `1 << page_shift` bytes, that is to hold `len` bytes.
    pub fn page_list(
        &mut self,
        base: u64,
        level: u8,
        page_shift: u8,
        len: u64,
        kind: PageListKind,
        what: &'static str,
    ) -> Result<PageList, DmaFault> {
        let page_size = 1u64.wrapping_shl(page_shift.into());
        let walk = Walk {
            base,
            level,
            page_size,
            what,
        };
        if !PAGE_SHIFTS.contains(&page_shift) {
            return Err(walk.refuse(self, format!("has pages of 2^{page_shift} bytes")));
        }
        let count = len.div_ceil(page_size);
        let pages = match level {
            0 if count <= 1 && base.is_multiple_of(page_size) => vec![base],
            0 => {
                let problem = format!("is not one aligned {page_size}-byte page for {len} bytes");
                return Err(walk.refuse(self, problem));
            }
            _ if !base.is_multiple_of(ENTRY_SIZE) => {
                return Err(walk.refuse(self, "is misaligned".to_owned()));
            }
            _ => walk
                .entries(self, count, kind)?
                .iter()
                .map(|page| page & ADDRESS_MASK)
                .collect(),
        };
        let list = PageList::new(pages.into(), page_shift, len);
        if kind == PageListKind::Ring {
            self.probe_paged(&list, what)?;
        }
        Ok(list)
    }

    /// Checks that every byte of a list is mapped.
    pub fn probe_paged(&mut self, list: &PageList, what: &'static str) -> Result<(), DmaFault> {
        self.each_run(list, 0, list.len as usize, what, |memory, iova, _, len| {
            memory.probe(iova, len, what)
        })
    }

    #[inline(always)]
    pub fn read_paged(
        &mut self,
        list: &PageList,
        offset: u64,
        into: &mut [u8],
        what: &'static str,
    ) -> Result<(), DmaFault> {
        if let Some(iova) = list.in_head(offset, into.len()) {
            return self.read(iova, into, what);
        }
        self.each_run(
            list,
            offset,
            into.len(),
            what,
            |memory, iova, start, len| memory.read(iova, &mut into[start..start + len], what),
        )
    }

    #[inline(always)]
    pub fn write_paged(
        &mut self,
        list: &PageList,
        offset: u64,
        bytes: &[u8],
        what: &'static str,
    ) -> Result<(), DmaFault> {
        if let Some(iova) = list.in_head(offset, bytes.len()) {
            return self.write(iova, bytes, what);
        }
        self.each_run(
            list,
            offset,
            bytes.len(),
            what,
            |memory, iova, start, len| memory.write(iova, &bytes[start..start + len], what),
        )
    }

    /// As [`Self::publish`]. The entry must not cross a page.
    #[inline(always)]
    pub fn publish_paged(
        &mut self,
        list: &PageList,
        offset: u64,
        entry: &[u8],
        valid_byte: usize,
        what: &'static str,
    ) -> Result<(), DmaFault> {
        let iova = match list.in_head(offset, entry.len()) {
            Some(iova) => iova,
            None => match list.locate(offset) {
                Some((iova, run)) if run >= entry.len() as u64 => iova,
                _ => return Err(self.beyond(list, offset, what)),
            },
        };
        self.publish(iova, entry, valid_byte, what)
    }

    /// Calls `run` with the IOVA, the offset in the range and the length of each contiguous part.
    #[inline(never)]
    fn each_run(
        &mut self,
        list: &PageList,
        offset: u64,
        len: usize,
        what: &'static str,
        mut run: impl FnMut(&mut Self, u64, usize, usize) -> Result<(), DmaFault>,
    ) -> Result<(), DmaFault> {
        let mut done = 0;
        while done < len {
            let at = offset.saturating_add(done as u64);
            let Some((iova, contiguous)) = list.locate(at) else {
                return Err(self.beyond(list, at, what));
            };
            let part = contiguous.min((len - done) as u64) as usize;
            run(self, iova, done, part)?;
            done += part;
        }
        Ok(())
    }

    #[cold]
    fn beyond(&mut self, list: &PageList, offset: u64, what: &str) -> DmaFault {
        let message = format!(
            "{what} at offset {offset} is outside its {} bytes",
            list.len
        );
        self.violations.record(ViolationKind::PageList, message);
        DmaFault
    }
}
