//! One core's connections, between the connection manager and its queue pairs.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Weak};
use std::time::Instant;

use bnxt_fabric::{Path, PathState, Services};
use bnxt_ibcm::mad::REP_PRIVATE_LEN;
use bnxt_ibcm::{
    self as cm, CloseReason, ConnectionId, EventKind, LookupStatus, Mtu, QpSettings, RejectReason,
    rdma_cm,
};

use super::requests::Attempt;
use super::{CoreAgent, Notice, Qp};
use crate::verbs::{Incoming, Listener, QueuePair};
use crate::{Error, ErrorKind, Result};

pub(super) enum Stage {
    /// A request that awaits the application, with the data of its [`Incoming`] while that lives.
    Offered(QpSettings, Weak<[u8]>),
    /// Accepted with this data; the REP waits for the path.
    Accepting(QpSettings, Vec<u8>),
    Accepted,
    Requested(Attempt),
    /// The request was stale, and is made again at this time.
    Postponed(Attempt, Instant),
    /// The peer accepted with this data; the RTU waits for the path.
    Confirming(QpSettings, Vec<u8>),
}

/// A connection that is not yet established.
pub(super) struct Setup {
    pub peer: SocketAddr,
    /// None until a request is accepted.
    pub qp: Option<QueuePair>,
    pub stage: Stage,
}

/// The manager bounds all of these.
#[derive(Default)]
pub(super) struct Connections {
    pub setups: BTreeMap<ConnectionId, Setup>,
    established: BTreeMap<ConnectionId, QueuePair>,
}

impl Connections {
    pub(super) fn owns(&self, event: &EventKind) -> bool {
        event
            .connection()
            .is_some_and(|id| self.setups.contains_key(&id) || self.established.contains_key(&id))
    }

    pub(super) fn count(&self) -> usize {
        self.setups.len() + self.established.len()
    }

    /// When the first postponed request is to be made again.
    pub(super) fn next_retry(&self) -> Option<Instant> {
        let due = |setup: &Setup| match setup.stage {
            Stage::Postponed(_, due) => Some(due),
            _ => None,
        };
        self.setups.values().filter_map(due).min()
    }

    /// Ends a connection, and tells the peer.
    pub(super) fn close(&mut self, services: &mut Services, id: ConnectionId) {
        self.setups.remove(&id);
        self.established.remove(&id);
        services.cm.close(id, services.now);
    }

    pub(super) fn close_all(&mut self, services: &mut Services) {
        let Self {
            setups,
            established,
        } = std::mem::take(self);
        for id in setups.into_keys().chain(established.into_keys()) {
            services.cm.close(id, services.now);
        }
    }
}

/// Refuses what no core has a use for: a lookup, or a request whose listener has just closed.
pub(super) fn refuse(services: &mut Services, event: &EventKind) {
    if let EventKind::LookupRequest { token, .. } = *event {
        services.cm.refuse_lookup(token, LookupStatus::UNSUPPORTED);
    } else if let Some(id) = event.connection() {
        services.cm.close(id, services.now);
    }
}

impl CoreAgent {
    pub(in crate::verbs) fn accept(
        &mut self,
        services: &mut Services,
        id: ConnectionId,
        handle: QueuePair,
        data: &[u8],
    ) -> Result<()> {
        const STEP: &str = "accepting a connection";
        let (peer, settings) = self.offered(STEP, id)?;
        let qp = match check_len(STEP, data, REP_PRIVATE_LEN).and(self.unconnected_qp(handle)) {
            Ok(qp) => qp,
            Err(error) => {
                self.connections.close(services, id);
                return Err(error);
            }
        };
        (qp.connectable, qp.connection) = (false, Some(id));
        let stage = Stage::Accepting(settings, data.to_vec());
        self.connections.setups.insert(
            id,
            Setup {
                peer,
                qp: Some(handle),
                stage,
            },
        );
        self.step(services);
        Ok(())
    }

    pub(in crate::verbs) fn reject(
        &mut self,
        services: &mut Services,
        id: ConnectionId,
        data: &[u8],
    ) -> Result<()> {
        const STEP: &str = "rejecting a connection";
        self.offered(STEP, id)?;
        let rejected = services
            .cm
            .reject(id, RejectReason::CONSUMER, data, services.now);
        self.connections.close(services, id);
        rejected.map_err(|error| refused(STEP, &error))
    }

    fn offered(&self, step: &str, id: ConnectionId) -> Result<(SocketAddr, QpSettings)> {
        match self.connections.setups.get(&id) {
            Some(&Setup {
                peer,
                stage: Stage::Offered(settings, _),
                ..
            }) => Ok((peer, settings)),
            _ => Err(Error::new(
                ErrorKind::Connection,
                format!("{step}: the peer has given up, or the request is another core's"),
            )),
        }
    }

