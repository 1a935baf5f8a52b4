//! Keeping one congested destination from holding up an interface's other traffic.
//!
//! All destinations share the interface's queue, so handing a packet back delays them all. That is
//! right for a burst, which then loses nothing. A destination that stays congested loses its excess.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use bnxt_diag::DropReason;

use super::DataPath;
use crate::Packet;
use crate::ipoib::sizes::CONNECTION_SEND_DEPTH;
use crate::pools::SMALL_PAYLOAD;

/// How long a destination may hold up the others.
const BURST_LIMIT: Duration = Duration::from_millis(50);
/// A burst is over when its destination has had room for this long.
const BURST_GAP: Duration = Duration::from_millis(20);
/// A destination that is losing packets must have room for this long to be waited for again.
const RECOVERY: Duration = Duration::from_secs(1);
/// With this many congested at once, no further one is waited for.
const MAX_CONGESTED: usize = 64;

/// A next hop, or `None` for all groups.
type NextHop = Option<IpAddr>;

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// A packet has been handed back, and will be offered again.
    Blocked,
    /// That packet has since been taken.
    Moving,
    Dropping,
}

struct Episode {
    next_hop: NextHop,
    state: State,
    since: Instant,
    /// When it last lacked room, or got it.
    latest: Instant,
}

/// The destinations that have lacked room lately.
pub(super) struct Congestion(Vec<Episode>);

impl Congestion {
    pub fn new() -> Self {
        Self(Vec::with_capacity(MAX_CONGESTED))
    }

    fn find(&mut self, next_hop: NextHop) -> Option<&mut Episode> {
        self.0.iter_mut().find(|found| found.next_hop == next_hop)
    }

    /// `next_hop` has no room for a packet. Returns whether to wait for it.
    fn may_wait(&mut self, next_hop: NextHop, now: Instant) -> bool {
        self.0.retain(|episode| match episode.state {
            State::Moving => now < episode.latest + BURST_GAP,
            State::Blocked | State::Dropping => now < episode.latest + RECOVERY,
        });
        if self.find(next_hop).is_none() && self.0.len() < MAX_CONGESTED {
            self.0.push(Episode {
                next_hop,
                state: State::Blocked,
                since: now,
                latest: now,
            });
        }
        self.find(next_hop).is_some_and(|episode| {
            let is_burst = now < episode.since + BURST_LIMIT;
            episode.latest = now;
            episode.state = if is_burst {
                State::Blocked
            } else {
                State::Dropping
            };
            is_burst
        })
    }
}

impl DataPath {
    /// Takes the `outcome` of routing an interface's packet, and drops one that was handed back if
    /// its next hop has held up the others for too long.
    pub(super) fn limit_back_pressure(
        &mut self,
        next_hop: NextHop,
        outcome: Result<(), Packet>,
    ) -> Result<(), Packet> {
        if outcome.is_ok() {
            if let Some(episode) = self.congestion.find(next_hop)
                && episode.state == State::Blocked
            {
                (episode.state, episode.latest) = (State::Moving, self.clock.now());
            }
            return outcome;
        }
        let now = self.clock.now();
        if self.congestion.may_wait(next_hop, now) {
            // A peer that has stopped sends no completion, which a sleeping core would wait for.
            self.set_alarm(now + BURST_LIMIT);
            return outcome;
        }
        let is_waiting = next_hop.is_some_and(|next_hop| self.waiting.has_any_for(next_hop));
        self.count_drop(if is_waiting {
            DropReason::PendingFull
        } else {
            DropReason::SendQueueFull
        });
        Ok(())
    }

    /// The most outstanding sends that a packet of `len` bytes may join on a connection.
    ///
    /// On an interface no peer gets more buffers than stay free, so that however many are slow,
    /// some are left for the next.
    #[inline]
    pub(super) fn window(&self, len: usize) -> u32 {
        let window = match len {
            ..=SMALL_PAYLOAD => CONNECTION_SEND_DEPTH,
            _ => self.sizes.large_window,
        };
        if self.is_interface {
            window.min(self.pools.spare(len).1.max(1) as u32)
        } else {
            window
        }
    }

    /// Whether small packets must keep off the fast path, which does not look at the window.
    pub(super) fn is_short_of_buffers(&self) -> bool {
        self.is_interface && self.pools.spare(0).1 < 2 * CONNECTION_SEND_DEPTH as usize
    }
}
