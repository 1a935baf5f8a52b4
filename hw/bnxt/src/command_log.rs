//! A record of the latest stages and firmware commands, decoded only when it is read.

use std::collections::VecDeque;
use std::fmt::{self, Write};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use bnxt_hsi::layout::{Decode, Value};

/// Enough for several whole bring-ups and teardowns.
const CAPACITY: usize = 512;

/// The latest things that a device did. Clones share one record, which `Display` prints.
#[derive(Clone, Default)]
pub struct CommandLog(Arc<Mutex<Record>>);

#[derive(Default)]
struct Record {
    entries: VecDeque<(Duration, Entry)>,
    overwritten: u64,
}

pub(crate) type Message = Box<dyn Decode + Send>;

pub(crate) enum Entry {
    Step(&'static str),
    Note(String),
    Command {
        name: &'static str,
        request: Message,
        outcome: Result<Message, String>,
    },
}

impl CommandLog {
    fn record(&self) -> MutexGuard<'_, Record> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn push(&self, since_open: Duration, entry: Entry) {
        let mut record = self.record();
        if record.entries.len() == CAPACITY {
            record.entries.pop_front();
            record.overwritten += 1;
        }
        record.entries.push_back((since_open, entry));
    }

    /// The steps that were begun, oldest first.
    pub fn steps(&self) -> Vec<&'static str> {
        let step = |(_, entry): &(_, Entry)| match entry {
            Entry::Step(step) => Some(*step),
            _ => None,
        };
        self.record().entries.iter().filter_map(step).collect()
    }
}

impl fmt::Display for CommandLog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let record = self.record();
        if record.overwritten > 0 {
            writeln!(f, "({} older entries are overwritten)", record.overwritten)?;
        }
        for (time, entry) in &record.entries {
            write!(f, "{:10.6} ", time.as_secs_f64())?;
            match entry {
                Entry::Step(step) => writeln!(f, "== {step}")?,
                Entry::Note(note) => writeln!(f, "note: {note}")?,
                Entry::Command {
                    name,
                    request,
                    outcome,
                } => {
                    writeln!(f, "{name} ({})", values(request.as_ref()))?;
                    match outcome {
                        Ok(reply) => writeln!(f, "{:10}   -> ok ({})", "", values(reply.as_ref()))?,
                        Err(problem) => writeln!(f, "{:10}   -> FAILED: {problem}", "")?,
                    }
                }
            }
        }
        Ok(())
    }
}

impl fmt::Debug for CommandLog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CommandLog({} entries)", self.record().entries.len())
    }
}

/// The fields of a message that are not zero and say something about it, as `name=value`.
pub(crate) fn values(message: &dyn Decode) -> String {
    let mut text = String::new();
    for (name, value) in message.decode() {
        if name == "valid" || name.starts_with("header.") && name != "header.flags" {
            continue;
        }
        // Writing to a string cannot fail.
        let _ = match value {
            Value::Number(0) => continue,
            Value::Number(number @ ..10) => write!(text, " {name}={number}"),
            Value::Number(number) => write!(text, " {name}={number:#x}"),
            Value::Bytes(bytes) if bytes.iter().all(|&byte| byte == 0) => continue,
            Value::Bytes(bytes) => write!(text, " {name}=")
                .and_then(|()| bytes.iter().try_for_each(|byte| write!(text, "{byte:02x}"))),
        };
    }
    match text.trim_start() {
        "" => "no values".into(),
        text => text.into(),
    }
}
