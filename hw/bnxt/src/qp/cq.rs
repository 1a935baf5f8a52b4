//! A completion queue, and what its owner supplies to a poll.

use std::collections::VecDeque;

use super::flush::PendingFlush;
use super::{Failed, Pause, Qp, SendCompletion, Srq};
use crate::queues::{CompletionRing, DoorbellWriter, RecvCompletion};
use crate::{Arm, Arming, CompletionChannel, CqId, Device, DoorbellPage, Error, Qpn};

/// Finds the queues that complete on a CQ. A handle comes from the card, and may have any value.
pub trait Queues<B> {
    /// The QP with this handle.
    fn qp(&mut self, handle: u64) -> Option<&mut Qp<B>>;

    /// The SRQ with this handle.
    fn srq(&mut self, _handle: u64) -> Option<&mut Srq<B>> {
        None
    }

    /// The SRQ of a QP that is gone, to which the card may yet hand a receive back.
    fn former_srq(&mut self, _qp: u64) -> Option<u64> {
        None
    }
}

/// A QP that has a CQ to itself.
impl<B> Queues<B> for Qp<B> {
    fn qp(&mut self, handle: u64) -> Option<&mut Self> {
        (handle == self.info.handle).then_some(self)
    }
}

/// Hears of completions. Each work request ends in exactly one of the first three calls, except
/// that a send which succeeds unsignalled ends in none, and its buffer is dropped.
///
/// If a call panics, the next poll goes on with the completion after that one.
pub trait Handler<B> {
    /// A signalled request of a send queue succeeded.
    fn sent(&mut self, qp: u64, id: u64, completion: SendCompletion, buffer: Option<B>);

    /// A message arrived, or an RDMA write with an immediate did.
    fn received(
        &mut self,
        qp: u64,
        qpn: Qpn,
        id: u64,
        completion: &RecvCompletion,
        buffer: Option<B>,
    );

    /// A request failed or was flushed.
    fn failed(&mut self, qp: u64, failed: Failed, buffer: Option<B>);

    /// The QP must be stopped and flushed. This comes once, before any of its requests fail.
    fn qp_failed(&mut self, qp: u64);

    /// Whether the poll must end now, as there is no room for another completion.
    #[inline(always)]
    fn is_full(&self) -> bool {
        false
    }

    /// A CQE fitted no request.
    fn refused(&mut self) {}

    /// A message arrived behind such a CQE, and its receive is reported as flushed.
    fn withheld(&mut self) {}

    /// [`Cq::poll_one`] met a success, of a send or else of a receive, after `consumed` CQEs.
    fn traced(&mut self, _is_send: bool, _cq: CqId, _consumed: u64) {}
}

/// What a CQ has completed, for its owner to read and clear.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// The requests of send queues that succeeded, signalled or not.
    pub sends: u32,
    /// The receives that succeeded.
    pub receives: usize,
}

/// A completion queue. If it is dropped instead of destroyed, it lasts as long as its device.
#[derive(Debug)]
pub struct Cq {
    pub(super) ring: CompletionRing,
    pub(super) doorbell: DoorbellWriter,
    /// Its successes.
    pub counts: Counts,
    /// How many buffers its queues hold, if the owner adds those that it posts.
    pub buffers: usize,
    pub(super) flushes: VecDeque<PendingFlush>,
    arming: Arming,
}

impl Cq {
    /// Makes one that holds `capacity` entries. Allow one for each QP, beyond its requests.
    ///
    /// When armed, it notifies `channel`, or without one causes an [`Event`](crate::Event).
    pub fn new(
        device: &mut Device,
        page: &DoorbellPage,
        channel: Option<&CompletionChannel>,
        capacity: u32,
    ) -> Result<Self, Error> {
        let ring =
            CompletionRing::new(device.dma(), capacity).map_err(Error::ring("creating a CQ"))?;
        match device.create_cq_on(channel, (&ring).into(), page.index()) {
            Ok(id) => Ok(Self {
                arming: device.arming(id)?,
                ..Self::from_ring(ring, id, page.writer())
            }),
            Err(error) => Err(error.releasing(|| ring.release())),
        }
    }

    pub(super) fn from_ring(mut ring: CompletionRing, id: CqId, doorbell: DoorbellWriter) -> Self {
        ring.set_id(id.0);
        Self {
            ring,
            doorbell,
            counts: Counts::default(),
            buffers: 0,
            flushes: VecDeque::new(),
            arming: Arming::default(),
        }
    }

    /// Makes room for `qps` to be flushed at once, so that failures allocate nothing either.
    pub fn reserve_flushes(&mut self, qps: usize) {
        self.flushes.reserve(qps);
    }

    /// Destroys one that no QP uses.
    pub fn destroy(self, device: &mut Device) -> Result<(), Error> {
        device.destroy_cq(self.id())?;
        self.ring.release();
        Ok(())
    }

    /// Asks for one notification of the next such CQE. Look at the CQ again afterwards, as one may
    /// have come just before.
    #[inline]
    pub fn arm(&mut self, arm: Arm) {
        self.arming.arm(&self.ring, arm, &mut self.doorbell);
    }

    /// Makes good its doorbells, after [`Event::DoorbellsLost`](crate::Event::DoorbellsLost).
    pub fn ring_again(&mut self) {
        self.ring.ring(&mut self.doorbell);
        self.arming.ring_again(&self.ring, &mut self.doorbell);
    }

    /// What firmware calls it.
    pub fn id(&self) -> CqId {
        CqId(self.ring.id())
    }

    /// The entries in its ring.
    pub fn size(&self) -> u32 {
        self.ring.size()
    }

    /// Whether a CQE waits.
    #[inline]
    pub fn has_cqe(&self) -> bool {
        self.ring.head().is_written()
    }

    /// Whether a poll would find a CQE or a flush.
    #[inline]
    pub fn has_work(&self) -> bool {
        self.has_cqe() || self.is_flushing()
    }

    /// Starts [`polled`](Self::polled) from 0.
    #[inline(always)]
    pub fn begin_poll(&mut self) {
        self.ring.begin_poll();
    }

    /// How many CQEs have been consumed since [`begin_poll`](Self::begin_poll).
    #[inline(always)]
    pub fn polled(&self) -> usize {
        self.ring.polled()
    }

    /// Reports completions, flushes included, until there are no more or the handler is full.
    #[inline(always)]
    pub fn poll<B>(&mut self, queues: &mut impl Queues<B>, handler: &mut impl Handler<B>) {
        // A card that wrote CQEs without end must not hold the caller.
        let budget = self.size() as usize;
        self.begin_poll();
        while !handler.is_full()
            && self.poll_successes(queues, budget, handler) == Pause::SlowPath
            && self.polled() < budget
        {
            self.poll_one(queues, handler);
        }
        while self.is_flushing() && self.flush_next(queues, handler).is_some() {}
    }

    /// Counts a buffer that leaves its queue.
    #[inline(always)]
    pub(super) fn hand_back<B>(&mut self, buffer: Option<B>) -> Option<B> {
        if buffer.is_some() {
            self.buffers = self.buffers.wrapping_sub(1);
        }
        buffer
    }
}
