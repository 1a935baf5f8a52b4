//! GIDs, multicast GIDs and the 20-byte link address (RFC 4391 §4 and §9.1.1, RFC 4755 §3.1).

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// The default partition, the only one that the card has.
pub const P_KEY: u16 = 0xffff;
/// The Q_Key of every UD QP on the link: what subnet managers give the broadcast group.
pub const Q_KEY: u32 = 0x0b1b;

pub(crate) const MULTICAST_QPN: u32 = 0xff_ffff;
pub(crate) const FLAG_CONNECTED: u8 = 0x80;

const FULL_MEMBER: u16 = 0x8000;
const TRANSIENT_LINK_LOCAL: u16 = 0xff12;
const IPV4_SIGNATURE: u16 = 0x401b;
const IPV6_SIGNATURE: u16 = 0x601b;
const IPV4_GROUP_MASK: u32 = (1 << 28) - 1;
const IPV6_GROUP_MASK: u128 = (1 << 80) - 1;

/// A host on the underlay. On RoCEv2 this is its IP address, IPv4 in the mapped form.
#[derive(
    Clone,
    Copy,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    FromBytes,
    IntoBytes,
    Immutable,
    KnownLayout,
    Unaligned,
)]
#[repr(transparent)]
pub struct Gid(pub [u8; 16]);

impl Gid {
    /// The underlay address.
    pub fn ip(self) -> IpAddr {
        Ipv6Addr::from(self.0).to_canonical()
    }

    /// The MGID of an IP multicast group, or of IPv4's broadcast for `255.255.255.255`.
    pub fn of_group(group: IpAddr, p_key: u16) -> Self {
        let (signature, id) = match group {
            IpAddr::V4(Ipv4Addr::BROADCAST) => (IPV4_SIGNATURE, u32::MAX.into()),
            IpAddr::V4(group) => (IPV4_SIGNATURE, (group.to_bits() & IPV4_GROUP_MASK).into()),
            IpAddr::V6(group) => (IPV6_SIGNATURE, group.to_bits() & IPV6_GROUP_MASK),
        };
        let p_key = p_key | FULL_MEMBER;
        let prefix = Ipv6Addr::new(TRANSIENT_LINK_LOCAL, signature, p_key, 0, 0, 0, 0, 0);
        Self((prefix.to_bits() | id).to_be_bytes())
    }
}

impl From<IpAddr> for Gid {
    #[inline]
    fn from(ip: IpAddr) -> Self {
        Self(crate::ip::as_ipv6(ip).octets())
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Ipv6Addr::from(self.0).fmt(f)
    }
}

impl fmt::Debug for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// The hardware address of an IPoIB interface or group: flags, a UD QPN and a GID.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    FromBytes,
    IntoBytes,
    Immutable,
    KnownLayout,
    Unaligned,
)]
#[repr(C)]
pub struct LinkAddress {
    flags: u8,
    qpn: [u8; 3],
    gid: Gid,
}

impl LinkAddress {
    /// Bytes in an address.
    pub const LEN: usize = size_of::<Self>();

    /// The address of UD QP `qpn` on a host, which may also accept connections.
    pub fn new(gid: Gid, qpn: u32, connected: bool) -> Self {
        let flags = if connected { FLAG_CONNECTED } else { 0 };
        Self {
            flags,
            qpn: qpn_to_bytes(qpn),
            gid,
        }
    }

    /// The address of an IP multicast group, or of IPv4's broadcast for `255.255.255.255`.
    pub fn of_group(group: IpAddr) -> Self {
        Self::new(Gid::of_group(group, P_KEY), MULTICAST_QPN, false)
    }

    /// The host or group.
    pub fn gid(&self) -> Gid {
        self.gid
    }

    /// The UD QP.
    pub fn qpn(&self) -> u32 {
        qpn_from_bytes(self.qpn)
    }

    /// Whether the interface accepts RC connections.
    pub fn connected(&self) -> bool {
        self.flags & FLAG_CONNECTED != 0
    }

    /// Whether this side's request wins when two cross (RFC 4755 §3.3).
    pub fn outranks(&self, other: &Self) -> bool {
        (self.qpn, self.gid) > (other.qpn, other.gid)
    }
}

/// Colon-separated bytes, as `ip neigh` prints them.
impl fmt::Display for LinkAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:02x}", self.flags)?;
        self.as_bytes()[1..]
            .iter()
            .try_for_each(|byte| write!(f, ":{byte:02x}"))
    }
}

pub(crate) fn qpn_to_bytes(qpn: u32) -> [u8; 3] {
    let [_, bytes @ ..] = qpn.to_be_bytes();
    bytes
}

pub(crate) fn qpn_from_bytes([high, middle, low]: [u8; 3]) -> u32 {
    u32::from_be_bytes([0, high, middle, low])
}
