//! GIDs, regions, queues and their events.

use std::time::Duration;

use bnxt_driver::queues::{Operation, Remote, Sge};
use bnxt_driver::{Chip, Config, DatagramPort, Event, GSI_QKEY, MrSpec, QpKind, Qpn, RemoteAccess};
use bnxt_hsi::cqe::{STATUS_OK, request_status};
use bnxt_hsi::rcfw::{CMDQ_SLOTS, requester_error};
use bnxt_sim::{Fault, RdmaFault};

use crate::bench::{ALL_ACCESS, Bench, Endpoint, Host, on_both_chips};

const MIB: usize = 1 << 20;
const PAGE: usize = 4096;

#[test]
fn datagrams_cross_ipv4_ipv6_and_a_vlan() {
    on_both_chips(|bench| {
        for (prefix, vlan, kind, qkey) in [
            ("192.0.2.", None, QpKind::Gsi, GSI_QKEY),
            ("2001:db8::", None, QpKind::Datagram { qkey: 77 }, 77),
            ("192.0.2.", Some(100), QpKind::Datagram { qkey: 78 }, 78),
        ] {
            let mut hosts = [0, 1].map(|card| {
                let device = bench.open_with(
                    card,
                    Config {
                        vlan,
                        dscp: Some(26),
                        ..Config::default()
                    },
                );
                Host::new(device, &format!("{prefix}{}", card + 1))
            });
            let [mut sender, mut receiver] = hosts
                .each_mut()
                .map(|host| DatagramPort::open(&mut host.device, host.pd, kind, 6, 1024).unwrap());
            assert_eq!(sender.qpn() == Qpn::GSI, kind == QpKind::Gsi);
            let [a, b] = &mut hosts;
            let ah = a.device.create_ah(a.pd, &a.route_to(b)).unwrap();
            assert_eq!(
                bench.values("CREATE_AH", "traffic_class").last(),
                Some(&(26 << 2))
            );

            // Enough for every ring to wrap.
            for number in 0..300 {
                let payload = vec![number as u8; if number == 0 { 1024 } else { number }];
                assert!(sender.send(ah, receiver.qpn().0, qkey, &payload));
                let received = bench.until(|| {
                    let datagram = receiver.receive()?;
                    Some((
                        datagram.source,
                        datagram.destination,
                        datagram.source_qpn,
                        datagram.payload.to_vec(),
                    ))
                });
                assert_eq!(
                    received,
                    (a.gid.address(), b.gid.address(), sender.qpn().0, payload)
                );
                assert_eq!(sender.receive(), None);
            }
            sender.close(&mut a.device).unwrap();
            receiver.close(&mut b.device).unwrap();
            a.device.destroy_ah(ah).unwrap();
        }
    });
}

#[test]
fn regions_work_at_every_level_of_page_list() {
    on_both_chips(|bench| {
        let mut hosts = bench.hosts();
        let [mut sender, _receiver] = Endpoint::pair(&mut hosts, ALL_ACCESS, 4, 16);
        let [target_host, peer] = &mut hosts;
        // The first card keeps the log, so it registers; its region is read into from the peer.
        let source = peer.device.dma().alloc(PAGE, "a test").unwrap();
        source.fill(0, PAGE, 0xab);
        let whole = MrSpec {
            pd: peer.pd,
            iova: source.iova(),
            len: PAGE as u64,
            address: 0,
            access: ALL_ACCESS,
        };
        let remote = Remote {
            address: 0,
            key: peer.device.register_mr(&whole).unwrap().0,
        };

        let memory = target_host
            .device
            .dma()
            .alloc_aligned(4 * MIB, 2 * MIB, "a test")
            .unwrap();
        let shift = PAGE as u64;
        for (len, shift, level, page_shift) in [
            (2000, shift, 0, 12),
            (MIB, shift, 1, 12),
            (3 * MIB, shift, 2, 12),
            (MIB, 0, 0, 21),
            (3 * MIB, 0, 1, 21),
        ] {
            let (start, moved) = (100, 2000);
            let iova = memory.iova() + start as u64;
            let spec = MrSpec {
                pd: target_host.pd,
                iova,
                len: len as u64,
                address: iova + shift,
                access: RemoteAccess::default(),
            };
            let key = target_host.device.register_mr(&spec).unwrap();
            assert_eq!(
                bench.values("REGISTER_MR", "log2_pg_size_lvl").pop(),
                Some(page_shift << 2 | level)
            );

            let end = start + len;
            let tail = Sge {
                address: spec.address + (len - moved) as u64,
                len: moved as u32,
                key: key.0,
            };
            assert_eq!(
                sender.perform(bench, Operation::Read(remote), tail),
                STATUS_OK
            );
            let edges =
                [end - moved - 1, end - moved, end - 1, end].map(|offset| memory.load_u8(offset));
            assert_eq!(edges, [0, 0xab, 0xab, 0]);
            memory.fill(end - moved, moved, 0);
            target_host.device.deregister_mr(key).unwrap();
        }
    });
}

