//! The MSR source: counters, RMIDs and tags.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use x86::msr::{IA32_PQR_ASSOC, IA32_QM_EVTSEL};

use super::stand_in::{L3_BYTES, Model, SMALL, StandIn};
use super::{failure, figures, patient, root};
use crate::DomainError::{
    self, CpuOffline, Denied, Discontinuous, NoRmid, SelectionChanged, Unavailable,
};
use crate::machine::Machine;
use crate::msr::RMID_SNC_CONFIG;
use crate::source::Count;
use crate::source::Event::{LocalTraffic, Occupancy, TotalTraffic};
use crate::{Counters, Options, Source, Target, Traffic};

const CLOSID: u64 = 3 << 32;
/// In units, just over an even share of the cache.
const DIRTY: u64 = L3_BYTES / 8 / 1000 + 1;

fn cpus(cpus: &[usize]) -> Target {
    Target::Cpus(cpus.to_vec())
}

#[test]
fn tags_keep_the_closid_and_are_restored() {
    let machine = StandIn::new(SMALL);
    machine
        .state()
        .registers
        .insert((1, IA32_PQR_ASSOC), CLOSID | 6);
    let monitor = machine.open(&patient()).unwrap();
    let first = monitor.watch(&cpus(&[1, 5, 1])).unwrap();
    let second = machine
        .open(&patient())
        .unwrap()
        .watch(&cpus(&[2]))
        .unwrap();
    assert_eq!(
        [1, 5, 2].map(|cpu| machine.association(cpu)),
        [CLOSID | 1, 1, 2]
    );
    assert!(failure(monitor.watch(&cpus(&[3, 5]))).contains("CPU 5 is already"));

    machine
        .state()
        .registers
        .insert((2, IA32_PQR_ASSOC), CLOSID | 2);
    drop((first, second));
    assert_eq!(
        [1, 5, 2, 3].map(|cpu| machine.association(cpu)),
        [CLOSID | 6, 0, CLOSID, 0]
    );
}

#[test]
fn tags_that_a_killed_monitor_left_are_restored() {
    let machine = StandIn::new(SMALL);
    machine
        .state()
        .registers
        .insert((7, IA32_PQR_ASSOC), CLOSID | 1);
    machine.write("/run/bnxt-pmd-rmid/cpu-7", "0");
    let _group = machine
        .open(&patient())
        .unwrap()
        .watch(&cpus(&[1]))
        .unwrap();
    assert_eq!(machine.association(7), CLOSID);
}

#[test]
fn an_rmid_is_not_reused_while_dirty_in_any_domain() {
    let machine = StandIn::new(Model {
        l3: [0, 1000, 2, 7],
        ..SMALL
    });
    let monitor = machine.open(&patient()).unwrap();
    let first = monitor.watch(&cpus(&[0])).unwrap();
    let _second = monitor.watch(&cpus(&[1])).unwrap();
    assert!(failure(monitor.watch(&cpus(&[2]))).contains("all 3 RMIDs are in use"));

    machine.set(1, 1, Occupancy, 3 * DIRTY);
    drop(first);
    assert!(failure(monitor.watch(&cpus(&[2]))).contains("still tags"));
    machine.set(1, 1, Occupancy, 1);
    let _third = monitor.watch(&cpus(&[2])).unwrap();
    assert_eq!(machine.association(2), 1);
}

#[test]
fn rmids_above_ten_bits_are_selected_whole() {
    let machine = StandIn::new(Model {
        caches: 1,
        l3: [0, 1000, 4095, 7],
        ..SMALL
    });
    (1..=1024).for_each(|rmid| machine.set(0, rmid, Occupancy, DIRTY));
    let monitor = machine.open(&patient()).unwrap();
    machine.pin(0);
    let group = monitor.watch(&cpus(&[3])).unwrap();
    machine.set(0, 1025, Occupancy, 2);
    assert_eq!(
        (machine.association(3), group.occupancy().total()),
        (1025, Some(2000))
    );
}

