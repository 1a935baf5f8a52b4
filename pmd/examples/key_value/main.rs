//! A key-value service, with no hardware: each process has a software NIC on one wire.
//!
//! The server maps a file of `KEY VALUE` lines and serves it on two cores, without copying it. A
//! small value comes with its reply, and a large one is fetched by an RDMA read.
//!
//! Without arguments it starts a server and clients, kills some of them, and starts them again.

mod client;
mod demo;
mod protocol;
mod server;

use std::path::{Path, PathBuf};
use std::thread;

use anyhow::Result;
use clap::{Parser, Subcommand};
use pmd::{Cidr, Nic, NicBuilder};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

#[derive(Parser)]
struct Arguments {
    #[command(subcommand)]
    role: Option<Role>,
}

#[derive(Subcommand)]
enum Role {
    /// Serves FILE on the wire WIRE, a Unix socket
    Serve { wire: PathBuf, file: PathBuf },
    /// Fetches the keys again and again, as the host 192.0.2.HOST
    Get {
        wire: PathBuf,
        host: u8,
        #[arg(required = true)]
        keys: Vec<String>,
    },
}

fn main() -> Result<()> {
    match Arguments::parse().role {
        Some(Role::Serve { wire, file }) => server::run(&wire, &file),
        Some(Role::Get { wire, host, keys }) => client::run(&wire, host, &keys),
        None => demo::run(),
    }
}

fn builder(wire: &Path, host: u8) -> Result<NicBuilder> {
    let device = format!("sim:socket={}", wire.display());
    let address = Cidr::new([192, 0, 2, host].into(), 24)?;
    Ok(Nic::builder(&device, address))
}

/// Has Ctrl-C end `Core::running` and wake the cores, so that the NIC closes in good order.
fn stop_on_signal(nic: &Nic) -> Result<()> {
    let (mut signals, stopper) = (Signals::new([SIGINT, SIGTERM])?, nic.stopper());
    thread::spawn(move || signals.forever().for_each(|_| stopper.stop()));
    Ok(())
}
