//! Sends and receives on reliable connections.

use pmd::verbs::{Access, Completion, QpOptions, Request};

use crate::pair::{A, B, on_both_chips, on_both_chips_with, pattern};

#[test]
fn messages_of_every_size_arrive_whole() {
    on_both_chips(|pair| {
        let [a, b] = pair.connect(QpOptions::reliable().mtu(1024));
        for len in [0, 1, 64, 1023, 1024, 1025, 4096, 4097, 65_536] {
            pair.fill(B, b, 1, len);
            pair.post(A, a, Request::send(), &pattern(len, len));
            assert_eq!(pair.message(B).1, pattern(len, len));
        }
        pair.assert_at_rest(A);
        pair.assert_at_rest(B);
        let counters = pair.net[A].hub.stats().total.counters;
        assert_eq!((counters["tx_packets"], counters["tx_bytes"]), (9, 76_866));
        assert_eq!(pair.net[B].hub.stats().total.counters["rx_bytes"], 76_866);
    });
}

#[test]
fn only_signalled_sends_complete_and_they_hand_their_packet_back() {
    on_both_chips(|pair| {
        let [a, b] = pair.connect(QpOptions::reliable());
        pair.fill(B, b, 6, 64);
        let mut sends = pair.core(A).sends(a).unwrap();
        for id in 0..6 {
            let mut packet = sends.alloc(1).unwrap();
            packet.extend_from_slice(&[id]).unwrap();
            let request = Request::send().id(id.into());
            sends
                .post(
                    if id % 3 == 1 {
                        request.signalled()
                    } else {
                        request
                    },
                    packet,
                )
                .unwrap();
        }
        drop(sends);
        for expected in [1, 4] {
            let (id, packet) = pair.done(A);
            assert_eq!((id, packet.unwrap()[0].into()), (expected, expected));
        }
        pair.assert_at_rest(A);
        assert_eq!(pair.net[A].hub.stats().total.completions.success, 6);
    });
}

#[test]
fn an_immediate_and_a_receive_id_reach_the_completion() {
    on_both_chips(|pair| {
        let [a, b] = pair.connect(QpOptions::reliable());
        let buffer = pair.packet(B, b"old contents");
        pair.core(B).receives(b).unwrap().post(77, buffer).unwrap();
        pair.post(
            A,
            a,
            Request::send().immediate(0x0102_0304).solicited(),
            b"new",
        );
        let Completion::Received {
            qp,
            id,
            immediate,
            packet,
            ..
        } = pair.next(B)
        else {
            panic!()
        };
        assert_eq!((qp, id, immediate), (b, 77, Some(0x0102_0304)));
        assert_eq!(*packet.unwrap(), *b"new");
    });
}

#[test]
fn regions_serve_as_both_buffers() {
    on_both_chips(|pair| {
        let [a, b] = pair.connect(QpOptions::reliable());
        let [from, into] =
            [A, B].map(|host| pair.core(host).register(20_000, Access::NONE).unwrap());
        from.write(3, &pattern(9000, 1)).unwrap();
        pair.core(B)
            .receives(b)
            .unwrap()
            .post_slice(5, into.slice(100, 10_000).unwrap())
            .unwrap();
        pair.core(A)
            .sends(a)
            .unwrap()
            .post_slice(Request::send(), from.slice(3, 9000).unwrap())
            .unwrap();
        assert!(matches!(
            pair.next(B),
            Completion::Received {
                id: 5,
                len: 9000,
                packet: None,
                ..
            }
        ));
        let mut bytes = [0; 9000];
        into.read(100, &mut bytes).unwrap();
        assert_eq!(bytes[..], pattern(9000, 1));
    });
}

