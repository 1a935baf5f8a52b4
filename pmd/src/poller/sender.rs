//! Posting sends: a guard that writes them and rings once, when it is dropped.

use bnxt_dma::Packet;
use bnxt_driver::QpState;
use bnxt_driver::qp::SendQueue;
use bnxt_driver::queues::{Position, Request, Sge};

use super::{Common, Poller, Qp, QueueHandle};

/// Why a work request was not posted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    /// The queue is full.
    Full,
    /// The packet belongs to another device, where its address means something else.
    Foreign,
    /// The data is too long to go inline.
    TooLong,
    /// The list has more SGEs than a WQE holds.
    TooManySges,
}

/// A packet that was not posted.
#[derive(Debug)]
pub(crate) struct Refused(pub Packet, pub Refusal);

impl Poller {
    /// Opens a batch of sends, unless the QP is not connected yet, has failed or is gone.
    #[inline(always)]
    pub(crate) fn sender(&mut self, qp: QueueHandle) -> Option<Sender<'_>> {
        let qp = self.queues.qps.get(qp.0)?;
        if qp.state() != QpState::Rts {
            std::hint::cold_path();
            return None;
        }
        Some(Sender {
            count: 0,
            silent: 0,
            bytes: 0,
            last: None,
            is_signalled: false,
            qp,
            common: &mut self.common,
        })
    }
}

/// A batch of sends on one QP.
///
/// The card is always asked to complete the last one, so that no buffer waits for later traffic.
#[derive(Debug)]
pub(crate) struct Sender<'poller> {
    qp: &'poller mut Qp,
    common: &'poller mut Common,
    /// How many requests it has.
    count: u32,
    /// How many of the latest are unsignalled, and have no buffer.
    silent: u32,
    /// Summed here, where it can stay in a register.
    bytes: u64,
    /// The last request, unless it has been rung.
    last: Option<Position>,
    /// Whether that is known to ask for a CQE already.
    is_signalled: bool,
}

