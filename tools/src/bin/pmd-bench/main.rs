//! Measures throughput and latency.

#![forbid(unsafe_code)]

use std::process::ExitCode;

use bnxt_tools::{bench, output};

fn main() -> ExitCode {
    output::exit_status("pmd-bench", bench::run(&bench::Args::from_command_line()))
}
