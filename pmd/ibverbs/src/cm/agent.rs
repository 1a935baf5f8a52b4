//! What a device's control thread does for its ids.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};
use std::{mem, ptr};

use bnxt_diag::{ListenerResource, Listing};
use bnxt_fabric::{Client, ErrorKind, PathState, Services, Sleep};
use bnxt_ibcm::{
    CloseReason, ConnectionId, EventKind, ListenerId, LookupAnswer, LookupError, LookupId,
    LookupStatus, LookupToken, Owner, QpSettings, RejectReason, rdma_cm,
};

use super::abi::*;
use super::address::is_localhost;
use super::channel::Event;
use super::device::Hca;
use super::id::{Id, Request, Stage, State};
use crate::call::{Result, ensure};
use crate::object::Object;

const OWNER: Owner = Owner::of::<Agent>();
/// Linux's default limit. Further requests are refused.
const MAX_BACKLOG: usize = 1024;
/// No kernel says goodbye for a peer that was killed, so its silence has to.
const KEEPALIVE: Duration = Duration::from_secs(10);
/// From RDMA_CM_EVENT_DISCONNECTED to RDMA_CM_EVENT_TIMEWAIT_EXIT.
const TIMEWAIT: Duration = Duration::from_secs(2);
/// A restarted program uses the same QP numbers again, which its peer takes for stale at first. The
/// pause before the next REQ doubles each time, to 5 s in all.
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const MAX_REPEATS: u32 = 8;

struct Listener {
    id: Arc<Id>,
    hca: Arc<Hca>,
    port: u16,
    _listing: Option<Listing>,
}

impl Listener {
    fn service(&self) -> u64 {
        self.id.service_id(self.port)
    }

    fn advertise(&self, listens: bool) {
        if let Some(seat) = &self.hca.nic.seat {
            seat.advertise(self.service() as u32, listens);
        }
    }
}

/// The ids of one device, by what the connection manager calls them.
#[derive(Default)]
pub(crate) struct Agent {
    /// All of them, by address.
    ids: BTreeMap<usize, Arc<Id>>,
    listeners: BTreeMap<ListenerId, Listener>,
    connections: BTreeMap<ConnectionId, Arc<Id>>,
    lookups: BTreeMap<LookupId, Arc<Id>>,
    /// Peers' lookups, so that a repeat makes no second id.
    asked: Vec<(LookupToken, Arc<Id>)>,
    /// An id's stage says what it waits for, and this until when.
    waiting: Vec<(Instant, Arc<Id>)>,
    is_lost: bool,
}

impl Agent {
    /// From now on, `id` hears of the device's loss.
    pub(super) fn admit(&mut self, id: &Arc<Id>) -> Result<()> {
        ensure!(!self.is_lost, ENODEV, "the device has been lost");
        self.ids.insert(id.raw().addr(), Arc::clone(id));
        Ok(())
    }

    /// Ends all that `id` does here, and tells its peer.
    pub(super) fn forget(&mut self, services: &mut Services, id: &Id) {
        let is_it = |other: &Arc<Id>| ptr::eq(&**other, id);
        let Services { cm, now, .. } = services;
        self.ids.remove(&id.raw().addr());
        self.waiting.retain(|(_, other)| !is_it(other));
        for (key, listener) in self.listeners.extract_if(.., |_, it| is_it(&it.id)) {
            listener.advertise(false);
            cm.unlisten(key);
        }
        for (connection, _) in self.connections.extract_if(.., |_, other| is_it(other)) {
            cm.close(connection, *now);
        }
        for (lookup, _) in self.lookups.extract_if(.., |_, other| is_it(other)) {
            cm.cancel_lookup(lookup);
        }
        for (token, _) in self.asked.extract_if(.., |(_, other)| is_it(other)) {
            if let Stage::Asked(_) = id.state().stage {
                cm.refuse_lookup(token, LookupStatus::REJECTED);
            }
        }
    }

    pub(super) fn wait(&mut self, id: &Arc<Id>, until: Instant) {
        self.waiting.push((until, Arc::clone(id)));
    }

    pub(super) fn listen(
        &mut self,
        services: &mut Services,
        id: &Arc<Id>,
        hca: &Arc<Hca>,
        port: u16,
    ) -> Result<()> {
        self.admit(id)?;
        let key = services.cm.listen(OWNER, id.service_id(port), u64::MAX)?;
        let resource = ListenerResource { port, core: None };
        let listener = Listener {
            id: Arc::clone(id),
            hca: Arc::clone(hca),
            port,
            _listing: (!id.is_datagram()).then(|| services.hub.inventory.list_listener(resource)),
        };
        listener.advertise(true);
        self.listeners.insert(key, listener);
        Ok(())
    }

