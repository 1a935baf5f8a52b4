//! The bounds on the underlay's tables, queues and waits.

use std::time::Duration;

/// Peers that are watched at once. Nothing from the wire can displace one.
pub const MAX_PEERS: usize = 8192;
/// Hosts that are remembered only because they asked for us. The oldest makes way.
pub const MAX_LEARNED: usize = 256;
/// Answers are dropped while this many frames wait to be fetched.
pub const MAX_WAITING_ANSWERS: usize = 64;
/// Our own solicitations are put off while this many frames wait, so a flood cannot crowd them out.
pub const MAX_WAITING_FRAMES: usize = 256;
/// The time between solicitations, and between announcements.
pub const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// Unanswered solicitations after which a next hop is unreachable.
pub const MAX_SOLICITATIONS: u8 = 5;
/// The time between solicitations after that.
pub const UNREACHABLE_INTERVAL: Duration = Duration::from_secs(3);
/// How long a MAC address is trusted before it is asked for again.
pub const REFRESH_INTERVAL: Duration = Duration::from_secs(30);
/// Announcements at the start and after the link comes up.
pub const ANNOUNCEMENTS: u8 = 3;
