//! Which Ethernet address leads to each peer, and when to ask again.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::IpAddr;
use std::time::Instant;

use ipnet::IpNet;

use crate::{Mac, limits};

/// Why there is no way to a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)]
pub enum ResolveError {
    #[error("{peer} cannot be a peer of {address}; give a host's address in the same family")]
    NotAHost { peer: IpAddr, address: IpNet },
    #[error("{peer} is outside the subnet of {address} and there is no gateway; set one")]
    NoRoute { peer: IpAddr, address: IpNet },
    #[error(
        "no path from GID {local} to GID {peer}: next hop {next_hop} did not answer {} \
         solicitations; check that it is up, and the cable, VLAN and gateway",
        limits::MAX_SOLICITATIONS
    )]
    Unreachable {
        local: IpAddr,
        peer: IpAddr,
        next_hop: IpAddr,
    },
    #[error(
        "cannot add {peer}: the limit of {} peers is reached",
        limits::MAX_PEERS
    )]
    Full { peer: IpAddr },
}

/// News of a watched peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Event {
    /// Frames for `peer` go to `mac`: for the first time, or again after it was unreachable.
    Resolved { peer: IpAddr, mac: Mac },
    /// Frames for `peer` must go to another Ethernet address than before.
    Changed { peer: IpAddr, mac: Mac },
    /// The next hop does not answer. It is still asked now and then.
    Unreachable { peer: IpAddr, error: ResolveError },
}

/// What is known of a next hop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NeighbourState {
    /// It has not answered yet.
    Resolving,
    /// It is at this address.
    Reachable(Mac),
    /// It has left every solicitation unanswered.
    Unreachable,
}

/// A watched peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Neighbour {
    /// Its address.
    pub peer: IpAddr,
    /// The peer itself, or the gateway.
    pub next_hop: IpAddr,
    /// What is known of the next hop.
    pub state: NeighbourState,
}

#[derive(Debug)]
struct Hop {
    peers: BTreeSet<IpAddr>,
    state: NeighbourState,
    unanswered: u8,
    due: Instant,
}

#[derive(Debug, Default)]
pub(crate) struct Neighbours {
    hops: BTreeMap<IpAddr, Hop>,
    peer_count: usize,
    /// Hosts that asked for us, oldest first, with the time until which that is trusted.
    learned: VecDeque<(IpAddr, Mac, Instant)>,
    /// For each peer whose state has changed, its next hop and the state last reported. However
    /// often a state flaps, it is one entry.
    news: BTreeMap<IpAddr, (IpAddr, NeighbourState)>,
    /// No hop is due earlier.
    alarm: Option<Instant>,
}

impl Neighbours {
    pub fn watch(
        &mut self,
        peer: IpAddr,
        next_hop: IpAddr,
        now: Instant,
    ) -> Result<NeighbourState, ResolveError> {
        if let Some(hop) = self
            .hops
            .get(&next_hop)
            .filter(|hop| hop.peers.contains(&peer))
        {
            return Ok(hop.state);
        }
        if self.peer_count == limits::MAX_PEERS {
            return Err(ResolveError::Full { peer });
        }
        let hop = self.hops.entry(next_hop).or_insert_with(|| {
            let index = self.learned.iter().position(|(ip, ..)| *ip == next_hop);
            let (state, due) = match index.and_then(|index| self.learned.remove(index)) {
                Some((_, mac, until)) if now < until => (NeighbourState::Reachable(mac), until),
                _ => (NeighbourState::Resolving, now),
            };
            Hop {
                peers: BTreeSet::new(),
                state,
                unanswered: 0,
                due,
            }
        });
        hop.peers.insert(peer);
        self.peer_count += 1;
        wake_at(&mut self.alarm, hop.due);
        Ok(hop.state)
    }

    pub fn release(&mut self, peer: IpAddr, next_hop: IpAddr) {
        let Some(hop) = self.hops.get_mut(&next_hop) else {
            return;
        };
        self.peer_count -= usize::from(hop.peers.remove(&peer));
        self.news.remove(&peer);
        if hop.peers.is_empty() {
            self.hops.remove(&next_hop);
        }
    }

