//! Posting packets whose next hop is known.

use std::net::IpAddr;

use bnxt_diag::{Counter, DropReason};
use bnxt_dma::SpaceId;
use bnxt_driver::queues::{Destination, Operation, Request};
use bnxt_ipoib::header::{HARD_HEADER_LEN, HardHeader, Header, PSEUDO_HEADER_LEN};
use bnxt_ipoib::{LinkAddress, ip};
use zerocopy::transmute;

use super::DataPath;
use super::receive::capture;
use crate::Packet;
use crate::ipoib::sizes::CONNECTION_SEND_DEPTH;
use crate::poller::{QueueHandle, Sender};
use crate::pools::SMALL_PAYLOAD;

/// One call stops when this many packets have found no room.
pub(super) const MAX_REFUSED: usize = 256;
/// The most QPs whose doorbells are put off until the end of a batch.
pub(super) const MAX_UNRUNG: usize = 64;

const PACKET_ID: u64 = 0;
pub(super) const KEEPALIVE_ID: u64 = 1;

/// The QP and the address that reach a peer.
#[derive(Clone, Copy, Debug)]
pub(super) struct Hop {
    pub qp: QueueHandle,
    /// `None` on a connection.
    pub datagram: Option<Destination>,
    /// For the pseudo header.
    pub address: LinkAddress,
    pub mtu: usize,
}

/// The hop to the last destination, for its small packets.
#[derive(Clone, Copy, Debug)]
pub(super) struct Shortcut {
    pub destination: IpAddr,
    pub hop: Hop,
}

impl Shortcut {
    #[inline(always)]
    pub fn serves(&self, packet: &[u8]) -> bool {
        packet.len() <= self.longest() && ip::destination(packet) == Some(self.destination)
    }

    /// Large packets take the slow path, which limits how many buffers one peer can tie up.
    #[inline(always)]
    fn longest(&self) -> usize {
        self.hop.mtu.min(SMALL_PAYLOAD)
    }
}

impl DataPath {
    /// Takes from `batch` all that there is room for.
    #[inline]
    pub(in crate::ipoib) fn send(&mut self, batch: &mut Vec<Packet>) {
        if batch.is_empty() {
            return;
        }
        self.stop_shortcut_if_capturing();
        loop {
            self.send_run(batch);
            if batch.is_empty() || self.refused.len() == MAX_REFUSED {
                break;
            }
            if let Err(packet) = self.route(batch.remove(0)) {
                self.refused.push(packet);
            }
        }
        self.ring();
        if !self.refused.is_empty() {
            batch.splice(..0, self.refused.drain(..));
        }
    }

    pub(in crate::ipoib) fn send_one(&mut self, packet: Packet) -> Result<(), Packet> {
        self.stop_shortcut_if_capturing();
        let outcome = match self.last.filter(|last| last.serves(&packet)) {
            Some(last) => self
                .post(&last.hop, packet)
                .or_else(|packet| self.route(packet)),
            None => self.route(packet),
        };
        self.ring();
        outcome
    }

    #[inline(always)]
    fn stop_shortcut_if_capturing(&mut self) {
        if self.poller.probe().capturing() {
            self.last = None;
        }
    }

    /// Posts the packets at the front of `batch` that go where the last one went.
    #[inline(always)]
    fn send_run(&mut self, batch: &mut Vec<Packet>) {
        let Some(last) = &self.last else { return };
        let Some(mut sender) = self.poller.sender(last.hop.qp) else {
            return;
        };
        let fitting = batch.len().min(sender.room() as usize);
        let (packets, space) = (&mut batch[..fitting], sender.space());
        let (count, bytes) = match last.destination {
            IpAddr::V4(to) => frame_run(packets, last, space, move |packet| {
                ip::ipv4_destination(packet) == Some(to)
            }),
            IpAddr::V6(to) => frame_run(packets, last, space, move |packet| {
                ip::ipv6_destination(packet) == Some(to)
            }),
        };
        match last.hop.datagram {
            Some(to) => {
                sender.post_checked(batch, count, move || Request::new(Operation::Datagram(to)))
            }
            None => sender.post_checked(batch, count, || Request::new(Operation::Send)),
        }
        sender.count_bytes((bytes + count * (HARD_HEADER_LEN - PSEUDO_HEADER_LEN)) as u64);
        count_sent(&sender, bytes);
        // At the end of a batch for one QP, dropping the sender rings.
        if !batch.is_empty() || !self.unrung.is_empty() {
            put_off(&mut self.unrung, last.hop.qp, sender);
        }
    }

