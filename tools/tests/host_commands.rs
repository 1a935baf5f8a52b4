//! The `pmd-ctl` commands that prepare a host, in forms that change nothing on this one.

use std::process::Command;

use serde_json::Value;

/// No machine has this domain.
const ABSENT: &str = "fffe:3B:00.0";

/// The exit status, standard output and standard error.
fn pmd_ctl(arguments: &[&str]) -> (i32, String, String) {
    let output = Command::new(env!("CARGO_BIN_EXE_pmd-ctl"))
        .args(arguments)
        .output()
        .unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (
        output.status.code().unwrap(),
        text(output.stdout),
        text(output.stderr),
    )
}

#[test]
fn devices_lists_the_same_functions_in_both_forms() {
    let (status, json, _) = pmd_ctl(&["devices", "--json"]);
    assert_eq!(status, 0);
    let json: Value = serde_json::from_str(&json).unwrap();
    let (_, table, _) = pmd_ctl(&["devices"]);
    let in_table: Vec<_> = table
        .lines()
        .skip(1)
        .filter_map(|row| row.split(' ').next())
        .collect();
    let devices = json["devices"].as_array().unwrap().iter();
    let in_json: Vec<_> = devices
        .filter_map(|device| device["address"].as_str())
        .collect();
    assert_eq!(in_table, in_json);
}

#[test]
fn doctor_fails_exactly_when_a_check_does_and_gives_each_problem_a_remedy() {
    let (status, json, _) = pmd_ctl(&["doctor", "--json"]);
    let json: Value = serde_json::from_str(&json).unwrap();
    let checks = json["checks"].as_array().unwrap();
    let failed = checks.iter().any(|check| check["status"] == "failure");
    assert_eq!(
        (status, &json["ok"]),
        (i32::from(failed), &Value::Bool(!failed))
    );
    for check in checks {
        assert_eq!(
            check["remedy"].is_null(),
            check["status"] == "ok",
            "{check}"
        );
    }
    let (_, text, _) = pmd_ctl(&["doctor"]);
    for name in ["card", "memlock", "isolation"] {
        assert!(checks.iter().any(|check| check["name"] == name), "{name}");
        assert!(text.contains(name), "{text}");
    }
}

#[test]
fn an_absent_device_is_named_by_every_command() {
    for command in ["devices", "bind", "unbind", "doctor"] {
        let (status, output, error) = pmd_ctl(&[command, ABSENT]);
        assert_eq!((status, output.as_str()), (1, ""));
        assert!(error.contains("no PCI device at fffe:3b:00.0"), "{error}");
    }
}

#[test]
fn an_unknown_user_is_wrong_usage() {
    let (status, _, error) = pmd_ctl(&["bind", ABSENT, "--user", "no such user"]);
    assert_eq!(status, 2);
    assert!(error.contains("there is no user"), "{error}");
}

#[test]
fn hugepages_hands_its_flags_to_the_script() {
    let (status, help, _) = pmd_ctl(&["hugepages", "--help"]);
    assert_eq!(status, 0);
    assert!(help.contains("pmd-ctl hugepages --setup 1G"), "{help}");
    assert_eq!(pmd_ctl(&["hugepages", "--reserve", "lots"]).0, 2);
}

#[test]
fn a_probe_reaches_loopback_on_both_chips_and_saves_the_commands() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("report.txt");
    for device in ["sim:chip=p5,wire=probe", "sim:chip=p7,wire=probe"] {
        let (status, stages, error) = pmd_ctl(&[
            "doctor",
            device,
            "--probe",
            "--report",
            path.to_str().unwrap(),
        ]);
        assert_eq!(status, 0, "{stages}{error}");
        assert!(stages.contains("sending a datagram to itself"), "{stages}");
        let report = std::fs::read_to_string(&path).unwrap();
        for part in ["probe report", "This host", "VER_GET", "CREATE_QP", "-> ok"] {
            assert!(report.contains(part), "{part} is not in: {report}");
        }
    }
}
