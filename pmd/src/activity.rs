//! Which cores are at work, so that the control thread ticks for those and otherwise sleeps.
//!
//! A core at work cannot wake the control thread, as that takes a system call.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use bnxt_fabric::{Client, ControlHandle, Services, Sleep};

/// How soon the control thread looks again while cores come and go.
const DOZE: Duration = Duration::from_millis(1);

/// Alone in its cache line, as each core writes its own.
#[derive(Default)]
#[repr(align(64))]
struct Changes(AtomicU64);

struct Shared {
    /// By core: how often it has begun or ceased to work. It is odd while the core works.
    changes: Box<[Changes]>,
    /// Whether the next core to resume must wake the control thread.
    control_sleeps: AtomicBool,
}

/// A core's side. It rests until it is first resumed, and for good once this is dropped.
pub(crate) struct Activity {
    shared: Arc<Shared>,
    core: usize,
}

impl Activity {
    pub(crate) fn resume(&self, control: &ControlHandle) {
        self.set_working(true);
        let sleeps = &self.shared.control_sleeps;
        if sleeps.load(SeqCst) && sleeps.swap(false, SeqCst) {
            control.wake();
        }
    }

    pub(crate) fn rest(&self) {
        self.set_working(false);
    }

    fn set_working(&self, works: bool) {
        let changes = &self.shared.changes[self.core].0;
        let count = changes.load(SeqCst);
        changes.store(count + u64::from(is_working(count) != works), SeqCst);
    }
}

impl Drop for Activity {
    fn drop(&mut self) {
        self.rest();
    }
}

fn is_working(changes: u64) -> bool {
    !changes.is_multiple_of(2)
}

/// The control thread's side.
pub(crate) struct ActivityWatch {
    shared: Arc<Shared>,
    /// The sum of the changes at the last look.
    seen: u64,
}

impl ActivityWatch {
    pub(crate) fn new(cores: usize) -> Self {
        let shared = Shared {
            changes: (0..cores).map(|_| Changes::default()).collect(),
            control_sleeps: AtomicBool::new(false),
        };
        Self {
            shared: Arc::new(shared),
            seen: 0,
        }
    }

    pub(crate) fn of_core(&self, core: usize) -> Activity {
        Activity {
            shared: Arc::clone(&self.shared),
            core,
        }
    }

    /// The sum of the changes, and how many cores work.
    fn look(&self) -> (u64, usize) {
        let counts = self
            .shared
            .changes
            .iter()
            .map(|changes| changes.0.load(SeqCst));
        counts.fold((0, 0), |(sum, working), count| {
            (sum + count, working + usize::from(is_working(count)))
        })
    }
}

impl Client for ActivityWatch {
    fn prepare_sleep(&mut self, services: &mut Services) -> Sleep {
        let (sum, working) = self.look();
        // If nothing has changed for a whole turn, that turn has seen all that the cores asked for.
        let is_steady = std::mem::replace(&mut self.seen, sum) == sum;
        if is_steady && working == self.shared.changes.len() {
            return Sleep::Tick;
        }
        if is_steady && working == 0 {
            self.shared.control_sleeps.store(true, SeqCst);
            if self.look().0 == sum {
                return Sleep::UntilWoken;
            }
        }
        // Unlike a tick, this steps a software NIC for the cores that wait.
        Sleep::Until(services.now + DOZE)
    }
}
