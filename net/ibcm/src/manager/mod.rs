//! The state of one host: its tables, and the way in and out for datagrams, events and time.

mod active;
mod closing;
mod connection;
mod keepalive;
pub mod limits;
mod lookup;
mod outbox;
mod passive;
mod timewait;

use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;
use std::time::Instant;

use crate::mad::{Mad, MadBytes, Message};
use crate::{Config, ConnectionId, Event, EventKind, ListenerId, LookupId, Owner};
use connection::Connection;
use keepalive::Watches;
use outbox::{Outbox, Repeat};
use timewait::Timewait;

/// Why a call was refused. Nothing has changed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// A table is full.
    #[error("the limit of {limit} {what} is reached; close some first")]
    #[allow(missing_docs)]
    Full { what: &'static str, limit: usize },
    /// Another listener covers this service id.
    #[error("service id {0:#018x} already has a listener; choose another")]
    ServiceInUse(u64),
    /// The message has no room for the private data.
    #[error("{len} bytes of private data do not fit; this message holds {limit}")]
    #[allow(missing_docs)]
    PrivateDataTooLong { len: usize, limit: usize },
    /// The connection has ended. Its `Closed` event may still be waiting.
    #[error("the connection has ended")]
    Ended,
    /// The connection is not waiting for this call.
    #[error("the connection is not waiting for that answer")]
    WrongState,
}

/// Totals since the manager was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// Datagrams given to the manager.
    pub received: u64,
    /// Datagrams queued for sending, repeats included.
    pub sent: u64,
    /// Messages repeated for want of an answer.
    pub repeated: u64,
    /// REJs sent.
    pub rejects_sent: u64,
    /// Received: not a message that we understand.
    pub malformed: u64,
    /// Received: a copy of an earlier message.
    pub duplicates: u64,
    /// Received: for no connection of its sender's, or out of turn.
    pub unexpected: u64,
    /// Requests dropped because too many were waiting.
    pub overloaded: u64,
    /// Datagrams dropped because too many were waiting to be sent.
    pub unsent: u64,
}

#[derive(Debug)]
struct Listener {
    owner: Owner,
    service_id: u64,
    mask: u64,
}

/// Connection management for one host.
#[derive(Debug)]
pub struct Manager {
    config: Config,
    random: fastrand::Rng,
    last_id: u32,
    listeners: BTreeMap<ListenerId, Listener>,
    connections: BTreeMap<ConnectionId, Connection>,
    /// Connections by peer and the peer's communication id.
    by_remote_id: BTreeMap<(IpAddr, u32), ConnectionId>,
    /// Connections by peer and the peer's QPN.
    by_remote_qpn: BTreeMap<(IpAddr, u32), ConnectionId>,
    /// The peers of requests that are not yet established.
    half_open: BTreeMap<ConnectionId, IpAddr>,
    disconnects: BTreeMap<ConnectionId, Repeat>,
    timewait: Timewait,
    watches: Watches,
    lookups: BTreeMap<LookupId, (Owner, Repeat)>,
    events: VecDeque<Event>,
    out: Outbox,
}

impl Manager {
    /// A manager with no listeners.
    pub fn new(config: Config) -> Self {
        let mut random = fastrand::Rng::with_seed(config.seed);
        Self {
            config,
            last_id: random.u32(..),
            random,
            listeners: BTreeMap::new(),
            connections: BTreeMap::new(),
            by_remote_id: BTreeMap::new(),
            by_remote_qpn: BTreeMap::new(),
            half_open: BTreeMap::new(),
            disconnects: BTreeMap::new(),
            timewait: Timewait::default(),
            watches: Watches::default(),
            lookups: BTreeMap::new(),
            events: VecDeque::new(),
            out: Outbox::default(),
        }
    }

    /// Takes requests and lookups for the service ids that equal `service_id` in the bits of `mask`.
    pub fn listen(
        &mut self,
        owner: Owner,
        service_id: u64,
        mask: u64,
    ) -> Result<ListenerId, Error> {
        let overlaps = |other: &Listener| (other.service_id ^ service_id) & other.mask & mask == 0;
        if self.listeners.values().any(overlaps) {
            return Err(Error::ServiceInUse(service_id));
        }
        check_room("listeners", self.listeners.len(), limits::MAX_LISTENERS)?;
        let id = ListenerId(self.new_id());
        self.listeners.insert(
            id,
            Listener {
                owner,
                service_id,
                mask,
            },
        );
        Ok(id)
    }

    /// Stops listening. Requests that have already arrived must still be answered.
    pub fn unlisten(&mut self, listener: ListenerId) {
        self.listeners.remove(&listener);
    }

