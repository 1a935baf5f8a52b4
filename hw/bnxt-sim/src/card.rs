//! The handle to a software NIC.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, TryLockError};
use std::time::Instant;

use bnxt_hsi::regs::Chip;
use bnxt_vfio::PciFunction;

use crate::model::Model;
use crate::pci::{Frontend, Function};
use crate::role::Role;
use crate::sriov::Family;
use crate::wire::{self, Mac, Port, Tap};
use crate::{Counters, DmaTap, Fault, LoggedCommand, Options, Violation};

/// Marks a unicast address as locally administered.
const LOCAL_ADDRESS: u8 = 0x02;

/// A software NIC. Clones are handles to the same card.
#[derive(Clone)]
pub struct Card {
    pub(crate) frontend: Arc<Frontend>,
    model: Arc<Mutex<Model>>,
}

impl Card {
    /// Makes a card and plugs it into its wire.
    pub fn new(options: &Options) -> Result<Self, wire::Error> {
        match options.vfs {
            _ if options.is_virtual => Self::with_role(options, Role::Virtual { index: 0 }),
            0 => Self::with_role(options, Role::Physical { vfs: 0 }),
            _ => Family::build(options),
        }
    }

    pub(crate) fn with_role(options: &Options, role: Role) -> Result<Self, wire::Error> {
        let mac = options.mac.unwrap_or_else(|| {
            let mut mac = [LOCAL_ADDRESS; 6];
            fastrand::fill(&mut mac[1..]);
            mac
        });
        let port = Port::open(&wire::Config {
            mac,
            ..options.wire.clone()
        })?;
        let frontend = Arc::new(Frontend::new(options.chip));
        let model = Model::new(Arc::clone(&frontend), options, role, mac, port);
        Ok(Self {
            frontend,
            model: Arc::new(Mutex::new(model)),
        })
    }

    /// Opens the card as VFIO would: reset, and with an empty address space. A function that was
    /// opened earlier loses its memory mappings, as if its process had been killed.
    pub fn function(&self) -> Box<dyn PciFunction> {
        Box::new(Function::open(self.clone()))
    }

    /// Does a bounded amount of the work that is due, and says whether there was any. All DMA
    /// happens here. If another thread is using the card, it does nothing.
    #[inline]
    pub fn step(&self, now: Instant) -> bool {
        self.try_work(|model| {
            model.is_polled = true;
            model.step(now)
        })
    }

    /// As [`Self::step`], for a thread that only stands in for those that poll. It reports no work
    /// if one of them has taken a step since its last, so that it does not compete with them.
    pub fn step_in_background(&self, now: Instant) -> bool {
        let mut is_polled = false;
        let worked = self.try_work(|model| {
            is_polled = std::mem::take(&mut model.is_polled);
            model.step(now)
        });
        worked && !is_polled
    }

    #[inline]
    fn try_work(&self, work: impl FnOnce(&mut Model) -> bool) -> bool {
        let mut model = match self.model.try_lock() {
            Ok(model) => model,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => return false,
        };
        let worked = work(&mut model);
        drop(model);
        if worked {
            self.frontend.alarm.raise();
        }
        worked
    }

    /// Makes something go wrong.
    pub fn inject(&self, fault: Fault) {
        self.model().inject(fault);
    }

    /// Makes `frame` arrive from the wire.
    pub fn inject_frame(&self, frame: &[u8]) {
        self.model().port.rx.inject(frame);
    }

    /// Lets `tap` see, change or drop every frame that the card sends.
    pub fn set_tap(&self, tap: Option<Tap>) {
        self.model().port.tx.set_tap(tap);
    }

    /// Lets `tap` see or change everything that the card reads from memory or writes to it.
    pub fn set_dma_tap(&self, tap: Option<DmaTap>) {
        self.model().host.memory.set_tap(tap);
    }

    /// The generation.
    pub fn chip(&self) -> Chip {
        self.frontend.chip
    }

    /// The virtual functions that the option `vfs` gave it. Each is stepped by itself.
    pub fn virtual_functions(&self) -> Vec<Self> {
        let model = self.model();
        model
            .family
            .as_ref()
            .map_or_else(Vec::new, |family| family.vfs.clone())
    }

    /// Whether the bridges on the way to the host pass PCIe atomics on.
    pub fn routes_atomics(&self) -> bool {
        self.model().routes_atomics
    }

    /// The Ethernet address. A virtual function's is zero until it has been given one.
    pub fn mac(&self) -> Mac {
        self.model().host.mac
    }

    /// The MTU that the options or the interface give the wire, if they do.
    pub fn wire_mtu(&self) -> Option<u16> {
        self.model().wire_mtu
    }

    /// The first 256 violations.
    pub fn violations(&self) -> Vec<Violation> {
        self.model().host.memory.violations.kept.clone()
    }

    /// The totals so far.
    pub fn counters(&self) -> Counters {
        let pacing_reads = self.frontend.pacing_reads.load(Relaxed);
        Counters {
            pacing_reads,
            ..self.model().counters()
        }
    }

    /// Keeps no more commands. A full log takes several megabytes.
    pub fn stop_command_log(&self) {
        self.model().host.log.is_stopped = true;
    }

    /// The last 4096 firmware commands.
    pub fn command_log(&self) -> Vec<LoggedCommand> {
        self.model().host.log.kept.iter().cloned().collect()
    }

    /// As [`Self::command_log`], and empties the log.
    pub fn take_command_log(&self) -> Vec<LoggedCommand> {
        self.model().host.log.kept.drain(..).collect()
    }

    /// It wakes a sleeper, which will find whatever the caller changes.
    pub(crate) fn model(&self) -> MutexGuard<'_, Model> {
        let model = self.model.lock().unwrap_or_else(PoisonError::into_inner);
        self.frontend.alarm.raise();
        model
    }
}

impl std::fmt::Debug for Card {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Card({:?})", self.chip())
    }
}
