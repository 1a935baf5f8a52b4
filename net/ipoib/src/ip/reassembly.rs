//! Putting the fragments of UDP datagrams together again, in buffers that are made once.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::rc::Rc;
use std::time::{Duration, Instant};

use smoltcp::storage::Assembler;
use smoltcp::wire::{Ipv4Packet, Ipv6Packet};

use super::fragment::Layout;
use super::udp::Datagram;
use super::{Envelope, Protocol};

/// How many datagrams may be incomplete or lent out at once.
const BUFFERS: usize = 64;
/// How many of them may be incomplete. The oldest gives way.
const MAX_INCOMPLETE: usize = 16;
/// Short, since IPv4's identifications soon repeat at this link's rates.
const TIME_LIMIT: Duration = Duration::from_secs(1);
const MAX_DATAGRAM: usize = u16::MAX as usize;

/// A reassembled datagram, from its UDP header on. The buffer is free again when this is dropped.
pub type Buffer = Rc<Vec<u8>>;

/// What the fragments of one datagram have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Key {
    source: IpAddr,
    destination: IpAddr,
    id: u32,
}

/// A fragment of a UDP datagram.
#[derive(Debug)]
pub struct UdpFragment<'a> {
    key: Key,
    layout: Layout<'a>,
}

impl<'a> UdpFragment<'a> {
    /// `None` for any other packet, a whole datagram included.
    pub fn parse(packet: &'a [u8]) -> Option<Self> {
        let layout = Layout::of(packet).filter(|layout| {
            layout.protocol == Protocol::Udp && (layout.offset > 0 || layout.has_more)
        })?;
        let destination = super::destination(packet)?;
        let source = if destination.is_ipv4() {
            let ip = Some(Ipv4Packet::new_unchecked(packet)).filter(|ip| ip.verify_checksum())?;
            ip.src_addr().into()
        } else {
            Ipv6Packet::new_unchecked(packet).src_addr().into()
        };
        let key = Key {
            source,
            destination,
            id: layout.id.unwrap_or(0),
        };
        Some(Self { key, layout })
    }

    /// The address that it was sent to.
    pub fn destination(&self) -> IpAddr {
        self.key.destination
    }

    /// The port that it was sent to. Only the first fragment has it.
    pub fn port(&self) -> Option<u16> {
        match (self.layout.offset, self.layout.data) {
            (0, &[_, _, high, low, ..]) => Some(u16::from_be_bytes([high, low])),
            _ => None,
        }
    }
}

/// What became of a fragment.
#[derive(Debug)]
pub enum Outcome {
    /// It has been copied, or counted as lost.
    Taken,
    /// Its datagram is not wanted here.
    Unwanted,
    /// It has completed this datagram, whose checksum is right.
    Whole(Datagram, Buffer),
}

#[derive(Debug)]
struct Incomplete {
    key: Key,
    expiry: Instant,
    /// `None` once it is given up. The entry stays, so that the loss is counted only once.
    buffer: Option<Buffer>,
    received: Assembler,
    /// Known from the last fragment.
    len: Option<usize>,
}

/// The datagrams whose fragments are arriving.
#[derive(Debug)]
pub struct Reassembly {
    /// All but those of incomplete datagrams. One with another reference is lent out.
    buffers: Vec<Buffer>,
    /// Oldest first.
    incomplete: VecDeque<Incomplete>,
    /// Datagrams whose first fragment was not wanted, oldest first, with whether the last has come.
    unwanted: VecDeque<(Key, bool)>,
    lost: u64,
}

impl Default for Reassembly {
    fn default() -> Self {
        let buffer = |_| Rc::new(Vec::with_capacity(MAX_DATAGRAM));
        Self {
            buffers: (0..BUFFERS).map(buffer).collect(),
            incomplete: VecDeque::with_capacity(MAX_INCOMPLETE),
            unwanted: VecDeque::with_capacity(MAX_INCOMPLETE),
            lost: 0,
        }
    }
}

