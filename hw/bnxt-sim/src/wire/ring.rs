//! A switch port's queue of frames, which are built and read in place.
//!
//! There is one reader. Writers take turns by claiming the ring for a burst; a failed claim is
//! back-pressure, so nobody ever waits. What costs time is moving cache lines between the two
//! cores, so records are packed and both sides ask for their lines ahead.

#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};

use bnxt_vfio::EventFd;

use super::cache::{self, LINE};
use super::{Alarm, MAX_FRAME};

/// Room for eight 64 KiB messages.
const CAPACITY: usize = 512 * 1024;
/// A record is a length, then the frame.
const PREFIX: usize = size_of::<u16>();
/// A record that starts near the end runs on into spare room instead of wrapping.
const LONGEST_RECORD: usize = PREFIX + MAX_FRAME + LINE;
/// Frames of this size or more are better sent with [`Writer::push`] than built in place.
pub(super) const LARGE_FRAME: usize = 2048;
/// Each side shows its progress after this many bytes, so that both work at once.
const PUBLISH_EVERY: usize = 32 * 1024;
/// How many bytes ahead each side asks for cache lines.
const LOOKAHEAD: usize = 1536;
/// In place of the writers' position, while one of them has it.
const CLAIMED: usize = usize::MAX;

/// Where the record ends that starts at `position`. A large one fills its last cache line.
#[inline]
fn end_of(position: usize, frame: usize) -> usize {
    let alignment = if frame < LARGE_FRAME { PREFIX } else { LINE };
    (position + PREFIX + frame + alignment - 1) & !(alignment - 1)
}

/// Keeps a value off its neighbours' cache lines, adjacent-line prefetch included.
#[derive(Default)]
#[repr(align(128))]
struct Apart<T>(T);

/// Positions count bytes, and never wrap.
struct Shared {
    bytes: Box<[UnsafeCell<u8>]>,
    /// The offset of the first cache line in `bytes`.
    start: usize,
    /// Where the next writer goes on, or [`CLAIMED`].
    claim: Apart<AtomicUsize>,
    /// Records from `read` up to here belong to the reader, and the rest of the ring to the writer
    /// that holds the claim.
    written: Apart<AtomicUsize>,
    read: Apart<AtomicUsize>,
    /// Wakes the reader at the end of a burst.
    alarm: Alarm,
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

    /// Moves `asked` on to `end`, calling `ask` for each cache line on the way.
    #[inline(always)]
    fn prefetch(&self, asked: &mut usize, end: usize, ask: impl Fn(*const u8)) {
        while *asked < end {
            ask(self.record(*asked));
            *asked = (*asked | (LINE - 1)) + 1;
        }
    }
}

