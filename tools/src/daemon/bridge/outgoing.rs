//! Packets from the kernel that the link has not taken yet.

use std::io::{self, IoSliceMut};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use bnxt_diag::{DropReason, Probe};
use pmd::internal::{SMALL_PAYLOAD, read_packet};
use pmd::{Batch, Core, Packet};
use tun_rs::SyncDevice;
use zerocopy::IntoBytes;

use super::offload::{GSO_NONE, Header, MAX_PACKET};
use super::segments::Segments;

/// All peers share the interface's queue, so its first packet waits only this long for a buffer.
const BUFFER_WAIT: Duration = Duration::from_millis(50);

pub(super) struct Outgoing {
    batch: Batch,
    /// Holds what must be cut up, or should not tie up a large buffer.
    scratch: Box<[u8]>,
    /// The packets in `scratch` that have no buffer yet.
    waiting: Option<Segments>,
    /// The last large read was one packet, so the next is made straight into a buffer.
    expects_whole: bool,
    /// Since when no buffer has been free.
    starved_since: Option<Instant>,
}

impl Outgoing {
    pub(super) fn new() -> Self {
        Self {
            batch: Batch::new(),
            scratch: vec![0; MAX_PACKET].into(),
            waiting: None,
            expects_whole: false,
            starved_since: None,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.batch.len() + self.waiting.as_ref().map_or(0, Segments::count)
    }

    /// Reads until the batch is full. The rest wait in the kernel's queue.
    pub(super) fn fill(&mut self, tun: &SyncDevice, core: &Core, probe: &Probe) -> io::Result<()> {
        while !self.batch.is_full() {
            let Some(segments) = &mut self.waiting else {
                match self.read(tun, core) {
                    Ok(()) => continue,
                    Err(error) => match error.kind() {
                        io::ErrorKind::WouldBlock => break,
                        io::ErrorKind::InvalidInput => probe.dropped(DropReason::Malformed, 1),
                        _ => return Err(error),
                    },
                }
                break;
            };
            let [headers, payload] = segments.next_parts().map(|part| &self.scratch[part]);
            let Some(mut packet) = core.alloc(headers.len() + payload.len()) else {
                let since = self.starved_since.get_or_insert_with(Instant::now);
                if since.elapsed() >= BUFFER_WAIT {
                    probe.dropped(DropReason::NoBuffer, segments.count() as u64);
                    self.waiting = None;
                }
                break;
            };
            (packet.extend_from_slice(headers))
                .and_then(|()| packet.extend_from_slice(payload))
                .map_err(io::Error::other)?;
            segments.finish(&mut packet);
            self.waiting.take_if(|segments| segments.count() == 0);
            self.push(packet);
        }
        Ok(())
    }

    /// Takes one read's worth into the batch, which has room, or else into `scratch`.
    fn read(&mut self, tun: &SyncDevice, core: &Core) -> io::Result<()> {
        let mut header = Header::default();
        let mut buffer = self.expects_whole.then(|| core.alloc(MAX_PACKET)).flatten();
        let whole = if let Some(packet) = &mut buffer {
            read_packet(tun.as_fd(), header.as_mut_bytes(), packet)?;
            &packet[..]
        } else {
            let mut parts = [header.as_mut_bytes(), &mut self.scratch].map(IoSliceMut::new);
            let len = tun.recv_vectored(&mut parts)?;
            let whole = self.scratch.get(..len.wrapping_sub(size_of::<Header>()));
            whole.ok_or(io::ErrorKind::InvalidInput)?
        };
        let mut segments = Segments::new(header, whole).ok_or(io::ErrorKind::InvalidInput)?;
        let is_large = whole.len() > SMALL_PAYLOAD;
        if is_large {
            self.expects_whole = header.gso_type == GSO_NONE;
        }
        match buffer {
            Some(mut packet) if is_large && self.expects_whole => {
                segments.finish(&mut packet);
                self.push(packet);
                return Ok(());
            }
            Some(packet) => self.scratch[..packet.len()].copy_from_slice(&packet),
            None => {}
        }
        self.waiting = Some(segments);
        Ok(())
    }

    fn push(&mut self, packet: Packet) {
        self.starved_since = None;
        let pushed = self.batch.push(packet);
        debug_assert!(pushed.is_ok(), "`fill` checks for room");
    }

    /// Returns how many packets the link took. It soon drops those of a congested peer itself.
    pub(super) fn send(&mut self, core: &mut Core) -> usize {
        if self.batch.is_empty() {
            0
        } else {
            core.send(&mut self.batch)
        }
    }
}
