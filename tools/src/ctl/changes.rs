//! `peer` and `reload`, which change a running instance.

use std::net::IpAddr;

use anyhow::{Context, Result};
use bnxt_diag::control::{self, Client, PeerChange};
use serde_json::json;

use super::Common;
use crate::daemon::values::address;
use crate::output::{print, print_json};

#[derive(Debug, clap::Subcommand)]
pub(super) enum PeerCommand {
    /// List more peers, until the instance restarts or reloads its file
    Add(Addresses),
    /// List these peers no longer
    Del(Addresses),
    /// Show the listed peers
    List,
}

#[derive(Debug, clap::Args)]
pub(super) struct Addresses {
    /// A host's underlay address
    #[arg(value_name = "ADDR", required = true, value_parser = address, value_delimiter = ',')]
    addresses: Vec<IpAddr>,
}

#[derive(Debug, clap::Args)]
pub(super) struct ReloadArgs {
    /// Choose the instance by its process id, as a service manager can
    #[arg(long, conflicts_with = "control")]
    pid: Option<u32>,
}

pub(super) fn peer(common: &Common, command: &PeerCommand) -> Result<()> {
    let mut change = PeerChange::default();
    match command {
        PeerCommand::Add(given) => change.add.clone_from(&given.addresses),
        PeerCommand::Del(given) => change.remove.clone_from(&given.addresses),
        PeerCommand::List => {}
    }
    let peers = common.connect()?.peers(change)?;
    match command {
        _ if common.json => print_json(&json!({ "peers": peers })),
        PeerCommand::List => peers.iter().try_for_each(print),
        _ => Ok(()),
    }
}

pub(super) fn reload(common: &Common, args: &ReloadArgs) -> Result<()> {
    let changed = args
        .pid
        .map_or_else(|| common.connect(), instance_with_pid)?
        .reload()?;
    match &changed[..] {
        _ if common.json => print_json(&json!({ "changed": changed })),
        [] => print("no change"),
        keys => print(format_args!("changed: {}", keys.join(", "))),
    }
}

fn instance_with_pid(pid: u32) -> Result<Client> {
    let if_it_has_pid = |path| {
        let mut client = Client::connect(path).ok()?;
        (client.status().ok()?.pid == pid).then_some(client)
    };
    let found = control::instances().into_iter().find_map(if_it_has_pid);
    found.with_context(|| {
        format!(
            "no instance with pid {pid} has a socket in the runtime directories; name its socket \
             with --control, or run `kill -HUP {pid}`"
        )
    })
}
