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
    /// The frame that was last read from the kernel.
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
            Source::Unplugged | Source::Iface(_) | Source::Socket(_) => true,
        }
    }

    /// Takes up to `budget` frames off the wire and returns how many. `deliver` gets those that
    /// hold at least an Ethernet header.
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
        let mut count = 0;
        while count < budget && self.source.read(&mut self.injected, &mut self.frame) {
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

    /// The descriptors that become readable when there is work, for a caller that wants to
    /// sleep once [`Self::poll`] has found none. They change as peers come and go.
    pub fn descriptors(&self) -> Vec<RawFd> {
        match &self.source {
            Source::Unplugged | Source::Switch(_) => Vec::new(),
            Source::Iface(iface) => vec![iface.descriptor()],
            Source::Socket(socket) => lock(socket).descriptors(),
        }
    }

    /// Has a wire without [`Self::descriptors`] signal `sleeper` for its next frame. False if one
    /// is there or on its way.
    pub(crate) fn set_alarm(&self, sleeper: &EventFd) -> bool {
        match &self.source {
            Source::Switch(reader) => reader.set_alarm(sleeper),
            Source::Unplugged | Source::Iface(_) | Source::Socket(_) => true,
        }
    }

    pub(super) fn set_link(&mut self, up: bool) {
        self.link_up = up;
    }
}

impl Source {
    fn read(&self, injected: &mut VecDeque<Vec<u8>>, frame: &mut Vec<u8>) -> bool {
        if let Some(first) = injected.pop_front() {
            *frame = first;
            return true;
        }
        match self {
            Self::Unplugged | Self::Switch(_) => false,
            Self::Iface(iface) => iface.receive(frame),
            Self::Socket(socket) => lock(socket).receive(frame),
        }
    }
}
