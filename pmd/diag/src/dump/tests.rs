use std::fs;
use std::path::Path;

use proptest::prelude::*;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::file::{Header, Line};
use super::writer::Copier;
use super::*;
use crate::{CompletionStatus, Error, Hub};

const VERSION_1: &str = include_str!("../../tests/fixtures/version-1/qp-dumps.jsonl");

fn qp(qpn: u32, status: CompletionStatus) -> QpRecord {
    QpRecord {
        qpn,
        status,
        ..QpRecord::default()
    }
}

fn failed(qpn: u32) -> QpRecord {
    qp(qpn, CompletionStatus::RetryExcErr)
}

fn qpns(dump: &Dump) -> Vec<u32> {
    dump.entries.iter().map(|entry| entry.qpn).collect()
}

fn directory_with(contents: impl AsRef<[u8]>) -> TempDir {
    let directory = TempDir::new().unwrap();
    fs::write(directory.path().join(FILE_NAME), contents).unwrap();
    directory
}

fn run_and_record(directory: &Path, qpn: u32) {
    let hub = Hub::new();
    let _writer = FileWriter::start(hub.clone(), directory).unwrap();
    hub.record_qp(failed(qpn));
}

#[test]
fn the_level_chooses_what_is_kept() {
    let levels = [
        (DumpLevel::None, vec![], 0),
        (DumpLevel::Err, vec![3], 0),
        (DumpLevel::All, vec![1, 2, 3], 1),
    ];
    assert_eq!(Hub::new().dump_level(), DumpLevel::Err);
    for (level, kept, regions) in levels {
        let hub = Hub::new();
        hub.set_dump_level(level);
        hub.record_qp(qp(1, CompletionStatus::Success));
        hub.record_qp(qp(2, CompletionStatus::WrFlushErr));
        hub.record_qp(failed(3));
        hub.record_mr("mr", 1, 2, 4096);
        assert_eq!(qpns(&hub.dump()), kept);
        assert_eq!(hub.dump().memory_regions.len(), regions);
    }
}

#[test]
fn copies_of_queues_are_bounded() {
    let hub = Hub::new();
    let mut record = failed(1);
    record.queues.push(QueueRecord {
        entries: vec![0; 1 << 20],
        ..QueueRecord::default()
    });
    hub.record_qp(record);
    assert_eq!(
        hub.dump().entries[0].queues[0].entries.len(),
        MAX_QUEUE_BYTES
    );
}

#[test]
fn a_version_1_file_stays_readable() {
    let stored = read_file(directory_with(VERSION_1).path()).unwrap();
    assert_eq!((stored.dump.overwritten, stored.damaged), (5, 0));
    let record = &stored.dump.entries[0];
    assert_eq!((record.qpn, record.dest_qpn, record.flushed), (18, 7, 3));
    assert_eq!(record.peer, Some([192, 0, 2, 2].into()));
    assert_eq!(record.status, CompletionStatus::RetryExcErr);
    assert_eq!(record.wqe[0], Field::text("wqe_type", "send"));
    assert_eq!(record.cqe[1], Field::number("status", 10));
    assert_eq!(record.queues[0].entries[..4], [0, 1, 3, 0]);
    assert_eq!(stored.dump.memory_regions[0].size, 65536);
}

/// Whether `new` has all that `old` has. Only objects may have grown.
fn contains(new: &Value, old: &Value) -> bool {
    match (new, old) {
        (Value::Object(new), Value::Object(old)) => old
            .iter()
            .all(|(key, old)| new.get(key).is_some_and(|new| contains(new, old))),
        (Value::Array(new), Value::Array(old)) => {
            new.len() == old.len() && new.iter().zip(old).all(|(new, old)| contains(new, old))
        }
        _ => new == old,
    }
}

/// Reading alone would miss a renamed field, which silently takes its default.
#[test]
fn each_version_1_line_is_written_again_with_all_that_it_had() {
    for (number, line) in VERSION_1.lines().enumerate() {
        let again = match number {
            0 => json!(serde_json::from_str::<Header>(line).unwrap()),
            _ => json!(serde_json::from_str::<Line<Record>>(line).unwrap()),
        };
        let original = serde_json::from_str(line).unwrap();
        assert!(contains(&again, &original), "{line}\nbecame\n{again}");
    }
}

#[test]
fn a_torn_last_record_is_skipped_and_the_next_run_carries_on() {
    let last_line = VERSION_1.trim_end().rfind('\n').unwrap() + 1;
    for cut in [last_line + 1, last_line + 40, VERSION_1.len() - 2] {
        let directory = directory_with(&VERSION_1[..cut]);
        let stored = read_file(directory.path()).unwrap();
        assert_eq!((qpns(&stored.dump), stored.damaged), (vec![18, 19], 1));

        run_and_record(directory.path(), 99);
        let stored = read_file(directory.path()).unwrap();
        assert_eq!((qpns(&stored.dump), stored.damaged), (vec![18, 19, 99], 0));
    }
}

#[test]
fn the_file_stays_bounded_and_counts_what_it_loses() {
    const LIMIT: u64 = 64 << 10;
    let directory = TempDir::new().unwrap();
    let hub = Hub::new();
    let mut copier = Copier::new(hub.clone(), directory.path(), LIMIT);
    for burst in [0..10, 10..1500, 1500..1600] {
        burst.clone().for_each(|qpn| hub.record_qp(failed(qpn)));
        copier.catch_up().unwrap();
        let size = fs::metadata(directory.path().join(FILE_NAME))
            .unwrap()
            .len();
        assert!(size <= LIMIT);
        let dump = read_file(directory.path()).unwrap().dump;
        assert!(dump.entries.len() >= 10);
        assert_eq!(
            qpns(&dump),
            Vec::from_iter(dump.overwritten as u32..burst.end)
        );
    }
}

