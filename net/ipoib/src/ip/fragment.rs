//! Cutting a packet to fit a smaller MTU (RFC 791, RFC 8200 §4.5).

use std::ops::Range;

use smoltcp::wire::{Ipv4Packet, Ipv6Packet};

use super::{IPV4_HEADER_LEN, IPV6_HEADER_LEN, Protocol};

const OFFSET_UNIT: usize = 8;
const OPTION_END: u8 = 0;
const OPTION_NO_OP: u8 = 1;
/// Set in the type of an option that every fragment repeats.
const OPTION_COPIED: u8 = 0x80;
const IPV6_NEXT_HEADER_AT: usize = 6;
const IPV6_EXTENSION_UNIT: usize = 8;
const IPV6_FRAGMENT_HEADER_LEN: usize = 8;
const IPV6_MORE_FRAGMENTS: u16 = 1;

/// A packet as fragmentation sees it, whether it is whole or a fragment already.
#[derive(Clone, Debug)]
pub(super) struct Layout<'a> {
    /// What every fragment repeats. IPv6's fragment header is not part of it.
    pub headers: &'a [u8],
    /// IPv6 only: where in those the type of the following header is.
    next_header_at: Option<usize>,
    pub protocol: Protocol,
    pub data: &'a [u8],
    /// Where the data belongs in the original packet's.
    pub offset: usize,
    pub has_more: bool,
    /// `None` if the sender did not choose one.
    pub id: Option<u32>,
}

impl<'a> Layout<'a> {
    pub fn of(packet: &'a [u8]) -> Option<Self> {
        if super::destination(packet)?.is_ipv6() {
            return Self::of_ipv6(packet);
        }
        let ip = Ipv4Packet::new_checked(packet).ok()?;
        Some(Self {
            headers: &packet[..ip.header_len().into()],
            next_header_at: None,
            protocol: ip.next_header(),
            data: ip.payload(),
            offset: ip.frag_offset().into(),
            has_more: ip.more_frags(),
            id: (ip.ident() != 0 || !ip.dont_frag()).then_some(ip.ident().into()),
        })
        .filter(|this| this.headers.len() >= IPV4_HEADER_LEN)
    }

    fn of_ipv6(packet: &'a [u8]) -> Option<Self> {
        let packet = &packet[..Ipv6Packet::new_checked(packet).ok()?.total_len()];
        let (mut next_header_at, mut headers_len) = (IPV6_NEXT_HEADER_AT, IPV6_HEADER_LEN);
        if Protocol::from(packet[next_header_at]) == Protocol::HopByHop {
            next_header_at = headers_len;
            headers_len += (usize::from(*packet.get(headers_len + 1)?) + 1) * IPV6_EXTENSION_UNIT;
        }
        let (headers, data) = packet.split_at_checked(headers_len)?;
        let whole = Self {
            headers,
            next_header_at: Some(next_header_at),
            protocol: headers[next_header_at].into(),
            data,
            offset: 0,
            has_more: false,
            id: None,
        };
        if whole.protocol != Protocol::Ipv6Frag {
            return Some(whole);
        }
        let (&[protocol, _, high, low, id @ ..], data) =
            data.split_first_chunk::<IPV6_FRAGMENT_HEADER_LEN>()?;
        let position = u16::from_be_bytes([high, low]);
        Some(Self {
            protocol: protocol.into(),
            data,
            offset: usize::from(position) / OFFSET_UNIT * OFFSET_UNIT,
            has_more: position & IPV6_MORE_FRAGMENTS != 0,
            id: Some(u32::from_be_bytes(id)),
            ..whole
        })
    }

    fn fragment_headers_len(&self) -> usize {
        self.headers.len() + self.next_header_at.map_or(0, |_| IPV6_FRAGMENT_HEADER_LEN)
    }
}

/// One piece of a packet.
#[derive(Clone, Debug)]
pub struct Fragment<'a> {
    packet: Layout<'a>,
    part: Range<usize>,
    id: u32,
}

