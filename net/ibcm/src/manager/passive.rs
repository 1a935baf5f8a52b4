//! The side that listens: REQ in, REP out, RTU in.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::time::Instant;

use super::closing::rej;
use super::connection::{Connection, Remote, State};
use super::outbox::Repeat;
use super::{Error, Manager, limits, padded};
use crate::mad::{self, Confirmation, Mad, Message, Rep, Req, subject};
use crate::{ConnectionId, Endpoint, EventKind, ListenerId, Mtu, Owner, QpSettings, RejectReason};

const TRANSPORT_RC: u8 = 0;
/// A REQ says how long to wait for its sender. This keeps that between 67 ms and Linux's 4.3 s.
const RESPONSE_TIMEOUTS: RangeInclusive<u8> = 14..=20;
/// The longest that the card may take over an ACK, 268 ms, as Linux reports it for this card.
const ACK_DELAY: u8 = 16;

impl Manager {
    /// Answers an [`EventKind::Request`] once the queue pair can receive, with at most 196 bytes of
    /// private data.
    pub fn accept(
        &mut self,
        id: ConnectionId,
        endpoint: &Endpoint,
        private_data: &[u8],
        now: Instant,
    ) -> Result<(), Error> {
        let connection = self.connections.get_mut(&id).ok_or(Error::Ended)?;
        let State::ReqReceived {
            receive_psn,
            response_timeout,
            max_retries,
            ..
        } = connection.state
        else {
            return Err(Error::WrongState);
        };
        let rep = Rep {
            local_id: id.0,
            remote_id: connection.remote_id(),
            qpn: endpoint.qpn,
            starting_psn: receive_psn,
            responder_resources: endpoint.responder_resources,
            initiator_depth: endpoint.initiator_depth,
            target_ack_delay: ACK_DELAY,
            rnr_retry_count: endpoint.rnr_retry_count,
            srq: endpoint.srq,
            guid: self.config.guid,
            private_data: padded(private_data)?,
            ..Rep::default()
        };
        let rep = Mad::new(connection.transaction, Message::Rep(rep));
        let repeat = Repeat::start(
            &mut self.out,
            connection.peer,
            rep,
            response_timeout,
            max_retries,
            now,
        );
        connection.qpn = Some(endpoint.qpn);
        connection.state = State::RepSent(repeat);
        Ok(())
    }

    /// Reports that a packet has arrived on a connection that we accepted, which is as good as an
    /// RTU. Does nothing in any other state.
    pub fn established_by_packet(&mut self, id: ConnectionId) {
        self.establish(id, Vec::new());
    }

    pub(super) fn on_rtu(&mut self, peer: IpAddr, rtu: &Confirmation) -> Option<()> {
        let (id, connection) = self.addressed(peer, rtu.remote_id, rtu.local_id)?;
        if let State::Established { .. } = connection.state {
            self.out.counters.duplicates += 1;
            return Some(());
        }
        self.establish(id, rtu.private_data.to_vec())
    }

    fn establish(&mut self, id: ConnectionId, private_data: Vec<u8>) -> Option<()> {
        let connection = self.connections.get_mut(&id)?;
        let State::RepSent(_) = connection.state else {
            return None;
        };
        connection.state = State::Established { rtu: None };
        let (owner, peer) = (connection.owner, connection.peer);
        self.half_open.remove(&id);
        self.emit(owner, peer, EventKind::Established { id, private_data });
        Some(())
    }

