//! A device's verbs objects, and what the control thread does for them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bnxt_driver::qp::{Cause, WcStatus};
use bnxt_driver::{AhId, CqId, Event, PdId, QpState, Qpn, SrqId};
use bnxt_fabric::{Client, Services, Sleep};

use super::ah::Ah;
use super::context::Context;
use super::cq::Cq;
use super::locks::{Family, Locks};
use super::mr::Registration;
use super::pd::Pd;
use super::qp::Qp;
use super::srq::Srq;
use crate::abi::*;

/// How long a failed QP's dump waits for the program to poll the completion that explains it.
const EVIDENCE_WAIT: Duration = Duration::from_secs(1);

/// Owns every object of a device, from its creation until it is destroyed.
#[derive(Default)]
pub(crate) struct Agent {
    pub(super) contexts: Vec<Arc<Context>>,
    pub(super) pds: BTreeMap<PdId, Arc<Pd>>,
    /// By the address of the `ibv_mr`.
    pub(super) mrs: BTreeMap<usize, Registration>,
    pub(super) ahs: BTreeMap<AhId, Arc<Ah>>,
    pub(super) cqs: BTreeMap<CqId, Arc<Cq>>,
    pub(super) srqs: BTreeMap<SrqId, Arc<Srq>>,
    pub(super) qps: BTreeMap<Qpn, Arc<Qp>>,
    pub(super) handles: Handles,
    locks: Locks,
    /// The stopped QPs that have left no dump yet, and when they must.
    unrecorded: BTreeMap<Qpn, Instant>,
    /// As the program knows it; none until it has opened a context.
    pub(super) link_is_up: Option<bool>,
    is_lost: bool,
}

/// Makes QP handles: a small number that is used again, under a serial number that is not.
#[derive(Default)]
pub(super) struct Handles {
    free: Vec<u32>,
    numbers: u32,
    serial: u32,
}

impl Handles {
    pub(super) fn take(&mut self) -> u64 {
        let number = self.free.pop().unwrap_or_else(|| {
            self.numbers += 1;
            self.numbers
        });
        self.serial = self.serial.wrapping_add(1);
        u64::from(self.serial) << u32::BITS | u64::from(number)
    }

    pub(super) fn give_back(&mut self, handle: u64) {
        self.free.push(handle as u32);
    }
}

impl Agent {
    pub(super) fn new_family(&mut self, services: &Services) -> Family {
        let cqs = self.cqs.values().map(|cq| &cq.queue.family);
        self.locks.new_family(&services.hub, cqs)
    }

    /// Puts two families under one lock, as a QP is about to tie them together.
    pub(super) fn join(&mut self, host: &Family, guest: &Family) {
        let all = (self.cqs.values().map(|cq| &cq.queue.family))
            .chain(self.srqs.values().map(|srq| &srq.queue.family))
            .chain(self.qps.values().map(|qp| &qp.queues.family));
        self.locks.join(host, guest, all);
    }

    /// Has the card stop a QP, and then flushes it.
    pub(super) fn stop(&mut self, services: &mut Services, qp: &Qp, known: Option<Cause>) {
        let was_running = qp.state() != QpState::Error;
        let cause = services.device.stop_qp(qp.qpn).unwrap_or_else(|error| {
            tracing::warn!("{error}");
            Some(Cause::GivenUp)
        });
        qp.enter_error(cause.or(known));
        if was_running {
            self.unrecorded.insert(qp.qpn, services.now + EVIDENCE_WAIT);
        }
    }

    /// Leaves the dump of a stopped QP, unless it has one. Returns whether it had none.
    pub(super) fn record(&mut self, services: &Services, qp: &Qp) -> bool {
        let is_due = self.unrecorded.remove(&qp.qpn).is_some();
        if is_due {
            qp.record(&services.hub);
        }
        is_due
    }

    fn record_those(&mut self, services: &Services, is_due: impl Fn(&Qp, Instant) -> bool) {
        self.unrecorded.retain(|qpn, &mut deadline| {
            let due = self.qps.get(qpn).filter(|qp| is_due(qp, deadline));
            due.inspect(|qp| qp.record(&services.hub)).is_none()
        });
    }

    /// Stops the QPs that `is_hit` picks, and tells their programs.
    fn fail_qps(&mut self, services: &mut Services, cause: Cause, is_hit: impl Fn(&Qp) -> bool) {
        let hit: Vec<_> = self.qps.values().filter(|qp| is_hit(qp)).cloned().collect();
        for qp in hit {
            self.stop(services, &qp, Some(cause));
            if !self.is_lost {
                qp.raise(IBV_EVENT_QP_FATAL);
            }
        }
    }

