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
}

impl Outgoing {
    fn new() -> Self {
        Self {
            batch: Batch::new(),
            scratch: vec![0; MAX_PACKET].into(),
            waiting: None,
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
        offered - self.batch.len()
    }
}
