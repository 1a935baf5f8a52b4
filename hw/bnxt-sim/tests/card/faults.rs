//! Injected faults, as the host sees them.

use std::time::Duration;

use bnxt_hsi::doorbell::{Doorbell, Kind};
use bnxt_hsi::hwrm::*;
use bnxt_hsi::regs::firmware_status::HEALTHY;
use bnxt_sim::{Fault, ViolationKind, Which};

use crate::bench::{Bench, on_both_chips};

#[test]
fn the_chosen_command_or_mapping_fails_once() {
    let bench = Bench::new("");
    bench.card.inject(Fault::FailCommand(Which::Nth(1)));
    bench.card.inject(Fault::FailCommand("FUNC_RESET".into()));
    let statuses = [(); 3].map(|()| bench.try_call(Bench::greeting()).unwrap());
    assert_eq!(statuses, [status::SUCCESS, status::FAIL, status::SUCCESS]);
    assert_eq!(
        bench.try_call(FuncResetRequest::default()),
        Some(status::FAIL)
    );

    bench.card.inject(Fault::MapFailure(1));
    let mapped = [(); 3].map(|()| bench.function.dma().alloc(4 << 20, "test").is_ok());
    assert_eq!(mapped, [true, false, true]);
    bench.assert_clean();
}

#[test]
fn a_late_answer_comes_on_time() {
    on_both_chips(|mut bench| {
        bench
            .card
            .inject(Fault::LateAnswer(Which::Nth(0), Duration::from_millis(100)));
        assert_eq!(bench.try_call(Bench::greeting()), None);
        bench.pass(90);
        assert_eq!(bench.status(), None);
        bench.pass(10);
        assert_eq!(bench.status(), Some(status::SUCCESS));
    });
}

#[test]
fn a_hang_stops_the_heartbeat_until_a_reset() {
    on_both_chips(|mut bench| {
        bench.register();
        let heartbeat = bench
            .call(ErrorRecoveryQcfgRequest::default())
            .fw_heartbeat_reg;
        let beats = |bench: &mut Bench| {
            let before = bench.read_grc(heartbeat);
            bench.pass(100);
            bench.read_grc(heartbeat) != before
        };
        assert!(beats(&mut bench));
        bench.card.inject(Fault::FirmwareHang);
        assert_eq!(bench.try_call(Bench::greeting()), None);
        assert!(!beats(&mut bench));
        bench.function.reset().unwrap();
        assert!(beats(&mut bench));
        assert_eq!(bench.status(), None, "a reset discards the request");
        bench.call(Bench::greeting());
        bench.assert_clean();
    });
}

#[test]
fn a_fatal_error_is_announced_and_lasts() {
    on_both_chips(|mut bench| {
        let rings = bench.bring_up();
        let health = bench.call(ErrorRecoveryQcfgRequest::default());
        bench.card.inject(Fault::FatalError);
        bench.pass(5000);
        assert_eq!(
            rings.events(),
            [(AsyncEvent::RESET_NOTIFY, AsyncEvent::RESET_REASON_FATAL)]
        );
        assert!(bench.read_grc(health.fw_health_status_reg) > HEALTHY);
        assert_eq!(bench.try_call(Bench::greeting()), None);
        bench.function.reset().unwrap();
        bench.bring_up();
        bench.assert_clean();
    });
}

#[test]
fn a_firmware_reset_ends_by_itself() {
    on_both_chips(|mut bench| {
        let rings = bench.bring_up();
        let health = bench.call(ErrorRecoveryQcfgRequest::default());
        bench.card.inject(Fault::FirmwareReset);
        bench.call(FuncDrvUnrgtrRequest::default());
        assert_eq!(
            rings.events(),
            [(
                AsyncEvent::RESET_NOTIFY,
                AsyncEvent::RESET_REASON_MANAGEMENT
            )]
        );
        bench.pass(100);
        assert!(bench.read_grc(health.fw_health_status_reg) < HEALTHY);
        bench.pass(300);
        assert_eq!(bench.read_grc(health.fw_health_status_reg), HEALTHY);
        assert_eq!(bench.read_grc(health.fw_reset_cnt_reg), 1);
        bench.bring_up();
        bench.assert_clean();
    });
}

