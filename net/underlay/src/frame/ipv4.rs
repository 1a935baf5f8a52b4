//! ARP (RFC 826) and ICMP echo.

use std::net::Ipv4Addr;

use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{
    ArpOperation, ArpPacket, ArpRepr, EthernetAddress, EthernetProtocol, Icmpv4Message,
    Icmpv4Packet, IpProtocol, Ipv4Packet, Ipv4Repr,
};

use super::{BROADCAST, HOP_LIMIT, Received, Unusable, build};
use crate::config::{Config, Mac, is_unicast};

pub(super) fn parse_arp(config: &Config, us: Ipv4Addr, bytes: &[u8]) -> Result<Received, Unusable> {
    let ArpRepr::EthernetIpv4 {
        operation,
        source_hardware_addr: EthernetAddress(mac),
        source_protocol_addr: sender,
        target_protocol_addr: target,
        ..
    } = ArpRepr::parse(&ArpPacket::new_checked(bytes)?)?
    else {
        return Err(Unusable::NotForUs);
    };
    if !is_unicast(mac) || matches!(operation, ArpOperation::Unknown(_)) {
        return Err(Unusable::Malformed);
    }
    // Answering another host's announcement of our address would start an endless quarrel.
    let asks_us = operation == ArpOperation::Request && target == us && sender != us;
    Ok(Received {
        claim: Some((sender.into(), mac)),
        answer: asks_us.then(|| arp(config, ArpOperation::Reply, us, sender, Some(mac))),
    })
}

pub(super) fn request(config: &Config, us: Ipv4Addr, target: Ipv4Addr, to: Option<Mac>) -> Vec<u8> {
    arp(config, ArpOperation::Request, us, target, to)
}

fn arp(
    config: &Config,
    operation: ArpOperation,
    us: Ipv4Addr,
    target: Ipv4Addr,
    to: Option<Mac>,
) -> Vec<u8> {
    let arp = ArpRepr::EthernetIpv4 {
        operation,
        source_hardware_addr: EthernetAddress(config.mac),
        source_protocol_addr: us,
        target_hardware_addr: EthernetAddress(to.unwrap_or_default()),
        target_protocol_addr: target,
    };
    build(
        config,
        to.unwrap_or(BROADCAST),
        EthernetProtocol::Arp,
        arp.buffer_len(),
        |bytes| {
            arp.emit(&mut ArpPacket::new_unchecked(bytes));
        },
    )
}

pub(super) fn parse_echo(
    config: &Config,
    us: Ipv4Addr,
    from: Mac,
    bytes: &[u8],
) -> Result<Received, Unusable> {
    let checksums = ChecksumCapabilities::default();
    let packet = Ipv4Packet::new_checked(bytes)?;
    let ip = Ipv4Repr::parse(&packet, &checksums)?;
    let whole = !packet.more_frags() && packet.frag_offset() == 0;
    let to_us = ip.dst_addr == us && config.is_host(ip.src_addr.into());
    if !(whole && to_us && ip.next_header == IpProtocol::Icmp) {
        return Err(Unusable::NotForUs);
    }
    let request = Icmpv4Packet::new_checked(packet.payload())?;
    if !request.verify_checksum() {
        return Err(Unusable::Malformed);
    }
    if request.msg_type() != Icmpv4Message::EchoRequest {
        return Err(Unusable::NotForUs);
    }

    let ip = Ipv4Repr {
        src_addr: us,
        dst_addr: ip.src_addr,
        hop_limit: HOP_LIMIT,
        ..ip
    };
    let len = ip.buffer_len() + ip.payload_len;
    let answer = build(config, from, EthernetProtocol::Ipv4, len, |bytes| {
        let mut reply = Ipv4Packet::new_unchecked(bytes);
        ip.emit(&mut reply, &checksums);
        reply.set_dscp(config.dscp);
        reply.fill_checksum();
        reply.payload_mut().copy_from_slice(packet.payload());
        let mut icmp = Icmpv4Packet::new_unchecked(reply.payload_mut());
        icmp.set_msg_type(Icmpv4Message::EchoReply);
        icmp.fill_checksum();
    });
    Ok(Received {
        claim: None,
        answer: Some(answer),
    })
}
