//! `pmd-sim`: serves a software NIC over vfio-user.

mod files;

use std::io::{self, ErrorKind};
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use bnxt_sim::{Card, Options, Server};

use self::files::Files;
use crate::interrupt::Interrupt;
use crate::output::note;

/// How often the files are read and written.
const FILE_PERIOD: Duration = Duration::from_millis(100);

const AFTER_HELP: &str = "\
It serves one client, and ends when that leaves or on SIGINT or SIGTERM. The exit status is 1 if
the guest's driver did something that a real card would not put up with.

With vfs=N it also serves N virtual functions. Each has a socket and files of its own, whose names
end in .vf0, .vf1 and so on.

Example:
  pmd-sim --listen nic.sock -d sim:chip=p7,socket=wire.sock &
  qemu-system-x86_64 ... -M q35,memory-backend=ram \\
    -object memory-backend-memfd,id=ram,size=1G,share=on \\
    -device '{\"driver\":\"vfio-user-pci\",\"socket\":{\"type\":\"unix\",\"path\":\"nic.sock\"}}'";

/// Serve a software Broadcom RoCE card to a virtual machine, over vfio-user.
#[derive(Debug, clap::Parser)]
#[command(name = "pmd-sim", version, after_help = AFTER_HELP)]
pub struct Args {
    /// The Unix socket to create for the virtual machine
    #[arg(long, value_name = "PATH")]
    listen: PathBuf,

    /// The card: `sim[:OPTION,...]`, with chip=p5|p7, function=pf|vf, vfs=N, mac=ADDR, socket=PATH,
    /// pcap=FILE, loss=F and the other options of docs/software-nic.md
    #[arg(short, long, default_value = "sim")]
    device: Options,

    /// Write every firmware command to this file, decoded, as one line of JSON each
    #[arg(long, value_name = "FILE")]
    command_log: Option<PathBuf>,

    /// Keep the violations and counters in this file, as JSON
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,

    /// Inject each line that is appended to this file, such as `wire loss=0.01` or `link-down`
    #[arg(long, value_name = "FILE")]
    faults: Option<PathBuf>,
}

/// Runs the command.
pub fn run(args: &Args) -> Result<()> {
    let log = tracing_subscriber::fmt()
        .with_writer(io::stderr)
        .with_ansi(false);
    log.with_max_level(tracing::Level::WARN)
        .with_target(false)
        .log_internal_errors(false)
        .init();
    let interrupt = Interrupt::catch(None)?;
    let card = Card::new(&args.device)?;
    let path = args.listen.display();
    let server =
        Server::listen(card.clone(), &args.listen).map_err(|error| match error.kind() {
            ErrorKind::AddrInUse => anyhow!("{path} exists; if no pmd-sim is using it, remove it"),
            _ => anyhow!(
                "cannot listen on {path}: {error}; choose a short path in a writable folder"
            ),
        })?;
    let functions = server.functions();
    let files = (0..functions.len()).map(|function| Files::open(args, function));
    let mut files = files.collect::<Result<Vec<_>>>()?;
    let mut update = || {
        files
            .iter_mut()
            .zip(functions)
            .try_for_each(|(files, card)| files.update(card))
    };
    note(format_args!(
        "pmd-sim: a software {:?} card waits on {path}",
        card.chip()
    ));

    let (mut due, mut upkeep) = (Instant::now(), Ok(()));
    let served = server.run(|| {
        if Instant::now() >= due {
            upkeep = update();
            due = Instant::now() + FILE_PERIOD;
        }
        if interrupt.has_come() || upkeep.is_err() {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    });
    upkeep.and_then(|()| update())?;
    if let Some(first) = functions.iter().flat_map(Card::violations).next() {
        let total: u64 = functions
            .iter()
            .map(|card| card.counters().violations)
            .sum();
        bail!("{total} violations; the first was {first}");
    }
    served.context("the vfio-user connection failed")
}
