//! Steps a software NIC, which does nothing by itself. On a card there is nothing to step.

use std::time::{Duration, Instant};

use bnxt_vfio::PciFunction;

use crate::Result;
use crate::clock::Clock;
use crate::device_name::DeviceName;

/// About as long as firmware takes over a simple command.
const COMMAND_PAUSE: Duration = Duration::from_micros(25);
/// Longer, so that a test of a timeout takes few turns.
const VIRTUAL_COMMAND_PAUSE: Duration = Duration::from_millis(1);

/// The clock, and the software NIC if the device is one.
#[derive(Clone)]
pub(crate) struct Backend {
    pub clock: Clock,
    #[cfg(feature = "sim")]
    pub card: Option<bnxt_sim::Card>,
}

#[cfg(feature = "sim")]
impl Backend {
    /// Powers a software NIC up, if `device` names one. It stays through a reopen, as a card would.
    pub(crate) fn new(device: &DeviceName, clock: Clock) -> Result<Self> {
        let power_up =
            || bnxt_sim::Card::new(&device.software_nic_options()?).map_err(crate::Error::host);
        let card = device.is_simulated().then(power_up).transpose()?;
        // Only tests, which run on virtual time, read it.
        if let Some(card) = card.as_ref().filter(|_| !clock.is_virtual()) {
            card.stop_command_log();
        }
        Ok(Self { clock, card })
    }

    pub(crate) fn function(&self) -> Option<Box<dyn PciFunction>> {
        self.card.as_ref().map(bnxt_sim::Card::function)
    }

    pub(crate) fn wire_mtu(&self) -> Option<u16> {
        self.card.as_ref().and_then(bnxt_sim::Card::wire_mtu)
    }

    #[inline]
    pub(crate) fn is_simulated(&self) -> bool {
        self.card.is_some()
    }

    /// Returns whether the software NIC did any work. Never inlined, so that a profile shows the
    /// software NIC apart from the driver.
    #[inline(never)]
    pub(crate) fn step_software_nic(&self) -> bool {
        self.card
            .as_ref()
            .is_some_and(|card| card.step(self.clock.now()))
    }
}

#[cfg(not(feature = "sim"))]
impl Backend {
    pub(crate) fn new(_device: &DeviceName, clock: Clock) -> Result<Self> {
        Ok(Self { clock })
    }

    pub(crate) fn function(&self) -> Option<Box<dyn PciFunction>> {
        None
    }

    pub(crate) fn wire_mtu(&self) -> Option<u16> {
        None
    }

    pub(crate) fn is_simulated(&self) -> bool {
        false
    }

    pub(crate) fn step_software_nic(&self) -> bool {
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
