//! UDP sockets, and the fragments that they put together.

use bnxt_ipoib::ip::Fragment;
use pmd::{ErrorKind, UdpSocket};

use super::*;

fn at(address: IpAddr) -> SocketAddr {
    SocketAddr::new(address, PORT)
}

fn read_all(socket: &UdpSocket) -> Vec<Vec<u8>> {
    let datagrams = std::iter::from_fn(|| socket.recv());
    datagrams
        .map(|datagram| datagram.payload().into())
        .collect()
}

/// Sends from host 0, for as long as that is to be tried again.
fn send(net: &mut Net, socket: &UdpSocket, to: IpAddr, len: usize) -> pmd::Result<()> {
    let mut outcome = Ok(());
    assert!(net.run_until(seconds(2), |net| {
        outcome = socket.send_to(net[0].core(), at(to), &payload(1, len));
        !matches!(&outcome, Err(error) if error.kind() == ErrorKind::Exhausted)
    }));
    net.run_for(MOMENT);
    outcome
}

/// Host 0 is an interface; host 1 is in datagram mode on 1500-byte Ethernet.
fn publisher_and_subscriber() -> Net {
    let mut net = Net::new("p5");
    start(
        &mut net,
        0,
        internal::for_interface(link(0, Mode::Connected)),
    );
    let builder = with_link(net.builder(1), link(1, Mode::Connected).peer(underlay(0)));
    net.start(1, builder.mtu(1500));
    net.run_for(MOMENT);
    net
}

#[test]
fn a_socket_gets_its_port_and_its_groups_and_the_core_gets_the_rest() {
    for (mode, own, group) in [
        (Mode::Connected, v4(1), "239.1.1.1"),
        (Mode::Datagram, v6(1), "ff05::7"),
    ] {
        let (mut net, group) = (star("p7", mode, 1), group.parse().unwrap());
        let sender = net[0].core().bind_udp(0).unwrap();
        let socket = net[1].core().bind_udp(PORT).unwrap();
        let taken_by_socket_and_core = |net: &mut Net, to: IpAddr| {
            send(net, &sender, to, 500).unwrap();
            (read_all(&socket).len(), take_all(net[1].core()).len())
        };
        assert_eq!(taken_by_socket_and_core(&mut net, own), (1, 0));
        let broadcast = "198.19.255.255".parse().unwrap();
        assert_eq!(taken_by_socket_and_core(&mut net, broadcast), (1, 0));
        assert_eq!(taken_by_socket_and_core(&mut net, group), (0, 1));
        socket.join(group).unwrap();
        assert_eq!(taken_by_socket_and_core(&mut net, group), (1, 0));
        socket.leave(group);
        assert_eq!(taken_by_socket_and_core(&mut net, group), (0, 1));

        send(&mut net, &sender, own, 8).unwrap();
        let from = socket.recv().unwrap().source();
        assert_eq!(from.port(), sender.port());
        socket.send_to(net[1].core(), from, b"answer").unwrap();
        socket.send_to(net[1].core(), at(own), b"itself").unwrap();
        net.run_for(MOMENT);
        assert_eq!(read_all(&sender), [b"answer"]);
        assert_eq!(read_all(&socket), [b"itself"]);

        assert!(socket.join(own).is_err() && net[1].core().bind_udp(PORT).is_err());
        drop(socket);
        carries(&mut net, 0, (1, own), 3, 8);
        net[1].core().bind_udp(PORT).unwrap();
    }
}

#[test]
fn a_send_reports_what_cannot_arrive() {
    let mut net = star("p5", Mode::Connected, 1);
    let small = ipv4_link(2, Mode::Datagram).peer(underlay(0));
    let builder = with_link(net.builder(2), small).mtu(1500);
    net.start(2, builder);
    net.run_for(MOMENT);
    let socket = net[0].core().bind_udp(PORT).unwrap();
    let group = "239.1.1.1".parse().unwrap();
    for (to, longest) in [(v4(2), 992), (group, 992), (v4(1), 65_492)] {
        let error = send(&mut net, &socket, to, longest + 1).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::TooBig);
        assert!(
            error.to_string().contains(&format!("limit of {longest} ")),
            "{error}"
        );
        send(&mut net, &socket, to, longest).unwrap();
    }
    assert_eq!([1, 2].map(|host| take_all(net[host].core()).len()), [2, 2]);
    for (to, len) in [("192.0.2.1".parse().unwrap(), 8), (v4(9), 2000)] {
        let error = send(&mut net, &socket, to, len).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unreachable);
    }
    assert_eq!(net[0].hub.stats().total.drops.values().sum::<u64>(), 0);

    // The plain call stays silent.
    net[0].core().send_udp(PORT, at(group), &[0; 993]).unwrap();
    assert_eq!(dropped(&net, 0, DropReason::TooBig), 1);
}

