//! The little of IP that a link needs: headers, ICMP, fragments and UDP.
//! Nothing here allocates for a packet.

mod fragment;
pub mod icmp;
pub mod reassembly;
pub mod udp;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::Range;

pub use fragment::Fragment;
pub use smoltcp::wire::{IPV4_HEADER_LEN, IPV6_HEADER_LEN, IPV6_MIN_MTU, IpProtocol as Protocol};
use smoltcp::wire::{Ipv4Packet, Ipv6Packet, checksum};

/// The smallest MTU that IPv4 works with (RFC 791).
pub const IPV4_MIN_MTU: usize = 68;
/// Every IPv6 host on the link.
pub const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);

const DEFAULT_HOP_LIMIT: u8 = 64;
const IPV4_DESTINATION_AT: usize = 16;
const IPV6_SOURCE_AT: usize = 8;
const IPV6_DESTINATION_AT: usize = 24;
const ICMP_CHECKSUM_AT: usize = 2;
const UDP_CHECKSUM_AT: usize = 6;

/// The destination of an IPv4 packet; `None` for anything else.
#[inline]
pub fn ipv4_destination(packet: &[u8]) -> Option<Ipv4Addr> {
    let header = packet
        .first_chunk::<IPV4_HEADER_LEN>()
        .filter(|header| header[0] >> 4 == 4)?;
    header[IPV4_DESTINATION_AT..]
        .first_chunk()
        .copied()
        .map(Ipv4Addr::from_octets)
}

/// The destination of an IPv6 packet; `None` for anything else.
#[inline]
pub fn ipv6_destination(packet: &[u8]) -> Option<Ipv6Addr> {
    ipv6_address(packet, IPV6_DESTINATION_AT)
}

/// The source of an IPv6 packet; `None` for anything else.
pub fn ipv6_source(packet: &[u8]) -> Option<Ipv6Addr> {
    ipv6_address(packet, IPV6_SOURCE_AT)
}

#[inline]
fn ipv6_address(packet: &[u8], at: usize) -> Option<Ipv6Addr> {
    let header = packet
        .first_chunk::<IPV6_HEADER_LEN>()
        .filter(|header| header[0] >> 4 == 6)?;
    header[at..]
        .first_chunk()
        .copied()
        .map(Ipv6Addr::from_octets)
}

/// The destination of a packet, if it starts with a whole IP header.
#[inline]
pub fn destination(packet: &[u8]) -> Option<IpAddr> {
    ipv4_destination(packet)
        .map(IpAddr::V4)
        .or_else(|| ipv6_destination(packet).map(IpAddr::V6))
}

#[inline]
pub(crate) fn as_ipv6(ip: IpAddr) -> Ipv6Addr {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    }
}

pub(crate) fn as_ipv4(ip: IpAddr) -> Ipv4Addr {
    Ipv4Addr::from_bits(as_ipv6(ip).to_bits() as u32)
}

/// The IP header of an unfragmented ICMP or UDP packet. The source decides the family.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    /// Who sends it.
    pub source: IpAddr,
    /// Whom it is for.
    pub destination: IpAddr,
    /// What it holds.
    pub protocol: Protocol,
    /// IPv4's time to live, or IPv6's hop limit.
    pub hop_limit: u8,
}

impl Envelope {
    /// A header with the usual hop limit.
    pub fn new(source: IpAddr, destination: IpAddr, protocol: Protocol) -> Self {
        Self {
            source,
            destination,
            protocol,
            hop_limit: DEFAULT_HOP_LIMIT,
        }
    }

    /// Checks the header of a packet that is not a fragment, and says where its payload lies.
    pub fn open(packet: &[u8]) -> Option<(Self, Range<usize>)> {
        if destination(packet)?.is_ipv4() {
            let ip = Ipv4Packet::new_checked(packet).ok()?;
            let whole = ip.verify_checksum() && !ip.more_frags() && ip.frag_offset() == 0;
            let this = Self::new(ip.src_addr().into(), ip.dst_addr().into(), ip.next_header());
            let payload = ip.header_len().into()..ip.total_len().into();
            whole.then_some((
                Self {
                    hop_limit: ip.hop_limit(),
                    ..this
                },
                payload,
            ))
        } else {
            let ip = Ipv6Packet::new_checked(packet).ok()?;
            let this = Self::new(ip.src_addr().into(), ip.dst_addr().into(), ip.next_header());
            Some((
                Self {
                    hop_limit: ip.hop_limit(),
                    ..this
                },
                IPV6_HEADER_LEN..ip.total_len(),
            ))
        }
    }

    /// Bytes that [`seal`](Self::seal) writes in front of the payload.
    pub fn header_len(&self) -> usize {
        if self.source.is_ipv4() {
            IPV4_HEADER_LEN
        } else {
            IPV6_HEADER_LEN
        }
    }

    /// Writes every byte of the header at the start of `packet`, and the payload's checksum.
    /// An IPv4 packet gets "don't fragment", which lets its identification be zero (RFC 6864).
    pub fn seal(&self, packet: &mut [u8]) {
        let total_len = packet.len() as u16;
        let (header, payload) = packet.split_at_mut(self.header_len());
        header.fill(0);
        if let IpAddr::V4(source) = self.source {
            let mut ip = Ipv4Packet::new_unchecked(header);
            ip.set_version(4);
            ip.set_header_len(IPV4_HEADER_LEN as u8);
            ip.set_total_len(total_len);
            ip.set_dont_frag(true);
            ip.set_hop_limit(self.hop_limit);
            ip.set_next_header(self.protocol);
            ip.set_src_addr(source);
            ip.set_dst_addr(as_ipv4(self.destination));
            ip.fill_checksum();
        } else {
            let mut ip = Ipv6Packet::new_unchecked(header);
            ip.set_version(6);
            ip.set_payload_len(payload.len() as u16);
            ip.set_next_header(self.protocol);
            ip.set_hop_limit(self.hop_limit);
            ip.set_src_addr(as_ipv6(self.source));
            ip.set_dst_addr(as_ipv6(self.destination));
        }
        let udp = self.protocol == Protocol::Udp;
        let at = if udp {
            UDP_CHECKSUM_AT
        } else {
            ICMP_CHECKSUM_AT
        };
        payload[at..at + 2].fill(0);
        let sum = match !self.sum(payload) {
            // In UDP a zero means that there is no checksum.
            0 if udp => u16::MAX,
            sum => sum,
        };
        payload[at..at + 2].copy_from_slice(&sum.to_be_bytes());
    }

    /// Whether the checksum inside `payload` is right.
    pub fn verify(&self, payload: &[u8]) -> bool {
        self.sum(payload) == u16::MAX
    }

    fn sum(&self, payload: &[u8]) -> u16 {
        let (protocol, len) = (self.protocol, payload.len() as u32);
        let pseudo_header = match self.source {
            IpAddr::V4(_) if protocol == Protocol::Icmp => 0,
            IpAddr::V4(source) => {
                checksum::pseudo_header_v4(&source, &as_ipv4(self.destination), protocol, len)
            }
            IpAddr::V6(source) => {
                checksum::pseudo_header_v6(&source, &as_ipv6(self.destination), protocol, len)
            }
        };
        checksum::combine(&[pseudo_header, checksum::data(payload)])
    }
}
