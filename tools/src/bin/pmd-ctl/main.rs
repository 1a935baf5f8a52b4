//! Inspects running instances and prepares devices.

#![forbid(unsafe_code)]

use std::process::ExitCode;

use bnxt_tools::{ctl, output};
use clap::Parser;

fn main() -> ExitCode {
    output::exit_status("pmd-ctl", ctl::run(&ctl::Args::parse()))
}
