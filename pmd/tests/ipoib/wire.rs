//! What the frames hold.

use std::collections::BTreeSet;

use bnxt_ibcm::mad::Message;
use bnxt_ipoib::resolution;
use bnxt_sim::wire::Verdict;

use super::spy::Spy;
use super::*;

#[test]
fn a_message_is_the_header_and_the_packet_and_nothing_more() {
    for (chip, mode) in chips_and_modes() {
        let mut net = star(chip, mode, 1);
        // Every buffer has held something else before.
        let mut used: Vec<_> = std::iter::from_fn(|| net[0].core().alloc(4096)).collect();
        used.iter_mut()
            .for_each(|packet| packet.extend_from_slice(&[0xa5; 4096]).unwrap());
        drop(used);
        let spy = Spy::on(&net[0].card);
        for (to, header) in [
            (v4(1), [0x08, 0, 0, 0]),
            (v6(1), [0x86, 0xdd, 0, 0]),
            ("224.0.0.1".parse().unwrap(), [0x08, 0, 0, 0]),
        ] {
            let packet = numbered(net[0].core(), to, 1, 5).unwrap();
            let expected = [&header[..], &packet].concat();
            send_packet(net[0].core(), packet);
            net.run_for(MOMENT);
            assert_eq!(
                spy.frames()
                    .iter()
                    .filter(|frame| frame.payload == expected)
                    .count(),
                1
            );
        }
        assert!(
            !spy.frames()
                .iter()
                .any(|frame| frame.payload.windows(4).any(|bytes| bytes == [0xa5; 4]))
        );
    }
}

#[test]
fn a_req_has_linuxs_service_id_and_private_data() {
    let mut net = star("p5", Mode::Connected, 1);
    let spies = [0, 1].map(|host| Spy::on(&net[host].card));
    carries(&mut net, 0, (1, v4(1)), 1, 8);
    let [own, peer] = spies.each_ref().map(|spy| {
        resolution::Message::parse(&spy.last_with(0x0806).payload)
            .unwrap()
            .sender
    });
    assert!(own.connected());
    let req = spies[0]
        .management()
        .into_iter()
        .find_map(|message| match message {
            Message::Req(req) => Some(req),
            _ => None,
        });
    let req = req.unwrap();
    assert_eq!(
        req.service_id,
        0x1000_0000_0000_0000 | u64::from(peer.qpn())
    );
    assert_eq!(
        req.private_data[..8],
        [own.qpn().to_be_bytes(), 65524u32.to_be_bytes()].concat()
    );
    assert_eq!(
        (
            req.retry_count,
            req.rnr_retry_count,
            req.primary.ack_timeout,
            req.srq
        ),
        (7, 7, 14, true)
    );
}

#[test]
fn rc_ud_and_qp1_frames_have_the_dscp_priority_and_vlan_asked_for() {
    const RC_OPCODES: Range<u8> = 0..0x20;
    for chip in CHIPS {
        for (vlan, priority) in [(Some(100), None), (Some(100), Some(3)), (None, Some(5))] {
            let mut net = Net::new(chip);
            for host in 0..2 {
                let link = link(host, Mode::Connected).peer(underlay(0));
                let mut builder = with_link(net.builder(host), link).dscp(26);
                builder = vlan.into_iter().fold(builder, NicBuilder::vlan);
                builder = priority.into_iter().fold(builder, NicBuilder::priority);
                net.start(host, builder);
            }
            let spies = [0, 1].map(|host| Spy::on(&net[host].card));
            carries(&mut net, 1, (0, v4(0)), 10, 3000);
            net.run_for(MOMENT);
            let tag = u16::from(priority.unwrap_or(0)) << 13 | vlan.unwrap_or(0);
            for spy in spies {
                let mut kinds = BTreeSet::new();
                for frame in spy.frames() {
                    let kind = match frame.header.dest_qpn {
                        _ if RC_OPCODES.contains(&frame.header.opcode.0) => "RC",
                        bnxt_ibcm::GSI_QPN => "QP1",
                        _ => "UD",
                    };
                    let marks = (frame.flow.vlan, frame.flow.traffic_class >> 2);
                    assert_eq!(marks, (Some(tag), 26), "{kind} on {chip}");
                    kinds.insert(kind);
                }
                assert_eq!(Vec::from_iter(kinds), ["QP1", "RC", "UD"]);
            }
        }
    }
}

