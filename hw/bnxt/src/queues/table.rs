//! Finding a queue from a handle that the card or the application supplies.

/// The bytes in each of a table's places. A handle's low half is its place's offset.
const PLACE_SIZE: usize = 256;

/// The handle for the place `index`. `serial` tells its successive tenants apart.
pub fn handle_for(index: u32, serial: u32) -> u64 {
    u64::from(serial) << u32::BITS | u64::from(index * PLACE_SIZE as u32)
}

/// The place that `handle` names.
#[inline(always)]
pub fn place_of(handle: u64) -> usize {
    handle as u32 as usize / PLACE_SIZE
}

#[derive(Debug)]
#[repr(C, align(256))]
struct Place<T, const USES: usize> {
    /// For each use, the tenant's handle if it is fit for that use, and otherwise a key that leads
    /// to another place and so never matches. All are the latter while there is no tenant.
    keys: [u64; USES],
    tenant: Option<T>,
}

/// A table in which one mask and one comparison check a handle, whatever its value, and also that
/// its tenant is fit for one of `USES` uses. Use 0 is allowed for as long as the tenant stays.
#[derive(Debug)]
pub struct HandleTable<T, const USES: usize> {
    /// A power of two of them, and at least two.
    places: Box<[Place<T, USES>]>,
    /// The offset of the last place.
    mask: u32,
}

impl<T, const USES: usize> HandleTable<T, USES> {
    /// An empty table with at least `size` places.
    pub fn new(size: u32) -> Self {
        const { assert!(size_of::<Place<T, USES>>() == PLACE_SIZE) };
        let size = (size.max(2) as usize).next_power_of_two();
        let mask = u32::try_from((size - 1) * PLACE_SIZE).expect("a table's offsets fit 32 bits");
        let vacant = |index| Place {
            keys: [Self::no_key((index * PLACE_SIZE) as u64); USES],
            tenant: None,
        };
        Self {
            places: (0..size).map(vacant).collect(),
            mask,
        }
    }

    /// Leads to the neighbour of the place that `handle` leads to.
    fn no_key(handle: u64) -> u64 {
        handle ^ PLACE_SIZE as u64
    }

    #[inline(always)]
    fn place(&mut self, handle: u64) -> &mut Place<T, USES> {
        let offset = (handle as u32 & self.mask) as usize;
        // SAFETY: the mask leaves a multiple of a place's size, no further than the last place.
        unsafe { &mut *self.places.as_mut_ptr().byte_add(offset) }
    }

    /// The tenant that `handle` names, if it is fit for use number `USE`.
    #[inline(always)]
    pub fn get<const USE: usize>(&mut self, handle: u64) -> Option<&mut T> {
        let place = self.place(handle);
        if place.keys[USE] != handle {
            std::hint::cold_path();
            return None;
        }
        // SAFETY: a vacant place has only keys that lead elsewhere, and `handle` led here.
        Some(unsafe { place.tenant.as_mut().unwrap_unchecked() })
    }

    /// Puts a tenant in the place of `handle`, fit for use 0 alone.
    pub fn insert(&mut self, handle: u64, tenant: T) {
        let mut keys = [Self::no_key(handle); USES];
        keys[0] = handle;
        *self.place(handle) = Place {
            keys,
            tenant: Some(tenant),
        };
    }

    /// Says whether the tenant that `handle` names, if there is one, is fit for a use other than 0.
    pub fn allow(&mut self, handle: u64, use_number: usize, is_fit: bool) {
        let keys = &mut self.place(handle).keys;
        if keys[0] == handle {
            keys[use_number] = if is_fit { handle } else { Self::no_key(handle) };
        }
    }

    /// Takes out the tenant that `handle` names.
    pub fn remove(&mut self, handle: u64) -> Option<T> {
        let place = self.place(handle);
        if place.keys[0] != handle {
            return None;
        }
        place.keys = [Self::no_key(handle); USES];
        place.tenant.take()
    }
}
