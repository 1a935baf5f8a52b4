//! An open device, from bring-up to teardown.

use std::sync::{Mutex, PoisonError};
use std::{fmt, mem, panic, thread};

use bnxt_diag::State;
use bnxt_fabric::{Adapter, Session, Settings};

use crate::cache::CoreMonitor;
use crate::ipoib::LinkControl;
use crate::stopper::Running;
use crate::{Cidr, Core, Error, ErrorKind, Event, NicBuilder, Port, Result, Stopper, control};

/// A card or a software NIC that this process owns, with the thread that controls it.
///
/// Dropping it does what [`close`](Self::close) does.
pub struct Nic {
    settings: NicBuilder,
    stopper: Stopper,
    running: Running,
    cache: Option<CoreMonitor>,
    pub(crate) link: Option<LinkControl>,
    ports: Mutex<Vec<Port>>,
    /// None after a failed reopen.
    pub(crate) session: Option<Session>,
    pub(crate) adapter: Adapter,
}

impl NicBuilder {
    /// Resets the device and brings it up. Whatever fails is undone.
    pub fn open(self) -> Result<Nic> {
        self.check()?;
        let adapter = Adapter::new(Settings {
            dma_bytes: self.core_count() * self.pool_sizes().bytes(),
            ..self.for_fabric()?
        })?;
        let stopper = Stopper::new();
        let mut nic = Nic {
            running: Running::new(&stopper),
            stopper,
            cache: CoreMonitor::open(&self, adapter.hub()),
            link: None,
            settings: self,
            ports: Mutex::default(),
            session: None,
            adapter,
        };
        nic.start_session()?;
        if let Some(link) = nic.link.clone() {
            let handlers = &nic.adapter.hub().handlers;
            (handlers.peers).get_or_init(|| Box::new(move |change| link.change_peers(&change)));
        }
        Ok(nic)
    }
}

impl Nic {
    /// Begins the settings for `device`, whose address on the Ethernet will be `ip`.
    ///
    /// | `device` | Meaning |
    /// |---|---|
    /// | `0000:3b:00.0`, `3b:00.0` | A function bound to `vfio-pci` |
    /// | `auto` | The one supported function that is bound to `vfio-pci` |
    /// | `sim:wire=NAME` | A software NIC, joined to those of this process with the same `NAME` |
    /// | `sim:OPTION,...` | A software NIC with any of the options that `pmd -d` takes |
    pub fn builder(device: &str, ip: Cidr) -> NicBuilder {
        NicBuilder::new(device, ip)
    }

    fn start_session(&mut self) -> Result<()> {
        self.running = Running::new(&self.stopper);
        let (settings, cache) = (&self.settings, self.cache.as_ref());
        let (session, ports) = control::start(
            &mut self.adapter,
            settings,
            &mut self.link,
            cache,
            &self.running,
        )?;
        self.session = Some(session);
        self.ports = Mutex::new(ports);
        Ok(())
    }

    /// Whether the device is a software NIC.
    pub fn is_simulated(&self) -> bool {
        self.adapter.backend().is_simulated()
    }

    /// How many cores it has.
    pub fn core_count(&self) -> usize {
        self.settings.core_count()
    }

    /// The MTU of its IPoIB link, if it has one.
    pub fn ipoib_mtu(&self) -> Option<usize> {
        self.adapter.hub().status().mtu.map(|mtu| mtu as usize)
    }

    /// A handle that ends [`Core::running`].
    pub fn stopper(&self) -> Stopper {
        self.stopper.clone()
    }

    /// The oldest unread event. The latest 256 are kept.
    ///
    /// [`Event::PeerFound`] is kept apart, so that it displaces no other, and comes after them.
    pub fn event(&self) -> Option<Event> {
        self.adapter.event().map(Event::new).or_else(|| {
            let peer = self.link.as_ref()?.found_peers().pop()?;
            Some(Event::PeerFound { peer })
        })
    }

