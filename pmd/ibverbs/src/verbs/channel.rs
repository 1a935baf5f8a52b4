//! Completion channels.

use std::ptr;
use std::sync::Arc;

use libc::{c_int, c_void};

use super::context::Context;
use super::cq::Cq;
use crate::abi::{ibv_comp_channel, ibv_context, ibv_cq};
use crate::call::{self, Failure, argument, ensure};
use crate::event_queue::EventQueue;
use crate::object::{Head, Object};

/// The program owns one reference to it, and each of its CQs another.
#[repr(C)]
pub(super) struct Channel {
    head: Head<ibv_comp_channel>,
    pub context: Arc<Context>,
    /// The addresses of CQs, which take theirs out before they go.
    pub events: EventQueue<usize>,
}

// SAFETY: `head` is first.
unsafe impl Object for Channel {
    type Raw = ibv_comp_channel;
}

pub(crate) unsafe extern "C" fn ibv_create_comp_channel(
    raw: *mut ibv_context,
) -> *mut ibv_comp_channel {
    call::pointer("ibv_create_comp_channel", || {
        // SAFETY: the call's contract.
        let context = unsafe { Context::shared("context", raw) }?;
        let events = EventQueue::new()?;
        let head = Head::new(ibv_comp_channel {
            context: raw,
            fd: events.fd(),
            refcnt: 0,
        });
        Ok(Arc::into_raw(Arc::new(Channel {
            head,
            context,
            events,
        }))
        .cast_mut()
        .cast())
    })
}

pub(crate) unsafe extern "C" fn ibv_destroy_comp_channel(raw: *mut ibv_comp_channel) -> c_int {
    call::code("ibv_destroy_comp_channel", || {
        // SAFETY: the call's contract.
        let channel = unsafe { Channel::shared("channel", raw) }?;
        channel.context.nic.destroy(|agent, _| {
            let uses_it = |cq: &&Arc<Cq>| {
                cq.channel
                    .as_ref()
                    .is_some_and(|its| Arc::ptr_eq(its, &channel))
            };
            let cqs = agent.cqs.values().filter(uses_it).count();
            ensure!(
                cqs == 0,
                EBUSY,
                "{cqs} CQs still use the channel; destroy them first"
            );
            Ok(())
        })?;
        // SAFETY: this is the program's reference, which it gives up.
        unsafe { Arc::decrement_strong_count(Arc::as_ptr(&channel)) };
        Ok(())
    })
}

pub(crate) unsafe extern "C-unwind" fn ibv_get_cq_event(
    channel: *mut ibv_comp_channel,
    cq: *mut *mut ibv_cq,
    cq_context: *mut *mut c_void,
) -> c_int {
    const CALL: &str = "ibv_get_cq_event";
    let cq_at = ptr::with_exposed_provenance_mut::<ibv_cq>;
    // SAFETY: the call's contract; and a CQ lives while its event is queued or unacknowledged.
    unsafe {
        if call::minus_one(CALL, || {
            argument("cq", cq).and(argument("cq_context", cq_context))?;
            Channel::shared("channel", channel)?
                .context
                .nic
                .check_owned()
        }) != 0
        {
            return -1;
        }
        let taken = Channel::at(channel)
            .events
            .wait(|&cq| Cq::at(cq_at(cq)).completion_events.add());
        call::minus_one(CALL, || {
            let notified = cq_at(taken.map_err(|errno| Failure::quiet(errno as c_int))?);
            cq.write(notified);
            cq_context.write((*notified).cq_context);
            Ok(())
        })
    }
}

pub(crate) unsafe extern "C" fn ibv_ack_cq_events(cq: *mut ibv_cq, count: u32) {
    // SAFETY: the call's contract.
    if let Some(cq) = unsafe { Cq::optional(cq) } {
        cq.completion_events.acknowledge(count);
    }
}
