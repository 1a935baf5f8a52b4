//! One address on one port: frames in, frames and events out.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::Instant;

use crate::disputes::{Disputes, Step};
use crate::frame::{self, Received, Unusable};
use crate::neighbours::Neighbours;
use crate::{Config, ConfigError, Event, Mac, Neighbour, NeighbourState, ResolveError, limits};

/// Totals since the start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// Frames given to the underlay.
    pub received: u64,
    /// Solicitations and echo requests answered.
    pub answered: u64,
    /// Solicitations sent.
    pub solicited: u64,
    /// Frames that were cut short, corrupt or against the rules.
    pub malformed: u64,
    /// Frames for another host, VLAN or protocol.
    pub ignored: u64,
    /// Answers dropped because too many frames were waiting to be sent.
    pub unanswered: u64,
    /// Frames in which another host claimed our address.
    pub conflicts: u64,
}

/// Our presence on the Ethernet.
#[derive(Debug)]
pub struct Underlay {
    config: Config,
    neighbours: Neighbours,
    frames: VecDeque<Vec<u8>>,
    announcements_left: u8,
    next_announcement: Instant,
    disputes: Disputes<Mac>,
    counters: Counters,
}

impl Underlay {
    /// Starts up. The first [`Self::tick`] announces our address.
    pub fn new(config: Config, now: Instant) -> Result<Self, ConfigError> {
        config.check()?;
        Ok(Self {
            disputes: Disputes::new(config.mac),
            config,
            neighbours: Neighbours::default(),
            frames: VecDeque::new(),
            announcements_left: limits::ANNOUNCEMENTS,
            next_announcement: now,
            counters: Counters::default(),
        })
    }

    /// Its settings.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The multicast addresses that the port must receive, besides broadcast.
    pub fn multicast_macs(&self) -> Vec<Mac> {
        frame::multicast_macs(&self.config)
    }

    /// The host that frames for `peer` go to: the peer itself, or the gateway.
    pub fn next_hop(&self, peer: IpAddr) -> Result<IpAddr, ResolveError> {
        let address = self.config.address;
        if !self.config.is_host(peer) {
            Err(ResolveError::NotAHost { peer, address })
        } else if self.config.is_on_link(peer) {
            Ok(peer)
        } else {
            self.config
                .gateway
                .ok_or(ResolveError::NoRoute { peer, address })
        }
    }

    /// Where frames for `peer` go, or `None` while that is being found out.
    ///
    /// From now until [`Self::release`] the peer is watched, even while it is unreachable: the
    /// answer is kept fresh, and each change is an [`Event`]. Asking again costs nothing.
    pub fn resolve(&mut self, peer: IpAddr, now: Instant) -> Result<Option<Mac>, ResolveError> {
        let local = self.config.address.addr();
        if peer == local {
            return Ok(Some(self.config.mac));
        }
        let next_hop = self.next_hop(peer)?;
        let state = self.neighbours.watch(peer, next_hop, now)?;
        match state {
            NeighbourState::Resolving => Ok(None),
            NeighbourState::Reachable(mac) => Ok(Some(mac)),
            NeighbourState::Unreachable => Err(ResolveError::Unreachable {
                local,
                peer,
                next_hop,
            }),
        }
    }

    /// Stops watching `peer`.
    pub fn release(&mut self, peer: IpAddr) {
        if let Ok(next_hop) = self.next_hop(peer) {
            self.neighbours.release(peer, next_hop);
        }
    }

    /// Announces our address again and checks every next hop, as the link has come back.
    pub fn link_up(&mut self, now: Instant) {
        self.announce(now);
        self.neighbours.ask_again(now);
    }

    /// Handles a frame from the port.
    pub fn receive(&mut self, frame: &[u8], now: Instant) {
        self.counters.received += 1;
        match frame::parse(&self.config, frame) {
            Err(Unusable::Malformed) => self.counters.malformed += 1,
            Err(Unusable::NotForUs) => self.counters.ignored += 1,
            Ok(Received { claim, answer }) => {
                if let Some((ip, mac)) = claim {
                    self.on_claim(ip, mac, answer.is_some(), now);
                }
                match answer {
                    Some(_) if self.frames.len() >= limits::MAX_WAITING_ANSWERS => {
                        self.counters.unanswered += 1;
                    }
                    Some(answer) => {
                        self.counters.answered += 1;
                        self.frames.push_back(answer);
                    }
                    None => {}
                }
            }
        }
    }

