//! What any thread may learn about an open device without a lock.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use bnxt_diag::{Counter, Hub, State};
use bnxt_driver::EventFd;

use crate::event::Events;
use crate::{Error, ErrorKind, Event};

/// It outlives the device, so it must hold none of its registers.
pub(crate) struct Condition {
    pub hub: Arc<Hub>,
    pub events: Events,
    /// Why the device can no longer be used.
    ended: OnceLock<Error>,
    unstarted_cores: AtomicUsize,
    /// What each core waits on.
    descriptors: Vec<EventFd>,
    announcements: AtomicU64,
}

impl Condition {
    pub(crate) fn new(hub: &Arc<Hub>, events: &Events, descriptors: Vec<EventFd>) -> Self {
        Self {
            hub: Arc::clone(hub),
            events: events.clone(),
            ended: OnceLock::new(),
            unstarted_cores: AtomicUsize::new(descriptors.len()),
            descriptors,
            announcements: AtomicU64::new(0),
        }
    }

    pub(crate) fn core_started(&self) {
        self.unstarted_cores.fetch_sub(1, Ordering::Relaxed);
    }

    pub(crate) fn all_cores_started(&self) -> bool {
        self.unstarted_cores.load(Ordering::Relaxed) == 0
    }

    #[inline(always)]
    pub(crate) fn end(&self) -> Option<&Error> {
        self.ended.get().inspect(|_| std::hint::cold_path())
    }

    /// The first reason stays.
    pub(crate) fn end_with(&self, reason: Error) {
        self.ended.get_or_init(|| reason);
        self.descriptors.iter().for_each(EventFd::signal);
    }

    pub(crate) fn announcements(&self) -> u64 {
        self.announcements.load(Ordering::SeqCst)
    }

    pub(crate) fn announce(&self) {
        self.announcements.fetch_add(1, Ordering::SeqCst);
        self.descriptors.iter().for_each(EventFd::signal);
    }

    /// Tells the cores, the owner and the operator, unless they have been told.
    pub(crate) fn lose_device(&self, reason: String) {
        if self.end().is_some() {
            return;
        }
        let error = Error::new(ErrorKind::DeviceLost, &reason);
        tracing::error!("{reason}");
        self.hub.control_probe().add(Counter::DeviceFailures, 1);
        self.hub.update_status(|status| {
            status.state = State::Failed;
            status.reason = Some(reason);
        });
        self.events.push(Event::DeviceLost(error.clone()));
        self.end_with(error);
    }
}
