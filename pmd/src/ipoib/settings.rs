//! What an application says about its IPoIB link.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use bnxt_ipoib::header::{CONNECTED_MTU, HEADER_LEN};
use bnxt_ipoib::ip::IPV6_MIN_MTU;
use bnxt_ipoib::link::{MAX_CONNECTIONS, MAX_PEERS};
use bnxt_ipoib::private_data::MAX_LANES;
use bnxt_ipoib::{Admission, RouteError, Routes};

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
    pub(super) addresses: Vec<Cidr>,
    pub(crate) mode: Mode,
    peers: Vec<IpAddr>,
    allowed: Vec<Cidr>,
    routes: Vec<(Cidr, IpAddr)>,
    pub(super) answers_ping: bool,
    pub(super) max_connections: usize,
}

impl Ipoib {
    /// A link in connected mode on which this host has `address`, IPv4 or IPv6.
    pub fn new(address: Cidr) -> Self {
        Self {
            addresses: vec![address],
            mode: Mode::default(),
            peers: Vec::new(),
            allowed: Vec::new(),
            routes: Vec::new(),
            answers_ping: false,
            max_connections: MAX_CONNECTIONS,
        }
    }

    /// Adds another address of this host.
    pub fn address(mut self, address: Cidr) -> Self {
        self.addresses.push(address);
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
        self.peers.push(underlay_address.to_canonical());
        self
    }

    /// Accepts contact from this range of underlay addresses.
    ///
    /// Listed peers are always accepted. Without any range, so is the underlay's subnet.
    pub fn allow(mut self, range: Cidr) -> Self {
        self.allowed.push(range);
        self
    }

    /// Sends packets for `range` through `router`, a host on the IPoIB link.
    pub fn route(mut self, range: Cidr, router: IpAddr) -> Self {
        self.routes.push((range, router));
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
        for (setting, what, count, limit) in [
            ("cpus", "cores", nic.core_count(), MAX_LANES),
            ("peer", "peers", self.peers.len(), MAX_PEERS),
            (
                "max_connections",
                "connections",
                self.max_connections,
                MAX_CONNECTIONS,
            ),
        ] {
            if count > limit {
                let message = format!("{count} {what} are asked for, and IPoIB's limit is {limit}");
                return Err(Error::in_setting(setting, message));
            }
        }
        self.routes()?;
        if let Some(mtu) = nic.known_mtu() {
            self.mtu(bnxt_driver::path_mtu(mtu).into())?;
        }
        let underlay = nic.ip;
        let overlaps = |own: &&Cidr| own.contains(underlay.addr()) || underlay.contains(own.addr());
        if let Some(own) = self.addresses.iter().find(overlaps) {
            let message = format!(
                "the IPoIB address {own} overlaps the underlay's {underlay}; the link needs a \
                 subnet of its own"
            );
            return Err(Error::in_setting("ipoib", message));
        }
        if let Some(range) = self
            .allowed
            .iter()
            .find(|range| range.addr().is_ipv4() != underlay.addr().is_ipv4())
        {
            let message = format!(
                "the allowed range {range} holds no underlay address; give one of the same family \
                 as {underlay}"
            );
            return Err(Error::in_setting("allow", message));
        }
        self.peers
            .iter()
            .try_for_each(|&peer| self.check_peer(peer, nic))
    }

    fn check_peer(&self, peer: IpAddr, nic: &NicBuilder) -> Result<()> {
        let underlay = nic.ip;
        let is_host = Routes::new(&[underlay.0], &[]).is_ok_and(|hosts| hosts.is_host(peer));
        let problem = if self.addresses.iter().any(|own| own.contains(peer)) {
            format!(
                "is on the IPoIB link; give that host's underlay address, as {underlay} is ours"
            )
        } else if peer.is_ipv4() != underlay.addr().is_ipv4() || !is_host {
            format!("is not a host's underlay address; give one of the same family as {underlay}")
        } else if !underlay.contains(peer) && nic.gateway.is_none() {
            format!("is outside the underlay's subnet {underlay}; give a gateway that leads to it")
        } else {
            return Ok(());
        };
        Err(Error::in_setting(
            "peer",
            format!("the peer {peer} {problem}"),
        ))
    }

    /// The link's MTU on a port with this InfiniBand MTU.
    pub(super) fn mtu(&self, ib_mtu: usize) -> Result<usize> {
        let mtu = match self.mode {
            Mode::Connected => CONNECTED_MTU,
            Mode::Datagram => ib_mtu - HEADER_LEN,
        };
        match self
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

    pub(super) fn routes(&self) -> Result<Routes> {
        let addresses: Vec<_> = self.addresses.iter().map(|address| address.0).collect();
        let routes: Vec<_> = self
            .routes
            .iter()
            .map(|&(range, router)| (range.0, router))
            .collect();
        Routes::new(&addresses, &routes).map_err(|error| {
            let setting = match error {
                RouteError::TooManyAddresses(_) | RouteError::NotAHost(_) => "ipoib",
                RouteError::TooManyRoutes(_) | RouteError::RouterOffLink { .. } => "route",
            };
            Error::in_setting(setting, error.to_string())
        })
    }

    pub(super) fn admission(&self, underlay: Cidr) -> Admission {
        let allowed: Vec<_> = self.allowed.iter().map(|range| range.0).collect();
        Admission::new(underlay.0, &self.peers, &allowed)
    }
}
