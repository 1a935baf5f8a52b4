//! Packet buffers as applications see them.

use std::fmt;
use std::ops::{Deref, DerefMut};

use crate::{Error, Result};

/// One message in memory that the card can reach, lent as a byte slice.
///
/// Sending moves it to the card, so it cannot be touched in flight. Dropping it gives the buffer
/// back to its core's pool. It cannot leave that core's thread.
///
/// Every byte in it was written by the application or received: the earlier contents of a core's
/// buffer cannot be uncovered.
#[repr(transparent)]
pub struct Packet(pub(crate) bnxt_dma::Packet);

impl Packet {
    /// The length that it can grow to.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.0.capacity()
    }

    /// Adds `bytes` at the end. Fails, changing nothing, if they do not fit.
    #[inline]
    pub fn extend_from_slice(&mut self, bytes: &[u8]) -> Result<()> {
        if self.0.append(bytes) {
            Ok(())
        } else {
            Err(self.too_long(self.len() + bytes.len()))
        }
    }

    /// Cuts it to `len` bytes, or pads it with zeros. Fails, changing nothing, above the capacity.
    #[inline]
    pub fn resize(&mut self, len: usize) -> Result<()> {
        let old_len = self.len();
        if !self.0.set_len(len) {
            return Err(self.too_long(len));
        }
        if let Some(added) = self.0.get_mut(old_len..) {
            added.fill(0);
        }
        Ok(())
    }

    #[cold]
    fn too_long(&self, len: usize) -> Error {
        Error::invalid(format!(
            "a packet of {len} bytes does not fit a buffer of {}; ask `Core::alloc` for that size",
            self.capacity()
        ))
    }
}

impl Deref for Packet {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for Packet {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl fmt::Debug for Packet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