    /// Announces, solicits and gives up whatever is due. Cheap when nothing is.
    pub fn tick(&mut self, now: Instant) {
        self.tick_disputes(now);
        if self.announcements_left > 0
            && self.next_announcement <= now
            && self.frames.len() < limits::MAX_WAITING_FRAMES
        {
            self.announcements_left -= 1;
            self.next_announcement = now + limits::RETRY_INTERVAL;
            self.frames.push_back(frame::announcement(&self.config));
        }
        self.neighbours.tick(now, |target, known| {
            let room = self.frames.len() < limits::MAX_WAITING_FRAMES;
            if room {
                self.counters.solicited += 1;
                self.frames
                    .extend(frame::solicitation(&self.config, target, known));
            }
            room
        });
    }

    /// A time before which [`Self::tick`] has nothing to do.
    pub fn next_deadline(&self) -> Option<Instant> {
        let timers = [
            (self.announcements_left > 0).then_some(self.next_announcement),
            self.neighbours.next_deadline(),
            self.disputes.next_deadline(),
        ];
        timers.into_iter().flatten().min()
    }

    /// The addresses, ours or a next hop's, that several hosts answer for, with those hosts.
    pub fn duplicates(&self) -> impl Iterator<Item = (IpAddr, Vec<Mac>)> {
        self.disputes.duplicates()
    }

    /// The next frame to send. One that cannot be sent may be dropped.
    pub fn poll_transmit(&mut self) -> Option<Vec<u8>> {
        self.frames.pop_front()
    }

    /// The next event.
    pub fn poll_event(&mut self) -> Option<Event> {
        self.neighbours.poll_event(self.config.address.addr())
    }

    /// Every watched peer.
    pub fn neighbours(&self) -> impl Iterator<Item = Neighbour> {
        self.neighbours.iter()
    }

    /// Totals since the start.
    pub fn counters(&self) -> Counters {
        self.counters
    }

    fn on_claim(&mut self, ip: IpAddr, mac: Mac, asked: bool, now: Instant) {
        if ip == self.config.address.addr() {
            self.counters.conflicts += 1;
            if self.disputes.claim(ip, self.config.mac, mac, now) {
                // So that the newcomer learns of the duplicate too.
                self.announcements_left = self.announcements_left.max(1);
            }
        } else if self.config.is_host(ip) && self.config.is_on_link(ip) {
            let holder = self.neighbours.mac_of(ip).unwrap_or(mac);
            // The answers of known rivals must not toss the entry to and fro.
            if self.disputes.claim(ip, holder, mac, now) || holder == mac {
                self.neighbours.heard(ip, mac, asked, now);
            }
        }
    }

    fn announce(&mut self, now: Instant) {
        self.announcements_left = limits::ANNOUNCEMENTS;
        self.next_announcement = now;
    }

    fn tick_disputes(&mut self, now: Instant) {
        let own = self.config.address.addr();
        for step in self.disputes.tick(now, |ip| ip == own) {
            match step {
                Step::Ask(..) if self.frames.len() >= limits::MAX_WAITING_FRAMES => {}
                Step::Ask(ip, _) if ip == own => {
                    self.frames.push_back(frame::duplicate_check(&self.config));
                }
                Step::Ask(ip, mac) => {
                    let request = frame::solicitation(&self.config, ip, Some(mac));
                    self.frames.extend(request);
                }
                // Other hosts follow the latest claim, and may not check it for minutes.
                Step::Remaining(_, owners) if owners == [self.config.mac] => self.announce(now),
                Step::Remaining(ip, owners) => {
                    let holder = self.neighbours.mac_of(ip);
                    if let Some(&heir) = owners.last()
                        && holder.is_some_and(|holder| !owners.contains(&holder))
                    {
                        self.neighbours.heard(ip, heir, false, now);
                    }
                }
            }
        }
    }
}
