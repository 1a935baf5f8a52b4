//! What the card may still use, and for how long.

use std::time::Duration;

use bnxt_rig::underlay;
use bnxt_sim::{CqeDamage, Fault, RdmaFault};
use pmd::verbs::{Access, Completion, QpOptions, QueuePair, Region, Request};

use crate::datagrams::{QKEY, resolve};
use crate::pair::{A, B, Pair, on_both_chips};

const OURS: [u8; 8] = *b"my data!";

/// Connects the hosts, with two slices posted on B, of ids 0 and 1.
fn with_two_slices(pair: &mut Pair, options: QpOptions) -> ([QueuePair; 2], Region) {
    let qps = pair.connect(options);
    let region = pair.core(B).register(16, Access::NONE).unwrap();
    let slices = [0, 8].map(|at| region.slice(at, 8).unwrap());
    let mut receives = pair.core(B).receives(qps[B]).unwrap();
    receives.post_each(0, &slices).unwrap();
    drop(receives);
    (qps, region)
}

/// Runs until B's QP has closed. B reuses each slice as it completes, and A then sends again.
fn assert_reuse_is_safe(pair: &mut Pair, sender: QueuePair, region: &Region) {
    let (mut reused, mut is_closed) = (0, false);
    for turn in 1..1000 {
        let before = reused;
        let _ = pair.core(B).poll_with(|completion| match completion {
            Completion::Received { id, .. } | Completion::Failed { id, .. } => {
                region.write(id as usize * 8, &OURS).unwrap();
                reused += 1;
            }
            _ => is_closed = true,
        });
        if reused > before
            && let Ok(mut sends) = pair.core(A).sends(sender)
        {
            sends.post_inline(Request::send(), b"theirs!!").unwrap();
        }
        pair.core(A).poll().unwrap();
        // The control threads are slow.
        if turn % 20 == 0 {
            pair.net.step();
        }
    }
    assert_eq!((reused, is_closed), (2, true));
    let mut bytes = [[0; 8]; 2];
    region.read(0, bytes.as_flattened_mut()).unwrap();
    assert_eq!(bytes, [OURS; 2]);
}

#[test]
fn a_slice_that_was_flushed_after_a_bad_cqe_is_never_written() {
    for damage in [CqeDamage::Index, CqeDamage::Length] {
        on_both_chips(|pair| {
            let ([a, _], region) = with_two_slices(pair, QpOptions::reliable());
            let fault = RdmaFault::ExtraCqe { qpn: None, damage };
            pair.net[B].card.inject(Fault::Rdma(fault));
            pair.post(A, a, Request::send(), b"first");
            assert_reuse_is_safe(pair, a, &region);
        });
    }
}

#[test]
fn a_slice_of_a_qp_that_firmware_refused_to_stop_is_never_written_once_flushed() {
    on_both_chips(|pair| {
        let ([a, b], region) = with_two_slices(pair, QpOptions::reliable());
        pair.net[B]
            .card
            .inject(Fault::FailCommand("MODIFY_QP".into()));
        pair.core(B).close_qp(b).unwrap();
        assert_reuse_is_safe(pair, a, &region);
    });
}

#[test]
fn a_qp_that_firmware_refuses_to_stop_closes_with_an_error_and_leaks_no_packet() {
    on_both_chips(|pair| {
        let [_, b] = pair.connect(QpOptions::reliable());
        pair.fill(B, b, 3, 64);
        pair.net[B]
            .card
            .inject(Fault::FailCommand("MODIFY_QP".into()));
        pair.core(B).close_qp(b).unwrap();
        let (outcomes, error) = pair.until_closed(B);
        assert_eq!(outcomes.len(), 3);
        assert!(error.is_some());
        pair.assert_at_rest(B);
    });
}

#[test]
fn a_datagram_that_waits_unrung_still_goes_to_its_own_host() {
    const C: usize = 2;
    on_both_chips(|pair| {
        let builder = pair.net.builder(C).buffers(512).large_buffers(8);
        pair.net.start(C, builder);
        let qps = [A, B, C].map(|host| {
            pair.core(host)
                .create_qp(QpOptions::datagram(QKEY))
                .unwrap()
        });
        for (host, text) in [(B, b"for B"), (C, b"for C")] {
            pair.fill(host, qps[host], 2, 64);
            let qpn = pair.core(host).endpoint(qps[host]).unwrap().qpn;
            let way = resolve(pair, underlay(host)).unwrap();
            let mut sends = pair.core(A).sends(qps[A]).unwrap();
            sends
                .post_inline(Request::send_to(way.address(qpn, QKEY)), text)
                .unwrap();
            if host == B {
                std::mem::forget(sends);
            } else {
                sends.submit();
            }
            drop(way);
            pair.net.run_for(Duration::from_secs(60));
        }
        for (host, text) in [(B, b"for B"), (C, b"for C")] {
            let mut arrived = Vec::new();
            let keep = |completion| match completion {
                Completion::Received { packet, .. } => arrived.push(packet.unwrap().to_vec()),
                other => panic!("{other:?}"),
            };
            pair.core(host).poll_with(keep).unwrap();
            assert_eq!(arrived, [text]);
        }
    });
}
