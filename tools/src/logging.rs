//! The log on standard error.

use std::io::{self, IsTerminal};

use anyhow::Result;
use bnxt_diag::log::Log;
use tracing::Level;
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Registry, fmt, reload};

/// The form of a log line.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum LogFormat {
    Text,
    Json,
}

/// The process's log. A thread that logs never waits for its reader.
#[derive(Clone)]
pub(crate) struct Logging {
    log: Log,
    level: reload::Handle<LevelFilter, Registry>,
}

impl Logging {
    pub(crate) fn start(level: Level, format: LogFormat) -> Result<Self> {
        let log = Log::start(io::stderr())?;
        let writer = log.clone();
        let lines = fmt::layer().with_target(false);
        let lines = lines.with_writer(move || writer.clone());
        let lines = match format {
            LogFormat::Text => lines.with_ansi(io::stderr().is_terminal()).boxed(),
            LogFormat::Json => lines.json().flatten_event(true).boxed(),
        };
        let (filter, level) = reload::Layer::new(LevelFilter::from(level));
        tracing_subscriber::registry()
            .with(filter)
            .with(lines)
            .init();
        Ok(Self { log, level })
    }

    pub(crate) fn set_level(&self, level: Level) {
        // It fails only once the subscriber is gone, and a global one never is.
        let _ = self.level.reload(level);
    }

    /// Lets the last lines out. Call it before the process ends.
    pub(crate) fn finish(&self) {
        self.log.drain();
    }
}
