//! Packet sequence numbers.

use std::fmt;
use std::ops::{Add, Sub};

const MASK: u32 = 0x00ff_ffff;

/// A 24-bit sequence number. It wraps, so it has a distance but no order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Psn(u32);

impl Psn {
    /// A PSN this far ahead of another, or further, counts as behind it.
    pub const HALF_RANGE: u32 = 1 << 23;

    /// Keeps the low 24 bits.
    #[inline]
    pub const fn new(value: u32) -> Self {
        Self(value & MASK)
    }

    /// The number.
    #[inline]
    pub const fn get(self) -> u32 {
        self.0
    }

    /// The PSN before this one.
    #[inline]
    pub const fn previous(self) -> Self {
        Self::new(self.0.wrapping_sub(1))
    }
}

impl Add<u32> for Psn {
    type Output = Self;

    #[inline]
    fn add(self, packets: u32) -> Self {
        Self::new(self.0.wrapping_add(packets))
    }
}

impl Sub for Psn {
    type Output = u32;

    /// How many steps forward lead from `earlier` to `self`.
    #[inline]
    fn sub(self, earlier: Self) -> u32 {
        Self::new(self.0.wrapping_sub(earlier.0)).0
    }
}

impl fmt::Display for Psn {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:#08x}", self.0)
    }
}
