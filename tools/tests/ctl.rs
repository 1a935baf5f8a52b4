//! `pmd-ctl` against real `pmd` processes on software NICs, joined by a Unix socket.

mod processes;

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::Stdio;
use std::thread;

use nix::sys::signal::Signal;
use pcap_file::DataLink;
use pcap_file::pcap::PcapReader;
use processes::{CTL, Finished, PMD, Process, Sandbox, assert_contains, eventually};
use serde_json::{Value, json};

const PEER: &str = "198.51.100.2";

/// Host 1, which the tests ask, and its peer, host 2.
struct Pair {
    host: Process,
    peer: Process,
    sandbox: Sandbox,
}

impl Pair {
    /// Returns once the peer has answered a ping.
    fn start(chip: &str, mode: &str) -> Self {
        Self::start_with(chip, mode, "")
    }

    /// Both hosts get the `flags`.
    fn start_with(chip: &str, mode: &str, flags: &str) -> Self {
        let sandbox = Sandbox::new();
        let start = |number: u8, more: &str| {
            let addresses = format!("--ip 192.0.2.{number}/24 --ipoib 198.51.100.{number}/24");
            let device = format!("-d sim:socket=wire,chip={chip} --mode {mode}");
            sandbox.start(PMD, &format!("{device} {addresses} {flags} {more}"))
        };
        let host = start(1, "--peer 192.0.2.2 --state-dir state");
        let pair = Self {
            host,
            peer: start(2, "--control peer.sock"),
            sandbox,
        };
        eventually(|| {
            (pair.ctl(&format!("ping {PEER} -c 1 -W 0.2")).status == Some(0)).then_some(())
        });
        pair
    }

    /// Host 1 is the only instance in the runtime directory, so it is found without `--control`.
    fn ctl(&self, arguments: &str) -> Finished {
        self.sandbox.run(CTL, arguments)
    }

    fn json(&self, arguments: &str) -> Value {
        self.ctl(&format!("{arguments} --json")).json()
    }

    fn ping(&self, arguments: &str) -> Value {
        self.json(&format!("ping {PEER} -i 0.01 -W 60 {arguments}"))
    }

    fn wait_for_connection(&self) {
        eventually(|| (self.json("neigh")["neighbours"][0]["transport"] == "cm").then_some(()));
    }
}

#[test]
fn res_lists_the_qps_of_a_link_and_its_traffic_with_the_peer() {
    let pair = Pair::start("p7", "cm");
    pair.wait_for_connection();
    pair.ping("-c 2");
    let listed = eventually(|| {
        Some(pair.json("res"))
            .filter(|listed| listed["peers"][0]["rx_messages"].as_u64() >= Some(2))
    });
    let qps = listed["qps"].as_array().unwrap();
    let connection = qps.iter().find(|qp| qp["type"] == "rc").unwrap();
    let fields = ["state", "peer", "core"].map(|field| connection[field].clone());
    assert_eq!(fields, [json!("rts"), json!("192.0.2.2"), json!(0)]);
    assert!(connection["dest_qpn"].is_u64() && qps.iter().any(|qp| qp["type"] == "ud"));
    assert_eq!([&listed["listeners"], &listed["regions"]], [&json!([]); 2]);
    assert_contains(
        &pair.ctl("res").text(),
        &["192.0.2.2", "RETX", "listeners: none"],
    );
}

#[test]
fn on_a_program_with_only_verbs_res_lists_its_objects_and_capture_says_why_it_has_nothing() {
    let sandbox = Sandbox::new();
    let builder = pmd::Nic::builder("sim:wire=only-verbs", "192.0.2.1/24".parse().unwrap());
    let nic = builder
        .control_socket_at(sandbox.path("verbs.sock"))
        .open()
        .unwrap();
    let mut core = nic.ports().unwrap().remove(0).start().unwrap();
    core.listen(7174).unwrap();
    let _region = core.register(4096, pmd::verbs::Access::WRITE).unwrap();
    let ctl = |command: &str| sandbox.run(CTL, &format!("--control verbs.sock {command}"));
    eventually(|| (ctl("status --json").json()["state"] != "starting").then_some(()));

    let listed = ctl("res --json").json();
    assert_eq!(listed["listeners"], json!([{ "port": 7174, "core": 0 }]));
    let region =
        json!({ "size": 4096, "remote_read": false, "remote_write": true, "remote_atomic": false });
    assert_eq!(listed["regions"], json!([region]));
    assert_contains(&ctl("res").text(), &["7174", "4096", "write"]);
    assert_contains(&ctl("capture -w empty.pcap").stderr, &["no IPoIB link"]);
}

