//! Posting sends: a guard that writes them and rings once, when it is dropped.

use bnxt_dma::{Packet, Shelf, Slot};
use bnxt_driver::queues::{DoorbellWriter, Position, Request, SendRing, Sge};
use bnxt_hsi::wqe::flags::SIGNAL;

use super::qp::{SendNote, fit};
use super::{Common, Poller, QueueHandle};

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

impl Poller {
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
    pub(crate) fn sender(&mut self, qp: QueueHandle) -> Option<Sender<'_>> {
        let qp = self.qps.get::<{ fit::POSTING }>(qp.0)?;
        Some(Sender {
            datagram: &qp.state.datagram,
            first: qp.state.sq.posted(),
            last: None,
            is_signalled: false,
            ring: &mut qp.state.sq,
            shelf: &mut qp.sends,
            common: &mut self.common,
        })
    }
}

/// A batch of sends on one QP.
///
/// The card is always asked to complete the last one, so that no buffer waits for later traffic.
#[derive(Debug)]
pub(crate) struct Sender<'poller> {
    ring: &'poller mut SendRing,
    shelf: &'poller mut Shelf<SendNote>,
    common: &'poller mut Common,
    /// The number of the first request.
    first: u32,
    /// The last request, unless it has been rung.
    last: Option<Position>,
    /// Whether that is known to ask for a CQE already.
    is_signalled: bool,
    datagram: &'poller bool,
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
        *self.datagram
    }

    /// The poller's probe.
    #[inline(always)]
    pub(crate) fn probe(&self) -> &bnxt_diag::Probe {
        &self.common.probe
    }

    /// Rings, as dropping it would, but inlined.
    #[inline(always)]
    pub(crate) fn submit(mut self) {
        if let Some(last) = self.last.take() {
            if !self.is_signalled {
                self.ring.signal(last);
            }
            self.ring.ring(&mut self.common.ringer);
        }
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
            packets: &mut Vec<crate::Packet>,
            count: usize,
            request: impl Fn() -> Request,
        ) {
            let request = request();
            for crate::Packet(packet) in packets.drain(..count) {
                let number = ring.posted();
                let wqe = ring.post(&request, Sge::at(packet.iova(), packet.len() as u32));
                note_send(shelf.slot(number), &request, 0, wqe, Some(packet));
            }
        }
        if count > 0 {
            assert!(count <= self.room() as usize);
            debug_assert!(
                packets[..count]
                    .iter()
                    .all(|packet| packet.0.space() == self.space())
            );
            post_all(self.ring, self.shelf, packets, count, request);
            self.common.packets += count;
            (self.last, self.is_signalled) = (Some(self.newest()), false);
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
        let data = Sge::at(packet.iova(), packet.len() as u32);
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
        data: Sge,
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

    /// Posts `request` on each of `segments`, with ids counting up from `id`, or on none.
    #[inline(always)]
    pub(crate) fn post_all(
        &mut self,
        request: &Request,
        id: u64,
        segments: impl ExactSizeIterator<Item = Sge>,
    ) -> Result<(), Refusal> {
        if segments.len() > self.room() as usize {
            return Err(Refusal::Full);
        }
        if segments.len() > 0 {
            self.last = write_sends(self.ring, self.shelf, request, id, segments);
            self.is_signalled = request.flags & SIGNAL != 0;
        }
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
        let number = self.ring.posted();
        let wqe = post(self.ring);
        self.last = Some(wqe);
        self.is_signalled = request.flags & SIGNAL != 0;
        note_send(self.shelf.slot(number), request, id, wqe, packet);
    }
}

#[inline(always)]
fn note_send(
    slot: &mut Slot<SendNote>,
    request: &Request,
    id: u64,
    wqe: Position,
    packet: Option<Packet>,
) {
    let signalled = request.flags & SIGNAL != 0;
    let quiet = u16::from(!signalled && packet.is_none());
    slot.note = SendNote {
        id,
        wqe,
        kind: request.kind(),
        signalled,
        quiet,
    };
    if let Some(packet) = packet {
        slot.put(Some(packet));
    }
}

/// As parameters, the ring and the shelf are known not to overlap the memory that they write, so
/// the loop keeps their state in registers.
#[inline]
fn write_sends(
    ring: &mut SendRing,
    shelf: &mut Shelf<SendNote>,
    request: &Request,
    first_id: u64,
    segments: impl Iterator<Item = Sge>,
) -> Option<Position> {
    let (first, mut id, mut last) = (ring.posted(), first_id, None);
    for segment in segments {
        let number = ring.posted();
        let wqe = ring.post(request, segment);
        note_send(shelf.slot(number), request, id, wqe, None);
        (id, last) = (id.wrapping_add(1), Some(wqe));
    }
    if request.flags & SIGNAL == 0 {
        // A queue is less than 2^15 deep.
        shelf.slot(first).note.quiet = ring.posted().wrapping_sub(first) as u16;
    }
    last
}

/// It only makes a call, because a drop too large to inline would force the guard out of registers.
impl Drop for Sender<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        #[inline(never)]
        fn outlined(ring: &mut SendRing, last: Position, ringer: &mut DoorbellWriter) {
            ring.signal(last);
            ring.ring(ringer);
        }
        if let Some(last) = self.last {
            outlined(self.ring, last, &mut self.common.ringer);
        }
    }
}
