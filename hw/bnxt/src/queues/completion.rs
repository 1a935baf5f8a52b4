//! The completion queue, and the private copies of its entries.

use std::net::IpAddr;

use bnxt_dma::DmaSpace;
use bnxt_hsi::cqe::{self, SIZE, TYPE_TOGGLE_OFFSET, kind, receive_flags};
use bnxt_hsi::doorbell::Kind;
use bnxt_hsi::layout::{Decode, Value};
use bnxt_hsi::wqe::TAG_MASK;
use zerocopy::transmute;

use super::ring::{Ring, RingMemory, read_barrier};
use super::ringer::Bell;
use super::{RingAddress, RingError, Ringer, Snapshot, check_size};

/// The entries consumed between two doorbells. It divides the size of every ring.
const DOORBELL_INTERVAL: u32 = 128;
/// The doorbell's index has 24 bits.
const MAX_CAPACITY: u32 = (1 << 23) - DOORBELL_INTERVAL;

/// A completion queue.
#[derive(Debug)]
pub struct CompletionRing {
    entries: Ring<SIZE>,
    /// The bytes consumed, free-running.
    position: usize,
    /// The toggle of entries left from the lap before.
    stale: u64,
    bell: Bell,
    memory: RingMemory,
}

impl CompletionRing {
    /// Allocates a ring that cannot overrun while at most `capacity` entries wait in it.
    pub fn new(dma: &DmaSpace, capacity: u32) -> Result<Self, RingError> {
        check_size("the completion queue size", capacity, 1, MAX_CAPACITY)?;
        let size = (capacity + DOORBELL_INTERVAL).next_power_of_two();
        let len = size as usize * SIZE;
        let memory = RingMemory::new(dma, len, "a completion queue")?;
        Ok(Self {
            entries: memory.ring(0, len),
            position: 0,
            stale: 0,
            bell: Bell::new(Kind::Cq, size),
            memory,
        })
    }

    /// Its page list, for firmware.
    pub fn address(&self) -> RingAddress {
        self.memory.address()
    }

    /// Its size in entries, for firmware.
    pub fn size(&self) -> u32 {
        self.bell.size()
    }

    /// Names the queue that firmware made of it.
    pub fn set_id(&mut self, id: u32) {
        self.bell.set_id(id);
    }

    /// Its id.
    pub fn id(&self) -> u32 {
        self.bell.id()
    }

    /// How many entries have been consumed.
    #[inline(always)]
    pub fn consumed(&self) -> u64 {
        (self.position / SIZE) as u64
    }

    /// A copy of the next entry, if the card has written it.
    #[inline(always)]
    pub fn peek(&self) -> Option<Cqe> {
        let last = self.entries.load::<TYPE_TOGGLE_OFFSET>(self.position);
        if (last ^ self.stale) & u64::from(cqe::TOGGLE) == 0 {
            return None;
        }
        read_barrier();
        Some(Cqe([
            self.entries.load::<0>(self.position),
            self.entries.load::<8>(self.position),
            self.entries.load::<16>(self.position),
            last,
        ]))
    }

    /// Consumes the entry that [`peek`](Self::peek) gave. The card hears of it later, in bulk.
    #[inline(always)]
    pub fn advance(&mut self, ringer: &mut Ringer) {
        self.position = self.position.wrapping_add(SIZE);
        if self
            .position
            .is_multiple_of(DOORBELL_INTERVAL as usize * SIZE)
        {
            std::hint::cold_path();
            self.stale = u64::from(self.position & self.entries.len() != 0);
            ringer.ring(self.bell.at(self.consumed() as u32));
        }
    }

    /// A copy of the ring around the next entry. Only the card knows the producer's index.
    pub fn snapshot(&self) -> Snapshot {
        Snapshot::of(
            &self.entries,
            self.address(),
            SIZE,
            self.position,
            self.position,
        )
    }

    /// Lets its memory be used again, once firmware has destroyed the queue.
    pub fn release(self) {
        drop(self.entries);
        self.memory.release();
    }
}

/// A copy of one entry. Nothing in it has been checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cqe(pub [u64; 4]);

/// What an entry says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Completion {
    /// Sends have completed.
    Sent {
        /// The QP's handle.
        handle: u64,
        /// For the send ring to interpret.
        consumer: u16,
        /// A [`cqe::request_status`], or 0.
        status: u8,
    },
    /// A receive has completed.
    Received(Receipt),
    /// The QP has stopped.
    Terminal {
        /// The QP's handle.
        handle: u64,
        /// The sends before this index succeeded.
        consumer: Option<u16>,
    },
    /// A kind of entry that we never cause.
    Unknown,
}

