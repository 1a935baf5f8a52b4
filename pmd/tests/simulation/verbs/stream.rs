//! An RC connection: messages one way, among writes that the reads behind them must see.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bnxt_rig::Net;
use fastrand::Rng;
use pmd::verbs::{
    Access, Completion, Operation, OwnedPool, QpOptions, Region, Remote, Request, SharedQueue,
    Status,
};

use super::buffers::{LONGEST, Slots};
use super::inbox::{Inbox, Queue};
use super::life::{Life, Stage};
use super::{DEPTH, Ending, Place};
use crate::pattern;

/// One request in so many is a write with a key that the peer never gave.
const BAD_KEY_EVERY: u32 = 150;

const KEEPALIVE: Duration = Duration::from_secs(2);

/// The id and length of a payload.
type Content = (u64, usize);

/// What the receiving host shares for reading.
const CONSTANT: Content = (1 << 40, LONGEST);

#[derive(Debug)]
struct Posted {
    id: u64,
    /// None if its data is in a packet.
    slot: Option<usize>,
    /// What it must find, if it is a read.
    finds: Option<Content>,
}

#[derive(Debug)]
pub struct Stream {
    /// Names it in a request for a connection.
    pub serial: u64,
    pub sender: Life,
    /// None until a listener has accepted.
    pub receiver: Option<Life>,
    pub receiving_host: usize,
    has_keepalive: bool,
    /// Whether the sender has been told to close once its sends have completed.
    is_finishing: bool,
    /// Regions go with their host, whose software NIC they would otherwise keep on the switch.
    slots: Option<Slots>,
    pool: Option<OwnedPool<Vec<u8>>>,
    /// What the sender writes to, and the constant that it reads.
    windows: Option<[Region; 2]>,
    target: Remote,
    constant: Remote,
    /// None if the receiver uses its core's shared queue.
    inbox: Option<Inbox>,
    /// Oldest first.
    posted: VecDeque<Posted>,
    next_id: u64,
    /// The messages that have not arrived yet.
    in_flight: VecDeque<Content>,
    last_write: Option<Content>,
}

fn options(has_keepalive: bool) -> QpOptions {
    let options = QpOptions::reliable()
        .sges(2)
        .send_depth(DEPTH as u32)
        .receive_depth(DEPTH as u32);
    if has_keepalive {
        options.keepalive(KEEPALIVE)
    } else {
        options
    }
}

fn access() -> Access {
    Access::READ | Access::WRITE
}

impl Stream {
    /// Makes the sending end. None if a device has failed under it.
    pub fn new(
        net: &mut Net,
        serial: u64,
        from: Place,
        to: usize,
        has_keepalive: bool,
    ) -> Option<Self> {
        let window = net[to].core().register(LONGEST, access()).ok()?;
        let constant = Arc::new(pattern::make(CONSTANT.0, CONSTANT.1));
        let constant = (net[to].core().register_shared(constant, Access::READ)).ok()?;
        let core = from.core(net);
        Some(Self {
            serial,
            slots: Some(Slots::new(core, DEPTH, serial.is_multiple_of(2))?),
            pool: Some(core.register_pool(vec![0; 2 * LONGEST], LONGEST).ok()?),
            sender: Life::create(net, from, options(has_keepalive), Stage::Connecting)?,
            receiver: None,
            receiving_host: to,
            has_keepalive,
            is_finishing: false,
            target: window.remote(),
            constant: constant.remote(),
            windows: Some([window, constant]),
            inbox: None,
            posted: VecDeque::new(),
            next_id: 0,
            in_flight: VecDeque::new(),
            last_write: None,
        })
    }

    /// Whether it can still be given a receiving end.
    pub fn awaits_receiver(&self) -> bool {
        self.receiver.is_none() && self.windows.is_some()
    }