#[test]
fn status_neighbours_and_counters_describe_a_working_link() {
    for (chip, mode, mtu) in [("p5", "cm", 65520), ("p7", "ud", 1020)] {
        let pair = Pair::start(chip, mode);
        let status = pair.json("status");
        let fields = ["state", "simulated", "mode", "mtu"].map(|field| status[field].clone());
        assert_eq!(fields, [json!("up"), json!(true), json!(mode), json!(mtu)]);
        assert_contains(
            &pair.ctl("status").text(),
            &["software NIC", "198.51.100.1/24"],
        );

        let before = pair.json("stats")["completions"]["success"]
            .as_u64()
            .unwrap();
        assert_eq!(pair.ping("-c 3")["received"], 3);
        pair.ctl("ping 192.0.2.2 -c 1 -W 60")
            .assert_fails(1, "IPoIB address");
        let stats = pair.json("stats");
        assert!(stats["completions"]["success"].as_u64().unwrap() >= before + 3);
        assert_eq!(
            (&stats["completions"]["error"], &stats["drops"]["too_big"]),
            (&json!(0), &json!(0))
        );
        let [total, free, posted] =
            ["total", "free", "posted"].map(|key| stats["buffers"][key].as_u64().unwrap());
        assert!(posted > 0 && free > 0 && total > posted, "{stats}");

        eventually(|| (pair.json("neigh")["neighbours"][0]["peer"] == "192.0.2.2").then_some(()));
        assert_contains(&pair.ctl("neigh").text(), &[PEER, "reachable"]);
        assert_contains(&pair.ctl("stats --all").text(), &["too_big", "posted"]);
        assert_contains(&pair.ctl("stats -i 0.01 -c 1").text(), &["TX PPS"]);
        assert_contains(
            &pair.ctl("top -i 0.01").text(),
            &["CORE", "retransmissions", "L3"],
        );
        assert_eq!(
            pair.json("top -i 0.01")["rates"]["completions"]["error"],
            0.0
        );
        assert_contains(&pair.ctl("metrics").text(), &["\npmd_up 1\n"]);
        pair.ctl("ping 198.51.100.77 -c 1 -W 0.05")
            .assert_fails(1, "did not answer");
    }
}

#[test]
fn a_killed_peer_leaves_one_record_that_outlives_us() {
    let pair = Pair::start("p5", "cm");
    pair.wait_for_connection();
    pair.peer.signal(Signal::SIGKILL);
    let dump = eventually(|| {
        pair.ctl(&format!("ping {PEER} -c 1 -W 0.1"));
        Some(pair.json("dump qp-errors --since 10m")).filter(|dump| dump["entries"] != json!([]))
    });
    let [entry] = &dump["entries"].as_array().unwrap()[..] else {
        panic!("expected one record: {dump}");
    };
    let fields = ["status", "peer", "type"].map(|field| entry[field].as_str().unwrap());
    assert_eq!(fields, ["retry_exc_err", "192.0.2.2", "rc"]);
    assert_eq!(
        (&dump["version"], &dump["overwritten"]),
        (&json!(1), &json!(0))
    );
    assert!(entry["queues"][0]["stride"].as_u64().unwrap() > 0);
    let report = pair.ctl("dump qp-errors --verbose").text();
    assert_contains(
        &report,
        &[
            "to 192.0.2.2",
            "stopped acknowledging",
            "Remedy",
            "WQE",
            "CQE",
            "1 QP error:",
        ],
    );
    assert_eq!(
        pair.json("dump qp-errors --since 1ns")["entries"],
        json!([])
    );
    assert_eq!(pair.json("trace")["records"][0]["status"], "retry_exc_err");

    let stored = || pair.json("dump qp-errors --state-dir state")["entries"].clone();
    eventually(|| (stored() != json!([])).then_some(()));
    pair.host.signal(Signal::SIGKILL);
    eventually(|| {
        pair.ctl("status")
            .stderr
            .contains("no running instance")
            .then_some(())
    });
    assert_eq!(stored(), dump["entries"]);
}

