//! The application of every host that uses verbs, which checks all that its cores report.

mod buffers;
mod datagrams;
mod inbox;
mod life;
mod stream;

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::AsFd;

use bnxt_rig::{Net, underlay};
use fastrand::Rng;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use pmd::Core;
use pmd::verbs::{Completion, Incoming, SharedQueue, Status};

use crate::pattern;
use buffers::Slots;
use datagrams::{DATAGRAM, Datagrams};
use inbox::{Inbox, Queue, SHARED};
use stream::Stream;

/// Of every queue.
const DEPTH: usize = 8;
const STREAMS: usize = 3;
const PORT: u16 = 7174;
/// After one poll in so many, a core prepares to sleep.
const SLEEP_EVERY: u8 = 8;

/// One core of one host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    host: usize,
    core: usize,
}

impl Place {
    fn any(net: &Net, host: usize, random: &mut Rng) -> Self {
        let core = random.usize(..net[host].cores.len());
        Self { host, core }
    }

    fn core(self, net: &mut Net) -> &mut Core {
        &mut net[self.host].cores[self.core]
    }
}

/// Why a host's cores are about to go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Stopped,
    /// Its device was lost, so all of its work must have been reported.
    Lost,
}

/// What has arrived.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub messages: u64,
    pub datagrams: u64,
}

#[derive(Debug)]
pub struct Verbs {
    random: Rng,
    has_faults: bool,
    streams: Vec<Stream>,
    next_serial: u64,
    datagrams: Datagrams,
    /// The receive queues that connections share.
    shared: BTreeMap<Place, Inbox>,
    listening: BTreeSet<Place>,
    /// The cores whose next completion must make their descriptor readable.
    asleep: BTreeSet<Place>,
    /// The hosts for whose cards a fault has been planned. It may strike much later.
    distrusted: BTreeSet<usize>,
    pub tally: Tally,
}

pub fn is_running(net: &Net, host: usize) -> bool {
    net.hosts[host]
        .as_ref()
        .is_some_and(|host| !host.cores.is_empty())
}

fn is_readable(core: &Core) -> bool {
    let descriptor = PollFd::new(core.as_fd(), PollFlags::POLLIN);
    poll(&mut [descriptor], PollTimeout::ZERO) == Ok(1)
}

impl Verbs {
    pub fn new(random: Rng, has_faults: bool) -> Self {
        Self {
            random,
            has_faults,
            streams: Vec::new(),
            next_serial: 0,
            datagrams: Datagrams::default(),
            shared: BTreeMap::new(),
            listening: BTreeSet::new(),
            asleep: BTreeSet::new(),
            distrusted: BTreeSet::new(),
            tally: Tally::default(),
        }
    }

    /// Closes what is broken, now and then something that is not, and connects anew.
    pub fn tend(&mut self, net: &mut Net) {
        self.sweep();
        let [from, to] = [(); 2].map(|()| self.random.usize(..net.hosts.len()));
        if self.streams.len() < STREAMS && from != to {
            self.connect(net, from, to);
        }
        for stream in &mut self.streams {
            if stream.is_broken() || self.random.u8(..60) == 0 {
                stream.close(net);
            }
        }
        self.datagrams.tend(net, &mut self.random);
    }

    /// Drops the streams whose ends have both closed.
    pub fn sweep(&mut self) {
        for stream in self.streams.extract_if(.., |stream| stream.is_over()) {
            if !self.distrusted.contains(&stream.receiving_host) {
                stream.check_refusal();
            }
        }
    }

    pub fn has_streams(&self) -> bool {
        !self.streams.is_empty()
    }

    pub fn close_streams(&mut self, net: &mut Net) {
        self.streams.iter_mut().for_each(|stream| stream.close(net));
    }

