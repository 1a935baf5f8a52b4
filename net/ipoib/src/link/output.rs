//! What a [`Link`](super::Link) asks of its owner, and what it tells the lanes.

use std::net::IpAddr;

use crate::introduction::Introduction;
use crate::private_data::ConnectionData;
use crate::resolution::Message;
use crate::{Gid, LinkAddress};

/// Names a connection, from its request on. Never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnectionId(pub u64);

/// What is needed to make one end of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Endpoint {
    /// The connection.
    pub id: ConnectionId,
    /// The lane whose CQ and SRQ the QP uses.
    pub lane: usize,
    /// For the REQ or REP, and the RTU.
    pub private_data: ConnectionData,
}

/// Something to do, or to report.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each variant describes its fields")]
pub enum Action {
    /// Send this host one SIDR request for the discovery service, with our record.
    Probe(Gid),
    /// Ask `host` for a connection to `service_id`.
    Connect {
        endpoint: Endpoint,
        host: Gid,
        service_id: u64,
        path_mtu: u16,
    },
    /// Send an empty message on this connection, so that it fails if the peer is dead.
    Keepalive(ConnectionId),
    /// Close this connection, or give up the attempt. The link has forgotten it.
    Close(ConnectionId),
    /// `host` has been discovered, or has `restarted`; datagrams to it hold up to `datagram_mtu`.
    Found {
        host: Gid,
        restarted: bool,
        datagram_mtu: usize,
    },
    /// This host does not answer probes.
    Silent(Gid),
    /// This host is no longer a known peer.
    Forgotten(Gid),
}

/// A message for a peer's resolver QP.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Datagram {
    /// The peer.
    pub host: Gid,
    /// Its resolver QP.
    pub qpn: u32,
    /// What to send.
    pub message: Payload,
}

/// What resolver QPs send each other.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Payload {
    /// ARP or neighbour discovery.
    Resolution(Message),
    /// A query to a hub, or its answer.
    Introduction(Introduction),
}

impl Payload {
    /// The datagram, from its IPoIB header on.
    pub fn encode(&self) -> Vec<u8> {
        match self {
            Self::Resolution(message) => message.encode(),
            Self::Introduction(message) => message.encode(),
        }
    }
}

/// A change to a lane's copy of the tables. `None` removes the entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Update {
    /// How to reach a peer.
    Peer(Gid, Option<PeerView>),
    /// Which peer has an address.
    Neighbour(IpAddr, Option<Resolution>),
    /// The listed peers have had time to answer, so broadcasts need wait no longer.
    GroupReady,
}

/// A peer, as one lane sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PeerView {
    /// The address of the peer's lane that this lane sends to.
    pub address: LinkAddress,
    /// The largest IP packet in a datagram.
    pub datagram_mtu: usize,
    /// How unicast packets travel.
    pub transport: Transport,
}

/// How a lane sends unicast packets to a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each variant describes its fields")]
pub enum Transport {
    /// As datagrams.
    Datagram,
    /// On a connection, which the lane must ask for.
    Unconnected,
    /// On a connection that is being made; once it is `overdue`, senders should not wait for it.
    Connecting { overdue: bool },
    /// On connection `id`, in packets of up to `mtu` bytes.
    Connected { id: ConnectionId, mtu: usize },
    /// Not at all, until the back-off after a failed attempt has passed.
    Unreachable,
}

/// What a lane knows of a neighbour's address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each variant describes its fields")]
pub enum Resolution {
    /// It has been asked for; once it is `overdue`, senders should not wait for it.
    Pending { overdue: bool },
    /// It belongs to `host`. If `stale`, the lane asks again when it next uses the entry.
    Known { host: Gid, stale: bool },
}
