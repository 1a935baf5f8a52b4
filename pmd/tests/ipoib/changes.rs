//! Changing a link while it runs.

use std::net::Ipv4Addr;

use bnxt_sim::wire::Verdict;
use pmd::internal::Route;

use super::spy::Spy;
use super::*;

/// Whether one packet from `from` for `address` reaches `to`.
fn arrives(net: &mut Net, from: usize, (to, address): (usize, IpAddr)) -> bool {
    Flow::new(address, 1, 8).offer(net[from].core());
    net.run_for(MOMENT);
    !take_all(net[to].core()).is_empty()
}

#[test]
fn an_address_moves_within_a_second_though_an_announcement_is_lost() {
    for (mode, address) in MODES.into_iter().zip([v4(50), v6(50)]) {
        let (mut net, floating) = (star("p5", mode, 2), single(address));
        change(&mut net, 1, |link| link.addresses.push(floating));
        carries(&mut net, 0, (1, address), 3, 8);
        assert!(net[1].hub.status().ipoib.contains(&floating.to_string()));
        net.run_for(seconds(2));

        let mut is_first = true;
        Spy::deciding(&net[2].card, move |frame| {
            if frame.management().is_none() && std::mem::take(&mut is_first) {
                Verdict::Drop
            } else {
                Verdict::Pass
            }
        });
        change(&mut net, 2, |link| link.addresses.push(floating));
        net.run_for(MOMENT);
        change(&mut net, 1, |link| {
            link.addresses.retain(|&a| a != floating)
        });
        net.run_for(2 * MOMENT);
        assert!(arrives(&mut net, 0, (2, address)));

        let is_called_duplicate =
            |net: &mut Net| (0..3).any(|host| !warnings(net, host).is_empty());
        assert!(!net.run_until(seconds(3), is_called_duplicate));
        assert!(arrives(&mut net, 0, (2, address)));
    }
}

#[test]
fn both_addresses_of_a_31_are_hosts() {
    let mut net = Net::new("p7");
    let ends = [cidr("198.51.100.0/31"), cidr("198.51.100.1/31")];
    for (host, address) in ends.into_iter().enumerate() {
        start(&mut net, host, Ipoib::new(address).peer(underlay(0)));
    }
    carries(&mut net, 0, (1, ends[1].addr()), 3, 3000);
    carries(&mut net, 1, (0, ends[0].addr()), 3, 3000);
}

#[test]
fn a_hundred_thousand_routes_carry_packets() {
    const ROUTES: u32 = 100_000;
    let mut net = star("p5", Mode::Connected, 2);
    let nth = |n: u32| IpAddr::from(Ipv4Addr::from_bits(0x0a00_0000 + 4 * n));
    let router_of = |n: u32| 1 + n as usize % 2;
    let routes = (0..ROUTES).map(|n| Route {
        range: Cidr::new(nth(n), 30).unwrap(),
        router: Some(v4(router_of(n))),
    });
    change(&mut net, 0, |link| link.routes.extend(routes));
    for n in [0, 1, 54_321, ROUTES - 1] {
        carries(&mut net, 0, (router_of(n), nth(n)), 2, 8);
    }
    assert!(!arrives(&mut net, 0, (1, nth(ROUTES))));

    carries(&mut net, 0, (1, nth(0)), 2, 8);
    change(&mut net, 0, |link| link.routes.clear());
    assert!(!arrives(&mut net, 0, (1, nth(0))));
    assert_eq!(dropped(&net, 0, DropReason::NoRoute), 2);
}

#[test]
fn a_next_hop_may_be_outside_every_subnet_or_of_the_other_family() {
    let mut net = star("p7", Mode::Datagram, 1);
    let (outside, link_local) = (cidr("192.0.2.7/32"), cidr("fe80::7/64"));
    change(&mut net, 1, |link| {
        link.addresses.extend([outside, link_local])
    });
    for (range, router) in [
        (cidr("10.1.0.1/16"), Some(outside.addr())),
        (cidr("10.2.0.1/16"), Some(link_local.addr())),
        (outside, None),
    ] {
        change(&mut net, 0, |link| {
            link.routes.push(Route { range, router })
        });
        carries(&mut net, 0, (1, range.addr()), 2, 8);
    }
}

#[test]
fn peers_and_ranges_change_with_no_loss_on_other_connections() {
    let mut net = star("p5", Mode::Connected, 1);
    start(&mut net, 2, link(2, Mode::Connected));
    carries(&mut net, 0, (1, v4(1)), 1, 8);
    let (mut flow, mut arrived) = (Flow::new(v4(1), 1000, 100), Vec::new());
    let mut change_under_load = |net: &mut Net, edit: &dyn Fn(&mut LinkSettings)| {
        flow.offer(net[0].core());
        change(net, 0, edit);
        for _ in 0..5 {
            flow.offer(net[0].core());
            net.run_for(MOMENT / 4);
            arrived.extend(take_all(net[1].core()).into_iter().map(number_of));
        }
    };
    change_under_load(&mut net, &|link| link.peers.push(underlay(2)));
    assert!(arrives(&mut net, 2, (0, v4(0))));
    change_under_load(&mut net, &|link| link.allowed = vec![single(underlay(1))]);
    assert!(arrives(&mut net, 2, (0, v4(0))), "it is still listed");
    change_under_load(&mut net, &|link| link.peers.clear());
    assert_eq!(open_connections(&net, 0), 1);
    assert!(!arrives(&mut net, 2, (0, "224.0.0.1".parse().unwrap())));
    change_under_load(&mut net, &|link| link.addresses.push(single(v4(50))));
    assert!(!flow.is_done(), "it ran through every change");
    assert!(net.run_until(seconds(5), |net| {
        flow.offer(net[0].core());
        arrived.extend(take_all(net[1].core()).into_iter().map(number_of));
        arrived.len() >= 1000
    }));
    assert!(arrived.into_iter().eq(0..1000));
    assert_eq!(counted(&net, 1, Counter::ConnectionsOpened), 1);
}

#[test]
fn a_bad_change_is_named_and_changes_nothing() {
    let net = star("p7", Mode::Datagram, 0);
    let control = internal::link(&net[0].nic).unwrap();
    let before = control.settings();
    type Edit = fn(&mut LinkSettings);
    let edits: [(&str, Edit); 5] = [
        ("ipoib", |link| link.addresses.push(cidr("224.0.0.1/24"))),
        ("ipoib", |link| {
            link.addresses.extend((9..300).map(v4).map(single))
        }),
        ("peer", |link| link.peers.push(v4(1))),
        ("allow", |link| link.allowed.push(cidr("2001:db8::/32"))),
        ("mtu", |link| link.mtu = Some(4093)),
    ];
    for (setting, edit) in edits {
        let outcome = control.update(|link| {
            link.peers.push(underlay(9));
            edit(link);
        });
        assert_eq!(outcome.unwrap_err().setting(), Some(setting));
        assert_eq!(control.settings(), before);
    }
}

#[test]
fn changes_outlast_a_reopened_device() {
    let mut net = star("p5", Mode::Connected, 1);
    change(&mut net, 1, |link| {
        link.addresses = vec![bnxt_rig::ipoib(50)];
        link.mtu = Some(1500);
    });
    for _ in 0..2 {
        assert_eq!(
            (net[1].core().mtu(), net[1].nic.ipoib_mtu()),
            (1500, Some(1500))
        );
        net[1].reopen().unwrap();
    }
    net.run_for(MOMENT);
    carries(&mut net, 0, (1, v4(50)), 2, 8);
}
