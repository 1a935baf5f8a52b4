//! The wire formats, against the RFCs' examples, real captures and arbitrary input.

use std::net::{IpAddr, SocketAddr};

use bnxt_ipoib::ip::icmp::{Echo, Outgoing};
use bnxt_ipoib::ip::{self, Envelope, Fragment, udp};
use bnxt_ipoib::private_data::{ConnectionData, HostRecord, MAX_LANES, service_id};
use bnxt_ipoib::resolution::{Kind, Message};
use bnxt_ipoib::{
    Admission, Destination, Gid, LinkAddress, Refusal, RouteError, RouteTable, Routes, header,
};
use proptest::collection::vec;
use proptest::prelude::*;
use smoltcp::wire::{Icmpv4Packet, Icmpv6Packet, Ipv4Packet, UdpPacket};
use zerocopy::IntoBytes;

const PAIRS: [(&str, &str); 2] = [
    ("198.51.100.1", "198.51.100.2"),
    ("2001:db8::1", "2001:db8::2"),
];

fn addr(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn udp_packet(from: &str, to: &str, payload: &[u8]) -> Vec<u8> {
    let mut packet = [&vec![0xee; udp::headers_len(addr(to))], payload].concat();
    udp::seal(
        &mut packet,
        SocketAddr::new(addr(from), 7),
        SocketAddr::new(addr(to), 9),
    );
    packet
}

fn echo_request(from: &str, to: &str, data: &[u8]) -> Vec<u8> {
    let request = Outgoing::echo_request(addr(from), addr(to), 3, 4);
    let mut packet = [&vec![0xee; request.packet_len()], data].concat();
    request.write(&mut packet);
    packet
}

fn written(message: &Outgoing) -> Vec<u8> {
    let mut packet = vec![0xee; message.packet_len()];
    message.write(&mut packet);
    packet
}

#[test]
fn captured_arps_parse_and_encode_to_the_same_bytes() {
    /// ERF, LRH, GRH, BTH and DETH.
    const HEADERS: usize = 16 + 8 + 40 + 12 + 8;
    const CRCS: usize = 4 + 2;
    let Some(frames) = bnxt_vectors::frames("ib-erf-arp-cm.pcap") else {
        return;
    };
    for (index, sender_ip, qpn) in [(0, "172.16.242.51", 0x1ce), (1, "172.16.242.43", 0x181)] {
        let frame = &frames[index];
        let datagram = &frame[HEADERS..frame.len() - CRCS];
        let message = Message::parse(datagram).unwrap();
        assert_eq!(message.kind, Kind::Request(addr("172.16.242.75")));
        assert_eq!(
            (message.sender_ip, message.sender.qpn()),
            (addr(sender_ip), qpn)
        );
        assert!(
            !message.sender.connected(),
            "a reserved flag is not the RC flag"
        );
        assert_eq!(message.encode(), datagram);
        let broadcast = LinkAddress::of_group(addr("255.255.255.255"));
        assert_eq!(
            broadcast.gid().0,
            frame[16 + 8 + 24..][..16],
            "the GRH's destination"
        );
    }
}

#[test]
fn mgids_follow_rfc_4391() {
    for (group, mgid) in [
        ("224.0.0.2", "ff12:401b:8000::2"),
        ("239.255.0.1", "ff12:401b:8000::fff:1"),
        ("ff02::2", "ff12:601b:8000::2"),
        ("ff05:1:2:3:4:5:6:7", "ff12:601b:8000:3:4:5:6:7"),
        ("255.255.255.255", "ff12:401b:8000::ffff:ffff"),
    ] {
        assert_eq!(Gid::of_group(addr(group), 0).to_string(), mgid);
    }
    assert_eq!(
        LinkAddress::of_group(addr("255.255.255.255")).to_string(),
        "00:ff:ff:ff:ff:12:40:1b:ff:ff:00:00:00:00:00:00:ff:ff:ff:ff"
    );
}

#[test]
fn receive_offsets_align_the_ip_header() {
    assert_eq!(
        (header::UD_RECEIVE_OFFSET, header::RC_RECEIVE_OFFSET),
        (20, 28)
    );
    assert_eq!(header::HARD_HEADER_LEN, 24);
}

#[test]
fn connection_set_up_matches_linux() {
    assert_eq!(service_id(0x01_0203), 0x1000_0000_0001_0203);
    let data = ConnectionData::new(0x01_0203, header::CONNECTED_MTU);
    assert_eq!(data.as_bytes(), [0, 1, 2, 3, 0, 0, 0xff, 0xf4]);
    assert_eq!(
        ConnectionData::parse(&[0, 1, 2, 3, 0, 0, 0, 4]),
        Err(Refusal::Malformed)
    );
}

#[test]
fn the_largest_record_fits_a_sidr_reply() {
    let lanes = (2..).take(MAX_LANES).collect();
    let record = HostRecord {
        introduces: false,
        incarnation: 7,
        connected: true,
        ib_mtu: 1024,
        resolver_qpn: 99,
        lanes,
    };
    let mut data = record.encode();
    assert!(data.len() <= 136);
    data.resize(136, 0);
    assert_eq!(HostRecord::parse(&data), Ok(record.clone()));
    for bad in [
        HostRecord {
            lanes: vec![],
            ..record.clone()
        },
        HostRecord {
            lanes: vec![1],
            ..record.clone()
        },
        HostRecord {
            ib_mtu: 4,
            ..record
        },
    ] {
        assert_eq!(HostRecord::parse(&bad.encode()), Err(Refusal::Malformed));
    }
}

#[test]
fn resolution_messages_survive_the_wire() {
    let sender = LinkAddress::new(addr("192.0.2.1").into(), 5, true);
    for (own, other) in PAIRS {
        let other = addr(other);
        for kind in [
            Kind::Request(other),
            Kind::Reply(other, LinkAddress::default()),
            Kind::Announcement,
        ] {
            let message = Message {
                kind,
                sender_ip: addr(own),
                sender,
            };
            assert_eq!(Message::parse(&message.encode()), Ok(message));
        }
    }
    let solicitation = Message {
        kind: Kind::Request(addr("2001:db8::2")),
        sender_ip: addr("2001:db8::1"),
        sender,
    };
    let mut bytes = solicitation.encode();
    assert_eq!(ip::destination(&bytes[4..]), Some(addr("ff02::1:ff00:2")));
    assert_eq!(
        bytes[4 + 40 + 24..],
        [&[1, 3, 0, 0], sender.as_bytes()].concat()
    );
    bytes[4 + 7] -= 1;
    assert_eq!(
        Message::parse(&bytes),
        Err(Refusal::Malformed),
        "a router forwarded it"
    );
    assert_eq!(
        Message::parse(&[0x88, 0xb5, 0, 0]),
        Err(Refusal::Unsupported)
    );
}

#[test]
fn routes_prefer_the_longest_prefix() {
    let net = |text: &str| text.parse().unwrap();
    let own = [net("198.51.100.1/24"), net("2001:db8::1/64")];
    let (far, near) = (addr("198.51.100.8"), addr("198.51.100.9"));
    let table = [
        ("0.0.0.0/0", Some(far)),
        ("203.0.113.0/24", Some(near)),
        ("203.0.113.9/24", Some(far)),
        ("203.0.113.128/25", None),
        ("198.51.100.64/26", Some(far)),
    ];
    let table = table.map(|(range, router)| (net(range), router));
    let routes = Routes::new(&own, RouteTable::new(table.into_iter()).unwrap()).unwrap();
    let broadcast = Destination::Group(LinkAddress::of_group(addr("255.255.255.255")));
    for (to, expected) in [
        ("198.51.100.1", Destination::Local),
        ("198.51.100.2", Destination::Neighbour(addr("198.51.100.2"))),
        ("198.51.100.255", broadcast),
        ("203.0.113.7", Destination::Neighbour(near)),
        (
            "203.0.113.200",
            Destination::Neighbour(addr("203.0.113.200")),
        ),
        ("198.51.100.65", Destination::Neighbour(far)),
        ("192.0.2.7", Destination::Neighbour(far)),
        ("fe80::7", Destination::Neighbour(addr("fe80::7"))),
        ("2001:db8:1::1", Destination::Unreachable),
        ("0.0.0.0", Destination::Unreachable),
    ] {
        assert_eq!(routes.lookup(addr(to)), expected, "{to}");
    }
    assert_eq!(
        routes.source_for(addr("ff02::1")),
        Some(addr("2001:db8::1"))
    );
    let off_link = routes.check_router(net("0.0.0.0/0"), addr("192.0.2.1"));
    assert!(matches!(off_link, Err(RouteError::RouterOffLink { .. })));
    assert!(matches!(
        Routes::new(&[net("198.51.100.255/24")], RouteTable::default()),
        Err(RouteError::NotAHost(_))
    ));
}

#[test]
fn allowed_ranges_replace_the_subnet() {
    let (subnet, listed) = ("192.0.2.1/24".parse().unwrap(), [addr("203.0.113.1")]);
    let hosts = ["192.0.2.2", "192.0.2.130", "203.0.113.1", "203.0.113.2"];
    let admitted = |admission: Admission| hosts.map(|host| admission.admits(addr(host).into()));
    assert_eq!(
        admitted(Admission::new(subnet, &listed, &[])),
        [true, true, true, false]
    );
    let allowed = ["192.0.2.128/25".parse().unwrap()];
    assert_eq!(
        admitted(Admission::new(subnet, &listed, &allowed)),
        [false, true, true, false]
    );
}

#[test]
fn an_echo_request_becomes_its_reply_in_place() {
    for (from, to) in PAIRS {
        let mut packet = echo_request(from, to, b"odd");
        let request = Echo::parse(&packet).filter(|echo| echo.is_request).unwrap();
        let at = request.answer(&mut packet, addr(to));
        let reply = Echo::parse(&packet[at]).unwrap();
        assert_eq!((reply.is_request, reply.id, reply.sequence), (false, 3, 4));
        assert_eq!(
            (reply.envelope.source, reply.envelope.destination),
            (addr(to), addr(from))
        );
        assert!(packet.ends_with(b"odd"));
    }
}

#[test]
fn too_big_quotes_the_packet_and_names_the_mtu() {
    let [(from, to), (from6, to6)] = PAIRS;
    let packet = udp_packet(from, to, &[1; 3000]);
    let error = written(&Outgoing::too_big(addr(to), &packet, 1020).unwrap());
    assert!(
        Icmpv4Packet::new_checked(&error[20..])
            .unwrap()
            .verify_checksum()
    );
    assert_eq!(
        (&error[20..22], &error[24..28]),
        (&[3, 4][..], &1020u32.to_be_bytes()[..])
    );
    assert_eq!(
        (ip::destination(&error), &error[28..]),
        (Some(addr(from)), &packet[..548])
    );

    let packet = udp_packet(from6, to6, &[1; 3000]);
    let error = written(&Outgoing::too_big(addr(to6), &packet, 2044).unwrap());
    let icmp = Icmpv6Packet::new_checked(&error[40..]).unwrap();
    assert!(icmp.verify_checksum(&to6.parse().unwrap(), &from6.parse().unwrap()));
    assert_eq!((icmp.pkt_too_big_mtu(), error.len()), (2044, 1280));
}

proptest! {
    #[test]
    fn udp_checksums_agree_with_smoltcp(payload in vec(any::<u8>(), 0..200), family in 0..2usize, flip: usize) {
        let (from, to) = PAIRS[family];
        let mut packet = udp_packet(from, to, &payload);
        let datagram = udp::Datagram::parse(&packet).unwrap();
        prop_assert_eq!(&packet[datagram.payload.clone()], &payload[..]);
        let udp = UdpPacket::new_checked(&packet[datagram.payload.start - 8..]).unwrap();
        prop_assert!(udp.verify_checksum(&addr(from).into(), &addr(to).into()));
        if !payload.is_empty() {
            packet[datagram.payload.start + flip % payload.len()] ^= 1;
            prop_assert_eq!(udp::Datagram::parse(&packet), None);
        }
    }

    #[test]
    fn fragments_add_up_to_the_packet(payload in vec(any::<u8>(), 1..3000), mtu in 68..1100usize) {
        let mut packet = udp_packet(PAIRS[0].0, PAIRS[0].1, &payload);
        prop_assert!(Fragment::new(&packet, 0, mtu).is_none(), "it says not to fragment");
        Ipv4Packet::new_unchecked(&mut packet).set_dont_frag(false);
        let (mut joined, mut offset) = (Vec::new(), Some(0));
        while let Some(at) = offset {
            let fragment = Fragment::new(&packet, at, mtu).unwrap();
            let mut piece = vec![0; fragment.packet_len()];
            fragment.write(&mut piece);
            offset = fragment.next_offset();
            let ip = Ipv4Packet::new_checked(&piece[..]).unwrap();
            prop_assert!(piece.len() <= mtu && ip.verify_checksum());
            prop_assert_eq!((usize::from(ip.frag_offset()), ip.more_frags()), (joined.len(), offset.is_some()));
            joined.extend_from_slice(ip.payload());
        }
        prop_assert_eq!(&joined[..], &packet[20..]);
    }

    /// Damage to valid messages gets past the first checks, which random bytes rarely do.
    #[test]
    fn no_parser_panics(which in 0..6usize, edits in vec(any::<(usize, u8)>(), 0..8), cut: Option<usize>) {
        let (from, to) = PAIRS[which % 2];
        let sender = LinkAddress::default();
        let mut bytes = match which / 2 {
            0 => udp_packet(from, to, &[0; 80]),
            1 => echo_request(from, to, &[0; 80]),
            _ => Message { kind: Kind::Announcement, sender_ip: addr(from), sender }.encode(),
        };
        let len = bytes.len();
        edits.into_iter().for_each(|(at, value)| bytes[at % len] = value);
        bytes.truncate(cut.map_or(len, |cut| cut % len));

        let _ = (Message::parse(&bytes), HostRecord::parse(&bytes), ConnectionData::parse(&bytes));
        if let Some((_, payload)) = Envelope::open(&bytes) {
            prop_assert!(bytes.get(payload).is_some());
        }
        if let Some(datagram) = udp::Datagram::parse(&bytes) {
            prop_assert!(bytes.get(datagram.payload).is_some());
        }
        if let Some(fragment) = Fragment::new(&bytes, 8, 68) {
            fragment.write(&mut vec![0; fragment.packet_len()]);
        }
        if let Some(error) = Outgoing::too_big(addr(to), &bytes, 68) {
            prop_assert!(Envelope::open(&written(&error)).is_some());
        }
        if let Some(echo) = Echo::parse(&bytes) {
            let reply = echo.answer(&mut bytes, echo.envelope.destination);
            prop_assert!(Echo::parse(&bytes[reply]).is_some());
        }
    }
}
