//! `doctor`: every check of the host at once, each problem with what mends it.

use anyhow::{Result, bail};
use bnxt_vfio::host::{Finding, Host, Verdict};
use serde::Serialize;
use serde_json::json;

use super::{Common, hugepages};
use crate::output::{print, print_json};

/// Covers one core with the default pools, and the firmware's context memory.
const USUAL_MEMORY: u64 = 128 << 20;

#[derive(Debug, clap::Args)]
pub(super) struct Args {
    /// A PCI address or an interface name [default: the cards bound to vfio-pci, or else all]
    device: Option<String>,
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
    let card = args
        .device
        .as_deref()
        .map(|name| host.find(name))
        .transpose()?;
    let mut findings = host.survey(card, USUAL_MEMORY);
    let end_of_host = findings
        .iter()
        .take_while(|finding| finding.device.is_none())
        .count();
    findings.insert(end_of_host, super::cmt::finding(common));
    let checks: Vec<_> = findings.into_iter().map(Check::from).collect();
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

fn text(checks: &[Check]) -> String {
    let section = |checks: &[Check]| {
        let title = checks[0].device.as_deref().unwrap_or("This host");
        let lines: Vec<_> = checks.iter().map(Check::lines).collect();
        format!("{title}\n{}", lines.join("\n"))
    };
    let sections = checks.chunk_by(|one, next| one.device == next.device);
    sections.map(section).collect::<Vec<_>>().join("\n")
}
