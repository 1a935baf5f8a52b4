//! A card in this process, behind the same seam as a VFIO device.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bnxt_dma::{Backing, DmaSpace};
use bnxt_hsi::regs;
use bnxt_vfio::{Bar, EventFd, PciFunction, PciIds, Registers};

use super::ConfigSpace;
use super::iommu::Attachment;
use crate::model::Model;
use crate::{Card, ViolationKind, profile};

impl Card {
    /// The registers behind a BAR, if the card has it.
    pub fn bar(&self, index: u8) -> Option<Arc<dyn Registers>> {
        let (_, size) = ConfigSpace::BARS
            .into_iter()
            .find(|(bar, _)| *bar == index)?;
        Some(Arc::new(TrappedBar {
            card: self.clone(),
            index,
            size,
            _mapping: Arc::clone(&self.frontend.mapping),
        }))
    }

    /// Whether one of its BARs is still mapped. VFIO does not open such a function again.
    pub fn is_mapped(&self) -> bool {
        Arc::strong_count(&self.frontend.mapping) > 1
    }

    pub(crate) fn read_config(&self, offset: usize, into: &mut [u8]) {
        if self.frontend.is_removed.load(Relaxed) {
            into.fill(u8::MAX);
        } else {
            self.model().config.read(offset, into);
        }
    }

    #[cold]
    pub(crate) fn refuse_access(&self, bar: u8, offset: usize, width: usize) {
        let message = format!("BAR{bar} takes no {width}-byte access at {offset:#x}");
        self.model()
            .host
            .violation(ViolationKind::Register, message);
    }
}

struct TrappedBar {
    card: Card,
    index: u8,
    size: usize,
    _mapping: Arc<()>,
}

impl Registers for TrappedBar {
    fn size(&self) -> usize {
        self.size
    }

    fn read32(&self, offset: usize) -> u32 {
        let frontend = &self.card.frontend;
        match self.index {
            regs::CONTROL_BAR => frontend.read(offset),
            _ if frontend.is_removed.load(Relaxed) => u32::MAX,
            _ => 0,
        }
    }

    fn write32(&self, offset: usize, value: u32) {
        match self.index {
            regs::CONTROL_BAR if self.card.frontend.select_window(offset, value) => {}
            regs::CONTROL_BAR => self.card.model().write_register(offset, value),
            // The MSI-X table is the business of whatever delivers the interrupts.
            profile::MSIX_BAR => {}
            _ => self
                .card
                .refuse_access(self.index, offset, size_of::<u32>()),
        }
    }

    fn write64(&self, offset: usize, value: u64) {
        if self.index == regs::DOORBELL_BAR {
            self.card.frontend.ring(offset, value);
        } else {
            self.write32(offset, value as u32);
            self.write32(offset + size_of::<u32>(), (value >> u32::BITS) as u32);
        }
    }
}

impl Model {
    /// What the kernel does when a process opens or closes a function.
    fn change_owner(&mut self) {
        self.reset_with_config();
        self.config.enable_memory();
        self.host.memory.unmap(0, u64::MAX);
        self.host.interrupts.vectors.clear();
        self.domain.owner += 1;
    }
}

pub(crate) struct Function {
    card: Card,
    owner: u64,
    space: DmaSpace,
}

impl Function {
    pub fn open(card: Card) -> Self {
        let mut model = card.model();
        model.change_owner();
        let owner = model.domain.owner;
        drop(model);
        let iommu = Arc::new(Attachment {
            card: card.clone(),
            owner,
        });
        Self {
            card,
            owner,
            space: DmaSpace::new(iommu, Backing::Ordinary),
        }
    }

    fn change(&self, change: impl FnOnce(&mut Model)) -> io::Result<()> {
        let mut model = self.card.model();
        if model.domain.owner != self.owner {
            return Err(io::Error::other(
                "the software NIC has since been opened again",
            ));
        }
        change(&mut model);
        Ok(())
    }
}

fn invalid(problem: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, problem)
}

impl PciFunction for Function {
    fn name(&self) -> &str {
        "sim"
    }

    fn ids(&self) -> PciIds {
        PciIds {
            vendor: regs::VENDOR_ID,
            device: self.card.model().host.role.device_id(self.card.chip()),
        }
    }

    fn read_config(&self, offset: u16, into: &mut [u8]) -> io::Result<()> {
        self.card.read_config(offset.into(), into);
        Ok(())
    }

    fn write_config(&mut self, offset: u16, bytes: &[u8]) -> io::Result<()> {
        self.change(|model| model.write_config(offset.into(), bytes))
    }

    fn bar(&mut self, index: u8) -> io::Result<Bar> {
        let registers = self.card.bar(index).map(Bar::Trap);
        registers.ok_or_else(|| invalid(format!("the software NIC has no BAR{index}")))
    }

    fn set_bus_master(&mut self, enabled: bool) -> io::Result<()> {
        if !enabled && std::mem::take(&mut self.card.model().is_bus_master_stuck) {
            return Err(io::Error::other("bus mastering is stuck on"));
        }
        self.change(|model| {
            if model.condition.is_on_the_bus() {
                model.config.set_bus_master(enabled);
            }
        })
    }

    fn enable_msix(&mut self, vectors: u16) -> io::Result<Vec<EventFd>> {
        let limit = self.card.model().host.role.msix_vectors();
        if vectors > limit {
            let problem = format!("the software NIC has {limit} MSI-X vectors, not {vectors}");
            return Err(invalid(problem));
        }
        let events: Vec<_> = (0..vectors)
            .map(|_| EventFd::new())
            .collect::<io::Result<_>>()?;
        self.change(|model| {
            model.config.set_msix(vectors > 0);
            model.host.interrupts.vectors = events.iter().cloned().map(Some).collect();
            model.host.interrupts.deliver_pending();
        })?;
        Ok(events)
    }

    fn reset(&mut self) -> io::Result<()> {
        if self.card.frontend.is_removed.load(Relaxed) {
            return Err(io::Error::other(
                "cannot reset the software NIC: it is not on the bus",
            ));
        }
        // As under VFIO, configuration space is restored afterwards.
        self.change(Model::reset)
    }

    fn routes_atomics(&self) -> bool {
        self.card.routes_atomics()
    }

    fn dma(&self) -> DmaSpace {
        self.space.clone()
    }
}

impl Drop for Function {
    fn drop(&mut self) {
        // If the card has changed hands, this function's DMA has already stopped.
        self.change(Model::change_owner).ok();
    }
}
