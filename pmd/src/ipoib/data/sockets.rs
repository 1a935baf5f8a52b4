//! Sorting received packets into UDP sockets, and the checks of a socket's send.

use std::net::IpAddr;
use std::time::Duration;

use bnxt_diag::DropReason;
use bnxt_ipoib::header::HEADER_LEN;
use bnxt_ipoib::ip::reassembly::{Outcome, Reassembly, UdpFragment};
use bnxt_ipoib::ip::udp;
use bnxt_ipoib::link::{PeerView, Resolution, Transport};
use bnxt_ipoib::{Destination, Routes};

use super::DataPath;
use super::ports::{PortTable, Source};
use crate::{Packet, UdpDatagram};

/// How long a full backlog may go unread before it is taken that only the sockets are read.
const UNREAD_LIMIT: Duration = Duration::from_millis(10);
/// The datagram MTU on 1,500-byte Ethernet. It is assumed of a peer that is not known yet, so that a
/// first short datagram need not be offered twice.
const USUAL_LEAST_MTU: usize = 1024 - HEADER_LEN;

/// What a core has once it has bound a port.
#[derive(Default)]
pub(super) struct Sockets {
    ports: PortTable,
    reassembly: Reassembly,
    /// Swapped with the new part of the backlog while that is sorted.
    unsorted: Vec<Packet>,
}

/// What is known of the path to a destination.
pub(in crate::ipoib) enum Limit {
    /// Packets up to this length will fit.
    Mtu(usize),
    /// The neighbour is being asked for.
    Pending,
    NoAnswer,
    NoRoute,
}

impl DataPath {
    pub(in crate::ipoib) fn port_table(&mut self) -> PortTable {
        let sockets = self.sockets.get_or_insert_default();
        sockets.unsorted.reserve(self.inbound.packets.capacity());
        self.sorts_packets = true;
        sockets.ports.clone()
    }

    /// Takes the sockets' datagrams out of the backlog, from `first_new` on.
    pub(super) fn take_datagrams(&mut self, first_new: usize) {
        let Some(mut sockets) = self.sockets.take() else {
            return;
        };
        if !sockets.ports.is_empty() {
            let mut unsorted = std::mem::take(&mut sockets.unsorted);
            unsorted.extend(self.inbound.packets.drain(first_new..));
            for packet in unsorted.drain(..) {
                let other = self.deliver(&mut sockets, packet);
                self.inbound.packets.extend(other);
            }
            sockets.unsorted = unsorted;
        }
        self.sockets = Some(sockets);
        self.watch_reassembly();
    }

    /// Hands back a packet that is for no socket.
    fn deliver(&self, sockets: &mut Sockets, packet: Packet) -> Option<Packet> {
        let Sockets {
            ports, reassembly, ..
        } = sockets;
        let routes = self.routes();
        let is_queued = if let Some(to) = udp::destination(&packet) {
            if !(ports.wants(to.ip(), to.port()) && is_for_us(routes, to.ip())) {
                return Some(packet);
            }
            let (source, pool) = if self.pools.large.owns(&packet.0) {
                (Source::LargePool, &self.pools.large)
            } else {
                (Source::SmallPool, &self.pools.small)
            };
            let Ok(datagram) = UdpDatagram::parse(packet) else {
                self.count_drop(DropReason::BadChecksum);
                return None;
            };
            ports.push(datagram, source, pool.free())
        } else {
            let fragment = UdpFragment::parse(&packet);
            let Some(fragment) = fragment.filter(|it| is_for_us(routes, it.destination())) else {
                return Some(packet);
            };
            let wants_port = |port| ports.wants(fragment.destination(), port);
            match reassembly.add(&fragment, wants_port, self.clock.now()) {
                Outcome::Taken => true,
                Outcome::Unwanted => return Some(packet),
                Outcome::Whole(headers, buffer) => {
                    let datagram = UdpDatagram::reassembled(headers, buffer);
                    ports.push(datagram, Source::Reassembly, reassembly.free_buffers())
                }
            }
        };
        if !is_queued {
            self.count_drop(DropReason::SocketFull);
        }
        None
    }

    pub(super) fn expire_fragments(&mut self) {
        if let Some(sockets) = &mut self.sockets {
            sockets.reassembly.expire(self.clock.now());
            self.watch_reassembly();
        }
    }

