//! Peers that die, restart or lose messages, and links and QPs that fail.

use bnxt_diag::{CompletionStatus, Field};
use bnxt_hsi::cqe;
use bnxt_ibcm::mad::Message;
use bnxt_sim::wire::{Faults, Verdict};
use bnxt_sim::{CqeDamage, Fault, RdmaFault};
use pmd::Event;

use super::spy::Spy;
use super::*;

/// Offers a packet every 10 ms.
fn trickle(net: &mut Net, from: usize, flow: &mut Flow, duration: Duration) {
    for _ in 0..duration.as_millis() / 10 {
        flow.numbers.end = flow.numbers.start + 1;
        flow.offer(net[from].core());
        net.run_for(Duration::from_millis(10));
    }
}

#[track_caller]
fn assert_one_retry_record(net: &Net, peer: usize) {
    let [record] = &net[0].hub.dump().entries[..] else {
        panic!("{:?}", net[0].hub.dump())
    };
    assert_eq!(
        (record.status, record.peer),
        (CompletionStatus::RetryExcErr, Some(underlay(peer)))
    );
    assert_eq!(net[0].hub.stats().total.completions.error, 1);
}

/// How many QPs the host's firmware has made and not destroyed.
fn live_qps(net: &Net, host: usize) -> usize {
    let log = net[host].card.command_log();
    let count = |name: &str| log.iter().filter(|command| command.name == name).count();
    count("CREATE_QP") - count("DESTROY_QP")
}

#[test]
fn a_dead_peer_leaves_one_record_and_others_carry_on() {
    for chip in CHIPS {
        let mut net = star(chip, Mode::Connected, 2);
        (1..=2).for_each(|host| carries(&mut net, 0, (host, v4(host)), 10, 8));
        net.kill(1);
        let mut flow = Flow::new(v4(1), 10, 30_000);
        flow.offer(net[0].core());
        carries(&mut net, 0, (2, v4(2)), 20, 30_000);
        assert!(
            net[0].hub.dump().entries.is_empty(),
            "the other peer did not have to wait"
        );
        flow.len = 8;
        trickle(&mut net, 0, &mut flow, seconds(15));
        assert_one_retry_record(&net, 1);
        assert!(net[0].hub.dump().entries[0].flushed > 0);

        net.run_for(seconds(20));
        assert_one_retry_record(&net, 1);
        assert!(flow.is_done());
        let stats = net[0].hub.stats();
        assert_eq!(
            stats.cores[0].tally.total_dropped(),
            flow.taken,
            "{:?}",
            stats.total.drops
        );
        assert_buffers_are_back(&mut net);
    }
}

#[test]
fn a_host_that_only_receives_notices_too() {
    for chip in CHIPS {
        let mut net = star(chip, Mode::Connected, 1);
        carries(&mut net, 1, (0, v4(0)), 10, 8);
        Flow::new(v4(0), 4, 60_000).offer(net[1].core());
        net.step();
        net.kill(1);
        net.run_for(seconds(10));
        assert_one_retry_record(&net, 1);
        assert_buffers_are_back(&mut net);
    }
}

#[test]
fn a_peer_that_closes_causes_flushes_at_most() {
    for chip in CHIPS {
        let mut net = star(chip, Mode::Connected, 1);
        carries(&mut net, 0, (1, v4(1)), 10, 8);
        let mut flow = Flow::new(v4(1), 20, 8);
        flow.offer(net[0].core());
        net.stop(1);
        trickle(&mut net, 0, &mut flow, seconds(10));
        assert_eq!(
            (
                net[0].hub.stats().total.completions.error,
                open_connections(&net, 0)
            ),
            (0, 0)
        );
        assert!(net[0].hub.dump().entries.is_empty());
    }
}

#[test]
fn what_was_sent_before_a_close_still_leaves() {
    let mut net = star("p7", Mode::Datagram, 1);
    carries(&mut net, 0, (1, v4(1)), 1, 8);
    Flow::new(v4(1), 20, 8).offer(net[0].core());
    Flow::new("224.0.0.1".parse().unwrap(), 3, 8).offer(net[0].core());
    net.stop(0);
    net.run_for(MOMENT);
    assert_eq!(take_all(net[1].core()).len(), 23);
}

#[test]
fn traffic_resumes_after_a_restart_whoever_lists_whom() {
    for ((chip, mode), victim) in chips_and_modes().flat_map(|case| [(case, 0), (case, 1)]) {
        let (mut net, survivor) = (star(chip, mode, 1), 1 - victim);
        // The same QPNs and Ethernet address at once, then others after a pause.
        for (pause, cores, options) in [(0, 1, ""), (4, 2, "mac=02:00:00:00:ff:01")] {
            carries(&mut net, survivor, (victim, v4(victim)), 3, 8);
            net.kill(victim);
            trickle(
                &mut net,
                survivor,
                &mut Flow::new(v4(victim), 0, 8),
                seconds(pause),
            );
            let link = if victim == 1 {
                link(1, mode).peer(underlay(0))
            } else {
                link(0, mode)
            };
            let builder = net.builder_at(victim, Cidr::new(underlay(victim), 16).unwrap(), options);
            net.start(victim, with_link(builder, link).cpus(0..cores));
            assert!(
                reaches(&mut net, survivor, victim, seconds(8)),
                "{chip} {mode} {victim} {pause}"
            );
            assert_buffers_are_back(&mut net);
            carries(&mut net, victim, (survivor, v4(survivor)), 3, 8);
            assert_eq!(
                open_connections(&net, survivor),
                u64::from(mode == Mode::Connected)
            );
        }
    }
}

