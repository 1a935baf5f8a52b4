//! Keeping the receive queues full.

use std::cell::Cell;

use bnxt_dma::Pool;
use bnxt_ipoib::header::{
    CONNECTED_MTU, GRH_LEN, HEADER_LEN, RC_RECEIVE_OFFSET, UD_RECEIVE_OFFSET,
};

use super::DataPath;
use crate::ipoib::sizes::{COPY_RESERVE, ReceiveSizes, Sizes};
use crate::poller::Receiver;
use crate::pools::SMALL_PAYLOAD;

/// Buffers are posted once this fraction of a queue is empty, which saves doorbells.
const REFILL_FRACTION: u32 = 8;
const MAX_REFILL_THRESHOLD: u32 = 16;

/// Where a receive queue's buffers come from.
struct Supply<'a> {
    pool: &'a Pool,
    /// How many buffers stay in the pool.
    spared: usize,
    /// The part of each buffer that the card may write.
    offset: usize,
    len: usize,
    sizes: ReceiveSizes,
}

impl Supply<'_> {
    /// Sets `reserve` to what the pool still owes. Returns whether the queue is left short.
    #[inline(always)]
    fn top_up(&self, queue: Option<Receiver>, backlog: usize, reserve: &Cell<usize>) -> bool {
        let Some(mut queue) = queue else { return false };
        let threshold = (self.sizes.depth / REFILL_FRACTION).clamp(1, MAX_REFILL_THRESHOLD);
        if queue.room() >= threshold && backlog < self.sizes.backlog {
            let available = self.pool.free().saturating_sub(self.spared);
            queue.fill(self.pool, self.offset, self.len, available as u32);
        }
        // The backlog's buffers come back as it is read.
        reserve.set((queue.room() as usize).saturating_sub(backlog) + self.spared);
        queue.room() >= threshold
    }
}

impl DataPath {
    /// Posts receive buffers, and keeps from the application those that are still lacking: two
    /// hosts that spent all theirs on sending would wait for each other for ever.
    #[inline(never)]
    pub(super) fn refill(&mut self) {
        let (pools, backlog) = (&*self.pools, self.inbound.packets.len());
        let supply = Supply {
            pool: &pools.small,
            spared: COPY_RESERVE,
            offset: UD_RECEIVE_OFFSET,
            len: GRH_LEN + SMALL_PAYLOAD,
            sizes: self.sizes.datagram_receives,
        };
        let mut lacks_buffers = supply.top_up(
            self.poller.receiver(self.datagram_qp),
            backlog,
            &pools.small_reserve,
        );
        if let Some(srq) = self.srq {
            let supply = Supply {
                pool: &pools.large,
                spared: 0,
                offset: RC_RECEIVE_OFFSET,
                len: HEADER_LEN + CONNECTED_MTU,
                sizes: self.sizes.shared_receives,
            };
            lacks_buffers |= supply.top_up(
                self.poller.shared_receiver(srq),
                backlog,
                &pools.large_reserve,
            );
        }
        self.inbound.lacks_buffers = lacks_buffers;
        // Looped-back packets fill the backlog, or empty a pool, and leave no queue short.
        if self.sockets.is_some()
            && (lacks_buffers
                || backlog >= self.sizes.datagram_receives.backlog
                || pools.large.free() <= pools.large_reserve.get())
        {
            self.drop_unread_backlog();
        }
    }

    /// Whether a queue has no receive, so that no completion will prompt the next refill.
    pub(super) fn is_starved(&mut self) -> bool {
        let (datagrams, shared) = self.posted_by_queue();
        self.inbound.lacks_buffers
            && self.inbound.packets.len() < self.sizes.datagram_receives.backlog
            && (datagrams == 0 || shared == 0 && self.srq.is_some())
    }

    pub(super) fn posted_receives(&mut self) -> usize {
        let (datagrams, shared) = self.posted_by_queue();
        (datagrams + shared) as usize
    }

    fn posted_by_queue(&mut self) -> (u32, u32) {
        let Sizes {
            datagram_receives,
            shared_receives,
            ..
        } = self.sizes;
        let posted = |queue: Option<Receiver>, depth| queue.map_or(0, |queue| depth - queue.room());
        let shared = posted(
            self.srq.and_then(|srq| self.poller.shared_receiver(srq)),
            shared_receives.depth,
        );
        let datagrams = self.poller.receiver(self.datagram_qp);
        (posted(datagrams, datagram_receives.depth), shared)
    }
}
