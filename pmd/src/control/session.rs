//! One opening of a device: the control thread, and the handles through which cores reach it.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use bnxt_diag::{Counter, Hub, State};
use bnxt_vfio::PciFunction;

use super::Control;
use crate::backend::Backend;
use crate::event::Events;
use crate::{Error, ErrorKind, Event, NicBuilder, Port, Result, Stopper, affinity};

/// Cores cannot wake the control thread, as that takes a system call, so it looks this often.
const IDLE_PAUSE: Duration = Duration::from_millis(1);
/// Even when busy it lets go for this long, so that set-up calls get the lock.
const BUSY_PAUSE: Duration = Duration::from_micros(20);
/// How long peers get to confirm that their connections are closed.
const GOODBYE_LIMIT: Duration = Duration::from_secs(2);

/// What outlives a session.
#[derive(Clone)]
pub(crate) struct Owner {
    pub hub: Arc<Hub>,
    pub events: Events,
    pub stopper: Stopper,
    pub cache: Option<crate::cache::CoreMonitor>,
}

/// What cores may look at on every poll, and the control thread may change.
pub(crate) struct Condition {
    pub owner: Owner,
    /// Why the device can no longer be used.
    ended: OnceLock<Error>,
    halted: AtomicBool,
    unstarted_cores: AtomicUsize,
    /// Each port or core holds a clone, as its doorbells keep the device's registers mapped.
    pub presence: Arc<()>,
}

impl Condition {
    pub(crate) fn all_cores_started(&self) -> bool {
        self.unstarted_cores.load(Ordering::Relaxed) == 0
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.ended.get().is_some()
    }

    /// Tells the cores, the owner and the operator, unless they have been told.
    pub(crate) fn lose_device(&self, reason: String) {
        let error = Error::new(ErrorKind::DeviceLost, reason.clone());
        if self.has_ended() {
            return;
        }
        tracing::error!("{reason}");
        self.owner
            .hub
            .control_probe()
            .add(Counter::DeviceFailures, 1);
        self.owner.hub.update_status(|status| {
            status.state = State::Failed;
            status.reason = Some(reason);
        });
        self.owner.events.push(Event::DeviceLost {
            error: error.clone(),
        });
        self.ended.get_or_init(|| error);
    }
}

struct Shared {
    condition: Arc<Condition>,
    /// None once closed.
    control: Mutex<Option<Control>>,
    closing: AtomicBool,
}

impl Shared {
    fn control(&self) -> MutexGuard<'_, Option<Control>> {
        // Teardown must still run after a panic, to stop DMA.
        self.control.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn step(&self) -> bool {
        self.control().as_mut().is_some_and(Control::step)
    }

    fn run_until_closing(&self) {
        let run = || {
            while !self.closing.load(Ordering::Relaxed) {
                thread::sleep(if self.step() { BUSY_PAUSE } else { IDLE_PAUSE });
            }
        };
        if std::panic::catch_unwind(std::panic::AssertUnwindSafe(run)).is_err() {
            let reason = "the control thread panicked. Reopen the device, and report this as a bug";
            self.condition.lose_device(reason.into());
        }
    }
}

fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the device has been closed")
}

/// A core's way to the control side.
#[derive(Clone)]
pub(crate) struct ControlHandle {
    pub backend: Backend,
    condition: Arc<Condition>,
    shared: Arc<Shared>,
}

impl ControlHandle {
    pub(crate) fn hub(&self) -> &Arc<Hub> {
        &self.condition.owner.hub
    }

    #[inline]
    pub(crate) fn is_running(&self) -> bool {
        !self.condition.halted.load(Ordering::Relaxed) && !self.condition.owner.stopper.is_stopped()
    }

    /// Why the device can no longer be used.
    #[inline(always)]
    pub(crate) fn end(&self) -> Option<&Error> {
        self.condition
            .ended
            .get()
            .inspect(|_| std::hint::cold_path())
    }

    #[inline]
    pub(crate) fn check_usable(&self) -> Result<()> {
        self.end().cloned().map_or(Ok(()), Err)
    }

