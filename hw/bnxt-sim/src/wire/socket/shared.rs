//! Two rings of frames, one for each direction, in memory that two processes share.
//!
//! The other process may die or write anything at any moment. So frames are copied in and out, each
//! side keeps its own position to itself, and what it reads of the other's is checked.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use bnxt_dma::Mapping;
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};

use crate::wire::MAX_FRAME;
use crate::wire::cache::{self, LINE};

/// Room for eight 64 KiB messages.
const CAPACITY: u64 = 512 * 1024;
/// A record is a length, then the frame, padded to a multiple of this.
const PREFIX: usize = size_of::<u32>();
/// A record that starts near the end runs on into spare room instead of wrapping.
const LONGEST_RECORD: usize = PREFIX + MAX_FRAME;
/// Each side shows its progress after this many bytes, so that both work at once.
const PUBLISH_EVERY: u64 = 32 * 1024;
/// How many bytes ahead each side asks for cache lines.
const LOOKAHEAD: u64 = 1536;

/// Keeps a word off its neighbours' cache lines, adjacent-line prefetch included.
const APART: usize = 2 * LINE;
/// Where a ring has the count of bytes written, and of bytes read. Neither wraps.
pub(super) const WRITTEN_AT: usize = 0;
pub(super) const READ_AT: usize = APART;
/// Not zero while the reader wants to be woken.
const ALARM_AT: usize = 2 * APART;
pub(super) const RECORDS_AT: usize = 3 * APART;
pub(super) const RING_SIZE: usize =
    (RECORDS_AT + CAPACITY as usize + LONGEST_RECORD).next_multiple_of(APART);
pub(super) const FILE_SIZE: usize = 2 * RING_SIZE;

/// The other process has written something impossible.
#[derive(Clone, Copy, Debug)]
pub(super) struct Corrupt;

/// Makes the memory, and the listener's ends of its rings.
pub(super) fn create() -> io::Result<(File, Writer, Reader)> {
    let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING;
    let file = File::from(memfd_create("bnxt-sim-wire", flags)?);
    file.set_len(FILE_SIZE as u64)?;
    let seals = SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SEAL;
    fcntl(&file, FcntlArg::F_ADD_SEALS(seals))?;
    let [first, second] = map(&file)?;
    Ok((file, Writer::new(first), Reader::new(second)))
}

/// The other ends of the rings that [`create`] made.
pub(super) fn open(file: &File) -> io::Result<(Writer, Reader)> {
    // Touching a page that has been cut off would raise SIGBUS.
    let seals = SealFlag::from_bits_retain(fcntl(file, FcntlArg::F_GET_SEALS)?);
    if !seals.contains(SealFlag::F_SEAL_SHRINK) || file.metadata()?.len() != FILE_SIZE as u64 {
        return Err(io::Error::other("it is not sealed at the right size"));
    }
    let [first, second] = map(file)?;
    Ok((Writer::new(second), Reader::new(first)))
}

fn map(file: &File) -> io::Result<[Ring; 2]> {
    let memory = Arc::new(Mapping::of_file(file, 0, FILE_SIZE)?);
    Ok([0, RING_SIZE].map(|start| Ring {
        memory: Arc::clone(&memory),
        start,
    }))
}

#[inline]
fn record_size(frame: usize) -> u64 {
    (PREFIX + frame).next_multiple_of(PREFIX) as u64
}

struct Ring {
    memory: Arc<Mapping>,
    start: usize,
}

impl Ring {
    #[inline]
    fn load(&self, at: usize) -> u64 {
        self.memory.load_u64(self.start + at)
    }

    #[inline]
    fn store(&self, at: usize, value: u64) {
        self.memory.store_u64(self.start + at, value);
    }

    /// Where in the memory the record at `position` is.
    #[inline]
    fn record(&self, position: u64) -> usize {
        self.start + RECORDS_AT + (position % CAPACITY) as usize
    }

    /// Moves `asked` on to `end`, calling `ask` for each cache line on the way.
    #[inline]
    fn prefetch(&self, asked: &mut u64, end: u64, ask: impl Fn(*const u8)) {
        while *asked < end {
            ask(self.memory.as_ptr().wrapping_add(self.record(*asked)));
            *asked = (*asked | (LINE as u64 - 1)) + 1;
        }
    }
}

