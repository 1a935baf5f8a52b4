//! UDP echo over IPoIB, between two software NICs in this process.
//!
//! `cargo run --example udp_echo`. On a card, the device is its PCI address.

use std::error::Error;
use std::net::SocketAddr;
use std::thread;
use std::time::{Duration, Instant};

use pmd::{Core, ErrorKind, Ipoib, Mode, Nic};

const DEVICE: &str = "sim:wire=echo";
const CLIENT_PORT: u16 = 40_000;
const PATIENCE: Duration = Duration::from_secs(10);

fn main() -> Result<(), Box<dyn Error>> {
    let link = Ipoib::new("198.51.100.1/24".parse()?).mode(Mode::Datagram);
    let server = Nic::builder(DEVICE, "192.0.2.1/24".parse()?)
        .ipoib(link)
        .open()?;
    let link = Ipoib::new("198.51.100.2/24".parse()?)
        .mode(Mode::Datagram)
        .peer("192.0.2.1".parse()?);
    let client = Nic::builder(DEVICE, "192.0.2.2/24".parse()?)
        .ipoib(link)
        .open()?;
    let service = "198.51.100.1:7".parse()?;

    let answered = thread::scope(|scope| {
        scope.spawn(|| {
            server
                .run(serve)
                .inspect_err(|error| eprintln!("server: {error}"))
        });
        let answered = client.run(|core| ask(core, service));
        server.stopper().stop();
        answered
    })?;
    if answered != [true] {
        return Err("the server did not answer".into());
    }
    client.close()?;
    Ok(server.close()?)
}

fn serve(core: &mut Core) -> pmd::Result<()> {
    while core.running() {
        core.poll()?;
        while let Some(request) = core.recv_udp() {
            match core.send_udp(
                request.destination().port(),
                request.source(),
                request.payload(),
            ) {
                Err(error) if error.kind() == ErrorKind::Exhausted => eprintln!("{error}"),
                outcome => outcome?,
            }
        }
    }
    Ok(())
}

/// Returns whether every request was answered.
fn ask(core: &mut Core, service: SocketAddr) -> pmd::Result<bool> {
    for text in ["one", "two", "three"] {
        let start = Instant::now();
        core.send_udp(CLIENT_PORT, service, text.as_bytes())?;
        let reply = loop {
            core.poll()?;
            match core.recv_udp() {
                Some(reply) => break reply,
                None if start.elapsed() > PATIENCE => return Ok(false),
                None => {}
            }
        };
        let text = String::from_utf8_lossy(reply.payload());
        println!(
            "{} says {text:?} after {:.1?}",
            reply.source(),
            start.elapsed()
        );
    }
    Ok(true)
}
