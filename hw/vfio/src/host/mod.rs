//! The host as sysfs and procfs show it: its cards, what stands in their way, and binding them.
//!
//! Opening a card and `pmd-ctl doctor` run the same checks, and so give the same messages.

mod access;
mod atomics;
mod binding;
mod functions;
mod iommu;
mod memory;
mod network;
mod sriov;
mod survey;

use std::fs;
use std::path::{Path, PathBuf};
use std::str::FromStr;

pub use functions::Function;
pub use survey::{Finding, Verdict};

/// The kernel driver that lends a function to a process.
pub const VFIO_DRIVER: &str = "vfio-pci";

/// A machine, or in tests a folder that stands in for its root.
#[derive(Clone, Debug)]
pub struct Host {
    root: PathBuf,
}

impl Host {
    /// The machine that this process runs on.
    pub fn this() -> Self {
        Self::at("/")
    }

    /// The machine whose `sys`, `proc`, `dev` and `run` are in `root`.
    pub fn at(root: impl Into<PathBuf>) -> Self {
        Self { root: root.into() }
    }

    fn path(&self, absolute: &str) -> PathBuf {
        self.root.join(absolute.trim_start_matches('/'))
    }

    fn has(&self, path: &str) -> bool {
        self.path(path).exists()
    }

    /// A file's trimmed text. Files come and go with the kernel's version and configuration, so
    /// one that cannot be read is empty.
    fn read(&self, path: &str) -> String {
        let bytes = fs::read(self.path(path)).unwrap_or_default();
        String::from_utf8_lossy(&bytes).trim().to_owned()
    }

    /// The first word after `label`, on the line of `path` that starts with it.
    fn field(&self, path: &str, label: &str) -> Option<String> {
        let text = self.read(path);
        let rest = text.lines().find_map(|line| line.strip_prefix(label))?;
        rest.split_whitespace().next().map(str::to_owned)
    }

    /// The last component of a symbolic link's target.
    fn link_name(&self, path: &str) -> Option<String> {
        name_of(&fs::read_link(self.path(path)).ok()?)
    }

    /// The names in a folder that parse as `T`, in order.
    fn list<T: FromStr + Ord>(&self, folder: &str) -> Vec<T> {
        let entries = fs::read_dir(self.path(folder)).into_iter().flatten();
        let mut names: Vec<T> = entries
            .filter_map(|entry| name_of(&entry.ok()?.path())?.parse().ok())
            .collect();
        names.sort();
        names
    }
}

fn name_of(path: &Path) -> Option<String> {
    Some(path.file_name()?.to_str()?.to_owned())
}

fn parse_hex(text: &str) -> Option<u64> {
    u64::from_str_radix(text.trim_start_matches("0x"), 16).ok()
}
