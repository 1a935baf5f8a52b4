//! `top`: a live view.

use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::Result;
use bnxt_diag::{Class, RETRANSMISSIONS, Stats, Status};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::termios::{self, LocalFlags, SetArg, Termios};

use super::rates::{Flow, Rates, Sample};
use super::{Common, stats, status};
use crate::interrupt::{Interrupt, parse_duration};
use crate::output::{or_dash, print, print_json, row, scaled, table, write_error};

/// The first frame comes this soon, so that the screen is not blank for a whole interval.
const FIRST_INTERVAL: Duration = Duration::from_millis(200);
const KEY_POLL_MS: u8 = 20;
/// Switch to the alternate screen and hide the cursor; and the reverse.
const ENTER: &str = "\x1b[?1049h\x1b[?25l";
const LEAVE: &str = "\x1b[?25h\x1b[?1049l";
const HOME: &str = "\x1b[H";
const CLEAR_LINE: &str = "\x1b[2K";
const CLEAR_BELOW: &str = "\x1b[J";

#[derive(Debug, clap::Args)]
pub(super) struct Args {
    /// The time between frames
    #[arg(short, long, value_name = "SECONDS", default_value = "1", value_parser = parse_duration)]
    interval: Duration,

    /// Print this many frames, one below the other [default: live on a terminal, otherwise 1]
    #[arg(short, long, short_alias = 'n', value_name = "N")]
    count: Option<u64>,
}

pub(super) fn run(common: &Common, args: &Args) -> Result<()> {
    let mut client = common.connect()?;
    let interrupt = Interrupt::catch(None)?;
    let mut before = client.stats()?;
    let is_live = args.count.is_none() && !common.json && io::stdout().is_terminal();
    let screen = is_live.then(Screen::enter).transpose()?;
    for index in 0..args.count.unwrap_or(if is_live { u64::MAX } else { 1 }) {
        let goes_on = match &screen {
            Some(screen) if index == 0 => screen.wait(FIRST_INTERVAL, &interrupt),
            Some(screen) => screen.wait(args.interval, &interrupt),
            None => interrupt.sleep(args.interval),
        };
        if !goes_on {
            break;
        }
        let stats = client.stats()?;
        let rates = Rates::between(&before, &stats);
        match &screen {
            Some(screen) => screen.draw(&frame(&client.status()?, &stats, &rates))?,
            None if common.json => print_json(&Sample {
                stats: &stats,
                rates: &rates,
            })?,
            None => print(frame(&client.status()?, &stats, &rates) + "\n")?,
        }
        before = stats;
    }
    Ok(())
}

fn frame(status: &Status, stats: &Stats, rates: &Rates) -> String {
    let link = status
        .mode
        .as_ref()
        .map(|mode| format!(", {mode}, MTU {}", or_dash(status.mtu)));
    let completions = Class::ALL.map(|c| format!("{} {}", stats.total.completions.of(c), c.name()));
    let retransmissions = stats.device.get(RETRANSMISSIONS).zip(rates.retransmissions);
    let retransmissions =
        retransmissions.map(|(all, rate)| format!("{}/s, {all} in all", scaled(rate)));
    let mut lines = vec![
        format!("{} on {}", status.ip, status::device(status)),
        format!(
            "{}{}, running for {}\n",
            status::state(status),
            link.unwrap_or_default(),
            status::uptime(status)
        ),
        cores(stats, rates) + "\n",
        format!("completions: {}", completions.join(", ")),
        format!("retransmissions: {}", or_dash(retransmissions)),
        stats::buffers(&stats.total),
        stats::cache_occupancy(stats),
    ];
    lines.extend(stats::dump_hint(stats));
    lines.push(format!("\n{}", drops(stats, rates)));
    lines.join("\n")
}

fn cores(stats: &Stats, rates: &Rates) -> String {
    let mut rows = vec![[row!["CORE", "CPU"], Flow::headings(), row!["FREE"]].concat()];
    for (core, flow) in stats.cores.iter().zip(&rates.cores) {
        let free = core.tally.buffers.free;
        rows.push([row![core.core, or_dash(core.cpu)], flow.cells(), row![free]].concat());
    }
    rows.push(
        [
            row!["all", ""],
            rates.total.cells(),
            row![stats.total.buffers.free],
        ]
        .concat(),
    );
    // Cells of one width keep the columns still from frame to frame.
    rows.iter_mut()
        .flat_map(|row| &mut row[2..])
        .for_each(|cell| *cell = format!("{cell:>5}"));
    table("<>>>>>>>>>>", &rows)
}

/// The reasons that have occurred, the currently most frequent first.
fn drops(stats: &Stats, rates: &Rates) -> String {
    let counts = stats.total.drops.iter().filter(|&(_, &count)| count > 0);
    let mut drops: Vec<_> = counts
        .map(|(name, n)| (name, rates.total.drops[name], n))
        .collect();
    if drops.is_empty() {
        return "drops: none".to_owned();
    }
    drops.sort_by(|a, b| b.1.total_cmp(&a.1).then(b.2.cmp(a.2)));
    let mut rows = vec![row!["DROPS", "PER s", "IN ALL"]];
    for (name, rate, count) in drops {
        rows.push(row![name, scaled(rate), count, stats::explain_drop(name)]);
    }
    table("<>>", &rows)
}

/// The terminal, taken over until this is dropped.
struct Screen {
    /// The keyboard's settings before, if standard input is one.
    saved: Option<Termios>,
}

fn write(text: &str) -> Result<()> {
    let mut out = io::stdout();
    out.write_all(text.as_bytes())
        .and_then(|()| out.flush())
        .map_err(write_error)
}

impl Screen {
    fn enter() -> Result<Self> {
        let screen = Self {
            saved: termios::tcgetattr(io::stdin()).ok(),
        };
        if let Some(mut settings) = screen.saved.clone() {
            settings
                .local_flags
                .remove(LocalFlags::ICANON | LocalFlags::ECHO);
            termios::tcsetattr(io::stdin(), SetArg::TCSANOW, &settings)?;
        }
        write(ENTER)?;
        Ok(screen)
    }

    /// Waits, and returns whether the user still wants to watch.
    fn wait(&self, duration: Duration, interrupt: &Interrupt) -> bool {
        if self.saved.is_none() {
            return interrupt.sleep(duration);
        }
        let (start, keyboard) = (Instant::now(), io::stdin());
        while start.elapsed() < duration && !interrupt.has_come() {
            let mut key = [b'q'];
            if poll(
                &mut [PollFd::new(keyboard.as_fd(), PollFlags::POLLIN)],
                KEY_POLL_MS,
            ) == Ok(1)
                && (nix::unistd::read(&keyboard, &mut key).is_err() || key == *b"q")
            {
                return false;
            }
        }
        !interrupt.has_come()
    }

    fn draw(&self, frame: &str) -> Result<()> {
        let (height, width) = console::Term::stdout().size();
        let lines = frame
            .lines()
            .chain(["", "Press q to quit."])
            .take(height.into());
        let cut = |line| {
            format!(
                "{CLEAR_LINE}{}",
                console::truncate_str(line, width.into(), "…")
            )
        };
        write(&format!(
            "{HOME}{}{CLEAR_BELOW}",
            lines.map(cut).collect::<Vec<_>>().join("\n")
        ))
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        // These fail only if the terminal is gone.
        let _ = write(LEAVE);
        if let Some(saved) = &self.saved {
            let _ = termios::tcsetattr(io::stdin(), SetArg::TCSANOW, saved);
        }
    }
}