#[test]
fn an_interfaces_multicast_arrives_up_to_its_mtu() {
    let mut net = publisher_and_subscriber();
    let socket = net[1].core().bind_udp(PORT).unwrap();
    for (group, longest) in [("239.1.1.1", 65_492), ("ff05::7", 65_472)] {
        let group = group.parse().unwrap();
        socket.join(group).unwrap();
        for len in [900, 1400, 9000, longest] {
            Flow::new(group, 2, len).offer(net[0].core());
            net.run_for(MOMENT);
            assert!(
                read_all(&socket) == [payload(0, len), payload(1, len)],
                "{len}"
            );
        }
    }
    assert!(take_all(net[1].core()).is_empty());

    Flow::new("239.2.2.2".parse().unwrap(), 1, 1400).offer(net[0].core());
    net.run_for(MOMENT);
    assert_eq!(
        take_all(net[1].core()).len(),
        2,
        "another group's fragments"
    );
}

/// Sends these pieces, of four, of one datagram.
fn send_pieces(net: &mut Net, to: IpAddr, id: u32, order: &[usize]) {
    const PIECE: usize = 512;
    let core = net[0].core();
    let whole = numbered(core, to, id, 3 * PIECE + 100).unwrap();
    let headers_len = if to.is_ipv4() { 20 } else { 48 };
    for index in order {
        let fragment = Fragment::forced(&whole, index * PIECE, headers_len + PIECE, id).unwrap();
        let mut packet = core.alloc(fragment.packet_len()).unwrap();
        packet.resize(fragment.packet_len()).unwrap();
        fragment.write(&mut packet);
        send_packet(core, packet);
    }
    net.run_for(MOMENT);
}

#[test]
fn fragments_may_come_in_any_order_and_a_missing_one_is_counted() {
    for to in [v4(1), v6(1)] {
        let mut net = star("p7", Mode::Datagram, 1);
        let socket = net[1].core().bind_udp(PORT).unwrap();
        send_pieces(&mut net, to, 1, &[3, 1, 1]);
        send_pieces(&mut net, to, 2, &[0, 1, 3]);
        send_pieces(&mut net, to, 1, &[2, 0]);
        assert!(read_all(&socket) == [payload(1, 1636)]);
        net.run_for(seconds(1));
        assert_eq!(dropped(&net, 1, DropReason::Reassembly), 1);
    }
}

#[test]
fn an_unbound_ports_fragments_reach_the_core_however_many_datagrams_come_between() {
    let mut net = star("p7", Mode::Datagram, 1);
    let _other = net[1].core().bind_udp(PORT + 1).unwrap();
    send_pieces(&mut net, v4(1), 100, &[0]);
    for id in 0..40 {
        send_pieces(&mut net, v4(1), id, &[0, 1, 2, 3]);
        take_all(net[1].core());
    }
    send_pieces(&mut net, v4(1), 100, &[1, 2, 3]);
    assert_eq!(take_all(net[1].core()).len(), 3);
}

#[test]
fn a_datagram_that_needs_a_connection_is_refused_if_there_is_no_room_for_one() {
    let mut net = Net::new("p5");
    start(&mut net, 0, link(0, Mode::Connected).max_connections(1));
    for host in [1, 2] {
        start(
            &mut net,
            host,
            link(host, Mode::Connected).peer(underlay(0)),
        );
    }
    net.run_for(MOMENT);
    let socket = net[0].core().bind_udp(0).unwrap();
    send(&mut net, &socket, v4(1), 20_000).unwrap();
    let error = send(&mut net, &socket, v4(2), 20_000).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TooBig);
    assert_eq!(dropped(&net, 0, DropReason::TooBig), 0);
}

#[test]
fn a_silent_next_hop_is_reported_until_it_answers() {
    let mut net = star("p5", Mode::Datagram, 1);
    let socket = net[0].core().bind_udp(0).unwrap();
    let send = |net: &mut Net| socket.send_to(net[0].core(), at(v4(2)), b"short");
    assert!(net.run_until(seconds(5), |net| {
        net.run_for(MOMENT);
        send(net).is_err_and(|error| error.kind() == ErrorKind::Unreachable)
    }));
    start(&mut net, 2, link(2, Mode::Datagram).peer(underlay(0)));
    assert!(net.run_until(seconds(30), |net| {
        let _ = send(net);
        net.run_for(MOMENT);
        !take_all(net[2].core()).is_empty()
    }));
}

#[test]
fn a_poll_reports_what_arrived_on_the_way_to_a_wait() {
    let mut net = star("p5", Mode::Datagram, 1);
    let [sender, socket] = [0, 1].map(|host| net[host].core().bind_udp(PORT).unwrap());
    send(&mut net, &sender, v4(1), 8).unwrap();
    assert_eq!(read_all(&socket).len(), 1);
    sender.send_to(net[0].core(), at(v4(1)), b"late").unwrap();
    net.settle_cards([0, 1]);
    assert!(net[1].core().prepare_wait().is_none());
    assert!(net[1].core().poll().unwrap() > 0);
    assert_eq!(read_all(&socket), [b"late"]);
}

#[test]
fn a_poll_reports_what_the_core_sent_to_itself_once() {
    let mut net = star("p5", Mode::Datagram, 1);
    let core = net[0].core();
    let socket = core.bind_udp(PORT).unwrap();
    for tries_to_wait in [false, true] {
        socket.send_to(core, at(v4(0)), b"itself").unwrap();
        assert!(!tries_to_wait || core.prepare_wait().is_none());
        assert_eq!([(); 2].map(|()| core.poll().unwrap()), [1, 0]);
        assert_eq!(read_all(&socket), [b"itself"]);
    }
}

