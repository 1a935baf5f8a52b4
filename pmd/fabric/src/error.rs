//! Why a device cannot be opened or used.

use std::fmt;

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The class of an [`Error`], which each library turns into its own terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// A setting or an argument is wrong, or above a limit.
    InvalidInput,
    /// The host lacks something: the device, a permission, hugepages, locked memory.
    Host,
    /// The device refused a request, and still works.
    Device,
    /// The device failed, was reset or is gone.
    DeviceLost,
    /// The session has been closed.
    Closed,
    /// A table is full for now.
    Exhausted,
    /// The peer did not answer in time.
    TimedOut,
}

/// A failure. Its message names the step, the values, the reason and the remedy.
#[derive(Clone, Debug)]
pub struct Error {
    /// Its class.
    pub kind: ErrorKind,
    /// What to tell the user.
    pub message: String,
    /// The setting at fault, where there is one.
    pub setting: Option<&'static str>,
}

impl Error {
    /// A failure that no one setting caused.
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self {
            kind,
            message: message.to_string(),
            setting: None,
        }
    }

    pub(crate) fn host(reason: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Host, reason)
    }

    pub(crate) fn in_setting(setting: &'static str, message: impl fmt::Display) -> Self {
        Self {
            setting: Some(setting),
            ..Self::new(ErrorKind::InvalidInput, message)
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl From<bnxt_dma::Error> for Error {
    fn from(error: bnxt_dma::Error) -> Self {
        Self::host(error)
    }
}

impl From<bnxt_driver::Error> for Error {
    fn from(error: bnxt_driver::Error) -> Self {
        use bnxt_driver::Error as Driver;
        let kind = match error {
            Driver::Pci { .. } | Driver::Memory(_) => ErrorKind::Host,
            Driver::Ring { .. } | Driver::TooLarge { .. } | Driver::TooSmall { .. } => {
                ErrorKind::InvalidInput
            }
            Driver::Exhausted { .. } => ErrorKind::Exhausted,
            Driver::Unsupported { .. } | Driver::Refused { .. } => ErrorKind::Device,
            Driver::Timeout { .. } | Driver::Failed { .. } | Driver::Runaway { .. } => {
                ErrorKind::DeviceLost
            }
        };
        Self::new(kind, error)
    }
}