    pub(super) fn listens_for(&self, service: u64) -> bool {
        self.listeners.values().any(|it| it.service() == service)
    }

    pub(super) fn request(
        &mut self,
        services: &mut Services,
        id: &Arc<Id>,
        peer: SocketAddr,
        request: &Request,
    ) -> Result<()> {
        let connection = services.cm.connect(
            OWNER,
            peer.ip(),
            id.service_id(peer.port()),
            &request.endpoint,
            &request.private_data,
            services.now,
        )?;
        self.connections.insert(connection, Arc::clone(id));
        Ok(())
    }

    pub(super) fn look_up(
        &mut self,
        services: &mut Services,
        id: &Arc<Id>,
        peer: SocketAddr,
        data: &[u8],
    ) -> Result<()> {
        let service = id.service_id(peer.port());
        let lookup = (services.cm).lookup(OWNER, peer.ip(), service, data, services.now)?;
        self.lookups.insert(lookup, Arc::clone(id));
        Ok(())
    }

    pub(super) fn establish(
        &mut self,
        services: &mut Services,
        state: &mut State,
        connection: ConnectionId,
    ) {
        state.stage = Stage::Established(connection);
        services.cm.keep_alive(connection, KEEPALIVE, services.now);
    }

    pub(super) fn close(&mut self, services: &mut Services, connection: ConnectionId) {
        self.connections.remove(&connection);
        services.cm.close(connection, services.now);
    }

    /// Posts `event`, which says that the connection is over.
    pub(super) fn disconnected(&mut self, services: &Services, state: &mut State, event: Event) {
        self.wait(&event.id, services.now + TIMEWAIT);
        state.stage = Stage::Ended;
        state.post(event);
    }

    /// Makes the id of a peer's request, and tells the listener. None if it is to be refused.
    fn offer(
        &mut self,
        listener: ListenerId,
        peer: IpAddr,
        stage: Stage,
        agreed: Option<QpSettings>,
        private_data: &[u8],
    ) -> Option<Arc<Id>> {
        let Listener {
            id: listener,
            hca,
            port,
            ..
        } = self.listeners.get(&listener)?;
        let (header, data) = rdma_cm::Header::parse(private_data)?;
        let its_state = listener.state();
        let is_this_host = peer == hca.ip() || hca.nic.seat.is_some();
        if is_localhost(its_state.local?.ip()) && !is_this_host
            || listener.backlog.load(Ordering::Relaxed) >= MAX_BACKLOG
        {
            return None;
        }
        let channel = Arc::clone(&its_state.channel);
        let id = Id::new(channel, listener.space, ptr::null_mut());
        let mut state = id.state();
        (state.stage, state.agreed, state.options) = (stage, agreed, its_state.options);
        state.devices.push(Arc::clone(hca));
        state.local = Some(SocketAddr::new(hca.ip(), *port));
        state.peer = Some(SocketAddr::new(peer, header.source.port()));
        id.publish(&state);
        listener.backlog.fetch_add(1, Ordering::Relaxed);
        let event = Event::new(&id, RDMA_CM_EVENT_CONNECT_REQUEST)
            .for_listener(listener)
            .with_param(agreed.map(connection_param).unwrap_or_default());
        state.post(event.with_data(data.to_vec()));
        drop(state);
        self.ids.insert(id.raw().addr(), Arc::clone(&id));
        Some(id)
    }

    fn on_lookup(
        &mut self,
        services: &mut Services,
        peer: IpAddr,
        token: LookupToken,
        listener: ListenerId,
        data: &[u8],
    ) {
        if let Some((_, id)) = self.asked.iter().find(|(known, _)| *known == token) {
            // Its length was checked when the program gave it.
            let _ = answer_lookup(services, token, &id.state().stage);
            return;
        }
        let is_for_datagrams =
            (self.listeners.get(&listener)).is_some_and(|it| it.id.is_datagram());
        let id =
            is_for_datagrams.then(|| self.offer(listener, peer, Stage::Asked(token), None, data));
        match id.flatten() {
            Some(id) => self.asked.push((token, id)),
            None => services.cm.refuse_lookup(token, LookupStatus::UNSUPPORTED),
        }
    }

