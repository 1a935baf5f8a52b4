//! UDP sockets, on a network whose hosts are introduced by a hub and restart at random.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use bnxt_rig::{CHIPS, Net, underlay};
use bnxt_sim::Fault;
use bnxt_sim::wire::Faults;
use pmd::{ErrorKind, Event, Ipoib, Mode, UdpSocket, internal};

use crate::pattern;

const HOSTS: usize = 4;
/// It introduces the others, and sends as an interface does: to groups, in fragments.
const HUB: usize = 0;
const PORT: u16 = 7001;
const GROUP: IpAddr = IpAddr::V4(Ipv4Addr::new(239, 1, 1, 1));
const LONGEST: usize = 12_000;
const ROUNDS: usize = 60;
const BAD_WIRE: Faults = Faults {
    loss: 0.03,
    reorder: 0.05,
    dup: 0.03,
    corrupt: 0.02,
};

struct Member {
    socket: UdpSocket,
    has_joined: bool,
    found: BTreeSet<IpAddr>,
}

struct Network {
    /// Before the network, since their buffers must go first.
    members: BTreeMap<usize, Member>,
    net: Net,
    random: fastrand::Rng,
    /// By id: each datagram's length, and the hosts that have yet to get it.
    sent: Vec<(usize, BTreeSet<usize>)>,
}

impl Network {
    fn start(&mut self, host: usize) {
        let mode = self.random.choice([Mode::Connected, Mode::Datagram]);
        let link = Ipoib::new(bnxt_rig::ipoib(host)).report_peers(true);
        let link = match host {
            HUB => internal::introducing(internal::for_interface(link)),
            _ => link.mode(mode.unwrap()).peer(underlay(HUB)),
        };
        let mtu = self.random.choice([1500, 9000]).unwrap();
        let builder = self.net.builder(host).mtu(mtu).ipoib(link);
        let started = self.net.start(host, builder.buffers(256).large_buffers(24));
        let member = Member {
            socket: started.core().bind_udp(PORT).unwrap(),
            has_joined: false,
            found: BTreeSet::new(),
        };
        self.members.insert(host, member);
    }

    fn pass(&mut self, duration: Duration) {
        let Self { members, sent, .. } = self;
        let _ = self.net.run_until(duration, |net| {
            for (&host, member) in members.iter_mut() {
                while let Some(datagram) = member.socket.recv() {
                    let id = pattern::id_of(datagram.payload()).expect("a payload holds an id");
                    let (len, awaited_by) = &mut sent[id as usize];
                    assert!(
                        datagram.payload() == pattern::make(id, *len),
                        "{id} is damaged"
                    );
                    let to = datagram.destination().ip();
                    assert!(
                        to == bnxt_rig::ipoib(host).addr() || member.has_joined,
                        "{id} strayed"
                    );
                    awaited_by.remove(&host);
                }
                while let Some(event) = net[host].nic.event() {
                    if let Event::PeerFound { peer, .. } = event {
                        member.found.insert(peer);
                    }
                }
            }
            false
        });
    }

    fn send(&mut self) {
        let [from, to] = [(); 2].map(|()| self.random.usize(..HOSTS));
        let (address, receivers) = if self.random.bool() {
            let members = self.members.iter();
            let joined = members.filter(|&(&host, member)| member.has_joined && host != from);
            (GROUP, joined.map(|(&host, _)| host).collect())
        } else {
            (bnxt_rig::ipoib(to).addr(), BTreeSet::from([to]))
        };
        let len = pattern::random_len(&mut self.random, LONGEST);
        let payload = pattern::make(self.sent.len() as u64, len);
        let (core, to) = (self.net[from].core(), SocketAddr::new(address, PORT));
        let outcome = match (from, address) {
            (HUB, GROUP) => core.send_udp(PORT, to, &payload),
            _ => self.members[&from].socket.send_to(core, to, &payload),
        };
        match outcome.map_err(|error| error.kind()) {
            Ok(()) => self.sent.push((len, receivers)),
            Err(ErrorKind::TooBig | ErrorKind::Exhausted | ErrorKind::Unreachable) => {}
            Err(kind) => panic!("sending {len} bytes to {to}: {kind:?}"),
        }
    }

    fn traffic(&mut self, has_faults: bool) {
        for _ in 0..ROUNDS {
            let host = self.random.usize(..HOSTS);
            if has_faults && self.random.u8(..16) == 0 {
                self.members.remove(&host);
                self.net.kill(host);
                self.start(host);
            }
            if has_faults {
                self.net[host].card.inject(Fault::Wire(BAD_WIRE));
            }
            let member = self.members.get_mut(&host).unwrap();
            member.has_joined ^= true;
            match member.has_joined {
                true => member.socket.join(GROUP).unwrap(),
                false => member.socket.leave(GROUP),
            }
            (0..3).for_each(|_| self.send());
            self.pass(Duration::from_millis(20));
        }
    }
}

/// After a spell of faults, every host has found every other, and each datagram that a send
/// accepts arrives wherever it is wanted.
fn run(seed: u32) {
    let mut random = fastrand::Rng::with_seed(seed.into());
    let mut network = Network {
        members: BTreeMap::new(),
        net: Net::with_seed(random.choice(CHIPS).unwrap(), seed),
        random,
        sent: Vec::new(),
    };
    (0..HOSTS).for_each(|host| network.start(host));
    network.traffic(true);
    for host in 0..HOSTS {
        network.net[host]
            .card
            .inject(Fault::Wire(Faults::default()));
    }
    network.pass(Duration::from_secs(15));
    for (host, member) in &network.members {
        assert_eq!(member.found.len(), HOSTS - 1, "seed {seed}, host {host}");
    }
    let first = network.sent.len();
    network.traffic(false);
    assert!(network.sent.len() > first + ROUNDS);
    for (id, (len, awaited_by)) in network.sent.iter().enumerate().skip(first) {
        assert!(
            awaited_by.is_empty(),
            "seed {seed}: {id}, of {len} bytes, missed {awaited_by:?}"
        );
    }
}

#[test]
fn sockets_get_what_is_theirs_through_random_faults() {
    crate::seeds().for_each(run);
}
