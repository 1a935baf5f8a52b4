//! Packets cross, by every way that there is.

use bnxt_ipoib::ip::icmp::{Echo, Outgoing};

use super::*;

#[test]
fn both_families_cross_both_underlays_both_ways() {
    for ((chip, mode), prefix, bits) in
        chips_and_modes().flat_map(|case| [(case, "192.0.2.", 24), (case, "2001:db8::", 64)])
    {
        let mut net = Net::new(chip);
        let address = |host: usize| {
            format!("{prefix}{}/{bits}", host + 1)
                .parse::<Cidr>()
                .unwrap()
        };
        for (host, link) in [link(0, mode).peer(address(1).addr()), link(1, mode)]
            .into_iter()
            .enumerate()
        {
            let builder = with_link(net.builder_at(host, address(host), ""), link);
            net.start(host, builder);
        }
        let mtu = net[0].core().mtu();
        assert_eq!(mtu, if mode == Mode::Connected { 65520 } else { 4092 });
        // The first packets wait for the peer to be found, resolved and connected.
        carries(&mut net, 0, (1, v4(1)), 700, 18);
        carries(&mut net, 1, (0, v6(0)), 100, 300);
        carries(&mut net, 1, (0, v4(0)), 3, mtu - 28);
        carries(&mut net, 0, (1, v6(1)), 3, mtu - 48);
        for host in 0..2 {
            let stats = net[host].hub.stats().total;
            assert_eq!(
                (stats.total_dropped(), stats.completions.error),
                (0, 0),
                "{:?}",
                stats.drops
            );
            assert_eq!(
                stats.counter(Counter::TxBytes),
                counted(&net, 1 - host, Counter::RxBytes)
            );
            assert_eq!(
                open_connections(&net, host),
                u64::from(mode == Mode::Connected)
            );
        }
        assert_buffers_are_back(&mut net);
    }
}

#[test]
fn ip_headers_are_aligned_and_short_messages_free_their_large_buffer() {
    for (chip, mode) in chips_and_modes() {
        let mut net = star(chip, mode, 1);
        for len in [8, 1000] {
            Flow::new(v4(1), 1, len).offer(net[0].core());
            net.run_for(MOMENT);
            let packet = take_all(net[1].core()).pop().unwrap();
            assert_eq!(
                packet.as_ptr().addr() % 64,
                if mode == Mode::Datagram { 0 } else { 32 }
            );
            assert_eq!(
                packet.capacity() > 8192,
                mode == Mode::Connected && len == 1000
            );
        }
    }
}

#[test]
fn broadcast_and_multicast_reach_every_peer() {
    for (chip, mode) in chips_and_modes() {
        let mut net = star(chip, mode, 3);
        let groups = [
            "198.19.255.255",
            "255.255.255.255",
            "224.0.0.251",
            "ff02::1",
        ];
        for (group, number) in groups.into_iter().zip(0..) {
            let packet = numbered(net[0].core(), group.parse().unwrap(), number, 100).unwrap();
            send_packet(net[0].core(), packet);
        }
        net.run_for(MOMENT);
        for host in 1..=3 {
            assert!(
                take_all(net[host].core())
                    .into_iter()
                    .map(number_of)
                    .eq(0..4)
            );
        }
        assert!(take_all(net[0].core()).is_empty());
        assert_eq!(open_connections(&net, 0), 0);
        carries(&mut net, 1, (0, "224.0.0.1".parse().unwrap()), 200, 8);
        assert_buffers_are_back(&mut net);
    }
}

#[test]
fn a_broadcast_waits_for_listed_peers_and_is_counted_if_there_are_none() {
    let (mut net, everyone) = (
        star("p7", Mode::Datagram, 0),
        "255.255.255.255".parse().unwrap(),
    );
    Flow::new(everyone, 2, 8).offer(net[0].core());
    assert_eq!(dropped(&net, 0, DropReason::NoPeers), 2);
    start(&mut net, 1, link(1, Mode::Datagram).peer(underlay(0)));
    carries(&mut net, 1, (0, everyone), 5, 8);
}

