//! How peers are named.

use std::net::IpAddr;

use bnxt_driver::queues::Destination;
use bnxt_fabric::{Path, PathsId};

/// What one end of a connection must tell the other, when they connect by hand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Endpoint {
    /// Its address on the Ethernet, which is its RoCEv2 GID.
    pub address: IpAddr,
    /// Its queue pair's number.
    pub qpn: u32,
    /// The sequence number of the first packet that it will send.
    pub psn: u32,
    /// The largest path MTU that it takes, in bytes. The connection uses the smaller of the two.
    pub mtu: u16,
}

impl Endpoint {
    /// The endpoint that a peer has described.
    pub fn new(address: IpAddr, qpn: u32, psn: u32, mtu: u16) -> Self {
        Self {
            address,
            qpn,
            psn,
            mtu,
        }
    }
}

/// The way to a host, for datagrams. It stays usable while any clone exists.
///
/// It is for the cores of the [`Nic`](crate::Nic) that resolved it, until that is reopened. On any
/// other, posting a datagram to it fails with [`InvalidInput`](crate::ErrorKind::InvalidInput).
#[derive(Clone, Debug)]
pub struct Host(pub(super) Path);

impl Host {
    /// Its address on the Ethernet.
    pub fn ip(&self) -> IpAddr {
        self.0.route().destination
    }

    /// Whether it must be resolved again: the host has moved to another Ethernet address, or the
    /// NIC has been closed or reopened.
    #[inline]
    pub fn is_stale(&self) -> bool {
        self.0.is_stale()
    }

    /// The datagram queue pair `qpn` on this host, which takes datagrams with `qkey`.
    #[inline]
    pub fn address(&self, qpn: u32, qkey: u32) -> Address<'_> {
        let destination = Destination {
            ah_id: self.0.ah().0,
            qpn,
            qkey,
        };
        Address {
            destination,
            issuer: self.0.issuer(),
            host: std::marker::PhantomData,
        }
    }
}

/// Where a datagram goes.
#[derive(Clone, Copy, Debug)]
pub struct Address<'host> {
    pub(super) destination: Destination,
    pub(super) issuer: PathsId,
    host: std::marker::PhantomData<&'host Host>,
}
