//! `cmt`: L3 occupancy and memory bandwidth, with no running instance.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use bnxt_diag::CacheOccupancy;
use bnxt_diag::control::{self, Client};
use bnxt_perfmon::{
    Counters, Group, MAX_COUNTER_GAP, Monitor, Options, Reading, Source, Target, Traffic,
};
use bnxt_vfio::Problem;
use bnxt_vfio::host::{Finding, Verdict};
use indicatif::HumanBytes;
use serde_json::{Value, json};

use super::Common;
use crate::daemon::values::cpu_range;
use crate::interrupt::{Interrupt, parse_duration};
use crate::output::{note, or_dash, print, print_json, row, table};

/// A new group holds only what it fills from now on, so a single reading waits this long.
const SETTLING_TIME: Duration = Duration::from_secs(1);
const TRAFFIC: [(Traffic, &str, &str); 2] = [
    (Traffic::Total, "total_bandwidth", "TOTAL/s"),
    (Traffic::Local, "local_bandwidth", "LOCAL/s"),
];

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum SourceChoice {
    /// resctrl where it is mounted, else msr with a warning
    Auto,
    /// The CPU's registers; needs root, and taints the kernel
    Msr,
    /// The kernel's resctrl file system
    Resctrl,
}

#[derive(Debug, clap::Args)]
pub(super) struct Args {
    /// Measure this process's threads (needs resctrl)
    #[arg(long, group = "target")]
    pid: Option<u32>,

    /// Measure whatever runs on these CPUs, such as 2,4-7
    #[arg(long, group = "target", value_name = "LIST", value_parser = parse_cpus)]
    cpus: Option<Target>,

    /// Read a resctrl group that exists [default: /, the root group]
    #[arg(long, group = "target", value_name = "NAME")]
    group: Option<String>,

    /// Where the counts come from
    #[arg(long, value_enum, default_value = "auto")]
    source: SourceChoice,

    /// Where resctrl is [default: where it is mounted]
    #[arg(long, value_name = "DIR")]
    resctrl: Option<PathBuf>,

    /// How long a read waits for its domains
    #[arg(long, value_name = "SECONDS", default_value = "100ms", value_parser = parse_duration)]
    deadline: Duration,

    /// Read at this interval until Ctrl-C, with memory bandwidth; with --json, one object each time
    #[arg(short, long, value_name = "SECONDS", value_parser = parse_duration)]
    interval: Option<Duration>,

    /// Stop after this many intervals
    #[arg(short, long, value_name = "N", requires = "interval")]
    count: Option<u64>,
}

fn parse_cpus(text: &str) -> Result<Target, String> {
    let mut cpus = BTreeSet::new();
    for range in text.trim().trim_end_matches(',').split(',') {
        cpus.extend(cpu_range(range.trim())?);
    }
    Ok(Target::Cpus(cpus.into_iter().collect()))
}

pub(super) fn run(common: &Common, args: &Args) -> Result<()> {
    let root = || Target::Group(args.group.clone().unwrap_or_else(|| "/".to_owned()));
    let target = args
        .cpus
        .clone()
        .or(args.pid.map(Target::Process))
        .unwrap_or_else(root);
    let mut polling_cpus = polling_cpus(common);
    if let Target::Cpus(cpus) = &target {
        polling_cpus.extend(cpus);
    }
    let source = match args.source {
        SourceChoice::Auto => None,
        SourceChoice::Msr => Some(Source::Msr),
        SourceChoice::Resctrl => Some(Source::Resctrl),
    };
    let options = Options {
        source,
        resctrl: args.resctrl.clone(),
        polling_cpus,
        deadline: args.deadline,
    };
    let monitor = Monitor::open(&options)?;
    monitor
        .warnings()
        .iter()
        .for_each(|warning| note(format_args!("warning: {warning}")));

    // Before the group, which a signal would otherwise leave behind.
    let interrupt = Interrupt::catch(None)?;
    let group = monitor.watch(&target)?;
    let mut complete = true;
    let mut show = |rates: Vec<Option<Reading>>| {
        let sample = Sample {
            source: monitor.source(),
            occupancy: group.occupancy(),
            rates,
        };
        complete &= sample.occupancy.is_complete();
        match (common.json, args.interval) {
            (true, _) => print_json(&sample.json()),
            (false, Some(_)) => print(sample.text() + "\n"),
            (false, None) => print(sample.text()),
        }
    };
    if let Some(interval) = args.interval {
        for _ in 0..args.count.unwrap_or(u64::MAX) {
            let Some(rates) = measure_rates(&group, interval, &interrupt) else {
                break;
            };
            show(rates)?;
        }
    } else {
        if !matches!(target, Target::Group(_)) {
            interrupt.sleep(SETTLING_TIME);
        }
        show(Vec::new())?;
    }
    ensure!(
        complete,
        "the reading is partial, as a domain gave no figure"
    );
    Ok(())
}

