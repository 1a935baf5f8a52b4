//! A QP and a CM exchange for each connection that the link wants.

use bnxt_diag::Counter;
use bnxt_driver::{QpKind, RemoteAccess, Route};
use bnxt_fabric::{RcSettings, Services};
use bnxt_ibcm::{CloseReason, ConnectionId as CmId, Mtu, Owner, QpSettings, RejectReason};
use bnxt_ipoib::link::{ConnectionId, Ending, Endpoint};
use bnxt_ipoib::{Gid, Refusal};
use zerocopy::IntoBytes;

use super::{Agent, count_refusal};
use crate::ipoib::mailbox::Notice;
use crate::ipoib::sizes::CONNECTION_SEND_DEPTH;
use crate::poller::{QpPlan, QueueHandle, ReceivePlan};
use crate::{Error, ErrorKind, Result};

/// Linux asks for none, so that one lost packet ends its connection.
const RETRIES: u8 = 7;
/// For ever: a slow reader slows its senders down.
const RNR_RETRIES: u8 = 7;
/// 0.64 ms.
const RNR_TIMER: u8 = 12;
/// 67 ms: short enough for a lossy wire, and with the retries long enough for a busy peer.
const ACK_TIMEOUT: u8 = 14;

pub(super) struct Connection {
    pub host: Gid,
    pub endpoint: Endpoint,
    pub qp: QueueHandle,
    pub route: Route,
    cm_id: Option<CmId>,
    is_established: bool,
}

impl Agent {
    pub(super) fn connect(
        &mut self,
        services: &mut Services,
        endpoint: Endpoint,
        host: Gid,
        service_id: u64,
        path_mtu: u16,
    ) {
        let outcome = self.create(services, endpoint, host).and_then(|offer| {
            let max_mtu = Mtu::at_most(path_mtu.into()).unwrap_or(Mtu::B256);
            let (offer, data) = (
                bnxt_ibcm::Endpoint { max_mtu, ..offer },
                endpoint.private_data.as_bytes(),
            );
            services
                .cm
                .connect(
                    Owner::of::<Agent>(),
                    host.ip(),
                    service_id,
                    &offer,
                    data,
                    services.now,
                )
                .map_err(refused)
        });
        match outcome {
            Ok(cm_id) => self.bind(endpoint.id, cm_id),
            Err(error) => drop(self.give_up(services, endpoint.id, host, &error)),
        }
    }

    pub(super) fn on_request(
        &mut self,
        services: &mut Services,
        host: Gid,
        cm_id: CmId,
        service_id: u64,
        qp: &QpSettings,
        data: &[u8],
    ) {
        let reason = match self.link.connection_requested(
            host,
            service_id,
            qp.mtu.bytes() as u16,
            data,
            services.now,
        ) {
            Ok(endpoint) => match self.accept(services, endpoint, host, cm_id, qp) {
                Ok(()) => return self.bind(endpoint.id, cm_id),
                Err(error) => self.give_up(services, endpoint.id, host, &error),
            },
            Err(refusal) => {
                count_refusal(services, refusal);
                reject_reason(refusal)
            }
        };
        if let Err(error) = services.cm.reject(cm_id, reason, &[], services.now) {
            tracing::debug!("rejecting a connection from {}: {error}", host.ip());
        }
    }

    pub(super) fn on_reply(
        &mut self,
        services: &mut Services,
        cm_id: CmId,
        qp: &QpSettings,
        data: &[u8],
    ) {
        let Some((id, connection)) = self.find(cm_id) else {
            return;
        };
        let (host, own_data) = (connection.host, connection.endpoint.private_data);
        let outcome = (self.link.connection_replied(id, data))
            .map_err(|refusal| {
                Error::new(
                    ErrorKind::Connection,
                    format!("its reply was refused: {refusal}"),
                )
            })
            .and_then(|()| self.start(services, id, qp))
            .and_then(|()| {
                services
                    .cm
                    .confirm(cm_id, own_data.as_bytes())
                    .map_err(refused)
            });
        match outcome {
            Ok(()) => self.on_established(services, cm_id),
            Err(error) => drop(self.give_up(services, id, host, &error)),
        }
    }

    pub(super) fn on_established(&mut self, services: &Services, cm_id: CmId) {
        let Some((id, connection)) = self.find(cm_id) else {
            return;
        };
        tracing::debug!(
            "core {} is connected to {}",
            connection.endpoint.lane,
            connection.host.ip()
        );
        connection.is_established = true;
        services.probe.add(Counter::ConnectionsOpened, 1);
        self.link.connection_established(id, services.now);
    }

    pub(super) fn on_closed(&mut self, services: &Services, cm_id: CmId, reason: &CloseReason) {
        let Some((id, connection)) = self.find(cm_id) else {
            return;
        };
        let ending = match reason {
            CloseReason::Rejected {
                reason: RejectReason::CONSUMER,
                ..
            } => Ending::Crossed,
            CloseReason::Rejected {
                reason: RejectReason::NO_QP | RejectReason::NO_RESOURCES,
                ..
            } => Ending::NoRoom,
            _ => Ending::Lost,
        };
        if ending != Ending::Crossed {
            tracing::info!(
                "the connection to {} is over: {reason}",
                connection.host.ip()
            );
            services.probe.add(
                Counter::ConnectionsFailed,
                u64::from(!connection.is_established),
            );
        }
        self.link.connection_ended(id, ending, services.now);
    }