    /// Begins a stream, by hand or through a listener, unless a device has failed.
    pub fn connect(&mut self, net: &mut Net, from: usize, to: usize) {
        if !is_running(net, from) || !is_running(net, to) {
            return;
        }
        let [near, far] = [from, to].map(|host| Place::any(net, host, &mut self.random));
        self.next_serial += 1;
        let by_hand = self.random.bool();
        let has_keepalive = !by_hand && self.random.bool();
        let Some(mut stream) = Stream::new(net, self.next_serial, near, to, has_keepalive) else {
            return;
        };
        stream.sender.may_lose_peer = has_keepalive && self.has_faults;
        let has_begun = if by_hand {
            let shared = self.perhaps_shared(net, far);
            stream.add_receiver(net, far, shared);
            stream.connect_by_hand(net).is_some()
        } else {
            if !self.listening.contains(&far) && far.core(net).listen_shared(PORT).is_ok() {
                self.listening.insert(far);
            }
            let (listener, data) = ((underlay(to), PORT).into(), stream.serial.to_be_bytes());
            near.core(net)
                .connect(stream.sender.qp, listener, &data)
                .is_ok()
        };
        if !has_begun {
            stream.close(net);
        }
        self.streams.push(stream);
    }

    fn perhaps_shared(&mut self, net: &mut Net, place: Place) -> Option<SharedQueue> {
        if self.random.bool() {
            return None;
        }
        if let Some(&Inbox {
            queue: Queue::Shared(queue),
            ..
        }) = self.shared.get(&place)
        {
            return Some(queue);
        }
        let core = place.core(net);
        let slots = Slots::new(core, DEPTH, self.random.bool())?;
        let queue = core.create_shared_queue(DEPTH as u32).ok()?;
        self.shared
            .insert(place, Inbox::new(Queue::Shared(queue), slots));
        Some(queue)
    }

    fn answer(&mut self, net: &mut Net, place: Place, request: Incoming) {
        let (serial, shared) = (
            pattern::id_of(request.data()),
            self.perhaps_shared(net, place),
        );
        let mut streams = self.streams.iter_mut();
        let stream =
            streams.find(|stream| Some(stream.serial) == serial && stream.awaits_receiver());
        match stream.and_then(|stream| stream.add_receiver(net, place, shared)) {
            Some(receiver) => {
                if place.core(net).accept(request, receiver.qp, &[]).is_err() {
                    receiver.close(net);
                }
            }
            None if self.random.bool() => drop(request),
            None => drop(place.core(net).reject(request, &[])),
        }
    }

    pub fn post_sends(&mut self, net: &mut Net) {
        for stream in &mut self.streams {
            for _ in 0..self.random.usize(..4) {
                stream.post_one(net, &mut self.random);
            }
            if self.random.u8(..100) == 0 {
                stream.finish(net);
            }
        }
        self.datagrams.send(net, &mut self.random, self.has_faults);
    }

    pub fn post_receives(&mut self, net: &mut Net) {
        self.streams
            .iter_mut()
            .for_each(|stream| stream.post_receives(net));
        for (place, inbox) in &mut self.shared {
            inbox.refill(place.core(net));
        }
    }

    /// Polls each core of `host` once. True if all say that the device is lost.
    pub fn poll(&mut self, net: &mut Net, host: usize) -> bool {
        let cores = net.hosts[host].as_ref().map_or(0, |host| host.cores.len());
        let mut is_lost = true;
        for place in (0..cores).map(|core| Place { host, core }) {
            let (core, mut completions) = (place.core(net), Vec::new());
            let is_asleep = self.asleep.contains(&place);
            is_lost &= core
                .poll_with(|completion| completions.push(completion))
                .is_err();
            if is_asleep && !completions.is_empty() {
                assert!(
                    is_readable(core) || self.distrusted.contains(&host),
                    "{place:?} would have slept through {completions:?}"
                );
                self.asleep.remove(&place);
            } else if !is_asleep && self.random.u8(..SLEEP_EVERY) == 0 {
                self.asleep.extend(core.prepare_wait().map(|_| place));
            }
            for completion in completions {
                self.complete(net, place, completion);
            }
        }
        is_lost
    }

