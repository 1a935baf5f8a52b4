//! Dump records as a report for the person on call.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use bnxt_diag::dump::{Dump, FieldValue};
use bnxt_diag::{Field, MrRecord, QpRecord, QueueRecord};

use crate::output::{indent, row, table};

const LABEL_WIDTH: usize = 8;
/// With the margin and the label, this fills 80 columns.
const TEXT_WIDTH: usize = 70;
/// Numbers from here up are more often addresses and keys than sizes.
const HEX_FROM: u64 = 1 << 20;
const BYTES_PER_LINE: usize = 16;

pub(crate) fn render(dump: &Dump, now: SystemTime, with_entries: bool) -> String {
    let qps = dump
        .entries
        .iter()
        .map(|qp| (qp.time, describe_qp(qp, with_entries)));
    let regions = dump
        .memory_regions
        .iter()
        .map(|mr| (mr.time, describe_mr(mr)));
    let mut records: Vec<_> = qps.chain(regions).collect();
    records.sort_by_key(|&(time, _)| time);
    let dated = records
        .into_iter()
        .map(|(time, text)| format!("{}\n{text}", date(time, now)));
    // The summary comes last, where a long report leaves the reader.
    dated
        .chain([summary(dump)])
        .collect::<Vec<_>>()
        .join("\n\n")
}

fn date(time: SystemTime, now: SystemTime) -> String {
    let age = now.duration_since(time).unwrap_or_default().as_secs();
    let age = humantime::format_duration(Duration::from_secs(age));
    format!("{}, {age} ago", humantime::format_rfc3339_millis(time))
}

fn peer(qp: &QpRecord) -> String {
    qp.peer
        .map(|peer| format!(" to {peer}"))
        .unwrap_or_default()
}

fn describe_qp(qp: &QpRecord, with_entries: bool) -> String {
    let remote = (qp.dest_qpn != 0).then(|| format!(" (its QP {})", qp.dest_qpn));
    let outcome = match qp.had_error() {
        true => format!(
            "failed with {} (vendor status {})",
            qp.status.name(),
            qp.vendor_status
        ),
        false => "was closed without an error".to_owned(),
    };
    let name = format!("{} QP {}", qp.qp_type.to_uppercase(), qp.qpn);
    let mut lines = vec![format!(
        "{name}{}{} {outcome}",
        peer(qp),
        remote.unwrap_or_default()
    )];
    let mut add = |label: &str, text: String| lines.extend(labelled(label, &text));
    if qp.had_error() {
        add("Cause", wrap(qp.status.cause()));
        add("Remedy", wrap(qp.status.remedy()));
    }
    add("Detail", wrap(qp.detail.as_deref().unwrap_or_default()));
    add(
        "Flushed",
        format!("{} work request{}", qp.flushed, plural(qp.flushed as usize)),
    );
    let settings = format!(
        "state {}, path MTU {}, {} WQEs\nsend CQ {}, receive CQ {}, handle {:#x}",
        qp.state, qp.mtu, qp.wqe_mode, qp.send_cq, qp.recv_cq, qp.handle
    );
    add("QP", settings);
    if let (Some(core), Some(cache)) = (qp.core, &qp.cache) {
        add(
            "L3",
            wrap(&format!("core {core} held {}", super::cmt::describe(cache))),
        );
    }
    add("WQE", fields(&qp.wqe));
    add("CQE", fields(&qp.cqe));
    add("Queues", queues(&qp.queues));
    for queue in qp.queues.iter().filter(|_| with_entries) {
        add(&queue.name, entries(queue));
    }
    lines.join("\n")
}

fn describe_mr(mr: &MrRecord) -> String {
    let MrRecord {
        mr_type,
        size,
        lkey,
        rkey,
        ..
    } = mr;
    format!(
        "Memory region ({mr_type}) of {size} bytes was destroyed: lkey {lkey:#x}, rkey {rkey:#x}"
    )
}

/// `text` in a column to the right of `label`; nothing if there is no text.
fn labelled(label: &str, text: &str) -> Option<String> {
    let body = indent(2 + LABEL_WIDTH, text);
    Some(format!(
        "  {label:LABEL_WIDTH$}{}",
        body.get(2 + LABEL_WIDTH..)?
    ))
}

fn wrap(text: &str) -> String {
    let mut lines: Vec<String> = Vec::new();
    for word in text.split_whitespace() {
        match lines.last_mut() {
            Some(line) if line.len() + 1 + word.len() <= TEXT_WIDTH => *line += &format!(" {word}"),
            _ => lines.push(word.to_owned()),
        }
    }
    lines.join("\n")
}

fn fields(fields: &[Field]) -> String {
    let pairs = fields.iter().map(|Field { name, value }| match value {
        FieldValue::Number(number @ HEX_FROM..) => format!("{name}={number:#x} "),
        FieldValue::Number(number) => format!("{name}={number} "),
        FieldValue::Text(text) => format!("{name}={text} "),
    });
    wrap(&pairs.collect::<String>())
}

fn queues(queues: &[QueueRecord]) -> String {
    let mut rows = vec![row![
        "name", "depth", "stride", "level", "producer", "consumer"
    ]];
    rows.extend(
        queues
            .iter()
            .map(|q| row![q.name, q.depth, q.stride, q.level, q.producer, q.consumer]),
    );
    if queues.is_empty() {
        String::new()
    } else {
        table("<>>>>>", &rows)
    }
}

/// Each entry under its index in the ring.
fn entries(queue: &QueueRecord) -> String {
    let mut rows = Vec::new();
    let entries = queue.entries.chunks(queue.stride.max(1) as usize);
    for (index, entry) in (u64::from(queue.first)..).zip(entries) {
        let mut label = format!("[{}]", index % u64::from(queue.depth.max(1)));
        for line in entry.chunks(BYTES_PER_LINE) {
            let bytes: String = line.iter().map(|byte| format!("{byte:02x} ")).collect();
            rows.push(row![std::mem::take(&mut label), bytes]);
        }
    }
    table("", &rows)
}

fn plural(count: usize) -> &'static str {
    if count == 1 { "" } else { "s" }
}

fn summary(dump: &Dump) -> String {
    let mut groups = BTreeMap::<_, usize>::new();
    for qp in dump.entries.iter().filter(|qp| qp.had_error()) {
        *groups.entry((qp.status.name(), peer(qp))).or_default() += 1;
    }
    let mut text = match groups.values().sum() {
        0 => "No QP errors.".to_owned(),
        errors => format!("{errors} QP error{}:", plural(errors)),
    };
    for ((status, peer), count) in groups {
        text += &format!("\n  {count} {status}{peer}");
    }
    if dump.overwritten > 0 {
        text += &format!("\nOlder records overwritten: {}.", dump.overwritten);
    }
    if dump.unknown > 0 {
        text += &format!(
            "\nRecords that only a newer pmd-ctl can show: {}.",
            dump.unknown
        );
    }
    text
}
