//! Making a poller and its queues.

use std::collections::VecDeque;
use std::sync::Arc;

use bnxt_diag::Hub;
use bnxt_dma::EmptyShelf;
use bnxt_driver::queues::{
    CompletionRing, ReceiveRing, RingError, SendRing, SendShape, SharedReceiveRing,
};
use bnxt_driver::{Device, PdId, QpKind, QpSpec, Qpn, Receive};

use super::control::SharedQueue;
use super::mailbox::{Mailbox, Order};
use super::places::Places;
use super::qp::{End, IdleQp, QpState};
use super::record::Profile;
use super::srq::IdleSrq;
use super::{Common, IdlePoller, PollerControl, QueueHandle, Succeeded};
use crate::{Error, ErrorKind, Result};

/// The bounds of a poller.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PollerSizes {
    /// The most QPs, those that are winding down included.
    pub qps: u32,
    pub srqs: u32,
    /// The most work requests that the owner will have outstanding on all queues together.
    pub completions: u32,
}

/// Where a QP's receive buffers come from.
#[derive(Clone, Copy, Debug)]
pub(crate) enum ReceivePlan {
    /// A queue of its own, this deep.
    Own(u32),
    /// This SRQ of the same poller.
    Shared(QueueHandle),
}

/// A QP to make.
#[derive(Clone, Copy, Debug)]
pub(crate) struct QpPlan {
    pub kind: QpKind,
    pub send_depth: u32,
    /// The most bytes of inline data.
    pub inline: u32,
    pub receives: ReceivePlan,
}

impl PollerControl {
    /// Makes a poller for the core with index `core`, with its CQ and a doorbell page.
    pub(crate) fn new(
        device: &mut Device,
        hub: &Arc<Hub>,
        core: usize,
        pd: PdId,
        sizes: PollerSizes,
    ) -> Result<(Self, IdlePoller)> {
        let page = device.alloc_doorbell_page();
        // Each QP may add a terminal CQE.
        let capacity = sizes.completions.saturating_add(sizes.qps);
        let mut cq = CompletionRing::new(device.dma(), capacity).map_err(step("creating a CQ"))?;
        let cq_id = match device.create_cq((&cq).into(), page.index()) {
            Ok(id) => id,
            Err(error) => return Err(unwind(error, || cq.release())),
        };
        cq.set_id(cq_id.0);

        let mailbox = Arc::new(Mailbox::new(sizes));
        let keeper = Self {
            mailbox: Arc::clone(&mailbox),
            hub: Arc::clone(hub),
            core,
            pd,
            cq: cq_id,
            doorbell_page: page.index(),
            wqe_mode: device.format().wqe_mode,
            qps: Places::new(sizes.qps),
            srqs: Places::new(sizes.srqs),
            shut: false,
            has_stray_qp: false,
        };
        let common = Common {
            cq,
            ringer: page.ringer(),
            probe: hub.core_probe(core),
            mailbox,
            space: device.dma().id(),
            packets: 0,
            succeeded: Succeeded::default(),
            winding_down: VecDeque::with_capacity(sizes.qps as usize),
            latest_due: 0,
        };
        Ok((keeper, IdlePoller { common, sizes }))
    }

    /// Makes an SRQ for `depth` receives, and hands it to the core.
    pub(crate) fn create_srq(&mut self, device: &mut Device, depth: u32) -> Result<QueueHandle> {
        const STEP: &str = "creating an SRQ";
        self.check_open(STEP)?;
        let handle = self
            .srqs
            .next_handle()
            .ok_or_else(|| table_full(STEP, self.srqs.size()))?;
        let mut ring = SharedReceiveRing::new(device.dma(), depth).map_err(step(STEP))?;
        let id = match device.create_srq(self.pd, (&ring).into(), self.doorbell_page) {
            Ok(id) => id,
            Err(error) => return Err(unwind(error, || ring.release())),
        };
        ring.set_id(id.0);
        self.srqs.insert(
            handle,
            SharedQueue {
                id,
                destroyed: false,
            },
        );
        let parts = Some((ring, EmptyShelf::new(depth)));
        self.mailbox.order(Order::AdoptSrq(Box::new(IdleSrq {
            handle,
            depth,
            parts,
        })));
        Ok(handle)
    }

