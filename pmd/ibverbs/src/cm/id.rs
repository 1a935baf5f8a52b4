//! An `rdma_cm_id`: its stages, its options, and its beginning and end.

use std::net::SocketAddr;
use std::process;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex, MutexGuard};

use bnxt_ibcm::{ConnectionId, Endpoint, LookupAnswer, LookupToken, Mtu, QpSettings, rdma_cm};
use libc::{c_int, c_void};

use super::abi::*;
use super::address::{gid, stored};
use super::channel::{Channel, Event};
use super::device::{self, Hca};
use super::ports::Port;
use crate::call::{self, Result, argument, ensure, fail, lock, output, within};
use crate::event_queue::Unacknowledged;
use crate::object::{Head, Object};
use crate::verbs::PORT;

const DEFAULT_PKEY: u16 = 0xffff;
const HOP_LIMIT: u8 = 64;
/// In a path record: the value beside it is exact, and no bound.
const EXACTLY: u8 = 2;
/// 4.096 µs × 2 to this power is half a second.
const ACK_TIMEOUT: u8 = 17;
const MAX_ACK_TIMEOUT: u8 = 31;

/// The program owns one reference, from `rdma_create_id` or from taking its request.
#[repr(C)]
pub(super) struct Id {
    /// Once the program has the id, only its own calls write this.
    head: Head<rdma_cm_id>,
    path: Head<ibv_sa_path_rec>,
    /// A passive endpoint's pattern for the QPs of its requests.
    pub qp_pattern: Head<Option<ibv_qp_init_attr>>,
    pub space: u32,
    process: u32,
    state: Mutex<State>,
    pub unacknowledged: Unacknowledged,
    /// A listener's requests that the program has not taken.
    pub backlog: AtomicUsize,
}

// SAFETY: `head` is first.
unsafe impl Object for Id {
    type Raw = rdma_cm_id;
}

pub(super) struct State {
    pub stage: Stage,
    pub channel: Arc<Channel>,
    /// Only a listener on a wildcard may have several.
    pub devices: Vec<Arc<Hca>>,
    pub port: Option<Port>,
    pub local: Option<SocketAddr>,
    pub peer: Option<SocketAddr>,
    /// The peer was given as 127.0.0.1 or the like, so connecting finds out who it is.
    pub is_to_localhost: bool,
    pub options: Options,
    /// From the peer's REQ or REP.
    pub agreed: Option<QpSettings>,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Options {
    pub tos: Option<u8>,
    pub ack_timeout: Option<u8>,
    pub reuses_address: bool,
    pub is_family_only: bool,
}

impl Options {
    pub(super) fn ack_timeout(&self) -> u8 {
        self.ack_timeout.unwrap_or(ACK_TIMEOUT)
    }
}

#[derive(Clone)]
pub(super) enum Stage {
    Idle,
    Bound,
    Listening,
    Resolving,
    AddressResolved,
    RouteResolved,
    /// Our REQ or SIDR_REQ is out, or is about to be sent again.
    Connecting(Request),
    /// The peer's REP waits for the program.
    Responded(ConnectionId),
    /// The peer's REQ does.
    Requested(ConnectionId),
    Accepted(ConnectionId),
    Established(ConnectionId),
    /// The peer's SIDR_REQ waits for the program.
    Asked(LookupToken),
    /// With what a repeat of that request gets: a QP, or a refusal's private data.
    Answered(std::result::Result<LookupAnswer, Vec<u8>>),
    Ended,
}

/// What it takes to send a REQ or a SIDR_REQ.
#[derive(Clone)]
pub(super) struct Request {
    /// None for a SIDR_REQ.
    pub endpoint: Option<Endpoint>,
    pub private_data: Vec<u8>,
    pub repeats: u32,
}

impl Stage {
    /// The failure of a call that `needs` another stage.
    pub(super) fn refuse<T>(&self, needs: &str) -> Result<T> {
        let is = match self {
            Self::Idle => "is new",
            Self::Bound => "is bound",
            Self::Listening => "is listening",
            Self::Resolving => "is resolving an address",
            Self::AddressResolved => "has resolved an address",
            Self::RouteResolved => "has resolved a route",
            Self::Connecting(_) => "is connecting",
            Self::Responded(_) => "has the peer's response",
            Self::Requested(_) | Self::Asked(_) => "is a peer's request",
            Self::Accepted(_) | Self::Answered(_) => "has been answered",
            Self::Established(_) => "is connected",
            Self::Ended => "has ended",
        };
        fail!(EINVAL, "the id {is}; this call needs {needs}")
    }
}

impl State {
    /// The device of an id that has one.
    pub(super) fn hca(&self) -> Result<Arc<Hca>> {
        match (&self.stage, self.devices.as_slice()) {
            (Stage::Listening, [hca]) if self.local.is_some_and(|it| it.ip() == hca.ip()) => {
                Ok(Arc::clone(hca))
            }
            (Stage::Listening, _) | (_, []) => fail!(
                EINVAL,
                "the id has no device; first resolve an address, or bind to a device's own"
            ),
            (_, [hca, ..]) => Ok(Arc::clone(hca)),
        }
    }

