//! Finding a queue from a handle that the card or the application supplies.

/// The bytes in each of a table's slots. A handle's low half is its slot's offset.
const SLOT_SIZE: usize = 16;

/// The handle for the slot `index`. `generation` tells the queues that it holds in turn apart.
pub fn handle_for(index: u32, generation: u32) -> u64 {
    u64::from(generation) << u32::BITS | u64::from(index * SLOT_SIZE as u32)
}

/// The index of the slot that `handle` names.
#[inline(always)]
pub fn slot_of(handle: u64) -> usize {
    handle as u32 as usize / SLOT_SIZE
}

#[derive(Debug)]
struct Slot<T> {
    /// The queue's handle. While there is none, a handle that leads elsewhere and so never matches.
    key: u64,
    queue: Option<Box<T>>,
}

impl<T> Slot<T> {
    /// An empty slot for the place that `handle` leads to.
    fn empty(handle: u64) -> Self {
        Self {
            key: handle ^ SLOT_SIZE as u64,
            queue: None,
        }
    }
}

/// A table in which one mask and one comparison check a handle, whatever its value.
#[derive(Debug)]
pub struct HandleTable<T> {
    /// A power of two of them, and at least two.
    slots: Box<[Slot<T>]>,
    /// The offset of the last slot.
    mask: u32,
}

impl<T> HandleTable<T> {
    /// An empty table with at least `size` slots.
    pub fn new(size: u32) -> Self {
        const { assert!(size_of::<Slot<T>>() == SLOT_SIZE) };
        let size = size.max(2).next_power_of_two();
        Self {
            slots: (0..size)
                .map(|index| Slot::empty(handle_for(index, 0)))
                .collect(),
            mask: (size - 1).strict_mul(SLOT_SIZE as u32),
        }
    }

    #[inline(always)]
    fn slot(&mut self, handle: u64) -> &mut Slot<T> {
        let offset = (handle as u32 & self.mask) as usize;
        // SAFETY: the mask leaves a multiple of a slot's size, no further than the last slot.
        unsafe { &mut *self.slots.as_mut_ptr().byte_add(offset) }
    }

    /// The queue that `handle` names.
    #[inline(always)]
    pub fn get(&mut self, handle: u64) -> Option<&mut T> {
        let slot = self.slot(handle);
        if slot.key != handle {
            std::hint::cold_path();
            return None;
        }
        // SAFETY: an empty slot's key leads elsewhere, and `handle` led here.
        Some(unsafe { slot.queue.as_mut().unwrap_unchecked() })
    }

    /// Puts a queue in the slot of `handle`.
    pub fn insert(&mut self, handle: u64, queue: Box<T>) {
        *self.slot(handle) = Slot {
            key: handle,
            queue: Some(queue),
        };
    }

    /// Takes out the queue that `handle` names.
    pub fn remove(&mut self, handle: u64) -> Option<Box<T>> {
        let slot = Some(self.slot(handle)).filter(|slot| slot.key == handle)?;
        std::mem::replace(slot, Slot::empty(handle)).queue
    }

    /// Every queue.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.slots
            .iter_mut()
            .filter_map(|slot| slot.queue.as_deref_mut())
    }
}
