//! One opening of a device: the control thread, and the handle through which others reach it.

use std::any::type_name;
use std::io;
use std::net::IpAddr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use bnxt_diag::Hub;

use crate::condition::Condition;
use crate::control::Control;
use crate::sleep::Waker;
use crate::{Backend, Client, Error, ErrorKind, Path, PathState, Result, Services, affinity};

/// The length of [`Sleep::Tick`](crate::Sleep::Tick).
const IDLE_PAUSE: Duration = Duration::from_millis(1);
/// A busy control thread lets go for this long, so that set-up calls and spinning cores get on.
const BUSY_PAUSE: Duration = Duration::from_micros(20);
/// How long peers get to confirm that their connections are closed.
const GOODBYE_LIMIT: Duration = Duration::from_secs(2);

struct Shared {
    /// None once closed.
    control: Mutex<Option<Control>>,
    /// How many other threads wait for that lock.
    callers: AtomicUsize,
    closing: AtomicBool,
    waker: Waker,
}

fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the device has been closed")
}

/// Another thread's way to the control side.
#[derive(Clone)]
pub struct ControlHandle {
    /// The clock, and the software NIC if the device is one.
    pub backend: Backend,
    condition: Arc<Condition>,
    shared: Arc<Shared>,
}

impl ControlHandle {
    /// Where counters, dumps and status go.
    pub fn hub(&self) -> &Arc<Hub> {
        &self.condition.hub
    }

    /// Why the device can no longer be used.
    #[inline(always)]
    pub fn end(&self) -> Option<&Error> {
        self.condition.end()
    }

    /// Fails once the device can no longer be used.
    #[inline]
    pub fn check_usable(&self) -> Result<()> {
        self.end().cloned().map_or(Ok(()), Err)
    }

    /// Runs `call` with the control thread held off. It may block for seconds: never in a poll.
    ///
    /// Fails only once the device is closed, when all its DMA has stopped.
    pub fn with_services<T>(&self, call: impl FnOnce(&mut Services) -> T) -> Result<T> {
        self.with_control(|control| Ok(call(&mut control.services)))
    }

    /// As [`with_services`](Self::with_services), and also lends the attached client of type `C`.
    pub fn with_client<C: Client, T>(
        &self,
        call: impl FnOnce(&mut C, &mut Services) -> T,
    ) -> Result<T> {
        self.with_control(|control| {
            let (client, services) = control.client().ok_or_else(|| {
                let message = format!("the device was opened without {}", type_name::<C>());
                Error::new(ErrorKind::InvalidInput, message)
            })?;
            Ok(call(client, services))
        })
    }

    /// The way to `peer`, once its next hop has answered. It waits without the lock, and fails
    /// after a few seconds of silence.
    pub fn wait_path(&self, peer: IpAddr) -> Result<Path> {
        loop {
            self.check_usable()?;
            match self.with_services(|services| services.path(peer))? {
                PathState::Pending => self.backend.clock.sleep(IDLE_PAUSE),
                PathState::Ready(path) => return Ok(path),
                PathState::Failed(error) => return Err(error),
            }
        }
    }

    /// How often [`Services::announce`] has been called.
    pub fn announcements(&self) -> u64 {
        self.condition.announcements()
    }

    /// Counts one of [`Settings::cores`](crate::Settings::cores) as polling.
    pub fn core_started(&self) {
        self.condition.core_started();
        self.wake();
    }

    /// Makes the control thread take a turn that sees all that the caller has done. It is a system
    /// call only if that thread sleeps. The calls that borrow the services do it by themselves.
    pub fn wake(&self) {
        self.shared.waker.wake();
    }

    fn with_control<T>(&self, call: impl FnOnce(&mut Control) -> Result<T>) -> Result<T> {
        self.shared.callers.fetch_add(1, Ordering::Relaxed);
        let mut slot = self.lock();
        self.shared.callers.fetch_sub(1, Ordering::Relaxed);
        let control = slot.as_mut().ok_or_else(closed)?;
        control.services.now = self.backend.clock.now();
        let outcome = call(control);
        drop(slot);
        self.wake();
        outcome
    }

