//! Posting receives: a guard that writes them and rings once, when it is dropped.

use bnxt_dma::{Packet, Pool};
use bnxt_driver::qp::RecvQueue;
use bnxt_driver::queues::{DoorbellWriter, Sge};

use super::{Common, Phase, Poller, QueueHandle, Refusal, Refused, Srq};

impl Poller {
    /// Opens a batch of receives, unless the QP has no queue of its own, has failed or is gone.
    #[inline(always)]
    pub(crate) fn receiver(&mut self, qp: QueueHandle) -> Option<Receiver<'_>> {
        let qp = self.queues.qps.get(qp.0)?;
        let is_datagram = qp.is_datagram();
        let Some(rq) = qp.open_receive_queue() else {
            std::hint::cold_path();
            return None;
        };
        Some(Receiver::new(Queue::Own(rq), &mut self.common, is_datagram))
    }

    /// Opens a batch of receives on an SRQ, unless it is gone.
    #[inline(always)]
    pub(crate) fn shared_receiver(&mut self, srq: QueueHandle) -> Option<Receiver<'_>> {
        let is_datagram = self.queues.takes_datagrams(srq.0);
        let srq = self
            .queues
            .srqs
            .get(srq.0)
            .filter(|_| self.phase == Phase::Running)?;
        Some(Receiver::new(
            Queue::Shared(srq),
            &mut self.common,
            is_datagram,
        ))
    }
}

#[derive(Debug)]
enum Queue<'poller> {
    Own(&'poller mut RecvQueue<Packet>),
    Shared(&'poller mut Srq),
}

impl Queue<'_> {
    #[inline(always)]
    fn reborrow(&mut self) -> Queue<'_> {
        match self {
            Self::Own(rq) => Queue::Own(rq),
            Self::Shared(srq) => Queue::Shared(srq),
        }
    }

    #[inline(always)]
    fn ring(&self, doorbell: &mut DoorbellWriter) {
        match self {
            Self::Own(rq) => rq.ring(doorbell),
            Self::Shared(srq) => srq.ring(doorbell),
        }
    }
}

/// A batch of receives on one queue.
#[derive(Debug)]
pub(crate) struct Receiver<'poller> {
    queue: Queue<'poller>,
    common: &'poller mut Common,
    posted: bool,
    datagram: bool,
}

impl<'poller> Receiver<'poller> {
    #[inline(always)]
    fn new(queue: Queue<'poller>, common: &'poller mut Common, datagram: bool) -> Self {
        Self {
            queue,
            common,
            posted: false,
            datagram,
        }
    }

    /// Rings, as dropping it would, but inlined.
    #[inline(always)]
    pub(crate) fn submit(mut self) {
        if std::mem::take(&mut self.posted) {
            self.queue.ring(&mut self.common.doorbell);
        }
    }

    /// Whether datagrams may arrive there.
    #[inline(always)]
    pub(crate) fn is_datagram(&self) -> bool {
        self.datagram
    }

    /// How many more receives fit.
    #[inline(always)]
    pub(crate) fn room(&self) -> u32 {
        match &self.queue {
            Queue::Own(rq) => rq.room(),
            Queue::Shared(srq) => srq.room(),
        }
    }

    /// Posts up to `count` fresh buffers, to be filled for `len` bytes from `offset` on.
    ///
    /// Returns how many the queue and the pool had room and buffers for; none, if that window does
    /// not fit the pool's buffers. Their id is 0.
    #[inline(always)]
    pub(crate) fn fill(&mut self, pool: &Pool, offset: usize, len: usize, count: u32) -> u32 {
        self.fill_with_ids(pool, offset, len, count, |_| 0)
    }

    /// As [`fill`](Self::fill). `id` gives each buffer's id from how many came before it.
    #[inline(always)]
    pub(crate) fn fill_with_ids(
        &mut self,
        pool: &Pool,
        offset: usize,
        len: usize,
        count: u32,
        id: impl Fn(u32) -> u64,
    ) -> u32 {
        let fits = offset
            .checked_add(len)
            .is_some_and(|end| end <= pool.buffer_len());
        if !fits || pool.space() != self.common.space {
            return 0;
        }
        let mut filled = 0;
        for packet in pool.alloc_many(count.min(self.room()) as usize, offset) {
            self.write(Sge::at(packet.iova(), len as u32), id(filled), Some(packet));
            filled += 1;
        }
        self.common.cq.buffers += filled as usize;
        filled
    }

    /// Posts a packet, to be filled from the start of its window up to its capacity.
    #[inline(always)]
    pub(crate) fn post(&mut self, id: u64, packet: Packet) -> Result<(), Refused> {
        if self.room() == 0 {
            return Err(Refused(packet, Refusal::Full));
        }
        if packet.space() != self.common.space {
            return Err(Refused(packet, Refusal::Foreign));
        }
        self.common.cq.buffers += 1;
        self.write(
            Sge::at(packet.iova(), packet.capacity() as u32),
            id,
            Some(packet),
        );
        Ok(())
    }

    /// Posts part of a registered region, which the card checks against its key.
    #[inline(always)]
    pub(crate) fn post_registered(&mut self, id: u64, buffer: Sge) -> Result<(), Refusal> {
        if self.room() == 0 {
            return Err(Refusal::Full);
        }
        self.write(buffer, id, None);
        Ok(())
    }

    /// Posts one receive into all of `buffers`.
    #[inline]
    pub(crate) fn post_list(
        &mut self,
        id: u64,
        buffers: impl ExactSizeIterator<Item = Sge>,
    ) -> Result<(), Refusal> {
        if self.room() == 0 {
            return Err(Refusal::Full);
        }
        match &mut self.queue {
            Queue::Own(rq) if buffers.len() <= rq.max_sges() => rq.post_scatter(id, buffers, None),
            Queue::Shared(srq) if buffers.len() <= srq.max_sges() => {
                srq.post_scatter(id, buffers, None)
            }
            _ => return Err(Refusal::TooManySges),
        }
        self.posted = true;
        Ok(())
    }

    /// Posts each of `buffers`, with ids counting up from `id`, or none.
    #[inline(always)]
    pub(crate) fn post_all(
        &mut self,
        id: u64,
        buffers: impl ExactSizeIterator<Item = Sge>,
    ) -> Result<(), Refusal> {
        if buffers.len() > self.room() as usize {
            return Err(Refusal::Full);
        }
        self.posted |= buffers.len() > 0;
        match &mut self.queue {
            Queue::Own(rq) => rq.post_each(id, buffers),
            Queue::Shared(srq) => (0..)
                .zip(buffers)
                .for_each(|(step, buffer)| srq.post(id.wrapping_add(step), buffer, None)),
        }
        Ok(())
    }

    #[inline(always)]
    fn write(&mut self, buffer: Sge, id: u64, packet: Option<Packet>) {
        match &mut self.queue {
            Queue::Own(rq) => rq.post(id, buffer, packet),
            Queue::Shared(srq) => srq.post(id, buffer, packet),
        }
        self.posted = true;
    }
}

/// It only makes a call, as a sender's does.
impl Drop for Receiver<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        #[inline(never)]
        fn outlined(queue: Queue<'_>, doorbell: &mut DoorbellWriter) {
            queue.ring(doorbell);
        }
        if self.posted {
            outlined(self.queue.reborrow(), &mut self.common.doorbell);
        }
    }
}