#[test]
fn a_route_leads_to_its_router_and_what_has_none_is_counted() {
    for (chip, mode) in chips_and_modes() {
        let mut net = star(chip, mode, 0);
        let routes = link(1, mode)
            .route("203.0.113.0/24".parse().unwrap(), v4(0))
            .route("::/0".parse().unwrap(), v6(0));
        start(&mut net, 1, routes.peer(underlay(0)));
        carries(&mut net, 1, (0, "203.0.113.9".parse().unwrap()), 40, 8);
        carries(&mut net, 1, (0, "2001:db8:ffff::9".parse().unwrap()), 40, 8);
        carries(&mut net, 1, (1, v4(1)), 40, 8);
        Flow::new("192.0.2.9".parse().unwrap(), 3, 8).offer(net[1].core());
        assert_eq!(dropped(&net, 1, DropReason::NoRoute), 3);
    }
}

#[test]
fn what_is_not_ip_is_counted() {
    let mut net = star("p5", Mode::Datagram, 1);
    for bytes in [&[][..], &[0x45; 19], &[0x60; 39], &[0x00; 60]] {
        let mut packet = net[0].core().alloc(64).unwrap();
        packet.extend_from_slice(bytes).unwrap();
        send_packet(net[0].core(), packet);
    }
    assert_eq!(
        [DropReason::Malformed, DropReason::UnsupportedProtocol].map(|why| dropped(&net, 0, why)),
        [3, 1]
    );
}

#[test]
fn two_cores_at_each_end_both_carry_traffic() {
    for (chip, mode) in chips_and_modes() {
        let mut net = Net::new(chip);
        for host in 0..2 {
            let builder = with_link(net.builder(host), link(host, mode).peer(underlay(1 - host)));
            net.start(host, builder.cpus([0, 1]));
        }
        let ends = [(0, 0), (0, 1), (1, 0), (1, 1)];
        let mut flows = ends.map(|(host, core)| Flow::new(v4(1 - host), 100 + core as u32, 8));
        let mut arrived = ends.map(|_| Vec::new());
        let _ = net.run_until(MOMENT, |net| {
            for (index, (host, core)) in ends.into_iter().enumerate() {
                flows[index].offer(&mut net[host].cores[core]);
                arrived[index].extend(
                    take_all(&mut net[host].cores[core])
                        .into_iter()
                        .map(number_of),
                );
            }
            false
        });
        for ((_, core), numbers) in ends.into_iter().zip(arrived) {
            assert!(numbers.into_iter().eq(0..100 + core as u32));
        }
        assert_eq!(
            open_connections(&net, 0),
            if mode == Mode::Connected { 2 } else { 0 }
        );
    }
}

#[test]
fn three_cores_talk_to_two() {
    for mode in MODES {
        let mut net = Net::new("p7");
        for (host, cores) in [(0, 3), (1, 2)] {
            let builder = with_link(net.builder(host), link(host, mode).peer(underlay(1 - host)));
            net.start(host, builder.cpus(0..cores));
        }
        for (from, core, lands_on) in [(0, 2, 0), (0, 1, 1), (1, 0, 0), (1, 1, 1), (0, 0, 0)] {
            Flow::new(v4(1 - from), 5, 8).offer(&mut net[from].cores[core]);
            net.run_for(MOMENT);
            assert_eq!(take_all(&mut net[1 - from].cores[lands_on]).len(), 5);
        }
    }
}

#[test]
fn a_batch_rings_each_qp_once_and_keeps_each_destinations_order() {
    for (chip, mode) in chips_and_modes() {
        let mut net = star(chip, mode, 3);
        (1..=3).for_each(|host| carries(&mut net, 0, (host, v4(host)), 1, 8));
        net.run_for(MOMENT);
        let mut batch = Batch::new();
        for number in 0..30 {
            batch
                .push(numbered(net[0].core(), v4(1 + number as usize % 3), number / 3, 8).unwrap())
                .unwrap();
        }
        let before = net[0].card.counters().doorbells;
        assert_eq!(net[0].core().send(&mut batch), 30);
        net[0].card.step(net.clock.now());
        assert_eq!(
            net[0].card.counters().doorbells - before,
            if mode == Mode::Connected { 3 } else { 1 }
        );
        net.run_for(MOMENT);
        for host in 1..=3 {
            assert!(
                take_all(net[host].core())
                    .into_iter()
                    .map(number_of)
                    .eq(0..10)
            );
        }
    }
}

