//! The flush and error paths, and the dumps that they leave.

use bnxt_diag::{CompletionStatus, DumpLevel, Field};
use bnxt_sim::{Fault, RdmaFault};
use pmd::ErrorKind;
use pmd::verbs::{Access, QpOptions, Request, Status};

use crate::pair::{A, B, Pair, on_both_chips};

const FLUSHED: Option<Status> = Some(Status::FLUSHED);

#[test]
fn a_dead_peer_gives_one_error_then_flushes_and_one_dump() {
    on_both_chips(|pair| {
        let [a, b] = pair.connect(QpOptions::reliable());
        let peer = pair.core(B).endpoint(b).unwrap();
        pair.net.kill(B);
        pair.fill(A, a, 2, 64);
        for id in 1..=3 {
            pair.post(A, a, Request::send().id(id), &[0; 33]);
        }
        let error = Some(Status::RETRIES_EXCEEDED);
        let expected = vec![
            (1, error),
            (2, FLUSHED),
            (3, FLUSHED),
            (0, FLUSHED),
            (0, FLUSHED),
        ];
        assert_eq!(pair.until_closed(A), (expected, error));
        assert_eq!(
            pair.core(A).sends(a).unwrap_err().kind(),
            ErrorKind::Connection
        );
        pair.assert_at_rest(A);

        let completions = pair.net[A].hub.stats().total.completions;
        assert_eq!((completions.error, completions.flush), (1, 4));
        let [record] = &pair.net[A].hub.dump().entries[..] else {
            panic!()
        };
        assert_eq!(
            (record.status, record.flushed),
            (CompletionStatus::RetryExcErr, 4)
        );
        assert_eq!(
            (record.peer, record.dest_qpn),
            (Some(peer.address), peer.qpn)
        );
        assert!(record.wqe.contains(&Field::number("sge.length", 33)));
        assert!(record.cqe.contains(&Field::text("kind", "req")));
        let units_per_send = if pair.chip == "p5" { 1 } else { 3 };
        let indices: Vec<_> = record
            .queues
            .iter()
            .map(|queue| (&*queue.name, queue.producer, queue.consumer))
            .collect();
        assert_eq!(
            indices,
            [("sq", 3 * units_per_send, 0), ("rq", 2, 0), ("cq", 0, 0)]
        );
    });
}

#[test]
fn the_request_that_failed_is_blamed_and_those_before_it_succeed() {
    on_both_chips(|pair| {
        let [a, b] = pair.connect(QpOptions::reliable().inline(64));
        pair.fill(B, b, 4, 32);
        let mut sends = pair.core(A).sends(a).unwrap();
        for (id, len) in [(1, 32), (2, 1), (3, 33), (4, 1)] {
            sends
                .post_inline(Request::send().id(id), &[0; 64][..len])
                .unwrap();
        }
        drop(sends);
        let error = Some(Status::REMOTE_INVALID_REQUEST);
        assert_eq!(
            pair.until_closed(A),
            (vec![(3, error), (4, FLUSHED)], error)
        );
        let error = Some(Status::LOCAL_LENGTH);
        assert_eq!(
            pair.until_closed(B),
            (vec![(0, None), (0, None), (0, error), (0, FLUSHED)], error)
        );
        pair.assert_at_rest(B);
    });
}

#[test]
fn a_receiver_that_is_never_ready_fails_the_sender_at_its_limit() {
    on_both_chips(|pair| {
        let [a, _] = pair.connect(QpOptions::reliable().rnr_retries(2));
        pair.post(A, a, Request::send(), b"x");
        assert_eq!(pair.until_closed(A).1, Some(Status::RNR_RETRIES_EXCEEDED));
    });
}

#[test]
fn closing_delivers_what_has_arrived_flushes_the_rest_and_is_no_error() {
    on_both_chips(|pair| {
        for (level, records) in [(DumpLevel::Err, 0), (DumpLevel::All, 1)] {
            pair.net[B].hub.set_dump_level(level);
            let [a, b] = pair.connect(QpOptions::reliable());
            pair.fill(B, b, 101, 8);
            for _ in 0..100 {
                pair.post(A, a, Request::send(), b"x");
            }
            pair.net.run_for(std::time::Duration::from_millis(20));
            pair.core(B).close_qp(b).unwrap();
            pair.core(B).close_qp(b).unwrap();
            let mut expected = vec![(0, None); 100];
            expected.push((0, FLUSHED));
            assert_eq!(pair.until_closed(B), (expected, None));
            pair.assert_at_rest(B);
            assert_eq!(pair.net[B].hub.dump().entries.len(), records);
        }
        assert_eq!(pair.net[B].hub.stats().total.completions.error, 0);
    });
}

