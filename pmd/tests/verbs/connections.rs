//! What a service needs of its connections.

use std::time::Duration;

use pmd::ErrorKind;
use pmd::verbs::{Completion, QpOptions, QueuePair, Request, Status};

use crate::listen::{PORT, server};
use crate::pair::{A, B, Pair, on_both_chips, on_both_chips_with, pattern};

const LIMIT: Duration = Duration::from_secs(2);

/// Connects A to B, whose end has `options`.
fn accept_with(pair: &mut Pair, options: QpOptions) -> [QueuePair; 2] {
    let client = pair.ask(server(), &[]);
    let request = pair.incoming();
    let qp = pair.core(B).create_qp(options).unwrap();
    pair.core(B).accept(request, qp, &[]).unwrap();
    pair.connected(A);
    pair.connected(B);
    [client, qp]
}

fn restart(pair: &mut Pair, host: usize) {
    pair.net.kill(host);
    let builder = pair.net.builder(host).large_buffers(8);
    pair.net.start(host, builder);
}

#[test]
fn a_keepalive_spares_an_idle_peer_and_notices_one_that_dies_or_restarts() {
    for restarts in [false, true] {
        on_both_chips(|pair| {
            pair.core(B).listen(PORT).unwrap();
            let [_, b] = accept_with(pair, QpOptions::reliable().keepalive(LIMIT));
            pair.net.run_for(5 * LIMIT);
            pair.assert_at_rest(B);
            pair.assert_at_rest(A);

            pair.fill(B, b, 1, 8);
            match restarts {
                true => restart(pair, A),
                false => pair.net.kill(A),
            }
            let death = pair.net.clock.now();
            let expected = (
                vec![(0, Some(Status::FLUSHED))],
                Some(Status::RETRIES_EXCEEDED),
            );
            assert_eq!(pair.until_closed(B), expected);
            // The rig's clock moves in steps of up to 10 ms.
            assert!(pair.net.clock.now() - death < LIMIT + Duration::from_millis(100));
            pair.assert_at_rest(B);
            let record = pair.net[B].hub.dump().entries.pop().unwrap();
            assert!(record.detail.unwrap().contains("keepalive"));
        });
    }
}

#[test]
fn a_keepalive_reports_a_peer_that_restarts_and_connects_again_at_once() {
    on_both_chips(|pair| {
        pair.core(B).listen(PORT).unwrap();
        let [_, old] = accept_with(pair, QpOptions::reliable().keepalive(100 * LIMIT));
        restart(pair, A);
        pair.ask(server(), &[]);
        let closed = pair.take(B, 2).into_iter().find_map(|it| match it {
            Completion::Closed { qp, error, .. } => Some((qp, error)),
            _ => None,
        });
        assert_eq!(closed, Some((old, Some(Status::RETRIES_EXCEEDED))));
    });
}

#[test]
fn a_keepalive_that_cannot_work_is_refused() {
    on_both_chips(|pair| {
        let core = pair.core(A);
        let by_hand = core
            .create_qp(QpOptions::reliable().keepalive(LIMIT))
            .unwrap();
        let peer = core.endpoint(by_hand).unwrap();
        for error in [
            core.connect_qp(by_hand, peer).unwrap_err(),
            core.create_qp(QpOptions::reliable().keepalive(Duration::ZERO))
                .unwrap_err(),
            core.create_qp(QpOptions::reliable().keepalive(Duration::MAX))
                .unwrap_err(),
            core.create_qp(QpOptions::datagram(1).keepalive(LIMIT))
                .unwrap_err(),
        ] {
            assert_eq!(error.setting(), Some("keepalive"), "{error}");
        }
    });
}

/// Makes `count` requests, and gives how many of them each core of B gets.
fn spread(pair: &mut Pair, count: usize, held: &mut Vec<Completion>) -> [usize; 2] {
    for _ in 0..count {
        pair.ask(server(), &[]);
    }
    pair.net.run_for(Duration::from_millis(100));
    [0, 1].map(|core| {
        let before = held.len();
        pair.net[B].cores[core]
            .poll_with(|request| held.push(request))
            .unwrap();
        held.len() - before
    })
}

