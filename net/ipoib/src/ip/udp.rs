//! UDP headers, for both families.

use std::net::{IpAddr, SocketAddr};
use std::ops::Range;

use smoltcp::wire::{UDP_HEADER_LEN, UdpPacket};

use super::fragment::Layout;
use super::{Envelope, Protocol};

/// Bytes of IP and UDP header in a datagram to or from `address`.
pub fn headers_len(address: IpAddr) -> usize {
    Envelope::new(address, address, Protocol::Udp).header_len() + UDP_HEADER_LEN
}

/// Writes both headers, with checksums, over the first [`headers_len`] bytes of `packet`.
pub fn seal(packet: &mut [u8], source: SocketAddr, destination: SocketAddr) {
    let envelope = Envelope::new(source.ip(), destination.ip(), Protocol::Udp);
    let datagram = &mut packet[envelope.header_len()..];
    let len = datagram.len() as u16;
    let mut udp = UdpPacket::new_unchecked(datagram);
    udp.set_src_port(source.port());
    udp.set_dst_port(destination.port());
    udp.set_len(len);
    envelope.seal(packet);
}

/// The address and port that an unfragmented UDP packet is for. No checksum is looked at.
pub fn destination(packet: &[u8]) -> Option<SocketAddr> {
    let layout = Layout::of(packet)?;
    let is_whole = layout.protocol == Protocol::Udp && layout.offset == 0 && !layout.has_more;
    let header = layout.data.get(..UDP_HEADER_LEN).filter(|_| is_whole)?;
    let port = UdpPacket::new_unchecked(header).dst_port();
    Some(SocketAddr::new(super::destination(packet)?, port))
}

/// A received datagram.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Datagram {
    /// Who sent it.
    pub source: SocketAddr,
    /// Whom it is for.
    pub destination: SocketAddr,
    /// Where its payload lies in the packet.
    pub payload: Range<usize>,
}

impl Datagram {
    /// Reads an IP packet; `None` unless it is a whole datagram with the right checksums.
    pub fn parse(packet: &[u8]) -> Option<Self> {
        let (envelope, at) =
            Envelope::open(packet).filter(|(ip, _)| ip.protocol == Protocol::Udp)?;
        Self::parse_payload(&envelope, packet, at)
    }

    /// As [`parse`](Self::parse), where the IP header has been read and its payload lies `at`.
    #[inline]
    pub(super) fn parse_payload(
        envelope: &Envelope,
        packet: &[u8],
        at: Range<usize>,
    ) -> Option<Self> {
        let udp = UdpPacket::new_checked(&packet[at.clone()]).ok()?;
        let end = at.start + usize::from(udp.len());
        let intact = match udp.checksum() {
            0 => envelope.source.is_ipv4(),
            _ => envelope.verify(&packet[at.start..end]),
        };
        intact.then(|| Self {
            source: SocketAddr::new(envelope.source, udp.src_port()),
            destination: SocketAddr::new(envelope.destination, udp.dst_port()),
            payload: at.start + UDP_HEADER_LEN..end,
        })
    }
}
