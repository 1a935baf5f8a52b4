//! Keeps housekeeping threads off the polling CPUs.

use nix::sched::{sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

const THIS_THREAD: Pid = Pid::from_raw(0);

/// Keeps the calling thread, and those it starts, off the polling CPUs if any other is allowed.
pub(crate) fn avoid(polling: &[usize]) {
    let Ok(mut allowed) = sched_getaffinity(THIS_THREAD) else {
        return;
    };
    let all_unset = polling.iter().all(|&cpu| allowed.unset(cpu).is_ok());
    // The kernel refuses an empty set, which rightly leaves the thread where it was.
    if all_unset && sched_setaffinity(THIS_THREAD, &allowed).is_err() {
        tracing::debug!("no CPU is left for housekeeping, so it shares the polling CPUs");
    }
}

/// Runs `start` on a thread that avoids the polling CPUs, so that the threads it starts do too.
pub fn start_aside<T: Send>(polling: &[usize], start: impl FnOnce() -> T + Send) -> T {
    let aside = || {
        avoid(polling);
        start()
    };
    std::thread::scope(|scope| scope.spawn(aside).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
