//! Which function of the card this is, and so which part of the card's resources it has.

use bnxt_hsi::regs::{self, Chip};

use crate::host::Table;
use crate::profile;

/// A virtual function has one part in this many of everything.
const PARTS: u32 = 8;
/// The physical function keeps at least half.
pub(crate) const MAX_VFS: u8 = PARTS as u8 / 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Physical { vfs: u8 },
    Virtual { index: u8 },
}

impl Role {
    pub fn is_virtual(self) -> bool {
        matches!(self, Self::Virtual { .. })
    }

    /// How many it may have, of something that the card has `total` of.
    pub fn share(self, total: u32) -> u32 {
        match self {
            Self::Physical { vfs } => total - u32::from(vfs) * (total / PARTS),
            Self::Virtual { .. } => total / PARTS,
        }
    }

    /// As [`Self::share`], for what commands count in 16 bits.
    pub fn share16(self, total: u16) -> u16 {
        self.share(total.into()) as u16
    }

    /// A table for its share of the `total` ids from `first` on. Virtual functions get the last.
    pub fn table<T>(self, first: u16, total: impl Into<u32>) -> Table<T> {
        let total = total.into();
        let skipped = match self {
            Self::Physical { .. } => 0,
            Self::Virtual { index } => total - (u32::from(index) + 1) * self.share(total),
        };
        Table::new(first + skipped as u16)
    }

    pub fn function_id(self) -> u16 {
        match self {
            Self::Physical { .. } => profile::FUNCTION_ID,
            Self::Virtual { index } => profile::FIRST_VF_ID + u16::from(index),
        }
    }

    pub fn device_id(self, chip: Chip) -> u16 {
        match (self, chip) {
            (Self::Physical { .. }, _) => chip.flagship_id(),
            (Self::Virtual { .. }, Chip::P5) => 0x1806,
            (Self::Virtual { .. }, Chip::P7) => 0x1819,
        }
    }

    /// The size of its MSI-X table.
    pub fn msix_vectors(self) -> u16 {
        match self {
            Self::Physical { .. } => profile::MSIX_VECTORS,
            Self::Virtual { .. } => self.share16(profile::MSIX_VECTORS),
        }
    }

    /// Where in the doorbell BAR page 0 lies.
    #[inline]
    pub fn first_doorbell_page(self, chip: Chip) -> usize {
        match (self, chip) {
            (Self::Physical { .. }, Chip::P5) => regs::P5_DOORBELL_OFFSET,
            (Self::Physical { .. }, Chip::P7) => 128 << 10,
            (Self::Virtual { .. }, Chip::P5) => regs::P5_VF_DOORBELL_OFFSET,
            (Self::Virtual { .. }, Chip::P7) => 32 << 10,
        }
    }
}