    pub(super) fn post(&self, event: Event) {
        self.channel.events.push(Box::new(event));
    }

    /// The address vector that leads to the peer.
    pub(super) fn ah_attr(&self) -> ibv_ah_attr {
        let asked = self.agreed.map(|agreed| agreed.traffic_class);
        ibv_ah_attr {
            grh: ibv_global_route {
                dgid: self.peer.map(|peer| gid(peer.ip())).unwrap_or_default(),
                hop_limit: HOP_LIMIT,
                traffic_class: self.options.tos.or(asked).unwrap_or(0),
                ..Default::default()
            },
            is_global: 1,
            port_num: PORT,
            ..Default::default()
        }
    }
}

impl Id {
    pub(super) fn new(channel: Arc<Channel>, space: u32, context: *mut c_void) -> Arc<Self> {
        let head = rdma_cm_id {
            channel: channel.raw(),
            context,
            ps: space,
            qp_type: qp_type(space),
            ..Default::default()
        };
        Arc::new(Self {
            head: Head::new(head),
            path: Head::new(Default::default()),
            qp_pattern: Head::new(None),
            space,
            process: process::id(),
            state: Mutex::new(State {
                stage: Stage::Idle,
                channel,
                devices: Vec::new(),
                port: None,
                local: None,
                peer: None,
                is_to_localhost: false,
                options: Options::default(),
                agreed: None,
            }),
            unacknowledged: Unacknowledged::default(),
            backlog: AtomicUsize::new(0),
        })
    }

    /// The argument `id`, if this process may use it.
    ///
    /// # Safety
    ///
    /// As for [`Object::shared`].
    pub(super) unsafe fn owned(raw: *mut rdma_cm_id) -> Result<Arc<Self>> {
        // SAFETY: the caller's promise.
        let id = unsafe { Self::shared("id", raw) }?;
        ensure!(
            !id.is_inherited(),
            EPERM,
            "the id was made before a fork; make it in the process that uses it"
        );
        Ok(id)
    }

