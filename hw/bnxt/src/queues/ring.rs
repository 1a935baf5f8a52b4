//! Ring memory, addressed by free-running byte positions.
//!
//! A position is masked into the ring, so no access needs a bounds check and none can leave it,
//! whatever the position. No reference into the memory is formed, except to an atomic.

use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bnxt_dma::{DmaBuf, DmaSpace, Error, PAGE_SIZE};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{PageList, PageUse, RingAddress};

/// A ring's memory with its page list.
#[derive(Debug)]
pub(super) struct RingMemory {
    buffer: Arc<DmaBuf>,
    pages: PageList,
}

impl RingMemory {
    /// Zeroed memory, listed in 4 KiB pages as Linux lists it.
    pub(super) fn new(dma: &DmaSpace, len: usize, purpose: &'static str) -> Result<Self, Error> {
        Self::with_spare(dma, len, len, purpose)
    }

    /// The same, with more after it that is not listed, to make `total` bytes.
    pub(super) fn with_spare(
        dma: &DmaSpace,
        len: usize,
        total: usize,
        purpose: &'static str,
    ) -> Result<Self, Error> {
        let buffer = dma.alloc(total, purpose)?;
        match PageList::build(dma, buffer.iova(), len, PAGE_SIZE.ilog2(), PageUse::Ring, 0) {
            Ok(pages) => Ok(Self {
                buffer: Arc::new(buffer),
                pages,
            }),
            Err(error) => {
                buffer.release();
                Err(error)
            }
        }
    }

    pub(super) fn address(&self) -> RingAddress {
        self.pages.address()
    }

    /// The ring of `len` bytes at `offset`. Both sizes are powers of two.
    pub(super) fn ring<const UNIT: usize>(&self, offset: usize, len: usize) -> Ring<UNIT> {
        const { assert!(UNIT.is_power_of_two() && UNIT >= size_of::<u64>()) };
        assert!(len.is_power_of_two() && len >= UNIT && offset.is_multiple_of(UNIT));
        assert!(len <= self.buffer.len() && offset <= self.buffer.len() - len);
        Ring {
            base: self.buffer.as_ptr().wrapping_add(offset),
            mask: len - UNIT,
            _buffer: Arc::clone(&self.buffer),
        }
    }

    /// `count` WQEs of `stride` bytes at the start of the memory. `count` is a power of two.
    pub(super) fn wqes<const LEAST: usize>(&self, count: u32, stride: usize) -> Wqes<LEAST> {
        assert!(count.is_power_of_two() && stride >= LEAST);
        assert!((count as usize).strict_mul(stride) <= self.buffer.len());
        Wqes {
            base: self.buffer.as_ptr(),
            mask: count - 1,
            stride,
            _buffer: Arc::clone(&self.buffer),
        }
    }

    /// Lets the memory be used again. Its rings must have been dropped.
    pub(super) fn release(self) {
        self.pages.release();
        if let Some(buffer) = Arc::into_inner(self.buffer) {
            buffer.release();
        }
    }
}

/// A circle of units of `UNIT` bytes. A position is rounded down to its unit.
#[derive(Debug)]
pub(super) struct Ring<const UNIT: usize> {
    /// Aligned to 8, with `mask + UNIT` bytes of `_buffer` behind it.
    base: *mut u8,
    /// A multiple of `UNIT`.
    mask: usize,
    _buffer: Arc<DmaBuf>,
}

// SAFETY: the pointer is into memory that `_buffer` keeps mapped, on whichever thread.
unsafe impl<const UNIT: usize> Send for Ring<UNIT> {}

