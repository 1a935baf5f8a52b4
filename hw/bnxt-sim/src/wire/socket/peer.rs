//! One connection of a socket wire, and its move from the socket to shared memory.
//!
//! Each side's first empty record says that its later frames are in the ring, so none is lost or
//! overtaken. Later empty records wake a reader that sleeps, and the socket's end says that the
//! process has gone.

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::{SocketAddr, UnixStream};
use std::path::Path;
use std::time::Instant;

use bnxt_vfio::EventFd;

use super::offer;
use super::shared::{self, Corrupt, Reader, Writer};
use super::stream::Stream;
use crate::wire::{MAX_FRAME, Stall};

/// The wire pushes back unless a frame, a duplicate and one that was held back all fit.
const LEAST_ROOM: usize = 4 * MAX_FRAME;

/// Where the peer's frames come from.
enum Input {
    /// The socket, whose first bytes may offer shared memory.
    Undecided,
    /// The socket, and after an empty record the ring, if there is one.
    Socket(Option<Reader>),
    Ring(Reader),
    Closed,
}

pub(super) struct Peer {
    stream: Stream,
    input: Input,
    /// Takes our frames in place of the socket.
    ring: Option<Writer>,
    stall: Stall,
    /// The shared memory could not be used, or held junk.
    pub has_bad_memory: bool,
}

impl Peer {
    fn new(socket: UnixStream, input: Input, ring: Option<Writer>) -> io::Result<Self> {
        Ok(Self {
            stream: Stream::new(socket)?,
            input,
            ring,
            stall: Stall::default(),
            has_bad_memory: false,
        })
    }

    pub(super) fn connect(path: &Path, wants_memory: bool) -> io::Result<Self> {
        match wants_memory {
            true => Self::new(offer::connect(path)?, Input::Undecided, None),
            false => Self::new(UnixStream::connect(path)?, Input::Socket(None), None),
        }
    }

    pub(super) fn accept(socket: UnixStream, address: &SocketAddr) -> io::Result<Self> {
        let make_offer = || {
            let (memory, writer, reader) = shared::create()?;
            offer::send(&socket, &memory).map(|()| (writer, reader))
        };
        let (writer, reader) = (offer::is_wanted(address).then(make_offer))
            .and_then(|offered| {
                let note = |error: &_| tracing::debug!("cannot share memory on a wire: {error}");
                offered.inspect_err(note).ok()
            })
            .unzip();
        Self::new(socket, Input::Socket(reader), writer)
    }

    #[inline]
    pub(super) fn is_closed(&self) -> bool {
        matches!(self.input, Input::Closed)
    }

    #[cfg(test)]
    pub(super) fn shares_memory(&self) -> bool {
        matches!(self.input, Input::Ring(_))
    }

    pub(super) fn descriptor(&self) -> RawFd {
        self.stream.socket.as_raw_fd()
    }

    pub(super) fn has_output(&self) -> bool {
        self.stream.has_output()
    }

    #[inline]
    pub(super) fn is_congested(&mut self, now: Instant) -> bool {
        let has_room = match &mut self.ring {
            Some(ring) => ring.has_room(LEAST_ROOM),
            None => Ok(self.stream.has_room()),
        };
        if self.checked(has_room) {
            self.stall.clear();
            return false;
        }
        !self.stall.is_stuck(now)
    }

    /// Queues a frame. False if there is no room.
    #[inline]
    pub(super) fn push(&mut self, frame: &[u8]) -> bool {
        let pushed = match &mut self.ring {
            Some(ring) => ring.push(frame),
            None => Ok(self.stream.push(frame)),
        };
        self.checked(pushed)
    }

    /// Shows the peer what is queued.
    #[inline]
    pub(super) fn flush(&mut self) {
        // Bytes that have yet to be written will wake it as well.
        if self.ring.as_mut().is_some_and(Writer::flush) && !self.stream.has_output() {
            self.stream.push_empty_record();
        }
        if self.stream.has_output() {
            self.stream.write();
        }
    }

    /// False if there is surely no frame. [`Self::read`] takes from a ring only what this has seen.
    #[inline]
    pub(super) fn look(&mut self) -> bool {
        let Input::Ring(ring) = &mut self.input else {
            return !self.is_closed();
        };
        let has_frames = ring.look();
        let has_frames = self.checked(has_frames);
        if !has_frames && self.stream.has_ended {
            self.input = Input::Closed;
        }
        has_frames
    }

    /// Reads the next frame into `frame`, if there is one.
    #[inline]
    pub(super) fn read(&mut self, frame: &mut Vec<u8>, sleeper: Option<&EventFd>) -> bool {
        if !matches!(self.input, Input::Ring(_)) && self.read_socket(frame, sleeper) {
            return true;
        }
        let Input::Ring(ring) = &mut self.input else {
            return false;
        };
        let taken = ring.take(frame);
        self.checked(taken)
    }

    /// Has the next frame make [`Self::descriptor`] readable. False if there is work already.
    pub(super) fn set_alarm(&mut self) -> bool {
        let Input::Ring(ring) = &self.input else {
            return !self.is_closed();
        };
        // Only the sleeper takes wake-ups off the socket, so no other thread can cost it one.
        self.stream.discard_input();
        ring.set_alarm();
        !self.look() && !self.is_closed()
    }

    /// Nobody reads the socket beside a ring while they poll.
    pub(super) fn check_hang_up(&mut self) {
        if matches!(self.input, Input::Ring(_)) {
            self.stream.check_hang_up();
        }
    }

    fn read_socket(&mut self, frame: &mut Vec<u8>, sleeper: Option<&EventFd>) -> bool {
        if matches!(self.input, Input::Undecided) {
            match self.stream.read_offer() {
                None => {}
                Some(None) => self.input = Input::Socket(None),
                Some(Some(memory)) => match memory.and_then(|memory| shared::open(&memory)) {
                    Ok((writer, reader)) => {
                        self.stream.push_empty_record();
                        (self.ring, self.input) = (Some(writer), Input::Socket(Some(reader)));
                    }
                    Err(error) => self.give_up_memory(&error.to_string()),
                },
            }
        }
        if let Input::Socket(next) = &mut self.input
            && self.stream.read(frame)
        {
            let Some(ring) = next.take_if(|_| frame.is_empty()) else {
                return true;
            };
            self.input = Input::Ring(ring);
            // It has set no alarm on this ring.
            sleeper.inspect(|sleeper| sleeper.signal());
            self.look();
        } else if self.stream.has_ended {
            self.input = Input::Closed;
        }
        false
    }

    #[inline]
    fn checked(&mut self, outcome: Result<bool, Corrupt>) -> bool {
        outcome.unwrap_or_else(|Corrupt| {
            self.give_up_memory("a position or length in it is impossible");
            false
        })
    }

    #[cold]
    fn give_up_memory(&mut self, reason: &str) {
        if !std::mem::replace(&mut self.has_bad_memory, true) {
            tracing::warn!(
                "the software NIC hangs up on a process on its wire, as the memory that they \
                 share cannot be used: {reason}"
            );
        }
        self.input = Input::Closed;
    }
}
