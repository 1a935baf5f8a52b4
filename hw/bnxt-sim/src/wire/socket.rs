//! A wire over a Unix stream socket: each frame follows its length, as a big-endian u32.
//!
//! The first to arrive listens, and relays frames between the others as a hub does. When it
//! leaves, one of them takes its place.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::{Error, MAX_FRAME, Stall};

const PREFIX: usize = size_of::<u32>();
const MAX_PEERS: usize = 64;
/// QEMU's own limit. A larger length means that the stream is not framed as we expect.
const MAX_RECORD: usize = 4096 + 65_536;
const INPUT_CAPACITY: usize = 256 * 1024;
/// Above this many unsent bytes for a peer, the wire pushes back.
const OUTPUT_CONGESTED: usize = 256 * 1024;
/// Above this many, frames for it are discarded.
const OUTPUT_CAPACITY: usize = OUTPUT_CONGESTED + 4 * (PREFIX + MAX_FRAME);
/// How often to look for a listener, or for further peers.
const RETRY_EVERY: Duration = Duration::from_millis(20);

pub(super) struct Socket {
    path: PathBuf,
    listener: Option<UnixListener>,
    peers: Vec<Peer>,
    /// The peer to read first, so that none starves the others.
    turn: usize,
    next_retry: Option<Instant>,
}

impl Socket {
    pub(super) fn open(path: &Path) -> Result<Self, Error> {
        let mut socket = Self {
            path: path.to_owned(),
            listener: None,
            peers: Vec::new(),
            turn: 0,
            next_retry: None,
        };
        socket.connect_or_listen().map_err(|source| Error {
            step: format!("use {} as the software NIC's wire", path.display()),
            source,
            remedy: "give socket= a path of under 108 bytes, in a folder that you can write to, \
                     that names a socket or nothing",
        })?;
        Ok(socket)
    }

    /// Whether a sender should wait.
    pub(super) fn is_congested(&mut self, now: Instant) -> bool {
        self.peers.iter_mut().any(|peer| peer.is_congested(now))
    }

    pub(super) fn has_output(&self) -> bool {
        self.peers.iter().any(|peer| !peer.output.is_empty())
    }

    /// Queues a frame for every peer. False if none took it.
    pub(super) fn push(&mut self, frame: &[u8]) -> bool {
        if self.peers.is_empty() {
            self.accept();
        }
        self.peers
            .iter_mut()
            .fold(false, |any, peer| peer.push(frame) | any)
    }

    /// Writes what is queued, and notices peers that came or went.
    pub(super) fn flush(&mut self, now: Instant) {
        self.peers.iter_mut().for_each(Peer::write);
        self.peers.retain(|peer| !peer.is_closed);
        if self.next_retry.is_some_and(|retry| now < retry) {
            return;
        }
        self.next_retry = Some(now + RETRY_EVERY);
        if self.listener.is_some() {
            self.accept();
        } else if self.peers.is_empty()
            && let Err(error) = self.connect_or_listen()
        {
            tracing::debug!("cannot rejoin the wire at {}: {error}", self.path.display());
        }
    }

    /// Reads the next frame into `frame`, if there is one.
    pub(super) fn receive(&mut self, frame: &mut Vec<u8>) -> bool {
        if self.peers.is_empty() {
            self.accept();
        }
        for _ in 0..self.peers.len() {
            self.turn = (self.turn + 1) % self.peers.len();
            if self.peers[self.turn].read(frame) {
                for (_, peer) in self
                    .peers
                    .iter_mut()
                    .enumerate()
                    .filter(|(i, _)| *i != self.turn)
                {
                    peer.push(frame);
                }
                return true;
            }
        }
        false
    }

    pub(super) fn descriptors(&self) -> Vec<RawFd> {
        let listener = self.listener.iter().filter(|_| self.peers.is_empty());
        let peers = self.peers.iter().map(|peer| peer.stream.as_raw_fd());
        listener.map(AsRawFd::as_raw_fd).chain(peers).collect()
    }

