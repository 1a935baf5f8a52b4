//! Work requests and doorbells that break the rules.

use std::time::Duration;

use bnxt_hsi::cqe::{self, request_status};
use bnxt_hsi::doorbell::{Doorbell, Kind};
use bnxt_hsi::rcfw::qp_state;
use bnxt_hsi::regs::Chip;
use bnxt_hsi::wqe::{self, Sge, kind};
use proptest::prelude::*;
use zerocopy::{IntoBytes, transmute};

use super::node::{CHIPS, pair, run_for, settle, single};
use super::queue_pair::{QueuePair, RQ_SIZE, request, sge};
use crate::ViolationKind;
use crate::rdma::position::Position;

#[test]
fn a_bad_request_fails_after_those_before_it() {
    let (good, stranger) = (
        [sge(1 << 30, 8)],
        [Sge {
            lkey: 5.into(),
            ..sge(0, 8)
        }],
    );
    let send = request(kind::SEND, &good);
    let malformed = (
        request_status::LOCAL_QP_OPERATION,
        Some(ViolationKind::Descriptor),
    );
    for chip in CHIPS {
        for (header, entries, table_length, (status, violation)) in [
            (send, good, 2000, malformed),
            (
                wqe::Rdma {
                    wqe_type: 0x33,
                    ..send
                },
                good,
                8,
                malformed,
            ),
            (
                wqe::Rdma {
                    wqe_size: 1,
                    ..send
                },
                good,
                8,
                malformed,
            ),
            (
                wqe::Rdma {
                    wqe_size: 9,
                    ..send
                },
                good,
                8,
                malformed,
            ),
            (
                wqe::Rdma {
                    length: 9.into(),
                    ..send
                },
                good,
                8,
                malformed,
            ),
            (
                wqe::Rdma {
                    wqe_type: kind::FAST_REGISTER,
                    ..send
                },
                good,
                8,
                (malformed.0, None),
            ),
            (send, stranger, 8, (request_status::LOCAL_PROTECTION, None)),
        ] {
            let [mut a, mut b] = pair(chip);
            let [mut from, mut to] = QueuePair::connected(&mut a, &mut b, None);
            to.rq.post(&mut b, 0, &[sge(0, 0)]);
            from.post(
                &mut a,
                wqe::Rdma {
                    flags: 0,
                    ..request(kind::SEND, &[])
                },
                &[],
                Some(0),
            );
            from.post(&mut a, header, entries.as_bytes(), Some(table_length));
            settle(&mut [&mut a, &mut b]);
            let report = |entry: &cqe::Base| cqe::Request {
                ..transmute!(*entry)
            };
            let reports: Vec<_> = a
                .completions()
                .iter()
                .map(report)
                .map(|entry| (entry.sq_consumer.get(), entry.status))
                .collect();
            // A failure names the request after it, or in variable mode its own first slot.
            assert_eq!(reports, [(1, 0), (2, status), (2, 0)], "{header:?}");
            assert_eq!(a.violations().pop(), violation);
        }
    }
}

#[test]
fn an_unmapped_buffer_is_a_violation_and_sends_nothing() {
    let [mut a, mut b] = pair(Chip::P5);
    let [mut from, _] = QueuePair::connected(&mut a, &mut b, None);
    from.send(&mut a, &[sge(0x1000, 8)]);
    settle(&mut [&mut a, &mut b]);
    assert_eq!(
        (a.outcomes()[0].1, a.violations()),
        (request_status::LOCAL_PROTECTION, vec![ViolationKind::Dma])
    );
    assert_eq!(b.engine.counters().received, 0);
}

