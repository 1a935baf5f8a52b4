//! Bounded copies of rings, which a core can take without allocating.

use bnxt_hsi::layout::{Decode, Value};
use bnxt_hsi::wqe::{self, flags, kind};
use zerocopy::transmute;

use super::RingAddress;
use super::ring::Ring;

/// How much of a ring a snapshot keeps.
pub const SNAPSHOT_BYTES: usize = 512;
/// How much of that lies before the consumer, to show what completed last.
const HISTORY_BYTES: usize = 128;

/// A ring's geometry and indices, with the entries around its consumer.
#[derive(Clone, Debug)]
pub struct Snapshot {
    /// The level of its page list.
    pub level: u8,
    /// The bytes in each entry.
    pub stride: u32,
    /// The entries in the ring.
    pub size: u32,
    /// The producer's index.
    pub producer: u32,
    /// The consumer's index.
    pub consumer: u32,
    /// The index of the first entry copied.
    pub first: u32,
    len: usize,
    bytes: [u8; SNAPSHOT_BYTES],
}

impl Snapshot {
    /// `producer` and `consumer` are positions in bytes.
    pub(super) fn of<const UNIT: usize>(
        ring: &Ring<UNIT>,
        address: RingAddress,
        (size, stride): (u32, usize),
        producer: usize,
        consumer: usize,
    ) -> Self {
        let index = |position| (ring.offset(position) / stride) as u32;
        let first = consumer.saturating_sub(HISTORY_BYTES.next_multiple_of(stride));
        let len = ring.len().min(SNAPSHOT_BYTES);
        let mut bytes = [0; SNAPSHOT_BYTES];
        ring.copy_out(first, &mut bytes[..len]);
        Self {
            level: address.level,
            stride: stride as u32,
            size,
            producer: index(producer),
            consumer: index(consumer),
            first: index(first),
            len,
            bytes,
        }
    }

    /// The entries that were copied.
    pub fn entries(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

/// The start of one WQE: its header and its first scatter/gather entry.
#[derive(Clone, Copy, Debug)]
pub struct WqeCopy([[u8; 32]; 2]);

impl WqeCopy {
    pub(super) fn of<const UNIT: usize>(ring: &Ring<UNIT>, position: usize) -> Self {
        let mut copy = Self([[0; _]; _]);
        ring.copy_out(position, copy.0.as_flattened_mut());
        copy
    }

    /// Its kind in words, and its fields by name.
    pub fn decode(&self) -> (&'static str, Vec<(String, Value)>) {
        let [header, data] = self.0;
        macro_rules! fields {
            ($layout:ty) => {{
                let header: $layout = transmute!(header);
                header.decode()
            }};
        }
        let send: wqe::Send = transmute!(header);
        let mut fields = match send.wqe_type {
            kind::WRITE | kind::WRITE_WITH_IMMEDIATE | kind::READ => fields!(wqe::Rdma),
            kind::COMPARE_AND_SWAP | kind::FETCH_AND_ADD => fields!(wqe::Atomic),
            kind::RECEIVE => fields!(wqe::Receive),
            _ => send.decode(),
        };
        if send.flags & flags::INLINE == 0 && usize::from(send.wqe_size) > wqe::HEADER_SLOTS {
            let [segment, _]: [wqe::Sge; 2] = transmute!(data);
            segment.decode_into("sge", &mut fields);
        }
        (kind::name(send.wqe_type), fields)
    }
}
