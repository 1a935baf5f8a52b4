//! Which of the kernel's routes the link follows.
//!
//! A packet from a TUN interface names no next hop, so the link looks its destination up again. It
//! can follow whatever depends on the destination alone, in the main table.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use netlink_packet_route::AddressFamily;
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteHeader, RouteMessage, RouteNextHopFlags, RouteProtocol,
    RouteType, RouteVia,
};
use pmd::Cidr;
use pmd::internal::Route;

const MAIN_TABLE: u32 = RouteHeader::RT_TABLE_MAIN as u32;

/// Why a route cannot be followed as it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum Obstacle {
    #[error("it is in table {0}, and only the main table is followed; add it there")]
    Table(u32),
    #[error("it depends on the source or the TOS; route by destination alone")]
    Selector,
    #[error("it encapsulates; use a tunnel interface")]
    Encapsulation,
    #[error("only the first of its next hops on the link is used; give it one")]
    Multipath,
    #[error("the kernel does not tell its next hop; set net.ipv4.nexthop_compat_mode=1")]
    HiddenNextHop,
    #[error("it is a local route, and only addresses are answered for; add an address")]
    Local,
}

/// A route through the interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct KernelRoute {
    pub range: IpNet,
    pub router: Option<IpAddr>,
    metric: u32,
    obstacle: Option<Obstacle>,
}

fn ip(address: &RouteAddress) -> Option<IpAddr> {
    match *address {
        RouteAddress::Inet(ip) => Some(ip.into()),
        RouteAddress::Inet6(ip) => Some(ip.into()),
        _ => None,
    }
}

fn router(attributes: &[RouteAttribute]) -> Option<IpAddr> {
    attributes.iter().find_map(|attribute| match *attribute {
        RouteAttribute::Gateway(ref address) => ip(address),
        RouteAttribute::Via(RouteVia::Inet(ip)) => Some(ip.into()),
        RouteAttribute::Via(RouteVia::Inet6(ip)) => Some(ip.into()),
        _ => None,
    })
}

/// The destinations of a route of IPv4 or IPv6.
pub(super) fn range(message: &RouteMessage) -> Option<IpNet> {
    let any = match message.header.address_family {
        AddressFamily::Inet => Ipv4Addr::UNSPECIFIED.into(),
        AddressFamily::Inet6 => Ipv6Addr::UNSPECIFIED.into(),
        _ => return None,
    };
    let destination = |attribute: &RouteAttribute| match attribute {
        RouteAttribute::Destination(address) => ip(address),
        _ => None,
    };
    let first = message.attributes.iter().find_map(destination);
    IpNet::new(
        first.unwrap_or(any),
        message.header.destination_prefix_length,
    )
    .ok()
}

impl KernelRoute {
    /// `None` unless it leads, or may lead, to single hosts through the interface `index`.
    pub(super) fn parse(message: &RouteMessage, index: u32) -> Option<Self> {
        let header = &message.header;
        let range = range(message).filter(|range| !range.addr().is_multicast())?;
        let (mut table, mut metric) = (header.table.into(), 0);
        let (mut names_interface, mut has_next_hop_id) = (false, false);
        // The attributes of each next hop on the interface.
        let mut hops = Vec::new();
        for attribute in &message.attributes {
            match attribute {
                RouteAttribute::Table(id) => table = *id,
                RouteAttribute::Priority(priority) => metric = *priority,
                RouteAttribute::NhId(_) => has_next_hop_id = true,
                RouteAttribute::Oif(oif) => {
                    names_interface = true;
                    hops.extend((*oif == index).then_some(&message.attributes));
                }
                RouteAttribute::MultiPath(all) => {
                    names_interface = true;
                    let ours = all.iter().filter(|hop| hop.interface_index == index);
                    let live = ours.filter(|hop| !hop.flags.contains(RouteNextHopFlags::Dead));
                    hops.extend(live.map(|hop| &hop.attributes));
                }
                _ => {}
            }
        }
        let is_encapsulation = |attribute| matches!(attribute, &RouteAttribute::Encap(_));
        let obstacle = match (header.kind, &hops[..]) {
            (RouteType::Unicast, []) if has_next_hop_id && !names_interface => {
                Some(Obstacle::HiddenNextHop)
            }
            (_, []) => return None,
            (RouteType::Local, _) if header.protocol != RouteProtocol::Kernel => {
                Some(Obstacle::Local)
            }
            (kind, _) if kind != RouteType::Unicast => return None,
            (_, [hop, ..]) if hop.iter().any(is_encapsulation) => Some(Obstacle::Encapsulation),
            _ if table != MAIN_TABLE => Some(Obstacle::Table(table)),
            _ if header.tos != 0 || header.source_prefix_length != 0 => Some(Obstacle::Selector),
            (_, [_]) => None,
            _ => Some(Obstacle::Multipath),
        };
        Some(Self {
            range,
            router: hops.first().and_then(|hop| router(hop)),
            metric,
            obstacle,
        })
    }
}

/// The outcome for all the routes through the interface.
#[derive(Debug, Default)]
pub(super) struct Mirror {
    /// For each range, the router of its best route; `None` if the range is on the link.
    pub followed: BTreeMap<IpNet, Option<IpAddr>>,
    pub unfollowed: BTreeMap<IpNet, Obstacle>,
}

