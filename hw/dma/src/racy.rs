//! Copies to and from memory that a device, or another thread, may use at the same moment.
//!
//! A plain copy would be a data race, which lets the compiler assume that the bytes never change.
//! Everything here is an atomic access, or machine code that the compiler must treat as several.

use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

const WORD: usize = size_of::<u64>();
/// Up to this many bytes, inline words are faster than a call.
const SHORT: usize = 64;

#[inline(always)]
fn is_short_and_whole(shared: *const u8, len: usize) -> bool {
    len <= SHORT && (shared.addr() | len).is_multiple_of(WORD)
}

/// Fills `into` from `shared`.
///
/// # Safety
///
/// `into.len()` bytes at `shared` must be readable.
#[inline(always)]
pub(crate) unsafe fn read(shared: *const u8, into: &mut [u8]) {
    if !is_short_and_whole(shared, into.len()) {
        // SAFETY: the caller's promise, and `into` is writable.
        return unsafe { bulk::copy(into.as_mut_ptr(), shared, into.len()) };
    }
    for (index, copy) in into.as_chunks_mut::<WORD>().0.iter_mut().enumerate() {
        // SAFETY: the word is aligned, and inside the range.
        let word = unsafe { &*shared.cast::<AtomicU64>().add(index) };
        *copy = word.load(Relaxed).to_ne_bytes();
    }
}

/// Copies `bytes` to `shared`, in any order.
///
/// # Safety
///
/// `bytes.len()` bytes at `shared` must be writable.
#[inline(always)]
pub(crate) unsafe fn write(shared: *mut u8, bytes: &[u8]) {
    if !is_short_and_whole(shared, bytes.len()) {
        // SAFETY: the caller's promise, and `bytes` is readable.
        return unsafe { bulk::copy(shared, bytes.as_ptr(), bytes.len()) };
    }
    for (index, value) in bytes.as_chunks::<WORD>().0.iter().enumerate() {
        // SAFETY: the word is aligned, and inside the range.
        let word = unsafe { &*shared.cast::<AtomicU64>().add(index) };
        word.store(u64::from_ne_bytes(*value), Relaxed);
    }
}

/// Cuts `bytes`, which are to go to `address`, into their body, their last aligned word if they
/// have one, and the odd bytes after it. Programs wait for a write by watching those last two.
#[inline(always)]
pub(crate) fn split_tail(address: usize, bytes: &[u8]) -> (&[u8], Option<&[u8; WORD]>, &[u8]) {
    let odd_len = address.wrapping_add(bytes.len()) % WORD;
    let (even, odd) = bytes.split_at(bytes.len().saturating_sub(odd_len));
    match even.split_last_chunk() {
        Some((body, word)) => (body, Some(word), odd),
        None => (even, None, odd),
    }
}

/// As [`write`], but whoever sees the last aligned word, or a later byte, sees all before it.
///
/// # Safety
///
/// As for [`write`].
#[inline(always)]
pub(crate) unsafe fn write_tail_last(shared: *mut u8, bytes: &[u8]) {
    let (body, word, odd) = split_tail(shared.addr(), bytes);
    // SAFETY: the three parts make up the range, and `split_tail` aligned the word.
    unsafe {
        write(shared, body);
        if let Some(word) = word {
            AtomicU64::from_ptr(shared.add(body.len()).cast())
                .store(u64::from_ne_bytes(*word), Release);
        }
        let odd_start = shared.add(bytes.len() - odd.len());
        for (index, byte) in odd.iter().enumerate() {
            // Not an `AtomicU8`, which must not race with the load of a whole word.
            fence(Release);
            bulk::copy(odd_start.add(index), byte, 1);
        }
    }
}

pub(crate) use bulk::fill;

/// The C library's routines. A volatile load of the address keeps the compiler from seeing what they
/// are, so it must assume that they access memory atomically.
mod bulk {
    use libc::{c_int, c_void};

    type Routine<From> = unsafe extern "C" fn(*mut c_void, From, usize) -> *mut c_void;

    static MEMMOVE: Routine<*const c_void> = libc::memmove;
    static MEMSET: Routine<c_int> = libc::memset;

    /// # Safety
    ///
    /// `len` bytes must be readable at `from` and writable at `to`.
    #[inline(always)]
    pub unsafe fn copy(to: *mut u8, from: *const u8, len: usize) {
        // SAFETY: the caller's promise. The call acts as relaxed atomic loads and stores would.
        unsafe { (&raw const MEMMOVE).read_volatile()(to.cast(), from.cast(), len) };
    }

    /// # Safety
    ///
    /// `len` bytes must be writable at `to`.
    #[inline(always)]
    pub unsafe fn fill(to: *mut u8, byte: u8, len: usize) {
        // SAFETY: the caller's promise. The call acts as relaxed atomic stores would.
        unsafe { (&raw const MEMSET).read_volatile()(to.cast(), byte.into(), len) };
    }
}
