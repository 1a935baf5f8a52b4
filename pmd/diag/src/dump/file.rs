//! The dump file: a header line, then one record per line, all JSON.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use nix::fcntl::OFlag;
use serde::{Deserialize, Serialize};

use super::{AnyRecord, Dump};
use crate::Error;
use crate::encoding::json_line;

/// The version of the file, and of `pmd-ctl dump qp-errors --json`.
pub const FORMAT_VERSION: u32 = 1;
/// The file's name in the state directory.
pub const FILE_NAME: &str = "qp-dumps.jsonl";
/// The file never grows beyond this.
pub const MAX_FILE_BYTES: u64 = 16 << 20;
const FORMAT_NAME: &str = "bnxt-pmd-qp-dumps";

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
    let remedy = "name the --state-dir that pmd was given, and run as its user";
    let contents = Contents::read(&state_dir.join(FILE_NAME), MAX_FILE_BYTES, remedy)?;
    let mut stored = Stored::default();
    stored.dump.overwritten = contents.skipped;
    for line in contents.lines {
        match serde_json::from_slice(&line) {
            Ok(Line::<AnyRecord>::Record(record)) => stored.dump.add(record),
            Ok(Line::Overwritten(count)) => {
                stored.dump.overwritten = stored.dump.overwritten.saturating_add(count);
            }
            Err(_) => stored.damaged += 1,
        }
    }
    Ok(stored)
}

/// The newest lines of a file.
#[derive(Default)]
pub(super) struct Contents {
    pub lines: VecDeque<Vec<u8>>,
    /// The records that the older lines stand for.
    pub skipped: u64,
    /// The file's length without a torn last line.
    pub whole_len: u64,
}

impl Contents {
    /// Checks the header, and keeps at most `budget` bytes of what follows.
    pub(super) fn read(path: &Path, budget: u64, remedy: &'static str) -> Result<Self, Error> {
        let unreadable = |reason| Error::file("read", path, remedy)(reason);
        let mut file = open_plain_file(path).map_err(unreadable)?;
        let (mut contents, mut len, mut kept) = (Self::default(), 0, 0);
        loop {
            let mut line = Vec::new();
            let read = (&mut file)
                .take(MAX_FILE_BYTES)
                .read_until(b'\n', &mut line);
            if read.map_err(unreadable)? == 0 {
                return Ok(contents);
            }
            let is_header = len == 0;
            len += line.len() as u64;
            if line.ends_with(b"\n") {
                contents.whole_len = len;
            }
            if is_header {
                check_header(path, &line)?;
                continue;
            }
            kept += line.len() as u64;
            contents.lines.push_back(line);
            while let Some(oldest) = contents.lines.pop_front_if(|_| kept > budget) {
                kept -= oldest.len() as u64;
                contents.skipped = contents.skipped.saturating_add(records_in(&oldest));
            }
        }
    }
}

/// A pipe or a device under that name would never end.
fn open_plain_file(path: &Path) -> io::Result<BufReader<File>> {
    let without_waiting = OFlag::O_NONBLOCK.bits();
    let file = (File::options().read(true).custom_flags(without_waiting)).open(path)?;
    match file.metadata()?.is_file() {
        true => Ok(BufReader::new(file)),
        false => Err(io::Error::other("it is not a plain file")),
    }
}

fn check_header(path: &Path, line: &[u8]) -> Result<(), Error> {
    let header = serde_json::from_slice::<Header>(line).ok();
    match header.filter(|header| header.format == FORMAT_NAME) {
        None => Err(Error::NotADump(path.to_owned())),
        Some(header) if header.version > FORMAT_VERSION => Err(Error::NewerDump {
            path: path.to_owned(),
            found: header.version,
            known: FORMAT_VERSION,
        }),
        Some(_) => Ok(()),
    }
}

/// The first line.
pub(super) fn header() -> Vec<u8> {
    json_line(&Header {
        format: FORMAT_NAME.to_owned(),
        version: FORMAT_VERSION,
    })
}

/// The line that stands for `count` missing records, if any are.
pub(super) fn gap(count: u64) -> Vec<u8> {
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
