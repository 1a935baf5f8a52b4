//! Where control sockets are when nobody names a path.

use std::env;
use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::SocketAddr;
use std::path::{Path, PathBuf};

use nix::unistd::Uid;

use super::client::connect;
use crate::Error;
use crate::lock::{create_directory, with_suffix};

/// Names the one directory to use, in place of the usual ones.
const OVERRIDE: &str = "PMD_RUNTIME_DIR";
const SYSTEM_DIRECTORY: &str = "/run/bnxt-pmd";
const WRITABLE_BY_OTHERS: u32 = 0o022;
/// Keeps the whole path well inside what a Unix socket's address holds.
const MAX_NAME_LEN: usize = 48;

/// Refuses a path that no socket can have.
pub fn check_path(path: &Path) -> Result<(), Error> {
    let remedy = "a socket's path has at most 107 bytes, so choose a shorter one";
    let address = SocketAddr::from_pathname(path).map(drop);
    address.map_err(|_| Error::file("listen on", path, remedy)(ErrorKind::InvalidFilename.into()))
}

/// The directories that this user's instances may be in, best first.
fn directories() -> Vec<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty());
    if let Some(directory) = variable(OVERRIDE) {
        return vec![directory.into()];
    }
    let session = variable("XDG_RUNTIME_DIR").map(|base| Path::new(&base).join("bnxt-pmd"));
    let fallback = format!("/tmp/bnxt-pmd-{}", Uid::effective());
    let all = [
        Some(SYSTEM_DIRECTORY.into()),
        session,
        Some(fallback.into()),
    ];
    all.into_iter().flatten().collect()
}

fn make_private(directory: &Path) -> Result<(), Error> {
    let remedy = "name a socket with --control, or a directory with PMD_RUNTIME_DIR";
    create_directory(directory, remedy)?;
    let found =
        fs::symlink_metadata(directory).map_err(Error::file("inspect", directory, remedy))?;
    let is_private = found.is_dir()
        && found.uid() == Uid::effective().as_raw()
        && found.mode() & WRITABLE_BY_OTHERS == 0;
    match is_private {
        true => Ok(()),
        false => Err(Error::NotPrivate(directory.to_owned())),
    }
}

/// The socket for the instance called `name`, in the first runtime directory that this user can
/// have alone: `/run/bnxt-pmd`, `$XDG_RUNTIME_DIR/bnxt-pmd` or `/tmp/bnxt-pmd-UID`.
pub fn default_path(name: &str) -> Result<PathBuf, Error> {
    path_in(&directories(), name)
}

pub(super) fn path_in(directories: &[PathBuf], name: &str) -> Result<PathBuf, Error> {
    let plain = |c: char| match c.is_ascii_alphanumeric() || ".:-".contains(c) {
        true => c,
        false => '_',
    };
    let name: String = name.chars().map(plain).take(MAX_NAME_LEN).collect();
    let mut outcome = Err(Error::NoInstance(Vec::new()));
    for directory in directories {
        outcome = make_private(directory).map(|()| directory.join(format!("{name}.sock")));
        if outcome.is_ok() {
            break;
        }
    }
    outcome
}

/// The socket of the only running instance; otherwise an error that lists them.
pub fn find_instance() -> Result<PathBuf, Error> {
    find_in(directories())
}

pub(super) fn find_in(directories: Vec<PathBuf>) -> Result<PathBuf, Error> {
    let mut running = running_in(&directories);
    match running.len() {
        0 => Err(Error::NoInstance(directories)),
        1 => Ok(running.remove(0)),
        _ => Err(Error::SeveralInstances(running)),
    }
}

/// The sockets of all running instances.
pub fn instances() -> Vec<PathBuf> {
    running_in(&directories())
}

fn running_in(directories: &[PathBuf]) -> Vec<PathBuf> {
    // Anybody can plant a directory in /tmp, so another user's is believed only under /run.
    let is_trusted = |directory: &&PathBuf| {
        let is_ours = |found: fs::Metadata| super::server::is_owner_or_root(found.uid().into());
        directory.starts_with(SYSTEM_DIRECTORY)
            || fs::symlink_metadata(directory).is_ok_and(is_ours)
    };
    let trusted = directories.iter().filter(is_trusted);
    // A service manager gives each instance a directory of its own.
    let with_children = |path: PathBuf| entries(&path).chain([path]);
    let candidates = trusted.flat_map(|directory| entries(directory).flat_map(with_children));
    let mut running: Vec<_> = candidates.filter(|path| is_listening(path)).collect();
    running.sort();
    running
}

fn entries(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.map(|entry| entry.path())
}

/// Only control sockets have a lock file beside them, so no other socket is touched.
fn is_listening(path: &Path) -> bool {
    fs::symlink_metadata(path).is_ok_and(|found| found.file_type().is_socket())
        && with_suffix(path, ".lock").exists()
        && !connect(path).is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
}
