//! The dump file: a header line, then one record per line, all JSON.
//!
//! Records are appended. When the file is full, its newer half is written to a new file that then
//! takes its name, so a crash at any moment damages the last line at most.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{AnyRecord, Dump};
use crate::encoding::json_line;
use crate::lock::{Lock, create_directory, private_file, with_suffix};
use crate::worker::{Stop, Worker};
use crate::{Error, Hub};

/// The version of the file, and of `pmd-ctl dump qp-errors --json`.
pub const FORMAT_VERSION: u32 = 1;
/// The file's name in the state directory.
pub const FILE_NAME: &str = "qp-dumps.jsonl";
/// The file never grows beyond this.
pub const MAX_FILE_BYTES: usize = 16 << 20;
const FORMAT_NAME: &str = "bnxt-pmd-qp-dumps";
/// How often new records are looked for.
const PERIOD: Duration = Duration::from_millis(20);
/// The pause after a write has failed.
const RETRY_PERIOD: Duration = Duration::from_secs(5);
const REMEDY: &str = "choose a --state-dir that this user can write to and that has room";

#[derive(Serialize, Deserialize)]
pub(super) struct Header {
    format: String,
    version: u32,
}

/// A line after the header.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Line<R> {
    /// This many records are missing here.
    Overwritten(u64),
    #[serde(untagged)]
    Record(R),
}

/// What a dump file holds.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Stored {
    /// Its whole records.
    pub dump: Dump,
    /// Lines that were torn or otherwise unreadable.
    pub damaged: u64,
}

/// Reads the dump file in `state_dir`, whether or not its writer is alive.
pub fn read_file(state_dir: &Path) -> Result<Stored, Error> {
    let path = state_dir.join(FILE_NAME);
    let remedy = "name the --state-dir that pmd was given, and run as its user";
    let bytes = load(&path).map_err(Error::file("read", &path, remedy))?;
    let mut stored = Stored::default();
    for line in body(&path, &bytes)? {
        match serde_json::from_slice(line) {
            Ok(Line::<AnyRecord>::Record(record)) => stored.dump.add(record),
            Ok(Line::Overwritten(count)) => {
                stored.dump.overwritten = stored.dump.overwritten.saturating_add(count);
            }
            Err(_) => stored.damaged += 1,
        }
    }
    Ok(stored)
}

fn load(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let mut file = File::open(path)?.take(MAX_FILE_BYTES as u64);
    file.read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Checks the header, and returns the lines after it.
fn body<'a>(path: &Path, bytes: &'a [u8]) -> Result<Vec<&'a [u8]>, Error> {
    let mut lines = bytes.split_inclusive(|&byte| byte == b'\n');
    let Some(first) = lines.next() else {
        return Ok(Vec::new());
    };
    let header = serde_json::from_slice::<Header>(first).ok();
    match header.filter(|header| header.format == FORMAT_NAME) {
        None => Err(Error::NotADump(path.to_owned())),
        Some(header) if header.version > FORMAT_VERSION => Err(Error::NewerDump {
            path: path.to_owned(),
            found: header.version,
            known: FORMAT_VERSION,
        }),
        Some(_) => Ok(lines.collect()),
    }
}

/// The open file, which always ends with a whole line when it is appended to.
pub(super) struct Store {
    path: PathBuf,
    limit: usize,
    /// The file and its length; none after a failed write, which may have torn a line.
    open: Option<(File, usize)>,
    _lock: Lock,
}

impl Store {
    pub(super) fn open(state_dir: &Path, limit: usize) -> Result<Self, Error> {
        create_directory(state_dir, REMEDY)?;
        let path = state_dir.join(FILE_NAME);
        let mut store = Self {
            _lock: Lock::take(&path, "--state-dir")?,
            path,
            limit,
            open: None,
        };
        store.open = Some(store.rewrite(limit)?);
        Ok(store)
    }

