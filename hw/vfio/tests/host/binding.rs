//! No kernel answers the writes here, so a binding never takes; the lab covers those that do.

use crate::machine::*;

const OVERRIDE: &str = "sys/bus/pci/devices/0000:3b:00.0/driver_override";
const IPV6_TAIL: &str = "40 00000000000000000000000000000000 00 \
                         00000000000000000000000000000000 00000100 00000001 00000000 00000001";

fn on_kernel_driver() -> Machine {
    let machine = Machine::new();
    machine.give_to_kernel();
    machine
}

fn add_route(machine: &Machine, interface: &str) {
    let table = format!("Iface\tDestination\tGateway\n{interface}\t000200C0\t00000000\n");
    machine.write("proc/net/route", &table);
}

#[track_caller]
fn assert_refused(machine: &Machine, why: &str) {
    let problem = machine.host.bind(&machine.card(), false).unwrap_err();
    assert_says(&problem, &[why, "--force"]);
    assert_eq!(machine.read(OVERRIDE), None, "nothing may change");
}

#[track_caller]
fn assert_attempted(machine: &Machine, force: bool) {
    let problem = machine.host.bind(&machine.card(), force).unwrap_err();
    assert_says(&problem, &["to vfio-pci: the driver did not accept it"]);
    assert_eq!(
        machine.read("sys/bus/pci/drivers/bnxt_en/unbind").unwrap(),
        CARD
    );
    assert_eq!(machine.read("sys/bus/pci/drivers_probe").unwrap(), CARD);
    assert_eq!(machine.read(OVERRIDE).unwrap(), "\n", "a failure is undone");
}

#[test]
fn an_interface_with_a_route_is_refused_unless_forced() {
    let machine = on_kernel_driver();
    add_route(&machine, "eth2");
    assert_refused(&machine, "eth2, which is up and has a route");
    assert_attempted(&machine, true);
}

#[test]
fn an_ipv6_route_counts_too() {
    let machine = on_kernel_driver();
    machine.write(
        "proc/net/ipv6_route",
        &format!("20010db8{:024} {IPV6_TAIL} eth2\n", 0),
    );
    assert_refused(&machine, "has a route");
}

#[test]
fn automatic_routes_and_those_of_others_do_not_count() {
    let machine = on_kernel_driver();
    add_route(&machine, "eth20");
    let routes = format!(
        "fe80{0:028} {IPV6_TAIL} eth2\nff00{0:028} {IPV6_TAIL} eth2\n",
        0
    );
    machine.write("proc/net/ipv6_route", &routes);
    assert_attempted(&machine, false);
}

#[test]
fn a_route_on_a_vlan_over_a_bond_counts() {
    let machine = on_kernel_driver();
    machine.write("sys/class/net/eth2/upper_bond0", "");
    machine.write("sys/class/net/bond0/upper_bond0.7", "");
    add_route(&machine, "bond0.7");
    assert_refused(&machine, "carries the routes of bond0.7");
}

#[test]
fn an_interface_in_another_namespace_is_refused() {
    let machine = on_kernel_driver();
    machine.remove(&format!("sys/bus/pci/devices/{CARD}/net/eth2"));
    assert_refused(&machine, "another network namespace");
}

#[test]
fn a_module_that_cannot_load_leaves_the_card_with_its_driver() {
    let machine = on_kernel_driver();
    machine.remove("sys/bus/pci/drivers/vfio-pci");
    let problem = machine.host.bind(&machine.card(), false).unwrap_err();
    assert_says(&problem, &["loading vfio-pci", "sudo modprobe vfio-pci"]);
    assert_eq!(
        machine.read("sys/bus/pci/drivers/bnxt_en/unbind").unwrap(),
        ""
    );
    assert_eq!(machine.read(OVERRIDE).unwrap(), "\n");
}

#[test]
fn binding_or_unbinding_twice_changes_nothing() {
    let machine = Machine::new();
    assert_eq!(
        machine.host.bind(&machine.card(), false),
        Ok(machine.card())
    );
    machine.give_to_kernel();
    assert_eq!(machine.host.unbind(&machine.card()), Ok(machine.card()));
    assert_eq!(machine.read(OVERRIDE), None);
}

#[test]
fn a_card_in_use_is_not_unbound() {
    let machine = Machine::new();
    machine.add_holder();
    assert_says(
        &machine.host.unbind(&machine.card()).unwrap_err(),
        &["pid 4242"],
    );
    assert_eq!(
        machine.read("sys/bus/pci/drivers/vfio-pci/unbind").unwrap(),
        ""
    );
}
