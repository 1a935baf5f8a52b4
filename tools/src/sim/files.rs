//! The files through which a served function is watched and disturbed.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use bnxt_sim::{Card, Counters, Server, Violation};
use nix::libc::O_NONBLOCK;
use serde::Serialize;

use super::Args;
use crate::output::note;

/// The version of both the command log's lines and the report.
const FORMAT_VERSION: u32 = 1;
/// The most that is read of the fault file at once, and so the longest line.
const FAULT_BYTES: usize = 4096;

#[derive(Serialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    content: T,
}

fn json_line(content: impl Serialize) -> Result<Vec<u8>> {
    let mut line = serde_json::to_vec(&Versioned {
        version: FORMAT_VERSION,
        content,
    })?;
    line.push(b'\n');
    Ok(line)
}

#[derive(PartialEq, Serialize)]
struct Report {
    faults_injected: u64,
    counters: Counters,
    violations: Vec<Violation>,
}

pub(super) struct Files {
    command_log: Option<File>,
    report: Option<PathBuf>,
    last_report: Option<Report>,
    faults: Option<File>,
    unfinished_line: Vec<u8>,
    faults_injected: u64,
}

impl Files {
    pub(super) fn open(args: &Args, function: usize) -> Result<Self> {
        let own =
            |path: &Option<PathBuf>| path.as_deref().map(|path| Server::path_of(path, function));
        let create = |path: &Path| {
            File::create(path).with_context(|| format!("cannot create {}", path.display()))
        };
        let follow = |path: &Path| {
            // Without blocking, so that it may be a named pipe.
            let mut options = File::options();
            options
                .read(true)
                .append(true)
                .create(true)
                .custom_flags(O_NONBLOCK);
            options
                .open(path)
                .with_context(|| format!("cannot open {}", path.display()))
        };
        Ok(Self {
            command_log: own(&args.command_log).as_deref().map(create).transpose()?,
            report: own(&args.report),
            last_report: None,
            faults: own(&args.faults).as_deref().map(follow).transpose()?,
            unfinished_line: Vec::new(),
            faults_injected: 0,
        })
    }

    pub(super) fn update(&mut self, card: &Card) -> Result<()> {
        self.inject_faults(card)
            .context("cannot read the fault file")?;
        self.log_commands(card)
            .context("cannot write the command log")?;
        self.write_report(card).context("cannot write the report")
    }

    fn inject_faults(&mut self, card: &Card) -> Result<()> {
        let Some(file) = &self.faults else {
            return Ok(());
        };
        let text = &mut self.unfinished_line;
        match file
            .take((FAULT_BYTES - text.len()) as u64)
            .read_to_end(text)
        {
            Err(error) if error.kind() != std::io::ErrorKind::WouldBlock => {
                return Err(error.into());
            }
            _ => {}
        }
        let end = match text.iter().rposition(|byte| *byte == b'\n') {
            Some(newline) => newline + 1,
            None if text.len() == FAULT_BYTES => FAULT_BYTES,
            None => 0,
        };
        let lines = String::from_utf8_lossy(text.drain(..end).as_slice()).into_owned();
        for line in lines.lines().filter(|line| !line.trim().is_empty()) {
            match line.parse() {
                Ok(fault) => {
                    card.inject(fault);
                    self.faults_injected += 1;
                }
                Err(problem) => note(format_args!("pmd-sim: {problem}")),
            }
        }
        Ok(())
    }

    fn log_commands(&mut self, card: &Card) -> Result<()> {
        let Some(file) = &mut self.command_log else {
            return Ok(());
        };
        let lines: Vec<_> = card
            .take_command_log()
            .iter()
            .map(json_line)
            .collect::<Result<_>>()?;
        Ok(file.write_all(&lines.concat())?)
    }

    fn write_report(&mut self, card: &Card) -> Result<()> {
        let Some(path) = &self.report else {
            return Ok(());
        };
        let report = Report {
            faults_injected: self.faults_injected,
            counters: card.counters(),
            violations: card.violations(),
        };
        if self.last_report.as_ref() != Some(&report) {
            // Renamed into place, so that a reader never sees half of it.
            let draft = path.with_added_extension("new");
            fs::write(&draft, json_line(&report)?)
                .and_then(|()| fs::rename(&draft, path))
                .with_context(|| path.display().to_string())?;
            self.last_report = Some(report);
        }
        Ok(())
    }
}
