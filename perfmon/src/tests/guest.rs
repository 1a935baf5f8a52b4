//! Tests that write real registers, for the lab's guest with two packages of one CPU each.

use std::io;
use std::sync::{Arc, Mutex};

use nix::sched::sched_getcpu;
use x86::msr::IA32_TSC_AUX;

use super::stand_in::{SMALL, StandIn};
use super::{figures, patient, root};
use crate::DomainError::{CpuOffline, SelectionChanged};
use crate::Monitor;
use crate::machine::{CpuidLeaf, Machine, Registers, ThisMachine, text};

/// The guest, but for a CPUID that promises RDT.
struct Guest {
    promises: Arc<StandIn>,
    /// For each use of a device: its CPU, and the CPU that the thread was on.
    uses: Mutex<Vec<(usize, usize)>>,
}

impl Machine for Guest {
    fn cpuid(&self, leaf: u32, subleaf: u32) -> CpuidLeaf {
        self.promises.cpuid(leaf, subleaf)
    }

    fn registers(&self, cpu: usize) -> io::Result<Box<dyn Registers + '_>> {
        self.uses.lock().unwrap().push((cpu, sched_getcpu()?));
        ThisMachine.registers(cpu)
    }
}

/// Keeps `cargo test -- --ignored` away from the registers of a real machine.
fn guest() -> Arc<Guest> {
    assert!(
        text("/proc/cmdline".as_ref()).contains("lab_init="),
        "this is not the lab's guest"
    );
    Arc::new(Guest {
        promises: StandIn::new(SMALL),
        uses: Mutex::default(),
    })
}

#[test]
#[ignore = "run by tools/lab/run cache"]
fn the_msr_device_reads_and_writes_each_cpus_own_registers() {
    let guest = guest();
    let [first, second] = [0, 1].map(|cpu| guest.registers(cpu).unwrap());
    // Linux keeps the CPU's number there.
    let numbers = || [&first, &second].map(|cpu| cpu.read(IA32_TSC_AUX).unwrap());
    assert_eq!(numbers(), [0, 1]);
    second.write(IA32_TSC_AUX, 0x1234_5001).unwrap();
    let written = numbers();
    second.write(IA32_TSC_AUX, 1).unwrap();
    assert_eq!(written, [0, 0x1234_5001]);
}

#[test]
#[ignore = "run by tools/lab/run cache"]
fn each_helper_runs_on_its_own_package_and_believes_no_zero() {
    let guest = guest();
    let package = |cpu| {
        text(format!("/sys/devices/system/cpu/cpu{cpu}/topology/physical_package_id").as_ref())
    };
    assert_eq!([0, 1].map(package), ["0", "1"]);
    let group = Monitor::open_on(guest.clone(), &patient())
        .unwrap()
        .watch(&root())
        .unwrap();
    guest.uses.lock().unwrap().clear();
    for _ in 0..20 {
        // The emulator reads every such register as 0, the selection too.
        assert_eq!(figures(&group.occupancy()), [Err(SelectionChanged); 2]);
    }
    let mut uses = guest.uses.lock().unwrap().clone();
    uses.sort_unstable();
    assert_eq!(uses, [[(0, 0); 20], [(1, 1); 20]].concat());
}

#[test]
#[ignore = "run by tools/lab/run cache"]
fn a_package_that_goes_offline_is_named_and_comes_back() {
    let group = Monitor::open_on(guest(), &patient())
        .unwrap()
        .watch(&root())
        .unwrap();
    for (online, error) in [("0", CpuOffline), ("1", SelectionChanged)] {
        std::fs::write("/sys/devices/system/cpu/cpu1/online", online).unwrap();
        assert_eq!(
            figures(&group.occupancy()),
            [Err(SelectionChanged), Err(error)]
        );
    }
}
