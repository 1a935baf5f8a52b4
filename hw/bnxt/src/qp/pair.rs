//! A queue pair.

use std::sync::Arc;

use super::receive::Intake;
use super::{Evidence, QpInfo, QpReport, RecvQueue, SendQueue};
use crate::queues::{DoorbellWriter, ReceiveRing, RingError, SendRing, SendShape};
use crate::{
    CqId, Device, DoorbellPage, Error, PdId, QpKind, QpSpec, QpState, Qpn, Receive, SrqId,
    Transition,
};

const STEP: &str = "creating a QP";

/// Where a QP's receives come from.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the variants explain the fields")]
pub enum ReceiveConfig {
    /// A queue of its own for `depth` receives, with at least `sges` in each.
    Own { depth: u32, sges: u32 },
    /// The [`Srq`](super::Srq) with this id and handle.
    Shared { id: SrqId, handle: u64 },
}

/// A QP to make.
#[derive(Clone, Copy, Debug)]
pub struct QpConfig<'a> {
    /// Its service.
    pub kind: QpKind,
    /// Its protection domain.
    pub pd: PdId,
    /// The page that it is rung through.
    pub page: &'a DoorbellPage,
    /// What its CQEs, and so its owner's [`Queues`](super::Queues), call it. Not 0.
    pub handle: u64,
    /// Where its sends complete.
    pub send_cq: CqId,
    /// Where its receives complete.
    pub receive_cq: CqId,
    /// The most requests outstanding on its send queue.
    pub send_depth: u32,
    /// The SGEs that each of those must have room for.
    pub send_sges: u32,
    /// The bytes of inline data that each must have room for.
    pub inline: u32,
    /// Its receives.
    pub receives: ReceiveConfig,
    /// Whether requests may name any of the device's memory by its bus address, as pools need.
    pub reserved_lkey: bool,
}

/// What a QP has carried. Polls count what it receives, and its owner what it sends.
///
/// Its own queues number their requests, so those need no counting.
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs)]
// Each message and its bytes lie apart, or the compiler adds to them with vector instructions.
#[repr(C)]
pub struct QpTraffic {
    pub received: u64,
    pub sent_bytes: u64,
    pub received_bytes: u64,
    pub sent: u64,
}

impl QpTraffic {
    #[inline(always)]
    pub(super) fn count_receive(&mut self, length: u32) {
        self.received += 1;
        self.received_bytes += u64::from(length);
    }
}

/// A queue pair. If it is dropped instead of destroyed, it lasts as long as its device.
// The fields that every message needs come first.
#[derive(Debug)]
#[repr(C, align(64))]
pub struct Qp<B> {
    state: QpState,
    is_datagram: bool,
    /// What it has carried.
    pub traffic: QpTraffic,
    /// Its send queue.
    pub sq: SendQueue<B>,
    /// Its receive queue, unless it uses an SRQ.
    pub rq: Option<RecvQueue<B>>,
    pub(super) info: QpInfo,
    pub(super) evidence: Evidence,
}

impl<B> Qp<B> {
    /// Makes one in [`QpState::Reset`].
    pub fn new(device: &mut Device, config: &QpConfig) -> Result<Self, Error> {
        let (sq, rq) = rings(device, config).map_err(Error::ring(STEP))?;
        let (receive, srq) = match (config.receives, &rq) {
            (ReceiveConfig::Shared { id, handle }, _) => (Receive::Shared(id), Some(handle)),
            (_, rq) => (
                Receive::Own(rq.as_ref().expect("it has its own").into()),
                None,
            ),
        };
        let spec = QpSpec {
            kind: config.kind,
            pd: config.pd,
            doorbell_page: config.page.index(),
            handle: config.handle,
            send_cq: config.send_cq,
            receive_cq: config.receive_cq,
            send: (&sq).into(),
            receive,
            inline: sq.max_inline() as u32,
            reserved_lkey: config.reserved_lkey,
        };
        let qpn = match device.create_qp(&spec) {
            Ok(qpn) => qpn,
            Err(error) => return Err(error.releasing(|| release(sq, rq))),
        };
        let info = QpInfo {
            qpn,
            handle: config.handle,
            kind: config.kind,
            wqe_mode: device.format().wqe_mode,
            send_cq: config.send_cq,
            receive_cq: config.receive_cq,
            srq,
            peer: None,
            mtu: device.info().path_mtu,
        };
        let qp = Self::from_rings(sq, rq, info);
        if qp.is_datagram {
            device.watch_datagrams(qpn, Arc::clone(&qp.sq.progress));
        }
        Ok(qp)
    }

    /// Makes one, and takes it as far as it can go without a peer: see [`Device::initialize_qp`].
    pub fn open(device: &mut Device, config: &QpConfig) -> Result<Self, Error> {
        let mut qp = Self::new(device, config)?;
        match device.initialize_qp(qp.qpn()) {
            Ok(transition) => qp.apply(transition),
            Err(error) => {
                let error = device.unwind_qp(qp.qpn(), error);
                return Err(error.releasing(|| qp.release()));
            }
        }
        Ok(qp)
    }

