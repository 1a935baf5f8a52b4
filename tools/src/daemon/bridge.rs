//! What each polling core of `pmd` does: it moves packets between the link and the TUN interface.

use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use bnxt_diag::{DropReason, Probe};
use nix::poll::{PollFd, PollFlags, ppoll};
use pmd::{Batch, Core};
use tun_rs::SyncDevice;

/// The largest IP packet.
const MAX_PACKET: usize = 65_535;
/// A software NIC's core spins for this long after its last packet before it starts to sleep.
const SPIN_TIME: Duration = Duration::from_micros(500);
/// A sleep is this fraction of the time spent idle, so a pause adds little to its own length.
const SLEEP_DIVISOR: u32 = 8;
const LONGEST_SLEEP: Duration = Duration::from_millis(2);
/// How long the link may take no packet before those that it refuses are dropped.
const STALL_LIMIT: Duration = Duration::from_secs(1);

/// One core's share of the work.
pub(super) struct Bridge<'a> {
    pub tun: Option<&'a SyncDevice>,
    pub probe: Probe,
    /// Set on every turn, and cleared by the watchdog.
    pub alive: &'a AtomicBool,
    /// Whether to sleep when idle, as a software NIC's core does.
    pub backs_off: bool,
}

impl Bridge<'_> {
    /// Runs until the core is told to stop, or its device is lost.
    pub(super) fn run(&self, core: &mut Core) -> pmd::Result<()> {
        let mut received = Batch::new();
        let mut outgoing = Outgoing::new();
        let mut idle_since = None;
        let mut result = Ok(());
        while core.running() && result.is_ok() {
            self.alive.store(true, Ordering::Relaxed);
            result = core.poll().map(|completions| {
                core.recv(&mut received);
                let mut work = completions + received.len();
                self.deliver(&mut received);
                if let Some(tun) = self.tun {
                    work += outgoing.forward(tun, core, &self.probe);
                }
                if work > 0 {
                    idle_since = None;
                } else if self.backs_off {
                    let idle = idle_since.get_or_insert_with(Instant::now).elapsed();
                    self.pause(idle, outgoing.len() == 0);
                }
            });
        }
        self.probe
            .dropped(DropReason::LinkDown, outgoing.len() as u64);
        result
    }

    fn deliver(&self, received: &mut Batch) {
        for packet in received.drain() {
            match self.tun.map(|tun| tun.send(&packet)) {
                Some(Ok(_)) => {}
                Some(Err(_)) => self.probe.dropped(DropReason::Tun, 1),
                None => self.probe.dropped(DropReason::NotForUs, 1),
            }
        }
    }

    fn pause(&self, idle: Duration, wants_input: bool) {
        if idle < SPIN_TIME {
            return std::thread::yield_now();
        }
        let length = (idle / SLEEP_DIVISOR).min(LONGEST_SLEEP);
        if let Some(tun) = self.tun.filter(|_| wants_input) {
            let mut input = [PollFd::new(tun.as_fd(), PollFlags::POLLIN)];
            let woken = ppoll(&mut input, Some(length.into()), None);
            // A deleted interface is always ready, with an error.
            if woken.is_ok()
                && input[0]
                    .revents()
                    .is_some_and(|events| PollFlags::POLLIN.contains(events))
            {
                return;
            }
        }
        std::thread::sleep(length);
    }
}

/// Packets from the kernel that the link has not taken yet.
struct Outgoing {
    batch: Batch,
    /// A packet is read here first, so that a small one does not take a large buffer.
    scratch: Box<[u8]>,
    /// The length of a packet in `scratch` that waits for a buffer.
    waiting: Option<usize>,
    stall: Stall,
}

impl Outgoing {
    fn new() -> Self {
        Self {
            batch: Batch::new(),
            scratch: vec![0; MAX_PACKET].into(),
            waiting: None,
            stall: Stall::default(),
        }
    }

    fn len(&self) -> usize {
        self.batch.len() + usize::from(self.waiting.is_some())
    }

    /// Returns how many packets the link took. The rest wait here, and then in the kernel's queue.
    fn forward(&mut self, tun: &SyncDevice, core: &mut Core, probe: &Probe) -> usize {
        while !self.batch.is_full() {
            let len = match self
                .waiting
                .take()
                .map_or_else(|| tun.recv(&mut self.scratch), Ok)
            {
                Ok(len) => len,
                Err(error) => {
                    if error.kind() != io::ErrorKind::WouldBlock {
                        probe.dropped(DropReason::Tun, 1);
                    }
                    break;
                }
            };
            let Some(mut packet) = core.alloc(len) else {
                self.waiting = Some(len);
                break;
            };
            let filled = packet.extend_from_slice(&self.scratch[..len]);
            if filled.is_err() || self.batch.push(packet).is_err() {
                probe.dropped(DropReason::TooBig, 1);
            }
        }
        let offered = self.batch.len();
        if offered > 0 {
            core.send(&mut self.batch);
        }
        let taken = offered - self.batch.len();
        if self.len() == 0 || taken > 0 {
            self.stall.end();
        }
        if self.len() > 0 && self.stall.should_shed(Instant::now()) {
            probe.dropped(DropReason::SendQueueFull, self.batch.drain().count() as u64);
            probe.dropped(DropReason::NoBuffer, self.waiting.take().is_some().into());
        }
        taken
    }
}

/// All peers share the interface's queue, so one that stops reading must not be waited for long.
#[derive(Default)]
struct Stall {
    /// Since when the link has taken nothing.
    since: Option<Instant>,
    last_shed: Option<Instant>,
}

impl Stall {
    fn end(&mut self) {
        self.since = None;
    }

    /// Whether to drop what the link has just refused. Once begun, that goes on until the link has
    /// refused nothing for a while.
    fn should_shed(&mut self, now: Instant) -> bool {
        let is_shedding = self.last_shed.is_some_and(|last| now < last + STALL_LIMIT);
        let sheds = is_shedding || now >= *self.since.get_or_insert(now) + STALL_LIMIT;
        if sheds {
            self.last_shed = Some(now);
        }
        sheds
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stall_is_borne_once_and_then_shed_until_it_is_over() {
        let (mut stall, start) = (Stall::default(), Instant::now());
        let at = |tenths: u32| start + STALL_LIMIT * tenths / 10;
        assert_eq!(
            [0, 9, 10].map(|time| stall.should_shed(at(time))),
            [false, false, true]
        );
        stall.end();
        assert_eq!(
            [19, 28, 38].map(|time| stall.should_shed(at(time))),
            [true, true, false]
        );
    }
}
