//! Datagram queue pairs, whose few packets are posted again and again.

use std::collections::BTreeMap;

use bnxt_rig::{Net, underlay};
use fastrand::Rng;
use pmd::Packet;
use pmd::verbs::{Completion, Operation, QpOptions, QueuePair, Request};

use super::inbox::Queue;
use super::life::{Life, Stage};
use super::{DEPTH, Ending, Place, is_running};
use crate::pattern;

const QKEY: u32 = 0x5eed;
/// Fits the smallest path MTU.
const LONGEST: usize = 1024;
/// Only the first hosts take part, so that a large network costs no more.
const HOSTS: usize = 3;
const RECEIVES: usize = 4;
/// Marks the id of a receive. The rest of it is the capacity that the packet had.
pub const DATAGRAM: u64 = 1 << 62;

#[derive(Debug)]
struct Socket {
    life: Life,
    queue: Queue,
    receives: usize,
    sends: usize,
    /// Datagrams that were sent here, less those that have arrived.
    awaited: usize,
}

#[derive(Debug)]
struct Sent {
    from: usize,
    to: usize,
    len: usize,
    has_arrived: bool,
}

#[derive(Debug, Default)]
pub struct Datagrams {
    /// By host.
    sockets: BTreeMap<usize, Socket>,
    /// By id.
    sent: Vec<Sent>,
}

impl Socket {
    fn open(net: &mut Net, place: Place, shares: bool) -> Option<Self> {
        let mut options = QpOptions::datagram(QKEY)
            .send_depth(DEPTH as u32)
            .receive_depth(RECEIVES as u32);
        let mut shared = None;
        if shares {
            let queue = place.core(net).create_shared_queue(RECEIVES as u32).ok()?;
            (options, shared) = (options.shared_receives(queue), Some(Queue::Shared(queue)));
        }
        let life = Life::create(net, place, options, Stage::Ready)?;
        let queue = shared.unwrap_or(Queue::Own(life.qp));
        Some(Self {
            life,
            queue,
            receives: 0,
            sends: 0,
            awaited: 0,
        })
    }

    fn post_receive(&mut self, net: &mut Net, packet: Packet) -> Option<()> {
        let mut receives = self.queue.open(self.life.place.core(net)).ok()?;
        receives
            .post(DATAGRAM | packet.capacity() as u64, packet)
            .ok()?;
        self.receives += 1;
        Some(())
    }
}

impl Datagrams {
    /// Replaces the QPs that have closed, and makes up the packets that they lack.
    pub fn tend(&mut self, net: &mut Net, random: &mut Rng) {
        for host in 0..HOSTS {
            if !is_running(net, host) {
                continue;
            }
            if self
                .sockets
                .get(&host)
                .is_some_and(|socket| socket.life.is_over())
            {
                self.remove(net, host);
            }
            if !self.sockets.contains_key(&host) {
                let place = Place::any(net, host, random);
                self.sockets
                    .extend(Socket::open(net, place, random.bool()).map(|socket| (host, socket)));
            }
            while let Some(socket) = self.sockets.get_mut(&host)
                && socket.receives < RECEIVES
                && let Some(packet) = socket.life.place.core(net).alloc(LONGEST)
                && socket.post_receive(net, packet).is_some()
            {}
        }
    }

    fn remove(&mut self, net: &mut Net, host: usize) {
        if let Some(&Socket {
            queue: Queue::Shared(queue),
            ref life,
            ..
        }) = self.sockets.get(&host)
            && life.place.core(net).close_shared_queue(queue).is_err()
        {
            // The device has failed, and its receives have yet to be reported.
            return;
        }
        self.sockets.remove(&host);
    }

    /// Without faults, a datagram is sent only if a receive awaits it, so none may be lost.
    pub fn send(&mut self, net: &mut Net, random: &mut Rng, has_faults: bool) -> Option<()> {
        let from = random.usize(..HOSTS);
        let to = (from + random.usize(1..HOSTS)) % HOSTS;
        let target = self.sockets.get(&to)?;
        let qpn = (has_faults || target.awaited < target.receives).then_some(target.life.qpn)?;
        let socket = self
            .sockets
            .get_mut(&from)
            .filter(|socket| !socket.life.is_over())?;
        let core = socket.life.place.core(net);
        let host = core.resolve(underlay(to)).ok()??;
        let mut sends = socket.life.sends(core)?;
        let (id, len) = (self.sent.len() as u64, pattern::random_len(random, LONGEST));
        let mut packet = sends.alloc(len)?;
        packet.extend_from_slice(&pattern::make(id, len)).unwrap();
        let request = Request::send_to(host.address(qpn, QKEY)).id(id).signalled();
        sends.post(request, packet).unwrap();
        socket.sends += 1;
        self.sockets.get_mut(&to)?.awaited += 1;
        self.sent.push(Sent {
            from,
            to,
            len,
            has_arrived: false,
        });
        Some(())
    }

    pub fn any_qpn(&self, host: usize) -> Option<u32> {
        Some(self.sockets.get(&host)?.life.qpn)
    }

    pub fn owns(&self, place: Place, qp: QueuePair) -> bool {
        self.sockets
            .get(&place.host)
            .is_some_and(|socket| socket.life.is(place, qp))
    }

    /// A receive of a shared queue has failed, with no QP to blame.
    pub fn on_shared_failure(&mut self, host: usize) {
        self.sockets
            .get_mut(&host)
            .expect("the queue exists")
            .receives -= 1;
    }

    /// Returns whether a datagram has arrived.
    pub fn complete(
        &mut self,
        net: &mut Net,
        host: usize,
        completion: Completion,
        is_trusted: bool,
    ) -> bool {
        let socket = self.sockets.get_mut(&host).expect("the QP exists");
        socket.life.observe(&completion, is_trusted);
        match completion {
            Completion::Received {
                id, packet, source, ..
            } => {
                let packet = packet.expect("it was posted with a packet");
                let number = pattern::id_of(&packet).expect("a payload holds an id");
                let sent = &mut self.sent[number as usize];
                assert_eq!(
                    (host, source.map(|source| source.address)),
                    (sent.to, Some(underlay(sent.from))),
                    "datagram {number} went astray"
                );
                assert!(
                    *packet == pattern::make(number, sent.len),
                    "datagram {number} is damaged"
                );
                assert!(
                    packet.capacity() as u64 >= id & !DATAGRAM,
                    "a packet shrank from {} to {} bytes",
                    id & !DATAGRAM,
                    packet.capacity()
                );
                sent.has_arrived = true;
                socket.receives -= 1;
                socket.awaited = socket.awaited.saturating_sub(1);
                socket.post_receive(net, packet);
                return true;
            }
            Completion::Failed {
                operation: Operation::Receive,
                ..
            } => socket.receives -= 1,
            Completion::Failed { .. } | Completion::Done { .. } => socket.sends -= 1,
            Completion::Closed { .. } => assert!(
                socket.sends == 0
                    && (socket.receives == 0 || matches!(socket.queue, Queue::Shared(_))),
                "closed without completing everything: {socket:?}"
            ),
            _ => {}
        }
        false
    }

    pub fn forget(&mut self, host: usize, ending: Ending) {
        if let Some(mut socket) = self.sockets.remove(&host) {
            socket.life.forget(host, ending);
            assert!(
                ending != Ending::Lost || socket.receives == 0,
                "a lost device never completed the receives of {socket:?}"
            );
        }
    }

    pub fn check_all_arrived(&self) {
        let lost = self.sent.iter().find(|sent| !sent.has_arrived);
        assert!(lost.is_none(), "a sound network lost {lost:?}");
    }
}
