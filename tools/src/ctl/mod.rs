//! `pmd-ctl`: one module for each command.

mod capture;
mod dump;
mod ping;
mod rates;
mod report;
mod stats;
mod status;
mod top;
mod trace;

use std::path::PathBuf;

use anyhow::Result;
use bnxt_diag::control::{self, Client};

/// Inspect a running pmd, or any program that serves its control socket, and prepare devices.
#[derive(Debug, clap::Parser)]
#[command(name = "pmd-ctl", version)]
pub struct Args {
    #[command(flatten)]
    common: Common,
    #[command(subcommand)]
    command: Command,
}

/// The flags that every command takes.
#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Common options")]
struct Common {
    /// The instance's control socket [default: that of the only running instance]
    #[arg(long, global = true, value_name = "PATH")]
    control: Option<PathBuf>,

    /// Print one JSON object
    #[arg(long, global = true)]
    json: bool,
}

impl Common {
    fn connect(&self) -> Result<Client> {
        let path = self
            .control
            .clone()
            .map_or_else(control::find_instance, Ok)?;
        Ok(Client::connect(path)?)
    }
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    /// Show the device, its addresses and whether it is up
    Status,
    /// Show packets, completions, drops and buffers
    Stats(stats::Args),
    /// List the neighbours on the IPoIB link and the underlay
    Neigh,
    /// Send echo requests to an IPoIB or underlay address
    Ping(ping::Args),
    /// Show why QPs failed, or choose what is recorded
    #[command(subcommand)]
    Dump(dump::Command),
    /// Show completions as they happen
    Trace(trace::Args),
    /// Write IPoIB packets to a file for Wireshark
    Capture(capture::Args),
    /// Watch each core's rates, drops and completions
    Top(top::Args),
    /// Print metrics in Prometheus's format
    Metrics,
}

/// Carries out the command.
pub fn run(Args { common, command }: &Args) -> Result<()> {
    match command {
        Command::Status => status::status(common),
        Command::Stats(args) => stats::run(common, args),
        Command::Neigh => status::neighbours(common),
        Command::Ping(args) => ping::run(common, args),
        Command::Dump(command) => dump::run(common, command),
        Command::Trace(args) => trace::run(common, args),
        Command::Capture(args) => capture::run(common, args),
        Command::Top(args) => top::run(common, args),
        Command::Metrics => stats::metrics(common),
    }
}
