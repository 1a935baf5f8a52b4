//! A link that carries a kernel interface, whose one queue all destinations share.

use std::collections::VecDeque;

use bnxt_sim::Fault;

use super::*;

const TICK: Duration = Duration::from_millis(1);

/// As [`star`], where host 0 is an interface with the default pools.
fn interface_and(others: usize) -> Net {
    let mut net = Net::new("p5");
    let interface = internal::for_interface(link(0, Mode::Connected));
    let builder = net.builder(0).ipoib(interface);
    net.start(0, builder);
    for host in 1..=others {
        start(
            &mut net,
            host,
            link(host, Mode::Connected).peer(underlay(0)),
        );
        carries(&mut net, 0, (host, v4(host)), 1, 8);
    }
    net
}

/// The kernel's queue, and `pmd`'s batch in front of it.
#[derive(Default)]
struct KernelQueue {
    packets: VecDeque<(usize, u32, usize)>,
    batch: Batch,
}

impl KernelQueue {
    fn forward(&mut self, core: &mut Core) {
        while !self.batch.is_full()
            && let Some(&(to, number, len)) = self.packets.front()
            && let Some(packet) = numbered(core, v4(to), number, len)
        {
            self.packets.pop_front();
            self.batch.push(packet).unwrap();
        }
        core.send(&mut self.batch);
    }
}

#[test]
fn slow_peers_lose_their_excess_and_delay_no_other() {
    const HEALTHY: usize = 1;
    const TICKS: u32 = 400;
    // Each slow peer reads a packet in every fourth tick.
    for (slow, len, per_tick) in [(2..3, 1400, 4), (2..5, 5000, 1)] {
        let (mut net, mut queue) = (interface_and(slow.end - 1), KernelQueue::default());
        let (mut delays, mut read) = (Vec::new(), 0);
        for tick in 0..TICKS {
            for to in slow.clone() {
                queue.packets.extend((0..per_tick).map(|_| (to, tick, len)));
                read += u64::from(tick % 4 == 0 && net[to].core().recv_udp().is_some());
            }
            queue.packets.push_back((HEALTHY, tick, 56));
            for _ in 0..3 {
                queue.forward(net[0].core());
                net.hosts
                    .iter_mut()
                    .flatten()
                    .for_each(|host| _ = host.step());
            }
            net.clock.advance(TICK);
            let pings = take_all(net[HEALTHY].core()).into_iter().map(number_of);
            delays.extend(pings.map(|sent| tick - sent));
        }
        assert_eq!(delays.len(), TICKS as usize);
        assert!(delays[300..].iter().all(|&delay| delay == 0), "{delays:?}");
        assert!(delays.iter().all(|&delay| delay <= 60), "{delays:?}");

        let _ = net.run_until(seconds(1), |net| {
            read += (slow.clone().map(|to| take_all(net[to].core()).len() as u64)).sum::<u64>();
            false
        });
        let shed = dropped(&net, 0, DropReason::SendQueueFull);
        assert!(shed > 0);
        assert_eq!(read + shed, u64::from(TICKS * per_tick) * slow.len() as u64);
    }
}

#[test]
fn bursts_to_a_healthy_peer_lose_nothing() {
    let mut net = interface_and(1);
    for _ in 0..3 {
        let (mut flow, mut arrived) = (Flow::new(v4(1), 500, 100), 0);
        flow.batch = Batch::with_capacity(200);
        assert!(net.run_until(seconds(1), |net| {
            flow.offer(net[0].core());
            arrived += take_all(net[1].core()).len();
            arrived == 500
        }));
        net.run_for(MOMENT);
    }
}

#[test]
fn a_packet_waits_one_second_at_most() {
    let mut net = interface_and(1);
    net[1].card.inject(Fault::LinkDown);
    let mut sent_at = Vec::new();
    for number in 0..60 {
        if number == 40 {
            net[1].card.inject(Fault::LinkUp);
        }
        let packet = numbered(net[0].core(), v4(1), number, 8).unwrap();
        send_packet(net[0].core(), packet);
        sent_at.push(Some(net.clock.now()));
        let _ = net.run_until(MOMENT, |net| {
            for number in take_all(net[1].core()).into_iter().map(number_of) {
                let waited = net.clock.now() - sent_at[number as usize].take().unwrap();
                assert!(waited < seconds(1) + MOMENT / 4, "{number} took {waited:?}");
            }
            false
        });
        if number == 20 {
            let drops = net[0].hub.stats().total.drops;
            assert!(drops["expired"] >= 5, "counted when due: {drops:?}");
        }
    }
    assert_eq!(sent_at.last(), Some(&None), "traffic has resumed");
    let lost = sent_at.iter().flatten().count() as u64;
    assert!(lost <= net[0].hub.stats().total.drops.values().sum());
}

#[test]
fn a_slow_subscriber_counts_what_its_card_drops() {
    const SENT: u64 = 600;
    let mut net = star("p7", Mode::Connected, 1);
    let mut flow = Flow::new("239.1.1.1".parse().unwrap(), SENT as u32, 100);
    assert!(net.run_until(seconds(1), |net| {
        flow.offer(net[0].core());
        flow.is_done()
    }));
    net.run_for(seconds(3));
    let read = take_all(net[1].core()).len() as u64;
    assert!(read < SENT);
    assert_eq!(dropped(&net, 1, DropReason::ReceiveDiscarded), SENT - read);
}