    fn on_closed(&mut self, services: &mut Services, id: &Arc<Id>, reason: CloseReason) {
        let state = &mut *id.state();
        let is_stale = matches!(
            reason,
            CloseReason::Stale
                | CloseReason::Rejected {
                    reason: RejectReason::STALE_CONNECTION,
                    ..
                }
        );
        let peer = peer_text(state);
        let failed = |event, status, remedy: &str| {
            let why = format_args!("the connection with {peer}: {reason}{remedy}");
            Event::failed(id, event, status, why)
        };
        let event = match (&mut state.stage, &reason) {
            (Stage::Connecting(request), _) if is_stale && request.repeats < MAX_REPEATS => {
                self.wait(id, services.now + FIRST_PAUSE * (1 << request.repeats));
                request.repeats += 1;
                return;
            }
            (stage, CloseReason::Disconnected { .. }) => {
                if let Stage::Accepted(_) = stage {
                    // The RTU was lost, and the peer has been and gone. Its messages have arrived.
                    state.post(Event::new(id, RDMA_CM_EVENT_ESTABLISHED));
                }
                let event = Event::new(id, RDMA_CM_EVENT_DISCONNECTED);
                return self.disconnected(services, state, event);
            }
            (Stage::Established(_), _) => {
                let event = failed(RDMA_CM_EVENT_DISCONNECTED, 0, "");
                return self.disconnected(services, state, event);
            }
            (
                _,
                CloseReason::Rejected {
                    reason,
                    private_data,
                },
            ) => {
                let remedy = match *reason {
                    RejectReason::INVALID_SERVICE_ID => {
                        ". Check the port, and start the server first"
                    }
                    _ => "",
                };
                failed(RDMA_CM_EVENT_REJECTED, reason.0.into(), remedy)
                    .with_data(private_data.clone())
            }
            (_, CloseReason::Stale) => {
                let status = RejectReason::STALE_CONNECTION.0.into();
                failed(RDMA_CM_EVENT_REJECTED, status, ". Try again later")
            }
            (_, CloseReason::Unanswered) => {
                failed(RDMA_CM_EVENT_CONNECT_ERROR, -libc::ETIMEDOUT, "")
            }
            _ => failed(
                RDMA_CM_EVENT_UNREACHABLE,
                -libc::ETIMEDOUT,
                ". Check that RoCEv2 (UDP 4791) gets through",
            ),
        };
        state.stage = Stage::Ended;
        state.post(event);
    }

    /// Does what a waiting id is ready for. False if it still waits.
    fn wake(&mut self, services: &mut Services, id: &Arc<Id>, is_due: bool) -> bool {
        let mut state = id.state();
        let Some(peer) = state.peer else { return true };
        let unresolved = |errno: i32, why: &str| {
            let event = Event::failed(id, RDMA_CM_EVENT_ADDR_ERROR, -errno, why);
            (Stage::Bound, event)
        };
        let (stage, event) = match &state.stage {
            Stage::Resolving => match services.path(peer.ip()) {
                PathState::Ready(_) => (
                    Stage::AddressResolved,
                    Event::new(id, RDMA_CM_EVENT_ADDR_RESOLVED),
                ),
                PathState::Failed(error) if error.kind != ErrorKind::TimedOut => {
                    unresolved(libc::ENETUNREACH, &error.message)
                }
                // A silent neighbour is still being asked.
                _ if !is_due => return false,
                _ => unresolved(
                    libc::ETIMEDOUT,
                    &format!(
                        "the next hop to {peer} did not answer; check the address and the link"
                    ),
                ),
            },
            _ if !is_due => return false,
            Stage::Connecting(request) => match self.request(services, id, peer, request) {
                Ok(()) => return true,
                Err(failure) => {
                    let status = -failure.report("rdma_connect");
                    let why = "the request cannot be made again";
                    let event = Event::failed(id, RDMA_CM_EVENT_CONNECT_ERROR, status, why);
                    (Stage::Ended, event)
                }
            },
            _ => (Stage::Ended, Event::new(id, RDMA_CM_EVENT_TIMEWAIT_EXIT)),
        };
        state.stage = stage;
        state.post(event);
        true
    }

    /// Ends every id's work here, and returns the ids.
    fn forget_all(&mut self, services: &mut Services) -> Vec<Arc<Id>> {
        let ids: Vec<_> = self.ids.values().cloned().collect();
        ids.iter().for_each(|id| self.forget(services, id));
        ids
    }

    fn lose_device(&mut self, services: &mut Services) {
        self.is_lost = true;
        for id in self.forget_all(services) {
            let mut state = id.state();
            // A listener on several devices goes on with the others.
            let own = services.gid.address();
            if state.devices.len() > 1 {
                state.devices.retain(|hca| hca.ip() != own);
            } else {
                state.stage = Stage::Ended;
                state.post(Event::new(&id, RDMA_CM_EVENT_DEVICE_REMOVAL));
            }
        }
    }
}

/// Sends the program's answer to a lookup, if it has given one.
pub(super) fn answer_lookup(
    services: &mut Services,
    token: LookupToken,
    stage: &Stage,
) -> Result<()> {
    match stage {
        Stage::Answered(Ok(answer)) => Ok(services.cm.answer_lookup(token, answer)?),
        Stage::Answered(Err(data)) => Ok(services.cm.reject_lookup(token, data)?),
        _ => Ok(()),
    }
}

