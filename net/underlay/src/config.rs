//! The port's addresses, and what follows from them alone.

use std::net::{IpAddr, Ipv4Addr};

use ipnet::IpNet;

/// The only loopback addresses that can be hosts, and only to each other. Software NICs that are
/// given no address take one here, so that a program's TCP to that address stays on the machine.
pub const SOFTWARE_SUBNET: IpNet = IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(127, 47, 91, 0)), 24);

/// An Ethernet address.
pub type Mac = [u8; 6];

const MAX_VLAN: u16 = 4094;
const MAX_PRIORITY: u16 = 7;
const MAX_DSCP: u16 = 63;

/// The settings of the port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Config {
    /// Our Ethernet address.
    pub mac: Mac,
    /// Our IP address, with the prefix of its subnet.
    pub address: IpNet,
    /// The router to everything outside the subnet.
    pub gateway: Option<IpAddr>,
    /// The VLAN that we are on.
    pub vlan: Option<u16>,
    /// The priority in the VLAN tag.
    pub priority: u8,
    /// The DSCP of the IP packets that we send.
    pub dscp: u8,
}

/// Why a [`Config`] cannot work.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)]
pub enum ConfigError {
    #[error("{0} cannot be a host's address; give a unicast address and its subnet's prefix")]
    Address(IpNet),
    #[error("gateway {gateway} is not another host on the subnet of {address}; name one that is")]
    Gateway { gateway: IpAddr, address: IpNet },
    #[error("{what} {value} is out of range; use {min} to {max}")]
    Range {
        what: &'static str,
        value: u16,
        min: u16,
        max: u16,
    },
}

impl Config {
    /// No gateway, no VLAN and best effort.
    pub fn new(mac: Mac, address: IpNet) -> Self {
        Self {
            mac,
            address,
            gateway: None,
            vlan: None,
            priority: 0,
            dscp: 0,
        }
    }

    /// Checks everything but the Ethernet address, so it can be used before a device is open.
    pub fn check(&self) -> Result<(), ConfigError> {
        let address = self.address;
        if !self.is_host(address.addr()) {
            return Err(ConfigError::Address(address));
        }
        if let Some(gateway) = self.gateway
            && (!self.is_host(gateway) || !self.is_on_link(gateway) || gateway == address.addr())
        {
            return Err(ConfigError::Gateway { gateway, address });
        }
        let ranges = [
            ("VLAN", self.vlan.unwrap_or(1), 1, MAX_VLAN),
            ("priority", self.priority.into(), 0, MAX_PRIORITY),
            ("DSCP", self.dscp.into(), 0, MAX_DSCP),
        ];
        match ranges
            .into_iter()
            .find(|(_, value, min, max)| !(min..=max).contains(&value))
        {
            Some((what, value, min, max)) => Err(ConfigError::Range {
                what,
                value,
                min,
                max,
            }),
            None => Ok(()),
        }
    }

    /// Whether `ip` can be one host's address, in our family.
    pub(crate) fn is_host(&self, ip: IpAddr) -> bool {
        let special = match (self.address, ip) {
            // A /31 or /32 has no broadcast address.
            (IpNet::V4(net), IpAddr::V4(ip)) => {
                ip == Ipv4Addr::BROADCAST || (net.prefix_len() < 31 && ip == net.broadcast())
            }
            (IpNet::V6(_), IpAddr::V6(ip)) => ip.to_ipv4_mapped().is_some(),
            _ => true,
        };
        let is_software = |ip| SOFTWARE_SUBNET.contains(&ip);
        let is_loopback =
            ip.is_loopback() && !(is_software(self.address.addr()) && is_software(ip));
        !(special || ip.is_unspecified() || ip.is_multicast() || is_loopback)
    }

    pub(crate) fn is_on_link(&self, ip: IpAddr) -> bool {
        self.address.contains(&ip) || matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
    }
}

pub(crate) fn is_unicast(mac: Mac) -> bool {
    mac[0] & 1 == 0 && mac != [0; 6]
}
