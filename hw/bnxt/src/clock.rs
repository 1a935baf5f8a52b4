//! The driver's view of time.

use std::time::{Duration, Instant};

/// Tells the time, and passes it while a command is waited for.
pub trait Clock: Send {
    /// The present.
    fn now(&self) -> Instant;

    /// Called between two looks at a reply that has not come. Time must advance in the long run.
    fn relax(&mut self);
}

/// Real time, for a device that runs by itself.
#[derive(Clone, Copy, Debug, Default)]
pub struct SystemClock;

impl SystemClock {
    /// About as long as firmware takes over a simple command.
    const PAUSE: Duration = Duration::from_micros(25);
}

impl Clock for SystemClock {
    fn now(&self) -> Instant {
        Instant::now()
    }

    fn relax(&mut self) {
        std::thread::sleep(Self::PAUSE);
    }
}