/// Makes an empty ring.
pub(super) fn new() -> (Writer, Reader) {
    let zeroed = Box::new_zeroed_slice(LINE + CAPACITY + LONGEST_RECORD);
    // SAFETY: zero is a valid byte. Pages stay untouched until they are used.
    let bytes: Box<[UnsafeCell<u8>]> = unsafe { zeroed.assume_init() };
    let start = bytes.as_ptr().addr().wrapping_neg() % LINE;
    let (claim, written, read) = Default::default();
    let shared = Arc::new(Shared {
        bytes,
        start,
        claim,
        written,
        read,
        alarm: Alarm::default(),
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
    prefetched: usize,
    /// The reader's position when last seen; it only grows.
    read: usize,
    /// The end of the record that was reserved, or else `position`.
    reserved: usize,
    /// Stores that bypass the cache have been made since the last publication.
    has_streamed: bool,
}

impl Writer {
    fn new(shared: Arc<Shared>) -> Self {
        Self {
            shared,
            has_claim: false,
            position: 0,
            published: 0,
            prefetched: 0,
            read: 0,
            reserved: 0,
            has_streamed: false,
        }
    }

    /// Whether it is in the middle of a burst.
    #[inline(always)]
    pub(super) fn has_claim(&self) -> bool {
        self.has_claim
    }

    /// Claims the ring and checks that a frame of `length` bytes fits.
    #[inline(always)]
    pub(super) fn make_room(&mut self, length: usize) -> Result<(), Blocked> {
        if !self.has_claim {
            let position = self.shared.claim.0.swap(CLAIMED, SeqCst);
            if position == CLAIMED {
                return Err(Blocked::Busy);
            }
            self.has_claim = true;
            (self.position, self.published, self.reserved) = (position, position, position);
        }
        let end = end_of(self.position, length);
        if end - self.read > CAPACITY {
            self.read = self.shared.read.0.load(Acquire);
            if end - self.read > CAPACITY {
                return Err(Blocked::Full);
            }
        }
        Ok(())
    }

    /// Lends the next slot. It holds stale bytes, and is abandoned unless committed.
    #[inline(always)]
    pub(super) fn reserve(&mut self, length: usize) -> Result<&mut [u8], Blocked> {
        let (prefix, frame) = self.reserve_record(length)?.split_at_mut(PREFIX);
        prefix.copy_from_slice(&(length as u16).to_ne_bytes());
        Ok(&mut frame[..length])
    }

    #[inline(always)]
    fn reserve_record(&mut self, length: usize) -> Result<&mut [u8], Blocked> {
        assert!(length <= MAX_FRAME);
        self.make_room(length)?;
        self.reserved = end_of(self.position, length);
        // SAFETY: the record lies inside `bytes`. We hold the claim and the reader has released
        // this stretch; of the records that it still owns, none reaches into the spare room if
        // this one does, as both would hold the ring's last byte.
        Ok(unsafe {
            std::slice::from_raw_parts_mut(
                self.shared.record(self.position),
                self.reserved - self.position,
            )
        })
    }

    /// Queues the slot that was last reserved.
    #[inline(always)]
    pub(super) fn commit(&mut self) {
        self.advance();
        self.prefetched = self.prefetched.max(self.position);
        let end = (self.position + LOOKAHEAD).min(self.read + CAPACITY);
        self.shared
            .prefetch(&mut self.prefetched, end, cache::prefetch_for_write);
    }

    /// Queues a copy of `frame`.
    pub(super) fn push(&mut self, frame: &[u8]) -> Result<(), Blocked> {
        self.make_room(frame.len())?;
        if frame.len() < LARGE_FRAME || !self.position.is_multiple_of(LINE) {
            self.reserve(frame.len())?.copy_from_slice(frame);
            self.advance();
            return Ok(());
        }
        // Between distant cores, memory carries more than taking each line from the other's cache.
        let (head, rest) = frame.split_at(LINE - PREFIX);
        let (middle, tail) = rest.as_chunks();
        let [mut first, mut last] = [[0; LINE]; 2];
        first[..PREFIX].copy_from_slice(&(frame.len() as u16).to_ne_bytes());
        first[PREFIX..].copy_from_slice(head);
        last[..tail.len()].copy_from_slice(tail);
        self.has_streamed = true;
        let lines = self.reserve_record(frame.len())?.as_chunks_mut().0;
        let (to_first, lines) = lines.split_at_mut(1);
        let (to_middle, to_last) = lines.split_at_mut(middle.len());
        // SAFETY: nothing reads the record before it is published, which fences first. A frame
        // that ends with a line has no last one.
        unsafe {
            cache::stream(to_first, &[first]);
            cache::stream(to_middle, middle);
            cache::stream(to_last, &[last]);
        }
        self.advance();
        Ok(())
    }

    #[inline(always)]
    fn advance(&mut self) {
        self.position = self.reserved;
        if self.position - self.published >= PUBLISH_EVERY {
            self.publish();
        }
    }

    #[inline]
    fn publish(&mut self) {
        if std::mem::take(&mut self.has_streamed) {
            cache::finish_streaming();
        }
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
            self.reserved = self.position;
            self.shared.claim.0.store(self.position, Release);
            self.shared.alarm.raise();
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
    /// Has the next burst signal `sleeper`. False if one has come or begun, which may not.
    pub(super) fn set_alarm(&self, sleeper: &EventFd) -> bool {
        self.shared.alarm.set(sleeper);
        self.shared.claim.0.load(SeqCst) == self.position
    }

    /// Whether a frame is waiting. The next drain ends with those that are waiting now.
    #[inline]
    pub(super) fn look(&mut self) -> bool {
        if self.position == self.written {
            self.written = self.shared.written.0.load(Acquire);
        }
        self.position != self.written
    }

    /// Lends up to `budget` frames to `deliver`, and returns how many.
    #[inline(always)]
    pub(super) fn drain(&mut self, budget: usize, mut deliver: impl FnMut(&[u8])) -> usize {
        self.look();
        let (mut count, mut prefetched, mut published) = (0, self.position, self.position);
        while count < budget && self.position != self.written {
            prefetched = prefetched.max(self.position);
            let end = (self.position + LOOKAHEAD).min(self.written);
            self.shared.prefetch(&mut prefetched, end, cache::prefetch);
            let record = self.shared.record(self.position);
            // SAFETY: a writer published this record, at an even position and with a length of at
            // most `MAX_FRAME`, and none touches it again until `read` has passed it.
            let frame = unsafe {
                std::slice::from_raw_parts(record.add(PREFIX), record.cast::<u16>().read().into())
            };
            self.position = end_of(self.position, frame.len());
            deliver(frame);
            count += 1;
            if count == budget
                || self.position == self.written
                || self.position - published >= PUBLISH_EVERY
            {
                published = self.position;
                self.shared.read.0.store(published, Release);
            }
        }
        count
    }
}
