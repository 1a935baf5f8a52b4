//! Hosts on one Ethernet, on virtual time, in both families.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::{Duration, Instant};

use bnxt_underlay::{Config, ConfigError, Event, Mac, ResolveError, Underlay, limits};
use ipnet::IpNet;
use proptest::prelude::*;
use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{
    EthernetFrame, Icmpv4Packet, Icmpv4Repr, Icmpv6Packet, Icmpv6Repr, IpProtocol, Ipv4Packet,
    Ipv4Repr, Ipv6Packet, Ipv6Repr, NdiscNeighborFlags, NdiscRepr,
};

#[derive(Clone, Copy, Debug)]
enum Family {
    V4,
    V6,
}
const FAMILIES: [Family; 2] = [Family::V4, Family::V6];

fn mac(host: u16) -> Mac {
    let [high, low] = host.to_be_bytes();
    [2, 0, 0, 0, high, low]
}

impl Family {
    fn ip(self, host: u16) -> IpAddr {
        match self {
            Self::V4 => Ipv4Addr::from_bits(0xc612_0000 | u32::from(host)).into(),
            Self::V6 => Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, host).into(),
        }
    }

    fn far(self) -> IpAddr {
        ["203.0.113.9", "2001:db8:1::9"][self as usize]
            .parse()
            .unwrap()
    }

    fn config(self, host: u16) -> Config {
        Config::new(
            mac(host),
            IpNet::new(self.ip(host), [16, 64][self as usize]).unwrap(),
        )
    }
}

struct Ethernet {
    hosts: Vec<Underlay>,
    now: Instant,
}

impl Ethernet {
    fn new(configs: impl IntoIterator<Item = Config>) -> Self {
        let mut net = Self {
            hosts: Vec::new(),
            now: Instant::now(),
        };
        configs.into_iter().for_each(|config| net.add(config));
        net
    }

    fn add(&mut self, config: Config) {
        self.hosts.push(Underlay::new(config, self.now).unwrap());
    }

    /// Returns the frames that were sent. Each host's filter is applied, as a card would.
    fn run(&mut self, time: Duration) -> Vec<Vec<u8>> {
        let (end, mut log) = (self.now + time, Vec::new());
        loop {
            self.hosts.iter_mut().for_each(|host| host.tick(self.now));
            while let Some(frame) = self.hosts.iter_mut().find_map(Underlay::poll_transmit) {
                for host in &mut self.hosts {
                    let mut filter = host.multicast_macs();
                    filter.extend([host.config().mac, [0xff; 6]]);
                    if filter.iter().any(|mac| frame.starts_with(mac)) {
                        host.receive(&frame, self.now);
                    }
                }
                log.push(frame);
            }
            if self.now >= end {
                return log;
            }
            self.now += Duration::from_millis(250);
        }
    }

    fn resolve(&mut self, peer: IpAddr) -> Result<Option<Mac>, ResolveError> {
        self.hosts[0].resolve(peer, self.now)
    }

    fn events(&mut self) -> Vec<Event> {
        std::iter::from_fn(|| self.hosts[0].poll_event()).collect()
    }
}

/// Host 1, which has resolved host 2. Their announcements are over.
fn pair(family: Family) -> Ethernet {
    let mut net = Ethernet::new([family.config(1), family.config(2)]);
    net.run(Duration::from_secs(3));
    assert_eq!(net.resolve(family.ip(2)), Ok(None));
    net.run(Duration::ZERO);
    assert_eq!(
        net.events(),
        [Event::Resolved {
            peer: family.ip(2),
            mac: mac(2)
        }]
    );
    net
}

/// The frame with which `host` asks for host 1.
fn solicitation(family: Family, host: u16, now: Instant) -> Vec<u8> {
    let mut asker = Underlay::new(family.config(host), now).unwrap();
    asker.resolve(family.ip(1), now).unwrap();
    asker.tick(now);
    let _announcement = asker.poll_transmit();
    asker.poll_transmit().unwrap()
}

