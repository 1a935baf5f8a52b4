//! What the two ends agree on. A request is a key. A reply is a [`Reply`], and then a small value.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::Duration;

use pmd::verbs::QpOptions;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

pub const SERVER_HOST: u8 = 1;
pub const SERVER: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(192, 0, 2, SERVER_HOST), 7174);
pub const MAX_KEY: usize = 256;
/// A longer value is read rather than sent.
pub const MAX_SMALL_VALUE: usize = 1024;
pub const MAX_VALUE: usize = 1 << 20;
/// How long a peer may be silent before its connection is closed.
const KEEPALIVE: Duration = Duration::from_secs(3);

/// Where a value lies in the server's memory. For an unknown key it is empty.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Reply {
    pub address: U64,
    pub key: U32,
    pub len: U32,
}

/// The ACK timeout of 268 ms suits peers in software, which share their CPUs.
pub fn options() -> QpOptions {
    QpOptions::reliable().keepalive(KEEPALIVE).ack_timeout(16)
}
