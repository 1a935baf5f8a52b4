//! The source that reads the kernel's resctrl file system.

mod groups;

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use nix::errno::Errno;

use crate::helper::Helpers;
use crate::machine::{Machine, numbered_entries, text};
use crate::source::{Answer, Attached, Backend, Count, Event, Probe};
use crate::topology::Topology;
use crate::{DomainError, Error, Source, Target, format_cpu_list};
use groups::{Members, OwnGroup};

const USUAL_ROOT: &str = "/sys/fs/resctrl";
/// More than any 64-bit number and its line end.
const MAX_LINE: u64 = 64;

pub(crate) fn mount_point(machine: &dyn Machine) -> Option<PathBuf> {
    text(&machine.path("/proc/mounts"))
        .lines()
        .find_map(|line| match line.split(' ').collect::<Vec<_>>()[..] {
            [_, path, "resctrl", ..] => Some(machine.path(path)),
            _ => None,
        })
}

fn file_name(event: Event) -> &'static str {
    match event {
        Event::Occupancy => "llc_occupancy",
        Event::TotalTraffic => "mbm_total_bytes",
        Event::LocalTraffic => "mbm_local_bytes",
    }
}

pub(crate) struct ResctrlBackend {
    machine: Arc<dyn Machine>,
    topology: Topology,
    root: PathBuf,
    /// The root group's. Under sub-NUMA clustering each already holds the sum of its nodes.
    domains: Vec<(u32, PathBuf)>,
}

impl ResctrlBackend {
    pub fn open(
        machine: &Arc<dyn Machine>,
        topology: &Topology,
        root: Option<&PathBuf>,
    ) -> Result<Self, Error> {
        let root = root.cloned().unwrap_or_else(|| machine.path(USUAL_ROOT));
        let domains = numbered_entries(&root.join("mon_data"), "mon_L3_");
        if domains.is_empty() && !root.join("info").exists() {
            return Err(Error::NotMounted(root));
        }
        let backend = Self {
            machine: Arc::clone(machine),
            topology: topology.clone(),
            root,
            domains,
        };
        if backend.counts(Event::Occupancy) {
            Ok(backend)
        } else {
            Err(Error::NoOccupancy(backend.root))
        }
    }

    fn probe(&self, group: &Path) -> Arc<dyn Probe> {
        let folder = |(id, path): &(u32, PathBuf)| {
            Some((*id, group.join("mon_data").join(path.file_name()?)))
        };
        Arc::new(FileProbe(self.domains.iter().filter_map(folder).collect()))
    }
}

impl Backend for ResctrlBackend {
    fn source(&self) -> Source {
        Source::Resctrl
    }

    fn domains(&self) -> Vec<u32> {
        self.domains.iter().map(|(id, _)| *id).collect()
    }

    fn counts(&self, event: Event) -> bool {
        self.domains
            .iter()
            .any(|(_, folder)| folder.join(file_name(event)).exists())
    }

    fn warnings(&self, polling: &[usize]) -> Vec<String> {
        // The kernel reads on a CPU of the domain that still has its tick, or failing that on any.
        let tickless = |cpu: &usize| self.topology.nohz_full.contains(cpu);
        let mut exposed = Vec::new();
        for cache in self.topology.caches.values() {
            let any = cache.cpus.iter().all(tickless);
            exposed.extend(
                cache
                    .cpus
                    .iter()
                    .filter(|cpu| polling.contains(cpu) && (any || !tickless(cpu))),
            );
        }
        exposed.sort_unstable();
        let cpus = format_cpu_list(&exposed);
        let warning = format!(
            "the kernel may run resctrl reads on polling CPUs {cpus}; boot with nohz_full={cpus} \
             and leave another CPU in each L3 domain, or unmount resctrl and use the MSR source"
        );
        Vec::from_iter((!exposed.is_empty()).then_some(warning))
    }

    fn attach(&self, target: &Target, _: &Helpers) -> Result<Attached, Error> {
        let members = match target {
            Target::Group(name) => {
                return Ok(Attached {
                    probe: self.probe(&groups::find(&self.root, name)?),
                    undo: None,
                });
            }
            Target::Cpus(cpus) => match cpus
                .iter()
                .find(|&&cpu| self.topology.cache_of(cpu).is_none())
            {
                Some(&cpu) => return Err(Error::NoSuchCpu(cpu)),
                None => Members::Cpus(cpus.clone()),
            },
            Target::Process(pid) => Members::threads(&*self.machine, *pid, |_| true)?,
            Target::Thread(tid) => Members::threads(&*self.machine, *tid, |other| other == *tid)?,
        };
        let group = OwnGroup::create(&self.machine, &self.root, &members)?;
        Ok(Attached {
            probe: self.probe(group.path()),
            undo: Some(Box::new(group)),
        })
    }
}

/// A group's folder for each domain.
struct FileProbe(Vec<(u32, PathBuf)>);

impl Probe for FileProbe {
    fn read(&self, domain: u32, _: Option<usize>, event: Event) -> Answer {
        let (_, folder) = self
            .0
            .iter()
            .find(|(id, _)| *id == domain)
            .ok_or(DomainError::Gone)?;
        let mut line = String::new();
        File::open(folder.join(file_name(event)))
            .and_then(|file| file.take(MAX_LINE).read_to_string(&mut line))
            .map_err(classify)?;
        let bytes = match line.trim() {
            "Error" => Err(DomainError::Error),
            "Unavailable" => Err(DomainError::Unavailable),
            // Newer kernels, for a group that has been given no traffic counter.
            "Unassigned" => Err(DomainError::NoRmid),
            number => number.parse().map_err(|_| DomainError::Unreadable),
        }?;
        Ok(Count {
            units: vec![bytes],
            bytes_per_unit: 1,
            width: None,
            taken: Instant::now(),
        })
    }

    /// Every read takes the kernel's one resctrl lock.
    fn read_directly(&self, _: u32, _: usize, _: Event) -> Option<Answer> {
        None
    }
}

fn classify(error: io::Error) -> DomainError {
    match error.raw_os_error().map(Errno::from_raw) {
        Some(Errno::ENOENT | Errno::ENODEV) => DomainError::Gone,
        Some(Errno::EPERM | Errno::EACCES) => DomainError::Denied,
        _ => DomainError::Unreadable,
    }
}