    /// Makes a QP and hands it to the core, which may use the handle at once.
    ///
    /// A UD QP is ready. An RC QP takes receives, and needs
    /// [`start_receiving`](Self::start_receiving) and [`start_sending`](Self::start_sending).
    pub(crate) fn create_qp(
        &mut self,
        device: &mut Device,
        plan: &QpPlan,
    ) -> Result<(QueueHandle, Qpn)> {
        const STEP: &str = "creating a QP";
        self.check_open(STEP)?;
        let handle = self
            .qps
            .next_handle()
            .ok_or_else(|| table_full(STEP, self.qps.size()))?;
        let shared = match plan.receives {
            ReceivePlan::Own(_) => None,
            ReceivePlan::Shared(srq) => Some(Receive::Shared(self.live_srq(srq)?.id)),
        };
        let mut qp = allocate(device, plan).map_err(step(STEP))?;
        let QpState { sq, rq, .. } = &*qp.state;
        let own = rq.as_ref().map(|rq| Receive::Own(rq.into()));
        let spec = QpSpec {
            kind: plan.kind,
            pd: self.pd,
            doorbell_page: self.doorbell_page,
            handle: handle.0,
            send_cq: self.cq,
            receive_cq: self.cq,
            send: sq.into(),
            receive: own
                .or(shared)
                .expect("a plan has one kind of receive queue"),
            inline: sq.max_inline() as u32,
        };
        let qpn = match device.create_qp(&spec) {
            Ok(qpn) => qpn,
            Err(error) => return Err(unwind(error, || qp.release())),
        };

        let state = &mut *qp.state;
        state.qpn = qpn.0;
        state.sq.set_id(qpn.0);
        if let Some(rq) = &mut state.rq {
            rq.set_id(qpn.0);
        }
        let profile = Profile {
            qpn,
            srq: state.srq,
            peer: None,
            mtu: device.info().path_mtu,
            state: if state.datagram { "rts" } else { "init" },
            stopped: None,
            fault: None,
        };
        self.qps.insert(handle, profile);
        self.mailbox.order(Order::AdoptQp(handle, qp));
        Ok((handle, qpn))
    }

    fn check_open(&self, step: &str) -> Result<()> {
        if self.shut {
            return Err(Error::new(
                ErrorKind::DeviceLost,
                format!("{step}: the device has stopped. Open it again"),
            ));
        }
        Ok(())
    }
}

fn allocate(device: &Device, plan: &QpPlan) -> Result<IdleQp, RingError> {
    let (dma, format) = (device.dma(), device.format());
    let datagram = !matches!(plan.kind, QpKind::Connected { .. });
    let shape = SendShape {
        depth: plan.send_depth,
        inline: plan.inline,
        reliable: !datagram,
    };
    let sq = SendRing::new(dma, format, shape)?;
    let (rq, srq) = match plan.receives {
        ReceivePlan::Shared(srq) => (None, Some(srq)),
        ReceivePlan::Own(depth) => match ReceiveRing::new(dma, format.wqe_mode, depth) {
            Ok(rq) => (Some(rq), None),
            Err(error) => {
                sq.release();
                return Err(error);
            }
        },
    };
    let end = End::default();
    Ok(IdleQp::new(QpState {
        datagram,
        sq,
        rq,
        srq,
        qpn: 0,
        end,
    }))
}

fn step(step: &'static str) -> impl Fn(RingError) -> Error {
    move |error| match error {
        RingError::Memory(error) => error.into(),
        RingError::Size { .. } => {
            Error::invalid(format!("{step}: {error}. Ask for a size in that range"))
        }
    }
}

fn table_full(step: &str, size: usize) -> Error {
    let message = format!("{step}: this core has all {size} in use. Close some, or allow more");
    Error::new(ErrorKind::Exhausted, message)
}

/// Releases the memory of a queue that firmware did not make, unless the card may be using it.
fn unwind(error: bnxt_driver::Error, release: impl FnOnce()) -> Error {
    if error.frees_memory() {
        release();
    }
    error.into()
}