#[test]
fn a_doorbell_that_is_stale_overfills_or_strays_is_refused() {
    let mut node = single(Chip::P5);
    let qp = QueuePair::datagram(&mut node);
    let at = |index, epoch| Position { index, epoch };
    node.ring(Kind::Rq, qp.number, at(RQ_SIZE - 1, false));
    assert!(node.violations().is_empty());
    for (kind, id, to) in [
        (Kind::Rq, qp.number, at(0, true)),
        (Kind::Rq, qp.number, at(3, false)),
        (Kind::Sq, qp.number, at(1, true)),
        (Kind::Sq, qp.number, at(qp.size, false)),
        (Kind::Sq, qp.number + 1, at(1, false)),
        (Kind::Cq, node.cq.id, at(1, false)),
        (Kind::PushStart, qp.number, at(0, false)),
    ] {
        node.ring(kind, id, to);
        assert_eq!(
            node.violations(),
            [ViolationKind::Doorbell],
            "{kind:?} {to}"
        );
    }
    node.engine
        .doorbell(&mut node.host, 1, Doorbell::roce(Kind::Sq, qp.number));
    assert_eq!(
        (node.violations(), qp.state(&mut node)),
        (vec![ViolationKind::Doorbell], qp_state::RTS)
    );
}

/// Slots that are often nearly right, so that they get past the first checks.
fn slots() -> impl Strategy<Value = Vec<[u32; 4]>> {
    let first = (0..16u32, any::<u8>(), 0..17u32)
        .prop_map(|(kind, flags, size)| kind | u32::from(flags) << 8 | size << 16);
    let word = prop_oneof![3 => Just(0), 2 => Just(8), 1 => Just(1 << 30 | 1 << 21), 1 => Just(u32::MAX), 1 => any::<u32>()];
    prop::collection::vec(
        (
            prop_oneof![first, word.clone()],
            word.clone(),
            word.clone(),
            word,
        )
            .prop_map(<[u32; 4]>::from),
        2..9,
    )
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(200))]

    #[test]
    fn any_send_request_completes_or_fails(chip in prop::sample::select(&CHIPS[..]), is_rc: bool, requests in prop::collection::vec(slots(), 1..4)) {
        let [mut a, mut b] = pair(chip);
        let [connected, _] = QueuePair::connected(&mut a, &mut b, None);
        let mut qp = if is_rc { connected } else { QueuePair::datagram(&mut a) };
        for slots in &requests {
            qp.post(&mut a, [slots[0], slots[1]], slots[2..].as_bytes(), Some(slots[0][2] % 4096));
        }
        run_for(&mut [&mut a, &mut b], Duration::from_millis(10));
        let failures = a.outcomes().iter().filter(|(_, status)| *status != 0).count();
        prop_assert_eq!(failures, usize::from(qp.state(&mut a) == qp_state::ERR));
        a.violations();
    }

    #[test]
    fn any_receive_request_takes_a_message_or_fails(chip in prop::sample::select(&CHIPS[..]), mut slots in slots(), is_typed: bool) {
        let [mut a, mut b] = pair(chip);
        let [mut from, mut to] = QueuePair::connected(&mut a, &mut b, None);
        slots[0][0] = if is_typed { slots[0][0] & !0xff | u32::from(kind::RECEIVE) } else { slots[0][0] };
        to.rq.post(&mut b, 0, &[]);
        b.write(to.rq.address, slots.as_bytes());
        from.send(&mut a, &[sge(1 << 30, 8)]);
        settle(&mut [&mut a, &mut b]);
        prop_assert_eq!(a.outcomes()[0].1 == 0, to.state(&mut b) == qp_state::RTS);
        b.violations();
    }

    #[test]
    fn no_doorbell_upsets_the_engine(chip in prop::sample::select(&CHIPS[..]), doorbells in prop::collection::vec((0..10u64, any::<bool>(), 0..300u32, any::<bool>()), 1..20)) {
        let mut node = single(chip);
        let qp = QueuePair::datagram(&mut node);
        for (kind, is_qp, index, epoch) in doorbells {
            node.ring(Doorbell(kind << 60).kind(), if is_qp { qp.number } else { node.cq.id }, Position { index, epoch });
            settle(&mut [&mut node]);
        }
        prop_assert_eq!(node.engine.counters().sent, 0);
        node.violations();
    }
}
