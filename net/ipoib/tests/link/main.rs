//! The control plane, as two hosts on virtual time.

mod connections;
mod membership;
mod neighbours;
mod peers;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use bnxt_ipoib::link::{Action, Config, PeerView, Resolution, Update};
use bnxt_ipoib::private_data::HostRecord;
use bnxt_ipoib::{Admission, Gid, Link, Routes};

const STEP: Duration = Duration::from_millis(50);

fn gid(host: u8) -> Gid {
    IpAddr::from([192, 0, 2, host]).into()
}

fn ip(host: u8) -> IpAddr {
    [198, 51, 100, host].into()
}

/// Host 1 lists host 2. Both have one lane, with the same QPNs.
fn config(host: u8) -> Config {
    let addresses = [
        format!("198.51.100.{host}/24"),
        format!("2001:db8::{host}/64"),
    ];
    let listed = if host == 1 { vec![gid(2).ip()] } else { vec![] };
    Config {
        gid: gid(host),
        record: HostRecord {
            incarnation: 0,
            connected: true,
            introduces: false,
            ib_mtu: 4096,
            resolver_qpn: 2,
            lanes: vec![3],
        },
        connected_mtu: 65520,
        max_connections: 8,
        routes: Routes::new(
            &addresses.map(|address| address.parse().unwrap()),
            Default::default(),
        )
        .unwrap(),
        admission: Admission::new("192.0.2.0/24".parse().unwrap(), &listed, &[]),
    }
}

/// A link, with its first lane's copy of the tables and the actions that the wire left over.
struct Host {
    link: Link,
    peers: BTreeMap<Gid, PeerView>,
    neighbours: BTreeMap<IpAddr, Resolution>,
    group_ready: bool,
    actions: Vec<Action>,
}

impl Host {
    fn new(config: Config, now: Instant) -> Self {
        let link = Link::new(config, now);
        Self {
            link,
            peers: BTreeMap::new(),
            neighbours: BTreeMap::new(),
            group_ready: false,
            actions: vec![],
        }
    }

    fn catch_up(&mut self) {
        while let Some(update) = self.link.next_update(0) {
            match update {
                Update::Peer(host, Some(view)) => _ = self.peers.insert(host, view),
                Update::Peer(host, None) => _ = self.peers.remove(&host),
                Update::Neighbour(ip, Some(state)) => _ = self.neighbours.insert(ip, state),
                Update::Neighbour(ip, None) => _ = self.neighbours.remove(&ip),
                Update::GroupReady => self.group_ready = true,
            }
        }
    }

    /// Carries probes, ARP and ND to `other`, unless the wire is cut.
    fn talk_to(&mut self, other: &mut Self, cut: bool, now: Instant) {
        let (own, theirs) = (self.link.config().clone(), other.link.config().clone());
        while let Some(action) = self.link.next_action() {
            if let Action::Found { host, .. } = action {
                self.link.path_ready(host, now);
            }
            if action != Action::Probe(theirs.gid) {
                self.actions.push(action);
            } else if !cut
                && other
                    .link
                    .host_heard(own.gid, &own.record.encode(), now)
                    .is_ok()
            {
                self.link
                    .host_heard(theirs.gid, &theirs.record.encode(), now)
                    .unwrap();
            }
        }
        while let Some(datagram) = self.link.next_datagram() {
            if !cut && datagram.host == theirs.gid {
                let _ = other.link.receive(own.gid, &datagram.message.encode(), now);
            }
        }
    }
}

struct Pair {
    a: Host,
    b: Host,
    now: Instant,
    cut: bool,
}

impl Pair {
    /// Two hosts that have had a moment to find each other.
    fn of(a: Config, b: Config) -> Self {
        let now = Instant::now();
        let mut pair = Self {
            a: Host::new(a, now),
            b: Host::new(b, now),
            now,
            cut: false,
        };
        pair.run(0.1);
        pair
    }

    fn new() -> Self {
        Self::of(config(1), config(2))
    }

    fn exchange(&mut self) {
        for _ in 0..2 {
            self.a.talk_to(&mut self.b, self.cut, self.now);
            self.b.talk_to(&mut self.a, self.cut, self.now);
        }
        self.a.catch_up();
        self.b.catch_up();
    }

    fn run(&mut self, seconds: f64) {
        let end = self.now + Duration::from_secs_f64(seconds);
        while self.now < end {
            self.now += STEP;
            self.a.link.step(self.now);
            self.b.link.step(self.now);
            self.exchange();
        }
    }

    /// The same settings and QPNs, as a new incarnation.
    fn restarted(&self, host: &Host) -> Host {
        let mut config = host.link.config().clone();
        config.record.incarnation += 1;
        Host::new(config, self.now)
    }
}
