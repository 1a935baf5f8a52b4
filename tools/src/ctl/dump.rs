//! `dump qp-errors` and `dump level`.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use bnxt_diag::DumpLevel;
use bnxt_diag::dump::{self, Dump, Stored};
use serde_json::json;

use super::{Common, report};
use crate::interrupt::parse_duration;
use crate::output::{note, print, print_json};

#[derive(Debug, clap::Subcommand)]
pub(super) enum Command {
    /// Report the QPs that failed: when, why, and what to do
    QpErrors(Query),
    /// Show or set which QPs and memory regions leave a record
    Level {
        #[arg(ignore_case = true)]
        level: Option<Level>,
    },
}

#[derive(Debug, clap::Args)]
pub(super) struct Query {
    /// Only records of the last 30s, 10m, 2h and so on
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    since: Option<Duration>,

    /// Read the file that pmd keeps in this directory, instead of asking a running instance
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,

    /// Show the queues' entries in hexadecimal too
    #[arg(short, long)]
    verbose: bool,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub(super) enum Level {
    /// Nothing
    None,
    /// QPs that had an error (the default)
    Err,
    /// Every QP and memory region, when it is destroyed
    All,
}

pub(super) fn run(common: &Common, command: &Command) -> Result<()> {
    match command {
        Command::QpErrors(query) => qp_errors(common, query),
        Command::Level { level } => {
            let wanted = level.map(|level| match level {
                Level::None => DumpLevel::None,
                Level::Err => DumpLevel::Err,
                Level::All => DumpLevel::All,
            });
            let level = common.connect()?.dump_level(wanted)?;
            if common.json {
                print_json(&json!({ "level": level }))
            } else {
                print(level.name())
            }
        }
    }
}

#[derive(serde::Serialize)]
struct Listing<'a> {
    version: u32,
    damaged: u64,
    #[serde(flatten)]
    dump: &'a Dump,
}

fn qp_errors(common: &Common, query: &Query) -> Result<()> {
    let Stored { mut dump, damaged } = match &query.state_dir {
        Some(directory) => dump::read_file(directory)?,
        None => {
            let mut client = common.connect()?;
            match client.dump_level(None) {
                Ok(DumpLevel::None) => {
                    note("Nothing new is being recorded; `pmd-ctl dump level err` starts again.");
                }
                // A newer program's level must not keep its records from being shown.
                Ok(_) | Err(bnxt_diag::Error::BadAnswer { .. }) => {}
                Err(error) => return Err(error.into()),
            }
            Stored {
                dump: client.dump()?,
                damaged: 0,
            }
        }
    };
    let now = SystemTime::now();
    if let Some(earliest) = query.since.and_then(|since| now.checked_sub(since)) {
        dump.entries.retain(|record| record.time >= earliest);
        dump.memory_regions.retain(|record| record.time >= earliest);
    }
    if damaged > 0 {
        note(format!(
            "Torn or unreadable lines of the file that were skipped: {damaged}."
        ));
    }
    match common.json {
        true => print_json(&Listing {
            version: dump::FORMAT_VERSION,
            damaged,
            dump: &dump,
        }),
        false => print(report::render(&dump, now, query.verbose)),
    }
}
