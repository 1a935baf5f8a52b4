//! Real CPUs' answers to CPUID, and lists of CPUs.

use std::collections::BTreeSet;

use proptest::prelude::*;

use super::stand_in::{Model, SMALL, StandIn};
use super::{failure, patient, root};
use crate::msr::Capabilities;
use crate::source::Event;
use crate::{Traffic, format_cpu_list, parse_cpu_list};

const fn intel(signature: u32, cpus: usize, l3: [u32; 4]) -> Model {
    Model {
        vendor: b"Genu",
        signature,
        cpus,
        caches: 1,
        l3,
    }
}

const fn amd(signature: u32, cpus: usize, caches: usize, l3: [u32; 4]) -> Model {
    Model {
        vendor: b"Auth",
        signature,
        cpus,
        caches,
        l3,
    }
}

/// Leaf 0xF as in the InstLatx64 dumps; then the counter width, and the RMIDs that we hand out.
const CPUS: [(&str, Model, u32, u32); 6] = [
    (
        "Xeon E5-2630 v3",
        intel(0x306f2, 16, [0, 32768, 31, 1]),
        24,
        32,
    ),
    (
        "Xeon Gold 5215",
        intel(0x50657, 20, [0, 40960, 79, 7]),
        24,
        52,
    ),
    (
        "Xeon Platinum 8351N",
        intel(0x606a6, 72, [8, 73728, 287, 7]),
        32,
        288,
    ),
    (
        "Xeon 658X",
        intel(0xa06d1, 48, [0x608, 73728, 287, 7]),
        32,
        288,
    ),
    (
        "2 x EPYC 9654",
        amd(0xa10f11, 384, 24, [0x14, 64, 255, 7]),
        44,
        256,
    ),
    (
        "EPYC 9655",
        amd(0xb00f21, 64, 8, [0x14, 64, 4095, 7]),
        44,
        4096,
    ),
];

#[test]
fn every_l3_of_every_cpu_is_read_and_scaled() {
    for (name, model, width, sound_rmids) in CPUS {
        let machine = StandIn::new(model);
        let found = Capabilities::detect(&*machine).unwrap();
        assert_eq!(
            (found.width, found.sound_rmids),
            (width, sound_rmids),
            "{name}"
        );

        (0..model.caches).for_each(|cache| machine.set(cache, 0, Event::Occupancy, 100));
        let group = machine.open(&patient()).unwrap().watch(&root()).unwrap();
        let reading = group.occupancy();
        assert_eq!(reading.domains.len(), model.caches, "{name}");
        assert_eq!(
            reading.total(),
            Some(model.caches as u64 * 100 * u64::from(model.l3[1])),
            "{name}"
        );
        assert_eq!(
            group.counters(Traffic::Local).is_some(),
            model.l3[3] == 7,
            "{name}"
        );
    }
}

#[test]
fn a_width_of_zero_or_beyond_the_register_gets_the_vendors_default() {
    for (vendor, eax, width) in [
        (b"Auth", 0, 44),
        (b"Hygo", 0, 32),
        (b"Genu", 0, 24),
        (b"Genu", 39, 24),
    ] {
        let machine = StandIn::new(Model {
            vendor,
            l3: [eax, 64, 255, 7],
            ..SMALL
        });
        assert_eq!(Capabilities::detect(&*machine).unwrap().width, width);
    }
}

#[test]
fn without_rdt_the_reason_is_given_and_no_register_is_touched() {
    let intel = u32::from_le_bytes(*b"Genu");
    for (leaf, values, reason) in [
        ((0, 0), [0xd, intel, 0, 0], "no leaf 0xF"),
        ((7, 0), [0, !(1 << 12), 0, 0], "leaf 7"),
        ((0xf, 0), [0; 4], "no L3"),
        ((0xf, 1), [0, 64, 7, 6], "no occupancy"),
        ((0xf, 1), [0, 0, 7, 7], "no occupancy"),
        ((1, 0), [0x50654, 0, 0, 0], "Skylake"),
    ] {
        let machine = StandIn::new(SMALL);
        machine.state().cpuid.insert(leaf, values);
        let message = failure(machine.open(&patient()));
        assert!(
            message.contains("RDT") && message.contains(reason),
            "{message}"
        );
        assert!(machine.state().registers.is_empty());
    }
}

#[test]
fn cpu_lists_are_the_kernels() {
    assert_eq!(parse_cpu_list("8,0-2,1\n"), Some(vec![0, 1, 2, 8]));
    assert_eq!(parse_cpu_list("\n"), Some(vec![]));
    assert_eq!(format_cpu_list(&[0, 1, 2, 8]), "0-2,8");
    for wrong in ["2-1", "1,,2", "-1", "x", "0-99999999999"] {
        assert_eq!(parse_cpu_list(wrong), None, "{wrong}");
    }
}

proptest! {
    #[test]
    fn a_cpu_list_survives_formatting(text in "[0-9,-]{0,9}", cpus in any::<BTreeSet<u8>>()) {
        let cpus = parse_cpu_list(&text).unwrap_or_else(|| cpus.into_iter().map(usize::from).collect());
        prop_assert_eq!(parse_cpu_list(&format_cpu_list(&cpus)), Some(cpus));
    }
}
