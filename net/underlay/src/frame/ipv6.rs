//! Neighbour discovery (RFC 4861) and ICMPv6 echo.

use std::net::Ipv6Addr;

use smoltcp::wire::{
    EthernetProtocol, Icmpv6Message, Icmpv6Packet, IpProtocol, Ipv6Packet, Ipv6Repr,
};

use super::{HOP_LIMIT, Received, Unusable, build, take};
use crate::config::{Config, Mac, is_unicast};

const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
const SOLICITED_NODE_PREFIX: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 1, 0xff00, 0);
const SOLICITED_NODE_MASK: u128 = 0xff_ffff;
/// Proves that no router has forwarded the packet.
const DISCOVERY_HOP_LIMIT: u8 = 255;
const FLAG_SOLICITED: u8 = 0x40;
const FLAG_OVERRIDE: u8 = 0x20;
const OPTION_SOURCE_MAC: u8 = 1;
const OPTION_TARGET_MAC: u8 = 2;
const OPTION_UNIT: usize = 8;

/// The groups that a host with address `us` must hear.
pub(super) fn groups(us: Ipv6Addr) -> [Ipv6Addr; 2] {
    [ALL_NODES, solicited_node(us)]
}

fn solicited_node(ip: Ipv6Addr) -> Ipv6Addr {
    Ipv6Addr::from_bits(SOLICITED_NODE_PREFIX.to_bits() | ip.to_bits() & SOLICITED_NODE_MASK)
}

pub(super) fn group_mac(group: Ipv6Addr) -> Mac {
    let [.., a, b, c, d] = group.octets();
    [0x33, 0x33, a, b, c, d]
}

pub(super) fn parse(
    config: &Config,
    us: Ipv6Addr,
    from: Mac,
    bytes: &[u8],
) -> Result<Received, Unusable> {
    let packet = Ipv6Packet::new_checked(bytes)?;
    let ip = Ipv6Repr::parse(&packet)?;
    let to_us = ip.dst_addr == us || groups(us).contains(&ip.dst_addr);
    if !to_us || ip.next_header != IpProtocol::Icmpv6 {
        return Err(Unusable::NotForUs);
    }
    let message = packet.payload();
    let ([kind, code, _, _, flags, ..], body) = take::<8>(message)?;
    let intact = Icmpv6Packet::new_unchecked(message).verify_checksum(&ip.src_addr, &ip.dst_addr);
    if !intact || ip.src_addr.is_multicast() {
        return Err(Unusable::Malformed);
    }
    match Icmpv6Message::from(kind) {
        Icmpv6Message::EchoRequest if ip.dst_addr == us && config.is_host(ip.src_addr.into()) => {
            let reply = [&[Icmpv6Message::EchoReply.into()], &message[1..]].concat();
            let answer = icmp(config, us, (ip.src_addr, from), HOP_LIMIT, &reply);
            Ok(Received {
                claim: None,
                answer: Some(answer),
            })
        }
        Icmpv6Message::NeighborSolicit | Icmpv6Message::NeighborAdvert
            if ip.hop_limit != DISCOVERY_HOP_LIMIT || code != 0 =>
        {
            Err(Unusable::Malformed)
        }
        Icmpv6Message::NeighborSolicit => {
            let (target, mac) = parse_discovery(body, OPTION_SOURCE_MAC)?;
            if target != us {
                return Err(Unusable::NotForUs);
            }
            // From a host that checks whether our address is free.
            if ip.src_addr.is_unspecified() {
                return Ok(Received {
                    claim: None,
                    answer: Some(announcement(config, us)),
                });
            }
            let to = (ip.src_addr, mac.unwrap_or(from));
            Ok(Received {
                claim: mac.map(|mac| (ip.src_addr.into(), mac)),
                answer: Some(advertisement(
                    config,
                    us,
                    to,
                    FLAG_SOLICITED | FLAG_OVERRIDE,
                )),
            })
        }
        Icmpv6Message::NeighborAdvert => {
            let (target, mac) = parse_discovery(body, OPTION_TARGET_MAC)?;
            if flags & (FLAG_SOLICITED | FLAG_OVERRIDE) == 0 {
                return Err(Unusable::NotForUs);
            }
            // The answer to a unicast solicitation may leave the option out.
            Ok(Received {
                claim: Some((target.into(), mac.unwrap_or(from))),
                answer: None,
            })
        }
        _ => Err(Unusable::NotForUs),
    }
}

