//! Two hosts, and everything that their cores have reported.

use std::time::Duration;

use bnxt_rig::{CHIPS, Net};
use pmd::verbs::{Completion, QpOptions, QueuePair, Request, Status};
use pmd::{Core, NicBuilder, Packet};

pub const A: usize = 0;
pub const B: usize = 1;
/// Longer than every retry.
const PATIENCE: Duration = Duration::from_secs(20);

pub struct Pair {
    pub net: Net,
    pub chip: &'static str,
    inboxes: [Vec<Completion>; 2],
}

pub fn on_both_chips(test: impl Fn(&mut Pair)) {
    on_both_chips_with(|net, host| net.builder(host), test);
}

pub fn on_both_chips_with(
    settings: impl Fn(&mut Net, usize) -> NicBuilder,
    test: impl Fn(&mut Pair),
) {
    for chip in CHIPS {
        println!("chip {chip}");
        let mut net = Net::new(chip);
        for host in [A, B] {
            let builder = settings(&mut net, host).buffers(512).large_buffers(8);
            net.start(host, builder);
        }
        test(&mut Pair {
            net,
            chip,
            inboxes: Default::default(),
        });
    }
}

/// Bytes that differ by position and by `seed`.
pub fn pattern(len: usize, seed: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 251 + seed) as u8).collect()
}

impl Pair {
    pub fn core(&mut self, host: usize) -> &mut Core {
        self.net[host].core()
    }

    pub fn connect(&mut self, options: QpOptions) -> [QueuePair; 2] {
        self.net.connect([(A, options.clone()), (B, options)])
    }

    pub fn packet(&mut self, host: usize, bytes: &[u8]) -> Packet {
        let mut packet = self.core(host).alloc(bytes.len()).unwrap();
        packet.extend_from_slice(bytes).unwrap();
        packet
    }

    pub fn post(&mut self, host: usize, qp: QueuePair, request: Request<'_>, bytes: &[u8]) {
        let packet = self.packet(host, bytes);
        self.core(host)
            .sends(qp)
            .unwrap()
            .post(request, packet)
            .unwrap();
    }

    pub fn fill(&mut self, host: usize, qp: QueuePair, count: usize, capacity: usize) {
        assert_eq!(
            self.core(host).receives(qp).unwrap().fill(count, capacity),
            count
        );
    }

    /// Runs both hosts until `done` likes what `host` has reported, or for `limit`.
    fn run(&mut self, host: usize, limit: Duration, done: impl Fn(&[Completion]) -> bool) -> bool {
        let inboxes = &mut self.inboxes;
        self.net.run_until(limit, |net| {
            for (host, inbox) in net.hosts.iter_mut().zip(&mut *inboxes) {
                if let Some(host) = host {
                    // The rig keeps the error of a lost device.
                    let _ = host.core().poll_with(|completion| inbox.push(completion));
                }
            }
            done(&inboxes[host])
        })
    }

    /// The next `count` completions of `host`.
    #[track_caller]
    pub fn take(&mut self, host: usize, count: usize) -> Vec<Completion> {
        let arrived = self.run(host, PATIENCE, |inbox| inbox.len() >= count);
        assert!(arrived, "host {host} has only {:?}", self.inboxes[host]);
        self.inboxes[host].drain(..count).collect()
    }

    /// All that `host` reports until everything in flight has landed.
    pub fn take_all(&mut self, host: usize) -> Vec<Completion> {
        self.settle();
        std::mem::take(&mut self.inboxes[host])
    }

    #[track_caller]
    pub fn next(&mut self, host: usize) -> Completion {
        self.take(host, 1).remove(0)
    }

    /// The id and the bytes of the next completion, which must be that of a receive.
    #[track_caller]
    pub fn message(&mut self, host: usize) -> (u64, Vec<u8>) {
        match self.next(host) {
            Completion::Received {
                id,
                len,
                packet: Some(packet),
                ..
            } if len == packet.len() => (id, packet.to_vec()),
            other => panic!("expected a message, not {other:?}"),
        }
    }

    /// The id and the packet of the next completion, which must be a success of the send queue.
    #[track_caller]
    pub fn done(&mut self, host: usize) -> (u64, Option<Packet>) {
        match self.next(host) {
            Completion::Done { id, packet, .. } => (id, packet),
            other => panic!("expected a success, not {other:?}"),
        }
    }

    /// Takes completions up to the next `Closed`. Gives the id and outcome of each work request,
    /// and the QP's error.
    #[track_caller]
    pub fn until_closed(&mut self, host: usize) -> (Vec<(u64, Option<Status>)>, Option<Status>) {
        let mut outcomes = Vec::new();
        loop {
            match self.next(host) {
                Completion::Done { id, .. } | Completion::Received { id, .. } => {
                    outcomes.push((id, None))
                }
                Completion::Failed { id, status, .. } => outcomes.push((id, Some(status))),
                Completion::Closed { error, .. } => return (outcomes, error),
                other => panic!("unexpected {other:?}"),
            }
        }
    }

    /// Lets everything in flight land.
    pub fn settle(&mut self) {
        self.run(A, Duration::from_millis(20), |_| false);
    }

    /// Checks that `host` reports nothing more, and has every buffer back in its pool.
    #[track_caller]
    pub fn assert_at_rest(&mut self, host: usize) {
        self.settle();
        assert!(self.inboxes[host].is_empty(), "{:?}", self.inboxes[host]);
        let buffers = self.net[host].hub.stats().total.buffers;
        assert_eq!((buffers.free, buffers.posted), (buffers.total, 0));
    }
}
