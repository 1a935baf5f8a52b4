//! Which threads run on which CPUs.

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

use crate::{Error, Result};

const ONLINE_CPUS: &str = "/sys/devices/system/cpu/online";
const THIS_THREAD: Pid = Pid::from_raw(0);

/// Fails unless `cpu` is online. An isolated CPU is outside our affinity mask, yet fit to use.
pub(crate) fn check_online(cpu: usize) -> Result<()> {
    // Without sysfs there is nothing to check against, and pinning will tell.
    let Ok(online) = std::fs::read_to_string(ONLINE_CPUS) else {
        return Ok(());
    };
    let online = online.trim();
    if bnxt_perfmon::parse_cpu_list(online).is_none_or(|cpus| cpus.contains(&cpu)) {
        return Ok(());
    }
    let message = format!("CPU {cpu} is offline or absent; choose among the online ones, {online}");
    Err(Error::in_setting("cpus", message))
}

/// Pins the calling thread.
pub(crate) fn pin_to(cpu: usize) -> Result<()> {
    if cpu < CpuSet::count() && core_affinity::set_for_current(core_affinity::CoreId { id: cpu }) {
        return Ok(());
    }
    Err(Error::host(format_args!(
        "pinning a polling thread to CPU {cpu}: {}. The CPU is offline or outside this process's \
         cpuset; choose one of `Cpus_allowed_list` in /proc/self/status",
        std::io::Error::last_os_error()
    )))
}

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
pub(crate) fn start_aside<T: Send>(polling: &[usize], start: impl FnOnce() -> T + Send) -> T {
    let aside = || {
        avoid(polling);
        start()
    };
    std::thread::scope(|scope| scope.spawn(aside).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
