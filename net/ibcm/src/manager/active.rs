//! The side that asks: REQ out, REP in, RTU out.

use std::net::IpAddr;
use std::time::Instant;

use super::closing::rej;
use super::connection::{Connection, Remote, State};
use super::{Error, Manager, check_room, padded};
use crate::mad::{self, Confirmation, Mad, Message, Path, Rej, Rep, Req, subject};
use crate::{CloseReason, ConnectionId, Endpoint, EventKind, Mtu, Owner, QpSettings, RejectReason};

/// RoCE has no LIDs.
const PERMISSIVE_LID: u16 = 0xffff;
const HOP_LIMIT: u8 = 64;

impl Manager {
    /// Asks `peer` for a connection, with at most 92 bytes of private data.
    ///
    /// If the peer names a smaller MTU, the request is made again with that one.
    pub fn connect(
        &mut self,
        owner: Owner,
        peer: IpAddr,
        service_id: u64,
        endpoint: &Endpoint,
        private_data: &[u8],
        now: Instant,
    ) -> Result<ConnectionId, Error> {
        check_room(
            "connections",
            self.connections.len(),
            self.config.max_connections,
        )?;
        let private_data = padded(private_data)?;
        let id = ConnectionId(self.new_id());
        let req = Req {
            starting_psn: self.new_psn(),
            local_id: id.0,
            service_id,
            guid: self.config.guid,
            qpn: endpoint.qpn,
            responder_resources: endpoint.responder_resources,
            initiator_depth: endpoint.initiator_depth,
            remote_response_timeout: self.config.response_timeout,
            local_response_timeout: self.config.response_timeout,
            retry_count: endpoint.retry_count,
            pkey: self.config.pkey,
            mtu: self.config.mtu.min(endpoint.max_mtu) as u8,
            rnr_retry_count: endpoint.rnr_retry_count,
            max_retries: self.config.max_retries,
            srq: endpoint.srq,
            primary: Path {
                local_lid: PERMISSIVE_LID,
                remote_lid: PERMISSIVE_LID,
                local_gid: mad::gid(self.config.address),
                remote_gid: mad::gid(peer),
                traffic_class: endpoint.traffic_class.unwrap_or(self.config.traffic_class),
                hop_limit: HOP_LIMIT,
                service_level: self.config.service_level,
                ack_timeout: endpoint.ack_timeout,
                ..Path::default()
            },
            private_data,
            ..Req::default()
        };
        let transaction = self.random.u64(..);
        let repeat = self.send_repeatedly(peer, Mad::new(transaction, Message::Req(req)), now);
        let connection = Connection {
            owner,
            peer,
            transaction,
            qpn: Some(endpoint.qpn),
            remote: None,
            state: State::ReqSent(repeat),
        };
        self.connections.insert(id, connection);
        Ok(id)
    }

    /// Answers an [`EventKind::Reply`] once the queue pair is ready, with at most 224 bytes of
    /// private data. The connection is then established; no event says so.
    pub fn confirm(&mut self, id: ConnectionId, private_data: &[u8]) -> Result<(), Error> {
        let connection = self.connections.get_mut(&id).ok_or(Error::Ended)?;
        let State::RepReceived { .. } = connection.state else {
            return Err(Error::WrongState);
        };
        let rtu = Confirmation {
            local_id: id.0,
            remote_id: connection.remote_id(),
            private_data: padded(private_data)?,
        };
        let rtu = Mad::new(connection.transaction, Message::Rtu(rtu));
        self.out.send(connection.peer, &rtu);
        connection.state = State::Established {
            rtu: Some(Box::new(rtu)),
        };
        Ok(())
    }

    pub(super) fn on_rep(
        &mut self,
        peer: IpAddr,
        transaction: u64,
        rep: &Rep,
        now: Instant,
    ) -> Option<()> {
        let refusal = |reason| {
            let rej = rej(rep.remote_id, rep.local_id, subject::REP, reason);
            Mad::new(transaction, Message::Rej(rej))
        };
        let Some((id, connection)) = self.addressed(peer, rep.remote_id, rep.local_id) else {
            // Spares the peer from holding a queue pair through all its repeats. After a DREQ that
            // is under way already, and a REJ would turn an orderly end into a failure.
            if !self.disconnects.contains_key(&ConnectionId(rep.remote_id)) {
                self.out.send(peer, &refusal(RejectReason::INVALID_COMM_ID));
            }
            return None;
        };
        let State::ReqSent(repeat) = &connection.state else {
            self.on_duplicate(id);
            return Some(());
        };
        let Message::Req(req) = &repeat.mad.message else {
            return None;
        };
        let qp = QpSettings {
            dest_qpn: rep.qpn,
            mtu: Mtu::from_code(req.mtu)?,
            send_psn: rep.starting_psn,
            receive_psn: req.starting_psn,
            responder_resources: rep.initiator_depth.min(req.responder_resources),
            initiator_depth: rep.responder_resources.min(req.initiator_depth),
            retry_count: req.retry_count,
            rnr_retry_count: rep.rnr_retry_count,
            ack_timeout: req.primary.ack_timeout,
            traffic_class: req.primary.traffic_class,
            peer_has_srq: rep.srq,
        };
        let remote = Remote {
            id: rep.local_id,
            qpn: rep.qpn,
        };
        if self.end_stale(peer, remote, now) {
            self.out
                .send(peer, &refusal(RejectReason::STALE_CONNECTION));
            self.end(id, CloseReason::Stale, now);
            return Some(());
        }
        self.index(id, peer, remote);
        let deadline = self.answer_deadline(now);
        let connection = self.connections.get_mut(&id)?;
        connection.remote = Some(remote);
        connection.state = State::RepReceived { deadline };
        let owner = connection.owner;
        let private_data = rep.private_data.to_vec();
        self.emit(
            owner,
            peer,
            EventKind::Reply {
                id,
                qp,
                private_data,
            },
        );
        Some(())
    }

    /// Asks again with the MTU that `rej` names. `None` if that is not what the REJ is about.
    pub(super) fn lower_mtu(&mut self, id: ConnectionId, rej: &Rej) -> Option<()> {
        if rej.reason != RejectReason::INVALID_MTU.0 || rej.info_len == 0 {
            return None;
        }
        let acceptable = Mtu::from_code(rej.info[0] >> 4)? as u8;
        let State::ReqSent(repeat) = &mut self.connections.get_mut(&id)?.state else {
            return None;
        };
        let Message::Req(req) = &mut repeat.mad.message else {
            return None;
        };
        if acceptable < req.mtu {
            req.mtu = acceptable;
            self.out.send(repeat.peer, &repeat.mad);
        } else {
            self.out.counters.duplicates += 1;
        }
        Some(())
    }
}
