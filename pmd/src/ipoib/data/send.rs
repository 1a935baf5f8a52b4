//! Posting packets whose way is known.

use std::net::IpAddr;
use std::vec::Drain;

use bnxt_diag::{Counter, DropReason};
use bnxt_driver::queues::{Destination, Operation, Request};
use bnxt_ipoib::header::{HARD_HEADER_LEN, HardHeader, Header, PSEUDO_HEADER_LEN};
use bnxt_ipoib::{LinkAddress, ip};
use zerocopy::transmute;

use super::DataPath;
use super::receive::capture;
use crate::Packet;
use crate::ipoib::sizes::CONNECTION_SEND_DEPTH;
use crate::lane::{Handle, Sender};
use crate::pools::SMALL_PAYLOAD;

/// The most packets that one call takes.
pub(super) const MAX_BATCH: usize = 1024;
/// The most QPs whose doorbells are put off until the end of a batch.
pub(super) const MAX_UNRUNG: usize = 64;

const PACKET_ID: u64 = 0;
pub(super) const KEEPALIVE_ID: u64 = 1;

/// The way to a peer.
#[derive(Clone, Copy, Debug)]
pub(super) struct Hop {
    pub qp: Handle,
    /// `None` on a connection.
    pub datagram: Option<Destination>,
    /// For the pseudo header.
    pub address: LinkAddress,
    pub mtu: usize,
}

/// The way to the last destination, for its small packets.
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

    /// Large packets go the long way, which limits how many buffers one peer can tie up.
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
        let mut rest = batch.drain(..batch.len().min(MAX_BATCH));
        let mut next = rest.next();
        while let Some(packet) = next {
            let unserved = match self.last.filter(|last| last.serves(&packet)) {
                Some(last) => match self.send_run(last, packet, &mut rest) {
                    Ok(following) => {
                        next = following;
                        continue;
                    }
                    Err(packet) => packet,
                },
                None => packet,
            };
            if let Err(packet) = self.route(unserved) {
                self.refused.push(packet);
            }
            next = rest.next();
        }
        drop(rest);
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
        if self.lane.probe().capturing() {
            self.last = None;
        }
    }

    /// Posts `first`, and those after it that go the same way. Returns the packet that follows
    /// them, or `first` as an error if the QP takes nothing.
    #[inline(always)]
    fn send_run(
        &mut self,
        last: Shortcut,
        first: Packet,
        rest: &mut Drain<Packet>,
    ) -> Result<Option<Packet>, Packet> {
        let Some(mut sender) = self
            .lane
            .catch_up()
            .sender(last.hop.qp)
            .filter(|sender| sender.room() > 0)
        else {
            return Err(first);
        };
        let (hop, longest) = (last.hop, last.longest());
        let following = match last.destination {
            IpAddr::V4(to) => {
                let serves = |packet: &[u8]| {
                    packet.len() <= longest && ip::ipv4_destination(packet) == Some(to)
                };
                post_run(
                    &mut sender,
                    &hop,
                    Header::of(to.into()),
                    first,
                    rest,
                    serves,
                )
            }
            IpAddr::V6(to) => {
                let serves = |packet: &[u8]| {
                    packet.len() <= longest && ip::ipv6_destination(packet) == Some(to)
                };
                post_run(
                    &mut sender,
                    &hop,
                    Header::of(to.into()),
                    first,
                    rest,
                    serves,
                )
            }
        };
        // At the end of a batch for one QP, dropping the sender rings.
        if following.is_some() || !self.unrung.is_empty() {
            put_off(&mut self.unrung, hop.qp, sender);
        }
        Ok(following)
    }

    /// Posts a packet that fits the hop, or hands it back if the QP has no room. Call
    /// [`ring`](Self::ring) afterwards.
    pub(super) fn post(&mut self, hop: &Hop, packet: Packet) -> Result<(), Packet> {
        let least_room = match hop.datagram {
            None if packet.len() > SMALL_PAYLOAD => {
                CONNECTION_SEND_DEPTH.saturating_sub(self.sizes.large_window)
            }
            _ => 0,
        };
        let Some(mut sender) = self
            .lane
            .catch_up()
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
        if post_one(
            &mut sender,
            &request,
            HardHeader {
                destination: hop.address,
                header,
            },
            packet,
        ) {
            count_sent(&sender, len);
        }
        put_off(&mut self.unrung, hop.qp, sender);
        Ok(())
    }

    /// Rings each doorbell that was put off.
    #[inline(always)]
    pub(super) fn ring(&mut self) {
        while let Some(qp) = self.unrung.pop() {
            if let Some(sender) = self.lane.catch_up().sender(qp) {
                sender.resume();
            }
        }
    }

    /// Sends an empty message, unless the connection is being tested by others already.
    pub(super) fn send_keepalive(&mut self, qp: Handle) {
        if let Some(mut sender) = self
            .lane
            .catch_up()
            .sender(qp)
            .filter(|sender| sender.room() == CONNECTION_SEND_DEPTH)
        {
            let _ = sender.post_inline(&Request::new(Operation::Send), KEEPALIVE_ID, &[]);
        }
    }
}

