//! What ends [`Core::running`](crate::Core::running).

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

/// Asks a [`Nic`](crate::Nic)'s cores to stop, from any thread.
#[derive(Clone, Debug)]
pub struct Stopper(Arc<AtomicBool>);

impl Stopper {
    pub(crate) fn new() -> Self {
        Self(Arc::default())
    }

    /// Makes [`Core::running`](crate::Core::running) false, for good.
    pub fn stop(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    /// Whether [`stop`](Self::stop) has been called.
    #[inline]
    pub fn is_stopped(&self) -> bool {
        self.0.load(Ordering::Relaxed)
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
        self.halted.store(true, Ordering::Relaxed);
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