    pub(in crate::verbs) fn is_connecting(&self, qp: QueuePair) -> bool {
        self.resolving.iter().any(|(waiting, _)| *waiting == qp)
            || self
                .connections
                .setups
                .values()
                .any(|setup| setup.qp == Some(qp))
    }

    pub(super) fn on_cm_event(&mut self, services: &mut Services, peer: IpAddr, event: EventKind) {
        let connections = &mut self.connections;
        match event {
            EventKind::Request {
                id,
                listener,
                qp,
                private_data,
                ..
            } => {
                let Some((header, data)) = rdma_cm::Header::parse(&private_data) else {
                    return services.cm.close(id, services.now);
                };
                let peer = SocketAddr::new(peer, header.source.port());
                let data = Arc::<[u8]>::from(data);
                connections.setups.insert(
                    id,
                    Setup {
                        peer,
                        qp: None,
                        stage: Stage::Offered(qp, Arc::downgrade(&data)),
                    },
                );
                let request = Incoming {
                    id,
                    listener: Listener(listener),
                    peer,
                    data,
                };
                self.backlog.push_back(Notice::Incoming(request));
            }
            EventKind::Reply {
                id,
                qp,
                private_data,
            } => {
                if let Some(setup) = connections.setups.get_mut(&id) {
                    setup.stage = Stage::Confirming(qp, private_data);
                }
            }
            EventKind::Established { id, .. } => self.connected(services, id, Vec::new()),
            EventKind::Closed { id, reason } => match connections.established.get(&id) {
                Some(&qp) => {
                    let keepalive = self.qps.get(&qp).and_then(|qp| qp.options.keepalive);
                    let is_peer_lost = match reason {
                        CloseReason::TimedOut | CloseReason::Forgotten => true,
                        CloseReason::Stale => keepalive.is_some(),
                        _ => false,
                    };
                    if is_peer_lost {
                        self.deliver_notices();
                        self.poller.fail_qp(&mut services.device, qp.0);
                    }
                    self.close_qp(services, qp);
                }
                None => self.on_early_end(services, id, reason),
            },
            EventKind::LookupRequest { .. } | EventKind::LookupDone { .. } => {}
        }
    }

    fn on_early_end(&mut self, services: &mut Services, id: ConnectionId, reason: CloseReason) {
        let Some(Setup { peer, qp, stage }) = self.connections.setups.get_mut(&id) else {
            return;
        };
        let is_stale = matches!(
            reason,
            CloseReason::Stale
                | CloseReason::Rejected {
                    reason: RejectReason::STALE_CONNECTION,
                    ..
                }
        );
        if is_stale
            && let Stage::Requested(attempt) = stage
            && let Some(postponed) = attempt.postponed(services.now)
        {
            *stage = postponed;
            return;
        }
        let (kind, remedy) = match reason {
            // The RTU was lost, and the peer has been and gone. Its messages have arrived.
            CloseReason::Disconnected { .. }
                if let (Some(qp), Stage::Accepted) = (*qp, &*stage) =>
            {
                self.connected(services, id, Vec::new());
                return self.close_qp(services, qp);
            }
            CloseReason::TimedOut => (
                ErrorKind::TimedOut,
                ". Check that RoCEv2 (UDP 4791) gets through",
            ),
            CloseReason::Rejected {
                reason: RejectReason::INVALID_SERVICE_ID,
                ..
            } => (
                ErrorKind::Connection,
                ". Check the port, and start the listener first",
            ),
            _ if is_stale => (ErrorKind::Connection, ". Try again later"),
            _ => (ErrorKind::Connection, ""),
        };
        let error = Error::new(kind, format!("connecting to {peer}: {reason}{remedy}"));
        let data = match reason {
            CloseReason::Rejected { private_data, .. } => private_data,
            _ => Vec::new(),
        };
        self.fail(services, id, error, data);
    }

    /// Takes each connection that waits for its path, its time or its application as far as it can go.
    pub(super) fn advance_connections(&mut self, services: &mut Services) {
        for id in self.connections.setups.keys().copied().collect::<Vec<_>>() {
            let Some(&Setup {
                peer,
                qp,
                ref stage,
            }) = self.connections.setups.get(&id)
            else {
                continue;
            };
            let outcome = match (stage, qp) {
                (Stage::Offered(_, incoming), _) if incoming.strong_count() == 0 => {
                    self.reject(services, id, &[])
                }
                (Stage::Postponed(attempt, due), Some(qp)) if *due <= services.now => {
                    self.send_request(services, qp, peer, attempt.clone())
                }
                (Stage::Offered(..) | Stage::Postponed(..) | Stage::Accepted, _) => Ok(()),
                _ => match services.path(peer.ip()) {
                    PathState::Pending => Ok(()),
                    PathState::Ready(path) => self.answer(services, id, path),
                    PathState::Failed(error) => Err(error.into()),
                },
            };
            if let Err(error) = outcome {
                self.fail(services, id, error, Vec::new());
            }
        }
    }

