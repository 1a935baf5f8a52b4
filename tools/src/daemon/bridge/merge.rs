//! Receive offload: consecutive TCP segments go to the kernel as one packet, in one write.
//!
//! The kernel does not check the sums of such a packet, so they are checked here. Whatever fails
//! goes alone and unchanged, for the kernel to judge.

use std::ops::Deref;

use super::offload::*;

/// Of IPv6, and of TCP with all its options.
const MAX_HEADERS: usize = ipv6::LEN + 60;

/// A packet's IP and TCP headers.
#[derive(Clone, Copy)]
struct Headers {
    bytes: [u8; MAX_HEADERS],
    tcp_at: usize,
    len: usize,
}

impl Headers {
    /// `None` unless `packet` is a plain TCP segment with data, whose lengths and sums are right.
    fn of(packet: &[u8]) -> Option<Self> {
        let start: &[u8; ipv6::LEN] = packet.first_chunk()?;
        let (tcp_at, is_plain) = if is_ipv6(start) {
            let is_plain = start[ipv6::PROTOCOL_AT] == tcp::PROTOCOL
                && ipv6::LEN + usize::from(word(start, ipv6::LENGTH_AT)) == packet.len();
            (ipv6::LEN, is_plain)
        } else {
            let is_plain = (start[0], start[ipv4::PROTOCOL_AT]) == (ipv4::PLAIN, tcp::PROTOCOL)
                && usize::from(word(start, ipv4::LENGTH_AT)) == packet.len()
                && word(start, ipv4::FRAGMENT_AT) & !ipv4::DONT_FRAGMENT == 0
                && sum(&start[..ipv4::LEN]) == u16::MAX;
            (ipv4::LEN, is_plain)
        };
        let len = tcp_header(packet, tcp_at).filter(|_| is_plain)?.end;
        if len == packet.len() || packet[tcp_at + tcp::FLAGS_AT] & !tcp::PSH != tcp::ACK {
            return None;
        }
        let mut bytes = [0; MAX_HEADERS];
        bytes[..len].copy_from_slice(&packet[..len]);
        let headers = Self { bytes, tcp_at, len };
        (add([headers.pseudo_sum(packet.len()), sum(&packet[tcp_at..])]) == u16::MAX)
            .then_some(headers)
    }

    /// For a packet of `len` bytes.
    fn pseudo_sum(&self, len: usize) -> u16 {
        let addresses = match is_ipv6(&self.bytes) {
            true => ipv6::ADDRESSES_AT..ipv6::LEN,
            false => ipv4::ADDRESSES_AT..ipv4::LEN,
        };
        let tcp_len = (len - self.tcp_at) as u16;
        add([sum(&self.bytes[addresses]), tcp::PROTOCOL.into(), tcp_len])
    }

    fn flags(&mut self) -> &mut u8 {
        &mut self.bytes[self.tcp_at + tcp::FLAGS_AT]
    }

    /// Whether `next` is what cutting would make as segment `index`, after `before` bytes of data.
    /// It compares only the headers, and not their lengths and sums.
    fn leads_to(&self, next: &[u8], index: usize, before: usize) -> bool {
        let (mut expected, tcp_at) = (self.bytes, self.tcp_at);
        let Some(next) = next.get(..self.len) else {
            return false;
        };
        let mut take = |at| set_word(&mut expected, at, word(next, at));
        take(tcp_at + tcp::CHECKSUM_AT);
        if is_ipv6(&self.bytes) {
            take(ipv6::LENGTH_AT);
        } else {
            take(ipv4::LENGTH_AT);
            take(ipv4::CHECKSUM_AT);
            let id = word(&self.bytes, ipv4::ID_AT).wrapping_add(index as u16);
            set_word(&mut expected, ipv4::ID_AT, id);
        }
        advance_sequence(&mut expected[tcp_at..], before);
        expected[tcp_at + tcp::FLAGS_AT] |= next[tcp_at + tcp::FLAGS_AT] & tcp::PSH;
        expected[..self.len] == *next
    }
}

/// The packets of one write.
pub(super) struct Run {
    pub count: usize,
    pub header: Header,
    /// They stand in for those of each packet.
    headers: Option<Headers>,
}

impl Run {
    /// The longest that starts `packets`, which is not empty.
    pub(super) fn of(packets: &[impl Deref<Target = [u8]>]) -> Self {
        let Some(mut headers) = Headers::of(&packets[0]) else {
            return Self {
                count: 1,
                header: Header::default(),
                headers: None,
            };
        };
        let size = packets[0].len() - headers.len;
        let (mut count, mut data) = (1, size);
        while let Some(next) = packets.get(count)
            && *headers.flags() & tcp::PSH == 0
            && data == count * size
            && next.len() <= packets[0].len().min(MAX_PACKET.saturating_sub(data))
            && headers.leads_to(next, count, data)
            && let Some(mut last) = Headers::of(next)
        {
            *headers.flags() = *last.flags();
            (count, data) = (count + 1, data + next.len() - headers.len);
        }
        let (len, tcp_at) = (headers.len + data, headers.tcp_at);
        let pseudo_sum = headers.pseudo_sum(len);
        set_ip_length(&mut headers.bytes[..tcp_at], len);
        set_word(&mut headers.bytes, tcp_at + tcp::CHECKSUM_AT, pseudo_sum);
        let (gso_type, gso_size) = match (count, is_ipv6(&headers.bytes)) {
            (1, _) => (GSO_NONE, 0),
            (_, false) => (GSO_TCPV4, size as u16),
            (_, true) => (GSO_TCPV6, size as u16),
        };
        let header = Header {
            flags: NEEDS_CSUM,
            gso_type,
            hdr_len: headers.len as u16,
            gso_size,
            csum_start: tcp_at as u16,
            csum_offset: tcp::CHECKSUM_AT as u16,
        };
        Self {
            count,
            header,
            headers: Some(headers),
        }
    }

    /// What to write in place of as many bytes at the start of each packet.
    pub(super) fn headers(&self) -> &[u8] {
        (self.headers.as_ref()).map_or(&[], |headers| &headers.bytes[..headers.len])
    }
}
