//! Hints to the CPU's cache. On other architectures than x86-64 they fall back to plain access.

#![allow(unsafe_code)]

pub(super) use arch::*;

pub(super) const LINE: usize = 64;

#[cfg(target_arch = "x86_64")]
mod arch {
    use std::arch::asm;
    use std::arch::x86_64::{__m128i, _MM_HINT_T0, _mm_prefetch, _mm_sfence, _mm_stream_si128};

    use super::LINE;

    #[inline]
    pub fn prefetch(address: *const u8) {
        // SAFETY: a prefetch accesses nothing.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
    }

    #[inline]
    pub fn prefetch_for_write(address: *const u8) {
        // SAFETY: as above. The few x86-64 CPUs that lack the instruction take it as a no-op.
        unsafe {
            asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags))
        }
    }

    /// Copies as many lines as both have, past the cache.
    ///
    /// # Safety
    ///
    /// `to` must start on a line, and must not be accessed again before this thread has called
    /// [`finish_streaming`].
    #[inline]
    pub unsafe fn stream(to: &mut [[u8; LINE]], from: &[[u8; LINE]]) {
        for (to, from) in to.iter_mut().zip(from) {
            let (to, from) = (
                to.as_mut_ptr().cast::<__m128i>(),
                from.as_ptr().cast::<__m128i>(),
            );
            for part in 0..LINE / size_of::<__m128i>() {
                // SAFETY: the parts lie within the two lines, and the caller has aligned `to`.
                unsafe { _mm_stream_si128(to.add(part), from.add(part).read_unaligned()) }
            }
        }
    }

    #[inline]
    pub fn finish_streaming() {
        // SAFETY: every x86-64 CPU has SSE.
        unsafe { _mm_sfence() }
    }
}

#[cfg(not(target_arch = "x86_64"))]
mod arch {
    use super::LINE;

    pub fn prefetch(_: *const u8) {}

    pub fn prefetch_for_write(_: *const u8) {}

    /// # Safety
    ///
    /// Always safe here.
    pub unsafe fn stream(to: &mut [[u8; LINE]], from: &[[u8; LINE]]) {
        to.iter_mut().zip(from).for_each(|(to, from)| *to = *from);
    }

    pub fn finish_streaming() {}
}