    /// Runs `call` with the control thread held off. It may block for seconds: never in `poll`.
    ///
    /// Fails only once the device is closed, when all its DMA has stopped.
    pub(crate) fn with_control<T>(&self, call: impl FnOnce(&mut Control) -> T) -> Result<T> {
        let mut control = self.shared.control();
        let control = control.as_mut().ok_or_else(closed)?;
        control.services.now = self.backend.clock.now();
        Ok(call(control))
    }

    pub(crate) fn core_started(&self) {
        self.condition
            .unstarted_cores
            .fetch_sub(1, Ordering::Relaxed);
    }

    pub(crate) fn halt_on_drop(&self) -> HaltOnDrop {
        HaltOnDrop(Some(Arc::clone(&self.condition)))
    }
}

/// Ends `running` for all of a session's cores, unless it is cancelled.
pub(crate) struct HaltOnDrop(Option<Arc<Condition>>);

impl HaltOnDrop {
    pub(crate) fn cancel(mut self) {
        self.0 = None;
    }
}

impl Drop for HaltOnDrop {
    fn drop(&mut self) {
        if let Some(condition) = &self.0 {
            condition.halted.store(true, Ordering::Relaxed);
        }
    }
}

/// The NIC's hold on an open device.
pub(crate) struct Session {
    handle: ControlHandle,
    /// None on virtual time, where the test steps.
    thread: Option<JoinHandle<()>>,
}

impl Session {
    pub(crate) fn start(
        function: Box<dyn PciFunction>,
        mtu: u16,
        settings: &NicBuilder,
        backend: &Backend,
        owner: &Owner,
    ) -> Result<(Self, Vec<Port>)> {
        let condition = Arc::new(Condition {
            owner: owner.clone(),
            ended: OnceLock::new(),
            halted: AtomicBool::new(false),
            unstarted_cores: AtomicUsize::new(settings.core_count()),
            presence: Arc::default(),
        });
        let shared = Arc::new(Shared {
            condition: Arc::clone(&condition),
            control: Mutex::new(None),
            closing: AtomicBool::new(false),
        });
        let handle = ControlHandle {
            backend: backend.clone(),
            condition: Arc::clone(&condition),
            shared,
        };
        let (control, ports) = Control::open(function, mtu, settings, condition, &handle)?;
        *handle.shared.control() = Some(control);

        let (shared, cpus) = (Arc::clone(&handle.shared), settings.cpus.clone());
        let spawn = || {
            thread::Builder::new()
                .name("pmd-control".into())
                .spawn(move || {
                    affinity::avoid(&cpus);
                    shared.run_until_closing();
                })
        };
        let thread = (!backend.clock.is_virtual())
            .then(spawn)
            .transpose()
            .map_err(|reason| {
                Error::host(format!(
                    "starting the control thread: {reason}. Raise `ulimit -u`"
                ))
            })?;
        Ok((Self { handle, thread }, ports))
    }

    /// One turn of the control thread, for a test on virtual time.
    pub(crate) fn step(&self) -> bool {
        self.handle.shared.step()
    }

    pub(crate) fn dma_bytes(&self) -> usize {
        self.handle
            .with_control(|control| control.services.device.dma().mapped())
            .unwrap_or(0)
    }

    pub(crate) fn has_cores(&self) -> bool {
        Arc::strong_count(&self.handle.condition.presence) > 1
    }

    pub(crate) fn close(self) -> Result<()> {
        let ControlHandle {
            backend,
            condition,
            shared,
        } = self.handle;
        condition.halted.store(true, Ordering::Relaxed);
        shared.closing.store(true, Ordering::Relaxed);
        // A panic there has been caught and reported.
        let _ = self.thread.map(JoinHandle::join);

        let mut slot = shared.control();
        let Some(mut control) = slot.take() else {
            return Ok(());
        };
        let deadline = backend.clock.now() + GOODBYE_LIMIT;
        control.begin_close();
        while !condition.has_ended()
            && !control.has_said_goodbye()
            && backend.clock.now() < deadline
        {
            control.step();
            backend.clock.sleep(IDLE_PAUSE);
        }
        condition.ended.get_or_init(closed);
        // Still under the lock: whoever is told that the device is closed relies on DMA being off.
        control.close()
    }
}
