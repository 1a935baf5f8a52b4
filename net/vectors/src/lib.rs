//! Finds the outside test data, for tests only.
//!
//! The data was recorded by others and may not be copied here. It is looked for in `$PMD_VECTORS`,
//! else in `../shared/vectors` beside the workspace. With neither that variable nor `../shared`,
//! [`path`] and [`frames`] say so and return `None`, and the test skips. Otherwise a missing file is
//! a panic, so that a broken set-up does not pass for a fresh clone.

#![forbid(unsafe_code)]

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use pcap_file::pcap::PcapReader;

/// The file or folder `name`.
pub fn path(name: &str) -> Option<PathBuf> {
    let shared = Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../../shared"));
    find(
        name,
        std::env::var_os("PMD_VECTORS").map(Into::into),
        shared,
    )
}

fn find(name: &str, chosen: Option<PathBuf>, shared: &Path) -> Option<PathBuf> {
    let Some(folder) = chosen.or_else(|| shared.exists().then(|| shared.join("vectors"))) else {
        // Unlike `eprintln!`, this is shown when a test passes.
        let _ = writeln!(std::io::stderr(), "skipped: {name} needs PMD_VECTORS");
        return None;
    };
    let path = folder.join(name);
    assert!(
        path.exists(),
        "{} is missing; CONTRIBUTING.md says where it comes from",
        path.display()
    );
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fresh_clone_skips() {
        assert_eq!(find("a.pcap", None, Path::new("no-such-folder")), None);
    }

    #[test]
    #[should_panic(expected = "vectors/a.pcap is missing")]
    fn a_shared_folder_without_the_captures_fails() {
        find("a.pcap", None, Path::new("src"));
    }
}
