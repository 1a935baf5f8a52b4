//! What must hold once the faults have ended.

use std::time::Duration;

use bnxt_diag::State;

use super::{PROBE_INTERVAL, World};

/// How soon after the last fault every host must reach its neighbours in the ring.
const RECOVERY_LIMIT: Duration = Duration::from_secs(30);

impl World {
    /// Every host reaches the next and the previous one, at the same time.
    pub(super) fn prove_connectivity(&mut self) {
        let count = self.machines.len();
        let ring = self.hosts().map(|host| (host, (host + 1) % count));
        let mut silent: Vec<_> = ring.flat_map(|(a, b)| [(a, b), (b, a)]).collect();
        let deadline = self.net.clock.now() + RECOVERY_LIMIT;
        while !silent.is_empty() {
            assert!(
                self.net.clock.now() < deadline,
                "no packet passes between {silent:?}\n{}\n{}",
                self.describe(silent[0].0),
                self.describe(silent[0].1)
            );
            let probes: Vec<_> = silent
                .iter()
                .map(|&(from, to)| self.send(from, to))
                .collect();
            self.pass(PROBE_INTERVAL);
            let mut arrived = probes
                .iter()
                .map(|id| id.is_some_and(|id| self.packets.has_arrived(id)));
            silent.retain(|_| !arrived.next().unwrap());
        }
    }

    fn describe(&self, host: usize) -> String {
        let hub = &self.net[host].hub;
        let mut drops = hub.stats().total.drops;
        drops.retain(|_, count| *count > 0);
        format!(
            "host {host}: {:?}\n{:?}\n{drops:?}",
            hub.status(),
            hub.neighbours()
        )
    }

    /// A new connection carries messages, and then every connection closes.
    pub(super) fn prove_verbs(&mut self) {
        let deadline = self.net.clock.now() + RECOVERY_LIMIT;
        let mut has_carried = false;
        while !has_carried || self.verbs.has_streams() {
            assert!(
                self.net.clock.now() < deadline,
                "verbs have not recovered: {:#?}",
                self.verbs
            );
            if !self.verbs.has_streams() {
                let before = self.verbs.tally.messages;
                self.verbs.connect(&mut self.net, 0, 1);
                for _ in 0..3 {
                    self.verbs.post_sends(&mut self.net);
                    self.pass(PROBE_INTERVAL);
                }
                has_carried = self.verbs.tally.messages > before;
            }
            self.verbs.close_streams(&mut self.net);
            self.pass(PROBE_INTERVAL);
            self.verbs.sweep();
        }
    }

    /// At rest, a buffer is free or waits in a receive queue, as on a host that has just started.
    pub(super) fn check_buffers(&mut self) {
        for host in self.hosts() {
            let hub = self.net[host].hub.clone();
            let buffers = hub.stats().total.buffers;
            if hub.status().state == State::Up {
                assert_eq!(
                    buffers.free + buffers.posted,
                    buffers.total,
                    "host {host}: {buffers:?}"
                );
            }
        }
    }
}