    /// Takes the cores, to be started on threads of the application's own.
    ///
    /// They can be taken once after each open or reopen, here or by [`run`](Self::run).
    pub fn ports(&self) -> Result<Vec<Port>> {
        let ports = mem::take(&mut *self.ports.lock().unwrap_or_else(PoisonError::into_inner));
        if ports.is_empty() {
            return Err(Error::invalid(
                "taking the cores: they are handed out once after each successful open; call \
                 `Nic::reopen` for new ones",
            ));
        }
        Ok(ports)
    }

    /// Calls `body` on a thread of its own for each core, and returns when all have returned.
    ///
    /// The results are in the order of the cores. If one fails or panics, [`Core::running`] turns
    /// false for the others, and that error or panic comes out here. Of several errors it is the
    /// lowest core's that is not [`Closed`](ErrorKind::Closed), if there is one.
    /// [`Error::other`] makes an error of the application's own.
    pub fn run<T: Send>(&self, body: impl Fn(&mut Core) -> Result<T> + Sync) -> Result<Vec<T>> {
        let run_core = |port: Port| {
            let halt = self.running.halt_on_drop();
            let value = body(&mut port.start()?)?;
            halt.cancel();
            Ok(value)
        };
        let ports = self.ports()?;
        thread::scope(|scope| {
            let mut threads = Vec::new();
            for port in ports {
                let halt = self.running.halt_on_drop();
                let named = thread::Builder::new().name(format!("pmd-core-{}", port.index()));
                threads.push(
                    named
                        .spawn_scoped(scope, || run_core(port))
                        .map_err(|reason| {
                            Error::host(format!(
                                "starting a polling thread: {reason}. Raise `ulimit -u`"
                            ))
                        })?,
                );
                halt.cancel();
            }
            let joined = threads.into_iter().map(|thread| thread.join());
            let results: Vec<Result<T>> = joined
                .map(|end| end.unwrap_or_else(|p| panic::resume_unwind(p)))
                .collect();
            // `Closed` says only that the end has come, and must not hide why.
            let mut errors = results.iter().filter_map(|result| result.as_ref().err());
            if let Some(cause) = errors.find(|error| error.kind() != ErrorKind::Closed) {
                return Err(cause.clone());
            }
            results.into_iter().collect()
        })
    }

    /// Closes the device, resets it and brings it up again with the same settings.
    ///
    /// This is the remedy for [`ErrorKind::DeviceLost`]. Drop every [`Core`] and [`Port`] first,
    /// and take new ones afterwards. Counters, dumps and the control socket carry on. If it
    /// fails, it may be called again.
    pub fn reopen(&mut self) -> Result<()> {
        self.ports = Mutex::default();
        if self.running.has_cores() {
            return Err(Error::invalid(
                "reopening the device: a `Core` or `Port` of it still exists; drop them all first",
            ));
        }
        if let Some(Err(error)) = self.session.take().map(Session::close) {
            tracing::debug!("closing the device before reopening it: {error}");
        }
        self.start_session().inspect_err(|error| {
            self.adapter.hub().update_status(|status| {
                status.state = State::Failed;
                status.reason = Some(error.to_string());
            });
        })
    }

    /// Says goodbye to peers, stops all DMA and gives the device back.
    ///
    /// It succeeds on a lost device too. A [`Core`] that still exists gets
    /// [`ErrorKind::Closed`] from then on.
    pub fn close(mut self) -> Result<()> {
        self.shut_down()
    }

    fn shut_down(&mut self) -> Result<()> {
        self.ports = Mutex::default();
        self.running.halt();
        let closed = self.session.take().map_or(Ok(()), Session::close);
        self.adapter
            .hub()
            .update_status(|status| status.state = State::Stopped);
        match closed.map_err(Error::from) {
            Err(error) if error.kind() == ErrorKind::DeviceLost => Ok(()),
            closed => closed,
        }
    }
}

impl Drop for Nic {
    fn drop(&mut self) {
        if let Err(error) = self.shut_down() {
            tracing::warn!("{error}");
        }
    }
}

impl fmt::Debug for Nic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Settings { device, ip, .. } = self.adapter.settings();
        write!(f, "Nic({device}, {ip})")
    }
}
