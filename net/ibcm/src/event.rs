//! What a manager tells the owners of its listeners, connections and lookups.

use std::any::TypeId;
use std::net::IpAddr;

use crate::{LookupStatus, QpSettings, RejectReason};

/// Who made a listener, connection or lookup, and so gets its events. The manager only hands it
/// back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Owner(TypeId);

impl Owner {
    /// The token of the client whose type is `T`.
    pub const fn of<T: 'static>() -> Self {
        Self(TypeId::of::<T>())
    }
}

/// Names a listener.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ListenerId(pub(crate) u32);

/// Names a connection. It is our communication id on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnectionId(pub(crate) u32);

/// Names a SIDR lookup that we began.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LookupId(pub(crate) u32);

/// All that is needed to answer a peer's lookup. The manager keeps nothing, so it may be dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LookupToken {
    pub(crate) peer: IpAddr,
    pub(crate) transaction: u64,
    pub(crate) request_id: u32,
    pub(crate) service_id: u64,
}

/// Where a datagram service receives.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LookupAnswer {
    /// Its UD queue pair.
    pub qpn: u32,
    /// That queue pair's Q_Key.
    pub qkey: u32,
    /// At most 136 bytes.
    pub private_data: Vec<u8>,
}

/// Why a lookup has no answer.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum LookupError {
    /// The peer said no, with 136 bytes of private data.
    #[error("the peer refused: {0}")]
    Refused(LookupStatus, Vec<u8>),
    /// Every repeat went unanswered.
    #[error("the peer did not answer")]
    TimedOut,
}

/// Why a connection ended, when its owner did not end it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CloseReason {
    /// The peer sent a REJ.
    #[error("the peer rejected the connection: {reason}")]
    Rejected {
        /// The reason that it gave.
        reason: RejectReason,
        /// 148 bytes.
        private_data: Vec<u8>,
    },
    /// The peer sent a DREQ, which has been answered.
    #[error("the peer disconnected")]
    Disconnected {
        /// 220 bytes.
        private_data: Vec<u8>,
    },
    /// Every repeat of our REQ, REP or keepalive probe went unanswered.
    #[error("the peer did not answer")]
    TimedOut,
    /// The owner left a REQ or REP without an answer for too long.
    #[error("the application did not answer in time")]
    Unanswered,
    /// The peer offered one queue pair for two connections, so it has restarted or forgotten one.
    #[error("the peer reused the queue pair of a stale connection")]
    Stale,
    /// The peer answered a keepalive probe, and does not have the connection.
    #[error("the peer no longer has the connection, so it has restarted")]
    Forgotten,
}

/// Something that happened.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    /// Whom it is for.
    pub owner: Owner,
    /// The other host.
    pub peer: IpAddr,
    /// What it is.
    pub kind: EventKind,
}

/// The kinds of [`Event`]. Private data has no length on the wire, so it comes padded with zeros.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum EventKind {
    /// A peer wants to connect: accept or reject. It has 92 bytes of private data.
    Request {
        id: ConnectionId,
        listener: ListenerId,
        service_id: u64,
        qp: QpSettings,
        private_data: Vec<u8>,
    },
    /// The peer accepted: confirm or reject. It has 196 bytes of private data.
    Reply {
        id: ConnectionId,
        qp: QpSettings,
        private_data: Vec<u8>,
    },
    /// A connection that we accepted may be sent on. It has the RTU's 224 bytes of private data, or
    /// none if a packet came first.
    Established {
        id: ConnectionId,
        private_data: Vec<u8>,
    },
    /// The connection is gone and its id is void: destroy its queue pair.
    Closed {
        id: ConnectionId,
        reason: CloseReason,
    },
    /// A peer asks where a service receives; each repeat comes as another event. It has 216 bytes
    /// of private data.
    LookupRequest {
        token: LookupToken,
        listener: ListenerId,
        service_id: u64,
        private_data: Vec<u8>,
    },
    /// A lookup of ours has ended.
    LookupDone {
        id: LookupId,
        result: Result<LookupAnswer, LookupError>,
    },
}

impl EventKind {
    /// The connection that it is about.
    pub fn connection(&self) -> Option<ConnectionId> {
        match *self {
            Self::Request { id, .. }
            | Self::Reply { id, .. }
            | Self::Established { id, .. }
            | Self::Closed { id, .. } => Some(id),
            Self::LookupRequest { .. } | Self::LookupDone { .. } => None,
        }
    }
}