impl Sender<'_> {
    /// How many more requests fit.
    #[inline(always)]
    pub(crate) fn room(&self) -> u32 {
        self.qp.sq.room()
    }

    /// How many requests the batch has.
    #[inline(always)]
    pub(crate) fn count(&self) -> u32 {
        self.count
    }

    /// Whether the QP takes datagrams, and nothing else.
    #[inline(always)]
    pub(crate) fn is_datagram(&self) -> bool {
        self.qp.is_datagram()
    }

    /// The poller's probe.
    #[inline(always)]
    pub(crate) fn probe(&self) -> &bnxt_diag::Probe {
        &self.common.probe
    }

    /// Rings, as dropping it would, but inlined.
    #[inline(always)]
    pub(crate) fn submit(self) {
        if let Some(last) = self.last {
            self.common.count_sent(self.qp, self.count, self.bytes);
            if !self.is_signalled {
                self.qp.sq.signal(last);
            }
            self.qp.sq.ring(&mut self.common.doorbell);
        }
        std::mem::forget(self);
    }

    /// Ends the batch without ringing. [`resume`](Self::resume) must follow, on a later sender.
    #[inline(always)]
    pub(crate) fn pause(self) {
        self.common.count_sent(self.qp, self.count, self.bytes);
        std::mem::forget(self);
    }

    /// Rings for paused batches, of which one had a request and none has been rung since.
    #[inline(always)]
    pub(crate) fn resume(mut self) {
        self.last = Some(self.qp.sq.newest());
    }

    /// The space that a packet must belong to.
    #[inline(always)]
    pub(crate) fn space(&self) -> bnxt_dma::SpaceId {
        self.common.space
    }

    /// Posts the first `count` packets, for which the caller has checked [`room`](Self::room) and
    /// [`space`](Self::space), and counts their bytes. `request` makes the request for each.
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
            sq: &mut SendQueue<Packet>,
            packets: &mut Vec<crate::Packet>,
            count: usize,
            request: impl Fn() -> Request,
        ) {
            let buffers = packets
                .drain(..count)
                .map(|crate::Packet(packet)| (window(&packet), packet));
            sq.post_buffers(&request(), buffers);
        }
        if count > 0 {
            assert!(count <= self.room() as usize);
            debug_assert!(
                packets[..count]
                    .iter()
                    .all(|packet| packet.0.space() == self.space())
            );
            post_all(&mut self.qp.sq, packets, count, request);
            self.common.cq.buffers += count;
            (self.last, self.is_signalled) = (Some(self.qp.sq.newest()), false);
            (self.count, self.silent) = (self.count + count as u32, 0);
        }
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
        self.count_bytes(packet.len() as u64);
        let wqe = self.qp.sq.post(request, id, window(&packet), Some(packet));
        self.common.cq.buffers += 1;
        self.posted(request, wqe);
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
        self.count_bytes(data.len.into());
        let wqe = self.qp.sq.post(request, id, data, None);
        self.posted_without_buffer(request, wqe);
        Ok(())
    }

    /// Whether [`post_list`](Self::post_list) can take the packet and that many SGEs after it.
    #[inline(always)]
    pub(crate) fn check_list(&self, packet: Option<&Packet>, sges: usize) -> Result<(), Refusal> {
        if sges + usize::from(packet.is_some()) > self.qp.sq.max_sges() {
            Err(Refusal::TooManySges)
        } else if packet.is_some_and(|packet| packet.space() != self.common.space) {
            Err(Refusal::Foreign)
        } else if self.room() == 0 {
            Err(Refusal::Full)
        } else {
            Ok(())
        }
    }

    /// Posts a request on the packet's window and then `sges`, which have passed
    /// [`check_list`](Self::check_list).
    #[inline(always)]
    pub(crate) fn post_list(
        &mut self,
        request: &Request,
        id: u64,
        packet: Option<Packet>,
        sges: impl Iterator<Item = Sge>,
    ) {
        self.common.cq.buffers += usize::from(packet.is_some());
        let sges = packet.as_ref().map(window).into_iter().chain(sges);
        let wqe = self.qp.sq.post_gather(request, id, sges, packet);
        self.posted(request, wqe);
    }

    /// Posts a send or a write with a copy of `data` in the request itself.
    #[inline(always)]
    pub(crate) fn post_inline(
        &mut self,
        request: &Request,
        id: u64,
        data: &[u8],
    ) -> Result<(), Refusal> {
        if data.len() > self.qp.sq.max_inline() {
            return Err(Refusal::TooLong);
        }
        if self.room() == 0 {
            return Err(Refusal::Full);
        }
        self.count_bytes(data.len() as u64);
        let wqe = self.qp.sq.post_inline(request, id, data);
        self.posted_without_buffer(request, wqe);
        Ok(())
    }

    /// Posts `request` on each of `sges`, with ids counting up from `id`, or on none.
    #[inline(always)]
    pub(crate) fn post_all(
        &mut self,
        request: &Request,
        id: u64,
        sges: impl ExactSizeIterator<Item = Sge>,
    ) -> Result<(), Refusal> {
        if sges.len() > self.room() as usize {
            return Err(Refusal::Full);
        }
        if sges.len() > 0 {
            (self.count, self.silent) = (self.count + sges.len() as u32, 0);
            self.last = self.qp.sq.post_each(request, id, sges);
            self.is_signalled = request.is_signalled();
        }
        Ok(())
    }

    /// Adds to the batch's bytes. The calls that post a list leave that to their caller, which has
    /// summed it already.
    #[inline(always)]
    pub(crate) fn count_bytes(&mut self, bytes: u64) {
        self.bytes += bytes;
    }

    #[inline(always)]
    fn posted(&mut self, request: &Request, wqe: Position) {
        (self.last, self.is_signalled) = (Some(wqe), request.is_signalled());
        (self.count, self.silent) = (self.count + 1, 0);
    }

    #[inline(always)]
    fn posted_without_buffer(&mut self, request: &Request, wqe: Position) {
        if request.is_signalled() {
            if self.silent > 0 {
                let end = self.qp.sq.posted().wrapping_sub(1);
                self.qp.sq.mark_silent(end.wrapping_sub(self.silent), end);
            }
            self.posted(request, wqe);
        } else {
            (self.last, self.is_signalled) = (Some(wqe), false);
            (self.count, self.silent) = (self.count + 1, self.silent + 1);
        }
    }
}

impl Common {
    /// Counts a batch of `count` requests.
    #[inline(always)]
    fn count_sent(&mut self, qp: &mut Qp, count: u32, bytes: u64) {
        qp.traffic.sent_bytes += bytes;
        self.sent_bytes += bytes;
        self.sent = self.sent.wrapping_add(count);
    }
}

#[inline(always)]
fn window(packet: &Packet) -> Sge {
    Sge::at(packet.iova(), packet.len() as u32)
}

/// It only makes a call, because a drop too large to inline would force the guard out of registers.
impl Drop for Sender<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        #[inline(never)]
        fn outlined(
            qp: &mut Qp,
            common: &mut Common,
            last: Option<Position>,
            count: u32,
            bytes: u64,
        ) {
            if let Some(last) = last {
                common.count_sent(qp, count, bytes);
                qp.sq.signal(last);
                qp.sq.ring(&mut common.doorbell);
            }
        }
        outlined(self.qp, self.common, self.last, self.count, self.bytes);
    }
}

/// Comes before any doorbell but a batch's own, so that whatever is rung ends in a signalled request.
/// A request that has been rung is the card's, and is thus never written here.
pub(super) fn signal_forgotten_batch(qp: &mut Qp) {
    if qp.sq.outstanding() > 0 && !qp.sq.is_signalled(qp.sq.newest()) {
        qp.sq.signal(qp.sq.newest());
    }
}