/// Waits out `interval`, and measures each of [`TRAFFIC`] over as much of its end as no counter
/// can wrap twice in. `None` if interrupted.
fn measure_rates(
    group: &Group,
    interval: Duration,
    interrupt: &Interrupt,
) -> Option<Vec<Option<Reading>>> {
    let look = || TRAFFIC.map(|(traffic, ..)| group.counters(traffic));
    let window = interval.min(MAX_COUNTER_GAP);
    let before = interrupt.sleep(interval - window).then(look)?;
    let after = interrupt.sleep(window).then(look)?;
    let rate = |(after, before): (Option<Counters>, _)| Some(after?.rate_since(&before?));
    Some(after.into_iter().zip(before).map(rate).collect())
}

struct Sample {
    source: Source,
    occupancy: Reading,
    /// For each of [`TRAFFIC`] that the CPU counts; empty in a single reading.
    rates: Vec<Option<Reading>>,
}

impl Sample {
    /// Each rate, with its JSON key and its heading.
    fn rates(&self) -> impl Iterator<Item = (&Reading, &'static str, &'static str)> {
        let named = self.rates.iter().zip(TRAFFIC);
        named.filter_map(|(rate, (_, key, heading))| Some((rate.as_ref()?, key, heading)))
    }

    fn json(&self) -> Value {
        let mut object = json!(CacheOccupancy::from(&self.occupancy));
        object["source"] = self.source.to_string().into();
        for (rate, key, _) in self.rates() {
            object[key] = bandwidth_json(rate);
        }
        object
    }

    fn text(&self) -> String {
        let columns: Vec<_> = [(&self.occupancy, "", "OCCUPANCY")]
            .into_iter()
            .chain(self.rates())
            .collect();
        let mut rows = vec![row!["L3"]];
        rows.extend(self.occupancy.domains.iter().map(|(id, _)| row![id]));
        rows.push(row!["all"]);
        for (reading, _, heading) in columns {
            let figures = reading.domains.iter().map(|(_, figure)| match figure {
                Ok(bytes) => HumanBytes(*bytes).to_string(),
                Err(error) => error.name().to_owned(),
            });
            let cells = [heading.to_owned()]
                .into_iter()
                .chain(figures)
                .chain([sum(&reading.into())]);
            rows.iter_mut()
                .zip(cells)
                .for_each(|(row, cell)| row.push(cell));
        }
        let reasons = self
            .occupancy
            .domains
            .iter()
            .filter_map(|(id, figure)| figure.err().map(|error| format!("\nL3 {id}: {error}")));
        format!(
            "{}\nsource: {}{}",
            table("<>>>", &rows),
            self.source,
            reasons.collect::<String>()
        )
    }
}

/// The form of an occupancy, with keys that name the unit.
fn bandwidth_json(rate: &Reading) -> Value {
    let domains = rate.domains.iter().map(|(id, figure)| match figure {
        Ok(rate) => json!({ "id": id, "bytes_per_s": rate }),
        Err(error) => json!({ "id": id, "error": error.name() }),
    });
    json!({
        "complete": rate.is_complete(),
        "total_bytes_per_s": rate.total(),
        "domains": domains.collect::<Value>(),
    })
}

/// A reading's sum in one cell.
pub(super) fn sum(occupancy: &CacheOccupancy) -> String {
    let mark = if occupancy.complete { "" } else { " (partial)" };
    or_dash(
        occupancy
            .total_bytes
            .map(|bytes| format!("{}{mark}", HumanBytes(bytes))),
    )
}

/// A reading in one line, with the domains that are missing from it.
pub(super) fn describe(occupancy: &CacheOccupancy) -> String {
    if let Some(reason) = &occupancy.error {
        return format!("not measured: {reason}");
    }
    let missing = occupancy
        .domains
        .iter()
        .filter_map(|domain| Some(format!("; L3 {}: {}", domain.id, domain.error.as_ref()?)));
    sum(occupancy) + &missing.collect::<String>()
}

/// The CPUs of the running instances that answer.
fn polling_cpus(common: &Common) -> Vec<usize> {
    let sockets = common
        .control
        .clone()
        .map_or_else(control::instances, |path| vec![path]);
    let stats = sockets
        .into_iter()
        .filter_map(|path| Client::connect(path).ok()?.stats().ok());
    stats
        .flat_map(|stats| stats.cores)
        .filter_map(|core| core.cpu)
        .collect()
}

/// For `doctor`. Nothing else depends on it, so it is never a failure.
pub(super) fn finding(common: &Common) -> Finding {
    let options = Options {
        polling_cpus: polling_cpus(common),
        ..Options::default()
    };
    let verdict = match Monitor::open(&options) {
        Err(error) => Verdict::Warning(Problem::new(
            format!("cache occupancy cannot be measured: {error}"),
            "Only that figure will be missing",
        )),
        Ok(monitor) if monitor.source() == Source::Msr => Verdict::Warning(Problem::new(
            "resctrl is not mounted, so pmd does not measure cache occupancy by default",
            "Run `mount -t resctrl resctrl /sys/fs/resctrl`, or run pmd with `--cache-source \
             msr`, which taints the kernel",
        )),
        Ok(monitor) if monitor.warnings().is_empty() => Verdict::Good(format!(
            "cache occupancy of {} L3 domains can be read through {}",
            monitor.domains().len(),
            monitor.source()
        )),
        Ok(monitor) => Verdict::Warning(Problem::new(
            monitor.warnings().join("; "),
            "Or run pmd with `--cache-source off`",
        )),
    };
    Finding {
        check: "rdt",
        device: None,
        verdict,
    }
}
