//! Page lists: how the card finds memory that is longer than a page.

use bnxt_dma::{DmaBuf, DmaSpace, Error, PAGE_SIZE};
use bnxt_hsi::wqe::page_entry::{LAST, NEXT_TO_LAST, VALID};

const ENTRY_SIZE: usize = size_of::<u64>();
const ENTRIES_PER_PAGE: usize = PAGE_SIZE / ENTRY_SIZE;

/// What firmware is told about a page list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RingAddress {
    /// The data itself at level 0, its page table at level 1, a directory of those at level 2.
    pub iova: u64,
    /// 0, 1 or 2.
    pub level: u8,
    /// The logarithm of the size of the data's pages.
    pub page_shift: u32,
}

/// What the listed pages hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PageUse {
    /// A ring, whose last two pages are marked.
    Ring,
    /// Anything else.
    Plain,
}

/// The tables that describe one contiguous range to the card.
#[derive(Debug)]
pub struct PageList {
    address: RingAddress,
    /// The page tables, then at level 2 their directory.
    tables: Option<DmaBuf>,
}

impl PageList {
    /// Lists the pages of `1 << page_shift` bytes that `len` bytes at `iova` touch, at the lowest
    /// level from `min_level` on that holds them.
    pub fn build(
        dma: &DmaSpace,
        iova: u64,
        len: usize,
        page_shift: u32,
        usage: PageUse,
        min_level: u8,
    ) -> Result<Self, Error> {
        let first_page = iova >> page_shift;
        let last_page = (iova + len.saturating_sub(1) as u64) >> page_shift;
        let pages = (last_page - first_page) as usize + 1;
        let level = min_level.max(match pages {
            1 => 0,
            ..=ENTRIES_PER_PAGE => 1,
            _ => 2,
        });
        let mut address = RingAddress {
            iova: first_page << page_shift,
            level,
            page_shift,
        };
        if level == 0 {
            return Ok(Self {
                address,
                tables: None,
            });
        }

        let table_pages = pages.div_ceil(ENTRIES_PER_PAGE);
        let directory_entries = if level == 2 { table_pages } else { 0 };
        let directory = table_pages * PAGE_SIZE;
        let tables = dma.alloc(directory + directory_entries * ENTRY_SIZE, "a page list")?;
        for page in 0..pages {
            let mark = match (usage, pages - page) {
                (PageUse::Ring, 1) => LAST,
                (PageUse::Ring, 2) => NEXT_TO_LAST,
                _ => 0,
            };
            let entry = (first_page + page as u64) << page_shift | mark | VALID;
            tables.store_u64(page * ENTRY_SIZE, entry);
        }
        for table in 0..directory_entries {
            let entry = (tables.iova() + (table * PAGE_SIZE) as u64) | VALID;
            tables.store_u64(directory + table * ENTRY_SIZE, entry);
        }
        address.iova = tables.iova() + if level == 2 { directory as u64 } else { 0 };
        Ok(Self {
            address,
            tables: Some(tables),
        })
    }

    /// What to tell firmware.
    pub fn address(&self) -> RingAddress {
        self.address
    }

    #[cfg(test)]
    pub(super) fn tables(&self) -> &DmaBuf {
        self.tables.as_ref().unwrap()
    }

    /// Lets the tables' memory be used again, once the card has forgotten them.
    pub fn release(self) {
        if let Some(tables) = self.tables {
            tables.release();
        }
    }
}
