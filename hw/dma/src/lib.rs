//! Memory that a device can reach: hugepage regions, IOVAs and packet pools.
//!
//! A [`DmaSpace`] is one device's view of memory. It hands out [`DmaBuf`]s for rings and tables,
//! which are only ever copied into and out of, and [`PoolMemory`] for [`Packet`]s, which are lent
//! as slices while the host owns them. It also maps memory of the application's, as [`Pinned`],
//! which a [`ForeignBuf`] holds together with that memory's owner.
//! An [`Iommu`], VFIO's or the software NIC's, stands behind it.
//!
//! Internal to bnxt-pmd: this interface may change in any release.

mod buffer;
mod error;
mod extents;
#[allow(unsafe_code)]
mod foreign;
#[allow(unsafe_code)]
mod host_pages;
mod iovas;
#[allow(unsafe_code)]
mod mapping;
#[allow(unsafe_code)]
mod pinned;
#[allow(unsafe_code)]
mod pool;
#[allow(unsafe_code)]
mod racy;
mod space;
mod supply;
#[allow(unsafe_code)]
mod thread_bound;
#[allow(unsafe_code)]
mod window;

pub use buffer::DmaBuf;
pub use error::{Bytes, Error};
pub use foreign::{ForeignBuf, Unpinned};
pub use host_pages::HostPages;
pub use mapping::{Iommu, Mapping, NoDevice};
pub use pinned::{DeviceAccess, Pinned};
pub use pool::{Packet, Pool, PoolMemory, deferring_release};
pub use space::{Backing, DmaSpace, SpaceId};
pub use supply::HugepageSupply;
pub use thread_bound::ThreadBound;
pub use window::{Span, Window};

/// The unit of allocation, and the least alignment of every [`DmaBuf`].
pub const PAGE_SIZE: usize = 4096;
/// The alignment of every packet buffer.
pub const CACHE_LINE: usize = 64;
