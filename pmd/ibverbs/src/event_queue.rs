//! Events behind a descriptor that works with `poll`, epoll and O_NONBLOCK.

use std::collections::VecDeque;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::sync::{Condvar, Mutex, PoisonError};

use libc::{c_int, c_void};
use nix::errno::Errno;

use crate::call::{Result, lock};

unsafe extern "C-unwind" {
    /// Declared here because `pthread_cancel` unwinds out of it.
    fn read(fd: c_int, buffer: *mut c_void, len: usize) -> isize;
}

/// A queue whose descriptor is readable while it holds an event.
pub(crate) struct EventQueue<T> {
    /// Counts the events that no reader has claimed.
    count: OwnedFd,
    events: Mutex<VecDeque<T>>,
}

impl<T> EventQueue<T> {
    pub(crate) fn new() -> Result<Self> {
        // SAFETY: it takes no pointer.
        let fd =
            Errno::result(unsafe { libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_SEMAPHORE) })?;
        Ok(Self {
            // SAFETY: the descriptor is new, so nobody else owns it.
            count: unsafe { OwnedFd::from_raw_fd(fd) },
            events: Mutex::default(),
        })
    }

    pub(crate) fn fd(&self) -> RawFd {
        self.count.as_raw_fd()
    }

    pub(crate) fn push(&self, event: T) {
        let mut events = lock(&self.events);
        events.push_back(event);
        // It fails only if the program has closed the descriptor, and so is not listening.
        let _ = nix::unistd::write(&self.count, &1_u64.to_ne_bytes());
    }

    /// Waits for an event as `read` does, so with EAGAIN and EINTR. `deliver` sees the event
    /// before a [`remove`](Self::remove) can miss it.
    ///
    /// Programs cancel threads that wait here. So call it from an `extern "C-unwind"` function,
    /// outside the guards of `call`, and with nothing alive that has a destructor.
    pub(crate) fn wait(&self, deliver: impl Fn(&T) + Copy) -> std::result::Result<T, Errno> {
        loop {
            let mut claimed = 0_u64;
            // SAFETY: the buffer has that size.
            Errno::result(unsafe { read(self.fd(), (&raw mut claimed).cast(), size_of::<u64>()) })?;
            // None if the claimed event has been removed since.
            if let Some(event) = lock(&self.events).pop_front().inspect(deliver) {
                return Ok(event);
            }
        }
    }

    /// Takes out the events that `is_unwanted` picks, as when their object is destroyed.
    pub(crate) fn remove(&self, is_unwanted: impl FnMut(&T) -> bool) -> VecDeque<T> {
        let mut events = lock(&self.events);
        let (removed, kept): (VecDeque<T>, _) = events.drain(..).partition(is_unwanted);
        *events = kept;
        let mut claimed = 0_u64;
        let buffer = libc::iovec {
            iov_base: (&raw mut claimed).cast(),
            iov_len: size_of::<u64>(),
        };
        for _ in &removed {
            // SAFETY: the buffer has that size. It must not wait: a reader may have the count.
            unsafe { libc::preadv2(self.fd(), &buffer, 1, -1, libc::RWF_NOWAIT) };
        }
        removed
    }
}

/// How many of an object's events the program has taken and not yet acknowledged.
#[derive(Default)]
pub(crate) struct Unacknowledged {
    count: Mutex<u32>,
    changed: Condvar,
}

impl Unacknowledged {
    pub(crate) fn add(&self) {
        *lock(&self.count) += 1;
    }

    pub(crate) fn acknowledge(&self, events: u32) {
        let mut count = lock(&self.count);
        *count = count.saturating_sub(events);
        self.changed.notify_all();
    }

    /// Destroying an object waits for this, as its manual page says.
    pub(crate) fn wait_for_none(&self, object: &str) {
        let count = lock(&self.count);
        if *count > 0 {
            tracing::info!("destroying {object} waits until {count} events are acknowledged");
        }
        let waited = self.changed.wait_while(count, |count| *count > 0);
        drop(waited.unwrap_or_else(PoisonError::into_inner));
    }
}