#[test]
fn cores_that_share_a_port_share_its_requests_until_the_last_leaves() {
    on_both_chips_with(
        |net, host| net.builder(host).cpus(0..2),
        |pair| {
            let [listener, same] =
                [0, 1].map(|core| pair.net[B].cores[core].listen_shared(PORT).unwrap());
            assert_eq!(listener, same);
            let mut held = Vec::new();
            assert_eq!(spread(pair, 6, &mut held), [3, 3]);
            pair.net[B].cores[0].close_listener(listener).unwrap();
            assert_eq!(spread(pair, 2, &mut held), [0, 2]);

            pair.net[B].cores.pop();
            pair.core(B).listen(PORT).unwrap();
        },
    );
}

#[test]
fn a_port_is_shared_only_if_every_core_asks_for_that() {
    on_both_chips_with(
        |net, host| net.builder(host).cpus(0..2),
        |pair| {
            let [first, second] = &mut pair.net[B].cores[..] else {
                panic!()
            };
            first.listen(1).unwrap();
            first.listen_shared(2).unwrap();
            for outcome in [
                second.listen(1),
                second.listen_shared(1),
                second.listen(2),
                first.listen_shared(2),
            ] {
                assert_eq!(outcome.unwrap_err().kind(), ErrorKind::InvalidInput);
            }
        },
    );
}

#[test]
fn finishing_delivers_every_posted_send_and_then_closes_both_ends() {
    const SENDS: usize = 20;
    on_both_chips(|pair| {
        pair.core(B).listen(PORT).unwrap();
        let [a, b] = accept_with(pair, QpOptions::reliable());
        for round in 0..SENDS {
            pair.post(A, a, Request::send(), &pattern(3000, round));
        }
        pair.core(A).finish_qp(a).unwrap();
        pair.core(A).finish_qp(a).unwrap();
        assert_eq!(
            pair.core(A).sends(a).unwrap_err().kind(),
            ErrorKind::Connection
        );
        // It goes on receiving while the peer is not ready.
        pair.fill(A, a, 1, 8);
        pair.post(B, b, Request::send(), b"late");
        assert_eq!(pair.message(A).1, b"late");

        pair.fill(B, b, SENDS, 3000);
        for round in 0..SENDS {
            assert!(pair.message(B).1 == pattern(3000, round));
        }
        for host in [A, B] {
            assert_eq!(pair.until_closed(host), (vec![], None));
            pair.assert_at_rest(host);
        }
    });
}

#[test]
fn the_peer_hears_of_a_finish_while_the_finisher_does_not_poll() {
    on_both_chips(|pair| {
        pair.core(B).listen(PORT).unwrap();
        let [a, b] = accept_with(pair, QpOptions::reliable());
        pair.fill(B, b, 1, 8);
        pair.post(A, a, Request::send().signalled(), b"last");
        pair.core(A).finish_qp(a).unwrap();
        pair.net.settle_cards([A, B]);
        assert!(pair.core(A).poll_with(drop).unwrap() > 0);
        pair.core(B).poll_with(drop).unwrap();
        let _unpolled = pair.net[A].cores.pop();
        let mut heard = Vec::new();
        assert!(pair.net.run_until(LIMIT, |net| {
            net[B].core().poll_with(|it| heard.push(it)).unwrap();
            !heard.is_empty()
        }));
        assert!(matches!(
            heard[..],
            [Completion::Closed { error: None, .. }]
        ));
    });
}

#[test]
fn finishing_delivers_a_batch_that_was_forgotten() {
    on_both_chips(|pair| {
        for is_rung_by_a_replay in [false, true] {
            let [a, b] = pair.connect(QpOptions::reliable());
            pair.fill(B, b, 1, 8);
            let mut sends = pair.core(A).sends(a).unwrap();
            let mut packet = sends.alloc(8).unwrap();
            packet.extend_from_slice(b"last").unwrap();
            sends.post(Request::send(), packet).unwrap();
            std::mem::forget(sends);
            if is_rung_by_a_replay {
                pair.net[A].card.inject(bnxt_sim::Fault::DropDoorbells(1));
                pair.fill(A, a, 1, 8);
                assert_eq!(pair.message(B).1, b"last");
            }
            pair.core(A).finish_qp(a).unwrap();
            assert!(is_rung_by_a_replay || pair.message(B).1 == b"last");
            assert_eq!(pair.until_closed(A).1, None);
        }
    });
}

