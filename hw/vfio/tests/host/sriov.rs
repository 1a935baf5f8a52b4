//! Virtual functions, under a physical function that the kernel keeps.

use bnxt_vfio::host::Verdict;

use crate::machine::*;

/// Not in the order of their addresses, and the second port's lies between them and the card's.
const VFS: [&str; 2] = ["0000:3b:02.1", "0000:3b:02.0"];
const PF: &str = "sys/bus/pci/devices/0000:3b:00.0";
const CREATE: &str = "sudo modprobe bnxt_re && sudo ip link set dev eth2 up && \
                      echo 2 | sudo tee /sys/bus/pci/devices/0000:3b:00.0/sriov_numvfs";

fn without_vfs() -> Machine {
    let machine = Machine::new();
    machine.give_to_kernel();
    machine.write(&format!("{PF}/sriov_totalvfs"), "8\n");
    machine.write(&format!("{PF}/net/eth2/flags"), "0x1003\n");
    machine.write(&format!("{PF}/infiniband/bnxt_re0/node_type"), "1: CA\n");
    machine
}

fn with_vfs(driver: &str) -> Machine {
    let machine = without_vfs();
    machine.add_function(SECOND_PORT, "14e4:1750", Some("bnxt_en"), Some(GROUP + 1));
    for (number, vf) in (0..).zip(VFS) {
        machine.add_function(vf, "14e4:1806", Some(driver), Some(40 + number));
        machine.write(&format!("dev/vfio/{}", 40 + number), "");
        machine.link(&format!("{PF}/virtfn{number}"), format!("../{vf}"));
        machine.link(
            &format!("sys/bus/pci/devices/{vf}/physfn"),
            format!("../{CARD}"),
        );
    }
    machine
}

/// The doctor's failure of the first VF, which opening it must meet too.
#[track_caller]
fn obstacle(machine: &Machine) -> bnxt_vfio::Problem {
    let vf = machine.host.find(VFS[0]).unwrap();
    let problem = machine.host.open_group(&vf).unwrap_err();
    let findings = machine.host.survey(Some(vf), NEEDED);
    let sriov = findings.iter().find(|finding| finding.check == "sriov");
    assert_eq!(sriov.unwrap().verdict, Verdict::Failure(problem.clone()));
    problem
}

#[test]
fn vfs_are_listed_under_their_pf_by_their_numbers() {
    let machine = with_vfs("bnxt_en");
    let functions = machine.host.network_functions();
    let listed: Vec<_> = functions
        .iter()
        .map(|function| {
            (
                function.address.to_string(),
                machine.host.vf_number(function),
            )
        })
        .collect();
    let expected = [
        (CARD, None),
        (VFS[0], Some(0)),
        (VFS[1], Some(1)),
        (SECOND_PORT, None),
    ];
    assert_eq!(
        listed,
        expected.map(|(address, number)| (address.to_owned(), number))
    );
    assert!(functions.iter().all(|function| function.chip().is_some()));
}

#[test]
fn the_doctor_gives_the_commands_that_create_vfs_in_order() {
    let machine = without_vfs();
    assert_eq!(machine.warning("sriov").command.unwrap(), CREATE);
    machine.write(&format!("{PF}/sriov_totalvfs"), "0\n");
    assert!(
        matches!(&machine.verdicts("sriov")[..], [Verdict::Good(seen)] if seen.contains("off"))
    );
}

#[test]
fn an_interfaces_name_stays_one_word_in_those_commands() {
    let machine = without_vfs();
    machine.remove(&format!("{PF}/net"));
    machine.write(&format!("{PF}/net/a;b/flags"), "0x1003\n");
    assert_says(&machine.warning("sriov"), &["set dev 'a;b' up"]);
}

#[test]
fn a_pf_that_has_vfs_is_not_bound_even_by_force() {
    let machine = with_vfs("bnxt_en");
    let problem = machine.host.bind(&machine.card(), true).unwrap_err();
    assert_says(
        &problem,
        &[
            "has virtual functions",
            "echo 0 | sudo tee",
            "bind 0000:3b:02.1",
        ],
    );
    assert_eq!(machine.read(&format!("{PF}/driver_override")), None);
    assert_eq!(machine.obstacle("driver"), problem);
    assert_says(
        &machine.host.only_bound().unwrap_err(),
        &["bind 0000:3b:02.1"],
    );
}

#[test]
fn a_vf_is_bound_though_its_pf_carries_routes() {
    let machine = with_vfs("bnxt_en");
    machine.write("proc/net/route", "Iface\tDestination\neth2\t000200C0\n");
    let vf = machine.host.find(VFS[1]).unwrap();
    // No kernel answers here, so only the attempt can be seen.
    machine.host.bind(&vf, false).unwrap_err();
    assert_eq!(
        machine.read("sys/bus/pci/drivers/bnxt_en/unbind").unwrap(),
        VFS[1]
    );
    assert_eq!(machine.read(&format!("{PF}/driver_override")), None);
}

#[test]
fn the_doctor_looks_at_bound_vfs_or_else_at_one_of_each_pf() {
    for (driver, expected) in [("vfio-pci", VFS), ("bnxt_en", [VFS[0], SECOND_PORT])] {
        let findings = with_vfs(driver).host.survey(None, NEEDED);
        let cards = findings.iter().filter(|finding| finding.check == "card");
        let cards: Vec<_> = cards.map(|card| card.device.unwrap().to_string()).collect();
        assert_eq!(cards, expected);
        let failed = findings
            .iter()
            .any(|finding| matches!(finding.verdict, Verdict::Failure(_)));
        assert_eq!(failed, driver != "vfio-pci", "{findings:#?}");
    }
}

#[test]
fn a_vf_needs_its_pfs_interface_up() {
    let machine = with_vfs("vfio-pci");
    machine.write(&format!("{PF}/net/eth2/flags"), "0x1002\n");
    assert_says(
        &obstacle(&machine),
        &["eth2 is down", "sudo ip link set dev eth2 up"],
    );
}

#[test]
fn vfs_made_without_the_rdma_driver_must_be_made_again() {
    let machine = with_vfs("vfio-pci");
    machine.remove(&format!("{PF}/infiniband"));
    let command = obstacle(&machine).command.unwrap();
    assert_eq!(
        command,
        format!("echo 0 | sudo tee /{PF}/sriov_numvfs && {CREATE}")
    );
}

#[test]
fn a_vf_needs_the_kernels_driver_on_its_pf() {
    let machine = with_vfs("vfio-pci");
    std::fs::remove_file(machine.path(&format!("{PF}/driver"))).unwrap();
    assert_says(
        &obstacle(&machine),
        &["bound to no driver", "unbind 0000:3b:00.0"],
    );
}

#[test]
fn a_virtual_machine_may_use_a_vf_whose_pf_it_cannot_see() {
    let machine = Machine::new();
    machine.add_function(CARD, "14e4:1819", Some("vfio-pci"), Some(GROUP));
    machine.host.open_group(&machine.card()).unwrap();
    assert_eq!(machine.card().model(), "Broadcom BCM576xx virtual function");
}
