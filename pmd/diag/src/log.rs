//! Standard error for a log, such that a reader who stalls holds nobody up.
//!
//! `tracing-appender` does not serve: when its queue is full at exit it prints to standard output,
//! which is often the same stalled pipe, and it does not count a line that it fails to write.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

use crate::Error;

const QUEUED_LINES: usize = 1024;
/// How long [`Log::drain`] waits for a reader.
const DRAIN_LIMIT: Duration = Duration::from_secs(1);
const DRAIN_PAUSE: Duration = Duration::from_millis(1);

static DROPPED_LINES: AtomicU64 = AtomicU64::new(0);

/// The lines that this process has logged and could not write.
pub fn dropped_lines() -> u64 {
    DROPPED_LINES.load(Relaxed)
}

/// Takes a whole line with each `write`, and queues it for a thread of its own.
#[derive(Clone, Debug)]
pub struct Log {
    queue: SyncSender<Vec<u8>>,
    /// Lines in the queue, and the one being written.
    unwritten: Arc<AtomicU64>,
}

impl Log {
    /// Starts the thread, which ends with the last clone.
    pub fn start(mut out: impl Write + Send + 'static) -> Result<Self, Error> {
        let (queue, lines) = mpsc::sync_channel::<Vec<u8>>(QUEUED_LINES);
        let log = Self {
            queue,
            unwritten: Arc::default(),
        };
        let unwritten = Arc::clone(&log.unwritten);
        let write = move || {
            for line in lines {
                DROPPED_LINES.fetch_add(out.write_all(&line).is_err().into(), Relaxed);
                unwritten.fetch_sub(1, Relaxed);
            }
        };
        let name = "pmd-log";
        let spawned = thread::Builder::new().name(name.into()).spawn(write);
        spawned.map_err(|reason| Error::Thread { name, reason })?;
        Ok(log)
    }

    /// Whether every line so far has been written or dropped.
    pub fn is_drained(&self) -> bool {
        self.unwritten.load(Relaxed) == 0
    }

    /// Gives the last lines a moment to get out, before the process ends.
    pub fn drain(&self) {
        let start = Instant::now();
        while !self.is_drained() && start.elapsed() < DRAIN_LIMIT {
            thread::sleep(DRAIN_PAUSE);
        }
    }
}

impl Write for Log {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.unwritten.fetch_add(1, Relaxed);
        if self.queue.try_send(line.to_vec()).is_err() {
            self.unwritten.fetch_sub(1, Relaxed);
            DROPPED_LINES.fetch_add(1, Relaxed);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};

    use super::*;

    #[test]
    fn a_stalled_reader_costs_lines_and_each_is_counted() {
        const LINES: u64 = 5000;
        let (reader, writer) = io::pipe().unwrap();
        let mut log = Log::start(writer).unwrap();
        let line = format!("{}\n", "x".repeat(1000));
        (0..LINES).for_each(|_| log.write_all(line.as_bytes()).unwrap());
        assert!(!log.is_drained());
        drop(log);
        let read = BufReader::new(reader).lines().count() as u64;
        assert!((QUEUED_LINES as u64..LINES).contains(&read));
        assert_eq!(read + dropped_lines(), LINES);
    }
}
