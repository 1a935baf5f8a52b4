//! Echo and "packet too big", for both families.

use std::net::IpAddr;
use std::ops::Range;

use smoltcp::wire::{Ipv4Packet, Ipv6Packet};

use super::{Envelope, IPV6_MIN_MTU, Protocol};

const HEADER_LEN: usize = 8;

/// What differs between ICMP and ICMPv6.
struct Dialect {
    protocol: Protocol,
    echo_request: u8,
    echo_reply: u8,
    too_big: [u8; 2],
    longest_error: usize,
}

impl Dialect {
    const V4: Self = Self {
        protocol: Protocol::Icmp,
        echo_request: 8,
        echo_reply: 0,
        too_big: [3, 4],
        longest_error: 576,
    };
    const V6: Self = Self {
        protocol: Protocol::Icmpv6,
        echo_request: 128,
        echo_reply: 129,
        too_big: [2, 0],
        longest_error: IPV6_MIN_MTU,
    };

    fn of(address: IpAddr) -> &'static Self {
        if address.is_ipv4() {
            &Self::V4
        } else {
            &Self::V6
        }
    }
}

/// An ICMP message that is ready to be written.
#[derive(Clone, Debug)]
pub struct Outgoing<'a> {
    envelope: Envelope,
    header: [u8; HEADER_LEN],
    body: &'a [u8],
}

impl<'a> Outgoing<'a> {
    /// An echo request, whose data is whatever follows its headers in the buffer.
    pub fn echo_request(from: IpAddr, to: IpAddr, id: u16, sequence: u16) -> Self {
        let rest = u32::from(id) << 16 | u32::from(sequence);
        Self::new(from, to, [Dialect::of(from).echo_request, 0], rest)
    }

    /// Tells the sender of `packet` that the path takes only `mtu` bytes. `from` must be of the
    /// packet's family. `None` if the packet is malformed, or is a fragment other than the first.
    pub fn too_big(from: IpAddr, packet: &'a [u8], mtu: usize) -> Option<Self> {
        let to = if from.is_ipv4() {
            let ip = Ipv4Packet::new_checked(packet)
                .ok()
                .filter(|ip| ip.frag_offset() == 0)?;
            IpAddr::from(ip.src_addr())
        } else {
            Ipv6Packet::new_checked(packet).ok()?.src_addr().into()
        };
        let dialect = Dialect::of(from);
        let mut this = Self::new(from, to, dialect.too_big, mtu as u32);
        this.body = &packet[..packet.len().min(dialect.longest_error - this.packet_len())];
        (!to.is_unspecified() && !to.is_multicast()).then_some(this)
    }

    fn new(from: IpAddr, to: IpAddr, [kind, code]: [u8; 2], rest: u32) -> Self {
        let [a, b, c, d] = rest.to_be_bytes();
        let envelope = Envelope::new(from, to, Dialect::of(from).protocol);
        Self {
            envelope,
            header: [kind, code, 0, 0, a, b, c, d],
            body: &[],
        }
    }

    /// Bytes that [`write`](Self::write) needs.
    pub fn packet_len(&self) -> usize {
        self.envelope.header_len() + HEADER_LEN + self.body.len()
    }

    /// Makes all of `out`, of at least [`packet_len`](Self::packet_len) bytes, the IP packet.
    pub fn write(&self, out: &mut [u8]) {
        let (header, body) = out[self.envelope.header_len()..].split_at_mut(HEADER_LEN);
        header.copy_from_slice(&self.header);
        body[..self.body.len()].copy_from_slice(self.body);
        self.envelope.seal(out);
    }
}

/// A received echo request or reply.
#[derive(Clone, Debug)]
pub struct Echo {
    /// Its IP header.
    pub envelope: Envelope,
    /// Whether it asks for a reply.
    pub is_request: bool,
    /// Names the program that pings.
    pub id: u16,
    /// Counts that program's requests.
    pub sequence: u16,
    payload: Range<usize>,
}

impl Echo {
    /// Reads an IP packet; `None` unless it is a whole echo with the right checksum.
    pub fn parse(packet: &[u8]) -> Option<Self> {
        let (envelope, payload) = Envelope::open(packet)?;
        let dialect = Dialect::of(envelope.source);
        let message = &packet[payload.clone()];
        let &[kind, code, _, _, a, b, c, d] = message.first_chunk()?;
        let is_request = kind == dialect.echo_request;
        let valid = envelope.protocol == dialect.protocol
            && (is_request || kind == dialect.echo_reply)
            && code == 0
            && envelope.verify(message);
        let (id, sequence) = (u16::from_be_bytes([a, b]), u16::from_be_bytes([c, d]));
        valid.then_some(Self {
            envelope,
            is_request,
            id,
            sequence,
            payload,
        })
    }

    /// Rewrites the request, in the `packet` that it was read from, as the reply from `from`.
    /// Returns where the reply lies, which leaves out IP options and padding.
    pub fn answer(&self, packet: &mut [u8], from: IpAddr) -> Range<usize> {
        let envelope = Envelope::new(from, self.envelope.source, self.envelope.protocol);
        packet[self.payload.start] = Dialect::of(from).echo_reply;
        let reply = self.payload.start - envelope.header_len()..self.payload.end;
        envelope.seal(&mut packet[reply.clone()]);
        reply
    }
}
