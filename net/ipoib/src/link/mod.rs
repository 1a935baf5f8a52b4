//! The control plane of one IPoIB interface: peers, neighbours and connections.

mod connections;
mod mirror;
mod neighbours;
mod output;
mod peers;

use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;
use std::time::{Duration, Instant};

pub use connections::{Ending, MAX_CONNECTIONS};
use mirror::Mirror;
pub use neighbours::{MAX_NEIGHBOURS, MAX_UNRESOLVED};
pub use output::{
    Action, ConnectionId, Datagram, Endpoint, PeerView, Resolution, Transport, Update,
};
pub use peers::{MAX_PEERS, PeerReport};

use crate::header::HEADER_LEN;
use crate::private_data::HostRecord;
use crate::{Admission, Gid, Routes};

/// How often the tables are searched for timers that have run out.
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
    lanes: Vec<Lane>,
    actions: VecDeque<Action>,
    datagrams: VecDeque<Datagram>,
    /// How many more strangers and conflicts may be acted on before the next tick.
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
        let listed = config
            .admission
            .listed()
            .iter()
            .filter(|&&host| host != config.gid);
        let lane = |_| Lane {
            peers: Mirror::new(),
            neighbours: Mirror::new(),
            knows_group_ready: false,
        };
        Self {
            peers: listed.map(|&host| (host, peers::Peer::new(now))).collect(),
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
        }
    }

    /// The settings that it was made with.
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
        self.check_group(now);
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

    /// The next ARP or ND message to send.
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
            self.check_group(now);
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
