//! Each exchange on a clean wire.

use std::net::SocketAddr;

use bnxt_ibcm::mad::Message;
use bnxt_ibcm::{
    CloseReason, Endpoint, Error, EventKind, LookupAnswer, LookupError, LookupStatus, RejectReason,
    limits, rdma_cm,
};

use crate::network::{Network, OTHER, SERVER, SERVICE, address};

fn manual() -> Network {
    let mut net = Network::new(2);
    net.hosts.iter_mut().for_each(|host| host.automatic = false);
    net
}

#[test]
fn settings_and_private_data_cross_in_every_message() {
    let mut net = manual();
    let now = net.now;
    let asked = Endpoint {
        responder_resources: 4,
        initiator_depth: 8,
        rnr_retry_count: 3,
        ..Endpoint::new(10)
    };
    let client = net.hosts[0]
        .manager
        .connect(OTHER, address(1), SERVICE, &asked, b"req", now);
    let client = client.unwrap();
    net.settle();
    let event = net.hosts[1].manager.poll_event().unwrap();
    assert_eq!((event.owner, event.peer), (SERVER, address(0)));
    let EventKind::Request {
        id: server,
        qp,
        private_data,
        ..
    } = event.kind
    else {
        panic!()
    };
    assert!(private_data.starts_with(b"req\0"));
    assert_eq!(
        (
            qp.responder_resources,
            qp.initiator_depth,
            qp.rnr_retry_count
        ),
        (8, 4, 3)
    );

    let granted = Endpoint {
        responder_resources: 2,
        initiator_depth: 9,
        rnr_retry_count: 5,
        ..Endpoint::new(20)
    };
    net.hosts[1]
        .manager
        .accept(server, &granted, b"rep", now)
        .unwrap();
    net.settle();
    let event = net.hosts[0].manager.poll_event().unwrap();
    assert_eq!(event.owner, OTHER);
    let EventKind::Reply {
        qp, private_data, ..
    } = event.kind
    else {
        panic!()
    };
    assert!(private_data.starts_with(b"rep\0"));
    assert_eq!(
        (
            qp.responder_resources,
            qp.initiator_depth,
            qp.rnr_retry_count
        ),
        (4, 2, 5)
    );

    net.hosts[0].manager.confirm(client, b"rtu").unwrap();
    net.settle();
    let EventKind::Established { private_data, .. } = net.hosts[1].event() else {
        panic!()
    };
    assert!(private_data.starts_with(b"rtu\0"));

    net.hosts[1]
        .manager
        .disconnect(server, b"dreq", now)
        .unwrap();
    net.settle();
    let EventKind::Closed {
        reason: CloseReason::Disconnected { private_data },
        id,
    } = net.hosts[0].event()
    else {
        panic!()
    };
    assert!(id == client && private_data.starts_with(b"dreq\0"));
    net.assert_empty();
}

#[test]
fn a_rejection_is_repeated_without_asking_the_owner_again() {
    let mut net = manual();
    net.connect(0, 1);
    net.settle();
    let id = net.hosts[1].event().connection().unwrap();
    net.hosts[1]
        .manager
        .reject(id, RejectReason::CONSUMER, b"busy", net.now)
        .unwrap();
    net.collect();
    net.run(2);
    let EventKind::Closed {
        reason: CloseReason::Rejected {
            reason,
            private_data,
        },
        ..
    } = net.hosts[0].event()
    else {
        panic!()
    };
    assert!(reason == RejectReason::CONSUMER && private_data.starts_with(b"busy\0"));
    assert_eq!(net.hosts[1].manager.poll_event(), None);
}

#[test]
fn closing_in_any_state_frees_both_ends() {
    for rounds in 0..4 {
        for closer in 0..2 {
            let mut net = Network::new(2);
            net.connect(0, 1);
            for round in 0..=rounds {
                net.collect();
                if round < rounds {
                    net.deliver(net.log[round]);
                }
            }
            let Some(&id) = net.hosts[closer].qps.keys().next() else {
                continue;
            };
            net.close(closer, id);
            net.settle();
            net.assert_empty();
            assert_eq!(net.hosts[closer].closed, []);
        }
    }
}

