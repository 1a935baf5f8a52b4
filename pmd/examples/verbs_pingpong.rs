//! One end of rdma-core's `ibv_rc_pingpong` or `ibv_ud_pingpong`: queue pairs connected by hand.
//!
//! ```text
//! ibv_rc_pingpong -g GID_INDEX                          # on the far host, whose TCP address is FAR
//! verbs_pingpong -d 3b:00.0 --ip 192.0.2.1/24 FAR:18515
//! ```
//!
//! Those tools send back whatever they last received, so this end checks every byte of each echo.

mod host;

use std::io::{Read, Write};
use std::net::{IpAddr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use host::{Host, NAP, PATIENCE};
use pmd::verbs::{Access, Completion, Endpoint, QpOptions, QueuePair, Request};

// The far end's constants.
const QKEY: u32 = 0x1111_1111;
const PATH_MTU: u16 = 1024;
const FIRST_MESSAGE_BYTE: u8 = 0x7b;
const INTRODUCTION_LEN: usize = "0000:000000:000000:00000000000000000000000000000000\0".len();
const DONE: &[u8; 5] = b"done\0";

/// What the card puts before a datagram.
const DATAGRAM_HEADER: usize = 40;
/// There is no goodbye, so stay for as long as the last message or its ACK may need resending.
const LINGER: Duration = Duration::from_millis(700);

#[derive(Parser)]
struct Args {
    #[command(flatten)]
    host: host::Options,
    /// The TCP address on which the ends introduce themselves
    address: SocketAddr,
    /// Listen on that address, and let the far end send first
    #[arg(long)]
    server: bool,
    /// Use datagrams, as ibv_ud_pingpong does
    #[arg(long)]
    ud: bool,
    /// Bytes in each message
    #[arg(short, long, default_value_t = 1024)]
    size: usize,
    /// Messages each way
    #[arg(short = 'n', long, default_value_t = 1000)]
    iterations: usize,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let mut host = Host::open(&args.host)?;
    let qp = host.core.create_qp(if args.ud {
        QpOptions::datagram(QKEY)
    } else {
        host::reliable()
    })?;
    let header = if args.ud { DATAGRAM_HEADER } else { 0 };
    let inbox = host.core.register(header + args.size, Access::NONE)?;
    // Two halves in turn: the last message may still be resent while the next is written.
    let outbox = host.core.register(2 * args.size, Access::NONE)?;
    host.core
        .receives(qp)?
        .post_slice(0, inbox.slice(0, inbox.size())?)?;
    let destination = meet(&mut host, qp, &args)?;
    let request = match &destination {
        Some((far, qpn)) => Request::send_to(far.address(*qpn, QKEY)),
        None => Request::send(),
    };

    let mut expected = vec![FIRST_MESSAGE_BYTE; args.size];
    let mut received = expected.clone();
    for turn in 0..2 * args.iterations {
        let round = turn / 2;
        if (turn % 2 == 1) == args.server {
            let offset = round % 2 * args.size;
            expected = host::pattern(args.size, round);
            outbox.write(offset, &expected)?;
            host.core
                .sends(qp)?
                .post_slice(request.signalled(), outbox.slice(offset, args.size)?)?;
        } else {
            let len = host.until(|completion| match completion {
                Completion::Received { len, .. } => Some(*len),
                _ => None,
            })?;
            inbox.read(header, &mut received)?;
            ensure!(
                len == args.size && received == expected,
                "message {round} is not as expected"
            );
            host.core
                .receives(qp)?
                .post_slice(0, inbox.slice(0, inbox.size())?)?;
        }
    }

    let end = Instant::now();
    while end.elapsed() < LINGER {
        host.core.poll()?;
        thread::sleep(NAP);
    }
    println!(
        "verified {} messages of {} bytes",
        args.iterations, args.size
    );
    host.close()
}

/// Swaps endpoints with the far end. For datagrams, returns its host and its QP's number.
fn meet(host: &mut Host, qp: QueuePair, args: &Args) -> Result<Option<(pmd::verbs::Host, u32)>> {
    let ours = introduction(host.core.endpoint(qp)?);
    let mut stream = match args.server {
        true => TcpListener::bind(args.address)?.accept()?.0,
        false => TcpStream::connect(args.address)?,
    };
    stream.set_read_timeout(Some(PATIENCE))?;
    if !args.server {
        stream.write_all(ours.as_bytes())?;
    }
    let mut theirs = [0; INTRODUCTION_LEN];
    stream.read_exact(&mut theirs)?;
    let peer = parse_introduction(&theirs).context("the far end's introduction is garbled")?;

    let destination = if args.ud {
        let far = loop {
            match host.core.resolve(peer.address)? {
                Some(far) => break far,
                None => thread::sleep(NAP),
            }
        };
        Some((far, peer.qpn))
    } else {
        host.core.connect_qp(qp, peer)?;
        host.core.wait_connected(qp, PATIENCE)?;
        None
    };

    // A client sends as soon as it has our introduction, so that comes last.
    if args.server {
        stream.write_all(ours.as_bytes())?;
        stream.read_exact(&mut [0; DONE.len()])?;
    } else {
        stream.write_all(DONE)?;
    }
    Ok(destination)
}

/// `LID:QPN:PSN:GID` in hexadecimal. RoCE has no LID.
fn introduction(endpoint: Endpoint) -> String {
    let gid = match endpoint.address {
        IpAddr::V4(address) => address.to_ipv6_mapped(),
        IpAddr::V6(address) => address,
    };
    format!(
        "0000:{:06x}:{:06x}:{:032x}\0",
        endpoint.qpn,
        endpoint.psn,
        gid.to_bits()
    )
}

fn parse_introduction(bytes: &[u8]) -> Option<Endpoint> {
    let fields = str::from_utf8(bytes)
        .ok()?
        .trim_end_matches('\0')
        .split(':');
    let numbers = fields.map(|field| u128::from_str_radix(field, 16).ok());
    let [_lid, qpn, psn, gid] = numbers.collect::<Option<Vec<_>>>()?[..] else {
        return None;
    };
    let address = Ipv6Addr::from_bits(gid).to_canonical();
    Some(Endpoint::new(
        address,
        qpn.try_into().ok()?,
        psn.try_into().ok()?,
        PATH_MTU,
    ))
}