#[test]
fn a_removed_card_reads_as_ones_for_good() {
    on_both_chips(|mut bench| {
        bench.card.inject(Fault::Removal);
        let mut vendor = [0; 2];
        bench.function.read_config(0, &mut vendor).unwrap();
        assert_eq!((vendor, bench.registers.read32(0)), ([0xff; 2], u32::MAX));
        assert!(bench.function.reset().is_err());
        assert_eq!(bench.try_call(Bench::greeting()), None);
        bench.assert_clean();
    });
}

#[test]
fn a_flap_raises_two_events() {
    on_both_chips(|mut bench| {
        let rings = bench.bring_up();
        bench
            .card
            .inject(Fault::LinkFlap(Duration::from_millis(50)));
        assert_eq!(
            bench.call(PortPhyQcfgRequest::default()).link,
            PortPhyQcfgResponse::LINK_NO_LINK
        );
        bench.pass(100);
        let change = AsyncEvent::LINK_STATUS_CHANGE;
        assert_eq!(rings.events(), [(change, 0), (change, AsyncEvent::LINK_UP)]);
    });
}

#[test]
fn the_doorbell_fifo_shows_its_room_and_overflows() {
    let mut bench = Bench::new("chip=p7");
    let rings = bench.bring_up();
    let fifo = bench.call(FuncDbrPacingQcfgRequest::default());
    let depth = fifo.dbr_stat_db_max_fifo_depth.get();
    let room = |bench: &Bench| {
        let bits = bench.read_grc(fifo.dbr_stat_db_fifo_reg);
        (bits & fifo.dbr_stat_db_fifo_reg_fifo_room_mask.get())
            >> fifo.dbr_stat_db_fifo_reg_fifo_room_shift
    };
    let duration = Duration::from_millis(50);
    bench.card.inject(Fault::DoorbellFifoFill {
        entries: depth - 2,
        duration,
    });
    for expected in [2, 1, 0] {
        assert_eq!(room(&bench), expected);
        bench.ring(bench.doorbell(Kind::Srq, &rings.rx, 0));
        bench.settle();
    }
    bench.pass(50);
    assert_eq!(room(&bench), depth);
    bench.assert_violation(ViolationKind::Doorbell, "1 doorbells");
    assert_eq!(
        rings.events(),
        [(
            AsyncEvent::ERROR_REPORT,
            AsyncEvent::ERROR_TYPE_DOORBELL_DROP | 1 << AsyncEvent::DOORBELL_DROP_EPOCH_SHIFT
        )]
    );
}

#[test]
fn lost_doorbells_are_reported_with_an_epoch_that_the_driver_hands_back() {
    on_both_chips(|mut bench| {
        let rings = bench.bring_up();
        bench.card.inject(Fault::DropDoorbells(2));
        // There is no such QP, so either would be a violation if it arrived.
        (0..2).for_each(|_| bench.ring(Doorbell::roce(Kind::Sq, 9)));
        bench.settle();
        let [(AsyncEvent::ERROR_REPORT, data)] = rings.events()[..] else {
            panic!("not one report: {:?}", rings.events());
        };
        let completion = |epoch: u32| FuncDbrRecoveryCompletedRequest {
            epoch: epoch.into(),
            ..Default::default()
        };
        let epoch = data >> AsyncEvent::DOORBELL_DROP_EPOCH_SHIFT;
        bench.call(completion(epoch));
        assert_eq!(bench.card.counters().doorbells_dropped, 2);
        bench.refused(completion(epoch + 1), ViolationKind::Command, "epoch");
    });
}
