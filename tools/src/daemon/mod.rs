//! `pmd`: runs an IPoIB link on one device until it is told to stop.

mod args;
mod bridge;
mod file;
mod logging;
mod settings;
mod sources;
mod supervisor;
mod tun;
pub(crate) mod values;

use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::atomic::AtomicBool;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use pmd::{ErrorKind, Nic};

pub use args::Args;
use bridge::Bridge;
use settings::Settings;
use supervisor::Supervisor;
use tun::Tun;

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
    logging::start(settings.log_level, settings.log_format);
    let result = if args.check_config {
        print(&settings, args.json)
    } else {
        run(&settings)
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            tracing::error!("{error:#}");
            ExitCode::FAILURE
        }
    }
}

fn print(settings: &Settings, as_json: bool) -> Result<()> {
    let text = match as_json {
        true => serde_json::to_string_pretty(&settings.table())?,
        false => toml::to_string(&settings.table())?,
    };
    writeln!(io::stdout(), "{}", text.trim_end()).context("printing the settings")
}

fn run(settings: &Settings) -> Result<()> {
    let signalled = supervisor::catch_signals()?;
    let mut nic = settings.builder().open()?;
    let tun = settings
        .tun
        .as_deref()
        .map(|name| create_tun(name, settings, &nic))
        .transpose()?;
    let alive: Vec<_> = (0..nic.core_count())
        .map(|_| AtomicBool::new(false))
        .collect();
    let supervisor = Supervisor {
        hub: pmd::internal::hub(&nic),
        stopper: nic.stopper(),
        signalled: &signalled,
        alive: &alive,
    };
    thread::scope(|scope| {
        scope.spawn(|| supervisor.run());
        let result = serve(&mut nic, tun.as_ref(), &alive);
        supervisor.stopper.stop();
        result
    })?;
    Ok(nic.close()?)
}

fn create_tun(name: &str, settings: &Settings, nic: &Nic) -> Result<Tun> {
    let mtu = nic
        .ipoib_mtu()
        .context("the device was opened without its IPoIB link")?;
    let tun = Tun::create(name, &settings.ipoib, u16::try_from(mtu)?, nic.core_count())?;
    settings
        .routes
        .iter()
        .try_for_each(|&(range, _)| tun.add_route(range))?;
    tracing::info!("created the interface {name} with MTU {mtu}");
    Ok(tun)
}

/// Polls until stopped. A lost device is reopened under the same TUN interface.
fn serve(nic: &mut Nic, tun: Option<&Tun>, alive: &[AtomicBool]) -> pmd::Result<()> {
    let hub = pmd::internal::hub(nic);
    let backs_off = nic.is_simulated();
    loop {
        let result = nic.run(|core| {
            let index = core.index();
            let tun = tun.map(|tun| tun.queue(index));
            Bridge {
                tun,
                probe: hub.core_probe(index),
                alive: &alive[index],
                backs_off,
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
