//! When to make, accept, replace and retry connections (RFC 4755).
//!
//! A connection joins one lane of each host and carries both directions.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::{Action, ConnectionId, Endpoint, Link, PATIENCE, Transport};
use crate::private_data::{ConnectionData, HostRecord, service_id};
use crate::{Gid, Refusal};

/// The default for the most connections of one host.
pub const MAX_CONNECTIONS: usize = 4096;

const FIRST_BACK_OFF: Duration = Duration::from_millis(100);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(2);
/// How long datagrams stand in for a connection that one side has no room for.
const NO_ROOM_BACK_OFF: Duration = Duration::from_secs(10);
/// A connection that has lasted this long counts as a success.
const SETTLED_AFTER: Duration = Duration::from_secs(1);

/// Why a connection, or an attempt at one, is over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// The peer rejected our request as a consumer: its own should be on the way.
    Crossed,
    /// One side has no QP or memory for it.
    NoRoom,
    /// Anything else: closed, timed out, rejected or broken.
    Lost,
}

/// Ordered by host first, so that a host's pairs are a range.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Ends {
    host: Gid,
    lane: usize,
    remote_lane: usize,
}

#[derive(Clone, Copy, Debug)]
struct Connection {
    id: ConnectionId,
    ours: bool,
    mtu: usize,
    since: Instant,
}

/// The state between two lanes. A new connection replaces the old only once it is established,
/// since its request may be a late copy of one that the peer has given up.
#[derive(Debug, Default)]
struct Pair {
    established: Option<Connection>,
    attempt: Option<Connection>,
    overdue: bool,
    /// What the lane does instead of connecting, and until when.
    hold: Option<(Transport, Instant)>,
    back_off: Duration,
}

#[derive(Debug, Default)]
pub(super) struct Table {
    pairs: BTreeMap<Ends, Pair>,
    ends: BTreeMap<ConnectionId, Ends>,
    issued: u64,
}

impl Table {
    pub fn any_to(&self, host: Gid) -> bool {
        self.established_to(host).next().is_some()
    }

    pub fn established_to(&self, host: Gid) -> impl Iterator<Item = ConnectionId> {
        self.pairs_to(host)
            .filter_map(|(_, pair)| Some(pair.established?.id))
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        let timers = self.pairs.values().flat_map(|pair| {
            let attempt = pair.attempt.filter(|_| !pair.overdue);
            let overdue_at = attempt.map(|attempt| attempt.since + PATIENCE);
            [overdue_at, pair.hold.map(|(_, until)| until)]
        });
        timers.flatten().min()
    }

    fn pairs_to(&self, host: Gid) -> impl Iterator<Item = (&Ends, &Pair)> {
        let from = Ends {
            host,
            lane: 0,
            remote_lane: 0,
        };
        self.pairs
            .range(from..)
            .take_while(move |(ends, _)| ends.host == host)
    }

    fn find(&mut self, id: ConnectionId) -> Option<(Ends, &mut Pair)> {
        let ends = *self.ends.get(&id)?;
        Some((ends, self.pairs.get_mut(&ends)?))
    }
}

impl Link {
    /// `lane` has a packet for `host` and no connection. It always gets an update.
    pub fn connect(&mut self, lane: usize, host: Gid, now: Instant) {
        let Some(record) = self.record_of(host) else {
            return;
        };
        let ends = Ends {
            host,
            lane,
            remote_lane: record.lane_for(lane),
        };
        let service_id = service_id(record.lanes[ends.remote_lane]);
        let path_mtu = self.path_mtu(record);
        if self.transport(host, record, lane) == Transport::Unconnected {
            if self.has_room() {
                let endpoint = self.begin(ends, true, self.config.connected_mtu, now);
                self.actions.push_back(Action::Connect {
                    endpoint,
                    host,
                    service_id,
                    path_mtu,
                });
            } else {
                self.connections
                    .pairs
                    .entry(ends)
                    .or_default()
                    .hold_after(Ending::NoRoom, now);
            }
        }
        self.lanes[lane].peers.offer(host);
    }

    /// Decides on a REQ from `host` for `service`.
    pub fn connection_requested(
        &mut self,
        host: Gid,
        service: u64,
        path_mtu: u16,
        data: &[u8],
        now: Instant,
    ) -> Result<Endpoint, Refusal> {
        self.admit_peer(host)?;
        let own = &self.config.record;
        let lane = own
            .lanes
            .iter()
            .position(|&qpn| own.connected && service_id(qpn) == service);
        let lane = lane.ok_or(Refusal::Unsupported)?;
        if path_mtu > own.ib_mtu {
            return Err(Refusal::PathMtu);
        }
        let data = ConnectionData::parse(data)?;
        let peer = self.record_of(host).ok_or(Refusal::UnknownHost)?;
        let remote_lane = peer.lanes.iter().position(|&qpn| qpn == data.qpn());
        let remote_lane = remote_lane.ok_or(Refusal::UnknownHost)?;
        let ends = Ends {
            host,
            lane,
            remote_lane,
        };
        match self
            .connections
            .pairs
            .get(&ends)
            .and_then(|pair| pair.attempt)
        {
            Some(attempt) => {
                let outranks = own
                    .address(self.config.gid, lane)
                    .outranks(&peer.address(host, remote_lane));
                if attempt.ours && outranks {
                    return Err(Refusal::Crossed);
                }
                self.discard(attempt.id);
            }
            None if self.has_room() => {}
            None => return Err(Refusal::NoRoom),
        }
        self.lanes[lane].peers.offer(host);
        Ok(self.begin(ends, false, data.mtu().min(self.config.connected_mtu), now))
    }

