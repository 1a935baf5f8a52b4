//! Building and parsing frames.

use std::convert::Infallible;

use bnxt_roce::{
    Envelope, Flow, Header, IpHeader, Malformed, Network, Opcode, Packet, Psn, Remote, ud,
};
use proptest::prelude::*;

fn encode(flow: &Flow, header: &Header, payload: &[u8]) -> Vec<u8> {
    let envelope = Envelope::new(flow);
    let mut frame = vec![0xee; envelope.frame_length(header.opcode, payload.len())];
    let fill = |room: &mut [u8]| {
        room.copy_from_slice(payload);
        Ok::<_, Infallible>(())
    };
    envelope
        .write(&mut frame, header, payload.len(), fill)
        .unwrap();
    frame
}

prop_compose! {
    fn flows()(macs: ([u8; 6], [u8; 6]), vlan: Option<u16>, addresses: (u128, u128), is_ipv6: bool, label in 0..1u32 << 20, traffic_class: u8, hop_limit: u8, source_port: u16) -> Flow {
        let network = if is_ipv6 {
            Network::V6 { source: addresses.0.into(), destination: addresses.1.into(), flow_label: label }
        } else {
            let (source, destination) = ((addresses.0 as u32).into(), (addresses.1 as u32).into());
            Network::V4 { source, destination, identification: label as u16, dont_fragment: true }
        };
        Flow { destination_mac: macs.0, source_mac: macs.1, vlan, network, traffic_class, hop_limit, source_port, udp_checksum: 0 }
    }
}

prop_compose! {
    fn headers()(opcode in prop_oneof![0..0x18u8, 0x64..0x66u8, any::<u8>()], small: [u32; 6], large: [u64; 4], flags: [bool; 2]) -> Header {
        Header {
            solicited: flags[0],
            ack_request: flags[1],
            qkey: small[2],
            source_qpn: small[3] >> 8,
            remote: Remote { address: large[0], key: small[4], length: small[5] },
            swap: large[1],
            compare: large[2],
            syndrome: small[3] as u8,
            msn: small[4] >> 8,
            original: large[3],
            immediate: !small[5],
            ..Header::new(Opcode(opcode), small[0] >> 8, Psn::new(small[1]))
        }
    }
}

fn payloads() -> impl Strategy<Value = Vec<u8>> {
    prop::collection::vec(any::<u8>(), 0..500)
}

proptest! {
    #[test]
    fn what_is_built_parses_to_the_same(flow in flows(), header in headers(), payload in payloads()) {
        let frame = encode(&flow, &header, &payload);
        let packet = Packet::parse(&frame).unwrap();
        prop_assert_eq!((packet.flow(), packet.payload, packet.header.psn), (flow, &payload[..], header.psn));
        prop_assert_eq!(&encode(&flow, &packet.header, &payload), &frame);
        prop_assert!(frame.len() >= 60);
    }

    #[test]
    fn a_flipped_bit_never_reaches_the_transport(flow in flows(), header in headers(), payload in payloads(), at: prop::sample::Index, bit in 0..8) {
        let good = encode(&flow, &header, &payload);
        let mut bad = good.clone();
        *at.get_mut(&mut bad) ^= 1u8 << bit;
        if let (Ok(good), Ok(bad)) = (Packet::parse(&good), Packet::parse(&bad)) {
            let invariant = |packet: Packet<'_>| {
                (Header { congestion: 0, ..packet.header }, packet.payload.to_vec(), packet.source_gid(), packet.destination_gid())
            };
            prop_assert_eq!(invariant(bad), invariant(good));
        }
    }

    #[test]
    fn a_frame_that_is_cut_short_is_refused(flow in flows(), header in headers(), payload in payloads(), cut: prop::sample::Index) {
        let frame = encode(&flow, &header, &[&[0; 4], &payload[..]].concat());
        prop_assert!(Packet::parse(&frame[..cut.index(frame.len())]).is_err());
    }

    #[test]
    fn routers_may_change_the_variant_fields(flow in flows(), header in headers(), traffic_class: u8, hop_limit: u8, congestion: u8) {
        let icrc = |frame: Vec<u8>| *frame.last_chunk::<4>().unwrap();
        let routed = encode(&Flow { traffic_class, hop_limit, ..flow }, &Header { congestion, ..header }, b"data");
        prop_assert_eq!(icrc(routed), icrc(encode(&flow, &header, b"data")));
    }

    #[test]
    fn no_bytes_upset_the_parser(flow in flows(), header in headers(), edits in prop::collection::vec((12..90usize, any::<u8>()), 1..4), length in 0..120usize) {
        let mut frame = encode(&flow, &header, &[0; 40]);
        edits.iter().for_each(|(at, byte)| frame[*at] = *byte);
        frame.resize(length, 0);
        prop_assert!(Packet::parse(&frame).is_err() || length >= 58);
    }

    #[test]
    fn a_datagram_needs_its_qkey_and_brings_its_ip_header(flow in flows(), qkey in 0..1u32 << 31) {
        let endpoint = ud::Endpoint { qpn: 7, qkey, psn: Psn::default() };
        let header = |qkey| endpoint.header(&ud::Datagram { dest_qpn: 7, qkey, immediate: None, solicited: false });
        prop_assert!(endpoint.accepts(&header(qkey)) && endpoint.accepts(&header(1 << 31)) && !endpoint.accepts(&header(qkey ^ 1)));
        let frame = encode(&Flow { vlan: None, ..flow }, &header(qkey), b"data");
        let packet = Packet::parse(&frame).unwrap();
        let ip: &[u8] = match packet.ip_header() { IpHeader::V4(ip) => ip, IpHeader::V6(ip) => ip };
        prop_assert!(frame[14..].starts_with(ip) && (ip.len() == ud::GRH_SIZE) == packet.is_ipv6());
    }

    #[test]
    fn a_damaged_frame_is_refused_with_the_reason(flow in flows(), header in headers()) {
        let mut frame = encode(&flow, &header, b"data");
        *frame.last_mut().unwrap() ^= 1;
        prop_assert_eq!(Packet::parse(&frame).unwrap_err(), Malformed::Icrc);
        prop_assert_eq!(Packet::parse(&frame[..frame.len() - 1]).unwrap_err(), Malformed::Length);
    }
}
