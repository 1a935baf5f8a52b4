//! Where one step's frames go: onto the wire, or back into the card.

use bnxt_roce::{Envelope, Header};

use super::counters::Statistics;
use super::keys::AccessError;
use crate::host::{Host, Memory};
use crate::wire::{Mac, Transmitter};

/// Frames from the card to its own address. A step's budget bounds it.
#[derive(Default)]
pub(super) struct Loopback {
    bytes: Vec<u8>,
    lengths: Vec<usize>,
}

impl Loopback {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    pub fn drain(&mut self, mut deliver: impl FnMut(&[u8])) {
        let mut start = 0;
        for length in self.lengths.drain(..) {
            deliver(&self.bytes[start..start + length]);
            start += length;
        }
        self.bytes.clear();
    }

    fn reserve(&mut self, length: usize) -> &mut [u8] {
        let start = self.lengths.iter().sum();
        self.bytes.resize(start + length, 0);
        &mut self.bytes[start..]
    }
}

pub(super) struct Outlet<'a> {
    wire: &'a mut Transmitter,
    loopback: &'a mut Loopback,
    /// Unless frames to it leave as any others do.
    own_mac: Option<Mac>,
    budget: usize,
}

impl<'a> Outlet<'a> {
    #[inline]
    pub fn new(
        wire: &'a mut Transmitter,
        loopback: &'a mut Loopback,
        own_mac: Option<Mac>,
        budget: usize,
    ) -> Self {
        Self {
            wire,
            loopback,
            own_mac,
            budget,
        }
    }

    /// How many more frames this step may send.
    #[inline]
    pub fn budget(&self) -> usize {
        self.budget
    }

    /// Sends a packet whose `length` bytes of payload `fill` fetches. False if it must wait.
    #[inline(always)]
    pub fn send(
        &mut self,
        host: &mut Host,
        statistics: &mut Statistics,
        envelope: &Envelope,
        header: &Header,
        length: u32,
        fill: impl FnOnce(&mut Memory, &mut [u8]) -> Result<(), AccessError>,
    ) -> Result<bool, AccessError> {
        let destination = envelope.destination_mac();
        let frame_length = envelope.frame_length(header.opcode, length as usize);
        let is_loopback = Some(destination) == self.own_mac;
        let room = match self.budget {
            0 => None,
            _ if is_loopback => Some(self.loopback.reserve(frame_length)),
            _ => self.wire.reserve(destination, frame_length),
        };
        let Some(frame) = room else { return Ok(false) };
        envelope.write(frame, header, length as usize, |room| {
            fill(&mut host.memory, room)
        })?;
        if is_loopback {
            self.loopback.lengths.push(frame_length);
        } else {
            self.wire.commit();
        }
        self.budget -= 1;
        statistics.count_sent(host, header.opcode, frame_length);
        Ok(true)
    }
}
