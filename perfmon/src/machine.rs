//! The few things that only real hardware and a real kernel can do.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;

/// EAX, EBX, ECX and EDX.
pub(crate) type CpuidLeaf = [u32; 4];

/// One CPU's model-specific registers.
pub(crate) trait Registers {
    fn read(&self, register: u32) -> io::Result<u64>;
    fn write(&self, register: u32, value: u64) -> io::Result<()>;
}

/// The defaults are the real thing. Tests, and only tests, put stand-ins in their place.
pub(crate) trait Machine: Send + Sync {
    /// Where an absolute path under `/sys`, `/proc`, `/dev` or `/run` is.
    fn path(&self, path: &str) -> PathBuf {
        path.into()
    }

    #[cfg(target_arch = "x86_64")]
    fn cpuid(&self, leaf: u32, subleaf: u32) -> CpuidLeaf {
        let leaf = x86::cpuid::cpuid!(leaf, subleaf);
        [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx]
    }

    /// Access from another CPU than `cpu` interrupts that one.
    fn registers(&self, cpu: usize) -> io::Result<Box<dyn Registers + '_>> {
        let file = File::options()
            .read(true)
            .write(true)
            .open(self.msr_device(cpu))?;
        Ok(Box::new(file))
    }

    fn msr_device(&self, cpu: usize) -> PathBuf {
        self.path(&format!("/dev/cpu/{cpu}/msr"))
    }

    /// Pins the calling thread, and says whether that worked.
    fn pin(&self, cpu: usize) -> bool {
        cpu < CpuSet::count() && core_affinity::set_for_current(core_affinity::CoreId { id: cpu })
    }

    /// The calling thread's CPU, if it may run on no other.
    fn pinned_cpu(&self) -> Option<usize> {
        let allowed = sched_getaffinity(Pid::from_raw(0)).ok()?;
        let mut cpus = (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true));
        cpus.next().filter(|_| cpus.next().is_none())
    }

    /// Makes a resctrl group, which the kernel fills with files.
    fn make_group(&self, path: &Path) -> io::Result<()> {
        fs::create_dir(path)
    }

    fn remove_group(&self, path: &Path) -> io::Result<()> {
        fs::remove_dir(path)
    }
}

pub(crate) struct ThisMachine;

impl Machine for ThisMachine {}

/// The MSR device takes eight bytes at a time, at the offset that is the register's number.
impl Registers for File {
    fn read(&self, register: u32) -> io::Result<u64> {
        let mut bytes = [0; 8];
        self.read_exact_at(&mut bytes, register.into())?;
        Ok(u64::from_le_bytes(bytes))
    }

    fn write(&self, register: u32, value: u64) -> io::Result<()> {
        self.write_all_at(&value.to_le_bytes(), register.into())
    }
}

/// The entries of `folder` named `prefix` and a number, in numerical order.
pub(crate) fn numbered_entries(folder: &Path, prefix: &str) -> Vec<(u32, PathBuf)> {
    let numbered = |entry: fs::DirEntry| {
        Some((
            entry
                .file_name()
                .to_str()?
                .strip_prefix(prefix)?
                .parse()
                .ok()?,
            entry.path(),
        ))
    };
    let mut entries: Vec<_> = fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(numbered)
        .collect();
    entries.sort();
    entries
}

/// A small file's text without its line end; empty if it cannot be read.
pub(crate) fn text(path: &Path) -> String {
    fs::read_to_string(path)
        .unwrap_or_default()
        .trim()
        .to_owned()
}
