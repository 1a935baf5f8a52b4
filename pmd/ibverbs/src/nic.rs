//! The process's devices. Each is opened when it is first needed, since many programs fork before
//! that, and stays open until the process exits.

use std::io::{self, IsTerminal};
use std::net::IpAddr;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;
use std::{env, mem, process};

use bnxt_driver::{DoorbellPage, Info, Limits};
use bnxt_fabric::environment::{Candidate, Environment, variable};
use bnxt_fabric::{Adapter, ControlHandle, ControlSocket, ErrorKind, Services, Session, Settings};
use bnxt_vfio::host::Host;
use ipnet::IpNet;
use libc::c_char;
use nix::sys::signal::{SigSet, SigmaskHow};
use tracing::Level;

use crate::abi::{IBV_NODE_CA, IBV_TRANSPORT_IB, ibv_device};
use crate::call::{EXPLAINING, Failure, Result, ensure, lock, uncancelled};
use crate::default_wire::{self, DefaultWire};
use crate::object::Head;
use crate::verbs::Agent;

/// MPI and storage programs register thousands.
const MEMORY_REGIONS: u32 = 8192;
/// The longest that opening waits for the link.
const LINK_TRAINING: Duration = Duration::from_secs(10);
const LINK_CHECK_PERIOD: Duration = Duration::from_millis(2);

/// How many forks lie between the program's first process and this one.
static FORKS: AtomicU32 = AtomicU32::new(0);
static DEVICES: OnceLock<Option<Vec<Device>>> = OnceLock::new();

/// The devices that the environment names. The first call also starts the log.
pub(crate) fn devices() -> Result<&'static [Device]> {
    let devices = DEVICES.get_or_init(|| {
        let read = Environment::read(|flag| env::var(variable(flag)).ok(), &Host::this());
        start_log(read.as_ref().ok().and_then(|read| read.log_level));
        let environment = read.inspect_err(|error| match error.setting {
            Some(flag) => tracing::error!("{}: {error}", variable(flag)),
            None => tracing::error!("{error}"),
        });
        let environment = Arc::new(environment.ok()?);
        // SAFETY: both functions last as long as the process, as the library is never unloaded.
        unsafe {
            libc::pthread_atfork(None, None, Some(count_fork));
            libc::atexit(close_all);
        }
        let device = |index| Device::new(Arc::clone(&environment), index);
        Some((0..environment.devices.len()).map(device).collect())
    });
    devices.as_deref().ok_or(Failure::quiet(libc::ENODEV))
}

/// Those devices, if the program has asked for them yet.
pub(crate) fn listed() -> &'static [Device] {
    DEVICES.get().and_then(Option::as_deref).unwrap_or_default()
}

fn start_log(level: Option<Level>) {
    EXPLAINING.store(level >= Some(Level::WARN), Ordering::Relaxed);
    let log = tracing_subscriber::fmt()
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal())
        .with_max_level(level.unwrap_or(Level::WARN));
    // Otherwise a closed standard error would panic the thread that logs.
    let _ = log.log_internal_errors(false).with_target(false).try_init();
}

extern "C" fn count_fork() {
    FORKS.fetch_add(1, Ordering::Relaxed);
}

extern "C" fn close_all() {
    uncancelled(|| listed().iter().for_each(Device::close));
}

fn close(slot: &mut Option<Opened>) {
    match slot.take() {
        // The card, the sockets and the files are the parent's.
        Some(opened) if opened.nic.is_inherited() => mem::forget(opened),
        opened => drop(opened),
    }
}

/// An `ibv_device`.
#[repr(C)]
pub(crate) struct Device {
    head: Head<ibv_device>,
    /// Other vendors' libraries look for their own table here, to tell whether a device is theirs.
    provider_fields: [usize; 8],
    environment: Arc<Environment>,
    pub index: usize,
    opened: Mutex<Option<Opened>>,
}

/// Dropped in this order.
struct Opened {
    nic: Arc<Nic>,
    session: Session,
    adapter: Adapter,
}

