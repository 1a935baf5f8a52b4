//! Records on a Unix stream socket: each follows its length, as a big-endian u32.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::offer;
use crate::wire::MAX_FRAME;

const PREFIX: usize = size_of::<u32>();
pub(super) const EMPTY_RECORD: [u8; PREFIX] = [0; PREFIX];
/// QEMU's own limit. A larger length means that the stream is not framed as we expect.
const MAX_RECORD: usize = 4096 + 65_536;
const INPUT_CAPACITY: usize = 256 * 1024;
/// Above this many unsent bytes, the wire pushes back.
const OUTPUT_CONGESTED: usize = 256 * 1024;
/// Above this many, frames are discarded.
const OUTPUT_CAPACITY: usize = OUTPUT_CONGESTED + 4 * (PREFIX + MAX_FRAME);

pub(super) struct Stream {
    pub socket: UnixStream,
    /// Nothing more will come, or it is not framed.
    pub has_ended: bool,
    input: Box<[u8]>,
    /// The part of `input` that has been read from the socket and not yet delivered.
    unread: std::ops::Range<usize>,
    output: Vec<u8>,
}

impl Stream {
    pub(super) fn new(socket: UnixStream) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self {
            socket,
            has_ended: false,
            input: vec![0; INPUT_CAPACITY].into(),
            unread: 0..0,
            output: Vec::with_capacity(OUTPUT_CAPACITY + PREFIX),
        })
    }

    #[inline]
    pub(super) fn has_output(&self) -> bool {
        !self.output.is_empty()
    }

    pub(super) fn has_room(&self) -> bool {
        self.output.len() < OUTPUT_CONGESTED
    }

    /// Queues a frame. False if there is no room.
    pub(super) fn push(&mut self, frame: &[u8]) -> bool {
        let fits = self.output.len() + PREFIX + frame.len() <= OUTPUT_CAPACITY;
        if fits {
            self.output.extend((frame.len() as u32).to_be_bytes());
            self.output.extend(frame);
        }
        fits
    }

    pub(super) fn push_empty_record(&mut self) {
        self.output.extend(EMPTY_RECORD);
    }

    pub(super) fn write(&mut self) {
        match self.socket.write(&self.output) {
            Ok(written) => drop(self.output.drain(..written)),
            Err(error) if is_transient(&error) => {}
            // What it sent before it left is still to be read; reading then finds the end.
            Err(_) => self.output.clear(),
        }
    }

    /// Reads the next record into `frame`, if there is one.
    pub(super) fn read(&mut self, frame: &mut Vec<u8>) -> bool {
        self.take_frame(frame) || (self.fill() && self.take_frame(frame))
    }

    /// The first read. Once bytes have come, it gives the shared memory that they offer, if any.
    pub(super) fn read_offer(&mut self) -> Option<Option<io::Result<File>>> {
        let mut memory = None;
        let outcome = offer::receive(&self.socket, &mut self.input).map(|(count, offered)| {
            memory = offered;
            count
        });
        self.note_read(outcome).then_some(memory)
    }

    /// Throws away what has come, so that the socket is readable only when more does.
    pub(super) fn discard_input(&mut self) {
        self.unread = 0..0;
        self.fill();
    }

    /// Notices that the other end has gone, without reading.
    pub(super) fn check_hang_up(&mut self) {
        let mut errors = [PollFd::new(self.socket.as_fd(), PollFlags::empty())];
        self.has_ended |= poll(&mut errors, PollTimeout::ZERO) == Ok(1);
    }

    fn take_frame(&mut self, frame: &mut Vec<u8>) -> bool {
        while let Some((prefix, rest)) = self.input[self.unread.clone()].split_first_chunk() {
            let length = u32::from_be_bytes(*prefix) as usize;
            self.has_ended |= length > MAX_RECORD;
            let Some(record) = rest.get(..length).filter(|_| !self.has_ended) else {
                break;
            };
            self.unread.start += PREFIX + length;
            if length <= MAX_FRAME {
                record.clone_into(frame);
                return true;
            }
        }
        false
    }

    fn fill(&mut self) -> bool {
        self.input.copy_within(self.unread.clone(), 0);
        self.unread = 0..self.unread.len();
        let outcome = self.socket.read(&mut self.input[self.unread.end..]);
        self.note_read(outcome)
    }

    fn note_read(&mut self, outcome: io::Result<usize>) -> bool {
        match outcome {
            Ok(count) if count > 0 => {
                self.unread.end += count;
                return true;
            }
            Err(error) if is_transient(&error) => {}
            Ok(_) | Err(_) => self.has_ended = true,
        }
        false
    }
}

fn is_transient(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
}
