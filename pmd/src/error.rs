//! The library's one error type.

use std::borrow::Cow;
use std::fmt;

/// A result with this library's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What a program can do about an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting or an argument is wrong, or above a limit.
    InvalidInput,
    /// The host lacks something: the device, a permission, hugepages, locked memory, a CPU.
    Host,
    /// The device refused a request, and still works.
    Device,
    /// The device failed, was reset or is gone. [`Nic::reopen`](crate::Nic::reopen) may mend it.
    DeviceLost,
    /// The [`Nic`](crate::Nic) has been closed.
    Closed,
    /// A queue, a table or a pool is full for now.
    Exhausted,
    /// The peer did not answer in time.
    TimedOut,
    /// The peer refused, or the connection is over.
    Connection,
    /// The application's own failure, from [`Error::other`].
    Other,
    /// A datagram is above the MTU of its peer or group.
    TooBig,
    /// There is no route to a datagram's destination, or its next hop does not answer.
    Unreachable,
}

/// A failure. Its message names the step, the values, the reason and the remedy.
#[derive(Clone)]
pub struct Error {
    kind: ErrorKind,
    message: Cow<'static, str>,
    setting: Option<&'static str>,
}

impl Error {
    /// An application's own failure, to return from the body of [`Nic::run`](crate::Nic::run).
    ///
    /// Its kind is [`Other`](ErrorKind::Other), and it prints as `reason` does.
    pub fn other(reason: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Other, reason.to_string())
    }

    /// A fixed message allocates nothing, so a polling core may make one.
    pub(crate) fn new(kind: ErrorKind, message: impl Into<Cow<'static, str>>) -> Self {
        Self {
            kind,
            message: message.into(),
            setting: None,
        }
    }

    /// For the data path: inlined, so that a caller who only tests for failure never builds it.
    #[inline(always)]
    pub(crate) fn fixed(kind: ErrorKind, message: &'static str) -> Self {
        crate::poller::rarely();
        Self {
            kind,
            message: Cow::Borrowed(message),
            setting: None,
        }
    }

    pub(crate) fn invalid(message: impl Into<Cow<'static, str>>) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    pub(crate) fn host(reason: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Host, reason.to_string())
    }

    /// A wrong value for the builder method `setting`.
    pub(crate) fn in_setting(setting: &'static str, message: String) -> Self {
        Self {
            setting: Some(setting),
            ..Self::invalid(message)
        }
    }

    /// Names the builder method that would have prevented it.
    pub(crate) fn blaming(self, setting: &'static str) -> Self {
        Self {
            setting: Some(setting),
            ..self
        }
    }

    /// The class of the failure.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The name of the setting at fault, such as `mtu`, where there is one.
    pub fn setting(&self) -> Option<&str> {
        self.setting
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

/// The message, since this is what `main` prints when it returns an error.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({:?})", self.message, self.kind)
    }
}

impl std::error::Error for Error {}

#[doc(hidden)]
impl From<bnxt_dma::Error> for Error {
    fn from(error: bnxt_dma::Error) -> Self {
        match error.os_error() {
            nix::libc::EINVAL | nix::libc::EFAULT => Self::invalid(error.to_string()),
            _ => Self::host(error),
        }
    }
}

#[doc(hidden)]
impl From<bnxt_driver::Error> for Error {
    fn from(error: bnxt_driver::Error) -> Self {
        bnxt_fabric::Error::from(error).into()
    }
}

#[doc(hidden)]
impl From<bnxt_fabric::Error> for Error {
    #[cold]
    fn from(error: bnxt_fabric::Error) -> Self {
        use bnxt_fabric::ErrorKind as Fabric;
        let kind = match error.kind {
            Fabric::InvalidInput => ErrorKind::InvalidInput,
            Fabric::Host => ErrorKind::Host,
            Fabric::Device => ErrorKind::Device,
            Fabric::DeviceLost => ErrorKind::DeviceLost,
            Fabric::Closed => ErrorKind::Closed,
            Fabric::Exhausted => ErrorKind::Exhausted,
            Fabric::TimedOut => ErrorKind::TimedOut,
        };
        Self {
            kind,
            message: error.message.into(),
            setting: error.setting,
        }
    }
}
