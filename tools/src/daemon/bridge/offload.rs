//! What both directions of the TUN interface's offloads share: its header, and checksums.
//!
//! tun-rs turns the offloads on. Its own cutting and merging are not used, as the first wants all
//! its buffers at once, and the second allocates and copies for each packet.

use std::ops::Range;

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// `virtio_net_hdr`, which comes before each packet.
#[derive(Clone, Copy, Debug, Default, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Header {
    pub flags: u8,
    pub gso_type: u8,
    pub hdr_len: u16,
    pub gso_size: u16,
    pub csum_start: u16,
    pub csum_offset: u16,
}

const _: () = assert!(size_of::<Header>() == tun_rs::VIRTIO_NET_HDR_LEN);

/// The checksum field holds only the sum of the pseudo-header.
pub(super) const NEEDS_CSUM: u8 = 1;
pub(super) const GSO_NONE: u8 = 0;
pub(super) const GSO_TCPV4: u8 = 1;
pub(super) const GSO_TCPV6: u8 = 4;
pub(super) const GSO_UDP_L4: u8 = 5;

/// The largest IP packet.
pub(super) const MAX_PACKET: usize = 65_535;

pub(super) mod ipv4 {
    pub const LEN: usize = 20;
    /// Version 4, and no options.
    pub const PLAIN: u8 = 0x45;
    pub const LENGTH_AT: usize = 2;
    pub const ID_AT: usize = 4;
    pub const FRAGMENT_AT: usize = 6;
    pub const DONT_FRAGMENT: u16 = 0x4000;
    pub const PROTOCOL_AT: usize = 9;
    pub const CHECKSUM_AT: usize = 10;
    pub const ADDRESSES_AT: usize = 12;
}

pub(super) mod ipv6 {
    pub const LEN: usize = 40;
    pub const LENGTH_AT: usize = 4;
    pub const PROTOCOL_AT: usize = 6;
    pub const ADDRESSES_AT: usize = 8;
}

pub(super) mod tcp {
    pub const PROTOCOL: u8 = 6;
    pub const LEN: usize = 20;
    pub const SEQUENCE_AT: usize = 4;
    pub const OFFSET_AT: usize = 12;
    pub const FLAGS_AT: usize = 13;
    pub const CHECKSUM_AT: usize = 16;
    pub const FIN: u8 = 0x01;
    pub const PSH: u8 = 0x08;
    pub const ACK: u8 = 0x10;
    pub const CWR: u8 = 0x80;
}

pub(super) mod udp {
    pub const LEN: usize = 8;
    pub const LENGTH_AT: usize = 4;
    pub const CHECKSUM_AT: usize = 6;
}

pub(super) fn is_ipv6(packet: &[u8]) -> bool {
    packet.first().is_some_and(|first| first >> 4 == 6)
}

pub(super) fn word(bytes: &[u8], at: usize) -> u16 {
    u16::from_be_bytes([bytes[at], bytes[at + 1]])
}

pub(super) fn set_word(bytes: &mut [u8], at: usize, value: u16) {
    bytes[at..][..size_of::<u16>()].copy_from_slice(&value.to_be_bytes());
}

/// Where the TCP header is that starts at `start`, if all of it is there.
pub(super) fn tcp_header(packet: &[u8], start: usize) -> Option<Range<usize>> {
    let len = usize::from(packet.get(start + tcp::OFFSET_AT)? >> 4) * size_of::<u32>();
    (len >= tcp::LEN && start + len <= packet.len()).then_some(start..start + len)
}

/// Moves the sequence number of a TCP header on.
pub(super) fn advance_sequence(header: &mut [u8], bytes: usize) {
    if let Some(field) = header[tcp::SEQUENCE_AT..].first_chunk_mut() {
        *field = (u32::from_be_bytes(*field).wrapping_add(bytes as u32)).to_be_bytes();
    }
}

/// Makes the IP header, which fills `header`, that of a packet of `len` bytes.
pub(super) fn set_ip_length(header: &mut [u8], len: usize) {
    if is_ipv6(header) {
        set_word(header, ipv6::LENGTH_AT, (len - ipv6::LEN) as u16);
    } else {
        set_word(header, ipv4::LENGTH_AT, len as u16);
        set_word(header, ipv4::CHECKSUM_AT, 0);
        set_word(header, ipv4::CHECKSUM_AT, !sum(header));
    }
}

/// Completes a checksum at `at` that holds the sum of the pseudo-header.
pub(super) fn finish_checksum(transport: &mut [u8], at: usize) {
    // To UDP, zero means that there is none.
    let checksum = match !sum(transport) {
        0 => u16::MAX,
        checksum => checksum,
    };
    set_word(transport, at, checksum);
}

/// Adds in one's complement.
pub(super) fn add<const N: usize>(words: [u16; N]) -> u16 {
    fold(words.into_iter().map(u64::from).sum())
}

/// The one's complement sum of a packet's big-endian words, in a loop that the compiler vectorises.
pub(super) fn sum(bytes: &[u8]) -> u16 {
    let (words, odd) = bytes.as_chunks();
    let mut last = [0; size_of::<u64>()];
    last[..odd.len()].copy_from_slice(odd);
    let last = u64::from_le_bytes(last);
    let (mut all, mut high) = (last, last >> u32::BITS);
    for word in words.iter().map(|word| u64::from_le_bytes(*word)) {
        all = all.wrapping_add(word);
        high += word >> u32::BITS;
    }
    let low = all.wrapping_sub(high << u32::BITS);
    // The sum does not depend on byte order, so swap once, at the end.
    fold(low + high).swap_bytes()
}

fn fold(mut sum: u64) -> u16 {
    while sum > u16::MAX.into() {
        sum = (sum >> u16::BITS) + u64::from(sum as u16);
    }
    sum as u16
}
