//! Finds the outside test data, for tests only.
//!
//! The data was recorded by others and may not be copied here. It is looked for in `$PMD_VECTORS`,
//! else in `../shared/vectors` beside the workspace. Without that folder the functions say so and
//! return `None`, and the test skips; with it, a missing file is a panic.

#![forbid(unsafe_code)]

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use pcap_file::pcap::PcapReader;

/// The file or folder `name`.
pub fn path(name: &str) -> Option<PathBuf> {
    let beside_workspace = concat!(env!("CARGO_MANIFEST_DIR"), "/../../../shared/vectors");
    let folder = PathBuf::from(std::env::var_os("PMD_VECTORS").unwrap_or(beside_workspace.into()));
    if !folder.is_dir() {
        // Unlike `eprintln!`, this is shown when a test passes.
        let _ = writeln!(
            std::io::stderr(),
            "skipped: {name} needs {}",
            folder.display()
        );
        return None;
    }
    let path = folder.join(name);
    assert!(path.exists(), "{} is missing", path.display());
    Some(path)
}

/// The records of the capture `name`.
pub fn frames(name: &str) -> Option<Vec<Vec<u8>>> {
    let file = File::open(path(name)?).expect("the capture is readable");
    let mut reader = PcapReader::new(file).expect("the capture has a pcap header");
    let mut frames = Vec::new();
    while let Some(record) = reader.next_raw_packet() {
        frames.push(record.expect("the record is whole").data.into_owned());
    }
    Some(frames)
}
