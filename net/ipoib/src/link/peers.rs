//! Finding peers by SIDR, and noticing that they have died or restarted.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use super::{Action, Link, PeerView};
use crate::private_data::HostRecord;
use crate::{Gid, Refusal};

/// The most peers, listed and learned together.
pub const MAX_PEERS: usize = 4096;
/// Bounds the probes that a flood from strangers can cause.
pub(super) const REACTIONS_PER_TICK: usize = 8;

/// From hearing a peer to probing it again.
const PROBE_INTERVAL: Duration = Duration::from_secs(3);
/// The host with the larger GID waits this much longer, so that one exchange serves both.
const PROBE_DEFERENCE: Duration = Duration::from_millis(200);
/// Between probes that get no answer.
const PROBE_RETRY: Duration = Duration::from_secs(1);
const SILENT_AFTER: Duration = Duration::from_secs(5);
const FORGET_AFTER: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub(super) struct Peer {
    /// `None` for a listed or introduced peer that has not been found.
    pub record: Option<HostRecord>,
    /// Whether it has ever been both found and reachable.
    pub has_path: bool,
    heard: Instant,
    pub next_probe: Instant,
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

    pub fn answers(&self) -> bool {
        self.record.is_some() && !self.silent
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
        let record = self
            .admit_record(host, data)
            .inspect_err(|&refusal| self.note_refusal(host, refusal, now))?;
        self.refused.remove(&host);
        let datagram_mtu = self.datagram_mtu(&record);
        let deference = PROBE_DEFERENCE * u32::from(self.config.gid > host);
        let peer = self.peers.entry(host).or_insert_with(|| Peer::new(now));
        (peer.heard, peer.next_probe) = (now, now + PROBE_INTERVAL + deference);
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
            self.number_peer(host);
        } else if peer.has_path {
            self.ask_for_introductions(host);
        }
        Ok(())
    }

    fn admit_record(&mut self, host: Gid, data: &[u8]) -> Result<HostRecord, Refusal> {
        self.admit(host)?;
        let record = HostRecord::parse(data)?;
        if self.is_peer(host) || self.make_room_for_peer(|peer| peer.silent) {
            Ok(record)
        } else {
            Err(Refusal::NoRoom)
        }
    }

    /// A listed peer displaces a learned one, even one that answers.
    pub(super) fn make_room_for_listed_peer(&mut self) -> bool {
        self.make_room_for_peer(|peer| peer.silent) || self.make_room_for_peer(|_| true)
    }

    /// If the table is full, forgets an unlisted peer that has no connection and `may_go`.
    fn make_room_for_peer(&mut self, may_go: impl Fn(&Peer) -> bool) -> bool {
        if self.peers.len() < MAX_PEERS {
            return true;
        }
        let victim = self.peers.iter().find_map(|(&host, peer)| {
            let is_idle = !self.is_listed(host) && !self.connections.any_to(host);
            (may_go(peer) && is_idle).then_some(host)
        });
        victim.map(|host| self.forget(host)).is_some()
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

    /// Whether `host` is listed, learned or introduced, so that a path to it is worth keeping.
    pub fn is_peer(&self, host: Gid) -> bool {
        self.peers.contains_key(&host)
    }

    pub(super) fn admits(&self, host: Gid) -> bool {
        host != self.config.gid && self.config.admission.admits(host)
    }

    fn admit(&self, host: Gid) -> Result<(), Refusal> {
        if !self.admits(host) {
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
        if self.reactions_left > 0 {
            self.reactions_left -= 1;
            self.actions.push_back(Action::Probe(host));
        }
        Err(Refusal::UnknownHost)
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
            let is_listed = self.config.admission.listed().contains(&host);
            let can_be_forgotten = peer.record.is_some() || !is_listed;
            // While a connection lives the peer does too, even if its control thread is stuck.
            if quiet >= FORGET_AFTER && can_be_forgotten && !self.connections.any_to(host) {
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
        for host in expired {
            self.forget(host);
            // It may only be cut off from us, and still be a hub's peer.
            self.introductions.start_over();
        }
    }

    pub(super) fn forget(&mut self, host: Gid) {
        self.introductions.forget(host);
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
