//! One seed's network, and the course of its run.

mod faults;
mod hosts;
mod proofs;

use std::time::Duration;

use bnxt_rig::{CHIPS, Net};
use pmd::Mode;

use crate::packets::{Drops, Packets, Sent};
use crate::pattern;
use crate::verbs::{Verbs, is_running};
use hosts::{Machine, host_count, stop};

/// UDP payloads that fit a connection, and a datagram at the smallest of those MTUs.
const LONGEST_CONNECTED: usize = 65_492;
const LONGEST_DATAGRAM: usize = 992;
const ROUNDS: usize = 80;
/// On top of the rig's steps, so that long waits cost few of them.
const LONGEST_SKIP: Duration = Duration::from_millis(100);
/// Longer than any retry sequence, so that whatever is still waiting has been given up.
const SETTLING_TIME: Duration = Duration::from_secs(30);
const PROBE_INTERVAL: Duration = Duration::from_millis(250);

pub struct World {
    /// Before the network, since its regions must go first.
    verbs: Verbs,
    net: Net,
    random: fastrand::Rng,
    machines: Vec<Machine>,
    packets: Packets,
    drops: Drops,
    has_faults: bool,
    faults: usize,
}

impl World {
    pub fn new(seed: u32) -> Self {
        let mut random = fastrand::Rng::with_seed(seed.into());
        let hosts = host_count(seed as usize, &mut random);
        let has_faults = !seed.is_multiple_of(4);
        let mut world = Self {
            machines: (0..hosts).map(|_| Machine::new(&mut random)).collect(),
            verbs: Verbs::new(random.fork(), has_faults),
            net: Net::with_seed(CHIPS[0], seed),
            random,
            packets: Packets::default(),
            drops: Drops::default(),
            has_faults,
            faults: 0,
        };
        (0..hosts).for_each(|host| world.start(host));
        world
    }

    /// Panics if anything that must hold does not. Returns a summary that tells runs apart.
    pub fn run(mut self) -> String {
        self.prove_connectivity();
        for _ in 0..ROUNDS {
            self.round();
        }
        self.end_faults();
        self.prove_connectivity();
        self.prove_verbs();
        self.pass(SETTLING_TIME);
        self.verbs.finish(&mut self.net);
        self.pass(PROBE_INTERVAL);
        self.check_buffers();
        for host in self.hosts() {
            self.retire(host, stop);
        }
        match self.has_faults {
            true => self.packets.check_covered(self.drops),
            false => self.packets.check_exactly(self.drops),
        }
        let (sent, received) = self.packets.totals();
        format!(
            "{} hosts, {} faults, {received} of {sent} packets, {:?}, {:?}, {:?}",
            self.machines.len(),
            self.faults,
            self.verbs.tally,
            self.drops,
            self.net.clock.elapsed()
        )
    }

    /// Tells the story of a seed that is run alone.
    fn note(&self, host: usize, what: std::fmt::Arguments) {
        if crate::seeds().len() == 1 {
            let (time, (sent, _)) = (self.net.clock.elapsed(), self.packets.totals());
            println!("{time:.3?}, before packet {sent}: host {host}: {what}");
        }
    }

    fn hosts(&self) -> std::ops::Range<usize> {
        0..self.machines.len()
    }

    fn any_host(&mut self) -> usize {
        self.random.usize(self.hosts())
    }

    /// True if any host had work.
    fn step(&mut self) -> bool {
        let busy = self.net.step();
        for host in self.hosts() {
            let Some(running) = &mut self.net.hosts[host] else {
                continue;
            };
            let is_lost = running.poll_error.is_some();
            if self.machines[host].reads || is_lost {
                self.packets.receive(host, running);
            }
            self.verbs.poll(&mut self.net, host);
            if is_lost {
                self.recover(host);
            }
        }
        self.verbs.post_receives(&mut self.net);
        busy
    }

    /// Cards and cores go on while every control thread is late.
    fn step_without_control(&mut self) {
        for host in self.hosts() {
            self.verbs.poll(&mut self.net, host);
        }
    }

    fn pass(&mut self, duration: Duration) {
        let end = self.net.clock.now() + duration;
        let mut idle_since = self.net.clock.now();
        while self.net.clock.now() < end {
            if self.step() {
                idle_since = self.net.clock.now();
            }
            let now = self.net.clock.now();
            let skip = LONGEST_SKIP.min(now - idle_since);
            self.net
                .clock
                .advance(skip.min(end.saturating_duration_since(now)));
        }
    }

    fn round(&mut self) {
        for _ in 0..self.random.usize(..4) {
            // One beyond the last host is an address that nobody has.
            let (from, to) = (self.any_host(), self.random.usize(..=self.machines.len()));
            let burst = 1 << self.random.usize(..7);
            (0..burst).map_while(|_| self.send(from, to)).count();
        }
        self.verbs.tend(&mut self.net);
        for _ in 0..self.random.usize(1..=3) {
            self.verbs.post_sends(&mut self.net);
            for _ in 0..self.random.usize(..3) {
                self.step_without_control();
            }
        }
        if self.random.u8(..16) == 0 {
            let host = self.any_host();
            self.change_tracing(host);
        }
        if self.random.u8(..16) == 0 {
            let host = self.any_host();
            self.machines[host].reads ^= true;
        }
        if self.has_faults && self.random.u8(..6) == 0 {
            self.strike();
        }
        let pause = Duration::from_micros(10 << self.random.u8(..16));
        self.pass(pause);
    }

    fn send(&mut self, from: usize, to: usize) -> Option<u64> {
        if from == to || !is_running(&self.net, from) {
            return None;
        }
        let connects = |host| {
            self.machines
                .get(host)
                .is_some_and(|m: &Machine| m.mode == Mode::Connected)
        };
        let reliable = connects(from) && connects(to);
        let longest = if reliable {
            LONGEST_CONNECTED
        } else {
            LONGEST_DATAGRAM
        };
        let len = pattern::random_len(&mut self.random, longest);
        self.packets.send(
            &mut self.net[from],
            Sent {
                from,
                to,
                len,
                reliable,
            },
        )
    }
}
