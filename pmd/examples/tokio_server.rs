//! Serves requests under tokio, with no thread that spins. The client is a second software NIC.
//!
//! One task owns the core. It sleeps on the core's descriptor and on a channel, through which
//! ordinary tasks hand their replies back.

use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Context, Result};
use pmd::verbs::{Completion, QpOptions, QueuePair, Request};
use pmd::{Core, Nic};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::mpsc;

const PORT: u16 = 7174;
const MAX_MESSAGE: usize = 256;
const REQUESTS: [&str; 3] = ["kernel", "bypass", "asleep"];
const PATIENCE: Duration = Duration::from_secs(20);

fn main() -> Result<()> {
    let nic = Nic::builder("sim:wire=example", "192.0.2.1/24".parse()?).open()?;
    let mut core = nic.ports()?.remove(0).start()?;
    core.listen(PORT)?;

    let stopper = nic.stopper();
    let client = std::thread::spawn(move || {
        let outcome = ask();
        stopper.stop();
        outcome
    });
    // A core stays on its thread, so it is polled by `block_on` and not by a spawned task.
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    runtime.block_on(serve(&mut core))?;
    client.join().expect("the client does not panic")
}

/// Stands for a database, or anything else that is awaited.
async fn answer(request: Vec<u8>) -> Vec<u8> {
    tokio::time::sleep(Duration::from_millis(5)).await;
    request.to_ascii_uppercase()
}

async fn serve(core: &mut Core) -> Result<()> {
    let descriptor = core.as_fd().try_clone_to_owned()?;
    #[allow(unsafe_code, reason = "tokio registers descriptors in no other way")]
    // SAFETY: an `OwnedFd` keeps its one descriptor open for as long as it lives.
    let descriptor = unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) }?;
    let (replies, mut answered) = mpsc::unbounded_channel();
    let mut completions = Vec::new();
    while core.running() {
        core.poll_with(|completion| completions.push(completion))?;
        for completion in completions.drain(..) {
            match completion {
                Completion::Incoming { request, .. } => {
                    let qp = core.create_qp(QpOptions::reliable())?;
                    core.receives(qp)?
                        .try_fill(0, REQUESTS.len(), MAX_MESSAGE)?;
                    core.accept(request, qp, b"")?;
                }
                Completion::Received {
                    qp,
                    packet: Some(packet),
                    ..
                } => {
                    let (request, replies) = (packet.to_vec(), replies.clone());
                    tokio::spawn(async move { replies.send((qp, answer(request).await)) });
                    // A client that has gone needs no more buffers.
                    if let Ok(mut receives) = core.receives(qp) {
                        receives.post(0, packet)?;
                    }
                }
                _ => {}
            }
        }
        let reply = match core.prepare_wait() {
            Some(_waiting) => tokio::select! {
                readable = descriptor.readable() => {
                    readable?.clear_ready();
                    None
                }
                reply = answered.recv() => reply,
            },
            None => {
                tokio::task::yield_now().await;
                answered.try_recv().ok()
            }
        };
        if let Some((qp, reply)) = reply
            && let Err(error) = send(core, qp, &reply)
        {
            eprintln!("a reply was dropped: {error}");
        }
    }
    Ok(())
}

fn send(core: &mut Core, qp: QueuePair, message: &[u8]) -> Result<()> {
    let mut packet = core.alloc(message.len()).context("no buffer is free")?;
    packet.extend_from_slice(message)?;
    Ok(core.sends(qp)?.post(Request::send(), packet)?)
}

/// The client, which waits without a runtime.
fn ask() -> Result<()> {
    let nic = Nic::builder("sim:wire=example", "192.0.2.2/24".parse()?).open()?;
    let mut core = nic.ports()?.remove(0).start()?;
    let qp = core.create_qp(QpOptions::reliable())?;
    core.connect(qp, ([192, 0, 2, 1], PORT).into(), b"")?;
    core.wait_connected(qp, PATIENCE)?;
    for request in REQUESTS {
        core.receives(qp)?.try_fill(0, 1, MAX_MESSAGE)?;
        send(&mut core, qp, request.as_bytes())?;
        let mut completion = None;
        while completion.is_none() {
            core.wait(PATIENCE)?;
            core.poll_with(|found| completion = Some(found))?;
        }
        let Some(Completion::Received {
            packet: Some(reply),
            ..
        }) = completion
        else {
            anyhow::bail!("the connection ended: {completion:?}");
        };
        println!("{request} -> {}", reply.escape_ascii());
    }
    Ok(())
}
