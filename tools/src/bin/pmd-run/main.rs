//! Runs an unchanged RDMA program on this driver.

#![forbid(unsafe_code)]

use std::process::ExitCode;

fn main() -> ExitCode {
    bnxt_tools::run::main()
}
