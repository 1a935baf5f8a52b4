//! Lets a command that runs until Ctrl-C finish its output.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

/// How soon a sleeper notices a signal.
const TICK: Duration = Duration::from_millis(20);
/// The longest time that a flag accepts: far enough for anyone, and safe to add to a clock.
const LONGEST: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

/// Whether SIGINT or SIGTERM has come, or the time is up.
#[derive(Debug)]
pub struct Interrupt {
    signalled: Arc<AtomicBool>,
    deadline: Option<Instant>,
}

impl Interrupt {
    /// Catches the signals from now on.
    pub fn catch(time_limit: Option<Duration>) -> Result<Self> {
        let signalled = Arc::new(AtomicBool::new(false));
        for signal in [SIGINT, SIGTERM] {
            flag::register(signal, Arc::clone(&signalled)).context("cannot catch signals")?;
        }
        Ok(Self {
            signalled,
            deadline: time_limit.map(|limit| Instant::now() + limit),
        })
    }

    /// Whether the command should finish.
    pub fn has_come(&self) -> bool {
        self.signalled.load(Ordering::Relaxed)
            || self
                .deadline
                .is_some_and(|deadline| Instant::now() >= deadline)
    }

    /// Sleeps, and returns whether the command should go on.
    pub fn sleep(&self, duration: Duration) -> bool {
        let start = Instant::now();
        while !self.has_come() {
            match duration.checked_sub(start.elapsed()) {
                Some(left) => thread::sleep(left.min(TICK)),
                None => return true,
            }
        }
        false
    }
}

/// Reads a flag's value: seconds such as `0.5`, or a time with units such as `10m`.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let text = text.trim();
    let duration = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text).ok(),
    };
    let in_range = duration.filter(|duration| !duration.is_zero() && *duration <= LONGEST);
    in_range.ok_or_else(|| "give a time above zero, such as 0.5, 30s, 10m or 2h".to_owned())
}
