//! Choosing a source, making groups and reading them.

use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use crate::helper::Helpers;
use crate::machine::{Machine, ThisMachine};
use crate::resctrl::{self, ResctrlBackend};
use crate::source::{Attached, Backend, Event};
use crate::topology::Topology;
use crate::{Counters, Error, Reading, Source, Target, Traffic};

/// How long a read waits for its domains, unless told otherwise.
pub const DEFAULT_DEADLINE: Duration = Duration::from_millis(100);
/// The longest deadline that is honoured.
const MAX_DEADLINE: Duration = Duration::from_secs(3600);
/// How long dropping a group waits for the kernel. What is left undone, the next group reclaims.
const UNDO_LIMIT: Duration = Duration::from_secs(1);
/// For a caller who did not ask for the registers, and gets them.
const FALLBACK_WARNING: &str = "resctrl is not mounted, so each reading writes an MSR, which \
    taints the kernel; to avoid that, run `mount -t resctrl resctrl /sys/fs/resctrl`";

/// How to open a [`Monitor`].
#[derive(Clone, Debug)]
pub struct Options {
    /// `None` means resctrl where it is mounted, else the registers and a warning.
    pub source: Option<Source>,
    /// Where resctrl is, if not where the kernel says.
    pub resctrl: Option<PathBuf>,
    /// CPUs that the helpers should leave alone.
    pub polling_cpus: Vec<usize>,
    /// How long a read waits for its domains.
    pub deadline: Duration,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            source: None,
            resctrl: None,
            polling_cpus: Vec::new(),
            deadline: DEFAULT_DEADLINE,
        }
    }
}

struct Shared {
    backend: Box<dyn Backend>,
    helpers: Helpers,
    warnings: Vec<String>,
}

/// A source of counts, with a helper thread for each of its domains.
#[derive(Clone)]
pub struct Monitor(Arc<Shared>);

impl Monitor {
    /// Starts the helpers, or says why nothing can be measured. It changes nothing on the machine.
    pub fn open(options: &Options) -> Result<Self, Error> {
        Self::open_on(Arc::new(ThisMachine), options)
    }

    pub(crate) fn open_on(machine: Arc<dyn Machine>, options: &Options) -> Result<Self, Error> {
        let topology = Topology::read(&*machine);
        let polling = &options.polling_cpus;
        let mounted = resctrl::mount_point(&*machine);
        let backend: Box<dyn Backend> = match (
            options.source,
            options.resctrl.as_ref().or(mounted.as_ref()),
        ) {
            #[cfg(not(target_arch = "x86_64"))]
            (Some(Source::Msr), _) => return Err(Error::Unsupported("it is not an x86 CPU")),
            #[cfg(target_arch = "x86_64")]
            (Some(Source::Msr), _) | (None, None) => Box::new(crate::msr::MsrBackend::open(
                &machine,
                &topology,
                polling,
                mounted.is_some(),
            )?),
            (_, root) => Box::new(ResctrlBackend::open(&machine, &topology, root)?),
        };
        let deadline = options.deadline.min(MAX_DEADLINE);
        let helpers = Helpers::start(machine, topology, &backend.domains(), polling, deadline)?;
        let mut warnings = backend.warnings(polling);
        if options.source.is_none() && backend.source() == Source::Msr {
            warnings.push(FALLBACK_WARNING.to_owned());
        }
        Ok(Self(Arc::new(Shared {
            warnings,
            backend,
            helpers,
        })))
    }

    /// The source in use.
    pub fn source(&self) -> Source {
        self.0.backend.source()
    }

    /// The ids of the L3 caches.
    pub fn domains(&self) -> Vec<u32> {
        self.0.backend.domains()
    }

    /// Ways in which reading may disturb the polling CPUs, taint the kernel or go wrong, each with
    /// its remedy.
    pub fn warnings(&self) -> &[String] {
        &self.0.warnings
    }

    /// Starts counting for `target`. Only cache lines that are filled from now on count.
    pub fn watch(&self, target: &Target) -> Result<Group, Error> {
        if matches!(target, Target::Cpus(cpus) if cpus.is_empty()) {
            return Err(Error::NoCpus);
        }
        let attached = self.0.backend.attach(target, &self.0.helpers)?;
        Ok(Group {
            shared: Arc::clone(&self.0),
            attached,
        })
    }
}

/// CPUs or threads that are being counted. Any number of threads may read it at once. Dropping it
/// puts the machine back as it was.
pub struct Group {
    shared: Arc<Shared>,
    attached: Attached,
}

impl Group {
    /// Bytes of L3 that the group holds. Waits for the deadline at most.
    pub fn occupancy(&self) -> Reading {
        let answers = self
            .shared
            .helpers
            .read(&self.attached.probe, Event::Occupancy);
        let bytes = answers
            .into_iter()
            .map(|(id, count)| (id, count.and_then(|count| count.bytes())));
        Reading {
            domains: bytes.collect(),
        }
    }

    /// The group's traffic counters, if the machine has them. Waits for the deadline at most.
    pub fn counters(&self, traffic: Traffic) -> Option<Counters> {
        let event = match traffic {
            Traffic::Total => Event::TotalTraffic,
            Traffic::Local => Event::LocalTraffic,
        };
        let read = || Counters(self.shared.helpers.read(&self.attached.probe, event));
        self.shared.backend.counts(event).then(read)
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        let Some(undo) = self.attached.undo.take() else {
            return;
        };
        // A stuck read holds the kernel's one resctrl lock, which removing a group needs too. If no
        // thread can be had, the closure is dropped here, to the same effect.
        let (done, finished) = mpsc::channel::<()>();
        let _ = thread::Builder::new()
            .name("pmd-l3-undo".into())
            .spawn(move || drop((undo, done)));
        let _ = finished.recv_timeout(UNDO_LIMIT);
    }
}
