//! Checking what has arrived, and keeping it for the application.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::time::Instant;

use bnxt_diag::{Class, CompletionStatus, Counter, Direction, DropReason, Probe};
use bnxt_dma::Pool;
use bnxt_driver::queues::{Opcode, RecvCompletion};
use bnxt_ipoib::LinkAddress;
use bnxt_ipoib::header::{
    self, GRH_LEN, HARD_HEADER_LEN, HEADER_LEN, HardHeader, Header, RC_RECEIVE_OFFSET,
};
use bnxt_ipoib::ip::IPV4_HEADER_LEN;
use zerocopy::{transmute, transmute_mut};

use super::send::KEEPALIVE_ID;
use super::{DataPath, POLL_BUDGET};
use crate::Packet;
use crate::ipoib::live::Tables;
use crate::ipoib::sizes::{COPY_RESERVE, ReceiveSizes, Sizes};
use crate::poller::{Failed, QueueHandle, Sink};
use crate::pools::Pools;

/// A shorter packet from a connection is copied, so that it does not tie up a large buffer.
const COPYBREAK: usize = 256;
/// Room above the backlog for packets that this core sends to itself.
const MAX_LOOPED_BACK: usize = 64;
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
    /// Whether the control path may have sent notices, or work is unreported.
    pub is_woken: bool,
    /// When the backlog was first found full, unless it has been read since.
    pub unread_since: Option<Instant>,
    tables: Arc<Tables>,
    /// The last sender that was admitted, for each family.
    last_ipv4: u64,
    last_ipv6: Option<Ipv6Addr>,
    /// Counted here, as the poller lends its probe to nobody while it polls.
    bytes: u64,
    drops: Option<[u64; REASONS.len()]>,
}

impl Inbound {
    pub fn new(tables: Arc<Tables>, sizes: Sizes) -> Self {
        let room = |sizes: ReceiveSizes| sizes.backlog + sizes.depth as usize;
        let capacity =
            room(sizes.datagram_receives) + room(sizes.shared_receives) + MAX_LOOPED_BACK;
        Self {
            packets: Vec::with_capacity(capacity),
            lacks_buffers: false,
            is_woken: false,
            unread_since: None,
            tables,
            last_ipv4: u64::MAX,
            last_ipv6: None,
            bytes: 0,
            drops: None,
        }
    }

    pub fn set_tables(&mut self, tables: Arc<Tables>) {
        (self.tables, self.last_ipv4, self.last_ipv6) = (tables, u64::MAX, None);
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
        receipt: &RecvCompletion,
    ) -> Result<(), DropReason> {
        const HEADERS_LEN: usize = GRH_LEN + HEADER_LEN;
        if packet.len() < HEADERS_LEN + IPV4_HEADER_LEN {
            return Err(DropReason::Malformed);
        }
        let headers = packet.pull::<HEADERS_LEN>().ok_or(DropReason::Malformed)?;
        let grh = headers.first_chunk().ok_or(DropReason::Malformed)?;
        let is_last_sender = match receipt.source_address(grh) {
            IpAddr::V4(source) => self.last_ipv4 == ipv4_key(source),
            IpAddr::V6(source) => self.last_ipv6 == Some(source),
        };
        if !is_last_sender {
            std::hint::cold_path();
            self.admit(receipt.source_address(grh))?;
        }
        // The pseudo header overwrites the source, so this comes second.
        accept(headers.last_chunk_mut().ok_or(DropReason::Malformed)?)
    }

    fn admit(&mut self, source: IpAddr) -> Result<(), DropReason> {
        match source {
            _ if !self.tables.admission.admits(source.into()) => {
                return Err(DropReason::NotAllowed);
            }
            IpAddr::V4(source) => self.last_ipv4 = ipv4_key(source),
            IpAddr::V6(source) => self.last_ipv6 = Some(source),
        }
        Ok(())
    }
}

/// Wider than an address, so that "none yet" needs no test of its own.
#[inline(always)]
fn ipv4_key(address: Ipv4Addr) -> u64 {
    u32::from_ne_bytes(address.octets()).into()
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
    packet.pull::<HEADER_LEN>();
    let headers = packet.push_and_pull::<HARD_HEADER_LEN, HARD_HEADER_LEN>();
    accept(headers.ok_or(DropReason::Malformed)?)
}

struct Intake<'a> {
    inbound: &'a mut Inbound,
    small: &'a Pool,
}

impl Sink for Intake<'_> {
    #[inline(always)]
    fn received(
        &mut self,
        _: QueueHandle,
        _: u64,
        receipt: &RecvCompletion,
        packet: Option<bnxt_dma::Packet>,
    ) {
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

    fn failed(&mut self, _: QueueHandle, failure: Failed) {
        match (failure.direction, failure.status.class()) {
            (Direction::Send, _) if failure.id == KEEPALIVE_ID => {}
            (Direction::Send, Class::Flush) => self.inbound.count_drop(DropReason::Flushed),
            (Direction::Send, _) => self.inbound.count_drop(DropReason::SendFailed),
            (Direction::Receive, Class::Flush) => {}
            (Direction::Receive, _) => self.inbound.count_drop(DropReason::ReceiveFailed),
        }
    }

    #[inline(always)]
    fn sent(&mut self, _: QueueHandle, _: u64, _: Opcode, _: Option<bnxt_dma::Packet>) {}

    /// The control path hears of it too, and says what happens next.
    fn closed(&mut self, _: QueueHandle, _: CompletionStatus) {}

    fn woken(&mut self, _: impl FnMut(QueueHandle) -> bool) -> usize {
        self.inbound.is_woken = true;
        0
    }
}

impl DataPath {
    /// Moves as many received packets as fit, without growing `batch`.
    #[inline]
    pub(in crate::ipoib) fn recv(&mut self, batch: &mut Vec<Packet>) -> usize {
        self.inbound.unread_since = None;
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
        self.inbound.unread_since = None;
        (!self.inbound.packets.is_empty()).then(|| self.inbound.packets.remove(0))
    }

    #[inline(always)]
    pub(super) fn reap(&mut self) -> usize {
        let first_new = self.inbound.packets.len();
        let work = self
            .poller
            .poll(POLL_BUDGET, self.inbound.sink(&self.pools));
        if work > 0 {
            self.poller.publish();
            let probe = self.poller.probe();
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
        self.unreported_work += 1;
        self.inbound.is_woken = true;
        self.take_datagrams(self.inbound.packets.len() - 1);
        Ok(())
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
