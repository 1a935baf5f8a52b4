//! What an application says about its IPoIB link.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use bnxt_ipoib::header::{CONNECTED_MTU, HEADER_LEN};
use bnxt_ipoib::ip::IPV6_MIN_MTU;
use bnxt_ipoib::link::{MAX_CONNECTIONS, MAX_PEERS};
use bnxt_ipoib::private_data::MAX_LANES;
use bnxt_ipoib::{RouteError, RouteTable, Routes};

use super::live::{LinkSettings, Route};
use crate::{Cidr, Error, NicBuilder, Result};

/// The smallest Ethernet MTU whose datagrams hold IPv6's minimum: 2048 plus RoCE's headers.
pub(super) const ETHERNET_MTU_FOR_IPV6: usize = 2144;

/// How unicast packets travel. Hosts in different modes talk to each other in datagrams.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Mode {
    /// `cm`: a reliable connection to each peer, with an MTU of 65,520.
    #[default]
    Connected,
    /// `ud`: unreliable datagrams, with an MTU of 1020 on 1500-byte Ethernet and 4092 at most.
    Datagram,
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Connected => "cm",
            Self::Datagram => "ud",
        })
    }
}

impl FromStr for Mode {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.to_ascii_lowercase().as_str() {
            "cm" | "connected" => Ok(Self::Connected),
            "ud" | "datagram" => Ok(Self::Datagram),
            _ => Err(Error::invalid(format!(
                "`{text}` is not an IPoIB mode; use cm or ud"
            ))),
        }
    }
}

/// The settings of an IPoIB link, for [`NicBuilder::ipoib`](crate::NicBuilder::ipoib).
///
/// ```
/// let link = pmd::Ipoib::new("198.51.100.1/24".parse()?)
///     .mode(pmd::Mode::Datagram)
///     .peer("192.0.2.2".parse()?);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Ipoib {
    link: LinkSettings,
    pub(crate) mode: Mode,
    pub(crate) introduces: bool,
    pub(crate) is_interface: bool,
    pub(super) answers_ping: bool,
    pub(super) reports_peers: bool,
    pub(super) max_connections: usize,
}

impl Ipoib {
    /// A link in connected mode on which this host has `address`, IPv4 or IPv6.
    pub fn new(address: Cidr) -> Self {
        Self {
            link: LinkSettings {
                addresses: vec![address],
                routes: Vec::new(),
                mtu: None,
                peers: Vec::new(),
                allowed: Vec::new(),
            },
            mode: Mode::default(),
            introduces: false,
            is_interface: false,
            answers_ping: false,
            reports_peers: false,
            max_connections: MAX_CONNECTIONS,
        }
    }

    /// Adds another address of this host.
    pub fn address(mut self, address: Cidr) -> Self {
        self.link.addresses.push(address);
        self
    }

    /// Chooses the mode.
    pub fn mode(self, mode: Mode) -> Self {
        Self { mode, ..self }
    }

    /// Lists another host, by its underlay address.
    ///
    /// A host that makes contact is learned, so listing on one side is enough.
    pub fn peer(mut self, underlay_address: IpAddr) -> Self {
        self.link.peers.push(underlay_address.to_canonical());
        self
    }

    /// Accepts contact from this range of underlay addresses.
    ///
    /// Listed peers are always accepted. Without any range, so is the underlay's subnet.
    pub fn allow(mut self, range: Cidr) -> Self {
        self.link.allowed.push(range);
        self
    }

    /// Sends packets for `range` through `router`, a host on the IPoIB link.
    pub fn route(mut self, range: Cidr, router: IpAddr) -> Self {
        let router = Some(router);
        self.link.routes.push(Route { range, router });
        self
    }

    /// Has [`Core::poll`](crate::Core::poll) answer echo requests instead of delivering them.
    /// Off by default.
    pub fn answer_ping(self, answers_ping: bool) -> Self {
        Self {
            answers_ping,
            ..self
        }
    }

    /// Has [`Nic::event`](crate::Nic::event) give [`PeerFound`](crate::Event::PeerFound). Off by
    /// default.
    pub fn report_peers(self, reports_peers: bool) -> Self {
        Self {
            reports_peers,
            ..self
        }
    }

    /// Limits the connections of all cores together; peers beyond it get datagrams. The default
    /// and the most is 4096.
    pub fn max_connections(self, max_connections: usize) -> Self {
        Self {
            max_connections,
            ..self
        }
    }

