//! Posting: guards that write work requests and ring once, when they are dropped.

use bnxt_dma::{Packet, Pool, Shelf};
use bnxt_driver::queues::{Position, ReceiveRing, Request, Segment, SendRing};
use bnxt_hsi::wqe::flags::SIGNAL;

use super::qp::{Entry, ReceiveNote, SendNote, fill};
use super::srq::Srq;
use super::{Common, Handle, Lane};

/// Why a work request was not posted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    /// The queue is full.
    Full,
    /// The packet belongs to another device, where its address means something else.
    Foreign,
    /// The data is too long to go inline.
    TooLong,
}

/// A packet that was not posted.
#[derive(Debug)]
pub(crate) struct Refused(pub Packet, pub Refusal);

impl Lane {
    /// Makes sure that queues which the keeper has made, connected or stopped since the last poll
    /// are known as such.
    #[inline(always)]
    pub(crate) fn catch_up(&mut self) -> &mut Self {
        if self.common.mailbox.needs_attention() {
            self.take_orders();
        }
        self
    }

    /// Opens a batch of sends, unless the QP is not connected yet, is winding down or is gone.
    #[inline(always)]
    pub(crate) fn sender(&mut self, qp: Handle) -> Option<Sender<'_>> {
        let qp = Entry::find_for(&mut self.qps, qp, |keys| keys.send)?;
        Some(Sender {
            datagram: qp.state.datagram,
            first: qp.state.sq.posted(),
            last: None,
            ring: &mut qp.state.sq,
            shelf: &mut qp.sends,
            common: &mut self.common,
        })
    }

    /// Opens a batch of receives, unless the QP has no queue of its own, is winding down or is gone.
    #[inline(always)]
    pub(crate) fn receiver(&mut self, qp: Handle) -> Option<Receiver<'_>> {
        let qp = Entry::find_for(&mut self.qps, qp, |keys| keys.receive)?;
        let queue = Queue::Own(qp.state.rq.as_mut()?, &mut qp.receives);
        Some(Receiver::new(queue, &mut self.common, qp.state.datagram))
    }

    /// Opens a batch of receives on an SRQ, unless it is gone.
    #[inline(always)]
    pub(crate) fn shared_receiver(&mut self, srq: Handle) -> Option<Receiver<'_>> {
        let srq = Srq::find(&mut self.srqs, srq).filter(|_| self.shut.is_none())?;
        Some(Receiver::new(Queue::Shared(srq), &mut self.common, false))
    }
}

/// A batch of sends on one QP.
///
/// The card is always asked to complete the last one, so that no buffer waits for later traffic.
#[derive(Debug)]
pub(crate) struct Sender<'lane> {
    ring: &'lane mut SendRing,
    shelf: &'lane mut Shelf<SendNote>,
    common: &'lane mut Common,
    /// The number of the first request.
    first: u32,
    last: Option<Position>,
    datagram: bool,
}

