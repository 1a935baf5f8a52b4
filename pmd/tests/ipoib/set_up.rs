//! Settings that cannot work are refused before a device is touched.

use super::*;

#[test]
fn each_wrong_setting_is_named() {
    let good = || ipv4_link(0, Mode::Connected);
    let (cidr, ip) = (
        |text: &str| text.parse().unwrap(),
        |text: &str| text.parse().unwrap(),
    );
    for (link, setting, words) in [
        (
            good().address(cidr("224.0.0.1/24")),
            "ipoib",
            "224.0.0.1/24 is not the address of a host",
        ),
        (
            good().address(cidr("198.18.0.9/24")),
            "ipoib",
            "overlaps the underlay",
        ),
        (good().peer(ip("2001:db8::1")), "peer", "same family"),
        (good().peer(ip("198.18.255.255")), "peer", "198.18.255.255"),
        (good().peer(v4(1)), "peer", "is on the IPoIB link"),
        (good().peer(ip("203.0.113.1")), "peer", "gateway"),
        (good().allow(cidr("2001:db8::/32")), "allow", "same family"),
        (
            good().route(cidr("0.0.0.0/0"), ip("192.0.2.1")),
            "route",
            "not another host on the IPoIB link",
        ),
        (good().max_connections(5000), "max_connections", "4096"),
    ] {
        let error = Net::new("p5").builder(0).ipoib(link).check().unwrap_err();
        assert!(
            error.setting() == Some(setting) && error.to_string().contains(words),
            "{error}"
        );
    }
}

#[test]
fn a_core_without_a_link_counts_what_it_is_given() {
    let mut net = Net::new("p7");
    let builder = net.builder(0);
    let core = net.start(0, builder).core();
    let packet = core.alloc(64).unwrap();
    send_packet(core, packet);
    assert!(core.send_udp(1, SocketAddr::new(v4(1), 1), b"").is_err());
    assert_eq!(dropped(&net, 0, DropReason::NoRoute), 1);
}

#[test]
fn the_smallest_pools_carry_traffic() {
    for mode in MODES {
        let mut net = Net::new("p5");
        for host in 0..2 {
            let builder = net.builder(host).buffers(64).large_buffers(8);
            net.start(host, builder.ipoib(link(host, mode).peer(underlay(0))));
        }
        let longest = net[0].core().mtu() - 28;
        carries(&mut net, 1, (0, v4(0)), 20, longest);
        carries(&mut net, 0, (1, "224.0.0.1".parse().unwrap()), 20, 8);
    }
}
