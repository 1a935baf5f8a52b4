//! `hugepages`: a built-in copy of `hugepage-setup.sh`, which `cargo install` cannot install.

use std::env;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};

use super::Common;
use crate::output::WrongUsage;

const SCRIPT_NAME: &str = "hugepage-setup.sh";
const SCRIPT: &str = include_str!("../../../hugepage-setup.sh");

#[derive(Debug, clap::Args)]
#[command(disable_help_flag = true)]
pub(super) struct Args {
    /// The flags of hugepage-setup.sh
    #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
    flags: Vec<OsString>,
}

pub(super) fn run(common: &Common, args: &Args) -> Result<()> {
    if common.json {
        return Err(WrongUsage("hugepages has no JSON form; use `doctor --json`".into()).into());
    }
    let mut bash = Command::new("bash");
    Err(bash
        .args(["-c", SCRIPT, "pmd-ctl hugepages"])
        .args(&args.flags)
        .exec())
    .context("running bash")
}

/// `command`, in a form that works on this machine even if the script is not installed.
pub(super) fn runnable(command: &str) -> String {
    let path = env::var_os("PATH").unwrap_or_default();
    if !command.contains(SCRIPT_NAME)
        || env::split_paths(&path).any(|folder| folder.join(SCRIPT_NAME).exists())
    {
        return command.to_owned();
    }
    format!(
        "{}  # or {SCRIPT_NAME}",
        command.replace(SCRIPT_NAME, "pmd-ctl hugepages")
    )
}
