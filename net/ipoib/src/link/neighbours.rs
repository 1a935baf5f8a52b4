//! Which peer has which address: asking, answering and ageing.

use std::collections::{BTreeMap, VecDeque};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::{Duration, Instant};

use super::{Datagram, Link, MAX_PEERS, PATIENCE, Payload, Resolution};
use crate::introduction::Introduction;
use crate::resolution::{Kind, Message};
use crate::{Gid, Refusal};

/// The most neighbours: a few addresses for each of many peers.
pub const MAX_NEIGHBOURS: usize = 2 * MAX_PEERS;
/// The most addresses being asked for at once, so that a scan leaves room for the rest.
pub const MAX_UNRESOLVED: usize = 1024;
/// The most messages waiting for the resolver QP; those to all peers may take only half.
const MAX_DATAGRAMS: usize = 4 * MAX_PEERS;
/// The most link-local addresses taken over from the stack above.
const MAX_CLAIMED: usize = 4;

/// Requests are [`PATIENCE`] apart, and this many go unanswered before the entry is removed.
const REQUESTS: u8 = 6;
/// When checking a known neighbour, this many go to its host alone.
const UNICAST_REQUESTS: u8 = 3;
const REACHABLE_FOR: Duration = Duration::from_secs(30);
const STALE_FOR: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Asking { sent: u8 },
    Reachable,
    Stale,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Neighbour {
    host: Option<Gid>,
    state: State,
    deadline: Instant,
    /// Whether a lane has ever asked for it.
    used: bool,
}

#[derive(Debug, Default)]
pub(super) struct Table {
    entries: BTreeMap<IpAddr, Neighbour>,
    /// How many entries have no host.
    unresolved: usize,
    claimed: VecDeque<IpAddr>,
}

impl Table {
    pub fn resolution(&self, ip: IpAddr) -> Option<Resolution> {
        let Neighbour { host, state, .. } = *self.entries.get(&ip)?;
        Some(match host {
            Some(host) => Resolution::Known {
                host,
                stale: state == State::Stale,
            },
            None => Resolution::Pending {
                overdue: state != State::Asking { sent: 1 },
            },
        })
    }

    pub fn host_of(&self, ip: IpAddr) -> Option<Gid> {
        self.entries.get(&ip)?.host
    }

    pub fn is_claimed(&self, ip: IpAddr) -> bool {
        self.claimed.contains(&ip)
    }

    pub fn unclaim(&mut self, which: impl Fn(IpAddr) -> bool) {
        self.claimed.retain(|&ip| !which(ip));
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.entries.values().map(|entry| entry.deadline).min()
    }

    pub fn by_host(&self) -> BTreeMap<Gid, Vec<(IpAddr, bool)>> {
        let mut hosts = BTreeMap::<_, Vec<_>>::new();
        for (&ip, entry) in &self.entries {
            if let Some(host) = entry.host {
                hosts
                    .entry(host)
                    .or_default()
                    .push((ip, entry.state == State::Stale));
            }
        }
        hosts
    }

    fn oldest(&self, among: impl Fn(&Neighbour) -> bool) -> Option<IpAddr> {
        let progress = |entry: &Neighbour| match entry.state {
            State::Asking { sent } => REQUESTS - sent,
            _ => entry.used.into(),
        };
        let candidates = self.entries.iter().filter(|(_, entry)| among(entry));
        candidates
            .min_by_key(|(_, entry)| (progress(entry), entry.deadline))
            .map(|(&ip, _)| ip)
    }
}

impl Link {
    /// `lane` needs the neighbour `ip`, or has used its stale entry. It always gets an update.
    pub fn resolve(&mut self, lane: usize, ip: IpAddr, now: Instant) {
        self.lanes[lane].neighbours.subscribe(ip);
        match self.neighbours.entries.get(&ip).copied() {
            Some(Neighbour {
                state: State::Stale,
                host,
                ..
            }) => self.ask(ip, host, 0, now),
            Some(_) => {}
            None if self.make_room() => self.ask(ip, None, 0, now),
            None => self.set_neighbour(ip, None),
        }
    }

