//! Waking the thread that sleeps for a card.

use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use bnxt_vfio::EventFd;

/// Signals a sleeper once. While nobody sleeps it costs one load.
///
/// The sleeper sets it and then looks for work; whoever makes work does so with a sequentially
/// consistent write, or under a lock that the sleeper takes, and then raises it. One of the two
/// sees the other.
#[derive(Default)]
pub(crate) struct Alarm {
    is_set: AtomicBool,
    sleeper: OnceLock<EventFd>,
}

impl Alarm {
    /// Every call must name the same `sleeper`.
    pub fn set(&self, sleeper: &EventFd) {
        self.sleeper.get_or_init(|| sleeper.clone());
        self.is_set.store(true, SeqCst);
    }

    pub fn cancel(&self) {
        self.is_set.store(false, SeqCst);
    }

    #[inline(always)]
    pub fn raise(&self) {
        if self.is_set.load(SeqCst) {
            self.signal();
        }
    }

    #[cold]
    fn signal(&self) {
        if self.is_set.swap(false, SeqCst)
            && let Some(sleeper) = self.sleeper.get()
        {
            sleeper.signal();
        }
    }
}