#[test]
fn slices_are_posted_together_or_not_at_all() {
    on_both_chips(|pair| {
        let [a, b] = pair.connect(QpOptions::reliable().send_depth(3).receive_depth(3));
        let regions = [A, B].map(|host| pair.core(host).register(16, Access::NONE).unwrap());
        regions[A].write(0, &pattern(16, 1)).unwrap();
        let [from, into] = regions
            .each_ref()
            .map(|region| [0, 4, 8, 12].map(|at| region.slice(at, 4).unwrap()));
        let mut receives = pair.core(B).receives(b).unwrap();
        assert!(receives.post_each(0, &into).is_err());
        receives.post_each(10, &into[..3]).unwrap();
        receives.submit();
        let mut sends = pair.core(A).sends(a).unwrap();
        assert!(sends.post_each(Request::send(), &from).is_err());
        sends
            .post_each(Request::send().id(20).signalled(), &from[..3])
            .unwrap();
        sends.submit();
        for step in 0..3 {
            assert!(
                matches!(pair.next(B), Completion::Received { id, len: 4, .. } if id == 10 + step)
            );
            assert_eq!(pair.done(A).0, 20 + step);
        }
        let mut bytes = [0; 12];
        regions[B].read(0, &mut bytes).unwrap();
        assert_eq!(bytes[..], pattern(12, 1));
    });
}

/// Mixed sizes make variable WQEs straddle the ring's end; every ring and table laps twice or more.
#[test]
fn full_rings_wrap_without_reusing_an_entry() {
    const DEPTH: usize = 7;
    on_both_chips_with(
        |net, host| net.builder(host).work_requests(32),
        |pair| {
            let options = QpOptions::reliable()
                .send_depth(DEPTH as u32)
                .receive_depth(DEPTH as u32);
            let [a, b] = pair.connect(options.inline(96));
            for round in 0..80 {
                let message = |index: usize| pattern((round * DEPTH + index) % 97, round);
                assert_eq!(pair.core(B).receives(b).unwrap().fill(DEPTH + 1, 96), DEPTH);
                let mut sends = pair.core(A).sends(a).unwrap();
                for index in 0..DEPTH {
                    let request = Request::send().id(index as u64).signalled();
                    let mut packet = sends.alloc(96).unwrap();
                    packet.extend_from_slice(&message(index)).unwrap();
                    match index % 2 {
                        0 => sends.post_inline(request, &packet).unwrap(),
                        _ => sends.post(request, packet).unwrap(),
                    }
                }
                let extra = sends.alloc(0).unwrap();
                assert!(sends.post(Request::send(), extra).unwrap_err().is_full());
                drop(sends);
                for index in 0..DEPTH {
                    assert_eq!(pair.message(B).1, message(index));
                    assert_eq!(pair.done(A).0, index as u64);
                }
            }
            pair.assert_at_rest(A);
            pair.assert_at_rest(B);
        },
    );
}

#[test]
fn lost_packets_are_resent_from_the_tables_that_we_fill() {
    on_both_chips_with(
        |net, host| {
            net.builder_at(
                host,
                pmd::Cidr::new(bnxt_rig::underlay(host), 16).unwrap(),
                "loss=0.05",
            )
        },
        |pair| {
            let [a, b] = pair.connect(QpOptions::reliable().mtu(256).ack_timeout(8));
            pair.fill(B, b, 100, 1000);
            for index in 0..100 {
                pair.post(A, a, Request::send(), &pattern(index * 10, index));
            }
            for index in 0..100 {
                assert_eq!(pair.message(B).1, pattern(index * 10, index));
            }
        },
    );
}

#[test]
fn connections_share_a_receive_queue_until_it_is_closed() {
    on_both_chips(|pair| {
        let queue = pair.core(B).create_shared_queue(3).unwrap();
        let options = QpOptions::reliable;
        let connections = [(); 2].map(|()| {
            pair.net
                .connect([(A, options()), (B, options().shared_receives(queue))])
        });
        for round in 0..20 {
            let [a, b] = connections[round % 2];
            pair.core(B).shared_receives(queue).unwrap().fill(9, 64);
            pair.post(A, a, Request::send(), &[round as u8]);
            let Completion::Received { qp, packet, .. } = pair.next(B) else {
                panic!()
            };
            assert_eq!((qp, packet.unwrap()[0]), (b, round as u8));
        }
        assert!(pair.core(B).receives(connections[0][1]).is_err());
        let refusal = pair.core(B).close_shared_queue(queue).unwrap_err();
        assert!(refusal.to_string().contains("2 QPs still use it"));
        for [_, b] in connections {
            pair.core(B).close_qp(b).unwrap();
            assert_eq!(pair.until_closed(B), (vec![], None));
        }
        pair.core(B).close_shared_queue(queue).unwrap();
        assert!(pair.core(B).shared_receives(queue).is_err());
        pair.assert_at_rest(B);
    });
}