    /// Handles the payload of a datagram that QP1 received from `peer`.
    pub fn receive(&mut self, peer: IpAddr, bytes: &[u8], now: Instant) {
        self.out.counters.received += 1;
        let Ok(Mad {
            transaction,
            message,
            ..
        }) = Mad::parse(bytes)
        else {
            self.out.counters.malformed += 1;
            return;
        };
        let expected = match message {
            Message::Req(req) => {
                self.on_req(peer, transaction, &req, now);
                Some(())
            }
            Message::SidrReq(req) => {
                self.on_sidr_req(peer, transaction, &req);
                Some(())
            }
            Message::Mra(mra) => self.on_mra(peer, &mra),
            Message::Rej(rej) => self.on_rej(peer, &rej, now),
            Message::Rep(rep) => self.on_rep(peer, transaction, &rep, now),
            Message::Rtu(rtu) => self.on_rtu(peer, &rtu),
            Message::Dreq(dreq) => self.on_dreq(peer, transaction, &dreq, now),
            Message::Drep(drep) => self.on_drep(peer, &drep),
            Message::SidrRep(rep) => self
                .on_sidr_rep(peer, &rep)
                .or_else(|| self.on_probe_answer(peer, &rep, now)),
        };
        self.out.counters.unexpected += u64::from(expected.is_none());
    }

    /// Repeats and gives up whatever is due. Cheap when nothing is.
    pub fn tick(&mut self, now: Instant) {
        self.timewait.expire(now);
        self.tick_watches(now);
        if self.out.take_alarm(now) {
            self.tick_connections(now);
            self.tick_lookups(now);
            self.disconnects
                .retain(|_, dreq| dreq.tick(&mut self.out, now));
        }
    }

    /// A time before which [`Self::tick`] will send and report nothing.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.out
            .alarm()
            .into_iter()
            .chain(self.watches.next_due())
            .min()
    }

    /// The next datagram to send to a peer's QP1. One that cannot be sent may be dropped.
    pub fn poll_transmit(&mut self) -> Option<(IpAddr, MadBytes)> {
        self.out.pop()
    }

    /// The next event.
    pub fn poll_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    /// Totals since the start.
    pub fn counters(&self) -> Counters {
        self.out.counters
    }

    /// How many connections there are, in any state.
    pub fn connection_count(&self) -> usize {
        self.connections.len()
    }

    /// Whether a DREQ still waits for its answer, which an orderly exit gives a moment to arrive.
    pub fn is_disconnecting(&self) -> bool {
        !self.disconnects.is_empty()
    }

    fn emit(&mut self, owner: Owner, peer: IpAddr, kind: EventKind) {
        self.events.push_back(Event { owner, peer, kind });
    }

    fn find_listener(&self, service_id: u64) -> Option<(ListenerId, Owner)> {
        self.listeners
            .iter()
            .find(|(_, listener)| (listener.service_id ^ service_id) & listener.mask == 0)
            .map(|(id, listener)| (*id, listener.owner))
    }

    /// An id that nothing has. Zero means "not known yet" on the wire.
    fn new_id(&mut self) -> u32 {
        loop {
            self.last_id = self.last_id.wrapping_add(1);
            let id = self.last_id;
            let taken = self.connections.contains_key(&ConnectionId(id))
                || self.disconnects.contains_key(&ConnectionId(id))
                || self.lookups.contains_key(&LookupId(id))
                || self.listeners.contains_key(&ListenerId(id));
            if id != 0 && !taken {
                return id;
            }
        }
    }

    fn new_psn(&mut self) -> u32 {
        self.random.u32(..1 << 24)
    }

    /// Sends `mad` now, and again as the configuration says.
    fn send_repeatedly(&mut self, peer: IpAddr, mad: Mad, now: Instant) -> Repeat {
        let Config {
            response_timeout,
            max_retries,
            ..
        } = self.config;
        Repeat::start(&mut self.out, peer, mad, response_timeout, max_retries, now)
    }
}

fn check_room(what: &'static str, len: usize, limit: usize) -> Result<(), Error> {
    if len < limit {
        Ok(())
    } else {
        Err(Error::Full { what, limit })
    }
}

/// `data`, then zeros.
fn padded<const N: usize>(data: &[u8]) -> Result<[u8; N], Error> {
    let mut field = [0; N];
    field
        .get_mut(..data.len())
        .ok_or(Error::PrivateDataTooLong {
            len: data.len(),
            limit: N,
        })?
        .copy_from_slice(data);
    Ok(field)
}
