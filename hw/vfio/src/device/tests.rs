use super::*;

#[test]
fn an_unmappable_bar_is_reached_at_its_offset_in_the_file() {
    let file = Arc::new(tempfile::tempfile().unwrap());
    file.set_len(0x1010).unwrap();
    let bar = Bar::Trap(Arc::new(FileRegisters {
        file: Arc::clone(&file),
        start: 0x1000,
        size: 0x20,
    }));

    bar.write32(4, 0x0403_0201);
    bar.doorbell(8).unwrap().ring(0x0c0b_0a09_0807_0605);

    let mut written = [0; 12];
    file.read_exact_at(&mut written, 0x1004).unwrap();
    assert_eq!(written, [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12]);
    assert_eq!(bar.read32(8), 0x0807_0605);
    assert_eq!(bar.read32(0x10), u32::MAX, "a failed read");
}
