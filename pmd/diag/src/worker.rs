//! A background thread that stops when its handle is dropped.

use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::AsFd;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::Error;

/// Becomes readable when the thread should stop.
pub(crate) struct Stop(PipeReader);

impl Stop {
    /// Waits for one of `others`, the timeout or the order to stop; true means the last.
    pub(crate) fn wait<'a>(&'a self, others: &mut Vec<PollFd<'a>>, timeout: Duration) -> bool {
        others.push(PollFd::new(self.0.as_fd(), PollFlags::POLLIN));
        // A signal only makes the caller look early.
        let _ = poll(others, timeout.try_into().unwrap_or(PollTimeout::MAX));
        others.pop().is_some_and(|stop| stop.any() == Some(true))
    }
}

#[derive(Debug)]
pub(crate) struct Worker(Option<(PipeWriter, JoinHandle<()>)>);

impl Worker {
    pub(crate) fn spawn(
        name: &'static str,
        body: impl FnOnce(Stop) + Send + 'static,
    ) -> Result<Self, Error> {
        let start = || {
            let (reader, writer) = io::pipe()?;
            let builder = thread::Builder::new().name(name.into());
            let thread = builder.spawn(|| body(Stop(reader)))?;
            Ok(Self(Some((writer, thread))))
        };
        start().map_err(|reason| Error::Thread { name, reason })
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            // A panic has already been printed.
            let _ = thread.join();
        }
    }
}
