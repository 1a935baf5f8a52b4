//! Why there is no monitor, no group, or no figure from one domain.

use std::io;
use std::path::{Path, PathBuf};

/// Why a monitor or a group cannot be set up.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum Error {
    #[error(
        "this CPU offers no L3 cache monitoring (Intel RDT or AMD PQoS): {0}. It takes a server \
         CPU, and most hypervisors hide the feature from their guests"
    )]
    Unsupported(&'static str),
    #[error(
        "resctrl is not mounted at {0}; run `mount -t resctrl resctrl /sys/fs/resctrl` on a \
         machine with Intel RDT or AMD PQoS"
    )]
    NotMounted(PathBuf),
    #[error(
        "resctrl at {0} has no mon_data/mon_L3_*/llc_occupancy: the CPU does not monitor L3 \
         occupancy, or the kernel's `rdt=` option has turned that off"
    )]
    NoOccupancy(PathBuf),
    #[error("the kernel refuses MSR writes, which each reading needs: {0}. Mount resctrl instead")]
    WritesRefused(&'static str),
    #[error(
        "sub-NUMA clustering is on, and the kernel has left the counters in the mode that ignores \
         it; use Linux 6.11 or later, or turn clustering off in the firmware"
    )]
    LegacySnc,
    #[error("all {0} RMIDs are in use; end another monitor or remove a monitoring group")]
    NoFreeRmid(u32),
    #[error("every free RMID still tags cache lines of its last user; try again in a few seconds")]
    OnlyDirtyRmids,
    #[error("no RMID can be checked in L3 domain {domain}: {reason}")]
    Unchecked { domain: u32, reason: DomainError },
    #[error("CPU {0} is offline or absent; /sys/devices/system/cpu/online lists the others")]
    NoSuchCpu(usize),
    #[error("there is no process or thread {0}")]
    NoSuchProcess(u32),
    #[error("resctrl has no group `{0}`; give `/`, NAME or CONTROL_GROUP/NAME")]
    NoSuchGroup(String),
    #[error("the list of CPUs is empty; name at least one")]
    NoCpus,
    #[error("CPU {0} is already being monitored; end that monitor, or see `pmd-ctl stats`")]
    CpuTaken(usize),
    #[error("{member} is already in monitoring group `{group}`; read that group instead")]
    AlreadyGrouped { member: String, group: String },
    #[error("these belong to different resctrl control groups; monitor each part by itself")]
    MixedControlGroups,
    #[error("the MSR source cannot {0}; use the resctrl source")]
    NeedsResctrl(&'static str),
    #[error("{step} {path}: {reason}{remedy}")]
    Io {
        step: &'static str,
        path: PathBuf,
        reason: io::Error,
        remedy: &'static str,
    },
    #[error("starting a thread for cache monitoring: {0}; raise the limit on processes")]
    Thread(io::Error),
}

impl Error {
    /// For `map_err`.
    pub(crate) fn io(step: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |reason| {
            let remedy = match reason.kind() {
                io::ErrorKind::PermissionDenied => "; run as root",
                io::ErrorKind::ReadOnlyFilesystem => "; make that path writable for this process",
                _ => "",
            };
            Self::Io {
                step,
                path: path.to_owned(),
                reason,
                remedy,
            }
        }
    }
}

macro_rules! domain_errors {
    ($($variant:ident = $name:literal: $text:literal,)*) => {
        /// Why one domain gave no figure.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
        pub enum DomainError {
            $(#[doc = $text] #[error($text)] $variant,)*
        }

        impl DomainError {
            /// A name for scripts, which never changes.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

domain_errors! {
    Error = "error": "the CPU reports an error for this RMID or event",
    Unavailable = "unavailable": "the CPU has no data for this RMID at present",
    TimedOut = "timed_out": "no answer came before the deadline",
    Busy = "busy": "the helper is still busy with an expired read",
    NoRmid = "no_rmid": "the group has no valid RMID in this domain",
    SelectionChanged = "selection_changed": "the event selection did not hold; something else reads these counters",
    CpuOffline = "cpu_offline": "no CPU of this domain is online and open to this process",
    Denied = "denied": "the kernel refuses access",
    Gone = "gone": "the group or domain is gone, or resctrl was unmounted",
    Unreadable = "unreadable": "the counter cannot be read, or does not hold a number",
    HelperDied = "helper_died": "the helper thread has ended",
    Discontinuous = "discontinuous": "the counter was reset, or may have wrapped more than once",
}
