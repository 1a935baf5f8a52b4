//! `stats` and `metrics`.

use std::time::Duration;

use anyhow::Result;
use bnxt_diag::control::Client;
use bnxt_diag::{Buffers, Class, CoreStats, Counter, DropReason, Stats, Tally};
use serde_json::json;

use super::rates::{Flow, Rates, Sample};
use super::{Common, cmt};
use crate::interrupt::{Interrupt, parse_duration};
use crate::output::{indent, or_dash, print, print_json, row, scaled, table};

const LINES_PER_HEADING: u64 = 20;

#[derive(Debug, clap::Args)]
pub(super) struct Args {
    /// Print rates at this interval until Ctrl-C; with --json, one object each time
    #[arg(short, long, value_name = "SECONDS", value_parser = parse_duration)]
    interval: Option<Duration>,

    /// Stop after this many intervals
    #[arg(short, long, value_name = "N", requires = "interval")]
    count: Option<u64>,

    /// Show counters that are zero too
    #[arg(short, long, conflicts_with = "interval")]
    all: bool,
}

pub(super) fn run(common: &Common, args: &Args) -> Result<()> {
    let mut client = common.connect()?;
    match args.interval {
        Some(interval) => watch(&mut client, interval, args.count, common.json),
        None if common.json => print_json(&client.stats()?),
        None => print(totals(&client.stats()?, args.all)),
    }
}

fn watch(client: &mut Client, interval: Duration, count: Option<u64>, json: bool) -> Result<()> {
    let interrupt = Interrupt::catch(None)?;
    let line = |cells: Vec<String>| {
        cells
            .iter()
            .map(|cell| format!("{cell:>8}"))
            .collect::<String>()
    };
    let mut before = client.stats()?;
    for index in 0..count.unwrap_or(u64::MAX) {
        if !json && index % LINES_PER_HEADING == 0 {
            print(line([Flow::headings(), row!["RETX/s"]].concat()))?;
        }
        if !interrupt.sleep(interval) {
            break;
        }
        let stats = client.stats()?;
        let rates = Rates::between(&before, &stats);
        if json {
            print_json(&Sample {
                stats: &stats,
                rates: &rates,
            })?;
        } else {
            let retransmissions = or_dash(rates.retransmissions.map(scaled));
            print(line([rates.total.cells(), row![retransmissions]].concat()))?;
        }
        before = stats;
    }
    Ok(())
}

fn totals(stats: &Stats, with_zeros: bool) -> String {
    use Counter::{RxBytes, RxPackets, TxBytes, TxPackets};
    let total = &stats.total;
    let traffic = |name: &str, packets, bytes, completions: bnxt_diag::Completions| {
        let [success, flush, error] = Class::ALL.map(|class| completions.of(class));
        row![
            name,
            total.counter(packets),
            total.counter(bytes),
            success,
            flush,
            error
        ]
    };
    let rows = [
        row!["", "PACKETS", "BYTES", "SUCCESS", "FLUSH", "ERROR"],
        traffic("send", TxPackets, TxBytes, total.send_completions),
        traffic("receive", RxPackets, RxBytes, total.receive_completions),
    ];
    let section = |title: &str, counts: Vec<(&str, u64, &str)>| {
        let shown = counts
            .into_iter()
            .filter(|&(_, count, _)| with_zeros || count > 0);
        let rows: Vec<_> = shown
            .map(|(name, count, help)| row![name, count, help])
            .collect();
        match rows.is_empty() {
            true => format!("{title}: none"),
            false => format!("{title}:\n{}", indent(2, &table("<>", &rows))),
        }
    };
    let drops = total
        .drops
        .iter()
        .map(|(name, &count)| (&**name, count, explain_drop(name)));
    let events = Counter::ALL
        .iter()
        .filter(|c| ![TxPackets, TxBytes, RxPackets, RxBytes].contains(c));
    let events = events.map(|&counter| (counter.name(), total.counter(counter), ""));
    let device = stats
        .device
        .iter()
        .map(|(name, &count)| (&**name, count, ""));
    let mut sections = vec![
        table("<>>>>>", &rows) + "\n",
        buffers(total),
        cache_occupancy(stats),
        section("drops", drops.collect()),
        section("events", events.collect()),
        section("device counters", device.collect()),
    ];
    let elsewhere = [
        (
            "kernel_socket_drops",
            stats.kernel_socket_drops,
            "A program's UDP socket was full, on any interface; `ss -uanmp` shows whose.",
        ),
        (
            "log_lines_dropped",
            stats.log_lines_dropped,
            "The log's reader had stalled, or its disk was full.",
        ),
    ];
    if with_zeros || elsewhere.iter().any(|&(_, count, _)| count > 0) {
        sections.push(section("other losses", elsewhere.into()));
    }
    sections.extend(dump_hint(stats));
    sections.join("\n")
}

pub(super) fn explain_drop(name: &str) -> &'static str {
    DropReason::from_name(name).map_or("", DropReason::help)
}

pub(super) fn buffers(tally: &Tally) -> String {
    let Buffers {
        total,
        free,
        posted,
    } = tally.buffers;
    format!("buffers: {total} in all, {free} free, {posted} posted")
}

pub(super) fn cache_occupancy(stats: &Stats) -> String {
    let described = |core: &CoreStats| Some((core.core, cmt::describe(core.cache.as_ref()?)));
    let cores: Vec<_> = stats.cores.iter().filter_map(described).collect();
    let unmeasured = |core: &CoreStats| {
        core.cache
            .as_ref()
            .is_none_or(|cache| cache.error.is_some())
    };
    match &cores[..] {
        [] => "L3 occupancy: not measured".to_owned(),
        [(_, reason), ..] if stats.cores.iter().all(unmeasured) => {
            // Most machines cannot measure it, and need not be told why at length each time.
            let gist: Vec<_> = reason.split(": ").take(2).collect();
            format!("L3 occupancy: {}", gist.join(": "))
        }
        _ => {
            let lines = cores
                .iter()
                .map(|(core, text)| format!("\n  core {core}: {text}"));
            format!("L3 occupancy:{}", lines.collect::<String>())
        }
    }
}

pub(super) fn dump_hint(stats: &Stats) -> Option<String> {
    let count = stats.dump_records;
    (count > 0).then(|| format!("dump records: {count}; see `pmd-ctl dump qp-errors`"))
}

pub(super) fn metrics(common: &Common) -> Result<()> {
    let mut client = common.connect()?;
    let text = bnxt_diag::metrics::render(&client.status()?, &client.stats()?);
    if common.json {
        print_json(&json!({ "metrics": text }))
    } else {
        print(text.trim_end())
    }
}
