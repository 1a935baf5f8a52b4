//! A switch port's queue of frames, which are built and read in place.
//!
//! There is one reader. Writers take turns by claiming the ring for a burst; a failed claim is
//! back-pressure, so nobody ever waits.

#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use super::MAX_FRAME;

/// Room for four 64 KiB messages, yet small enough to stay in a core's L2 cache.
const CAPACITY: usize = 256 * 1024;
/// Records start on a cache line, so that the two sides never share one.
const LINE: usize = 64;
/// A record is a length, then the frame.
const PREFIX: usize = size_of::<u16>();
/// A record that starts near the end runs on into spare room instead of wrapping.
const LONGEST_RECORD: usize = record_size(MAX_FRAME);
/// A burst is shown to the reader in pieces of this size, so that both sides work at once.
const PUBLISH_EVERY: usize = 4096;

const fn record_size(frame: usize) -> usize {
    (PREFIX + frame).next_multiple_of(LINE)
}

/// Keeps a value off its neighbours' cache lines, adjacent-line prefetch included.
#[derive(Default)]
#[repr(align(128))]
struct Apart<T>(T);

struct Shared {
    bytes: Box<[UnsafeCell<u8>]>,
    /// The offset of the first cache line in `bytes`.
    start: usize,
    claimed: Apart<AtomicBool>,
    /// Bytes ever published. Records from `read` up to here belong to the reader, and the rest
    /// of the ring to the writer that holds the claim.
    written: Apart<AtomicUsize>,
    /// Bytes ever consumed.
    read: Apart<AtomicUsize>,
}

// SAFETY: the claim and the two positions give each byte one owner at a time, and every change of
// owner is a release store seen by an acquire load.
unsafe impl Sync for Shared {}

impl Shared {
    /// The start of the record at `position`. At least `LONGEST_RECORD` bytes follow it.
    #[inline]
    fn record(&self, position: usize) -> *mut u8 {
        UnsafeCell::raw_get(self.bytes.as_ptr()).wrapping_add(self.start + position % CAPACITY)
    }
}

/// Makes an empty ring.
pub(super) fn new() -> (Writer, Reader) {
    let zeroed = Box::new_zeroed_slice(LINE + CAPACITY + LONGEST_RECORD);
    // SAFETY: zero is a valid byte. Pages stay untouched until they are used.
    let bytes: Box<[UnsafeCell<u8>]> = unsafe { zeroed.assume_init() };
    let start = bytes.as_ptr().addr().wrapping_neg() % LINE;
    let (claimed, written, read) = Default::default();
    let shared = Arc::new(Shared {
        bytes,
        start,
        claimed,
        written,
        read,
    });
    (
        Writer::new(shared.clone()),
        Reader {
            shared,
            position: 0,
            written: 0,
        },
    )
}

/// Why a frame cannot be written now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Blocked {
    /// Another writer is in the middle of a burst.
    Busy,
    /// The reader is behind.
    Full,
}

/// One sender's handle on a ring.
pub(super) struct Writer {
    shared: Arc<Shared>,
    has_claim: bool,
    position: usize,
    published: usize,
    /// The reader's position when last seen; it only grows.
    read: usize,
    /// The size of the record that was reserved and not yet committed, or zero.
    reserved: usize,
}

impl Writer {
    fn new(shared: Arc<Shared>) -> Self {
        Self {
            shared,
            has_claim: false,
            position: 0,
            published: 0,
            read: 0,
            reserved: 0,
        }
    }

    /// Claims the ring and checks that a frame of `length` bytes fits.
    #[inline]
    pub(super) fn make_room(&mut self, length: usize) -> Result<(), Blocked> {
        if !self.has_claim {
            if self.shared.claimed.0.swap(true, Acquire) {
                return Err(Blocked::Busy);
            }
            self.has_claim = true;
            self.position = self.shared.written.0.load(Relaxed);
            self.published = self.position;
        }
        let end = self.position + record_size(length);
        if end - self.read > CAPACITY {
            self.read = self.shared.read.0.load(Acquire);
            if end - self.read > CAPACITY {
                return Err(Blocked::Full);
            }
        }
        Ok(())
    }

    /// Lends the next slot. It holds stale bytes, and is abandoned unless committed.
    #[inline]
    pub(super) fn reserve(&mut self, length: usize) -> Result<&mut [u8], Blocked> {
        assert!(length <= MAX_FRAME);
        self.make_room(length)?;
        self.reserved = record_size(length);
        let record = self.shared.record(self.position);
        // SAFETY: the record lies inside `bytes`, whose start is aligned. We hold the claim and
        // the reader has released this stretch; of the records that it still owns, none reaches
        // into the spare room if this one does, as both would hold the ring's last line.
        unsafe {
            record.cast::<u16>().write(length as u16);
            Ok(std::slice::from_raw_parts_mut(record.add(PREFIX), length))
        }
    }

    /// Queues the slot that was last reserved.
    #[inline]
    pub(super) fn commit(&mut self) {
        self.position += std::mem::take(&mut self.reserved);
        if self.position - self.published >= PUBLISH_EVERY {
            self.publish();
        }
    }

    #[inline]
    fn publish(&mut self) {
        if self.published != self.position {
            self.published = self.position;
            self.shared.written.0.store(self.position, Release);
        }
    }

    /// Ends the burst: shows the reader everything and lets other writers in.
    #[inline]
    pub(super) fn release(&mut self) {
        if self.has_claim {
            self.publish();
            self.has_claim = false;
            self.reserved = 0;
            self.shared.claimed.0.store(false, Release);
        }
    }
}

impl Clone for Writer {
    /// Another handle, which does not share this one's claim.
    fn clone(&self) -> Self {
        Self::new(self.shared.clone())
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.release();
    }
}

/// The receiving end of a ring.
pub(super) struct Reader {
    shared: Arc<Shared>,
    position: usize,
    /// The writers' position when last seen.
    written: usize,
}

impl Reader {
    /// Whether a frame is waiting. The next drain ends with those that are waiting now.
    #[inline]
    pub(super) fn look(&mut self) -> bool {
        if self.position == self.written {
            self.written = self.shared.written.0.load(Acquire);
        }
        self.position != self.written
    }

    /// Lends up to `budget` frames to `deliver`, and returns how many.
    #[inline]
    pub(super) fn drain(&mut self, budget: usize, mut deliver: impl FnMut(&[u8])) -> usize {
        self.look();
        let mut count = 0;
        while count < budget && self.position != self.written {
            let record = self.shared.record(self.position);
            // SAFETY: a writer published this record, with a length of at most `MAX_FRAME`, and
            // none touches it again until `read` has passed it.
            let frame = unsafe {
                std::slice::from_raw_parts(record.add(PREFIX), record.cast::<u16>().read().into())
            };
            self.position += record_size(frame.len());
            deliver(frame);
            self.shared.read.0.store(self.position, Release);
            count += 1;
        }
        count
    }
}
