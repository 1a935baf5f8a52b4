//! The source that reads the CPU's registers through `/dev/cpu/N/msr`.

mod claim;
mod counter;
mod cpuid;

use std::io;
use std::sync::{Arc, Mutex};

use crate::helper::Helpers;
use crate::machine::{Machine, text};
use crate::source::{Attached, Backend, Event, Probe};
use crate::topology::Topology;
use crate::{DomainError, Error, Source, Target, format_cpu_list};
use claim::{Claim, ClaimedCpu};
use counter::{Hardware, RmidProbe};
pub(crate) use cpuid::Capabilities;

/// Whatever has not been given another.
const DEFAULT_RMID: u32 = 0;
pub(crate) const RMID_SNC_CONFIG: u32 = 0xca0;
const SNC_LEGACY_MODE: u64 = 1;

pub(crate) struct MsrBackend {
    hardware: Arc<Hardware>,
    topology: Topology,
    resctrl_mounted: bool,
}

impl MsrBackend {
    pub fn open(
        machine: &Arc<dyn Machine>,
        topology: &Topology,
        polling: &[usize],
        resctrl_mounted: bool,
    ) -> Result<Self, Error> {
        let capabilities = Capabilities::detect(&**machine)?;
        check_writes_allowed(&**machine)?;
        let (&id, cache) = topology.caches.first_key_value().ok_or(Error::Unsupported(
            "/sys/devices/system/cpu lists no L3 cache or package",
        ))?;
        let cpu = topology.helper_cpus(id, polling)[0];
        let registers = machine.registers(cpu).map_err(|reason| {
            let remedy = match reason.kind() {
                io::ErrorKind::NotFound => "; run `modprobe msr`, or mount resctrl",
                _ => "; run as root with CAP_SYS_RAWIO, or mount resctrl",
            };
            Error::Io {
                step: "opening",
                path: machine.msr_device(cpu),
                reason,
                remedy,
            }
        })?;

        // CPUs that cluster without dividing their RMIDs lack the register.
        let clustered = capabilities.intel && cache.nodes.len() > 1;
        let nodes = match clustered.then(|| registers.read(RMID_SNC_CONFIG)) {
            Some(Ok(config)) if config & SNC_LEGACY_MODE != 0 => return Err(Error::LegacySnc),
            Some(Ok(_)) => cache.nodes.len() as u32,
            Some(Err(_)) | None => 1,
        };
        let cpus = topology.caches.values().flat_map(|cache| &cache.cpus);
        let selections = cpus.map(|&cpu| (cpu, Mutex::new(()))).collect();
        let hardware = Hardware {
            machine: Arc::clone(machine),
            capabilities,
            nodes,
            selections,
        };
        Ok(Self {
            hardware: Arc::new(hardware),
            topology: topology.clone(),
            resctrl_mounted,
        })
    }

    fn probe(&self, rmid: u32, unchecked: Vec<u32>) -> Arc<dyn Probe> {
        Arc::new(RmidProbe {
            hardware: Arc::clone(&self.hardware),
            rmid,
            unchecked,
        })
    }

    fn attach_cpus(&self, cpus: &[usize], helpers: &Helpers) -> Result<Attached, Error> {
        let machine = &self.hardware.machine;
        let mut cpus = cpus.to_vec();
        cpus.sort_unstable();
        cpus.dedup();
        let home = |&cpu| self.topology.cache_of(cpu).ok_or(Error::NoSuchCpu(cpu));
        let homes = cpus.iter().map(home).collect::<Result<Vec<_>, _>>()?;
        ClaimedCpu::reclaim_leftovers(machine);

        let (rmid, claim, unchecked) = self.allocate(&homes, helpers)?;
        let take = |&cpu| ClaimedCpu::take(machine, cpu);
        let cpus = cpus.iter().map(take).collect::<Result<Vec<_>, _>>()?;
        cpus.iter().try_for_each(|cpu| cpu.tag(rmid))?;
        // In this order, so that the RMID is free only once no CPU uses it.
        Ok(Attached {
            probe: self.probe(rmid, unchecked),
            undo: Some(Box::new((cpus, claim))),
        })
    }

