//! One core's listeners and connections, between the connection manager and its queue pairs.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;

use bnxt_fabric::{Path, PathState, Services};
use bnxt_ibcm::mad::REP_PRIVATE_LEN;
use bnxt_ibcm::{
    self as cm, CloseReason, ConnectionId, EventKind, LookupStatus, Mtu, Owner, QpSettings,
    RejectReason, rdma_cm,
};

use super::{Agent, CoreAgent, Notice, Qp};
use crate::verbs::{Incoming, Listener, QueuePair};
use crate::{Error, ErrorKind, Result};

/// Only a listener's log shows our port, so it need not be unique.
const SOURCE_PORTS: RangeInclusive<u16> = 49152..=u16::MAX;

enum Stage {
    /// A request, which the application has yet to answer.
    Offered(QpSettings),
    /// Accepted with this data; the REP waits for the path.
    Accepting(QpSettings, Vec<u8>),
    Accepted,
    Requested,
    /// The peer accepted with this data; the RTU waits for the path.
    Confirming(QpSettings, Vec<u8>),
}

/// A connection that is not yet established.
struct Setup {
    peer: SocketAddr,
    /// None until a request is accepted.
    qp: Option<QueuePair>,
    stage: Stage,
}

/// The manager bounds all of these.
#[derive(Default)]
pub(super) struct Connections {
    listeners: BTreeSet<Listener>,
    setups: BTreeMap<ConnectionId, Setup>,
    established: BTreeMap<ConnectionId, QueuePair>,
}

impl Connections {
    pub(super) fn owns(&self, event: &EventKind) -> bool {
        match *event {
            EventKind::Request { listener, .. } => self.listeners.contains(&Listener(listener)),
            _ => event.connection().is_some_and(|id| {
                self.setups.contains_key(&id) || self.established.contains_key(&id)
            }),
        }
    }

    /// Ends a connection, and tells the peer.
    pub(super) fn close(&mut self, services: &mut Services, id: ConnectionId) {
        self.setups.remove(&id);
        self.established.remove(&id);
        services.cm.close(id, services.now);
    }

    pub(super) fn close_all(&mut self, services: &mut Services) {
        let Self {
            listeners,
            setups,
            established,
        } = std::mem::take(self);
        listeners
            .into_iter()
            .for_each(|listener| services.cm.unlisten(listener.0));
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
    pub(in crate::verbs) fn listen(
        &mut self,
        services: &mut Services,
        port: u16,
    ) -> Result<Listener> {
        let step = format!("listening on port {port}");
        if port == 0 {
            return Err(Error::invalid(format!(
                "{step}: choose one from 1 to 65535"
            )));
        }
        let listener =
            services
                .cm
                .listen(Owner::of::<Agent>(), rdma_cm::service_id(port), u64::MAX);
        let listener = Listener(listener.map_err(|error| refused(&step, &error))?);
        self.connections.listeners.insert(listener);
        Ok(listener)
    }

    pub(in crate::verbs) fn close_listener(&mut self, services: &mut Services, listener: Listener) {
        if self.connections.listeners.remove(&listener) {
            services.cm.unlisten(listener.0);
        }
    }

    pub(in crate::verbs) fn request(
        &mut self,
        services: &mut Services,
        handle: QueuePair,
        peer: SocketAddr,
        data: &[u8],
    ) -> Result<()> {
        let step = format!("connecting to {peer}");
        check_len(&step, data, rdma_cm::MAX_REQUEST_DATA)?;
        let qp = self.unconnected_qp(handle)?;
        let source = SocketAddr::new(qp.local.address, services.random.u16(SOURCE_PORTS));
        let data = rdma_cm::Header {
            source,
            destination: peer.ip(),
        }
        .encode(data);
        let (service, now) = (rdma_cm::service_id(peer.port()), services.now);
        let id = services.cm.connect(
            Owner::of::<Agent>(),
            peer.ip(),
            service,
            &offer(qp),
            &data,
            now,
        );
        let id = id.map_err(|error| refused(&step, &error))?;
        (qp.connectable, qp.connection) = (false, Some(id));
        self.connections.setups.insert(
            id,
            Setup {
                peer,
                qp: Some(handle),
                stage: Stage::Requested,
            },
        );
        self.step(services);
        Ok(())
    }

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
                stage: Stage::Offered(settings),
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
                connections.setups.insert(
                    id,
                    Setup {
                        peer,
                        qp: None,
                        stage: Stage::Offered(qp),
                    },
                );
                let request = Incoming {
                    id,
                    listener: Listener(listener),
                    peer,
                    data: data.to_vec(),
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
            EventKind::Established { id, .. } => self.connected(id, Vec::new()),
            EventKind::Closed { id, reason } => match connections.established.get(&id) {
                Some(&qp) => self.close_qp(services, qp),
                None => self.on_early_end(services, id, reason),
            },
            EventKind::LookupRequest { .. } | EventKind::LookupDone { .. } => {}
        }
    }

