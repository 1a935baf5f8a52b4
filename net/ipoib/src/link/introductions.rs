//! Passing peers on as a hub, and learning them from one.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::time::{Duration, Instant};

use super::peers::Peer;
use super::{Link, MAX_PEERS, Payload};
use crate::Gid;
use crate::introduction::{Introduction, MAX_HOSTS};

/// The first probes of introduced hosts are this far apart, to spare both ends' queues.
const PROBE_SPACING: Duration = Duration::from_millis(5);

#[derive(Debug)]
pub(super) struct Introductions {
    /// As a hub: each peer, under the number that it got when it was last found.
    numbered: BTreeMap<u32, Gid>,
    last_number: u32,
    /// For each hub: the last number that it has told us.
    progress: BTreeMap<Gid, u32>,
    next_probe: Instant,
}

impl Introductions {
    pub fn new(now: Instant) -> Self {
        Self {
            numbered: BTreeMap::new(),
            last_number: 0,
            progress: BTreeMap::new(),
            next_probe: now,
        }
    }

    /// Has every hub asked again from the start, for hosts that we have dropped or passed over.
    pub fn start_over(&mut self) {
        self.progress.clear();
    }

    pub fn forget(&mut self, host: Gid) {
        self.numbered.retain(|_, numbered| *numbered != host);
        self.progress.remove(&host);
    }
}

impl Link {
    /// `host` is new, has restarted or answers again.
    pub(super) fn number_peer(&mut self, host: Gid) {
        let state = &mut self.introductions;
        state.forget(host);
        if self.config.record.introduces {
            state.last_number = state.last_number.wrapping_add(1);
            state.numbered.insert(state.last_number, host);
        }
    }

    /// Asks `host` for the peers that it has not told us of, if it is a hub.
    pub(super) fn ask_for_introductions(&mut self, host: Gid) {
        if self.record_of(host).is_some_and(|record| record.introduces) {
            let after = *self.introductions.progress.entry(host).or_default();
            self.queue(host, Payload::Introduction(Introduction::Query { after }));
        }
    }

    pub(super) fn on_introduction(&mut self, from: Gid, message: Introduction, now: Instant) {
        match message {
            Introduction::Query { after } => self.introduce(from, after),
            Introduction::Answer { after, last, hosts } => {
                let progress = self.introductions.progress.get_mut(&from);
                // Anything else is a late copy, or was never asked for.
                if let Some(progress) = progress.filter(|progress| **progress == after) {
                    *progress = last;
                    hosts.iter().for_each(|&host| self.meet(host, now));
                    if hosts.len() >= MAX_HOSTS {
                        self.ask_for_introductions(from);
                    }
                }
            }
        }
    }

    /// With nothing new there is no answer.
    fn introduce(&mut self, to: Gid, after: u32) {
        let later = (self.introductions.numbered).range((Bound::Excluded(after), Bound::Unbounded));
        let (numbers, hosts): (Vec<u32>, Vec<Gid>) = later
            .filter(|(_, host)| self.peers.get(host).is_some_and(Peer::answers))
            .take(MAX_HOSTS)
            .unzip();
        if let Some(&last) = numbers.last() {
            let answer = Introduction::Answer { after, last, hosts };
            self.queue(to, Payload::Introduction(answer));
        }
    }

    /// Probes an introduced host, if it is allowed. Only its own answer makes it a known peer.
    fn meet(&mut self, host: Gid, now: Instant) {
        if self.admits(host) && !self.is_peer(host) && self.peers.len() < MAX_PEERS {
            let at = self.introductions.next_probe.max(now);
            self.introductions.next_probe = at + PROBE_SPACING;
            self.peers.insert(host, Peer::new(at));
        }
    }
}
