//! The receiving side of a connection: ordering, duplicates, and the answers to both.

use std::collections::VecDeque;

use super::{ATOMIC_SIZE, Access, Counters, Fault, MAX_MESSAGE, Message, Mtu, Syndrome, Target};
use crate::opcode::extension;
use crate::{Header, Opcode, Psn, Remote};

/// The attributes that a QP has by RTR.
#[derive(Clone, Copy, Debug)]
pub struct ResponderConfig {
    /// The peer's QP.
    pub dest_qpn: u32,
    /// The PSN of the first packet.
    pub first_psn: Psn,
    /// The path MTU.
    pub mtu: Mtu,
    /// The code of the time that the peer should wait when there is no buffer.
    pub rnr_timer: u8,
    /// The most reads and atomics that the peer may have in flight.
    pub read_depth: u8,
}

/// A response packet to send.
#[derive(Debug)]
pub struct Response {
    /// Its headers.
    pub header: Header,
    /// The memory that is its payload, which may be empty.
    pub payload: Remote,
}

/// A message of which only some packets have arrived.
#[derive(Clone, Copy)]
struct Partial {
    /// Where it goes, if it is a write.
    write: Option<Remote>,
    received: u32,
}

#[derive(Clone, Copy)]
enum Answer {
    Read(Remote),
    /// Kept, because a repeated atomic must not act twice.
    Atomic {
        original: u64,
    },
}

/// A read or an atomic that the peer may still ask for again.
struct Fetch {
    answer: Answer,
    first_psn: Psn,
    packets: u32,
    msn: u32,
    /// The packet from which it was last asked for, and the next to send.
    start: u32,
    next: u32,
    was_answered: bool,
}

impl Fetch {
    fn is_due(&self) -> bool {
        self.next < self.packets
    }
}

/// Executes a peer's requests, once each and in order.
pub struct Responder {
    config: ResponderConfig,
    expected: Psn,
    /// How many messages have completed.
    msn: u32,
    partial: Option<Partial>,
    fetches: VecDeque<Fetch>,
    /// The first of `fetches` that has packets to send, or their number.
    due: usize,
    /// One acknowledgement covers all that came since the last was sent.
    owed: Option<Syndrome>,
    /// The peer has been told of the current gap.
    is_gap_reported: bool,
    has_failed: bool,
}

impl Responder {
    /// A responder that has received nothing. It never allocates again.
    pub fn new(config: ResponderConfig) -> Self {
        Self {
            config,
            expected: config.first_psn,
            msn: 0,
            partial: None,
            fetches: VecDeque::with_capacity(config.read_depth.into()),
            due: 0,
            owed: None,
            is_gap_reported: false,
            has_failed: false,
        }
    }

    /// The PSN that it waits for.
    pub fn expected_psn(&self) -> Psn {
        self.expected
    }

    /// Changes [`ResponderConfig::rnr_timer`].
    pub fn set_rnr_timer(&mut self, code: u8) {
        self.config.rnr_timer = code;
    }

    /// Acts on a request packet. After a fault, only its NAK remains to be sent.
    #[inline]
    pub fn receive(
        &mut self,
        header: &Header,
        payload: &[u8],
        target: &mut impl Target,
        counters: &mut Counters,
    ) -> Result<(), Fault> {
        match header.psn - self.expected {
            _ if self.has_failed => {}
            0 => match self.execute(header, payload, target) {
                Ok(true) => self.accept(header),
                Ok(false) => {
                    counters.no_buffer += 1;
                    self.owed = Some(Syndrome::NotReady(self.config.rnr_timer));
                    self.is_gap_reported = true;
                }
                Err(fault) => {
                    self.fail(fault, header.psn);
                    return Err(fault);
                }
            },
            1..Psn::HALF_RANGE => {
                counters.out_of_sequence += 1;
                if !std::mem::replace(&mut self.is_gap_reported, true) {
                    self.owed = Some(Syndrome::Sequence);
                }
            }
            _ => {
                counters.duplicates += 1;
                self.repeat(header);
            }
        }
        Ok(())
    }

    /// Refuses the request at `psn`, and everything after it.
    pub fn fail(&mut self, fault: Fault, psn: Psn) {
        self.stop();
        (self.expected, self.owed) = (psn, Some(Syndrome::Fatal(fault.nak())));
    }

    /// Stops receiving and reading memory. What was received is still acknowledged.
    pub fn stop(&mut self) {
        self.has_failed = true;
        self.fetches.clear();
        self.due = 0;
    }