impl<const UNIT: usize> Ring<UNIT> {
    /// The size in bytes.
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.mask + UNIT
    }

    /// Where `position` lies in the ring.
    #[inline(always)]
    pub(super) fn offset(&self, position: usize) -> usize {
        position & self.mask
    }

    #[inline(always)]
    fn field<T, const AT: usize>(&self, position: usize) -> *mut T {
        const { assert!(AT + size_of::<T>() <= UNIT) };
        self.base.wrapping_add(self.offset(position) + AT).cast()
    }

    /// The unit at `position`, to write to.
    #[inline(always)]
    pub(super) fn unit(&mut self, position: usize) -> Unit<'_, UNIT> {
        Unit(self.field::<u8, 0>(position), PhantomData)
    }

    /// The `LEN` bytes from the unit at `position` on, unless they pass the ring's end.
    #[inline(always)]
    pub(super) fn span<const LEN: usize>(&mut self, position: usize) -> Option<Unit<'_, LEN>> {
        const { assert!(LEN >= UNIT) };
        let fits = self.offset(position) + (LEN - UNIT) <= self.mask;
        fits.then_some(Unit(self.field::<u8, 0>(position), PhantomData))
    }

    /// Copies out the value at byte `AT` of a unit, in a ring that the card only reads.
    #[inline(always)]
    pub(super) fn read<const AT: usize, T: FromBytes>(&self, position: usize) -> T {
        // SAFETY: the field is inside one unit of the ring, and any bytes make a `T`.
        unsafe { self.field::<T, AT>(position).read_unaligned() }
    }

    /// The unit at `position`, in a ring that the card may be writing.
    pub(super) fn words(&self, position: usize) -> Words<'_, UNIT> {
        Words(self.field::<u8, 0>(position), PhantomData)
    }

    /// Fills `into` with whole units from `position` on, word by word: the card may be writing.
    pub(super) fn copy_out(&self, position: usize, into: &mut [u8]) {
        const WORD: usize = size_of::<u64>();
        for (index, unit) in into.as_chunks_mut::<UNIT>().0.iter_mut().enumerate() {
            let start = self.field::<u8, 0>(position.wrapping_add(index * UNIT));
            for (index, copy) in unit.as_chunks_mut::<WORD>().0.iter_mut().enumerate() {
                let word = Words::<WORD>(start.wrapping_add(index * WORD), PhantomData);
                *copy = word.load::<0>().to_le_bytes();
            }
        }
    }
}

/// A circle of WQEs of one size, which is at least `LEAST` bytes and need not be a power of two.
#[derive(Debug)]
pub(super) struct Wqes<const LEAST: usize> {
    /// With `(mask + 1) * stride` bytes of `_buffer` behind it.
    base: *mut u8,
    mask: u32,
    stride: usize,
    _buffer: Arc<DmaBuf>,
}

// SAFETY: as for `Ring`.
unsafe impl<const LEAST: usize> Send for Wqes<LEAST> {}

impl<const LEAST: usize> Wqes<LEAST> {
    #[inline(always)]
    pub(super) fn stride(&self) -> usize {
        self.stride
    }

    /// Where the WQE with this free-running number starts.
    #[inline(always)]
    pub(super) fn offset(&self, number: u32) -> usize {
        (number & self.mask) as usize * self.stride
    }

    /// The start of that WQE, to write to.
    #[inline(always)]
    pub(super) fn wqe(&mut self, number: u32) -> Unit<'_, LEAST> {
        Unit(self.base.wrapping_add(self.offset(number)), PhantomData)
    }
}

/// `UNIT` bytes of a ring.
pub(super) struct Unit<'ring, const UNIT: usize>(*mut u8, PhantomData<&'ring mut [u8]>);

impl<const UNIT: usize> Unit<'_, UNIT> {
    /// Stores `value` at byte `AT`. The doorbell that follows publishes it.
    #[inline(always)]
    pub(super) fn write<const AT: usize, T: IntoBytes + Immutable>(&self, value: T) {
        const { assert!(AT + size_of::<T>() <= UNIT) };
        // SAFETY: the field is inside a borrowed ring, to which no reference exists.
        unsafe { self.0.add(AT).cast::<T>().write_unaligned(value) }
    }
}

/// Walks round a ring with a pointer, which needs checking only once in each stretch of units.
#[derive(Debug)]
pub(super) struct Cursor<const UNIT: usize, const STRETCH: usize> {
    /// A unit of `ring`, whose start and size are multiples of `STRETCH` bytes.
    at: *mut u8,
    /// The bytes walked before the current stretch.
    walked: usize,
    /// The address in `at` when it was marked, moved along with each wrap since.
    mark: usize,
    ring: Ring<UNIT>,
}

