//! Letting a core sleep until it has work.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use bnxt_fabric::wait_readable;

use crate::{Core, Error, Result};

/// A core that is ready to sleep, from [`Core::prepare_wait`]. Its descriptor becomes readable when
/// it has work. Drop this to use the core again.
///
/// Forgetting it is safe, but the control thread may then be slow to answer the core.
#[must_use = "the core counts as waiting only while this lives"]
pub struct Waiting<'core>(&'core mut Core);

impl Core {
    /// Sleeps until this core may have work, [`running`](Self::running) turns false, the device is
    /// lost, the NIC has a new [`Event`](crate::Event), or `limit` is over. It may return early. [`Duration::MAX`] is no limit.
    ///
    /// Call it when a poll has found nothing. What an earlier poll has received and you have left
    /// unread does not end the wait. A core with verbs queues must use
    /// [`poll_with`](Self::poll_with), as their completions do.
    ///
    /// ```no_run
    /// # fn serve(core: &mut pmd::Core) -> pmd::Result<()> {
    /// while core.running() {
    ///     let work = core.poll()?;
    ///     while let Some(datagram) = core.recv_udp() {
    ///         println!("{} bytes", datagram.payload().len());
    ///     }
    ///     if work == 0 {
    ///         core.wait(std::time::Duration::MAX)?;
    ///     }
    /// }
    /// # Ok(()) }
    /// ```
    #[doc(alias = "sleep", alias = "ibv_get_cq_event")]
    pub fn wait(&mut self, limit: Duration) -> Result<()> {
        /// Longer than any program runs, and short enough for the kernel's timers.
        const LONGEST: Duration = Duration::from_secs(i32::MAX as u64);
        let Some(waiting) = self.prepare_wait() else {
            return Ok(());
        };
        wait_readable(&[waiting.as_fd()], limit.min(LONGEST)).map_err(|reason| {
            Error::host(format!(
                "waiting for work: {reason}. Check the process's limits"
            ))
        })
    }

    /// The first half of [`wait`](Self::wait), for a program that sleeps in `epoll` or an
    /// asynchronous runtime. `None` means that there may be work already, or that the core is to
    /// stop: look at [`running`](Self::running), poll, see to whatever else you wait for, such as
    /// events or [`resolve`](Self::resolve), and call again.
    ///
    /// Otherwise the core's descriptor ([`AsFd`]) is unreadable until there is, so it suits both
    /// edge- and level-triggered waits. Never read it. Unlike a poll, this makes system calls.
    #[doc(alias = "arm", alias = "ibv_req_notify_cq")]
    pub fn prepare_wait(&mut self) -> Option<Waiting<'_>> {
        // The queues of a device that has ended must not be rung.
        if self.control.end().is_some() {
            return None;
        }
        // Whatever comes after this signals the descriptor, and whatever came before is seen below.
        self.channel.acknowledge();
        let announcements = self.control.announcements();
        let is_idle = std::mem::replace(&mut self.announcements_seen, announcements)
            == announcements
            && !self.control.backend.step_software_nic()
            && self.ipoib.as_mut().is_none_or(|link| link.prepare_wait())
            && self.verbs.as_mut().is_none_or(|verbs| verbs.prepare_wait());
        self.publish();
        (is_idle && self.running() && self.control.end().is_none()).then(|| {
            self.activity.rest();
            Waiting(self)
        })
    }
}

/// The descriptor for [`prepare_wait`](Core::prepare_wait). It is the same for the core's life.
impl AsFd for Core {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.event_fd().as_fd()
    }
}

impl AsFd for Waiting<'_> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.activity.resume(&self.0.control);
    }
}

impl fmt::Debug for Waiting<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Waiting({:?})", self.0)
    }
}
