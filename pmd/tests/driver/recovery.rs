//! What real firmware does: slow commands, resets of the whole chip, and errors that pass.

use std::time::Duration;

use bnxt_driver::{Config, Device, Error, Event, Failure};
use bnxt_hsi::rcfw::func_error;
use bnxt_sim::{Fault, RdmaFault};

use crate::bench::{ALL_ACCESS, Bench, Endpoint, Host, on_both_chips, on_both_chips_with};

const LEADING: &str = "resetting the chip, as the master";
const RECOVERED: &str = "firmware is running again";

/// Injects the fault, and returns the device once it has reported its failure.
fn fail(bench: &mut Bench, fault: Fault) -> (Device, Failure) {
    let mut device = bench.open(0);
    bench.cards[0].inject(fault);
    match bench.next_event(&mut device) {
        Event::Failed(failure) => (device, failure),
        other => panic!("{other:?}"),
    }
}

/// Closes the device, opens it again at once, and returns the first one's command log.
fn reopen(bench: &mut Bench, device: Device) -> String {
    let log = device.command_log().clone();
    device.close().unwrap();
    bench.open(0).close().unwrap();
    log.to_string()
}

#[test]
fn a_roce_command_may_take_as_long_as_firmware_says() {
    for (option, limit) in [("timeout=0", 40), ("timeout=15", 15), ("timeout=90", 90)] {
        on_both_chips_with(option, |bench| {
            let mut host = Host::new(bench.open(0), "192.0.2.1");
            for (seconds, is_in_time) in [(limit - 1, true), (limit + 1, false)] {
                let end = Endpoint::new(&mut host, ALL_ACCESS, 4, 16);
                let delay = Duration::from_secs(seconds);
                bench.cards[0].inject(Fault::LateAnswer("DESTROY_QP".into(), delay));
                host.device.destroy_qp(end.qpn).unwrap();
                assert_eq!(host.device.failure().is_none(), is_in_time, "{seconds} s");
            }
        });
    }
}

#[test]
fn the_heartbeat_ends_the_wait_for_a_firmware_that_has_died() {
    on_both_chips(|bench| {
        let mut device = bench.open(0);
        bench.cards[0].inject(Fault::FirmwareHang);
        let start = bench.now();
        let error = device.counters().unwrap_err();
        let Error::Failed { failure, .. } = error else {
            panic!("{error}")
        };
        assert_eq!(failure, Failure::NoHeartbeat);
        assert!(bench.now() - start < Duration::from_secs(5));
    });
}

#[test]
fn the_master_resets_a_chip_whose_firmware_died_in_silence() {
    for (option, leads) in [
        ("recovery=driver", true),
        ("recovery=coprocessor", true),
        ("recovery=peer", false),
    ] {
        on_both_chips_with(option, |bench| {
            for fault in [Fault::FirmwareHang, Fault::Crash] {
                let (device, _) = fail(bench, fault);
                let log = reopen(bench, device);
                assert!(log.contains(RECOVERED), "{option}: {log}");
                assert_eq!(log.contains(LEADING), leads, "{option}: {log}");
            }
        });
    }
}

#[test]
fn the_other_port_need_not_wait_for_the_master_to_be_closed() {
    on_both_chips_with("recovery=driver", |bench| {
        let (mut device, _) = fail(bench, Fault::Crash);
        bench.until(|| {
            assert_eq!(device.poll_event(), None);
            let log = device.command_log().to_string();
            log.contains(RECOVERED).then_some(())
        });
    });
}

#[test]
fn the_master_leaves_a_firmware_alone_that_resets_itself_or_beats_again() {
    on_both_chips_with("recovery=driver", |bench| {
        for fault in [Fault::FatalError, Fault::FirmwareReset] {
            let (device, _) = fail(bench, fault);
            let log = reopen(bench, device);
            assert!(log.contains(RECOVERED) && !log.contains(LEADING), "{log}");
        }
        let (device, _) = fail(bench, Fault::FirmwareHang);
        bench.cards[0].inject(Fault::FirmwareResume);
        let log = reopen(bench, device);
        assert!(!log.contains(LEADING), "{log}");
    });
}

#[test]
fn all_ones_during_a_reset_are_not_taken_for_a_removal() {
    on_both_chips_with("recovery=driver", |bench| {
        // A command meets them before the announcement has been read.
        let mut device = bench.open(0);
        bench.cards[0].inject(Fault::FatalError);
        assert!(device.counters().is_err());
        assert_eq!(device.failure(), Some(Failure::Unreachable));
        let log = reopen(bench, device);
        assert!(
            log.contains(RECOVERED) && !log.contains("PCI reset"),
            "{log}"
        );

        // So does an open.
        bench.cards[0].inject(Fault::FatalError);
        bench.run_for(Duration::from_millis(20));
        let config = Config::default();
        let log = config.command_log.clone();
        bench.open_with(0, config);
        assert!(!log.to_string().contains("PCI reset"), "{log}");
    });
}

#[test]
fn an_error_of_the_engine_is_counted_and_the_device_goes_on() {
    on_both_chips(|bench| {
        let mut device = bench.open(0);
        bench.cards[0].inject(Fault::Rdma(RdmaFault::FunctionError(func_error::TX_WQE)));
        bench.run_for(Duration::from_millis(20));
        assert_eq!(device.poll_event(), None);
        assert!(device.counters().unwrap().contains(&("engine_errors", 1)));
    });
}