    fn lock(&self) -> MutexGuard<'_, Option<Control>> {
        // Teardown must still run after a panic, to stop DMA.
        let control = self.shared.control.lock();
        control.unwrap_or_else(PoisonError::into_inner)
    }

    fn step(&self) -> bool {
        self.lock().as_mut().is_some_and(Control::step)
    }

    fn take_turns(&self) -> io::Result<()> {
        let Shared {
            callers,
            closing,
            waker,
            ..
        } = &*self.shared;
        let interrupts = self.with_services(|services| services.device.interrupts());
        let interrupts = interrupts.unwrap_or_default();
        let mut deadline = None;
        loop {
            waker.begin_turn();
            let mut slot = self.lock();
            let Some(control) = slot.as_mut().filter(|_| !closing.load(Ordering::Relaxed)) else {
                return Ok(());
            };
            let busy = control.step();
            if !busy {
                deadline = control.prepare_sleep();
            }
            drop(slot);
            let is_awaited = callers.load(Ordering::Relaxed) > 0;
            match (busy, deadline) {
                (false, None) => thread::sleep(IDLE_PAUSE),
                (false, Some(deadline)) => {
                    waker.sleep(&interrupts, |all| self.backend.sleep(all, deadline))?;
                }
                // Nobody else may be stepping a software NIC.
                (true, Some(_)) if !is_awaited => {}
                (true, _) => thread::sleep(BUSY_PAUSE),
            }
        }
    }

    fn run_until_closing(&self) {
        let reason = match catch_unwind(AssertUnwindSafe(|| self.take_turns())) {
            Ok(Ok(())) => return,
            Ok(Err(reason)) => format!("waiting for the device's interrupts: {reason}. Reopen it"),
            Err(_) => {
                "the control thread panicked. Reopen the device, and report this as a bug".into()
            }
        };
        let flush = || {
            if let Some(control) = &mut *self.lock() {
                control.give_up(reason.clone());
            }
        };
        if catch_unwind(AssertUnwindSafe(flush)).is_err() {
            self.condition.lose_device(reason);
        }
    }
}

/// The hold on an open device, from [`Adapter::open`](crate::Adapter::open). Attach its clients,
/// then [`start`](Self::start) it. Dropping it does what [`close`](Self::close) does.
pub struct Session {
    handle: ControlHandle,
    polling_cpus: Vec<usize>,
    /// None on virtual time, where the test steps.
    thread: Option<JoinHandle<()>>,
}

impl Session {
    pub(crate) fn new(services: Services, polling_cpus: Vec<usize>) -> Result<Self> {
        let waker = Waker::new().map_err(|reason| {
            Error::host(format_args!(
                "making an eventfd: {reason}. Raise `ulimit -n`"
            ))
        })?;
        let handle = ControlHandle {
            backend: services.backend.clone(),
            condition: Arc::clone(&services.condition),
            shared: Arc::new(Shared {
                control: Mutex::new(Some(Control::new(services))),
                callers: AtomicUsize::new(0),
                closing: AtomicBool::new(false),
                waker,
            }),
        };
        Ok(Self {
            handle,
            polling_cpus,
            thread: None,
        })
    }

    /// Gives `client` a part in every turn, after those attached before it. There is at most one of
    /// each type.
    pub fn attach(&self, client: impl Client) {
        if let Some(control) = &mut *self.handle.lock() {
            control.attach(client);
        }
    }

    /// Starts the control thread. On virtual time there is none, and [`step`](Self::step) stands in.
    pub fn start(&mut self) -> Result<()> {
        if self.handle.backend.clock.is_virtual() {
            return Ok(());
        }
        let (handle, cpus) = (self.handle.clone(), self.polling_cpus.clone());
        let spawned = thread::Builder::new()
            .name("pmd-control".into())
            .spawn(move || {
                affinity::avoid(&cpus);
                handle.run_until_closing();
            });
        self.thread = Some(spawned.map_err(|reason| {
            Error::host(format_args!(
                "starting the control thread: {reason}. Raise `ulimit -u`"
            ))
        })?);
        Ok(())
    }

    /// The way to its control side.
    pub fn handle(&self) -> &ControlHandle {
        &self.handle
    }

    /// One turn of the control thread. Returns whether there was anything to do.
    pub fn step(&self) -> bool {
        self.handle.step()
    }

    /// Says goodbye to peers, stops all DMA and gives the device back.
    pub fn close(mut self) -> Result<()> {
        self.shut_down()
    }

    fn shut_down(&mut self) -> Result<()> {
        let ControlHandle {
            backend,
            condition,
            shared,
        } = &self.handle;
        shared.closing.store(true, Ordering::Relaxed);
        shared.waker.wake();
        // A panic there has been caught and reported.
        let _ = self.thread.take().map(JoinHandle::join);

        let mut slot = self.handle.lock();
        let Some(mut control) = slot.take() else {
            return Ok(());
        };
        let deadline = backend.clock.now() + GOODBYE_LIMIT;
        control.begin_close();
        while condition.end().is_none()
            && control.services.cm.is_disconnecting()
            && backend.clock.now() < deadline
        {
            control.step();
            backend.clock.sleep(IDLE_PAUSE);
        }
        condition.end_with(closed());
        // Still under the lock: whoever is told that the device is closed relies on DMA being off.
        control.close()
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if let Err(error) = self.shut_down() {
            tracing::warn!("{error}");
        }
    }
}
