//! Configuration space, bus mastering and the IOMMU.

use bnxt_hsi::hwrm::{Command, FuncResetRequest, VerGetRequest};
use bnxt_sim::ViolationKind;
use zerocopy::IntoBytes;

use crate::bench::{Bench, on_both_chips};

const EXPRESS: u8 = 0x10;

fn read32(bench: &Bench, offset: u16) -> u32 {
    let mut word = [0; 4];
    bench.function.read_config(offset, &mut word).unwrap();
    u32::from_le_bytes(word)
}

/// The id and place of each capability.
fn capabilities(bench: &Bench) -> Vec<(u8, u16)> {
    let next = |link: u16| Some(read32(bench, link) as u16 & 0xff).filter(|place| *place != 0);
    let places = std::iter::successors(next(0x34), |place| next(place + 1));
    places
        .map(|place| (read32(bench, place) as u8, place))
        .collect()
}

#[test]
fn bars_can_be_sized_and_the_identity_cannot_be_changed() {
    let mut bench = Bench::new("chip=p7");
    bench.function.write_config(0, &[0xff; 0x28]).unwrap();
    assert_eq!(read32(&bench, 0), 0x1760_14e4);
    let sizes = [0x10, 0x18, 0x20].map(|bar| !(read32(&bench, bar) & !0xf) + 1);
    assert_eq!(sizes, [64 << 10, 1 << 20, 64 << 10]);
    let ids: Vec<_> = capabilities(&bench).iter().map(|(id, _)| *id).collect();
    assert_eq!(ids, [0x01, 0x03, 0x11, EXPRESS]);
}

#[test]
fn a_function_level_reset_forgets_the_driver_and_stops_dma() {
    on_both_chips(|mut bench| {
        bench.bring_up();
        let (_, express) = capabilities(&bench)
            .into_iter()
            .find(|(id, _)| *id == EXPRESS)
            .unwrap();
        bench
            .function
            .write_config(express + 8, &0x8000u16.to_le_bytes())
            .unwrap();
        assert_eq!(read32(&bench, 4) & 4, 0);
        bench.function.set_bus_master(true).unwrap();
        bench.refused(FuncResetRequest::default(), ViolationKind::Order, "VER_GET");
    });
}

#[test]
fn a_driver_that_forgets_bus_mastering_gets_no_answer() {
    let mut bench = Bench::new("");
    bench.function = bench.card.function();
    assert_eq!(bench.try_call(Bench::greeting()), None);
    bench.assert_violation(ViolationKind::BusMaster, "before bus mastering");
}

#[test]
fn clearing_bus_master_stops_what_was_under_way() {
    let mut bench = Bench::new("");
    bench.submit(VerGetRequest::CODE, Bench::greeting().as_bytes());
    bench.function.set_bus_master(false).unwrap();
    bench.settle();
    assert_eq!(bench.mailbox.load_u64(0), 0);
    bench.assert_clean();
}

#[test]
fn the_next_owner_does_not_inherit_mappings() {
    let bench = Bench::new("");
    let mut successor = bench.card.function();
    successor.set_bus_master(true).unwrap();
    assert_eq!(bench.try_call(Bench::greeting()), None);
    bench.assert_violation(ViolationKind::Dma, "an HWRM request");
}
