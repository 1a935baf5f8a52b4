//! Prints results as they come, with perftest's columns.

use std::fs::File;
use std::io::Write;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use hdrhistogram::Histogram;
use hdrhistogram::serialization::V2DeflateSerializer;
use hdrhistogram::serialization::interval_log::{IntervalLogWriterBuilder, Tag};
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::json;

use super::args::Output;
use super::measure::FULL_PROGRESS;
use super::outcome::{Figures, Outcome};
use super::plan::{Metric, Operation, Stage, Test};
use super::plot;
use super::session::Event;
use crate::output::{note, print, print_json, row};

const MIB_PER_GBIT: f64 = 1e9 / 8.0 / (1 << 20) as f64;
const SIMULATED: &str =
    "Software NIC: these figures include its work, and say nothing about a card.";

pub(super) struct Report<'a> {
    output: &'a Output,
    /// Opened before the test, so that a bad path does not waste it.
    log: Option<File>,
    bar: ProgressBar,
    started: SystemTime,
    stage: Option<(Stage, usize)>,
    simulated: bool,
    /// The test whose heading was printed last in this stage.
    heading: Option<Test>,
    current: Option<Test>,
    outcomes: Vec<Outcome>,
    /// Each histogram with its tag, its start and its length.
    intervals: Vec<(String, Duration, Duration, Histogram<u64>)>,
}

impl<'a> Report<'a> {
    pub(super) fn new(output: &'a Output) -> Result<Self> {
        let create = |path: &std::path::PathBuf| {
            File::create(path).with_context(|| format!("cannot create {}", path.display()))
        };
        Ok(Self {
            output,
            log: output.hdr_log.as_ref().map(create).transpose()?,
            bar: ProgressBar::hidden(),
            started: SystemTime::now(),
            stage: None,
            simulated: false,
            heading: None,
            current: None,
            outcomes: Vec::new(),
            intervals: Vec::new(),
        })
    }

    pub(super) fn show_progress(&self, progress: u64) {
        self.bar.set_position(progress);
    }

    pub(super) fn take(&mut self, event: Event) -> Result<()> {
        self.bar.finish_and_clear();
        match event {
            Event::Met {
                stage,
                mtu,
                simulated,
            } => {
                if simulated && !self.simulated && !self.output.json {
                    print(SIMULATED)?;
                }
                (self.stage, self.simulated, self.heading) = (Some((stage, mtu)), simulated, None);
            }
            Event::Started(round) => {
                self.current = Some(round.test);
                // It draws only if standard error is a terminal.
                self.bar = ProgressBar::new(FULL_PROGRESS)
                    .with_style(ProgressStyle::with_template("{msg} {bar:40} {percent}%")?)
                    .with_message(format!("{}, {} bytes", round.test.name(), round.size));
            }
            Event::Finished(outcome, samples) => {
                if !self.output.json {
                    self.print(&outcome, samples.as_ref())?;
                }
                if let Some(samples) = samples {
                    let length = Duration::from_secs_f64(outcome.seconds);
                    let start = self
                        .started
                        .elapsed()
                        .unwrap_or_default()
                        .saturating_sub(length);
                    let tag = format!("{}-{}-{}", outcome.test, outcome.mode, outcome.size);
                    self.intervals.push((tag, start, length, samples));
                }
                self.outcomes.push(outcome);
            }
        }
        Ok(())
    }

    fn print(&mut self, outcome: &Outcome, samples: Option<&Histogram<u64>>) -> Result<()> {
        let (Some((stage, mtu)), Some(test)) = (&self.stage, self.current) else {
            return Ok(());
        };
        let (headings, cells) = columns(outcome, self.output.report_gbits);
        let line = |cells: &[String]| {
            let widths = headings.iter().map(String::len);
            let padded = cells
                .iter()
                .zip(widths)
                .map(|(cell, width)| format!("{cell:>width$}"));
            padded.collect::<Vec<_>>().join("  ")
        };
        if self.heading.replace(test) != Some(test) {
            print(format!(
                "\n{}\n{}",
                title(stage, test, *mtu),
                line(&headings)
            ))?;
        }
        print(line(&cells))?;
        if outcome.received < outcome.sent {
            note(format!(
                "Lost: {} of {}.",
                outcome.sent - outcome.received,
                outcome.sent
            ));
        }
        match samples.filter(|samples| !stage.workload.all && !samples.is_empty()) {
            Some(samples) => print(format!("\n{}", plot::render(samples))),
            None => Ok(()),
        }
    }

