//! More than a host has room for.

use bnxt_ipoib::link::{MAX_NEIGHBOURS, MAX_UNRESOLVED};
use bnxt_ipoib::resolution::Message;

use super::spy::Spy;
use super::*;

#[test]
fn beyond_the_connection_cap_peers_get_datagrams() {
    for chip in CHIPS {
        let mut net = Net::new(chip);
        start(&mut net, 0, link(0, Mode::Connected).max_connections(1));
        (1..=3).for_each(|host| {
            start(
                &mut net,
                host,
                link(host, Mode::Connected).peer(underlay(0)),
            )
        });
        carries(&mut net, 1, (0, v4(0)), 5, 30_000);
        carries(&mut net, 2, (0, v4(0)), 5, 100);
        carries(&mut net, 0, (3, v4(3)), 5, 100);
        carries(&mut net, 0, (1, v4(1)), 5, 30_000);
        assert_eq!(
            [0, 1, 2, 3].map(|host| open_connections(&net, host)),
            [1, 1, 0, 0]
        );
    }
}

#[test]
fn a_scan_of_absent_hosts_is_bounded_and_counted() {
    for (chip, mode) in CHIPS.into_iter().zip(MODES) {
        let mut net = star(chip, mode, 1);
        carries(&mut net, 0, (1, v4(1)), 1, 8);
        let absent = 100..100 + MAX_UNRESOLVED + 100;
        for host in absent.clone() {
            let mut probe = Flow::new(v4(host), 1, 8);
            probe.offer(net[0].core());
            assert!(probe.is_done());
            if host % 100 == 0 {
                carries(&mut net, 0, (1, v4(1)), 5, 8);
            }
        }
        net.run_for(seconds(1));
        assert_eq!(
            net[0]
                .hub
                .neighbours()
                .iter()
                .filter(|entry| entry.state == "incomplete")
                .count(),
            MAX_UNRESOLVED
        );
        net.run_for(seconds(3));
        assert_eq!(
            net[0].hub.stats().total.total_dropped(),
            absent.len() as u64
        );
        assert_buffers_are_back(&mut net);
    }
}

#[test]
fn one_absent_host_holds_its_sender_up_only_briefly() {
    let mut net = star("p5", Mode::Datagram, 1);
    let mut flow = Flow::new(v4(9), 1000, 8);
    let mut offer_for = |net: &mut Net, limit| {
        net.run_until(limit, |net| (flow.offer(net[0].core()), flow.is_done()).1)
    };
    assert!(!offer_for(&mut net, MOMENT) && dropped(&net, 0, DropReason::PendingFull) == 0);
    assert!(offer_for(&mut net, seconds(1)));
    net.run_for(seconds(3));
    assert_eq!(
        [DropReason::Unresolved, DropReason::PendingFull].map(|why| dropped(&net, 0, why)),
        [32, 968]
    );
}

#[test]
fn a_flood_of_solicitations_spares_the_neighbours_in_use() {
    let mut net = star("p7", Mode::Datagram, 1);
    let spy = Spy::on(&net[1].card);
    carries(&mut net, 1, (0, v4(0)), 1, 8);
    carries(&mut net, 0, (1, v4(1)), 1, 8);
    let mut frame = spy.last_with(0x0806);
    let genuine = Message::parse(&frame.payload).unwrap();
    for host in 100..100 + MAX_NEIGHBOURS + 200 {
        frame.payload = Message {
            sender_ip: v4(host),
            ..genuine
        }
        .encode();
        net[0].card.inject_frame(&frame.encode());
        if host % 32 == 0 {
            net.step();
        }
    }
    carries(&mut net, 0, (1, v4(1)), 5, 8);
    net.run_for(seconds(1));
    assert_eq!(
        net[0]
            .hub
            .neighbours()
            .iter()
            .filter(|entry| entry.peer.is_some())
            .count(),
        MAX_NEIGHBOURS
    );
}

#[test]
fn a_slow_reader_slows_many_senders_and_loses_nothing() {
    const SENDERS: usize = 4;
    const EACH: u32 = 30;
    for chip in CHIPS {
        let mut net = star(chip, Mode::Connected, SENDERS);
        let mut flows = [(); SENDERS].map(|()| Flow::new(v4(0), EACH, 65_000));
        let mut offer = |net: &mut Net| {
            flows
                .iter_mut()
                .zip(1..)
                .for_each(|(flow, host)| flow.offer(net[host].core()))
        };
        let _ = net.run_until(Duration::from_millis(50), |net| (offer(net), false).1);
        assert!(counted(&net, 0, Counter::RxPackets) <= LARGE_BUFFERS as u64);
        assert!(net[1].card.counters().rdma.rnr_naks > 0);

        let (mut batch, mut arrived) = (Batch::with_capacity(1), 0);
        assert!(net.run_until(seconds(10), |net| {
            offer(net);
            net[0].core().recv(&mut batch);
            arrived += batch.drain().map(number_of).count();
            arrived == SENDERS * EACH as usize
        }));
        assert!(
            net.hosts
                .iter()
                .flatten()
                .all(|host| host.hub.stats().total.total_dropped() == 0)
        );
        assert_buffers_are_back(&mut net);
    }
}

#[test]
fn datagrams_that_find_no_buffer_are_counted_by_the_card() {
    for chip in CHIPS {
        let mut net = star(chip, Mode::Datagram, 1);
        let mut flow = Flow::new(v4(0), 2000, 8);
        assert!(net.run_until(seconds(1), |net| {
            (flow.offer(net[1].core()), flow.is_done()).1
        }));
        net.run_for(MOMENT);
        let received = take_all(net[0].core()).len() as u64;
        assert!(received < SMALL_BUFFERS as u64);
        assert_eq!(received + net[0].card.counters().rdma.no_buffer, flow.taken);
        net.step();
        carries(&mut net, 1, (0, v4(0)), 100, 8);
    }
}

#[test]
fn arp_and_cm_go_on_while_the_application_holds_every_buffer() {
    for chip in CHIPS {
        let mut net = star(chip, Mode::Connected, 1);
        let mut hoard = Vec::new();
        let mut flows = [
            Flow::new(v4(0), 40, 5000),
            Flow::new("224.0.0.1".parse().unwrap(), 600, 8),
        ];
        let _ = net.run_until(Duration::from_millis(50), |net| {
            flows.iter_mut().for_each(|flow| flow.offer(net[1].core()));
            hoard.extend(take_all(net[0].core()));
            hoard.extend(std::iter::from_fn(|| net[0].core().alloc(1)));
            false
        });
        assert_eq!(net[0].hub.stats().total.buffers.posted, 0);

        start(&mut net, 2, link(2, Mode::Connected).peer(underlay(0)));
        Flow::new(v4(0), 1, 777).offer(net[2].core());
        assert!(net.run_until(seconds(1), |net| open_connections(net, 2) == 1));
        drop(hoard);
        assert!(net.run_until(seconds(1), |net| {
            take_all(net[0].core())
                .iter()
                .any(|packet| packet.len() == 777 + 28)
        }));
    }
}

#[test]
fn two_hosts_that_send_all_they_can_do_not_block_each_other() {
    let mut net = star("p7", Mode::Connected, 1);
    let (mut flows, mut arrived) = ([1, 0].map(|to| Flow::new(v4(to), 100, 9000)), [0, 0]);
    assert!(net.run_until(seconds(5), |net| {
        for host in 0..2 {
            arrived[host] += take_all(net[host].core()).len();
            flows[host].offer(net[host].core());
        }
        arrived == [100, 100]
    }));
}
