//! The bounds on a manager's tables, queues and waits, besides those in its configuration.

use std::time::Duration;

/// Listeners at once.
pub const MAX_LISTENERS: usize = 1024;
/// Lookups of ours at once.
pub const MAX_LOOKUPS: usize = 4096;
/// Peers' requests that are not yet established. More are dropped, to be repeated by their senders.
/// They never take over half of the connection table.
pub const MAX_HALF_OPEN: usize = 512;
/// Of those, from one peer. It never gets over half of them.
pub const MAX_HALF_OPEN_PER_PEER: usize = 64;
/// Requests are dropped while this many events wait to be fetched.
pub const MAX_WAITING_EVENTS: usize = 1024;
/// Datagrams that wait to be fetched. More are dropped, as the wire might drop them.
pub const MAX_WAITING_MADS: usize = 8192;
/// DREQs that are being repeated. Any more are sent once.
pub const MAX_DISCONNECTS: usize = 4096;
/// Ended connections that are remembered, so that a late copy of a REQ makes no new one.
pub const MAX_TIMEWAIT: usize = 4096;
/// How long they are remembered.
pub const TIMEWAIT: Duration = Duration::from_secs(30);
/// How long an owner may take over a REQ or REP, and the most that a peer's MRA can win.
pub const ANSWER_LIMIT: Duration = Duration::from_secs(60);
