//! TCP, through the `smoltcp` device.

#![cfg(feature = "smoltcp")]

use bnxt_sim::Fault;
use bnxt_sim::wire::Faults;
use pmd::smoltcp::Device;
use pmd::smoltcp::iface::{Config, Interface, SocketSet};
use pmd::smoltcp::phy::{Device as _, TxToken};
use pmd::smoltcp::socket::tcp::{Socket, SocketBuffer};
use pmd::smoltcp::time::Instant;
use pmd::smoltcp::wire::{HardwareAddress, IpCidr};

use super::*;

#[test]
fn a_transfer_arrives_intact_over_a_bad_wire_beside_a_udp_socket() {
    for (chip, mode) in CHIPS.into_iter().zip(MODES) {
        let mut net = star(chip, mode, 1);
        let faults = Faults {
            loss: 0.02,
            reorder: 0.02,
            dup: 0.02,
            corrupt: 0.02,
        };
        let mut ends = [0, 1].map(|host| {
            net[host].card.inject(Fault::Wire(faults));
            let mut device = Device::new(net[host].core());
            let mut interface =
                Interface::new(Config::new(HardwareAddress::Ip), &mut device, Instant::ZERO);
            interface.update_ip_addrs(|addresses| {
                addresses.push(IpCidr::new(v4(host).into(), 16)).unwrap()
            });
            let buffer = || SocketBuffer::new(vec![0; 1 << 18]);
            let mut socket = Socket::new(buffer(), buffer());
            match host {
                0 => socket.listen(PORT).unwrap(),
                _ => socket
                    .connect(interface.context(), (v4(0), PORT), PORT)
                    .unwrap(),
            }
            let mut sockets = SocketSet::new(Vec::new());
            (sockets.add(socket), sockets, interface)
        });

        let data: Vec<u8> = (0..250_000u32).flat_map(u32::to_be_bytes).collect();
        let (mut sent, mut received) = (0, Vec::new());
        let udp = [0, 1].map(|host| net[host].core().bind_udp(PORT).unwrap());
        let (mut turns, mut datagrams) = (0..u32::MAX, 0);
        let done = net.run_until(seconds(120), |net| {
            if turns.next().is_some_and(|turn| turn % 16 == 0) {
                let _ = udp[1].send_to(net[1].core(), SocketAddr::new(v4(0), PORT), b"beside");
            }
            datagrams += std::iter::from_fn(|| udp[0].recv()).count();
            let now = Instant::ZERO + net.clock.elapsed().into();
            for (host, (handle, sockets, interface)) in ends.iter_mut().enumerate() {
                interface.poll(now, &mut Device::new(net[host].core()), sockets);
                let socket = sockets.get_mut::<Socket>(*handle);
                match host {
                    0 => {
                        _ = socket.recv(|bytes| (bytes.len(), received.extend_from_slice(bytes)));
                    }
                    _ => sent += socket.send_slice(&data[sent..]).unwrap_or(0),
                }
            }
            received.len() >= data.len()
        });
        assert!(
            done && received == data,
            "{mode}: {} bytes arrived",
            received.len()
        );
        assert!(datagrams > 0);
    }
}

#[test]
fn what_the_interface_has_written_is_sent_before_the_core_can_wait() {
    let mut net = star("p5", Mode::Datagram, 1);
    let to = SocketAddr::new(v4(0), PORT);
    let packet = net[1].core().alloc_udp(PORT, to, b"last").unwrap().to_vec();
    let mut device = Device::new(net[1].core());
    let token = device.transmit(Instant::ZERO).unwrap();
    token.consume(packet.len(), |room| room.copy_from_slice(&packet));
    drop(device.core().prepare_wait());
    // Its drop would send too.
    std::mem::forget(device);
    net.run_for(MOMENT);
    assert_eq!(take_all(net[0].core()).len(), 1);
}