#[test]
fn queues_work_at_every_level_of_page_list() {
    on_both_chips(|bench| {
        let mut hosts = bench.hosts();
        let mut levels = Vec::new();
        for (depth, cq_capacity) in [(4, 16), (1000, 70_000)] {
            let [mut a, mut b] = Endpoint::pair(&mut hosts, ALL_ACCESS, depth, cq_capacity);
            levels.extend(
                [
                    a.receives.address(),
                    a.sends.address(),
                    a.completions.address(),
                ]
                .map(|ring| ring.level),
            );
            let buffers = hosts
                .each_ref()
                .map(|host| host.device.dma().alloc(8, "a test").unwrap());
            buffers[0].store_u64(0, depth.into());
            b.receives.post(Sge::at(buffers[1].iova(), 8));
            b.receives.ring(&mut b.writer);
            assert_eq!(
                a.perform(bench, Operation::Send, Sge::at(buffers[0].iova(), 8)),
                STATUS_OK
            );
            assert_eq!(buffers[1].load_u64(0), u64::from(depth));
        }
        assert!((0..=2).all(|level| levels.contains(&level)), "{levels:?}");
    });
}

fn write_with(
    bench: &mut Bench,
    hosts: &mut [Host; 2],
    qp: RemoteAccess,
    region: RemoteAccess,
) -> (u8, u64) {
    let [mut sender, _receiver] = Endpoint::pair(hosts, qp, 4, 16);
    let [source, target] = hosts
        .each_ref()
        .map(|host| host.device.dma().alloc(8, "a test").unwrap());
    source.store_u64(0, 42);
    let spec = MrSpec {
        pd: hosts[1].pd,
        iova: target.iova(),
        len: 8,
        address: target.iova(),
        access: region,
    };
    let remote = Remote {
        address: spec.address,
        key: hosts[1].device.register_mr(&spec).unwrap().0,
    };
    (
        sender.perform(bench, Operation::Write(remote), Sge::at(source.iova(), 8)),
        target.load_u64(0),
    )
}

#[test]
fn remote_access_needs_the_leave_of_both_region_and_qp() {
    on_both_chips(|bench| {
        let mut hosts = bench.hosts();
        let write = RemoteAccess {
            write: true,
            ..RemoteAccess::default()
        };
        let all_but_write = RemoteAccess {
            write: false,
            ..ALL_ACCESS
        };
        assert_eq!(write_with(bench, &mut hosts, write, write), (STATUS_OK, 42));
        assert_eq!(
            write_with(bench, &mut hosts, write, all_but_write),
            (request_status::REMOTE_ACCESS, 0)
        );
        let (status, written) = write_with(bench, &mut hosts, all_but_write, write);
        assert!(status != STATUS_OK && written == 0);
    });
}