    /// Counts the datagrams that were given up, and asks to be woken for the next.
    fn watch_reassembly(&mut self) {
        let Some(Sockets { reassembly, .. }) = self.sockets.as_deref_mut() else {
            return;
        };
        (self.poller.probe()).dropped(DropReason::Reassembly, reassembly.take_lost());
        if let Some(expiry) = reassembly.next_expiry() {
            self.set_alarm(expiry);
        }
    }

    /// A full backlog stops receiving and looping back. So that it cannot starve the sockets of a
    /// program that reads nothing else, this drops one that goes unread.
    #[cold]
    #[inline(never)]
    pub(super) fn drop_unread_backlog(&mut self) {
        let is_full = self.inbound.packets.len() >= self.sizes.least_backlog().max(1);
        if !is_full || (self.sockets.as_ref()).is_none_or(|sockets| sockets.ports.is_empty()) {
            return;
        }
        let now = self.clock.now();
        let since = *self.inbound.unread_since.get_or_insert(now);
        if now < since + UNREAD_LIMIT {
            // Without an alarm, each poll must look again.
            self.inbound.lacks_buffers |= !self.set_alarm(since + UNREAD_LIMIT);
        } else {
            let dropped = self.inbound.packets.drain(..).count() as u64;
            self.poller.probe().dropped(DropReason::NotForUs, dropped);
            self.refill();
        }
    }

    /// Whether a packet of `len` bytes can reach `destination` in one piece.
    pub(in crate::ipoib) fn limit_for(&mut self, destination: IpAddr, len: usize) -> Limit {
        let mtu = self.mtu();
        let last = self.last.filter(|last| last.destination == destination);
        let path_mtu = match (last, self.routes().lookup(destination)) {
            _ if self.routes().source_for(destination).is_none() => return Limit::NoRoute,
            (_, Destination::Unreachable) => return Limit::NoRoute,
            (Some(last), _) => last.hop.mtu,
            (_, Destination::Local) => mtu,
            (_, Destination::Group(_)) => self.least_mtu(|view| view.datagram_mtu),
            (_, Destination::Neighbour(next_hop)) => {
                return self.limit_for_neighbour(next_hop, len);
            }
        };
        Limit::Mtu(path_mtu.min(mtu))
    }

    fn limit_for_neighbour(&mut self, next_hop: IpAddr, len: usize) -> Limit {
        let mtu = self.mtu();
        let unicast_mtu = |view: &PeerView| match view.transport {
            Transport::Connected { mtu: agreed, .. } => agreed.min(mtu),
            _ => view.datagram_mtu.min(mtu),
        };
        let resolution = self.use_entry(next_hop);
        if let Some(Resolution::Known { host, .. }) = resolution
            && let Some(peer) = self.peers.get(&host)
        {
            return match peer.view.transport {
                Transport::Unreachable | Transport::Connecting { overdue: true } => Limit::NoAnswer,
                Transport::Datagram | Transport::Connected { .. } => {
                    Limit::Mtu(unicast_mtu(&peer.view))
                }
                _ if len > mtu || len <= unicast_mtu(&peer.view) => Limit::Mtu(mtu),
                // Either host may have no room for the connection that this needs.
                _ => {
                    self.way_to_host(host);
                    Limit::Pending
                }
            };
        }
        if matches!(resolution, Some(Resolution::Pending { overdue: true })) {
            return Limit::NoAnswer;
        }
        if len > mtu || len <= self.least_mtu(unicast_mtu).min(USUAL_LEAST_MTU) {
            return Limit::Mtu(mtu);
        }
        if resolution.is_none() {
            self.start_resolving(next_hop);
        }
        Limit::Pending
    }

    /// The smallest of the peers' MTUs, or with no peer, that of this host's datagrams.
    fn least_mtu(&self, mtu_of: impl Fn(&PeerView) -> usize) -> usize {
        let mtus = self.peers.values().map(|peer| mtu_of(&peer.view));
        mtus.min().unwrap_or(self.datagram_mtu)
    }
}

fn is_for_us(routes: &Routes, address: IpAddr) -> bool {
    matches!(
        routes.lookup(address),
        Destination::Local | Destination::Group(_)
    )
}
