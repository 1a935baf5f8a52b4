//! Serves a card to a virtual machine over the vfio-user protocol.

use std::fs::{self, File};
use std::io;
use std::ops::ControlFlow;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use bnxt_dma::Mapping;
use bnxt_hsi::{rcfw, regs};
use bnxt_vfio::{EventFd, Registers};
use vfio_bindings::bindings::vfio::{
    VFIO_IRQ_INFO_EVENTFD, VFIO_IRQ_SET_ACTION_TRIGGER, VFIO_IRQ_SET_DATA_EVENTFD,
    VFIO_PCI_CONFIG_REGION_INDEX, VFIO_PCI_MSIX_IRQ_INDEX, VFIO_PCI_NUM_IRQS, VFIO_PCI_NUM_REGIONS,
    VFIO_REGION_INFO_FLAG_READ, VFIO_REGION_INFO_FLAG_WRITE, vfio_region_info,
};
use vfio_user::{DmaMapFlags, DmaUnmapFlags, IrqInfo, ServerBackend, ServerRegion};

use crate::pci::ConfigSpace;
use crate::wire::wait_readable;
use crate::{Card, profile};

/// An idle card sleeps for this part of the time that it has been idle, within these bounds. A
/// frame or a register write is served at once; the sleep only delays the card's timers.
const NAP_FRACTION: u32 = 8;
const SHORTEST_NAP: Duration = Duration::from_millis(1);
const LONGEST_NAP: Duration = Duration::from_millis(20);
/// How long the card may work before the caller gets a turn.
const STEPS_PER_TURN: usize = 64;

/// A card that waits for one vfio-user client on each function. Dropping it removes the sockets.
#[derive(Debug)]
pub struct Server {
    /// The physical function first.
    functions: Vec<Card>,
    sockets: Vec<(UnixListener, PathBuf)>,
}

impl Server {
    /// Creates a socket for each function, named by [`Self::path_of`].
    pub fn listen(card: Card, path: &Path) -> io::Result<Self> {
        let mut server = Self {
            functions: [vec![card.clone()], card.virtual_functions()].concat(),
            sockets: Vec::new(),
        };
        for (index, function) in server.functions.iter().enumerate() {
            let path = Self::path_of(path, index);
            server.sockets.push((UnixListener::bind(&path)?, path));
            let mut model = function.model();
            // Linux gives the rest of a reply only 50 ms, which a busy host's scheduler can use up.
            model.firmware.mailbox.splits_replies = false;
            model.host.is_served = true;
        }
        Ok(server)
    }

    /// The card's own function, and then its virtual ones.
    pub fn functions(&self) -> &[Card] {
        &self.functions
    }

    /// `path` for the first of [`Self::functions`], and then `path.vf0`, `path.vf1` and so on.
    pub fn path_of(path: &Path, function: usize) -> PathBuf {
        match function.checked_sub(1) {
            None => path.to_owned(),
            Some(vf) => path.with_added_extension(format!("vf{vf}")),
        }
    }

    /// Runs the card until the first function's client leaves or `each_turn` breaks. That is
    /// called at least every 20 ms.
    pub fn run(&self, mut each_turn: impl FnMut() -> ControlFlow<()>) -> io::Result<()> {
        let sleeper = EventFd::new()?;
        let client = self.serve(0)?;
        for index in 1..self.functions.len() {
            self.serve(index)?;
        }
        let counters = || Vec::from_iter(self.functions.iter().map(Card::counters));
        let mut last_activity = (counters(), Instant::now());
        while each_turn().is_continue() {
            if client.is_finished() {
                return client
                    .join()
                    .map_err(|_| io::Error::other("the server panicked"))?;
            }
            if work(&self.functions) {
                continue;
            }
            let counters = counters();
            if counters != last_activity.0 {
                last_activity = (counters, Instant::now());
            }
            let nap = (last_activity.1.elapsed() / NAP_FRACTION).clamp(SHORTEST_NAP, LONGEST_NAP);
            self.wait_for_frame(&sleeper, nap);
        }
        Ok(())
    }

