//! Discovery, admission and restarts.

use bnxt_ipoib::Refusal;
use bnxt_ipoib::link::{MAX_PEERS, Transport};

use super::*;

#[test]
fn listing_on_one_side_is_enough_and_the_smaller_mtu_wins() {
    let mut small = config(2);
    (small.record.ib_mtu, small.record.connected) = (1024, false);
    let Pair { a, b, .. } = Pair::of(config(1), small);
    for view in [a.peers[&gid(2)], b.peers[&gid(1)]] {
        assert_eq!(
            (view.datagram_mtu, view.transport),
            (1020, Transport::Datagram)
        );
    }
    assert!(a.group_ready && b.group_ready);
}

#[test]
fn a_host_outside_the_allowed_ranges_leaves_no_trace() {
    let mut strict = config(2);
    strict.admission = Admission::new(
        "192.0.2.0/24".parse().unwrap(),
        &[],
        &["203.0.113.0/24".parse().unwrap()],
    );
    let mut pair = Pair::of(config(1), strict);
    assert!(!pair.a.group_ready, "broadcasts wait for the listed peer");
    pair.run(6.0);
    assert_eq!(
        pair.b.link.receive(gid(1), &[], pair.now),
        Err(Refusal::NotAllowed)
    );
    assert!(pair.b.link.peers().is_empty() && pair.b.actions.is_empty());
    assert_eq!(pair.a.actions, [Action::Silent(gid(2))]);
    assert!(pair.a.group_ready);
}

#[test]
fn lanes_send_to_their_number_modulo_the_peers() {
    let (mut a, mut b) = (config(1), config(2));
    (a.record.lanes, b.record.lanes) = (vec![3, 4, 5], vec![10, 11]);
    let reports = Pair::of(a, b).a.link.peers();
    assert_eq!(
        reports[0]
            .lanes
            .iter()
            .map(|view| view.address.qpn())
            .collect::<Vec<_>>(),
        [10, 11, 10]
    );
}

#[test]
fn a_restart_with_the_same_qpns_is_noticed_whoever_lists_whom() {
    let found = |host| Action::Found {
        host: gid(host),
        restarted: true,
        datagram_mtu: 4092,
    };
    let mut pair = Pair::new();
    pair.b = pair.restarted(&pair.b);
    pair.run(3.1);
    assert!(pair.a.actions.contains(&found(2)) && pair.b.peers.contains_key(&gid(1)));
    pair.a = pair.restarted(&pair.a);
    pair.run(0.1);
    assert!(pair.b.actions.contains(&found(1)) && pair.a.peers.contains_key(&gid(2)));
}

#[test]
fn a_silent_peer_is_forgotten_and_a_listed_one_found_again() {
    let mut pair = Pair::new();
    pair.cut = true;
    pair.run(62.0);
    assert!(pair.a.peers.is_empty() && pair.b.link.peers().is_empty());
    pair.cut = false;
    pair.run(1.1);
    assert_eq!((pair.a.peers.len(), pair.b.peers.len()), (1, 1));
}

#[test]
fn the_peer_table_is_bounded_and_silent_peers_make_room() {
    let (mut open, now) = (config(2), Instant::now());
    open.admission = Admission::new("2001:db8::/32".parse().unwrap(), &[], &[]);
    let (record, mut link) = (open.record.encode(), Link::new(open, now));
    let host = |n: usize| IpAddr::from([0x2001, 0xdb8, 0, 0, 0, 0, 0, n as u16]).into();
    (0..MAX_PEERS).for_each(|n| link.host_heard(host(n), &record, now).unwrap());
    assert_eq!(
        link.host_heard(host(MAX_PEERS), &record, now),
        Err(Refusal::NoRoom)
    );
    let later = now + Duration::from_secs(6);
    link.step(later);
    assert_eq!(link.host_heard(host(MAX_PEERS), &record, later), Ok(()));
    assert_eq!(link.peers().len(), MAX_PEERS);
}
