//! Who resets the chip when firmware dies, and what the host sees meanwhile.

use bnxt_hsi::hwrm::*;
use bnxt_hsi::regs::firmware_status::HEALTHY;
use bnxt_hsi::regs::{self, GrcWindow, Location};
use bnxt_sim::{Fault, ViolationKind};
use zerocopy::IntoBytes;

use crate::bench::Bench;

/// A card that is up, whether it is the master, and what it says of recovery.
fn started(recovery: &str) -> (Bench, bool, ErrorRecoveryQcfgResponse) {
    let mut bench = Bench::new(recovery);
    let event: AsyncEvent = bench.bring_up().nq.entry(0).unwrap();
    let is_master = event.event_data1.get() & AsyncEvent::RECOVERY_MASTER_FUNC != 0;
    let plan = bench.call(ErrorRecoveryQcfgRequest::default());
    (bench, is_master, plan)
}

fn write_reset_registers(bench: &mut Bench, plan: &ErrorRecoveryQcfgResponse, first: usize) {
    for index in first..plan.reg_array_cnt.into() {
        let value = plan.reset_reg_val[index].get();
        match Location::decode(plan.reset_reg[index].get()) {
            Location::Config(offset) => bench
                .function
                .write_config(offset as u16, &value.to_le_bytes())
                .unwrap(),
            Location::Grc(address) => {
                let window = GrcWindow::RESET;
                bench
                    .registers
                    .write32(window.selector, GrcWindow::page_of(address));
                bench.registers.write32(window.offset_of(address), value);
            }
            Location::ControlBar(offset) => bench.registers.write32(offset as usize, value),
            other => panic!("a reset register at {other:?}"),
        }
    }
}

fn reads_as_ones(bench: &Bench) -> bool {
    let mut vendor = [0; 2];
    bench.function.read_config(0, &mut vendor).unwrap();
    (vendor, bench.registers.read32(regs::FALLBACK_STATUS)) == ([0xff; 2], u32::MAX)
}

/// From the start of a reset: the chip is off the bus, then boots, and then works.
#[track_caller]
fn assert_resets(bench: &mut Bench, plan: &ErrorRecoveryQcfgResponse) {
    bench.pass(100);
    assert!(reads_as_ones(bench) && bench.function.reset().is_err());
    bench.pass(300);
    assert!(bench.read_grc(plan.fw_health_status_reg) < HEALTHY);
    bench.pass(300);
    assert_eq!(bench.read_grc(plan.fw_health_status_reg), HEALTHY);
    assert_eq!(
        bench.try_call(Bench::greeting()),
        None,
        "it is still a bus master"
    );
    bench.function.set_bus_master(true).unwrap();
    bench.bring_up();
    bench.assert_clean();
}

#[test]
fn only_the_masters_writes_revive_firmware_that_died_silently() {
    for fault in [Fault::FirmwareHang, Fault::Crash] {
        let (mut bench, is_master, plan) = started("recovery=driver");
        assert!(is_master);
        bench.card.inject(fault);
        bench.pass(5000);
        bench.function.reset().unwrap();
        assert_eq!(bench.try_call(Bench::greeting()), None);
        write_reset_registers(&mut bench, &plan, 0);
        assert_resets(&mut bench, &plan);
    }
}

#[test]
fn the_coprocessor_resets_the_chip_when_asked() {
    let (mut bench, is_master, plan) = started("recovery=coprocessor");
    assert!(is_master && plan.flags == ErrorRecoveryQcfgResponse::FLAGS_CO_CPU);
    bench.card.inject(Fault::Crash);
    bench.settle();
    let request = FwResetRequest {
        header: RequestHeader {
            req_type: FwResetRequest::CODE.into(),
            target_id: COPROCESSOR_ID.into(),
            ..Default::default()
        },
        embedded_proc_type: FwResetRequest::EMBEDDED_PROC_TYPE_CHIP,
        ..Default::default()
    };
    let offsets = (regs::COPROCESSOR_WINDOW..).step_by(4);
    for (offset, word) in offsets.zip(request.as_bytes().as_chunks().0) {
        bench.registers.write32(offset, u32::from_le_bytes(*word));
    }
    bench.registers.write32(regs::COPROCESSOR_TRIGGER, 1);
    assert_resets(&mut bench, &plan);
}

#[test]
fn another_function_leads_where_this_one_is_not_the_master() {
    for options in ["recovery=peer", "recovery=driver,function=vf"] {
        let (mut bench, is_master, plan) = started(options);
        assert!(!is_master);
        bench.card.inject(Fault::FirmwareHang);
        bench.pass(1000);
        assert_resets(&mut bench, &plan);
    }
}

#[test]
fn firmware_that_announces_a_reset_does_it_itself() {
    for (fault, grace) in [(Fault::FatalError, 0), (Fault::FirmwareReset, 2000)] {
        let (mut bench, _, plan) = started("recovery=driver");
        bench.card.inject(fault);
        bench.pass(grace);
        assert_resets(&mut bench, &plan);
    }
}

#[test]
fn a_chip_reset_that_is_uncalled_for_or_incomplete_is_a_violation() {
    for (options, fault, first, kind) in [
        ("recovery=driver", None, 0, ViolationKind::Privilege),
        (
            "recovery=peer",
            Some(Fault::Crash),
            0,
            ViolationKind::Privilege,
        ),
        (
            "recovery=driver",
            Some(Fault::Crash),
            2,
            ViolationKind::Order,
        ),
    ] {
        let (mut bench, _, plan) = started(options);
        fault.into_iter().for_each(|fault| bench.card.inject(fault));
        bench.settle();
        write_reset_registers(&mut bench, &plan, first);
        bench.assert_violation(kind, "chip");
        assert!(!reads_as_ones(&bench));
    }
}
