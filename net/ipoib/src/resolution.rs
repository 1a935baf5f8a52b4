//! ARP and neighbour discovery with 20-byte addresses (RFC 4391 §9), as one kind of message.

use std::net::{IpAddr, Ipv6Addr};

use zerocopy::big_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::header::{self, HEADER_LEN, Header};
use crate::ip::{self, Envelope, Protocol};
use crate::{LinkAddress, Refusal};

/// Hardware type 32, protocol IPv4, and the lengths of their addresses.
const ARP_FORMAT: [u8; 6] = [0, 32, 0x08, 0x00, LinkAddress::LEN as u8, 4];
const ARP_REQUEST: u16 = 1;
const ARP_REPLY: u16 = 2;

const SOLICITATION: u8 = 135;
const ADVERTISEMENT: u8 = 136;
const FLAG_SOLICITED: u8 = 0x40;
const FLAG_OVERRIDE: u8 = 0x20;
const OPTION_SOURCE_ADDRESS: u8 = 1;
const OPTION_TARGET_ADDRESS: u8 = 2;
const OPTION_UNIT: usize = 8;
/// Proves that no router forwarded the message.
const ND_HOP_LIMIT: u8 = 255;
const SOLICITED_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 1, 0xff00, 0);
const SOLICITED_NODE_MASK: u128 = 0xff_ffff;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Arp {
    format: [u8; 6],
    operation: U16,
    sender: LinkAddress,
    sender_ip: [u8; 4],
    target: LinkAddress,
    target_ip: [u8; 4],
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Nd {
    kind: u8,
    code: u8,
    checksum: [u8; 2],
    flags: u8,
    reserved: [u8; 3],
    target: [u8; 16],
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct AddressOption {
    kind: u8,
    units: u8,
    padding: [u8; 2],
    address: LinkAddress,
}

/// What a [`Message`] is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Asks who has this address.
    Request(IpAddr),
    /// Answers the host with these addresses. ND does not carry the link address.
    Reply(IpAddr, LinkAddress),
    /// Tells everyone, unasked: a gratuitous ARP or an unsolicited advertisement.
    Announcement,
}

/// An ARP or ND message; the family of `sender_ip` decides which.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Message {
    /// What it is for.
    pub kind: Kind,
    /// The address that the sender holds, or the unspecified one while it checks for duplicates.
    pub sender_ip: IpAddr,
    /// The sender's link address; zero if an ND message leaves it out.
    pub sender: LinkAddress,
}

impl Message {
    /// Reads a datagram, from its IPoIB header on.
    pub fn parse(datagram: &[u8]) -> Result<Self, Refusal> {
        let (header, body) = Header::read_from_prefix(datagram).map_err(|_| Refusal::Malformed)?;
        if header.is(header::ARP) {
            parse_arp(body).ok_or(Refusal::Malformed)
        } else if header.is(header::IPV6) {
            parse_nd(body).ok_or(Refusal::Malformed)
        } else {
            Err(Refusal::Unsupported)
        }
    }

    /// The datagram, from its IPoIB header on.
    pub fn encode(&self) -> Vec<u8> {
        match self.sender_ip {
            IpAddr::V4(_) => self.encode_arp(),
            IpAddr::V6(sender_ip) => self.encode_nd(sender_ip),
        }
    }

    fn encode_arp(&self) -> Vec<u8> {
        let (operation, target_ip, target) = match self.kind {
            Kind::Request(ip) => (ARP_REQUEST, ip, LinkAddress::default()),
            Kind::Reply(ip, address) => (ARP_REPLY, ip, address),
            Kind::Announcement => (ARP_REQUEST, self.sender_ip, LinkAddress::default()),
        };
        let arp = Arp {
            format: ARP_FORMAT,
            operation: operation.into(),
            sender: self.sender,
            sender_ip: ip::as_ipv4(self.sender_ip).octets(),
            target,
            target_ip: ip::as_ipv4(target_ip).octets(),
        };
        [header::ARP.as_bytes(), arp.as_bytes()].concat()
    }

