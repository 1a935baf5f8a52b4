//! Packets that wait for a neighbour, a path or a connection.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use bnxt_diag::DropReason;
use bnxt_ipoib::LinkAddress;
use bnxt_ipoib::header::{HARD_HEADER_LEN, HardHeader, Header};
use bnxt_ipoib::link::Resolution;
use zerocopy::{FromBytes, transmute};

use super::DataPath;
use super::route::Way;
use crate::Packet;

/// One neighbour may take this fraction of the queue.
const SHARES: usize = 4;
/// How long an interface's packet may wait. Its sender has repeated it by then, or given up.
const INTERFACE_WAIT_LIMIT: Duration = Duration::from_secs(1);

/// A queued packet, with its pseudo header and IPoIB header on.
pub(super) struct Queued(bnxt_dma::Packet);

impl Queued {
    /// `None` if the buffer has no headroom. Every buffer from this library's pools has.
    pub fn new(Packet(mut packet): Packet, destination: LinkAddress) -> Option<Self> {
        let header = Header::of_packet(&packet);
        *packet.push::<HARD_HEADER_LEN>()? = transmute!(HardHeader {
            destination,
            header
        });
        Some(Self(packet))
    }

    pub fn destination(&self) -> LinkAddress {
        LinkAddress::read_from_prefix(&self.0)
            .map(|(address, _)| address)
            .unwrap_or_default()
    }

    pub fn ip_packet(&self) -> &[u8] {
        &self.0[HARD_HEADER_LEN..]
    }

    fn into_packet(mut self) -> Packet {
        self.0.pull::<HARD_HEADER_LEN>();
        Packet(self.0)
    }
}

struct Entry {
    packet: Queued,
    neighbour: IpAddr,
    weight: usize,
    expiry: Option<Instant>,
}

/// One queue for all neighbours, oldest first. It is almost always empty.
pub(super) struct Queue {
    entries: VecDeque<Entry>,
    weight: usize,
    /// Whether a packet lacked only room, so that the next poll must try again.
    pub may_move: bool,
}

impl Queue {
    pub fn new(capacity: usize) -> Self {
        Self {
            entries: VecDeque::with_capacity(capacity),
            weight: 0,
            may_move: false,
        }
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn has_any_for(&self, neighbour: IpAddr) -> bool {
        self.has_any_behind(0, neighbour)
    }

    /// Whether a packet for `neighbour` is behind the first `skipped` entries.
    fn has_any_behind(&self, skipped: usize, neighbour: IpAddr) -> bool {
        let mut behind = self.entries.range(skipped..).rev();
        behind.any(|entry| entry.neighbour == neighbour)
    }

    fn weight_for(&self, neighbour: IpAddr) -> usize {
        self.entries
            .iter()
            .filter(|entry| entry.neighbour == neighbour)
            .map(|entry| entry.weight)
            .sum()
    }

    fn pop(&mut self) -> Option<Entry> {
        self.entries
            .pop_front()
            .inspect(|entry| self.weight -= entry.weight)
    }

    fn push(&mut self, entry: Entry) {
        self.weight += entry.weight;
        self.entries.push_back(entry);
    }
}

impl DataPath {
    /// Queues a packet. If its neighbour's share is full, it is handed back or, once the wait is
    /// `overdue`, dropped.
    pub(super) fn wait(
        &mut self,
        packet: Packet,
        neighbour: IpAddr,
        overdue: bool,
    ) -> Result<(), Packet> {
        if self.waiting.weight_for(neighbour) >= self.sizes.waiting / SHARES {
            if !overdue {
                return Err(packet);
            }
            self.count_drop(DropReason::PendingFull);
            return Ok(());
        }
        let weight = if self.pools.large.owns(&packet.0) {
            self.sizes.large_weight
        } else {
            1
        };
        while self.waiting.weight + weight > self.sizes.waiting && self.waiting.pop().is_some() {
            self.count_drop(DropReason::PendingFull);
        }
        let expiry = (self.is_interface).then(|| self.clock.now() + INTERFACE_WAIT_LIMIT);
        self.enqueue(packet, neighbour, weight, expiry);
        self.await_expiry();
        Ok(())
    }

    /// Sends or drops the packets whose wait is over. Returns how many.
    pub(super) fn release_waiting(&mut self) -> usize {
        let before = self.waiting.len();
        self.waiting.may_move = false;
        let now = (self.is_interface && before > 0).then(|| self.clock.now());
        for unseen in (0..before).rev() {
            let Some(Entry {
                packet,
                neighbour,
                weight,
                expiry,
            }) = self.waiting.pop()
            else {
                break;
            };
            if expiry.is_some() && now >= expiry {
                self.count_drop(DropReason::Expired);
                continue;
            }
            let packet = packet.into_packet();
            match self
                .way_to(neighbour)
                .unwrap_or(Way::Closed(DropReason::Unresolved))
            {
                // A small packet may fit where a large one did not, but must not overtake it.
                Way::Open(..) if self.waiting.has_any_behind(unseen, neighbour) => {
                    self.enqueue(packet, neighbour, weight, expiry);
                }
                Way::Open(host, hop) => {
                    if let Err(packet) = self.forward(host, &hop, packet) {
                        self.waiting.may_move = true;
                        self.enqueue(packet, neighbour, weight, expiry);
                    }
                }
                Way::Pending { .. } => self.enqueue(packet, neighbour, weight, expiry),
                Way::Closed(reason) => self.count_drop(reason),
            }
        }
        self.await_expiry();
        before - self.waiting.len()
    }

    fn await_expiry(&mut self) {
        if let Some(expiry) = self.waiting.entries.front().and_then(|entry| entry.expiry) {
            self.waiting.may_move |= !self.set_alarm(expiry);
        }
    }

    fn enqueue(
        &mut self,
        packet: Packet,
        neighbour: IpAddr,
        weight: usize,
        expiry: Option<Instant>,
    ) {
        let peer = match self.neighbours.get(&neighbour) {
            Some(Resolution::Known { host, .. }) => self.peers.get(host),
            _ => None,
        };
        match Queued::new(
            packet,
            peer.map(|peer| peer.view.address).unwrap_or_default(),
        ) {
            Some(packet) => self.waiting.push(Entry {
                packet,
                neighbour,
                weight,
                expiry,
            }),
            None => self.count_drop(DropReason::SendFailed),
        }
    }
}
