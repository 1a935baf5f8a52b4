//! Segmentation offload: the kernel gives up to 64 KiB of a flow at once, and leaves us its sums.

use std::ops::Range;

use super::offload::*;

/// How to make the packets that one read from the kernel stands for, and how far that has got.
#[derive(Clone, Debug)]
pub(super) struct Segments {
    header: Header,
    /// The bytes that every packet starts with.
    headers_len: usize,
    /// The payload that is left, and how much of it a packet takes.
    rest: Range<usize>,
    size: usize,
}

impl Segments {
    /// `None` if `header` does not fit `whole`.
    pub(super) fn new(header: Header, whole: &[u8]) -> Option<Self> {
        let (start, offset) = (header.csum_start.into(), usize::from(header.csum_offset));
        let needs_sum = header.flags & NEEDS_CSUM != 0;
        let (headers_len, size) = match (header.gso_type, offset) {
            (GSO_NONE, _) => (0, whole.len()),
            (GSO_TCPV4 | GSO_TCPV6, tcp::CHECKSUM_AT) => {
                (tcp_header(whole, start)?.end, header.gso_size.into())
            }
            (GSO_UDP_L4, udp::CHECKSUM_AT) => (start + udp::LEN, header.gso_size.into()),
            _ => return None,
        };
        let ip_len = if is_ipv6(whole) { ipv6::LEN } else { ipv4::LEN };
        let is_sound = (size > 0 && headers_len < whole.len() && whole.len() <= MAX_PACKET)
            && (!needs_sum || start + offset + size_of::<u16>() <= whole.len())
            && (header.gso_type == GSO_NONE || needs_sum && start >= ip_len);
        is_sound.then_some(Self {
            header,
            headers_len,
            rest: headers_len..whole.len(),
            size,
        })
    }

    /// How many packets are still to be made.
    pub(super) fn count(&self) -> usize {
        self.rest.len().div_ceil(self.size)
    }

    /// The parts of the whole that the next packet is a copy of.
    pub(super) fn next_parts(&self) -> [Range<usize>; 2] {
        let end = self.rest.end.min(self.rest.start + self.size);
        [0..self.headers_len, self.rest.start..end]
    }

    /// Makes that copy a packet of its own, and moves on.
    pub(super) fn finish(&mut self, packet: &mut [u8]) {
        let (start, at) = (self.header.csum_start.into(), self.header.csum_offset);
        let before = self.rest.start - self.headers_len;
        self.rest.start += packet.len() - self.headers_len;
        if self.header.gso_type != GSO_NONE {
            self.fit_headers(packet, before);
        }
        if self.header.flags & NEEDS_CSUM != 0 {
            finish_checksum(&mut packet[start..], at.into());
        }
    }

    /// For a packet that follows `before` bytes of payload.
    fn fit_headers(&self, packet: &mut [u8], before: usize) {
        let (ip, transport) = packet.split_at_mut(self.header.csum_start.into());
        if !is_ipv6(ip) {
            let id = word(ip, ipv4::ID_AT).wrapping_add((before / self.size) as u16);
            set_word(ip, ipv4::ID_AT, id);
        }
        set_ip_length(ip, ip.len() + transport.len());
        let (old_len, len) = ((self.rest.end - ip.len()) as u16, transport.len() as u16);
        if self.header.gso_type == GSO_UDP_L4 {
            set_word(transport, udp::LENGTH_AT, len);
        } else {
            advance_sequence(transport, before);
            if before > 0 {
                transport[tcp::FLAGS_AT] &= !tcp::CWR;
            }
            if !self.rest.is_empty() {
                transport[tcp::FLAGS_AT] &= !(tcp::FIN | tcp::PSH);
            }
        }
        // The kernel's sum has the final destination, which a routing header would hide from us.
        let at = self.header.csum_offset.into();
        set_word(transport, at, add([word(transport, at), !old_len, len]));
    }
}