/// The link's form of a route.
pub(super) fn link_route(range: IpNet, router: Option<IpAddr>) -> Option<Route> {
    let range = Cidr::new(range.addr(), range.prefix_len()).ok()?;
    Some(Route { range, router })
}

impl Mirror {
    pub(super) fn knows(&self, range: IpNet) -> bool {
        self.followed.contains_key(&range) || self.unfollowed.contains_key(&range)
    }

    pub(super) fn routes(&self) -> Vec<Route> {
        let route = |(&range, &router)| link_route(range, router);
        self.followed.iter().filter_map(route).collect()
    }

    /// `configured` is what `--route` says. It supplies the router where the kernel names none.
    pub(super) fn of(mut routes: Vec<KernelRoute>, configured: &BTreeMap<IpNet, IpAddr>) -> Self {
        routes.sort_by_key(|route| route.metric);
        let router = |route: &KernelRoute| route.router.or(configured.get(&route.range).copied());
        let mut followed = BTreeMap::new();
        for route in &routes {
            if matches!(route.obstacle, None | Some(Obstacle::Multipath)) {
                followed.entry(route.range).or_insert(router(route));
            }
        }
        let unfollowed = routes.iter().filter_map(|route| {
            let obstacle = route.obstacle?;
            let is_followed_anyway = matches!(obstacle, Obstacle::Table(_) | Obstacle::Selector)
                && followed.get(&route.range) == Some(&router(route));
            (!is_followed_anyway).then_some((route.range, obstacle))
        });
        Self {
            unfollowed: unfollowed.collect(),
            followed,
        }
    }
}

#[cfg(test)]
mod tests {
    use netlink_packet_route::route::RouteNextHop;

    use super::RouteAttribute::{MultiPath, NhId, Oif, Priority, Table};
    use super::*;

    const OURS: u32 = 7;
    const OTHER: u32 = 8;
    const RANGE: &str = "203.0.113.0/24";

    fn host(last: u8) -> IpAddr {
        [198, 51, 100, last].into()
    }

    fn via(last: u8) -> RouteAttribute {
        RouteAttribute::Gateway(host(last).into())
    }

    fn hop(index: u32, last: u8) -> RouteNextHop {
        let mut hop = RouteNextHop::default();
        (hop.interface_index, hop.attributes) = (index, vec![via(last)]);
        hop
    }

    /// What becomes of these routes for one range, with `--route` naming `configured` for it.
    fn mirror(
        routes: &[&[RouteAttribute]],
        configured: Option<IpAddr>,
    ) -> (Option<Option<IpAddr>>, Vec<Obstacle>) {
        let range: IpNet = RANGE.parse().unwrap();
        let parse = |attributes: &&[RouteAttribute]| {
            let mut message = RouteMessage::default();
            message.header.address_family = AddressFamily::Inet;
            message.header.destination_prefix_length = range.prefix_len();
            message.header.table = RouteHeader::RT_TABLE_MAIN;
            message.header.kind = RouteType::Unicast;
            message.attributes = vec![RouteAttribute::Destination(range.addr().into())];
            message.attributes.extend_from_slice(attributes);
            KernelRoute::parse(&message, OURS)
        };
        let configured = BTreeMap::from_iter(configured.map(|router| (range, router)));
        let mirror = Mirror::of(routes.iter().filter_map(parse).collect(), &configured);
        let obstacles = mirror.unfollowed.values().copied();
        (mirror.followed.get(&range).copied(), obstacles.collect())
    }

    #[test]
    fn the_least_metric_through_the_interface_wins() {
        let routes: [&[_]; 3] = [
            &[Oif(OURS), via(2), Priority(20)],
            &[Oif(OURS), via(3), Priority(10)],
            &[Oif(OTHER), via(4)],
        ];
        assert_eq!(mirror(&routes, None), (Some(Some(host(3))), vec![]));
    }

    #[test]
    fn the_settings_supply_a_router_only_where_the_kernel_has_none() {
        assert_eq!(mirror(&[&[Oif(OURS)]], None).0, Some(None));
        let chosen = |route| mirror(&[route], Some(host(9))).0.flatten();
        let (bare, routed) = ([Oif(OURS)], [Oif(OURS), via(2)]);
        assert_eq!(chosen(&bare), Some(host(9)));
        assert_eq!(chosen(&routed), Some(host(2)));
    }

    #[test]
    fn another_table_is_reported_unless_the_main_one_agrees() {
        let (main, table) = ([Oif(OURS), via(2)], Table(100));
        let beside = |last| mirror(&[&main, &[Oif(OURS), via(last), table.clone()]], None);
        assert_eq!(beside(2), (Some(Some(host(2))), vec![]));
        assert_eq!(beside(3), (Some(Some(host(2))), vec![Obstacle::Table(100)]));
    }

    #[test]
    fn several_next_hops_are_reported_only_if_they_share_the_link() {
        let with = |index| mirror(&[&[MultiPath(vec![hop(index, 2), hop(OURS, 3)])]], None);
        assert_eq!(with(OTHER), (Some(Some(host(3))), vec![]));
        assert_eq!(with(OURS), (Some(Some(host(2))), vec![Obstacle::Multipath]));
        let hidden = mirror(&[&[NhId(1)]], None);
        assert_eq!(hidden, (None, vec![Obstacle::HiddenNextHop]));
    }
}
