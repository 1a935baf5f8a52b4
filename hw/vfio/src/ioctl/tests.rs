use proptest::prelude::*;

use super::ranges_in;

/// What Linux answers for a 39-bit IOMMU: the mapping count, then the ranges around the MSI window.
fn info() -> Vec<u8> {
    let words: [u32; 22] = [
        4096,
        3,
        0x4020_1000,
        0,
        24,
        0, // vfio_iommu_type1_info
        0x1_0003,
        40,
        65535,
        0, // DMA_AVAIL
        0x1_0001,
        0,
        2,
        0, // IOVA_RANGE
        0,
        0,
        0xfedf_ffff,
        0,
        0xfef0_0000,
        0,
        0xffff_ffff,
        0x7f,
    ];
    words.iter().flat_map(|word| word.to_ne_bytes()).collect()
}

#[test]
fn the_ranges_are_found_behind_another_capability() {
    let expected = vec![0..=0xfedf_ffff, 0xfef0_0000..=(1 << 39) - 1];
    assert_eq!(ranges_in(&info()), Some(expected));
}

#[test]
fn an_answer_without_capabilities_has_no_ranges() {
    assert_eq!(ranges_in(&[0; 64]), None);
}

proptest! {
    #[test]
    fn a_damaged_answer_gives_no_more_ranges_than_it_could_hold(at in 0..88usize, byte: u8) {
        let mut info = info();
        info[at] = byte;
        prop_assert!(ranges_in(&info).unwrap_or_default().len() <= info.len() / 16);
    }
}
