//! A received frame, checked and taken apart.

use std::net::{Ipv4Addr, Ipv6Addr};

use crate::envelope::ipv4_sum;
use crate::envelope::outer::*;
use crate::{Flow, Header, Mac, Network, Opcode, UDP_PORT, icrc};

/// Why a frame is dropped before any QP sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    /// It is some other protocol, a fragment, or IP with options.
    #[error("not a RoCEv2 frame")]
    NotRoce,
    /// The frame, IP, UDP and transport lengths disagree.
    #[error("inconsistent lengths")]
    Length,
    /// The IPv4 header's checksum is wrong.
    #[error("bad IPv4 header checksum")]
    IpChecksum,
    /// The invariant CRC is wrong.
    #[error("bad ICRC")]
    Icrc,
    /// The transport headers are cut short, or of an unknown version.
    #[error("bad transport header")]
    Transport,
}

/// A well-formed RoCEv2 frame with a good ICRC.
#[derive(Clone, Copy, Debug)]
pub struct Packet<'a> {
    /// The transport headers.
    pub header: Header,
    /// The payload, without padding.
    pub payload: &'a [u8],
    ethernet: &'a [u8; ETHERNET_SIZE],
    vlan: Option<u16>,
    ip: IpHeader<'a>,
    udp: &'a [u8; UDP_SIZE],
}

/// The bytes of a packet's IP header.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "named by version")]
pub enum IpHeader<'a> {
    V4(&'a [u8; IPV4_SIZE]),
    V6(&'a [u8; IPV6_SIZE]),
}

impl<'a> Packet<'a> {
    /// Checks an Ethernet frame, given without its FCS.
    #[inline(always)]
    pub fn parse(frame: &'a [u8]) -> Result<Self, Malformed> {
        let (ethernet, mut rest) = frame.split_first_chunk().ok_or(Malformed::NotRoce)?;
        let (mut ethertype, mut vlan) = (word(ethernet, ETHERTYPE_AT), None);
        if ethertype == ETHERTYPE_VLAN {
            let tag: &[u8; VLAN_SIZE];
            (tag, rest) = rest.split_first_chunk().ok_or(Malformed::NotRoce)?;
            (vlan, ethertype) = (Some(word(tag, 0)), word(tag, size_of::<u16>()));
        }
        let (ip, udp_at, ip_length) = parse_ip(ethertype, rest)?;
        let udp = rest[udp_at..].first_chunk().ok_or(Malformed::NotRoce)?;
        if word(udp, UDP_DESTINATION_AT) != UDP_PORT {
            return Err(Malformed::NotRoce);
        }
        let whole = rest.get(..ip_length).ok_or(Malformed::Length)?;
        let (covered, icrc) = whole.split_last_chunk().ok_or(Malformed::Length)?;
        let transport = covered.get(udp_at + UDP_SIZE..).ok_or(Malformed::Length)?;
        if udp_at + usize::from(word(udp, UDP_LENGTH_AT)) != ip_length
            || ip_length % icrc::SIZE != 0
        {
            return Err(Malformed::Length);
        }
        if matches!(ip, IpHeader::V4(header) if ipv4_sum(header) != u16::MAX) {
            return Err(Malformed::IpChecksum);
        }
        let (header, payload) = Header::parse(transport).ok_or(Malformed::Transport)?;
        if icrc::compute(covered, matches!(ip, IpHeader::V6(_))) != u32::from_le_bytes(*icrc) {
            return Err(Malformed::Icrc);
        }
        Ok(Self {
            header,
            payload,
            ethernet,
            vlan,
            ip,
            udp,
        })
    }

    /// Whether `frame`, if it parses at all, is a datagram over IPv4 with no tag and no immediate.
    #[inline(always)]
    pub fn looks_like_plain_datagram(frame: &[u8]) -> bool {
        const OPCODE_AT: usize = ETHERNET_SIZE + IPV4_SIZE + UDP_SIZE;
        frame.first_chunk::<MIN_FRAME>().is_some_and(|start| {
            word(start, ETHERTYPE_AT) == ETHERTYPE_IPV4 && start[OPCODE_AT] == Opcode::UD_SEND.0
        })
    }

    /// The sender's Ethernet address.
    #[inline]
    pub fn source_mac(&self) -> Mac {
        field(self.ethernet, size_of::<Mac>())
    }

    /// The priority and id of its 802.1Q tag.
    #[inline]
    pub fn vlan(&self) -> Option<u16> {
        self.vlan
    }

    /// Whether it came over IPv6.
    #[inline]
    pub fn is_ipv6(&self) -> bool {
        matches!(self.ip, IpHeader::V6(_))
    }

    /// The sender's GID.
    #[inline]
    pub fn source_gid(&self) -> Ipv6Addr {
        self.gid(0)
    }

    /// The receiver's GID.
    #[inline]
    pub fn destination_gid(&self) -> Ipv6Addr {
        self.gid(1)
    }

    #[inline]
    fn gid(&self, index: usize) -> Ipv6Addr {
        match self.ip {
            IpHeader::V4(header) => ipv4_address(header, index).to_ipv6_mapped(),
            IpHeader::V6(header) => Ipv6Addr::from_octets(field(
                header,
                IPV6_ADDRESSES_AT + index * size_of::<Ipv6Addr>(),
            )),
        }
    }

    /// Its IP header, which a datagram's receiver is given.
    #[inline]
    pub fn ip_header(&self) -> IpHeader<'a> {
        self.ip
    }

    /// All its outer headers.
    pub fn flow(&self) -> Flow {
        let (network, traffic_class, hop_limit) = match self.ip {
            IpHeader::V4(header) => {
                let network = Network::V4 {
                    source: ipv4_address(header, 0),
                    destination: ipv4_address(header, 1),
                    identification: word(header, IPV4_IDENTIFICATION_AT),
                    dont_fragment: word(header, IPV4_FRAGMENT_AT) == IPV4_DONT_FRAGMENT,
                };
                (network, header[1], header[IPV4_TTL_AT])
            }
            IpHeader::V6(header) => {
                let first = u32::from_be_bytes(field(header, 0));
                let (source, destination) = (self.source_gid(), self.destination_gid());
                let network = Network::V6 {
                    source,
                    destination,
                    flow_label: first & FLOW_LABEL_MASK,
                };
                (
                    network,
                    (first >> FLOW_LABEL_MASK.count_ones()) as u8,
                    header[IPV6_HOP_LIMIT_AT],
                )
            }
        };
        Flow {
            destination_mac: field(self.ethernet, 0),
            source_mac: self.source_mac(),
            vlan: self.vlan,
            network,
            traffic_class,
            hop_limit,
            source_port: word(self.udp, 0),
            udp_checksum: word(self.udp, UDP_CHECKSUM_AT),
        }
    }
}

