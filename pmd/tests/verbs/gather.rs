//! Requests with several pieces of memory.

use pmd::ErrorKind;
use pmd::verbs::{Access, Completion, QpOptions, Region, Request, Slice};

use crate::pair::{A, B, Pair, on_both_chips, pattern};

const PIECE: usize = 700;

fn most_sges(pair: &Pair) -> usize {
    if pair.chip == "p5" { 6 } else { 13 }
}

/// `count` pieces with gaps between them, the last in the region first.
fn pieces(region: &Region, count: usize) -> Vec<Slice<'_>> {
    let piece = |index| region.slice(2 * PIECE * index, PIECE).unwrap();
    (0..count).rev().map(piece).collect()
}

fn contents(region: &Region, count: usize) -> Vec<u8> {
    let mut bytes = vec![0; count * PIECE];
    for (piece, index) in bytes.chunks_mut(PIECE).zip((0..count).rev()) {
        region.read(2 * PIECE * index, piece).unwrap();
    }
    bytes
}

#[test]
fn lists_of_every_length_are_gathered_and_scattered_through_wraps() {
    on_both_chips(|pair| {
        let most = most_sges(pair);
        let options = QpOptions::reliable().sges(most as u32).send_depth(3);
        let [a, b] = pair.connect(options.receive_depth(3));
        let [source, target] = [A, B].map(|host| {
            pair.core(host)
                .register(2 * PIECE * most, Access::NONE)
                .unwrap()
        });
        for round in 0..80 {
            let count = round % (most + 1);
            source.write(0, &pattern(source.size(), round)).unwrap();
            let mut receives = pair.core(B).receives(b).unwrap();
            receives
                .post_slices(round as u64, &pieces(&target, count))
                .unwrap();
            drop(receives);
            let mut sends = pair.core(A).sends(a).unwrap();
            sends
                .post_slices(Request::send().signalled(), &pieces(&source, count))
                .unwrap();
            drop(sends);
            let Completion::Received { id, len, .. } = pair.next(B) else {
                panic!("no message in round {round}");
            };
            assert_eq!((id, len), (round as u64, count * PIECE));
            assert!(contents(&target, count) == contents(&source, count));
            pair.done(A);
        }
    });
}

#[test]
fn a_header_in_a_packet_goes_out_before_a_payload_in_a_region() {
    on_both_chips(|pair| {
        let queue = pair.core(B).create_shared_queue(2).unwrap();
        let options = QpOptions::reliable().sges(3);
        let [a, _] = pair
            .net
            .connect([(A, options.clone()), (B, options.shared_receives(queue))]);
        let [source, target] =
            [A, B].map(|host| pair.core(host).register(8 * PIECE, Access::NONE).unwrap());
        source.write(0, &pattern(source.size(), 1)).unwrap();
        let mut receives = pair.core(B).shared_receives(queue).unwrap();
        receives.post_slices(7, &pieces(&target, 3)).unwrap();
        drop(receives);

        let header = pair.packet(A, &[9; PIECE]);
        let mut sends = pair.core(A).sends(a).unwrap();
        sends
            .post_gather(Request::send().signalled(), header, &pieces(&source, 2))
            .unwrap();
        drop(sends);
        assert!(matches!(pair.next(B), Completion::Received { id: 7, .. }));
        assert!(contents(&target, 3) == [vec![9; PIECE], contents(&source, 2)].concat());
        assert_eq!(pair.done(A).1.unwrap()[..], [9; PIECE]);
        pair.assert_at_rest(A);
    });
}

#[test]
fn a_list_beyond_the_queues_limit_is_refused_with_the_setting() {
    on_both_chips(|pair| {
        let too_many = most_sges(pair) + 1;
        let error = pair
            .core(A)
            .create_qp(QpOptions::reliable().sges(too_many as u32));
        assert!(
            error
                .unwrap_err()
                .to_string()
                .contains(&format!("is {too_many}"))
        );
        let [a, _] = pair.connect(QpOptions::reliable());
        let region = pair
            .core(A)
            .register(2 * PIECE * too_many, Access::NONE)
            .unwrap();
        let (list, header) = (pieces(&region, too_many), pair.packet(A, b"header"));
        let rejected = pair
            .core(A)
            .sends(a)
            .unwrap()
            .post_gather(Request::send(), header, &list);
        let rejected = rejected.unwrap_err();
        assert!(rejected.to_string().contains("QpOptions::sges") && !rejected.is_full());
        assert_eq!(&rejected.into_packet()[..], b"header");
        let error = pair.core(A).receives(a).unwrap().post_slices(0, &list);
        assert_eq!(error.unwrap_err().kind(), ErrorKind::InvalidInput);

        let [a, _] = pair.connect(QpOptions::reliable().sges(2));
        let halves = [0, 4].map(|at| region.slice(at, 4).unwrap());
        let add = Request::fetch_add(region.remote(), 1);
        let error = pair.core(A).sends(a).unwrap().post_slices(add, &halves);
        assert!(error.unwrap_err().to_string().contains("in one piece"));
        pair.assert_at_rest(A);
    });
}
