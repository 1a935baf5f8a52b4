//! Registering memory that the application already has, without a copy.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::Arc;

use bnxt_dma::{DmaSpace, ForeignBuf, Pool};

use super::region::MAX_MESSAGE;
use super::{Access, Region};
use crate::{Core, Error, Packet, Result};

/// Each packet takes some 70 bytes of the heap to keep track of.
const MAX_POOL_PACKETS: usize = 1 << 22;

impl Core {
    /// Registers `memory`, such as a `Vec<u8>` or a writable mapping, which peers may use as
    /// `access` says. It is copied into and out of like any [`Region`], until it is taken back.
    ///
    /// ```
    /// # fn main() -> pmd::Result<()> {
    /// # let nic = pmd::Nic::builder("sim:wire=owned", "192.0.2.1/24".parse()?).open()?;
    /// # let core = nic.ports()?.remove(0).start()?;
    /// let table = core.register_owned(vec![0; 1 << 20], pmd::verbs::Access::READ)?;
    /// table.write(8, b"value")?;
    /// assert_eq!(&table.into_inner()[8..13], b"value");
    /// # Ok(()) }
    /// ```
    pub fn register_owned<M>(
        &self,
        memory: M,
        access: Access,
    ) -> Result<OwnedRegion<M>, Unregistered<M>>
    where
        M: AsMut<[u8]> + Send + 'static,
    {
        let memory = self.take_over(memory)?;
        match Region::of_foreign(&self.control, memory, access) {
            Ok(region) => Ok(OwnedRegion {
                region,
                memory: PhantomData,
            }),
            Err((error, memory)) => Err(Unregistered {
                error,
                memory: memory.into_inner(),
            }),
        }
    }

    /// Registers `memory`, such as a mapped file, which the application goes on reading through
    /// its own `Arc`. Nothing can write to it: `access` is [`Access::READ`] or [`Access::NONE`],
    /// [`Region::write`] fails, and so does a receive or a read into it.
    pub fn register_shared<M>(&self, memory: Arc<M>, access: Access) -> Result<Region>
    where
        M: AsRef<[u8]> + Send + Sync + ?Sized + 'static,
    {
        if access | Access::READ != Access::READ {
            return Err(Error::invalid(
                "registering shared memory: peers can only read it. Give `Access::READ`, or hand \
                 the memory over with `register_owned`",
            ));
        }
        let memory = ForeignBuf::shared(&self.dma()?, memory)?;
        Region::of_foreign(&self.control, memory, access).map_err(|(error, _)| error)
    }

    /// Registers the `len` bytes at `start`, which peers may use as `access` says.
    ///
    /// # Safety
    ///
    /// The bytes must be initialised and writable. They must stay so until the region is dropped,
    /// or, if it is forgotten, until the [`Nic`](crate::Nic) is closed. Until then no reference may
    /// cover bytes that the region, a work request or a peer can write, but for one to an atomic.
    #[allow(unsafe_code)]
    pub unsafe fn register_raw(
        &self,
        start: *mut u8,
        len: usize,
        access: Access,
    ) -> Result<Region> {
        // SAFETY: the caller's promise.
        let memory = unsafe { ForeignBuf::raw(&self.dma()?, start, len) }?;
        Region::of_foreign(&self.control, memory, access).map_err(|(error, _)| error)
    }

    /// Cuts `memory` into up to 2²² packets of `capacity` bytes, from 1 byte to 2 GiB. Each goes with
    /// a read or a receive and comes back in its completion, to be parsed in place. No peer can name
    /// them.
    ///
    /// ```
    /// # fn main() -> pmd::Result<()> {
    /// # let nic = pmd::Nic::builder("sim:wire=pool", "192.0.2.1/24".parse()?).open()?;
    /// # let core = nic.ports()?.remove(0).start()?;
    /// let pool = core.register_pool(vec![0; 8 << 20], 1 << 20)?;
    /// let value = pool.alloc(300_000).unwrap(); // to post with `Request::read`
    /// assert_eq!((value.len(), pool.free()), (300_000, 7));
    /// # Ok(()) }
    /// ```
    pub fn register_pool<M>(
        &self,
        memory: M,
        capacity: usize,
    ) -> Result<OwnedPool<M>, Unregistered<M>>
    where
        M: AsMut<[u8]> + Send + 'static,
    {
        let memory = self.take_over(memory)?;
        let size = memory.pinned().size();
        let (least, most) = (size.div_ceil(MAX_POOL_PACKETS), size.min(MAX_MESSAGE));
        if !(least..=most).contains(&capacity) {
            return Err(Unregistered {
                error: Error::invalid(format!(
                    "registering a pool of {size} bytes: its packets' capacity is {capacity}. Choose \
                     one from {least} to {most}"
                )),
                memory: memory.unpin(true).into_inner(),
            });
        }
        Ok(OwnedPool {
            pool: Pool::of_foreign(memory, capacity),
            memory: PhantomData,
        })
    }