#[test]
fn an_address_that_moves_to_another_host_is_learned_again() {
    let mut net = star("p7", Mode::Datagram, 1);
    carries(&mut net, 0, (1, v4(1)), 1, 8);
    net.kill(1);
    start(&mut net, 2, link(1, Mode::Datagram).peer(underlay(0)));
    net.run_for(MOMENT);
    carries(&mut net, 0, (2, v4(1)), 5, 8);
}

#[test]
fn each_cm_message_may_be_lost_or_repeated() {
    type Which = fn(&Message) -> bool;
    let kinds: [Which; 5] = [
        |message| matches!(message, Message::Req(_)),
        |message| matches!(message, Message::Rep(_)),
        |message| matches!(message, Message::Rtu(_)),
        |message| matches!(message, Message::Dreq(_)),
        |message| matches!(message, Message::Drep(_)),
    ];
    for (index, (which, verdict)) in kinds
        .into_iter()
        .flat_map(|kind| [(kind, Verdict::Drop), (kind, Verdict::Duplicate)])
        .enumerate()
    {
        let mut net = star(CHIPS[index % 2], Mode::Connected, 1);
        let idle_qps = live_qps(&net, 0);
        let spies = [0, 1].map(|host| {
            let mut left = 2;
            Spy::deciding(&net[host].card, move |frame| {
                let hit = left > 0 && frame.management().is_some_and(|message| which(&message));
                left -= u32::from(hit);
                if hit { verdict } else { Verdict::Pass }
            })
        });
        carries(&mut net, 0, (1, v4(1)), 5, 8);
        carries(&mut net, 1, (0, v4(0)), 5, 8);
        assert_eq!([0, 1].map(|host| live_qps(&net, host)), [idle_qps + 1; 2]);
        net[1].cores.clear();
        net.run_for(seconds(4));
        assert_eq!(
            (live_qps(&net, 0), open_connections(&net, 0)),
            (idle_qps, 0)
        );
        assert!(
            spies
                .iter()
                .flat_map(Spy::management)
                .any(|message| which(&message))
        );
        assert!(net[0].hub.dump().entries.is_empty());
    }
}

#[test]
fn crossing_requests_end_in_one_connection_and_lose_nothing() {
    for chip in CHIPS {
        let mut net = star(chip, Mode::Connected, 1);
        let idle_qps = live_qps(&net, 0);
        // Each REQ is held back until the other has been sent.
        let held = [0, 1].map(|host| {
            Spy::deciding(&net[host].card, |frame| match frame.management() {
                Some(Message::Req(_)) => Verdict::Drop,
                _ => Verdict::Pass,
            })
        });
        (0..2).for_each(|host| Flow::new(v4(1 - host), 10, 8).offer(net[host].core()));
        net.run_for(MOMENT);
        let spy = Spy::on(&net[1].card);
        net[0].card.set_tap(None);
        for host in 0..2 {
            let req = held[host]
                .frames()
                .into_iter()
                .find(|frame| matches!(frame.management(), Some(Message::Req(_))));
            net[1 - host].card.inject_frame(&req.unwrap().encode());
        }
        net.run_for(seconds(3));
        assert!(
            spy.management()
                .iter()
                .any(|message| matches!(message, Message::Rej(rej) if rej.reason == 28))
        );
        for host in 0..2 {
            assert!(
                take_all(net[host].core())
                    .into_iter()
                    .map(number_of)
                    .eq(0..10)
            );
            assert_eq!(
                (
                    live_qps(&net, host),
                    counted(&net, host, Counter::ConnectionsOpened)
                ),
                (idle_qps + 1, 1)
            );
        }
    }
}

#[test]
fn traffic_resumes_after_a_link_flap() {
    for (chip, mode) in chips_and_modes() {
        let mut net = star(chip, mode, 1);
        carries(&mut net, 0, (1, v4(1)), 10, 8);
        while net[0].nic.event().is_some() {}
        net[0].card.inject(Fault::LinkDown);
        let mut flow = Flow::new(v4(1), 0, 8);
        trickle(&mut net, 0, &mut flow, seconds(8));
        assert!(flow.is_done(), "a dead link holds no sender up for long");
        net[0].card.inject(Fault::LinkUp);
        assert!(reaches(&mut net, 0, 1, seconds(4)) && reaches(&mut net, 1, 0, seconds(4)));
        let events: Vec<_> = std::iter::from_fn(|| net[0].nic.event()).collect();
        assert!(
            matches!(
                events[..],
                [Event::LinkDown { .. }, .., Event::LinkUp { .. }]
            ),
            "{events:?}"
        );
        assert_buffers_are_back(&mut net);
    }
}

