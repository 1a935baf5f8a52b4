//! Each core's two pools of packet buffers.

use std::cell::Cell;

use bnxt_dma::{DmaSpace, Packet, Pool, PoolMemory};

use crate::Result;

/// Room for the GRH area and the IPoIB headers; it leaves the IP header on a cache line.
pub(crate) const HEADROOM: usize = 64;
/// The largest UD message.
pub(crate) const SMALL_PAYLOAD: usize = 4096;
/// The largest connected-mode packet, rounded up.
pub(crate) const LARGE_PAYLOAD: usize = 65536;

/// How many buffers of each size a core has.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PoolSizes {
    pub small: usize,
    pub large: usize,
}

impl PoolSizes {
    /// The DMA memory of one core's pools.
    pub(crate) fn bytes(self) -> usize {
        PoolMemory::size(self.small, HEADROOM + SMALL_PAYLOAD)
            + PoolMemory::size(self.large, HEADROOM + LARGE_PAYLOAD)
    }
}

/// Both pools, before they reach their thread.
#[derive(Debug)]
pub(crate) struct PoolsMemory {
    small: PoolMemory,
    large: PoolMemory,
}

impl PoolsMemory {
    pub(crate) fn new(space: &DmaSpace, sizes: PoolSizes) -> Result<Self> {
        Ok(Self {
            small: PoolMemory::new(space, sizes.small, HEADROOM + SMALL_PAYLOAD, HEADROOM)?,
            large: PoolMemory::new(space, sizes.large, HEADROOM + LARGE_PAYLOAD, HEADROOM)?,
        })
    }
}

/// A core's pools. A fresh packet starts [`HEADROOM`] bytes into its buffer.
#[derive(Debug)]
pub(crate) struct Pools {
    pub small: Pool,
    pub large: Pool,
    /// How many free buffers [`alloc`](Self::alloc) leaves for IPoIB's own use.
    pub small_reserve: Cell<usize>,
    pub large_reserve: Cell<usize>,
}

impl Pools {
    pub(crate) fn new(memory: PoolsMemory) -> Self {
        Self {
            small: Pool::new(memory.small),
            large: Pool::new(memory.large),
            small_reserve: Cell::new(0),
            large_reserve: Cell::new(0),
        }
    }

    /// The pool for `len` bytes, and how many of its buffers the application may take.
    #[inline(always)]
    pub(crate) fn spare(&self, len: usize) -> (&Pool, usize) {
        let (pool, reserve) = if len <= SMALL_PAYLOAD {
            (&self.small, &self.small_reserve)
        } else {
            (&self.large, &self.large_reserve)
        };
        (pool, pool.free().saturating_sub(reserve.get()))
    }

    /// An empty packet from the smallest pool whose buffers hold `len` bytes.
    #[inline]
    pub(crate) fn alloc(&self, len: usize) -> Option<Packet> {
        match self.spare(len) {
            (pool, 1..) if len <= LARGE_PAYLOAD => pool.alloc(),
            _ => None,
        }
    }
}
