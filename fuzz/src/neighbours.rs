//! ARP, ND and ping, on the Ethernet and on IPoIB.

use std::iter;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use bnxt_ipoib::introduction::Introduction;
use bnxt_ipoib::private_data::HostRecord;
use bnxt_ipoib::resolution::{Kind, Message};
use bnxt_ipoib::{Admission, Link, LinkAddress, Routes, header, link};
use bnxt_underlay::{Config, Underlay};
use smoltcp::wire::{ETHERNET_HEADER_LEN, Icmpv6Packet, Ipv6Packet};

use crate::input::{Input, with_length};

/// Where a message goes: to the underlay of either family, or to IPoIB.
const IPOIB: u8 = 2;
/// The longest ARP or ND frame that the underlay sends.
const LONGEST_DISCOVERY: usize = 86;

fn subnets(host: u8) -> [String; 2] {
    [format!("192.0.2.{host}/24"), format!("2001:db8::{host}/64")]
}

fn addresses(host: u8) -> [IpAddr; 2] {
    subnets(host).map(|subnet| subnet.parse::<pmd::Cidr>().unwrap().addr())
}

/// For each family, a host that is looking for the other of hosts 1 and 2.
fn underlays(host: u8, now: Instant) -> [Underlay; 2] {
    [0, 1].map(|family| {
        let config = Config::new(
            [2, 0, 0, 0, 0, host],
            subnets(host)[family].parse().unwrap(),
        );
        let mut underlay = Underlay::new(config, now).unwrap();
        underlay.resolve(addresses(3 - host)[family], now).unwrap();
        underlay.tick(now);
        underlay
    })
}

/// Host 1, which knows host 2 and is looking for its addresses.
fn ipoib(now: Instant) -> Link {
    let [own, peer] = [1, 2].map(|host| addresses(host)[0]);
    let record = HostRecord {
        incarnation: 0,
        connected: true,
        introduces: true,
        ib_mtu: 4096,
        resolver_qpn: 2,
        lanes: vec![3],
    };
    let heard = record.encode();
    let config = link::Config {
        gid: own.into(),
        record,
        connected_mtu: 65520,
        max_connections: 8,
        routes: Routes::new(
            &subnets(1).map(|subnet| subnet.parse().unwrap()),
            Default::default(),
        )
        .unwrap(),
        admission: Admission::new(subnets(1)[0].parse().unwrap(), &[peer], &[]),
    };
    let mut link = Link::new(config, now);
    link.host_heard(peer.into(), &heard, now).unwrap();
    link.path_ready(peer.into(), now);
    for ip in addresses(2) {
        link.resolve(0, ip, now);
    }
    link
}

/// Few changed packets would get past their checksum.
fn mend_checksum(packet: &mut [u8]) -> Option<()> {
    let mut ip = Ipv6Packet::new_checked(packet)
        .ok()
        .filter(|ip| ip.version() == 6)?;
    let (from, to) = (ip.src_addr(), ip.dst_addr());
    let mut icmp = Icmpv6Packet::new_checked(ip.payload_mut()).ok()?;
    icmp.fill_checksum(&from, &to);
    Some(())
}

/// No frame is amplified, and whatever IPoIB says in answer parses.
pub fn run(bytes: &[u8]) {
    let (mut input, mut now) = (Input(bytes), Instant::now());
    let (mut underlays, mut link) = (underlays(1, now), ipoib(now));
    while !input.is_empty() {
        let [place, pause] = input.array();
        let mut message = input.message().to_vec();
        now += Duration::from_millis(u64::from(pause).pow(2));
        if let Some(underlay) = underlays.get_mut(usize::from(place % (IPOIB + 1))) {
            underlay.tick(now);
            while underlay.poll_transmit().is_some() || underlay.poll_event().is_some() {}
            message
                .get_mut(ETHERNET_HEADER_LEN..)
                .and_then(mend_checksum);
            underlay.receive(&message, now);
            let answers = iter::from_fn(|| underlay.poll_transmit());
            let answered: usize = answers.map(|answer| answer.len()).sum();
            assert!(answered <= message.len().max(LONGEST_DISCOVERY));
        } else {
            link.step(now);
            message
                .get_mut(header::HEADER_LEN..)
                .and_then(mend_checksum);
            let _ = link.receive(addresses(2)[0].into(), &message, now);
            while link.next_action().is_some() || link.next_update(0).is_some() {}
            while let Some(datagram) = link.next_datagram() {
                let sent = datagram.message.encode();
                let introduction = Introduction::parse(&sent).map(|parsed| parsed.map(drop));
                introduction
                    .unwrap_or_else(|| Message::parse(&sent).map(drop))
                    .expect("what is sent parses");
            }
        }
    }
}

/// Host 2's announcements, questions and answers.
pub fn seeds() -> Vec<Vec<u8>> {
    let now = Instant::now();
    let mut seeds = Vec::new();
    let mut add =
        |place, message: &[u8]| seeds.push([vec![place, 0], with_length(message)].concat());
    for (place, (mut own, mut peer)) in (0..).zip(iter::zip(underlays(1, now), underlays(2, now))) {
        iter::from_fn(|| own.poll_transmit()).for_each(|frame| peer.receive(&frame, now));
        iter::from_fn(|| peer.poll_transmit()).for_each(|frame| add(place, &frame));
    }
    let (after, last, hosts) = (0, 1, vec![addresses(3)[0].into()]);
    add(IPOIB, &Introduction::Query { after }.encode());
    add(IPOIB, &Introduction::Answer { after, last, hosts }.encode());
    let [own, sender] = [1, 2].map(|host| LinkAddress::new(addresses(host)[0].into(), 3, true));
    for (ip, sender_ip) in iter::zip(addresses(1), addresses(2)) {
        for kind in [Kind::Request(ip), Kind::Reply(ip, own), Kind::Announcement] {
            let message = Message {
                kind,
                sender_ip,
                sender,
            };
            add(IPOIB, &message.encode());
        }
    }
    seeds
}
