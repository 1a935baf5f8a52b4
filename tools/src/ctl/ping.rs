//! `ping`.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use bnxt_diag::PingOutcome;
use serde_json::json;

use super::Common;
use crate::interrupt::{Interrupt, parse_duration};
use crate::output::{print, print_json};

#[derive(Debug, clap::Args)]
pub(super) struct Args {
    /// An address on the IPoIB link
    #[arg(value_name = "ADDR")]
    address: IpAddr,

    /// How many requests to send
    #[arg(short, long, value_name = "N", default_value_t = 4)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    count: u32,

    /// Bytes of data in each
    #[arg(short, long, value_name = "BYTES", default_value_t = 56)]
    size: u16,

    /// The time between requests
    #[arg(short, long, value_name = "SECONDS", default_value = "0.2", value_parser = parse_duration)]
    interval: Duration,

    /// How long to wait for each reply
    #[arg(short = 'W', long, value_name = "SECONDS", default_value = "2")]
    #[arg(value_parser = parse_duration)]
    timeout: Duration,
}

pub(super) fn run(common: &Common, args: &Args) -> Result<()> {
    let Args { address, size, .. } = *args;
    let mut client = common.connect()?;
    ensure!(
        client.status()?.mode.is_some(),
        "the instance has no IPoIB link to ping on, or is still starting"
    );
    let interrupt = Interrupt::catch(None)?;
    let (mut sent, mut times_us, mut failure) = (0, Vec::new(), None);
    loop {
        let start = Instant::now();
        sent += 1;
        let line = match client.ping(address, size, args.timeout)? {
            Some(PingOutcome::Reply(time)) => {
                let time_us = time.as_secs_f64() * 1e6;
                times_us.push(time_us);
                format!("{size} bytes from {address}: seq={sent} time={time_us:.1} us")
            }
            Some(PingOutcome::Failed(reason)) => {
                format!(
                    "not sent to {address}: seq={sent} {}",
                    failure.insert(reason)
                )
            }
            None => format!("no reply from {address}: seq={sent}"),
        };
        if !common.json {
            print(line)?;
        }
        if sent == args.count || !interrupt.sleep(args.interval.saturating_sub(start.elapsed())) {
            break;
        }
    }
    summarise(address, sent, &times_us, common.json)?;
    if times_us.is_empty() {
        let advice = "check that its host is running and, on one side, listed with --peer; \
                      `pmd-ctl neigh` shows how far resolution got";
        bail!(
            "{address} did not answer: {}",
            failure.as_deref().unwrap_or(advice)
        );
    }
    Ok(())
}

fn summarise(address: IpAddr, sent: u32, times_us: &[f64], json: bool) -> Result<()> {
    let received = times_us.len();
    let fold = |pick: fn(f64, f64) -> f64| times_us.iter().copied().reduce(pick);
    let mean = times_us.iter().sum::<f64>() / received as f64;
    let range = fold(f64::min).zip(fold(f64::max));
    if json {
        let times = range.map(|(min, max)| json!({ "min": min, "avg": mean, "max": max }));
        let summary =
            json!({ "address": address, "sent": sent, "received": received, "rtt_us": times });
        return print_json(&summary);
    }
    let loss = 100.0 - 100.0 * received as f64 / f64::from(sent);
    let times = range.map(|(min, max)| format!(", min/avg/max {min:.1}/{mean:.1}/{max:.1} us"));
    print(format!(
        "{sent} sent, {received} received, {loss:.0}% lost{}",
        times.unwrap_or_default()
    ))
}
