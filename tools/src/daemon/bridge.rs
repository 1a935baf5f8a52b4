//! What each polling core of `pmd` does: it moves packets between the link and the TUN interface.

use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use bnxt_diag::{DropReason, Probe};
use nix::poll::{PollFd, PollFlags, ppoll};
use pmd::{Batch, Core};
use tun_rs::SyncDevice;

use super::interface::{Queue, Queues};

/// The largest IP packet.
const MAX_PACKET: usize = 65_535;
/// A core spins for this long after its last packet before it sleeps, as a reply may be near.
const SPIN_TIME: Duration = Duration::from_micros(200);
/// How often a sleeping core shows the watchdog that it lives, and looks for a new interface.
const LONGEST_SLEEP: Duration = Duration::from_millis(250);
/// The sleep of a core whose packets wait, for a time that it must watch itself.
const SHORT_SLEEP: Duration = Duration::from_millis(1);
/// All peers share the interface's queue, so its first packet waits only this long for a buffer.
const BUFFER_WAIT: Duration = Duration::from_millis(50);

/// One core's share of the work.
pub(super) struct Bridge<'a> {
    pub queues: Option<&'a Queues>,
    pub probe: Probe,
    /// Set on every turn, and cleared by the watchdog.
    pub alive: &'a AtomicBool,
    /// Whether to sleep when idle.
    pub sleeps: bool,
}

impl Bridge<'_> {
    /// Runs until the core is told to stop, or its device is lost.
    pub(super) fn run(&self, core: &mut Core) -> pmd::Result<()> {
        let mut received = Batch::new();
        let mut outgoing = Outgoing::new();
        let (mut queue, mut generation) = (None::<Queue>, 0);
        let mut idle_since = None;
        let mut result = Ok(());
        while core.running() && result.is_ok() {
            self.alive.store(true, Ordering::Relaxed);
            if let Some(queues) = self
                .queues
                .filter(|queues| queues.generation() != generation)
            {
                generation = queues.generation();
                queue = queues.of_core(core.index());
            }
            result = core.poll().map(|completions| {
                core.recv(&mut received);
                let mut work = completions + received.len();
                self.deliver(&mut received, queue.as_ref());
                if let Some(queue) = queue.as_mut().filter(|queue| queue.reads) {
                    // A deleted interface fails every read, until it is replaced.
                    queue.reads = outgoing.fill(&queue.device, core, &self.probe).is_ok();
                }
                work += outgoing.send(core);
                if work > 0 {
                    idle_since = None;
                } else if self.sleeps {
                    let idle = idle_since.get_or_insert_with(Instant::now).elapsed();
                    let input = queue.as_ref().filter(|queue| queue.reads);
                    match (idle < SPIN_TIME, outgoing.len()) {
                        (true, _) => std::thread::yield_now(),
                        (false, 0) => sleep(core, input.map(|queue| &*queue.device), LONGEST_SLEEP),
                        (false, _) => sleep(core, None, SHORT_SLEEP),
                    }
                }
            });
        }
        self.probe
            .dropped(DropReason::LinkDown, outgoing.len() as u64);
        result
    }

    fn deliver(&self, received: &mut Batch, queue: Option<&Queue>) {
        for packet in received.drain() {
            match queue.map(|queue| queue.device.send(&packet)) {
                Some(Ok(_)) => {}
                _ if self.queues.is_some() => self.probe.dropped(DropReason::Tun, 1),
                _ => self.probe.dropped(DropReason::NotForUs, 1),
            }
        }
    }
}

/// Sleeps until the core has work, `input` has a packet, or `limit` is over.
fn sleep(core: &mut Core, input: Option<&SyncDevice>, limit: Duration) {
    let Some(waiting) = core.prepare_wait() else {
        return;
    };
    let link = waiting.as_fd();
    let mut watched = [link, input.map_or(link, AsFd::as_fd)]
        .map(|descriptor| PollFd::new(descriptor, PollFlags::POLLIN));
    // A signal only makes the core look early.
    let _ = ppoll(&mut watched, Some(limit.into()), None);
}

/// Packets from the kernel that the link has not taken yet.
struct Outgoing {
    batch: Batch,
    /// A packet is read here first, so that a small one does not take a large buffer.
    scratch: Box<[u8]>,
    /// The length of a packet in `scratch` that waits for a buffer.
    waiting: Option<usize>,
    /// Since when no buffer has been free.
    starved_since: Option<Instant>,
}

impl Outgoing {
    fn new() -> Self {
        Self {
            batch: Batch::new(),
            scratch: vec![0; MAX_PACKET].into(),
            waiting: None,
            starved_since: None,
        }
    }

    fn len(&self) -> usize {
        self.batch.len() + usize::from(self.waiting.is_some())
    }

    /// Reads until the batch is full. The rest wait in the kernel's queue.
    fn fill(&mut self, tun: &SyncDevice, core: &mut Core, probe: &Probe) -> io::Result<()> {
        while !self.batch.is_full() {
            let len = match (self.waiting.take()).map_or_else(|| tun.recv(&mut self.scratch), Ok) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                len => len?,
            };
            let Some(mut packet) = core.alloc(len) else {
                match self
                    .starved_since
                    .get_or_insert_with(Instant::now)
                    .elapsed()
                    < BUFFER_WAIT
                {
                    true => self.waiting = Some(len),
                    false => probe.dropped(DropReason::NoBuffer, 1),
                }
                break;
            };
            self.starved_since = None;
            let filled = packet.extend_from_slice(&self.scratch[..len]);
            if filled.is_err() || self.batch.push(packet).is_err() {
                probe.dropped(DropReason::TooBig, 1);
            }
        }
        Ok(())
    }

    /// Returns how many packets the link took. It soon drops those of a congested peer itself.
    fn send(&mut self, core: &mut Core) -> usize {
        if self.batch.is_empty() {
            0
        } else {
            core.send(&mut self.batch)
        }
    }
}
