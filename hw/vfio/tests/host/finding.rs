use bnxt_vfio::PciAddress;
use proptest::prelude::*;

use crate::machine::*;

#[test]
fn an_address_may_be_short_and_in_any_case() {
    for text in ["0000:3b:00.0", "3b:00.0", " 0000:3B:00.0\n", "0:3b:0.0"] {
        assert_eq!(text.parse::<PciAddress>().unwrap().to_string(), CARD);
    }
    let behind_vmd = "10000:01:1f.7";
    assert_eq!(
        behind_vmd.parse::<PciAddress>().unwrap().to_string(),
        behind_vmd
    );
}

#[test]
fn a_malformed_address_is_refused() {
    for text in [
        "",
        "3b:00",
        "3b:20.0",
        "3b:00.8",
        "13b:00.0",
        "+3b:00.0",
        "0:0:3b:00.0",
        ":3b:00.0",
    ] {
        assert_says(
            &text.parse::<PciAddress>().unwrap_err(),
            &["not a PCI address"],
        );
    }
}

proptest! {
    #[test]
    fn whatever_parses_prints_as_the_same_address(text in "[0-9a-fA-F:.+ é]{0,14}|[0-9a-f]{2}:[01][0-9a-f]\\.[0-9]") {
        if let Ok(address) = text.parse::<PciAddress>() {
            prop_assert_eq!(address.to_string().parse(), Ok(address));
        }
    }
}

#[test]
fn a_card_is_found_by_its_interface_even_after_binding() {
    let machine = Machine::new();
    assert_says(
        &machine.host.find("eth2").unwrap_err(),
        &["\"eth2\" is neither", "pmd-ctl devices"],
    );
    assert_says(
        &machine.host.find("5e:00.0").unwrap_err(),
        &["no PCI device at 0000:5e:00.0"],
    );

    machine.write(&format!("run/bnxt-pmd-interfaces/{CARD}"), "eth9");
    assert_eq!(machine.host.find("eth9").unwrap(), machine.card());

    machine.give_to_kernel();
    assert_eq!(machine.host.find("eth2").unwrap(), machine.card());
    machine.host.find("eth9").unwrap_err();
}

#[test]
fn the_only_bound_card_is_chosen_or_what_was_found_is_listed() {
    let machine = Machine::new();
    machine.add_function("0000:01:00.0", "8086:1572", Some("vfio-pci"), Some(3));
    machine.add_function(SECOND_PORT, "14e4:1760", Some("bnxt_en"), Some(18));
    assert_eq!(machine.host.only_bound().unwrap(), machine.card());

    machine.add_function(SECOND_PORT, "14e4:1760", Some("vfio-pci"), Some(18));
    assert_says(
        &machine.host.only_bound().unwrap_err(),
        &["several", CARD, SECOND_PORT],
    );

    machine.remove(&format!("sys/bus/pci/devices/{SECOND_PORT}"));
    machine.give_to_kernel();
    let expected = ["bound to bnxt_en", "sudo pmd-ctl bind 0000:3b:00.0"];
    assert_says(&machine.host.only_bound().unwrap_err(), &expected);

    machine.remove(&format!("sys/bus/pci/devices/{CARD}"));
    assert_says(
        &machine.host.only_bound().unwrap_err(),
        &["no supported card", "8086:1572", "-d sim"],
    );
}
