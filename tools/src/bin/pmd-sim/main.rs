//! Serves a software NIC to a virtual machine.

#![forbid(unsafe_code)]

use std::process::ExitCode;

use bnxt_tools::{output, sim};
use clap::Parser;

fn main() -> ExitCode {
    output::exit_status("pmd-sim", sim::run(&sim::Args::parse()))
}
