//! Firmware that fails, hangs or vanishes.

use std::time::Duration;

use bnxt_driver::queues::{Operation, Remote, Sge};
use bnxt_driver::{Config, DatagramPort, Error, Event, Failure, MrSpec, QpKind};
use bnxt_hsi::cqe;
use bnxt_sim::{CqeDamage, Fault, RdmaFault, Which};

use crate::bench::{ALL_ACCESS, Bench, Endpoint, Host, on_both_chips};

const AT_ONCE: Duration = Duration::from_millis(50);
const LONGEST_RESET: Duration = Duration::from_secs(15);
const GROUP: [u8; 6] = [0x33, 0x33, 0, 0, 0, 1];

/// Small, since these tests open devices by the hundred.
fn small() -> Config {
    Config {
        max_qps: 4,
        max_srqs: 1,
        max_mrs: 4,
        max_ahs: 4,
        ..Config::default()
    }
}

/// What every owner of a dead device does. None of it may fail, and only closing may wait.
fn retire(bench: &mut Bench, mut host: Host, end: Endpoint) {
    let start = bench.now();
    assert!(!host.device.send_frame(&[0xff; 60]));
    assert!(matches!(host.device.counters(), Err(Error::Failed { .. })));
    host.device.stop_qp(end.qpn).unwrap();
    host.device.destroy_qp(end.qpn).unwrap();
    host.device.destroy_cq(end.cq).unwrap();
    assert_eq!(host.device.poll_event(), None);
    assert!(bench.now() - start < AT_ONCE);
    host.device.close().unwrap();
    assert!(bench.now() - start < LONGEST_RESET);
}

fn host_with_qp(bench: &mut Bench) -> (Host, Endpoint) {
    let mut host = Host::new(bench.open(0), "192.0.2.1");
    let end = Endpoint::new(&mut host, ALL_ACCESS, 4, 16);
    (host, end)
}

#[test]
fn a_late_hwrm_reply_matches_no_newer_request() {
    on_both_chips(|bench| {
        let mut device = bench.open(0);
        bench.cards[0].inject(Fault::LateAnswer(
            "CFA_L2_SET_RX_MASK".into(),
            Duration::from_secs(4),
        ));
        let error = device.set_multicast(&[GROUP]).unwrap_err().to_string();
        assert!(
            error.starts_with(
                "setting the multicast filter: firmware did not answer CFA_L2_SET_RX_MASK (vnic_id="
            ),
            "{error}"
        );

        // The late success must not pass for the answer to this one.
        bench.run_for(Duration::from_secs(2));
        bench.cards[0].inject(Fault::FailCommand("CFA_L2_SET_RX_MASK".into()));
        assert!(matches!(
            device.set_multicast(&[]),
            Err(Error::Refused { .. })
        ));
        device.set_multicast(&[]).unwrap();
        let buffers = bench.values("CFA_L2_SET_RX_MASK", "header.resp_addr");
        let [.., late, refused, _] = buffers[..] else {
            panic!("{buffers:?}")
        };
        assert_ne!(late, refused);
        assert_eq!(device.failure(), None);
    });
}

#[test]
fn hwrm_that_stays_silent_fails_the_device() {
    on_both_chips(|bench| {
        let (mut host, end) = host_with_qp(bench);
        bench.cards[0].inject(Fault::HangOn(Which::Nth(0)));
        for _ in 0..3 {
            assert!(matches!(
                host.device.set_multicast(&[]),
                Err(Error::Timeout { .. })
            ));
        }
        assert_eq!(
            host.device.poll_event(),
            Some(Event::Failed(Failure::Stalled("CFA_L2_SET_RX_MASK")))
        );
        retire(bench, host, end);
    });
}

#[test]
fn a_roce_command_that_times_out_cuts_the_card_off_from_memory() {
    on_both_chips(|bench| {
        let (mut host, end) = host_with_qp(bench);
        bench.cards[0].inject(Fault::LateAnswer(
            "CREATE_QP".into(),
            Duration::from_secs(41),
        ));
        let error = host.device.create_qp(&end.spec).unwrap_err();
        assert!(
            matches!(
                error,
                Error::Timeout {
                    command: "CREATE_QP",
                    ..
                }
            ) && error.frees_memory(),
            "{error}"
        );
        bench.run_for(Duration::from_secs(2));
        assert_eq!(bench.commands("CREATE_QP").len(), 1);
        assert_eq!(
            host.device.poll_event(),
            Some(Event::Failed(Failure::Stalled("CREATE_QP")))
        );
        retire(bench, host, end);
        bench.open(0).close().unwrap();
    });
}

#[test]
fn closing_waits_for_a_hung_firmware_only_once() {
    on_both_chips(|bench| {
        for command in ["DESTROY_QP", "VNIC_FREE"] {
            let (host, _end) = host_with_qp(bench);
            bench.cards[0].inject(Fault::HangOn(command.into()));
            let start = bench.now();
            host.device.close().unwrap();
            assert!(bench.now() - start < Duration::from_secs(41));
        }
    });
}

