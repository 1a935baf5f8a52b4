//! Registered memory, ours and the peer's.

use std::cell::Cell;
use std::fmt;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicU64, Ordering};

use bnxt_diag::{Listing, RegionResource};
use bnxt_dma::{DmaBuf, DmaSpace, ForeignBuf, Unpinned};
use bnxt_driver::queues::{self, Sge};
use bnxt_driver::{Failure, MemoryKey, MrSpec, RemoteAccess};
use bnxt_fabric::{ControlHandle, Services};

use super::Access;
use crate::{Core, Error, ErrorKind, Result};

/// The longest message of InfiniBand.
pub(super) const MAX_MESSAGE: usize = 1 << 31;
const WORD: usize = size_of::<u64>();

/// Memory that the card, and peers with the right, can reach.
///
/// It is copied into and out of, never lent, because they may write to it at any time. A copy that
/// overlaps such a write may hold some old bytes and some new.
///
/// Any queue pair of the same [`Nic`](crate::Nic) can use it. Dropping it blocks until the card has
/// forgotten it; work that still names it then fails.
pub struct Region {
    /// None once it is deregistered.
    memory: Option<Memory>,
    size: usize,
    key: MemoryKey,
    /// What work requests call its first byte.
    address: u64,
    control: ControlHandle,
    _listing: Listing,
    not_sync: PhantomData<Cell<()>>,
}

enum Memory {
    Driver(DmaBuf),
    Application(ForeignBuf),
}

impl Core {
    /// Allocates and registers `len` bytes of zeros, which peers may use as `access` says.
    pub fn register(&self, len: usize, access: Access) -> Result<Region> {
        let (dma, limit) = self.control.with_services(|services| {
            (
                services.device.dma().clone(),
                services.device.limits().mr_size,
            )
        })?;
        if !(1..=limit).contains(&(len as u64)) {
            return Err(Error::invalid(format!(
                "registering memory: the size is {len}. Choose one from 1 to {limit}"
            )));
        }
        // This may take seconds, in which the control thread must answer peers.
        let memory = dma.alloc_apart(len, "a memory region")?;
        let (memory, key, address) = self
            .control
            .with_services(|services| register(services, memory, access))??;
        let memory = Memory::Driver(memory);
        Ok(Region::new(
            &self.control,
            memory,
            len,
            key,
            address,
            access.for_driver(),
        ))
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
    memory: DmaBuf,
    access: Access,
) -> Result<(DmaBuf, MemoryKey, u64)> {
    let (iova, len) = (memory.iova(), memory.len());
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
            Err(explain(error))
        }
    }
}

fn explain(error: bnxt_driver::Error) -> Error {
    let bnxt_driver::Error::Exhausted { step, limit, .. } = error else {
        return error.into();
    };
    let message = format!(
        "{step}: all {limit} memory regions are in use. Drop some, or raise `NicBuilder::regions`"
    );
    Error::new(ErrorKind::Exhausted, message).blaming("regions")
}

impl Region {
    fn new(
        control: &ControlHandle,
        memory: Memory,
        size: usize,
        key: MemoryKey,
        address: u64,
        access: RemoteAccess,
    ) -> Self {
        let resource = RegionResource {
            size: size as u64,
            remote_read: access.read,
            remote_write: access.write,
            remote_atomic: access.atomic,
        };
        Self {
            memory: Some(memory),
            size,
            key,
            address,
            control: control.clone(),
            _listing: control.hub().inventory.list_region(resource),
            not_sync: PhantomData,
        }
    }

    /// Registers memory of the application's. A failure gives it back.
    pub(super) fn of_foreign(
        control: &ControlHandle,
        memory: ForeignBuf,
        access: Access,
    ) -> Result<Self, (Error, Unpinned)> {
        let (pinned, access) = (memory.pinned(), access.for_driver());
        let (size, address) = (pinned.size(), unique_address(pinned.iova(), pinned.size()));
        let registered = control.with_services(|services| {
            (services.device).register_pinned(services.pd, pinned, address, access)
        });
        match registered {
            Ok(Ok(key)) => Ok(Self::new(
                control,
                Memory::Application(memory),
                size,
                key,
                address,
                access,
            )),
            Ok(Err(error)) => {
                let memory = memory.unpin(error.frees_memory());
                Err((explain(error), memory))
            }
            Err(closed) => Err((closed.into(), memory.unpin(true))),
        }
    }