/// The target of a solicitation or advertisement, and the address in its option `wanted`.
fn parse_discovery(body: &[u8], wanted: u8) -> Result<(Ipv6Addr, Option<Mac>), Unusable> {
    let (target, mut options) = take::<16>(body)?;
    let mut found = None;
    while !options.is_empty() {
        let ([kind, units, mac @ ..], _) = take::<OPTION_UNIT>(options)?;
        if units == 0 || (kind == wanted && (units != 1 || !is_unicast(mac))) {
            return Err(Unusable::Malformed);
        }
        if kind == wanted {
            found = Some(mac);
        }
        options = options
            .get(usize::from(units) * OPTION_UNIT..)
            .ok_or(Unusable::Malformed)?;
    }
    Ok((target.into(), found))
}

pub(super) fn solicitation(
    config: &Config,
    us: Ipv6Addr,
    target: Ipv6Addr,
    known: Option<Mac>,
) -> Vec<u8> {
    let group = solicited_node(target);
    let to = known.map_or((group, group_mac(group)), |mac| (target, mac));
    let message = discovery(
        Icmpv6Message::NeighborSolicit,
        0,
        target,
        OPTION_SOURCE_MAC,
        config,
    );
    icmp(config, us, to, DISCOVERY_HOP_LIMIT, &message)
}

pub(super) fn duplicate_check(config: &Config, us: Ipv6Addr) -> Vec<u8> {
    let group = solicited_node(us);
    let mut message = discovery(
        Icmpv6Message::NeighborSolicit,
        0,
        us,
        OPTION_SOURCE_MAC,
        config,
    );
    // With no source address it must not name a link address either.
    message.truncate(message.len() - OPTION_UNIT);
    let (from, to) = (Ipv6Addr::UNSPECIFIED, (group, group_mac(group)));
    icmp(config, from, to, DISCOVERY_HOP_LIMIT, &message)
}

pub(super) fn announcement(config: &Config, us: Ipv6Addr) -> Vec<u8> {
    advertisement(config, us, (ALL_NODES, group_mac(ALL_NODES)), FLAG_OVERRIDE)
}

fn advertisement(config: &Config, us: Ipv6Addr, to: (Ipv6Addr, Mac), flags: u8) -> Vec<u8> {
    let message = discovery(
        Icmpv6Message::NeighborAdvert,
        flags,
        us,
        OPTION_TARGET_MAC,
        config,
    );
    icmp(config, us, to, DISCOVERY_HOP_LIMIT, &message)
}

fn discovery(
    kind: Icmpv6Message,
    flags: u8,
    target: Ipv6Addr,
    option: u8,
    config: &Config,
) -> Vec<u8> {
    let header = [kind.into(), 0, 0, 0, flags, 0, 0, 0];
    [&header[..], &target.octets(), &[option, 1], &config.mac].concat()
}

fn icmp(
    config: &Config,
    us: Ipv6Addr,
    (to, mac): (Ipv6Addr, Mac),
    hop_limit: u8,
    message: &[u8],
) -> Vec<u8> {
    let ip = Ipv6Repr {
        src_addr: us,
        dst_addr: to,
        next_header: IpProtocol::Icmpv6,
        payload_len: message.len(),
        hop_limit,
    };
    build(
        config,
        mac,
        EthernetProtocol::Ipv6,
        ip.buffer_len() + message.len(),
        |bytes| {
            let mut packet = Ipv6Packet::new_unchecked(bytes);
            ip.emit(&mut packet);
            packet.set_traffic_class(config.dscp << 2);
            packet.payload_mut().copy_from_slice(message);
            Icmpv6Packet::new_unchecked(packet.payload_mut()).fill_checksum(&us, &to);
        },
    )
}
