//! Memory regions and windows, and the checks on every access through a key.

use bnxt_hsi::rcfw::{RESERVED_LKEY, key_kind, mr_access};
use bnxt_hsi::wqe::{Bind, bind};
use bnxt_roce::rc::Denial;

use crate::host::{DmaFault, Memory, PageList, Table};
use crate::profile;
use crate::role::Role;

/// A key is an index above a byte that changes, so that a stale key is caught.
const TAG_BITS: u32 = 8;
const BIND_LENGTH_MASK: u64 = (1 << 40) - 1;
/// The right to read locally, which every region has.
pub(super) const LOCAL_READ: u8 = 0;
const REMOTE_RIGHTS: u8 =
    mr_access::REMOTE_READ | mr_access::REMOTE_WRITE | mr_access::REMOTE_ATOMIC;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum AccessError {
    Denied(Denial),
    /// The key allows it, but the memory is not mapped.
    Dma,
}

impl From<DmaFault> for AccessError {
    fn from(_: DmaFault) -> Self {
        Self::Dma
    }
}

impl From<Denial> for AccessError {
    fn from(denial: Denial) -> Self {
        Self::Denied(denial)
    }
}

/// Who asks, and for what.
#[derive(Clone, Copy, Debug)]
pub(super) struct Claim {
    pub pd: u32,
    /// The QP may use bus addresses in its own work requests.
    pub has_reserved_lkey: bool,
    /// Bits of [`mr_access`].
    pub rights: u8,
}

/// What stands behind a key.
pub(super) enum Backing {
    /// Addresses are bus addresses.
    Everything,
    /// The region starts `offset` bytes into `pages`.
    Pages { pages: PageList, offset: u64 },
    /// A window: it starts at `address` in the region with the key `parent`.
    Window { parent: u32, address: u64 },
}

pub(super) struct Region {
    pub start: u64,
    pub length: u64,
    pub rights: u8,
    pub backing: Backing,
}

pub(super) struct Key {
    tag: u8,
    pub kind: u8,
    pub pd: u32,
    pub region: Option<Region>,
}

impl Key {
    pub fn is_window(&self) -> bool {
        self.kind >= key_kind::WINDOW_1
    }
}

/// Where checked bytes lie.
enum Place<'a> {
    Bus(u64),
    Paged(&'a PageList, u64),
}

pub(super) struct Keys {
    table: Table<Key>,
    last_tag: u8,
}

impl Keys {
    pub fn new(role: Role) -> Self {
        Self {
            table: role.table(profile::FIRST_KEY_INDEX, profile::MAX_MRS),
            last_tag: 0,
        }
    }

    pub fn count(&self) -> usize {
        self.table.count()
    }

    pub fn allocate(&mut self, kind: u8, pd: u32) -> u32 {
        self.last_tag = self.last_tag.wrapping_add(1);
        let index = self.table.insert(Key {
            tag: self.last_tag,
            kind,
            pd,
            region: None,
        });
        u32::from(index) << TAG_BITS | u32::from(self.last_tag)
    }

    /// A window's tag changes with each bind, so firmware looks only at its index.
    pub fn get_mut(&mut self, key: u32) -> Option<&mut Key> {
        self.table
            .get_mut(key >> TAG_BITS)
            .filter(|entry| entry.tag == key as u8 || entry.is_window())
    }

    pub fn remove(&mut self, key: u32) -> Option<Key> {
        self.get_mut(key)?;
        self.table.remove(key >> TAG_BITS)
    }

