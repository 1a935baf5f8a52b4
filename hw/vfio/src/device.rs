//! A function that is bound to vfio-pci, opened.

use std::ffi::CString;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io, thread};

use bnxt_dma::{Backing, DmaSpace, Mapping};
use vfio_bindings::bindings::vfio::{VFIO_PCI_CONFIG_REGION_INDEX, VFIO_REGION_INFO_FLAG_MMAP};

use crate::container::Container;
use crate::host::Host;
use crate::{Bar, EventFd, PciAddress, PciFunction, PciIds, Problem, Registers, ioctl};

const COMMAND: u16 = 0x04;
const COMMAND_MEMORY: u16 = 1 << 1;
const COMMAND_BUS_MASTER: u16 = 1 << 2;
/// Unlike the ids, which VFIO answers from its own copy, this is read from the device.
const CLASS_AND_REVISION: u16 = 0x08;

/// A reset is refused while anything else, such as a reader of sysfs, holds the device's lock.
const RESET_ATTEMPTS: u32 = 50;
const RESET_RETRY_PAUSE: Duration = Duration::from_millis(20);

/// A card's function, owned through VFIO.
///
/// The kernel lets it be opened again once this and every [`Bar`] of it are dropped.
pub struct VfioFunction {
    name: String,
    ids: PciIds,
    routes_atomics: bool,
    device: Arc<File>,
    config_offset: u64,
    has_msix: bool,
    space: DmaSpace,
    _group: Arc<File>,
}

impl VfioFunction {
    /// Takes the function at `address`. The kernel resets it, so its DMA is off.
    pub fn open(address: PciAddress) -> Result<Self, Problem> {
        let host = Host::this();
        let function = host.function(address)?;
        let group = Arc::new(host.open_group(&function)?);
        let container = Container::new(&host, &function, &group)?;

        let name = address.to_string();
        let refused = |reason| Problem::refused(format!("opening {address} through VFIO"), reason);
        let c_name = CString::new(name.as_str()).expect("an address has no NUL");
        let device = ioctl::open_device(&group, &c_name).map_err(refused)?;
        let config = ioctl::region(&device, VFIO_PCI_CONFIG_REGION_INDEX).map_err(refused)?;
        let node = function.numa_node;
        let mut opened = Self {
            name,
            ids: function.ids,
            routes_atomics: host.check_atomics(&function).is_ok(),
            device: Arc::new(device),
            config_offset: config.offset,
            has_msix: false,
            space: DmaSpace::new(Arc::new(container), Backing::Huge { node }),
            _group: group,
        };
        opened.set_command(COMMAND_MEMORY, true).map_err(refused)?;
        Ok(opened)
    }

    fn refused(&self, step: impl fmt::Display, reason: impl fmt::Display) -> io::Error {
        Problem::refused(format!("{step} of {}", self.name), reason).into()
    }

    fn set_command(&mut self, bits: u16, on: bool) -> io::Result<()> {
        let at = self.config_offset + u64::from(COMMAND);
        let mut bytes = [0; size_of::<u16>()];
        self.device.read_exact_at(&mut bytes, at)?;
        let others = u16::from_le_bytes(bytes) & !bits;
        let command = if on { others | bits } else { others };
        self.device.write_all_at(&command.to_le_bytes(), at)?;
        // Reading back makes sure that the write has arrived.
        self.device.read_exact_at(&mut bytes, at)
    }

    fn reset_when_unlocked(&self) -> io::Result<()> {
        for _ in 1..RESET_ATTEMPTS {
            match ioctl::reset(&self.device) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    thread::sleep(RESET_RETRY_PAUSE);
                }
                result => return result,
            }
        }
        ioctl::reset(&self.device)
    }
}

impl PciFunction for VfioFunction {
    fn name(&self) -> &str {
        &self.name
    }

    fn ids(&self) -> PciIds {
        self.ids
    }

    fn read_config(&self, offset: u16, into: &mut [u8]) -> io::Result<()> {
        let at = self.config_offset + u64::from(offset);
        self.device.read_exact_at(into, at).map_err(|reason| {
            self.refused(
                format!("reading configuration register {offset:#x}"),
                reason,
            )
        })
    }

