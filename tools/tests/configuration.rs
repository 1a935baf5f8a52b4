//! `pmd --check-config` on files as people type and save them.

use std::process::{Command, Output};

const CLEAN: &str = include_str!("fixtures/config-v1.toml");

fn check(contents: impl AsRef<[u8]>, flags: &[&str]) -> Output {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, contents).unwrap();
    let mut pmd = Command::new(env!("CARGO_BIN_EXE_pmd"));
    pmd.arg("--check-config")
        .arg("--config")
        .arg(file.path())
        .args(flags)
        .output()
        .unwrap()
}

fn effective(contents: impl AsRef<[u8]>, flags: &[&str]) -> String {
    let output = check(contents, flags);
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn assert_refused(contents: impl AsRef<[u8]>, flags: &[&str], words: &[&str]) {
    let output = check(contents, flags);
    let message = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(2), "{message}");
    assert!(output.stdout.is_empty());
    assert!(
        words.iter().all(|word| message.contains(word)),
        "{words:?} in {message}"
    );
}

fn changed(from: &str, to: &str) -> String {
    assert!(CLEAN.contains(from), "{from}");
    CLEAN.replace(from, to)
}

#[test]
fn a_version_1_file_opens_whole() {
    let settings: serde_json::Value = serde_json::from_str(&effective(CLEAN, &["--json"])).unwrap();
    let expected = serde_json::json!({
        "device": "0000:3b:00.0", "ip": "192.0.2.1/24",
        "ipoib": ["198.51.100.1/24", "2001:db8::1/64"], "peer": ["192.0.2.2", "192.0.2.3"],
        "allow": ["192.0.2.0/25"], "mode": "ud", "tun": "ib0", "cores": [0], "mtu": 9000,
        "gateway": "192.0.2.254", "vlan": 100, "dscp": 26, "priority": 3, "pfc": true,
        "route": ["203.0.113.0/24=198.51.100.254"], "memory": 2u64 << 30,
        "control": "/run/pmd/control.sock", "state-dir": "/var/lib/pmd",
        "metrics": "127.0.0.1:9477", "cache-source": "off", "log-level": "warn",
        "log-format": "json",
    });
    assert_eq!(settings, expected);
}

#[test]
fn the_printed_settings_read_back_the_same() {
    let printed = effective(CLEAN, &[]);
    assert_eq!(effective(&printed, &[]), printed);
}

#[test]
fn other_spellings_give_the_same_settings() {
    let utf16: Vec<u8> = format!("\u{feff}{CLEAN}")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    let variants = [
        format!("\u{feff}{CLEAN}"),
        changed("\n", "\r\n"),
        changed("\"ud\"", "\" UD \""),
        changed("0000:3b:00.0", "3B:00.0"),
        changed("state-dir", "State_Dir"),
        changed("9000", "\" 9000\""),
        changed("true", "\"Yes\""),
        changed("[0]", "\"0-0\""),
        changed("[0]", "0"),
        changed("[\"192.0.2.2\", \"192.0.2.3\"]", "\"192.0.2.2, 192.0.2.3\""),
        changed("[\"192.0.2.2\", \"192.0.2.3\"]", "\"192.0.2.2 192.0.2.3\""),
        changed("/24=198", " / 24 = 198"),
        changed("2001:db8", "2001:DB8"),
        changed("2G", "2GiB"),
        changed("2G", "2048 m"),
    ];
    let clean = effective(CLEAN, &[]);
    assert_eq!(effective(utf16, &[]), clean);
    for variant in variants {
        assert_eq!(effective(&variant, &[]), clean, "{variant}");
    }
    let on_sim = |device| effective(CLEAN, &["-d", device]);
    assert_eq!(
        on_sim("SIM: Chip=P7, MAC=02:AB:00:00:00:01"),
        on_sim("sim:chip=p7,mac=02:ab:00:00:00:01")
    );
}

#[test]
fn false_is_no_name() {
    for (key, value) in [("tun", "\"ib0\""), ("state-dir", "\"/var/lib/pmd\"")] {
        let line = format!("{key} = {value}");
        let set_to = |word| changed(&line, &format!("{key} = {word}"));
        let without = effective(changed(&line, ""), &[]);
        assert_eq!(effective(set_to("false"), &[]), without);
        assert_eq!(effective(CLEAN, &[&format!("--{key}=Off")]), without);
        assert_refused(set_to("true"), &[], &[key, "`true`"]);
    }
    assert_refused(CLEAN, &["--control", "false"], &["--control", "a path"]);
}

#[test]
fn n_is_the_last_cpu() {
    let online = std::fs::read_to_string("/sys/devices/system/cpu/online").unwrap();
    let last = online.trim().rsplit([',', '-']).next().unwrap();
    assert_eq!(
        effective(CLEAN, &["--cores", &format!("{last}-N")]),
        effective(CLEAN, &["--cores", last])
    );
}

#[test]
fn a_control_path_must_fit_a_socket() {
    effective(CLEAN, &["--control", &"x".repeat(107)]);
    assert_refused(
        CLEAN,
        &["--control", &"x".repeat(108)],
        &["--control", "107 bytes"],
    );
}

#[test]
fn flags_win() {
    let printed = effective(CLEAN, &["--mode", "cm", "--peer", "192.0.2.9"]);
    assert!(printed.contains("mode = \"cm\"") && printed.contains("peer = [\"192.0.2.9\"]"));
}

#[test]
fn a_mistake_names_its_line_and_a_way_out() {
    assert_refused(
        changed("peer =", "peers ="),
        &[],
        &["line 5", "`peers`", "did you mean `peer`"],
    );
    assert_refused(
        changed("2001:db8::1/64", "192.0.2.7/25"),
        &[],
        &["line 4", "overlap"],
    );
    assert_refused(
        changed("[0]", "[4000]"),
        &[],
        &["line 9", "CPU 4000", "online"],
    );
    assert_refused(changed("9000", "1500"), &[], &["line 10", "1280", "MTU"]);
    assert_refused(
        changed("\"192.0.2.1/24\"", "192.0.2.1/24"),
        &[],
        &["line 3", "key = \"text\""],
    );
    assert_refused(
        changed("192.0.2.1/24", "192.0.2.1"),
        &[],
        &["line 3", "192.0.2.1/24"],
    );
    assert_refused(
        format!("{CLEAN}state_dir = \"/tmp\""),
        &[],
        &["line 24", "line 19"],
    );
    assert_refused(format!("[pmd]\n{CLEAN}"), &[], &["line 1", "top-level"]);
    assert_refused(
        changed("version = 1", "version = 2"),
        &[],
        &["line 1", "upgrade"],
    );
}

#[test]
fn a_mistake_names_its_flag() {
    assert_refused(CLEAN, &["--vlan", "5000"], &["--vlan", "5000", "4094"]);
    assert_refused(CLEAN, &["--mode", "rc"], &["--mode", "cm, ud"]);
    assert_refused(CLEAN, &["--memory", "4k"], &["--memory"]);
    assert_refused(CLEAN, &["-d", "sim:los=0.1"], &["--device", "los"]);
    assert_refused("", &[], &["--ip", "192.0.2.1/24"]);
}

#[test]
fn a_file_over_1_mib_is_refused() {
    let padded = |len: usize| format!("{CLEAN}#{}", "x".repeat(len - CLEAN.len() - 1));
    assert_eq!(effective(padded(1 << 20), &[]), effective(CLEAN, &[]));
    assert_refused(padded((1 << 20) + 1), &[], &["1 MiB"]);
}
