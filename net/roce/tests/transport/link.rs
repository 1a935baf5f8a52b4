//! A requester and a responder, joined by a wire that a test controls, on virtual time.

use std::collections::VecDeque;
use std::time::Instant;

use bnxt_roce::rc::*;
use bnxt_roce::{Header, Opcode, Psn, Remote};

pub const MTU: u32 = 256;
pub const KEY: u32 = 0x1234;
pub const REGION: usize = 8192;
const ROUNDS: usize = 1_000_000;

#[derive(Clone, Debug)]
pub struct Frame {
    pub header: Header,
    pub payload: Vec<u8>,
}

/// The responder's host.
#[derive(Default)]
pub struct Host {
    pub memory: Vec<u8>,
    pub buffers: usize,
    pub buffer_size: usize,
    pub filling: Vec<u8>,
    pub received: Vec<(Message, Vec<u8>)>,
}

impl Target for Host {
    fn take_receive(&mut self) -> Result<bool, Fault> {
        let has_buffer = self.buffers > 0;
        self.buffers -= usize::from(has_buffer);
        Ok(has_buffer)
    }

    fn scatter(&mut self, offset: u32, bytes: &[u8]) -> Result<(), Fault> {
        assert_eq!(offset as usize, self.filling.len());
        if self.filling.len() + bytes.len() > self.buffer_size {
            return Err(Fault::BufferTooSmall);
        }
        self.filling.extend(bytes);
        Ok(())
    }

    fn complete(&mut self, message: Message) -> Result<(), Fault> {
        self.received
            .push((message, std::mem::take(&mut self.filling)));
        Ok(())
    }

    fn check(&mut self, remote: Remote, access: Access) -> Result<(), Fault> {
        if remote.key != KEY {
            Err(Fault::Denied(access, Denial::Key))
        } else if remote.address.saturating_add(remote.length.into()) > REGION as u64 {
            Err(Fault::Denied(access, Denial::Range))
        } else {
            Ok(())
        }
    }

