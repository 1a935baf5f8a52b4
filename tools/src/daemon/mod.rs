//! `pmd`: runs an IPoIB link on one device until it is told to stop.

mod args;
mod bridge;
mod file;
mod interface;
mod reload;
mod settings;
mod sources;
mod supervisor;
pub(crate) mod values;

use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bnxt_fabric::affinity::start_aside;
use pmd::{ErrorKind, Nic};

pub use args::Args;
use bridge::Bridge;
use interface::{Interface, Queues};
use reload::Reloader;
use settings::Settings;
use supervisor::Supervisor;

use crate::logging::Logging;
use crate::output::exit_status;

const WRONG_USAGE: u8 = 2;
/// The pause between attempts to reopen a lost device doubles from the first to the longest.
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// The whole program.
pub fn main(args: &Args) -> ExitCode {
    let settings = match Settings::load(args) {
        Ok(settings) => settings,
        Err(error) => {
            let _ = writeln!(io::stderr(), "pmd: {error:#}");
            let is_unreadable = error.is::<io::Error>();
            return if is_unreadable {
                ExitCode::FAILURE
            } else {
                WRONG_USAGE.into()
            };
        }
    };
    if args.check_config {
        return exit_status("pmd", print(&settings, args.json));
    }
    let start_log = || Logging::start(settings.log_level, settings.log_format);
    let logging = match start_aside(&settings.cpus(), start_log) {
        Ok(logging) => logging,
        Err(error) => return exit_status("pmd", Err(error)),
    };
    let result = run(args, settings, &logging).inspect_err(|error| tracing::error!("{error:#}"));
    logging.finish();
    result.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

/// After a panic the process is ending, and teardown should still be tried.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn print(settings: &Settings, as_json: bool) -> Result<()> {
    let text = match as_json {
        true => serde_json::to_string_pretty(&settings.table())?,
        false => toml::to_string(&settings.table())?,
    };
    writeln!(io::stdout(), "{}", text.trim_end()).context("printing the settings")
}

fn run(args: &Args, settings: Settings, logging: &Logging) -> Result<()> {
    let signals = supervisor::Signals::catch()?;
    let mut nic = settings.builder().open()?;
    let (hub, stopper, cpus) = (pmd::internal::hub(&nic), nic.stopper(), settings.cpus());
    let sleeps = settings.sleeps();
    let link = pmd::internal::link(&nic).context("the device was opened without its IPoIB link")?;
    let open = |name| Interface::open(name, &settings, &nic, link.clone());
    let (interface, follower) = settings.tun.as_deref().map(open).transpose()?.unzip();
    let queues = interface.as_ref().map(Interface::queues);
    let reloader = Arc::new(Reloader {
        args: args.clone(),
        settings: Mutex::new(settings),
        link,
        interface: interface.map(Mutex::new),
        logging: logging.clone(),
        hub: Arc::clone(&hub),
    });
    reloader.serve_requests();
    let alive: Vec<_> = (0..nic.core_count())
        .map(|_| AtomicBool::new(false))
        .collect();
    let supervisor = Supervisor {
        hub,
        stopper: stopper.clone(),
        signals: &signals,
        reloader: &reloader,
        alive: &alive,
    };
    thread::scope(|scope| {
        start_aside(&cpus, || {
            scope.spawn(|| supervisor.run());
            if let Some((follower, interface)) = follower.zip(reloader.interface.as_ref()) {
                scope.spawn(|| follower.run(interface, &stopper));
            }
        });
        let result = serve(&mut nic, queues.as_deref(), &alive, sleeps);
        stopper.stop();
        result
    })?;
    Ok(nic.close()?)
}

/// Polls until stopped. A lost device is reopened under the same TUN interface.
fn serve(
    nic: &mut Nic,
    queues: Option<&Queues>,
    alive: &[AtomicBool],
    sleeps: bool,
) -> pmd::Result<()> {
    let hub = pmd::internal::hub(nic);
    loop {
        let result = nic.run(|core| {
            let index = core.index();
            Bridge {
                queues,
                probe: hub.core_probe(index),
                alive: &alive[index],
                sleeps,
            }
            .run(core)
        });
        match result {
            Err(error) if error.kind() == ErrorKind::DeviceLost => {
                if !reopen(nic) {
                    return Ok(());
                }
            }
            result => return result.map(drop),
        }
    }
}

/// Tries until the device is back, which gives true, or a stop is asked for.
fn reopen(nic: &mut Nic) -> bool {
    let stopper = nic.stopper();
    let mut pause = FIRST_PAUSE;
    loop {
        let retry_at = Instant::now() + pause;
        while Instant::now() < retry_at {
            if stopper.is_stopped() {
                return false;
            }
            thread::sleep(supervisor::TICK);
        }
        pause = (pause * 2).min(LONGEST_PAUSE);
        match nic.reopen() {
            Ok(()) => return true,
            Err(error) => tracing::warn!("reopening the device, next try in {pause:?}: {error}"),
        }
    }
}
