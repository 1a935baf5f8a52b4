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
    let milliseconds = limit.as_millis().try_into().unwrap_or(libc::c_int::MAX);
    // SAFETY: the kernel writes only inside the array, and a closed descriptor is merely reported.
    unsafe {
        libc::poll(
            watched.as_mut_ptr(),
            watched.len() as libc::nfds_t,
            milliseconds,
        )
    };
}