    pub fn add_receiver(
        &mut self,
        net: &mut Net,
        place: Place,
        shared: Option<SharedQueue>,
    ) -> Option<&Life> {
        let options = options(self.has_keepalive).remote_access(access());
        let (options, slots) = match shared {
            Some(queue) => (options.shared_receives(queue), None),
            None => (
                options,
                Some(Slots::new(place.core(net), DEPTH, self.has_keepalive)?),
            ),
        };
        let mut life = Life::create(net, place, options, Stage::Connecting)?;
        life.may_lose_peer = self.sender.may_lose_peer;
        self.inbox = slots.map(|slots| Inbox::new(Queue::Own(life.qp), slots));
        Some(self.receiver.insert(life))
    }

    pub fn connect_by_hand(&self, net: &mut Net) -> Option<()> {
        let receiver = self.receiver.as_ref()?;
        for (near, far) in [(&self.sender, receiver), (receiver, &self.sender)] {
            let peer = far.place.core(net).endpoint(far.qp).ok()?;
            near.place.core(net).connect_qp(near.qp, peer).ok()?;
        }
        Some(())
    }

    pub fn ends(&self) -> impl Iterator<Item = &Life> {
        [&self.sender].into_iter().chain(&self.receiver)
    }

    pub fn finish(&mut self, net: &mut Net) {
        if self.sender.stage == Stage::Ready {
            self.is_finishing = true;
            self.sender.finish(net);
        }
    }

    pub fn close(&mut self, net: &mut Net) {
        self.is_finishing = false;
        self.ends().for_each(|end| end.close(net));
    }

    pub fn is_broken(&self) -> bool {
        self.windows.is_none()
            || self
                .ends()
                .any(|end| end.is_over() || end.stage == Stage::Failed)
    }

    pub fn is_over(&self) -> bool {
        self.ends().all(Life::is_over)
    }

    /// A responder that has refused a key says so, whoever noticed first.
    pub fn check_refusal(&self) {
        if let (Some(Status::REMOTE_ACCESS), Some(receiver)) =
            (self.sender.first_error, &self.receiver)
            && let Stage::Closed(error) = receiver.stage
        {
            // A keepalive may have stopped it for a cause of its own.
            if self.has_keepalive && error == Some(Status::RETRIES_EXCEEDED) {
                return;
            }
            assert_eq!(
                error,
                Some(Status::LOCAL_ACCESS),
                "a refused key is not named: {receiver:?}"
            );
        }
    }

    pub fn forget(&mut self, host: usize, ending: Ending) {
        self.sender.forget(host, ending);
        if host == self.sender.place.host {
            (self.slots, self.pool) = (None, None);
        }
        if host == self.receiving_host {
            self.receiver
                .iter_mut()
                .for_each(|end| end.forget(host, ending));
            (self.windows, self.inbox) = (None, None);
        }
    }

    pub fn post_receives(&mut self, net: &mut Net) {
        if let (Some(inbox), Some(receiver)) = (&mut self.inbox, &self.receiver) {
            inbox.refill(receiver.place.core(net));
        }
    }