#[test]
fn a_domain_that_could_not_vouch_for_the_rmid_has_none() {
    let machine = StandIn::new(SMALL);
    let monitor = machine.open(&patient()).unwrap();
    machine.state().offline.extend(4..8);
    let group = monitor.watch(&cpus(&[1])).unwrap();
    assert!(failure(monitor.watch(&cpus(&[5]))).contains("L3 domain 1"));
    machine.state().offline.clear();
    assert_eq!(figures(&group.occupancy()), [Ok(0), Err(NoRmid)]);
}

#[test]
fn flags_are_errors_and_sums_say_that_they_are_partial() {
    let machine = StandIn::new(Model { caches: 4, ..SMALL });
    for (cache, value) in [7, 1 << 63 | 7, 1 << 62 | 7, 3 << 62]
        .into_iter()
        .enumerate()
    {
        machine.set(cache, 0, Occupancy, value);
    }
    let group = machine.open(&patient()).unwrap().watch(&root()).unwrap();
    let reading = group.occupancy();
    assert_eq!(
        figures(&reading),
        [
            Ok(7000),
            Err(DomainError::Error),
            Err(Unavailable),
            Err(DomainError::Error)
        ]
    );
    assert_eq!(
        (reading.total(), reading.is_complete()),
        (Some(7000), false)
    );

    machine.state().open_error = Some(Errno::EPERM);
    let reading = group.occupancy();
    assert_eq!(
        (figures(&reading), reading.total()),
        (vec![Err(Denied); 4], None)
    );
}

#[test]
fn a_changed_selection_is_tried_again_and_never_believed() {
    let machine = StandIn::new(SMALL);
    let once = AtomicBool::new(true);
    machine.set(0, 0, Occupancy, 1);
    machine.after_read(move |machine, cpu| {
        if cpu == 4 || once.swap(false, Ordering::Relaxed) {
            machine.state().registers.insert((cpu, IA32_QM_EVTSEL), 2);
            machine.set(0, 0, Occupancy, 2);
        }
    });
    let reading = machine
        .open(&patient())
        .unwrap()
        .watch(&root())
        .unwrap()
        .occupancy();
    assert_eq!(figures(&reading), [Ok(2000), Err(SelectionChanged)]);
}

#[test]
fn a_helper_outlives_its_cpus() {
    let machine = StandIn::new(SMALL);
    let group = machine.open(&patient()).unwrap().watch(&root()).unwrap();
    machine.state().offline.extend([0, 4, 5, 6, 7]);
    assert_eq!(figures(&group.occupancy()), [Ok(0), Err(CpuOffline)]);
    machine.state().offline.remove(&6);
    assert!(group.occupancy().is_complete());
}

#[test]
fn what_keeps_us_from_the_registers_is_named() {
    for (path, content, reason) in [
        (
            "/sys/kernel/security/lockdown",
            "none [integrity] confidentiality",
            "lockdown",
        ),
        (
            "/sys/module/msr/parameters/allow_writes",
            "off",
            "allow_writes",
        ),
    ] {
        let machine = StandIn::new(SMALL);
        machine.write(path, content);
        assert!(failure(machine.open(&patient())).contains(reason));
    }
    let machine = StandIn::new(SMALL);
    machine.write(
        "/sys/kernel/security/lockdown",
        "[none] integrity confidentiality",
    );
    for (errno, remedy) in [
        (Errno::ENOENT, "modprobe msr"),
        (Errno::EPERM, "CAP_SYS_RAWIO"),
    ] {
        machine.state().open_error = Some(errno);
        assert!(failure(machine.open(&patient())).contains(remedy));
    }
}