    /// Takes the private data of the REP to one of our requests.
    pub fn connection_replied(&mut self, id: ConnectionId, data: &[u8]) -> Result<(), Refusal> {
        let mtu = ConnectionData::parse(data)?.mtu();
        let attempt = self
            .connections
            .find(id)
            .and_then(|(_, pair)| pair.attempt.as_mut());
        let attempt = attempt
            .filter(|attempt| attempt.id == id)
            .ok_or(Refusal::Closing)?;
        attempt.mtu = attempt.mtu.min(mtu);
        Ok(())
    }

    /// Both QPs are ready.
    pub fn connection_established(&mut self, id: ConnectionId, now: Instant) {
        let Some((ends, pair)) = self.connections.find(id) else {
            return;
        };
        let Some(attempt) = pair.attempt.take_if(|attempt| attempt.id == id) else {
            return;
        };
        pair.hold = None;
        if let Some(old) = pair.established.replace(Connection {
            since: now,
            ..attempt
        }) {
            self.discard(old.id);
        }
        self.lanes[ends.lane].peers.offer(ends.host);
    }

    /// A connection or an attempt is over. The link answers with [`Action::Close`], once.
    pub fn connection_ended(&mut self, id: ConnectionId, ending: Ending, now: Instant) {
        let Some((ends, pair)) = self.connections.find(id) else {
            return;
        };
        match pair.established.take_if(|connection| connection.id == id) {
            Some(connection) if now >= connection.since + SETTLED_AFTER => {
                pair.back_off = Duration::ZERO
            }
            Some(_) => pair.hold_after(ending, now),
            None => {
                pair.attempt = None;
                pair.hold_after(ending, now);
            }
        }
        self.discard(id);
        self.lanes[ends.lane].peers.offer(ends.host);
    }

    /// How many connections and attempts there are.
    pub fn connection_count(&self) -> usize {
        self.connections.ends.len()
    }

    pub(super) fn transport(&self, host: Gid, peer: &HostRecord, lane: usize) -> Transport {
        if !(peer.connected && self.config.record.connected) {
            return Transport::Datagram;
        }
        match self.connections.pairs.get(&Ends {
            host,
            lane,
            remote_lane: peer.lane_for(lane),
        }) {
            Some(&Pair {
                established: Some(Connection { id, mtu, .. }),
                ..
            }) => Transport::Connected { id, mtu },
            _ if self.closing => Transport::Unreachable,
            Some(&Pair {
                attempt: Some(_),
                overdue,
                ..
            }) => Transport::Connecting { overdue },
            Some(&Pair {
                hold: Some((transport, _)),
                ..
            }) => transport,
            _ => Transport::Unconnected,
        }
    }

    pub(super) fn close_connections(&mut self, host: Gid) {
        for ends in self
            .connections
            .pairs_to(host)
            .map(|(&ends, _)| ends)
            .collect::<Vec<_>>()
        {
            let pair = self.connections.pairs.remove(&ends).unwrap_or_default();
            for connection in pair.established.into_iter().chain(pair.attempt) {
                self.discard(connection.id);
            }
            self.lanes[ends.lane].peers.offer(host);
        }
    }

    pub(super) fn tick_connections(&mut self, now: Instant) {
        for (ends, pair) in &mut self.connections.pairs {
            let released = pair.hold.take_if(|(_, until)| now >= *until).is_some();
            let late = !pair.overdue
                && pair
                    .attempt
                    .is_some_and(|attempt| now >= attempt.since + PATIENCE);
            pair.overdue |= late;
            if released || late {
                self.lanes[ends.lane].peers.offer(ends.host);
            }
        }
    }

    fn has_room(&self) -> bool {
        self.connection_count() < self.config.max_connections
    }

    fn begin(&mut self, ends: Ends, ours: bool, mtu: usize, now: Instant) -> Endpoint {
        let table = &mut self.connections;
        table.issued += 1;
        let id = ConnectionId(table.issued);
        table.ends.insert(id, ends);
        let pair = table.pairs.entry(ends).or_default();
        pair.attempt = Some(Connection {
            id,
            ours,
            mtu,
            since: now,
        });
        // After a failure, senders do not wait for the same peer again.
        pair.overdue = pair.back_off > FIRST_BACK_OFF;
        let qpn = self.config.record.lanes[ends.lane];
        Endpoint {
            id,
            lane: ends.lane,
            private_data: ConnectionData::new(qpn, self.config.connected_mtu),
        }
    }

    fn discard(&mut self, id: ConnectionId) {
        self.connections.ends.remove(&id);
        self.actions.push_back(Action::Close(id));
    }
}

impl Pair {
    fn hold_after(&mut self, ending: Ending, now: Instant) {
        self.back_off = (self.back_off * 2).clamp(FIRST_BACK_OFF, LONGEST_BACK_OFF);
        let first_failure = self.back_off == FIRST_BACK_OFF;
        self.hold = Some(match ending {
            Ending::NoRoom => (Transport::Datagram, now + NO_ROOM_BACK_OFF),
            Ending::Crossed if first_failure => {
                (Transport::Connecting { overdue: false }, now + PATIENCE)
            }
            Ending::Crossed | Ending::Lost => (Transport::Unreachable, now + self.back_off),
        });
    }
}
