//! The sending half of a port.

use std::sync::Arc;
use std::time::Instant;

use super::capture::Capture;
use super::faults::{Faults, Injector, Tap};
use super::iface::Iface;
use super::ring::LARGE_FRAME;
use super::socket::Sender;
use super::switch::{Uplink, Way};
use super::{Config, ETHERNET_HEADER, MAX_FRAME, Mac};

/// What became of the frames that a port sent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Counters {
    /// Frames that the port accepted.
    pub sent: u64,
    /// Lost on purpose.
    pub lost: u64,
    /// Held back on purpose.
    pub reordered: u64,
    /// Repeated on purpose.
    pub duplicated: u64,
    /// Damaged on purpose.
    pub corrupted: u64,
    /// Not delivered because the link was down or the far end absent or stuck.
    pub discarded: u64,
}

pub(super) enum Sink {
    Unplugged,
    Switch(Uplink),
    Iface(Arc<Iface>),
    Socket(Sender),
}

/// Where frames go once the faults have had their turn.
struct Outlet {
    sink: Sink,
    capture: Option<Capture>,
    link_up: bool,
    discarded: u64,
}

impl Outlet {
    fn emit(&mut self, frame: &[u8]) {
        if !self.link_up || !(ETHERNET_HEADER..=MAX_FRAME).contains(&frame.len()) {
            self.discarded += 1;
            return;
        }
        if let Some(capture) = &self.capture {
            capture.record(frame);
        }
        let delivered = match &mut self.sink {
            Sink::Unplugged => false,
            Sink::Switch(uplink) => uplink.push(frame),
            Sink::Iface(iface) => iface.send(frame),
            // It keeps its own count.
            Sink::Socket(socket) => return socket.push(frame),
        };
        self.discarded += u64::from(!delivered);
    }
}

/// Sends frames. Call [`Self::flush`] at the end of every step: it ends the burst and tells the
/// time.
pub struct Transmitter {
    outlet: Outlet,
    injector: Injector,
    /// Nothing needs to see frames, so they may be built in the far end's memory.
    is_plain: bool,
    /// Holds the reserved frame, unless that is being built in place.
    staging: Vec<u8>,
    is_staged: bool,
    now: Instant,
    counters: Counters,
}

impl Transmitter {
    pub(super) fn new(sink: Sink, config: &Config, capture: Option<Capture>) -> Self {
        let mut transmitter = Self {
            outlet: Outlet {
                sink,
                capture,
                link_up: true,
                discarded: 0,
            },
            injector: Injector::new(config.faults, config.seed),
            is_plain: false,
            staging: Vec::with_capacity(MAX_FRAME),
            is_staged: false,
            now: Instant::now(),
            counters: Counters::default(),
        };
        transmitter.review();
        transmitter
    }

    /// Lends room for a frame to `destination`, or returns `None` if the wire pushes back.
    ///
    /// The room holds stale bytes. Fill all of it and [`Self::commit`], or else nothing is sent.
    #[inline(always)]
    pub fn reserve(&mut self, destination: Mac, length: usize) -> Option<&mut [u8]> {
        let is_small = self.is_plain && length < LARGE_FRAME;
        let goes_on = is_small
            && self
                .uplink()
                .is_some_and(|uplink| uplink.continues_burst(destination, length));
        let way = if goes_on {
            Way::Direct
        } else {
            self.way(destination, length)
        };
        self.is_staged = !(way == Way::Direct && is_small);
        match way {
            Way::Blocked => None,
            _ if self.is_staged => {
                self.staging.resize(length, 0);
                Some(&mut self.staging)
            }
            _ => self.uplink()?.writer()?.reserve(length).ok(),
        }
    }