    /// Whether [`Self::next_packet`] has one.
    #[inline]
    pub fn has_packet(&self) -> bool {
        self.owed.is_some() || self.due < self.fetches.len()
    }

    /// The next packet. Call [`Self::sent`] once it is on the wire.
    #[inline]
    pub fn next_packet(&self) -> Option<Response> {
        // Data goes first: an acknowledgement that overtook it would report it lost.
        if let Some(fetch) = self.fetches.get(self.due) {
            return Some(self.answer(fetch));
        }
        let syndrome = self.owed?;
        let psn = if syndrome == Syndrome::Ack {
            self.expected.previous()
        } else {
            self.expected
        };
        let header = self.header(Opcode::ACKNOWLEDGE, psn, syndrome, self.msn);
        Some(Response {
            header,
            payload: Remote::default(),
        })
    }

    /// Moves past the packet that [`Self::next_packet`] gave.
    #[inline]
    pub fn sent(&mut self) {
        let Some(fetch) = self.fetches.get_mut(self.due) else {
            self.owed = None;
            return;
        };
        fetch.next += 1;
        fetch.was_answered |= !fetch.is_due();
        self.due += self
            .fetches
            .range(self.due..)
            .take_while(|fetch| !fetch.is_due())
            .count();
    }

    #[inline]
    fn header(&self, opcode: Opcode, psn: Psn, syndrome: Syndrome, msn: u32) -> Header {
        Header {
            syndrome: syndrome.encode(),
            msn,
            ..Header::new(opcode, self.config.dest_qpn, psn)
        }
    }

    fn answer(&self, fetch: &Fetch) -> Response {
        let header = |opcode| {
            self.header(
                opcode,
                fetch.first_psn + fetch.next,
                Syndrome::Ack,
                fetch.msn,
            )
        };
        match fetch.answer {
            Answer::Atomic { original } => Response {
                header: Header {
                    original,
                    ..header(Opcode::ATOMIC_ACKNOWLEDGE)
                },
                payload: Remote::default(),
            },
            Answer::Read(remote) => {
                let opcode = match (fetch.next == fetch.start, fetch.next + 1 == fetch.packets) {
                    (true, true) => Opcode::READ_RESPONSE_ONLY,
                    (true, false) => Opcode::READ_RESPONSE_FIRST,
                    (false, false) => Opcode::READ_RESPONSE_MIDDLE,
                    (false, true) => Opcode::READ_RESPONSE_LAST,
                };
                let (offset, length) = self.config.mtu.segment(remote.length, fetch.next);
                let address = remote.address.wrapping_add(offset.into());
                Response {
                    header: header(opcode),
                    payload: Remote {
                        address,
                        length,
                        ..remote
                    },
                }
            }
        }
    }

    #[inline]
    fn accept(&mut self, header: &Header) {
        self.is_gap_reported = false;
        // A NAK that has not gone out yet still stands for the packets that were dropped.
        if matches!(self.owed, Some(Syndrome::NotReady(_))) {
            self.owed = Some(Syndrome::Sequence);
        }
        if header.ack_request && header.opcode.0 < Opcode::READ_REQUEST.0 {
            self.owed.get_or_insert(Syndrome::Ack);
        }
    }

    fn repeat(&mut self, header: &Header) {
        if header.opcode.0 < Opcode::READ_REQUEST.0 {
            self.owed.get_or_insert(Syndrome::Ack);
            return;
        }
        // One that is forgotten has completed, so this copy is merely late.
        let holds = |fetch: &Fetch| header.psn - fetch.first_psn < fetch.packets;
        if let Some(index) = self.fetches.iter().position(holds) {
            let fetch = &mut self.fetches[index];
            fetch.start = header.psn - fetch.first_psn;
            fetch.next = fetch.start;
            self.due = self.due.min(index);
        }
    }

    /// Executes the expected packet. False if it needs a receive request and there is none.
    #[inline]
    fn execute(
        &mut self,
        header: &Header,
        payload: &[u8],
        target: &mut impl Target,
    ) -> Result<bool, Fault> {
        match header.opcode {
            Opcode::READ_REQUEST | Opcode::COMPARE_SWAP | Opcode::FETCH_ADD => {
                self.fetch(header, payload, target).map(|()| true)
            }
            Opcode(code) if code < Opcode::READ_REQUEST.0 => self.store(header, payload, target),
            _ => Err(Fault::Unsupported),
        }
    }

