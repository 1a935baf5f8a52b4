//! Taking RMIDs and tagging CPUs, so that no two monitors share one and a killed one leaves no harm.
//!
//! Each is a locked file. A CPU's file holds the RMID to go back to for as long as the CPU is
//! tagged, so a file that is not empty and not locked is a leftover.

use std::fs::{DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::PathBuf;
use std::sync::Arc;

use x86::msr::IA32_PQR_ASSOC;

use crate::Error;
use crate::machine::{Machine, numbered_entries, text};

const FOLDER: &str = "/run/bnxt-pmd-rmid";
const CPU_PREFIX: &str = "cpu-";
/// The other half is the class of service, which is somebody else's to set.
const RMID_BITS: u64 = 0xffff_ffff;

/// A claim that ends when this is dropped, or with the process.
pub(super) struct Claim {
    file: File,
    path: PathBuf,
}

impl Claim {
    /// `None` if the RMID is taken.
    pub fn rmid(machine: &dyn Machine, rmid: u32) -> Result<Option<Self>, Error> {
        Self::take(machine, &format!("rmid-{rmid}"))
    }

    fn take(machine: &dyn Machine, name: &str) -> Result<Option<Self>, Error> {
        let folder = machine.path(FOLDER);
        let made = DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&folder);
        made.map_err(Error::io("making", &folder))?;
        let path = folder.join(name);
        let file = File::options()
            .write(true)
            .create(true)
            .truncate(false)
            .open(&path);
        let file = file.map_err(Error::io("opening", &path))?;
        match file.try_lock() {
            Ok(()) => Ok(Some(Self { file, path })),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(Error::io("locking", &path)(error)),
        }
    }
}

/// A CPU that is ours to tag. Dropping it restores the RMID that the CPU had.
pub(super) struct ClaimedCpu {
    machine: Arc<dyn Machine>,
    cpu: usize,
    claim: Claim,
}

impl ClaimedCpu {
    pub fn take(machine: &Arc<dyn Machine>, cpu: usize) -> Result<Self, Error> {
        let claim = Claim::take(&**machine, &format!("{CPU_PREFIX}{cpu}"))?;
        Ok(Self {
            machine: Arc::clone(machine),
            cpu,
            claim: claim.ok_or(Error::CpuTaken(cpu))?,
        })
    }

    /// Restores the CPUs that a killed monitor left tagged.
    pub fn reclaim_leftovers(machine: &Arc<dyn Machine>) {
        for (cpu, _) in numbered_entries(&machine.path(FOLDER), CPU_PREFIX) {
            drop(Self::take(machine, cpu as usize));
        }
    }

    pub fn tag(&self, rmid: u32) -> Result<(), Error> {
        let note_original = |original: u64| match self.original() {
            Some(_) => Ok(()),
            None => self
                .claim
                .file
                .write_all_at(original.to_string().as_bytes(), 0),
        };
        let device = self.machine.msr_device(self.cpu);
        self.set_rmid(rmid, note_original)
            .map_err(Error::io("setting an RMID through", &device))
    }

    fn original(&self) -> Option<u32> {
        text(&self.claim.path).parse().ok()
    }

    fn set_rmid(&self, rmid: u32, first: impl FnOnce(u64) -> io::Result<()>) -> io::Result<()> {
        let registers = self.machine.registers(self.cpu)?;
        let association = registers.read(IA32_PQR_ASSOC)?;
        first(association & RMID_BITS)?;
        registers.write(IA32_PQR_ASSOC, association & !RMID_BITS | u64::from(rmid))
    }
}

impl Drop for ClaimedCpu {
    fn drop(&mut self) {
        // After a failure the note stays, and the next monitor tries again.
        if self
            .original()
            .is_some_and(|original| self.set_rmid(original, |_| Ok(())).is_ok())
        {
            let _ = self.claim.file.set_len(0);
        }
    }
}
