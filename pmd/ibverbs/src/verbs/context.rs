//! Listing and opening devices, and asynchronous events.

use std::ptr;
use std::sync::Arc;

use bnxt_fabric::Services;
use libc::{c_char, c_int};

use super::{Agent, cq, create_qp, poll, post_recv, post_send, qp, query, srq};
use crate::abi::*;
use crate::call::{self, Failure, Result, argument, output};
use crate::event_queue::{EventQueue, Unacknowledged};
use crate::nic::{self, Device, Nic};
use crate::object::{Head, Object};

/// In `abi_compat`: there is a `verbs_context` around this `ibv_context`.
const EXTENDED: usize = usize::MAX;

/// One opening of a device.
#[repr(C)]
pub(crate) struct Context {
    head: Head<verbs_context>,
    pub nic: Arc<Nic>,
    events: EventQueue<ibv_async_event>,
}

// SAFETY: `head` is first.
unsafe impl Object for Context {
    type Raw = ibv_context;
    const OFFSET: usize = std::mem::offset_of!(verbs_context, context);
}

impl Context {
    pub(super) fn raise(&self, event_type: u32, element: usize) {
        self.events.push(ibv_async_event {
            element,
            event_type,
        });
    }

    /// Drops the unread events of an object that is being destroyed, and waits for those read.
    pub(super) fn end_events<T: Object>(
        &self,
        object: &T,
        unacknowledged: &Unacknowledged,
        name: &str,
    ) {
        self.events
            .remove(|event| event.element == object.raw().addr());
        unacknowledged.wait_for_none(name);
    }

    /// Destroys what the program has left, as the kernel would. Garbage collectors then destroy
    /// the same objects again, which does nothing.
    fn destroy_objects(self: &Arc<Self>, agent: &mut Agent, services: &mut Services) -> Result<()> {
        fn those<K, T: Object>(
            all: &std::collections::BTreeMap<K, Arc<T>>,
            is_ours: impl Fn(&T) -> bool,
        ) -> Vec<Arc<T>> {
            all.values()
                .filter(|object| is_ours(object))
                .inspect(|object| object.abandon())
                .cloned()
                .collect()
        }
        let is_self = |context: &Arc<Self>| Arc::ptr_eq(context, self);
        for qp in those(&agent.qps, |qp| is_self(&qp.pd.context)) {
            qp.destroy(agent, services)?;
        }
        for srq in those(&agent.srqs, |srq| is_self(&srq.pd.context)) {
            srq.destroy(agent, services)?;
        }
        for cq in those(&agent.cqs, |cq| is_self(&cq.context)) {
            cq.destroy(agent, services)?;
            cq.end_completion_events();
        }
        for ah in those(&agent.ahs, |ah| is_self(&ah.pd.context)) {
            ah.destroy(agent, services)?;
        }
        for (_, mut mr) in agent.mrs.extract_if(.., |_, mr| is_self(&mr.pd.context)) {
            mr.abandon();
            mr.deregister(services)?;
        }
        for pd in those(&agent.pds, |pd| is_self(&pd.context)) {
            pd.destroy(agent, services)?;
        }
        Ok(())
    }
}

pub(crate) unsafe extern "C" fn ibv_get_device_list(count: *mut c_int) -> *mut *mut ibv_device {
    call::pointer("ibv_get_device_list", || {
        // Wrong settings have been logged, and leave the program with no device.
        let devices = nic::devices().unwrap_or_default();
        // SAFETY: it takes no pointer. The zeros end the list.
        let list = unsafe { libc::calloc(devices.len() + 1, size_of::<*mut ibv_device>()) };
        let list = ptr::NonNull::<*mut ibv_device>::new(list.cast())
            .ok_or(Failure::quiet(libc::ENOMEM))?;
        for (index, device) in devices.iter().enumerate() {
            // SAFETY: the list has room.
            unsafe { list.add(index).write(device.raw()) };
        }
        if !count.is_null() {
            // SAFETY: the call's contract.
            unsafe { count.write(devices.len() as c_int) };
        }
        Ok(list.as_ptr())
    })
}

pub(crate) unsafe extern "C" fn ibv_free_device_list(list: *mut *mut ibv_device) {
    // SAFETY: it came from `calloc`.
    unsafe { libc::free(list.cast()) }
}

/// # Safety
///
/// `device` must be null, or from a device list.
unsafe fn device_at(device: *mut ibv_device) -> Result<&'static Device> {
    // SAFETY: a `Device` starts with its `ibv_device`, and is never freed.
    unsafe { argument("device", device.cast()) }
}

pub(crate) unsafe extern "C" fn ibv_get_device_name(device: *mut ibv_device) -> *const c_char {
    // SAFETY: the call's contract.
    call::or("ibv_get_device_name", ptr::null(), || unsafe {
        Ok(argument("device", device)?.name.as_ptr())
    })
}