    fn accept(&mut self) {
        while let Some(Ok((stream, _))) = self.listener.as_ref().map(UnixListener::accept) {
            if self.peers.len() < MAX_PEERS {
                self.peers.extend(Peer::new(stream).ok());
            }
        }
    }

    fn connect_or_listen(&mut self) -> io::Result<()> {
        // Two that arrive together must not both listen. Whoever finds the folder locked tries
        // again from `flush`.
        let folder = self
            .path
            .parent()
            .filter(|parent| !parent.as_os_str().is_empty());
        let folder = File::open(folder.unwrap_or(Path::new(".")))?;
        if matches!(folder.try_lock(), Err(fs::TryLockError::WouldBlock)) {
            return Ok(());
        }
        match UnixStream::connect(&self.path) {
            Ok(stream) => {
                self.peers.push(Peer::new(stream)?);
                return Ok(());
            }
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
                if !fs::symlink_metadata(&self.path)?.file_type().is_socket() {
                    return Err(io::Error::other("it exists and is not a socket"));
                }
                fs::remove_file(&self.path)?;
            }
            Err(error) => return Err(error),
        }
        self.listener
            .insert(UnixListener::bind(&self.path)?)
            .set_nonblocking(true)
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.peers.iter_mut().for_each(Peer::write);
        if self.listener.is_some() {
            // A file that stays behind is replaced by the next to arrive.
            let _ = fs::remove_file(&self.path);
        }
    }
}

struct Peer {
    stream: UnixStream,
    input: Box<[u8]>,
    /// The part of `input` that has been read from the socket and not yet delivered.
    unread: std::ops::Range<usize>,
    output: Vec<u8>,
    stall: Stall,
    is_closed: bool,
}

impl Peer {
    fn new(stream: UnixStream) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        Ok(Self {
            stream,
            input: vec![0; INPUT_CAPACITY].into(),
            unread: 0..0,
            output: Vec::with_capacity(OUTPUT_CAPACITY),
            stall: Stall::default(),
            is_closed: false,
        })
    }

    fn is_congested(&mut self, now: Instant) -> bool {
        if self.output.len() < OUTPUT_CONGESTED {
            self.stall.clear();
            return false;
        }
        !self.stall.is_stuck(now)
    }

    fn push(&mut self, frame: &[u8]) -> bool {
        let fits = self.output.len() + PREFIX + frame.len() <= OUTPUT_CAPACITY;
        if fits {
            self.output.extend((frame.len() as u32).to_be_bytes());
            self.output.extend(frame);
        }
        fits
    }

    fn write(&mut self) {
        if self.output.is_empty() {
            return;
        }
        match self.stream.write(&self.output) {
            Ok(written) => drop(self.output.drain(..written)),
            Err(error) if is_transient(&error) => {}
            // What it sent before it left is still to be read; reading then finds the end.
            Err(_) => self.output.clear(),
        }
    }

    fn read(&mut self, frame: &mut Vec<u8>) -> bool {
        self.take_frame(frame) || (self.fill() && self.take_frame(frame))
    }

    fn take_frame(&mut self, frame: &mut Vec<u8>) -> bool {
        while let Some((prefix, rest)) = self.input[self.unread.clone()].split_first_chunk() {
            let length = u32::from_be_bytes(*prefix) as usize;
            self.is_closed |= length > MAX_RECORD;
            let Some(record) = rest.get(..length).filter(|_| !self.is_closed) else {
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
        match self.stream.read(&mut self.input[self.unread.end..]) {
            Ok(count) if count > 0 => {
                self.unread.end += count;
                return true;
            }
            Err(error) if is_transient(&error) => {}
            Ok(_) | Err(_) => self.is_closed = true,
        }
        false
    }
}

fn is_transient(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
}
