//! Parts of a mapping, for a device model: one check finds a range, and none is needed to use it.

use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::{Mapping, racy};

/// Part of a mapping, which it keeps alive.
#[derive(Clone, Debug)]
pub struct Window {
    /// With `len` bytes of `_mapping` behind it.
    start: *mut u8,
    len: usize,
    _mapping: Arc<Mapping>,
}

// SAFETY: it allows only what a shared `Mapping` does, which any thread may have.
unsafe impl Send for Window {}

impl Window {
    /// All of `mapping`.
    pub fn new(mapping: Arc<Mapping>) -> Self {
        Self {
            start: mapping.as_ptr(),
            len: mapping.len(),
            _mapping: mapping,
        }
    }

    /// The size in bytes.
    #[inline]
    pub fn size(&self) -> usize {
        self.len
    }

    /// The `len` bytes at `offset`. Panics unless they lie inside.
    pub fn part(&self, offset: usize, len: usize) -> Self {
        let span = self.span(offset as u64, len).expect("inside the window");
        Self {
            start: span.start,
            len,
            _mapping: Arc::clone(&self._mapping),
        }
    }

    /// The `len` bytes at `offset`, if they lie inside.
    #[inline(always)]
    pub fn span(&self, offset: u64, len: usize) -> Option<Span<'_>> {
        let rest = (self.len as u64).checked_sub(offset)?;
        (len as u64 <= rest).then(|| Span {
            start: self.start.wrapping_add(offset as usize),
            len,
            window: PhantomData,
        })
    }
}

/// Bytes of a [`Window`]. As with a [`Mapping`], an access outside them panics.
#[derive(Clone, Copy, Debug)]
pub struct Span<'window> {
    start: *mut u8,
    len: usize,
    window: PhantomData<&'window Window>,
}

impl Span<'_> {
    #[inline(always)]
    fn range(self, offset: usize, len: usize) -> *mut u8 {
        assert!(
            offset <= self.len && len <= self.len - offset,
            "outside the span"
        );
        self.start.wrapping_add(offset)
    }

    /// Whether it starts on a 64-bit word.
    #[inline(always)]
    pub fn is_aligned(self) -> bool {
        self.start.cast::<AtomicU64>().is_aligned()
    }

    /// Copies out of its start.
    #[inline(always)]
    pub fn copy_out(self, into: &mut [u8]) {
        // SAFETY: `range` checked the source.
        unsafe { racy::read(self.range(0, into.len()), into) }
    }

    /// Copies into it.
    #[inline(always)]
    pub fn copy_in(self, offset: usize, bytes: &[u8]) {
        // SAFETY: `range` checked the target, which is writable.
        unsafe { racy::write(self.range(offset, bytes.len()), bytes) }
    }

    /// Copies into its start as a card does: whoever sees the last aligned word, or a later byte,
    /// sees all that comes before.
    #[inline(always)]
    pub fn deliver(self, bytes: &[u8]) {
        // SAFETY: `range` checked the target, which is writable.
        unsafe { racy::write_tail_last(self.range(0, bytes.len()), bytes) }
    }

    /// Writes an aligned word in one access, after every earlier write.
    #[inline(always)]
    pub fn store(self, offset: usize, bytes: [u8; size_of::<u64>()]) {
        let word = self.range(offset, bytes.len()).cast::<AtomicU64>();
        assert!(word.is_aligned(), "misaligned word");
        // SAFETY: in range and aligned, and an atomic may change under its reference.
        unsafe { &*word }.store(u64::from_ne_bytes(bytes), Ordering::Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_part_reaches_its_own_bytes_and_no_others() {
        let mapping = Arc::new(Mapping::anonymous(64).unwrap());
        let part = Window::new(Arc::clone(&mapping)).part(16, 24);
        for (offset, len) in [(0, 25), (24, 1), (25, 0), (u64::MAX, 2), (1, usize::MAX)] {
            assert!(part.span(offset, len).is_none(), "{len} at {offset}");
        }
        let span = part.span(8, 16).unwrap();
        span.copy_in(0, &[1; 8]);
        span.store(8, [2; 8]);
        let mut all = [[0; 8]; 8];
        mapping.copy_out(0, all.as_flattened_mut());
        assert_eq!(all, [0, 0, 0, 1, 2, 0, 0, 0].map(|byte| [byte; 8]));
    }
}
