//! The interface's addresses, and the next hop for a destination.

use std::collections::BTreeSet;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use ipnet::IpNet;
use prefix_trie::joint::JointPrefixMap;

use crate::LinkAddress;

const MAX_ADDRESSES: usize = 256;
/// Room for a full Internet table.
const MAX_ROUTES: usize = 1 << 21;
/// Longer IPv4 prefixes have no broadcast address (RFC 3021).
const LONGEST_PREFIX_WITH_BROADCAST: u8 = 30;

/// Where a packet goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Destination {
    /// To this host.
    Local,
    /// To every peer.
    Group(LinkAddress),
    /// To the neighbour with this address.
    Neighbour(IpAddr),
    /// Nowhere: it is not on the link, and no route covers it.
    Unreachable,
}

/// Why addresses and routes cannot be used together.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum RouteError {
    #[error("{0} IPoIB addresses are given, and the limit is {MAX_ADDRESSES}")]
    TooManyAddresses(usize),
    #[error("{0} routes are given, and the limit is {MAX_ROUTES}")]
    TooManyRoutes(usize),
    #[error("{0} is not the address of a host; give one such as 198.51.100.1/24")]
    NotAHost(IpNet),
    #[error(
        "the router {router} for {range} is not another host on the IPoIB link; \
         give a router inside one of the link's subnets"
    )]
    RouterOffLink { range: IpNet, router: IpAddr },
}

/// The router for each range, or `None` where the range is on the link. Clones share the table.
#[derive(Clone, Default)]
pub struct RouteTable(Arc<JointPrefixMap<IpNet, Option<IpAddr>>>);

impl RouteTable {
    /// Of several routes for one range, the first counts.
    pub fn new(
        routes: impl ExactSizeIterator<Item = (IpNet, Option<IpAddr>)> + DoubleEndedIterator,
    ) -> Result<Self, RouteError> {
        if routes.len() > MAX_ROUTES {
            return Err(RouteError::TooManyRoutes(routes.len()));
        }
        let routes = routes.rev().map(|(range, router)| (range.trunc(), router));
        Ok(Self(Arc::new(routes.collect())))
    }

    /// The prefix length and the router of the longest match.
    fn lookup(&self, ip: IpAddr) -> Option<(u8, Option<IpAddr>)> {
        if self.0.is_empty() {
            return None;
        }
        let (range, &router) = self.0.get_lpm(&ip.into())?;
        Some((range.prefix_len(), router))
    }
}

impl fmt::Debug for RouteTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RouteTable({} routes)", self.0.len())
    }
}

/// The interface's addresses and its routes.
#[derive(Clone, Debug)]
pub struct Routes {
    addresses: Vec<IpNet>,
    local: BTreeSet<IpAddr>,
    /// The distinct subnets that hold other hosts, longest prefix first. Even an interface with
    /// many addresses has few.
    subnets: Vec<IpNet>,
    table: RouteTable,
}

impl Routes {
    /// Checks `addresses`. Their subnets are on the link unless `table` has a route as long.
    pub fn new(addresses: &[IpNet], table: RouteTable) -> Result<Self, RouteError> {
        if addresses.len() > MAX_ADDRESSES {
            return Err(RouteError::TooManyAddresses(addresses.len()));
        }
        let mut subnets: Vec<_> = addresses.iter().map(IpNet::trunc).collect();
        subnets.retain(|subnet| subnet.prefix_len() < subnet.max_prefix_len());
        subnets.sort_by_key(|&subnet| (std::cmp::Reverse(subnet.prefix_len()), subnet));
        subnets.dedup();
        let this = Self {
            addresses: addresses.to_vec(),
            local: addresses.iter().map(IpNet::addr).collect(),
            subnets,
            table,
        };
        match addresses.iter().find(|own| !this.is_host(own.addr())) {
            Some(&address) => Err(RouteError::NotAHost(address)),
            None => Ok(this),
        }
    }

    /// Checks that `router` is another host in one of the interface's subnets.
    pub fn check_router(&self, range: IpNet, router: IpAddr) -> Result<(), RouteError> {
        let on_link = is_ipv6_link_local(router) || self.subnet_of(router).is_some();
        if on_link && self.is_host(router) && !self.is_local(router) {
            Ok(())
        } else {
            Err(RouteError::RouterOffLink { range, router })
        }
    }

    /// The interface's addresses, with their prefixes.
    pub fn addresses(&self) -> &[IpNet] {
        &self.addresses
    }

    /// The routes beside the interface's own subnets.
    pub fn table(&self) -> &RouteTable {
        &self.table
    }

    /// Where a packet for `ip` goes.
    pub fn lookup(&self, ip: IpAddr) -> Destination {
        if ip.is_multicast() {
            Destination::Group(LinkAddress::of_group(ip))
        } else if self.is_local(ip) {
            Destination::Local
        } else if self.is_broadcast(ip) {
            Destination::Group(LinkAddress::of_group(Ipv4Addr::BROADCAST.into()))
        } else if ip.is_unspecified() || ip.is_loopback() {
            Destination::Unreachable
        } else if is_ipv6_link_local(ip) {
            Destination::Neighbour(ip)
        } else {
            let subnet_len = self.subnet_of(ip).map(IpNet::prefix_len);
            match self.table.lookup(ip) {
                Some((len, router)) if Some(len) >= subnet_len => {
                    Destination::Neighbour(router.unwrap_or(ip))
                }
                _ if subnet_len.is_some() => Destination::Neighbour(ip),
                _ => Destination::Unreachable,
            }
        }
    }

    /// The address to send from: one on the next hop's subnet, else the first of the family.
    pub fn source_for(&self, destination: IpAddr) -> Option<IpAddr> {
        let next_hop = match self.lookup(destination) {
            Destination::Neighbour(next_hop) => next_hop,
            Destination::Local => return Some(destination),
            _ => destination,
        };
        let family = || {
            self.addresses
                .iter()
                .filter(|own| own.addr().is_ipv4() == destination.is_ipv4())
        };
        family()
            .find(|own| own.contains(&next_hop))
            .or_else(|| family().next())
            .map(IpNet::addr)
    }

    /// Whether `ip` is one of the interface's addresses.
    pub fn is_local(&self, ip: IpAddr) -> bool {
        self.local.contains(&ip)
    }

    /// Whether `ip` names a single host.
    pub fn is_host(&self, ip: IpAddr) -> bool {
        !(ip.is_multicast() || ip.is_unspecified() || ip.is_loopback() || self.is_broadcast(ip))
    }

    /// Whether packets for `ip` go straight to another host on the link.
    pub(crate) fn is_neighbour(&self, ip: IpAddr) -> bool {
        self.lookup(ip) == Destination::Neighbour(ip)
    }

    fn subnet_of(&self, ip: IpAddr) -> Option<&IpNet> {
        self.subnets.iter().find(|subnet| subnet.contains(&ip))
    }

    fn is_broadcast(&self, ip: IpAddr) -> bool {
        let IpAddr::V4(ip) = ip else { return false };
        ip.is_broadcast()
            || self.subnets.iter().any(|own| {
                matches!(own, IpNet::V4(own)
                    if own.prefix_len() <= LONGEST_PREFIX_WITH_BROADCAST && own.broadcast() == ip)
            })
    }
}

fn is_ipv6_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}
