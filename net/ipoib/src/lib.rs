//! IP over InfiniBand: headers, neighbours and both modes, without I/O.
//!
//! [`Link`] is the control plane: it takes what arrived and the time, and says what to send and
//! what each lane (a core's UD QP, with its connections) should know. The rest is formats.
//! `docs/ipoib.md` specifies the protocol.
//!
//! Internal to bnxt-pmd: this interface may change in any release.

#![forbid(unsafe_code)]

mod address;
mod admission;
pub mod header;
pub mod introduction;
pub mod ip;
pub mod link;
pub mod private_data;
pub mod resolution;
mod route;

pub use address::{Gid, LinkAddress, P_KEY, Q_KEY};
pub use admission::Admission;
pub use link::Link;
pub use route::{Destination, RouteError, RouteTable, Routes};

/// Why bytes from the wire were refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    /// Too short, or a field holds a value that the format forbids.
    #[error("it is malformed")]
    Malformed,
    /// Well formed, but not something that this QP or service handles.
    #[error("its protocol or service is not supported")]
    Unsupported,
    /// The sender is neither a listed peer nor in an allowed range.
    #[error("its sender is not an allowed host")]
    NotAllowed,
    /// The sender has not told us its QPNs since one of us started.
    #[error("its sender has not been discovered yet")]
    UnknownHost,
    /// The table that it needs an entry in is full.
    #[error("the table is full")]
    NoRoom,
    /// A connection request asks for a path MTU above this port's.
    #[error("its path MTU is above this port's")]
    PathMtu,
    /// A connection request crossed ours, and ours wins.
    #[error("it crossed our own request")]
    Crossed,
    /// The link is shutting down.
    #[error("the link is closing")]
    Closing,
}