impl<'a> Fragment<'a> {
    /// The longest piece within `mtu` that starts `offset` bytes into the payload of `packet`, as a
    /// router would cut it. `None` for IPv6, with "don't fragment", or if it cannot be cut.
    pub fn new(packet: &'a [u8], offset: usize, mtu: usize) -> Option<Self> {
        super::ipv4_destination(packet)?;
        Self::forced(packet, offset, mtu, 0)
            .filter(|_| !Ipv4Packet::new_unchecked(packet).dont_frag())
    }

    /// As [`new`](Self::new), but as the sender would cut it: any packet of either family. `id`
    /// identifies the pieces of one that has no identification.
    pub fn forced(packet: &'a [u8], offset: usize, mtu: usize, id: u32) -> Option<Self> {
        let packet = Layout::of(packet)?;
        let len = packet.data.len();
        let room = mtu.checked_sub(packet.fragment_headers_len())? / OFFSET_UNIT * OFFSET_UNIT;
        let offsets_fit = packet.offset + len <= usize::from(u16::MAX);
        (offsets_fit && room > 0 && offset < len).then(|| Self {
            part: offset..len.min(offset + room),
            id: packet.id.unwrap_or(id),
            packet,
        })
    }

    /// Bytes that [`write`](Self::write) needs.
    pub fn packet_len(&self) -> usize {
        self.packet.fragment_headers_len() + self.part.len()
    }

    /// The offset of the following piece, unless this is the last.
    pub fn next_offset(&self) -> Option<usize> {
        (self.part.end < self.packet.data.len()).then_some(self.part.end)
    }

    /// Fills `out`, of [`packet_len`](Self::packet_len) bytes, with the piece.
    pub fn write(&self, out: &mut [u8]) {
        let (headers, data) = out.split_at_mut(self.packet.fragment_headers_len());
        let (repeated, fragment_header) = headers.split_at_mut(self.packet.headers.len());
        repeated.copy_from_slice(self.packet.headers);
        data.copy_from_slice(&self.packet.data[self.part.clone()]);
        let offset = (self.packet.offset + self.part.start) as u16;
        let has_more = self.packet.has_more || self.next_offset().is_some();
        if let Some(next_header_at) = self.packet.next_header_at {
            let [high, low] = (offset | (IPV6_MORE_FRAGMENTS * u16::from(has_more))).to_be_bytes();
            let [a, b, c, d] = self.id.to_be_bytes();
            let protocol = self.packet.protocol.into();
            fragment_header.copy_from_slice(&[protocol, 0, high, low, a, b, c, d]);
            repeated[next_header_at] = Protocol::Ipv6Frag.into();
            let payload_len = self.packet_len() - IPV6_HEADER_LEN;
            return Ipv6Packet::new_unchecked(repeated).set_payload_len(payload_len as u16);
        }
        if self.part.start > 0 {
            blank_uncopied_options(&mut repeated[IPV4_HEADER_LEN..]);
        }
        let mut ip = Ipv4Packet::new_unchecked(repeated);
        ip.set_total_len(self.packet_len() as u16);
        ip.set_ident(self.id as u16);
        ip.set_dont_frag(false);
        ip.set_frag_offset(offset);
        ip.set_more_frags(has_more);
        ip.fill_checksum();
    }
}

fn blank_uncopied_options(mut options: &mut [u8]) {
    loop {
        let len = match *options {
            [] | [OPTION_END, ..] => return,
            [OPTION_NO_OP, ..] => 1,
            [_, len @ 2..=u8::MAX, ..] if usize::from(len) <= options.len() => len.into(),
            _ => return,
        };
        let (option, rest) = options.split_at_mut(len);
        if option[0] & OPTION_COPIED == 0 {
            option.fill(OPTION_NO_OP);
        }
        options = rest;
    }
}
