//! Receiving: checking what arrived, and keeping the receive queues full.

use std::net::IpAddr;

use bnxt_diag::{Class, CompletionStatus, Counter, Direction, DropReason, Probe};
use bnxt_dma::Pool;
use bnxt_driver::queues::Receipt;
use bnxt_ipoib::header::{
    self, CONNECTED_MTU, GRH_LEN, HARD_HEADER_LEN, HEADER_LEN, HardHeader, Header,
    RC_RECEIVE_OFFSET, UD_RECEIVE_OFFSET,
};
use bnxt_ipoib::ip::IPV4_HEADER_LEN;
use bnxt_ipoib::{Admission, LinkAddress};
use zerocopy::{transmute, transmute_mut};

use super::send::KEEPALIVE_ID;
use super::{DataPath, POLL_BUDGET};
use crate::Packet;
use crate::ipoib::sizes::{COPY_RESERVE, ReceiveSizes, Sizes};
use crate::lane::{Failed, Handle, Receiver, Sink};
use crate::pools::{Pools, SMALL_PAYLOAD};

/// A shorter packet from a connection is copied, so that it does not tie up a large buffer.
const COPYBREAK: usize = 256;
/// Room above the backlog for packets that this core sends to itself.
const MAX_LOOPED_BACK: usize = 64;
/// Buffers are posted once this fraction of a queue is empty, which saves doorbells.
const REFILL_FRACTION: u32 = 8;
const MAX_REFILL_THRESHOLD: u32 = 16;
/// The reasons for which the sink may drop a packet, in the order of its counts.
const REASONS: [DropReason; 6] = [
    DropReason::Malformed,
    DropReason::UnsupportedProtocol,
    DropReason::NotAllowed,
    DropReason::Flushed,
    DropReason::SendFailed,
    DropReason::ReceiveFailed,
];

pub(super) struct Inbound {
    /// Waiting for the application. Never grown: what may be posted fits.
    pub packets: Vec<Packet>,
    /// Whether a receive queue was left short, so that an idle poll must try again.
    pub lacks_buffers: bool,
    admission: Admission,
    /// The last sender that was admitted.
    last_source: Option<IpAddr>,
    /// Counted here, as the lane lends its probe to nobody while it polls.
    bytes: u64,
    drops: Option<[u64; REASONS.len()]>,
}

impl Inbound {
    pub fn new(admission: Admission, sizes: Sizes) -> Self {
        let room = |sizes: ReceiveSizes| sizes.backlog + sizes.depth as usize;
        let capacity =
            room(sizes.datagram_receives) + room(sizes.shared_receives) + MAX_LOOPED_BACK;
        Self {
            packets: Vec::with_capacity(capacity),
            lacks_buffers: false,
            admission,
            last_source: None,
            bytes: 0,
            drops: None,
        }
    }

    #[inline(always)]
    pub fn sink<'a>(&'a mut self, pools: &'a Pools) -> impl Sink {
        Intake {
            inbound: self,
            small: &pools.small,
        }
    }

    #[inline(always)]
    pub fn publish(&mut self, probe: &Probe) {
        probe.add(Counter::RxBytes, std::mem::take(&mut self.bytes));
        if self.drops.is_some() {
            self.publish_drops(probe);
        }
    }

    #[cold]
    fn publish_drops(&mut self, probe: &Probe) {
        let counts = self.drops.take().into_iter().flatten();
        REASONS
            .into_iter()
            .zip(counts)
            .for_each(|(reason, count)| probe.dropped(reason, count));
    }

    #[cold]
    fn count_drop(&mut self, reason: DropReason) {
        if let Some(index) = REASONS.iter().position(|&listed| listed == reason) {
            self.drops.get_or_insert_default()[index] += 1;
        }
    }

    /// Leaves the window of a datagram on its IP packet.
    #[inline(always)]
    fn open_datagram(
        &mut self,
        packet: &mut bnxt_dma::Packet,
        receipt: &Receipt,
    ) -> Result<(), DropReason> {
        const HEADERS: usize = GRH_LEN + HEADER_LEN;
        let start = packet
            .first_chunk_mut::<{ HEADERS + IPV4_HEADER_LEN }>()
            .ok_or(DropReason::Malformed)?;
        let source = receipt.source_address(start.first_chunk().ok_or(DropReason::Malformed)?);
        if self.last_source != Some(source) {
            self.admit(source)?;
        }
        // The pseudo header overwrites the source, so this comes second.
        let hard_header = start[..HEADERS]
            .last_chunk_mut()
            .ok_or(DropReason::Malformed)?;
        accept(hard_header)?;
        packet.pull::<HEADERS>();
        Ok(())
    }

    #[cold]
    fn admit(&mut self, source: IpAddr) -> Result<(), DropReason> {
        if !self.admission.admits(source.into()) {
            return Err(DropReason::NotAllowed);
        }
        self.last_source = Some(source);
        Ok(())
    }
}

