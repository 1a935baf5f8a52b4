//! What safe code can do wrong, and firmware that will not let go.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::Duration;

use bnxt_diag::{CompletionStatus, Field};
use bnxt_hsi::rcfw::requester_error;
use bnxt_sim::{Fault, RdmaFault};
use pmd::ErrorKind;
use pmd::verbs::{Access, Completion, QpOptions, Remote, Request, Status};

use crate::pair::{A, B, Pair, on_both_chips};

/// Lets the cards and the control threads work, and leaves the completions where they are.
fn run_unpolled(pair: &mut Pair) {
    pair.net.run_for(Duration::from_millis(20));
}

/// Polls with a closure that panics at the first completion.
fn panic_in_poll(pair: &mut Pair, host: usize) {
    run_unpolled(pair);
    let poll = || pair.core(host).poll_with(|_| resume_unwind(Box::new(())));
    assert!(catch_unwind(AssertUnwindSafe(poll)).is_err());
}

#[test]
fn a_panic_over_a_message_does_not_hand_out_the_next_buffer_early() {
    on_both_chips(|pair| {
        let queue = pair.core(B).create_shared_queue(4).unwrap();
        let options = QpOptions::reliable;
        let [a, _] = pair
            .net
            .connect([(A, options()), (B, options().shared_receives(queue))]);
        let refill = |pair: &mut Pair| pair.core(B).shared_receives(queue).unwrap().fill(1, 8);
        assert_eq!(refill(pair), 1);
        pair.post(A, a, Request::send(), b"first");
        panic_in_poll(pair, B);
        assert_eq!(refill(pair), 1);
        pair.settle();
        pair.post(A, a, Request::send(), b"second");
        assert_eq!(pair.message(B).1, b"second");
        pair.assert_at_rest(B);
    });
}

#[test]
fn a_panic_over_one_request_loses_no_other() {
    on_both_chips(|pair| {
        let [a, b] = pair.connect(QpOptions::reliable());
        pair.fill(B, b, 6, 8);
        // The card ends all three with one CQE.
        for id in 0..3 {
            pair.post(A, a, Request::send().id(id).signalled(), b"x");
        }
        panic_in_poll(pair, A);
        assert_eq!([pair.done(A).0, pair.done(A).0], [1, 2]);
        pair.assert_at_rest(A);
        assert_eq!(pair.net[A].hub.stats().total.completions.success, 3);

        pair.take(B, 3);
        pair.core(B).close_qp(b).unwrap();
        panic_in_poll(pair, B);
        assert_eq!(pair.until_closed(B).0, [(0, Some(Status::FLUSHED)); 2]);
        pair.assert_at_rest(B);
    });
}

#[test]
fn a_panic_over_a_failed_request_does_not_blame_the_next() {
    on_both_chips(|pair| {
        let [a, _] = pair.connect(QpOptions::reliable());
        pair.post(A, a, Request::write(Remote::new(0, 0)).id(1), b"x");
        pair.post(A, a, Request::send().id(2), b"x");
        panic_in_poll(pair, A);
        assert_eq!(pair.until_closed(A).0, [(2, Some(Status::FLUSHED))]);
        pair.assert_at_rest(A);
    });
}

#[test]
fn a_region_of_another_nic_is_not_taken_for_ours() {
    on_both_chips(|pair| {
        let [a, b] = pair.connect(QpOptions::reliable());
        let [ours, theirs] = [A, B].map(|host| pair.core(host).register(8, Access::NONE).unwrap());
        assert_eq!(ours.remote().key, theirs.remote().key);
        pair.fill(B, b, 1, 8);
        let slice = theirs.slice(0, 8).unwrap();
        pair.core(A)
            .sends(a)
            .unwrap()
            .post_slice(Request::send(), slice)
            .unwrap();
        assert_eq!(pair.until_closed(A).1, Some(Status::LOCAL_PROTECTION));
    });
}

