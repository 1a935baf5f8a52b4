//! What ends [`Core::running`](crate::Core::running).

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bnxt_driver::EventFd;
use crossbeam_queue::ArrayQueue;

/// Asks a [`Nic`](crate::Nic)'s cores to stop, from any thread.
#[derive(Clone, Debug)]
pub struct Stopper(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    is_stopped: AtomicBool,
    /// Those of the current cores. No lock guards them, as a signal handler may be what stops.
    descriptors: ArrayQueue<EventFd>,
}

impl Stopper {
    pub(crate) fn new(cores: usize) -> Self {
        Self(Arc::new(Shared {
            is_stopped: AtomicBool::new(false),
            descriptors: ArrayQueue::new(cores),
        }))
    }

    /// Makes [`Core::running`](crate::Core::running) false, for good, and ends any
    /// [`wait`](crate::Core::wait).
    pub fn stop(&self) {
        self.0.is_stopped.store(true, Ordering::SeqCst);
        self.wake_cores();
    }

    /// Whether [`stop`](Self::stop) has been called.
    #[inline]
    pub fn is_stopped(&self) -> bool {
        self.0.is_stopped.load(Ordering::Relaxed)
    }

    /// A core that has been told to stop never waits again, so each is woken only once.
    fn wake_cores(&self) {
        while let Some(descriptor) = self.0.descriptors.pop() {
            descriptor.signal();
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
        stopper.wake_cores();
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
        self.stopper.0.descriptors.force_push(descriptor.clone());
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
