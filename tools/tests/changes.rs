//! Changing a running `pmd` that has no interface. The lab's `netns` suite does it with one.

mod processes;

use std::fs;

use nix::sys::signal::Signal;
use processes::{CTL, Finished, PMD, Process, Sandbox, assert_contains, eventually};
use serde_json::json;

const FIRST: &str = "ipoib = '198.51.100.1/24'";

/// Host 1, which reads a file, and host 2. Neither lists the other.
struct Pair {
    host: Process,
    _other: Process,
    sandbox: Sandbox,
}

impl Pair {
    fn start() -> Self {
        let sandbox = Sandbox::new();
        fs::write(sandbox.path("pmd.toml"), FIRST).unwrap();
        let start = |flags| sandbox.start(PMD, &format!("-d sim:socket=wire {flags}"));
        let pair = Self {
            host: start("--ip 192.0.2.1/24 --config pmd.toml"),
            _other: start("--ip 192.0.2.2/24 --ipoib 198.51.100.2/24 --control 2.sock"),
            sandbox,
        };
        for command in ["status", "status --control 2.sock"] {
            eventually(|| pair.ctl(command).stdout.contains(" up\n").then_some(()));
        }
        pair
    }

    fn ctl(&self, arguments: &str) -> Finished {
        self.sandbox.run(CTL, arguments)
    }

    fn configure(&self, text: &str) {
        fs::write(self.sandbox.path("pmd.toml"), text).unwrap();
    }

    fn await_reply(&self, arguments: &str) {
        eventually(|| {
            (self.ctl(&format!("ping -c 1 {arguments}")).status == Some(0)).then_some(())
        });
    }
}

#[test]
fn peers_are_added_and_removed_and_a_mistake_changes_nothing() {
    let pair = Pair::start();
    let added = pair.ctl("peer add 192.0.2.2 192.0.2.3 192.0.2.2 --json");
    assert_eq!(added.json(), json!({ "peers": ["192.0.2.2", "192.0.2.3"] }));
    pair.await_reply("198.51.100.2");
    for (arguments, status, message) in [
        ("add 192.0.2.4 198.51.100.2", 1, "underlay address"),
        ("del 192.0.2.2 192.0.2.9", 1, "192.0.2.9 is not listed"),
        ("add 192.0.2.4/24", 2, "no prefix length"),
    ] {
        pair.ctl(&format!("peer {arguments}"))
            .assert_fails(status, message);
    }
    pair.ctl("peer del 192.0.2.3").text();
    assert_eq!(pair.ctl("peer list").text(), "192.0.2.2\n");
    assert_eq!(
        pair.ctl("reload --json").json(),
        json!({ "changed": ["peer"] })
    );
    assert_eq!(pair.ctl("peer list").text(), "");
}

#[test]
fn sighup_applies_the_file_and_teardown_still_follows() {
    let pair = Pair::start();
    pair.configure("ipoib = '198.51.100.7/24'\npeer = '192.0.2.2'\nip = '192.0.2.9/24'");
    pair.host.signal(Signal::SIGHUP);
    pair.host.wait_until_it_says("ipoib, peer changed");
    pair.host.wait_until_it_says("as --ip was given");
    pair.await_reply("198.51.100.7 --control 2.sock");
    let pid = pair.ctl("status --json").json()["pid"].clone();
    assert_eq!(
        pair.ctl(&format!("reload --pid {pid}")).text(),
        "no change\n"
    );
    pair.host.signal(Signal::SIGTERM);
    pair.host.finish().text();
}

#[test]
fn a_refused_file_changes_nothing_and_is_a_warning_until_it_is_mended() {
    let pair = Pair::start();
    for (line, message) in [
        ("mtu = 4000", "`mtu` needs a restart"),
        ("alow = 1", "line 3"),
    ] {
        pair.configure(&format!("{FIRST}\npeer = '192.0.2.2'\n{line}"));
        pair.ctl("reload").assert_fails(1, message);
        assert_contains(&pair.ctl("status").text(), &["warning", message]);
        assert_eq!(pair.ctl("peer list").text(), "");
    }
    pair.configure(FIRST);
    pair.ctl("reload").text();
    assert_eq!(pair.ctl("status --json").json()["warnings"], json!([]));
    pair.ctl("reload --control 2.sock")
        .assert_fails(1, "without --config");
}