#[test]
fn a_connection_delivers_in_order_over_a_bad_wire() {
    for chip in CHIPS {
        let mut net = star(chip, Mode::Connected, 1);
        let faults = Faults {
            loss: 0.02,
            reorder: 0.02,
            dup: 0.02,
            corrupt: 0.02,
        };
        (0..2).for_each(|host| net[host].card.inject(Fault::Wire(faults)));
        carries(&mut net, 0, (1, v4(1)), 1, 8);
        carries(&mut net, 0, (1, v4(1)), 100, 20_000);
        assert!(net[0].card.counters().rdma.retransmitted > 0);
        assert_eq!(counted(&net, 0, Counter::ConnectionsOpened), 1);
    }
}

#[test]
fn a_failed_datagram_qp_is_replaced() {
    for (chip, mode) in chips_and_modes() {
        let mut net = star(chip, mode, 1);
        let spy = Spy::on(&net[0].card);
        carries(&mut net, 0, (1, v4(1)), 3, 8);
        let own = bnxt_ipoib::resolution::Message::parse(&spy.last_with(0x0806).payload)
            .unwrap()
            .sender;
        net[0]
            .card
            .inject(Fault::Rdma(RdmaFault::QpError(own.qpn())));
        net.run_for(MOMENT);
        carries(&mut net, 0, (1, v4(1)), 3, 8);
        carries(&mut net, 1, (0, "224.0.0.1".parse().unwrap()), 3, 8);
        assert_eq!(net[0].hub.dump().entries.len(), 1);
        assert_buffers_are_back(&mut net);
    }
}

#[test]
fn the_link_comes_back_when_the_device_is_reopened() {
    for (chip, mode) in chips_and_modes() {
        let mut net = star(chip, mode, 1);
        carries(&mut net, 0, (1, v4(1)), 3, 8);
        Flow::new(v4(1), 10, 8).offer(net[0].core());
        net[0].card.inject(Fault::FatalError);
        assert!(net.run_until(seconds(5), |net| net[0].poll_error.is_some()));
        assert_eq!(net[0].hub.stats().total.buffers.posted, 0);
        net[0].reopen().unwrap();
        assert!(reaches(&mut net, 1, 0, seconds(8)) && reaches(&mut net, 0, 1, seconds(1)));
    }
}

#[test]
fn an_underlay_address_that_does_not_answer_is_named() {
    for chip in CHIPS {
        let mut net = star(chip, Mode::Connected, 0);
        start(
            &mut net,
            1,
            link(1, Mode::Connected).peer(underlay(0)).peer(underlay(7)),
        );
        Flow::new(v4(7), 3, 8).offer(net[1].core());
        carries(&mut net, 1, (0, v4(0)), 100, 8);
        net.run_for(seconds(10));
        let reports: Vec<_> = std::iter::from_fn(|| net[1].nic.event())
            .filter_map(|event| match event {
                Event::PeerUnreachable { peer, error, .. } => Some((peer, error.to_string())),
                _ => None,
            })
            .collect();
        let [(peer, message)] = &reports[..] else {
            panic!("{reports:?}")
        };
        assert_eq!(*peer, underlay(7));
        for words in ["GID 198.18.0.2", "GID 198.18.0.8", "next hop 198.18.0.8"] {
            assert!(message.contains(words), "{message}");
        }
        assert_eq!(
            net[1].hub.stats().cores[0]
                .tally
                .dropped(DropReason::Unresolved),
            3
        );
    }
}

#[test]
fn an_error_on_the_resolver_qp_is_recorded_with_its_cqe() {
    const STATUS_AT: usize = cqe::TYPE_TOGGLE_OFFSET + 1;
    let vendor_status = cqe::request_status::LOCAL_PROTECTION;
    let mut bits = [0; cqe::SIZE];
    bits[STATUS_AT] = vendor_status;
    for chip in CHIPS {
        let mut net = star(chip, Mode::Datagram, 1);
        // The next completion is that of the ARP request for an absent host.
        let damage = CqeDamage::Flip(bits);
        net[0]
            .card
            .inject(Fault::Rdma(RdmaFault::CorruptCqe { qpn: None, damage }));
        Flow::new(v4(9), 1, 8).offer(net[0].core());
        net.run_for(MOMENT);

        let message = net[0].core().poll().unwrap_err().to_string();
        assert!(
            message.contains("resolver QP has failed with loc_prot_err"),
            "{message}"
        );
        let dump = net[0].hub.dump();
        let [record] = &dump.entries[..] else {
            panic!("{dump:?}")
        };
        assert_eq!(
            (
                &*record.qp_type,
                record.status,
                record.vendor_status,
                record.core
            ),
            ("ud", CompletionStatus::LocProtErr, vendor_status, None)
        );
        assert_eq!(record.cqe[0], Field::text("kind", "req"));
        assert!(
            record
                .wqe
                .contains(&Field::number("qkey", bnxt_ipoib::Q_KEY.into()))
        );
    }
}
