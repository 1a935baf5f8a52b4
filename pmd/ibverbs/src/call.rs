//! The border with C: how a call's failure or panic becomes errno, and a line in the log.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{fmt, io, ptr};

use bnxt_fabric::ErrorKind;
use libc::c_int;
use nix::errno::Errno;

/// Whether failed calls are logged. Off unless asked for, as programs probe for limits by failing.
pub(crate) static EXPLAINING: AtomicBool = AtomicBool::new(false);

const PANICKED: &str = "the library panicked; report this as a bug";

pub(crate) type Result<T> = std::result::Result<T, Failure>;

/// Why a call failed.
#[derive(Debug)]
pub(crate) struct Failure {
    pub errno: c_int,
    /// Only while [`EXPLAINING`], so that a full queue costs no allocation.
    explanation: Option<String>,
}

impl Failure {
    #[cold]
    pub(crate) fn new(errno: c_int, explanation: impl fmt::Display) -> Self {
        let explanation = EXPLAINING
            .load(Ordering::Relaxed)
            .then(|| explanation.to_string());
        Self { errno, explanation }
    }

    /// An outcome that is nobody's mistake, such as EAGAIN, and so is never logged.
    pub(crate) const fn quiet(errno: c_int) -> Self {
        Self {
            errno,
            explanation: None,
        }
    }

    /// Logs it as a failure of `call`, and sets errno.
    #[cold]
    pub(crate) fn report(self, call: &str) -> c_int {
        if let Some(explanation) = self.explanation {
            let errno = Errno::from_raw(self.errno);
            uncancelled(|| tracing::warn!("{call}: {errno:?}: {explanation}"));
        }
        Errno::set_raw(self.errno);
        self.errno
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::new(error.raw_os_error().unwrap_or(libc::EIO), error)
    }
}

impl From<Errno> for Failure {
    fn from(errno: Errno) -> Self {
        io::Error::from(errno).into()
    }
}

impl From<bnxt_dma::Error> for Failure {
    fn from(error: bnxt_dma::Error) -> Self {
        Self::new(error.os_error(), error)
    }
}

impl From<bnxt_driver::Error> for Failure {
    fn from(error: bnxt_driver::Error) -> Self {
        match error {
            bnxt_driver::Error::Memory(error) => error.into(),
            error => bnxt_fabric::Error::from(error).into(),
        }
    }
}

impl From<bnxt_fabric::Error> for Failure {
    fn from(error: bnxt_fabric::Error) -> Self {
        let errno = match error.kind {
            ErrorKind::InvalidInput | ErrorKind::Device => libc::EINVAL,
            ErrorKind::Host | ErrorKind::Exhausted => libc::ENOMEM,
            ErrorKind::DeviceLost | ErrorKind::Closed => libc::EIO,
            ErrorKind::TimedOut => libc::ETIMEDOUT,
        };
        Self::new(errno, error)
    }
}

/// An `Err` with that errno and explanation.
macro_rules! fail {
    ($errno:ident, $($explanation:tt)*) => {
        Err($crate::call::Failure::new(libc::$errno, format_args!($($explanation)*)))
    };
}
pub(crate) use fail;

/// Returns that failure unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($failure:tt)*) => {
        if !$condition {
            return $crate::call::fail!($($failure)*);
        }
    };
}
pub(crate) use ensure;

/// Fails with EINVAL, naming the field, its value and the limit, unless `value` is in `range`.
#[inline]
pub(crate) fn within<T: PartialOrd + fmt::Display>(
    field: &str,
    value: T,
    range: std::ops::RangeInclusive<T>,
) -> Result<T> {
    let (least, most) = (range.start(), range.end());
    ensure!(
        range.contains(&value),
        EINVAL,
        "{field} is {value}; use {least} to {most}"
    );
    Ok(value)
}

/// What a pointer argument names, or EINVAL if it is null.
///
/// # Safety
///
/// A pointer that is not null must be valid for `'a`.
pub(crate) unsafe fn argument<'a, T>(name: &str, pointer: *const T) -> Result<&'a T> {
    // SAFETY: the caller's promise.
    unsafe { pointer.as_ref() }.map_or_else(|| fail!(EINVAL, "{name} is NULL"), Ok)
}

/// Stores a result through a pointer argument, or gives EINVAL if it is null.
///
/// # Safety
///
/// A pointer that is not null must be valid for a write.
pub(crate) unsafe fn output<T>(name: &str, pointer: *mut T, value: T) -> Result<()> {
    ensure!(!pointer.is_null(), EINVAL, "{name} is NULL");
    // SAFETY: the caller's promise.
    unsafe { pointer.write(value) };
    Ok(())
}

/// Runs `body` so that no panic leaves it. For the data path, which has no cancellation point.
#[inline(always)]
pub(crate) fn catching<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|_| fail!(EIO, "{PANICKED}"))
}

/// As [`catching`], for a body that reports its own failures. After a panic it gives `FAILED`.
#[inline(always)]
pub(crate) fn guarded<const FAILED: c_int>(call: &str, body: impl FnOnce() -> c_int) -> c_int {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|_| {
        Failure::new(libc::EIO, PANICKED).report(call);
        FAILED
    })
}

/// Runs `body` with `pthread_cancel` held off, which would otherwise unwind through Rust.
pub(crate) fn uncancelled<T>(body: impl FnOnce() -> T) -> T {
    const PTHREAD_CANCEL_DISABLE: c_int = 1;
    unsafe extern "C" {
        safe fn pthread_setcancelstate(state: c_int, old: &mut c_int) -> c_int;
    }
    let mut old = 0;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut old);
    let result = body();
    pthread_setcancelstate(old, &mut 0);
    result
}

/// A call that returns its result, or `failed` with errno set.
pub(crate) fn or<T>(call: &str, failed: T, body: impl FnOnce() -> Result<T>) -> T {
    uncancelled(|| catching(body)).unwrap_or_else(|failure| {
        failure.report(call);
        failed
    })
}

/// A call that returns an object, or null with errno set.
pub(crate) fn pointer<T>(call: &str, body: impl FnOnce() -> Result<*mut T>) -> *mut T {
    or(call, ptr::null_mut(), body)
}

/// A call that returns 0, or -1 with errno set.
pub(crate) fn minus_one(call: &str, body: impl FnOnce() -> Result<()>) -> c_int {
    or(call, -1, || body().map(|()| 0))
}

/// A call that returns 0, or the value of errno.
pub(crate) fn code(call: &str, body: impl FnOnce() -> Result<()>) -> c_int {
    uncancelled(|| catching(body)).map_or_else(|failure| failure.report(call), |()| 0)
}

/// A panic has already failed its own call, so later calls carry on.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