/// The IP header, its size, and the length that it gives the whole packet.
#[inline(always)]
fn parse_ip(ethertype: u16, packet: &[u8]) -> Result<(IpHeader<'_>, usize, usize), Malformed> {
    if ethertype == ETHERTYPE_IPV4
        && let Some(header) = packet.first_chunk::<IPV4_SIZE>()
        && header[0] == IPV4_PLAIN
        && header[IPV4_PROTOCOL_AT] == PROTOCOL_UDP
        && word(header, IPV4_FRAGMENT_AT) & !IPV4_DONT_FRAGMENT == 0
    {
        Ok((
            IpHeader::V4(header),
            IPV4_SIZE,
            word(header, IPV4_LENGTH_AT).into(),
        ))
    } else if ethertype == ETHERTYPE_IPV6
        && let Some(header) = packet.first_chunk::<IPV6_SIZE>()
        && header[0] >> 4 == IPV6_VERSION
        && header[IPV6_PROTOCOL_AT] == PROTOCOL_UDP
    {
        Ok((
            IpHeader::V6(header),
            IPV6_SIZE,
            IPV6_SIZE + usize::from(word(header, IPV6_LENGTH_AT)),
        ))
    } else {
        Err(Malformed::NotRoce)
    }
}

#[inline]
fn ipv4_address(header: &[u8; IPV4_SIZE], index: usize) -> Ipv4Addr {
    Ipv4Addr::from_octets(field(
        header,
        IPV4_ADDRESSES_AT + index * size_of::<Ipv4Addr>(),
    ))
}

#[inline(always)]
fn field<const N: usize, const HEADER: usize>(header: &[u8; HEADER], at: usize) -> [u8; N] {
    let mut field = [0; N];
    field.copy_from_slice(&header[at..at + N]);
    field
}

#[inline(always)]
fn word<const HEADER: usize>(header: &[u8; HEADER], at: usize) -> u16 {
    u16::from_be_bytes(field(header, at))
}
