//! Requests that have had their turn, with the REJ that a late copy gets.

use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;
use std::time::Instant;

use super::limits;
use crate::mad::Rej;

/// A peer and its communication id.
type Key = (IpAddr, u32);

#[derive(Debug, Default)]
pub(super) struct Timewait {
    answers: BTreeMap<Key, Rej>,
    oldest_first: VecDeque<(Instant, Key)>,
}

impl Timewait {
    pub fn insert(&mut self, peer: IpAddr, answer: Rej, now: Instant) {
        let key = (peer, answer.remote_id);
        if self.answers.insert(key, answer).is_none() {
            self.oldest_first.push_back((now + limits::TIMEWAIT, key));
        }
        if self.oldest_first.len() > limits::MAX_TIMEWAIT {
            self.forget_oldest();
        }
    }

    pub fn answer(&self, peer: IpAddr, remote_id: u32) -> Option<&Rej> {
        self.answers.get(&(peer, remote_id))
    }

    pub fn expire(&mut self, now: Instant) {
        while self
            .oldest_first
            .front()
            .is_some_and(|(end, _)| *end <= now)
        {
            self.forget_oldest();
        }
    }

    fn forget_oldest(&mut self) {
        if let Some((_, key)) = self.oldest_first.pop_front() {
            self.answers.remove(&key);
        }
    }
}