    fn write(&mut self, _key: u32, address: u64, bytes: &[u8]) -> Result<(), Fault> {
        self.memory[address as usize..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    fn update(
        &mut self,
        key: u32,
        address: u64,
        change: impl FnOnce(u64) -> Option<u64>,
    ) -> Result<u64, Fault> {
        self.check(
            Remote {
                address,
                key,
                length: ATOMIC_SIZE,
            },
            Access::Atomic,
        )?;
        let word = self.memory[address as usize..].first_chunk_mut().unwrap();
        let original = u64::from_le_bytes(*word);
        *word = change(original).unwrap_or(original).to_le_bytes();
        Ok(original)
    }
}

/// Sees the frames of one direction and round, and changes them as a wire might.
pub type Wire<'a> = &'a mut dyn FnMut(&mut Vec<Frame>);

pub struct Link {
    pub requester: Requester<usize>,
    pub responder: Responder,
    pub host: Host,
    pub now: Instant,
    pub counters: Counters,
    /// Each request's local buffer.
    pub buffers: Vec<Vec<u8>>,
    pub completed: Vec<usize>,
    pub failure: Option<Failure>,
    pub fault: Option<Fault>,
    /// Every frame as it was sent.
    pub log: Vec<Header>,
    waiting: VecDeque<(Request, usize)>,
}

pub fn config() -> RequesterConfig {
    let mtu = Mtu::new(MTU).unwrap();
    RequesterConfig {
        dest_qpn: 2,
        first_psn: Psn::new(100),
        mtu,
        timeout: 14,
        retries: 7,
        rnr_retries: 7,
        read_depth: 4,
    }
}

pub fn pattern(seed: usize, length: u32) -> Vec<u8> {
    (0..length as usize)
        .map(|index| (seed * 31 + index + index / 251) as u8)
        .collect()
}

impl Link {
    pub fn new(config: RequesterConfig) -> Self {
        let RequesterConfig { first_psn, mtu, .. } = config;
        Self {
            requester: Requester::new(config),
            responder: Responder::new(ResponderConfig {
                dest_qpn: 3,
                first_psn,
                mtu,
                rnr_timer: 12,
                read_depth: 4,
            }),
            host: Host {
                memory: vec![0; REGION],
                buffers: usize::MAX,
                buffer_size: usize::MAX,
                ..Host::default()
            },
            now: Instant::now(),
            counters: Counters::default(),
            buffers: Vec::new(),
            completed: Vec::new(),
            failure: None,
            fault: None,
            log: Vec::new(),
            waiting: VecDeque::new(),
        }
    }

    /// Posts a request whose buffer holds the pattern of its number.
    pub fn post(&mut self, operation: Operation, remote: Remote, fence: Fence) {
        self.waiting.push_back((
            Request {
                operation,
                remote,
                solicited: false,
                fence,
            },
            self.buffers.len(),
        ));
        self.buffers
            .push(pattern(self.buffers.len(), remote.length));
    }

    pub fn send(&mut self, length: u32) {
        self.post(
            Operation::Send { immediate: None },
            Remote {
                length,
                ..Remote::default()
            },
            Fence::None,
        );
    }

    /// Runs until every request has completed or one has failed, skipping the time between.
    pub fn run(&mut self, wire: Wire<'_>) {
        for _ in 0..ROUNDS {
            if self.failure.is_some() || self.completed.len() == self.buffers.len() {
                return;
            }
            if !self.round(wire) {
                self.expire();
            }
        }
        panic!("no end in sight: {:?}", self.counters);
    }

    pub fn expire(&mut self) {
        self.now = self.requester.deadline().expect("stuck with no timer");
        self.failure = self.requester.expire(self.now, &mut self.counters).err();
    }

    /// Sends all that can go, each way. False if nothing could.
    pub fn round(&mut self, wire: Wire<'_>) -> bool {
        let sent = self.log.len();
        let mut requests = self.requests();
        wire(&mut requests);
        requests
            .iter()
            .for_each(|frame| self.deliver_request(frame));
        let mut responses = self.responses();
        wire(&mut responses);
        responses
            .iter()
            .for_each(|frame| self.deliver_response(frame));
        self.log.len() > sent || !requests.is_empty() || !responses.is_empty()
    }

    pub fn requests(&mut self) -> Vec<Frame> {
        let mut frames = Vec::new();
        loop {
            if let Some(Outgoing {
                header,
                work,
                offset,
                length,
            }) = self.requester.next_packet()
            {
                frames.push(Frame {
                    header,
                    payload: self.buffers[work][offset as usize..][..length as usize].to_vec(),
                });
                self.log.push(header);
                self.requester.sent(self.now, &mut self.counters);
            } else if let Some((request, work)) = self
                .waiting
                .pop_front_if(|_| self.requester.wants_request())
            {
                self.requester.push(request, work);
            } else {
                return frames;
            }
        }
    }

    pub fn responses(&mut self) -> Vec<Frame> {
        let mut frames = Vec::new();
        while let Some(Response {
            header,
            payload: Remote {
                address, length, ..
            },
        }) = self.responder.next_packet()
        {
            let payload = self
                .host
                .memory
                .iter()
                .skip(address as usize)
                .take(length as usize)
                .copied()
                .collect();
            frames.push(Frame { header, payload });
            self.log.push(header);
            self.responder.sent();
        }
        frames
    }

    pub fn deliver_request(&mut self, frame: &Frame) {
        let outcome = self.responder.receive(
            &frame.header,
            &frame.payload,
            &mut self.host,
            &mut self.counters,
        );
        self.fault = self.fault.or(outcome.err());
    }

    pub fn deliver_response(&mut self, Frame { header, payload }: &Frame) {
        if self.failure.is_some() {
            return;
        }
        match self
            .requester
            .receive(header, payload.len(), self.now, &mut self.counters)
        {
            Ok(Some(Placement { work, offset })) => {
                let original = header.original.to_le_bytes();
                let data = if header.opcode == Opcode::ATOMIC_ACKNOWLEDGE {
                    &original[..]
                } else {
                    payload
                };
                self.buffers[work][offset as usize..][..data.len()].copy_from_slice(data);
                self.requester.placed(self.now);
            }
            outcome => self.failure = outcome.err(),
        }
        self.completed
            .extend(std::iter::from_fn(|| self.requester.pop_completed()));
    }

    /// The PSNs of the acknowledgements that said `syndrome`.
    pub fn acknowledgements(&self, syndrome: Syndrome) -> Vec<u32> {
        let says = |header: &&Header| {
            header.opcode == Opcode::ACKNOWLEDGE && header.syndrome == syndrome.encode()
        };
        self.log
            .iter()
            .filter(says)
            .map(|header| header.psn.get())
            .collect()
    }

    /// Checks that every send completed and arrived once, in order and intact.
    pub fn assert_delivered(&self) {
        assert_eq!((self.failure, self.fault), (None, None));
        assert!(self.completed.iter().copied().eq(0..self.buffers.len()));
        assert!(
            self.host
                .received
                .iter()
                .map(|(_, bytes)| bytes)
                .eq(&self.buffers)
        );
    }
}

/// A wire that loses, repeats and delays each frame with the given chance.
pub fn lossy(seed: u64, loss: f64, disorder: f64) -> impl FnMut(&mut Vec<Frame>) {
    let mut random = fastrand::Rng::with_seed(seed);
    move |frames| {
        frames.retain(|_| random.f64() >= loss);
        for index in (0..frames.len()).rev() {
            if random.f64() < disorder {
                frames.insert(index, frames[index].clone());
            }
            if index > 0 && random.f64() < disorder {
                frames.swap(index - 1, index);
            }
        }
    }
}