    fn encode_nd(&self, sender_ip: Ipv6Addr) -> Vec<u8> {
        let (kind, flags, target, destination) = match self.kind {
            Kind::Request(ip) => {
                let target = ip::as_ipv6(ip);
                let group = SOLICITED_NODES.to_bits() | target.to_bits() & SOLICITED_NODE_MASK;
                (SOLICITATION, 0, target, Ipv6Addr::from_bits(group).into())
            }
            Kind::Reply(ip, _) => (ADVERTISEMENT, FLAG_SOLICITED | FLAG_OVERRIDE, sender_ip, ip),
            Kind::Announcement => (
                ADVERTISEMENT,
                FLAG_OVERRIDE,
                sender_ip,
                ip::ALL_NODES.into(),
            ),
        };
        let nd = Nd {
            kind,
            code: 0,
            checksum: [0; 2],
            flags,
            reserved: [0; 3],
            target: target.octets(),
        };
        let option = AddressOption {
            kind: address_option_of(kind),
            units: (size_of::<AddressOption>() / OPTION_UNIT) as u8,
            padding: [0; 2],
            address: self.sender,
        };
        let envelope = Envelope {
            hop_limit: ND_HOP_LIMIT,
            ..Envelope::new(self.sender_ip, destination, Protocol::Icmpv6)
        };
        let room = [0; ip::IPV6_HEADER_LEN];
        let mut datagram = [
            header::IPV6.as_bytes(),
            &room,
            nd.as_bytes(),
            option.as_bytes(),
        ]
        .concat();
        envelope.seal(&mut datagram[HEADER_LEN..]);
        datagram
    }
}

fn parse_arp(body: &[u8]) -> Option<Message> {
    let (arp, _padding) = Arp::ref_from_prefix(body).ok()?;
    let kind = match arp.operation.get() {
        ARP_REQUEST if arp.target_ip == arp.sender_ip => Kind::Announcement,
        ARP_REQUEST => Kind::Request(arp.target_ip.into()),
        ARP_REPLY => Kind::Reply(arp.target_ip.into(), arp.target),
        _ => return None,
    };
    let message = Message {
        kind,
        sender_ip: arp.sender_ip.into(),
        sender: arp.sender,
    };
    (arp.format == ARP_FORMAT).then_some(message)
}

fn parse_nd(body: &[u8]) -> Option<Message> {
    let (envelope, payload) = Envelope::open(body)?;
    let payload = &body[payload];
    let (nd, options) = Nd::ref_from_prefix(payload).ok()?;
    let valid = envelope.source.is_ipv6()
        && envelope.protocol == Protocol::Icmpv6
        && envelope.hop_limit == ND_HOP_LIMIT
        && nd.code == 0
        && envelope.verify(payload);
    let (kind, sender_ip) = match nd.kind {
        SOLICITATION => (Kind::Request(nd.target.into()), envelope.source),
        ADVERTISEMENT if nd.flags & FLAG_SOLICITED == 0 => (Kind::Announcement, nd.target.into()),
        ADVERTISEMENT => (
            Kind::Reply(envelope.destination, LinkAddress::default()),
            nd.target.into(),
        ),
        _ => return None,
    };
    let sender = find_address(options, address_option_of(nd.kind))?;
    valid.then_some(Message {
        kind,
        sender_ip,
        sender,
    })
}

fn address_option_of(kind: u8) -> u8 {
    if kind == SOLICITATION {
        OPTION_SOURCE_ADDRESS
    } else {
        OPTION_TARGET_ADDRESS
    }
}

/// The address in option `wanted`, zero if there is none, or `None` if the options are malformed.
fn find_address(mut options: &[u8], wanted: u8) -> Option<LinkAddress> {
    let mut address = LinkAddress::default();
    while let &[kind, units @ 1..=u8::MAX, ..] = options {
        let (option, rest) = options.split_at_checked(usize::from(units) * OPTION_UNIT)?;
        if kind == wanted {
            address = AddressOption::ref_from_bytes(option).ok()?.address;
        }
        options = rest;
    }
    options.is_empty().then_some(address)
}