/// Checks the EtherType, and zeroes the pseudo header in front of it.
#[inline(always)]
fn accept(bytes: &mut [u8; HARD_HEADER_LEN]) -> Result<(), DropReason> {
    let HardHeader {
        destination,
        header,
    } = transmute_mut!(bytes);
    if !(header.is(header::IPV4) || header.is(header::IPV6)) {
        return Err(DropReason::UnsupportedProtocol);
    }
    *destination = LinkAddress::default();
    Ok(())
}

/// Leaves the window of a connection's message on its IP packet, in a small buffer if it is short.
#[inline(always)]
fn open_message(packet: &mut bnxt_dma::Packet, small: &Pool) -> Result<(), DropReason> {
    if packet.len() < HEADER_LEN + IPV4_HEADER_LEN {
        return Err(DropReason::Malformed);
    }
    if packet.len() < COPYBREAK
        && small.free() > COPY_RESERVE
        && let Some(mut copy) = small.alloc()
        && copy.set_window(RC_RECEIVE_OFFSET, packet.len())
    {
        copy.copy_from_slice(packet);
        *packet = copy;
    }
    packet
        .push::<{ LinkAddress::LEN }>()
        .ok_or(DropReason::Malformed)?;
    accept(packet.first_chunk_mut().ok_or(DropReason::Malformed)?)?;
    packet.pull::<HARD_HEADER_LEN>();
    Ok(())
}

struct Intake<'a> {
    inbound: &'a mut Inbound,
    small: &'a Pool,
}

impl Sink for Intake<'_> {
    #[inline(always)]
    fn received(&mut self, _: Handle, _: u64, receipt: &Receipt, packet: Option<bnxt_dma::Packet>) {
        let Some(mut packet) = packet else { return };
        let opened = match receipt.source_qpn {
            Some(_) => self.inbound.open_datagram(&mut packet, receipt),
            // A keepalive.
            None if packet.is_empty() => return,
            None => open_message(&mut packet, self.small),
        };
        match opened {
            Ok(()) => {
                self.inbound.bytes += packet.len() as u64;
                self.inbound.packets.push(Packet(packet));
            }
            Err(reason) => self.inbound.count_drop(reason),
        }
    }

    fn failed(&mut self, _: Handle, failure: Failed) {
        match (failure.direction, failure.status.class()) {
            (Direction::Send, _) if failure.id == KEEPALIVE_ID => {}
            (Direction::Send, Class::Flush) => self.inbound.count_drop(DropReason::Flushed),
            (Direction::Send, _) => self.inbound.count_drop(DropReason::SendFailed),
            (Direction::Receive, Class::Flush) => {}
            (Direction::Receive, _) => self.inbound.count_drop(DropReason::ReceiveFailed),
        }
    }

    #[inline(always)]
    fn sent(&mut self, _: Handle, _: u64, _: u8, _: Option<bnxt_dma::Packet>) {}

    /// The agent hears of it too, and says what happens next.
    fn closed(&mut self, _: Handle, _: CompletionStatus) {}
}

impl DataPath {
    /// Moves as many received packets as fit, without growing `batch`.
    #[inline]
    pub(in crate::ipoib) fn recv(&mut self, batch: &mut Vec<Packet>) -> usize {
        let packets = &mut self.inbound.packets;
        let count = packets.len().min(batch.capacity() - batch.len());
        if count == packets.len() {
            batch.append(packets);
        } else {
            batch.extend(packets.drain(..count));
        }
        count
    }