    /// Checks all that does not depend on the device.
    pub(crate) fn check(&self, nic: &NicBuilder) -> Result<()> {
        check_count("cpus", "cores", nic.core_count(), MAX_LANES)?;
        let connections = self.max_connections;
        check_count(
            "max_connections",
            "connections",
            connections,
            MAX_CONNECTIONS,
        )?;
        let tables = (self.link).tables(RouteTable::default(), Underlay::of(nic), CONNECTED_MTU)?;
        for Route { range, router } in &self.link.routes {
            let check = |router| tables.routes.check_router(range.0, router);
            router.map_or(Ok(()), check).map_err(route_error)?;
        }
        if let Some(mtu) = nic.known_mtu() {
            self.mtu(bnxt_driver::path_mtu(mtu).into())?;
        }
        Ok(())
    }

    /// What the link starts with. Here one of its own subnets wins over a route for the same range.
    pub(super) fn link_settings(&self) -> LinkSettings {
        let mut link = self.link.clone();
        let is_own =
            |range: Cidr| (link.addresses.iter()).any(|own| own.0.trunc() == range.0.trunc());
        link.routes.retain(|route| !is_own(route.range));
        link
    }

    /// The link's MTU on a port with this InfiniBand MTU.
    pub(super) fn mtu(&self, ib_mtu: usize) -> Result<usize> {
        let mtu = match self.mode {
            Mode::Connected => CONNECTED_MTU,
            Mode::Datagram => ib_mtu - HEADER_LEN,
        };
        match self
            .link
            .addresses
            .iter()
            .find(|address| address.addr().is_ipv6())
        {
            Some(address) if mtu < IPV6_MIN_MTU => {
                let message = format!(
                    "the IPv6 address {address} needs an MTU of {IPV6_MIN_MTU}, and datagram mode \
                     has {mtu} on this Ethernet; raise the underlay's MTU to \
                     {ETHERNET_MTU_FOR_IPV6} or more, or use connected mode"
                );
                Err(Error::in_setting("mtu", message))
            }
            _ => Ok(mtu),
        }
    }
}

/// What a link's settings must fit: this host's place on the Ethernet.
#[derive(Clone, Copy, Debug)]
pub(super) struct Underlay {
    pub ip: Cidr,
    has_gateway: bool,
}

impl Underlay {
    pub fn of(nic: &NicBuilder) -> Self {
        Self {
            ip: nic.ip,
            has_gateway: nic.gateway.is_some(),
        }
    }

    pub fn check(&self, link: &LinkSettings) -> Result<()> {
        check_count("peer", "peers", link.peers.len(), MAX_PEERS)?;
        (link.addresses.iter()).try_for_each(|&own| self.check_address(own))?;
        let underlay = self.ip;
        let is_other_family = |range: &&Cidr| range.addr().is_ipv4() != underlay.addr().is_ipv4();
        if let Some(range) = link.allowed.iter().find(is_other_family) {
            let message = format!(
                "the allowed range {range} holds no underlay address; give one of the same family \
                 as {underlay}"
            );
            return Err(Error::in_setting("allow", message));
        }
        (link.peers.iter()).try_for_each(|&peer| self.check_peer(peer, &link.addresses))
    }

    fn check_address(&self, own: Cidr) -> Result<()> {
        let underlay = self.ip;
        if own.contains(underlay.addr()) || underlay.contains(own.addr()) {
            let message = format!(
                "the IPoIB address {own} overlaps the underlay's {underlay}; the link needs a \
                 subnet of its own"
            );
            return Err(Error::in_setting("ipoib", message));
        }
        Ok(())
    }

    fn check_peer(&self, peer: IpAddr, addresses: &[Cidr]) -> Result<()> {
        let underlay = self.ip;
        let hosts = Routes::new(&[underlay.0], RouteTable::default());
        let is_host = hosts.is_ok_and(|hosts| hosts.is_host(peer));
        let problem = if addresses.iter().any(|own| own.contains(peer)) {
            format!(
                "is on the IPoIB link; give that host's underlay address, as {underlay} is ours"
            )
        } else if peer.is_ipv4() != underlay.addr().is_ipv4() || !is_host {
            format!("is not a host's underlay address; give one of the same family as {underlay}")
        } else if !underlay.contains(peer) && !self.has_gateway {
            format!("is outside the underlay's subnet {underlay}; give a gateway that leads to it")
        } else {
            return Ok(());
        };
        Err(Error::in_setting(
            "peer",
            format!("the peer {peer} {problem}"),
        ))
    }
}

fn check_count(setting: &'static str, what: &str, count: usize, limit: usize) -> Result<()> {
    if count > limit {
        let message = format!("{count} {what} are asked for, and IPoIB's limit is {limit}");
        return Err(Error::in_setting(setting, message));
    }
    Ok(())
}

pub(super) fn route_error(error: RouteError) -> Error {
    let setting = match error {
        RouteError::TooManyAddresses(_) | RouteError::NotAHost(_) => "ipoib",
        RouteError::TooManyRoutes(_) | RouteError::RouterOffLink { .. } => "route",
    };
    Error::in_setting(setting, error.to_string())
}