#[test]
fn a_dead_firmware_is_noticed_and_the_device_reopens() {
    on_both_chips(|bench| {
        for (fault, failure) in [
            (Fault::FatalError, Failure::Crashed),
            (Fault::FirmwareHang, Failure::NoHeartbeat),
        ] {
            let (mut host, end) = host_with_qp(bench);
            bench.cards[0].inject(fault);
            assert_eq!(bench.next_event(&mut host.device), Event::Failed(failure));
            retire(bench, host, end);
        }
        bench.open(0).close().unwrap();
    });
}

#[test]
fn a_crash_ends_the_wait_for_a_command() {
    on_both_chips(|bench| {
        let (mut host, end) = host_with_qp(bench);
        bench.cards[0].inject(Fault::FatalError);
        let start = bench.now();
        let error = host.device.create_qp(&end.spec).unwrap_err();
        assert!(
            matches!(
                error,
                Error::Failed {
                    failure: Failure::Unhealthy(_),
                    ..
                }
            ),
            "{error}"
        );
        assert!(bench.now() - start < AT_ONCE);
    });
}

#[test]
fn an_announced_reset_gets_an_orderly_close() {
    on_both_chips(|bench| {
        let (mut host, _end) = host_with_qp(bench);
        bench.cards[0].inject(Fault::FirmwareReset);
        assert_eq!(
            bench.next_event(&mut host.device),
            Event::Failed(Failure::Resetting)
        );
        host.device.close().unwrap();
        assert_eq!(bench.values("FUNC_DRV_UNRGTR", "flags").len(), 1);
        bench.open(0).close().unwrap();
    });
}

#[test]
fn removal_ends_every_wait_and_the_device_closes() {
    for in_a_command in [false, true] {
        on_both_chips(|bench| {
            let (mut host, end) = host_with_qp(bench);
            bench.cards[0].inject(Fault::Removal);
            let start = bench.now();
            if in_a_command {
                assert!(matches!(
                    host.device.counters(),
                    Err(Error::Failed {
                        failure: Failure::Unreachable,
                        ..
                    })
                ));
            }
            assert_eq!(
                bench.next_event(&mut host.device),
                Event::Failed(Failure::Unreachable)
            );
            assert!(bench.now() - start < Duration::from_millis(200));
            retire(bench, host, end);

            let start = bench.now();
            let error = bench.try_open(0, small()).unwrap_err().to_string();
            assert!(error.contains("seems to have been removed"), "{error}");
            assert!(bench.now() - start < LONGEST_RESET);
        });
    }
}

#[test]
fn writes_in_flight_stop_when_the_device_is_dropped_or_its_owner_killed() {
    const LEN: usize = 1 << 20;
    for killed in [false, true] {
        on_both_chips(|bench| {
            let mut hosts = bench.hosts();
            let [_, mut writer] = Endpoint::pair(&mut hosts, ALL_ACCESS, 4, 16);
            let [mut victim, peer] = hosts;
            let [target, source] =
                [&victim, &peer].map(|host| host.device.dma().alloc(LEN, "a test").unwrap());
            source.fill(0, LEN, 0xff);
            let spec = MrSpec {
                pd: victim.pd,
                iova: target.iova(),
                len: LEN as u64,
                address: 0,
                access: ALL_ACCESS,
            };
            let key = victim.device.register_mr(&spec).unwrap().0;
            writer.post(
                Operation::Write(Remote { address: 0, key }),
                Sge::at(source.iova(), LEN as u32),
            );
            bench.until(|| (target.load_u8(0) != 0).then_some(()));

            if killed {
                std::mem::forget(victim)
            } else {
                drop(victim)
            }
            let successor = bench.try_open(0, small()).unwrap();
            assert_eq!(target.load_u8(LEN - 1), 0, "the write was over too soon");
            target.fill(0, LEN, 0);
            bench.run_for(Duration::from_millis(200));
            assert!(
                (0..LEN)
                    .step_by(256)
                    .all(|offset| target.load_u8(offset) == 0)
            );
            successor.close().unwrap();
        });
    }
}

/// The commands that leave something behind, and those that take it away.
const PAIRS: [(&str, &str); 8] = [
    ("FUNC_DRV_RGTR", "FUNC_DRV_UNRGTR"),
    ("STAT_CTX_ALLOC", "STAT_CTX_FREE"),
    ("RING_ALLOC", "RING_FREE"),
    ("VNIC_ALLOC", "VNIC_FREE"),
    ("VNIC_RSS_COS_LB_CTX_ALLOC", "VNIC_RSS_COS_LB_CTX_FREE"),
    ("CFA_L2_FILTER_ALLOC", "CFA_L2_FILTER_FREE"),
    ("INITIALIZE_FW", "DEINITIALIZE_FW"),
    ("ADD_GID", "DELETE_GID"),
];

