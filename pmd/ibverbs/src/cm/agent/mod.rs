//! What a device's control thread does for its ids.

mod messages;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{mem, ptr};

use bnxt_diag::{ListenerResource, Listing};
use bnxt_fabric::{Client, ErrorKind, PathState, Services, Sleep};
use bnxt_ibcm::{ConnectionId, ListenerId, LookupId, LookupStatus, LookupToken, Owner, rdma_cm};

use super::abi::*;
use super::channel::Event;
use super::device::Hca;
use super::id::{Id, Request, Stage, State};
use crate::call::{Result, ensure};
use crate::object::Object;

const OWNER: Owner = Owner::of::<Agent>();
/// No kernel says goodbye for a peer that was killed, so its silence has to.
const KEEPALIVE: Duration = Duration::from_secs(10);
/// From RDMA_CM_EVENT_DISCONNECTED to RDMA_CM_EVENT_TIMEWAIT_EXIT.
const TIMEWAIT: Duration = Duration::from_secs(2);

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
    /// How many the control thread has taken.
    pub(super) turns: u64,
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

    /// Sends the id's REQ or SIDR_REQ.
    pub(super) fn request(
        &mut self,
        services: &mut Services,
        id: &Arc<Id>,
        state: &mut State,
        request: Request,
    ) -> Result<()> {
        let (Some(source), Some(mut peer)) = (state.local, state.peer) else {
            return state.stage.refuse("an address first");
        };
        let service = id.service_id(peer.port());
        // Only now, since a client may resolve its server before that listens.
        if state.is_to_localhost {
            let is_ours = self.listeners.values().any(|it| it.service() == service);
            let hca = state.hca()?;
            let seat = hca.nic.seat.as_ref().filter(|_| !is_ours);
            let other = seat.and_then(|seat| seat.listener(service as u32));
            peer.set_ip(other.unwrap_or(hca.ip()));
        }
        let (Services { cm, now, .. }, destination) = (services, peer.ip());
        let data = rdma_cm::Header {
            source,
            destination,
        }
        .encode(&request.private_data);
        if let Some(endpoint) = &request.endpoint {
            let connection = cm.connect(OWNER, destination, service, endpoint, &data, *now)?;
            self.connections.insert(connection, Arc::clone(id));
        } else {
            let lookup = cm.lookup(OWNER, destination, service, &data, *now)?;
            self.lookups.insert(lookup, Arc::clone(id));
        }
        (state.stage, state.peer) = (Stage::Connecting(request), Some(peer));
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

    /// Does what a waiting id is ready for. False if it still waits.
    fn wake(&mut self, services: &mut Services, id: &Arc<Id>, is_due: bool) -> bool {
        let mut state = id.state();
        let Some(peer) = state.peer else { return true };
        let unresolved = |errno: i32, why: &str| {
            let event = Event::failed(id, RDMA_CM_EVENT_ADDR_ERROR, -errno, why);
            (Stage::Bound, event)
        };
        let (stage, event) = match state.stage.clone() {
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
            Stage::Connecting(request) => match self.request(services, id, &mut state, request) {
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

impl Client for Agent {
    fn on_device_event(&mut self, services: &mut Services, event: &bnxt_driver::Event) {
        if let bnxt_driver::Event::Failed(_) = event {
            self.lose_device(services);
        }
    }

    fn on_cm_event(&mut self, services: &mut Services, event: bnxt_ibcm::Event) {
        self.hear(services, event);
    }

    fn step(&mut self, services: &mut Services) -> bnxt_fabric::Result<bool> {
        self.turns += 1;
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