#[test]
fn a_qp_that_firmware_will_not_stop_costs_the_device_and_no_buffer() {
    on_both_chips(|pair| {
        let queue = pair.core(B).create_shared_queue(4).unwrap();
        let options = QpOptions::reliable;
        let [_, b] = pair
            .net
            .connect([(A, options()), (B, options().shared_receives(queue))]);
        let buffer = pair.packet(B, b"");
        pair.core(B)
            .shared_receives(queue)
            .unwrap()
            .post(0, buffer)
            .unwrap();
        pair.net[B]
            .card
            .inject(Fault::FailCommand("MODIFY_QP".into()));
        pair.core(B).close_qp(b).unwrap();
        let completions = pair.take(B, 2);
        let is_fatal = |completion: &Completion| {
            matches!(
                completion,
                Completion::Closed {
                    error: Some(Status::FATAL),
                    ..
                }
            )
        };
        assert!(completions.iter().any(is_fatal));
        pair.assert_at_rest(B);
        let error = pair.core(B).poll().unwrap_err();
        assert!(error.to_string().contains("would not stop a QP"), "{error}");
    });
}

#[test]
fn no_buffer_that_a_runaway_card_holds_returns_to_the_pool() {
    on_both_chips(|pair| {
        let queue = pair.core(B).create_shared_queue(4).unwrap();
        let options = QpOptions::reliable;
        let [_, b] = (pair.net).connect([(A, options()), (B, options().shared_receives(queue))]);
        let [_, other] = pair.connect(options());
        let free = |pair: &mut Pair| {
            let core = pair.core(B);
            std::iter::from_fn(|| core.alloc(8))
                .collect::<Vec<_>>()
                .len()
        };
        pair.fill(B, other, 2, 8);
        assert_eq!(pair.core(B).shared_receives(queue).unwrap().fill(3, 8), 3);
        let before = free(pair);

        pair.net[B].card.inject(Fault::StuckBusMaster);
        (pair.net[B].card).inject(Fault::FailCommand("MODIFY_QP".into()));
        pair.core(B).close_qp(b).unwrap();
        pair.core(B).poll_with(drop).unwrap();
        let error = pair.core(B).close_shared_queue(queue).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::DeviceLost);
        pair.settle();
        assert_eq!(
            pair.core(B).poll().unwrap_err().kind(),
            ErrorKind::DeviceLost
        );
        assert_eq!(free(pair), before);
    });
}

#[test]
fn work_is_flushed_when_the_management_qp_fails() {
    on_both_chips(|pair| {
        let [_, b] = pair.connect(QpOptions::reliable());
        pair.fill(B, b, 1, 8);
        let card = &pair.net[B].card;
        card.inject(Fault::Rdma(RdmaFault::QpError(bnxt_ibcm::GSI_QPN)));
        assert!(matches!(pair.next(B), Completion::Failed { .. }));
        assert!(matches!(pair.next(B), Completion::Closed { .. }));
        let message = pair.core(B).poll().unwrap_err().to_string();

        pair.settle();
        let dump = pair.net[B].hub.dump();
        let [record, flushed] = &dump.entries[..] else {
            panic!("{dump:?}")
        };
        assert_eq!(flushed.status, CompletionStatus::FatalErr);
        assert_eq!(
            (record.qpn, &*record.qp_type, record.status),
            (bnxt_ibcm::GSI_QPN, "gsi", CompletionStatus::GeneralErr)
        );
        let cause = requester_error::describe(requester_error::RETRANSMIT_LOCAL);
        assert_eq!(record.detail.as_deref(), Some(cause));
        assert_eq!(record.cqe[0], Field::text("kind", "terminal"));
        assert!(
            record
                .queues
                .iter()
                .map(|queue| &queue.name)
                .eq(["sq", "rq", "cq"])
        );
        let expected = format!("QP1 has failed with general_err ({cause})");
        assert!(message.contains(&expected), "{message}");
    });
}
