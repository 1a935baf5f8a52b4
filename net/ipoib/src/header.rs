//! The IPoIB header, the pseudo header in front of it, and where both sit in a buffer.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::LinkAddress;

/// Bytes that precede every packet on the wire.
pub const HEADER_LEN: usize = 4;
/// Bytes that precede the header inside the host only.
pub const PSEUDO_HEADER_LEN: usize = LinkAddress::LEN;
/// Both headers.
pub const HARD_HEADER_LEN: usize = size_of::<HardHeader>();
/// Bytes that the card writes in front of a received datagram.
pub const GRH_LEN: usize = 40;

/// Where the card starts writing in a UD receive buffer, so that IP is 64-byte aligned.
pub const UD_RECEIVE_OFFSET: usize = 64 - HEADER_LEN - GRH_LEN;
/// Where the card starts writing in an RC receive buffer: the first place that leaves room for
/// the pseudo header and puts IP on a 16-byte boundary.
pub const RC_RECEIVE_OFFSET: usize = HARD_HEADER_LEN.next_multiple_of(16) - HEADER_LEN;

/// The largest IP packet in connected mode.
pub const CONNECTED_MTU: usize = 65520;

/// The header of an IPv4 packet.
pub const IPV4: Header = Header::new(0x0800);
/// The header of an ARP packet.
pub const ARP: Header = Header::new(0x0806);
/// The header of an IPv6 packet.
pub const IPV6: Header = Header::new(0x86dd);

/// An EtherType and two reserved bytes (RFC 4391 §6).
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Header {
    ether_type: [u8; 2],
    reserved: [u8; 2],
}

impl Header {
    const fn new(ether_type: u16) -> Self {
        Self {
            ether_type: ether_type.to_be_bytes(),
            reserved: [0; 2],
        }
    }

    /// The header for packets to or from `address`.
    #[inline]
    pub fn of(address: std::net::IpAddr) -> Self {
        if address.is_ipv4() { IPV4 } else { IPV6 }
    }

    /// The header for a packet that starts with an IPv4 or IPv6 header.
    #[inline]
    pub fn of_packet(packet: &[u8]) -> Self {
        if crate::ip::ipv6_destination(packet).is_some() {
            IPV6
        } else {
            IPV4
        }
    }

    /// The protocol's number.
    pub fn ether_type(self) -> u16 {
        u16::from_be_bytes(self.ether_type)
    }

    /// Whether both name the same protocol. Receivers ignore the reserved bytes.
    #[inline]
    pub fn is(self, other: Self) -> bool {
        self.ether_type == other.ether_type
    }
}

/// What precedes an IP packet in a buffer.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct HardHeader {
    /// The pseudo header. Zero on a received packet, and while the neighbour is unresolved.
    pub destination: LinkAddress,
    /// The part that goes on the wire.
    pub header: Header,
}
