//! `pmd-bench` as users run it. The tests check counts and messages, never speed.

mod processes;

use hdrhistogram::serialization::interval_log::{IntervalLogIterator, LogEntry};
use nix::sys::signal::Signal;
use processes::{BENCH, CTL, Finished, Process, Sandbox, assert_contains, eventually};
use serde_json::Value;

const SERVER: &str = "-d sim:socket=wire --ip 192.0.2.1/24";
const CLIENT: &str = "-d sim:socket=wire --ip 192.0.2.2/24 192.0.2.1";

fn bench(arguments: &str) -> Finished {
    Sandbox::new().run(BENCH, arguments)
}

fn column(report: &Value, field: &str) -> Vec<u64> {
    let results = report["results"].as_array().unwrap();
    results
        .iter()
        .map(|result| result[field].as_u64().unwrap())
        .collect()
}

/// Checks that every message of every result arrived intact, and that the figures agree.
#[track_caller]
fn assert_clean(report: &Value, messages: u64) {
    assert_eq!(report["simulated"], true);
    assert!(!column(report, "size").is_empty());
    for result in report["results"].as_array().unwrap() {
        let counts = ["sent", "received", "corrupt"].map(|field| result[field].as_u64().unwrap());
        assert_eq!(counts, [messages, messages, 0], "{result}");
        let number = |value: &Value| value.as_f64().unwrap();
        if result["test"].as_str().unwrap().ends_with("_lat") {
            let figures =
                ["min", "p50", "p99", "p999", "max"].map(|key| number(&result["latency_us"][key]));
            assert!(figures[0] > 0.0 && figures.is_sorted(), "{result}");
        } else {
            let [mpps, gbps, size, seconds] =
                ["mpps", "gbps", "size", "seconds"].map(|key| number(&result[key]));
            assert!(
                (mpps * 1e6 * seconds / messages as f64 - 1.0).abs() < 1e-6,
                "{result}"
            );
            assert!((mpps * size * 8e-3 / gbps - 1.0).abs() < 1e-6, "{result}");
        }
    }
}

/// Runs each case in one process, checking every byte, on the two chips in turn.
#[track_caller]
fn assert_all_clean(cases: &[(&str, u64)]) {
    for (&(arguments, count), chip) in cases.iter().zip(["p5", "p7"].iter().cycle()) {
        let report = bench(&format!(
            "{arguments} -n {count} --sim chip={chip} --verify --json"
        ))
        .json();
        assert_eq!(report["test"], arguments.split(' ').next().unwrap());
        assert_clean(
            &report,
            if arguments.contains("-b") {
                2 * count
            } else {
                count
            },
        );
    }
}

fn start_server(sandbox: &Sandbox, arguments: &str) -> Process {
    let server = sandbox.start(BENCH, &format!("{arguments} {SERVER} --json"));
    server.wait_until_it_says("Waiting for a client");
    server
}

#[test]
fn the_tour_shows_both_modes_and_says_whose_figures_they_are() {
    let text = bench("-D 0.02").text();
    assert_contains(
        &text,
        &[
            "Software NIC",
            "ipoib_bw over UD, MTU 4092",
            "ipoib_lat over UD",
            "ipoib_bw over CM, MTU 65520",
            "ipoib_lat over CM",
            "BW average[MiB/sec]",
            "t_typical[usec]",
            "100.00%",
        ],
    );
}

#[test]
fn ipoib_delivers_every_byte() {
    assert_all_clean(&[
        ("ipoib_bw --mode ud -s 64", 2000),
        ("ipoib_bw --mode ud -b -r 8 -l 3", 100),
        ("ipoib_bw --mode cm", 150),
        ("ipoib_bw --mode CM -b -s 300", 400),
        ("ipoib_lat --mode ud", 20),
        ("ipoib_lat -s 60000", 10),
    ]);
}