    pub(super) fn from_rings(mut sq: SendRing, mut rq: Option<ReceiveRing>, info: QpInfo) -> Self {
        sq.set_id(info.qpn.0);
        if let Some(rq) = &mut rq {
            rq.set_id(info.qpn.0);
        }
        Self {
            state: QpState::Reset,
            is_datagram: info.kind.is_datagram(),
            traffic: QpTraffic::default(),
            sq: SendQueue::new(sq),
            rq: rq.map(RecvQueue::new),
            info,
            evidence: Evidence::default(),
        }
    }

    /// Destroys it, and drops its buffers. Its CQs may still hold entries: see
    /// [`Cq::discard`](super::Cq::discard).
    pub fn destroy(mut self, device: &mut Device) -> Result<(), Error> {
        device.destroy_qp(self.qpn())?;
        self.forget_requests();
        self.release();
        Ok(())
    }

    fn release(self) {
        release(self.sq.ring, self.rq.map(|rq| rq.ring));
    }

    /// Its number.
    #[inline(always)]
    pub fn qpn(&self) -> Qpn {
        self.info.qpn
    }

    /// What it is.
    #[inline(always)]
    pub fn info(&self) -> &QpInfo {
        &self.info
    }

    /// Whether it is a UD QP or QP1.
    #[inline(always)]
    pub fn is_datagram(&self) -> bool {
        self.is_datagram
    }

    /// Its state, as far as the host knows.
    #[inline(always)]
    pub fn state(&self) -> QpState {
        self.state
    }

    /// How it ended, if it has.
    pub fn evidence(&self) -> &Evidence {
        &self.evidence
    }

    /// What a dump says of it.
    pub fn report(&self) -> QpReport {
        let mut evidence = self.evidence.clone();
        if !self.state.has_failed() {
            evidence.state = self.state;
        }
        QpReport {
            info: self.info,
            evidence,
        }
    }

    /// Follows what [`Device::modify_qp`] did. A QP that has failed meanwhile stays so.
    ///
    /// A reset forgets all requests, and [`Cq::discard`](super::Cq::discard) must follow on both
    /// CQs. The error state is entered by [`Cq::flush_qp`](super::Cq::flush_qp) instead.
    pub fn apply(&mut self, transition: Transition) {
        (self.info.peer, self.info.mtu) = (transition.peer, transition.mtu);
        if let Some(psn) = transition.send_psn {
            self.sq.ring.connect(psn, transition.mtu.into());
        }
        if transition.state == QpState::Reset {
            self.forget_requests();
            self.evidence = Evidence::default();
            self.set_state(QpState::Reset);
        } else if !self.state.has_failed() && !transition.state.has_failed() {
            self.set_state(transition.state);
        }
    }

    /// Takes a QP that can send to [`QpState::Sqd`], on the host alone: the card goes on with what
    /// has been posted.
    pub fn close_send_queue(&mut self) {
        if self.state == QpState::Rts {
            self.set_state(QpState::Sqd);
        }
    }

    pub(super) fn set_state(&mut self, state: QpState) {
        self.state = state;
        let intake = self.intake();
        if let Some(rq) = &mut self.rq {
            rq.intake = intake;
        }
    }

    /// What its receive queue, or its SRQ, takes for it now.
    #[inline(always)]
    pub(super) fn intake(&self) -> Intake {
        match self.state {
            QpState::Rtr | QpState::Rts | QpState::Sqd => Intake::of(self.is_datagram),
            state if state.has_failed() => Intake::Closed,
            _ => Intake::NotYet,
        }
    }

    /// Its own receive queue, unless it has failed.
    #[inline(always)]
    pub fn open_receive_queue(&mut self) -> Option<&mut RecvQueue<B>> {
        self.rq.as_mut().filter(|rq| rq.intake != Intake::Closed)
    }

    fn forget_requests(&mut self) {
        self.sq.reset();
        if let Some(rq) = &mut self.rq {
            rq.reset();
        }
    }

    /// Makes good its doorbells, after [`Event::DoorbellsLost`](crate::Event::DoorbellsLost).
    pub fn ring_again(&self, doorbell: &mut DoorbellWriter) {
        if self.state.has_failed() {
            return;
        }
        if self.sq.outstanding() > 0 {
            self.sq.ring(doorbell);
        }
        if let Some(rq) = self.rq.as_ref().filter(|rq| rq.ring.outstanding() > 0) {
            rq.ring(doorbell);
        }
    }

    /// Keeps its buffers out of use for good, as the card could not be stopped.
    pub fn leak_buffers(&mut self) {
        self.sq.slots.leak_buffers();
        if let Some(rq) = &mut self.rq {
            rq.slots.leak_buffers();
        }
    }
}

fn rings(device: &Device, config: &QpConfig) -> Result<(SendRing, Option<ReceiveRing>), RingError> {
    let (dma, format) = (device.dma(), device.format());
    let shape = SendShape {
        depth: config.send_depth,
        sges: config.send_sges,
        inline: config.inline,
        reliable: !config.kind.is_datagram(),
    };
    let sq = SendRing::new(dma, format, shape)?;
    let ReceiveConfig::Own { depth, sges } = config.receives else {
        return Ok((sq, None));
    };
    match ReceiveRing::new(dma, format.wqe_mode, depth, sges) {
        Ok(rq) => Ok((sq, Some(rq))),
        Err(error) => {
            sq.release();
            Err(error)
        }
    }
}

fn release(sq: SendRing, rq: Option<ReceiveRing>) {
    sq.release();
    if let Some(rq) = rq {
        rq.release();
    }
}
