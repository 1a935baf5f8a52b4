//! CQEs that a sound card would never write.

use std::cell::RefCell;

use bnxt_sim::{CqeDamage, Fault, RdmaFault};
use pmd::verbs::{QpOptions, Request, Status};
use proptest::prelude::*;
use proptest::test_runner::{Config, TestRunner};

use crate::pair::{A, B, Pair, on_both_chips};

fn refused(pair: &Pair, host: usize) -> u64 {
    pair.net[host].hub.stats().total.drops["bad_completion"]
}

#[test]
fn a_cqe_that_names_no_live_qp_is_counted_and_harms_none() {
    on_both_chips(|pair| {
        let [_, gone] = pair.connect(QpOptions::reliable());
        pair.core(B).close_qp(gone).unwrap();
        pair.until_closed(B);
        let [a, b] = pair.connect(QpOptions::reliable());
        let handles = [0, 1, u64::MAX, 0x7fff_dead_b000].map(CqeDamage::Handle);
        for (count, damage) in (1..).zip(
            handles
                .into_iter()
                .chain([CqeDamage::DestroyedQp, CqeDamage::Kind]),
        ) {
            pair.net[B]
                .card
                .inject(Fault::Rdma(RdmaFault::ExtraCqe { qpn: None, damage }));
            pair.fill(B, b, 1, 8);
            pair.post(A, a, Request::send(), b"intact");
            assert_eq!(pair.message(B).1, b"intact");
            assert_eq!(refused(pair, B), count);
        }
        pair.assert_at_rest(B);
    });
}

#[test]
fn a_wild_index_or_length_fails_its_qp_and_delivers_nothing() {
    on_both_chips(|pair| {
        for (host, damage) in [
            (B, CqeDamage::Index),
            (B, CqeDamage::Length),
            (A, CqeDamage::Index),
        ] {
            let before = refused(pair, host);
            let [a, b] = pair.connect(QpOptions::reliable());
            pair.net[host]
                .card
                .inject(Fault::Rdma(RdmaFault::CorruptCqe { qpn: None, damage }));
            pair.fill(B, b, 1, 8);
            pair.post(A, a, Request::send(), b"x");
            let (outcomes, error) = pair.until_closed(host);
            assert_eq!(outcomes, [(0, Some(Status::FLUSHED))]);
            assert_eq!(error.unwrap().name(), "general_err");
            pair.assert_at_rest(host);
            assert_eq!(refused(pair, host), before + 1);
            let record = pair.net[host].hub.dump().entries.pop().unwrap();
            assert!(record.detail.unwrap().contains("not outstanding"));
        }
    });
}

/// A few flipped bytes leave enough of a CQE intact to get past the first checks.
fn flipped_bytes() -> impl Strategy<Value = CqeDamage> {
    let place = prop_oneof![0..32_usize, 24..29_usize];
    prop::collection::vec((place, any::<u8>()), 1..4).prop_map(|flips| {
        let mut mask = [0; 32];
        flips.into_iter().for_each(|(at, bits)| mask[at] = bits);
        CqeDamage::Flip(mask)
    })
}

#[test]
fn whatever_a_cqe_holds_each_request_ends_once_and_every_buffer_returns() {
    const REQUESTS: u64 = 3;
    on_both_chips(|pair| {
        let pair = RefCell::new(pair);
        let config = Config {
            cases: 48,
            failure_persistence: None,
            max_shrink_iters: 0,
            ..Config::default()
        };
        let case = |(host, is_extra, damage): (usize, bool, CqeDamage)| {
            let pair = &mut **pair.borrow_mut();
            let qps = pair.connect(QpOptions::reliable());
            let fault = match is_extra {
                true => RdmaFault::ExtraCqe { qpn: None, damage },
                false => RdmaFault::CorruptCqe { qpn: None, damage },
            };
            pair.net[host].card.inject(Fault::Rdma(fault));
            for id in 0..REQUESTS {
                let buffer = pair.packet(B, b"");
                pair.core(B)
                    .receives(qps[B])
                    .unwrap()
                    .post(id, buffer)
                    .unwrap();
                pair.post(A, qps[A], Request::send().id(id).signalled(), b"x");
            }
            pair.settle();
            for host in [A, B] {
                pair.core(host).close_qp(qps[host]).unwrap();
                let ids: Vec<_> = pair
                    .until_closed(host)
                    .0
                    .into_iter()
                    .map(|(id, _)| id)
                    .collect();
                prop_assert_eq!(ids, (0..REQUESTS).collect::<Vec<_>>());
                pair.assert_at_rest(host);
            }
            Ok(())
        };
        TestRunner::new(config)
            .run(&(A..=B, any::<bool>(), flipped_bytes()), case)
            .unwrap();
    });
}
