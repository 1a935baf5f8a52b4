//! Packets that do not fit.

use smoltcp::wire::Ipv4Packet;

use super::*;

/// Host 0 has jumbo frames; host 1 has this Ethernet MTU.
fn unequal(chip: &str, modes: [Mode; 2], ethernet_mtu: u16) -> Net {
    let mut net = star(chip, modes[0], 0);
    let link = if ethernet_mtu > 1500 {
        link(1, modes[1])
    } else {
        ipv4_link(1, modes[1])
    };
    let builder = with_link(net.builder(1), link.peer(underlay(0)));
    net.start(1, builder.mtu(ethernet_mtu));
    net.run_for(MOMENT);
    net
}

/// Sends a packet of `len` bytes that must not be cut, and returns the MTU in the ICMP error.
fn mtu_reported(net: &mut Net, to: IpAddr, len: usize) -> u16 {
    Flow::new(to, 1, len).offer(net[0].core());
    net.run_for(MOMENT);
    assert!(take_all(net[1].core()).is_empty());
    let [error] = &take_all(net[0].core())[..] else {
        panic!("one ICMP error")
    };
    let (icmp, kind) = if to.is_ipv4() {
        (&error[20..], [3, 4])
    } else {
        (&error[40..], [2, 0])
    };
    assert_eq!(icmp[..2], kind);
    u16::from_be_bytes([icmp[6], icmp[7]])
}

/// Sends a packet that may be cut, and checks that pieces within `mtu` add up to it.
fn assert_fragmented(net: &mut Net, to: IpAddr, len: usize, mtu: usize) {
    let mut packet = numbered(net[0].core(), to, 0x0102_0304, len).unwrap();
    let mut ip = Ipv4Packet::new_unchecked(&mut packet[..]);
    ip.set_dont_frag(false);
    ip.fill_checksum();
    let (expected, mut joined) = (packet[20..].to_vec(), Vec::new());
    send_packet(net[0].core(), packet);
    net.run_for(MOMENT);
    for piece in take_all(net[1].core()) {
        let ip = Ipv4Packet::new_checked(&piece[..]).unwrap();
        assert!(piece.len() <= mtu && usize::from(ip.frag_offset()) == joined.len());
        joined.extend_from_slice(ip.payload());
    }
    assert!(joined == expected);
}

#[test]
fn datagrams_keep_to_the_smaller_mtu() {
    for (chip, mode) in chips_and_modes() {
        let mut net = unequal(chip, [mode, Mode::Datagram], 1500);
        assert_eq!(net[1].core().mtu(), 1020);
        carries(&mut net, 0, (1, v4(1)), 3, 1020 - 28);
        carries(&mut net, 1, (0, v4(0)), 3, 1020 - 28);
        assert_eq!(mtu_reported(&mut net, v4(1), 1021 - 28), 1020);
        assert_eq!(dropped(&net, 0, DropReason::TooBig), 1);
        let longest = net[0].core().mtu() - 28;
        assert_fragmented(&mut net, v4(1), longest, 1020);
        assert_eq!(open_connections(&net, 0), 0);
        assert_buffers_are_back(&mut net);
    }
}

#[test]
fn ipv6_is_told_the_smaller_mtu() {
    let mut net = unequal("p7", [Mode::Datagram; 2], 2200);
    assert_eq!(mtu_reported(&mut net, v6(1), 3000), 2044);
    assert_eq!(
        mtu_reported(&mut net, "ff02::1".parse().unwrap(), 3000),
        2044
    );
}

#[test]
fn a_connection_uses_the_smaller_path_mtu_and_broadcasts_are_cut() {
    for (chip, first) in CHIPS.into_iter().zip([0, 1]) {
        let mut net = unequal(chip, [Mode::Connected; 2], 1500);
        carries(&mut net, first, (1 - first, v4(1 - first)), 2, 65520 - 28);
        carries(&mut net, 1 - first, (first, v4(first)), 2, 65520 - 28);
        assert_fragmented(&mut net, "198.19.255.255".parse().unwrap(), 20_000, 1020);
    }
}

#[test]
fn an_mtu_too_small_for_ipv6_is_reported() {
    let builder = Net::new("p5")
        .builder(0)
        .mtu(1500)
        .ipoib(link(0, Mode::Datagram));
    let message = builder.open().unwrap_err().to_string();
    assert!(
        ["1280", "1020", "2144"]
            .iter()
            .all(|figure| message.contains(figure)),
        "{message}"
    );
}
