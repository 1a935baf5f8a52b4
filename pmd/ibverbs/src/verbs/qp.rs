//! A queue pair, and how it is flushed and destroyed.

use std::iter;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use bnxt_diag::{Counter, Hub, Listing, Meter, Probe};
use bnxt_driver::qp::{self, Cause, NoBuffer};
use bnxt_driver::queues::DoorbellWriter;
use bnxt_driver::{QpState, Qpn};
use bnxt_fabric::{Services, record};
use libc::c_int;

use super::Agent;
use super::cq::Cq;
use super::locks::{Guarded, Held};
use super::pd::Pd;
use super::post_ex::Batch;
use super::srq::Srq;
use crate::abi::*;
use crate::call::{self, EXPLAINING, Result};
use crate::event_queue::Unacknowledged;
use crate::object::{Head, Object};

#[repr(C)]
pub(super) struct Qp {
    /// An `ibv_qp` is the start of this.
    pub head: Head<ibv_qp_ex>,
    /// What its CQEs call it.
    pub handle: u64,
    pub queues: Guarded<QpQueues>,
    /// For the `ibv_wr_*` calls, if it was made for them. The head's mutex guards it.
    pub batch: Option<Head<Batch>>,
    pub qpn: Qpn,
    pub pd: Arc<Pd>,
    pub send_cq: Arc<Cq>,
    pub recv_cq: Arc<Cq>,
    pub srq: Option<Arc<Srq>>,
    pub is_datagram: bool,
    pub signals_all: bool,
    pub cap: ibv_qp_cap,
    /// What the program has set since it was last in RESET.
    pub attr: Mutex<ibv_qp_attr>,
    pub listing: Listing,
    /// Written under the lock.
    pub meter: Arc<Meter>,
    pub async_events: Unacknowledged,
}

// SAFETY: `head` is first, and starts with an `ibv_qp`.
unsafe impl Object for Qp {
    type Raw = ibv_qp;
}

pub(super) struct QpQueues {
    pub qp: qp::Qp<NoBuffer>,
    pub doorbell: DoorbellWriter,
    pub request_flags: [u8; 8],
    pub qkey: u32,
    pub was_reset: bool,
}

impl Qp {
    /// Its one or two CQs.
    pub(super) fn cqs(&self) -> impl Iterator<Item = &Arc<Cq>> {
        iter::once(&self.send_cq)
            .chain((self.recv_cq.id != self.send_cq.id).then_some(&self.recv_cq))
    }

    pub(super) fn state(&self) -> QpState {
        self.queues.with(|queues, _| queues.qp.state())
    }

    pub(super) fn raise(&self, event_type: u32) {
        self.pd
            .context
            .raise(event_type, self.raw().expose_provenance());
    }

    /// Runs `post`, and lets go of the lock. In the error state, what it has posted is then flushed.
    ///
    /// # Safety
    ///
    /// As for [`Held::own`].
    #[inline(always)]
    pub(super) unsafe fn post(
        &self,
        mut held: Held,
        post: impl FnOnce(&mut QpQueues, &Probe) -> Result<()>,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        let (queues, probe) = unsafe { held.own(&self.queues) };
        let (outcome, state) = (post(queues, probe), queues.qp.state());
        drop(held);
        if state == QpState::Error {
            self.flush_if(None, |state| state == QpState::Error);
        }
        outcome
    }

    /// Has its CQs flush it, now that the card has stopped it.
    pub(super) fn enter_error(&self, cause: Option<Cause>) {
        self.flush_if(cause, |_| true);
        self.listing.set_state(QpState::Error.name());
    }

    /// `is_due` is asked under the lock, as another thread may just have reset it.
    #[cold]
    fn flush_if(&self, cause: Option<Cause>, is_due: impl FnOnce(QpState) -> bool) {
        let mut held = self.queues.family.lock();
        if !is_due(held.get(&self.queues).qp.state()) {
            return;
        }
        for cq in self.cqs() {
            let queue = held.get(&cq.queue);
            queue
                .cq
                .flush_qp(&mut &queue.qps.lookup(), self.handle, cause);
        }
        let (has_sends, has_receives) = self.outstanding(&held.get(&self.queues).qp);
        drop(held);
        for (cq, has_requests) in [(&self.send_cq, has_sends), (&self.recv_cq, has_receives)] {
            if has_requests {
                cq.notify();
            }
        }
    }