    /// Answers for a link-local address that the stack above has made up and sends from.
    pub fn claim(&mut self, ip: Ipv6Addr) {
        if ip.is_unicast_link_local() && !self.owns(ip.into()) {
            self.neighbours.claimed.truncate(MAX_CLAIMED - 1);
            self.neighbours.claimed.push_front(ip.into());
        }
    }

    /// Takes a datagram that `host` sent to the resolver QP, from its IPoIB header on.
    pub fn receive(&mut self, host: Gid, datagram: &[u8], now: Instant) -> Result<(), Refusal> {
        self.admit_peer(host)?;
        if let Some(message) = Introduction::parse(datagram) {
            self.on_introduction(host, message?, now);
            return Ok(());
        }
        let Message {
            kind,
            sender_ip,
            sender,
        } = Message::parse(datagram)?;
        if sender.gid() != host && sender != Default::default() {
            return Err(Refusal::Malformed);
        }
        if self.owns(sender_ip) {
            self.defend(sender_ip, host, now);
            return Ok(());
        }
        if let Kind::Request(target) = kind
            && self.owns(target)
        {
            let checking_for_duplicates = sender_ip == Ipv6Addr::UNSPECIFIED;
            let answer = if checking_for_duplicates {
                Kind::Announcement
            } else {
                Kind::Reply(sender_ip, sender)
            };
            self.send(host, answer, target);
        }
        // A router may be outside every subnet, and then has an entry because it was asked for.
        if self.neighbours.entries.contains_key(&sender_ip)
            || self.config.routes.is_neighbour(sender_ip)
        {
            let holder = self.neighbours.host_of(sender_ip).unwrap_or(host);
            let is_newcomer = self.disputes.claim(sender_ip, holder, host, now);
            // The answers of known rivals must not toss the entry to and fro.
            if holder == host || is_newcomer || kind == Kind::Announcement {
                self.learn(sender_ip, host, matches!(kind, Kind::Reply(..)), now);
            }
        }
        Ok(())
    }

    /// The addresses that are being asked for.
    pub fn unresolved(&self) -> impl Iterator<Item = IpAddr> {
        self.neighbours
            .entries
            .iter()
            .filter(|(_, entry)| entry.host.is_none())
            .map(|(&ip, _)| ip)
    }

    /// Spares a newly found peer from asking everyone who has our addresses.
    pub(super) fn announce_to(&mut self, host: Gid) {
        for index in 0..self.config.routes.addresses().len() {
            self.send(
                host,
                Kind::Announcement,
                self.config.routes.addresses()[index].addr(),
            );
        }
    }

    pub(super) fn forget_neighbours_of(&mut self, host: Gid) {
        for (ip, _) in self.neighbours_where(|entry| entry.host == Some(host)) {
            self.set_neighbour(ip, None);
        }
    }

    pub(super) fn tick_neighbours(&mut self, now: Instant) {
        for (ip, entry) in self.neighbours_where(|entry| now >= entry.deadline) {
            match entry.state {
                State::Asking { sent } if sent < REQUESTS => self.ask(ip, entry.host, sent, now),
                State::Reachable => {
                    let stale = Neighbour {
                        state: State::Stale,
                        deadline: now + STALE_FOR,
                        ..entry
                    };
                    self.set_neighbour(ip, Some(stale));
                }
                State::Asking { .. } | State::Stale => self.set_neighbour(ip, None),
            }
        }
    }

    fn neighbours_where(&self, test: impl Fn(&Neighbour) -> bool) -> Vec<(IpAddr, Neighbour)> {
        let entries = self
            .neighbours
            .entries
            .iter()
            .filter(|(_, entry)| test(entry));
        entries.map(|(&ip, &entry)| (ip, entry)).collect()
    }

    pub(super) fn learn(&mut self, ip: IpAddr, host: Gid, is_reply: bool, now: Instant) {
        let old = self.neighbours.entries.get(&ip).copied();
        let (state, lifetime) = match old {
            Some(_) if is_reply => (State::Reachable, REACHABLE_FOR),
            Some(old) if old.host == Some(host) => return,
            // What nobody here has asked for takes only room that is free.
            None if self.neighbours.entries.len() >= MAX_NEIGHBOURS => return,
            _ => (State::Stale, STALE_FOR),
        };
        let used = old.is_some_and(|old| old.used);
        self.set_neighbour(
            ip,
            Some(Neighbour {
                host: Some(host),
                state,
                deadline: now + lifetime,
                used,
            }),
        );
    }

