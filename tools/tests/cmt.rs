//! `pmd-ctl cmt` on resctrl trees.

use std::fs;
use std::path::Path;
use std::process::{Command, Output};

use serde_json::{Value, json};
use tempfile::TempDir;

fn cmt(tree: &Path, arguments: &str) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_pmd-ctl"));
    command
        .args(["cmt", "--deadline", "20", "--control"])
        .arg(tree.join("no-instance"));
    command
        .arg("--resctrl")
        .arg(tree)
        .args(arguments.split_whitespace())
        .output()
        .unwrap()
}

fn tree(files: &[(&str, &str)]) -> TempDir {
    let tree = TempDir::new().unwrap();
    for (name, line) in files {
        let path = tree.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{line}\n")).unwrap();
    }
    tree
}

fn parse(output: &Output) -> Value {
    serde_json::from_slice(&output.stdout).unwrap()
}

#[test]
fn the_goresctrl_fixture_is_summed() {
    let Some(tree) = bnxt_vectors::path("resctrl") else {
        return;
    };
    let output = cmt(&tree, "--group / --json");
    let reading = parse(&output);
    assert!(output.status.success());
    assert_eq!(
        (&reading["source"], &reading["complete"]),
        (&json!("resctrl"), &json!(true))
    );
    assert_eq!(reading["total_bytes"], 127_008_768);
    assert_eq!(reading["domains"][3], json!({"id": 3, "bytes": 31_260_672}));
}

#[test]
fn a_partial_reading_is_printed_marked_and_a_failure() {
    let tree = tree(&[
        ("mon_data/mon_L3_00/llc_occupancy", "2048"),
        ("mon_data/mon_L3_08/llc_occupancy", "Unavailable"),
    ]);
    let output = cmt(tree.path(), "--json");
    let domains = json!([{"id": 0, "bytes": 2048}, {"id": 8, "error": "unavailable"}]);
    let expected =
        json!({"source": "resctrl", "complete": false, "total_bytes": 2048, "domains": domains});
    assert_eq!((output.status.code(), parse(&output)), (Some(1), expected));

    let text = String::from_utf8(cmt(tree.path(), "").stdout).unwrap();
    assert!(
        text.contains("2.00 KiB (partial)") && text.contains("L3 8: the CPU has no data"),
        "{text}"
    );
}

#[test]
fn intervals_add_the_bandwidth_that_the_cpu_counts() {
    let tree = tree(&[
        ("mon_data/mon_L3_00/llc_occupancy", "1"),
        ("mon_data/mon_L3_00/mbm_total_bytes", "7"),
        ("mon_groups/web/mon_data/mon_L3_00/llc_occupancy", "64"),
        ("mon_groups/web/mon_data/mon_L3_00/mbm_total_bytes", "5"),
    ]);
    let reading = parse(&cmt(tree.path(), "--group web -i 0.01 -c 1 --json"));
    assert_eq!(reading["total_bytes"], 64);
    assert_eq!(
        reading["total_bandwidth"],
        json!({"complete": true, "total_bytes_per_s": 0, "domains": [{"id": 0, "bytes_per_s": 0}]})
    );
    assert_eq!(reading.get("local_bandwidth"), None);
}

#[test]
fn without_a_source_there_is_a_reason_and_no_figure() {
    let tree = tree(&[]);
    let output = cmt(tree.path(), "--json");
    assert_eq!((output.status.code(), &*output.stdout), (Some(1), &[][..]));
    assert!(String::from_utf8_lossy(&output.stderr).contains("mount -t resctrl"));
    for wrong in ["--pid 1 --cpus 0", "--cpus 3-1", "--source perf", "-i 0"] {
        assert_eq!(cmt(tree.path(), wrong).status.code(), Some(2), "{wrong}");
    }
}

#[test]
fn an_io_error_is_told_once() {
    let tree = tree(&[
        ("mon_data/mon_L3_00/llc_occupancy", "1"),
        ("mon_groups", "not a directory"),
    ]);
    let output = cmt(tree.path(), "--cpus 0-N");
    let message = String::from_utf8_lossy(&output.stderr);
    assert_eq!(message.matches("(os error").count(), 1, "{message}");
}
