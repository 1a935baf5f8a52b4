//! Making queue pairs.

use std::sync::{Arc, Mutex};

use bnxt_diag::{Meter, QpResource};
use bnxt_driver::qp::{self, NoBuffer, QpConfig, ReceiveConfig};
use bnxt_driver::{Limits, QpKind, RemoteAccess};
use bnxt_fabric::Services;

use super::cq::Cq;
use super::locks::Guarded;
use super::pd::Pd;
use super::post_ex::{self, Batch};
use super::qp::{Qp, QpQueues};
use super::srq::Srq;
use super::{Agent, post_send, supported};
use crate::abi::*;
use crate::call::{self, Result, argument, ensure, fail, within};
use crate::event_queue::Unacknowledged;
use crate::object::{Head, Object};

/// A request for a QP, with its pointers followed and its fields checked.
struct Plan {
    pd: Arc<Pd>,
    send_cq: Arc<Cq>,
    recv_cq: Arc<Cq>,
    srq: Option<Arc<Srq>>,
    is_datagram: bool,
    has_batch: bool,
}

impl Plan {
    /// # Safety
    ///
    /// The pointers must be as for `ibv_create_qp_ex`.
    unsafe fn new(init: &ibv_qp_init_attr_ex) -> Result<Self> {
        let is_datagram = match init.qp_type {
            IBV_QPT_RC => false,
            IBV_QPT_UD => true,
            other => {
                return fail!(
                    EOPNOTSUPP,
                    "qp_type is {other}; use IBV_QPT_RC or IBV_QPT_UD"
                );
            }
        };
        let has = |bit| init.comp_mask & bit != 0;
        supported(
            "comp_mask",
            init.comp_mask,
            IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_CREATE_FLAGS | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
        )?;
        ensure!(
            has(IBV_QP_INIT_ATTR_PD),
            EINVAL,
            "comp_mask lacks IBV_QP_INIT_ATTR_PD"
        );
        if has(IBV_QP_INIT_ATTR_CREATE_FLAGS) {
            supported("create_flags", init.create_flags, 0)?;
        }
        let has_batch = has(IBV_QP_INIT_ATTR_SEND_OPS_FLAGS);
        if has_batch {
            let operations = if is_datagram {
                post_ex::DATAGRAM_OPERATIONS
            } else {
                post_ex::CONNECTED_OPERATIONS
            };
            supported("send_ops_flags", init.send_ops_flags, operations)?;
        }
        // SAFETY: the caller's promise.
        let plan = unsafe {
            Self {
                pd: Pd::shared("pd", init.pd)?,
                send_cq: Cq::shared("send_cq", init.send_cq)?,
                recv_cq: Cq::shared("recv_cq", init.recv_cq)?,
                srq: Srq::optional(init.srq),
                is_datagram,
                has_batch,
            }
        };
        let context = &plan.pd.context;
        let srq_context = plan.srq.as_ref().map_or(context, |srq| &srq.pd.context);
        for (field, other) in [
            ("send_cq", &plan.send_cq.context),
            ("recv_cq", &plan.recv_cq.context),
            ("srq", srq_context),
        ] {
            ensure!(
                Arc::ptr_eq(other, context),
                EINVAL,
                "{field} belongs to another context than pd"
            );
        }
        plan.check_cap(&init.cap, &context.nic.limits)?;
        Ok(plan)
    }

    fn check_cap(&self, cap: &ibv_qp_cap, limits: &Limits) -> Result<()> {
        within(
            "cap.max_send_wr",
            cap.max_send_wr,
            0..=limits.work_requests(),
        )?;
        within("cap.max_send_sge", cap.max_send_sge, 0..=limits.sges)?;
        within(
            "cap.max_inline_data",
            cap.max_inline_data,
            0..=limits.inline.min(post_send::MAX_INLINE as u32),
        )?;
        if self.srq.is_none() {
            // More than `max_qp_wr`: UCX asks for 4,096 without looking.
            within("cap.max_recv_wr", cap.max_recv_wr, 0..=limits.receives())?;
            within("cap.max_recv_sge", cap.max_recv_sge, 0..=limits.sges)?;
        }
        Ok(())
    }

    /// Has firmware make it.
    fn queues(
        &self,
        cap: &ibv_qp_cap,
        handle: u64,
        services: &mut Services,
    ) -> Result<qp::Qp<NoBuffer>> {
        let config = QpConfig {
            // `ibv_modify_qp` gives the real key and rights.
            kind: match self.is_datagram {
                true => QpKind::Datagram { qkey: 0 },
                false => QpKind::Connected {
                    access: RemoteAccess::default(),
                },
            },
            pd: self.pd.id,
            page: &self.pd.context.nic.page(),
            handle,
            send_cq: self.send_cq.id,
            receive_cq: self.recv_cq.id,
            send_depth: cap.max_send_wr.max(1),
            send_sges: cap.max_send_sge.max(1),
            inline: cap.max_inline_data,
            receives: match &self.srq {
                Some(srq) => ReceiveConfig::Shared {
                    id: srq.id,
                    handle: srq.handle(),
                },
                None => ReceiveConfig::Own {
                    depth: cap.max_recv_wr.max(1),
                    sges: cap.max_recv_sge.max(1),
                },
            },
            // With it, a wrong key could reach the driver's own memory.
            reserved_lkey: false,
        };
        Ok(qp::Qp::new(&mut services.device, &config)?)
    }