    /// The lowest RMID that is free and clean, and the domains that could not say. Those in `homes`
    /// must say.
    fn allocate(&self, homes: &[u32], helpers: &Helpers) -> Result<(u32, Claim, Vec<u32>), Error> {
        let usable = self
            .hardware
            .rmids()
            .min(self.hardware.capabilities.sound_rmids);
        let mut failure = Error::NoFreeRmid(usable);
        'rmids: for rmid in DEFAULT_RMID + 1..usable {
            let Some(claim) = Claim::rmid(&*self.hardware.machine, rmid)? else {
                continue;
            };
            let mut unchecked = Vec::new();
            for (domain, count) in helpers.read(&self.probe(rmid, Vec::new()), Event::Occupancy) {
                match count.and_then(|count| count.bytes()) {
                    Ok(bytes) if bytes > self.dirty_threshold(domain) => {
                        failure = Error::OnlyDirtyRmids;
                        continue 'rmids;
                    }
                    // An RMID that has never been used may have no data.
                    Ok(_) | Err(DomainError::Unavailable) => {}
                    Err(reason) if homes.contains(&domain) => {
                        return Err(Error::Unchecked { domain, reason });
                    }
                    Err(_) => unchecked.push(domain),
                }
            }
            return Ok((rmid, claim, unchecked));
        }
        Err(failure)
    }

    /// An even share of the cache, as in Linux.
    fn dirty_threshold(&self, domain: u32) -> u64 {
        let bytes = self
            .topology
            .caches
            .get(&domain)
            .map_or(0, |cache| cache.bytes);
        bytes / u64::from(self.hardware.rmids())
    }
}

impl Backend for MsrBackend {
    fn source(&self) -> Source {
        Source::Msr
    }

    fn domains(&self) -> Vec<u32> {
        self.topology.caches.keys().copied().collect()
    }

    fn counts(&self, event: Event) -> bool {
        self.hardware.capabilities.counts(event)
    }

    fn warnings(&self, polling: &[usize]) -> Vec<String> {
        let caches = self.topology.caches.iter();
        let crowded =
            caches.filter(|(_, cache)| cache.cpus.iter().all(|cpu| polling.contains(cpu)));
        let crowded = crowded.map(|(id, cache)| {
            format!(
                "every CPU of L3 domain {id} ({}) polls, so its helper interrupts one; leave one \
                 of them free",
                format_cpu_list(&cache.cpus)
            )
        });
        let racing = self.resctrl_mounted.then(|| {
            "resctrl is mounted, so the kernel may change the event selection during a raw read; \
             prefer the resctrl source"
                .to_owned()
        });
        crowded.chain(racing).collect()
    }

    fn attach(&self, target: &Target, helpers: &Helpers) -> Result<Attached, Error> {
        match target {
            Target::Group(name) if name == "/" => Ok(Attached {
                probe: self.probe(DEFAULT_RMID, Vec::new()),
                undo: None,
            }),
            Target::Group(_) => Err(Error::NeedsResctrl("read a named group")),
            Target::Process(_) | Target::Thread(_) => {
                Err(Error::NeedsResctrl("follow a thread, as it tags CPUs"))
            }
            Target::Cpus(_) if self.resctrl_mounted => Err(Error::NeedsResctrl(
                "tag CPUs while resctrl is mounted and rewrites the tags",
            )),
            Target::Cpus(cpus) => self.attach_cpus(cpus, helpers),
        }
    }
}

/// Finds out without trying, since a write taints the kernel.
fn check_writes_allowed(machine: &dyn Machine) -> Result<(), Error> {
    let lockdown = text(&machine.path("/sys/kernel/security/lockdown"));
    if !lockdown.is_empty() && !lockdown.contains("[none]") {
        Err(Error::WritesRefused("it is in lockdown"))
    } else if text(&machine.path("/sys/module/msr/parameters/allow_writes")) == "off" {
        Err(Error::WritesRefused("msr.allow_writes is off"))
    } else {
        Ok(())
    }
}