    /// Pinning may take seconds, so it is done without holding the control thread off.
    fn dma(&self) -> Result<DmaSpace> {
        self.control.check_usable()?;
        Ok((self.control).with_services(|services| services.device.dma().clone())?)
    }

    fn take_over<M>(&self, memory: M) -> Result<ForeignBuf, Unregistered<M>>
    where
        M: AsMut<[u8]> + Send + 'static,
    {
        match self.dma() {
            Ok(dma) => ForeignBuf::owned(&dma, memory).map_err(|(error, memory)| Unregistered {
                error: error.into(),
                memory,
            }),
            Err(error) => Err(Unregistered { error, memory }),
        }
    }
}

/// A [`Region`] in memory that the application has handed over. Dropping it drops the memory.
pub struct OwnedRegion<M> {
    region: Region,
    memory: PhantomData<fn(M) -> M>,
}

impl<M: 'static> OwnedRegion<M> {
    /// Deregisters the memory and gives it back, even if the device has been lost. It blocks until
    /// the card can no longer reach it.
    pub fn into_inner(mut self) -> M {
        let memory = self.region.deregister();
        memory.expect("it has been handed over").into_inner()
    }
}

impl<M> Deref for OwnedRegion<M> {
    type Target = Region;

    #[inline]
    fn deref(&self) -> &Region {
        &self.region
    }
}

impl<M> fmt::Debug for OwnedRegion<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Owned{:?}", self.region)
    }
}

/// [`Packet`]s in memory that the application has handed over, for the queue pairs of one thread.
///
/// A packet returns here when it is dropped, or when its request fails. The memory is dropped with
/// the last of the pool and its packets; if its drop panics, the process aborts. Keep the pool until its
/// packets are back, or the poll that frees the last one also unmaps and drops the memory.
pub struct OwnedPool<M> {
    pool: Pool,
    memory: PhantomData<fn(M) -> M>,
}

impl<M: 'static> OwnedPool<M> {
    /// A packet of `len` bytes, unless none is free or that is above their capacity. It holds
    /// whatever its part of the memory does, an earlier message included.
    ///
    /// It has no room for headers: IPoIB cannot send it to a peer, and a datagram takes 40 bytes of its capacity.
    #[inline]
    pub fn alloc(&self, len: usize) -> Option<Packet> {
        let mut packet = self.pool.alloc()?;
        packet.set_len(len).then_some(Packet(packet))
    }

    /// How many packets are free.
    #[inline]
    pub fn free(&self) -> usize {
        self.pool.free()
    }

    /// Gives the memory back, unless the application or the card still has a packet.
    pub fn into_inner(self) -> Result<M, Self> {
        match self.pool.into_foreign() {
            Ok(memory) => Ok(memory.into_inner()),
            Err(pool) => Err(Self { pool, ..self }),
        }
    }
}

impl<M> fmt::Debug for OwnedPool<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Owned{:?}", self.pool)
    }
}

/// Memory that was not registered, with the reason. `?` turns it into an [`Error`].
pub struct Unregistered<M> {
    error: Error,
    memory: M,
}

impl<M> Unregistered<M> {
    /// Why.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The memory, unchanged.
    pub fn into_inner(self) -> M {
        self.memory
    }
}

impl<M> From<Unregistered<M>> for Error {
    fn from(refused: Unregistered<M>) -> Self {
        refused.error
    }
}

impl<M> fmt::Display for Unregistered<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<M> fmt::Debug for Unregistered<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<M> std::error::Error for Unregistered<M> {}
