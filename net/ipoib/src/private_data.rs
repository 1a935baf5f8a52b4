//! Service ids, and what IPoIB puts in the private data of SIDR and CM messages.

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::address::{FLAG_CONNECTED, MULTICAST_QPN, qpn_from_bytes, qpn_to_bytes};
use crate::header::HEADER_LEN;
use crate::{Gid, LinkAddress, Refusal, ip};

/// Linux's prefix. RFC 4755 §3.5 has 0x01, which nothing uses.
const SERVICE_PREFIX: u64 = 0x10 << 56;
/// The service that SIDR asks for to discover a host.
pub const DISCOVERY_SERVICE: u64 = service_id(MULTICAST_QPN);
/// The most lanes that a host may have; a SIDR reply has room to list this many.
pub const MAX_LANES: usize = 32;

const RECORD_VERSION: u8 = 1;
/// The first release ignores this flag, and so never asks.
const FLAG_INTRODUCES: u8 = 0x40;
const IB_MTUS: [u16; 5] = [256, 512, 1024, 2048, 4096];
/// QPs 0 and 1 are for management.
const FIRST_ORDINARY_QPN: u32 = 2;

/// The service that accepts connections for the UD QP `qpn`.
pub const fn service_id(qpn: u32) -> u64 {
    SERVICE_PREFIX | qpn as u64
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct RecordHead {
    version: u8,
    flags: u8,
    ib_mtu: U16,
    incarnation: U64,
    lanes: u8,
    resolver_qpn: [u8; 3],
}

/// What a host says of itself in every SIDR request and reply.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostRecord {
    /// Random, and new at each start: QPNs alone may repeat after a restart.
    pub incarnation: u64,
    /// Whether it accepts connections.
    pub connected: bool,
    /// Whether it passes its peers on to those that ask.
    pub introduces: bool,
    /// The InfiniBand MTU of its port, in bytes.
    pub ib_mtu: u16,
    /// The UD QP that takes ARP and neighbour discovery.
    pub resolver_qpn: u32,
    /// The UD QP of each lane: from one to [`MAX_LANES`].
    pub lanes: Vec<u32>,
}

impl HostRecord {
    /// Reads a record from private data, whose padding is ignored.
    pub fn parse(data: &[u8]) -> Result<Self, Refusal> {
        let (head, rest) = RecordHead::ref_from_prefix(data).map_err(|_| Refusal::Malformed)?;
        if head.version != RECORD_VERSION {
            return Err(Refusal::Unsupported);
        }
        let lanes = rest
            .as_chunks()
            .0
            .get(..head.lanes.into())
            .ok_or(Refusal::Malformed)?;
        let record = Self {
            incarnation: head.incarnation.get(),
            connected: head.flags & FLAG_CONNECTED != 0,
            introduces: head.flags & FLAG_INTRODUCES != 0,
            ib_mtu: head.ib_mtu.get(),
            resolver_qpn: qpn_from_bytes(head.resolver_qpn),
            lanes: lanes.iter().copied().map(qpn_from_bytes).collect(),
        };
        let ordinary = |qpn| (FIRST_ORDINARY_QPN..MULTICAST_QPN).contains(qpn);
        let valid = (1..=MAX_LANES).contains(&record.lanes.len())
            && IB_MTUS.contains(&record.ib_mtu)
            && record
                .lanes
                .iter()
                .chain([&record.resolver_qpn])
                .all(ordinary);
        if valid {
            Ok(record)
        } else {
            Err(Refusal::Malformed)
        }
    }

    /// The record as private data.
    pub fn encode(&self) -> Vec<u8> {
        let flag = |is_set, flag| if is_set { flag } else { 0 };
        let head = RecordHead {
            version: RECORD_VERSION,
            flags: flag(self.connected, FLAG_CONNECTED) | flag(self.introduces, FLAG_INTRODUCES),
            ib_mtu: self.ib_mtu.into(),
            incarnation: self.incarnation.into(),
            lanes: self.lanes.len() as u8,
            resolver_qpn: qpn_to_bytes(self.resolver_qpn),
        };
        let lanes = self.lanes.iter().copied().flat_map(qpn_to_bytes);
        head.as_bytes().iter().copied().chain(lanes).collect()
    }

    /// The link address of one lane of the host `gid`. That of lane 0 stands for the host.
    pub fn address(&self, gid: Gid, lane: usize) -> LinkAddress {
        LinkAddress::new(gid, self.lanes[lane], self.connected)
    }

    /// The lane of this host that a peer's lane `from` sends to.
    pub(crate) fn lane_for(&self, from: usize) -> usize {
        from % self.lanes.len()
    }
}

/// The private data of a connection's set-up messages (RFC 4755 §6).
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(C)]
pub struct ConnectionData {
    reserved: u8,
    qpn: [u8; 3],
    receive_size: U32,
}

impl ConnectionData {
    /// For the lane with UD QP `qpn`, which receives IP packets of up to `mtu` bytes.
    pub fn new(qpn: u32, mtu: usize) -> Self {
        let receive_size = U32::new((mtu + HEADER_LEN) as u32);
        Self {
            reserved: 0,
            qpn: qpn_to_bytes(qpn),
            receive_size,
        }
    }

    /// Reads private data, whose padding is ignored.
    pub fn parse(data: &[u8]) -> Result<Self, Refusal> {
        match Self::read_from_prefix(data) {
            Ok((data, _)) if data.mtu() >= ip::IPV4_MIN_MTU => Ok(data),
            _ => Err(Refusal::Malformed),
        }
    }

    /// The sender's UD QP.
    pub fn qpn(&self) -> u32 {
        qpn_from_bytes(self.qpn)
    }

    /// The largest IP packet that the sender receives.
    pub fn mtu(&self) -> usize {
        (self.receive_size.get() as usize).saturating_sub(HEADER_LEN)
    }
}