    /// Ends its use, and returns its memory if that is the application's.
    pub(super) fn deregister(&mut self) -> Option<Unpinned> {
        let (memory, key) = (self.memory.take()?, self.key);
        let deregistered = self.control.with_services(|services| {
            services.hub.record_mr("mr", key.0, key.0, self.size as u64);
            services.device.deregister_mr(key).map_err(|error| {
                tracing::warn!("{error}; the region's addresses stay out of use");
                // Its pages are about to be unmapped, and a card that still used them would fault.
                if matches!(memory, Memory::Application(_)) {
                    services.device.give_up(Failure::Irrevocable);
                }
            })
        });
        // On a closed device the driver's memory goes with the rest.
        let is_forgotten = matches!(deregistered, Ok(Ok(())));
        match memory {
            Memory::Application(memory) => return Some(memory.unpin(is_forgotten)),
            Memory::Driver(memory) if is_forgotten => memory.release(),
            Memory::Driver(_) => {}
        }
        None
    }

    /// Its size in bytes.
    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    /// What a peer needs in order to reach its first byte.
    pub fn remote(&self) -> Remote {
        Remote::new(self.address, self.key.0)
    }

    /// The `len` bytes at `offset`, for a work request.
    #[inline]
    pub fn slice(&self, offset: usize, len: usize) -> Result<Slice<'_>> {
        self.check_range(offset, len)?;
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
        match self.checked(offset, bytes.len())? {
            Memory::Driver(memory) => memory.copy_out(offset, bytes),
            Memory::Application(memory) => memory.copy_out(offset, bytes),
        }
        Ok(())
    }

    /// Copies `bytes` to `offset`.
    #[inline]
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        match self.checked(offset, bytes.len())? {
            Memory::Driver(memory) => memory.copy_in(offset, bytes),
            Memory::Application(memory) => writable(memory)?.copy_in(offset, bytes),
        }
        Ok(())
    }

    /// Reads the little-endian word at `offset`, on a multiple of 8 in memory, in one access and
    /// before any later read. Use it to wait for a flag that a peer writes.
    #[inline]
    pub fn load(&self, offset: usize) -> Result<u64> {
        Ok(match self.checked_word(offset)? {
            Memory::Driver(memory) => memory.load_u64(offset),
            Memory::Application(memory) => memory.load_u64(offset),
        })
    }

    /// Writes the little-endian word at `offset`, on a multiple of 8 in memory, in one access and
    /// after every earlier write.
    #[inline]
    pub fn store(&self, offset: usize, value: u64) -> Result<()> {
        match self.checked_word(offset)? {
            Memory::Driver(memory) => memory.store_u64(offset, value),
            Memory::Application(memory) => writable(memory)?.store_u64(offset, value),
        }
        Ok(())
    }

    #[inline]
    fn check_range(&self, offset: usize, len: usize) -> Result<()> {
        #[cold]
        fn outside(offset: usize, len: usize, size: usize) -> Error {
            Error::invalid(format!(
                "{len} bytes at offset {offset} lie outside a region of {size} bytes"
            ))
        }
        let size = self.size();
        if offset <= size && len <= size - offset {
            Ok(())
        } else {
            Err(outside(offset, len, size))
        }
    }

    #[inline]
    fn checked(&self, offset: usize, len: usize) -> Result<&Memory> {
        self.check_range(offset, len)?;
        Ok(self.memory.as_ref().expect("it is still registered"))
    }

    /// The region's address agrees with its memory's in the low bits.
    #[inline]
    fn checked_word(&self, offset: usize) -> Result<&Memory> {
        if !(self.address as usize)
            .wrapping_add(offset)
            .is_multiple_of(WORD)
        {
            return Err(Error::invalid(
                "the offset of a word in a region must be a multiple of 8, counted from an aligned \
                 address",
            ));
        }
        self.checked(offset, WORD)
    }
}

fn writable(memory: &ForeignBuf) -> Result<&ForeignBuf> {
    const SHARED: &str = "writing to a region: its memory is shared, and so read-only. Hand memory \
                          that changes over with `register_owned`";
    (memory.is_writable().then_some(memory)).ok_or_else(|| Error::invalid(SHARED))
}

impl Drop for Region {
    fn drop(&mut self) {
        self.deregister();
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
