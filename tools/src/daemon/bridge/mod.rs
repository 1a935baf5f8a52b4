//! What each polling core of `pmd` does: it moves packets between the link and the TUN interface.

mod merge;
mod offload;
mod outgoing;
mod segments;
#[cfg(test)]
mod tests;

use std::io::IoSlice;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use bnxt_diag::{DropReason, Probe};
use nix::poll::{PollFd, PollFlags, ppoll};
use pmd::{Batch, Core, Packet};
use tun_rs::SyncDevice;
use zerocopy::IntoBytes;

use super::interface::{Queue, Queues};
use merge::Run;
use outgoing::Outgoing;

/// The most packets that a turn delivers, and so that one write merges.
const RECEIVE_BATCH: usize = 64;
/// A core spins for this long after its last packet before it sleeps, as a reply may be near.
const SPIN_TIME: Duration = Duration::from_micros(200);
/// How often a sleeping core shows the watchdog that it lives, and looks for a new interface.
const LONGEST_SLEEP: Duration = Duration::from_millis(250);
/// The sleep of a core whose packets wait, for a time that it must watch itself.
const SHORT_SLEEP: Duration = Duration::from_millis(1);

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
        let mut received = Batch::with_capacity(RECEIVE_BATCH);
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
        let mut rest = &received[..];
        match queue {
            Some(queue) => {
                while !rest.is_empty() {
                    rest = self.write_run(rest, &queue.device);
                }
            }
            None if rest.is_empty() => {}
            None if self.queues.is_some() => self.probe.dropped(DropReason::Tun, rest.len() as u64),
            None => self.probe.dropped(DropReason::NotForUs, rest.len() as u64),
        }
        received.clear();
    }

    /// Writes as many of `packets` as make one, and returns the others.
    fn write_run<'a>(&self, packets: &'a [Packet], tun: &SyncDevice) -> &'a [Packet] {
        const HEADERS: usize = 2;
        let run = Run::of(packets);
        let (taken, rest) = packets.split_at(run.count);
        let mut parts = [IoSlice::new(&[]); HEADERS + RECEIVE_BATCH];
        parts[..HEADERS].copy_from_slice(&[run.header.as_bytes(), run.headers()].map(IoSlice::new));
        for (part, packet) in parts[HEADERS..].iter_mut().zip(taken) {
            *part = IoSlice::new(&packet[run.headers().len()..]);
        }
        if tun.send_vectored(&parts[..HEADERS + run.count]).is_err() {
            self.probe.dropped(DropReason::Tun, run.count as u64);
        }
        rest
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
