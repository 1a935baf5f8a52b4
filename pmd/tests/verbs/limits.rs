//! Wrong use, which must end in a clear error and lose nothing.

use pmd::ErrorKind;
use pmd::verbs::{Access, QpOptions, Remote, Request};

use crate::pair::{A, B, on_both_chips, on_both_chips_with};

#[test]
fn a_size_above_a_limit_names_the_field_the_value_and_the_limit() {
    on_both_chips(|pair| {
        let inline_limit = if pair.chip == "p5" { "96" } else { "208" };
        let options = QpOptions::reliable;
        for (options, words) in [
            (options().inline(209), ["inline size", "209", inline_limit]),
            (options().send_depth(300_000), ["depth", "300128", "262144"]),
            (options().send_depth(0), ["send queue depth", "0", "1 to"]),
            (
                options().receive_depth(0),
                ["receive queue depth", "0", "1 to"],
            ),
            (options().mtu(8192), ["MTU", "8192", "4096"]),
            (options().retries(8), ["retries", "8", "7"]),
        ] {
            let message = pair.core(A).create_qp(options).unwrap_err().to_string();
            assert!(words.iter().all(|word| message.contains(word)), "{message}");
        }
    });
}

#[test]
fn closed_qps_give_their_places_back_and_their_names_stay_dead() {
    on_both_chips_with(
        |net, host| net.builder(host).work_requests(16),
        |pair| {
            let options = QpOptions::datagram(1).send_depth(8).receive_depth(8);
            let mut closed = Vec::new();
            for _ in 0..5 {
                let qp = pair.core(A).create_qp(options.clone()).unwrap();
                assert_eq!(
                    pair.core(A).create_qp(options.clone()).unwrap_err().kind(),
                    ErrorKind::Exhausted
                );
                assert!(closed.iter().all(|&old| pair.core(A).sends(old).is_err()));
                pair.core(A).close_qp(qp).unwrap();
                pair.until_closed(A);
                closed.push(qp);
            }
        },
    );
}

#[test]
fn a_request_that_cannot_work_is_refused_and_its_packet_handed_back() {
    on_both_chips(|pair| {
        let unconnected = pair.core(A).create_qp(QpOptions::reliable()).unwrap();
        assert!(pair.core(A).sends(unconnected).is_err());
        let [a, b] = pair.connect(QpOptions::reliable());
        assert!(pair.core(A).sends(b).is_err(), "another core's QP");
        let endpoint = pair.core(B).endpoint(b).unwrap();
        assert!(pair.core(A).connect_qp(a, endpoint).is_err());

        let (foreign, short) = (pair.packet(B, b"of another NIC"), pair.packet(A, b"short"));
        let foreign = pair
            .core(A)
            .receives(a)
            .unwrap()
            .post(0, foreign)
            .unwrap_err()
            .into_packet();
        let (mut sends, remote) = (pair.core(A).sends(a).unwrap(), Remote::new(0, 0));
        let rejected = sends.post(Request::send(), foreign).unwrap_err();
        assert!(!rejected.is_full() && rejected.to_string().contains("another NIC"));
        assert_eq!(*rejected.into_packet(), *b"of another NIC");
        assert!(sends.post(Request::fetch_add(remote, 1), short).is_err());
        assert!(sends.post_inline(Request::read(remote), &[0; 8]).is_err());
        assert!(sends.post_inline(Request::send(), &[0; 97]).is_err());
        assert_eq!(sends.room(), 128);
        drop(sends);
        assert_eq!(pair.core(A).receives(a).unwrap().fill(1, 1 << 20), 0);
        pair.assert_at_rest(A);
        pair.assert_at_rest(B);
    });
}

#[test]
fn a_region_checks_every_range() {
    on_both_chips(|pair| {
        assert!(pair.core(A).register(0, Access::NONE).is_err());
        assert!(pair.core(A).register(usize::MAX, Access::NONE).is_err());
        let region = pair.core(A).register(20, Access::NONE).unwrap();
        assert!(region.slice(20, 0).is_ok() && region.slice(20, 1).is_err());
        assert!(region.slice(usize::MAX, 2).is_err());
        assert!(region.write(19, &[0; 2]).is_err() && region.read(21, &mut []).is_err());
        assert!(region.load(4).is_err() && region.store(16, 0).is_err());
    });
}