    pub(super) fn is_inherited(&self) -> bool {
        self.process != process::id()
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    pub(super) fn hca(&self) -> Result<Arc<Hca>> {
        self.state().hca()
    }

    pub(super) fn is_datagram(&self) -> bool {
        self.space == RDMA_PS_UDP
    }

    pub(super) fn service_id(&self, port: u16) -> u64 {
        rdma_cm::service_id_in(self.space as u16, port)
    }

    /// Shows the program a device, under the lock of the state.
    pub(super) fn show_device(&self, _: &State, hca: &Hca) {
        let head = self.raw();
        // SAFETY: the program is in a call on this id, or does not have it yet.
        unsafe {
            if (*head).verbs != hca.context {
                ((*head).verbs, (*head).pd, (*head).port_num) = (hca.context, hca.pd, PORT);
            }
        }
    }

    /// Shows the program the addresses, and the device if there is one.
    pub(super) fn publish(&self, state: &State) {
        let (head, hca) = (self.raw(), state.hca());
        let grh = state.ah_attr().grh;
        let addr = rdma_addr {
            src_storage: stored(state.local),
            dst_storage: stored(state.peer),
            sgid: hca.as_ref().map(|hca| gid(hca.ip())).unwrap_or_default(),
            dgid: grh.dgid,
            pkey: DEFAULT_PKEY,
        };
        // SAFETY: the program is in a call on this id, or does not have it yet.
        unsafe {
            (*head).route.addr = addr;
            let Ok(hca) = hca else { return };
            self.show_device(state, &hca);
            if matches!(
                state.stage,
                Stage::Bound | Stage::Listening | Stage::Resolving
            ) {
                return;
            }
            let port_mtu = Mtu::at_most(hca.nic.info.path_mtu.into());
            let mtu = state.agreed.map(|agreed| agreed.mtu).or(port_mtu);
            self.path.get().write(ibv_sa_path_rec {
                dgid: addr.dgid,
                sgid: addr.sgid,
                hop_limit: grh.hop_limit,
                traffic_class: grh.traffic_class,
                reversible: 1,
                numb_path: 1,
                pkey: DEFAULT_PKEY,
                mtu_selector: EXACTLY,
                mtu: mtu.map_or(0, |mtu| mtu as u8),
                packet_life_time_selector: EXACTLY,
                // An acknowledgement has to travel both ways.
                packet_life_time: state.options.ack_timeout().saturating_sub(1),
                ..Default::default()
            });
            ((*head).route.path_rec, (*head).route.num_paths) = (self.path.get(), 1);
        }
    }

    /// Ends all that it does on its devices, and tells its peer.
    pub(super) fn leave_devices(&self) {
        let devices = self.state().devices.clone();
        for hca in devices {
            // It fails only once the exit has closed the device.
            let _ = hca.with(|agent, services| {
                agent.forget(services, self);
                Ok(())
            });
        }
        self.state().devices.clear();
    }

    /// Ends it, with the requests that the program has not taken from it.
    pub(super) fn close(&self) {
        self.leave_devices();
        let mut state = self.state();
        (state.stage, state.port) = (Stage::Ended, None);
        let unread = state.channel.take_events_of(self);
        drop(state);
        for request in unread.iter().filter(|event| event.listener.is_some()) {
            request.id.close();
        }
    }

    /// Closes it, and gives up the program's reference.
    ///
    /// # Safety
    ///
    /// The program must own that reference, and make no other call on the id.
    pub(super) unsafe fn destroy(self: Arc<Self>) {
        self.close();
        self.release_event();
        self.unacknowledged.wait_for_none("an rdma_cm id");
        // SAFETY: the caller's promise.
        unsafe { Arc::decrement_strong_count(Arc::as_ptr(&self)) };
    }
}

pub(super) fn qp_type(space: u32) -> u32 {
    match space {
        RDMA_PS_UDP => IBV_QPT_UD,
        _ => IBV_QPT_RC,
    }
}

/// A new id, with the program's reference counted. Without a channel it is synchronous.
pub(super) fn create(
    channel: Option<Arc<Channel>>,
    space: u32,
    context: *mut c_void,
) -> Result<Arc<Id>> {
    device::check_any()?;
    ensure!(
        matches!(space, RDMA_PS_TCP | RDMA_PS_UDP),
        EOPNOTSUPP,
        "the port space is {space:#x}; use RDMA_PS_TCP or RDMA_PS_UDP"
    );
    let id = Id::new(channel.map_or_else(Channel::private, Ok)?, space, context);
    std::mem::forget(Arc::clone(&id));
    Ok(id)
}

pub(super) unsafe extern "C" fn rdma_create_id(
    channel: *mut rdma_event_channel,
    id: *mut *mut rdma_cm_id,
    context: *mut c_void,
    space: u32,
) -> c_int {
    // SAFETY: the call's contract.
    call::minus_one("rdma_create_id", || unsafe {
        ensure!(!id.is_null(), EINVAL, "id is NULL");
        output(
            "id",
            id,
            create(Channel::owned(channel)?, space, context)?.raw(),
        )
    })
}

pub(super) unsafe extern "C" fn rdma_destroy_id(id: *mut rdma_cm_id) -> c_int {
    // SAFETY: the call's contract.
    call::minus_one("rdma_destroy_id", || unsafe {
        let id = Id::shared("id", id)?;
        if !id.is_inherited() {
            id.destroy();
        }
        Ok(())
    })
}

/// An option's value, which is a `T`.
///
/// # Safety
///
/// `value` must be null, or have `len` bytes.
unsafe fn option<T: Copy>(value: *const c_void, len: usize) -> Result<T> {
    let size = size_of::<T>();
    ensure!(len == size, EINVAL, "optlen is {len}; use {size}");
    // SAFETY: the caller's promise, and `T` is a number.
    unsafe {
        argument("optval", value.cast::<u8>())?;
        Ok(value.cast::<T>().read_unaligned())
    }
}

pub(super) unsafe extern "C" fn rdma_set_option(
    id: *mut rdma_cm_id,
    level: c_int,
    name: c_int,
    value: *const c_void,
    len: usize,
) -> c_int {
    // SAFETY: the call's contract.
    call::minus_one("rdma_set_option", || unsafe {
        let id = Id::owned(id)?;
        let State { stage, options, .. } = &mut *id.state();
        match (level, name) {
            (RDMA_OPTION_ID, RDMA_OPTION_ID_TOS) => options.tos = Some(option(value, len)?),
            (RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT) => {
                ensure!(!id.is_datagram(), EINVAL, "datagrams have no ACK timeout");
                let timeout = within("the ACK timeout", option(value, len)?, 0..=MAX_ACK_TIMEOUT)?;
                options.ack_timeout = Some(timeout);
            }
            (RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR) => {
                options.reuses_address = option::<c_int>(value, len)? != 0;
            }
            (RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY) => {
                if !matches!(stage, Stage::Idle | Stage::Bound) {
                    return stage.refuse("a new or bound id");
                }
                options.is_family_only = option::<c_int>(value, len)? != 0;
            }
            _ => {
                return fail!(
                    ENOSYS,
                    "level {level} has no option {name} here; use those of RDMA_OPTION_ID"
                );
            }
        }
        Ok(())
    })
}

/// In network order, and 0 for none.
///
/// # Safety
///
/// As for [`Object::shared`].
unsafe fn port(call: &str, id: *mut rdma_cm_id, end: fn(&State) -> Option<SocketAddr>) -> u16 {
    call::or(call, 0, || {
        // SAFETY: the caller's promise.
        let id = unsafe { Id::owned(id) }?;
        Ok(end(&id.state()).map_or(0, |address| address.port().to_be()))
    })
}

pub(super) unsafe extern "C" fn rdma_get_src_port(id: *mut rdma_cm_id) -> u16 {
    // SAFETY: the call's contract.
    unsafe { port("rdma_get_src_port", id, |state| state.local) }
}

pub(super) unsafe extern "C" fn rdma_get_dst_port(id: *mut rdma_cm_id) -> u16 {
    // SAFETY: the call's contract.
    unsafe { port("rdma_get_dst_port", id, |state| state.peer) }
}