#[test]
fn a_slow_owner_is_waited_for_but_not_for_ever() {
    let mut net = Network::new(2);
    net.hosts[1].automatic = false;
    net.connect(0, 1);
    net.run(40);
    assert!(net.count_sent(|message| matches!(message, Message::Mra(_))) > 0);
    net.hosts[1].automatic = true;
    net.settle();
    net.assert_one_connection();

    net.hosts[1].automatic = false;
    net.connect(0, 1);
    net.run(limits::ANSWER_LIMIT.as_secs() + 1);
    assert!(matches!(
        net.hosts[0].closed[..],
        [CloseReason::Rejected {
            reason: RejectReason::TIMEOUT,
            ..
        }]
    ));
    assert!(matches!(net.hosts[1].event(), EventKind::Request { .. }));
    assert!(matches!(
        net.hosts[1].event(),
        EventKind::Closed {
            reason: CloseReason::Unanswered,
            ..
        }
    ));
}

#[test]
fn a_listener_takes_the_ids_under_its_mask() {
    let mut net = manual();
    let manager = &mut net.hosts[1].manager;
    let range = manager.listen(OTHER, 0x0100, !0xff).unwrap();
    assert_eq!(
        manager.listen(SERVER, 0x0107, u64::MAX),
        Err(Error::ServiceInUse(0x0107))
    );
    net.connect_to(0, 1, 0x01fe);
    net.settle();
    let EventKind::Request {
        listener,
        service_id,
        ..
    } = net.hosts[1].event()
    else {
        panic!()
    };
    assert_eq!((listener, service_id), (range, 0x01fe));

    net.hosts[1].manager.unlisten(range);
    net.connect_to(0, 1, 0x01fe);
    net.settle();
    assert_eq!(net.hosts[1].manager.poll_event(), None);
}

#[test]
fn calls_that_cannot_work_change_nothing() {
    let mut net = manual();
    let id = net.connect(0, 1);
    let (manager, now) = (&mut net.hosts[0].manager, net.now);
    let too_long = manager.connect(OTHER, address(1), SERVICE, &Endpoint::new(9), &[1; 93], now);
    assert_eq!(
        too_long,
        Err(Error::PrivateDataTooLong { len: 93, limit: 92 })
    );
    assert_eq!(manager.confirm(id, &[]), Err(Error::WrongState));
    assert_eq!(
        manager.accept(id, &Endpoint::new(9), &[], now),
        Err(Error::WrongState)
    );
    assert_eq!(
        manager.reject(id, RejectReason::CONSUMER, &[], now),
        Err(Error::WrongState)
    );
    assert_eq!(manager.disconnect(id, &[], now), Err(Error::WrongState));
    assert_eq!(
        (manager.connection_count(), manager.counters().sent),
        (1, 1)
    );
    manager.close(id, now);
    assert_eq!(manager.confirm(id, &[]), Err(Error::Ended));
}

#[test]
fn a_lookup_is_answered_refused_or_given_up() {
    let mut net = manual();
    let mut ask = |peer, service| {
        net.hosts[0]
            .manager
            .lookup(SERVER, address(peer), service, b"who", net.now)
            .unwrap()
    };
    let [served, unknown, absent, cancelled] = [
        ask(1, SERVICE),
        ask(1, SERVICE + 1),
        ask(5, SERVICE),
        ask(5, SERVICE),
    ];
    net.hosts[0].manager.cancel_lookup(cancelled);
    net.settle();
    let EventKind::LookupRequest {
        token,
        private_data,
        ..
    } = net.hosts[1].event()
    else {
        panic!()
    };
    assert!(private_data.starts_with(b"who\0"));
    let answer = LookupAnswer {
        qpn: 0xab_cdef,
        qkey: 0x0b1b,
        private_data: vec![7; 136],
    };
    net.hosts[1].manager.answer_lookup(token, &answer).unwrap();
    net.run(30);

    for (id, result) in [
        (
            unknown,
            Err(LookupError::Refused(
                LookupStatus::UNSUPPORTED,
                vec![0; 136],
            )),
        ),
        (served, Ok(answer)),
        (absent, Err(LookupError::TimedOut)),
    ] {
        assert_eq!(net.hosts[0].event(), EventKind::LookupDone { id, result });
    }
    assert_eq!(net.hosts[0].manager.poll_event(), None);
}

#[test]
fn the_rdma_cm_header_carries_both_families() {
    for (source, destination) in [
        ("192.0.2.1:7", "192.0.2.2"),
        ("[2001:db8::1]:7", "2001:db8::2"),
    ] {
        let source: SocketAddr = source.parse().unwrap();
        let header = rdma_cm::Header {
            source,
            destination: destination.parse().unwrap(),
        };
        let bytes = header.encode(b"data");
        assert_eq!(rdma_cm::Header::parse(&bytes), Some((header, &b"data"[..])));
        assert_eq!(
            rdma_cm::Header::parse(&bytes[..rdma_cm::HEADER_LEN - 1]),
            None
        );
    }
    assert_eq!(rdma_cm::Header::parse(&[0; 92]), None);
}
