//! Vital product data: the board's name, part number and serial number.

use crate::wire::Mac;

const TAG_NAME: u8 = 0x82;
const TAG_READ_ONLY: u8 = 0x90;
const TAG_END: u8 = 0x78;

pub fn build(mac: Mac) -> Vec<u8> {
    let serial_number: String = mac.iter().map(|byte| format!("{byte:02X}")).collect();
    let mut keywords = Vec::new();
    // The last keyword's one byte is the checksum.
    for (keyword, value) in [("PN", "PMD-SIM"), ("SN", &serial_number), ("RV", "\0")] {
        keywords.extend(
            keyword
                .bytes()
                .chain([value.len() as u8])
                .chain(value.bytes()),
        );
    }
    let mut data = Vec::new();
    for (tag, value) in [
        (TAG_NAME, &b"bnxt-pmd software NIC"[..]),
        (TAG_READ_ONLY, &keywords),
    ] {
        data.push(tag);
        data.extend((value.len() as u16).to_le_bytes());
        data.extend(value);
    }
    data.pop();
    let sum = data.iter().fold(0u8, |sum, byte| sum.wrapping_add(*byte));
    data.extend([sum.wrapping_neg(), TAG_END]);
    data
}
