//! The CPUs of the polling threads.

use nix::sched::CpuSet;

use crate::{Error, Result};

const ONLINE_CPUS: &str = "/sys/devices/system/cpu/online";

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
