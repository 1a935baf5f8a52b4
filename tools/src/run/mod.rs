//! `pmd-run`: checks its flags, puts them in the environment, and becomes the program.

mod library;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::path::{self, Path};
use std::process::{Command, ExitCode};
use std::{env, iter};

use anyhow::{Context, Result, anyhow, ensure};
use bnxt_fabric::environment::{Environment, LIST_SEPARATOR, variable};
use bnxt_vfio::host::Host;
use clap::{ArgMatches, CommandFactory, FromArgMatches};

use crate::output::{WrongUsage, exit_status, note};

/// The statuses that shells give.
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

/// Run an unchanged libibverbs or librdmacm program on a Broadcom RoCE card or a software NIC,
/// with no kernel RDMA driver.
///
/// The program's devices are pmd0, pmd1 and so on. Each flag can also be given as a variable, such
/// as PMD_DEVICE or PMD_LOG_LEVEL.
#[derive(Debug, clap::Parser)]
#[command(name = "pmd-run", version, after_help = EXAMPLES)]
pub struct Args {
    /// A PCI address bound to vfio-pci, or `sim[:OPTION,...]` for a software NIC; may be repeated
    /// [default: a free supported function bound to vfio-pci]
    #[arg(short, long)]
    device: Vec<String>,

    /// The Ethernet address, and so the GID, of the device before it. Without -d: one for each
    /// bound function, in the order of their PCI addresses [default for sim: a free one]
    #[arg(long, value_name = "CIDR")]
    ip: Vec<String>,

    /// The Ethernet MTU, 352 to 9500 [default: 1500, or that of a software NIC's wire]
    #[arg(long, value_name = "N")]
    mtu: Option<String>,

    /// The router, for peers outside the subnet
    #[arg(long, value_name = "ADDR")]
    gateway: Option<String>,

    /// The VLAN id, 1 to 4094
    #[arg(long, value_name = "N")]
    vlan: Option<String>,

    /// The DSCP of RoCE packets whose traffic class the program leaves at 0; 0 to 63
    #[arg(long, value_name = "N")]
    dscp: Option<String>,

    /// The Ethernet priority of RoCE packets, 0 to 7
    #[arg(long, value_name = "N")]
    priority: Option<String>,

    /// Turn on priority flow control for RoCE's priority
    #[arg(long)]
    pfc: bool,

    /// The control socket for pmd-ctl [default: named after the device, in the runtime directory]
    #[arg(long, value_name = "PATH")]
    control: Option<String>,

    /// Keep QP error records in this directory too, so that they outlive the process
    #[arg(long, value_name = "DIR")]
    state_dir: Option<String>,

    /// error, warn, info, debug or trace; from warn on, every call that fails is explained
    /// [default: the driver's warnings only]
    #[arg(long, value_name = "LEVEL")]
    log_level: Option<String>,

    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    program: Vec<OsString>,
}

const EXAMPLES: &str = "\
Examples:
  pmd-run -d 3b:00.0 --ip 192.0.2.1/24 -- ib_write_bw
  pmd-run -d sim -- ibv_devinfo
  pmd-run -d sim:loss=0.01,seed=7 --log-level warn -- rping -c -a 127.0.0.1";

/// Returns only if the program cannot be started.
pub fn main() -> ExitCode {
    let matches = Args::command().get_matches();
    let args = Args::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    let reason = match command(&args, &matches) {
        Ok(mut command) => command.exec(),
        Err(error) => return exit_status("pmd-run", Err(error)),
    };
    let (status, remedy) = match reason.kind() {
        ErrorKind::NotFound => (NOT_FOUND, "Install it, or give its path"),
        _ => (CANNOT_RUN, "Check that it is a program that you may run"),
    };
    let program = args.program[0].display();
    note(format_args!(
        "pmd-run: cannot run `{program}`: {reason}. {remedy}"
    ));
    status.into()
}

fn command(args: &Args, matches: &ArgMatches) -> Result<Command> {
    let flags = args.settings(matches)?;
    let text_of = |flag: &str| {
        flags
            .get(flag)
            .cloned()
            .or_else(|| env::var(variable(flag)).ok())
    };
    Environment::read(text_of, &Host::this()).map_err(|error| match error.setting {
        Some(flag) if flags.contains_key(flag) || text_of(flag).is_none() => {
            WrongUsage(format!("--{flag}: {error}")).into()
        }
        Some(flag) => WrongUsage(format!("{}: {error}", variable(flag))).into(),
        None => anyhow!(error),
    })?;
    let mut command = Command::new(&args.program[0]);
    command.args(&args.program[1..]);
    command.envs(flags.iter().map(|(flag, text)| (variable(flag), text)));
    command.envs(library::loader_variables()?);
    Ok(command)
}

impl Args {
    /// The text of each setting that was given, by its flag.
    fn settings(&self, matches: &ArgMatches) -> Result<BTreeMap<&'static str, String>> {
        // The program may change its directory before it opens a device.
        let absolute = |path: &Option<String>| -> Result<Option<String>> {
            let Some(path) = path.as_ref().filter(|path| !path.trim().is_empty()) else {
                return Ok(path.clone());
            };
            let path = path::absolute(Path::new(path)).context("finding the current directory")?;
            Ok(Some(path.display().to_string()))
        };
        let list = |flag, items: &[String]| -> Result<Option<String>> {
            let wrong =
                format!("--{flag}: `{LIST_SEPARATOR}` cannot be part of it; repeat the flag");
            ensure!(!items.concat().contains(LIST_SEPARATOR), WrongUsage(wrong));
            Ok((!items.is_empty()).then(|| items.join(LIST_SEPARATOR)))
        };
        let all = [
            ("device", list("device", &self.device)?),
            ("ip", list("ip", &self.ips_by_device(matches)?)?),
            ("mtu", self.mtu.clone()),
            ("gateway", self.gateway.clone()),
            ("vlan", self.vlan.clone()),
            ("dscp", self.dscp.clone()),
            ("priority", self.priority.clone()),
            ("pfc", self.pfc.then(|| true.to_string())),
            ("control", absolute(&self.control)?),
            ("state-dir", absolute(&self.state_dir)?),
            ("log-level", self.log_level.clone()),
        ];
        let given = all
            .into_iter()
            .filter_map(|(flag, text)| Some((flag, text?)));
        let filled = |(flag, text): (&'static str, String)| {
            let wrong = format!("--{flag}: the value is empty; give one, or leave the flag out");
            ensure!(!text.trim().is_empty(), WrongUsage(wrong));
            Ok((flag, text))
        };
        given.map(filled).collect()
    }

    /// The addresses in the order of the devices, with an empty text for a device that has none.
    fn ips_by_device(&self, matches: &ArgMatches) -> Result<Vec<String>> {
        if self.ip.is_empty() || self.ip.len() >= self.device.len() {
            return Ok(self.ip.clone());
        }
        let positions = |name| matches.indices_of(name).into_iter().flatten();
        let mut ips = vec![String::new(); self.device.len()];
        for (position, ip) in iter::zip(positions("ip"), &self.ip) {
            let before = positions("device")
                .filter(|&device| device < position)
                .count();
            let slot = &mut ips[before.saturating_sub(1)];
            let wrong = format!("--ip: {slot} and {ip} follow one -d; put each after its own");
            ensure!(slot.is_empty(), WrongUsage(wrong));
            slot.clone_from(ip);
        }
        Ok(ips)
    }
}
