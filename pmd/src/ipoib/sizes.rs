//! How a core's buffers are shared out, so that no one use can starve the others.

use super::Mode;
use crate::pools::PoolSizes;

/// With the driver's reserve, these two fill their rings exactly.
pub(super) const DATAGRAM_SEND_DEPTH: u32 = 383;
pub(super) const CONNECTION_SEND_DEPTH: u32 = 127;
/// Small buffers kept for fragments, broadcast copies and ICMP errors.
pub(super) const COPY_RESERVE: usize = 4;

const MAX_DATAGRAM_RECEIVES: usize = 511;
const MAX_SHARED_RECEIVES: usize = 255;
const MAX_BACKLOG: usize = 256;
const MAX_WAITING: usize = 256;
const MAX_COPYING: usize = 64;

/// The bounds of one core that depend on the size of its pools.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sizes {
    pub datagram_receives: ReceiveSizes,
    /// All zero in datagram mode.
    pub shared_receives: ReceiveSizes,
    /// The most sends outstanding on a connection that a large packet may join.
    pub large_window: u32,
    /// The most small packets that wait for a neighbour, path or connection.
    pub waiting: usize,
    /// How many small packets a large one counts as, among those.
    pub large_weight: usize,
    /// The most packets that wait to be copied to peers or fragmented.
    pub copying: usize,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct ReceiveSizes {
    pub depth: u32,
    /// No buffers are posted while this many packets wait for the application.
    pub backlog: usize,
}

impl Sizes {
    /// The shortest backlog at which a receive queue gets no more buffers.
    pub fn least_backlog(&self) -> usize {
        match self.shared_receives.backlog {
            0 => self.datagram_receives.backlog,
            shared => shared.min(self.datagram_receives.backlog),
        }
    }

    pub fn new(pools: PoolSizes, mode: Mode) -> Self {
        let receives = |buffers: usize, most: usize| ReceiveSizes {
            depth: most.min(buffers / 2) as u32,
            backlog: MAX_BACKLOG.min(buffers / 4),
        };
        let shared_buffers = if mode == Mode::Connected {
            pools.large
        } else {
            0
        };
        let waiting = MAX_WAITING.min(pools.small / 4);
        let large_share = (pools.large / 4).max(1);
        Self {
            datagram_receives: receives(pools.small, MAX_DATAGRAM_RECEIVES),
            shared_receives: receives(shared_buffers, MAX_SHARED_RECEIVES),
            large_window: large_share as u32,
            waiting,
            large_weight: waiting.div_ceil(large_share),
            copying: MAX_COPYING.min(pools.small / 8),
        }
    }
}
