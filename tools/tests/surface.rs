//! The names that scripts depend on. A release may add to them, and never take one away.

mod processes;

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use bnxt_diag::dump::FILE_NAME;
use bnxt_tools::{bench, ctl, daemon, run, sim};
use clap::{Command, CommandFactory};
use processes::{BENCH, CTL, PMD, Sandbox, eventually};
use serde_json::{Value, json};

const PROMISED: &str = include_str!("fixtures/surface-v1.txt");
/// It has every field, which no dump from a software NIC has.
const DUMP: &str = include_str!("../../pmd/diag/tests/fixtures/version-1/qp-dumps.jsonl");
/// Objects whose keys are the same names wherever they appear, and what those are names of.
const CATALOGUES: [(&str, &str); 3] = [
    ("counters", "counter"),
    ("drops", "drop"),
    ("device", "device-counter"),
];

/// A line for each name.
#[derive(Default)]
struct Surface(BTreeSet<String>);

impl Surface {
    /// The flags of a command that is typed as `path`, and of all below it.
    fn add_command(&mut self, path: &str, command: &Command) {
        self.0.insert(format!("command {path}"));
        for argument in command.get_arguments() {
            let longs = argument
                .get_long()
                .into_iter()
                .chain(argument.get_all_aliases().unwrap_or_default());
            let shorts = argument
                .get_short()
                .into_iter()
                .chain(argument.get_all_short_aliases().unwrap_or_default());
            let mut names: Vec<_> = longs.map(|long| format!("--{long}")).collect();
            // With the long name, or a letter could pass to another flag unnoticed.
            let long = names
                .first()
                .map(|long| format!(" ({long})"))
                .unwrap_or_default();
            names.extend(shorts.map(|short| format!("-{short}{long}")));
            names.extend(argument.get_index().map(|index| format!("<{index}>")));
            self.0
                .extend(names.iter().map(|name| format!("flag {path} {name}")));
            for value in argument.get_possible_values() {
                let line = |value| format!("value {path} {} {value}", names[0]);
                self.0.extend(value.get_name_and_aliases().map(line));
            }
        }
        // clap's own `help` repeats the whole tree.
        for below in command
            .get_subcommands()
            .filter(|below| below.get_name() != "help")
        {
            for name in below.get_all_aliases().chain([below.get_name()]) {
                self.add_command(&format!("{path} {name}"), below);
            }
        }
    }

    /// The flags of a command that clap does not parse.
    fn add_usage(&mut self, path: &str, usage: &str) {
        for line in usage.lines() {
            let flags = line
                .split_whitespace()
                .take_while(|word| word.starts_with('-'));
            self.0
                .extend(flags.map(|flag| format!("flag {path} {}", flag.trim_end_matches(','))));
        }
    }

    /// The keys in `value`, which `command` printed at `path`.
    fn add_json(&mut self, command: &str, path: &str, value: &Value) {
        for element in value.as_array().into_iter().flatten() {
            self.add_json(command, &format!("{path}[]"), element);
        }
        for (key, value) in value.as_object().into_iter().flatten() {
            let path = format!("{path}.{key}");
            self.0.insert(format!("json {command} {path}"));
            let catalogue = CATALOGUES.iter().find(|(name, _)| name == key);
            match catalogue.zip(value.as_object()) {
                Some(((_, kind), names)) => self
                    .0
                    .extend(names.keys().map(|name| format!("{kind} {name}"))),
                None => self.add_json(command, &path, value),
            }
        }
    }

    /// Each metric with its type, and the names of its labels.
    fn add_metrics(&mut self, page: &str) {
        for line in page.lines() {
            if let Some(declaration) = line.strip_prefix("# TYPE ") {
                self.0.insert(format!("metric {declaration}"));
            } else if let Some((metric, labels)) = line.split_once('{') {
                let names = labels
                    .split("\",")
                    .filter_map(|label| label.split_once('='));
                self.0
                    .extend(names.map(|(name, _)| format!("label {metric} {name}")));
            }
        }
    }

    fn add_instance(&mut self, sandbox: &Sandbox) {
        let start = |host: u8, peer: u8| {
            let device = "-d sim:socket=wire --cache-source off";
            let addresses = format!("--ip 192.0.2.{host}/24 --ipoib 198.51.100.{host}/24");
            sandbox.start(
                PMD,
                &format!("{device} {addresses} --peer 192.0.2.{peer} --control {host}.sock"),
            )
        };
        let _hosts = [start(1, 2), start(2, 1)];
        let run = |command: &str| sandbox.run(CTL, &format!("--control 1.sock {command}"));
        let ask = |command: &str| run(&format!("{command} --json"));

        let ping = eventually(|| {
            Some(ask("ping 198.51.100.2 -c 1")).filter(|ping| ping.status == Some(0))
        });
        self.add_json("ping", "", &ping.json());
        // These two are published at intervals.
        eventually(|| (ask("neigh").json()["neighbours"] != json!([])).then_some(()));
        eventually(|| (ask("stats").json()["device"] != json!({})).then_some(()));
        eventually(|| (ask("res").json()["peers"] != json!([])).then_some(()));
        for command in ["status", "stats", "neigh", "res", "dump level"] {
            self.add_json(command, "", &ask(command).json());
        }
        self.add_json(
            "stats -i",
            ".rates",
            &ask("stats -i 0.01 -c 1").json()["rates"],
        );
        self.add_metrics(&run("metrics").text());
    }

    fn current() -> Self {
        let (mut surface, sandbox) = (Self::default(), Sandbox::new());
        for mut command in [
            daemon::Args::command(),
            ctl::Args::command(),
            bench::Args::command(),
            run::Args::command(),
            sim::Args::command(),
        ] {
            command.build();
            surface.add_command(command.get_name(), &command);
        }
        surface.add_usage(
            "pmd-ctl hugepages",
            &sandbox.run(CTL, "hugepages --help").text(),
        );
        surface.add_instance(&sandbox);

        fs::write(sandbox.path(FILE_NAME), DUMP).unwrap();
        let dump = sandbox.run(CTL, "dump qp-errors --state-dir . --json");
        surface.add_json("dump qp-errors", "", &dump.json());
        for test in ["send_bw", "send_lat"] {
            let report = sandbox.run(BENCH, &format!("{test} -s 64 -n 10 --json"));
            surface.add_json("pmd-bench", "", &report.json());
        }
        surface
    }
}

#[test]
fn every_name_of_version_1_still_exists() {
    let Surface(current) = Surface::current();
    let listing = Path::new(env!("CARGO_TARGET_TMPDIR")).join("surface.txt");
    fs::write(
        &listing,
        String::from_iter(current.iter().map(|line| format!("{line}\n"))),
    )
    .unwrap();

    assert!(!PROMISED.is_empty());
    let gone: Vec<_> = PROMISED
        .lines()
        .filter(|&line| !current.contains(line))
        .collect();
    assert!(
        gone.is_empty(),
        "these were promised, so put them back: {gone:#?}\n{} lists what there is",
        listing.display()
    );
}
