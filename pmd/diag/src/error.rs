//! What can go wrong, each with its remedy.

use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

/// A failure to serve, reach or store diagnostics.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages explain the variants")]
pub enum Error {
    #[error("cannot {step} {}: {reason}; {remedy}", path.display())]
    File {
        step: &'static str,
        path: PathBuf,
        reason: io::Error,
        remedy: &'static str,
    },
    #[error("another instance ({holder}) is using {}; stop it, or choose another {flag}", path.display())]
    InUse {
        path: PathBuf,
        holder: String,
        flag: &'static str,
    },
    #[error("{} exists and is not a stale control socket; remove it, or choose another --control", .0.display())]
    Occupied(PathBuf),
    #[error("{} is not a directory that only this user can write to; remove it, or name a socket with --control", .0.display())]
    NotPrivate(PathBuf),
    #[error("cannot start the thread {name}: {reason}; raise the limit on processes or open files")]
    Thread {
        name: &'static str,
        reason: io::Error,
    },
    #[error(
        "cannot listen for metrics on {address}: {reason}; choose a free port on an address of this host"
    )]
    Listen {
        address: SocketAddr,
        reason: io::Error,
    },
    #[error("`{0}` is not an address for metrics; give a port, such as 9464, or ADDRESS:PORT")]
    BadAddress(String),
    #[error("no running instance was found in {}; start pmd, or name its socket with --control", list(.0))]
    NoInstance(Vec<PathBuf>),
    #[error("several instances are running; choose one:{}", choices(.0))]
    SeveralInstances(Vec<PathBuf>),
    #[error("the instance refused the request: {0}")]
    Refused(String),
    #[error("the answer from {} makes no sense ({reason}); is it a pmd control socket?", path.display())]
    BadAnswer { path: PathBuf, reason: String },
    #[error("{} is not a QP dump file, or its first line is damaged; move it away, or choose another --state-dir", .0.display())]
    NotADump(PathBuf),
    #[error("{} has format version {found}, and this program reads up to {known}; use a newer one", path.display())]
    NewerDump {
        path: PathBuf,
        found: u32,
        known: u32,
    },
}

fn list(paths: &[PathBuf]) -> String {
    let names: Vec<_> = paths.iter().map(|path| path.to_string_lossy()).collect();
    names.join(" or ")
}

/// A line for each socket, to be pasted into a shell.
fn choices(sockets: &[PathBuf]) -> String {
    let line = |path: &PathBuf| {
        format!(
            "\n  --control {}",
            shell_words::quote(&path.to_string_lossy())
        )
    };
    sockets.iter().map(line).collect()
}

impl Error {
    /// Whether a disk is full or read-only, which is no mistake in the settings.
    pub fn is_disk_fault(&self) -> bool {
        use io::ErrorKind::{QuotaExceeded, ReadOnlyFilesystem, StorageFull};
        matches!(self, Self::File { reason, .. }
            if matches!(reason.kind(), StorageFull | QuotaExceeded | ReadOnlyFilesystem))
    }

    /// For `map_err` on an operation that names a file.
    pub(crate) fn file(
        step: &'static str,
        path: &Path,
        remedy: &'static str,
    ) -> impl FnOnce(io::Error) -> Self {
        move |reason| Self::File {
            step,
            path: path.to_owned(),
            reason,
            remedy,
        }
    }
}
