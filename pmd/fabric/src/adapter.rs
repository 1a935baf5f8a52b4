//! A card or a software NIC, with what outlives each opening of it.

use std::sync::Arc;

use bnxt_diag::Hub;
use bnxt_driver::{Config, Device};
use bnxt_vfio::host::Host;

use crate::event::Events;
use crate::observers::Observers;
use crate::{Backend, DEFAULT_MTU, DeviceName, Error, Event, Result, Services, Session, Settings};

/// A generous estimate of the DMA memory that firmware's context and our rings take.
const DRIVER_MEMORY: usize = 24 << 20;

/// A device that this process means to use. Its counters, dumps, events and control socket carry
/// on from one [`Session`] to the next.
pub struct Adapter {
    settings: Settings,
    /// For a virtual function that has been given no address. Peers keep it through a reopen.
    proposed_mac: [u8; 6],
    backend: Backend,
    hub: Arc<Hub>,
    events: Events,
    _observers: Observers,
}

impl Adapter {
    /// Finds the device and starts the control socket. A card is not touched yet.
    pub fn new(mut settings: Settings) -> Result<Self> {
        settings.check()?;
        if settings.device == DeviceName::Automatic {
            let only = Host::this().only_bound().map_err(Error::host)?;
            settings.device = DeviceName::Pci(only.address);
        }
        let hub = Hub::new();
        hub.update_status(|status| {
            status.device = settings.device.to_string();
            status.simulated = settings.device.is_simulated();
            status.ip = settings.ip.to_string();
        });
        let random = settings.seed.map_or_else(
            || fastrand::u64(..),
            |seed| fastrand::Rng::with_seed(!seed).u64(..),
        );
        Ok(Self {
            proposed_mac: Config::local_mac(random),
            _observers: Observers::start(&settings, &hub)?,
            backend: Backend::new(&settings.device, settings.clock.clone())?,
            settings,
            hub,
            events: Events::new(),
        })
    }

    /// Resets the device and brings it up. Any earlier session must have been closed.
    pub fn open(&mut self) -> Result<Session> {
        let Self {
            settings, backend, ..
        } = self;
        let function = backend.open_function(&settings.device)?;
        function.dma().reserve(
            DRIVER_MEMORY + settings.dma_bytes,
            "rings, context memory and packet buffers",
        )?;
        let mtu = settings.mtu.or(backend.wire_mtu()).unwrap_or(DEFAULT_MTU);
        let config = Config {
            proposed_mac: self.proposed_mac,
            ..settings.driver(mtu)
        };
        let device = Device::open(function, config, Box::new(backend.clone()))?;
        // The card itself tags the frames of a VLAN that the physical function imposes.
        let vlan = settings
            .vlan
            .filter(|_| device.info().imposed_vlan.is_none());
        let effective = Settings {
            vlan,
            ..settings.clone()
        };
        let services = Services::open(device, &effective, backend, &self.hub, &self.events)?;
        // A reopened device must not repeat its connection ids.
        settings.seed = settings
            .seed
            .map(|seed| fastrand::Rng::with_seed(seed).u64(..));
        Session::new(services, settings.cpus.clone())
    }

    /// Its settings, in which `auto` has become an address.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// Its clock, and the software NIC if it is one.
    pub fn backend(&self) -> &Backend {
        &self.backend
    }

    /// Where its counters, dumps and status are.
    pub fn hub(&self) -> &Arc<Hub> {
        &self.hub
    }

    /// The oldest unread event.
    pub fn event(&self) -> Option<Event> {
        self.events.pop()
    }
}