pub(super) struct Writer {
    ring: Ring,
    position: u64,
    published: u64,
    /// The position at the end of the last burst.
    flushed: u64,
    prefetched: u64,
    /// The reader's position when last seen.
    read: u64,
}

impl Writer {
    fn new(ring: Ring) -> Self {
        Self {
            ring,
            position: 0,
            published: 0,
            flushed: 0,
            prefetched: 0,
            read: 0,
        }
    }

    /// Whether a frame of `length` bytes fits.
    #[inline]
    pub(super) fn has_room(&mut self, length: usize) -> Result<bool, Corrupt> {
        let end = self.position + record_size(length);
        if end - self.read > CAPACITY {
            let read = self.ring.load(READ_AT);
            if !(self.read..=self.published).contains(&read) {
                return Err(Corrupt);
            }
            self.read = read;
        }
        Ok(end - self.read <= CAPACITY)
    }

    /// Queues a copy of `frame`, of up to [`MAX_FRAME`] bytes. False if there is no room.
    #[inline]
    pub(super) fn push(&mut self, frame: &[u8]) -> Result<bool, Corrupt> {
        if !self.has_room(frame.len())? {
            return Ok(false);
        }
        let (memory, record) = (&self.ring.memory, self.ring.record(self.position));
        memory.store_u32(record, frame.len() as u32);
        memory.copy_in(record + PREFIX, frame);
        self.position += record_size(frame.len());
        if self.position - self.published >= PUBLISH_EVERY {
            self.publish();
        }
        self.prefetched = self.prefetched.max(self.position);
        let end = (self.position + LOOKAHEAD).min(self.read + CAPACITY);
        (self.ring).prefetch(&mut self.prefetched, end, cache::prefetch_for_write);
        Ok(true)
    }

    #[inline]
    fn publish(&mut self) {
        self.published = self.position;
        self.ring.store(WRITTEN_AT, self.position);
    }

    /// Ends a burst, and says whether the reader must be woken for it.
    #[inline]
    pub(super) fn flush(&mut self) -> bool {
        if self.flushed == self.position {
            return false;
        }
        self.flushed = self.position;
        self.publish();
        // With the fence in `set_alarm`: either we see the alarm, or the reader sees the burst.
        fence(Ordering::SeqCst);
        let is_asleep = self.ring.load(ALARM_AT) != 0;
        if is_asleep {
            self.ring.store(ALARM_AT, 0);
        }
        is_asleep
    }
}

pub(super) struct Reader {
    ring: Ring,
    position: u64,
    published: u64,
    prefetched: u64,
    /// The writer's position when last seen.
    written: u64,
}

impl Reader {
    fn new(ring: Ring) -> Self {
        Self {
            ring,
            position: 0,
            published: 0,
            prefetched: 0,
            written: 0,
        }
    }

    /// Asks the writer for a wake-up after its next burst. [`Self::look`] once more afterwards.
    pub(super) fn set_alarm(&self) {
        self.ring.store(ALARM_AT, 1);
        fence(Ordering::SeqCst);
    }

    /// Whether a frame is waiting. [`Self::take`] gives only those that this has seen.
    #[inline]
    pub(super) fn look(&mut self) -> Result<bool, Corrupt> {
        if self.position == self.written {
            let written = self.ring.load(WRITTEN_AT);
            if written.wrapping_sub(self.position) > CAPACITY {
                return Err(Corrupt);
            }
            self.written = written;
        }
        Ok(self.position != self.written)
    }

    /// Copies the next frame into `frame`, if there is one.
    #[inline]
    pub(super) fn take(&mut self, frame: &mut Vec<u8>) -> Result<bool, Corrupt> {
        if self.position == self.written {
            return Ok(false);
        }
        self.prefetched = self.prefetched.max(self.position);
        let end = (self.position + LOOKAHEAD).min(self.written);
        (self.ring).prefetch(&mut self.prefetched, end, cache::prefetch);
        let (memory, record) = (&self.ring.memory, self.ring.record(self.position));
        let length = memory.load_u32(record) as usize;
        if length > MAX_FRAME || record_size(length) > self.written - self.position {
            return Err(Corrupt);
        }
        frame.resize(length, 0);
        memory.copy_out(record + PREFIX, frame);
        self.position += record_size(length);
        if self.position - self.published >= PUBLISH_EVERY {
            self.published = self.position;
            self.ring.store(READ_AT, self.position);
        }
        Ok(true)
    }
}
