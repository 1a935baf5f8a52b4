//! The way of PCIe atomics from the card, through a switch, to the root port.

use std::fs;

use bnxt_vfio::host::Verdict;

use crate::machine::*;

const ROOT: &str = "0000:30:00.0";
const UPSTREAM: &str = "0000:31:00.0";
const DOWNSTREAM: &str = "0000:32:00.0";
const COMPLETES: u16 = 0x180;
const ROUTES: u16 = 0x40;

fn behind_a_switch() -> Machine {
    let machine = Machine::new();
    let mut folder = machine.path("sys/devices/pci0000:30");
    for address in [ROOT, UPSTREAM, DOWNSTREAM, CARD] {
        let listed = format!("sys/bus/pci/devices/{address}");
        fs::create_dir_all(machine.path(&listed)).unwrap();
        fs::create_dir_all(&folder).unwrap();
        folder.push(address);
        fs::rename(machine.path(&listed), &folder).unwrap();
        machine.link(&listed, &folder);
    }
    machine.set_express(ROOT, 4, COMPLETES, 0);
    machine.set_express(UPSTREAM, 5, ROUTES, 0);
    machine.set_express(DOWNSTREAM, 6, ROUTES, 0);
    machine.set_express(CARD, 0, 0, 0);
    machine
}

fn is_routed(machine: &Machine) -> bool {
    matches!(machine.verdicts("atomics")[..], [Verdict::Good(_)])
}

#[test]
fn the_root_port_and_every_bridge_must_allow_them() {
    assert!(is_routed(&behind_a_switch()));
    for (bridge, port_type, capabilities, control, fault) in [
        (ROOT, 4, 0x80, 0, "does not carry out"),
        (UPSTREAM, 5, 0, 0, "does not route"),
        (UPSTREAM, 5, ROUTES, 0x80, "blocks"),
        (DOWNSTREAM, 6, 0, 0, "does not route"),
    ] {
        let machine = behind_a_switch();
        machine.set_express(bridge, port_type, capabilities, control);
        assert_says(&machine.warning("atomics"), &[&format!("{bridge} {fault}")]);
    }
}

#[test]
fn without_a_root_port_the_hypervisors_setting_decides() {
    let machine = Machine::new();
    assert!(is_routed(&machine));
    machine.set_express(CARD, 0, 0, 0);
    assert_says(&machine.warning("atomics"), &["no PCIe root port"]);
}

#[test]
fn a_vf_inherits_its_pfs_setting() {
    const PF: &str = "0000:3a:00.0";
    let machine = behind_a_switch();
    machine.write(&format!("sys/bus/pci/devices/{CARD}/device"), "0x1806\n");
    machine.link(
        &format!("sys/bus/pci/devices/{CARD}/physfn"),
        format!("../{PF}"),
    );
    machine.add_function(PF, "14e4:1750", Some("bnxt_en"), None);
    assert!(is_routed(&machine));
    machine.set_express(PF, 0, 0, 0);
    assert_says(
        &machine.warning("atomics"),
        &["physical function has PCIe atomics off"],
    );
}

#[test]
fn a_user_learns_from_bind_what_only_root_can_read() {
    for has_been_bound in [false, true] {
        let machine = behind_a_switch();
        if has_been_bound {
            machine.host.bind(&machine.card(), false).unwrap();
        }
        let config = machine.path(&format!("sys/bus/pci/devices/{CARD}/config"));
        fs::write(config, [0; 64]).unwrap();
        if has_been_bound {
            assert!(is_routed(&machine));
        } else {
            assert_says(
                &machine.warning("atomics"),
                &["only root", "sudo pmd-ctl bind"],
            );
        }
    }
}
