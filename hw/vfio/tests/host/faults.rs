use std::io::Error;

use bnxt_vfio::host::Verdict;

use crate::machine::*;

#[test]
fn a_healthy_machine_passes_every_check() {
    let machine = Machine::new();
    let findings = machine.host.survey(None, NEEDED);
    assert_eq!(findings.len(), 12);
    for finding in findings {
        assert!(matches!(finding.verdict, Verdict::Good(_)), "{finding:?}");
    }
    machine.host.open_group(&machine.card()).unwrap();
}

#[test]
fn every_fault_is_reported_at_once() {
    let machine = Machine::new();
    machine.give_to_kernel();
    machine.add_function(SECOND_PORT, "8086:1572", Some("i40e"), Some(GROUP));
    machine.set_hugepages([0, 0]);
    machine.set_memlock("65536");
    let findings = machine.host.survey(None, NEEDED).into_iter();
    let failed = findings.filter(|finding| matches!(finding.verdict, Verdict::Failure(_)));
    let checks: Vec<_> = failed.map(|finding| finding.check).collect();
    assert_eq!(checks, ["driver", "group", "hugepages", "memlock"]);
}

#[test]
fn a_kernel_driver_in_the_group_is_named_and_left_alone() {
    let machine = Machine::new();
    machine.add_function("0000:3a:00.0", "8086:2030", Some("pcieport"), Some(GROUP));
    machine.add_function("0000:3b:00.2", "14e4:1750", None, Some(GROUP));
    machine.add_function(SECOND_PORT, "14e4:1750", Some("bnxt_en"), Some(GROUP));
    let expected = [
        "group 17",
        "bound to bnxt_en",
        "`sudo pmd-ctl bind 0000:3b:00.1`",
    ];
    assert_says(&machine.obstacle("group"), &expected);

    let card = machine.host.bind(&machine.card(), true).unwrap();
    assert_eq!(machine.host.conflicts(&card), [machine.failure("group")]);
    assert_eq!(
        machine.read("sys/bus/pci/drivers/bnxt_en/unbind").unwrap(),
        ""
    );

    machine.add_function(SECOND_PORT, "144d:a808", Some("nvme"), Some(GROUP));
    assert_says(
        &machine.obstacle("group"),
        &["nvme", "0000:3b:00.1/driver/unbind"],
    );
}

#[test]
fn the_holder_is_named() {
    let machine = Machine::new();
    let busy = Error::from_raw_os_error(libc::EBUSY);
    let explain = || {
        machine
            .host
            .explain_group_failure(&machine.card(), GROUP, &busy)
    };
    assert_says(&explain(), &["cannot see", "sudo pmd-ctl doctor"]);

    machine.add_holder();
    assert_says(&explain(), &[CARD, "in use by pmd (pid 4242)"]);
    assert_eq!(machine.warning("access"), explain());
}

#[test]
fn a_running_card_needs_no_more_hugepages() {
    let machine = Machine::new();
    machine.add_holder();
    machine.set_hugepages([0, 0]);
    assert!(matches!(
        machine.verdicts("hugepages")[..],
        [Verdict::Good(_)]
    ));
}

#[test]
fn memlock_gives_both_figures_and_both_settings() {
    let machine = Machine::new();
    machine.set_memlock("4194304");
    let problem = machine.failure("memlock");
    assert_says(
        &problem,
        &["is 4 MiB", "64 MiB is needed", "ulimit -l", "LimitMEMLOCK"],
    );
    let no_memory = Error::from_raw_os_error(libc::ENOMEM);
    assert_eq!(
        machine.host.explain_map_failure(NEEDED, &no_memory),
        problem
    );

    machine.write(
        "proc/self/status",
        "VmLck:\t 2048 kB\nCapEff:\t0000000000000000\n",
    );
    assert_says(
        &machine.host.explain_map_failure(NEEDED, &no_memory),
        &["66 MiB"],
    );

    machine.write(
        "proc/self/status",
        "VmLck:\t 0 kB\nCapEff:\t0000000000004000\n",
    );
    assert!(matches!(
        machine.verdicts("memlock")[..],
        [Verdict::Good(_)]
    ));
    assert_says(
        &machine.host.explain_map_failure(NEEDED, &no_memory),
        &["dmesg"],
    );
}

#[test]
fn running_out_of_mappings_names_the_limit() {
    let machine = Machine::new();
    let full = Error::from_raw_os_error(libc::ENOSPC);
    let problem = machine.host.explain_map_failure(NEEDED, &full);
    assert_says(&problem, &["only 65535", "echo 131070", "dma_entry_limit"]);

    machine.write(
        "sys/module/vfio_iommu_type1/parameters/dma_entry_limit",
        "8\n",
    );
    assert_says(&machine.warning("mappings"), &["only 8", "echo 65535"]);
}

#[test]
fn the_address_width_and_reserved_windows_are_reported() {
    let machine = Machine::new();
    let regions = "sys/kernel/iommu_groups/17/reserved_regions";
    machine.write(
        &format!("sys/bus/pci/devices/{CARD}/iommu/intel-iommu/cap"),
        "d2008c22260206\n",
    );
    machine.write(regions, "0x00000000fee00000 0x00000000feefffff msi\n");
    let expected = "39 address bits; reserved windows to avoid: 1";
    assert_eq!(
        machine.verdicts("addresses"),
        [Verdict::Good(expected.to_owned())]
    );

    machine.write(regions, "0x000000007b800000 0x000000007fffffff direct\n");
    assert_says(&machine.warning("addresses"), &["7b800000 to 0x", "RMRR"]);
}