    fn wait_for_frame(&self, sleeper: &EventFd, limit: Duration) {
        sleeper.clear();
        let model = self.functions[0].model();
        let wire = &model.outer_port().rx;
        let (is_quiet, mut watched) = (wire.set_alarm(sleeper), wire.descriptors());
        drop(model);
        watched.push(sleeper.as_fd().as_raw_fd());
        wait_readable(&watched, if is_quiet { limit } else { Duration::ZERO });
    }

    /// Starts a function's thread. It blocks on its socket, so it is left behind at the end.
    fn serve(&self, index: usize) -> io::Result<JoinHandle<io::Result<()>>> {
        let socket = self.sockets[index].0.try_clone()?.into();
        let mut backend = Backend::new(self.functions[index].clone(), self.functions.clone());
        let vectors = backend.card.model().host.role.msix_vectors();
        let protocol =
            vfio_user::Server::from_owned_fd(socket, true, interrupts(vectors), regions());
        thread::Builder::new()
            .name("vfio-user".to_owned())
            .spawn(move || {
                let outcome = protocol.run(&mut backend);
                // The client's memory may outlive it here, but nobody is left to drive the function.
                backend.card.model().config.set_bus_master(false);
                outcome.map_err(|error| io::Error::other(error.to_string()))
            })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        for (_, path) in &self.sockets {
            if let Err(error) = fs::remove_file(path) {
                tracing::warn!("cannot remove {}: {error}", path.display());
            }
        }
    }
}

/// Steps the card's functions for one turn, and says whether they have more to do.
fn work(functions: &[Card]) -> bool {
    let step = |any, function: &Card| function.model().step(Instant::now()) | any;
    (0..STEPS_PER_TURN).all(|_| functions.iter().fold(false, step))
}

fn regions() -> Vec<ServerRegion> {
    let region = |index: u32| {
        let bar = ConfigSpace::BARS
            .into_iter()
            .find(|(bar, _)| u32::from(*bar) == index);
        let size = match index {
            VFIO_PCI_CONFIG_REGION_INDEX => ConfigSpace::SIZE,
            _ => bar.map_or(0, |(_, size)| size),
        };
        let access = VFIO_REGION_INFO_FLAG_READ | VFIO_REGION_INFO_FLAG_WRITE;
        let region_info = vfio_region_info {
            argsz: size_of::<vfio_region_info>() as u32,
            flags: if size == 0 { 0 } else { access },
            index,
            size: size as u64,
            ..vfio_region_info::default()
        };
        ServerRegion {
            region_info,
            sparse_areas: Vec::new(),
            mmap_fd: None,
        }
    };
    (0..VFIO_PCI_NUM_REGIONS).map(region).collect()
}

fn interrupts(vectors: u16) -> Vec<IrqInfo> {
    let kind = |index| match index {
        VFIO_PCI_MSIX_IRQ_INDEX => IrqInfo {
            index,
            flags: VFIO_IRQ_INFO_EVENTFD,
            count: vectors.into(),
        },
        _ => IrqInfo {
            index,
            flags: 0,
            count: 0,
        },
    };
    (0..VFIO_PCI_NUM_IRQS).map(kind).collect()
}

struct Backend {
    card: Card,
    /// What this function sends may be for any of them.
    functions: Vec<Card>,
    /// By region index.
    bars: Vec<Option<Arc<dyn Registers>>>,
}

impl Backend {
    fn new(card: Card, functions: Vec<Card>) -> Self {
        let bars = (0..VFIO_PCI_CONFIG_REGION_INDEX as u8)
            .map(|index| card.bar(index))
            .collect();
        Self {
            card,
            functions,
            bars,
        }
    }

    /// The BAR of an access, unless that is not a whole, aligned 32 or 64 bits inside it.
    fn bar(&self, region: u32, offset: usize, width: usize) -> Option<&dyn Registers> {
        let bar = self
            .bars
            .get(region as usize)
            .and_then(Option::as_deref)
            .filter(|bar| {
                matches!(width, 4 | 8) && offset.is_multiple_of(width) && offset < bar.size()
            });
        if bar.is_none() {
            self.card.refuse_access(region as u8, offset, width);
        }
        bar
    }
}

