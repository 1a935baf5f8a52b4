//! How hosts are made, started, ended and reopened.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::time::Duration;

use bnxt_diag::{Class, Direction, TraceClasses};
use bnxt_rig::{CHIPS, Net};
use pmd::{ErrorKind, Ipoib, Mode};

use super::World;
use crate::verbs::Ending;

/// Most networks are small, since the work grows with the square of the hosts.
const SMALL: RangeInclusive<usize> = 3..=6;
const MAX_HOSTS: usize = 50;
/// One seed in so many takes the next of the larger sizes.
const LARGER_EVERY: usize = 50;
/// One in so many has the most hosts, from a seed of the usual set on.
const LARGEST_EVERY: usize = 500;
const FIRST_LARGEST: usize = 7;
const MTUS: [u16; 4] = [1500, 4200, 9000, 9000];

/// What stays the same when a host restarts.
#[derive(Clone, Copy)]
pub(super) struct Machine {
    chip: &'static str,
    pub mode: Mode,
    mtu: u16,
    cores: usize,
    keeps_mac: bool,
    pub reads: bool,
}

impl Machine {
    pub(super) fn new(random: &mut fastrand::Rng) -> Self {
        Self {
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
        }
    }
}

pub(super) fn host_count(seed: usize, random: &mut fastrand::Rng) -> usize {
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
    /// Each pair is listed on one side only.
    pub(super) fn start(&mut self, host: usize) {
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
    pub(super) fn retire(&mut self, host: usize, end: fn(&mut Net, usize)) {
        let Some(running) = &mut self.net.hosts[host] else {
            return;
        };
        self.packets.receive(host, running);
        let (hub, card) = (running.hub.clone(), running.card.clone());
        self.verbs.forget(host, Ending::Stopped);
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

    pub(super) fn recover(&mut self, host: usize) {
        let error = self.net[host].poll_error.clone().unwrap();
        assert!(
            self.has_faults && error.kind() == ErrorKind::DeviceLost,
            "host {host}: {error}"
        );
        self.verbs.drain(&mut self.net, host);
        self.verbs.forget(host, Ending::Lost);
        self.note(host, format_args!("{error}"));
        // If a fault strikes again, `poll_error` stays and the next step tries again.
        if let Err(error) = self.net[host].reopen() {
            assert_ne!(error.kind(), ErrorKind::InvalidInput, "{error}");
        }
    }

    /// A core that traces successes polls in another way.
    pub(super) fn change_tracing(&mut self, host: usize) {
        let mut classes = TraceClasses::NONE;
        for direction in [Direction::Send, Direction::Receive] {
            for class in [Class::Success, Class::Flush, Class::Error] {
                if self.random.bool() {
                    classes = classes.with(direction, class);
                }
            }
        }
        if let Some(running) = &self.net.hosts[host] {
            running.hub.set_trace_classes(classes);
        }
    }
}

/// A refusal that was planned for a later command may strike the teardown, which still completes.
pub(super) fn stop(net: &mut Net, host: usize) {
    if let Err(error) = net.try_stop(host) {
        assert!(error.to_string().contains("firmware refused"), "{error}");
    }
}
