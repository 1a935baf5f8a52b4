//! RC connections through verbs: each work request ends once, and data arrives once and in order.

use std::collections::VecDeque;

use bnxt_rig::Net;
use pmd::verbs::{Access, Completion, Operation, QpOptions, QueuePair, Region, Remote, Request};

use crate::pattern;

const DEPTH: usize = 8;
/// Several packets at the smallest path MTU.
const LONGEST: usize = 4096;

/// One end of a stream.
struct End {
    host: usize,
    /// None once it has closed, or its host has gone.
    qp: Option<QueuePair>,
    /// The ids of its open work requests, oldest first: sends at one end, receives at the other.
    open: VecDeque<u64>,
    posted: u64,
}

/// Messages one way, among writes that the reads behind them must see.
pub struct Stream {
    sender: End,
    receiver: End,
    is_connected: bool,
    window: Remote,
    /// It goes with its host, whose software NIC it would otherwise keep on the switch.
    region: Option<Region>,
    /// The messages that have not arrived yet, as id and length.
    in_flight: VecDeque<(u64, usize)>,
    /// What each open read must find, as id and length.
    reads: VecDeque<(u64, usize)>,
    last_write: Option<(u64, usize)>,
    pub delivered: u64,
}

impl Stream {
    /// None if a device has failed under it.
    pub fn connect(net: &mut Net, from: usize, to: usize) -> Option<Self> {
        let access = Access::READ | Access::WRITE;
        let options = QpOptions::reliable()
            .send_depth(DEPTH as u32)
            .receive_depth(DEPTH as u32);
        let (sender, receiver) = net.pair(from, to);
        let (sender, receiver) = (sender.core(), receiver.core());
        let region = receiver.register(LONGEST, access).ok()?;
        let qps = (
            sender.create_qp(options.clone()).ok(),
            receiver.create_qp(options.remote_access(access)).ok(),
        );
        let mut join = || {
            let (near, far) = (qps.0?, qps.1?);
            sender.connect_qp(near, receiver.endpoint(far).ok()?).ok()?;
            receiver.connect_qp(far, sender.endpoint(near).ok()?).ok()
        };
        let is_joined = join().is_some();
        let end = |host, qp| End {
            host,
            qp,
            open: VecDeque::new(),
            posted: 0,
        };
        let stream = Self {
            sender: end(from, qps.0),
            receiver: end(to, qps.1),
            is_connected: false,
            window: region.remote(),
            region: Some(region),
            in_flight: VecDeque::new(),
            reads: VecDeque::new(),
            last_write: None,
            delivered: 0,
        };
        if !is_joined {
            stream.close(net);
        }
        Some(stream)
    }

    pub fn close(&self, net: &mut Net) {
        for end in [&self.sender, &self.receiver] {
            if let Some(qp) = end.qp {
                // On a lost device this fails, and the QP closes by itself.
                let _ = net[end.host].core().close_qp(qp);
            }
        }
    }

    pub fn is_whole(&self) -> bool {
        self.sender.qp.is_some() && self.receiver.qp.is_some()
    }

    pub fn is_over(&self) -> bool {
        self.sender.qp.is_none() && self.receiver.qp.is_none()
    }

    /// The host's cores are about to go. After a lost device, it must have flushed everything.
    pub fn forget(&mut self, host: usize, must_be_flushed: bool) {
        self.region.take_if(|_| host == self.receiver.host);
        for end in [&mut self.sender, &mut self.receiver] {
            if end.host == host && end.qp.take().is_some() && must_be_flushed {
                assert!(
                    end.open.is_empty(),
                    "host {host} never completed {:?}",
                    end.open
                );
            }
        }
    }

    pub fn post_receives(&mut self, net: &mut Net) {
        let End {
            host,
            qp: Some(qp),
            open,
            posted,
        } = &mut self.receiver
        else {
            return;
        };
        let core = net[*host].core();
        while open.len() < DEPTH {
            let Some(packet) = core.alloc(LONGEST) else {
                return;
            };
            if !core
                .receives(*qp)
                .is_ok_and(|mut queue| queue.post(*posted, packet).is_ok())
            {
                return;
            }
            open.push_back(*posted);
            *posted += 1;
        }
    }

    pub fn post_one(&mut self, net: &mut Net, random: &mut fastrand::Rng) {
        let Some(qp) = self.sender.qp.filter(|_| self.is_connected) else {
            return;
        };
        let core = net[self.sender.host].core();
        let Some(mut packet) = core.alloc(LONGEST) else {
            return;
        };
        let id = self.sender.posted;
        let mut content = (id, pattern::random_len(random, LONGEST));
        let (operation, request) = match (random.u8(..4), self.last_write) {
            // Fenced, or it could overtake a read that is being repeated.
            (0, _) => (Operation::Write, Request::write(self.window).fenced()),
            (1, Some(written)) => {
                content = written;
                (Operation::Read, Request::read(self.window))
            }
            _ => (Operation::Send, Request::send()),
        };
        match operation {
            Operation::Read => packet.resize(content.1).unwrap(),
            _ => packet
                .extend_from_slice(&pattern::make(id, content.1))
                .unwrap(),
        }
        if !core
            .sends(qp)
            .is_ok_and(|mut queue| queue.post(request.id(id).signalled(), packet).is_ok())
        {
            return;
        }
        self.sender.open.push_back(id);
        self.sender.posted += 1;
        match operation {
            Operation::Write => self.last_write = Some(content),
            Operation::Read => self.reads.push_back(content),
            _ => self.in_flight.push_back(content),
        }
    }

    /// Whether the completion was this stream's.
    pub fn complete(&mut self, host: usize, completion: &Completion) -> bool {
        let (qp, id) = match *completion {
            Completion::Done { qp, id, .. }
            | Completion::Received { qp, id, .. }
            | Completion::Failed { qp, id, .. } => (qp, Some(id)),
            Completion::Connected { qp, .. }
            | Completion::ConnectFailed { qp, .. }
            | Completion::Closed { qp, .. } => (qp, None),
            _ => panic!("unknown completion {completion:?}"),
        };
        let is_sender = self.sender.host == host;
        let end = if is_sender {
            &mut self.sender
        } else {
            &mut self.receiver
        };
        if (end.host, end.qp) != (host, Some(qp)) {
            return false;
        }
        if id.is_some() {
            assert_eq!(id, end.open.pop_front(), "out of turn: {completion:?}");
        }
        let expect = |content: Option<(u64, usize)>, packet: &Option<pmd::Packet>| {
            let (id, len) = content.expect("more arrived than was sent");
            assert!(
                packet.as_deref() == Some(&pattern::make(id, len)),
                "not {id}: {completion:?}"
            );
        };
        match completion {
            Completion::Done {
                operation: Operation::Read,
                packet,
                ..
            } => {
                expect(self.reads.pop_front(), packet);
            }
            Completion::Received { packet, .. } => {
                expect(self.in_flight.pop_front(), packet);
                self.delivered += 1;
            }
            Completion::Connected { .. } => self.is_connected |= is_sender,
            Completion::Closed { .. } => {
                assert!(
                    end.open.is_empty(),
                    "closed without completing {:?}",
                    end.open
                );
                end.qp = None;
            }
            _ => {}
        }
        true
    }
}
