//! What ends [`Core::running`](crate::Core::running).

use std::sync::atomic::{AtomicBool, Ordering, fence};
use std::sync::{Arc, PoisonError, RwLock};

use bnxt_driver::EventFd;

/// Asks a [`Nic`](crate::Nic)'s cores to stop, from any thread.
#[derive(Clone, Debug)]
pub struct Stopper(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    is_stopped: AtomicBool,
    /// Those of the current cores.
    descriptors: RwLock<Vec<EventFd>>,
}

impl Stopper {
    pub(crate) fn new() -> Self {
        Self(Arc::default())
    }

    /// Makes [`Core::running`](crate::Core::running) false, for good, and ends any
    /// [`wait`](crate::Core::wait).
    pub fn stop(&self) {
        self.0.is_stopped.store(true, Ordering::SeqCst);
        fence(Ordering::SeqCst);
        // A signal handler must not wait for the thread that it interrupts. A writer wakes them later.
        if let Ok(descriptors) = self.0.descriptors.try_read() {
            descriptors.iter().for_each(EventFd::signal);
        }
    }

    /// Whether [`stop`](Self::stop) has been called.
    #[inline]
    pub fn is_stopped(&self) -> bool {
        self.0.is_stopped.load(Ordering::Relaxed)
    }

    fn wake_cores(&self) {
        let descriptors = self.0.descriptors.read();
        (descriptors.unwrap_or_else(PoisonError::into_inner).iter()).for_each(EventFd::signal);
    }

    fn change_cores(&self, change: impl FnOnce(&mut Vec<EventFd>)) {
        change(&mut (self.0.descriptors.write()).unwrap_or_else(PoisonError::into_inner));
        fence(Ordering::SeqCst);
        if self.is_stopped() {
            self.wake_cores();
        }
    }
}

/// Whether the cores of one opening of the device are to go on. Each port or core holds a clone.
#[derive(Clone)]
pub(crate) struct Running {
    /// Unlike the stopper, this starts afresh when the device is reopened.
    halted: Arc<AtomicBool>,
    stopper: Stopper,
}

impl Running {
    pub(crate) fn new(stopper: &Stopper) -> Self {
        // The cores of the last opening are gone.
        stopper.change_cores(Vec::clear);
        Self {
            halted: Arc::default(),
            stopper: stopper.clone(),
        }
    }

    #[inline]
    pub(crate) fn is_running(&self) -> bool {
        !self.halted.load(Ordering::Relaxed) && !self.stopper.is_stopped()
    }

    pub(crate) fn halt(&self) {
        self.halted.store(true, Ordering::SeqCst);
        self.stopper.wake_cores();
    }

    /// Has a stop or a halt signal a core's descriptor.
    pub(crate) fn wake_on_stop(&self, descriptor: &EventFd) {
        (self.stopper).change_cores(|descriptors| descriptors.push(descriptor.clone()));
    }

    /// Whether a port or core exists, whose doorbells keep the device's registers mapped.
    pub(crate) fn has_cores(&self) -> bool {
        Arc::strong_count(&self.halted) > 1
    }

    pub(crate) fn halt_on_drop(&self) -> HaltOnDrop<'_> {
        HaltOnDrop(Some(self))
    }
}

/// Halts the cores, unless it is cancelled.
pub(crate) struct HaltOnDrop<'a>(Option<&'a Running>);

impl HaltOnDrop<'_> {
    pub(crate) fn cancel(mut self) {
        self.0 = None;
    }
}

impl Drop for HaltOnDrop<'_> {
    fn drop(&mut self) {
        if let Some(running) = self.0 {
            running.halt();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use nix::poll::{PollFd, PollFlags, poll};

    use super::*;

    #[test]
    fn a_stop_that_interrupts_a_cores_start_wakes_the_others() {
        let (stopper, descriptor) = (Stopper::new(), EventFd::new().unwrap());
        Running::new(&stopper).wake_on_stop(&descriptor);
        stopper.change_cores(|_| stopper.stop());
        let mut watched = [PollFd::new(descriptor.as_fd(), PollFlags::POLLIN)];
        assert_eq!(poll(&mut watched, 0u8), Ok(1));
    }
}
