//! An address with a prefix length.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;

use crate::Error;

/// An IPv4 or IPv6 address with its subnet's prefix length, as in `192.0.2.1/24`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Cidr(pub(crate) IpNet);

impl Cidr {
    /// Fails if the prefix is longer than the address.
    pub fn new(addr: IpAddr, prefix_len: u8) -> Result<Self, Error> {
        IpNet::new(addr, prefix_len).map(Self).map_err(|_| {
            let longest = IpNet::from(addr).prefix_len();
            Error::invalid(format!(
                "the prefix of {addr}/{prefix_len} is too long; use 0 to {longest}"
            ))
        })
    }

    /// The address, with its host bits.
    pub fn addr(&self) -> IpAddr {
        self.0.addr()
    }

    /// The number of bits that name the subnet.
    pub fn prefix_len(&self) -> u8 {
        self.0.prefix_len()
    }

    /// Whether `addr` is in the subnet.
    pub fn contains(&self, addr: IpAddr) -> bool {
        self.0.contains(&addr)
    }
}

impl FromStr for Cidr {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let (addr, prefix_len) = text.split_once('/').unwrap_or((text, ""));
        let addr: IpAddr = addr.trim().parse().map_err(|_| {
            Error::invalid(format!(
                "`{text}` is not an IP address with a prefix length; \
                 write it like 192.0.2.1/24 or 2001:db8::1/64"
            ))
        })?;
        let prefix_len = prefix_len.trim().parse().map_err(|_| {
            let usual = if addr.is_ipv4() { 24 } else { 64 };
            Error::invalid(format!(
                "`{text}` needs a prefix length; write it like {addr}/{usual}"
            ))
        })?;
        Self::new(addr, prefix_len)
    }
}

impl fmt::Display for Cidr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Debug for Cidr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
