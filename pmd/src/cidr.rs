//! An address with a prefix length.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use bnxt_fabric::environment::{cidr, parse_cidr};
use ipnet::IpNet;

use crate::Error;

/// An IPv4 or IPv6 address with its subnet's prefix length, as in `192.0.2.1/24`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Cidr(pub(crate) IpNet);

impl Cidr {
    /// Fails if the prefix is longer than the address.
    pub fn new(addr: IpAddr, prefix_len: u8) -> Result<Self, Error> {
        cidr(addr, prefix_len).map(Self).map_err(Error::invalid)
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
        parse_cidr(text).map(Self).map_err(Error::invalid)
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