/// A ping of host 1 from beyond the router, which is host 9.
fn echo_request(family: Family) -> Vec<u8> {
    let (ident, seq_no, data, checksums) = (7, 8, &b"payload"[..], ChecksumCapabilities::default());
    let (ethertype, packet) = match (family.far(), family.ip(1)) {
        (IpAddr::V4(src_addr), IpAddr::V4(dst_addr)) => {
            let icmp = Icmpv4Repr::EchoRequest {
                ident,
                seq_no,
                data,
            };
            let payload_len = icmp.buffer_len();
            let ip = Ipv4Repr {
                src_addr,
                dst_addr,
                next_header: IpProtocol::Icmp,
                payload_len,
                hop_limit: 9,
            };
            let mut packet = Ipv4Packet::new_unchecked(vec![0; ip.buffer_len() + payload_len]);
            ip.emit(&mut packet, &checksums);
            icmp.emit(
                &mut Icmpv4Packet::new_unchecked(packet.payload_mut()),
                &checksums,
            );
            ([0x08, 0x00], packet.into_inner())
        }
        (IpAddr::V6(src_addr), IpAddr::V6(dst_addr)) => {
            let icmp = Icmpv6Repr::EchoRequest {
                ident,
                seq_no,
                data,
            };
            let payload_len = icmp.buffer_len();
            let ip = Ipv6Repr {
                src_addr,
                dst_addr,
                next_header: IpProtocol::Icmpv6,
                payload_len,
                hop_limit: 9,
            };
            let mut packet = Ipv6Packet::new_unchecked(vec![0; ip.buffer_len() + payload_len]);
            ip.emit(&mut packet);
            let mut message = Icmpv6Packet::new_unchecked(packet.payload_mut());
            icmp.emit(&src_addr, &dst_addr, &mut message, &checksums);
            ([0x86, 0xdd], packet.into_inner())
        }
        _ => unreachable!(),
    };
    [&mac(1)[..], &mac(9), &ethertype, &packet].concat()
}

fn parse_icmpv6(frame: &[u8]) -> (u8, Icmpv6Repr<'_>) {
    let ip = Ipv6Packet::new_checked(EthernetFrame::new_checked(frame).unwrap().payload()).unwrap();
    let icmp = Icmpv6Packet::new_checked(ip.payload()).unwrap();
    let repr = Icmpv6Repr::parse(&ip.src_addr(), &ip.dst_addr(), &icmp, &Default::default());
    (ip.traffic_class() >> 2, repr.unwrap())
}

#[test]
fn both_ends_know_each_other_after_one_exchange_and_refresh_quietly() {
    for family in FAMILIES {
        let mut net = pair(family);
        assert_eq!(
            net.hosts[1].resolve(family.ip(1), net.now),
            Ok(Some(mac(1)))
        );
        let frames = net.run(limits::REFRESH_INTERVAL * 3);
        assert!(
            !frames.is_empty() && frames.iter().all(|frame| frame[0] == 2),
            "only unicast"
        );
        assert_eq!(
            (net.events(), net.resolve(family.ip(2))),
            (vec![], Ok(Some(mac(2))))
        );
    }
}

#[test]
fn discovery_messages_are_what_smoltcp_expects() {
    let mut net = Ethernet::new([Family::V6.config(1)]);
    let request = solicitation(Family::V6, 2, net.now);
    assert_eq!(request[..6], [0x33, 0x33, 0xff, 0, 0, 1]);
    let (IpAddr::V6(target_addr), lladdr) = (Family::V6.ip(1), |host| {
        Some(smoltcp::wire::EthernetAddress(mac(host)).into())
    }) else {
        unreachable!()
    };
    let expected = NdiscRepr::NeighborSolicit {
        target_addr,
        lladdr: lladdr(2),
    };
    assert_eq!(parse_icmpv6(&request).1, Icmpv6Repr::Ndisc(expected));

    net.hosts[0].receive(&request, net.now);
    let flags = NdiscNeighborFlags::SOLICITED | NdiscNeighborFlags::OVERRIDE;
    let expected = NdiscRepr::NeighborAdvert {
        flags,
        target_addr,
        lladdr: lladdr(1),
    };
    assert_eq!(
        parse_icmpv6(&net.hosts[0].poll_transmit().unwrap()).1,
        Icmpv6Repr::Ndisc(expected)
    );
}

#[test]
fn a_new_mac_is_reported_whether_or_not_it_is_announced() {
    for (family, announced) in FAMILIES.into_iter().flat_map(|f| [(f, true), (f, false)]) {
        let mut net = pair(family);
        net.hosts.pop();
        let mut alone = Ethernet::new([Config {
            mac: mac(7),
            ..family.config(2)
        }]);
        if !announced {
            alone.run(Duration::from_secs(3));
        }
        net.hosts.append(&mut alone.hosts);
        net.run(if announced {
            Duration::ZERO
        } else {
            limits::REFRESH_INTERVAL + Duration::from_secs(2)
        });
        assert_eq!(
            net.events(),
            [Event::Changed {
                peer: family.ip(2),
                mac: mac(7)
            }]
        );
    }
}

