//! The IOMMU in front of a card in this process.

use std::io;
use std::ops::RangeInclusive;
use std::sync::Arc;

use bnxt_dma::{HostPages, Iommu, Mapping};

use crate::Card;
use crate::host::Memory;

/// As on a common Intel IOMMU: 39 address bits, less the interrupt window.
const RANGES: [RangeInclusive<u64>; 2] = [0..=0xfedf_ffff, 0xfef0_0000..=(1 << 39) - 1];

/// Whose mappings the card sees.
#[derive(Default)]
pub(crate) struct Domain {
    /// Counts the times that the card has been opened or closed.
    pub owner: u64,
    pub maps_before_failure: Option<u32>,
}

/// One owner's way to the card's mappings. It has no effect once the card has changed hands.
pub(super) struct Attachment {
    pub card: Card,
    pub owner: u64,
}

impl Attachment {
    fn add_mapping(&self, add: impl FnOnce(&mut Memory)) -> io::Result<()> {
        let mut model = self.card.model();
        if let Some(others) = model.domain.maps_before_failure {
            model.domain.maps_before_failure = others.checked_sub(1);
            if others == 0 {
                let reason = "the software NIC's IOMMU was told to refuse; open the device again";
                return Err(io::Error::new(io::ErrorKind::OutOfMemory, reason));
            }
        }
        if model.domain.owner == self.owner {
            add(&mut model.host.memory);
        }
        Ok(())
    }
}

// SAFETY: the card touches memory only where a command or descriptor points, and it holds each
// mapping's `Arc` for as long as it can reach it. Unmapping, or a change of owner, drops pages.
unsafe impl Iommu for Attachment {
    fn ranges(&self) -> Vec<RangeInclusive<u64>> {
        RANGES.to_vec()
    }

    fn map(&self, iova: u64, mapping: &Arc<Mapping>) -> io::Result<()> {
        self.add_mapping(|memory| memory.map(iova, Arc::clone(mapping)))
    }

    fn pin(&self, iova: u64, pages: HostPages) -> io::Result<()> {
        pages.check()?;
        self.add_mapping(|memory| memory.pin(iova, pages))
    }

    fn unmap(&self, iova: u64, len: usize) -> io::Result<()> {
        let mut model = self.card.model();
        if model.domain.owner == self.owner {
            model.host.memory.unmap(iova, len as u64);
        }
        Ok(())
    }
}