    /// Binds a window of type 1, or with a length of zero unbinds it.
    pub fn bind(&mut self, pd: u32, request: &Bind) -> Result<(), Denial> {
        let (parent, address) = (request.parent_lkey.get(), request.address.get());
        let length = request.length.get() & BIND_LENGTH_MASK;
        let writes = request.access & (bind::ACCESS_REMOTE_WRITE | bind::ACCESS_REMOTE_ATOMIC) != 0;
        let rights = mr_access::WINDOW_BIND | if writes { mr_access::LOCAL_WRITE } else { 0 };
        if length != 0 {
            self.locate(
                Claim {
                    pd,
                    has_reserved_lkey: false,
                    rights,
                },
                parent,
                address,
                length,
            )?;
        }
        let key = request.window_key.get();
        let is_type_1 = request.window_flags & bind::WINDOW_TYPE_2 == 0;
        let window = self
            .get_mut(key)
            .filter(|key| key.kind == key_kind::WINDOW_1 && is_type_1);
        let window = window.ok_or(Denial::Key)?;
        if window.pd != pd {
            return Err(Denial::Domain);
        }
        window.tag = key as u8;
        window.region = (length != 0).then_some(Region {
            start: if request.window_flags & bind::WINDOW_ZERO_BASED != 0 {
                0
            } else {
                address
            },
            length,
            rights: request.access & REMOTE_RIGHTS,
            backing: Backing::Window { parent, address },
        });
        Ok(())
    }

    #[inline]
    pub fn check(&self, claim: Claim, key: u32, address: u64, length: u32) -> Result<(), Denial> {
        self.locate(claim, key, address, length.into()).map(drop)
    }

    #[inline(always)]
    pub fn read(
        &self,
        memory: &mut Memory,
        claim: Claim,
        key: u32,
        address: u64,
        into: &mut [u8],
    ) -> Result<(), AccessError> {
        const WHAT: &str = "data to send";
        Ok(match self.locate(claim, key, address, into.len() as u64)? {
            Place::Bus(iova) => memory.read(iova, into, WHAT),
            Place::Paged(pages, offset) => memory.read_paged(pages, offset, into, WHAT),
        }?)
    }

    #[inline(always)]
    pub fn write(
        &self,
        memory: &mut Memory,
        claim: Claim,
        key: u32,
        address: u64,
        bytes: &[u8],
    ) -> Result<(), AccessError> {
        const WHAT: &str = "received data";
        Ok(
            match self.locate(claim, key, address, bytes.len() as u64)? {
                Place::Bus(iova) => memory.write(iova, bytes, WHAT),
                Place::Paged(pages, offset) => memory.write_paged(pages, offset, bytes, WHAT),
            }?,
        )
    }

    #[inline(always)]
    fn locate(
        &self,
        claim: Claim,
        key: u32,
        address: u64,
        length: u64,
    ) -> Result<Place<'_>, Denial> {
        if key == RESERVED_LKEY && claim.has_reserved_lkey && claim.rights & REMOTE_RIGHTS == 0 {
            return Ok(Place::Bus(address));
        }
        self.locate_in_region(claim, key, address, length)
    }

    fn locate_in_region(
        &self,
        claim: Claim,
        key: u32,
        address: u64,
        length: u64,
    ) -> Result<Place<'_>, Denial> {
        let entry = self
            .table
            .get(key >> TAG_BITS)
            .filter(|entry| entry.tag == key as u8);
        let (entry, region) = entry
            .and_then(|entry| Some((entry, entry.region.as_ref()?)))
            .ok_or(Denial::Key)?;
        if entry.pd != claim.pd {
            return Err(Denial::Domain);
        }
        let is_local = claim.rights & REMOTE_RIGHTS == 0;
        if region.rights & claim.rights != claim.rights || (is_local && entry.is_window()) {
            return Err(Denial::Permission);
        }
        let fits = |within: &u64| {
            region
                .length
                .checked_sub(*within)
                .is_some_and(|left| length <= left)
        };
        let within = address
            .checked_sub(region.start)
            .filter(fits)
            .ok_or(Denial::Range)?;
        match &region.backing {
            Backing::Everything => Ok(Place::Bus(address)),
            Backing::Pages { pages, offset } => Ok(Place::Paged(pages, offset + within)),
            // A local claim never passes a window, so this goes no deeper.
            Backing::Window { parent, address } => self.locate_in_region(
                Claim {
                    rights: LOCAL_READ,
                    ..claim
                },
                *parent,
                address + within,
                length,
            ),
        }
    }
}