#[test]
fn a_refusal_at_any_step_unwinds_and_is_explained() {
    const OPTIONAL: [&str; 7] = [
        "VER_GET",
        "ERROR_RECOVERY_QCFG",
        "FUNC_CFG",
        "PORT_PHY_CFG",
        "FUNC_DBR_PACING_QCFG",
        "QUERY_VERSION",
        "MODIFY_ROCE_CC",
    ];
    let config = || Config {
        priority: Some(3),
        dscp: Some(26),
        pfc: true,
        ..small()
    };
    on_both_chips(|bench| {
        let card = bench.cards[0].clone();
        // Twice, since the first close leaves the link down, which takes one more command.
        drop(bench.try_open(0, config()));
        card.take_command_log();
        let device = bench.try_open(0, config()).unwrap();
        let commands = card.take_command_log().len();
        drop(device);
        for failing in 0..commands {
            card.take_command_log();
            card.inject(Fault::FailCommand(Which::Nth(failing as u32)));
            let result = bench.try_open(0, config()).map(drop);
            let log = card.command_log();
            let name = log[failing].name.as_str();
            match result {
                Ok(()) => assert!(OPTIONAL.contains(&name), "{name}"),
                Err(error @ Error::Refused { command, step, .. }) => {
                    assert_eq!(command, name);
                    let message = error.to_string();
                    assert!(
                        message.starts_with(step) && message.contains("). "),
                        "{message}"
                    );
                }
                Err(error) => panic!("{name}: {error}"),
            }
            let count = |name: &str| {
                log.iter()
                    .filter(|command| command.name == name && command.status == 0)
                    .count()
            };
            for (make, undo) in PAIRS {
                assert_eq!(count(make), count(undo), "{make}, when {name} fails");
            }
        }
    });
}

#[test]
fn a_refused_mapping_unwinds_and_is_explained() {
    on_both_chips(|bench| {
        let large = || Config {
            max_qps: 4096,
            ..Config::default()
        };
        let mut failures = 0;
        while let Err(error) = {
            bench.cards[0].inject(Fault::MapFailure(failures));
            bench.try_open(0, large()).map(drop)
        } {
            assert!(
                matches!(error, Error::Memory(_)) && error.to_string().contains("into the IOMMU"),
                "{error}"
            );
            failures += 1;
        }
        assert!(failures >= 2);
    });
}

#[test]
fn an_object_that_is_half_made_is_destroyed() {
    on_both_chips(|bench| {
        let Host { mut device, pd, .. } = Host::new(bench.open(0), "192.0.2.1");
        bench.cards[0].inject(Fault::FailCommand("MODIFY_QP".into()));
        let error = DatagramPort::open(&mut device, pd, QpKind::Gsi, 4, 256).unwrap_err();
        assert!(
            error
                .to_string()
                .starts_with("creating a QP: firmware refused MODIFY_QP"),
            "{error}"
        );
        assert_eq!(
            [
                bench.commands("DESTROY_QP").len(),
                bench.commands("DESTROY_CQ").len()
            ],
            [1, 1]
        );
        DatagramPort::open(&mut device, pd, QpKind::Gsi, 4, 256).unwrap();

        let memory = device.dma().alloc(8, "a test").unwrap();
        bench.cards[0].inject(Fault::FailCommand("REGISTER_MR".into()));
        let spec = MrSpec {
            pd,
            iova: memory.iova(),
            len: 8,
            address: 0,
            access: ALL_ACCESS,
        };
        assert!(device.register_mr(&spec).unwrap_err().frees_memory());
        assert_eq!(
            bench.commands("ALLOCATE_MRW").len(),
            bench.commands("DEALLOCATE_KEY").len()
        );
    });
}

#[test]
fn a_datagram_port_outlives_an_oversize_datagram_but_trusts_no_damaged_cqe() {
    const STATUS_AT: usize = cqe::TYPE_TOGGLE_OFFSET + 1;
    let mut too_long = [0; cqe::SIZE];
    too_long[STATUS_AT] = cqe::receive_status::LOCAL_LENGTH;
    on_both_chips(|bench| {
        let mut hosts = bench.hosts();
        let route = hosts[0].route_to(&hosts[1]);
        let ah = hosts[0].device.create_ah(hosts[0].pd, &route).unwrap();
        for damage in [
            CqeDamage::Flip(too_long),
            CqeDamage::Handle(9),
            CqeDamage::Index,
            CqeDamage::Length,
            CqeDamage::Kind,
        ] {
            let [mut sender, mut receiver] = hosts.each_mut().map(|host| {
                DatagramPort::open(
                    &mut host.device,
                    host.pd,
                    QpKind::Datagram { qkey: 1 },
                    4,
                    8,
                )
                .unwrap()
            });
            bench.cards[1].inject(Fault::Rdma(RdmaFault::CorruptCqe { qpn: None, damage }));
            for payload in [b"damaged", b"healthy"] {
                assert!(sender.send(ah, receiver.qpn().0, 1, payload));
            }
            bench.run_for(AT_ONCE);
            let survives = damage == CqeDamage::Flip(too_long);
            let received = receiver.receive().map(|datagram| datagram.payload.to_vec());
            assert_eq!(
                received,
                survives.then(|| b"healthy".to_vec()),
                "{damage:?}"
            );
            assert_eq!(receiver.has_failed(), !survives);
        }
    });
}
