//! The descriptor through which an interrupt reaches a thread.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use crate::ioctl;

/// An eventfd that never blocks: readable from a signal until it is cleared. Clones share it.
#[derive(Clone, Debug)]
pub struct EventFd(Arc<File>);

impl EventFd {
    /// One that is clear.
    pub fn new() -> io::Result<Self> {
        Ok(File::from(ioctl::eventfd()?).into())
    }

    /// Makes it readable. A signal handler may call this.
    pub fn signal(&self) {
        // It fails only when the count is full, and it is readable then.
        ioctl::add_one(&self.0);
    }

    /// Makes it unreadable, and says whether it had been signalled.
    pub fn clear(&self) -> bool {
        (&*self.0).read(&mut [0; size_of::<u64>()]).is_ok()
    }
}

impl From<File> for EventFd {
    /// For an eventfd that another process has sent.
    fn from(file: File) -> Self {
        Self(Arc::new(file))
    }
}

impl AsFd for EventFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
