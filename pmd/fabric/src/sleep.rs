//! How the control thread rests between turns, and how it is woken.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::{Duration, Instant};

use bnxt_driver::EventFd;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};

/// How long the control thread may rest. Of several answers, the least counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sleep {
    /// For a millisecond, with no interrupt armed. Cores that spin need this, as they cannot wake
    /// the thread without a system call. They step a software NIC themselves.
    Tick,
    /// Until then, an interrupt, or [`wake`](crate::ControlHandle::wake).
    Until(Instant),
    /// Until an interrupt or [`wake`](crate::ControlHandle::wake).
    UntilWoken,
}

impl From<Option<Instant>> for Sleep {
    fn from(deadline: Option<Instant>) -> Self {
        deadline.map_or(Self::UntilWoken, Self::Until)
    }
}

const AWAKE: u8 = 0;
/// It has been woken since its turn began, so it takes another.
const WOKEN: u8 = 1;
const ASLEEP: u8 = 2;

/// Wakes the control thread, with a system call only if it sleeps.
pub(crate) struct Waker {
    state: AtomicU8,
    event: EventFd,
}

impl Waker {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self {
            state: AtomicU8::new(AWAKE),
            event: EventFd::new()?,
        })
    }

    /// A turn will begin after this, and see all that the caller has done.
    pub(crate) fn wake(&self) {
        if self.state.swap(WOKEN, Ordering::AcqRel) == ASLEEP {
            self.event.signal();
        }
    }

    pub(crate) fn begin_turn(&self) {
        self.state.swap(AWAKE, Ordering::AcqRel);
    }

    /// Has `wait` sleep on the descriptors, unless a wake has come since the turn began.
    pub(crate) fn sleep(
        &self,
        interrupts: &[EventFd],
        wait: impl FnOnce(&[BorrowedFd<'_>]) -> io::Result<()>,
    ) -> io::Result<()> {
        self.event.clear();
        let fell_asleep =
            (self.state).compare_exchange(AWAKE, ASLEEP, Ordering::AcqRel, Ordering::Acquire);
        if fell_asleep.is_err() {
            return Ok(());
        }
        let descriptors: Vec<_> = interrupts
            .iter()
            .chain([&self.event])
            .map(AsFd::as_fd)
            .collect();
        wait(&descriptors)
    }
}

/// Returns when one of `descriptors` is readable, a signal arrives, or `limit` is over.
pub fn wait_readable(descriptors: &[BorrowedFd<'_>], limit: Duration) -> io::Result<()> {
    let watch = |&descriptor| PollFd::new(descriptor, PollFlags::POLLIN);
    let mut watched: Vec<_> = descriptors.iter().map(watch).collect();
    match ppoll(&mut watched, Some(limit.into()), None) {
        Ok(_) | Err(Errno::EINTR) => Ok(()),
        Err(errno) => Err(errno.into()),
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicU32;

    use super::*;

    #[test]
    fn no_wake_is_lost_wherever_it_falls() {
        const ROUNDS: u32 = 5_000;
        const FOR_EVER: Duration = Duration::from_secs(60);
        let (waker, asked, seen) = (Waker::new().unwrap(), AtomicU32::new(0), AtomicU32::new(0));
        std::thread::scope(|scope| {
            let asker = scope.spawn(|| {
                for round in 1..=ROUNDS {
                    asked.store(round, Ordering::Relaxed);
                    waker.wake();
                    while seen.load(Ordering::Relaxed) < round {
                        std::thread::park();
                    }
                }
            });
            let mut timeouts = 0;
            while seen.load(Ordering::Relaxed) < ROUNDS {
                waker.begin_turn();
                seen.store(asked.load(Ordering::Relaxed), Ordering::Relaxed);
                asker.thread().unpark();
                let start = Instant::now();
                if seen.load(Ordering::Relaxed) < ROUNDS {
                    waker
                        .sleep(&[], |all| wait_readable(all, FOR_EVER))
                        .unwrap();
                }
                timeouts += u32::from(start.elapsed() >= FOR_EVER);
            }
            assert_eq!(timeouts, 0);
        });
    }
}
