//! Restarts, loss, repeats and floods.

use bnxt_ibcm::mad::{self, Mad, Message, Req};
use bnxt_ibcm::{CloseReason, Config, Mtu, RejectReason, limits};

use crate::network::{Host, Network, SERVICE, address, config};

type Kind = fn(&Message) -> bool;
const REQ: Kind = |message| matches!(message, Message::Req(_));
const REP: Kind = |message| matches!(message, Message::Rep(_));
const RTU: Kind = |message| matches!(message, Message::Rtu(_));
const DREQ: Kind = |message| matches!(message, Message::Dreq(_));
const DREP: Kind = |message| matches!(message, Message::Drep(_));
/// The first, and the default number of repeats.
const ATTEMPTS: usize = 16;

fn connected() -> Network {
    let mut net = Network::new(2);
    net.connect(0, 1);
    net.settle();
    net.assert_one_connection();
    net
}

fn restart(net: &mut Network, host: usize) {
    net.hosts[host] = Host::new(Config {
        seed: 99,
        ..config(host)
    });
}

fn lose(net: &mut Network, kind: Kind, mut count: usize) {
    net.copies = Box::new(move |message| {
        let lost = kind(message) && count > 0;
        count -= usize::from(lost);
        usize::from(!lost)
    });
}

fn rejection(host: &Host) -> RejectReason {
    match host.closed.last() {
        Some(CloseReason::Rejected { reason, .. }) => *reason,
        other => panic!("not rejected: {other:?}"),
    }
}

/// A sound REQ from host `from` to host 1.
fn request(from: usize, number: u32) -> Req {
    let primary = mad::Path {
        local_gid: mad::gid(address(from)),
        remote_gid: mad::gid(address(1)),
        ..Default::default()
    };
    Req {
        local_id: number,
        qpn: number,
        service_id: SERVICE,
        mtu: Mtu::B1024 as u8,
        local_response_timeout: 31,
        max_retries: 15,
        primary,
        ..Req::default()
    }
}

fn inject(net: &mut Network, from: usize, message: Message) {
    net.deliver((address(from), address(1), Mad::new(0, message).encode()));
}

#[test]
fn a_restarted_peer_that_reuses_its_qpn_ends_the_stale_connection() {
    // The survivor sees the old QPN in a REQ, then in a REP.
    for (restarted, survivor) in [(0, 1), (1, 0)] {
        let mut net = connected();
        restart(&mut net, restarted);
        net.connect(0, 1);
        net.settle();
        assert!(net.hosts[survivor].closed.contains(&CloseReason::Stale));
        assert_eq!(
            rejection(&net.hosts[restarted]),
            RejectReason::STALE_CONNECTION
        );
        assert_eq!(net.count_sent(DREQ), 1);
        net.assert_empty();

        net.hosts[restarted].next_qpn = Host::FIRST_QPN;
        net.connect(0, 1);
        net.settle();
        net.assert_one_connection();
    }
}

#[test]
fn a_restarted_peer_with_a_new_qpn_connects_at_once() {
    let mut net = connected();
    let old = *net.hosts[1].qps.keys().next().unwrap();
    restart(&mut net, 0);
    net.hosts[0].next_qpn = 100;
    net.connect(0, 1);
    net.settle();
    net.close(1, old);
    net.settle();
    net.assert_one_connection();
    assert!(!net.hosts[1].manager.is_disconnecting());
}

#[test]
fn lost_messages_are_repeated_and_make_no_second_qp() {
    for kind in [REQ, REP, RTU, DREQ, DREP] {
        let mut net = Network::new(2);
        lose(&mut net, kind, 3);
        let id = net.connect(0, 1);
        net.run(5);
        net.assert_one_connection();
        net.close(0, id);
        net.run(5);
        net.assert_empty();
        assert!(net.count_sent(kind) >= 4);
        assert_eq!(net.hosts[1].next_qpn, Host::FIRST_QPN + 1);
    }
}

#[test]
fn repeated_and_late_messages_make_no_second_qp() {
    let mut net = Network::new(2);
    net.copies = Box::new(|_| 3);
    let id = net.connect(0, 1);
    net.run(2);
    net.assert_one_connection();
    net.close(0, id);
    net.run(2);
    for datagram in net.log.clone() {
        net.deliver(datagram);
        net.settle();
    }
    net.assert_empty();
    assert_eq!(
        (net.hosts[1].next_qpn, net.hosts[1].closed.len()),
        (Host::FIRST_QPN + 1, 1)
    );
}

#[test]
fn retries_are_bounded_and_leak_nothing() {
    for (kind, waiter) in [(REQ, 0), (RTU, 1)] {
        let mut net = Network::new(2);
        lose(&mut net, kind, usize::MAX);
        net.connect(0, 1);
        net.run(30);
        assert_eq!(net.count_sent(kind), ATTEMPTS);
        assert_eq!(net.hosts[waiter].closed, [CloseReason::TimedOut]);
        net.assert_empty();
    }

    let mut net = connected();
    lose(&mut net, DREP, usize::MAX);
    net.close(0, *net.hosts[0].qps.keys().next().unwrap());
    net.run(30);
    assert_eq!(net.count_sent(DREQ), ATTEMPTS);
    net.assert_empty();
}

