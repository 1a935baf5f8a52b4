//! One connection's state, and what both sides do alike while they wait.

use std::net::IpAddr;
use std::time::Instant;

use super::outbox::Repeat;
use super::{Manager, limits};
use crate::mad::{Mad, Message, Mra, subject};
use crate::{CloseReason, ConnectionId, Owner, RejectReason};

/// The time that our MRAs ask for, 69 s, which covers [`limits::ANSWER_LIMIT`].
const SERVICE_TIMEOUT: u8 = 24;

#[derive(Debug)]
pub(super) enum State {
    ReqSent(Repeat),
    /// Waits for the owner.
    RepReceived {
        deadline: Instant,
    },
    /// Waits for the owner, and keeps what the REP will need.
    ReqReceived {
        deadline: Instant,
        receive_psn: u32,
        response_timeout: u8,
        max_retries: u8,
    },
    RepSent(Repeat),
    /// The active side keeps its RTU, in case the REP comes again.
    Established {
        rtu: Option<Box<Mad>>,
    },
}

/// The peer's end, known from its REQ or REP.
#[derive(Clone, Copy, Debug)]
pub(super) struct Remote {
    pub id: u32,
    pub qpn: u32,
}

#[derive(Debug)]
pub(super) struct Connection {
    pub owner: Owner,
    pub peer: IpAddr,
    pub transaction: u64,
    /// Unknown until the passive side accepts.
    pub qpn: Option<u32>,
    pub remote: Option<Remote>,
    pub state: State,
}

impl Connection {
    pub fn remote_id(&self) -> u32 {
        self.remote.map_or(0, |remote| remote.id)
    }

    /// The message that the owner has yet to answer.
    pub fn subject(&self) -> u8 {
        match self.state {
            State::ReqReceived { .. } => subject::REQ,
            State::RepReceived { .. } => subject::REP,
            _ => subject::OTHER,
        }
    }
}

impl Manager {
    /// The connection that a message from `peer` names. No host can touch another's.
    pub(super) fn addressed(
        &mut self,
        peer: IpAddr,
        our_id: u32,
        their_id: u32,
    ) -> Option<(ConnectionId, &mut Connection)> {
        let id = ConnectionId(our_id);
        let connection = self.connections.get_mut(&id)?;
        let matches =
            connection.peer == peer && connection.remote.is_none_or(|remote| remote.id == their_id);
        matches.then_some((id, connection))
    }

    /// Enters the peer's end of connection `id` in the indexes.
    pub(super) fn index(&mut self, id: ConnectionId, peer: IpAddr, remote: Remote) {
        self.by_remote_id.insert((peer, remote.id), id);
        self.by_remote_qpn.insert((peer, remote.qpn), id);
    }

    /// Answers a repeated REQ or REP with whatever its sender has missed.
    pub(super) fn on_duplicate(&mut self, id: ConnectionId) {
        self.out.counters.duplicates += 1;
        let Some(connection) = self.connections.get(&id) else {
            return;
        };
        match &connection.state {
            State::ReqReceived { .. } | State::RepReceived { .. } => {
                let mra = Mra {
                    local_id: id.0,
                    remote_id: connection.remote_id(),
                    subject: connection.subject(),
                    service_timeout: SERVICE_TIMEOUT,
                    ..Mra::default()
                };
                let mad = Mad::new(connection.transaction, Message::Mra(mra));
                self.out.send(connection.peer, &mad);
            }
            State::RepSent(Repeat { mad, .. }) | State::Established { rtu: Some(mad) } => {
                self.out.send(connection.peer, mad);
            }
            State::ReqSent(_) | State::Established { rtu: None } => {}
        }
    }

    pub(super) fn on_mra(&mut self, peer: IpAddr, mra: &Mra) -> Option<()> {
        let (_, connection) = self.addressed(peer, mra.remote_id, mra.local_id)?;
        match (&mut connection.state, mra.subject) {
            (State::ReqSent(repeat), subject::REQ) | (State::RepSent(repeat), subject::REP) => {
                repeat.extend(mra.service_timeout);
                Some(())
            }
            _ => None,
        }
    }

    pub(super) fn answer_deadline(&mut self, now: Instant) -> Instant {
        self.out.wake_at(now + limits::ANSWER_LIMIT)
    }

    pub(super) fn tick_connections(&mut self, now: Instant) {
        let mut expired = Vec::new();
        for (&id, connection) in &mut self.connections {
            match &mut connection.state {
                State::ReqSent(repeat) | State::RepSent(repeat) => {
                    if !repeat.tick(&mut self.out, now) {
                        expired.push((id, CloseReason::TimedOut));
                    }
                }
                State::ReqReceived { deadline, .. } | State::RepReceived { deadline } => {
                    if *deadline <= now {
                        expired.push((id, CloseReason::Unanswered));
                    } else {
                        self.out.wake_at(*deadline);
                    }
                }
                State::Established { .. } => {}
            }
        }
        for (id, reason) in expired {
            if let Some(connection) = self.end(id, reason, now) {
                self.send_rej(id, &connection, RejectReason::TIMEOUT, [0; _], now);
            }
        }
    }
}
