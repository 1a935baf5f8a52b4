//! Who is on the link: introductions, duplicates and refusals.

use pmd::Event;

use super::*;

/// Host 0 is a hub, and the others list only it.
fn cluster(size: usize) -> Net {
    let mut net = Net::new("p5");
    for host in 0..size {
        let link = ipv4_link(host, Mode::Datagram).report_peers(true);
        let link = match host {
            0 => internal::introducing(link),
            _ => link.peer(underlay(0)),
        };
        let builder = net.builder(host).buffers(64).ipoib(link);
        net.start(host, builder);
    }
    net
}

fn found_by(net: &Net, host: usize) -> Vec<IpAddr> {
    let events = std::iter::from_fn(|| net[host].nic.event());
    let mut found: Vec<_> = events
        .filter_map(|event| match event {
            Event::PeerFound { peer, .. } => Some(peer),
            _ => None,
        })
        .collect();
    found.sort();
    found
}

fn assert_introduced(size: usize) {
    let mut net = cluster(size);
    net.run_for(seconds(4 + size as u64 / 50));
    for host in 0..size {
        let others = (0..size).filter(|&other| other != host).map(underlay);
        assert!(found_by(&net, host).into_iter().eq(others), "host {host}");
        assert_eq!(dropped(&net, host, DropReason::BadMad), 0);
    }
    carries(&mut net, 1, (size - 1, v4(size - 1)), 3, 100);
}

#[test]
fn a_hub_introduces_its_peers() {
    assert_introduced(18);
}

#[test]
#[ignore = "200 software NICs take minutes without --release"]
fn a_hub_introduces_two_hundred_software_nics() {
    assert_introduced(200);
}

#[test]
fn without_the_flag_nobody_is_introduced() {
    let mut net = star("p7", Mode::Datagram, 2);
    net.stop(1);
    let listener = link(1, Mode::Datagram).report_peers(true);
    start(&mut net, 1, listener.peer(underlay(0)));
    net.run_for(seconds(7));
    assert_eq!(found_by(&net, 1), [underlay(0)]);
}

#[test]
fn a_peer_that_starts_late_causes_no_bad_mad() {
    for delay in [1, 3, 4, 12] {
        let mut net = Net::new("p5");
        start(&mut net, 0, link(0, Mode::Connected).peer(underlay(1)));
        net.run_for(seconds(delay) - MOMENT);
        start(&mut net, 1, link(1, Mode::Connected).peer(underlay(0)));
        net.run_for(seconds(4));
        carries(&mut net, 0, (1, v4(1)), 3, 8);
        assert!((0..2).all(|host| dropped(&net, host, DropReason::BadMad) == 0));
    }
}

/// Host 2 has taken an address of host 1's. All must name it, with `words`, until host 2 is gone.
fn assert_named_and_recovered(mut net: Net, words: [String; 3]) {
    let _ = reaches(&mut net, 0, 1, seconds(4));
    net.run_for(seconds(4));
    for host in 0..3 {
        let warnings = warnings(&net, host);
        let names_all = words.iter().all(|word| warnings.contains(word));
        assert!(names_all, "host {host}: {warnings}");
    }
    net.kill(2);
    take_all(net[1].core());
    assert!(reaches(&mut net, 0, 1, seconds(2)));
    net.run_for(seconds(1));
    assert!((0..2).all(|host| !warnings(&net, host).contains("duplicate")));
}

#[test]
fn a_duplicate_ipoib_address_is_named_and_its_owner_is_back_in_two_seconds() {
    for (mode, address) in MODES.into_iter().zip([v6(1), v4(1)]) {
        let mut net = star("p5", mode, 1);
        carries(&mut net, 0, (1, v4(1)), 1, 8);
        let twin = link(2, mode).address(single(address));
        start(&mut net, 2, twin.peer(underlay(0)).peer(underlay(1)));
        net.run_for(MOMENT);
        carries(&mut net, 0, (2, address), 1, 8);
        let words = [address, underlay(1), underlay(2)].map(|ip| ip.to_string());
        assert_named_and_recovered(net, words);
    }
}

#[test]
fn a_duplicate_underlay_address_is_named_and_its_owner_is_back_in_two_seconds() {
    for (mode, runs_ipoib) in MODES
        .into_iter()
        .flat_map(|mode| [(mode, true), (mode, false)])
    {
        let mut net = star("p7", mode, 1);
        carries(&mut net, 0, (1, v4(1)), 1, 8);
        net.run_for(seconds(4));
        let mut twin = net.builder_at(2, Cidr::new(underlay(1), 16).unwrap(), "");
        if runs_ipoib {
            twin = with_link(twin, link(2, mode).peer(underlay(0)));
        }
        net.start(2, twin);
        net.run_for(MOMENT);
        let words = [
            &underlay(1).to_string(),
            "02:00:00:00:00:02",
            "02:00:00:00:00:03",
        ];
        assert_named_and_recovered(net, words.map(Into::into));
    }
}

#[test]
fn a_refused_host_is_named_until_it_is_let_in() {
    let mut net = Net::new("p5");
    start(
        &mut net,
        0,
        link(0, Mode::Connected).allow(single(underlay(9))),
    );
    start(&mut net, 1, link(1, Mode::Connected).peer(underlay(0)));
    net.run_for(seconds(1));
    let expected = format!("the host {} is refused", underlay(1));
    assert!(warnings(&net, 0).contains(&expected));

    change(&mut net, 0, |link| link.peers.push(underlay(1)));
    assert!(reaches(&mut net, 1, 0, seconds(1)));
    net.run_for(2 * MOMENT);
    assert_eq!(warnings(&net, 0), "");
}
