//! Event channels, and the waiting that a synchronous id does on one of its own.

use std::collections::VecDeque;
use std::ffi::CStr;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::{fmt, mem, process, ptr};

use libc::{c_char, c_int};
use nix::errno::Errno;

use super::abi::*;
use super::id::Id;
use super::{connect, device, qp};
use crate::call::{self, EXPLAINING, Failure, Result, ensure, output};
use crate::event_queue::EventQueue;
use crate::object::{Head, Object};

/// By `enum rdma_cm_event_type`.
const EVENT_NAMES: [&CStr; 16] = [
    c"RDMA_CM_EVENT_ADDR_RESOLVED",
    c"RDMA_CM_EVENT_ADDR_ERROR",
    c"RDMA_CM_EVENT_ROUTE_RESOLVED",
    c"RDMA_CM_EVENT_ROUTE_ERROR",
    c"RDMA_CM_EVENT_CONNECT_REQUEST",
    c"RDMA_CM_EVENT_CONNECT_RESPONSE",
    c"RDMA_CM_EVENT_CONNECT_ERROR",
    c"RDMA_CM_EVENT_UNREACHABLE",
    c"RDMA_CM_EVENT_REJECTED",
    c"RDMA_CM_EVENT_ESTABLISHED",
    c"RDMA_CM_EVENT_DISCONNECTED",
    c"RDMA_CM_EVENT_DEVICE_REMOVAL",
    c"RDMA_CM_EVENT_MULTICAST_JOIN",
    c"RDMA_CM_EVENT_MULTICAST_ERROR",
    c"RDMA_CM_EVENT_ADDR_CHANGE",
    c"RDMA_CM_EVENT_TIMEWAIT_EXIT",
];

/// Each of its ids owns a reference to it, and so does the program if it made it.
#[repr(C)]
pub(super) struct Channel {
    head: Head<rdma_event_channel>,
    pub events: EventQueue<Box<Event>>,
    /// It was made for one id, which is therefore synchronous.
    pub is_private: bool,
    process: u32,
}

// SAFETY: `head` is first.
unsafe impl Object for Channel {
    type Raw = rdma_event_channel;
}

/// The program owns it from `rdma_get_cm_event` to `rdma_ack_cm_event`.
#[repr(C)]
pub(super) struct Event {
    head: Head<rdma_cm_event>,
    pub id: Arc<Id>,
    /// Of a request.
    pub listener: Option<Arc<Id>>,
    /// The head points into it.
    private_data: Vec<u8>,
}

impl Event {
    pub(super) fn new(id: &Arc<Id>, event: u32) -> Self {
        Self {
            head: Head::new(rdma_cm_event {
                id: id.raw(),
                event,
                ..Default::default()
            }),
            id: Arc::clone(id),
            listener: None,
            private_data: Vec::new(),
        }
    }

    /// One that reports a failure, which is logged as a failed call would be.
    pub(super) fn failed(id: &Arc<Id>, event: u32, status: c_int, why: impl fmt::Display) -> Self {
        if EXPLAINING.load(Ordering::Relaxed) {
            tracing::warn!("{}: {why}", event_name(event).to_string_lossy());
        }
        let mut failed = Self::new(id, event);
        failed.head().status = status;
        failed
    }

    pub(super) fn for_listener(mut self, listener: &Arc<Id>) -> Self {
        self.head().listen_id = listener.raw();
        self.listener = Some(Arc::clone(listener));
        self
    }

    /// Comes before [`with_data`](Self::with_data), which fills in a part of it.
    pub(super) fn with_param(mut self, param: event_param) -> Self {
        self.head().param = param;
        self
    }

    pub(super) fn with_data(mut self, data: Vec<u8>) -> Self {
        self.private_data = data;
        let (start, len) = (self.private_data.as_ptr(), self.private_data.len() as u8);
        // Both kinds of parameter start with these two.
        let param = &mut self.head().param;
        (param.conn.private_data, param.conn.private_data_len) = (start, len);
        self
    }

    fn head(&mut self) -> &mut rdma_cm_event {
        // SAFETY: the program does not have an event that is borrowed here.
        unsafe { &mut *self.head.get() }
    }

    /// The id that cannot be destroyed until this is acknowledged.
    fn owner(&self) -> &Id {
        self.listener.as_ref().unwrap_or(&self.id)
    }

    /// What a synchronous call makes of it.
    pub(super) fn outcome(&mut self) -> Result<()> {
        let errno = match (self.head().event, self.head().status) {
            (RDMA_CM_EVENT_DEVICE_REMOVAL, _) => libc::ENODEV,
            (RDMA_CM_EVENT_DISCONNECTED, _) => libc::ECONNRESET,
            (_, 0) => return Ok(()),
            // The peer's own reason.
            (_, 1..) => libc::ECONNREFUSED,
            (_, status) => -status,
        };
        Err(Failure::quiet(errno))
    }

