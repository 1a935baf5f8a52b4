//! The text exposition format.

use std::fmt::Display;
use std::time::Duration;

use crate::{Class, Counter, Direction, State, Stats, Status, Tally};

/// A page of metrics. Samples belong to the family that was declared last.
#[derive(Default)]
struct Page {
    text: String,
    family: String,
}

impl Page {
    fn declare(&mut self, name: String, kind: &str, help: &str) -> &mut Self {
        self.text += &format!("# HELP {name} {help}\n# TYPE {name} {kind}\n");
        self.family = name;
        self
    }

    fn counter(&mut self, name: &str, help: &str) -> &mut Self {
        self.declare(format!("pmd_{name}_total"), "counter", help)
    }

    fn gauge(&mut self, name: &str, help: &str) -> &mut Self {
        self.declare(format!("pmd_{name}"), "gauge", help)
    }

    fn sample(&mut self, labels: &[(&str, &str)], value: impl Display) {
        let escape = |text: &str| {
            let text = text.replace('\\', r"\\");
            text.replace('"', "\\\"").replace('\n', r"\n")
        };
        let pair = |&(name, text): &(&str, &str)| format!("{name}=\"{}\"", escape(text));
        let pairs: Vec<_> = labels.iter().map(pair).collect();
        self.text += &match labels {
            [] => format!("{} {value}\n", self.family),
            _ => format!("{}{{{}}} {value}\n", self.family, pairs.join(",")),
        };
    }
}

/// Every metric of an instance.
pub fn render(status: &Status, stats: &Stats) -> String {
    let mut page = Page::default();
    instance(&mut page, status, stats);
    threads(&mut page, stats);
    page.counter("device_events", "The device's own counters.");
    for (name, count) in &stats.device {
        page.sample(&[("counter", name)], count);
    }
    cache_occupancy(&mut page, stats);
    page.text
}

fn cache_occupancy(page: &mut Page, stats: &Stats) {
    page.gauge("cache_occupancy_bytes", "L3 cache held by a polling core.");
    for core in &stats.cores {
        for domain in core.cache.iter().flat_map(|cache| &cache.domains) {
            if let Some(bytes) = domain.bytes {
                let (core, domain) = (core.core.to_string(), domain.id.to_string());
                page.sample(&[("core", &core), ("domain", &domain)], bytes);
            }
        }
    }
}

fn instance(page: &mut Page, status: &Status, stats: &Stats) {
    let identity = [
        ("version", status.driver_version.as_str()),
        ("device", &status.device),
        ("chip", &status.chip),
        ("firmware", &status.firmware),
        ("mode", status.mode.as_deref().unwrap_or_default()),
        ("simulated", if status.simulated { "true" } else { "false" }),
    ];
    page.gauge("info", "What this instance is.")
        .sample(&identity, 1);
    page.gauge("up", "Whether it is ready for traffic.")
        .sample(&[], u8::from(status.state == State::Up));
    page.gauge("uptime_seconds", "Time since it started.")
        .sample(&[], status.uptime_s);
    page.gauge(
        "control_busy_seconds",
        "Time since the control thread was last free.",
    )
    .sample(
        &[],
        Duration::from_millis(status.control_busy_ms).as_secs_f64(),
    );
    page.counter("dump_records", "Records added to the dump ring.")
        .sample(&[], stats.dump_records);
    page.counter(
        "trace_overruns",
        "Trace records overwritten while being read.",
    )
    .sample(&[], stats.trace_overruns);
    page.counter("log_lines_dropped", "Log lines that could not be written.")
        .sample(&[], stats.log_lines_dropped);
    page.counter(
        "kernel_socket_drops",
        "Datagrams from any interface that found a kernel UDP socket full.",
    )
    .sample(&[], stats.kernel_socket_drops);
    page.gauge("warnings", "Warnings that `pmd-ctl status` shows.")
        .sample(&[], status.warnings.len());
}

fn threads(page: &mut Page, stats: &Stats) {
    let cores = stats
        .cores
        .iter()
        .map(|core| (core.core.to_string(), &core.tally));
    let threads: Vec<(String, &Tally)> =
        cores.chain([("control".into(), &stats.control)]).collect();
    for &counter in Counter::ALL {
        page.counter(counter.name(), counter.help());
        for (core, tally) in &threads {
            page.sample(&[("core", core)], tally.counter(counter));
        }
    }
    page.counter("completions", "Work completions, by queue and class.");
    for (core, tally) in &threads {
        let counts = [tally.send_completions, tally.receive_completions];
        for (direction, counts) in Direction::ALL.into_iter().zip(counts) {
            for class in Class::ALL {
                let kind = [("direction", direction.name()), ("class", class.name())];
                page.sample(&[("core", core), kind[0], kind[1]], counts.of(class));
            }
        }
    }
    page.counter("drops", "Packets dropped, by reason.");
    for (reason, count) in &stats.total.drops {
        page.sample(&[("reason", reason)], count);
    }
    page.gauge("buffers", "Buffers, by who holds them.");
    for (core, Tally { buffers, .. }) in &threads {
        let held = buffers.total.saturating_sub(buffers.free + buffers.posted);
        for (state, count) in [
            ("free", buffers.free),
            ("posted", buffers.posted),
            ("held", held),
        ] {
            page.sample(&[("core", core), ("state", state)], count);
        }
    }
}
