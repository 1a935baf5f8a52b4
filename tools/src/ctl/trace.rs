//! `trace`.

use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use bnxt_diag::{Class, Direction, TraceClasses, TraceRecord};
use serde_json::json;

use super::Common;
use crate::interrupt::{Interrupt, parse_duration};
use crate::output::{note, print, print_json};

const READ_PERIOD: Duration = Duration::from_millis(5);
/// One JSON object has to end, and is held in memory until it does.
const JSON_DURATION: Duration = Duration::from_secs(1);
const JSON_RECORDS: usize = 1_000_000;

#[derive(Debug, clap::Args)]
pub(super) struct Args {
    /// Switch these on and print their completions until Ctrl-C. With none, print what the rings
    /// already hold
    #[arg(value_name = "CLASS", ignore_case = true, value_delimiter = ',')]
    classes: Vec<Choice>,

    /// Only sends
    #[arg(long)]
    send: bool,

    /// Only receives
    #[arg(long, alias = "recv")]
    receive: bool,

    /// Stop after this many records
    #[arg(short, long, value_name = "N")]
    count: Option<usize>,

    /// Stop after this long [default with --json: 1]
    #[arg(short = 'D', long, value_name = "SECONDS", value_parser = parse_duration)]
    duration: Option<Duration>,

    /// Leave exactly these classes on, and return; at the start, only error is on
    #[arg(long, conflicts_with_all = ["count", "duration"])]
    set: bool,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Choice {
    /// Work that was done
    Success,
    /// Work handed back because its QP had stopped
    Flush,
    /// Work that failed
    Error,
}

impl Args {
    /// These classes, in the directions that were asked for.
    fn select(&self, classes: impl Iterator<Item = Class>) -> TraceClasses {
        let wanted = [self.send || !self.receive, self.receive || !self.send];
        let directions = || Direction::ALL.into_iter().filter(|&d| wanted[d as usize]);
        classes
            .flat_map(|class| directions().map(move |d| (d, class)))
            .collect::<Vec<_>>()
            .into()
    }

    fn named(&self) -> TraceClasses {
        self.select(self.classes.iter().map(|choice| match choice {
            Choice::Success => Class::Success,
            Choice::Flush => Class::Flush,
            Choice::Error => Class::Error,
        }))
    }
}

fn names(classes: TraceClasses) -> Vec<String> {
    let name =
        |(direction, class): (Direction, Class)| format!("{}_{}", direction.name(), class.name());
    classes.iter().map(name).collect()
}

fn announce(classes: TraceClasses) -> String {
    match classes {
        TraceClasses::NONE => "Classes on: none".to_owned(),
        _ => format!("Classes on: {}", names(classes).join(", ")),
    }
}

pub(super) fn run(common: &Common, args: &Args) -> Result<()> {
    let mut client = common.connect()?;
    let named = args.named();
    let standing = client.trace_classes(args.set.then_some(named))?;
    if args.set {
        let classes = json!({ "classes": names(standing) });
        return if common.json {
            print_json(&classes)
        } else {
            print(announce(standing))
        };
    }
    let is_history = args.classes.is_empty();
    let shown = if is_history {
        args.select(Class::ALL.into_iter())
    } else {
        named
    };
    let follows = !is_history || args.duration.is_some();
    let limit = args.count.unwrap_or(if common.json {
        JSON_RECORDS
    } else {
        usize::MAX
    });
    let default_duration = (common.json && args.count.is_none()).then_some(JSON_DURATION);
    let interrupt = Interrupt::catch(args.duration.or(default_duration))?;
    client.start_trace(named, is_history)?;
    note(announce(standing.union(named)));

    let (mut kept, mut count, mut overruns) = (Vec::new(), 0, 0);
    loop {
        let is_last = !follows || !interrupt.sleep(READ_PERIOD);
        let mut batch = client.read_trace()?;
        batch
            .records
            .retain(|record| shown.contains(record.direction, record.class));
        batch.records.truncate(limit - count);
        count += batch.records.len();
        overruns += batch.overruns;
        if common.json {
            kept.append(&mut batch.records);
        } else if !batch.records.is_empty() {
            print(
                batch
                    .records
                    .iter()
                    .map(describe)
                    .collect::<Vec<_>>()
                    .join("\n"),
            )?;
        }
        if is_last || count == limit {
            break;
        }
    }
    note(format!(
        "Records: {count}; overwritten before they were read: {overruns}"
    ));
    if common.json {
        let classes = names(standing.union(named));
        print_json(&json!({ "classes": classes, "overruns": overruns, "records": kept }))?;
    }
    Ok(())
}

fn describe(record: &TraceRecord) -> String {
    let thread = record
        .core
        .map_or_else(|| "control".to_owned(), |core| format!("core {core}"));
    let (direction, class) = (record.direction.name(), record.class.name());
    let mut line = format!(
        "{thread} {direction:7} {class:7} cq={} id={:#x}",
        record.cq, record.completion
    );
    if let &TraceRecord {
        qpn: Some(qpn),
        status: Some(status),
        vendor_status: Some(vendor),
        time_ns: Some(time_ns),
        ..
    } = record
    {
        let time = humantime::format_rfc3339_micros(UNIX_EPOCH + Duration::from_nanos(time_ns));
        line += &format!(
            " qpn={qpn} status={} vendor_status={vendor} time={time}",
            status.name()
        );
    }
    line
}
