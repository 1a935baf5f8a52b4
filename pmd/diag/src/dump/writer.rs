//! Copies the dump ring to the file, whenever the disk allows.
//!
//! Records are appended. When the file is full, its newer half is written to a draft that then
//! takes its name, so a crash at any moment damages the last line at most. While the file cannot be
//! written it is left as it is, and records wait in the ring.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags};

use super::file::{Contents, FILE_NAME, Line, MAX_FILE_BYTES, gap, header};
use crate::encoding::json_line;
use crate::lock::{Lock, create_directory, private_file, with_suffix};
use crate::worker::{Stop, Worker};
use crate::{Error, Hub};

/// How long new records are gathered, so that a burst takes one write to the disk.
const GATHER: Duration = Duration::from_millis(20);
/// The pause after a write has failed.
const RETRY_PERIOD: Duration = Duration::from_secs(5);
const REMEDY: &str = "make room there, or choose a --state-dir that this user can write to";
const DRAFT_SUFFIX: &str = ".new";
const WARNING: &str = "dump file";

/// The open and locked file, which ends with a whole line.
struct Store {
    path: PathBuf,
    limit: u64,
    file: File,
    len: u64,
    _lock: Lock,
}

impl Store {
    /// Needs no room on the disk, unless the file is new.
    fn open(state_dir: &Path, limit: u64) -> Result<Self, Error> {
        create_directory(state_dir, REMEDY)?;
        let path = state_dir.join(FILE_NAME);
        let lock = Lock::take(&path, "--state-dir")?;
        // A crash may have left one.
        let _ = fs::remove_file(with_suffix(&path, DRAFT_SUFFIX));
        let len = match Contents::read(&path, limit, REMEDY) {
            Err(Error::File { reason, .. }) if reason.kind() == ErrorKind::NotFound => 0,
            contents => contents?.whole_len,
        };
        let open = || {
            let file = private_file().open(&path)?;
            file.set_len(len)?;
            Ok(file)
        };
        let mut store = Self {
            file: open().map_err(Error::file("write", &path, REMEDY))?,
            path,
            limit,
            len,
            _lock: lock,
        };
        if len == 0 {
            store.append(&header())?;
        }
        Ok(store)
    }

    /// False once somebody has removed, replaced or emptied the file, as one does to a full disk.
    fn is_in_place(&self) -> bool {
        let (named, ours) = (fs::metadata(&self.path), self.file.metadata());
        named.is_ok_and(|named| {
            named.len() == self.len && ours.is_ok_and(|ours| ours.ino() == named.ino())
        })
    }

    fn drop_older_half(&mut self) -> Result<(), Error> {
        let kept = Contents::read(&self.path, self.limit / 2, REMEDY)?;
        let mut bytes = [header(), gap(kept.skipped)].concat();
        bytes.extend(kept.lines.iter().flatten());
        let draft = with_suffix(&self.path, DRAFT_SUFFIX);
        let replace = || {
            let file = private_file().truncate(true).open(&draft)?;
            file.write_all_at(&bytes, 0)?;
            file.sync_data()?;
            fs::rename(&draft, &self.path)?;
            Ok(file)
        };
        let replaced: io::Result<File> = replace();
        if replaced.is_err() {
            // It may never have been made.
            let _ = fs::remove_file(&draft);
        }
        self.file = replaced.map_err(Error::file("rewrite", &self.path, REMEDY))?;
        self.len = bytes.len() as u64;
        Ok(())
    }

    fn append(&mut self, lines: &[u8]) -> Result<(), Error> {
        if self.len + lines.len() as u64 > self.limit {
            self.drop_older_half()?;
        }
        if let Err(reason) = self.file.write_all_at(lines, self.len) {
            // Failing this too, the next opening cuts the torn line off.
            let _ = self.file.set_len(self.len);
            return Err(Error::file("write", &self.path, REMEDY)(reason));
        }
        self.len += lines.len() as u64;
        Ok(())
    }
}