#[test]
fn sends_deliver_every_byte() {
    assert_all_clean(&[
        ("send_bw -s 100 -I 96 -t 8 -l 1 -Q 5", 701),
        ("send_bw -b -s 9000 -m 1024 -r 16", 50),
        ("send_bw -c UD -s 200", 1200),
        ("send_lat -s 2 -I 16", 20),
        ("send_lat -s 5000", 20),
        ("send_lat -c ud", 20),
    ]);
}

#[test]
fn one_sided_operations_deliver_every_byte() {
    assert_all_clean(&[
        ("write_bw -s 5000 -t 16", 100),
        ("write_lat -s 5000", 20),
        ("write_lat -s 1 -I 16", 20),
        ("read_bw -b -s 5000 -t 16", 100),
        ("read_lat", 20),
        ("atomic_lat", 20),
    ]);
    assert_clean(
        &bench("write_bw -s 64 -n 1001 -l 4 -Q 100 --json").json(),
        1001,
    );
}

#[test]
fn several_qps_deliver_every_byte() {
    assert_all_clean(&[
        ("send_bw -q 3 -s 100 -t 8 -r 10 -l 4 -Q 5", 701),
        ("send_bw -q 2 -b -s 9000 -r 16", 50),
        ("send_bw -q 4 -c UD -s 200 -r 16", 300),
        ("write_bw -q 40 -s 500 -t 7 -l 2 -m 256", 1001),
        ("read_bw -q 5 -s 2000 -t 16 -l 1 -Q 100", 203),
        ("write_bw -q 8 -s 64", 3),
    ]);
    let timed = bench("write_bw -q 4 -s 64 -l 1 -Q 100 -D 0.05 --json").json();
    assert_clean(&timed, column(&timed, "sent")[0]);
}

#[test]
fn the_least_path_mtu_works_and_so_do_perftests_implied_flags() {
    assert_all_clean(&[
        ("send_lat -m 256 -q 1 -i 1 -x 3 -R --report_gbit", 5),
        ("ipoib_bw --mode ud -m 256", 50),
        ("ipoib_bw -m 256 -s 3000", 20),
    ]);
    let sandbox = Sandbox::new();
    let server = start_server(&sandbox, "send_bw -m 256");
    let client = format!("send_bw {CLIENT} -s 900 -n 30 -q 2 --json");
    assert_clean(&sandbox.run(BENCH, &client).json(), 30);
    assert_clean(&server.finish().json(), 30);
}

#[test]
fn an_absent_peer_is_explained_as_pmd_explains_it() {
    let sandbox = Sandbox::new();
    let client = sandbox.start(BENCH, &format!("send_bw {CLIENT}"));
    client.wait_until_it_says("192.0.2.1 does not answer");
}

#[test]
fn all_sizes_end_at_the_most_that_fits() {
    let report = bench("ipoib_bw --mode ud -m 1024 -a -n 5 --json").json();
    assert_eq!(column(&report, "size"), [32, 64, 128, 256, 512, 1020]);
    assert_clean(&report, 5);
}

#[test]
fn a_lossy_wire_costs_datagrams_and_nothing_else() {
    let lossy = "-s 64 --sim loss=0.05,seed=1 --verify --json";
    for test in ["ipoib_bw --mode ud -n 2000", "send_lat -c UD -n 150"] {
        let report = bench(&format!("{test} {lossy}")).json();
        assert!(
            column(&report, "received") < column(&report, "sent"),
            "{report}"
        );
        assert_eq!(column(&report, "corrupt"), [0]);
    }
    assert_clean(
        &bench(&format!("ipoib_bw --mode cm -n 200 {lossy}")).json(),
        200,
    );
}

#[test]
fn both_ends_can_share_one_cpu() {
    let cpu = nix::sched::sched_getcpu().unwrap();
    assert_clean(&bench(&format!("-n 10 --cores {cpu} --json")).json(), 10);
}

