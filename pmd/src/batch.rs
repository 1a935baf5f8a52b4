//! Packets that move together.

use std::ops::{Deref, DerefMut};

use crate::Packet;

/// An ordered set of packets with a fixed capacity, lent as a slice.
///
/// Make one before the loop and reuse it: only making it allocates.
#[derive(Debug)]
pub struct Batch {
    /// Never grown, so its capacity is the batch's.
    pub(crate) packets: Vec<Packet>,
}

impl Batch {
    const DEFAULT_CAPACITY: usize = 32;

    /// An empty batch with room for 32 packets.
    pub fn new() -> Self {
        Self::with_capacity(Self::DEFAULT_CAPACITY)
    }

    /// An empty batch with room for `capacity` packets.
    pub fn with_capacity(capacity: usize) -> Self {
        Self {
            packets: Vec::with_capacity(capacity),
        }
    }

    /// Whether no more packets fit.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.packets.len() == self.packets.capacity()
    }

    /// Adds a packet at the end, or hands it back if the batch is full.
    #[inline]
    pub fn push(&mut self, packet: Packet) -> Result<(), Packet> {
        if self.is_full() {
            return Err(packet);
        }
        self.packets.push(packet);
        Ok(())
    }

    /// Keeps the packets for which `keep` is true, in order, and frees the others.
    #[inline]
    pub fn retain_mut(&mut self, keep: impl FnMut(&mut Packet) -> bool) {
        self.packets.retain_mut(keep);
    }

    /// Takes all packets out, in order.
    #[inline]
    pub fn drain(&mut self) -> impl ExactSizeIterator<Item = Packet> {
        self.packets.drain(..)
    }

    /// Frees all packets.
    #[inline]
    pub fn clear(&mut self) {
        self.packets.clear();
    }
}

impl Default for Batch {
    fn default() -> Self {
        Self::new()
    }
}

impl Deref for Batch {
    type Target = [Packet];

    #[inline]
    fn deref(&self) -> &[Packet] {
        &self.packets
    }
}

impl DerefMut for Batch {
    #[inline]
    fn deref_mut(&mut self) -> &mut [Packet] {
        &mut self.packets
    }
}