pub(crate) unsafe extern "C" fn ibv_get_device_index(device: *mut ibv_device) -> c_int {
    // SAFETY: the call's contract.
    call::or("ibv_get_device_index", -1, || unsafe {
        Ok(device_at(device)?.index as c_int)
    })
}

pub(crate) unsafe extern "C" fn ibv_get_device_guid(device: *mut ibv_device) -> u64 {
    // SAFETY: the call's contract.
    call::or("ibv_get_device_guid", 0, || unsafe {
        Ok(query::guid(&*device_at(device)?.nic()?))
    })
}

pub(crate) unsafe extern "C" fn ibv_open_device(device: *mut ibv_device) -> *mut ibv_context {
    call::pointer("ibv_open_device", || {
        // SAFETY: the call's contract.
        let nic = unsafe { device_at(device) }?.nic()?;
        nic.control.check_usable()?;
        let events = EventQueue::new()?;
        let head = Head::new(head(device, events.fd()));
        let context = Arc::new(Context { head, nic, events });
        context.nic.with(|agent, services| {
            agent.link_is_up.get_or_insert(services.device.link().up);
            agent.contexts.push(Arc::clone(&context));
            Ok(context.raw())
        })
    })
}

fn head(device: *mut ibv_device, async_fd: c_int) -> verbs_context {
    let ops = ibv_context_ops {
        poll_cq: Some(poll::poll_cq),
        req_notify_cq: Some(cq::req_notify_cq),
        post_send: Some(post_send::post_send),
        post_recv: Some(post_recv::post_recv),
        post_srq_recv: Some(post_recv::post_srq_recv),
        ..Default::default()
    };
    verbs_context {
        query_port: Some(query::query_port),
        query_device_ex: Some(query::query_device_ex),
        create_cq_ex: Some(cq::create_cq_ex),
        create_qp_ex: Some(create_qp::create_qp_ex),
        sz: size_of::<verbs_context>(),
        context: ibv_context {
            device,
            ops,
            cmd_fd: -1,
            async_fd,
            num_comp_vectors: super::COMP_VECTORS,
            abi_compat: EXTENDED,
            ..Default::default()
        },
        ..Default::default()
    }
}

pub(crate) unsafe extern "C" fn ibv_close_device(context: *mut ibv_context) -> c_int {
    call::minus_one("ibv_close_device", || {
        // SAFETY: the call's contract.
        let context = unsafe { Context::shared("context", context) }?;
        context.nic.destroy(|agent, services| {
            context.destroy_objects(agent, services)?;
            agent.contexts.retain(|other| !Arc::ptr_eq(other, &context));
            Ok(())
        })?;
        Ok(())
    })
}

/// The count of the object that an event is about, if it is about one.
///
/// # Safety
///
/// That object must be alive, as it is while the event is queued or unacknowledged.
unsafe fn unacknowledged<'a>(event: &ibv_async_event) -> Option<&'a Unacknowledged> {
    let element = ptr::with_exposed_provenance_mut::<u8>(event.element);
    // SAFETY: the caller's promise, and the event's type tells the object's.
    unsafe {
        match event.event_type {
            IBV_EVENT_CQ_ERR => Some(&cq::Cq::at(element.cast()).async_events),
            IBV_EVENT_SRQ_ERR | IBV_EVENT_SRQ_LIMIT_REACHED => {
                Some(&srq::Srq::at(element.cast()).async_events)
            }
            IBV_EVENT_QP_FATAL
            | IBV_EVENT_QP_REQ_ERR
            | IBV_EVENT_QP_ACCESS_ERR
            | IBV_EVENT_QP_LAST_WQE_REACHED => Some(&qp::Qp::at(element.cast()).async_events),
            _ => None,
        }
    }
}

pub(crate) unsafe extern "C-unwind" fn ibv_get_async_event(
    context: *mut ibv_context,
    event: *mut ibv_async_event,
) -> c_int {
    const CALL: &str = "ibv_get_async_event";
    // SAFETY: the call's contract; and an object takes its events out of the queue before it goes.
    unsafe {
        if call::minus_one(CALL, || {
            argument("event", event)?;
            Context::shared("context", context)?.nic.check_owned()
        }) != 0
        {
            return -1;
        }
        let taken = Context::at(context)
            .events
            .wait(|event| unacknowledged(event).map_or((), Unacknowledged::add));
        call::minus_one(CALL, || {
            output(
                "event",
                event,
                taken.map_err(|errno| Failure::quiet(errno as c_int))?,
            )
        })
    }
}

pub(crate) unsafe extern "C" fn ibv_ack_async_event(event: *mut ibv_async_event) {
    // SAFETY: the call's contract.
    if let Some(count) = unsafe { event.as_ref().and_then(|event| unacknowledged(event)) } {
        count.acknowledge(1);
    }
}

/// Registered pages stay with the parent, as Linux has copied pinned pages at a fork since 5.12.
pub(crate) extern "C" fn ibv_is_fork_initialized() -> u32 {
    IBV_FORK_UNNEEDED
}