#[test]
fn a_server_follows_its_client_and_both_report() {
    for test in ["ipoib_bw --mode ud", "ipoib_lat", "send_bw", "read_lat"] {
        let sandbox = Sandbox::new();
        let server = start_server(&sandbox, test);
        let client = sandbox.run(
            BENCH,
            &format!("{test} {CLIENT} -s 900 -n 30 --verify --json"),
        );
        for report in [client.json(), server.finish().json()] {
            assert_eq!(column(&report, "size"), [900]);
            assert_clean(&report, 30);
        }
    }
}

#[test]
fn ends_that_disagree_both_say_why() {
    let cases = [
        ("send_bw", "read_bw", "name the same test"),
        ("ipoib_bw --mode ud", "ipoib_bw", "differ in --mode"),
        ("send_bw -s 64", "send_bw -s 128", "differ in --size"),
        ("send_bw", "send_bw -q 64", "the client's -q"),
    ];
    for (server, client, reason) in cases {
        let sandbox = Sandbox::new();
        let server = start_server(&sandbox, server);
        sandbox
            .run(BENCH, &format!("{client} {CLIENT}"))
            .assert_fails(1, reason);
        server.finish().assert_fails(1, reason);
    }
}

#[test]
fn a_running_test_can_be_watched_and_interrupted() {
    let sandbox = Sandbox::new();
    let running = sandbox.start(BENCH, "send_bw -s 64 -D 1h --control bench.sock");
    eventually(|| {
        let stats = sandbox.run(CTL, "--control bench.sock stats --json");
        (stats.status == Some(0) && stats.json()["counters"]["tx_packets"].as_u64()? > 100)
            .then_some(())
    });
    running.signal(Signal::SIGINT);
    running.finish().assert_fails(1, "interrupted");
    assert!(!sandbox.path("bench.sock").exists());
}

#[test]
fn the_histogram_log_has_an_interval_for_each_size() {
    let sandbox = Sandbox::new();
    sandbox
        .run(BENCH, "ipoib_lat --mode ud -m 1024 -a -n 2 --hdr-log log")
        .text();
    let log = std::fs::read(sandbox.path("log")).unwrap();
    let tag = |entry| match entry {
        LogEntry::Interval(interval) => Some(interval.tag()?.as_str().to_owned()),
        _ => None,
    };
    let tags: Vec<_> = IntervalLogIterator::new(&log)
        .map(Result::unwrap)
        .filter_map(tag)
        .collect();
    assert_eq!(
        tags,
        [32, 64, 128, 256, 512, 1020].map(|size| format!("ipoib_lat-ud-{size}"))
    );
}

#[test]
fn what_would_be_ignored_is_refused() {
    for (arguments, message) in [
        ("send_bww", "no test `send_bww`"),
        ("send_bw --use_cuda 0", "pmd-run"),
        ("atomic_bw", "pmd-run"),
        ("send_bw -i 2", "port 1"),
        ("send_lat -q 2", "--qp does not apply"),
        ("send_bw -q 512 -t 4096", "lower -q"),
        ("send_bw --vlan 5000", "--vlan: "),
        ("send_bw --mode ud", "--mode does not apply to send_bw"),
        ("ipoib_bw -c UD", "--connection does not apply"),
        ("ipoib_bw -Q 4", "--cq-mod does not apply"),
        ("send_lat -b", "--bidirectional does not apply"),
        ("read_bw -I 32", "--inline_size does not apply"),
        ("write_bw -c UD", "needs -c RC"),
        ("send_bw -t 4 -l 8", "raise -t"),
        ("send_bw --hdr-log log", "latency test"),
        ("send_bw 192.0.2.1", "needs -d"),
        ("send_bw -m 1500", "path MTU"),
        ("-s 64", "name a test"),
        ("ipoib_bw --mode ud -s 5000", "32 to 4092 bytes"),
        ("atomic_lat -s 64", "8 to 8 bytes"),
    ] {
        bench(arguments).assert_fails(2, message);
    }
}
