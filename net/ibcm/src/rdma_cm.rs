//! How Linux's rdma_cm puts IP addresses and ports into service ids and private data.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

/// The bytes that [`Header`] takes at the start of a REQ's private data.
pub const HEADER_LEN: usize = 36;
/// What is left of a REQ's private data for the application.
pub const MAX_REQUEST_DATA: usize = crate::mad::REQ_PRIVATE_LEN - HEADER_LEN;

/// `RDMA_PS_TCP`, the port space of reliable connections.
const TCP_SPACE: u16 = 0x0106;
const VERSION: u8 = 0;

/// The service id on which a reliable listener at `port` is found.
pub const fn service_id(port: u16) -> u64 {
    service_id_in(TCP_SPACE, port)
}

/// The service id of `port` in any port space.
pub const fn service_id_in(space: u16, port: u16) -> u64 {
    (space as u64) << 16 | port as u64
}

/// Both ends' addresses. The destination's port is in the service id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// The active side.
    pub source: SocketAddr,
    /// The passive side, in the same family.
    pub destination: IpAddr,
}

impl Header {
    /// A REQ's private data: this header, then `data`.
    pub fn encode(&self, data: &[u8]) -> Vec<u8> {
        let family = if self.source.is_ipv4() { 4 } else { 6 };
        let address = |ip| match ip {
            // Unlike a GID, with no ffff before it.
            IpAddr::V4(ip) => Ipv4Addr::to_ipv6_compatible(&ip).octets(),
            IpAddr::V6(ip) => Ipv6Addr::octets(&ip),
        };
        [
            &[VERSION, family << 4][..],
            &self.source.port().to_be_bytes(),
            &address(self.source.ip()),
            &address(self.destination),
            data,
        ]
        .concat()
    }

    /// Splits a REQ's private data into the header and the application's part.
    pub fn parse(private_data: &[u8]) -> Option<(Self, &[u8])> {
        let (&[version, family, port_high, port_low], rest) = private_data.split_first_chunk()?;
        let (source, rest) = rest.split_first_chunk()?;
        let (destination, data) = rest.split_first_chunk()?;
        let address = |bytes: &[u8; 16]| match (version, family >> 4) {
            (VERSION, 4) => bytes.last_chunk::<4>().copied().map(IpAddr::from),
            (VERSION, 6) => Some(IpAddr::from(*bytes)),
            _ => None,
        };
        let header = Self {
            source: SocketAddr::new(address(source)?, u16::from_be_bytes([port_high, port_low])),
            destination: address(destination)?,
        };
        Some((header, data))
    }
}