// A bad access is a violation and not an error, which would answer a write that expects no answer.
impl ServerBackend for Backend {
    fn region_read(&mut self, region: u32, offset: u64, data: &mut [u8]) -> io::Result<()> {
        let offset = offset as usize;
        data.fill(u8::MAX);
        if region == VFIO_PCI_CONFIG_REGION_INDEX {
            self.card.read_config(offset, data);
        } else if let Some(bar) = self.bar(region, offset, data.len()) {
            // The heartbeat is then up to date even if the other thread has been starved.
            self.card.step(Instant::now());
            for (index, word) in data.as_chunks_mut().0.iter_mut().enumerate() {
                *word = bar.read32(offset + index * size_of::<u32>()).to_le_bytes();
            }
        }
        Ok(())
    }

    fn region_write(&mut self, region: u32, offset: u64, data: &[u8]) -> io::Result<()> {
        let offset = offset as usize;
        if region == VFIO_PCI_CONFIG_REGION_INDEX {
            self.card.model().write_config(offset, data);
        } else if let Some(bar) = self.bar(region, offset, data.len()) {
            if let Ok(value) = data.try_into() {
                bar.write64(offset, u64::from_le_bytes(value));
            } else if let Ok(value) = data.try_into() {
                bar.write32(offset, u32::from_le_bytes(value));
            }
            // The write was posted, so the guest runs on meanwhile.
            let is_trigger = matches!(offset, regs::HWRM_TRIGGER | rcfw::mailbox::TRIGGER);
            if is_trigger || region == u32::from(regs::DOORBELL_BAR) {
                work(&self.functions);
            }
        }
        Ok(())
    }

    fn dma_map(
        &mut self,
        flags: DmaMapFlags,
        offset: u64,
        address: u64,
        size: u64,
        file: Option<File>,
    ) -> io::Result<()> {
        // What is not shared, such as ROM, stays out of the card's reach.
        let Some(file) = file.filter(|_| flags.contains(DmaMapFlags::READ)) else {
            return Ok(());
        };
        // Touching a mapping beyond the end of its file would kill the process.
        let metadata = file.metadata()?;
        let is_too_long = metadata.is_file() && offset.saturating_add(size) > metadata.len();
        if size == 0 || is_too_long {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let mapping = Mapping::of_file(&file, offset, size as usize).inspect_err(|error| {
            tracing::error!("cannot map {size} bytes of the client's memory: {error}");
        })?;
        let is_writable = flags.contains(DmaMapFlags::WRITE);
        (self.card.model().host.memory).map_as(address, Arc::new(mapping), is_writable);
        Ok(())
    }

    fn dma_unmap(&mut self, flags: DmaUnmapFlags, address: u64, size: u64) -> io::Result<()> {
        let is_everything = !flags.is_empty() && size == 0;
        let (address, size) = if is_everything {
            (0, u64::MAX)
        } else {
            (address, size)
        };
        self.card.model().host.memory.unmap(address, size);
        Ok(())
    }

    fn reset(&mut self) -> io::Result<()> {
        self.card.model().reset_with_config();
        Ok(())
    }

    fn set_irqs(
        &mut self,
        index: u32,
        flags: u32,
        start: u32,
        count: u32,
        files: Vec<File>,
    ) -> io::Result<()> {
        if index != VFIO_PCI_MSIX_IRQ_INDEX || flags & VFIO_IRQ_SET_ACTION_TRIGGER == 0 {
            return Ok(());
        }
        let mut model = self.card.model();
        let vectors = &mut model.host.interrupts.vectors;
        if count == 0 {
            vectors.clear();
        } else if flags & VFIO_IRQ_SET_DATA_EVENTFD != 0 {
            vectors.resize_with(profile::MSIX_VECTORS.into(), || None);
            let mut files = files.into_iter();
            for vector in vectors.iter_mut().skip(start as usize).take(count as usize) {
                *vector = files.next().map(Into::into);
            }
            model.host.interrupts.deliver_pending();
        }
        Ok(())
    }
}