    pub(super) fn disconnect(&mut self, services: &mut Services, id: ConnectionId) {
        let Some(connection) = self.connections.remove(&id) else {
            return;
        };
        if let Some(cm_id) = connection.cm_id {
            self.by_cm_id.remove(&cm_id);
            services.cm.close(cm_id, services.now);
        }
        services
            .probe
            .add(Counter::ConnectionsClosed, connection.is_established.into());
        self.lanes[connection.endpoint.lane]
            .poller
            .close_qp(&mut services.device, connection.qp);
    }

    pub(super) fn end_connections(
        &mut self,
        services: &Services,
        which: impl Fn(&Connection) -> bool,
    ) {
        for (&id, _) in self
            .connections
            .iter()
            .filter(|(_, connection)| which(connection))
        {
            self.link.connection_ended(id, Ending::Lost, services.now);
        }
    }

    /// If the core's queue is full, the next keepalive is a second away.
    pub(super) fn keep_alive(&self, id: ConnectionId) {
        if let Some(connection) = self.connections.get(&id) {
            self.lanes[connection.endpoint.lane].notify(Notice::Keepalive(connection.qp));
        }
    }

    /// Makes the QP, and returns what to offer the peer.
    fn create(
        &mut self,
        services: &mut Services,
        endpoint: Endpoint,
        host: Gid,
    ) -> Result<bnxt_ibcm::Endpoint> {
        self.track_path(services, host);
        let lane = &mut self.lanes[endpoint.lane];
        let path = self
            .discovery
            .path(host)
            .ok_or(Error::new(ErrorKind::TimedOut, "there is no path to it"))?;
        let srq = lane
            .srq
            .filter(|_| !lane.is_gone)
            .ok_or(Error::new(ErrorKind::Closed, "the core has stopped"))?;
        let plan = QpPlan {
            kind: QpKind::Connected {
                access: RemoteAccess::default(),
            },
            send_depth: CONNECTION_SEND_DEPTH,
            inline: 0,
            sges: 1,
            receives: ReceivePlan::Shared(srq),
        };
        let (qp, qpn) = lane.poller.create_qp(&mut services.device, &plan)?;
        let connection = Connection {
            host,
            endpoint,
            qp,
            route: path.route(),
            cm_id: None,
            is_established: false,
        };
        self.connections.insert(endpoint.id, connection);
        Ok(bnxt_ibcm::Endpoint {
            srq: true,
            retry_count: RETRIES,
            rnr_retry_count: RNR_RETRIES,
            ack_timeout: ACK_TIMEOUT,
            ..bnxt_ibcm::Endpoint::new(qpn.0)
        })
    }

    fn accept(
        &mut self,
        services: &mut Services,
        endpoint: Endpoint,
        host: Gid,
        cm_id: CmId,
        qp: &QpSettings,
    ) -> Result<()> {
        let offer = self.create(services, endpoint, host)?;
        self.start(services, endpoint.id, qp)?;
        services
            .cm
            .accept(
                cm_id,
                &offer,
                endpoint.private_data.as_bytes(),
                services.now,
            )
            .map_err(refused)
    }

    /// Takes the QP to RTS.
    fn start(
        &mut self,
        services: &mut Services,
        id: ConnectionId,
        agreed: &QpSettings,
    ) -> Result<()> {
        let connection = self
            .connections
            .get(&id)
            .ok_or(Error::new(ErrorKind::Connection, "it was given up"))?;
        let without_reads = QpSettings {
            responder_resources: 0,
            initiator_depth: 0,
            ..*agreed
        };
        let settings = RcSettings::new(&without_reads, connection.route, RNR_TIMER);
        let poller = &mut self.lanes[connection.endpoint.lane].poller;
        poller.connect_qp(&mut services.device, connection.qp, &settings)
    }

    fn bind(&mut self, id: ConnectionId, cm_id: CmId) {
        if let Some(connection) = self.connections.get_mut(&id) {
            connection.cm_id = Some(cm_id);
            self.by_cm_id.insert(cm_id, id);
        }
    }

    fn find(&mut self, cm_id: CmId) -> Option<(ConnectionId, &mut Connection)> {
        let id = *self.by_cm_id.get(&cm_id)?;
        Some((id, self.connections.get_mut(&id)?))
    }

    /// Ends an attempt that failed on this side, and returns what to tell the peer.
    fn give_up(
        &mut self,
        services: &Services,
        id: ConnectionId,
        host: Gid,
        error: &Error,
    ) -> RejectReason {
        services.probe.add(Counter::ConnectionsFailed, 1);
        let (ending, reason) = match error.kind() {
            ErrorKind::Exhausted | ErrorKind::Device | ErrorKind::Host => {
                tracing::warn!("connecting to {}: {error}; datagrams stand in", host.ip());
                (Ending::NoRoom, RejectReason::NO_RESOURCES)
            }
            _ => {
                tracing::debug!("connecting to {}: {error}", host.ip());
                (Ending::Lost, RejectReason::UNSUPPORTED)
            }
        };
        self.link.connection_ended(id, ending, services.now);
        reason
    }
}

fn refused(error: bnxt_ibcm::Error) -> Error {
    let is_full = matches!(error, bnxt_ibcm::Error::Full { .. });
    Error::new(
        if is_full {
            ErrorKind::Exhausted
        } else {
            ErrorKind::Connection
        },
        error.to_string(),
    )
}

fn reject_reason(refusal: Refusal) -> RejectReason {
    match refusal {
        Refusal::Crossed => RejectReason::CONSUMER,
        Refusal::NoRoom => RejectReason::NO_RESOURCES,
        Refusal::Unsupported => RejectReason::INVALID_SERVICE_ID,
        Refusal::PathMtu => RejectReason::INVALID_MTU,
        Refusal::Malformed | Refusal::NotAllowed | Refusal::UnknownHost | Refusal::Closing => {
            RejectReason::UNSUPPORTED
        }
    }
}