#[test]
fn a_silent_next_hop_is_named_and_other_peers_carry_on() {
    for family in FAMILIES {
        let (local, peer, next_hop) = (family.ip(1), family.far(), family.ip(9));
        let config = Config {
            gateway: Some(next_hop),
            ..family.config(1)
        };
        let mut net = Ethernet::new([config, family.config(2)]);
        net.resolve(peer).unwrap();
        net.resolve(family.ip(2)).unwrap();
        net.run(Duration::from_secs(6));
        let error = ResolveError::Unreachable {
            local,
            peer,
            next_hop,
        };
        let neighbour = Event::Resolved {
            peer: family.ip(2),
            mac: mac(2),
        };
        assert_eq!(
            net.events(),
            [neighbour, Event::Unreachable { peer, error }]
        );
        assert_eq!(net.resolve(peer), Err(error));
        assert!(
            [local, peer, next_hop]
                .iter()
                .all(|ip| error.to_string().contains(&ip.to_string()))
        );

        net.add(family.config(9));
        net.run(Duration::ZERO);
        assert_eq!(net.events(), [Event::Resolved { peer, mac: mac(9) }]);
    }
}

#[test]
fn peers_without_a_route_are_refused_and_released_ones_forgotten() {
    for family in FAMILIES {
        let mut net = pair(family);
        assert!(matches!(
            net.resolve(family.far()),
            Err(ResolveError::NoRoute { .. })
        ));
        for peer in ["224.0.0.1", "198.18.255.255", "ff02::1", "::"] {
            assert!(matches!(
                net.resolve(peer.parse().unwrap()),
                Err(ResolveError::NotAHost { .. })
            ));
        }
        assert_eq!(net.resolve(family.ip(1)), Ok(Some(mac(1))));
        net.hosts[0].release(family.ip(2));
        assert_eq!(net.hosts[0].neighbours().count(), 0);
        assert!(net.run(limits::REFRESH_INTERVAL * 2).is_empty());
    }
}

#[test]
fn floods_and_scans_displace_no_active_entry() {
    for family in FAMILIES {
        let mut net = pair(family);
        for host in 100..1100 {
            net.hosts[0].receive(&solicitation(family, host, net.now), net.now);
        }
        assert_eq!(
            net.hosts[0].counters().unanswered,
            1000 - limits::MAX_WAITING_ANSWERS as u64
        );
        assert_eq!(
            net.resolve(family.ip(100)),
            Ok(None),
            "the oldest has made way"
        );
        assert_eq!(net.resolve(family.ip(1099)), Ok(Some(mac(1099))));
        net.hosts[0].tick(net.now);
        let waiting: Vec<_> = std::iter::from_fn(|| net.hosts[0].poll_transmit()).collect();
        assert_eq!(
            waiting.len(),
            limits::MAX_WAITING_ANSWERS + 1,
            "our own request has room"
        );

        let scan = (2000..2000 + limits::MAX_PEERS as u16).map(|host| net.resolve(family.ip(host)));
        assert_eq!(
            scan.filter(|result| matches!(result, Err(ResolveError::Full { .. })))
                .count(),
            3
        );
        assert_eq!(net.resolve(family.ip(2)), Ok(Some(mac(2))));
        net.hosts[0].tick(net.now);
        assert_eq!(
            std::iter::from_fn(|| net.hosts[0].poll_transmit()).count(),
            limits::MAX_WAITING_FRAMES
        );
    }
}

#[test]
fn after_link_up_we_announce_and_ask_again() {
    for family in FAMILIES {
        let mut net = pair(family);
        net.hosts[0].link_up(net.now);
        let frames = net.run(Duration::from_secs(10));
        let (to_all, to_one): (Vec<_>, Vec<_>) = frames.iter().partition(|frame| frame[0] & 1 == 1);
        assert_eq!(
            (to_all.len(), to_one.len()),
            (limits::ANNOUNCEMENTS.into(), 2)
        );
    }
}

#[test]
fn a_duplicate_address_is_named_by_all_and_returns_to_its_owner() {
    for family in FAMILIES {
        let (mut net, address) = (pair(family), family.ip(2));
        net.add(Config {
            mac: mac(7),
            ..family.config(2)
        });
        net.run(Duration::from_secs(20));
        for host in &net.hosts {
            let (named, mut owners) = host.duplicates().next().unwrap();
            owners.sort();
            assert_eq!((named, owners), (address, vec![mac(2), mac(7)]));
        }
        assert_eq!(net.resolve(address), Ok(Some(mac(7))));

        net.hosts.pop();
        net.run(Duration::from_millis(1250));
        assert_eq!(net.resolve(address), Ok(Some(mac(2))));
        assert!(net.hosts.iter().all(|host| host.duplicates().count() == 0));
        net.run(Duration::from_secs(3));
        assert_eq!(net.run(Duration::from_secs(10)).len(), 0, "the asking ends");
    }
}

