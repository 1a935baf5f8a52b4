//! Asking a peer whether it still has a connection.
//!
//! CM has no message for that, so the question is a SIDR_REQ for a service of our own, with both
//! communication ids. We answer by whether we have that connection. Any other CM says that it does
//! not know the service, which shows that its host is up; its kernel ends a dead process's
//! connections itself.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use super::Manager;
use crate::mad::{Mad, Message, SidrRep, SidrReq};
use crate::{CloseReason, ConnectionId, LookupStatus};

/// In the range that each operating system hands out for itself, far above what Linux takes.
pub(super) const SERVICE_ID: u64 = u64::from_be_bytes(*b"\x02pmdlive");
/// They are counted, not timed, so that a stall of our own is not held against the peer.
const PROBES: u32 = 8;

#[derive(Debug)]
struct Watch {
    limit: Duration,
    due: Instant,
    unanswered: u32,
}

/// The connections that are watched.
#[derive(Debug, Default)]
pub(super) struct Watches {
    by_id: BTreeMap<ConnectionId, Watch>,
    by_time: BTreeSet<(Instant, ConnectionId)>,
}

impl Watches {
    pub fn next_due(&self) -> Option<Instant> {
        self.by_time.first().map(|&(due, _)| due)
    }

    /// Returns the limit that it had.
    pub fn cancel(&mut self, id: ConnectionId) -> Option<Duration> {
        self.remove(id).map(|watch| watch.limit)
    }

    fn remove(&mut self, id: ConnectionId) -> Option<Watch> {
        let watch = self.by_id.remove(&id)?;
        self.by_time.remove(&(watch.due, id));
        Some(watch)
    }

    fn insert(&mut self, id: ConnectionId, watch: Watch) {
        self.by_time.insert((watch.due, id));
        self.by_id.insert(id, watch);
    }
}

impl Manager {
    /// Ends an established connection within `limit` of its peer's death or restart, with
    /// [`CloseReason::TimedOut`] or [`CloseReason::Forgotten`].
    pub fn keep_alive(&mut self, id: ConnectionId, limit: Duration, now: Instant) {
        self.watches.cancel(id);
        if self.connections.contains_key(&id) {
            // The probes take half, and late ticks the rest. Connections made together drift apart.
            let pause = (limit / 2).mul_f64(0.75 - self.random.f64() / 4.0);
            let (due, unanswered) = (now + pause, 0);
            self.watches.insert(
                id,
                Watch {
                    limit,
                    due,
                    unanswered,
                },
            );
        }
    }

    pub(super) fn tick_watches(&mut self, now: Instant) {
        while let Some(&(due, id)) = self.watches.by_time.first()
            && due <= now
            && let Some(mut watch) = self.watches.remove(id)
        {
            if watch.unanswered == PROBES {
                // In case it can still hear us.
                if let Some(connection) = self.end(id, CloseReason::TimedOut, now) {
                    self.say_goodbye(id, &connection, now);
                }
                continue;
            }
            watch.unanswered += 1;
            watch.due = now + watch.limit / (2 * PROBES);
            self.watches.insert(id, watch);
            self.send_probe(id);
        }
    }

    fn send_probe(&mut self, id: ConnectionId) {
        let Some(connection) = self.connections.get(&id) else {
            return;
        };
        let mut req = SidrReq {
            request_id: id.0,
            pkey: self.config.pkey,
            service_id: SERVICE_ID,
            ..SidrReq::default()
        };
        let theirs = connection.remote_id().to_be_bytes();
        req.private_data[..theirs.len()].copy_from_slice(&theirs);
        let mad = Mad::new(self.random.u64(..), Message::SidrReq(req));
        self.out.send(connection.peer, &mad);
    }

    /// None while our DREQ is being repeated, which gives the peer an orderly end.
    pub(super) fn answer_to_probe(&mut self, peer: IpAddr, req: &SidrReq) -> Option<LookupStatus> {
        let ours = u32::from_be_bytes(*req.private_data.first_chunk()?);
        if self.addressed(peer, ours, req.request_id).is_some() {
            return Some(LookupStatus::SUCCESS);
        }
        (!self.disconnects.contains_key(&ConnectionId(ours))).then_some(LookupStatus::REJECTED)
    }

    pub(super) fn on_probe_answer(
        &mut self,
        peer: IpAddr,
        rep: &SidrRep,
        now: Instant,
    ) -> Option<()> {
        let id = ConnectionId(rep.request_id);
        self.connections
            .get(&id)
            .filter(|connection| connection.peer == peer)?;
        let limit = self.watches.cancel(id)?;
        match LookupStatus(rep.status) {
            LookupStatus::REJECTED => drop(self.end(id, CloseReason::Forgotten, now)),
            _ => self.keep_alive(id, limit, now),
        }
        Some(())
    }
}
