//! `doctor --probe`: a trial of the card, and the one file that shows where it stopped.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result};
use bnxt_vfio::Problem;
use bnxt_vfio::host::{Finding, Host, Verdict};
use nix::sys::utsname::uname;
use pmd::internal::{DeviceName, Probe};

use crate::output::note;

/// Tries the card, and saves the outcome in `path` after the text of the host's `checks`.
pub(super) fn run(
    host: &Host,
    device: DeviceName,
    checks: &str,
    path: &Path,
) -> Result<Vec<Finding>> {
    let unwritable = || {
        format!(
            "cannot write {}; name another file with --report",
            path.display()
        )
    };
    let mut report = File::create(path).with_context(unwritable)?;
    // On disk before the card is touched, in case the machine does not survive that.
    write_heading(&mut report, checks).with_context(unwritable)?;

    let device = match device {
        DeviceName::Automatic => host.only_bound().map(|card| DeviceName::Pci(card.address)),
        named => Ok(named),
    };
    let outcome = device.clone().and_then(|device| {
        note(format_args!(
            "Probing {device}; waiting for its link can take some seconds."
        ));
        let mend = "Mend that, and probe again";
        pmd::internal::probe(&device).map_err(|error| Problem::new(error.to_string(), mend))
    });
    let verdicts = match outcome {
        Ok(probe) => report
            .write_all(probe.to_string().as_bytes())
            .map(|()| verdicts(&probe, path)),
        Err(problem) => writeln!(report, "FAILED opening the card\n\n{problem}")
            .map(|()| vec![Verdict::Failure(problem)]),
    };
    let verdicts = verdicts.with_context(unwritable)?;
    note(format_args!("The report is in {}.", path.display()));

    let device = match device {
        Ok(DeviceName::Pci(address)) => Some(address),
        _ => None,
    };
    Ok(verdicts
        .into_iter()
        .map(|verdict| Finding {
            check: "probe",
            device,
            verdict,
        })
        .collect())
}

fn write_heading(report: &mut File, checks: &str) -> io::Result<()> {
    let system = uname()?;
    writeln!(
        report,
        "bnxt-pmd {} probe report, {}\nLinux {} on {}\n\n{checks}\n",
        env!("CARGO_PKG_VERSION"),
        humantime::format_rfc3339_seconds(SystemTime::now()),
        system.release().display(),
        system.machine().display(),
    )?;
    // A pipe or a terminal has nothing to put on disk.
    report.sync_all().or_else(|error| match error.kind() {
        io::ErrorKind::InvalidInput => Ok(()),
        _ => Err(error),
    })
}

/// One verdict for each stage that was begun.
fn verdicts(probe: &Probe, path: &Path) -> Vec<Verdict> {
    let passed = probe
        .stages
        .iter()
        .map(|&stage| Verdict::Good(stage.to_owned()));
    let mut verdicts: Vec<_> = passed.collect();
    if let Some(error) = &probe.error {
        verdicts.pop();
        let remedy = format!(
            "If that does not help, send {} with a bug report",
            path.display()
        );
        verdicts.push(Verdict::Failure(Problem::new(error.to_string(), remedy)));
    } else if !probe.link.up {
        let remedy = "Check the cable and the switch's port";
        verdicts.push(Verdict::Warning(Problem::new("the link is down", remedy)));
    }
    verdicts
}
