//! `pmd-ctl`: one module for each command.

mod capture;
mod changes;
mod cmt;
mod devices;
mod doctor;
mod dump;
mod hugepages;
mod ping;
mod probe;
mod rates;
pub(crate) mod report;
mod resources;
mod stats;
mod status;
mod top;
mod trace;

use std::path::PathBuf;

use anyhow::Result;
use bnxt_diag::control::{self, Client};

/// Inspect a running pmd, or any program that serves its control socket, and prepare devices.
#[derive(Debug, clap::Parser)]
#[command(name = "pmd-ctl", version)]
pub struct Args {
    #[command(flatten)]
    common: Common,
    #[command(subcommand)]
    command: Command,
}

/// The flags that every command takes.
#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Common options")]
struct Common {
    /// The instance's control socket [default: that of the only running instance]
    #[arg(long, global = true, value_name = "PATH")]
    control: Option<PathBuf>,

    /// Print one JSON object
    #[arg(long, global = true)]
    json: bool,
}

impl Common {
    fn connect(&self) -> Result<Client> {
        let path = self
            .control
            .clone()
            .map_or_else(control::find_instance, Ok)?;
        Ok(Client::connect(path)?)
    }
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    /// Show the device, its addresses and whether it is up
    Status,
    /// Show packets, completions, drops and buffers
    Stats(stats::Args),
    /// List the neighbours on the IPoIB link and the underlay
    Neigh,
    /// Show or change the listed peers
    #[command(subcommand)]
    Peer(changes::PeerCommand),
    /// Have pmd read its configuration file again, and show what changed
    Reload(changes::ReloadArgs),
    /// List live QPs, listeners and regions, and the traffic with each peer
    Res,
    /// Send echo requests on the IPoIB link
    Ping(ping::Args),
    /// Show why QPs failed, or choose what is recorded
    #[command(subcommand)]
    Dump(dump::Command),
    /// Show completions as they happen
    Trace(trace::Args),
    /// Write IPoIB packets to a file for Wireshark
    Capture(capture::Args),
    /// Watch each core's rates, drops and completions
    Top(top::Args),
    /// Print metrics in Prometheus's format
    Metrics,
    /// Measure L3 cache occupancy and memory bandwidth; needs no running instance
    Cmt(cmt::Args),
    /// List the network cards, their drivers, and which are supported
    Devices(devices::ListArgs),
    /// Take a card from the kernel and give it to vfio-pci
    Bind(devices::BindArgs),
    /// Give a card back to the kernel's driver
    Unbind(devices::UnbindArgs),
    /// Reserve and show hugepages, as hugepage-setup.sh does
    Hugepages(hugepages::Args),
    /// Check the host, and print each problem with the command that mends it
    Doctor(doctor::Args),
}

/// Carries out the command.
pub fn run(Args { common, command }: &Args) -> Result<()> {
    match command {
        Command::Status => status::status(common),
        Command::Stats(args) => stats::run(common, args),
        Command::Neigh => status::neighbours(common),
        Command::Peer(command) => changes::peer(common, command),
        Command::Reload(args) => changes::reload(common, args),
        Command::Res => resources::run(common),
        Command::Ping(args) => ping::run(common, args),
        Command::Dump(command) => dump::run(common, command),
        Command::Trace(args) => trace::run(common, args),
        Command::Capture(args) => capture::run(common, args),
        Command::Top(args) => top::run(common, args),
        Command::Metrics => stats::metrics(common),
        Command::Cmt(args) => cmt::run(common, args),
        Command::Devices(args) => devices::list(common, args),
        Command::Bind(args) => devices::bind(common, args),
        Command::Unbind(args) => devices::unbind(common, args),
        Command::Hugepages(args) => hugepages::run(common, args),
        Command::Doctor(args) => doctor::run(common, args),
    }
}
