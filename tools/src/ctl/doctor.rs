//! `doctor`: every check of the host at once, each problem with what mends it.

use std::path::PathBuf;

use anyhow::{Result, bail};
use bnxt_vfio::host::{Finding, Host, Verdict};
use pmd::internal::DeviceName;
use serde::Serialize;
use serde_json::json;

use super::{Common, cmt, hugepages, probe};
use crate::output::{WrongUsage, print, print_json};

/// Covers one core with the default pools, and the firmware's context memory.
const USUAL_MEMORY: u64 = 128 << 20;

#[derive(Debug, clap::Args)]
pub(super) struct Args {
    /// A PCI address or an interface name, or `sim` [default: the cards bound to vfio-pci, or else all]
    device: Option<String>,

    /// Also reset the card, bring it up to a loopback packet, and save a report
    #[arg(long)]
    probe: bool,

    /// Where to save the probe's report
    #[arg(
        long,
        value_name = "FILE",
        default_value = "pmd-probe.txt",
        requires = "probe"
    )]
    report: PathBuf,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    Warning,
    Failure,
}

/// A finding in JSON.
#[derive(Serialize)]
struct Check {
    name: &'static str,
    device: Option<String>,
    status: Status,
    message: String,
    remedy: Option<String>,
    command: Option<String>,
}

impl From<Finding> for Check {
    fn from(finding: Finding) -> Self {
        let (status, message, remedy, command) = match finding.verdict {
            Verdict::Good(seen) => (Status::Ok, seen, None, None),
            Verdict::Warning(p) => (Status::Warning, p.cause, Some(p.remedy), p.command),
            Verdict::Failure(p) => (Status::Failure, p.cause, Some(p.remedy), p.command),
        };
        Self {
            name: finding.check,
            device: finding.device.map(|address| address.to_string()),
            status,
            message,
            remedy,
            command: command.as_deref().map(hugepages::runnable),
        }
    }
}

impl Check {
    fn lines(&self) -> String {
        let mark = match self.status {
            Status::Ok => "ok",
            Status::Warning => "warn",
            Status::Failure => "FAIL",
        };
        let heading = format!("  {mark:4}  {:9}  ", self.name);
        let margin = " ".repeat(heading.len());
        let advice = match (&self.remedy, &self.command) {
            (Some(remedy), Some(command)) => format!("\n{margin}{remedy}:\n{margin}  $ {command}"),
            (Some(remedy), None) => format!("\n{margin}{remedy}."),
            (None, _) => String::new(),
        };
        format!("{heading}{}{advice}", self.message)
    }
}

pub(super) fn run(common: &Common, args: &Args) -> Result<()> {
    let host = Host::this();
    let device = args
        .device
        .as_deref()
        .map(|name| identify(&host, name))
        .transpose()?
        .unwrap_or_default();
    let mut findings = survey(&host, &device)?;
    findings.push(cmt::finding(common));
    let mut checks: Vec<_> = findings.into_iter().map(Check::from).collect();
    if args.probe {
        let findings = probe::run(&host, device, &text(&checks), &args.report)?;
        checks.extend(findings.into_iter().map(Check::from));
    }
    let failures = checks
        .iter()
        .filter(|check| check.status == Status::Failure)
        .count();
    if common.json {
        print_json(&json!({ "ok": failures == 0, "checks": checks }))?;
    } else {
        print(text(&checks))?;
    }
    match failures {
        0 => Ok(()),
        1 => bail!("1 problem must be mended"),
        _ => bail!("{failures} problems must be mended"),
    }
}

fn identify(host: &Host, name: &str) -> Result<DeviceName> {
    match name.parse() {
        Ok(device) => Ok(device),
        Err(error) if name.starts_with("sim:") => Err(WrongUsage(error.to_string()).into()),
        Err(_) => Ok(DeviceName::Pci(host.find(name)?.address)),
    }
}

fn survey(host: &Host, device: &DeviceName) -> Result<Vec<Finding>> {
    Ok(match device {
        DeviceName::Automatic => host.survey(None, USUAL_MEMORY),
        DeviceName::Pci(address) => host.survey(Some(host.function(*address)?), USUAL_MEMORY),
        DeviceName::Simulated(_) => vec![Finding {
            check: "card",
            device: None,
            verdict: Verdict::Good("a software NIC needs nothing of the host".to_owned()),
        }],
    })
}

fn text(checks: &[Check]) -> String {
    let section = |checks: &[Check]| {
        let title = checks[0].device.as_deref().unwrap_or("This host");
        let lines: Vec<_> = checks.iter().map(Check::lines).collect();
        format!("{title}\n{}", lines.join("\n"))
    };
    let sections = checks.chunk_by(|one, next| one.device == next.device);
    sections.map(section).collect::<Vec<_>>().join("\n")
}