#[test]
fn the_first_packet_stands_in_for_a_lost_rtu() {
    let mut net = Network::new(2);
    lose(&mut net, RTU, usize::MAX);
    net.connect(0, 1);
    net.settle();
    let id = *net.hosts[1].qps.keys().next().unwrap();
    net.hosts[1].manager.established_by_packet(id);
    net.run(30);
    net.assert_one_connection();
    assert_eq!(net.count_sent(REP), 1);
}

#[test]
fn crossing_dreqs_end_both_sides() {
    let mut net = connected();
    for host in 0..2 {
        net.close(host, *net.hosts[host].qps.keys().next().unwrap());
    }
    net.settle();
    net.assert_empty();
}

#[test]
fn bad_requests_are_rejected_with_their_reason() {
    let sound = || request(9, 1);
    for (req, reason) in [
        (
            Req {
                service_id: 5,
                ..sound()
            },
            RejectReason::INVALID_SERVICE_ID,
        ),
        (Req { mtu: 0, ..sound() }, RejectReason::INVALID_MTU),
        (Req { mtu: 6, ..sound() }, RejectReason::INVALID_MTU),
        (
            Req {
                transport: 1,
                ..sound()
            },
            RejectReason::INVALID_TRANSPORT,
        ),
        (request(8, 1), RejectReason::INVALID_GID),
    ] {
        let mut net = connected();
        inject(&mut net, 9, Message::Req(req));
        net.settle();
        assert_eq!(
            net.count_sent(|sent| matches!(sent, Message::Rej(rej) if rej.reason == reason.0)),
            1
        );
        net.assert_one_connection();
    }
}

#[test]
fn a_flood_from_one_host_leaves_room_for_the_others() {
    let mut net = connected();
    for number in 1..=2000 {
        inject(&mut net, 9, Message::Req(request(9, number)));
    }
    net.connect(0, 1);
    net.settle();
    assert_eq!(net.hosts[1].established(), 2);
    assert_eq!(
        net.hosts[1].manager.connection_count(),
        2 + limits::MAX_HALF_OPEN_PER_PEER
    );
    net.run(80);
    assert_eq!(net.hosts[1].qps.len(), 2);
}

#[test]
fn a_flood_from_many_hosts_leaves_room_for_our_own_requests() {
    let mut net = connected();
    for number in 1..=2000 {
        let from = 9 + number as usize % 200;
        inject(&mut net, from, Message::Req(request(from, number)));
    }
    net.connect(1, 0);
    net.settle();
    assert_eq!(net.hosts[1].established(), 2);
    assert_eq!(
        net.hosts[1].manager.connection_count(),
        2 + limits::MAX_HALF_OPEN
    );
    assert_eq!(
        net.hosts[1].manager.counters().overloaded,
        2000 - limits::MAX_HALF_OPEN as u64
    );
}

#[test]
fn the_connection_cap_holds() {
    let mut net = Network::new(2);
    net.hosts[1] = Host::new(Config {
        max_connections: 4,
        ..config(1)
    });
    for _ in 0..5 {
        net.connect(0, 1);
        net.settle();
    }
    assert_eq!(
        (net.hosts[0].established(), net.hosts[1].established()),
        (4, 4)
    );
    assert_eq!(rejection(&net.hosts[0]), RejectReason::NO_RESOURCES);
}

#[test]
fn ends_with_different_mtus_use_the_smaller() {
    for small in 0..2 {
        let mut net = Network::new(2);
        net.hosts[small] = Host::new(Config {
            mtu: Mtu::B1024,
            ..config(small)
        });
        net.copies = Box::new(|_| 2);
        net.connect(0, 1);
        net.settle();
        net.assert_one_connection();
        assert!(
            net.hosts[0]
                .qps
                .values()
                .all(|qp| qp.settings.unwrap().mtu == Mtu::B1024)
        );
    }
}

#[test]
fn a_third_host_cannot_end_a_connection() {
    let mut net = connected();
    let Message::Rep(rep) = Mad::parse(&net.log[1].2).unwrap().message else {
        panic!()
    };
    let (local_id, remote_id) = (rep.remote_id, rep.local_id);
    let dreq = mad::Dreq {
        local_id,
        remote_id,
        remote_qpn: rep.qpn,
        ..Default::default()
    };
    inject(&mut net, 9, Message::Dreq(dreq));
    inject(
        &mut net,
        9,
        Message::Rej(mad::Rej {
            local_id,
            remote_id,
            ..Default::default()
        }),
    );
    net.settle();
    net.assert_one_connection();
}
