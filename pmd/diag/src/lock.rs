//! Private files, and a lock that the kernel releases when its holder dies.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::fcntl::OFlag;

use crate::Error;

/// Read and write for the owner alone.
pub(crate) const OWNER_ONLY_FILE: u32 = 0o600;
/// Read, write and search for the owner alone.
const OWNER_ONLY_DIRECTORY: u32 = 0o700;
/// How often the file may vanish between being opened and being locked.
const ATTEMPTS: usize = 8;

/// `path` with `suffix` after its whole name.
pub(crate) fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

/// Makes `path` and its parents, for the owner alone, unless they exist.
pub(crate) fn create_directory(path: &Path, remedy: &'static str) -> Result<(), Error> {
    let mut builder = fs::DirBuilder::new();
    builder.recursive(true).mode(OWNER_ONLY_DIRECTORY);
    builder
        .create(path)
        .map_err(Error::file("create the directory", path, remedy))
}

/// Options that make a private file and follow no symbolic link.
pub(crate) fn private_file() -> fs::OpenOptions {
    let mut options = File::options();
    options.write(true).create(true).mode(OWNER_ONLY_FILE);
    options.custom_flags(OFlag::O_NOFOLLOW.bits());
    options
}

#[derive(Debug)]
pub(crate) struct Lock {
    path: PathBuf,
    _file: File,
}

impl Lock {
    /// Locks `guarded`, which the user chose with `flag`, through a file beside it.
    pub(crate) fn take(guarded: &Path, flag: &'static str) -> Result<Self, Error> {
        let path = with_suffix(guarded, ".lock");
        let remedy = "choose a place that this user can write to";
        match try_lock(&path).map_err(Error::file("lock", &path, remedy))? {
            Some(file) => Ok(Self { path, _file: file }),
            None => {
                let text = fs::read_to_string(&path).unwrap_or_default();
                let pid = text.trim().parse::<u32>();
                Err(Error::InUse {
                    path: guarded.to_owned(),
                    holder: pid.map_or_else(|_| "starting".into(), |pid| format!("pid {pid}")),
                    flag,
                })
            }
        }
    }
}

fn try_lock(path: &Path) -> io::Result<Option<File>> {
    for _ in 0..ATTEMPTS {
        let mut file = private_file().open(path)?;
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Ok(None),
            Err(TryLockError::Error(error)) => return Err(error),
        }
        // The last holder may have removed the file since it was opened here.
        if file.metadata()?.nlink() > 0 {
            // The pid only improves a message, so a full disk must not fail the lock.
            let _ = (file.set_len(0)).and_then(|()| writeln!(file, "{}", std::process::id()));
            return Ok(Some(file));
        }
    }
    Ok(None)
}

impl Drop for Lock {
    fn drop(&mut self) {
        // A file left behind does no harm.
        let _ = fs::remove_file(&self.path);
    }
}