    /// Whether it has sends, and whether it has receives, that have not completed.
    fn outstanding(&self, qp: &qp::Qp<NoBuffer>) -> (bool, bool) {
        let has_receives = qp
            .rq
            .as_ref()
            .is_some_and(|rq| rq.room() < self.cap.max_recv_wr);
        (qp.sq.outstanding() > 0, has_receives)
    }

    /// Whether a dump would now say all that it ever can.
    pub(super) fn is_explained(&self) -> bool {
        self.queues
            .with(|queues, _| self.outstanding(&queues.qp) == (false, false))
    }

    /// Leaves its dump.
    pub(super) fn record(&self, hub: &Hub) {
        let report = self.queues.with(|queues, _| queues.qp.report());
        record::dump(hub, &report, Some(self.queues.family.core()));
        let status = record::status(report.evidence.status);
        if report.evidence.status.is_error() && EXPLAINING.load(Ordering::Relaxed) {
            tracing::warn!(
                "QP {} has failed with {} ({report}). {} {}",
                self.qpn.0,
                status.name(),
                status.cause(),
                status.remedy()
            );
        }
    }

    /// Whether an event about its failure is stale. A program that polls can learn of the failure,
    /// and reset the QP, before that event is read.
    pub(super) fn is_sound_again(&self, services: &mut Services) -> bool {
        let was_reset = self.queues.with(|queues, _| queues.was_reset);
        was_reset && (services.device.query_qp(self.qpn)).is_ok_and(|it| !it.state.has_failed())
    }

    /// A card acknowledges a message as it completes the receive, but a software NIC only at its
    /// next step. A command forces one, for a program that ends the QP after its last receive.
    pub(super) fn let_acknowledge(&self, services: &mut Services) {
        let is_receiving = matches!(self.state(), QpState::Rtr | QpState::Rts | QpState::Sqd);
        if self.send_cq.is_simulated && is_receiving && !self.is_datagram {
            let _ = services.device.query_qp(self.qpn);
        }
    }

    /// Leaves the dump and the count of a QP that is about to be reset or destroyed.
    pub(super) fn end_use(&self, agent: &mut Agent, services: &mut Services) {
        self.let_acknowledge(services);
        let state = self.state();
        if !agent.record(services, self) && !matches!(state, QpState::Reset | QpState::Error) {
            self.record(&services.hub);
        }
        if self
            .queues
            .with(|queues, _| queues.qp.info().peer.is_some())
        {
            services.probe.add(Counter::ConnectionsClosed, 1);
        }
    }

    /// Forgets its waiting completions, once firmware has reset or destroyed it.
    pub(super) fn discard_completions(&self, held: &mut Held) {
        // Taken out for a moment, since a lock lends one queue at a time.
        let mut srq = self
            .srq
            .as_ref()
            .and_then(|srq| held.slot(&srq.queue).take());
        for cq in self.cqs() {
            held.get(&cq.queue)
                .cq
                .discard(self.handle, srq.as_mut().map(|queue| &mut queue.srq));
        }
        if let Some(owner) = &self.srq {
            *held.slot(&owner.queue) = srq;
        }
    }

    pub(super) fn destroy(&self, agent: &mut Agent, services: &mut Services) -> Result<()> {
        self.end_use(agent, services);
        let _listed = agent.qps.remove(&self.qpn);
        // Held throughout, so that no poll meets a completion whose QP has gone.
        let mut held = self.queues.family.lock();
        let queues = held.slot(&self.queues).take();
        for cq in self.cqs() {
            held.get(&cq.queue).qps.remove(self.handle);
        }
        let destroyed = queues.map_or(Ok(()), |queues| queues.qp.destroy(&mut services.device));
        self.discard_completions(&mut held);
        agent.handles.give_back(self.handle);
        Ok(destroyed?)
    }
}

pub(crate) unsafe extern "C" fn ibv_destroy_qp(qp: *mut ibv_qp) -> c_int {
    call::code("ibv_destroy_qp", || {
        // SAFETY: the call's contract.
        let Some(qp) = unsafe { Qp::remains("qp", qp) }? else {
            return Ok(());
        };
        let context = &qp.pd.context;
        if context
            .nic
            .destroy(|agent, services| qp.destroy(agent, services))?
            .is_some()
        {
            context.end_events(&*qp, &qp.async_events, "a QP");
        }
        Ok(())
    })
}
