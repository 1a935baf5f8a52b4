//! The time that the control thread and the software NIC go by.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

/// Time that moves only when told to, shared by every host of a test.
#[derive(Clone, Debug)]
pub struct VirtualClock {
    start: Instant,
    elapsed_nanos: Arc<AtomicU64>,
}

impl VirtualClock {
    /// The current virtual time.
    pub fn now(&self) -> Instant {
        self.start + self.elapsed()
    }

    /// How far it has been moved.
    pub fn elapsed(&self) -> Duration {
        Duration::from_nanos(self.elapsed_nanos.load(Ordering::Relaxed))
    }

    /// Moves it on.
    pub fn advance(&self, by: Duration) {
        self.elapsed_nanos
            .fetch_add(by.as_nanos() as u64, Ordering::Relaxed);
    }
}

impl Default for VirtualClock {
    fn default() -> Self {
        Self {
            start: Instant::now(),
            elapsed_nanos: Arc::default(),
        }
    }
}

/// Real or virtual time.
#[derive(Clone, Debug, Default)]
pub struct Clock(pub Option<VirtualClock>);

impl Clock {
    /// The current time.
    #[inline]
    pub fn now(&self) -> Instant {
        self.0.as_ref().map_or_else(Instant::now, VirtualClock::now)
    }

    /// Whether a test moves it.
    pub fn is_virtual(&self) -> bool {
        self.0.is_some()
    }

    /// Lets `duration` pass.
    pub fn sleep(&self, duration: Duration) {
        match &self.0 {
            Some(clock) => clock.advance(duration),
            None => std::thread::sleep(duration),
        }
    }
}