#[test]
fn a_newer_or_damaged_file_is_warned_of_and_left_alone() {
    let newer = VERSION_1.replacen(r#""version":1"#, r#""version":2"#, 1);
    for (contents, message) in [(&*newer, "version 2"), ("notes\n", "not a QP dump")] {
        let (directory, hub) = (directory_with(contents), Hub::new());
        let read = read_file(directory.path()).unwrap_err();
        assert!(read.to_string().contains(message));
        let writer = FileWriter::start(hub.clone(), directory.path()).unwrap();
        hub.record_qp(failed(1));
        drop(writer);
        assert!(hub.status().warnings[0].contains(message));
        let after = fs::read_to_string(directory.path().join(FILE_NAME));
        assert_eq!(after.unwrap(), contents);
    }
}

#[test]
fn records_wait_in_memory_for_the_file_and_the_oldest_are_counted_as_they_go() {
    let (directory, hub) = (TempDir::new().unwrap(), Hub::new());
    let path = directory.path().join(FILE_NAME);
    nix::unistd::mkfifo(&path, nix::sys::stat::Mode::S_IRWXU).unwrap();
    let writer = FileWriter::start(hub.clone(), directory.path()).unwrap();
    assert!(hub.status().warnings[0].contains("not a plain file"));
    let count = RING_RECORDS as u32 + 7;
    (0..count).for_each(|qpn| hub.record_qp(failed(qpn)));
    fs::remove_file(path).unwrap();
    drop(writer);
    let dump = read_file(directory.path()).unwrap().dump;
    assert_eq!(
        (dump.overwritten, qpns(&dump)),
        (7, Vec::from_iter(7..count))
    );
    assert!(hub.status().warnings.is_empty());
}

#[test]
fn a_failed_rewrite_keeps_the_old_file_and_loses_nothing_uncounted() {
    let (directory, hub) = (directory_with(VERSION_1), Hub::new());
    let draft = directory.path().join(format!("{FILE_NAME}.new"));
    fs::create_dir(&draft).unwrap();
    let mut copier = Copier::new(hub.clone(), directory.path(), VERSION_1.len() as u64);
    hub.record_qp(failed(99));
    assert!(copier.catch_up().is_err());
    let after = fs::read_to_string(directory.path().join(FILE_NAME));
    assert_eq!(after.unwrap(), VERSION_1);

    fs::remove_dir(draft).unwrap();
    copier.catch_up().unwrap();
    let dump = read_file(directory.path()).unwrap().dump;
    assert_eq!(qpns(&dump).last(), Some(&99));
    let kept = dump.entries.len() + dump.memory_regions.len();
    assert_eq!(dump.overwritten + kept as u64, 5 + 3 + 1);
}

#[test]
fn a_file_that_is_removed_or_emptied_is_begun_again() {
    for clear in [fs::remove_file, |path| fs::write(path, "")] {
        let (directory, hub) = (directory_with(VERSION_1), Hub::new());
        let mut copier = Copier::new(hub.clone(), directory.path(), MAX_FILE_BYTES);
        copier.catch_up().unwrap();
        clear(directory.path().join(FILE_NAME)).unwrap();
        hub.record_qp(failed(99));
        copier.catch_up().unwrap();
        assert_eq!(qpns(&read_file(directory.path()).unwrap().dump), [99]);
    }
}

#[test]
fn a_record_of_a_new_kind_is_counted_apart_from_damage_and_stays_in_the_file() {
    let lines = [
        r#"{"cq":{"id":1}}"#,
        r#"{"qp":{"qpn":20,"status":"new_err","new_field":1}}"#,
        r#"{"qp":{"qpn":"damaged"}}"#,
        r#"{"overwritten":"damaged"}"#,
    ];
    let directory = directory_with(format!("{VERSION_1}{}\n", lines.join("\n")));
    run_and_record(directory.path(), 99);
    let Stored { dump, damaged } = read_file(directory.path()).unwrap();
    assert_eq!(
        (qpns(&dump), dump.unknown, damaged),
        (vec![18, 19, 20, 99], 1, 2)
    );
    assert_eq!(dump.entries[2].status, CompletionStatus::Unknown);
    assert!(dump.entries[2].had_error());
}

#[test]
fn two_instances_cannot_share_a_state_directory() {
    let directory = TempDir::new().unwrap();
    let _first = FileWriter::start(Hub::new(), directory.path()).unwrap();
    let second = FileWriter::start(Hub::new(), directory.path());
    assert!(matches!(second, Err(Error::InUse { .. })));
}

proptest! {
    #[test]
    fn damage_costs_only_the_lines_that_it_touches(at in 0..VERSION_1.len(), byte: u8) {
        let mut contents = VERSION_1.as_bytes().to_vec();
        contents[at] = byte;
        let stored = read_file(directory_with(contents).path());
        let line = VERSION_1[..at].matches('\n').count();
        if line > 0 {
            let dump = stored.unwrap().dump;
            prop_assert!(line != 1 || dump.memory_regions.len() == 1);
            prop_assert!(line != 4 || qpns(&dump) == [18, 19]);
        }
    }
}