    /// Replaces the file with its newest whole lines, about `budget` bytes of them.
    fn rewrite(&self, budget: usize) -> Result<(File, usize), Error> {
        let old = match load(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            other => other.map_err(Error::file("read", &self.path, REMEDY))?,
        };
        let mut lines = body(&self.path, &old)?;
        lines.pop_if(|line| !line.ends_with(b"\n"));
        let mut size: usize = lines.iter().map(|line| line.len()).sum();
        let (mut first_kept, mut overwritten) = (0, 0_u64);
        while size > budget {
            size -= lines[first_kept].len();
            overwritten = overwritten.saturating_add(records_in(lines[first_kept]));
            first_kept += 1;
        }
        let mut new = json_line(&Header {
            format: FORMAT_NAME.to_owned(),
            version: FORMAT_VERSION,
        });
        new.extend(gap(overwritten));
        new.extend(lines[first_kept..].concat());
        let replace = || {
            let draft = with_suffix(&self.path, ".new");
            let mut file = private_file().truncate(true).open(&draft)?;
            file.write_all(&new)?;
            file.sync_data()?;
            fs::rename(&draft, &self.path)?;
            Ok((file, new.len()))
        };
        replace().map_err(Error::file("write", &self.path, REMEDY))
    }

    fn append(&mut self, line: &[u8]) -> Result<(), Error> {
        let (mut file, len) = match self.open.take() {
            Some((file, len)) if len + line.len() <= self.limit => (file, len),
            Some(_) => self.rewrite(self.limit / 2)?,
            None => self.rewrite(self.limit - self.limit / 4)?,
        };
        let written = file.write_all(line);
        written.map_err(Error::file("write", &self.path, REMEDY))?;
        self.open = Some((file, len + line.len()));
        Ok(())
    }

    /// Appends the hub's records from number `next` on, and advances `next` past each.
    pub(super) fn catch_up(&mut self, hub: &Hub, next: &mut u64) -> Result<(), Error> {
        let (records, missed) = hub.dumps().since(*next);
        if records.is_empty() {
            return Ok(());
        }
        self.append(&gap(missed))?;
        *next += missed;
        for record in records {
            self.append(&json_line(&Line::Record(&*record)))?;
            *next += 1;
        }
        let synced = self.open.iter().try_for_each(|(file, _)| file.sync_data());
        synced.map_err(Error::file("write", &self.path, REMEDY))
    }
}

/// The line that stands for `count` missing records, if any are.
fn gap(count: u64) -> Vec<u8> {
    match count {
        0 => Vec::new(),
        _ => json_line(&Line::<()>::Overwritten(count)),
    }
}

fn records_in(line: &[u8]) -> u64 {
    match serde_json::from_slice(line) {
        Ok(Line::<()>::Overwritten(count)) => count,
        _ => 1,
    }
}

/// The thread that copies the dump ring to a file. Dropping it writes what is left.
#[derive(Debug)]
pub struct FileWriter {
    _worker: Worker,
}

impl FileWriter {
    /// Carries on the file in `state_dir`, making both if need be.
    pub fn start(hub: Arc<Hub>, state_dir: &Path) -> Result<Self, Error> {
        let store = Store::open(state_dir, MAX_FILE_BYTES)?;
        let _worker = Worker::spawn("pmd-dump", move |stop| keep_up(store, &hub, &stop))?;
        Ok(Self { _worker })
    }
}

fn keep_up(mut store: Store, hub: &Hub, stop: &Stop) {
    let (mut next, mut pause, mut stopping) = (0, PERIOD, false);
    while !stopping {
        stopping = stop.wait(&mut Vec::new(), pause);
        pause = match store.catch_up(hub, &mut next) {
            Ok(()) => PERIOD,
            Err(error) => {
                if pause == PERIOD {
                    tracing::warn!("QP dumps are kept only in memory for now: {error}");
                }
                RETRY_PERIOD
            }
        };
    }
}
