//! Which CPUs share each L3 cache, from sysfs.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use crate::machine::{Machine, numbered_entries, text};
use crate::parse_cpu_list;

const CPUS: &str = "/sys/devices/system/cpu";

#[derive(Clone, Debug, Default)]
pub(crate) struct Cache {
    pub cpus: Vec<usize>,
    /// Zero if the kernel does not say.
    pub bytes: u64,
    /// More than one under sub-NUMA clustering.
    pub nodes: BTreeSet<u32>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Topology {
    /// By cache id, which is also the number in resctrl's `mon_L3_NN`.
    pub caches: BTreeMap<u32, Cache>,
    pub nohz_full: Vec<usize>,
}

impl Topology {
    /// Online CPUs only. Where the kernel lists no L3, the package stands for it.
    pub fn read(machine: &dyn Machine) -> Self {
        let root = machine.path(CPUS);
        let list = |name| parse_cpu_list(&text(&root.join(name))).unwrap_or_default();
        let mut caches = BTreeMap::<u32, Cache>::new();
        for cpu in list("online") {
            let folder = root.join(format!("cpu{cpu}"));
            let package = || {
                Some((
                    text(&folder.join("topology/physical_package_id"))
                        .parse()
                        .ok()?,
                    0,
                ))
            };
            let Some((id, bytes)) = level_3(&folder).or_else(package) else {
                continue;
            };
            let cache = caches.entry(id).or_default();
            cache.cpus.push(cpu);
            cache.bytes = bytes;
            cache.nodes.extend(
                numbered_entries(&folder, "node")
                    .into_iter()
                    .map(|(node, _)| node),
            );
        }
        Self {
            caches,
            nohz_full: list("nohz_full"),
        }
    }

    pub fn cache_of(&self, cpu: usize) -> Option<u32> {
        self.caches
            .iter()
            .find(|(_, cache)| cache.cpus.contains(&cpu))
            .map(|(id, _)| *id)
    }

    /// Where the helper of cache `id` may run, best first: polling CPUs only if there is no other,
    /// and tickless ones, which are set aside for somebody's loop, last.
    pub fn helper_cpus(&self, id: u32, polling: &[usize]) -> Vec<usize> {
        let mut cpus = self
            .caches
            .get(&id)
            .map(|cache| cache.cpus.clone())
            .unwrap_or_default();
        if cpus.iter().any(|cpu| !polling.contains(cpu)) {
            cpus.retain(|cpu| !polling.contains(cpu));
        }
        cpus.sort_by_key(|cpu| self.nohz_full.contains(cpu));
        cpus
    }
}

/// The id and size of a CPU's L3.
fn level_3(cpu: &Path) -> Option<(u32, u64)> {
    let (_, cache) = numbered_entries(&cpu.join("cache"), "index")
        .into_iter()
        .find(|(_, cache)| text(&cache.join("level")) == "3")?;
    let kibibytes: u64 = text(&cache.join("size"))
        .trim_end_matches('K')
        .parse()
        .unwrap_or(0);
    Some((
        text(&cache.join("id")).parse().ok()?,
        kibibytes.saturating_mul(1024),
    ))
}