#[test]
fn only_our_vlan_is_heard() {
    for family in FAMILIES {
        let on = |host, vlan| Config {
            vlan,
            priority: 3,
            ..family.config(host)
        };
        let mut net = Ethernet::new([on(1, Some(5)), on(2, Some(5)), on(3, Some(6)), on(4, None)]);
        let resolve_all =
            |net: &mut Ethernet| [2, 3, 4].map(|host| net.resolve(family.ip(host)).unwrap());
        resolve_all(&mut net);
        assert_eq!(net.run(Duration::ZERO)[0][12..16], [0x81, 0x00, 0x60, 5]);
        assert_eq!(resolve_all(&mut net), [Some(mac(2)), None, None]);
    }
}

#[test]
fn echo_is_answered_with_our_dscp_unless_it_is_corrupt() {
    for family in FAMILIES {
        let now = Instant::now();
        let mut host = Underlay::new(
            Config {
                dscp: 26,
                ..family.config(1)
            },
            now,
        )
        .unwrap();
        let mut request = echo_request(family);
        host.receive(&request, now);
        let reply = host.poll_transmit().unwrap();
        assert_eq!(reply[..12], [mac(9), mac(1)].concat());
        let (ident, seq_no, data) = (7, 8, &b"payload"[..]);
        match family {
            Family::V4 => {
                let ip = Ipv4Packet::new_checked(&reply[14..]).unwrap();
                assert_eq!(
                    (ip.verify_checksum(), ip.dscp(), ip.dst_addr().into()),
                    (true, 26, family.far())
                );
                let icmp = Icmpv4Packet::new_checked(ip.payload()).unwrap();
                assert_eq!(
                    Icmpv4Repr::parse(&icmp, &Default::default()),
                    Ok(Icmpv4Repr::EchoReply {
                        ident,
                        seq_no,
                        data
                    })
                );
            }
            Family::V6 => assert_eq!(
                parse_icmpv6(&reply),
                (
                    26,
                    Icmpv6Repr::EchoReply {
                        ident,
                        seq_no,
                        data
                    }
                )
            ),
        }

        *request.last_mut().unwrap() ^= 1;
        host.receive(&request, now);
        assert_eq!((host.poll_transmit(), host.counters().malformed), (None, 1));
    }
}

#[test]
fn settings_that_cannot_work_are_named() {
    let sound = || Family::V4.config(1);
    let error = |config: Config| config.check().unwrap_err();
    assert!(matches!(
        error(Family::V4.config(0xffff)),
        ConfigError::Address(_)
    ));
    for gateway in [
        Family::V4.far(),
        Family::V4.ip(1),
        "fe80::1".parse().unwrap(),
    ] {
        assert!(matches!(
            error(Config {
                gateway: Some(gateway),
                ..sound()
            }),
            ConfigError::Gateway { .. }
        ));
    }
    assert_eq!(
        error(Config {
            vlan: Some(4095),
            ..sound()
        })
        .to_string(),
        "VLAN 4095 is out of range; use 1 to 4094"
    );
    assert!(matches!(
        error(Config {
            dscp: 64,
            ..sound()
        }),
        ConfigError::Range { what: "DSCP", .. }
    ));
    assert_eq!(
        Config {
            gateway: "fe80::1".parse().ok(),
            ..Family::V6.config(1)
        }
        .check(),
        Ok(())
    );
}

/// Lets a changed ICMPv6 message through to the parser behind the checksum.
fn mend_checksum(frame: &mut [u8]) -> Option<()> {
    let mut ip = Ipv6Packet::new_checked(frame.get_mut(14..)?).ok()?;
    let (from, to) = (ip.src_addr(), ip.dst_addr());
    Icmpv6Packet::new_checked(ip.payload_mut())
        .ok()?
        .fill_checksum(&from, &to);
    Some(())
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(4000))]

    #[test]
    fn no_frame_panics_or_is_amplified(
        family in prop::sample::select(&FAMILIES[..]),
        echo in any::<bool>(),
        changes in prop::collection::vec((0..86usize, prop_oneof![0..8u8, any::<u8>()]), 0..4),
        len in prop::option::of(0..120usize),
    ) {
        let now = Instant::now();
        let mut frame = if echo { echo_request(family) } else { solicitation(family, 2, now) };
        for (at, value) in changes {
            let at = at % frame.len();
            frame[at] = value;
        }
        frame.resize(len.unwrap_or(frame.len()), 0);
        mend_checksum(&mut frame);

        let mut host = Underlay::new(family.config(1), now).unwrap();
        host.receive(&frame, now);
        let longest_discovery = 86;
        prop_assert!(host.poll_transmit().is_none_or(|answer| answer.len() <= frame.len().max(longest_discovery)));
        prop_assert_eq!(host.poll_transmit(), None);
    }
}
