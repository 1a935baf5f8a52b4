//! Counters, traces, QP dumps and the control socket that serves them.
//!
//! Each polling core and the control thread write to a [`Probe`] of their own, without locks. The
//! control thread also publishes slower facts to the [`Hub`]. Readers use the hub alone, so they
//! get answers whatever state the device and its threads are in. [`control`] serves it on a socket,
//! [`dump`] keeps what failed QPs leave, and the hub's [`Inventory`] lists those that live.
//!
//! Internal to bnxt-pmd: this interface may change in any release.

#![forbid(unsafe_code)]

mod cache;
mod completion;
pub mod control;
mod counters;
pub mod dump;
mod encoding;
mod error;
mod hub;
mod lock;
pub mod log;
pub mod metrics;
mod ping;
mod probe;
mod resources;
mod serve;
mod stats;
mod status;
mod worker;

pub use cache::{CacheDomain, CacheOccupancy};
pub use completion::{Class, CompletionStatus, Direction};
pub use counters::{Counter, DropReason, Gauge};
pub use dump::{DumpLevel, Field, MrRecord, QpRecord, QueueRecord};
pub use error::Error;
pub use hub::Hub;
pub use ping::{PingOutcome, PingRequest};
pub use probe::{CapturedPacket, Failure, Probe, TraceClasses, TraceRecord};
pub use resources::{
    Inventory, ListenerResource, Listing, Meter, PeerResource, QpResource, RegionResource,
    Resources, Traffic,
};
pub use stats::{Buffers, Completions, CoreStats, RETRANSMISSIONS, Stats, Tally};
pub use status::{Layer, Neighbour, State, Status};