    fn build(
        self,
        init: &ibv_qp_init_attr_ex,
        agent: &mut Agent,
        services: &mut Services,
    ) -> Result<Arc<Qp>> {
        let handle = agent.handles.take();
        let qp = self
            .queues(&init.cap, handle, services)
            .inspect_err(|_| agent.handles.give_back(handle))?;
        let (qpn, rq) = (qp.qpn(), qp.rq.as_ref());
        let cap = ibv_qp_cap {
            max_send_wr: qp.sq.room(),
            max_recv_wr: rq.map_or(0, |rq| rq.room()),
            max_send_sge: qp.sq.max_sges() as u32,
            max_recv_sge: rq.map_or(0, |rq| rq.max_sges() as u32),
            max_inline_data: qp.sq.max_inline() as u32,
        };
        let Self {
            pd,
            send_cq,
            recv_cq,
            srq,
            is_datagram,
            has_batch,
        } = self;
        let family = &send_cq.queue.family;
        agent.join(family, &recv_cq.queue.family);
        srq.iter()
            .for_each(|srq| agent.join(family, &srq.queue.family));
        let qp_base = ibv_qp {
            context: pd.context.raw(),
            qp_context: init.qp_context,
            pd: init.pd,
            send_cq: init.send_cq,
            recv_cq: init.recv_cq,
            srq: init.srq,
            handle: qpn.0,
            qp_num: qpn.0,
            state: IBV_QPS_RESET,
            qp_type: init.qp_type,
            ..Default::default()
        };
        let (meter, signals_all) = (Arc::<Meter>::default(), init.sq_sig_all != 0);
        let resource = QpResource {
            qpn: qpn.0,
            kind: if is_datagram { "ud" } else { "rc" }.into(),
            state: qp.state().name().into(),
            core: Some(family.core()),
            ..Default::default()
        };
        let queues = QpQueues {
            qp,
            doorbell: pd.context.nic.page().writer(),
            request_flags: post_send::request_flags(signals_all),
            qkey: 0,
            was_reset: false,
        };
        let qp = Arc::new(Qp {
            head: Head::new(ibv_qp_ex {
                qp_base,
                ..post_ex::operations()
            }),
            handle,
            queues: Guarded::new(family.sibling(), queues),
            batch: has_batch.then(|| Head::new(Batch::new(cap))),
            qpn,
            pd,
            send_cq,
            recv_cq,
            srq,
            is_datagram,
            signals_all,
            cap,
            attr: Mutex::default(),
            listing: services.hub.inventory.list_qp(resource, Arc::clone(&meter)),
            meter,
            async_events: Unacknowledged::default(),
        });
        for cq in qp.cqs() {
            // SAFETY: the families of its queues have been joined, and families never part.
            cq.queue
                .with(|queue, _| unsafe { queue.qps.insert(Arc::clone(&qp)) });
        }
        agent.qps.insert(qpn, Arc::clone(&qp));
        Ok(qp)
    }
}

/// # Safety
///
/// The pointers must be as for `ibv_create_qp_ex`.
unsafe fn create(init: &ibv_qp_init_attr_ex, cap: *mut ibv_qp_cap) -> Result<*mut ibv_qp> {
    // SAFETY: the caller's promise.
    let plan = unsafe { Plan::new(init) }?;
    let nic = Arc::clone(&plan.pd.context.nic);
    let qp = nic.with(|agent, services| plan.build(init, agent, services))?;
    // SAFETY: the caller's promise.
    unsafe { cap.write(qp.cap) };
    Ok(qp.raw())
}

pub(crate) unsafe extern "C" fn ibv_create_qp(
    pd: *mut ibv_pd,
    init: *mut ibv_qp_init_attr,
) -> *mut ibv_qp {
    // SAFETY: the call's contract.
    call::pointer("ibv_create_qp", || unsafe {
        let ibv_qp_init_attr {
            qp_context,
            send_cq,
            recv_cq,
            srq,
            cap,
            qp_type,
            sq_sig_all,
        } = *argument("qp_init_attr", init)?;
        let comp_mask = IBV_QP_INIT_ATTR_PD;
        let extended = ibv_qp_init_attr_ex {
            qp_context,
            send_cq,
            recv_cq,
            srq,
            cap,
            qp_type,
            sq_sig_all,
            comp_mask,
            pd,
            ..Default::default()
        };
        create(&extended, &raw mut (*init).cap)
    })
}

pub(crate) unsafe extern "C" fn create_qp_ex(
    _context: *mut ibv_context,
    init: *mut ibv_qp_init_attr_ex,
) -> *mut ibv_qp {
    // SAFETY: the call's contract.
    call::pointer("ibv_create_qp_ex", || unsafe {
        let copy = *argument("qp_init_attr", init)?;
        create(&copy, &raw mut (*init).cap)
    })
}
