//! Resolution and ageing.

use bnxt_ipoib::LinkAddress;
use bnxt_ipoib::link::{MAX_NEIGHBOURS, MAX_UNRESOLVED};
use bnxt_ipoib::resolution::{Kind, Message};

use super::*;

fn known(host: u8, stale: bool) -> Resolution {
    Resolution::Known {
        host: gid(host),
        stale,
    }
}

fn nth_ipv6(block: u16, n: usize) -> IpAddr {
    [0x2001, 0xdb8, 0, 0, 0, 0, block, n as u16].into()
}

#[test]
fn an_entry_goes_stale_is_confirmed_on_use_and_goes_with_its_host() {
    for address in [ip(2), nth_ipv6(0, 2)] {
        let mut pair = Pair::new();
        assert!(
            pair.a.neighbours.is_empty(),
            "a lane hears only of what it uses"
        );
        for _ in 0..2 {
            pair.a.link.resolve(0, address, pair.now);
            pair.run(29.0);
            assert_eq!(pair.a.neighbours[&address], known(2, false));
            pair.run(2.0);
            assert_eq!(pair.a.neighbours[&address], known(2, true));
        }
        pair.cut = true;
        pair.a.link.resolve(0, address, pair.now);
        pair.run(3.1);
        assert!(pair.a.neighbours.is_empty());
    }
}

#[test]
fn an_absent_host_is_overdue_and_then_given_up() {
    let mut pair = Pair::new();
    pair.a.link.resolve(0, ip(9), pair.now);
    for (seconds, overdue) in [(0.1, Some(false)), (0.5, Some(true)), (2.5, None)] {
        pair.run(seconds);
        let expected = overdue.map(|overdue| Resolution::Pending { overdue });
        assert_eq!(pair.a.neighbours.get(&ip(9)).copied(), expected);
    }
}

#[test]
fn a_claimed_link_local_address_is_answered_for() {
    let (mut pair, address) = (Pair::new(), "fe80::2".parse().unwrap());
    pair.b.link.claim(address);
    pair.a.link.resolve(0, address.into(), pair.now);
    pair.exchange();
    assert_eq!(pair.a.neighbours[&address.into()], known(2, false));
}

#[test]
fn a_second_owner_of_our_address_is_reported() {
    let twin = Config {
        routes: config(1).routes,
        ..config(2)
    };
    let mut pair = Pair::of(config(1), twin);
    pair.run(2.0);
    let named: Vec<_> = pair.a.link.duplicates().collect();
    assert_eq!(named.len(), 2, "one of each family");
    assert_eq!(named[0], (ip(1), vec![gid(1), gid(2)]));
}

#[test]
fn a_flood_and_a_scan_spare_the_entries_in_use() {
    let mut pair = Pair::new();
    pair.a.link.resolve(0, ip(2), pair.now);
    pair.exchange();
    let sender = LinkAddress::new(gid(2), 3, true);
    for n in 0..MAX_NEIGHBOURS + 100 {
        let flood = Message {
            kind: Kind::Request(nth_ipv6(0, 1)),
            sender_ip: nth_ipv6(1, n),
            sender,
        };
        pair.a
            .link
            .receive(gid(2), &flood.encode(), pair.now)
            .unwrap();
    }
    assert_eq!(pair.a.link.peers()[0].addresses.len(), MAX_NEIGHBOURS);
    for n in 0..MAX_UNRESOLVED + 100 {
        pair.a.link.resolve(0, nth_ipv6(2, n), pair.now);
    }
    pair.a.catch_up();
    assert_eq!(pair.a.link.unresolved().count(), MAX_UNRESOLVED);
    assert_eq!(pair.a.neighbours.len(), MAX_UNRESOLVED + 1);
    assert_eq!(pair.a.neighbours[&ip(2)], known(2, false));
}