    /// Starts the QP, and sends the REP or RTU that says so.
    fn answer(&mut self, services: &mut Services, id: ConnectionId, path: Path) -> Result<()> {
        let Some(Setup {
            qp: Some(handle),
            stage,
            ..
        }) = self.connections.setups.get_mut(&id)
        else {
            return Ok(());
        };
        let handle = *handle;
        let answered = match stage {
            Stage::Accepting(settings, data) => {
                let (settings, data) = (*settings, std::mem::take(data));
                *stage = Stage::Accepted;
                let granted = self.grant(services, handle, &settings, path)?;
                services.cm.accept(id, &granted, &data, services.now)
            }
            Stage::Confirming(settings, data) => {
                let (settings, data) = (*settings, std::mem::take(data));
                self.grant(services, handle, &settings, path)?;
                let confirmed = services.cm.confirm(id, &[]);
                confirmed.map(|()| self.connected(services, id, data))
            }
            _ => Ok(()),
        };
        answered.map_err(|error| refused("connecting a QP", &error))
    }

    /// Takes a QP to the state in which it sends, and returns what it has granted the peer.
    fn grant(
        &mut self,
        services: &mut Services,
        handle: QueuePair,
        settings: &QpSettings,
        path: Path,
    ) -> Result<cm::Endpoint> {
        let qp = self.qp(handle)?;
        let granted = cm::Endpoint {
            responder_resources: qp.options.read_depth.min(settings.responder_resources),
            initiator_depth: qp.options.read_depth.min(settings.initiator_depth),
            ..offer(qp)
        };
        qp.local.mtu = settings.mtu.bytes() as u16;
        qp.local.psn = settings.send_psn;
        let agreed = QpSettings {
            responder_resources: granted.responder_resources,
            // A read that the peer has no room for should fail there, not wait here for ever.
            initiator_depth: granted.initiator_depth.max(1),
            ..*settings
        };
        self.start(services, handle, &agreed, path)?;
        Ok(granted)
    }

    fn connected(&mut self, services: &mut Services, id: ConnectionId, data: Vec<u8>) {
        if let Some(Setup { qp: Some(qp), .. }) = self.connections.setups.remove(&id) {
            self.connections.established.insert(id, qp);
            if let Some(limit) = self.qps.get(&qp).and_then(|qp| qp.options.keepalive) {
                services.cm.keep_alive(id, limit, services.now);
            }
            self.report_connected(services, qp, data);
        }
    }

    fn fail(&mut self, services: &mut Services, id: ConnectionId, error: Error, data: Vec<u8>) {
        match self.connections.setups.get(&id).and_then(|setup| setup.qp) {
            Some(qp) => self.report_failure(services, qp, error, data),
            // Or requests would pile up for a core that does not poll.
            None => self
                .backlog
                .retain(|notice| !matches!(notice, Notice::Incoming(request) if request.id == id)),
        }
        self.connections.close(services, id);
    }
}

pub(super) fn offer(Qp { options, local, .. }: &Qp) -> cm::Endpoint {
    cm::Endpoint {
        qpn: local.qpn,
        srq: options.shares_receives(),
        responder_resources: options.read_depth,
        initiator_depth: options.read_depth,
        rnr_retry_count: options.rnr_retries,
        retry_count: options.retries,
        ack_timeout: options.ack_timeout,
        max_mtu: Mtu::at_most(local.mtu.into()).unwrap_or(Mtu::B256),
        traffic_class: None,
    }
}

pub(super) fn check_len(step: &str, data: &[u8], limit: usize) -> Result<()> {
    match data.len() {
        len if len > limit => Err(refused(step, &cm::Error::PrivateDataTooLong { len, limit })),
        _ => Ok(()),
    }
}

pub(super) fn refused(step: &str, error: &cm::Error) -> Error {
    let kind = match error {
        cm::Error::Full { .. } => ErrorKind::Exhausted,
        cm::Error::ServiceInUse(_) | cm::Error::PrivateDataTooLong { .. } => {
            ErrorKind::InvalidInput
        }
        cm::Error::Ended | cm::Error::WrongState => ErrorKind::Connection,
    };
    Error::new(kind, format!("{step}: {error}"))
}