/// Makes one loop for datagrams and one for connections, so that neither tests which it is.
#[inline(always)]
fn post_run(
    sender: &mut Sender,
    hop: &Hop,
    header: Header,
    first: Packet,
    rest: &mut Drain<Packet>,
    serves: impl Fn(&[u8]) -> bool,
) -> Option<Packet> {
    let hard_header = HardHeader {
        destination: hop.address,
        header,
    };
    match hop.datagram {
        Some(to) => post_while(
            sender,
            Operation::Datagram(to),
            hard_header,
            first,
            rest,
            serves,
        ),
        None => post_while(sender, Operation::Send, hard_header, first, rest, serves),
    }
}

#[inline(always)]
fn post_while(
    sender: &mut Sender,
    operation: Operation,
    hard_header: HardHeader,
    mut packet: Packet,
    rest: &mut Drain<Packet>,
    serves: impl Fn(&[u8]) -> bool,
) -> Option<Packet> {
    let request = Request::new(operation);
    let mut bytes = 0;
    let following = loop {
        let len = packet.len();
        if post_one(sender, &request, hard_header, packet) {
            bytes += len;
        }
        match rest.next() {
            Some(next) if sender.room() > 0 && serves(&next) => packet = next,
            following => break following,
        }
    };
    count_sent(sender, bytes);
    following
}

/// Puts the headers on and posts, given room. False if the packet was dropped, as its buffer is
/// not one of this device's.
#[inline(always)]
fn post_one(
    sender: &mut Sender,
    request: &Request,
    hard_header: HardHeader,
    Packet(mut packet): Packet,
) -> bool {
    let posted = packet
        .push::<HARD_HEADER_LEN>()
        .map(|bytes| *bytes = transmute!(hard_header))
        .is_some()
        && {
            packet.pull::<PSEUDO_HEADER_LEN>();
            sender.post(request, PACKET_ID, packet).is_ok()
        };
    if !posted {
        std::hint::cold_path();
        sender.probe().dropped(DropReason::SendFailed, 1);
    }
    posted
}

#[inline(always)]
fn count_sent(sender: &Sender, bytes: usize) {
    sender
        .probe()
        .add(Counter::TxPackets, sender.count().into());
    sender.probe().add(Counter::TxBytes, bytes as u64);
}

/// Leaves the doorbell for later, or with too many left already, lets the sender ring it.
fn put_off(unrung: &mut Vec<Handle>, qp: Handle, sender: Sender) {
    if unrung.iter().rev().any(|&listed| listed == qp) {
        sender.pause();
    } else if sender.count() > 0 && unrung.len() < MAX_UNRUNG {
        unrung.push(qp);
        sender.pause();
    }
}
