//! Opening and closing.

use std::time::Duration;

use bnxt_driver::queues::{Operation, Remote, Sge, WqeMode};
use bnxt_driver::{Chip, Config, MrSpec, Probe};
use bnxt_hsi::cqe::STATUS_OK;
use bnxt_hsi::layout::Value;
use bnxt_sim::Fault;

use crate::bench::{ALL_ACCESS, Endpoint, on_both_chips, on_both_chips_with};

#[test]
fn features_follow_the_chip_and_its_capabilities() {
    on_both_chips(|bench| {
        let device = bench.open_with(
            0,
            Config {
                mtu: 9000,
                ..Config::default()
            },
        );
        let (info, is_p7) = (device.info(), bench.chip == Chip::P7);
        assert_eq!(
            (info.chip, info.mac, info.path_mtu),
            (bench.chip, bench.cards[0].mac(), 4096)
        );
        assert_eq!(device.format().wqe_mode == WqeMode::Variable, is_p7);
        assert_eq!(device.format().msn_table, is_p7);
        assert_eq!(bench.commands("FUNC_BACKING_STORE_CFG").is_empty(), is_p7);
        assert_eq!(
            bench.commands("FUNC_BACKING_STORE_CFG_V2").is_empty(),
            !is_p7
        );
        assert_eq!(bench.commands("FUNC_DBR_PACING_QCFG").is_empty(), !is_p7);
        assert!(device.link().speed >= 100_000);
        device.close().unwrap();
        assert!(
            bench.cards[0]
                .command_log()
                .iter()
                .all(|command| command.status == 0)
        );
    });
}

#[test]
fn closing_and_dropping_both_undo_everything_in_order() {
    on_both_chips(|bench| {
        for explicit in [true, false] {
            let mut hosts = bench.hosts();
            let _ends = Endpoint::pair(&mut hosts, ALL_ACCESS, 4, 16);
            let [host, _] = hosts;
            bench.cards[0].take_command_log();
            if explicit {
                host.device.close().unwrap()
            } else {
                drop(host)
            }

            let mut names: Vec<_> = bench.cards[0]
                .command_log()
                .into_iter()
                .map(|command| command.name)
                .collect();
            names.dedup();
            let expected = "MODIFY_ROCE_CC DESTROY_QP DESTROY_CQ DELETE_GID RING_FREE DEINITIALIZE_FW \
                STAT_CTX_FREE RING_FREE CFA_L2_FILTER_FREE VNIC_FREE VNIC_RSS_COS_LB_CTX_FREE RING_FREE \
                STAT_CTX_FREE PORT_PHY_CFG FUNC_DRV_IF_CHANGE FUNC_DRV_UNRGTR";
            assert_eq!(names.join(" "), expected);
        }
    });
}

#[test]
fn firmware_that_is_not_ready_is_waited_for_but_not_for_ever() {
    on_both_chips(|bench| {
        bench.cards[0].inject(Fault::HangOn("VER_GET".into()));
        let error = bench
            .try_open(0, Config::default())
            .unwrap_err()
            .to_string();
        assert!(
            error.starts_with("waiting for firmware: after 10s"),
            "{error}"
        );
        assert!(error.contains("IOMMU faults"), "{error}");

        let start = bench.now();
        bench.cards[0].inject(Fault::NotReady(Duration::from_secs(2)));
        bench.open(0);
        assert!(bench.now() - start >= Duration::from_secs(2));
    });
}

#[test]
fn a_priority_gets_a_queue_a_dscp_and_flow_control() {
    on_both_chips(|bench| {
        for priority in [5, 3] {
            bench.cards[0].take_command_log();
            let config = Config {
                priority: Some(priority),
                dscp: Some(26),
                pfc: true,
                ..Config::default()
            };
            let _device = bench.open_with(0, config);
            assert_eq!(
                bench.values("QUEUE_PFCENABLE_CFG", "flags"),
                [1 << priority]
            );
            assert_eq!(bench.values("QUEUE_DSCP2PRI_CFG", "entry_cnt"), [1]);
            // A header and one entry: the second priority replaces the first.
            assert_eq!(bench.values("FW_SET_STRUCTURED_DATA", "data_len"), [24]);
            assert_eq!(bench.values("ADD_GID", "entry.vlan"), [0x9000]);
            let fields = &bench.commands("QUEUE_PRI2COS_CFG")[0].fields;
            let Some((_, Value::Bytes(queues))) =
                fields.iter().find(|(name, _)| name == "cos_queue_ids")
            else {
                panic!("{fields:?}")
            };
            let apart: Vec<_> = (0..8)
                .filter(|&other| queues[usize::from(other)] != queues[0])
                .collect();
            assert_eq!(apart, [priority]);
        }
    });
}