/// The completion of a receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Receipt {
    /// The QP's handle.
    pub handle: u64,
    /// The receive's tag.
    pub tag: u32,
    /// The message's size, with the room for the IP header if it is a datagram.
    pub length: u32,
    /// A [`cqe::receive_status`], or 0.
    pub status: u8,
    /// Bits of [`receive_flags`].
    pub flags: u16,
    /// The immediate, if the message had one.
    pub immediate: Option<u32>,
    /// The sender's QP, if the message is a datagram.
    pub source_qpn: Option<u32>,
}

impl Receipt {
    /// A datagram's sender, from the room for the IP header at the start of its buffer.
    #[inline]
    pub fn source_address(&self, header: &[u8; cqe::GRH_SIZE]) -> IpAddr {
        /// An IPv4 header fills the second half of the room.
        const IPV4_SOURCE: usize = 20 + 12;
        const IPV6_SOURCE: usize = 8;
        if self.flags & receive_flags::IP_VERSION_MASK == receive_flags::IPV4 {
            std::array::from_fn::<u8, 4, _>(|at| header[IPV4_SOURCE + at]).into()
        } else {
            std::array::from_fn::<u8, 16, _>(|at| header[IPV6_SOURCE + at]).into()
        }
    }
}

impl Cqe {
    /// Its [`kind`].
    #[inline(always)]
    pub fn kind(&self) -> u8 {
        self.0[3] as u8 & cqe::KIND_MASK
    }

    /// Whether it completes, with success, the receive of a send: a datagram or an RC message, in
    /// a buffer from an SRQ or not, as `SRQ_FLAG` says.
    #[inline(always)]
    pub fn is_message<const DATAGRAM: bool, const SRQ_FLAG: u16>(&self) -> bool {
        let word = |type_toggle: u8, status: u8, flags: u16| {
            u32::from(type_toggle) | u32::from(status) << 8 | u32::from(flags) << 16
        };
        let (kind, write_flag) = match DATAGRAM {
            true => (kind::RECEIVE_UD, 0),
            false => (kind::RECEIVE_RC, receive_flags::RDMA_WRITE),
        };
        let checked = word(cqe::KIND_MASK, u8::MAX, receive_flags::SRQ | write_flag);
        self.0[3] as u32 & checked == word(kind, cqe::STATUS_OK, SRQ_FLAG)
    }

    #[inline(always)]
    fn bytes(&self) -> [u8; SIZE] {
        transmute!(self.0.map(u64::to_le))
    }

    /// What it says.
    #[inline(always)]
    pub fn parse(&self) -> Completion {
        match self.kind() {
            kind::REQUEST => {
                let entry: cqe::Request = transmute!(self.bytes());
                Completion::Sent {
                    handle: entry.qp_handle.get(),
                    consumer: entry.sq_consumer.get(),
                    status: entry.status,
                }
            }
            kind::RECEIVE_RC => Completion::Received(self.receipt(false)),
            kind::RECEIVE_UD => Completion::Received(self.receipt(true)),
            kind::TERMINAL => {
                let entry: cqe::Terminal = transmute!(self.bytes());
                Completion::Terminal {
                    handle: entry.qp_handle.get(),
                    consumer: Some(entry.sq_consumer.get()).filter(|&at| at != cqe::NO_INDEX),
                }
            }
            _ => Completion::Unknown,
        }
    }

    /// Reads it as the completion of a datagram's receive, or else of an RC message's.
    #[inline(always)]
    pub fn receipt(&self, datagram: bool) -> Receipt {
        // The two layouts agree on every field but the length and the source.
        let rc: cqe::ReceiveRc = transmute!(self.bytes());
        let ud: cqe::ReceiveUd = transmute!(self.bytes());
        let flags = rc.flags.get();
        Receipt {
            handle: rc.qp_handle.get(),
            tag: rc.tag.get() & TAG_MASK,
            length: match datagram {
                true => (ud.length.get() & cqe::ReceiveUd::LENGTH_MASK).into(),
                false => rc.length.get(),
            },
            status: rc.status,
            flags,
            immediate: (flags & receive_flags::IMMEDIATE != 0).then_some(rc.immediate.get()),
            source_qpn: datagram.then(|| ud.source_qpn()),
        }
    }

    /// Its kind in words, and its fields by name.
    pub fn decode(&self) -> (&'static str, Vec<(String, Value)>) {
        macro_rules! fields {
            ($layout:ty) => {{
                let entry: $layout = transmute!(self.bytes());
                entry.decode()
            }};
        }
        match self.kind() {
            kind::REQUEST => ("req", fields!(cqe::Request)),
            kind::RECEIVE_RC => ("res_rc", fields!(cqe::ReceiveRc)),
            kind::RECEIVE_UD => ("res_ud", fields!(cqe::ReceiveUd)),
            kind::TERMINAL => ("terminal", fields!(cqe::Terminal)),
            _ => ("unknown", fields!(cqe::Base)),
        }
    }
}
