//! Why an operation failed, and why a device stopped working.

use std::io;
use std::time::Duration;

use crate::queues::RingError;

/// Why a device no longer works. Nothing but closing it and opening it again helps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    /// Its registers read as all ones: it is resetting, or has been removed.
    #[error("the device no longer answers on the PCI bus")]
    Unreachable,
    /// They have done so for longer than any reset takes.
    #[error("the device no longer answers on the PCI bus, and seems to have been removed")]
    Removed,
    /// Firmware's status word shows an error.
    #[error("firmware has stopped, with status {0:#x}")]
    Unhealthy(u32),
    /// Firmware announced a reset after a fatal error.
    #[error("firmware met a fatal error")]
    Crashed,
    /// Firmware announced a reset, for an update for example.
    #[error("firmware is about to reset")]
    Resetting,
    /// Firmware's count of resets changed.
    #[error("firmware has been reset")]
    WasReset,
    /// Firmware's heartbeat stopped.
    #[error("firmware's heartbeat has stopped")]
    NoHeartbeat,
    /// Firmware left this command unanswered.
    #[error("firmware did not answer {0}")]
    Stalled(&'static str),
    /// Firmware kept an object that it was told to destroy.
    #[error("firmware would not destroy an object that was half set up")]
    Inconsistent,
    /// Firmware left a QP running that it was told to stop.
    #[error("firmware would not stop a QP")]
    Unstoppable,
    /// Firmware kept the key of memory that the application is about to use again.
    #[error("firmware would not deregister the application's memory")]
    Irrevocable,
    /// A CQ or an SRQ that a core depends on failed, and no other could be made.
    #[error("a core's completion queue or shared receive queue failed, and could not be replaced")]
    Irreplaceable,
    /// The kernel's driver left the physical function, and took this one's context memory along.
    #[error("the physical function's driver has been unloaded")]
    PfUnloaded,
    /// The physical function changed this one's MAC address or VLAN.
    #[error("the physical function has given this one another MAC address or VLAN")]
    Reconfigured,
}

/// A failed operation on a device.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages explain the fields")]
pub enum Error {
    /// The PCI function failed. Its reason carries the remedy.
    #[error("{step}: {reason}")]
    Pci {
        step: &'static str,
        reason: io::Error,
    },
    /// DMA memory could not be had.
    #[error(transparent)]
    Memory(#[from] bnxt_dma::Error),
    /// A queue's size is outside what its ring can hold.
    #[error("{step}: {reason}. Ask for a size in that range")]
    Ring {
        step: &'static str,
        reason: RingError,
    },
    /// A value is more than the device can do.
    #[error("{step}: {field} is {value}, above the limit of {limit}. Ask for {limit} or less")]
    TooLarge {
        step: &'static str,
        field: &'static str,
        value: u64,
        limit: u64,
    },
    /// A value is less than the device can do.
    #[error("{step}: {field} is {value}, below the limit of {limit}. Ask for {limit} or more")]
    TooSmall {
        step: &'static str,
        field: &'static str,
        value: u64,
        limit: u64,
    },
    /// Every object of one kind is in use.
    #[error("{step}: all {limit} {objects} are in use. Destroy some first")]
    Exhausted {
        step: &'static str,
        objects: &'static str,
        limit: u32,
    },
    /// The card, its settings or the request rule the operation out.
    #[error("{step}: {problem}. {remedy}")]
    Unsupported {
        step: &'static str,
        problem: String,
        remedy: &'static str,
    },
    /// Firmware answered a command with an error.
    #[error(
        "{step}: firmware refused {command} ({values}): {reason} (status {status:#x}). {remedy}"
    )]
    Refused {
        step: &'static str,
        command: &'static str,
        values: String,
        status: u16,
        reason: &'static str,
        remedy: &'static str,
    },
    /// Firmware did not answer a command in time.
    #[error(
        "{step}: firmware did not answer {command} ({values}) within {waited:?}. Open the device \
         again, which resets it; if that does not help, look for IOMMU faults in `dmesg` and run \
         `pmd-ctl doctor --probe`"
    )]
    Timeout {
        step: &'static str,
        command: &'static str,
        values: String,
        waited: Duration,
    },
    /// The device no longer works.
    #[error("{step}: {failure}. {}", failure.remedy())]
    Failed {
        step: &'static str,
        failure: Failure,
    },
    /// The device no longer works, and may still write to memory.
    #[error(
        "{step}: {failure}, and its DMA could not be turned off. Close the device; its memory \
         stays out of use"
    )]
    Runaway {
        step: &'static str,
        failure: Failure,
    },
}

impl Failure {
    fn remedy(self) -> &'static str {
        match self {
            Self::Removed => "Check with `lspci` and `dmesg` that the card is still there",
            Self::Unreachable => "Open the device again, which waits in case firmware is resetting",
            Self::PfUnloaded => "Load bnxt_en and bnxt_re, and create the virtual functions again",
            Self::Reconfigured => "Open the device again",
            _ => "Open the device again; if this keeps happening, update the card's firmware",
        }
    }
}

impl Error {
    /// Whether the memory given to a `create_*` or `register_*` that failed so can be reused.
    pub fn frees_memory(&self) -> bool {
        !matches!(self, Self::Runaway { .. })
    }

    /// Calls `release` to free that memory, if it can be reused.
    pub(crate) fn releasing(self, release: impl FnOnce()) -> Self {
        if self.frees_memory() {
            release();
        }
        self
    }

    /// Names the step at which a ring could not be made.
    pub(crate) fn ring(step: &'static str) -> impl Fn(RingError) -> Self {
        move |reason| match reason {
            RingError::Memory(error) => Self::Memory(error),
            RingError::Size { .. } => Self::Ring { step, reason },
        }
    }
}

/// Fails, naming the field, its value and the limit, if `value` is above `limit`.
pub(crate) fn at_most<T: Into<u64>>(
    step: &'static str,
    field: &'static str,
    value: T,
    limit: T,
) -> Result<(), Error> {
    match (value.into(), limit.into()) {
        (value, limit) if value > limit => Err(Error::TooLarge {
            step,
            field,
            value,
            limit,
        }),
        _ => Ok(()),
    }
}

/// Fails, naming the field, its value and the limit, if `value` is below `limit`.
pub(crate) fn at_least<T: Into<u64>>(
    step: &'static str,
    field: &'static str,
    value: T,
    limit: T,
) -> Result<(), Error> {
    match (value.into(), limit.into()) {
        (value, limit) if value < limit => Err(Error::TooSmall {
            step,
            field,
            value,
            limit,
        }),
        _ => Ok(()),
    }
}