#[test]
fn a_finish_that_the_peer_cuts_short_is_no_clean_close() {
    on_both_chips(|pair| {
        pair.core(B).listen(PORT).unwrap();
        let [a, b] = accept_with(pair, QpOptions::reliable());
        pair.post(A, a, Request::send().id(1), b"unread");
        pair.core(A).finish_qp(a).unwrap();
        pair.core(B).close_qp(b).unwrap();
        let flushed = Some(Status::FLUSHED);
        assert_eq!(pair.until_closed(A), (vec![(1, flushed)], flushed));
    });
}

#[test]
fn finishing_ends_at_once_without_sends_and_with_the_error_of_one_that_fails() {
    on_both_chips(|pair| {
        let unconnected = pair.new_qp(A);
        pair.core(A).finish_qp(unconnected).unwrap();
        assert_eq!(pair.until_closed(A), (vec![], None));

        let [a, _] = pair.connect(QpOptions::reliable());
        pair.net.kill(B);
        pair.post(A, a, Request::send().id(1), b"x");
        pair.core(A).finish_qp(a).unwrap();
        let error = Some(Status::RETRIES_EXCEEDED);
        assert_eq!(pair.until_closed(A), (vec![(1, error)], error));
    });
}

#[test]
fn every_completion_carries_its_qps_context() {
    on_both_chips(|pair| {
        let other = pair
            .core(A)
            .create_qp(QpOptions::reliable().context(1))
            .unwrap();
        let [a, b] = pair.connect(QpOptions::reliable().context(u64::MAX));
        pair.fill(A, a, 2, 8);
        pair.fill(B, b, 1, 8);
        pair.post(A, a, Request::send().signalled(), b"x");
        pair.post(B, b, Request::send(), b"x");
        pair.settle();
        pair.core(A).close_qp(a).unwrap();
        pair.core(A).close_qp(other).unwrap();
        let context = |completion| match completion {
            Completion::Done { context, .. }
            | Completion::Received { context, .. }
            | Completion::Failed { context, .. }
            | Completion::Closed { context, .. } => context,
            other => panic!("{other:?}"),
        };
        let contexts: Vec<_> = pair.take(A, 5).into_iter().map(context).collect();
        assert_eq!(contexts, [u64::MAX, u64::MAX, u64::MAX, u64::MAX, 1]);
    });
}

#[test]
fn a_dropped_request_is_rejected_at_once() {
    on_both_chips(|pair| {
        pair.core(B).listen(PORT).unwrap();
        pair.ask(server(), &[]);
        drop(pair.incoming());
        let dropped = pair.net.clock.now();
        assert!(
            pair.refused(A)
                .0
                .to_string()
                .contains("the application refused")
        );
        assert!(pair.net.clock.now() - dropped < Duration::from_millis(100));
    });
}

#[test]
fn the_first_call_reaches_a_server_that_has_restarted() {
    on_both_chips(|pair| {
        pair.core(B).listen(PORT).unwrap();
        pair.establish(server());
        restart(pair, B);
        pair.core(B).listen(PORT).unwrap();
        pair.ask(server(), &[]);
        let mut seen = Vec::new();
        while seen.len() < 2 {
            for completion in pair.take_all(B) {
                if let Completion::Incoming { request, .. } = completion {
                    let qp = pair.new_qp(B);
                    pair.core(B).accept(request, qp, &[]).unwrap();
                }
            }
            seen.extend(pair.take_all(A));
            assert!(
                pair.net.clock.elapsed() < Duration::from_secs(20),
                "{seen:?}"
            );
        }
        assert!(
            matches!(
                seen[..],
                [Completion::Closed { .. }, Completion::Connected { .. }]
            ),
            "{seen:?}"
        );
    });
}
