//! The ways in which a connection ends: REJ, DREQ and DREP.

use std::net::IpAddr;
use std::time::Instant;

use super::connection::{Connection, Remote, State};
use super::{Error, Manager, limits, padded};
use crate::mad::{
    Confirmation, DREQ_PRIVATE_LEN, Dreq, Mad, Message, REJ_PRIVATE_LEN, Rej, subject,
};
use crate::{CloseReason, ConnectionId, EventKind, RejectReason};

pub(super) fn rej(local_id: u32, remote_id: u32, subject: u8, reason: RejectReason) -> Rej {
    Rej {
        local_id,
        remote_id,
        subject,
        reason: reason.0,
        ..Rej::default()
    }
}

impl Manager {
    /// Refuses an [`EventKind::Request`] or [`EventKind::Reply`], with at most 148 bytes of private
    /// data. No more events come for the connection.
    pub fn reject(
        &mut self,
        id: ConnectionId,
        reason: RejectReason,
        private_data: &[u8],
        now: Instant,
    ) -> Result<(), Error> {
        if self.connections.get(&id).ok_or(Error::Ended)?.subject() == subject::OTHER {
            return Err(Error::WrongState);
        }
        let private_data = padded(private_data)?;
        if let Some(connection) = self.withdraw(id, now) {
            self.send_rej(id, &connection, reason, private_data, now);
        }
        Ok(())
    }

    /// Ends a connection in any state, by DREQ or REJ. No more events come for it. Does nothing
    /// else if it has ended already.
    pub fn close(&mut self, id: ConnectionId, now: Instant) {
        if let Some(connection) = self.withdraw(id, now) {
            self.say_goodbye(id, &connection, now);
        }
    }

    /// As [`Self::close`] for an established connection, with at most 220 bytes of private data.
    pub fn disconnect(
        &mut self,
        id: ConnectionId,
        private_data: &[u8],
        now: Instant,
    ) -> Result<(), Error> {
        let State::Established { .. } = self.connections.get(&id).ok_or(Error::Ended)?.state else {
            return Err(Error::WrongState);
        };
        let private_data = padded(private_data)?;
        if let Some(connection) = self.withdraw(id, now) {
            self.send_dreq(id, &connection, private_data, now);
        }
        Ok(())
    }

    pub(super) fn on_rej(&mut self, peer: IpAddr, rej: &Rej, now: Instant) -> Option<()> {
        // A peer that gives up before it has our REP does not know our id.
        let our_id = match rej.remote_id {
            0 => self.by_remote_id.get(&(peer, rej.local_id))?.0,
            id => id,
        };
        let (id, _) = self.addressed(peer, our_id, rej.local_id)?;
        if self.lower_mtu(id, rej).is_none() {
            let (reason, private_data) = (RejectReason(rej.reason), rej.private_data.to_vec());
            self.end(
                id,
                CloseReason::Rejected {
                    reason,
                    private_data,
                },
                now,
            );
        }
        Some(())
    }

    pub(super) fn on_dreq(
        &mut self,
        peer: IpAddr,
        transaction: u64,
        dreq: &Dreq,
        now: Instant,
    ) -> Option<()> {
        match self.addressed(peer, dreq.remote_id, dreq.local_id) {
            Some((_, connection)) if connection.qpn != Some(dreq.remote_qpn) => return None,
            Some((id, _)) => {
                let private_data = dreq.private_data.to_vec();
                self.end(id, CloseReason::Disconnected { private_data }, now);
            }
            // Our DREP was lost, the DREQs crossed or we have restarted: answer all the same.
            None => self.out.counters.duplicates += 1,
        }
        let drep = Confirmation {
            local_id: dreq.remote_id,
            remote_id: dreq.local_id,
            ..Confirmation::default()
        };
        self.out
            .send(peer, &Mad::new(transaction, Message::Drep(drep)));
        Some(())
    }

    pub(super) fn on_drep(&mut self, peer: IpAddr, drep: &Confirmation) -> Option<()> {
        let id = ConnectionId(drep.remote_id);
        self.disconnects.get(&id).filter(|dreq| dreq.peer == peer)?;
        self.disconnects.remove(&id).map(drop)
    }