    /// Polls a host whose device is lost, until it has reported all of its work.
    pub fn drain(&mut self, net: &mut Net, host: usize) {
        assert!(
            (0..1000).any(|_| self.poll(net, host)),
            "host {host} never reports its loss"
        );
    }

    fn complete(&mut self, net: &mut Net, place: Place, completion: Completion) {
        let (qp, id) = match completion {
            Completion::Incoming { request, .. } => return self.answer(net, place, request),
            Completion::Received { qp, id, .. } | Completion::Failed { qp, id, .. } => (qp, id),
            Completion::Done { qp, .. }
            | Completion::Connected { qp, .. }
            | Completion::ConnectFailed { qp, .. }
            | Completion::Closed { qp, .. } => (qp, 0),
            _ => panic!("unknown completion {completion:?}"),
        };
        let is_trusted = !self.distrusted.contains(&place.host);
        if self.datagrams.owns(place, qp) {
            let has_arrived = self
                .datagrams
                .complete(net, place.host, completion, is_trusted);
            self.tally.datagrams += u64::from(has_arrived);
            return;
        }
        let inbox = self.shared.get_mut(&place).filter(|_| id & SHARED != 0);
        let message = inbox.and_then(|inbox| inbox.complete(id, &completion));
        let mut streams = self.streams.iter_mut();
        match (
            streams.find(|stream| stream.ends().any(|end| end.is(place, qp))),
            &completion,
        ) {
            (Some(stream), _) if stream.sender.is(place, qp) => {
                stream.on_sender(&completion, is_trusted, self.has_faults);
                match completion {
                    Completion::Connected { .. } => drop(stream.post_one(net, &mut self.random)),
                    // The responder's control thread may not have heard of it yet.
                    Completion::Failed {
                        status: Status::REMOTE_ACCESS,
                        ..
                    } if self.random.bool() => stream.close(net),
                    _ => {}
                }
            }
            (Some(stream), _) => {
                self.tally.messages +=
                    u64::from(stream.on_receiver(&completion, message, is_trusted));
            }
            (None, Completion::Failed { .. }) if id & SHARED != 0 => {}
            (None, Completion::Failed { .. }) if id & DATAGRAM != 0 => {
                self.datagrams.on_shared_failure(place.host)
            }
            (None, _) => panic!("{place:?} got a completion for no open QP: {completion:?}"),
        }
    }

    /// The number of one of the host's QPs, as the aim of a fault.
    pub fn any_qpn(&mut self, host: usize) -> Option<u32> {
        let ends = self.streams.iter().flat_map(Stream::ends);
        let ends = ends.filter(|end| end.place.host == host && !end.is_over());
        let numbers: Vec<u32> = ends
            .map(|end| end.qpn)
            .chain(self.datagrams.any_qpn(host))
            .collect();
        self.random.choice(numbers)
    }

    pub fn distrust(&mut self, host: usize) {
        self.distrusted.insert(host);
    }

    pub fn forget(&mut self, host: usize, ending: Ending) {
        self.streams
            .iter_mut()
            .for_each(|stream| stream.forget(host, ending));
        self.datagrams.forget(host, ending);
        self.listening.retain(|place| place.host != host);
        self.asleep.retain(|place| place.host != host);
        for (_, inbox) in self.shared.extract_if(.., |place, _| place.host == host) {
            assert!(
                ending != Ending::Lost || inbox.posted.is_empty(),
                "a lost device never completed the receives of {inbox:?}"
            );
        }
    }

    /// The last checks, once every stream has closed.
    pub fn finish(&mut self, net: &mut Net) {
        if !self.has_faults {
            self.datagrams.check_all_arrived();
        }
        self.shared.retain(|place, inbox| {
            let Queue::Shared(queue) = inbox.queue else {
                return false;
            };
            let closed = place.core(net).close_shared_queue(queue);
            assert!(
                closed.is_ok() || self.distrusted.contains(&place.host),
                "{closed:?}"
            );
            closed.is_err()
        });
    }
}
