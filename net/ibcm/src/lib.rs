//! InfiniBand connection management and SIDR, without I/O.
//!
//! One [`Manager`] serves a host. Give it what arrives on QP1 with [`Manager::receive`], call
//! [`Manager::tick`] regularly, send what [`Manager::poll_transmit`] returns and hand each
//! [`Event`] to its [`Owner`]. A peer is named by its underlay address, which on RoCEv2 is its GID.
//!
//! | Active side | Message | Passive side |
//! |---|---|---|
//! | [`Manager::connect`] | REQ | [`EventKind::Request`]: make a QP and take it to RTS |
//! | [`EventKind::Reply`]: take the QP to RTS | REP | [`Manager::accept`] |
//! | [`Manager::confirm`] | RTU | [`EventKind::Established`] |
//! | [`Manager::close`] | DREQ | [`EventKind::Closed`] |
//!
//! A connection ends for its owner exactly once: by a call of [`Manager::close`] or
//! [`Manager::reject`], or by an [`EventKind::Closed`].
//!
//! Internal to bnxt-pmd: this interface may change in any release.

#![forbid(unsafe_code)]

mod codes;
mod event;
pub mod mad;
mod manager;
pub mod rdma_cm;
mod settings;

pub use codes::{LookupStatus, Mtu, RejectReason};
pub use event::{
    CloseReason, ConnectionId, Event, EventKind, ListenerId, LookupAnswer, LookupError, LookupId,
    LookupToken, Owner,
};
pub use manager::{Counters, Error, Manager, limits};
pub use settings::{Config, Endpoint, QpSettings};

/// The queue pair that sends and receives management datagrams.
pub const GSI_QPN: u32 = 1;
/// The Q_Key of every management datagram.
pub const GSI_QKEY: u32 = 0x8001_0000;