    /// Posts a packet that fits the hop, or hands it back if the QP has no room. Call
    /// [`ring`](Self::ring) afterwards.
    pub(super) fn post(&mut self, hop: &Hop, packet: Packet) -> Result<(), Packet> {
        let least_room = match hop.datagram {
            None => CONNECTION_SEND_DEPTH.saturating_sub(self.window(packet.len())),
            Some(_) => 0,
        };
        let Some(mut sender) = self
            .poller
            .sender(hop.qp)
            .filter(|sender| sender.room() > least_room)
        else {
            return Err(packet);
        };
        if sender.probe().capturing() {
            capture(sender.probe(), hop.address, &packet);
        }
        let (header, len) = (Header::of_packet(&packet), packet.len());
        let request = Request::new(hop.datagram.map_or(Operation::Send, Operation::Datagram));
        let headers = HardHeader {
            destination: hop.address,
            header,
        };
        let Packet(mut packet) = packet;
        if frame(&mut packet, headers) && sender.post(&request, PACKET_ID, packet).is_ok() {
            count_sent(&sender, len);
        } else {
            // Its buffer is another device's.
            sender.probe().dropped(DropReason::SendFailed, 1);
        }
        put_off(&mut self.unrung, hop.qp, sender);
        Ok(())
    }

    /// Rings each doorbell that was put off.
    #[inline(always)]
    pub(super) fn ring(&mut self) {
        while let Some(qp) = self.unrung.pop() {
            if let Some(sender) = self.poller.sender(qp) {
                sender.resume();
            }
        }
    }

    /// Sends an empty message, unless outstanding sends already test the connection.
    pub(super) fn send_keepalive(&mut self, qp: QueueHandle) {
        if let Some(mut sender) = self
            .poller
            .sender(qp)
            .filter(|sender| sender.room() == CONNECTION_SEND_DEPTH)
        {
            let _ = sender.post_inline(&Request::new(Operation::Send), KEEPALIVE_ID, &[]);
        }
    }
}

/// Puts the headers on the first packets, for as long as the shortcut serves them. Returns how
/// many those are, and their bytes.
#[inline(never)]
fn frame_run(
    packets: &mut [Packet],
    shortcut: &Shortcut,
    space: SpaceId,
    goes_there: impl Fn(&[u8]) -> bool,
) -> (usize, usize) {
    let headers = HardHeader {
        destination: shortcut.hop.address,
        header: Header::of(shortcut.destination),
    };
    let (longest, mut bytes) = (shortcut.longest(), 0);
    for (index, Packet(packet)) in packets.iter_mut().enumerate() {
        let len = packet.len();
        if !(len <= longest
            && packet.space() == space
            && goes_there(packet)
            && frame(packet, headers))
        {
            return (index, bytes);
        }
        bytes += len;
    }
    (packets.len(), bytes)
}

/// Puts both headers on and pulls the pseudo header. False if the buffer has no room for them.
#[inline(always)]
fn frame(packet: &mut bnxt_dma::Packet, headers: HardHeader) -> bool {
    let room = packet.push_and_pull::<HARD_HEADER_LEN, PSEUDO_HEADER_LEN>();
    room.map(|room| *room = transmute!(headers)).is_some()
}

#[inline(always)]
fn count_sent(sender: &Sender, bytes: usize) {
    sender
        .probe()
        .add(Counter::TxPackets, sender.count().into());
    sender.probe().add(Counter::TxBytes, bytes as u64);
}

/// Leaves the doorbell for later, or with too many left already, lets the sender ring it.
fn put_off(unrung: &mut Vec<QueueHandle>, qp: QueueHandle, sender: Sender) {
    if unrung.iter().rev().any(|&listed| listed == qp) {
        sender.pause();
    } else if sender.count() > 0 && unrung.len() < MAX_UNRUNG {
        unrung.push(qp);
        sender.pause();
    }
}
