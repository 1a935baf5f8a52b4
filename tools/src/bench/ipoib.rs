//! Messages as IP packets: UDP over IPv4, without a checksum, then a sequence number.

use std::net::SocketAddr;
use std::ops::Range;

use anyhow::Result;
use pmd::Batch;

use super::inbound::Pattern;
use super::link::{Link, Traffic, port};
use super::measure::Transport;

const PORTS: Range<usize> = 20..24;
const UDP_CHECKSUM: Range<usize> = 26..28;
const SEQUENCE: Range<usize> = 28..32;
/// The smallest packet: its headers and its sequence number.
pub(super) const HEADER_LEN: usize = SEQUENCE.end;

/// Counts `packet` if it is one of this round's messages, and says whether it was.
#[inline]
pub(super) fn take_data(packet: &[u8], pattern: &Pattern, traffic: &mut Traffic) -> bool {
    let Some((header, body)) = packet.split_first_chunk::<HEADER_LEN>() else {
        return false;
    };
    let word = |at: Range<usize>| {
        header[at]
            .iter()
            .fold(0, |word, &byte| word << 8 | u32::from(byte))
    };
    let is_data = word(PORTS) == u32::from(traffic.round) << u16::BITS | u32::from(port::DATA);
    if is_data {
        let sequence = traffic.inbound.widen(word(SEQUENCE));
        let len = traffic.size.saturating_sub(HEADER_LEN);
        traffic
            .inbound
            .accept(sequence, pattern.matches(sequence, len, body));
    }
    is_data
}

pub(super) struct Packets {
    /// A whole packet, which each message is a copy of.
    template: Vec<u8>,
    /// Consecutive messages that the link had no room for.
    waiting: Batch,
}

impl Packets {
    pub(super) fn new(link: &mut Link, size: usize, batch: usize) -> Result<Self> {
        let payload = [
            &[0; SEQUENCE.end - SEQUENCE.start],
            link.pattern.of(0, size - HEADER_LEN),
        ]
        .concat();
        let to = SocketAddr::new(link.peer, port::DATA);
        let mut template = link
            .core
            .alloc_udp(link.traffic.round, to, &payload)?
            .to_vec();
        template[UDP_CHECKSUM].fill(0);
        Ok(Self {
            template,
            waiting: Batch::with_capacity(batch),
        })
    }
}

impl Transport for Packets {
    #[inline]
    fn post(&mut self, link: &mut Link, sequences: Range<u64>, _is_last: bool) -> Result<u64> {
        let size = self.template.len();
        for sequence in sequences.start + self.waiting.len() as u64..sequences.end {
            let Some(mut packet) = link.core.alloc(size) else {
                break;
            };
            if link.pattern.verifies {
                packet.extend_from_slice(&self.template[..HEADER_LEN])?;
                packet.extend_from_slice(link.pattern.of(sequence, size - HEADER_LEN))?;
            } else {
                packet.extend_from_slice(&self.template)?;
            }
            packet[SEQUENCE].copy_from_slice(&(sequence as u32).to_be_bytes());
            if self.waiting.push(packet).is_err() {
                break;
            }
        }
        let offered = self.waiting.len();
        link.core.send(&mut self.waiting);
        Ok((offered - self.waiting.len()) as u64)
    }
}
