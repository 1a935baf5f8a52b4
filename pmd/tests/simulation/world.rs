//! One seed's network: how it is made, what befalls it, and what must hold afterwards.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::time::Duration;

use bnxt_diag::State;
use bnxt_rig::{CHIPS, Host, Net};
use bnxt_sim::wire::Faults;
use bnxt_sim::{Fault, Which};
use pmd::verbs::Completion;
use pmd::{ErrorKind, Ipoib, Mode};

use crate::packets::{Drops, Packets, Sent};
use crate::pattern;
use crate::streams::Stream;

/// Most networks are small, since the work grows with the square of the hosts.
const SMALL: RangeInclusive<usize> = 3..=6;
const MAX_HOSTS: usize = 50;
/// One seed in so many takes the next of the larger sizes.
const LARGER_EVERY: usize = 50;
/// One in so many has the most hosts, from a seed of the usual set on.
const LARGEST_EVERY: usize = 500;
const FIRST_LARGEST: usize = 7;
const MTUS: [u16; 4] = [1500, 4200, 9000, 9000];
/// UDP payloads that fit a connection, and a datagram at the smallest of those MTUs.
const LONGEST_CONNECTED: usize = 65_492;
const LONGEST_DATAGRAM: usize = 992;
const ROUNDS: usize = 80;
/// On top of the rig's steps, so that long waits cost few of them.
const LONGEST_SKIP: Duration = Duration::from_millis(100);
const STREAMS: usize = 3;
/// Longer than any retry sequence, so that whatever is still waiting has been given up.
const SETTLING_TIME: Duration = Duration::from_secs(30);
/// How soon after the last fault every host must reach its neighbours in the ring.
const RECOVERY_LIMIT: Duration = Duration::from_secs(30);
const PROBE_INTERVAL: Duration = Duration::from_millis(250);

/// What stays the same when a host restarts.
#[derive(Clone, Copy)]
struct Machine {
    chip: &'static str,
    mode: Mode,
    mtu: u16,
    cores: usize,
    keeps_mac: bool,
    reads: bool,
}

pub struct World {
    streams: Vec<Stream>,
    net: Net,
    random: fastrand::Rng,
    machines: Vec<Machine>,
    packets: Packets,
    drops: Drops,
    has_faults: bool,
    faults: usize,
    delivered: u64,
}

fn host_count(seed: usize, random: &mut fastrand::Rng) -> usize {
    if seed % LARGEST_EVERY == FIRST_LARGEST {
        MAX_HOSTS
    } else if (seed + 1).is_multiple_of(LARGER_EVERY) {
        let larger = SMALL.end() + 1..MAX_HOSTS;
        larger.start + seed / LARGER_EVERY % larger.len()
    } else {
        random.usize(SMALL)
    }
}

#[test]
fn seeds_make_every_size() {
    let mut random = fastrand::Rng::with_seed(0);
    let seeds = 0..LARGER_EVERY * MAX_HOSTS;
    let sizes: BTreeSet<_> = seeds.map(|seed| host_count(seed, &mut random)).collect();
    assert!(sizes.into_iter().eq(*SMALL.start()..=MAX_HOSTS));
}

