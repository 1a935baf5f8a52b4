//! The memory of work requests. A slice is reused the moment that its request completes.

use std::fmt;
use std::ops::{Deref, Range};

use pmd::verbs::{Access, Region, Slice};
use pmd::{Core, Packet};

/// Several packets at the smallest path MTU.
pub const LONGEST: usize = 4096;
/// What the application keeps in a slot that the card has no business with.
const OWN_DATA: [u8; LONGEST] = [0xa5; LONGEST];

/// A region, cut into slots of one message each.
pub struct Slots {
    region: Box<dyn Deref<Target = Region>>,
    free: Vec<usize>,
}

impl Slots {
    /// In the application's own memory if `is_owned`. None if the device has failed.
    pub fn new(core: &Core, count: usize, is_owned: bool) -> Option<Self> {
        let len = count * LONGEST;
        let region: Box<dyn Deref<Target = Region>> = if is_owned {
            Box::new(core.register_owned(vec![0; len], Access::NONE).ok()?)
        } else {
            Box::new(Box::new(core.register(len, Access::NONE).ok()?))
        };
        let mut slots = Self {
            region,
            free: Vec::new(),
        };
        (0..count).for_each(|slot| slots.reuse(slot));
        Some(slots)
    }

    /// A slot that starts with `bytes`.
    pub fn take(&mut self, bytes: &[u8]) -> Option<usize> {
        let slot = self.free.pop()?;
        self.check(slot);
        self.region.write(slot * LONGEST, bytes).unwrap();
        Some(slot)
    }

    pub fn slice(&self, slot: usize, part: Range<usize>) -> Slice<'_> {
        self.region
            .slice(slot * LONGEST + part.start, part.len())
            .unwrap()
    }

    pub fn reuse(&mut self, slot: usize) {
        self.region.write(slot * LONGEST, &OWN_DATA).unwrap();
        self.free.push(slot);
    }

    /// The data of a request that has completed, from its slot, which is reused, or its packet.
    pub fn collect(&mut self, slot: Option<usize>, packet: Option<&Packet>, len: usize) -> Vec<u8> {
        let Some(slot) = slot else {
            return packet.map_or(Vec::new(), |packet| packet.to_vec());
        };
        let bytes = self.read(slot, len);
        self.reuse(slot);
        bytes
    }

    fn read(&self, slot: usize, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.region.read(slot * LONGEST, &mut bytes).unwrap();
        bytes
    }

    fn check(&self, slot: usize) {
        assert!(
            self.read(slot, LONGEST) == OWN_DATA,
            "the card wrote to a slice after its request had completed"
        );
    }
}

impl Drop for Slots {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.free.iter().for_each(|&slot| self.check(slot));
        }
    }
}

impl fmt::Debug for Slots {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Slots({} free)", self.free.len())
    }
}