fn peer_text(state: &State) -> String {
    state.peer.map(|peer| peer.to_string()).unwrap_or_default()
}

fn connection_param(agreed: QpSettings) -> event_param {
    let mut param = event_param::default();
    param.conn = rdma_conn_param {
        responder_resources: agreed.responder_resources,
        initiator_depth: agreed.initiator_depth,
        retry_count: agreed.retry_count,
        rnr_retry_count: agreed.rnr_retry_count,
        srq: agreed.peer_has_srq.into(),
        qp_num: agreed.dest_qpn,
        ..Default::default()
    };
    param
}

fn on_lookup_done(id: &Arc<Id>, result: std::result::Result<LookupAnswer, LookupError>) {
    let mut state = id.state();
    let peer = peer_text(&state);
    let event = match result {
        Ok(answer) => {
            let ud = rdma_ud_param {
                ah_attr: state.ah_attr(),
                qp_num: answer.qpn,
                qkey: answer.qkey,
                ..Default::default()
            };
            Event::new(id, RDMA_CM_EVENT_ESTABLISHED)
                .with_param(event_param { ud })
                .with_data(answer.private_data)
        }
        Err(error) => {
            let why = format!("looking up {peer}: {error}");
            let failed = |status| Event::failed(id, RDMA_CM_EVENT_UNREACHABLE, status, why);
            match error {
                LookupError::Refused(status, data) => failed(status.0.into()).with_data(data),
                LookupError::TimedOut => failed(-libc::ETIMEDOUT),
            }
        }
    };
    state.stage = Stage::Ended;
    state.post(event);
}

impl Client for Agent {
    fn on_device_event(&mut self, services: &mut Services, event: &bnxt_driver::Event) {
        if let bnxt_driver::Event::Failed(_) = event {
            self.lose_device(services);
        }
    }

    fn on_cm_event(&mut self, services: &mut Services, event: bnxt_ibcm::Event) {
        let known = (event.kind.connection()).and_then(|it| self.connections.get(&it).cloned());
        match (event.kind, known) {
            (
                EventKind::Request {
                    id: connection,
                    listener,
                    qp,
                    private_data,
                    ..
                },
                _,
            ) => {
                let stage = Stage::Requested(connection);
                let is_for_connections =
                    (self.listeners.get(&listener)).is_some_and(|it| !it.id.is_datagram());
                let id = is_for_connections
                    .then(|| self.offer(listener, event.peer, stage, Some(qp), &private_data));
                match id.flatten() {
                    Some(id) => drop(self.connections.insert(connection, id)),
                    None => services.cm.close(connection, services.now),
                }
            }
            (
                EventKind::Reply {
                    id: connection,
                    qp,
                    private_data,
                },
                Some(id),
            ) => {
                let mut state = id.state();
                (state.stage, state.agreed) = (Stage::Responded(connection), Some(qp));
                let event = Event::new(&id, RDMA_CM_EVENT_CONNECT_RESPONSE);
                state.post(
                    event
                        .with_param(connection_param(qp))
                        .with_data(private_data),
                );
            }
            (EventKind::Established { id: connection, .. }, Some(id)) => {
                let mut state = id.state();
                self.establish(services, &mut state, connection);
                state.post(Event::new(&id, RDMA_CM_EVENT_ESTABLISHED));
            }
            (
                EventKind::Closed {
                    id: connection,
                    reason,
                },
                Some(id),
            ) => {
                self.connections.remove(&connection);
                self.on_closed(services, &id, reason);
            }
            (
                EventKind::LookupRequest {
                    token,
                    listener,
                    private_data,
                    ..
                },
                _,
            ) => self.on_lookup(services, event.peer, token, listener, &private_data),
            (EventKind::LookupDone { id: lookup, result }, _) => {
                if let Some(id) = self.lookups.remove(&lookup) {
                    on_lookup_done(&id, result);
                }
            }
            (_, None) => {}
        }
    }

    fn step(&mut self, services: &mut Services) -> bnxt_fabric::Result<bool> {
        let mut waiting = mem::take(&mut self.waiting);
        let (before, now) = (waiting.len(), services.now);
        waiting.retain(|(until, id)| !self.wake(services, id, *until <= now));
        self.waiting = waiting;
        Ok(self.waiting.len() < before)
    }

    fn prepare_sleep(&mut self, _: &mut Services) -> Sleep {
        self.waiting.iter().map(|&(until, _)| until).min().into()
    }

    fn on_give_up(&mut self, services: &mut Services) {
        self.lose_device(services);
    }

    fn begin_close(&mut self, services: &mut Services) {
        self.forget_all(services);
    }
}