impl Device {
    pub(crate) fn new(environment: Arc<Environment>, index: usize) -> Self {
        let head = ibv_device {
            node_type: IBV_NODE_CA,
            transport_type: IBV_TRANSPORT_IB,
            name: c_text(&format!("pmd{index}")),
            dev_name: c_text(&format!("pmd{index}")),
            dev_path: c_text(&format!("/sys/class/infiniband_verbs/pmd{index}")),
            ibdev_path: c_text(&format!("/sys/class/infiniband/pmd{index}")),
            ..Default::default()
        };
        Self {
            head: Head::new(head),
            provider_fields: [0; _],
            environment,
            index,
            opened: Mutex::default(),
        }
    }

    pub(crate) fn name(&self) -> String {
        format!("pmd{}", self.index)
    }

    pub(crate) fn c_name(&self) -> *mut c_char {
        let name = mem::offset_of!(ibv_device, name);
        self.raw().wrapping_byte_add(name).cast()
    }

    pub(crate) fn raw(&self) -> *mut ibv_device {
        (&raw const *self).cast_mut().cast()
    }

    /// The open device, if this process has opened it.
    pub(crate) fn opened(&self) -> Option<Arc<Nic>> {
        let nic = Arc::clone(&lock(&self.opened).as_ref()?.nic);
        (!nic.is_inherited()).then_some(nic)
    }

    /// Opens it, unless this process has. One that was lost is opened again once nothing uses it.
    pub(crate) fn nic(&self) -> Result<Arc<Nic>> {
        let mut slot = lock(&self.opened);
        if slot
            .as_ref()
            .is_some_and(|opened| opened.nic.is_inherited())
        {
            close(&mut slot);
        }
        let outcome = match slot.take() {
            Some(Opened {
                nic,
                session,
                adapter,
            }) if nic.control.end().is_some() && Arc::strong_count(&nic) == 1 => {
                let seat = Arc::into_inner(nic).and_then(|nic| nic.seat);
                drop(session);
                without_signals(|| Opened::start(adapter, seat))
            }
            Some(opened) => Ok(opened),
            None => without_signals(|| self.open_first_free()),
        };
        let opened = outcome.map_err(|error| {
            tracing::error!("cannot open {}: {error}", self.name());
            Failure::quiet(libc::ENODEV)
        })?;
        Ok(Arc::clone(&slot.insert(opened).nic))
    }

    /// Says goodbye to peers, and finishes the dump file. The kernel would stop the card anyway.
    pub(crate) fn close(&self) {
        // A thread that is still opening it must not hold up the exit.
        if let Ok(mut slot) = self.opened.try_lock() {
            close(&mut slot);
        }
    }

    fn open_first_free(&self) -> bnxt_fabric::Result<Opened> {
        let mut problems = Vec::new();
        for candidate in &self.environment.devices[self.index] {
            match self.open(candidate) {
                Ok(opened) => return Ok(opened),
                Err(error) => problems.push(error.message),
            }
        }
        Err(bnxt_fabric::Error::new(
            ErrorKind::Host,
            problems.join("; and "),
        ))
    }

    fn open(&self, candidate: &Candidate) -> bnxt_fabric::Result<Opened> {
        let Candidate { mut device, ip } = candidate.clone();
        default_wire::plug_in(&mut device)?;
        let seat = ip.is_none().then(DefaultWire::join).transpose()?;
        let ip = ip
            .or(seat.as_ref().map(DefaultWire::address))
            .expect("one of them is there");
        let settings = Settings {
            regions: MEMORY_REGIONS,
            ..self.environment.settings(self.index, device, ip)
        };
        Opened::start(adapter(settings)?, seat)
    }
}

/// Software NICs on separate wires may have one address, and so want one control socket.
fn adapter(settings: Settings) -> bnxt_fabric::Result<Adapter> {
    let is_named_after_address = settings.device.is_simulated()
        && matches!(
            settings.control_socket,
            Some(ControlSocket::NamedAfterDevice)
        );
    Adapter::new(settings.clone()).or_else(|error| {
        let name = format!("sim-{}-{}", settings.ip.addr(), process::id());
        match bnxt_diag::control::default_path(&name) {
            Ok(path) if is_named_after_address => Adapter::new(Settings {
                control_socket: Some(ControlSocket::At(path)),
                ..settings
            }),
            _ => Err(error),
        }
    })
}

