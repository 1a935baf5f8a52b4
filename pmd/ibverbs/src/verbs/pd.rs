//! Protection domains.

use std::sync::Arc;

use bnxt_driver::PdId;
use bnxt_fabric::Services;
use libc::c_int;

use super::Agent;
use super::context::Context;
use crate::abi::{ibv_context, ibv_pd};
use crate::call::{self, Result, ensure};
use crate::object::{Head, Object};

#[repr(C)]
pub(super) struct Pd {
    head: Head<ibv_pd>,
    pub context: Arc<Context>,
    pub id: PdId,
}

// SAFETY: `head` is first.
unsafe impl Object for Pd {
    type Raw = ibv_pd;
}

impl Pd {
    pub(super) fn destroy(&self, agent: &mut Agent, services: &mut Services) -> Result<()> {
        let id = self.id;
        let qps = agent.qps.values().filter(|qp| qp.pd.id == id).count();
        let srqs = agent.srqs.values().filter(|srq| srq.pd.id == id).count();
        let mrs = agent.mrs.values().filter(|mr| mr.pd.id == id).count();
        let ahs = agent.ahs.values().filter(|ah| ah.pd.id == id).count();
        ensure!(
            qps + srqs + mrs + ahs == 0,
            EBUSY,
            "the PD still has {qps} QPs, {srqs} SRQs, {mrs} MRs and {ahs} AHs; destroy them first"
        );
        services.device.free_pd(id)?;
        agent.pds.remove(&id);
        Ok(())
    }
}

pub(crate) unsafe extern "C" fn ibv_alloc_pd(raw: *mut ibv_context) -> *mut ibv_pd {
    call::pointer("ibv_alloc_pd", || {
        // SAFETY: the call's contract.
        let context = unsafe { Context::shared("context", raw) }?;
        context.nic.with(|agent, services| {
            let id = services.device.alloc_pd()?;
            let head = Head::new(ibv_pd {
                context: raw,
                handle: id.0,
            });
            let pd = Arc::new(Pd {
                head,
                context: Arc::clone(&context),
                id,
            });
            Ok(agent.pds.entry(id).or_insert(pd).raw())
        })
    })
}

pub(crate) unsafe extern "C" fn ibv_dealloc_pd(pd: *mut ibv_pd) -> c_int {
    call::code("ibv_dealloc_pd", || {
        // SAFETY: the call's contract.
        let Some(pd) = unsafe { Pd::remains("pd", pd) }? else {
            return Ok(());
        };
        pd.context
            .nic
            .destroy(|agent, services| pd.destroy(agent, services))
            .map(drop)
    })
}
