//! Making, arming, resizing and destroying completion queues.

use std::sync::Arc;

use bnxt_driver::{Arm, CqId, qp};
use bnxt_fabric::Services;
use libc::{c_int, c_void};

use super::channel::Channel;
use super::context::Context;
use super::locks::Guarded;
use super::qp_table::QpTable;
use super::{Agent, COMP_VECTORS, poll_ex};
use crate::abi::*;
use crate::call::{self, Result, argument, ensure, within};
use crate::event_queue::Unacknowledged;
use crate::object::{Head, Object};

#[repr(C)]
pub(super) struct Cq {
    /// An `ibv_cq` is the start of this.
    pub head: Head<ibv_cq_ex>,
    /// The completion that the extended calls read. The head's mutex guards it.
    pub current: Head<ibv_wc>,
    pub queue: Guarded<CqQueue>,
    pub is_simulated: bool,
    pub id: CqId,
    pub context: Arc<Context>,
    pub channel: Option<Arc<Channel>>,
    pub completion_events: Unacknowledged,
    pub async_events: Unacknowledged,
}

// SAFETY: `head` is first, and starts as an `ibv_cq` does.
unsafe impl Object for Cq {
    type Raw = ibv_cq;
}

pub(super) struct CqQueue {
    pub cq: qp::Cq,
    pub qps: QpTable,
    capacity: u32,
    /// Whether the program waits for an event. A flush gives it one too, though the card does not.
    is_armed: bool,
}

impl Cq {
    /// # Safety
    ///
    /// The pointers must be as for `ibv_create_cq_ex`.
    unsafe fn create(raw: *mut ibv_context, attr: &ibv_cq_init_attr_ex) -> Result<*mut ibv_cq> {
        // SAFETY: the caller's promise.
        let (context, channel) = unsafe {
            (
                Context::shared("context", raw)?,
                Channel::optional(attr.channel),
            )
        };
        let nic = &context.nic;
        let capacity = within(
            "cqe",
            attr.cqe.cast_signed(),
            1..=nic.limits.completions().cast_signed(),
        )?;
        within(
            "comp_vector",
            attr.comp_vector.cast_signed(),
            0..=COMP_VECTORS - 1,
        )?;
        let is_foreign = channel
            .as_ref()
            .is_some_and(|channel| !Arc::ptr_eq(&channel.context, &context));
        ensure!(!is_foreign, EINVAL, "channel belongs to another context");
        nic.with(|agent, services| {
            let mut cq = qp::Cq::new(&mut services.device, &nic.page(), None, attr.cqe)?;
            cq.use_spare_room(attr.cqe);
            let id = cq.id();
            let head = ibv_cq_ex {
                context: raw,
                channel: attr.channel,
                cq_context: attr.cq_context,
                handle: id.0,
                cqe: capacity,
                ..poll_ex::operations()
            };
            let queue = CqQueue {
                cq,
                qps: QpTable::new(),
                capacity: attr.cqe,
                is_armed: false,
            };
            let cq = Arc::new(Self {
                head: Head::new(head),
                current: Head::new(ibv_wc::default()),
                queue: Guarded::new(agent.new_family(services), queue),
                is_simulated: nic.control.backend.is_simulated(),
                id,
                context: Arc::clone(&context),
                channel,
                completion_events: Unacknowledged::default(),
                async_events: Unacknowledged::default(),
            });
            Ok(agent.cqs.entry(id).or_insert(cq).raw())
        })
    }

    pub(super) fn capacity(&self) -> u32 {
        self.queue.with(|queue, _| queue.capacity)
    }

    /// Gives its channel an event, if it is armed.
    pub(super) fn notify(&self) {
        let was_armed = self
            .queue
            .with(|queue, _| std::mem::take(&mut queue.is_armed));
        if let Some(channel) = self.channel.as_ref().filter(|_| was_armed) {
            call::uncancelled(|| channel.events.push(self.raw().expose_provenance()));
        }
    }

    pub(super) fn raise(&self, event_type: u32) {
        self.context
            .raise(event_type, self.raw().expose_provenance());
    }

