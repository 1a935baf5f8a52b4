//! New addresses, routes and peers for a link that is running.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use super::Link;
use super::peers::Peer;
use crate::resolution::Kind;
use crate::{Admission, Routes};

/// A new address is announced this many times, so that it moves within a second on a lossy wire.
const ANNOUNCEMENTS: u8 = 3;
const ANNOUNCEMENT_INTERVAL: Duration = Duration::from_millis(300);

/// For each address that is being announced: when next, and how many times are left.
pub(super) type Announcements = BTreeMap<IpAddr, (Instant, u8)>;

impl Link {
    /// Replaces the addresses and routes, and announces the addresses that are new.
    pub fn set_routes(&mut self, routes: Routes, now: Instant) {
        let old = std::mem::replace(&mut self.config.routes, routes);
        let routes = self.config.routes.clone();
        self.announcements.retain(|&ip, _| routes.is_local(ip));
        self.neighbours.unclaim(|ip| old.is_local(ip));
        for ip in routes.addresses().iter().map(|own| own.addr()) {
            if !old.is_local(ip) {
                self.take_over(ip, now);
                self.announce(ip, now);
            }
        }
        self.tick_announcements(now);
    }

    /// Replaces the listed peers and the allowed ranges. A peer that is no longer listed stays, as
    /// a learned one, if it answers and is allowed: its next probe would bring it back anyway.
    pub fn set_admission(&mut self, admission: Admission, now: Instant) {
        let old = std::mem::replace(&mut self.config.admission, admission);
        let new = &self.config.admission;
        let unwanted = self.peers.iter().filter(|&(host, peer)| {
            let is_unlisted = old.listed().contains(host) && !new.listed().contains(host);
            !new.admits(*host) || (is_unlisted && !peer.answers())
        });
        for host in unwanted.map(|(&host, _)| host).collect::<Vec<_>>() {
            self.forget(host);
        }
        self.add_listed_peers(now);
        self.introductions.start_over();
        self.refused.clear();
    }

    pub(super) fn add_listed_peers(&mut self, now: Instant) {
        for host in self.config.admission.listed().clone() {
            if host != self.config.gid && !self.is_peer(host) && self.make_room_for_listed_peer() {
                self.peers.insert(host, Peer::new(now));
            }
        }
    }

    /// Tells every peer, several times, that `ip` is here.
    pub(super) fn announce(&mut self, ip: IpAddr, now: Instant) {
        self.announcements.insert(ip, (now, ANNOUNCEMENTS));
    }

    pub(super) fn tick_announcements(&mut self, now: Instant) {
        let mut announcements = std::mem::take(&mut self.announcements);
        announcements.retain(|&ip, (at, left)| {
            // One for which the queue has no room stays due.
            if now >= *at && self.send_to_all(Kind::Announcement, ip) {
                (*at, *left) = (now + ANNOUNCEMENT_INTERVAL, *left - 1);
            }
            *left > 0
        });
        self.announcements = announcements;
    }
}
