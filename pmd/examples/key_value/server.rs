//! Two cores share the port and the mapped file. Each sleeps while it has nothing to do.

use std::collections::HashMap;
use std::fs::File;
use std::net::IpAddr;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use memmap2::Mmap;
use pmd::verbs::{Access, Completion, Incoming, QueuePair, Region, Request};
use pmd::{Core, Error, Packet};
use zerocopy::IntoBytes;

use crate::protocol::{self, MAX_KEY, MAX_SMALL_VALUE, MAX_VALUE, Reply, SERVER, SERVER_HOST};

const CORES: usize = 2;
/// The requests that one client may have waiting.
const RECEIVES: usize = 4;

/// Where each key's value lies in the file.
type Index<'file> = HashMap<&'file [u8], Range<usize>>;

pub fn run(wire: &Path, path: &Path) -> Result<()> {
    let file = File::open(path).with_context(|| format!("opening {}", path.display()))?;
    #[allow(unsafe_code, reason = "mapping a file is unsafe in any program")]
    // SAFETY: nobody changes the file while it is served.
    let file = Arc::new(unsafe { Mmap::map(&file) }?);
    let index = index(&file)?;

    let cpus = core_affinity::get_core_ids().context("listing the CPUs")?;
    let cpus = cpus.iter().take(CORES).map(|cpu| cpu.id);
    let nic = crate::builder(wire, SERVER_HOST)?.cpus(cpus).open()?;
    crate::stop_on_signal(&nic)?;
    nic.run(|core| {
        let region = core.register_shared(Arc::clone(&file), Access::READ)?;
        serve(core, &index, &region)
    })?;
    Ok(nic.close()?)
}

fn index(file: &[u8]) -> Result<Index<'_>> {
    let (mut index, mut start) = (Index::new(), 0);
    for line in file.split(|&byte| byte == b'\n') {
        if let Some(space) = line.iter().position(|&byte| byte == b' ') {
            let value = start + space + 1..start + line.len();
            ensure!(
                value.len() <= MAX_VALUE,
                "a value is above {MAX_VALUE} bytes"
            );
            index.insert(&line[..space], value);
        }
        start += line.len() + 1;
    }
    Ok(index)
}

fn serve(core: &mut Core, index: &Index, region: &Region) -> pmd::Result<()> {
    core.listen_shared(SERVER.port())?;
    println!("core {} listens", core.index());
    let mut completions = Vec::new();
    while core.running() {
        if core.poll_with(|completion| completions.push(completion))? == 0 {
            core.wait(Duration::MAX)?;
        }
        for completion in completions.drain(..) {
            // One client's trouble is no reason to stop serving the others.
            if let Err(error) = handle(core, index, region, completion) {
                eprintln!("{error}");
            }
        }
    }
    Ok(())
}

fn handle(
    core: &mut Core,
    index: &Index,
    region: &Region,
    completion: Completion,
) -> pmd::Result<()> {
    match completion {
        Completion::Incoming { request, .. } => accept(core, request)?,
        Completion::Received {
            qp,
            packet: Some(key),
            ..
        } => {
            let value = index.get(&key[..]).cloned().unwrap_or_default();
            core.receives(qp)?.post(0, key)?;
            reply(core, qp, region, value)?;
        }
        Completion::ConnectFailed { qp, .. } => core.close_qp(qp)?,
        Completion::Closed { context, error, .. } => match error {
            Some(status) => println!("host {context} is lost: {}", status.name()),
            None => println!("host {context} has left"),
        },
        _ => {}
    }
    Ok(())
}

/// On an early return, dropping `request` rejects it.
fn accept(core: &mut Core, request: Incoming) -> pmd::Result<()> {
    let IpAddr::V4(peer) = request.peer().ip() else {
        return Ok(());
    };
    let [.., host] = peer.octets();
    let options = protocol::options().remote_access(Access::READ).sges(2);
    let qp = core.create_qp(options.context(host.into()))?;
    let filled = core.receives(qp)?.try_fill(0, RECEIVES, MAX_KEY);
    if let Err(error) = filled.and_then(|_| core.accept(request, qp, b"")) {
        core.close_qp(qp)?;
        return Err(error);
    }
    println!("core {} serves host {host}", core.index());
    Ok(())
}

fn reply(core: &mut Core, qp: QueuePair, region: &Region, value: Range<usize>) -> pmd::Result<()> {
    let place = region.remote().offset(value.start as u64);
    let reply = Reply {
        address: place.address.into(),
        key: place.key.into(),
        len: (value.len() as u32).into(),
    };
    let mut header: Packet = (core.alloc(size_of::<Reply>()))
        .ok_or_else(|| Error::other("replying: no buffer is free"))?;
    header.extend_from_slice(reply.as_bytes())?;
    let mut sends = core.sends(qp)?;
    if (1..=MAX_SMALL_VALUE).contains(&value.len()) {
        let value = region.slice(value.start, value.len())?;
        Ok(sends.post_gather(Request::send(), header, &[value])?)
    } else {
        Ok(sends.post(Request::send(), header)?)
    }
}