#[test]
fn what_the_registers_cannot_do_is_refused() {
    let machine = StandIn::new(SMALL);
    let monitor = machine.open(&patient()).unwrap();
    for target in [
        Target::Process(1),
        Target::Thread(1),
        Target::Group("web".into()),
    ] {
        assert!(failure(monitor.watch(&target)).contains("use the resctrl source"));
    }
    assert!(failure(monitor.watch(&cpus(&[8]))).contains("CPU 8 is offline"));
    assert!(failure(monitor.watch(&cpus(&[]))).contains("empty"));

    machine.write("/proc/mounts", "resctrl /sys/fs/resctrl resctrl rw 0 0");
    let monitor = machine
        .open(&Options {
            source: Some(Source::Msr),
            ..patient()
        })
        .unwrap();
    assert!(monitor.warnings()[0].contains("resctrl is mounted"));
    assert!(failure(monitor.watch(&cpus(&[1]))).contains("while resctrl is mounted"));
    assert!(machine.state().registers.is_empty());
}

#[test]
fn sub_numa_nodes_share_the_rmids_and_the_unit() {
    let machine = StandIn::new(Model { caches: 1, ..SMALL });
    (0..8).for_each(|cpu| {
        machine.write(
            &format!("/sys/devices/system/cpu/cpu{cpu}/node{}", cpu / 4),
            "",
        )
    });
    machine.set(0, 0, Occupancy, 10);
    machine.set(0, 4, Occupancy, 4);
    let total = || {
        Ok(machine
            .open(&patient())?
            .watch(&root())?
            .occupancy()
            .total())
    };
    assert_eq!(
        total().unwrap(),
        Some(10_000),
        "a CPU without the mode register"
    );
    machine.state().registers.insert((0, RMID_SNC_CONFIG), 1);
    assert!(failure(total()).contains("sub-NUMA"));
    machine.state().registers.insert((0, RMID_SNC_CONFIG), 0);
    assert_eq!(total().unwrap(), Some(14 * 500));

    let monitor = machine.open(&patient()).unwrap();
    let _groups = [1, 2, 3].map(|cpu| monitor.watch(&cpus(&[cpu])).unwrap());
    assert!(failure(monitor.watch(&cpus(&[4]))).contains("all 4 RMIDs"));
}

#[test]
fn each_kind_of_traffic_has_its_own_counter() {
    let machine = StandIn::new(SMALL);
    machine.set(0, 0, TotalTraffic, 5);
    machine.set(0, 0, LocalTraffic, 3);
    let group = machine.open(&patient()).unwrap().watch(&root()).unwrap();
    let units = |traffic| {
        group
            .counters(traffic)
            .unwrap()
            .0
            .remove(0)
            .1
            .unwrap()
            .units
    };
    assert_eq!([Traffic::Total, Traffic::Local].map(units), [[5], [3]]);
}

#[test]
fn rates_survive_one_wrap_and_distrust_a_long_gap() {
    let start = Instant::now();
    let rate = |width, before: &[u64], after: &[u64], ms| {
        let look = |units: &[u64], taken| {
            Counters(vec![(
                0,
                Ok(Count {
                    units: units.to_vec(),
                    bytes_per_unit: 64,
                    width,
                    taken,
                }),
            )])
        };
        look(after, start + Duration::from_millis(ms))
            .rate_since(&look(before, start))
            .domains[0]
            .1
    };
    assert_eq!(rate(Some(24), &[(1 << 24) - 3], &[7], 500), Ok(10 * 64 * 2));
    assert_eq!(rate(Some(44), &[(1 << 44) - 1, 5], &[0, 9], 5000), Ok(64));
    assert_eq!(rate(Some(24), &[0], &[7], 5000), Err(Discontinuous));
    assert_eq!(rate(None, &[8], &[7], 1000), Err(Discontinuous));
    assert_eq!(rate(None, &[7], &[8], 0), Err(Discontinuous));
}

#[test]
fn falling_back_to_the_registers_warns_of_the_taint_before_any_is_touched() {
    let machine = StandIn::new(SMALL);
    let open = |source| {
        machine
            .open(&Options {
                source,
                ..patient()
            })
            .unwrap()
    };
    let fallback = open(None);
    assert_eq!(fallback.source(), Source::Msr);
    assert!(matches!(fallback.warnings(), [warning] if warning.contains("taints the kernel")));
    assert!(machine.state().registers.is_empty());
    assert!(open(Some(Source::Msr)).warnings().is_empty());
}