    fn ask(&mut self, ip: IpAddr, host: Option<Gid>, sent: u8, now: Instant) {
        let state = State::Asking { sent: sent + 1 };
        self.set_neighbour(
            ip,
            Some(Neighbour {
                host,
                state,
                deadline: now + PATIENCE,
                used: true,
            }),
        );
        let source = self.source_to_ask(ip);
        match host.filter(|_| sent < UNICAST_REQUESTS) {
            Some(host) => self.send(host, Kind::Request(ip), source),
            None => _ = self.send_to_all(Kind::Request(ip), source),
        }
    }

    /// The sender's address in a request for `ip`. It is unspecified, as in a check for
    /// duplicates, if `ip` is our own or we have none of its family.
    pub(super) fn source_to_ask(&self, ip: IpAddr) -> IpAddr {
        let claimed = self.neighbours.claimed.front().filter(|_| ip.is_ipv6());
        let own = self.config.routes.source_for(ip).or(claimed.copied());
        own.filter(|_| !self.owns(ip)).unwrap_or(match ip {
            IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        })
    }

    /// Returns whether the queue had room. If not, no peer gets it.
    pub(super) fn send_to_all(&mut self, kind: Kind, sender_ip: IpAddr) -> bool {
        let has_room = self.datagrams.len() + self.peers.len() <= MAX_DATAGRAMS / 2;
        if has_room {
            for host in self.peers.keys().copied().collect::<Vec<_>>() {
                self.send(host, kind, sender_ip);
            }
        }
        has_room
    }

    pub(super) fn send(&mut self, host: Gid, kind: Kind, sender_ip: IpAddr) {
        let message = Message {
            kind,
            sender_ip,
            sender: self.config.record.address(self.config.gid, 0),
        };
        self.queue(host, Payload::Resolution(message));
    }

    /// With the queue full the message is left out, and whoever needs it asks again.
    pub(super) fn queue(&mut self, host: Gid, message: Payload) {
        if let Some(peer) = self.record_of(host)
            && self.datagrams.len() < MAX_DATAGRAMS
        {
            let qpn = peer.resolver_qpn;
            self.datagrams.push_back(Datagram { host, qpn, message });
        }
    }

    /// Makes room for one more unresolved entry, never at the cost of one in use.
    fn make_room(&mut self) -> bool {
        let table = &self.neighbours;
        let oldest_unresolved = || table.oldest(|entry| entry.host.is_none());
        let victim = if table.unresolved >= MAX_UNRESOLVED {
            oldest_unresolved()
        } else if table.entries.len() >= MAX_NEIGHBOURS {
            table
                .oldest(|entry| entry.state == State::Stale)
                .or_else(oldest_unresolved)
        } else {
            return true;
        };
        victim.map(|ip| self.set_neighbour(ip, None)).is_some()
    }

    /// The one place where the table changes, so that the lanes always hear of it.
    pub(super) fn set_neighbour(&mut self, ip: IpAddr, entry: Option<Neighbour>) {
        let table = &mut self.neighbours;
        let before = table.resolution(ip);
        let old = match entry {
            Some(entry) => table.entries.insert(ip, entry),
            None => table.entries.remove(&ip),
        };
        let unresolved =
            |entry: Option<Neighbour>| usize::from(entry.is_some_and(|e| e.host.is_none()));
        table.unresolved = table.unresolved + unresolved(entry) - unresolved(old);
        let after = table.resolution(ip);
        for lane in &mut self.lanes {
            match after {
                None => lane.neighbours.remove(ip),
                Some(_) if after != before => lane.neighbours.refresh(ip),
                Some(_) => {}
            }
        }
    }

    pub(super) fn owns(&self, ip: IpAddr) -> bool {
        self.config.routes.is_local(ip) || self.neighbours.is_claimed(ip)
    }
}