    /// Writes what is held back until the end, and fails if a result shows a fault.
    pub(super) fn finish(mut self, name: &str) -> Result<()> {
        if self.output.json {
            print_json(
                &json!({ "test": name, "simulated": self.simulated, "results": self.outcomes }),
            )?;
        }
        if let Some(file) = self.log.take() {
            self.write_log(file)
                .context("cannot write the HdrHistogram log")?;
        }
        for Outcome {
            size,
            sent,
            received,
            corrupt,
            mode,
            ..
        } in &self.outcomes
        {
            ensure!(
                *corrupt == 0,
                "{corrupt} messages of {size} bytes arrived corrupt"
            );
            let is_enough = if mode == "ud" {
                *received > 0
            } else {
                received == sent
            };
            ensure!(
                is_enough,
                "{received} of {sent} messages of {size} bytes arrived"
            );
        }
        Ok(())
    }

    fn write_log(&self, mut file: File) -> Result<()> {
        let (mut text, mut serializer) = (Vec::new(), V2DeflateSerializer::new());
        let mut log = IntervalLogWriterBuilder::new()
            .add_comment("pmd-bench latencies in nanoseconds")
            .with_start_time(self.started)
            .with_base_time(self.started)
            .begin_log_with(&mut text, &mut serializer)?;
        for (tag, start, length, samples) in &self.intervals {
            log.write_histogram(samples, *start, *length, Tag::new(tag))?;
        }
        Ok(file.write_all(&text)?)
    }
}

impl Drop for Report<'_> {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}

fn title(stage: &Stage, test: Test, mtu: usize) -> String {
    let remarks = [
        (test.operation == Operation::Ipoib).then(|| format!("MTU {mtu}")),
        stage.workload.bidirectional.then(|| "both ways".to_owned()),
        stage
            .workload
            .verify
            .then(|| "every byte checked".to_owned()),
        (test.metric == Metric::Latency).then(|| {
            format!(
                "{} round trip",
                if test.is_fetch() { "a whole" } else { "half a" }
            )
        }),
    ];
    let remarks: String = remarks
        .into_iter()
        .flatten()
        .map(|text| format!(", {text}"))
        .collect();
    format!(
        "{} over {}{remarks}",
        test.name(),
        stage.transport().to_uppercase()
    )
}

/// The headings and the cells of a result's line.
fn columns(outcome: &Outcome, in_gbits: bool) -> (Vec<String>, Vec<String>) {
    let figure = |heading: &str, value: f64| (heading.to_owned(), format!("{value:.2}"));
    let figures = match outcome.figures {
        Figures::Bandwidth {
            mpps,
            gbps,
            peak_gbps,
        } => {
            let (unit, scale) = if in_gbits {
                ("Gb/sec", 1.0)
            } else {
                ("MiB/sec", MIB_PER_GBIT)
            };
            vec![
                figure(&format!("BW peak[{unit}]"), peak_gbps * scale),
                figure(&format!("BW average[{unit}]"), gbps * scale),
                ("MsgRate[Mpps]".to_owned(), format!("{mpps:.6}")),
            ]
        }
        Figures::Latency {
            latency_us: latency,
        } => vec![
            figure("t_min[usec]", latency.min),
            figure("t_max[usec]", latency.max),
            figure("t_typical[usec]", latency.p50),
            figure("t_avg[usec]", latency.mean),
            figure("t_stdev[usec]", latency.stdev),
            figure("99%[usec]", latency.p99),
            figure("99.9%[usec]", latency.p999),
        ],
    };
    let mut columns = (
        row![" #bytes", "#iterations"],
        row![outcome.size, outcome.sent],
    );
    columns.extend(figures);
    columns
}
