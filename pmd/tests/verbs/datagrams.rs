//! Datagram queue pairs.

use std::time::Duration;

use pmd::verbs::{Access, Completion, Host, QpOptions, Request};
use pmd::{Cidr, ErrorKind};

use crate::pair::{A, B, Pair, on_both_chips, on_both_chips_with, pattern};

pub const QKEY: u32 = 0x1234;

pub fn resolve(pair: &mut Pair, address: std::net::IpAddr) -> pmd::Result<Host> {
    let mut answer = None;
    let _ = pair.net.run_until(Duration::from_secs(30), |net| {
        answer = net[A].core().resolve(address).transpose();
        answer.is_some()
    });
    answer.expect("resolving ends")
}

fn exchange(pair: &mut Pair) {
    let [a, b] = [A, B].map(|host| {
        pair.core(host)
            .create_qp(QpOptions::datagram(QKEY))
            .unwrap()
    });
    let (sender, receiver) = (
        pair.core(A).endpoint(a).unwrap(),
        pair.core(B).endpoint(b).unwrap(),
    );
    let host = resolve(pair, receiver.address).unwrap();
    let request = Request::send_to(host.address(receiver.qpn, QKEY));

    pair.fill(B, b, 1, 4096);
    for len in [4096, 0, 4096] {
        pair.post(A, a, request.immediate(9), &pattern(len, 2));
        let Completion::Received {
            len: reported,
            immediate,
            source,
            packet,
            ..
        } = pair.next(B)
        else {
            panic!()
        };
        let (source, packet) = (source.unwrap(), packet.unwrap());
        assert_eq!((source.address, source.qpn), (sender.address, sender.qpn));
        assert_eq!(
            (reported, immediate, &*packet),
            (len, Some(9), &*pattern(len, 2))
        );
        pair.core(B).receives(b).unwrap().post(0, packet).unwrap();
    }

    let too_long = pair.packet(A, &[0; 4097]);
    let mut sends = pair.core(A).sends(a).unwrap();
    assert!(
        sends
            .post(request, too_long)
            .unwrap_err()
            .to_string()
            .contains("path MTU")
    );
    assert!(sends.post_inline(Request::send(), b"").is_err());
    drop(sends);
    pair.assert_at_rest(A);
}

#[test]
fn datagrams_name_their_sender_over_ipv4() {
    on_both_chips(exchange);
}

#[test]
fn datagrams_name_their_sender_over_ipv6() {
    let address = |host| {
        format!("2001:db8::{}/64", host + 1)
            .parse::<Cidr>()
            .unwrap()
    };
    on_both_chips_with(
        |net, host| net.builder_at(host, address(host), ""),
        exchange,
    );
}

#[test]
fn a_host_that_does_not_answer_fails_resolving_and_connecting() {
    on_both_chips(|pair| {
        let qp = pair.core(A).create_qp(QpOptions::reliable()).unwrap();
        let mut peer = pair.core(A).endpoint(qp).unwrap();
        peer.address = bnxt_rig::underlay(9);
        pair.core(A).connect_qp(qp, peer).unwrap();
        let Completion::ConnectFailed { error, .. } = pair.next(A) else {
            panic!()
        };
        assert!(error.to_string().contains(&peer.address.to_string()));
        assert_eq!(
            resolve(pair, peer.address).unwrap_err().kind(),
            ErrorKind::TimedOut
        );
    });
}

/// Tries each way of posting a datagram from `sender` to `host`.
fn assert_refused(pair: &mut Pair, sender: usize, host: &Host) {
    let packet = pair.packet(sender, b"x");
    let core = pair.core(sender);
    let qp = core.create_qp(QpOptions::datagram(QKEY)).unwrap();
    let region = core.register(1, Access::NONE).unwrap();
    let slice = || region.slice(0, 1).unwrap();
    let request = Request::send_to(host.address(core.endpoint(qp).unwrap().qpn, QKEY));
    let mut sends = core.sends(qp).unwrap();
    for outcome in [
        sends.post(request, packet).map_err(pmd::Error::from),
        sends.post_inline(request, b"x"),
        sends.post_slice(request, slice()),
        sends.post_each(request, &[slice()]),
    ] {
        let error = outcome.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(error.to_string().contains("Core::resolve"), "{error}");
    }
    drop(sends);
    pair.assert_at_rest(sender);
}

#[test]
fn a_host_is_refused_on_another_nic() {
    on_both_chips(|pair| {
        let host = resolve(pair, bnxt_rig::underlay(B)).unwrap();
        assert_refused(pair, B, &host);
        assert!(!host.is_stale());
    });
}

#[test]
fn a_host_is_stale_and_refused_after_a_reopen_and_can_be_resolved_again() {
    on_both_chips(|pair| {
        let host = resolve(pair, bnxt_rig::underlay(B)).unwrap();
        pair.net[A].reopen().unwrap();
        assert!(host.is_stale());
        assert_refused(pair, A, &host);
        exchange(pair);
    });
}