    pub(super) fn destroy(&self, agent: &mut Agent, services: &mut Services) -> Result<()> {
        let qps = self.queue.with(|queue, _| queue.qps.iter().count());
        ensure!(
            qps == 0,
            EBUSY,
            "{qps} QPs still use the CQ; destroy them first"
        );
        let queue = self.queue.family.lock().slot(&self.queue).take();
        let _listed = agent.cqs.remove(&self.id);
        Ok(queue.map_or(Ok(()), |queue| queue.cq.destroy(&mut services.device))?)
    }

    pub(super) fn end_completion_events(&self) {
        if let Some(channel) = &self.channel {
            channel.events.remove(|&cq| cq == self.raw().addr());
        }
    }
}

pub(crate) unsafe extern "C" fn ibv_create_cq(
    context: *mut ibv_context,
    cqe: u32,
    cq_context: *mut c_void,
    channel: *mut ibv_comp_channel,
    comp_vector: u32,
) -> *mut ibv_cq {
    let attr = ibv_cq_init_attr_ex {
        cqe,
        cq_context,
        channel,
        comp_vector,
        ..Default::default()
    };
    // SAFETY: the call's contract.
    call::pointer("ibv_create_cq", || unsafe { Cq::create(context, &attr) })
}

pub(super) unsafe extern "C" fn create_cq_ex(
    context: *mut ibv_context,
    attr: *mut ibv_cq_init_attr_ex,
) -> *mut ibv_cq_ex {
    // SAFETY: the call's contract.
    call::pointer("ibv_create_cq_ex", || unsafe {
        let attr = argument("cq_attr", attr)?;
        let has_flags = attr.comp_mask & IBV_CQ_INIT_ATTR_MASK_FLAGS != 0;
        super::supported("comp_mask", attr.comp_mask, IBV_CQ_INIT_ATTR_MASK_FLAGS)?;
        super::supported("wc_flags", attr.wc_flags, IBV_WC_STANDARD_FLAGS)?;
        super::supported(
            "flags",
            if has_flags { attr.flags } else { 0 },
            IBV_CREATE_CQ_ATTR_SINGLE_THREADED,
        )?;
        Ok(Cq::create(context, attr)?.cast())
    })
}

pub(super) unsafe extern "C" fn req_notify_cq(cq: *mut ibv_cq, solicited_only: c_int) -> c_int {
    // SAFETY: the call's contract.
    let cq = unsafe { Cq::at(cq) };
    call::code("ibv_req_notify_cq", || {
        cq.context.nic.check_owned()?;
        cq.queue.with(|queue, _| {
            queue.is_armed = true;
            queue.cq.arm(if solicited_only == 0 {
                Arm::All
            } else {
                Arm::Solicited
            });
        });
        Ok(())
    })
}

pub(crate) unsafe extern "C" fn ibv_resize_cq(raw: *mut ibv_cq, cqe: c_int) -> c_int {
    call::code("ibv_resize_cq", || {
        // SAFETY: the call's contract.
        let cq = unsafe { Cq::shared("cq", raw) }?;
        let nic = &cq.context.nic;
        let capacity =
            within("cqe", cqe, 1..=nic.limits.completions().cast_signed())?.cast_unsigned();
        nic.with(|_, services| {
            cq.queue.with(|queue, _| {
                queue.cq.resize(&mut services.device, capacity)?;
                queue.cq.use_spare_room(capacity);
                queue.capacity = capacity;
                // SAFETY: only this call writes it, and under the lock.
                unsafe { (*raw).cqe = cqe };
                Ok(())
            })
        })
    })
}

pub(crate) unsafe extern "C" fn ibv_destroy_cq(cq: *mut ibv_cq) -> c_int {
    call::code("ibv_destroy_cq", || {
        // SAFETY: the call's contract.
        let Some(cq) = unsafe { Cq::remains("cq", cq) }? else {
            return Ok(());
        };
        if cq
            .context
            .nic
            .destroy(|agent, services| cq.destroy(agent, services))?
            .is_some()
        {
            cq.end_completion_events();
            cq.completion_events.wait_for_none("a CQ");
            cq.context.end_events(&*cq, &cq.async_events, "a CQ");
        }
        Ok(())
    })
}
