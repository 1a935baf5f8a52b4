//! Why memory could not be had.

use std::{fmt, io};

use crate::HugepageSupply;

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

/// A size that prints in the largest binary unit that holds it exactly.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Bytes(pub u64);

impl From<usize> for Bytes {
    fn from(bytes: usize) -> Self {
        Self(bytes as u64)
    }
}

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            bytes if bytes % MIB == 0 => write!(f, "{} MiB", bytes / MIB),
            bytes if bytes % KIB == 0 => write!(f, "{} KiB", bytes / KIB),
            bytes => write!(f, "{bytes} bytes"),
        }
    }
}

/// A failure to allocate or map DMA memory.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages explain the fields")]
pub enum Error {
    /// The hugepage pool is short.
    #[error("allocating hugepages for {purpose}: {reason}; {supply}. {}", supply.remedy())]
    Hugepages {
        purpose: &'static str,
        supply: HugepageSupply,
        reason: io::Error,
    },
    /// Ordinary memory is short.
    #[error(
        "allocating {needed} for {purpose}: {reason}. Free some memory, or ask for fewer buffers"
    )]
    Memory {
        purpose: &'static str,
        needed: Bytes,
        reason: io::Error,
    },
    /// The IOMMU refused a mapping. Its reason carries the remedy.
    #[error("mapping {len} for {purpose} into the IOMMU at {iova:#x}: {reason}")]
    Map {
        purpose: &'static str,
        len: Bytes,
        iova: u64,
        reason: io::Error,
    },
    /// The application's memory was refused. The reason carries the remedy.
    #[error("pinning {len} at {address:#x} for the card: {reason}")]
    Pin {
        address: usize,
        len: Bytes,
        reason: io::Error,
    },
    /// The range to pin is empty, or wraps round.
    #[error("pinning {len} bytes at {address:#x}: that is no range of memory. Check the length")]
    Range { address: usize, len: usize },
    /// No usable IOVA range has room.
    #[error(
        "placing {len} for {purpose}: none of the IOMMU's address ranges ({ranges}) has room. \
         Ask for less memory"
    )]
    AddressSpace {
        purpose: &'static str,
        len: Bytes,
        ranges: String,
    },
}

impl Error {
    /// The `errno` that Linux's verbs give for such a failure.
    pub fn os_error(&self) -> i32 {
        match self {
            Self::Range { .. } => libc::EINVAL,
            Self::Pin { reason, .. } if reason.kind() == io::ErrorKind::InvalidInput => {
                libc::EFAULT
            }
            _ => libc::ENOMEM,
        }
    }
}
