//! Addresses that move to another host, or that two hosts use at once.

use std::net::IpAddr;
use std::time::Instant;

use bnxt_underlay::disputes::Step;

use super::Link;
use crate::Gid;
use crate::resolution::Kind;

impl Link {
    /// The addresses that several hosts answer for, with those hosts. This one may be among them.
    pub fn duplicates(&self) -> impl Iterator<Item = (IpAddr, Vec<Gid>)> {
        self.disputes.duplicates()
    }

    /// `rival` has claimed `ip`, which is ours.
    pub(super) fn defend(&mut self, ip: IpAddr, rival: Gid, now: Instant) {
        if self.disputes.claim(ip, self.config.gid, rival, now) {
            // To it alone: if the address is moving there, the other peers must keep following it.
            self.send(rival, Kind::Announcement, ip);
        }
    }

    /// This host has been given `ip`, which a neighbour may have had.
    pub(super) fn take_over(&mut self, ip: IpAddr, now: Instant) {
        if let Some(former) = self.neighbours.host_of(ip) {
            self.disputes.claim(ip, former, self.config.gid, now);
        }
        self.set_neighbour(ip, None);
    }

    pub(super) fn tick_disputes(&mut self, now: Instant) {
        let (routes, neighbours) = (&self.config.routes, &self.neighbours);
        let owns = |ip| routes.is_local(ip) || neighbours.is_claimed(ip);
        for step in self.disputes.tick(now, owns) {
            match step {
                Step::Ask(ip, host) => self.send(host, Kind::Request(ip), self.source_to_ask(ip)),
                // Peers of the first release follow the latest claim, and check nothing.
                Step::Remaining(ip, owners) if owners == [self.config.gid] => {
                    self.announce(ip, now);
                }
                Step::Remaining(ip, _) if self.owns(ip) => {}
                Step::Remaining(ip, owners) => {
                    let holder = self.neighbours.host_of(ip);
                    if let Some(&heir) = owners.last()
                        && holder.is_none_or(|holder| !owners.contains(&holder))
                    {
                        self.learn(ip, heir, true, now);
                    }
                }
            }
        }
    }
}