#[test]
fn unread_packets_to_itself_starve_no_socket() {
    for (mode, len) in [(Mode::Datagram, 8), (Mode::Connected, 20_000)] {
        let mut net = star("p5", mode, 1);
        let socket = net[0].core().bind_udp(PORT).unwrap();
        let (unbound, unread) = (SocketAddr::new(v4(0), PORT + 1), payload(0, len));
        while socket.send_to(net[0].core(), unbound, &unread).is_ok() {}
        send(&mut net, &socket, v4(0), len).unwrap();
        assert_eq!(read_all(&socket), [payload(1, len)]);
        assert!(dropped(&net, 0, DropReason::NotForUs) > 0);
    }
}

#[test]
fn a_full_backlog_is_kept_for_as_long_as_it_is_read() {
    let mut net = star("p5", Mode::Datagram, 1);
    let _socket = net[0].core().bind_udp(PORT).unwrap();
    let unbound = SocketAddr::new(v4(0), PORT + 1);
    for _ in 0..1000 {
        while net[0].core().send_udp(PORT, unbound, b"slow").is_ok() {}
        net[0].core().poll().unwrap();
        net.clock.advance(Duration::from_millis(20));
        net[0].core().recv_udp().unwrap();
    }
    assert_eq!(dropped(&net, 0, DropReason::NotForUs), 0);
}

#[test]
fn a_long_datagram_is_not_taken_before_its_peers_mtu_is_known() {
    let mut net = star("p5", Mode::Datagram, 1);
    let socket = net[0].core().bind_udp(PORT).unwrap();
    let early = socket.send_to(net[0].core(), at(v4(2)), &[0; 2000]);
    assert_eq!(early.unwrap_err().kind(), ErrorKind::Exhausted);
    let small = ipv4_link(2, Mode::Datagram).peer(underlay(0));
    let builder = with_link(net.builder(2), small).mtu(1500);
    net.start(2, builder);
    net.run_for(MOMENT);
    let late = send(&mut net, &socket, v4(2), 2000);
    assert_eq!(late.unwrap_err().kind(), ErrorKind::TooBig);
    assert_eq!(dropped(&net, 0, DropReason::TooBig), 0);
}

#[test]
fn a_forgotten_socket_keeps_its_port_and_harms_nothing_else() {
    let mut net = star("p5", Mode::Datagram, 1);
    let sender = net[0].core().bind_udp(0).unwrap();
    std::mem::forget(net[1].core().bind_udp(PORT).unwrap());
    send(&mut net, &sender, v4(1), 8).unwrap();
    assert!(take_all(net[1].core()).is_empty());
    assert!(net[1].core().bind_udp(PORT).is_err());
    net.stop(1);
}

#[test]
fn what_nobody_reads_starves_no_socket_and_is_counted() {
    const EACH: u64 = 600;
    for (mode, len) in [(Mode::Datagram, 100), (Mode::Connected, 1000)] {
        let mut net = star("p5", mode, 1);
        let [read, unread] = [PORT, PORT + 1].map(|port| net[1].core().bind_udp(port).unwrap());
        let mut arrived = 0;
        for _ in 0..EACH {
            for port in PORT..PORT + 3 {
                let to = SocketAddr::new(v4(1), port);
                let sends = |net: &mut Net| net[0].core().send_udp(1, to, &payload(0, len)).is_ok();
                assert!(net.run_until(seconds(1), sends));
            }
            net.step();
            net.clock.advance(Duration::from_millis(1));
            arrived += read_all(&read).len() as u64;
        }
        net.run_for(MOMENT);
        assert_eq!(arrived + read_all(&read).len() as u64, EACH);
        let kept = [read_all(&unread).len(), take_all(net[1].core()).len()];
        let lost = [DropReason::SocketFull, DropReason::NotForUs].map(|why| dropped(&net, 1, why));
        assert_eq!([0, 1].map(|i| kept[i] as u64 + lost[i]), [EACH; 2]);
        assert_buffers_are_back(&mut net);
    }
}

#[test]
fn sockets_allocate_nothing_once_bound() {
    let mut net = publisher_and_subscriber();
    let socket = net[1].core().bind_udp(PORT).unwrap();
    let (broadcast, mut received) = ("198.19.255.255".parse().unwrap(), 0);
    for len in [100, 5000].repeat(20) {
        Flow::new(broadcast, 1, len).offer(net[0].core());
        net[0].step();
        internal::step(&net[1].nic);
        while net[1].card.step(net.clock.now()) {}
        let (core, before) = (net[1].core(), allocator::calls());
        core.poll().unwrap();
        while let Some(datagram) = socket.recv() {
            socket.send_to(core, datagram.source(), b"seen").unwrap();
            received += 1;
        }
        assert_eq!(allocator::calls(), before);
    }
    assert!(received >= 38, "{received}");
}