    fn way(&mut self, destination: Mac, length: usize) -> Way {
        match &mut self.outlet.sink {
            _ if !self.outlet.link_up || length > MAX_FRAME => Way::Indirect,
            Sink::Switch(uplink) if self.is_plain => uplink.way(destination, length, self.now),
            // Leave room for a duplicate and for a frame that was held back.
            Sink::Switch(uplink) => uplink.way(destination, 3 * MAX_FRAME, self.now),
            Sink::Socket(socket) if socket.is_congested(self.now) => Way::Blocked,
            Sink::Socket(_) | Sink::Iface(_) | Sink::Unplugged => Way::Indirect,
        }
    }

    #[inline(always)]
    fn uplink(&mut self) -> Option<&mut Uplink> {
        match &mut self.outlet.sink {
            Sink::Switch(uplink) => Some(uplink),
            Sink::Socket(_) | Sink::Iface(_) | Sink::Unplugged => None,
        }
    }

    /// Sends the frame that was last reserved.
    #[inline(always)]
    pub fn commit(&mut self) {
        self.counters.sent += 1;
        if self.is_staged {
            self.send_staged();
        } else if let Some(writer) = self.uplink().and_then(Uplink::writer) {
            writer.commit();
        }
    }

    /// Sends a copy of `frame`. False if the wire pushes back: try again in a later step.
    pub fn send(&mut self, frame: &[u8]) -> bool {
        let destination = frame.first_chunk().copied().unwrap_or_default();
        // Staging lets a switch learn the source, which need not be this port's own address.
        self.is_plain = false;
        let room = self
            .reserve(destination, frame.len())
            .map(|room| room.copy_from_slice(frame));
        if room.is_some() {
            self.commit();
            self.end_burst();
        }
        self.review();
        room.is_some()
    }

    /// Lets the far end see everything that was sent, and does what is due at `now`.
    #[inline]
    pub fn flush(&mut self, now: Instant) {
        self.now = now;
        if self.injector.is_holding() {
            self.release_held();
        }
        if let Sink::Socket(socket) = &mut self.outlet.sink {
            socket.flush(now);
        }
        self.end_burst();
    }

    /// Whether it holds frames that only a later flush will send.
    pub(crate) fn is_holding(&self) -> bool {
        self.injector.is_holding()
            || matches!(&self.outlet.sink, Sink::Socket(socket) if socket.has_output())
    }

    /// Changes the random faults.
    pub fn set_faults(&mut self, faults: Faults) {
        self.injector.faults = faults;
        self.injector.frames_left = None;
        self.review();
    }

    /// Changes the random faults for the next so many frames, after which there are none.
    pub fn set_faults_for(&mut self, faults: Faults, frames: u64) {
        self.set_faults(faults);
        self.injector.frames_left = Some(frames);
    }

    /// Installs or removes the tap.
    pub fn set_tap(&mut self, tap: Option<Tap>) {
        self.injector.tap = tap;
        self.review();
    }

    /// The totals so far.
    pub fn counters(&self) -> Counters {
        let on_socket = match &self.outlet.sink {
            Sink::Socket(socket) => socket.discarded,
            Sink::Switch(_) | Sink::Iface(_) | Sink::Unplugged => 0,
        };
        Counters {
            discarded: self.outlet.discarded + on_socket,
            ..self.counters
        }
    }

    pub(super) fn set_link(&mut self, up: bool) {
        self.end_burst();
        self.outlet.link_up = up;
    }

    #[inline]
    fn end_burst(&mut self) {
        if let Some(uplink) = self.uplink() {
            uplink.flush();
        }
    }

    fn send_staged(&mut self) {
        let emit = |frame: &[u8]| self.outlet.emit(frame);
        self.injector
            .apply(&mut self.staging, self.now, &mut self.counters, emit);
        self.review();
    }

    #[cold]
    fn release_held(&mut self) {
        if let Some(frame) = self.injector.take_overdue(self.now) {
            self.outlet.emit(frame);
            self.review();
        }
    }

    fn review(&mut self) {
        self.is_plain = !self.injector.is_active() && self.outlet.capture.is_none();
    }
}
