//! The InfiniBand transport headers.

use crate::opcode::extension;
use crate::{Opcode, Psn};

/// The default partition, with full membership.
pub const DEFAULT_PKEY: u16 = 0xffff;
/// The bytes in the base transport header.
pub(crate) const BASE_SIZE: usize = 12;

const PKEY_FULL_MEMBER: u16 = 0x8000;
const SOLICITED: u8 = 0x80;
const MIGRATED: u8 = 0x40;
const PAD_SHIFT: u32 = 4;
const PAD_MASK: u8 = 0x3;
const VERSION_MASK: u8 = 0x0f;
const ACK_REQUEST: u8 = 0x80;
const LOW_24_BITS: u32 = 0x00ff_ffff;

/// A stretch of the responder's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs, reason = "named as in verbs")]
pub struct Remote {
    pub address: u64,
    pub key: u32,
    pub length: u32,
}

/// The base transport header and its extensions. Fields that the opcode lacks are zero when
/// parsed, and ignored when written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs, reason = "named as in the InfiniBand specification")]
pub struct Header {
    pub opcode: Opcode,
    pub solicited: bool,
    pub migrated: bool,
    pub ack_request: bool,
    /// The FECN and BECN bits, in place.
    pub congestion: u8,
    pub pkey: u16,
    pub dest_qpn: u32,
    pub psn: Psn,
    pub qkey: u32,
    pub source_qpn: u32,
    /// An atomic has no length.
    pub remote: Remote,
    /// The value to swap in or to add.
    pub swap: u64,
    pub compare: u64,
    pub syndrome: u8,
    pub msn: u32,
    /// What an atomic found in memory.
    pub original: u64,
    /// Immediate data, or the key to invalidate.
    pub immediate: u32,
}

impl Header {
    /// A header in the default partition.
    #[inline]
    pub fn new(opcode: Opcode, dest_qpn: u32, psn: Psn) -> Self {
        Self {
            opcode,
            migrated: true,
            pkey: DEFAULT_PKEY,
            dest_qpn,
            psn,
            ..Self::default()
        }
    }

    /// Whether a full member of the default partition may accept it.
    #[inline]
    pub fn is_in_default_partition(&self) -> bool {
        self.pkey | PKEY_FULL_MEMBER == DEFAULT_PKEY
    }

    /// Splits a UDP payload, less its ICRC, into headers and the payload without its padding.
    #[inline(always)]
    pub(crate) fn parse(mut bytes: &[u8]) -> Option<(Self, &[u8])> {
        let bytes = &mut bytes;
        let ([opcode], [flags]) = (take(bytes)?, take(bytes)?);
        let pkey = u16::from_be_bytes(take(bytes)?);
        let (congestion, dest_qpn) = split(take(bytes)?);
        let (ack_request, psn) = split(take(bytes)?);
        if flags & VERSION_MASK != 0 {
            return None;
        }
        let mut header = Self {
            opcode: Opcode(opcode),
            solicited: flags & SOLICITED != 0,
            migrated: flags & MIGRATED != 0,
            ack_request: ack_request & ACK_REQUEST != 0,
            congestion,
            pkey,
            dest_qpn,
            psn: Psn::new(psn),
            ..Self::default()
        };
        header.parse_extensions(bytes)?;
        let length = bytes
            .len()
            .checked_sub((flags >> PAD_SHIFT & PAD_MASK).into())?;
        Some((header, &bytes[..length]))
    }

    #[inline(always)]
    fn parse_extensions(&mut self, bytes: &mut &[u8]) -> Option<()> {
        let extensions = self.opcode.extensions();
        if extensions & extension::DATAGRAM != 0 {
            self.qkey = u32::from_be_bytes(take(bytes)?);
            self.source_qpn = split(take(bytes)?).1;
        }
        if extensions & (extension::RDMA | extension::ATOMIC) != 0 {
            self.remote.address = u64::from_be_bytes(take(bytes)?);
            self.remote.key = u32::from_be_bytes(take(bytes)?);
            if extensions & extension::RDMA != 0 {
                self.remote.length = u32::from_be_bytes(take(bytes)?);
            } else {
                self.swap = u64::from_be_bytes(take(bytes)?);
                self.compare = u64::from_be_bytes(take(bytes)?);
            }
        }
        if extensions & extension::ACK != 0 {
            (self.syndrome, self.msn) = split(take(bytes)?);
            if extensions & extension::ATOMIC_ACK != 0 {
                self.original = u64::from_be_bytes(take(bytes)?);
            }
        }
        if extensions & extension::IMMEDIATE != 0 {
            self.immediate = u32::from_be_bytes(take(bytes)?);
        }
        Some(())
    }

    /// Writes the headers at the start of `room`, and returns the rest.
    #[inline(always)]
    pub(crate) fn write<'a>(&self, mut room: &'a mut [u8], padding: u8) -> &'a mut [u8] {
        let bit = |is_set: bool, bit: u8| if is_set { bit } else { 0 };
        let flags =
            bit(self.solicited, SOLICITED) | bit(self.migrated, MIGRATED) | padding << PAD_SHIFT;
        let [pkey_high, pkey_low] = self.pkey.to_be_bytes();
        put(&mut room, [self.opcode.0, flags, pkey_high, pkey_low]);
        put(&mut room, join(self.congestion, self.dest_qpn));
        put(
            &mut room,
            join(bit(self.ack_request, ACK_REQUEST), self.psn.get()),
        );
        let extensions = self.opcode.extensions();
        if extensions & extension::DATAGRAM != 0 {
            put(&mut room, self.qkey.to_be_bytes());
            put(&mut room, join(0, self.source_qpn));
        }
        if extensions & (extension::RDMA | extension::ATOMIC) != 0 {
            put(&mut room, self.remote.address.to_be_bytes());
            put(&mut room, self.remote.key.to_be_bytes());
            if extensions & extension::RDMA != 0 {
                put(&mut room, self.remote.length.to_be_bytes());
            } else {
                put(&mut room, self.swap.to_be_bytes());
                put(&mut room, self.compare.to_be_bytes());
            }
        }
        if extensions & extension::ACK != 0 {
            put(&mut room, join(self.syndrome, self.msn));
            if extensions & extension::ATOMIC_ACK != 0 {
                put(&mut room, self.original.to_be_bytes());
            }
        }
        if extensions & extension::IMMEDIATE != 0 {
            put(&mut room, self.immediate.to_be_bytes());
        }
        room
    }
}

#[inline(always)]
fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    let (first, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    Some(*first)
}

#[inline(always)]
fn put<const N: usize>(room: &mut &mut [u8], bytes: [u8; N]) {
    let (first, rest) = std::mem::take(room).split_at_mut(N);
    first.copy_from_slice(&bytes);
    *room = rest;
}

/// Splits a word into its top byte and the 24-bit number below.
#[inline(always)]
fn split(word: [u8; 4]) -> (u8, u32) {
    (word[0], u32::from_be_bytes(word) & LOW_24_BITS)
}

#[inline(always)]
fn join(top: u8, number: u32) -> [u8; 4] {
    (u32::from(top) << 24 | number & LOW_24_BITS).to_be_bytes()
}
