//! A pcap file of a port's traffic.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use pcap_file::pcap::{PcapPacket, PcapWriter};

use super::{Error, lock};

/// Shared by a port's two halves. It is not buffered, so the file can be read while it grows.
#[derive(Clone)]
pub(super) struct Capture(Arc<Mutex<Option<PcapWriter<File>>>>);

impl Capture {
    pub(super) fn create(path: &Path) -> Result<Self, Error> {
        let start = |file| PcapWriter::new(file).map_err(io::Error::other);
        let writer = File::create(path).and_then(start).map_err(|source| Error {
            step: format!("create the capture file {}", path.display()),
            source,
            remedy: "give pcap= a path in a folder that you can write to",
        })?;
        Ok(Self(Arc::new(Mutex::new(Some(writer)))))
    }

    pub(super) fn record(&self, frame: &[u8]) {
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let packet = PcapPacket::new(time, frame.len() as u32, frame);
        let mut writer = lock(&self.0);
        if let Some(Err(error)) = writer.as_mut().map(|writer| writer.write_packet(&packet)) {
            tracing::warn!("the software NIC's capture stops here: {error:?}");
            *writer = None;
        }
    }
}