impl World {
    pub fn new(seed: u32) -> Self {
        let mut random = fastrand::Rng::with_seed(seed.into());
        let hosts = host_count(seed as usize, &mut random);
        let machine = |_| Machine {
            chip: random.choice(CHIPS).unwrap(),
            mode: if random.u8(..4) == 0 {
                Mode::Datagram
            } else {
                Mode::Connected
            },
            mtu: random.choice(MTUS).unwrap(),
            cores: if random.u8(..4) == 0 { 2 } else { 1 },
            keeps_mac: random.bool(),
            reads: true,
        };
        let mut world = Self {
            machines: (0..hosts).map(machine).collect(),
            net: Net::with_seed(CHIPS[0], seed),
            random,
            packets: Packets::default(),
            streams: Vec::new(),
            drops: Drops::default(),
            has_faults: !seed.is_multiple_of(4),
            faults: 0,
            delivered: 0,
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
        self.prove_streams();
        self.pass(SETTLING_TIME);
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
            "{} hosts, {} faults, {received} of {sent} packets, {} messages, {:?}, {:?}",
            self.machines.len(),
            self.faults,
            self.delivered,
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

    fn is_running(&self, host: usize) -> bool {
        self.net.hosts[host]
            .as_ref()
            .is_some_and(|host| !host.cores.is_empty())
    }

    /// Each pair is listed on one side only.
    fn start(&mut self, host: usize) {
        let Machine {
            chip,
            mode,
            mtu,
            cores,
            keeps_mac,
            ..
        } = self.machines[host];
        let peers = (0..host).map(bnxt_rig::underlay);
        let link = peers.fold(Ipoib::new(bnxt_rig::ipoib(host)).mode(mode), Ipoib::peer);
        let epoch = if keeps_mac { 0 } else { self.random.u8(..) };
        let options = format!("chip={chip},mac=02:00:00:{epoch:02x}:00:{host:02x}");
        let ip = pmd::Cidr::new(bnxt_rig::underlay(host), 16).unwrap();
        let builder = self
            .net
            .builder_at(host, ip, &options)
            .mtu(mtu)
            .cpus(0..cores);
        let builder = builder.ipoib(link.max_connections(128)).queue_pairs(512);
        let builder = builder.buffers(256).large_buffers(24).work_requests(256);
        self.net
            .start(host, builder)
            .card
            .set_tap(Some(self.packets.tap()));
    }

    /// Ends a host, and takes over what it has counted.
    fn retire(&mut self, host: usize, end: fn(&mut Net, usize)) {
        let Some(running) = &mut self.net.hosts[host] else {
            return;
        };
        self.packets.receive(host, running);
        let (hub, card) = (running.hub.clone(), running.card.clone());
        self.streams
            .iter_mut()
            .for_each(|stream| stream.forget(host, false));
        end(&mut self.net, host);
        let mut drops = hub.stats().total.drops;
        // The card is asked for those below.
        drops.retain(|reason, count| *count > 0 && reason != "receive_discarded");
        self.drops.by_hosts += drops.values().sum::<u64>();
        // What is still on its way to the card, or held back by it, must be counted too.
        while card.step(self.net.clock.now() + Duration::from_secs(1)) {}
        let counters = card.counters();
        self.note(host, format_args!("ends with {drops:?}"));
        let wire = counters.wire;
        self.drops.by_cards_and_wire += counters.rdma.no_buffer - counters.rdma.put_off;
        if self.has_faults {
            self.drops.by_cards_and_wire += wire.lost
                + wire.corrupted
                + wire.discarded
                + counters.rx_offline
                + counters.rx_oversize
                + counters.rx_filtered
                + counters.rdma.misaddressed
                + counters.rdma.oversize;
        }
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
            complete(host, running, &mut self.streams);
            if is_lost {
                self.recover(host);
            }
        }
        self.streams
            .iter_mut()
            .for_each(|stream| stream.post_receives(&mut self.net));
        busy
    }

    fn recover(&mut self, host: usize) {
        let error = self.net[host].poll_error.clone().unwrap();
        assert!(
            self.has_faults && error.kind() == ErrorKind::DeviceLost,
            "host {host}: {error}"
        );
        self.streams
            .iter_mut()
            .for_each(|stream| stream.forget(host, true));
        self.note(host, format_args!("{error}"));
        // If a fault strikes again, `poll_error` stays and the next step tries again.
        if let Err(error) = self.net[host].reopen() {
            assert_ne!(error.kind(), ErrorKind::InvalidInput, "{error}");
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
        self.tend_streams();
        for stream in &mut self.streams {
            for _ in 0..self.random.usize(..6) {
                stream.post_one(&mut self.net, &mut self.random);
            }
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
        if from == to || !self.is_running(from) {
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

    /// Closes what is broken, now and then something that is not, and connects anew.
    fn tend_streams(&mut self) {
        for stream in &self.streams {
            if !stream.is_whole() || self.random.u8(..40) == 0 {
                stream.close(&mut self.net);
            }
        }
        let over = self.streams.extract_if(.., |stream| stream.is_over());
        self.delivered += over.map(|stream| stream.delivered).sum::<u64>();
        let (from, to) = (self.any_host(), self.any_host());
        if self.streams.len() < STREAMS
            && from != to
            && self.is_running(from)
            && self.is_running(to)
        {
            self.streams
                .extend(Stream::connect(&mut self.net, from, to));
        }
    }

    fn strike(&mut self) {
        self.faults += 1;
        let host = self.any_host();
        if self.net.hosts[host].is_none() {
            return self.start(host);
        }
        let random = &mut self.random;
        let time = Duration::from_millis(1 << random.u8(..12));
        let soon = Which::Nth(random.u32(..20));
        let fault = match random.u8(..16) {
            0 => return self.retire(host, stop),
            1 => return self.retire(host, Net::kill),
            2 => {
                self.retire(host, Net::kill);
                return self.start(host);
            }
            3 | 4 => Fault::LinkFlap(time),
            5 => Fault::FirmwareReset,
            6 => Fault::FatalError,
            7 => Fault::FirmwareHang,
            8 => Fault::LateAnswer(soon, time),
            9 => Fault::FailCommand(soon),
            _ => {
                let mut chance = || [0.0, 0.001, 0.02, 0.1][random.usize(..4)];
                Fault::Wire(Faults {
                    loss: chance(),
                    reorder: chance(),
                    dup: chance(),
                    corrupt: chance(),
                })
            }
        };
        self.note(host, format_args!("{fault:?}"));
        self.net[host].card.inject(fault);
    }

    fn end_faults(&mut self) {
        for host in self.hosts() {
            self.machines[host].reads = true;
            if self.net.hosts[host].is_none() {
                self.start(host);
            }
            self.net[host].card.inject(Fault::Wire(Faults::default()));
            self.net[host].card.inject(Fault::FirmwareResume);
        }
    }

    /// Every host reaches the next and the previous one, at the same time.
    fn prove_connectivity(&mut self) {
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
    fn prove_streams(&mut self) {
        let deadline = self.net.clock.now() + RECOVERY_LIMIT;
        let mut has_carried = false;
        while !has_carried || !self.streams.is_empty() {
            assert!(self.net.clock.now() < deadline, "verbs have not recovered");
            if self.streams.is_empty() && self.is_running(0) && self.is_running(1) {
                self.streams.extend(Stream::connect(&mut self.net, 0, 1));
                self.pass(PROBE_INTERVAL);
                for stream in &mut self.streams {
                    (0..8).for_each(|_| stream.post_one(&mut self.net, &mut self.random));
                }
                self.pass(PROBE_INTERVAL);
                has_carried = self.streams.iter().any(|stream| stream.delivered > 0);
            }
            self.streams
                .iter()
                .for_each(|stream| stream.close(&mut self.net));
            self.pass(PROBE_INTERVAL);
            self.streams.retain(|stream| !stream.is_over());
        }
    }

    /// At rest, a buffer is free or waits in a receive queue, as on a host that has just started.
    fn check_buffers(&mut self) {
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

/// A refusal that was planned for a later command may strike the teardown, which still completes.
fn stop(net: &mut Net, host: usize) {
    if let Err(error) = net.try_stop(host) {
        assert!(error.to_string().contains("firmware refused"), "{error}");
    }
}

fn complete(host: usize, running: &mut Host, streams: &mut [Stream]) {
    let Some(core) = running.cores.first_mut() else {
        return;
    };
    let mut failed = Vec::new();
    let _ = core.poll_with(|completion| {
        let is_known = streams
            .iter_mut()
            .any(|stream| stream.complete(host, &completion));
        assert!(
            is_known,
            "host {host} got a completion for no QP: {completion:?}"
        );
        if let Completion::ConnectFailed { qp, .. } = completion {
            failed.push(qp);
        }
    });
    for qp in failed {
        let _ = core.close_qp(qp);
    }
}