    /// Does the part that belongs on the program's thread. False if nothing is left to report.
    fn prepare(&mut self) -> bool {
        let id = Arc::clone(&self.id);
        if let Some(listener) = &self.listener {
            listener.backlog.fetch_sub(1, Ordering::Relaxed);
            let is_synchronous = id.state().channel.is_private;
            if is_synchronous {
                let Ok(own) = Channel::private() else {
                    id.close();
                    return false;
                };
                id.move_to(&own);
            }
            // SAFETY: the listener is alive, and the program does not have the new id yet.
            unsafe { (*id.raw()).context = (*listener.raw()).context };
            // The program's reference.
            mem::forget(id);
            return true;
        }
        if let RDMA_CM_EVENT_CONNECT_RESPONSE | RDMA_CM_EVENT_ESTABLISHED = self.head().event {
            let state = id.state();
            if state.is_to_localhost {
                id.publish(&state);
            }
        }
        match self.head().event {
            RDMA_CM_EVENT_CONNECT_RESPONSE if id.qp().is_some() => {
                self.head().event = RDMA_CM_EVENT_ESTABLISHED;
                if let Err(failure) = connect::finish(&id) {
                    self.head().event = RDMA_CM_EVENT_CONNECT_ERROR;
                    self.head().status = -failure.report("rdma_get_cm_event");
                }
            }
            // A failure has been logged, and changes nothing for the program.
            RDMA_CM_EVENT_REJECTED => drop(qp::stop(&id)),
            _ => {}
        }
        true
    }

    pub(super) fn acknowledge(self) {
        self.owner().unacknowledged.acknowledge(1);
    }
}

impl Channel {
    fn new(is_private: bool) -> Result<Arc<Self>> {
        let events = EventQueue::new()?;
        Ok(Arc::new(Self {
            head: Head::new(rdma_event_channel { fd: events.fd() }),
            events,
            is_private,
            process: process::id(),
        }))
    }

    pub(super) fn private() -> Result<Arc<Self>> {
        Self::new(true)
    }

    /// The argument `channel`, which may be null, if this process may use it.
    ///
    /// # Safety
    ///
    /// As for [`Object::shared`].
    pub(super) unsafe fn owned(raw: *mut rdma_event_channel) -> Result<Option<Arc<Self>>> {
        // SAFETY: the caller's promise.
        let channel = unsafe { Self::optional(raw) };
        ensure!(
            channel.iter().all(|it| it.process == process::id()),
            EPERM,
            "the channel was made before a fork; make it in the process that uses it"
        );
        Ok(channel)
    }

    /// Takes out the unread events of an id, which include a listener's requests.
    pub(super) fn take_events_of(&self, id: &Id) -> VecDeque<Box<Event>> {
        self.events
            .remove(|event| ptr::eq(&*event.id, id) || ptr::eq(event.owner(), id))
    }

    /// Waits for an event, which must then be acknowledged. The rules of [`EventQueue::wait`] apply.
    ///
    /// # Safety
    ///
    /// It takes over one reference to the channel. That keeps the channel for a thread that still
    /// waits when the program destroys it, and is leaked if the thread is cancelled.
    pub(super) unsafe fn next(channel: *const Self) -> std::result::Result<Box<Event>, Errno> {
        loop {
            // SAFETY: the caller's promise.
            let events = unsafe { &(*channel).events };
            let mut taken = events.wait(|event| event.owner().unacknowledged.add());
            let is_for_program = taken.as_mut().map_or(true, |event| {
                call::or("rdma_get_cm_event", true, || Ok(event.prepare()))
            });
            if is_for_program {
                // SAFETY: as above.
                call::uncancelled(|| unsafe { Arc::decrement_strong_count(channel) });
                return taken;
            }
            call::uncancelled(|| taken.map(|event| event.acknowledge()).ok());
        }
    }
}

impl Id {
    /// Sends its events to `channel` from now on, and those that are unread too.
    fn move_to(&self, channel: &Arc<Channel>) {
        let mut state = self.state();
        for event in state.channel.take_events_of(self) {
            let request = event.listener.is_some().then(|| Arc::clone(&event.id));
            // Its own events must follow the request, and be there before the program sees it.
            let mut its_state = request.as_ref().map(|request| request.state());
            let mut later = VecDeque::new();
            if let Some((request, its_state)) = request.as_ref().zip(its_state.as_mut()) {
                later = request.switch(&mut its_state.channel, channel);
            }
            channel.events.push(event);
            later.into_iter().for_each(|it| channel.events.push(it));
        }
        self.switch(&mut state.channel, channel);
    }

    /// Changes its channel, and returns what it had left on the old one.
    fn switch(&self, current: &mut Arc<Channel>, new: &Arc<Channel>) -> VecDeque<Box<Event>> {
        // SAFETY: the program is in a call on this id, or does not have it yet.
        unsafe { (*self.raw()).channel = new.raw() };
        mem::replace(current, Arc::clone(new)).take_events_of(self)
    }