    fn lose_device(&mut self, services: &mut Services, cause: Cause) {
        if !std::mem::replace(&mut self.is_lost, true) {
            self.fail_qps(services, cause, |_| true);
            self.raise_on_all(IBV_EVENT_DEVICE_FATAL);
        }
    }

    /// Each queue's lock keeps this from overtaking the program's next doorbell.
    fn ring_again(&self) {
        for cq in self.cqs.values() {
            cq.queue.with(|queue, _| queue.cq.ring_again());
        }
        for srq in self.srqs.values() {
            srq.queue
                .with(|queue, _| queue.srq.ring_again(&mut queue.doorbell));
        }
        for qp in self.qps.values() {
            qp.queues
                .with(|queues, _| queues.qp.ring_again(&mut queues.doorbell));
        }
    }

    fn raise_on_all(&self, event_type: u32) {
        for context in &self.contexts {
            context.raise(event_type, super::PORT.into());
        }
    }
}

impl Client for Agent {
    fn on_device_event(&mut self, services: &mut Services, event: &Event) {
        match *event {
            Event::CqNotified(cq) => self.cqs.get(&cq).into_iter().for_each(|cq| cq.notify()),
            Event::QpFailed { qpn, fault } => {
                let Some(qp) = self.qps.get(&qpn).cloned() else {
                    return;
                };
                if qp.is_sound_again(services) {
                    return;
                }
                self.stop(services, &qp, Some(Cause::Qp(fault)));
                // A requester learns of its error from a completion. A responder may get none.
                if fault.is_responders() {
                    qp.raise(match Cause::Qp(fault).status() {
                        WcStatus::LocAccessErr => IBV_EVENT_QP_ACCESS_ERR,
                        WcStatus::LocLenErr => IBV_EVENT_QP_REQ_ERR,
                        _ => IBV_EVENT_QP_FATAL,
                    });
                }
            }
            Event::LastWqeReached(qpn) => {
                self.qps
                    .get(&qpn)
                    .inspect(|qp| qp.raise(IBV_EVENT_QP_LAST_WQE_REACHED));
            }
            Event::SrqLimitReached(srq) => {
                self.srqs.get(&srq).inspect(|srq| srq.reach_limit());
            }
            Event::CqFailed { cq: id, fault } => {
                let Some(cq) = self.cqs.get(&id) else { return };
                tracing::warn!(
                    "CQ {} has failed: {fault}. It holds {} completions; poll it sooner, or make it larger",
                    id.0,
                    cq.capacity()
                );
                cq.raise(IBV_EVENT_CQ_ERR);
                self.fail_qps(services, Cause::Cq(id, fault), |qp| {
                    qp.cqs().any(|cq| cq.id == id)
                });
            }
            Event::SrqFailed(id) => {
                self.srqs
                    .get(&id)
                    .inspect(|srq| srq.raise(IBV_EVENT_SRQ_ERR));
                let uses_it = |qp: &Qp| qp.srq.as_ref().is_some_and(|srq| srq.id == id);
                self.fail_qps(services, Cause::Srq(id), uses_it);
            }
            Event::Link(link) if self.link_is_up.replace(link.up) == Some(!link.up) => {
                self.raise_on_all(if link.up {
                    IBV_EVENT_PORT_ACTIVE
                } else {
                    IBV_EVENT_PORT_ERR
                });
            }
            Event::DoorbellsLost => self.ring_again(),
            Event::Failed(failure) => self.lose_device(services, Cause::Device(failure)),
            _ => {}
        }
    }

    fn step(&mut self, services: &mut Services) -> bnxt_fabric::Result<bool> {
        self.record_those(services, |qp, deadline| {
            services.now >= deadline || qp.is_explained()
        });
        Ok(false)
    }

    fn prepare_sleep(&mut self, _: &mut Services) -> Sleep {
        self.unrecorded.values().min().copied().into()
    }

    fn on_give_up(&mut self, services: &mut Services) {
        self.lose_device(services, Cause::GivenUp);
    }

    fn close(mut self: Box<Self>, services: &mut Services) -> bnxt_fabric::Result<()> {
        self.record_those(services, |_, _| true);
        // The process is exiting, and its other threads may use any of them until it has.
        if !self.contexts.is_empty() {
            std::mem::forget(self);
        }
        Ok(())
    }
}
