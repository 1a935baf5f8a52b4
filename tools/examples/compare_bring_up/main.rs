//! Compares our driver's firmware commands with those that Linux sent to a software NIC.
//!
//! Usage: `compare_bring_up CHIP pf|vf LINUX_LOG docs/bring-up.md`, where `pmd-sim` wrote the log.
//! The lab's suites `linux` and `vf` run it. Each difference must have a row in that page's table,
//! and each row must still describe a difference.

mod difference;
mod log;
mod scenario;
mod table;
#[cfg(test)]
mod tests;

use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};

fn main() -> ExitCode {
    match compare() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error:#}");
            ExitCode::FAILURE
        }
    }
}

fn compare() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [chip, function, path, manual] = &arguments[..] else {
        bail!("usage: compare_bring_up p5|p7 pf|vf LINUX_LOG docs/bring-up.md")
    };
    let text = std::fs::read_to_string(path).with_context(|| format!("reading {path}"))?;
    let linux = log::parse(&text).with_context(|| format!("parsing {path}"))?;
    let manual = std::fs::read_to_string(manual).with_context(|| format!("reading {manual}"))?;
    let ours = scenario::run(chip, function)?;

    let differences = difference::find(&ours, &linux);
    let problems = table::check(&table::parse(&manual)?, chip, function, &differences);
    ensure!(
        problems.is_empty(),
        "docs/bring-up.md does not hold:\n{}",
        problems.join("\n")
    );
    println!(
        "{} commands of ours against {} of Linux: {} differences, each with its reason",
        ours.start.len() + ours.work.len() + ours.stop.len(),
        linux.len(),
        differences.len()
    );
    Ok(())
}