    pub(super) fn on_req(&mut self, peer: IpAddr, transaction: u64, req: &Req, now: Instant) {
        let remote = Remote {
            id: req.local_id,
            qpn: req.qpn,
        };
        if let Some(&id) = self.by_remote_id.get(&(peer, remote.id))
            && self.by_remote_qpn.get(&(peer, remote.qpn)) == Some(&id)
        {
            return self.on_duplicate(id);
        }
        if let Some(answer) = self.timewait.answer(peer, remote.id) {
            self.out.counters.duplicates += 1;
            return self
                .out
                .send(peer, &Mad::new(transaction, Message::Rej(answer.clone())));
        }
        let (listener, owner, mtu) = match self.screen(peer, req, remote, now) {
            Ok(admitted) => admitted,
            Err(reason) => return self.refuse(peer, transaction, req, reason, now),
        };
        if self.is_overloaded(peer) {
            self.out.counters.overloaded += 1;
            return;
        }

        let id = ConnectionId(self.new_id());
        let qp = QpSettings {
            dest_qpn: req.qpn,
            mtu,
            send_psn: req.starting_psn,
            receive_psn: self.new_psn(),
            responder_resources: req.initiator_depth,
            initiator_depth: req.responder_resources,
            retry_count: req.retry_count,
            rnr_retry_count: req.rnr_retry_count,
            ack_timeout: req.primary.ack_timeout,
            traffic_class: req.primary.traffic_class,
            peer_has_srq: req.srq,
        };
        let state = State::ReqReceived {
            deadline: self.answer_deadline(now),
            receive_psn: qp.receive_psn,
            response_timeout: req
                .local_response_timeout
                .clamp(*RESPONSE_TIMEOUTS.start(), *RESPONSE_TIMEOUTS.end()),
            max_retries: req.max_retries,
        };
        let connection = Connection {
            owner,
            peer,
            transaction,
            qpn: None,
            remote: Some(remote),
            state,
        };
        self.connections.insert(id, connection);
        self.index(id, peer, remote);
        self.half_open.insert(id, peer);
        let (service_id, private_data) = (req.service_id, req.private_data.to_vec());
        self.emit(
            owner,
            peer,
            EventKind::Request {
                id,
                listener,
                service_id,
                qp,
                private_data,
            },
        );
    }

    /// Finds who should hear of a new request, or why nobody should.
    fn screen(
        &mut self,
        peer: IpAddr,
        req: &Req,
        remote: Remote,
        now: Instant,
    ) -> Result<(ListenerId, Owner, Mtu), RejectReason> {
        if self.end_stale(peer, remote, now) {
            return Err(RejectReason::STALE_CONNECTION);
        }
        let (listener, owner) = self
            .find_listener(req.service_id)
            .ok_or(RejectReason::INVALID_SERVICE_ID)?;
        if req.transport != TRANSPORT_RC {
            return Err(RejectReason::INVALID_TRANSPORT);
        }
        if (req.primary.local_gid, req.primary.remote_gid)
            != (mad::gid(peer), mad::gid(self.config.address))
        {
            return Err(RejectReason::INVALID_GID);
        }
        let mtu = Mtu::from_code(req.mtu)
            .filter(|mtu| *mtu <= self.config.mtu)
            .ok_or(RejectReason::INVALID_MTU)?;
        if self.connections.len() >= self.config.max_connections {
            return Err(RejectReason::NO_RESOURCES);
        }
        Ok((listener, owner, mtu))
    }

    fn refuse(
        &mut self,
        peer: IpAddr,
        transaction: u64,
        req: &Req,
        reason: RejectReason,
        now: Instant,
    ) {
        let mut rej = rej(0, req.local_id, subject::REQ, reason);
        match reason {
            RejectReason::INVALID_MTU => {
                rej.info[0] = (self.config.mtu as u8) << 4;
                rej.info_len = 1;
            }
            // The cause is gone now, so a copy of this REQ would be let in after its sender gave up.
            RejectReason::STALE_CONNECTION => self.timewait.insert(peer, rej.clone(), now),
            _ => {}
        }
        self.out
            .send(peer, &Mad::new(transaction, Message::Rej(rej)));
    }

    fn is_overloaded(&self, peer: IpAddr) -> bool {
        let total = limits::MAX_HALF_OPEN.min(self.config.max_connections.div_ceil(2));
        let per_peer = limits::MAX_HALF_OPEN_PER_PEER.min(total.div_ceil(2));
        self.events.len() >= limits::MAX_WAITING_EVENTS
            || self.half_open.len() >= total
            || self
                .half_open
                .values()
                .filter(|other| **other == peer)
                .count()
                >= per_peer
    }
}
