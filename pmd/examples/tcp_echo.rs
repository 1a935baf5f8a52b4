//! TCP echo with smoltcp over IPoIB, between two software NICs in this process.
//!
//! `cargo run --example tcp_echo --features smoltcp`. On a card, the device is its PCI address.

use std::error::Error;
use std::net::Ipv4Addr;
use std::thread;
use std::time::Duration;

use pmd::smoltcp::Device;
use pmd::smoltcp::iface::{Config, Context, Interface, SocketSet};
use pmd::smoltcp::socket::tcp::{Socket, SocketBuffer};
use pmd::smoltcp::time::Instant;
use pmd::smoltcp::wire::{HardwareAddress, IpCidr};
use pmd::{Cidr, Core, Ipoib, Nic};

const DEVICE: &str = "sim:wire=echo";
const SERVER: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 1);
const CLIENT: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 2);
const PREFIX_LEN: u8 = 24;
const SERVER_PORT: u16 = 7;
const CLIENT_PORT: u16 = 40_000;
const BUFFER_LEN: usize = 1 << 20;
const PATIENCE: Duration = Duration::from_secs(10);

fn main() -> Result<(), Box<dyn Error>> {
    let link = Ipoib::new(Cidr::new(SERVER.into(), PREFIX_LEN)?);
    let server = Nic::builder(DEVICE, "192.0.2.1/24".parse()?)
        .ipoib(link)
        .open()?;
    let link = Ipoib::new(Cidr::new(CLIENT.into(), PREFIX_LEN)?).peer("192.0.2.1".parse()?);
    let client = Nic::builder(DEVICE, "192.0.2.2/24".parse()?)
        .ipoib(link)
        .open()?;
    let message = b"All work and no play. ".repeat(50_000);

    let echoes = thread::scope(|scope| {
        scope.spawn(|| {
            server
                .run(serve)
                .inspect_err(|error| eprintln!("server: {error}"))
        });
        let echoes = client.run(|core| ask(core, &message));
        server.stopper().stop();
        echoes
    })?;
    if echoes[0] != message {
        return Err("the echo differs from the message".into());
    }
    println!(
        "{} bytes came back from {SERVER}:{SERVER_PORT}",
        message.len()
    );
    client.close()?;
    Ok(server.close()?)
}

fn serve(core: &mut Core) -> pmd::Result<()> {
    let mut bytes = vec![0; BUFFER_LEN];
    run_socket(core, SERVER, |socket, _| {
        if !socket.is_open() {
            return socket.listen(SERVER_PORT).is_ok();
        }
        let room = socket.send_capacity() - socket.send_queue();
        if let Ok(len) = socket.recv_slice(&mut bytes[..room]) {
            return socket.send_slice(&bytes[..len]).is_ok();
        }
        true
    })
}

fn ask(core: &mut Core, message: &[u8]) -> pmd::Result<Vec<u8>> {
    let (mut has_called, mut sent, mut echo) = (false, 0, Vec::new());
    run_socket(core, CLIENT, |socket, context| {
        if !std::mem::replace(&mut has_called, true) {
            return socket
                .connect(context, (SERVER, SERVER_PORT), CLIENT_PORT)
                .is_ok();
        }
        sent += socket.send_slice(&message[sent..]).unwrap_or(0);
        let _ = socket.recv(|bytes| (bytes.len(), echo.extend_from_slice(bytes)));
        socket.is_open() && echo.len() < message.len()
    })?;
    Ok(echo)
}

/// Runs an interface with one socket, for as long as `turn` returns true.
fn run_socket(
    core: &mut Core,
    address: Ipv4Addr,
    mut turn: impl FnMut(&mut Socket, &mut Context) -> bool,
) -> pmd::Result<()> {
    let mut device = Device::new(core);
    let mut interface = Interface::new(
        Config::new(HardwareAddress::Ip),
        &mut device,
        Instant::now(),
    );
    interface
        .update_ip_addrs(|addresses| addresses.extend([IpCidr::new(address.into(), PREFIX_LEN)]));
    let buffer = || SocketBuffer::new(vec![0; BUFFER_LEN]);
    let mut socket = Socket::new(buffer(), buffer());
    socket.set_timeout(Some(PATIENCE.into()));
    let mut sockets = SocketSet::new(Vec::new());
    let handle = sockets.add(socket);

    while device.core().running() && turn(sockets.get_mut(handle), interface.context()) {
        device.poll()?;
        interface.poll(Instant::now(), &mut device, &mut sockets);
    }
    Ok(())
}
