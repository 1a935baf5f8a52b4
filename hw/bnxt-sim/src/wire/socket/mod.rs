//! A wire over a Unix stream socket, framed as QEMU's `-netdev stream`.
//!
//! The first to arrive listens, and relays frames between the others as a hub does. When it
//! leaves, one of them takes its place. Where both ends of a connection are software NICs, they
//! move their frames to shared memory.

mod offer;
mod peer;
mod sender;
mod shared;
mod stream;
#[cfg(test)]
mod tests;

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use bnxt_vfio::EventFd;

use super::Error;
use peer::Peer;
pub(super) use sender::Sender;

const MAX_PEERS: usize = 64;
/// How often to look for a listener, for further peers, and for peers that have gone.
const RETRY_EVERY: Duration = Duration::from_millis(20);

pub(super) struct Socket {
    path: PathBuf,
    listener: Option<UnixListener>,
    peers: Vec<Peer>,
    /// The peer to read first, so that none starves the others.
    turn: usize,
    next_retry: Option<Instant>,
    /// False once shared memory has failed.
    wants_memory: bool,
    /// Told when another thread changes what there is to wait for.
    sleeper: Option<EventFd>,
}

impl Socket {
    pub(super) fn open(path: &Path) -> Result<Self, Error> {
        let mut socket = Self {
            path: path.to_owned(),
            listener: None,
            peers: Vec::new(),
            turn: 0,
            next_retry: None,
            wants_memory: true,
            sleeper: None,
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
    fn is_congested(&mut self, now: Instant) -> bool {
        self.peers.iter_mut().any(|peer| peer.is_congested(now))
    }

    fn has_output(&self) -> bool {
        self.peers.iter().any(Peer::has_output)
    }

    /// Queues a frame for every peer. False if none took it.
    fn push(&mut self, frame: &[u8]) -> bool {
        if self.peers.is_empty() {
            self.accept();
        }
        self.peers
            .iter_mut()
            .fold(false, |any, peer| peer.push(frame) | any)
    }

    /// Writes what is queued, and notices peers that came or went.
    fn flush(&mut self, now: Instant) {
        self.peers.iter_mut().for_each(Peer::flush);
        if self.peers.iter().any(Peer::is_closed) {
            self.remove_closed();
        }
        if self.next_retry.is_none_or(|retry| now >= retry) {
            self.review(now);
        }
    }

    #[cold]
    fn remove_closed(&mut self) {
        self.wants_memory &= !self.peers.iter().any(|peer| peer.has_bad_memory);
        self.peers.retain(|peer| !peer.is_closed());
        self.wake_sleeper();
    }

    #[cold]
    fn review(&mut self, now: Instant) {
        self.next_retry = Some(now + RETRY_EVERY);
        self.peers.iter_mut().for_each(Peer::check_hang_up);
        if self.listener.is_some() {
            self.accept();
        } else if self.peers.is_empty()
            && let Err(error) = self.connect_or_listen()
        {
            tracing::debug!("cannot rejoin the wire at {}: {error}", self.path.display());
        }
    }

    /// False if there is surely no frame. Call it before each run of [`Self::receive`].
    pub(super) fn look(&mut self) -> bool {
        if self.peers.is_empty() {
            self.accept();
        }
        self.peers
            .iter_mut()
            .fold(false, |any, peer| peer.look() | any)
    }

    /// Reads the next frame into `frame`, if there is one.
    pub(super) fn receive(&mut self, frame: &mut Vec<u8>) -> bool {
        for _ in 0..self.peers.len() {
            self.turn += 1;
            if self.turn >= self.peers.len() {
                self.turn = 0;
            }
            if self.peers[self.turn].read(frame, self.sleeper.as_ref()) {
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

    /// Has the next frame make `sleeper` or one of [`Self::descriptors`] readable. False if there
    /// is work already.
    pub(super) fn set_alarm(&mut self, sleeper: &EventFd) -> bool {
        self.sleeper.get_or_insert_with(|| sleeper.clone());
        self.peers.iter_mut().all(Peer::set_alarm)
    }

    fn wake_sleeper(&self) {
        self.sleeper.iter().for_each(EventFd::signal);
    }

    pub(super) fn descriptors(&self) -> Vec<RawFd> {
        let listener = self.listener.iter().filter(|_| self.peers.is_empty());
        let peers = self.peers.iter().map(Peer::descriptor);
        listener.map(AsRawFd::as_raw_fd).chain(peers).collect()
    }

    fn accept(&mut self) {
        while let Some(Ok((stream, address))) = self.listener.as_ref().map(UnixListener::accept) {
            if self.peers.len() < MAX_PEERS {
                self.peers.extend(Peer::accept(stream, &address).ok());
                self.wake_sleeper();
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
        match Peer::connect(&self.path, self.wants_memory) {
            Ok(peer) => {
                self.peers.push(peer);
                self.wake_sleeper();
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
        self.wake_sleeper();
        self.listener
            .insert(UnixListener::bind(&self.path)?)
            .set_nonblocking(true)
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.peers.iter_mut().for_each(Peer::flush);
        if self.listener.is_some() {
            // A file that stays behind is replaced by the next to arrive.
            let _ = fs::remove_file(&self.path);
        }
    }
}