    fn write_config(&mut self, offset: u16, bytes: &[u8]) -> io::Result<()> {
        let at = self.config_offset + u64::from(offset);
        self.device.write_all_at(bytes, at).map_err(|reason| {
            self.refused(
                format!("writing configuration register {offset:#x}"),
                reason,
            )
        })
    }

    fn bar(&mut self, index: u8) -> io::Result<Bar> {
        let step = format!("mapping BAR {index}");
        let region = ioctl::region(&self.device, index.into())
            .map_err(|reason| self.refused(&step, reason))?;
        let (start, size) = (region.offset, region.size as usize);
        if size == 0 {
            return Err(self.refused(&step, "the kernel has assigned it no address"));
        }
        let mapped = match region.flags & VFIO_REGION_INFO_FLAG_MMAP {
            0 => Err(io::ErrorKind::Unsupported.into()),
            _ => Mapping::of_file(&self.device, start, size),
        };
        Ok(match mapped {
            Ok(mapping) => Bar::Mapped(Arc::new(mapping)),
            Err(reason) => {
                let name = &self.name;
                tracing::warn!("{step} of {name}: {reason}; each access will be a system call");
                let file = Arc::clone(&self.device);
                Bar::Trap(Arc::new(FileRegisters { file, start, size }))
            }
        })
    }

    fn set_bus_master(&mut self, enabled: bool) -> io::Result<()> {
        self.set_command(COMMAND_BUS_MASTER, enabled)
            .map_err(|reason| self.refused("switching the DMA", reason))
    }

    fn enable_msix(&mut self, vectors: u16) -> io::Result<Vec<EventFd>> {
        // Before Linux 6.5 the number cannot change while MSI-X is on.
        if self.has_msix {
            ioctl::set_msix(&self.device, &[])
                .map_err(|reason| self.refused("disabling the MSI-X vectors", reason))?;
            self.has_msix = false;
        }
        let refused = |reason| self.refused(format!("enabling {vectors} MSI-X vectors"), reason);
        let events: io::Result<Vec<_>> = (0..vectors).map(|_| EventFd::new()).collect();
        let events = events.map_err(refused)?;
        if vectors > 0 {
            ioctl::set_msix(&self.device, &events).map_err(refused)?;
            self.has_msix = true;
        }
        Ok(events)
    }

    fn reset(&mut self) -> io::Result<()> {
        let step = "the function-level reset";
        self.reset_when_unlocked()
            .map_err(|reason| self.refused(step, reason))?;
        let mut class = [0; size_of::<u32>()];
        self.read_config(CLASS_AND_REVISION, &mut class)?;
        match u32::from_le_bytes(class) {
            u32::MAX => Err(self.refused(step, "the card no longer answers")),
            _ => Ok(()),
        }
    }

    fn routes_atomics(&self) -> bool {
        self.routes_atomics
    }

    fn dma(&self) -> DmaSpace {
        self.space.clone()
    }
}

impl Drop for VfioFunction {
    fn drop(&mut self) {
        // The kernel would do this only when the last `Bar` goes.
        if let Err(error) = self.set_bus_master(false) {
            tracing::warn!("{error}");
        }
    }
}

/// A BAR that VFIO does not let us map, reached through the device's file.
struct FileRegisters {
    file: Arc<File>,
    start: u64,
    size: usize,
}

impl FileRegisters {
    fn write(&self, offset: usize, bytes: &[u8]) {
        // As on the bus, a write to a device that is gone is lost; the next read shows it.
        let _ = self.file.write_all_at(bytes, self.start + offset as u64);
    }
}

impl Registers for FileRegisters {
    fn size(&self) -> usize {
        self.size
    }

    fn read32(&self, offset: usize) -> u32 {
        let mut bytes = [0; size_of::<u32>()];
        let read = self
            .file
            .read_exact_at(&mut bytes, self.start + offset as u64);
        read.map_or(u32::MAX, |()| u32::from_le_bytes(bytes))
    }

    fn write32(&self, offset: usize, value: u32) {
        self.write(offset, &value.to_le_bytes());
    }

    fn write64(&self, offset: usize, value: u64) {
        self.write(offset, &value.to_le_bytes());
    }
}

#[cfg(test)]
mod tests;