#[test]
fn ping_is_answered_only_when_asked_for() {
    for (chip, mode) in chips_and_modes() {
        let mut net = star(chip, mode, 1);
        start(
            &mut net,
            2,
            link(2, mode).peer(underlay(0)).answer_ping(true),
        );
        net.run_for(MOMENT);
        let everyone = "198.19.255.255".parse().unwrap();
        for (from, to, answerer) in [
            (v4(0), v4(2), v4(2)),
            (v6(0), v6(2), v6(2)),
            (v4(0), everyone, v4(2)),
        ] {
            let mut request = net[0].core().alloc(1000).unwrap();
            request.resize(1000).unwrap();
            Outgoing::echo_request(from, to, 1, 2).write(&mut request);
            send_packet(net[0].core(), request);
            net.run_for(MOMENT);
            let [reply] = &take_all(net[0].core())[..] else {
                panic!("one host should answer {to}")
            };
            let echo = Echo::parse(reply).unwrap();
            assert_eq!(
                (echo.is_request, echo.envelope.source, reply.len()),
                (false, answerer, 1000)
            );
        }
        assert_eq!([1, 2].map(|host| take_all(net[host].core()).len()), [1, 0]);
    }
}

#[test]
fn udp_names_both_ends_and_counts_what_is_not_for_it() {
    let mut net = star("p7", Mode::Connected, 1);
    let mut damaged = numbered(net[0].core(), v4(1), 0, 8).unwrap();
    damaged[30] ^= 1;
    send_packet(net[0].core(), damaged);
    for (from, to) in [(v4(0), v4(1)), (v6(0), v6(1))] {
        net[0]
            .core()
            .send_udp(4000, SocketAddr::new(to, 53), b"query")
            .unwrap();
        net.run_for(MOMENT);
        let datagram = net[1].core().recv_udp().unwrap();
        assert_eq!(
            (datagram.source(), datagram.destination()),
            ((from, 4000).into(), (to, 53).into())
        );
        assert_eq!(datagram.payload(), b"query");
    }
    assert_eq!(dropped(&net, 1, DropReason::BadChecksum), 1);
    let error = net[0]
        .core()
        .send_udp(1, SocketAddr::new(v4(1), 1), &[0; 65_493])
        .unwrap_err();
    assert!(
        error
            .to_string()
            .contains("65493 bytes is above this link's limit of 65492"),
        "{error}"
    );
}

#[test]
fn a_neighbour_that_goes_stale_costs_no_packet() {
    let mut net = star("p5", Mode::Connected, 1);
    for _ in 0..2 {
        carries(&mut net, 0, (1, v4(1)), 100, 8);
        net.run_for(seconds(31));
    }
    assert_eq!(counted(&net, 0, Counter::ConnectionsOpened), 1);
}

#[test]
fn the_first_datagram_waits_for_cores_that_start_late() {
    // With two cores, one never starts.
    for (chip, cores) in CHIPS.into_iter().zip([1, 2]) {
        let mut net = Net::new(chip);
        let late = with_link(net.builder(0), link(0, Mode::Datagram));
        let late = late.cpus(0..cores).open().unwrap();
        start(&mut net, 1, link(1, Mode::Datagram).peer(underlay(0)));
        Flow::new(v4(0), 1, 8).offer(net[1].core());
        let _ = net.run_until(MOMENT, |_| {
            pmd::internal::step(&late);
            false
        });
        let mut ports = late.ports().unwrap();
        let mut core = ports.remove(0).start().unwrap();
        assert!(net.run_until(seconds(3), |_| {
            pmd::internal::step(&late);
            core.poll().unwrap();
            core.recv_udp().is_some()
        }));
    }
}
