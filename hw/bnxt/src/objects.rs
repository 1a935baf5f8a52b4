//! The names and descriptions of what can be created on a device.

use std::net::IpAddr;

use crate::queues::{CompletionRing, ReceiveRing, RingAddress, SendRing, SharedReceiveRing};

macro_rules! ids {
    ($($(#[$meta:meta])* $name:ident;)*) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub u32);
    )*};
}

ids! {
    /// A protection domain.
    PdId;
    /// A completion queue.
    CqId;
    /// A shared receive queue.
    SrqId;
    /// A queue pair, by its number on the wire.
    Qpn;
    /// An address handle, as a UD send names it.
    AhId;
    /// A memory region's key, both local and remote.
    MemoryKey;
}

impl Qpn {
    /// The number of the QP for management datagrams.
    pub const GSI: Self = Self(1);
}

/// The Q_Key of management datagrams.
pub const GSI_QKEY: u32 = 0x8001_0000;

/// A source address in the card's GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gid {
    pub(crate) index: u16,
    pub(crate) address: IpAddr,
}

impl Gid {
    /// The address.
    pub fn address(&self) -> IpAddr {
        self.address
    }
}

/// How packets reach a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    /// Our address, of the same family as the peer's.
    pub source: Gid,
    /// The peer's address.
    pub destination: IpAddr,
    /// The MAC address of the peer, or of the router on the way.
    pub next_hop: [u8; 6],
    /// The time to live.
    pub hop_limit: u8,
    /// For IPv6; 20 bits.
    pub flow_label: u32,
    /// Replaces the one that [`Config::dscp`](crate::Config::dscp) gives.
    pub traffic_class: Option<u8>,
    /// Replaces [`Config::priority`](crate::Config::priority) in the tags of a connected QP.
    pub priority: Option<u8>,
}

impl Route {
    const DEFAULT_HOP_LIMIT: u8 = 64;

    /// A route with the usual hop limit, no flow label and the device's DSCP.
    pub fn new(source: Gid, destination: IpAddr, next_hop: [u8; 6]) -> Self {
        Self {
            source,
            destination,
            next_hop,
            hop_limit: Self::DEFAULT_HOP_LIMIT,
            flow_label: 0,
            traffic_class: None,
            priority: None,
        }
    }
}

/// What a peer may do with a region, or through a QP. The default is nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RemoteAccess {
    /// RDMA read.
    pub read: bool,
    /// RDMA write.
    pub write: bool,
    /// Atomic operations.
    pub atomic: bool,
}

/// A memory region to register. Receives and reads may always write to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MrSpec {
    /// Its protection domain.
    pub pd: PdId,
    /// The device's address of its first byte.
    pub iova: u64,
    /// Its size in bytes.
    pub len: u64,
    /// What work requests and peers call its first byte: `iova`, or that plus any whole pages.
    pub address: u64,
    /// What peers may do.
    pub access: RemoteAccess,
}

/// The memory of a CQ or an SRQ.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RingSpec {
    /// Where it is.
    pub ring: RingAddress,
    /// How many entries it has.
    pub entries: u32,
}

/// The memory of a QP's send or receive queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WorkQueueSpec {
    /// Where it is.
    pub ring: RingAddress,
    /// In WQEs; but in slots for a send queue of variable WQEs.
    pub size: u32,
    /// The most SGEs in one WQE.
    pub sges: u8,
}

impl From<&CompletionRing> for RingSpec {
    fn from(ring: &CompletionRing) -> Self {
        Self {
            ring: ring.address(),
            entries: ring.size(),
        }
    }
}

impl From<&SharedReceiveRing> for RingSpec {
    fn from(ring: &SharedReceiveRing) -> Self {
        Self {
            ring: ring.address(),
            entries: ring.size(),
        }
    }
}

impl From<&SendRing> for WorkQueueSpec {
    fn from(ring: &SendRing) -> Self {
        Self {
            ring: ring.address(),
            size: ring.size(),
            sges: ring.sges() as u8,
        }
    }
}

impl From<&ReceiveRing> for WorkQueueSpec {
    fn from(ring: &ReceiveRing) -> Self {
        Self {
            ring: ring.address(),
            size: ring.size(),
            sges: ring.sges() as u8,
        }
    }
}

/// Where a QP's receive buffers come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Receive {
    /// Its own queue.
    Own(WorkQueueSpec),
    /// A queue that it shares.
    Shared(SrqId),
}

/// The service of a QP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QpKind {
    /// RC.
    Connected {
        /// What the peer may do, as far as each region allows it too.
        access: RemoteAccess,
    },
    /// UD.
    Datagram {
        /// The key that datagrams to this QP must carry.
        qkey: u32,
    },
    /// QP1, for management datagrams. There can be one.
    Gsi,
}

impl QpKind {
    /// Whether it is UD or QP1.
    pub fn is_datagram(self) -> bool {
        !matches!(self, Self::Connected { .. })
    }
}

/// A QP as firmware is told of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QpSpec {
    /// Its service.
    pub kind: QpKind,
    /// Its protection domain.
    pub pd: PdId,
    /// The index of the doorbell page that it is rung through.
    pub doorbell_page: u32,
    /// Echoed in its completions.
    pub handle: u64,
    /// Where its sends complete.
    pub send_cq: CqId,
    /// Where its receives complete.
    pub receive_cq: CqId,
    /// Its send queue.
    pub send: WorkQueueSpec,
    /// Its receive queue.
    pub receive: Receive,
    /// The most bytes that a send carries inline.
    pub inline: u32,
    /// Whether requests may name any of the device's memory by its bus address.
    pub reserved_lkey: bool,
}

/// What an RC QP needs to receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReceiveSettings {
    /// The way to the peer.
    pub route: Route,
    /// The peer's QP.
    pub peer_qpn: u32,
    /// The first PSN that the peer will send.
    pub psn: u32,
    /// The path MTU in bytes: a power of two from 256 to 4096.
    pub mtu: u16,
    /// How many reads and atomics the peer may have in flight.
    pub read_depth: u8,
    /// The code of the time that an RNR NAK asks the peer to wait.
    pub rnr_timer: u8,
}

/// What an RC QP needs to send.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SendSettings {
    /// The first PSN to send.
    pub psn: u32,
    /// The wait for an acknowledgement is 4.096 µs times two to this power.
    pub ack_timeout: u8,
    /// How often to resend; at most 7.
    pub retries: u8,
    /// How often to resend after an RNR NAK; 7 is for ever.
    pub rnr_retries: u8,
    /// How many reads and atomics may be in flight.
    pub read_depth: u8,
}