    fn on_early_end(&mut self, services: &mut Services, id: ConnectionId, reason: CloseReason) {
        let Some(Setup { peer, qp, stage }) = self.connections.setups.get(&id) else {
            return;
        };
        let (kind, remedy) = match reason {
            // The RTU was lost, and the peer has been and gone. Its messages have arrived.
            CloseReason::Disconnected { .. } if let (Some(qp), Stage::Accepted) = (*qp, stage) => {
                self.connected(id, Vec::new());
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
            CloseReason::Stale
            | CloseReason::Rejected {
                reason: RejectReason::STALE_CONNECTION,
                ..
            } => (
                ErrorKind::Connection,
                ". That one is now closed, so try again",
            ),
            _ => (ErrorKind::Connection, ""),
        };
        let error = Error::new(kind, format!("connecting to {peer}: {reason}{remedy}"));
        let data = match reason {
            CloseReason::Rejected { private_data, .. } => private_data,
            _ => Vec::new(),
        };
        self.fail(services, id, error, data);
    }

    /// Takes each connection that waits for its path as far as it can go.
    pub(super) fn advance_connections(&mut self, services: &mut Services) {
        let setups = self.connections.setups.iter();
        let waiting =
            setups.filter(|(_, setup)| !matches!(setup.stage, Stage::Offered(_) | Stage::Accepted));
        for (id, peer) in waiting
            .map(|(id, setup)| (*id, setup.peer))
            .collect::<Vec<_>>()
        {
            let outcome = match services.path(peer.ip()) {
                PathState::Pending => Ok(()),
                PathState::Ready(path) => self.answer(services, id, path),
                PathState::Failed(error) => Err(error.into()),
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
                services
                    .cm
                    .confirm(id, &[])
                    .map(|()| self.connected(id, data))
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

    fn connected(&mut self, id: ConnectionId, data: Vec<u8>) {
        if let Some(Setup { qp: Some(qp), .. }) = self.connections.setups.remove(&id) {
            self.connections.established.insert(id, qp);
            self.backlog.push_back(Notice::Connected(qp, data));
        }
    }

    fn fail(&mut self, services: &mut Services, id: ConnectionId, error: Error, data: Vec<u8>) {
        match self.connections.setups.get(&id).and_then(|setup| setup.qp) {
            Some(qp) => self
                .backlog
                .push_back(Notice::ConnectFailed(qp, error, data)),
            // Or requests would pile up for a core that does not poll.
            None => self
                .backlog
                .retain(|notice| !matches!(notice, Notice::Incoming(request) if request.id == id)),
        }
        self.connections.close(services, id);
    }
}

fn offer(Qp { options, local, .. }: &Qp) -> cm::Endpoint {
    cm::Endpoint {
        qpn: local.qpn,
        srq: options.shares_receives(),
        responder_resources: options.read_depth,
        initiator_depth: options.read_depth,
        rnr_retry_count: options.rnr_retries,
        retry_count: options.retries,
        ack_timeout: options.ack_timeout,
        max_mtu: Mtu::at_most(local.mtu.into()).unwrap_or(Mtu::B256),
    }
}

fn check_len(step: &str, data: &[u8], limit: usize) -> Result<()> {
    match data.len() {
        len if len > limit => Err(refused(step, &cm::Error::PrivateDataTooLong { len, limit })),
        _ => Ok(()),
    }
}

fn refused(step: &str, error: &cm::Error) -> Error {
    let kind = match error {
        cm::Error::Full { .. } => ErrorKind::Exhausted,
        cm::Error::ServiceInUse(_) | cm::Error::PrivateDataTooLong { .. } => {
            ErrorKind::InvalidInput
        }
        cm::Error::Ended | cm::Error::WrongState => ErrorKind::Connection,
    };
    Error::new(kind, format!("{step}: {error}"))
}
