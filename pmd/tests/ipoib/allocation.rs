//! Sending, receiving and polling allocate nothing.

use super::*;

/// Runs `rounds` turns in which host 0 sends to each of `targets`. Returns how often the cores
/// called the allocator, and how many packets they received.
fn run(net: &mut Net, targets: &[(IpAddr, usize)], rounds: usize) -> (u64, usize) {
    let (mut outgoing, mut incoming, payload) = (Batch::new(), Batch::new(), [0; 20_000]);
    let (mut calls, mut received) = (0, 0);
    for _ in 0..rounds {
        for (index, host) in net.hosts.iter_mut().flatten().enumerate() {
            // The control thread and the software NIC may allocate, so their work is done first.
            pmd::internal::step(&host.nic);
            while host.card.step(net.clock.now()) {}
            let (core, before) = (host.core(), allocator::calls());
            core.poll().unwrap();
            received += core.recv(&mut incoming);
            incoming.clear();
            for &(to, len) in targets.iter().filter(|_| index == 0) {
                if let Ok(packet) = core.alloc_udp(PORT, SocketAddr::new(to, PORT), &payload[..len])
                {
                    drop(outgoing.push(packet));
                }
            }
            core.send(&mut outgoing);
            calls += allocator::calls() - before;
        }
        net.clock.advance(Duration::from_millis(10));
    }
    (calls, received)
}

#[test]
fn cores_allocate_nothing_from_their_first_packet_on() {
    for (chip, mode) in chips_and_modes() {
        let mut net = star(chip, mode, 2);
        let large = net[0].core().mtu().min(20_000) - 48;
        let group = "224.0.0.1".parse().unwrap();
        let targets = [
            (v4(1), 18),
            (v4(1), 18),
            (v6(2), large),
            (v4(2), 300),
            (group, 8),
            (v4(9), 8),
        ];
        let (calls, received) = run(&mut net, &targets, 400);
        assert_eq!(calls, 0, "{chip} {mode}");
        assert!(received > 2000, "{received}");

        net.kill(2);
        assert_eq!(
            run(&mut net, &targets, 400).0,
            0,
            "{chip} {mode}, when a peer dies"
        );
    }
}