#[test]
fn a_peer_that_stops_cleanly_is_recorded_only_at_level_all() {
    let pair = Pair::start_with("p7", "cm", "--log-format json --log-level debug");
    pair.wait_for_connection();
    assert_eq!(pair.json("dump level")["level"], "err");
    assert_eq!(pair.ctl("dump level ALL").text(), "all\n");
    pair.peer.signal(Signal::SIGTERM);
    let entry = eventually(|| pair.json("dump qp-errors")["entries"].get(0).cloned());
    assert_eq!(entry["status"], "success");
    assert_contains(
        &pair.ctl("dump qp-errors").text(),
        &["closed without an error", "No QP errors."],
    );
    assert_eq!(pair.json("stats")["completions"]["error"], 0);

    // An idle connection has nothing to flush, but a host that stops has its posted receives.
    pair.host.signal(Signal::SIGTERM);
    let logs = [pair.host, pair.peer].map(|process| process.finish().stderr);
    let dump = pair
        .sandbox
        .run(CTL, "dump qp-errors --state-dir state --json")
        .json();
    let entries = dump["entries"].as_array().unwrap();
    assert!(
        entries
            .iter()
            .any(|entry| entry["flushed"].as_u64() > Some(0)),
        "{dump}"
    );
    for log in logs {
        assert_contains(&log, &["opened"]);
        for line in log.lines() {
            let event: Value = serde_json::from_str(line).expect(line);
            let [time, level, message] =
                ["timestamp", "level", "message"].map(|key| event[key].as_str().expect(line));
            humantime::parse_rfc3339(time).expect(line);
            let blames = ["flush", "fail"]
                .iter()
                .any(|word| message.to_lowercase().contains(word));
            assert!(level != "ERROR" && !blames, "{line}");
        }
    }
}

#[test]
fn the_control_socket_answers_while_firmware_hangs_and_clients_stall() {
    let sandbox = Sandbox::new();
    let settings = "--ip 192.0.2.1/24 --ipoib 198.51.100.1/24 --control pmd.sock";
    let host = sandbox.start(PMD, &format!("-d sim:fault=hang,every=1 {settings}"));
    host.wait_until_it_says("opened");
    let ask = |command| {
        sandbox
            .run(CTL, &format!("--control pmd.sock {command} --json"))
            .json()
    };
    let _stalled: Vec<_> = (0..200)
        .map(|_| UnixStream::connect(sandbox.path("pmd.sock")).unwrap())
        .collect();
    eventually(|| (ask("status")["control_busy_ms"].as_u64()? > 500).then_some(()));
    assert_eq!(ask("stats")["cores"][0]["core"], 0);
    assert_eq!(ask("dump qp-errors")["version"], 1);
}

#[test]
fn a_trace_and_a_capture_show_a_ping() {
    let pair = Pair::start("p7", "cm");
    let trace = pair
        .sandbox
        .start(CTL, "trace success --receive -c 2 --json");
    let capture = pair.sandbox.start(CTL, "capture -w ping.pcap -c 2");
    trace.wait_until_it_says("receive_success");
    capture.wait_until_it_says("Capturing");
    pair.ping("-c 2 -s 500");

    let records = trace.finish().json()["records"].clone();
    assert_eq!(
        (&records[1]["direction"], &records[1]["class"]),
        (&json!("receive"), &json!("success"))
    );
    assert_eq!(
        pair.json("trace")["classes"],
        json!(["send_error", "receive_error"])
    );
    assert_eq!(
        pair.json("trace --set flush --send")["classes"],
        json!(["send_flush"])
    );

    capture.finish().text();
    let mut reader = PcapReader::new(File::open(pair.sandbox.path("ping.pcap")).unwrap()).unwrap();
    assert_eq!(reader.header().datalink, DataLink::IPOIB);
    let (ether_type, ip, icmp_type) = (40, 44, 64);
    for echo_type in [8, 0] {
        let packet = reader.next_packet().unwrap().unwrap().data;
        assert_eq!(packet[ether_type..=ip], [0x08, 0x00, 0, 0, 0x45]);
        assert_eq!((packet[icmp_type], packet.len()), (echo_type, ip + 528));
    }
    assert!(reader.next_packet().is_none());
}