    pub fn post_one(&mut self, net: &mut Net, random: &mut Rng) -> Option<()> {
        let slots = self.slots.as_mut().filter(|_| !self.sender.is_over())?;
        let mut sends = self.sender.sends(self.sender.place.core(net))?;
        let id = self.next_id;
        let mut content = (id, pattern::random_len(random, LONGEST));
        let (operation, request) = match (random.u8(..6), self.last_write) {
            _ if random.u32(..BAD_KEY_EVERY) == 0 => {
                (Operation::Write, Request::write(Remote::new(0, 0)))
            }
            // Fenced, or it could overtake a read that is being repeated.
            (0, _) => (Operation::Write, Request::write(self.target).fenced()),
            (1, Some(written)) => {
                content = written;
                (Operation::Read, Request::read(self.target))
            }
            (2, _) => {
                content = CONSTANT;
                (Operation::Read, Request::read(self.constant))
            }
            _ => (Operation::Send, Request::send()),
        };
        let (request, bytes) = (request.id(id).signalled(), pattern::make(id, content.1));
        let (len, cut) = (bytes.len(), random.usize(..=bytes.len()));
        let slot = match random.u8(..5) {
            0 => {
                let slot = slots.take(&bytes)?;
                sends
                    .post_slice(request, slots.slice(slot, 0..len))
                    .unwrap();
                Some(slot)
            }
            1 => {
                let slot = slots.take(&bytes)?;
                let pieces = [0..cut, cut..len].map(|part| slots.slice(slot, part));
                sends.post_slices(request, &pieces).unwrap();
                Some(slot)
            }
            2 if operation != Operation::Read => {
                let (mut header, slot) = (sends.alloc(LONGEST)?, slots.take(&bytes)?);
                header.extend_from_slice(&bytes[..cut]).unwrap();
                let rest = slots.slice(slot, cut..len);
                sends.post_gather(request, header, &[rest]).unwrap();
                Some(slot)
            }
            kind => {
                let mut packet = match kind {
                    3 => self.pool.as_ref()?.alloc(0)?,
                    _ => sends.alloc(LONGEST)?,
                };
                packet.extend_from_slice(&bytes).unwrap();
                sends.post(request, packet).unwrap();
                None
            }
        };
        let finds = (operation == Operation::Read).then_some(content);
        self.posted.push_back(Posted { id, slot, finds });
        self.next_id += 1;
        match operation {
            Operation::Write => self.last_write = Some(content),
            Operation::Send => self.in_flight.push_back(content),
            _ => {}
        }
        Some(())
    }

    pub fn on_sender(&mut self, completion: &Completion, is_trusted: bool, has_faults: bool) {
        self.sender.observe(completion, is_trusted);
        let (id, packet, succeeded) = match completion {
            Completion::Done { id, packet, .. } => (*id, packet.as_ref(), true),
            Completion::Failed { id, .. } => {
                let is_excused = has_faults || self.sender.first_error.is_some();
                assert!(
                    is_excused || !self.is_finishing,
                    "finishing flushed {completion:?}"
                );
                (*id, None, false)
            }
            Completion::Closed { .. } => {
                return assert!(
                    self.posted.is_empty(),
                    "closed without completing {:?}",
                    self.posted
                );
            }
            _ => return,
        };
        let posted = self.posted.pop_front().filter(|posted| posted.id == id);
        let Posted { slot, finds, .. } =
            posted.unwrap_or_else(|| panic!("out of turn: {completion:?}"));
        let slots = self.slots.as_mut().expect("the host is running");
        let bytes = slots.collect(slot, packet, finds.map_or(0, |(_, len)| len));
        if let Some((id, len)) = finds.filter(|_| succeeded) {
            assert!(
                bytes == pattern::make(id, len),
                "read something other than {id}: {completion:?}"
            );
        }
    }

    /// `shared` is the message, if it came through the shared queue. Returns whether there was one.
    pub fn on_receiver(
        &mut self,
        completion: &Completion,
        shared: Option<Vec<u8>>,
        is_trusted: bool,
    ) -> bool {
        self.receiver
            .iter_mut()
            .for_each(|end| end.observe(completion, is_trusted));
        let message = match (completion, &mut self.inbox) {
            (Completion::Received { id, .. } | Completion::Failed { id, .. }, Some(inbox)) => {
                inbox.complete(*id, completion)
            }
            (Completion::Closed { .. }, Some(inbox)) => {
                assert!(
                    inbox.posted.is_empty(),
                    "closed without completing {inbox:?}"
                );
                None
            }
            _ => shared,
        };
        let Some(message) = message else {
            return false;
        };
        let (id, len) = self
            .in_flight
            .pop_front()
            .expect("more arrived than was sent");
        assert!(
            message == pattern::make(id, len),
            "not message {id}: {completion:?}"
        );
        true
    }
}
