//! Registered memory, ours and the peer's.

use std::cell::Cell;
use std::fmt;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicU64, Ordering};

use bnxt_dma::{DmaBuf, DmaSpace};
use bnxt_driver::queues::{self, Sge};
use bnxt_driver::{MemoryKey, MrSpec};
use bnxt_fabric::{ControlHandle, Services};

use super::Access;
use crate::{Core, Error, Result};

/// The longest message of InfiniBand.
const MAX_MESSAGE: usize = 1 << 31;
const WORD: usize = size_of::<u64>();

/// Memory that the card, and peers with the right, can reach.
///
/// It is copied into and out of, never lent, because they may write to it at any time. A copy that
/// overlaps such a write may hold some old bytes and some new.
///
/// Any queue pair of the same [`Nic`](crate::Nic) can use it. Dropping it blocks until the card has
/// forgotten it; work that still names it then fails.
pub struct Region {
    /// None only during the drop.
    memory: Option<DmaBuf>,
    key: MemoryKey,
    /// What work requests call its first byte.
    address: u64,
    control: ControlHandle,
    not_sync: PhantomData<Cell<()>>,
}

impl Core {
    /// Allocates and registers `len` bytes of zeros, which peers may use as `access` says.
    pub fn register(&self, len: usize, access: Access) -> Result<Region> {
        let (memory, key, address) = self
            .control
            .with_services(|services| register(services, len, access))??;
        Ok(Region {
            memory: Some(memory),
            key,
            address,
            control: self.control.clone(),
            not_sync: PhantomData,
        })
    }
}

/// An address for `len` bytes at `iova` that no other region of this process has or had.
///
/// Keys and IOVAs repeat, between NICs and over time. With these addresses the card refuses work
/// that names a region which is gone or is another NIC's, rather than doing it on the wrong one.
fn unique_address(iova: u64, len: usize) -> u64 {
    /// The place in a hugepage must stay, so that the region can be listed in those.
    const UNIT: u64 = DmaSpace::MAX_ALIGN as u64;
    static NEXT: AtomicU64 = AtomicU64::new(UNIT);
    let offset = iova % UNIT;
    let span = (offset + len as u64).next_multiple_of(UNIT);
    NEXT.fetch_add(span, Ordering::Relaxed) + offset
}

fn register(
    services: &mut Services,
    len: usize,
    access: Access,
) -> Result<(DmaBuf, MemoryKey, u64)> {
    let limit = services.device.limits().mr_size;
    if !(1..=limit).contains(&(len as u64)) {
        return Err(Error::invalid(format!(
            "registering memory: the size is {len}. Choose one from 1 to {limit}"
        )));
    }
    let memory = services.device.dma().alloc_apart(len, "a memory region")?;
    let iova = memory.iova();
    let spec = MrSpec {
        pd: services.pd,
        iova,
        len: len as u64,
        address: unique_address(iova, len),
        access: access.for_driver(),
    };
    match services.device.register_mr(&spec) {
        Ok(key) => Ok((memory, key, spec.address)),
        Err(error) => {
            if error.frees_memory() {
                memory.release();
            }
            Err(error.into())
        }
    }
}

impl Region {
    #[inline]
    fn memory(&self) -> &DmaBuf {
        self.memory
            .as_ref()
            .expect("only the drop takes the memory")
    }

    /// Its size in bytes.
    #[inline]
    pub fn size(&self) -> usize {
        self.memory().len()
    }

    /// What a peer needs in order to reach its first byte.
    pub fn remote(&self) -> Remote {
        Remote::new(self.address, self.key.0)
    }

    /// The `len` bytes at `offset`, for a work request.
    #[inline]
    pub fn slice(&self, offset: usize, len: usize) -> Result<Slice<'_>> {
        self.checked(offset, len)?;
        if len > MAX_MESSAGE {
            return Err(Error::invalid(
                "a message cannot be longer than 2 GiB. Split it",
            ));
        }
        let segment = Sge {
            address: self.address + offset as u64,
            len: len as u32,
            key: self.key.0,
        };
        Ok(Slice {
            segment,
            region: PhantomData,
        })
    }

    /// Copies the bytes at `offset` into `bytes`.
    #[inline]
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.checked(offset, bytes.len())?.copy_out(offset, bytes);
        Ok(())
    }

    /// Copies `bytes` to `offset`.
    #[inline]
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.checked(offset, bytes.len())?.copy_in(offset, bytes);
        Ok(())
    }

    /// Reads the little-endian word at `offset`, a multiple of 8, in one access and before any
    /// later read. Use it to wait for a flag that a peer writes.
    #[inline]
    pub fn load(&self, offset: usize) -> Result<u64> {
        Ok(self.checked_word(offset)?.load_u64(offset))
    }

    /// Writes the little-endian word at `offset`, a multiple of 8, in one access and after every
    /// earlier write.
    #[inline]
    pub fn store(&self, offset: usize, value: u64) -> Result<()> {
        self.checked_word(offset)?.store_u64(offset, value);
        Ok(())
    }

    #[inline]
    fn checked(&self, offset: usize, len: usize) -> Result<&DmaBuf> {
        #[cold]
        fn outside(offset: usize, len: usize, size: usize) -> Error {
            Error::invalid(format!(
                "{len} bytes at offset {offset} lie outside a region of {size} bytes"
            ))
        }
        let size = self.size();
        if offset <= size && len <= size - offset {
            Ok(self.memory())
        } else {
            Err(outside(offset, len, size))
        }
    }

    #[inline]
    fn checked_word(&self, offset: usize) -> Result<&DmaBuf> {
        if !offset.is_multiple_of(WORD) {
            return Err(Error::invalid(
                "the offset of a word in a region must be a multiple of 8",
            ));
        }
        self.checked(offset, WORD)
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        let (Some(memory), key) = (self.memory.take(), self.key) else {
            return;
        };
        // On a closed device the memory goes with the rest.
        let _ = self.control.with_services(|services| {
            services
                .hub
                .record_mr("mr", key.0, key.0, memory.len() as u64);
            match services.device.deregister_mr(key) {
                Ok(()) => memory.release(),
                Err(error) => tracing::warn!("{error}; the region's memory stays out of use"),
            }
        });
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Region({} bytes, key {:#x})", self.size(), self.key.0)
    }
}

/// Part of a [`Region`], named for a work request. It gives no access to the bytes.
#[derive(Clone, Copy, Debug)]
pub struct Slice<'region> {
    pub(super) segment: Sge,
    region: PhantomData<&'region Region>,
}

/// A place in a peer's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Remote {
    /// The address, as the peer registered it.
    pub address: u64,
    /// The remote key of its region.
    pub key: u32,
}

impl Remote {
    /// The place that a peer has described.
    #[inline]
    pub fn new(address: u64, key: u32) -> Self {
        Self { address, key }
    }

    /// The place `bytes` further on. The peer's card checks that it is inside the region.
    #[inline]
    #[must_use]
    pub fn offset(self, bytes: u64) -> Self {
        Self::new(self.address.wrapping_add(bytes), self.key)
    }

    #[inline]
    pub(super) fn for_driver(self) -> queues::Remote {
        queues::Remote {
            address: self.address,
            key: self.key,
        }
    }
}