    /// Notes that `ip` is at `mac`. A host that we have no use for is kept only if it `asked` for us.
    pub fn heard(&mut self, ip: IpAddr, mac: Mac, asked: bool, now: Instant) {
        let until = now + limits::REFRESH_INTERVAL;
        if let Some(hop) = self.hops.get_mut(&ip) {
            hop.change(ip, NeighbourState::Reachable(mac), &mut self.news);
            hop.unanswered = 0;
            hop.due = until;
            return;
        }
        let index = self.learned.iter().position(|(other, ..)| *other == ip);
        if index.and_then(|index| self.learned.remove(index)).is_some() || asked {
            if self.learned.len() == limits::MAX_LEARNED {
                self.learned.pop_front();
            }
            self.learned.push_back((ip, mac, until));
        }
    }

    /// Where the next hop `ip` is, if it is watched and answers.
    pub fn mac_of(&self, ip: IpAddr) -> Option<Mac> {
        match self.hops.get(&ip)?.state {
            NeighbourState::Reachable(mac) => Some(mac),
            _ => None,
        }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.alarm
    }

    /// Makes every hop due: after a break in the link, anything may have moved.
    pub fn ask_again(&mut self, now: Instant) {
        self.learned.clear();
        for hop in self.hops.values_mut() {
            hop.unanswered = 0;
            hop.due = now;
        }
        self.alarm = Some(now);
    }

    /// Calls `solicit` for each hop that is due, with the address to try if it is not to ask
    /// everybody. A hop for which that returns false stays due.
    pub fn tick(&mut self, now: Instant, mut solicit: impl FnMut(IpAddr, Option<Mac>) -> bool) {
        if self.alarm.take_if(|alarm| *alarm <= now).is_none() {
            return;
        }
        for (&ip, hop) in &mut self.hops {
            if hop.due <= now {
                if hop.unanswered >= limits::MAX_SOLICITATIONS {
                    hop.change(ip, NeighbourState::Unreachable, &mut self.news);
                }
                let (known, interval) = match hop.state {
                    NeighbourState::Reachable(mac) if hop.unanswered == 0 => {
                        (Some(mac), limits::RETRY_INTERVAL)
                    }
                    NeighbourState::Unreachable => (None, limits::UNREACHABLE_INTERVAL),
                    _ => (None, limits::RETRY_INTERVAL),
                };
                if solicit(ip, known) {
                    hop.unanswered = hop.unanswered.saturating_add(1);
                    hop.due = now + interval;
                }
            }
            wake_at(&mut self.alarm, hop.due);
        }
    }

    pub fn poll_event(&mut self, local: IpAddr) -> Option<Event> {
        loop {
            let (peer, (next_hop, before)) = self.news.pop_first()?;
            return Some(match (before, self.hops.get(&next_hop)?.state) {
                (NeighbourState::Reachable(old), NeighbourState::Reachable(mac)) if old != mac => {
                    Event::Changed { peer, mac }
                }
                (_, NeighbourState::Reachable(mac)) => Event::Resolved { peer, mac },
                (_, NeighbourState::Unreachable) => {
                    let error = ResolveError::Unreachable {
                        local,
                        peer,
                        next_hop,
                    };
                    Event::Unreachable { peer, error }
                }
                (_, NeighbourState::Resolving) => continue,
            });
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = Neighbour> {
        self.hops.iter().flat_map(|(&next_hop, hop)| {
            hop.peers.iter().map(move |&peer| Neighbour {
                peer,
                next_hop,
                state: hop.state,
            })
        })
    }
}

impl Hop {
    fn change(
        &mut self,
        ip: IpAddr,
        state: NeighbourState,
        news: &mut BTreeMap<IpAddr, (IpAddr, NeighbourState)>,
    ) {
        let before = std::mem::replace(&mut self.state, state);
        if before != state {
            for &peer in &self.peers {
                news.entry(peer).or_insert((ip, before));
            }
        }
    }
}

fn wake_at(alarm: &mut Option<Instant>, due: Instant) {
    *alarm = Some(alarm.map_or(due, |alarm| alarm.min(due)));
}
