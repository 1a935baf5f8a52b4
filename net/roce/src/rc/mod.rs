//! The reliable connected service: a [`Requester`] and a [`Responder`] at each end.
//!
//! Neither touches the wire. Each offers its next packet, and moves on when told that it was
//! sent, so a wire that pushes back loses nothing.

mod request;
mod requester;
mod responder;
mod syndrome;
mod target;

pub use request::{Fence, Operation, Request};
pub use requester::{Failure, Outgoing, Placement, Requester, RequesterConfig};
pub use responder::{Responder, ResponderConfig, Response};
pub use syndrome::{Nak, Syndrome};
pub use target::{Access, Denial, Fault, Message, Target};

/// The longest message.
pub const MAX_MESSAGE: u32 = 1 << 31;
/// The bytes that an atomic operates on, and their alignment.
pub const ATOMIC_SIZE: u32 = 8;

/// A path MTU: the payload of every packet but a message's last.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mtu {
    log2: u8,
}

impl Mtu {
    /// `None` unless `bytes` is a power of two from 256 to 4096.
    pub fn new(bytes: u32) -> Option<Self> {
        let is_valid = bytes.is_power_of_two() && (256..=4096).contains(&bytes);
        is_valid.then(|| Self {
            log2: bytes.ilog2() as u8,
        })
    }

    /// Its size.
    #[inline]
    pub fn bytes(self) -> u32 {
        1 << self.log2
    }

    /// The packets in a message of `length` bytes. An empty one still takes a packet.
    #[inline]
    pub fn packets(self, length: u32) -> u32 {
        (length.saturating_sub(1) >> self.log2) + 1
    }

    /// The offset and size of packet `index` in a message of `length` bytes.
    #[inline]
    fn segment(self, length: u32, index: u32) -> (u32, u32) {
        let offset = index << self.log2;
        (offset, (length - offset).min(self.bytes()))
    }
}

/// Recoverable events, summed over any number of QPs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// Times that the acknowledgement timer ran out.
    pub timeouts: u64,
    /// Sequence NAKs acted on.
    pub sequence_naks: u64,
    /// RNR NAKs acted on.
    pub rnr_naks: u64,
    /// Gaps found in the responses to reads and atomics.
    pub missing_responses: u64,
    /// Responses to nothing that is in flight.
    pub stray_responses: u64,
    /// Request packets that were sent again.
    pub retransmitted: u64,
    /// Request packets that arrived again.
    pub duplicates: u64,
    /// Request packets dropped because they came after a gap.
    pub out_of_sequence: u64,
    /// Messages that found no receive buffer.
    pub no_buffer: u64,
}
