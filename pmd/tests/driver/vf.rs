//! The driver on a virtual function. The software NIC records whatever only a PF may do.

use std::time::Duration;

use bnxt_driver::{Chip, Config, Error, Event, Failure, Link, Probe};
use bnxt_sim::{Fault, PfDriver};

use crate::bench::{ALL_ACCESS, Bench, Endpoint, Host, on_both_chips_with};

const GIVEN: [u8; 6] = [2, 0, 0, 0, 0, 7];
const WITH_MAC: &str = "function=vf,mac=02:00:00:00:00:07";

#[track_caller]
fn assert_refused(bench: &Bench, config: Config, parts: &[&str]) {
    let error = bench.try_open(0, config).unwrap_err().to_string();
    for part in parts {
        assert!(error.contains(part), "{part:?} is not in: {error}");
    }
}

#[test]
fn a_probe_passes_with_the_counters_that_a_vf_has() {
    on_both_chips_with("function=vf", |bench| {
        let probe = Probe::run(bench.cards[0].function(), Config::default(), bench.clock());
        assert!(probe.error.is_none() && probe.link.up, "{probe}");
        let has = |name| probe.counters.iter().any(|(known, _)| *known == name);
        assert!(has("roce_tx_packets") && !has("port_tx_frames"));
        assert_eq!(has("cnps_sent"), bench.chip == Chip::P7);
        let log = bench.cards[0].command_log();
        assert!(log.iter().all(|command| command.status == 0), "{probe}");
    });
}

#[test]
fn a_given_mac_is_used_and_otherwise_one_is_proposed() {
    for (option, is_given) in [(WITH_MAC, true), ("function=vf", false)] {
        on_both_chips_with(option, |bench| {
            let config = Config::default();
            let expected = if is_given { GIVEN } else { config.proposed_mac };
            let device = bench.open_with(0, config);
            assert_eq!([device.info().mac, bench.cards[0].mac()], [expected; 2]);
        });
    }
}

#[test]
fn a_refused_mac_says_how_to_give_one() {
    on_both_chips_with("function=vf,approve=off", |bench| {
        let config = Config {
            proposed_mac: GIVEN,
            ..Config::default()
        };
        assert_refused(
            bench,
            config,
            &["ip link set PF vf NUMBER mac 02:00:00:00:00:07"],
        );
    });
}

#[test]
fn what_only_the_pf_can_set_is_refused_with_the_commands_for_it() {
    let with = |vlan, priority, pfc| Config {
        vlan,
        priority,
        dscp: Some(26),
        pfc,
        ..Config::default()
    };
    on_both_chips_with("function=vf", |bench| {
        let commands = ["dcb pfc set dev PF prio-pfc 3:on", "dscp-prio 26:3"];
        assert_refused(bench, with(None, Some(3), true), &commands);
        bench.open_with(0, with(Some(5), Some(3), false));
    });
    on_both_chips_with("function=vf,vlan=7", |bench| {
        assert_refused(bench, with(Some(5), None, false), &["in VLAN 7", "vlan 5`"]);
        assert_refused(bench, with(None, Some(3), false), &["vlan 7 qos 3"]);
        let device = bench.open_with(0, with(Some(7), None, false));
        assert_eq!(device.info().imposed_vlan, Some(7));
    });
}

#[test]
fn a_new_mac_or_vlan_ends_the_device_in_good_order() {
    on_both_chips_with(WITH_MAC, |bench| {
        let mut device = bench.open(0);
        bench.cards[0].inject(Fault::VfMac(GIVEN));
        bench.run_for(Duration::from_millis(20));
        assert_eq!(device.poll_event(), None, "nothing has changed");

        let other = [2, 0, 0, 0, 0, 8];
        for fault in [Fault::VfMac(other), Fault::VfVlan(9)] {
            bench.cards[0].inject(fault);
            let event = bench.next_event(&mut device);
            assert_eq!(event, Event::Failed(Failure::Reconfigured));
            device.close().unwrap();
            device = bench.open(0);
        }
        assert_eq!(
            (device.info().mac, device.info().imposed_vlan),
            (other, Some(9))
        );
    });
}

#[test]
fn a_pf_that_is_down_only_delays_news_of_the_link() {
    on_both_chips_with("function=vf", |bench| {
        let mut device = bench.open(0);
        bench.cards[0].inject(Fault::Pf(PfDriver::Down));
        bench.cards[0].inject(Fault::LinkDown);
        // On P7 firmware itself tells a virtual function of the link.
        if bench.chip == Chip::P5 {
            for _ in 0..30 {
                bench.run_for(Duration::from_millis(100));
                assert_eq!(device.poll_event(), None);
            }
            bench.cards[0].inject(Fault::Pf(PfDriver::Up));
        }
        assert_eq!(bench.next_event(&mut device), Event::Link(Link::default()));
        device.close().unwrap();

        bench.cards[0].inject(Fault::Pf(PfDriver::Down));
        assert_refused(
            bench,
            Config::default(),
            &["bring up the physical function's interface"],
        );
    });
}

#[test]
fn the_device_is_lost_with_the_pfs_driver_and_reopens_after_it() {
    on_both_chips_with("function=vf", |bench| {
        let mut device = bench.open(0);
        bench.cards[0].inject(Fault::Pf(PfDriver::Unloaded));
        let event = bench.next_event(&mut device);
        assert_eq!(event, Event::Failed(Failure::PfUnloaded));
        device.close().unwrap();
        assert_refused(bench, Config::default(), &["bnxt_re"]);
        bench.cards[0].inject(Fault::Pf(PfDriver::Up));
        bench.open(0).close().unwrap();
    });
}

#[test]
fn the_smaller_limits_are_kept_without_asking_firmware() {
    on_both_chips_with("function=vf", |bench| {
        let config = Config {
            max_qps: 4096,
            channels: 64,
            ..Config::default()
        };
        let mut host = Host::new(bench.open_with(0, config), "192.0.2.1");
        assert!(host.device.limits().qps <= 1024);
        // More than it has vectors and doorbell pages for.
        for _ in 0..64 {
            host.channel = Some(host.device.create_channel().unwrap());
            Endpoint::new(&mut host, ALL_ACCESS, 4, 16);
        }
        let full =
            (2..=u8::MAX).find_map(|last| host.device.add_gid([192, 0, 2, last].into()).err());
        assert!(matches!(full, Some(Error::Exhausted { .. })), "{full:?}");
    });
}

#[test]
fn a_vf_follows_the_resets_that_its_pf_leads() {
    on_both_chips_with("function=vf", |bench| {
        for fault in [Fault::FirmwareReset, Fault::FatalError, Fault::Crash] {
            let mut device = bench.open(0);
            bench.cards[0].inject(fault);
            assert!(matches!(bench.next_event(&mut device), Event::Failed(_)));
            device.close().unwrap();
        }
        bench.open(0).close().unwrap();
    });
}