#[test]
fn a_probe_reaches_its_loopback_packets() {
    on_both_chips(|bench| {
        let probe = Probe::run(bench.cards[0].function(), Config::default(), bench.clock());
        let report = probe.to_string();
        assert!(probe.error.is_none() && probe.link.up, "{report}");
        for part in [
            "ok     writing to its own memory over RC",
            "CREATE_QP (handle=1 ",
            "roce_tx_packets",
        ] {
            assert!(report.contains(part), "{report}");
        }
    });
}

#[test]
fn a_probe_shows_where_bring_up_stopped() {
    on_both_chips(|bench| {
        bench.cards[0].inject(Fault::FailCommand("INITIALIZE_FW".into()));
        let probe = Probe::run(bench.cards[0].function(), Config::default(), bench.clock());
        let report = probe.to_string();
        for part in [
            "ok     starting the link\nFAILED starting the RoCE firmware\n",
            "INITIALIZE_FW (",
            "-> FAILED: ",
        ] {
            assert!(report.contains(part), "{report}");
        }
    });
}

#[test]
fn a_probe_loops_the_phy_only_if_it_must_and_undoes_that() {
    for (option, expected) in [("", &[][..]), ("loopback=phy", &[1, 0])] {
        on_both_chips_with(option, |bench| {
            let probe = Probe::run(bench.cards[0].function(), Config::default(), bench.clock());
            assert!(probe.error.is_none(), "{probe}");
            let mut settings = bench.commands("PORT_PHY_CFG");
            settings.retain(|command| command.number("enables") == Some(0x40));
            let modes = settings.iter().filter_map(|command| command.number("lpbk"));
            assert_eq!(Vec::from_iter(modes), expected);
        });
    }
}

#[test]
fn queues_are_chosen_by_their_types_where_firmware_gives_those() {
    const NIC: u8 = 4;
    const ROCE: u8 = 2;
    for pfc in [false, true] {
        on_both_chips_with("queues=typed", |bench| {
            let config = Config {
                priority: Some(3),
                pfc,
                ..Config::default()
            };
            bench.open_with(0, config);
            let queues = vec![NIC, NIC, NIC, ROCE, NIC, NIC, NIC, NIC];
            let expected = ("cos_queue_ids".to_owned(), Value::Bytes(queues));
            let fields = &bench.commands("QUEUE_PRI2COS_CFG")[0].fields;
            assert!(fields.contains(&expected), "{fields:?}");
        });
    }
}

#[test]
fn pcie_atomics_are_turned_on_where_they_reach_memory() {
    for (option, work) in [("", true), ("atomics=off", false), ("function=vf", true)] {
        on_both_chips_with(option, |bench| {
            let mut hosts = bench.hosts();
            let [_, mut requester] = Endpoint::pair(&mut hosts, ALL_ACCESS, 4, 16);
            let [responder, peer] = &mut hosts;
            assert_eq!(responder.device.info().atomics, work, "{option}");
            let [counter, old] =
                [&responder, &peer].map(|host| host.device.dma().alloc(8, "a test").unwrap());
            let spec = MrSpec {
                pd: responder.pd,
                iova: counter.iova(),
                len: 8,
                address: 0,
                access: ALL_ACCESS,
            };
            let key = responder.device.register_mr(&spec).unwrap().0;
            let target = Remote { address: 0, key };
            let add = Operation::FetchAdd { target, add: 5 };
            let status = requester.perform(bench, add, Sge::at(old.iova(), 8));
            let outcome = (status == STATUS_OK, counter.load_u64(0));
            assert_eq!(outcome, (work, if work { 5 } else { 0 }), "{option}");
        });
    }
}

#[test]
fn the_irrq_is_aligned_to_its_size_as_under_linux() {
    on_both_chips(|bench| {
        let [mut host, _] = bench.hosts();
        for _ in 0..4 {
            Endpoint::new(&mut host, ALL_ACCESS, 4, 16);
        }
        let addresses = bench.values("CREATE_QP", "irrq_addr");
        assert_eq!(Vec::from_iter(addresses.iter().map(|at| at % 8192)), [0; 4]);
    });
}
