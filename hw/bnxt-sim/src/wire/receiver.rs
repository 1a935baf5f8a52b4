//! The receiving half of a port.

use std::collections::VecDeque;
use std::os::fd::RawFd;
use std::sync::{Arc, Mutex};

use bnxt_vfio::EventFd;

use super::capture::Capture;
use super::iface::Iface;
use super::ring::Reader;
use super::socket::Socket;
use super::{ETHERNET_HEADER, lock};

pub(super) enum Source {
    Unplugged,
    Switch(Reader),
    Iface(Arc<Iface>),
    Socket(Arc<Mutex<Socket>>),
}

/// Receives frames.
pub struct Receiver {
    source: Source,
    capture: Option<Capture>,
    link_up: bool,
    refused: u64,
    injected: VecDeque<Vec<u8>>,
    /// The frame that was last copied from the kernel or another process.
    frame: Vec<u8>,
}

impl Receiver {
    pub(super) fn new(source: Source, capture: Option<Capture>) -> Self {
        Self {
            source,
            capture,
            link_up: true,
            refused: 0,
            injected: VecDeque::new(),
            frame: Vec::new(),
        }
    }

    /// False if there is surely no frame. On a switch, the next [`Self::poll`] gives none that
    /// was sent after this call.
    #[inline]
    pub fn may_have_frames(&mut self) -> bool {
        match &mut self.source {
            Source::Switch(reader) => reader.look() || !self.injected.is_empty(),
            Source::Socket(socket) => lock(socket).look() || !self.injected.is_empty(),
            Source::Unplugged | Source::Iface(_) => true,
        }
    }

    /// Takes up to `budget` frames off the wire and returns how many. `deliver` gets those that
    /// hold at least an Ethernet header, and must not use the port's other half.
    #[inline]
    pub fn poll(&mut self, budget: usize, mut deliver: impl FnMut(&[u8])) -> usize {
        let mut accept = |frame: &[u8]| {
            if self.link_up && frame.len() >= ETHERNET_HEADER {
                if let Some(capture) = &self.capture {
                    capture.record(frame);
                }
                deliver(frame);
            } else {
                self.refused += 1;
            }
        };
        if let Source::Switch(reader) = &mut self.source
            && self.injected.is_empty()
        {
            return reader.drain(budget, accept);
        }
        let (mut socket, iface) = match &self.source {
            Source::Socket(socket) => (Some(lock(socket)), None),
            Source::Iface(iface) => (None, Some(iface)),
            Source::Unplugged | Source::Switch(_) => (None, None),
        };
        if let Some(socket) = &mut socket {
            socket.look();
        }
        let mut read = |frame: &mut Vec<u8>| match (self.injected.pop_front(), &mut socket) {
            (Some(injected), _) => {
                *frame = injected;
                true
            }
            (None, Some(socket)) => socket.receive(frame),
            (None, None) => iface.is_some_and(|iface| iface.receive(frame)),
        };
        let mut count = 0;
        while count < budget && read(&mut self.frame) {
            accept(&self.frame);
            count += 1;
        }
        count
    }

    /// How many frames came while the link was down, or were too short to be frames.
    pub fn refused(&self) -> u64 {
        self.refused
    }

    /// Makes `frame` arrive ahead of what is on the wire.
    pub fn inject(&mut self, frame: &[u8]) {
        self.injected.push_back(frame.to_vec());
    }

    /// What to wait for after [`Self::set_alarm`]. They change as peers come and go.
    pub(crate) fn descriptors(&self) -> Vec<RawFd> {
        match &self.source {
            Source::Unplugged | Source::Switch(_) => Vec::new(),
            Source::Iface(iface) => vec![iface.descriptor()],
            Source::Socket(socket) => lock(socket).descriptors(),
        }
    }

    /// Has the next frame make `sleeper` or one of [`Self::descriptors`] readable. False if one is
    /// there or on its way. Call it once [`Self::poll`] has found none, always with one `sleeper`.
    pub(crate) fn set_alarm(&self, sleeper: &EventFd) -> bool {
        match &self.source {
            Source::Switch(reader) => reader.set_alarm(sleeper),
            Source::Socket(socket) => lock(socket).set_alarm(sleeper),
            Source::Unplugged | Source::Iface(_) => true,
        }
    }

    pub(super) fn set_link(&mut self, up: bool) {
        self.link_up = up;
    }
}