    /// Ends the connections that hold the id or QPN which `peer` now offers for a new one, and says
    /// whether there were any.
    pub(super) fn end_stale(&mut self, peer: IpAddr, remote: Remote, now: Instant) -> bool {
        let holders = [
            self.by_remote_id.get(&(peer, remote.id)).copied(),
            self.by_remote_qpn.get(&(peer, remote.qpn)).copied(),
        ];
        for id in holders.into_iter().flatten() {
            if let Some(connection) = self.end(id, CloseReason::Stale, now) {
                self.say_goodbye(id, &connection, now);
            }
        }
        holders != [None; 2]
    }

    /// Removes a connection and tells its owner.
    pub(super) fn end(
        &mut self,
        id: ConnectionId,
        reason: CloseReason,
        now: Instant,
    ) -> Option<Connection> {
        let connection = self.remove(id, now)?;
        self.emit(
            connection.owner,
            connection.peer,
            EventKind::Closed { id, reason },
        );
        Some(connection)
    }

    /// Removes a connection at its owner's wish, with the events that still wait.
    fn withdraw(&mut self, id: ConnectionId, now: Instant) -> Option<Connection> {
        self.events
            .retain(|event| event.kind.connection() != Some(id));
        self.remove(id, now)
    }

    fn remove(&mut self, id: ConnectionId, now: Instant) -> Option<Connection> {
        let connection = self.connections.remove(&id)?;
        self.half_open.remove(&id);
        self.watches.cancel(id);
        if let Some(remote) = connection.remote {
            self.by_remote_id.remove(&(connection.peer, remote.id));
            self.by_remote_qpn.remove(&(connection.peer, remote.qpn));
            let answer = rej(
                id.0,
                remote.id,
                subject::REQ,
                RejectReason::STALE_CONNECTION,
            );
            self.timewait.insert(connection.peer, answer, now);
        }
        Some(connection)
    }

    pub(super) fn say_goodbye(&mut self, id: ConnectionId, connection: &Connection, now: Instant) {
        match connection.state {
            State::Established { .. } => self.send_dreq(id, connection, [0; _], now),
            // The one reason for which Linux finds a connection whose id we do not know.
            State::ReqSent(_) => self.send_rej(id, connection, RejectReason::TIMEOUT, [0; _], now),
            _ => self.send_rej(id, connection, RejectReason::CONSUMER, [0; _], now),
        }
    }

    pub(super) fn send_rej(
        &mut self,
        id: ConnectionId,
        connection: &Connection,
        reason: RejectReason,
        private_data: [u8; REJ_PRIVATE_LEN],
        now: Instant,
    ) {
        let mut rej = rej(id.0, connection.remote_id(), connection.subject(), reason);
        rej.private_data = private_data;
        if reason == RejectReason::TIMEOUT {
            let guid = self.config.guid.to_be_bytes();
            rej.info[..guid.len()].copy_from_slice(&guid);
            rej.info_len = guid.len() as u8;
        }
        if rej.subject == subject::REQ {
            self.timewait.insert(connection.peer, rej.clone(), now);
        }
        self.out.send(
            connection.peer,
            &Mad::new(connection.transaction, Message::Rej(rej)),
        );
    }

    fn send_dreq(
        &mut self,
        id: ConnectionId,
        connection: &Connection,
        private_data: [u8; DREQ_PRIVATE_LEN],
        now: Instant,
    ) {
        let Some(remote) = connection.remote else {
            return;
        };
        let dreq = Dreq {
            local_id: id.0,
            remote_id: remote.id,
            remote_qpn: remote.qpn,
            private_data,
        };
        let dreq = Mad::new(self.random.u64(..), Message::Dreq(dreq));
        let repeat = self.send_repeatedly(connection.peer, dreq, now);
        if self.disconnects.len() < limits::MAX_DISCONNECTS {
            self.disconnects.insert(id, repeat);
        }
    }
}
