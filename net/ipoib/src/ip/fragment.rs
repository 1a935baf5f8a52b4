//! Cutting an IPv4 packet to fit a smaller MTU (RFC 791).

use std::ops::Range;

use smoltcp::wire::Ipv4Packet;

use super::IPV4_HEADER_LEN;

const OFFSET_UNIT: usize = 8;
const OPTION_END: u8 = 0;
const OPTION_NO_OP: u8 = 1;
/// Set in the type of an option that every fragment repeats.
const OPTION_COPIED: u8 = 0x80;

/// One piece of an IPv4 packet.
#[derive(Clone, Debug)]
pub struct Fragment<'a> {
    packet: Ipv4Packet<&'a [u8]>,
    payload: Range<usize>,
}

impl<'a> Fragment<'a> {
    /// The longest piece within `mtu` that starts `offset` bytes into the payload of `packet`.
    /// `None` if the packet must not or cannot be cut.
    pub fn new(packet: &'a [u8], offset: usize, mtu: usize) -> Option<Self> {
        super::ipv4_destination(packet)?;
        let packet = Ipv4Packet::new_checked(packet).ok()?;
        let len = packet.payload().len();
        let room = mtu.checked_sub(packet.header_len().into())? / OFFSET_UNIT * OFFSET_UNIT;
        let offsets_fit = usize::from(packet.frag_offset()) + len <= usize::from(u16::MAX);
        let possible = !packet.dont_frag() && offsets_fit && room > 0 && offset < len;
        possible.then(|| Self {
            packet,
            payload: offset..len.min(offset + room),
        })
    }

    /// Bytes that [`write`](Self::write) needs.
    pub fn packet_len(&self) -> usize {
        usize::from(self.packet.header_len()) + self.payload.len()
    }

    /// The offset of the following piece, unless this is the last.
    pub fn next_offset(&self) -> Option<usize> {
        (self.payload.end < self.packet.payload().len()).then_some(self.payload.end)
    }

    /// Fills `out`, of [`packet_len`](Self::packet_len) bytes, with the piece.
    pub fn write(&self, out: &mut [u8]) {
        let (header, payload) = out.split_at_mut(self.packet.header_len().into());
        header.copy_from_slice(&self.packet.as_ref()[..header.len()]);
        payload.copy_from_slice(&self.packet.payload()[self.payload.clone()]);
        if self.payload.start > 0 {
            blank_uncopied_options(&mut header[IPV4_HEADER_LEN..]);
        }
        let mut ip = Ipv4Packet::new_unchecked(header);
        ip.set_total_len(self.packet_len() as u16);
        ip.set_frag_offset(self.packet.frag_offset() + self.payload.start as u16);
        ip.set_more_frags(self.packet.more_frags() || self.next_offset().is_some());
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