#[test]
fn nothing_is_flushed_until_firmware_has_stopped_the_qp() {
    on_both_chips(|pair| {
        let [a, _] = pair.connect(QpOptions::reliable());
        pair.fill(A, a, 5, 8);
        let qpn = pair.core(A).endpoint(a).unwrap().qpn;
        pair.net[A]
            .card
            .inject(Fault::Rdma(RdmaFault::QpError(qpn)));
        // The core runs, and the control thread does not.
        let mut reported = 0;
        for _ in 0..10 {
            pair.core(A).poll_with(|_| reported += 1).unwrap();
        }
        assert_eq!(
            (reported, pair.net[A].hub.stats().total.buffers.posted),
            (0, 5)
        );
        let (outcomes, error) = pair.until_closed(A);
        assert!(outcomes.len() == 5 && error.is_some());
        pair.assert_at_rest(A);
        assert_eq!(pair.net[A].hub.dump().entries.len(), 1);
    });
}

#[test]
fn a_cq_overrun_fails_its_qps_and_the_core_carries_on() {
    on_both_chips(|pair| {
        let queue = pair.core(B).create_shared_queue(8).unwrap();
        let options = QpOptions::reliable;
        let ends = [(A, options()), (B, options().shared_receives(queue))];
        for round in 1..=3 {
            let [a, _] = pair.net.connect(ends.clone());
            let [_, bystander] = pair.connect(options());
            assert_eq!(pair.core(B).shared_receives(queue).unwrap().fill(8, 64), 8);
            pair.fill(B, bystander, 3, 64);
            pair.post(A, a, Request::send(), b"before");
            assert_eq!(pair.message(B).1, b"before");
            overrun_next_completion(pair);
            pair.post(A, a, Request::send(), b"lost");

            let ends = [pair.until_closed(B), pair.until_closed(B)];
            assert!(ends.iter().all(|(_, error)| *error == Some(Status::FATAL)));
            assert_eq!(ends[0].0.len() + ends[1].0.len(), 7 + 3);
            pair.assert_at_rest(B);
            pair.core(B).poll().unwrap();
            assert_eq!(pair.net[B].hub.dump().entries.len(), 2 * round);
            pair.until_closed(A);
        }
    });
}

fn overrun_next_completion(pair: &Pair) {
    let overrun = RdmaFault::CqOverrun { qpn: None };
    pair.net[B].card.inject(Fault::Rdma(overrun));
}

#[test]
fn a_cq_that_cannot_be_replaced_loses_the_device() {
    on_both_chips(|pair| {
        let [a, b] = pair.connect(QpOptions::reliable());
        pair.fill(B, b, 3, 64);
        overrun_next_completion(pair);
        pair.net[B]
            .card
            .inject(Fault::FailCommand("CREATE_CQ".into()));
        pair.post(A, a, Request::send(), b"lost");
        assert_eq!(pair.until_closed(B).0.len(), 3);
        pair.assert_at_rest(B);
        let error = pair.core(B).poll().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::DeviceLost);
        assert!(error.to_string().contains("could not be replaced"));
    });
}

#[test]
fn a_lost_device_flushes_its_work_and_keeps_the_dump() {
    for fault in [Fault::FatalError, Fault::Removal] {
        on_both_chips(|pair| {
            let [a, _] = pair.connect(QpOptions::reliable());
            let region = pair.core(A).register(8, Access::NONE).unwrap();
            pair.fill(A, a, 1, 8);
            pair.post(A, a, Request::send().id(1), b"x");
            pair.net[A].card.inject(fault.clone());
            assert_eq!(
                pair.until_closed(A),
                (vec![(1, FLUSHED), (0, FLUSHED)], Some(Status::FATAL))
            );
            pair.assert_at_rest(A);
            assert_eq!(
                pair.core(A)
                    .create_qp(QpOptions::reliable())
                    .unwrap_err()
                    .kind(),
                ErrorKind::DeviceLost
            );
            assert_eq!(
                pair.net[A].hub.dump().entries[0].status,
                CompletionStatus::FatalErr
            );
            drop(region);
            if matches!(fault, Fault::FatalError) {
                pair.net[A].reopen().unwrap();
                let [a, b] = pair.connect(QpOptions::reliable());
                pair.fill(B, b, 1, 8);
                pair.post(A, a, Request::send(), b"again");
                assert_eq!(pair.message(B).1, b"again");
            }
        });
    }
}

#[test]
fn a_core_that_goes_with_receives_posted_stops_its_qps_first() {
    on_both_chips(|pair| {
        let [a, b] = pair.connect(QpOptions::reliable());
        pair.fill(B, b, 4, 64);
        pair.net[B].cores.clear();
        let host = pair.net.hosts[B].take().unwrap();
        pair.post(A, a, Request::send(), b"x");
        for _ in 0..100 {
            pmd::internal::step(&host.nic);
            pair.net.step();
        }
        assert_eq!(pair.until_closed(A).1, Some(Status::RETRIES_EXCEEDED));
        assert!(host.card.violations().is_empty());
    });
}
