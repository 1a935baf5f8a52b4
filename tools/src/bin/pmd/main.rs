//! Runs an IPoIB link on one device.

#![forbid(unsafe_code)]

use std::process::ExitCode;

use bnxt_tools::daemon;
use clap::Parser;

fn main() -> ExitCode {
    daemon::main(&daemon::Args::parse())
}
