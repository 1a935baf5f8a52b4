//! Ethernet frames to and from the few messages that the underlay knows, in either family.

mod ipv4;
mod ipv6;

use std::net::{IpAddr, Ipv4Addr};

use smoltcp::wire::EthernetProtocol;

use crate::config::{Config, Mac, is_unicast};

const BROADCAST: Mac = [0xff; 6];
const ETHERTYPE_VLAN: [u8; 2] = [0x81, 0x00];
const VLAN_ID_MASK: u16 = 0x0fff;
const PRIORITY_SHIFT: u32 = 13;
/// The shortest frame, without its checksum.
const MIN_FRAME: usize = 60;
const HOP_LIMIT: u8 = 64;

/// Why a frame is of no use.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Unusable {
    Malformed,
    /// Sound, but for another host, VLAN or protocol.
    NotForUs,
}

impl From<smoltcp::wire::Error> for Unusable {
    fn from(_: smoltcp::wire::Error) -> Self {
        Self::Malformed
    }
}

/// What a frame says.
#[derive(Debug, Default)]
pub(crate) struct Received {
    /// An address, and the Ethernet address that is said to have it.
    pub claim: Option<(IpAddr, Mac)>,
    /// The frame that answers it.
    pub answer: Option<Vec<u8>>,
}

pub(crate) fn parse(config: &Config, frame: &[u8]) -> Result<Received, Unusable> {
    let (destination, rest) = take::<6>(frame)?;
    let (source, rest) = take::<6>(rest)?;
    let (mut ethertype, mut payload) = take::<2>(rest)?;
    let mut vlan = 0;
    if ethertype == ETHERTYPE_VLAN {
        let (tag, rest) = take::<2>(payload)?;
        vlan = u16::from_be_bytes(tag) & VLAN_ID_MASK;
        (ethertype, payload) = take::<2>(rest)?;
    }
    if !is_unicast(source) {
        return Err(Unusable::Malformed);
    }
    let for_us = destination == config.mac || !is_unicast(destination);
    if !for_us || source == config.mac || vlan != config.vlan.unwrap_or(0) {
        return Err(Unusable::NotForUs);
    }
    match (config.address.addr(), u16::from_be_bytes(ethertype).into()) {
        (IpAddr::V4(us), EthernetProtocol::Arp) => ipv4::parse_arp(config, us, payload),
        (IpAddr::V4(us), EthernetProtocol::Ipv4) => ipv4::parse_echo(config, us, source, payload),
        (IpAddr::V6(us), EthernetProtocol::Ipv6) => ipv6::parse(config, us, source, payload),
        _ => Err(Unusable::NotForUs),
    }
}

/// Asks who has `target`: everybody, or only the host at `known`. `None` for the other family.
pub(crate) fn solicitation(config: &Config, target: IpAddr, known: Option<Mac>) -> Option<Vec<u8>> {
    match (config.address.addr(), target) {
        (IpAddr::V4(us), IpAddr::V4(target)) => Some(ipv4::request(config, us, target, known)),
        (IpAddr::V6(us), IpAddr::V6(target)) => Some(ipv6::solicitation(config, us, target, known)),
        _ => None,
    }
}

/// Tells everybody where our address is.
pub(crate) fn announcement(config: &Config) -> Vec<u8> {
    match config.address.addr() {
        IpAddr::V4(us) => ipv4::request(config, us, us, None),
        IpAddr::V6(us) => ipv6::announcement(config, us),
    }
}

/// Asks who else has our address, without claiming it (RFC 5227 §2.1.1, RFC 4862 §5.4.2).
pub(crate) fn duplicate_check(config: &Config) -> Vec<u8> {
    match config.address.addr() {
        IpAddr::V4(us) => ipv4::request(config, Ipv4Addr::UNSPECIFIED, us, None),
        IpAddr::V6(us) => ipv6::duplicate_check(config, us),
    }
}

pub(crate) fn multicast_macs(config: &Config) -> Vec<Mac> {
    match config.address.addr() {
        IpAddr::V4(_) => Vec::new(),
        IpAddr::V6(us) => ipv6::groups(us).map(ipv6::group_mac).to_vec(),
    }
}

fn take<const N: usize>(bytes: &[u8]) -> Result<([u8; N], &[u8]), Unusable> {
    let (first, rest) = bytes.split_first_chunk().ok_or(Unusable::Malformed)?;
    Ok((*first, rest))
}

/// A frame whose payload of `len` zeros `fill` has written over.
fn build(
    config: &Config,
    destination: Mac,
    protocol: EthernetProtocol,
    len: usize,
    fill: impl FnOnce(&mut [u8]),
) -> Vec<u8> {
    let mut frame = [destination, config.mac].concat();
    if let Some(vlan) = config.vlan {
        frame.extend(ETHERTYPE_VLAN);
        frame.extend((u16::from(config.priority) << PRIORITY_SHIFT | vlan).to_be_bytes());
    }
    frame.extend(u16::from(protocol).to_be_bytes());
    let start = frame.len();
    frame.resize(MIN_FRAME.max(start + len), 0);
    fill(&mut frame[start..start + len]);
    frame
}