#[test]
fn a_dead_peer_is_an_event_in_words() {
    on_both_chips(|bench| {
        let mut hosts = bench.hosts();
        let [mut end, _] = Endpoint::pair(&mut hosts, ALL_ACCESS, 4, 16);
        let [mut host, peer] = hosts;
        drop(peer);
        let buffer = host.device.dma().alloc(8, "a test").unwrap();
        end.post(Operation::Send, Sge::at(buffer.iova(), 8));
        let Event::QpFailed { qpn, fault } = bench.next_event(&mut host.device) else {
            panic!("another event")
        };
        assert_eq!(
            (qpn, fault.requester),
            (end.qpn, requester_error::RETRY_LIMIT)
        );
        assert!(fault.to_string().contains("did not acknowledge"));
        assert!(
            host.device
                .counters()
                .unwrap()
                .contains(&("retries_exceeded", 1))
        );
        host.device.stop_qp(qpn).unwrap();
        host.device.destroy_qp(qpn).unwrap();
    });
}

#[test]
fn the_event_of_a_destroyed_qp_is_not_blamed_on_its_successor() {
    on_both_chips(|bench| {
        let mut hosts = bench.hosts();
        let [mut end, peer] = Endpoint::pair(&mut hosts, ALL_ACCESS, 4, 16);
        hosts[1].device.destroy_qp(peer.qpn).unwrap();
        let buffer = hosts[0].device.dma().alloc(8, "a test").unwrap();
        assert_eq!(
            end.perform(bench, Operation::Send, Sge::at(buffer.iova(), 8)),
            request_status::RETRIES_EXCEEDED
        );
        hosts[0].device.destroy_qp(end.qpn).unwrap();
        assert_eq!(hosts[0].device.poll_event(), None);
    });
}

#[test]
fn a_cq_overrun_is_an_event() {
    on_both_chips(|bench| {
        let mut hosts = bench.hosts();
        let [mut end, _peer] = Endpoint::pair(&mut hosts, ALL_ACCESS, 4, 16);
        bench.cards[0].inject(Fault::Rdma(RdmaFault::CqOverrun { qpn: None }));
        end.post(
            Operation::Write(Remote { address: 0, key: 0 }),
            Sge::at(0, 0),
        );
        let (cq, fault) = bench.until(|| match hosts[0].device.poll_event()? {
            Event::CqFailed { cq, fault } => Some((cq, fault)),
            _ => None,
        });
        assert_eq!(
            (cq, fault.to_string().as_str()),
            (end.cq, "the CQ was full when a send completed")
        );
    });
}

#[test]
fn commands_outlast_the_cookie_and_the_producer() {
    // The channel is the same on both chips, and this takes a while.
    let bench = &mut Bench::new(Chip::P7);
    let [mut host, peer] = bench.hosts();
    let route = host.route_to(&peer);
    // A round fills six slots, and the producer wraps after eight laps of the queue.
    for _ in 0..8 * CMDQ_SLOTS / 6 + 1 {
        let ah = host.device.create_ah(host.pd, &route).unwrap();
        host.device.destroy_ah(ah).unwrap();
    }
    assert!(bench.cards[0].counters().commands > 2 * CMDQ_SLOTS as u64);
    assert!(host.device.command_log().to_string().lines().count() < 1100);
}

#[test]
fn doorbells_wait_for_a_full_fifo_where_the_card_asks_for_pacing() {
    on_both_chips(|bench| {
        let mut hosts = bench.hosts();
        let [mut end, _peer] = Endpoint::pair(&mut hosts, ALL_ACCESS, 4, 16);
        let reads = bench.cards[0].counters().pacing_reads;
        bench.cards[0].inject(Fault::DoorbellFifoFill {
            entries: 1000,
            duration: Duration::from_millis(10),
        });
        let nothing = Operation::Write(Remote { address: 0, key: 0 });
        for _ in 0..2 {
            assert_eq!(end.perform(bench, nothing, Sge::at(0, 0)), STATUS_OK);
        }
        let paced = bench.chip == Chip::P7;
        assert_eq!(end.writer.waits(), u64::from(paced));
        assert_eq!(bench.cards[0].counters().pacing_reads > reads, paced);
    });
}
