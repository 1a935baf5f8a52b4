//! Many hosts that list only a hub.

use std::net::Ipv4Addr;

use bnxt_ipoib::introduction::{Introduction, MAX_HOSTS, MAX_LEN};

use super::*;

const UNDERLAY: u32 = 0xc612_0001;
const IPOIB: u32 = 0xc613_0001;

fn underlay(host: usize) -> IpAddr {
    Ipv4Addr::from_bits(UNDERLAY + host as u32).into()
}

fn index(host: Gid) -> usize {
    (u32::from_be_bytes(*host.0.last_chunk().unwrap()) - UNDERLAY) as usize
}

fn admission(allowed: &str) -> Admission {
    Admission::new(allowed.parse().unwrap(), &[underlay(0)], &[])
}

struct Cluster {
    /// The first is the hub.
    hosts: Vec<Link>,
    now: Instant,
    /// SIDR requests and replies, and datagrams to resolver QPs.
    messages: usize,
    /// One in this many is lost.
    loss: Option<usize>,
    /// Two hosts that cannot reach each other.
    cut: Option<[usize; 2]>,
}

impl Cluster {
    fn of(size: usize) -> Self {
        let mut cluster = Self {
            hosts: Vec::new(),
            now: Instant::now(),
            messages: 0,
            loss: None,
            cut: None,
        };
        (0..size).for_each(|_| cluster.add("198.18.0.0/16"));
        cluster
    }

    fn add(&mut self, allowed: &str) {
        let (host, mut config) = (self.hosts.len(), config(1));
        let address = format!("{}/16", Ipv4Addr::from_bits(IPOIB + host as u32));
        config.gid = underlay(host).into();
        config.record.introduces = host == 0;
        config.routes = Routes::new(&[address.parse().unwrap()], Default::default()).unwrap();
        config.admission = admission(allowed);
        self.hosts.push(Link::new(config, self.now));
    }

    fn arrives(&mut self, from: usize, to: usize) -> bool {
        self.messages += 1;
        let is_cut = self.cut == Some([from.min(to), from.max(to)]);
        !is_cut && self.loss.is_none_or(|n| !self.messages.is_multiple_of(n))
    }

    fn tell_record(&mut self, from: usize, to: usize) -> bool {
        let record = self.hosts[from].config().record.encode();
        self.arrives(from, to)
            && (self.hosts[to].host_heard(underlay(from).into(), &record, self.now)).is_ok()
    }

    /// Each host takes a turn only when its own deadline or a message says so.
    fn run(&mut self, seconds: u32) {
        let end = self.now + Duration::from_secs(seconds.into());
        while self.now < end {
            self.now += 2 * STEP;
            for from in 0..self.hosts.len() {
                let link = &mut self.hosts[from];
                if link.next_deadline().is_some_and(|due| due <= self.now) {
                    link.step(self.now);
                }
                self.deliver(from);
            }
        }
    }

    fn deliver(&mut self, from: usize) {
        while let Some(action) = self.hosts[from].next_action() {
            match action {
                Action::Found { host, .. } => self.hosts[from].path_ready(host, self.now),
                Action::Probe(to) if self.tell_record(from, index(to)) => {
                    self.tell_record(index(to), from);
                }
                _ => {}
            }
        }
        while let Some(datagram) = self.hosts[from].next_datagram() {
            let (to, bytes) = (index(datagram.host), datagram.message.encode());
            assert!(bytes.len() <= MAX_LEN);
            if self.arrives(from, to) {
                let _ = self.hosts[to].receive(underlay(from).into(), &bytes, self.now);
            }
        }
    }

    fn known_to(&self, host: usize) -> usize {
        let peers = self.hosts[host].peers().into_iter();
        peers.filter(|peer| !peer.lanes.is_empty()).count()
    }

    fn is_meshed(&self) -> bool {
        (0..self.hosts.len()).all(|host| self.known_to(host) == self.hosts.len() - 1)
    }
}

#[test]
fn two_hundred_hosts_find_each_other_and_idle_traffic_is_linear_for_each() {
    for size in [20, 200] {
        let mut cluster = Cluster::of(size);
        cluster.run(5);
        assert!(cluster.is_meshed());
        cluster.messages = 0;
        cluster.run(6);
        // Every 3 s: a probe and its reply for each pair, and a query from each host to the hub.
        let expected = 2 * (size * (size - 1) + size - 1);
        let sent = cluster.messages;
        assert!(sent.abs_diff(expected) <= expected / 20, "{sent} of {size}");
    }
}

#[test]
fn lost_introductions_are_made_up_for() {
    let mut cluster = Cluster::of(40);
    cluster.loss = Some(7);
    cluster.run(20);
    assert!(cluster.is_meshed());
}

#[test]
fn hosts_that_forgot_each_other_are_introduced_again() {
    let mut cluster = Cluster::of(3);
    cluster.run(5);
    cluster.cut = Some([1, 2]);
    cluster.run(200);
    assert_eq!([0, 1, 2].map(|host| cluster.known_to(host)), [2, 1, 1]);
    cluster.cut = None;
    cluster.run(5);
    assert!(cluster.is_meshed());
}

#[test]
fn an_introduced_host_must_be_allowed() {
    let mut cluster = Cluster::of(2);
    cluster.add("198.18.0.0/31");
    cluster.run(10);
    assert_eq!([0, 1, 2].map(|host| cluster.known_to(host)), [2, 1, 1]);
    let refused: Vec<_> = cluster.hosts[2].refused(cluster.now).collect();
    assert_eq!(
        refused,
        [(underlay(1).into(), bnxt_ipoib::Refusal::NotAllowed)]
    );

    cluster.hosts[2].set_admission(admission("198.18.0.0/16"), cluster.now);
    cluster.run(2);
    assert!(cluster.is_meshed());
    assert_eq!(cluster.hosts[2].refused(cluster.now).count(), 0);
}

#[test]
fn only_a_hub_that_was_asked_is_believed() {
    let mut cluster = Cluster::of(3);
    cluster.run(5);
    let answer = Introduction::Answer {
        after: 0,
        last: 99,
        hosts: (10..).take(MAX_HOSTS).map(|n| underlay(n).into()).collect(),
    };
    for from in [0, 2] {
        let link = &mut cluster.hosts[1];
        (link.receive(underlay(from).into(), &answer.encode(), cluster.now)).unwrap();
        assert_eq!(link.peers().len(), 2);
    }
}

#[test]
fn more_new_addresses_than_the_queue_holds_are_all_announced() {
    let mut cluster = Cluster::of(40);
    cluster.run(5);
    let addresses: Vec<_> = (0..=255)
        .map(|n| format!("198.19.9.{n}/16").parse().unwrap())
        .collect();
    let routes = Routes::new(&addresses, Default::default()).unwrap();
    cluster.hosts[0].set_routes(routes, cluster.now);
    cluster.run(1);
    let hub = &cluster.hosts[39].peers()[0];
    assert_eq!(hub.addresses.len(), 1 + addresses.len());
}