impl Reassembly {
    /// Takes a fragment. `wants_port` is asked about the first of each datagram.
    pub fn add(
        &mut self,
        fragment: &UdpFragment,
        wants_port: impl FnOnce(u16) -> bool,
        now: Instant,
    ) -> Outcome {
        self.expire(now);
        let key = fragment.key;
        let index = self.incomplete.iter().position(|entry| entry.key == key);
        if let Some(port) = fragment.port() {
            self.unwanted.retain(|(unwanted, _)| *unwanted != key);
            if !wants_port(port) {
                if self.unwanted.len() == MAX_INCOMPLETE {
                    let ended = self.unwanted.iter().position(|&(_, has_ended)| has_ended);
                    self.unwanted.remove(ended.unwrap_or(0));
                }
                self.unwanted.push_back((key, false));
            }
        }
        if let Some((_, has_ended)) = self.unwanted.iter_mut().find(|entry| entry.0 == key) {
            *has_ended |= !fragment.layout.has_more;
            return Outcome::Unwanted;
        }
        let index = index.unwrap_or_else(|| self.begin(key, now));
        let entry = &mut self.incomplete[index];
        if entry.write(&fragment.layout).is_none() {
            self.lost += u64::from(entry.buffer.is_some());
            self.buffers.extend(entry.buffer.take());
        } else if entry.len == Some(entry.received.peek_front())
            && let Some(buffer) = self.incomplete.remove(index).and_then(|entry| entry.buffer)
        {
            self.buffers.push(Rc::clone(&buffer));
            let envelope = Envelope::new(key.source, key.destination, Protocol::Udp);
            match Datagram::parse_payload(&envelope, &buffer, 0..buffer.len()) {
                Some(datagram) => return Outcome::Whole(datagram, buffer),
                None => self.lost += 1,
            }
        }
        Outcome::Taken
    }

    /// Gives up the datagrams whose time has run out.
    pub fn expire(&mut self, now: Instant) {
        while self.next_expiry().is_some_and(|expiry| now >= expiry) {
            self.give_up_oldest();
        }
    }

    /// When [`expire`](Self::expire) next has work.
    pub fn next_expiry(&self) -> Option<Instant> {
        self.incomplete.front().map(|entry| entry.expiry)
    }

    /// How many datagrams have been given up since the last call.
    pub fn take_lost(&mut self) -> u64 {
        std::mem::take(&mut self.lost)
    }

    /// How many buffers are neither in use nor lent out.
    pub fn free_buffers(&self) -> usize {
        self.buffers.iter().filter(|buffer| is_free(buffer)).count()
    }

    fn begin(&mut self, key: Key, now: Instant) -> usize {
        if self.incomplete.len() == MAX_INCOMPLETE {
            self.give_up_oldest();
        }
        let free = self.buffers.iter().rposition(is_free);
        let mut buffer = free.map(|index| self.buffers.swap_remove(index));
        match buffer.as_mut().and_then(Rc::get_mut) {
            Some(bytes) => bytes.clear(),
            None => self.lost += 1,
        }
        self.incomplete.push_back(Incomplete {
            key,
            expiry: now + TIME_LIMIT,
            buffer,
            received: Assembler::new(),
            len: None,
        });
        self.incomplete.len() - 1
    }

    fn give_up_oldest(&mut self) {
        let buffer = self.incomplete.pop_front().and_then(|entry| entry.buffer);
        self.lost += u64::from(buffer.is_some());
        self.buffers.extend(buffer);
    }
}

impl Incomplete {
    /// `None` if the fragment contradicts the others, or leaves too many gaps.
    fn write(&mut self, fragment: &Layout) -> Option<()> {
        let bytes = Rc::get_mut(self.buffer.as_mut()?)?;
        let end = fragment.offset + fragment.data.len();
        if !fragment.has_more && *self.len.get_or_insert(end) != end {
            return None;
        }
        let filled = end.max(bytes.len());
        if filled > self.len.unwrap_or(MAX_DATAGRAM).min(MAX_DATAGRAM) {
            return None;
        }
        bytes.resize(filled, 0);
        bytes[fragment.offset..end].copy_from_slice(fragment.data);
        self.received.add(fragment.offset, fragment.data.len()).ok()
    }
}

fn is_free(buffer: &Buffer) -> bool {
    Rc::strong_count(buffer) == 1
}
