//! Sleeping until a wire has something.

use std::os::fd::RawFd;
use std::time::Duration;

/// Returns when one of `descriptors` is readable or closed, a signal arrives, or `limit` is over.
pub fn wait_readable(descriptors: &[RawFd], limit: Duration) {
    let watch = |&fd: &RawFd| libc::pollfd {
        fd,
        events: libc::POLLIN,
        revents: 0,
    };
    let mut watched: Vec<_> = descriptors.iter().map(watch).collect();
    let limit = libc::timespec {
        tv_sec: limit.as_secs().try_into().unwrap_or(libc::time_t::MAX),
        tv_nsec: limit.subsec_nanos().into(),
    };
    let count = watched.len() as libc::nfds_t;
    // SAFETY: the kernel writes only inside the array, and a closed descriptor is merely reported.
    unsafe { libc::ppoll(watched.as_mut_ptr(), count, &limit, std::ptr::null()) };
}
