//! What peers' messages, and their silence, mean for ids.

use std::net::{IpAddr, SocketAddr};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use bnxt_fabric::Services;
use bnxt_ibcm::{
    CloseReason, EventKind, ListenerId, LookupAnswer, LookupError, LookupStatus, LookupToken,
    QpSettings, RejectReason, rdma_cm,
};

use super::{Agent, Listener, answer_lookup};
use crate::cm::abi::*;
use crate::cm::address::is_localhost;
use crate::cm::channel::Event;
use crate::cm::id::{Id, Stage, State};
use crate::object::Object;

/// Linux's default limit. Further requests are refused.
const MAX_BACKLOG: usize = 1024;
/// The pause before a refused request is made again. It doubles each time.
const FIRST_PAUSE: Duration = Duration::from_millis(20);
/// 5 s in all. A restarted program uses the same QP numbers again, which its peer takes for stale
/// at first.
const STALE_REPEATS: u32 = 8;
/// 1.3 s in all. perftest and qperf tell their client to go ahead before they listen, and on one
/// machine the client may well run first.
const EARLY_REPEATS: u32 = 6;

impl Agent {
    pub(super) fn hear(&mut self, services: &mut Services, event: bnxt_ibcm::Event) {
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
                    self.on_lookup_done(services, &id, result);
                }
            }
            (_, None) => {}
        }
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
        let repeats = match reason {
            CloseReason::Stale => STALE_REPEATS,
            CloseReason::Rejected { reason, .. } => match reason {
                RejectReason::STALE_CONNECTION => STALE_REPEATS,
                RejectReason::INVALID_SERVICE_ID if state.is_to_localhost => EARLY_REPEATS,
                _ => 0,
            },
            _ => 0,
        };
        if self.repeat(services, id, state, repeats) {
            return;
        }
        let peer = peer_text(state);
        let failed = |event, status, remedy: &str| {
            let why = format_args!("the connection with {peer}: {reason}{remedy}");
            Event::failed(id, event, status, why)
        };
        let event = match (&state.stage, &reason) {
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

    fn on_lookup_done(
        &mut self,
        services: &Services,
        id: &Arc<Id>,
        result: std::result::Result<LookupAnswer, LookupError>,
    ) {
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
            Err(LookupError::Refused(LookupStatus::UNSUPPORTED, _))
                if state.is_to_localhost
                    && self.repeat(services, id, &mut state, EARLY_REPEATS) =>
            {
                return;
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

    /// Has the id's request made again soon, unless it has been repeated `limit` times.
    fn repeat(&mut self, services: &Services, id: &Arc<Id>, state: &mut State, limit: u32) -> bool {
        match &mut state.stage {
            Stage::Connecting(request) if request.repeats < limit => {
                self.wait(id, services.now + FIRST_PAUSE * (1 << request.repeats));
                request.repeats += 1;
                true
            }
            _ => false,
        }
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
