//! Posting receives: a guard that writes them and rings once, when it is dropped.

use bnxt_dma::{Packet, Pool, Shelf};
use bnxt_driver::queues::{DoorbellWriter, ReceiveRing, Sge};

use super::qp::{ReceiveNote, fill, fit};
use super::srq::Srq;
use super::{Common, Poller, QueueHandle, Refusal, Refused};

impl Poller {
    /// Opens a batch of receives, unless the QP has no queue of its own, is winding down or is gone.
    #[inline(always)]
    pub(crate) fn receiver(&mut self, qp: QueueHandle) -> Option<Receiver<'_>> {
        let own = self.own_queues.get::<{ fit::POSTING }>(qp.0)?;
        let queue = Queue::Own(&mut own.ring, &mut own.shelf);
        Some(Receiver::new(queue, &mut self.common, own.datagram))
    }

    /// Opens a batch of receives on an SRQ, unless it is gone.
    #[inline(always)]
    pub(crate) fn shared_receiver(&mut self, srq: QueueHandle) -> Option<Receiver<'_>> {
        let srq = Srq::find(&mut self.srqs, srq).filter(|_| self.shut.is_none())?;
        Some(Receiver::new(Queue::Shared(srq), &mut self.common, false))
    }
}

#[derive(Debug)]
enum Queue<'poller> {
    Own(&'poller mut ReceiveRing, &'poller mut Shelf<ReceiveNote>),
    Shared(&'poller mut Srq),
}

impl Queue<'_> {
    #[inline(always)]
    fn reborrow(&mut self) -> Queue<'_> {
        match self {
            Self::Own(ring, shelf) => Queue::Own(ring, shelf),
            Self::Shared(srq) => Queue::Shared(srq),
        }
    }

    #[inline(always)]
    fn ring(&self, ringer: &mut DoorbellWriter) {
        match self {
            Self::Own(ring, _) => ring.ring(ringer),
            Self::Shared(srq) => srq.ring.ring(ringer),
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
            self.queue.ring(&mut self.common.ringer);
        }
    }

    /// Whether it is the own queue of a UD QP.
    #[inline(always)]
    pub(crate) fn is_datagram(&self) -> bool {
        self.datagram
    }

    /// How many more receives fit.
    #[inline(always)]
    pub(crate) fn room(&self) -> u32 {
        match &self.queue {
            Queue::Own(ring, _) => ring.room(),
            Queue::Shared(srq) => srq.room(),
        }
    }

    /// Posts up to `count` fresh buffers, to be filled for `len` bytes from `offset` on.
    ///
    /// Returns how many the queue and the pool had room and buffers for; none, if that window does
    /// not fit the pool's buffers. Their id is 0.
    #[inline(always)]
    pub(crate) fn fill(&mut self, pool: &Pool, offset: usize, len: usize, count: u32) -> u32 {
        let fits = offset
            .checked_add(len)
            .is_some_and(|end| end <= pool.buffer_len());
        if !fits || pool.space() != self.common.space {
            return 0;
        }
        let mut filled = 0;
        for packet in pool.alloc_many(count.min(self.room()) as usize, offset) {
            self.write(Sge::at(packet.iova(), len as u32), 0, Some(packet));
            filled += 1;
        }
        self.common.packets += filled as usize;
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
        self.common.packets += 1;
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
            Queue::Own(ring, shelf) => write_receives(ring, shelf, id, buffers),
            Queue::Shared(srq) => (0..)
                .zip(buffers)
                .for_each(|(step, buffer)| srq.post(buffer, id.wrapping_add(step), None)),
        }
        Ok(())
    }

    #[inline(always)]
    fn write(&mut self, buffer: Sge, id: u64, packet: Option<Packet>) {
        match &mut self.queue {
            Queue::Own(ring, shelf) => {
                let number = ring.posted();
                ring.post(buffer);
                fill(shelf.slot(number), buffer, id, packet);
            }
            Queue::Shared(srq) => srq.post(buffer, id, packet),
        }
        self.posted = true;
    }
}

/// It only makes a call, as a sender's does.
impl Drop for Receiver<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        #[inline(never)]
        fn outlined(queue: Queue<'_>, ringer: &mut DoorbellWriter) {
            queue.ring(ringer);
        }
        if self.posted {
            outlined(self.queue.reborrow(), &mut self.common.ringer);
        }
    }
}

/// A function of its own, so that the loop keeps the ring's state in registers.
#[inline]
fn write_receives(
    ring: &mut ReceiveRing,
    shelf: &mut Shelf<ReceiveNote>,
    first_id: u64,
    buffers: impl Iterator<Item = Sge>,
) {
    let mut id = first_id;
    for buffer in buffers {
        fill(shelf.slot(ring.posted()), buffer, id, None);
        ring.post(buffer);
        id = id.wrapping_add(1);
    }
}
