//! What a driver needs of a PCI function, whether VFIO or software stands behind it.

use std::{fmt, io};

use bnxt_dma::DmaSpace;

use crate::{Bar, EventFd};

/// The identity in a function's configuration space.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PciIds {
    /// The vendor id.
    pub vendor: u16,
    /// The device id.
    pub device: u16,
}

impl fmt::Display for PciIds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:04x}:{:04x}", self.vendor, self.device)
    }
}

/// One PCI function, owned by this process. Used in set-up and teardown only.
///
/// Each error's message names the step, the values, the reason and the remedy. Dropping the
/// function stops its DMA.
pub trait PciFunction: Send {
    /// What to call it in messages: its PCI address, for a card.
    fn name(&self) -> &str;

    /// Its vendor and device ids.
    fn ids(&self) -> PciIds;

    /// Reads configuration space.
    fn read_config(&self, offset: u16, into: &mut [u8]) -> io::Result<()>;

    /// Writes configuration space.
    fn write_config(&mut self, offset: u16, bytes: &[u8]) -> io::Result<()>;

    /// The registers behind base address register `index`.
    fn bar(&mut self, index: u8) -> io::Result<Bar>;

    /// Allows or stops DMA.
    fn set_bus_master(&mut self, enabled: bool) -> io::Result<()>;

    /// Enables that many MSI-X vectors, and returns what each of them signals; 0 disables them.
    fn enable_msix(&mut self, vectors: u16) -> io::Result<Vec<EventFd>>;

    /// Resets the function, and returns when it can be used again. DMA mappings stay.
    fn reset(&mut self) -> io::Result<()>;

    /// Whether PCIe atomics from it would reach memory. For a virtual function, that includes its
    /// physical function having them turned on.
    fn routes_atomics(&self) -> bool;

    /// The memory that the function can reach. Every call gives the same space.
    fn dma(&self) -> DmaSpace;
}
