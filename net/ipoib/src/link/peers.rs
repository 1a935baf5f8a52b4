//! Finding peers by SIDR, and noticing that they have died or restarted.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use super::{Action, Link, PeerView};
use crate::private_data::HostRecord;
use crate::{Gid, Refusal};

/// The most peers, listed and learned together.
pub const MAX_PEERS: usize = 4096;
/// Bounds the probes and log lines that a flood from strangers can cause.
pub(super) const REACTIONS_PER_TICK: usize = 8;

/// From hearing a peer to probing it again.
const PROBE_INTERVAL: Duration = Duration::from_secs(3);
/// Between probes that get no answer.
const PROBE_RETRY: Duration = Duration::from_secs(1);
const SILENT_AFTER: Duration = Duration::from_secs(5);
const FORGET_AFTER: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub(super) struct Peer {
    /// `None` for a listed peer that has not been found.
    pub record: Option<HostRecord>,
    /// Whether it has ever been both found and reachable.
    pub has_path: bool,
    heard: Instant,
    next_probe: Instant,
    silent: bool,
}

impl Peer {
    pub fn new(now: Instant) -> Self {
        Self {
            record: None,
            has_path: false,
            heard: now,
            next_probe: now,
            silent: false,
        }
    }
}

/// A peer, for the operator.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PeerReport {
    /// Its underlay address.
    pub host: Gid,
    /// Whether it was listed rather than learned.
    pub listed: bool,
    /// Whether it has stopped answering, or never has.
    pub silent: bool,
    /// Its addresses on the link, each with whether it is stale.
    pub addresses: Vec<(IpAddr, bool)>,
    /// How each lane reaches it; empty until it is found.
    pub lanes: Vec<PeerView>,
}

impl Link {
    /// Takes the private data of a SIDR request or reply. A request that is not refused is
    /// answered with our own record.
    pub fn host_heard(&mut self, host: Gid, data: &[u8], now: Instant) -> Result<(), Refusal> {
        self.admit(host)?;
        let record = HostRecord::parse(data)?;
        if !self.peers.contains_key(&host) && self.peers.len() >= MAX_PEERS {
            let idle = |(&host, peer): (&Gid, &Peer)| {
                let evictable =
                    peer.silent && !self.is_listed(host) && !self.connections.any_to(host);
                evictable.then_some(host)
            };
            self.forget(self.peers.iter().find_map(idle).ok_or(Refusal::NoRoom)?);
        }
        let datagram_mtu = self.datagram_mtu(&record);
        let peer = self.peers.entry(host).or_insert_with(|| Peer::new(now));
        (peer.heard, peer.next_probe) = (now, now + PROBE_INTERVAL);
        let was_silent = std::mem::take(&mut peer.silent);
        let old = peer.record.replace(record);
        let changed = old != peer.record;
        if changed || was_silent {
            let restarted = changed && old.is_some();
            self.actions.push_back(Action::Found {
                host,
                restarted,
                datagram_mtu,
            });
            if restarted {
                self.close_connections(host);
                self.forget_neighbours_of(host);
            }
        }
        Ok(())
    }

    /// Gives a lane another UD QP. To the peers, which are told at once, this is a restart.
    pub fn replace_lane(&mut self, lane: usize, qpn: u32, now: Instant) {
        self.config.record.lanes[lane] = qpn;
        self.config.record.incarnation = self.config.record.incarnation.wrapping_add(1);
        self.close_all_connections();
        self.peers
            .values_mut()
            .for_each(|peer| peer.next_probe = now);
    }

    /// Every peer, in order of underlay address.
    pub fn peers(&self) -> Vec<PeerReport> {
        let mut addresses = self.neighbours.by_host();
        let report = |(&host, peer): (&Gid, &Peer)| PeerReport {
            host,
            listed: self.is_listed(host),
            silent: peer.silent,
            addresses: addresses.remove(&host).unwrap_or_default(),
            lanes: (0..self.lanes.len())
                .filter_map(|lane| self.peer_view(host, lane))
                .collect(),
        };
        self.peers.iter().map(report).collect()
    }

    /// Whether `host` is listed or learned, so that a path to it is worth keeping.
    pub fn is_peer(&self, host: Gid) -> bool {
        self.peers.contains_key(&host)
    }

    fn admit(&self, host: Gid) -> Result<(), Refusal> {
        if host == self.config.gid || !self.config.admission.admits(host) {
            Err(Refusal::NotAllowed)
        } else if self.closing {
            Err(Refusal::Closing)
        } else {
            Ok(())
        }
    }

    /// Admits only a discovered peer. Another allowed host must remember us from before our
    /// restart, and a probe sets it right.
    pub(super) fn admit_peer(&mut self, host: Gid) -> Result<(), Refusal> {
        self.admit(host)?;
        if self.record_of(host).is_some() {
            return Ok(());
        }
        self.react(Action::Probe(host));
        Err(Refusal::UnknownHost)
    }

    /// Queues an action that another host has provoked, within the budget for those.
    pub(super) fn react(&mut self, action: Action) {
        if self.reactions_left > 0 {
            self.reactions_left -= 1;
            self.actions.push_back(action);
        }
    }

    pub(super) fn tick_peers(&mut self, now: Instant) {
        let mut expired = Vec::new();
        for (&host, peer) in self
            .peers
            .iter_mut()
            .filter(|(_, peer)| now >= peer.next_probe)
        {
            peer.next_probe = now + PROBE_RETRY;
            let quiet = now.saturating_duration_since(peer.heard);
            // While a connection lives the peer does too, even if its control thread is stuck.
            if quiet >= FORGET_AFTER && peer.record.is_some() && !self.connections.any_to(host) {
                expired.push(host);
                continue;
            }
            self.actions.push_back(Action::Probe(host));
            if quiet >= SILENT_AFTER {
                if !std::mem::replace(&mut peer.silent, true) {
                    self.actions.push_back(Action::Silent(host));
                }
                self.actions
                    .extend(self.connections.established_to(host).map(Action::Keepalive));
            }
        }
        expired.into_iter().for_each(|host| self.forget(host));
    }

    fn forget(&mut self, host: Gid) {
        self.close_connections(host);
        self.forget_neighbours_of(host);
        self.lanes
            .iter_mut()
            .for_each(|lane| lane.peers.remove(host));
        if !self.is_listed(host) {
            self.peers.remove(&host);
        } else if let Some(peer) = self.peers.get_mut(&host) {
            peer.record = None;
        }
        self.actions.push_back(Action::Forgotten(host));
    }

    fn is_listed(&self, host: Gid) -> bool {
        self.config.admission.listed().contains(&host)
    }
}
