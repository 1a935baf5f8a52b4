//! Printing that never panics, tables, units and exit statuses.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

use anyhow::Result;
use serde::Serialize;

const WRONG_USAGE: u8 = 2;

/// An error that makes the program exit with status 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct WrongUsage(pub String);

/// The reader of standard output has gone, as `head` does. That ends the program quietly.
#[derive(Debug, thiserror::Error)]
#[error("standard output was closed")]
struct ClosedPipe;

/// Reports a command's error, and gives its exit status.
pub fn exit_status(program: &str, result: Result<()>) -> ExitCode {
    match result {
        Err(error) if !error.is::<ClosedPipe>() => {
            note(format_args!("{program}: {error:#}"));
            if error.is::<WrongUsage>() {
                WRONG_USAGE.into()
            } else {
                ExitCode::FAILURE
            }
        }
        _ => ExitCode::SUCCESS,
    }
}

/// The error for a failure to write results.
pub fn write_error(error: io::Error) -> anyhow::Error {
    match error.kind() {
        ErrorKind::BrokenPipe => ClosedPipe.into(),
        _ => anyhow::Error::new(error).context("cannot write the results"),
    }
}

/// Writes a result and a newline to standard output.
pub fn print(text: impl Display) -> Result<()> {
    io::stdout()
        .write_all(format!("{text}\n").as_bytes())
        .map_err(write_error)
}

/// Writes `value` as one line of JSON, or indented on a terminal.
pub fn print_json(value: &impl Serialize) -> Result<()> {
    match io::IsTerminal::is_terminal(&io::stdout()) {
        true => print(serde_json::to_string_pretty(value)?),
        false => print(serde_json::to_string(value)?),
    }
}

/// Writes a line of progress or explanation to standard error.
pub fn note(text: impl Display) {
    // There is nowhere left to report a failure to.
    let _ = writeln!(io::stderr(), "{text}");
}

/// Lays rows out in columns, each aligned by its character in `alignments`: `>` for the right,
/// and otherwise the left.
pub fn table<R: AsRef<[String]>>(alignments: &str, rows: &[R]) -> String {
    let width = |column: usize| {
        let cells = rows.iter().filter_map(|row| row.as_ref().get(column));
        cells.map(|cell| cell.chars().count()).max().unwrap_or(0)
    };
    let columns = rows.iter().map(|row| row.as_ref().len()).max().unwrap_or(0);
    let widths: Vec<_> = (0..columns).map(width).collect();
    let line = |row: &R| {
        let cells = row.as_ref().iter().zip(&widths).enumerate();
        let cells = cells.map(
            |(column, (cell, &width))| match alignments.as_bytes().get(column) {
                Some(b'>') => format!("{cell:>width$}"),
                _ => format!("{cell:width$}"),
            },
        );
        cells.collect::<Vec<_>>().join("  ").trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

/// A row for [`table`], from anything that can be displayed.
macro_rules! row {
    ($($cell:expr),* $(,)?) => { vec![$($cell.to_string()),*] };
}
pub(crate) use row;

/// `value`, or a dash for none.
pub fn or_dash(value: Option<impl Display>) -> String {
    value.map_or_else(|| "-".to_owned(), |value| value.to_string())
}

/// `text` with each line moved right by `columns`.
pub fn indent(columns: usize, text: &str) -> String {
    let lines: Vec<_> = text
        .lines()
        .map(|line| format!("{:columns$}{line}", ""))
        .collect();
    lines.join("\n")
}

/// A rate in few characters: `950`, `12.3k`, `4.56M`.
pub fn scaled(value: f64) -> String {
    const PREFIXES: [(f64, &str); 4] = [(1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")];
    match PREFIXES.into_iter().find(|&(unit, _)| value >= unit) {
        Some((unit, prefix)) => {
            let value = value / unit;
            let decimals = usize::from(value < 100.0) + usize::from(value < 10.0);
            format!("{value:.decimals$}{prefix}")
        }
        None if value > 0.0 && value < 10.0 => format!("{value:.1}"),
        None => format!("{value:.0}"),
    }
}
