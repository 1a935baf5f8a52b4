//! The control plane of one IPoIB interface: peers, neighbours and connections.

mod changes;
mod connections;
mod duplicates;
mod introductions;
mod mirror;
mod neighbours;
mod output;
mod peers;
mod refusals;

use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use bnxt_underlay::disputes::Disputes;
pub use connections::{Ending, MAX_CONNECTIONS};
use mirror::Mirror;
pub use neighbours::{MAX_NEIGHBOURS, MAX_UNRESOLVED};
pub use output::{
    Action, ConnectionId, Datagram, Endpoint, Payload, PeerView, Resolution, Transport, Update,
};
pub use peers::{MAX_PEERS, PeerReport};

use crate::header::HEADER_LEN;
use crate::private_data::HostRecord;
use crate::{Admission, Gid, Routes};

/// The tables are searched for timers that have run out at most this often.
const TICK: Duration = Duration::from_millis(50);
/// How long an address or a connection may take before senders stop waiting for it.
const PATIENCE: Duration = Duration::from_millis(500);
/// How long broadcasts wait, after the start, for listed peers that have not answered.
const GROUP_WAIT: Duration = Duration::from_secs(1);

/// The settings of a [`Link`].
#[derive(Clone, Debug)]
pub struct Config {
    /// This host.
    pub gid: Gid,
    /// What it tells its peers.
    pub record: HostRecord,
    /// The largest IP packet that it receives on a connection.
    pub connected_mtu: usize,
    /// The most connections that it holds, attempts included.
    pub max_connections: usize,
    /// Its addresses and routes.
    pub routes: Routes,
    /// Who may use the link.
    pub admission: Admission,
}

/// One interface. After any call, drain [`next_action`](Self::next_action); take datagrams and
/// updates as there is room for them.
#[derive(Debug)]
pub struct Link {
    config: Config,
    peers: BTreeMap<Gid, peers::Peer>,
    neighbours: neighbours::Table,
    connections: connections::Table,
    announcements: changes::Announcements,
    disputes: Disputes<Gid>,
    introductions: introductions::Introductions,
    refused: refusals::Refused,
    lanes: Vec<Lane>,
    actions: VecDeque<Action>,
    datagrams: VecDeque<Datagram>,
    /// How many more strangers may be probed before the next tick.
    reactions_left: usize,
    started: Instant,
    next_tick: Instant,
    group_ready: bool,
    closing: bool,
}

#[derive(Debug)]
struct Lane {
    peers: Mirror<Gid>,
    neighbours: Mirror<IpAddr>,
    knows_group_ready: bool,
}

impl Link {
    /// Starts looking for the listed peers at the first [`step`](Self::step).
    pub fn new(config: Config, now: Instant) -> Self {
        let lane = |_| Lane {
            peers: Mirror::new(),
            neighbours: Mirror::new(),
            knows_group_ready: false,
        };
        let mut this = Self {
            peers: BTreeMap::new(),
            announcements: BTreeMap::new(),
            disputes: Disputes::new(config.gid),
            introductions: introductions::Introductions::new(now),
            refused: BTreeMap::new(),
            neighbours: neighbours::Table::default(),
            connections: connections::Table::default(),
            lanes: config.record.lanes.iter().map(lane).collect(),
            actions: VecDeque::new(),
            datagrams: VecDeque::new(),
            reactions_left: peers::REACTIONS_PER_TICK,
            started: now,
            next_tick: now,
            group_ready: false,
            closing: false,
            config,
        };
        this.add_listed_peers(now);
        this
    }

    /// Its settings.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Runs the timers.
    pub fn step(&mut self, now: Instant) {
        if now < self.next_tick || self.closing {
            return;
        }
        self.next_tick = now + TICK;
        self.reactions_left = peers::REACTIONS_PER_TICK;
        self.tick_peers(now);
        self.tick_neighbours(now);
        self.tick_connections(now);
        self.tick_disputes(now);
        self.tick_announcements(now);
        self.refused.retain(|_, (_, until)| now < *until);
        self.check_group(now);
    }

    /// When [`step`](Self::step) next has work, if no other call comes first.
    pub fn next_deadline(&self) -> Option<Instant> {
        let timers = [
            self.peers.values().map(|peer| peer.next_probe).min(),
            self.neighbours.next_deadline(),
            self.connections.next_deadline(),
            self.disputes.next_deadline(),
            self.announcements.values().map(|&(at, _)| at).min(),
            self.refused.values().map(|&(_, until)| until).min(),
            (!self.group_ready).then_some(self.started + GROUP_WAIT),
        ];
        let earliest = timers.into_iter().flatten().min()?;
        (!self.closing).then_some(earliest.max(self.next_tick))
    }

    /// Closes every connection and refuses new ones.
    pub fn close(&mut self) {
        self.closing = true;
        self.close_all_connections();
    }

    fn close_all_connections(&mut self) {
        for host in self.peers.keys().copied().collect::<Vec<_>>() {
            self.close_connections(host);
        }
    }

    /// The next thing to do.
    pub fn next_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// The next message for a resolver QP.
    pub fn next_datagram(&mut self) -> Option<Datagram> {
        self.datagrams.pop_front()
    }

    /// The next change for `lane`. Peers go before the neighbours that refer to them.
    pub fn next_update(&mut self, lane: usize) -> Option<Update> {
        if let Some(host) = self.lanes[lane].peers.pop() {
            let view = self.peer_view(host, lane);
            return Some(Update::Peer(host, view));
        }
        if let Some(ip) = self.lanes[lane].neighbours.pop() {
            return Some(Update::Neighbour(ip, self.neighbours.resolution(ip)));
        }
        let known = std::mem::replace(&mut self.lanes[lane].knows_group_ready, self.group_ready);
        (known != self.group_ready).then_some(Update::GroupReady)
    }

    /// There is a path to `host`: call it after [`Action::Found`], and when the path changes.
    pub fn path_ready(&mut self, host: Gid, now: Instant) {
        if let Some(peer) = self
            .peers
            .get_mut(&host)
            .filter(|peer| peer.record.is_some())
        {
            peer.has_path = true;
            self.lanes
                .iter_mut()
                .for_each(|lane| lane.peers.offer(host));
            self.announce_to(host);
            self.ask_for_introductions(host);
            self.check_group(now);
        }
    }

    /// `host` is now at another Ethernet address, and so may be another machine.
    pub fn path_changed(&mut self, host: Gid, now: Instant) {
        // A QP keeps the Ethernet address that it was connected with.
        self.close_connections(host);
        if let Some(peer) = self.peers.get_mut(&host) {
            peer.next_probe = now;
        }
    }

    fn peer_view(&self, host: Gid, lane: usize) -> Option<PeerView> {
        let record = self.record_of(host)?;
        Some(PeerView {
            address: record.address(host, record.lane_for(lane)),
            datagram_mtu: self.datagram_mtu(record),
            transport: self.transport(host, record, lane),
        })
    }

    fn record_of(&self, host: Gid) -> Option<&HostRecord> {
        self.peers.get(&host)?.record.as_ref()
    }

    fn path_mtu(&self, peer: &HostRecord) -> u16 {
        self.config.record.ib_mtu.min(peer.ib_mtu)
    }

    fn datagram_mtu(&self, peer: &HostRecord) -> usize {
        usize::from(self.path_mtu(peer)) - HEADER_LEN
    }

    fn check_group(&mut self, now: Instant) {
        self.group_ready = self.group_ready
            || now >= self.started + GROUP_WAIT
            || self.peers.values().all(|peer| peer.has_path);
    }
}