    /// Executes a packet of a send or a write.
    #[inline]
    fn store(
        &mut self,
        header: &Header,
        payload: &[u8],
        target: &mut impl Target,
    ) -> Result<bool, Fault> {
        let is_write = header.opcode.0 >= Opcode::WRITE_FIRST.0;
        // The writes are numbered in the same order as the sends.
        let (is_first, is_last) = match Opcode(header.opcode.0 % Opcode::WRITE_FIRST.0) {
            Opcode::SEND_FIRST => (true, false),
            Opcode::SEND_MIDDLE => (false, false),
            Opcode::SEND_LAST | Opcode::SEND_LAST_IMMEDIATE => (false, true),
            _ => (true, true),
        };
        let Partial {
            write,
            received: offset,
        } = match self.partial {
            None if is_first => Partial {
                write: is_write.then_some(header.remote),
                received: 0,
            },
            Some(partial) if !is_first && partial.write.is_some() == is_write => partial,
            _ => return Err(Fault::OpcodeOrder),
        };
        let mtu = self.config.mtu.bytes() as usize;
        if payload.len() > mtu || (!is_last && payload.len() < mtu) {
            return Err(Fault::LengthMismatch);
        }
        let received = offset + payload.len() as u32;
        if write.map_or(received, |remote| remote.length) > MAX_MESSAGE {
            return Err(Fault::MessageTooLong);
        }
        let has_immediate = header.opcode.extensions() & extension::IMMEDIATE != 0;
        if let Some(remote) = write {
            if received > remote.length || (is_last && received < remote.length) {
                return Err(Fault::LengthMismatch);
            }
            // An empty write names no memory, so its key means nothing.
            if is_first && remote.length != 0 {
                target.check(remote, Access::Write)?;
            }
            if has_immediate && !target.take_receive()? {
                return Ok(false);
            }
            if !payload.is_empty() {
                target.write(
                    remote.key,
                    remote.address.wrapping_add(offset.into()),
                    payload,
                )?;
            }
        } else {
            if is_first && !target.take_receive()? {
                return Ok(false);
            }
            target.scatter(offset, payload)?;
        }
        if is_last && (has_immediate || !is_write) {
            let immediate = has_immediate.then_some(header.immediate);
            target.complete(Message {
                length: received,
                immediate,
                is_write,
                solicited: header.solicited,
            })?;
        }
        self.partial = (!is_last).then_some(Partial { write, received });
        self.msn = self.msn.wrapping_add(is_last.into());
        self.expected = self.expected + 1;
        Ok(true)
    }

    /// Executes a read or an atomic.
    fn fetch(
        &mut self,
        header: &Header,
        payload: &[u8],
        target: &mut impl Target,
    ) -> Result<(), Fault> {
        if self.partial.is_some() {
            return Err(Fault::OpcodeOrder);
        }
        if !payload.is_empty() {
            return Err(Fault::LengthMismatch);
        }
        if self.fetches.len() == self.config.read_depth.into() {
            self.fetches
                .pop_front_if(|oldest| oldest.was_answered)
                .ok_or(Fault::TooManyReads)?;
        }
        let remote = header.remote;
        let (answer, packets) = if header.opcode == Opcode::READ_REQUEST {
            match remote.length {
                0 => {}
                1..=MAX_MESSAGE => target.check(remote, Access::Read)?,
                _ => return Err(Fault::MessageTooLong),
            }
            (Answer::Read(remote), self.config.mtu.packets(remote.length))
        } else {
            if !remote.address.is_multiple_of(ATOMIC_SIZE.into()) {
                return Err(Fault::Misaligned);
            }
            let original =
                target.update(remote.key, remote.address, |old| match header.opcode {
                    Opcode::FETCH_ADD => Some(old.wrapping_add(header.swap)),
                    _ => (old == header.compare).then_some(header.swap),
                })?;
            (Answer::Atomic { original }, 1)
        };
        self.msn = self.msn.wrapping_add(1);
        let (first_psn, msn) = (self.expected, self.msn);
        self.fetches.push_back(Fetch {
            answer,
            first_psn,
            packets,
            msn,
            start: 0,
            next: 0,
            was_answered: false,
        });
        self.due = self
            .fetches
            .iter()
            .take_while(|fetch| !fetch.is_due())
            .count();
        self.expected = self.expected + packets;
        // Its response acknowledges all that came before.
        self.owed.take_if(|owed| *owed == Syndrome::Ack);
        Ok(())
    }
}
