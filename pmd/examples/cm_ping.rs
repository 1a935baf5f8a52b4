//! Either end of rdma-core's `rping`: `listen` and `connect`, then sends, reads and writes.
//!
//! ```text
//! cm_ping -d 3b:00.0 --ip 192.0.2.1/24              # or: rping -s -a 192.0.2.1 -S 1024
//! cm_ping -d 3b:00.0 --ip 192.0.2.2/24 192.0.2.1    # or: rping -c -a 192.0.2.1 -S 1024 -V -C 100
//! ```
//!
//! In each round the client names a buffer for the server to read, then another for it to write the
//! same bytes to, and compares the two.

mod host;

use std::net::IpAddr;

use anyhow::{Result, ensure};
use clap::Parser;
use host::{Host, PATIENCE, Silence};
use pmd::verbs::{Access, Completion, QueuePair, Region, Remote, Request, Status};

/// Every message is a buffer's address, key and size, big-endian. The server's mean only "go on".
const MESSAGE_LEN: usize = 16;
/// The most that `rping` moves in one round.
const MAX_SIZE: usize = 64 << 10;
/// The request id that tells a read's completion from the others.
const READ: u64 = 1;

#[derive(Parser)]
struct Args {
    #[command(flatten)]
    host: host::Options,
    /// The server's address [default: be the server]
    server: Option<IpAddr>,
    /// The server's port
    #[arg(short, long, default_value_t = 7174)]
    port: u16,
    /// Bytes that a client has read and written in each round
    #[arg(short = 'S', long, default_value_t = 1024, value_parser = clap::value_parser!(u16).range(1..))]
    size: u16,
    /// Rounds, which must be the same at both ends
    #[arg(short = 'C', long, default_value_t = 100)]
    count: usize,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let mut host = Host::open(&args.host)?;
    let rights = if args.server.is_some() {
        Access::READ | Access::WRITE
    } else {
        Access::NONE
    };
    let qp = host
        .core
        .create_qp(host::reliable().remote_access(rights))?;
    host.core.receives(qp)?.fill(1, MESSAGE_LEN);
    match args.server {
        Some(server) => {
            host.core.connect(qp, (server, args.port).into(), &[])?;
            host.core.wait_connected(qp, PATIENCE)?;
            ping(&mut host, qp, args.size.into(), args.count)?;
        }
        None => {
            let listener = host.core.listen(args.port)?;
            println!("listening on port {}", args.port);
            let request = host.core.wait_incoming(listener, PATIENCE)?;
            println!("accepting {}", request.peer());
            host.core.accept(request, qp, &[])?;
            host.core.wait_connected(qp, PATIENCE)?;
            serve(&mut host, qp, args.count)?;
        }
    }
    host.close()
}

fn ping(host: &mut Host, qp: QueuePair, size: usize, count: usize) -> Result<()> {
    let source = host.core.register(size, Access::READ)?;
    let sink = host.core.register(size, Access::WRITE)?;
    let mut echo = vec![0; size];
    for round in 0..count {
        // `rping` takes it for a C string.
        let text = [host::pattern(size - 1, round), vec![0]].concat();
        source.write(0, &text)?;
        for region in [&source, &sink] {
            send(host, qp, &describe(region))?;
            receive(host, qp)?;
        }
        sink.read(0, &mut echo)?;
        ensure!(echo == text, "round {round} came back changed");
    }
    println!("verified {count} rounds of {size} bytes");
    Ok(())
}

fn serve(host: &mut Host, qp: QueuePair, count: usize) -> Result<()> {
    let buffer = host.core.register(MAX_SIZE, Access::NONE)?;
    for _ in 0..count {
        let (source, size) = receive(host, qp)?;
        let read = Request::read(source).id(READ).signalled();
        host.core
            .sends(qp)?
            .post_slice(read, buffer.slice(0, size)?)?;
        host.until(|completion| {
            matches!(completion, Completion::Done { id: READ, .. }).then_some(())
        })?;
        send(host, qp, &[0; MESSAGE_LEN])?;

        // A connection keeps order, so the message arrives after the data.
        let (sink, _) = receive(host, qp)?;
        host.core
            .sends(qp)?
            .post_slice(Request::write(sink), buffer.slice(0, size)?)?;
        send(host, qp, &[0; MESSAGE_LEN])?;
    }
    println!("served {count} rounds");
    // The client disconnects once it has the last message, which flushes our receive. `rping` exits
    // without repeating that request, so a lossy wire may keep it from us.
    let end = host.until(|completion| {
        matches!(completion, Completion::Failed { status, .. } if *status == Status::FLUSHED)
            .then_some(())
    });
    match end {
        Ok(()) => println!("the client has disconnected"),
        Err(reason)
            if reason.is::<Silence>()
                || reason.downcast_ref() == Some(&Status::RETRIES_EXCEEDED) =>
        {
            println!("the client has left without disconnecting: {reason}");
        }
        Err(reason) => return Err(reason),
    }
    Ok(())
}

fn describe(region: &Region) -> Vec<u8> {
    let Remote { address, key, .. } = region.remote();
    [
        &address.to_be_bytes()[..],
        &key.to_be_bytes(),
        &(region.size() as u32).to_be_bytes(),
    ]
    .concat()
}

fn send(host: &mut Host, qp: QueuePair, message: &[u8]) -> Result<()> {
    Ok(host
        .core
        .sends(qp)?
        .post_inline(Request::send().signalled(), message)?)
}

fn receive(host: &mut Host, qp: QueuePair) -> Result<(Remote, usize)> {
    let message = host.until(|completion| match completion {
        Completion::Received {
            packet: Some(packet),
            ..
        } => Some(packet[..].try_into()),
        _ => None,
    })??;
    host.core.receives(qp)?.fill(1, MESSAGE_LEN);
    let message = u128::from_be_bytes(message);
    let remote = Remote::new((message >> 64) as u64, (message >> 32) as u32);
    Ok((remote, message as u32 as usize))
}