    pub(in crate::ipoib) fn recv_one(&mut self) -> Option<Packet> {
        (!self.inbound.packets.is_empty()).then(|| self.inbound.packets.remove(0))
    }

    #[inline(always)]
    pub(super) fn reap(&mut self) -> usize {
        let first_new = self.inbound.packets.len();
        let work = self.lane.poll(POLL_BUDGET, self.inbound.sink(&self.pools));
        if work > 0 {
            self.lane.publish();
            let probe = self.lane.probe();
            let arrived = &self.inbound.packets[first_new..];
            probe.add(Counter::RxPackets, arrived.len() as u64);
            if probe.capturing() {
                arrived
                    .iter()
                    .for_each(|packet| capture(probe, LinkAddress::default(), packet));
            }
            self.inbound.publish(probe);
        }
        work
    }

    /// Delivers a packet that this core has made, or hands it back if the backlog is too long.
    pub(super) fn loop_back(&mut self, packet: Packet) -> Result<(), Packet> {
        let limit = self.sizes.datagram_receives.backlog + MAX_LOOPED_BACK;
        if self.inbound.packets.len() >= limit {
            return Err(packet);
        }
        self.inbound.packets.push(packet);
        Ok(())
    }

    /// Posts receive buffers, and keeps from the application those that are still lacking: two
    /// hosts that spent all theirs on sending would wait for each other for ever.
    #[inline]
    pub(super) fn refill(&mut self) {
        let Pools {
            small,
            large,
            small_reserve,
            large_reserve,
        } = &*self.pools;
        let backlog = self.inbound.packets.len();
        let mut lacks_buffers = false;
        let mut top_up =
            |queue: Option<Receiver>, sizes: ReceiveSizes, pool: &Pool, spared, offset, len| {
                let Some(mut queue) = queue else { return 0 };
                let threshold = (sizes.depth / REFILL_FRACTION).clamp(1, MAX_REFILL_THRESHOLD);
                if queue.room() >= threshold && backlog < sizes.backlog {
                    queue.fill(pool, offset, len, pool.free().saturating_sub(spared) as u32);
                }
                lacks_buffers |= queue.room() >= threshold;
                // The backlog's buffers come back as it is read.
                (queue.room() as usize).saturating_sub(backlog)
            };
        let (queue, sizes) = (
            self.lane.catch_up().receiver(self.datagram_qp),
            self.sizes.datagram_receives,
        );
        let lacking = top_up(
            queue,
            sizes,
            small,
            COPY_RESERVE,
            UD_RECEIVE_OFFSET,
            GRH_LEN + SMALL_PAYLOAD,
        );
        small_reserve.set(lacking + COPY_RESERVE);
        if let Some(srq) = self.srq {
            let (queue, sizes) = (
                self.lane.catch_up().shared_receiver(srq),
                self.sizes.shared_receives,
            );
            large_reserve.set(top_up(
                queue,
                sizes,
                large,
                0,
                RC_RECEIVE_OFFSET,
                HEADER_LEN + CONNECTED_MTU,
            ));
        }
        self.inbound.lacks_buffers = lacks_buffers;
    }

    pub(super) fn posted_receives(&mut self) -> usize {
        let Sizes {
            datagram_receives,
            shared_receives,
            ..
        } = self.sizes;
        let posted = |queue: Option<Receiver>, depth| queue.map_or(0, |queue| depth - queue.room());
        let shared = posted(
            self.srq
                .and_then(|srq| self.lane.catch_up().shared_receiver(srq)),
            shared_receives.depth,
        );
        (shared
            + posted(
                self.lane.catch_up().receiver(self.datagram_qp),
                datagram_receives.depth,
            )) as usize
    }
}

/// Records an IP packet for `pmd-ctl capture`.
#[cold]
pub(super) fn capture(probe: &Probe, destination: LinkAddress, packet: &[u8]) {
    probe.capture(
        &transmute!(destination),
        Header::of_packet(packet).ether_type(),
        packet,
    );
}
