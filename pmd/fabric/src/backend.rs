//! Steps a software NIC, which does nothing by itself. On a card there is nothing to step.

use std::io;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use bnxt_vfio::{PciFunction, VfioFunction};

use crate::sleep::wait_readable;
use crate::{Clock, DeviceName, Error, ErrorKind, Result};

/// About as long as firmware takes over a simple command.
const COMMAND_PAUSE: Duration = Duration::from_micros(25);
/// Longer, so that a test of a timeout takes few turns.
const VIRTUAL_COMMAND_PAUSE: Duration = Duration::from_millis(1);

/// The clock, and the software NIC if the device is one.
#[derive(Clone)]
pub struct Backend {
    /// What timers go by.
    pub clock: Clock,
    /// None on a card.
    #[cfg(feature = "sim")]
    pub card: Option<bnxt_sim::Card>,
}

impl Backend {
    /// Takes hold of the PCI function that `device` names.
    pub fn open_function(&self, device: &DeviceName) -> Result<Box<dyn PciFunction>> {
        #[cfg(feature = "sim")]
        if self.card.as_ref().is_some_and(bnxt_sim::Card::is_mapped) {
            return Err(Error::host(
                "opening the software NIC: its registers are still mapped from the last time, so a \
                 card would be busy. Report this as a bug",
            ));
        }
        match (device, self.function()) {
            (_, Some(software)) => Ok(software),
            (DeviceName::Pci(address), _) => {
                Ok(Box::new(VfioFunction::open(*address).map_err(Error::host)?))
            }
            (name, None) => Err(Error::new(
                ErrorKind::InvalidInput,
                format_args!("`{name}` cannot be opened"),
            )),
        }
    }

    /// Steps a software NIC for the control thread, and says whether it must do so again soon.
    pub(crate) fn step_in_background(&self) -> bool {
        #[cfg(feature = "sim")]
        if let Some(card) = self.card.as_ref().filter(|_| !self.clock.is_virtual()) {
            return card.step_in_background(self.clock.now());
        }
        self.step_software_nic()
    }

    /// Returns when one of `descriptors` is readable, a software NIC needs a step, or at `deadline`.
    pub(crate) fn sleep(
        &self,
        descriptors: &[BorrowedFd<'_>],
        deadline: Instant,
    ) -> io::Result<()> {
        let limit = deadline.saturating_duration_since(self.clock.now());
        #[cfg(feature = "sim")]
        if let Some(card) = &self.card {
            return card.sleep(descriptors, limit);
        }
        wait_readable(descriptors, limit)
    }
}

#[cfg(feature = "sim")]
impl Backend {
    /// Powers a software NIC up, if `device` names one. It stays through a reopen, as a card would.
    pub fn new(device: &DeviceName, clock: Clock) -> Result<Self> {
        let power_up = || bnxt_sim::Card::new(&device.software_nic_options()?).map_err(Error::host);
        let card = device.is_simulated().then(power_up).transpose()?;
        // Only tests, which run on virtual time, read it.
        if let Some(card) = card.as_ref().filter(|_| !clock.is_virtual()) {
            card.stop_command_log();
        }
        Ok(Self { clock, card })
    }

    fn function(&self) -> Option<Box<dyn PciFunction>> {
        self.card.as_ref().map(bnxt_sim::Card::function)
    }

    pub(crate) fn wire_mtu(&self) -> Option<u16> {
        self.card.as_ref().and_then(bnxt_sim::Card::wire_mtu)
    }

    /// Whether there is a software NIC to step.
    #[inline]
    pub fn is_simulated(&self) -> bool {
        self.card.is_some()
    }

    /// Returns whether the software NIC did any work. Never inlined, so that a profile shows the
    /// software NIC apart from the driver.
    #[inline(never)]
    pub fn step_software_nic(&self) -> bool {
        self.card
            .as_ref()
            .is_some_and(|card| card.step(self.clock.now()))
    }
}

#[cfg(not(feature = "sim"))]
impl Backend {
    /// This build has no software NIC to power up.
    pub fn new(_device: &DeviceName, clock: Clock) -> Result<Self> {
        Ok(Self { clock })
    }

    fn function(&self) -> Option<Box<dyn PciFunction>> {
        None
    }

    pub(crate) fn wire_mtu(&self) -> Option<u16> {
        None
    }

    /// Never, in this build.
    #[inline]
    pub fn is_simulated(&self) -> bool {
        false
    }

    /// There is none in this build.
    pub fn step_software_nic(&self) -> bool {
        false
    }
}

impl bnxt_driver::Clock for Backend {
    fn now(&self) -> Instant {
        self.clock.now()
    }

    fn relax(&mut self) {
        match (self.step_software_nic(), self.clock.is_virtual()) {
            (true, false) => {}
            (false, true) => self.clock.sleep(VIRTUAL_COMMAND_PAUSE),
            _ => self.clock.sleep(COMMAND_PAUSE),
        }
    }
}