/// Threads that `start` makes take none of the program's signals.
fn without_signals<T>(start: impl FnOnce() -> T) -> T {
    let old = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK);
    let started = start();
    let _ = old.and_then(|old| old.thread_set_mask());
    started
}

/// Opening resets the card, and programs such as perftest give up on a port that is still down.
fn await_link(control: &ControlHandle) -> bnxt_fabric::Result<()> {
    let clock = &control.backend.clock;
    let deadline = clock.now() + LINK_TRAINING;
    while !control.with_services(|services| services.device.link().up)? {
        control.check_usable()?;
        if clock.now() >= deadline {
            tracing::warn!("the Ethernet link is down; check the cable and the switch port");
            break;
        }
        clock.sleep(LINK_CHECK_PERIOD);
    }
    Ok(())
}

impl Opened {
    fn start(mut adapter: Adapter, seat: Option<DefaultWire>) -> bnxt_fabric::Result<Self> {
        let mut session = adapter.open()?;
        let control = session.handle().clone();
        let nic = control.with_services(|Services { device, .. }| Nic {
            ip: adapter.settings().ip,
            gateway: adapter.settings().gateway,
            seat,
            info: device.info().clone(),
            limits: *device.limits(),
            page: Mutex::new(device.alloc_doorbell_page()),
            forks: FORKS.load(Ordering::Relaxed),
            control: control.clone(),
        })?;
        session.attach(Agent::default());
        session.attach(crate::cm::Agent::default());
        session.start()?;
        await_link(&control)?;
        Ok(Self {
            nic: Arc::new(nic),
            session,
            adapter,
        })
    }
}

/// An open device, which all of its contexts share.
pub(crate) struct Nic {
    pub control: ControlHandle,
    pub ip: IpNet,
    pub gateway: Option<IpAddr>,
    /// Its hold on an address of the default wire, if it was given none.
    pub seat: Option<DefaultWire>,
    pub info: Info,
    pub limits: Limits,
    page: Mutex<DoorbellPage>,
    forks: u32,
}

impl Nic {
    /// The page through which all of its queues are rung.
    pub(crate) fn page(&self) -> DoorbellPage {
        lock(&self.page).clone()
    }

    /// Whether this process is a child of the one that opened it.
    pub(crate) fn is_inherited(&self) -> bool {
        self.forks != FORKS.load(Ordering::Relaxed)
    }

    /// Fails in a child, where the control thread is missing and the card is the parent's.
    pub(crate) fn check_owned(&self) -> Result<()> {
        ensure!(
            !self.is_inherited(),
            EPERM,
            "the device was opened before a fork; open it in the process that uses it"
        );
        Ok(())
    }

    /// Runs `call` with the control thread held off.
    pub(crate) fn with<T>(
        &self,
        call: impl FnOnce(&mut Agent, &mut Services) -> Result<T>,
    ) -> Result<T> {
        self.check_owned()?;
        self.control.with_client(call)?
    }

    /// As [`with`](Self::with), for a call that destroys something. It is not made, and gives none,
    /// in a child or once the exit has closed the device.
    pub(crate) fn destroy<T>(
        &self,
        call: impl FnOnce(&mut Agent, &mut Services) -> Result<T>,
    ) -> Result<Option<T>> {
        let outcome = (!self.is_inherited()).then(|| self.control.with_client(call).ok());
        outcome.flatten().transpose()
    }
}

/// `text` as a C array, cut to leave room for its NUL.
pub(crate) fn c_text<const N: usize>(text: &str) -> [c_char; N] {
    let mut array = [0; N];
    for (place, byte) in array[..N - 1].iter_mut().zip(text.bytes()) {
        *place = byte as c_char;
    }
    array
}