#[test]
fn a_peer_beyond_the_subnet_is_reached_through_the_gateway() {
    for (chip, mode) in chips_and_modes() {
        // A host with no link answers ARP for the gateway, and the test forwards for it.
        let mut net = Net::new(chip);
        let subnets = ["192.0.2", "203.0.113"];
        let cidr = |side: usize, last: u8| {
            format!("{}.{last}/24", subnets[side])
                .parse::<Cidr>()
                .unwrap()
        };
        for side in 0..2 {
            let gateway = net.builder_at(2 + side, cidr(side, 254), "").buffers(64);
            net.start(2 + side, gateway);
            let link = link(side, mode).peer(cidr(1 - side, 1).addr());
            let builder = with_link(net.builder_at(side, cidr(side, 1), ""), link);
            net.start(side, builder.gateway(cidr(side, 254).addr()));
        }
        for side in 0..2 {
            let (gateway, far_end) = (net[2 + side].card.mac(), net[1 - side].card.mac());
            net[side].card.set_tap(Some(Box::new(move |frame| {
                if bnxt_roce::Packet::parse(frame).is_ok() {
                    assert_eq!(frame[..6], gateway);
                    frame[..6].copy_from_slice(&far_end);
                }
                Verdict::Pass
            })));
        }
        carries(&mut net, 0, (1, v4(1)), 50, 100);
        carries(&mut net, 1, (0, v6(0)), 50, 100);
    }
}

#[test]
fn a_foreign_ether_type_and_a_runt_are_counted() {
    for chip in CHIPS {
        let mut net = star(chip, Mode::Datagram, 1);
        let spy = Spy::on(&net[0].card);
        carries(&mut net, 0, (1, v4(1)), 1, 8);
        for mut frame in [spy.last_with(0x0800), spy.last_with(0x0806)] {
            frame.payload[..2].copy_from_slice(&[0x88, 0xb5]);
            net[1].card.inject_frame(&frame.encode());
            frame.payload.truncate(3);
            net[1].card.inject_frame(&frame.encode());
        }
        net.run_for(MOMENT);
        assert!(take_all(net[1].core()).is_empty());
        assert_eq!(
            [DropReason::UnsupportedProtocol, DropReason::Malformed]
                .map(|why| dropped(&net, 1, why)),
            [2, 2]
        );
    }
}

#[test]
fn a_host_that_is_not_allowed_gets_no_entry_connection_or_delivery() {
    for (chip, mode) in chips_and_modes() {
        let mut net = Net::new(chip);
        start(
            &mut net,
            0,
            link(0, mode).allow(Cidr::new(underlay(1), 32).unwrap()),
        );
        (1..=2).for_each(|host| start(&mut net, host, link(host, mode).peer(underlay(0))));
        let (friend, stranger) = (Spy::on(&net[1].card), Spy::on(&net[2].card));
        carries(&mut net, 1, (0, v4(0)), 1, 8);
        carries(&mut net, 1, (0, "224.0.0.1".parse().unwrap()), 1, 8);
        assert!(!reaches(&mut net, 2, 0, seconds(1)));

        // Even with the QPNs known, its datagrams and requests go nowhere.
        let (flow, before) = (
            stranger.frames()[0].flow,
            dropped(&net, 0, DropReason::NotAllowed),
        );
        for frame in [friend.last_with(0x0800), friend.last_with(0x0806)] {
            net[0]
                .card
                .inject_frame(&spy::Frame { flow, ..frame }.encode());
        }
        for frame in friend
            .frames()
            .into_iter()
            .filter(|frame| matches!(frame.management(), Some(Message::Req(_))))
        {
            net[0]
                .card
                .inject_frame(&spy::Frame { flow, ..frame }.encode());
        }
        net.run_for(seconds(1));
        assert!(take_all(net[0].core()).is_empty());
        assert!(dropped(&net, 0, DropReason::NotAllowed) >= before + 2);
        assert_eq!(
            open_connections(&net, 0),
            u64::from(mode == Mode::Connected)
        );
        let neighbours = net[0].hub.neighbours();
        assert!(
            neighbours
                .iter()
                .all(|entry| entry.peer.unwrap_or(entry.address) == underlay(1)),
            "{neighbours:?}"
        );
    }
}
