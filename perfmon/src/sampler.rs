//! Reading in the background, for threads that must never wait.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crate::{Error, Group, Reading};

const COMPLETE: u64 = 1 << 63;
const PARTIAL: u64 = 1 << 62;
const BYTES: u64 = PARTIAL - 1;
const NOTHING: u64 = 0;

/// The sum of one reading.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Summary {
    /// Bytes in the domains that answered.
    pub bytes: u64,
    /// Whether all did.
    pub complete: bool,
}

/// The newest sum of a [`Sampler`]. It is one word, so it can be neither torn nor contended.
#[derive(Clone, Debug, Default)]
struct Latest(Arc<AtomicU64>);

impl Latest {
    #[inline]
    fn get(&self) -> Option<Summary> {
        let word = self.0.load(Relaxed);
        (word != NOTHING).then_some(Summary {
            bytes: word & BYTES,
            complete: word & COMPLETE != 0,
        })
    }

    fn set(&self, reading: &Reading) {
        let flag = if reading.is_complete() {
            COMPLETE
        } else {
            PARTIAL
        };
        self.0.store(
            reading
                .total()
                .map_or(NOTHING, |bytes| bytes.min(BYTES) | flag),
            Relaxed,
        );
    }
}

/// A thread that reads a group's occupancy until this is dropped, and then drops the group.
pub struct Sampler {
    latest: Latest,
    running: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
}

impl Sampler {
    /// Reads at once and then every `interval`, and hands each reading to `publish`. The thread
    /// inherits the caller's CPUs, so do not call this on a polling core.
    pub fn start(
        group: Group,
        interval: Duration,
        mut publish: impl FnMut(&Reading) + Send + 'static,
    ) -> Result<Self, Error> {
        let latest = Latest::default();
        let (stop, stopped) = mpsc::channel();
        let shared = latest.clone();
        let sample = move || {
            loop {
                let reading = group.occupancy();
                shared.set(&reading);
                publish(&reading);
                if stopped.recv_timeout(interval) != Err(RecvTimeoutError::Timeout) {
                    break;
                }
            }
        };
        let thread = thread::Builder::new()
            .name("pmd-l3-sampler".into())
            .spawn(sample);
        Ok(Self {
            latest,
            running: Some((stop, thread.map_err(Error::Thread)?)),
        })
    }

    /// The newest sum, in one load. `None` before the first reading, and if no domain answered.
    #[inline]
    pub fn latest(&self) -> Option<Summary> {
        self.latest.get()
    }
}

impl Drop for Sampler {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            // Bounded, as reading and dropping a group both are.
            let _ = thread.join();
        }
    }
}