/// What the thread knows: which records are in the file, and whether that is open.
pub(super) struct Copier {
    hub: Arc<Hub>,
    state_dir: PathBuf,
    limit: u64,
    store: Option<Store>,
    /// The number of the first record that is not in the file.
    next: u64,
}

impl Copier {
    pub(super) fn new(hub: Arc<Hub>, state_dir: &Path, limit: u64) -> Self {
        Self {
            hub,
            state_dir: state_dir.to_owned(),
            limit,
            store: None,
            next: 0,
        }
    }

    /// Appends the new records, behind a count of those that the ring has lost meanwhile.
    pub(super) fn catch_up(&mut self) -> Result<(), Error> {
        let (records, mut missed) = self.hub.dumps().since(self.next);
        if records.is_empty() && self.store.is_some() {
            return Ok(());
        }
        let kept = self.store.take().filter(Store::is_in_place);
        let mut store = kept.map_or_else(|| Store::open(&self.state_dir, self.limit), Ok)?;
        for record in records {
            store.append(&[gap(missed), json_line(&Line::Record(&*record))].concat())?;
            self.next += std::mem::take(&mut missed) + 1;
        }
        let synced = store.file.sync_data();
        synced.map_err(Error::file("write", &store.path, REMEDY))?;
        self.store = Some(store);
        Ok(())
    }

    /// Tells the operator of a change for the better or the worse.
    fn report(&self, outcome: &Result<(), Error>) {
        let describe = |error| format!("QP dumps are kept only in memory for now: {error}");
        let warning = outcome.as_ref().err().map(describe);
        if self.hub.set_warning(WARNING, warning.clone()) {
            match warning {
                Some(warning) => tracing::warn!("{warning}"),
                None => tracing::info!("QP dumps are saved in {} again", self.state_dir.display()),
            }
        }
    }

    fn run(mut self, stop: &Stop, announcements: &UnixDatagram) {
        let mut stopping = false;
        while !stopping {
            let announced = PollFd::new(announcements.as_fd(), PollFlags::POLLIN);
            stopping = match self.store {
                Some(_) => {
                    stop.wait(&mut vec![announced], Duration::MAX)
                        || stop.wait(&mut Vec::new(), GATHER)
                }
                None => stop.wait(&mut Vec::new(), RETRY_PERIOD),
            };
            while announcements.recv(&mut [0]).is_ok() {}
            let outcome = self.catch_up();
            self.report(&outcome);
        }
        let unsaved = self.hub.dumps().end() - self.next;
        if unsaved > 0 {
            tracing::warn!("dump records that could not be saved, and are lost: {unsaved}");
        }
    }
}

/// The thread that copies the dump ring to a file. Dropping it writes what is left.
#[derive(Debug)]
pub struct FileWriter {
    _worker: Worker,
}

impl FileWriter {
    /// Carries on the file in `state_dir`, making both if need be.
    ///
    /// A file that another instance is using is refused. Any other trouble is only a warning.
    pub fn start(hub: Arc<Hub>, state_dir: &Path) -> Result<Self, Error> {
        const NAME: &str = "pmd-dump";
        let pair = || {
            let (sender, receiver) = UnixDatagram::pair()?;
            sender
                .set_nonblocking(true)
                .and(receiver.set_nonblocking(true))?;
            Ok((sender, receiver))
        };
        let (announcer, announcements) =
            pair().map_err(|reason| Error::Thread { name: NAME, reason })?;
        hub.dumps().announcer = Some(announcer);
        let mut copier = Copier::new(hub, state_dir, MAX_FILE_BYTES);
        match copier.catch_up() {
            Err(error @ Error::InUse { .. }) => return Err(error),
            outcome => copier.report(&outcome),
        }
        let _worker = Worker::spawn(NAME, move |stop| copier.run(&stop, &announcements))?;
        Ok(Self { _worker })
    }
}