// SAFETY: the pointer is into `ring`, which may change threads.
unsafe impl<const UNIT: usize, const STRETCH: usize> Send for Cursor<UNIT, STRETCH> {}

impl<const UNIT: usize, const STRETCH: usize> Cursor<UNIT, STRETCH> {
    pub(super) fn new(ring: Ring<UNIT>) -> Self {
        const { assert!(STRETCH.is_multiple_of(UNIT)) };
        assert!(ring.base.addr().is_multiple_of(STRETCH) && ring.len().is_multiple_of(STRETCH));
        Self {
            at: ring.base,
            walked: 0,
            mark: ring.base.addr(),
            ring,
        }
    }

    #[inline]
    pub(super) fn ring(&self) -> &Ring<UNIT> {
        &self.ring
    }

    /// The bytes walked, free-running.
    #[inline]
    pub(super) fn position(&self) -> usize {
        self.walked + self.at.addr() % STRETCH
    }

    /// Goes to the unit at `position`, as if it had walked there.
    pub(super) fn move_to(&mut self, position: usize) {
        self.walked = position - position % STRETCH;
        self.at = self.ring.field::<u8, 0>(position - position % UNIT);
        self.mark();
    }

    /// Marks the current unit.
    #[inline(always)]
    pub(super) fn mark(&mut self) {
        self.mark = self.at.addr();
    }

    /// The units walked since the mark.
    #[inline(always)]
    pub(super) fn since_mark(&self) -> usize {
        self.at.addr().wrapping_sub(self.mark) / UNIT
    }

    /// The current unit, to read from.
    #[inline(always)]
    pub(super) fn current(&self) -> Words<'_, UNIT> {
        Words(self.at, PhantomData)
    }

    /// Moves to the next unit. Returns whether that begins a stretch.
    #[inline(always)]
    pub(super) fn advance(&mut self) -> bool {
        self.at = self.at.wrapping_add(UNIT);
        let begins_stretch = self.at.addr().is_multiple_of(STRETCH);
        if begins_stretch {
            std::hint::cold_path();
            self.walked = self.walked.wrapping_add(STRETCH);
            let since_mark = self.at.addr().wrapping_sub(self.mark);
            self.at = self.ring.field::<u8, 0>(self.walked);
            self.mark = self.at.addr().wrapping_sub(since_mark);
        }
        begins_stretch
    }
}

/// One unit of a ring that the card may be writing.
pub(super) struct Words<'ring, const UNIT: usize>(*mut u8, PhantomData<&'ring Ring<UNIT>>);

impl<const UNIT: usize> Words<'_, UNIT> {
    /// Reads the word at byte `AT` in one access.
    #[inline(always)]
    pub(super) fn load<const AT: usize>(&self) -> u64 {
        u64::from_le(self.word::<AT>().load(Ordering::Relaxed))
    }

    /// Writes the word at byte `AT` in one access.
    pub(super) fn store<const AT: usize>(&self, value: u64) {
        self.word::<AT>().store(value.to_le(), Ordering::Relaxed);
    }

    #[inline(always)]
    fn word<const AT: usize>(&self) -> &AtomicU64 {
        const { assert!(AT.is_multiple_of(size_of::<u64>()) && AT < UNIT) };
        // SAFETY: the word is inside a borrowed ring and aligned, and an atomic may change at any time.
        unsafe { &*self.0.add(AT).cast::<AtomicU64>() }
    }
}

/// Keeps later reads of DMA memory from being done before earlier ones.
#[inline(always)]
pub(super) fn read_barrier() {
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a barrier has no other effect. The card is outside the inner shareable domain.
    unsafe {
        std::arch::asm!("dmb oshld", options(nostack, preserves_flags));
    }
    #[cfg(not(target_arch = "aarch64"))]
    std::sync::atomic::fence(Ordering::Acquire);
}
