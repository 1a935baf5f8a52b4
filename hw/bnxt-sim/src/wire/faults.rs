//! Seeded damage to the frames that a port sends.

use std::time::{Duration, Instant};

use super::{Counters, ETHERNET_HEADER};

/// A reordered frame goes out after the next one, or after this long if none follows.
const HOLD_LIMIT: Duration = Duration::from_micros(500);
const ETHERTYPE_VLAN: [u8; 2] = [0x81, 0x00];
const ETHERTYPES_IP: [[u8; 2]; 2] = [[0x08, 0x00], [0x86, 0xdd]];
const VLAN_TAG: usize = 4;

/// The chance of each fault per frame, from 0 to 1.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Faults {
    /// The frame is lost.
    pub loss: f64,
    /// It changes places with the next.
    pub reorder: f64,
    /// It arrives twice.
    pub dup: f64,
    /// One bit of its IP packet flips. Other frames have only the FCS to protect them, so they
    /// are lost, as they would be on Ethernet.
    pub corrupt: f64,
}

/// What a [`Tap`] decides about a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Send it, as the tap left it.
    Pass,
    /// Send it twice.
    Duplicate,
    /// Send it after the next one.
    Delay,
    /// Lose it.
    Drop,
}

/// Sees, and may change, every frame that a port sends, ahead of the random faults.
pub type Tap = Box<dyn FnMut(&mut Vec<u8>) -> Verdict + Send>;

pub(super) struct Injector {
    pub(super) faults: Faults,
    /// How many more frames the faults apply to, if they end.
    pub(super) frames_left: Option<u64>,
    pub(super) tap: Option<Tap>,
    random: fastrand::Rng,
    held: Vec<u8>,
    held_until: Option<Instant>,
}

impl Injector {
    pub(super) fn new(faults: Faults, seed: u64) -> Self {
        let random = fastrand::Rng::with_seed(seed);
        Self {
            faults,
            frames_left: None,
            tap: None,
            random,
            held: Vec::new(),
            held_until: None,
        }
    }

    /// Whether frames must pass through [`Self::apply`].
    pub(super) fn is_active(&self) -> bool {
        self.faults != Faults::default() || self.tap.is_some() || self.is_holding()
    }

    #[inline]
    pub(super) fn is_holding(&self) -> bool {
        self.held_until.is_some()
    }

    /// Passes to `emit` whatever reaches the wire when `frame` is sent.
    pub(super) fn apply(
        &mut self,
        frame: &mut Vec<u8>,
        now: Instant,
        counters: &mut Counters,
        mut emit: impl FnMut(&[u8]),
    ) {
        if self.frames_left == Some(0) {
            self.faults = Faults::default();
        }
        self.frames_left = self.frames_left.and_then(|left| left.checked_sub(1));
        let verdict = self.tap.as_mut().map_or(Verdict::Pass, |tap| tap(frame));
        if verdict == Verdict::Drop || self.hits(self.faults.loss) {
            counters.lost += 1;
            return;
        }
        if self.hits(self.faults.corrupt) {
            counters.corrupted += 1;
            let Some(packet) = ip_packet(frame) else {
                return;
            };
            packet[self.random.usize(..packet.len())] ^= 1 << self.random.u8(..8);
        }
        if !self.is_holding() && (verdict == Verdict::Delay || self.hits(self.faults.reorder)) {
            counters.reordered += 1;
            self.held.clone_from(frame);
            self.held_until = Some(now + HOLD_LIMIT);
            return;
        }
        emit(frame);
        if verdict == Verdict::Duplicate || self.hits(self.faults.dup) {
            counters.duplicated += 1;
            emit(frame);
        }
        if self.held_until.take().is_some() {
            emit(&self.held);
        }
    }

    /// The held frame, once it has waited long enough.
    pub(super) fn take_overdue(&mut self, now: Instant) -> Option<&[u8]> {
        self.held_until
            .take_if(|until| *until <= now)
            .map(|_| self.held.as_slice())
    }

    fn hits(&mut self, chance: f64) -> bool {
        chance > 0.0 && self.random.f64() < chance
    }
}

fn ip_packet(frame: &mut [u8]) -> Option<&mut [u8]> {
    let is_tagged = frame.get(..ETHERNET_HEADER)?.ends_with(&ETHERTYPE_VLAN);
    let start = ETHERNET_HEADER + if is_tagged { VLAN_TAG } else { 0 };
    let (header, packet) = frame.split_at_mut_checked(start)?;
    let is_ip = ETHERTYPES_IP
        .iter()
        .any(|ethertype| header.ends_with(ethertype));
    (is_ip && !packet.is_empty()).then_some(packet)
}
