//! One device's address space: large regions, mapped whole and cut into buffers, and pinned ranges.

use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{fmt, io};

use crate::extents::Extents;
use crate::iovas::Iovas;
use crate::{DmaBuf, Error, HostPages, HugepageSupply, Iommu, Mapping, PAGE_SIZE};

/// The usual hugepage, and the least size and alignment of a region.
pub(crate) const SMALL_HUGEPAGE: usize = 2 << 20;
/// For hosts that reserve only these.
pub(crate) const LARGE_HUGEPAGE: usize = 1 << 30;

/// What kind of memory a space takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backing {
    /// Hugepages, and nothing else.
    Huge {
        /// The device's NUMA node, where the platform names one.
        node: Option<u32>,
    },
    /// Ordinary pages, for a device in this process.
    Ordinary,
}

/// Tells spaces apart: an address means nothing to another space's device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SpaceId(u32);

/// One device's address space. Dropping the last clone unmaps everything.
#[derive(Clone)]
pub struct DmaSpace(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    id: SpaceId,
    iommu: Arc<dyn Iommu>,
    backing: Backing,
    /// Held while a region is added, as two threads that each added one might lack the hugepages.
    growth: Mutex<()>,
    /// These two are never held while the IOMMU maps or unmaps, which can take seconds.
    regions: Mutex<Vec<Region>>,
    iovas: Mutex<Iovas>,
}

struct Region {
    memory: Arc<Mapping>,
    iova: u64,
    extents: Extents,
}

impl DmaSpace {
    /// The largest alignment that [`alloc_aligned`](Self::alloc_aligned) gives.
    pub const MAX_ALIGN: usize = SMALL_HUGEPAGE;

    /// An empty space behind `iommu`.
    pub fn new(iommu: Arc<dyn Iommu>, backing: Backing) -> Self {
        static NEXT_ID: AtomicU32 = AtomicU32::new(0);
        let id = SpaceId(NEXT_ID.fetch_add(1, Ordering::Relaxed));
        Self(Arc::new(Shared {
            id,
            iommu,
            backing,
            growth: Mutex::default(),
            regions: Mutex::default(),
            iovas: Mutex::default(),
        }))
    }

    /// This space's identity.
    pub fn id(&self) -> SpaceId {
        self.0.id
    }

    /// How many bytes it has allocated and mapped, and so locked in memory.
    pub fn mapped(&self) -> usize {
        self.0
            .regions()
            .iter()
            .map(|region| region.memory.len())
            .sum()
    }

    /// Maps `len` bytes for later allocations, so that a shortage is reported with its whole size.
    pub fn reserve(&self, len: usize, purpose: &'static str) -> Result<(), Error> {
        self.0.find_or_grow(len, purpose, |region| {
            (region.extents.fresh_len() >= len).then_some(())
        })
    }

    /// A zeroed buffer, contiguous for the device and aligned to [`PAGE_SIZE`].
    pub fn alloc(&self, len: usize, purpose: &'static str) -> Result<DmaBuf, Error> {
        self.alloc_aligned(len, PAGE_SIZE, purpose)
    }

    /// As [`alloc`](Self::alloc), but a large buffer shares no hugepage, so that nothing keeps its
    /// memory from going back to the system when it is released.
    pub fn alloc_apart(&self, len: usize, purpose: &'static str) -> Result<DmaBuf, Error> {
        let Some(whole) = len
            .checked_next_multiple_of(SMALL_HUGEPAGE)
            .filter(|_| len > SMALL_HUGEPAGE)
        else {
            return self.alloc(len, purpose);
        };
        let buffer = self.alloc_aligned(whole, SMALL_HUGEPAGE, purpose)?;
        Ok(DmaBuf { len, ..buffer })
    }

    /// As [`alloc`](Self::alloc), with an IOVA aligned to a power of two up to [`Self::MAX_ALIGN`].
    pub fn alloc_aligned(
        &self,
        len: usize,
        align: usize,
        purpose: &'static str,
    ) -> Result<DmaBuf, Error> {
        assert!(align.is_power_of_two() && align <= Self::MAX_ALIGN);
        let align = align.max(PAGE_SIZE);
        let reused = self.0.regions().iter_mut().find_map(|region| {
            let offset = region.extents.take_returned(whole_pages(len), align)?;
            Some(self.buffer(region, offset, len))
        });
        match reused {
            Some(buffer) => {
                buffer.fill(0, len, 0);
                Ok(buffer)
            }
            None => self.alloc_fresh(len, align, purpose),
        }
    }

    /// Memory that the device has never been told about, so that it may be lent as slices.
    pub(crate) fn alloc_fresh(
        &self,
        len: usize,
        align: usize,
        purpose: &'static str,
    ) -> Result<DmaBuf, Error> {
        self.0.find_or_grow(whole_pages(len), purpose, |region| {
            let offset = region.extents.take_fresh(whole_pages(len), align)?;
            Some(self.buffer(region, offset, len))
        })
    }

    fn buffer(&self, region: &Region, offset: usize, len: usize) -> DmaBuf {
        DmaBuf {
            memory: Arc::clone(&region.memory),
            space: Arc::downgrade(&self.0),
            offset,
            len,
            taken: whole_pages(len),
            iova: region.iova + offset as u64,
        }
    }
}

impl fmt::Debug for DmaSpace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DmaSpace({:?}, {:?})", self.0.id, self.0.backing)
    }
}