#[test]
fn hugepages_on_the_wrong_node_do_not_count() {
    let machine = Machine::new();
    machine.set_hugepages([512, 8]);
    let expected = [
        "node 1 has 16 MiB",
        "48 MiB short of the 64 MiB",
        "1024 MiB is free on other nodes",
        "`sudo hugepage-setup.sh --node 1 --setup 64M`",
    ];
    assert_says(&machine.failure("hugepages"), &expected);

    machine.write(&format!("sys/bus/pci/devices/{CARD}/numa_node"), "-1\n");
    assert!(matches!(
        machine.verdicts("hugepages")[..],
        [Verdict::Good(_)]
    ));
}

#[test]
fn the_command_leaves_room_for_pages_in_use() {
    let machine = Machine::new();
    let pools = "sys/devices/system/node/node1/hugepages";
    machine.write(&format!("{pools}/hugepages-2048kB/free_hugepages"), "0\n");
    assert_says(&machine.failure("hugepages"), &["--setup 1088M"]);

    machine.write(
        &format!("{pools}/hugepages-1048576kB/free_hugepages"),
        "1\n",
    );
    assert!(matches!(
        machine.verdicts("hugepages")[..],
        [Verdict::Good(_)]
    ));
}

#[test]
fn an_iommu_that_is_off_is_traced_to_firmware_or_kernel() {
    let machine = Machine::new();
    machine.add_function(CARD, "14e4:1760", Some("bnxt_en"), None);
    assert_says(
        &machine.obstacle("iommu"),
        &["IOMMU is off", "firmware's settings"],
    );
    machine.write("sys/firmware/acpi/tables/IVRS", "");
    assert_says(&machine.obstacle("iommu"), &["amd_iommu=off"]);
    machine.write("sys/firmware/acpi/tables/DMAR", "");
    assert_says(&machine.obstacle("iommu"), &["intel_iommu=on"]);
}

#[test]
fn no_iommu_mode_is_not_an_iommu() {
    let machine = Machine::new();
    machine.write("sys/kernel/iommu_groups/17/name", "vfio-noiommu\n");
    assert_says(&machine.obstacle("iommu"), &["IOMMU is off"]);
}

#[test]
fn a_missing_module_differs_from_an_unbound_card() {
    let machine = Machine::new();
    machine.give_to_kernel();
    let expected = [
        "bound to bnxt_en, not to vfio-pci. ",
        "sudo pmd-ctl bind 0000:3b:00.0",
    ];
    assert_says(&machine.obstacle("driver"), &expected);
    machine.remove("sys/bus/pci/drivers/vfio-pci");
    assert_says(
        &machine.obstacle("driver"),
        &["vfio-pci, which is not loaded"],
    );
}

#[test]
fn a_group_node_out_of_reach_is_named() {
    let machine = Machine::new();
    let denied = Error::from_raw_os_error(libc::EACCES);
    let problem = machine
        .host
        .explain_group_failure(&machine.card(), GROUP, &denied);
    assert_says(
        &problem,
        &["/dev/vfio/17", "Permission denied", "--user $USER"],
    );

    machine.remove("dev/vfio");
    assert_says(&machine.obstacle("access"), &["Pass /dev/vfio/17"]);
}

#[test]
fn an_unsupported_function_is_told_for_what_it_is() {
    let machine = Machine::new();
    for (ids, what) in [("15b3:1750", "another vendor's"), ("14e4:16d7", "older")] {
        machine.add_function(CARD, ids, Some("vfio-pci"), Some(GROUP));
        let problem = machine.obstacle("card");
        assert_says(&problem, &[ids, what, "only Broadcom BCM575xx"]);
        assert_eq!(
            machine.host.bind(&machine.card(), true).unwrap_err(),
            problem
        );
        assert_eq!(machine.host.unbind(&machine.card()).unwrap_err(), problem);
    }
}

#[test]
fn cpus_that_are_not_set_aside_earn_a_warning() {
    let machine = Machine::new();
    machine.write("sys/devices/system/cpu/nohz_full", "(null)\n");
    assert_says(
        &machine.warning("isolation"),
        &["timer tick", "nohz_full=2-3"],
    );
    machine.write("sys/devices/system/cpu/isolated", "\n");
    assert_says(&machine.warning("isolation"), &["no CPU", "isolcpus=7"]);
}

#[test]
fn a_kernel_with_only_iommufd_is_named() {
    let machine = Machine::new();
    machine.write("sys/class/misc/iommu/dev", "10:123\n");
    for missing in ["sys/class/misc/vfio/dev", "sys/class/vfio/17/dev"] {
        assert_says(
            &machine.obstacle("access"),
            &["only through iommufd", "CONFIG_VFIO_GROUP"],
        );
        machine.write(missing, "");
    }
    machine.host.open_group(&machine.card()).unwrap();
}