#[test]
fn instances_are_listed_when_there_is_a_choice_and_a_closed_pipe_is_no_error() {
    let sandbox = Sandbox::new();
    sandbox
        .run(CTL, "status")
        .assert_fails(1, "no running instance");
    sandbox
        .run(CTL, "status --control absent.sock")
        .assert_fails(1, "absent.sock");
    sandbox
        .run(CTL, "dump qp-errors --state-dir absent")
        .assert_fails(1, "--state-dir");
    for wrong in [
        "stats -i 0",
        "dump level some",
        "ping peer",
        "trace everything",
        "capture",
    ] {
        sandbox.run(CTL, wrong).assert_fails(2, "error:");
    }

    fs::create_dir(sandbox.path("run")).unwrap();
    let start = |name| {
        let settings = "-d sim --ip 192.0.2.1/24 --ipoib 198.51.100.1/24";
        sandbox.start(PMD, &format!("{settings} --control run/{name}.sock"))
    };
    let _instances = [start("a"), start("b")];
    let listing = eventually(|| {
        Some(sandbox.run(CTL, "status").stderr).filter(|text| text.contains("several"))
    });
    assert_contains(&listing, &["--control", "run/a.sock", "run/b.sock"]);

    let mut command = sandbox.command(CTL, "--control run/a.sock stats -i 0.01");
    let mut watcher = command
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    BufReader::new(watcher.stdout.take().unwrap())
        .lines()
        .next()
        .unwrap()
        .unwrap();
    let output = watcher.wait_with_output().unwrap();
    assert!(
        output.status.success() && output.stderr.is_empty(),
        "{output:?}"
    );
}

/// What a later release might say.
fn newer_answer(request: &Value) -> Value {
    match request["request"].as_str().unwrap() {
        "status" => json!({"state": "draining", "pid": 7, "new_field": 1}),
        "neighbours" => json!([{"layer": "tunnel", "address": "192.0.2.2", "state": "reachable"}]),
        "dump_level" => json!("verbose"),
        "dump" => {
            let records = json!([{"cq": {"id": 1}}, {"qp": {"qpn": 18, "status": "new_err"}}]);
            json!({"records": records, "overwritten": 0, "next": 2, "end": 2})
        }
        other => panic!("unexpected request {other}"),
    }
}

#[test]
fn what_only_a_newer_program_knows_is_shown_as_unknown() {
    let sandbox = Sandbox::new();
    let listener = UnixListener::bind(sandbox.path("newer.sock")).unwrap();
    thread::spawn(move || {
        for stream in listener.incoming().map(Result::unwrap) {
            for line in BufReader::new(&stream).lines().map_while(Result::ok) {
                let answer = newer_answer(&serde_json::from_str(&line).unwrap());
                writeln!(&stream, "{}", json!({"version": 1, "ok": answer})).unwrap();
            }
        }
    });
    let ask = |command| sandbox.run(CTL, &format!("--control newer.sock {command}"));

    let status = ask("status --json").json();
    assert_eq!(
        (&status["state"], &status["pid"]),
        (&json!("unknown"), &json!(7))
    );
    assert_contains(&ask("neigh").text(), &["unknown", "192.0.2.2"]);
    let dump = ask("dump qp-errors --json").json();
    assert_eq!(
        (&dump["unknown"], &dump["entries"][0]["status"]),
        (&json!(1), &json!("unknown"))
    );
    assert_contains(
        &ask("dump qp-errors").text(),
        &["failed with unknown", "newer pmd-ctl can show: 1."],
    );
}