    /// Leaves an event in `id->event`, where a synchronous id shows its latest.
    pub(super) fn keep_event(&self, event: Option<Box<Event>>) {
        let new = event.map_or(ptr::null_mut(), Box::into_raw).cast();
        // SAFETY: the program is in a call on this id. The field is null or an event of ours.
        unsafe { acknowledge_raw(ptr::replace(&raw mut (*self.raw()).event, new)) };
    }

    /// Acknowledges that event.
    pub(super) fn release_event(&self) {
        self.keep_event(None);
    }

    /// For a synchronous id, waits for the event that ends the current call.
    pub(super) fn complete(&self) -> Result<()> {
        let channel = Arc::clone(&self.state().channel);
        if !channel.is_private {
            return Ok(());
        }
        self.release_event();
        // SAFETY: that is a reference.
        let taken = unsafe { Channel::next(Arc::into_raw(channel)) };
        let mut event = taken.map_err(|errno| Failure::quiet(errno as c_int))?;
        let outcome = event.outcome();
        self.keep_event(Some(event));
        outcome
    }

    /// As [`complete`](Self::complete), for a call whose event has come already, or never will.
    pub(super) fn complete_at_once(&self) {
        let channel = Arc::clone(&self.state().channel);
        if channel.is_private
            && let Some(event) = channel.take_events_of(self).pop_front()
        {
            event.owner().unacknowledged.add();
            self.keep_event(Some(event));
        }
    }
}

/// # Safety
///
/// `event` must be null, or one that the program owns.
unsafe fn acknowledge_raw(event: *mut rdma_cm_event) {
    if !event.is_null() {
        // SAFETY: the caller's promise, and an `Event` starts with its head.
        unsafe { Box::<Event>::from_raw(event.cast()) }.acknowledge();
    }
}

pub(super) extern "C" fn rdma_create_event_channel() -> *mut rdma_event_channel {
    call::pointer("rdma_create_event_channel", || {
        device::check_any()?;
        Ok(Arc::into_raw(Channel::new(false)?).cast_mut().cast())
    })
}

pub(super) unsafe extern "C" fn rdma_destroy_event_channel(channel: *mut rdma_event_channel) {
    // SAFETY: the call's contract, by which the program gives up its reference.
    call::or("rdma_destroy_event_channel", (), || unsafe {
        let channel = Channel::shared("channel", channel)?;
        ensure!(
            !channel.is_private,
            EINVAL,
            "the channel is a synchronous id's own, and goes with that id"
        );
        Arc::decrement_strong_count(Arc::as_ptr(&channel));
        Ok(())
    })
}

pub(super) unsafe extern "C-unwind" fn rdma_get_cm_event(
    channel: *mut rdma_event_channel,
    event: *mut *mut rdma_cm_event,
) -> c_int {
    const CALL: &str = "rdma_get_cm_event";
    // SAFETY: the call's contract.
    unsafe {
        let held = call::or(CALL, ptr::null(), || {
            ensure!(!event.is_null(), EINVAL, "event is NULL");
            Channel::owned(channel)?;
            Channel::shared("channel", channel).map(Arc::into_raw)
        });
        if held.is_null() {
            return -1;
        }
        let taken = Channel::next(held);
        call::minus_one(CALL, || {
            let taken = taken.map_err(|errno| Failure::quiet(errno as c_int))?;
            output("event", event, Box::into_raw(taken).cast())
        })
    }
}

pub(super) unsafe extern "C" fn rdma_ack_cm_event(event: *mut rdma_cm_event) -> c_int {
    call::minus_one("rdma_ack_cm_event", || {
        ensure!(!event.is_null(), EINVAL, "event is NULL");
        // SAFETY: the call's contract.
        unsafe { acknowledge_raw(event) };
        Ok(())
    })
}

fn event_name(event: u32) -> &'static CStr {
    EVENT_NAMES.get(event as usize).unwrap_or(&c"UNKNOWN EVENT")
}

pub(super) extern "C" fn rdma_event_str(event: u32) -> *const c_char {
    event_name(event).as_ptr()
}

pub(super) unsafe extern "C" fn rdma_migrate_id(
    id: *mut rdma_cm_id,
    channel: *mut rdma_event_channel,
) -> c_int {
    call::minus_one("rdma_migrate_id", || {
        // SAFETY: the call's contract.
        let (id, channel) = unsafe { (Id::owned(id)?, Channel::owned(channel)?) };
        let current = Arc::clone(&id.state().channel);
        ensure!(
            channel.is_some() || !current.is_private,
            EINVAL,
            "channel is NULL, but the id is synchronous already"
        );
        let channel = channel.map_or_else(Channel::private, Ok)?;
        id.release_event();
        id.unacknowledged
            .wait_for_none("an rdma_cm id's tie to its channel");
        if !Arc::ptr_eq(&channel, &current) {
            id.move_to(&channel);
        }
        Ok(())
    })
}