impl Sender<'_> {
    /// How many more requests fit.
    #[inline(always)]
    pub(crate) fn room(&self) -> u32 {
        self.ring.room()
    }

    /// How many requests the batch has.
    #[inline(always)]
    pub(crate) fn count(&self) -> u32 {
        self.ring.posted().wrapping_sub(self.first)
    }

    /// Whether the QP takes datagrams, and nothing else.
    #[inline(always)]
    pub(crate) fn is_datagram(&self) -> bool {
        self.datagram
    }

    /// The lane's probe.
    #[inline(always)]
    pub(crate) fn probe(&self) -> &bnxt_diag::Probe {
        &self.common.probe
    }

    /// Ends the batch without ringing. [`resume`](Self::resume) must follow, on a later sender.
    #[inline(always)]
    pub(crate) fn pause(mut self) {
        self.last = None;
    }

    /// Rings for paused batches, of which one had a request and none has been rung since.
    #[inline(always)]
    pub(crate) fn resume(mut self) {
        self.last = Some(self.newest());
    }

    /// The space that a packet must belong to.
    #[inline(always)]
    pub(crate) fn space(&self) -> bnxt_dma::SpaceId {
        self.common.space
    }

    /// Posts the first `count` packets, for which the caller has checked [`room`](Self::room) and
    /// [`space`](Self::space). `request` makes the request that each is posted with.
    #[inline(always)]
    pub(crate) fn post_checked(
        &mut self,
        packets: &mut Vec<crate::Packet>,
        count: usize,
        request: impl Fn() -> Request,
    ) {
        /// In a function of its own, with one way out of the loop, the queue stays in registers.
        #[inline(never)]
        fn post_all(
            ring: &mut SendRing,
            shelf: &mut Shelf<SendNote>,
            common: &mut Common,
            packets: &mut Vec<crate::Packet>,
            count: usize,
            request: impl Fn() -> Request,
        ) {
            let (request, first, last) = (request(), ring.posted(), None);
            let datagram = false;
            let sender = Sender {
                ring,
                shelf,
                common,
                first,
                last,
                datagram,
            };
            let mut sender = std::mem::ManuallyDrop::new(sender);
            for crate::Packet(packet) in packets.drain(..count) {
                debug_assert!(packet.space() == sender.space());
                let data = Segment::at(packet.iova(), packet.len() as u32);
                sender.write(
                    &request,
                    0,
                    Some(packet),
                    #[inline(always)]
                    |ring| ring.post(&request, data),
                );
            }
        }
        if count > 0 {
            assert!(count <= self.room() as usize);
            post_all(self.ring, self.shelf, self.common, packets, count, request);
            self.common.packets += count;
            self.last = Some(self.newest());
        }
    }

    #[inline(always)]
    fn newest(&self) -> Position {
        self.shelf.note(self.ring.posted().wrapping_sub(1)).wqe
    }

    /// Posts a request on the packet's window.
    #[inline(always)]
    pub(crate) fn post(
        &mut self,
        request: &Request,
        id: u64,
        packet: Packet,
    ) -> Result<(), Refused> {
        if self.room() == 0 {
            return Err(Refused(packet, Refusal::Full));
        }
        if packet.space() != self.common.space {
            return Err(Refused(packet, Refusal::Foreign));
        }
        let data = Segment::at(packet.iova(), packet.len() as u32);
        self.common.packets += 1;
        self.write(
            request,
            id,
            Some(packet),
            #[inline(always)]
            |ring| ring.post(request, data),
        );
        Ok(())
    }

    /// Posts a request on part of a registered region, which the card checks against its key.
    #[inline(always)]
    pub(crate) fn post_registered(
        &mut self,
        request: &Request,
        id: u64,
        data: Segment,
    ) -> Result<(), Refusal> {
        if self.room() == 0 {
            return Err(Refusal::Full);
        }
        self.write(
            request,
            id,
            None,
            #[inline(always)]
            |ring| ring.post(request, data),
        );
        Ok(())
    }

    /// Posts a send or a write with a copy of `data` in the request itself.
    #[inline(always)]
    pub(crate) fn post_inline(
        &mut self,
        request: &Request,
        id: u64,
        data: &[u8],
    ) -> Result<(), Refusal> {
        if data.len() > self.ring.max_inline() {
            return Err(Refusal::TooLong);
        }
        if self.room() == 0 {
            return Err(Refusal::Full);
        }
        self.write(
            request,
            id,
            None,
            #[inline(always)]
            |ring| ring.post_inline(request, data),
        );
        Ok(())
    }

    #[inline(always)]
    fn write(
        &mut self,
        request: &Request,
        id: u64,
        packet: Option<Packet>,
        post: impl FnOnce(&mut SendRing) -> Position,
    ) {
        let slot = self.shelf.slot(self.ring.posted());
        let wqe = post(self.ring);
        if packet.is_some() {
            slot.put(packet);
        }
        self.last = Some(wqe);
        slot.note = SendNote {
            id,
            wqe,
            kind: request.kind(),
            signalled: request.flags & SIGNAL != 0,
        };
    }
}

impl Drop for Sender<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(last) = self.last {
            self.ring.signal(last);
            self.ring.ring(&mut self.common.ringer);
        }
    }
}

#[derive(Debug)]
enum Queue<'lane> {
    Own(&'lane mut ReceiveRing, &'lane mut Shelf<ReceiveNote>),
    Shared(&'lane mut Srq),
}

/// A batch of receives on one queue.
#[derive(Debug)]
pub(crate) struct Receiver<'lane> {
    queue: Queue<'lane>,
    common: &'lane mut Common,
    posted: bool,
    datagram: bool,
}

impl<'lane> Receiver<'lane> {
    #[inline(always)]
    fn new(queue: Queue<'lane>, common: &'lane mut Common, datagram: bool) -> Self {
        Self {
            queue,
            common,
            posted: false,
            datagram,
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
            self.write(Segment::at(packet.iova(), len as u32), 0, Some(packet));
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
            Segment::at(packet.iova(), packet.capacity() as u32),
            id,
            Some(packet),
        );
        Ok(())
    }

    /// Posts part of a registered region, which the card checks against its key.
    #[inline(always)]
    pub(crate) fn post_registered(&mut self, id: u64, buffer: Segment) -> Result<(), Refusal> {
        if self.room() == 0 {
            return Err(Refusal::Full);
        }
        self.write(buffer, id, None);
        Ok(())
    }

    #[inline(always)]
    fn write(&mut self, buffer: Segment, id: u64, packet: Option<Packet>) {
        match &mut self.queue {
            Queue::Own(ring, shelf) => {
                fill(shelf.slot(ring.posted()), buffer, id, packet);
                ring.post(buffer);
            }
            Queue::Shared(srq) => srq.post(buffer, id, packet),
        }
        self.posted = true;
    }
}

impl Drop for Receiver<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        match &self.queue {
            _ if !self.posted => {}
            Queue::Own(ring, _) => ring.ring(&mut self.common.ringer),
            Queue::Shared(srq) => srq.ring.ring(&mut self.common.ringer),
        }
    }
}