/// Saturates, so that an absurd size fails in the allocator with a message.
fn whole_pages(len: usize) -> usize {
    len.max(1)
        .checked_next_multiple_of(PAGE_SIZE)
        .unwrap_or(usize::MAX)
}

impl Shared {
    fn regions(&self) -> MutexGuard<'_, Vec<Region>> {
        self.regions.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn iovas(&self) -> MutexGuard<'_, Iovas> {
        self.iovas.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Frees a buffer, and its region if that is then unused. One small region is kept, so that an
    /// object which comes and goes does not map and unmap each time.
    pub(crate) fn give_back(&self, buffer: &DmaBuf) {
        let mut regions = self.regions();
        let is_home = |region: &Region| Arc::ptr_eq(&region.memory, &buffer.memory);
        let Some(home) = regions.iter().position(is_home) else {
            return;
        };
        let end = buffer.offset + buffer.taken;
        regions[home].extents.give_back(buffer.offset, end);
        let unused = regions.iter().filter(|region| region.extents.is_unused());
        let is_the_spare = regions[home].memory.len() == SMALL_HUGEPAGE && unused.count() == 1;
        if regions[home].extents.is_unused() && !is_the_spare {
            let region = regions.remove(home);
            drop(regions);
            // If the mapping stays, so does its pin, and the pages are not used again.
            let _ = self.unpin(region.iova, region.memory.len(), true);
        }
    }

    /// Maps `pages`, and returns their IOVA.
    pub(crate) fn pin(&self, pages: HostPages) -> Result<u64, Error> {
        let (address, len) = (pages.address(), pages.size());
        let iova = self.place(len, address % SMALL_HUGEPAGE, "the application's memory")?;
        self.iommu.pin(iova, pages).map_err(|reason| {
            self.iovas().give_back(iova);
            Error::Pin {
                address,
                len: len.into(),
                reason,
            }
        })?;
        Ok(iova)
    }

    /// IOVAs that stay mapped also stay taken.
    pub(crate) fn unpin(&self, iova: u64, len: usize, frees_iovas: bool) -> io::Result<()> {
        self.iommu.unmap(iova, len)?;
        if frees_iovas {
            self.iovas().give_back(iova);
        }
        Ok(())
    }

    /// What `take` gets from the first region that suits it, adding one of `len` bytes if none does.
    fn find_or_grow<T>(
        &self,
        len: usize,
        purpose: &'static str,
        take: impl Fn(&mut Region) -> Option<T>,
    ) -> Result<T, Error> {
        if let Some(found) = self.regions().iter_mut().find_map(&take) {
            return Ok(found);
        }
        let _growing = self.growth.lock().unwrap_or_else(PoisonError::into_inner);
        let mut added = None;
        loop {
            let mut regions = self.regions();
            regions.extend(added);
            if let Some(found) = regions.iter_mut().find_map(&take) {
                return Ok(found);
            }
            drop(regions);
            added = Some(self.map_region(len, purpose)?);
        }
    }

    fn map_region(&self, len: usize, purpose: &'static str) -> Result<Region, Error> {
        let len = len.checked_next_multiple_of(SMALL_HUGEPAGE).unwrap_or(len);
        // First, so that no size beyond the address space reaches the arithmetic below.
        self.find_room(&self.iovas(), len, 0, purpose)?;
        let memory = Arc::new(match self.backing {
            Backing::Huge { node } => hugepages(len, node, purpose)?,
            Backing::Ordinary => Mapping::anonymous(len).map_err(|reason| Error::Memory {
                purpose,
                needed: len.into(),
                reason,
            })?,
        });
        let len = memory.len();
        let iova = self.place(len, 0, purpose)?;
        self.iommu.map(iova, &memory).map_err(|reason| {
            self.iovas().give_back(iova);
            Error::Map {
                purpose,
                len: len.into(),
                iova,
                reason,
            }
        })?;
        Ok(Region {
            memory,
            iova,
            extents: Extents::new(len),
        })
    }

    /// Takes addresses for `len` bytes, from `phase` bytes into a hugepage on.
    fn place(&self, len: usize, phase: usize, purpose: &'static str) -> Result<u64, Error> {
        let mut iovas = self.iovas();
        let iova = self.find_room(&iovas, len, phase, purpose)?;
        iovas.take(iova, len);
        Ok(iova)
    }

    fn find_room(
        &self,
        iovas: &Iovas,
        len: usize,
        phase: usize,
        purpose: &'static str,
    ) -> Result<u64, Error> {
        let ranges = self.iommu.ranges();
        let found = iovas.find(&ranges, len as u64, SMALL_HUGEPAGE as u64, phase as u64);
        found.ok_or_else(|| Error::AddressSpace {
            purpose,
            len: len.into(),
            ranges: format!("{ranges:x?}"),
        })
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        for (iova, len) in self.iovas().taken() {
            // The device's DMA has ended, and closing it unmaps whatever is left.
            let _ = self.iommu.unmap(iova, len);
        }
    }
}

fn hugepages(len: usize, node: Option<u32>, purpose: &'static str) -> Result<Mapping, Error> {
    let of_size = |page: usize| Mapping::huge(len.next_multiple_of(page), page, node);
    of_size(SMALL_HUGEPAGE).or_else(|reason| {
        of_size(LARGE_HUGEPAGE).map_err(|_| Error::Hugepages {
            purpose,
            supply: HugepageSupply::measure(Path::new("/"), node, len.into()),
            reason,
        })
    })
}
