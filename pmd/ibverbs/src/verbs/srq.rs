//! Shared receive queues.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use bnxt_driver::SrqId;
use bnxt_driver::qp::{self, NoBuffer};
use bnxt_driver::queues::DoorbellWriter;
use bnxt_fabric::Services;
use libc::c_int;

use super::Agent;
use super::locks::Guarded;
use super::pd::Pd;
use crate::abi::*;
use crate::call::{self, Result, argument, ensure, output, within};
use crate::event_queue::Unacknowledged;
use crate::object::{Head, Object};

#[repr(C)]
pub(super) struct Srq {
    head: Head<ibv_srq>,
    pub queue: Guarded<SrqQueue>,
    pub id: SrqId,
    pub pd: Arc<Pd>,
    depth: u32,
    /// The limit that it is armed with, or 0.
    limit: AtomicU32,
    pub async_events: Unacknowledged,
}

// SAFETY: `head` is first.
unsafe impl Object for Srq {
    type Raw = ibv_srq;
}

pub(super) struct SrqQueue {
    pub srq: qp::Srq<NoBuffer>,
    pub doorbell: DoorbellWriter,
}

impl Srq {
    /// What its QPs find it by.
    pub(super) fn handle(&self) -> u64 {
        self.raw().expose_provenance() as u64
    }

    fn attr(&self) -> ibv_srq_attr {
        ibv_srq_attr {
            max_wr: self.depth,
            max_sge: self.pd.context.nic.limits.srq_sges,
            srq_limit: self.limit.load(Ordering::Relaxed),
        }
    }

    pub(super) fn raise(&self, event_type: u32) {
        self.pd
            .context
            .raise(event_type, self.raw().expose_provenance());
    }

    pub(super) fn reach_limit(&self) {
        if self.limit.swap(0, Ordering::Relaxed) != 0 {
            self.raise(IBV_EVENT_SRQ_LIMIT_REACHED);
        }
    }

    pub(super) fn destroy(&self, agent: &mut Agent, services: &mut Services) -> Result<()> {
        let users = agent.qps.values().filter_map(|qp| qp.srq.as_ref());
        let qps = users.filter(|srq| srq.id == self.id).count();
        ensure!(
            qps == 0,
            EBUSY,
            "{qps} QPs still use the SRQ; destroy them first"
        );
        let queue = self.queue.family.lock().slot(&self.queue).take();
        let _listed = agent.srqs.remove(&self.id);
        Ok(queue.map_or(Ok(()), |queue| queue.srq.destroy(&mut services.device))?)
    }
}

pub(crate) unsafe extern "C" fn ibv_create_srq(
    raw: *mut ibv_pd,
    init: *mut ibv_srq_init_attr,
) -> *mut ibv_srq {
    call::pointer("ibv_create_srq", || {
        // SAFETY: the call's contract.
        let (pd, ibv_srq_init_attr { srq_context, attr }) =
            unsafe { (Pd::shared("pd", raw)?, *argument("srq_init_attr", init)?) };
        let nic = &pd.context.nic;
        let depth = within("attr.max_wr", attr.max_wr, 1..=nic.limits.shared_receives())?;
        within("attr.max_sge", attr.max_sge, 0..=nic.limits.srq_sges)?;
        nic.with(|agent, services| {
            // Its QPs carry its handle, which is its address, so the driver's copy goes unused.
            let srq = qp::Srq::new(&mut services.device, pd.id, &nic.page(), 0, depth)?;
            let id = srq.id();
            let head = ibv_srq {
                context: pd.context.raw(),
                srq_context,
                pd: raw,
                handle: id.0,
                ..Default::default()
            };
            let srq = Arc::new(Srq {
                head: Head::new(head),
                queue: Guarded::new(
                    agent.new_family(services),
                    SrqQueue {
                        srq,
                        doorbell: nic.page().writer(),
                    },
                ),
                id,
                pd: Arc::clone(&pd),
                depth,
                limit: AtomicU32::new(0),
                async_events: Unacknowledged::default(),
            });
            // SAFETY: the call's contract.
            unsafe { (*init).attr.max_sge = srq.attr().max_sge };
            Ok(agent.srqs.entry(id).or_insert(srq).raw())
        })
    })
}

pub(crate) unsafe extern "C" fn ibv_modify_srq(
    srq: *mut ibv_srq,
    attr: *mut ibv_srq_attr,
    mask: u32,
) -> c_int {
    call::code("ibv_modify_srq", || {
        // SAFETY: the call's contract.
        let (srq, attr) = unsafe { (Srq::shared("srq", srq)?, argument("srq_attr", attr)?) };
        ensure!(
            mask & IBV_SRQ_MAX_WR == 0,
            EOPNOTSUPP,
            "srq_attr_mask has IBV_SRQ_MAX_WR; this card cannot resize an SRQ"
        );
        super::supported("srq_attr_mask", mask, IBV_SRQ_LIMIT)?;
        if mask == 0 {
            return Ok(());
        }
        let limit = within("srq_limit", attr.srq_limit, 0..=srq.depth)?;
        srq.pd.context.nic.with(|_, services| {
            services.device.arm_srq(srq.id, limit)?;
            srq.limit.store(limit, Ordering::Relaxed);
            Ok(())
        })
    })
}

pub(crate) unsafe extern "C" fn ibv_query_srq(srq: *mut ibv_srq, attr: *mut ibv_srq_attr) -> c_int {
    // SAFETY: the call's contract.
    call::code("ibv_query_srq", || unsafe {
        output("srq_attr", attr, Srq::shared("srq", srq)?.attr())
    })
}

pub(crate) unsafe extern "C" fn ibv_destroy_srq(srq: *mut ibv_srq) -> c_int {
    call::code("ibv_destroy_srq", || {
        // SAFETY: the call's contract.
        let Some(srq) = unsafe { Srq::remains("srq", srq) }? else {
            return Ok(());
        };
        let context = &srq.pd.context;
        if context
            .nic
            .destroy(|agent, services| srq.destroy(agent, services))?
            .is_some()
        {
            context.end_events(&*srq, &srq.async_events, "an SRQ");
        }
        Ok(())
    })
}
