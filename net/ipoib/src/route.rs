//! The interface's addresses, and the next hop for a destination.

use std::cmp::Reverse;
use std::net::{IpAddr, Ipv4Addr};

use ipnet::IpNet;

use crate::LinkAddress;

const MAX_ADDRESSES: usize = 16;
const MAX_ROUTES: usize = 256;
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

/// The interface's addresses and its routes.
#[derive(Clone, Debug)]
pub struct Routes {
    addresses: Vec<IpNet>,
    /// Longest prefix first. The link's own subnets have no router.
    table: Vec<(IpNet, Option<IpAddr>)>,
}

impl Routes {
    /// Checks `addresses`, and `routes` as pairs of a range and its router.
    pub fn new(addresses: &[IpNet], routes: &[(IpNet, IpAddr)]) -> Result<Self, RouteError> {
        if addresses.len() > MAX_ADDRESSES {
            return Err(RouteError::TooManyAddresses(addresses.len()));
        }
        if routes.len() > MAX_ROUTES {
            return Err(RouteError::TooManyRoutes(routes.len()));
        }
        let table = addresses.iter().map(|&subnet| (subnet, None)).collect();
        let mut this = Self {
            addresses: addresses.to_vec(),
            table,
        };
        if let Some(&address) = addresses
            .iter()
            .find(|address| !this.is_host(address.addr()))
        {
            return Err(RouteError::NotAHost(address));
        }
        for &(range, router) in routes {
            if !this.is_neighbour(router) {
                return Err(RouteError::RouterOffLink { range, router });
            }
            this.table.push((range, Some(router)));
        }
        this.table
            .sort_by_key(|(range, _)| Reverse(range.prefix_len()));
        Ok(this)
    }

    /// The interface's addresses, with their prefixes.
    pub fn addresses(&self) -> &[IpNet] {
        &self.addresses
    }

    /// Where a packet for `ip` goes.
    pub fn lookup(&self, ip: IpAddr) -> Destination {
        if ip.is_multicast() {
            Destination::Group(LinkAddress::of_group(ip))
        } else if self.is_broadcast(ip) {
            Destination::Group(LinkAddress::of_group(Ipv4Addr::BROADCAST.into()))
        } else if self.is_local(ip) {
            Destination::Local
        } else if ip.is_unspecified() || ip.is_loopback() {
            Destination::Unreachable
        } else if is_ipv6_link_local(ip) {
            Destination::Neighbour(ip)
        } else {
            match self.table.iter().find(|(range, _)| range.contains(&ip)) {
                Some((_, router)) => Destination::Neighbour(router.unwrap_or(ip)),
                None => Destination::Unreachable,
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
        self.addresses.iter().any(|own| own.addr() == ip)
    }

    /// Whether `ip` names a single host.
    pub fn is_host(&self, ip: IpAddr) -> bool {
        !(ip.is_multicast() || ip.is_unspecified() || ip.is_loopback() || self.is_broadcast(ip))
    }

    /// Whether `ip` could be another host on the link.
    pub(crate) fn is_neighbour(&self, ip: IpAddr) -> bool {
        let on_link = is_ipv6_link_local(ip) || self.addresses.iter().any(|own| own.contains(&ip));
        on_link && self.is_host(ip) && !self.is_local(ip)
    }

    fn is_broadcast(&self, ip: IpAddr) -> bool {
        let IpAddr::V4(ip) = ip else { return false };
        ip.is_broadcast()
            || self.addresses.iter().any(|own| {
                matches!(own, IpNet::V4(own)
                    if own.prefix_len() <= LONGEST_PREFIX_WITH_BROADCAST && own.broadcast() == ip)
            })
    }
}

fn is_ipv6_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}
