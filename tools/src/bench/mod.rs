//! `pmd-bench`: throughput and latency, measured through the `pmd` library's public interface.

mod args;
mod inbound;
mod ipoib;
mod link;
mod measure;
mod outcome;
mod parts;
mod plan;
mod plot;
mod protocol;
mod report;
mod session;
mod setup;
#[cfg(test)]
mod tests;
mod verbs;

use std::net::IpAddr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Mutex, PoisonError};
use std::thread;
use std::time::{Duration, SystemTime};

use anyhow::{Result, bail, ensure};
use pmd::Nic;

pub use args::Args;
use link::Link;
use plan::{Metric, Stage, Test};
use protocol::Aborted;
use report::Report;
use session::{End, Event};
use setup::Seat;

use crate::interrupt::Interrupt;
use crate::logging::{LogFormat, Logging};
use crate::output::{WrongUsage, note};

/// How often the main thread wakes to draw progress, which may be on a polling CPU.
const REDRAW: Duration = Duration::from_millis(100);

/// The whole program.
pub fn run(args: &Args) -> Result<()> {
    // The library's warnings say why a link or a peer does not work.
    let logging = Logging::start(tracing::Level::WARN, LogFormat::Text)?;
    let result = run_stages(args);
    logging.finish();
    result
}

fn run_stages(args: &Args) -> Result<()> {
    let (test, host) = positionals(args).map_err(WrongUsage)?;
    args.workload.check(test).map_err(WrongUsage)?;
    let has_samples = test.is_none_or(|test| test.metric == Metric::Latency)
        && (host.is_some() || args.network.device.is_none());
    if args.output.hdr_log.is_some() && !has_samples {
        bail!(WrongUsage(
            "--hdr-log applies only to the client of a latency test".into()
        ));
    }
    let seats = setup::seats(&args.network, host)?;
    if !args.output.ignore_frequency {
        seats.iter().for_each(Seat::check_frequency);
    }
    let interrupt = Interrupt::catch(None)?;
    let mut report = Report::new(&args.output)?;
    let stages = Stage::all(test, &args.workload);
    for stage in &stages {
        let open = |seat: &Seat| Ok(seat.builder(&args.network, stage)?.open()?);
        let nics = seats.iter().map(open).collect::<Result<Vec<_>>>()?;
        if let [
            Seat {
                server: None, ip, ..
            },
        ] = seats[..]
        {
            note(format!("Waiting for a client; its HOST is {}.", ip.addr()));
        }
        let result = run_stage(stage, &seats, &nics, &mut report, &interrupt);
        if result.is_err() {
            nics.iter().for_each(explain_failed_qps);
        }
        result?;
        nics.into_iter().try_for_each(Nic::close)?;
    }
    report.finish(stages[0].name())
}

/// Shows what `pmd-ctl dump qp-errors` would, which cannot be asked once this process has ended.
fn explain_failed_qps(nic: &Nic) {
    let mut dump = pmd::internal::hub(nic).dump();
    dump.entries.truncate(1);
    if !dump.entries.is_empty() {
        note(crate::ctl::report::render(&dump, SystemTime::now(), false));
    }
}

/// The test and the host, either of which may be left out.
fn positionals(args: &Args) -> Result<(Option<Test>, Option<IpAddr>), String> {
    let (test, host) = match (&args.test, &args.host) {
        (Some(only), None) if only.parse::<IpAddr>().is_ok() => (None, Some(only)),
        (test, host) => (test.as_ref(), host.as_ref()),
    };
    let address = |text: &String| {
        text.parse()
            .map_err(|_| format!("`{text}` is not an IP address; HOST is the server's --ip"))
    };
    Ok((
        test.map(|name| Test::named(name)).transpose()?,
        host.map(address).transpose()?,
    ))
}

/// Runs each end on a thread of its own, while this one prints.
fn run_stage(
    stage: &Stage,
    seats: &[Seat],
    nics: &[Nic],
    report: &mut Report,
    interrupt: &Interrupt,
) -> Result<()> {
    let shares_cpu = matches!(seats, [server, client] if server.cpu == client.cpu);
    let (sender, events) = mpsc::channel();
    let (progress, unseen_progress) = (AtomicU64::new(0), AtomicU64::new(0));
    // The first failure is the cause. It stops the other end, which then fails too.
    let failure = Mutex::new(None);
    let fail = |error| {
        failure
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .get_or_insert(error);
        nics.iter().for_each(|nic| nic.stopper().stop());
    };
    let run_end = |seat: &Seat, nic: &Nic, events: Option<mpsc::Sender<Event>>| {
        for port in nic.ports()? {
            let mut core = port.start()?;
            let mut end = End {
                link: Link::new(&mut core, seat.peer(), shares_cpu),
                stage: stage.clone(),
                simulated: nic.is_simulated(),
                progress: if events.is_some() {
                    &progress
                } else {
                    &unseen_progress
                },
                events: events.clone(),
            };
            let result = if seat.server.is_some() {
                end.run_client()
            } else {
                end.run_server()
            };
            match result {
                // An end in this process reports its own failure.
                Err(error) if error.is::<Aborted>() && seats.len() > 1 => {}
                result => result?,
            }
        }
        Ok(())
    };
    thread::scope(|scope| {
        let mut sender = Some(sender);
        // The last end is the one that speaks for this process.
        for (seat, nic) in seats.iter().zip(nics).rev() {
            let (events, run_end, fail) = (sender.take(), &run_end, &fail);
            scope.spawn(move || run_end(seat, nic, events).unwrap_or_else(fail));
        }
        watch(&events, &progress, report, interrupt).unwrap_or_else(fail);
    });
    failure
        .into_inner()
        .unwrap_or_else(PoisonError::into_inner)
        .map_or(Ok(()), Err)
}

fn watch(
    events: &Receiver<Event>,
    progress: &AtomicU64,
    report: &mut Report,
    interrupt: &Interrupt,
) -> Result<()> {
    loop {
        ensure!(!interrupt.has_come(), "interrupted");
        match events.recv_timeout(REDRAW) {
            Ok(event) => report.take(event)?,
            Err(RecvTimeoutError::Timeout) => {
                report.show_progress(progress.load(Ordering::Relaxed))
            }
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
        }
    }
}
