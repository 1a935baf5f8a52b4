//! How many hugepages a NUMA node has, against how many are needed.

use std::path::Path;
use std::{fmt, fs};

use crate::Bytes;
use crate::space::{LARGE_HUGEPAGE, SMALL_HUGEPAGE};

/// The hugepages that a device could use, and whether they suffice.
#[derive(Clone, Debug)]
pub struct HugepageSupply {
    node: u32,
    needed: Bytes,
    free: Bytes,
    free_elsewhere: Bytes,
    /// What the node's pool of small hugepages must grow to, if it must.
    wanted: Option<Bytes>,
}

impl HugepageSupply {
    /// Reads the sysfs under `root`. A device with no `node` can use the pages of any.
    pub fn measure(root: &Path, node: Option<u32>, needed: Bytes) -> Self {
        let everywhere = root.join("sys/kernel/mm");
        let of_node = |node| root.join(format!("sys/devices/system/node/node{node}"));
        let near = node.map_or_else(|| everywhere.clone(), of_node);
        let free_in = |folder: &Path| {
            [SMALL_HUGEPAGE, LARGE_HUGEPAGE].map(|page| pool(folder, page, "free_hugepages"))
        };
        let [small, large] = free_in(&near);
        let node = node.unwrap_or(0);
        // A region is made of pages of one size.
        let free = small.max(large);
        let reserved = pool(&of_node(node), SMALL_HUGEPAGE, "nr_hugepages");
        let wanted = || (reserved + needed.0 - small).next_multiple_of(SMALL_HUGEPAGE as u64);
        Self {
            node,
            needed,
            free: Bytes(free),
            free_elsewhere: Bytes(
                free_in(&everywhere)
                    .iter()
                    .sum::<u64>()
                    .saturating_sub(small + large),
            ),
            wanted: (free < needed.0).then(wanted).map(Bytes),
        }
    }

    /// The command that makes up the shortfall, if there is one.
    pub fn command(&self) -> Option<String> {
        let (node, mib) = (self.node, self.wanted?.0 >> 20);
        Some(format!(
            "sudo hugepage-setup.sh --node {node} --setup {mib}M"
        ))
    }

    pub(crate) fn remedy(&self) -> String {
        match self.command() {
            Some(command) => format!("Reserve more: `{command}`"),
            None => "Another process may have claimed them, or a cgroup may limit them".to_owned(),
        }
    }
}

/// The bytes that one counter of a pool stands for.
fn pool(folder: &Path, page: usize, counter: &str) -> u64 {
    let path = folder.join(format!("hugepages/hugepages-{}kB/{counter}", page >> 10));
    let pages = fs::read_to_string(path).unwrap_or_default();
    pages.trim().parse().unwrap_or(0) * page as u64
}

impl fmt::Display for HugepageSupply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "NUMA node {} has {} of hugepages free",
            self.node, self.free
        )?;
        if self.wanted.is_some() {
            let shortfall = Bytes(self.needed.0 - self.free.0);
            write!(f, ", {shortfall} short of the {} needed", self.needed)?;
            if self.free_elsewhere.0 > 0 {
                write!(
                    f,
                    "; {} is free on other nodes than the card's",
                    self.free_elsewhere
                )?;
            }
        }
        Ok(())
    }
}
