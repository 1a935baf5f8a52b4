//! One JSON object per line, each way. Requests and fields may be added, never changed.
//!
//! ```text
//! {"version":1,"request":"dump_level","set":"all"}
//! {"version":1,"ok":"all"}
//! ```

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::PeerChange;
use crate::{CapturedPacket, DumpLevel, TraceClasses, TraceRecord};

/// The version of the protocol.
pub const VERSION: u32 = 1;
/// The most payload bytes that a capture can keep of a packet, which is all of them.
pub const MAX_SNAP_LEN: usize = 1 << 16;

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Versioned<T> {
    pub(super) version: u32,
    #[serde(flatten)]
    pub(super) body: T,
}

impl<T: Serialize> Versioned<T> {
    pub(super) fn line(body: T) -> Vec<u8> {
        let version = VERSION;
        crate::encoding::json_line(&Self { version, body })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "request", rename_all = "snake_case")]
pub(super) enum Request {
    Status,
    Stats,
    Neighbours,
    Resources,
    /// Answers with a [`DumpPage`] of the records numbered `from` and up.
    Dump {
        #[serde(default)]
        from: u64,
    },
    DumpLevel {
        set: Option<DumpLevel>,
    },
    /// The classes that stay on when no client is tracing.
    TraceClasses {
        set: Option<TraceClasses>,
    },
    /// Switches `classes` on until this client goes. With `history`, reading starts at the oldest
    /// record in each ring.
    TraceStart {
        classes: TraceClasses,
        #[serde(default)]
        history: bool,
    },
    TraceRead,
    /// Captures until this client goes. Only one can at a time.
    CaptureStart {
        snap_len: usize,
    },
    CaptureRead,
    /// Replaces this client's earlier ping.
    PingStart {
        address: IpAddr,
        size: u16,
    },
    /// Answers with null until there is an outcome.
    PingRead,
    /// Answers with the peers that are listed afterwards.
    Peers(PeerChange),
    /// Answers with the keys of the configuration that have changed.
    Reload,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Response<T> {
    Ok(T),
    Error(String),
}

/// A part of the dump ring, small enough not to hold other clients up.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct DumpPage<R> {
    pub(super) records: Vec<R>,
    /// How many of the records asked for were already gone.
    pub(super) overwritten: u64,
    /// Where the next page starts.
    pub(super) next: u64,
    /// The number that the next new record will get.
    pub(super) end: u64,
}

/// What was traced since the last read.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TraceBatch {
    /// Core by core, oldest first.
    pub records: Vec<TraceRecord>,
    /// Records that were overwritten before they could be read.
    pub overruns: u64,
}

/// What was captured since the last read.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CaptureBatch {
    /// Oldest first.
    pub packets: Vec<CapturedPacket>,
    /// Packets left out since the capture began, because a ring was full.
    pub missed: u64,
}
