//! Routing a packet that does not go where the last one went.

use std::net::IpAddr;

use bnxt_diag::DropReason;
use bnxt_driver::queues::Destination as DatagramTarget;
use bnxt_ipoib::link::{Resolution, Transport};
use bnxt_ipoib::{Destination, Gid, Q_KEY, ip};

use super::send::{Hop, Shortcut};
use super::{DataPath, MAX_CORE_NEIGHBOURS};
use crate::Packet;
use crate::ipoib::mailbox::{Peer, Request};

/// Whether packets for a neighbour can be posted now.
pub(super) enum Way {
    Open(Gid, Hop),
    /// It must wait. Once the wait is `overdue`, its sender should not be held up.
    Pending {
        overdue: bool,
    },
    Closed(DropReason),
}

impl DataPath {
    /// Sends, queues or drops a packet, or hands it back if it should be offered again.
    #[inline(never)]
    pub(super) fn route(&mut self, packet: Packet) -> Result<(), Packet> {
        self.last = None;
        let Some(destination) = ip::destination(&packet) else {
            let is_ip = matches!(packet.first().map(|byte| byte >> 4), Some(4 | 6) | None);
            self.count_drop(if is_ip {
                DropReason::Malformed
            } else {
                DropReason::UnsupportedProtocol
            });
            return Ok(());
        };
        // It must not overtake one that stays in the batch.
        if self
            .refused
            .iter()
            .rev()
            .any(|earlier| ip::destination(earlier) == Some(destination))
        {
            return Err(packet);
        }
        self.claim_source(&packet);
        let (next_hop, outcome) = match self.routes().lookup(destination) {
            Destination::Neighbour(next_hop) => {
                let outcome = self.route_unicast(packet, destination, next_hop);
                (Some(next_hop), outcome)
            }
            Destination::Group(group) => (None, self.copy_to_peers(packet, group)),
            Destination::Local => return self.loop_back(packet),
            Destination::Unreachable => {
                self.count_drop(DropReason::NoRoute);
                return Ok(());
            }
        };
        if self.is_interface {
            self.limit_back_pressure(next_hop, outcome)
        } else {
            outcome
        }
    }

    fn route_unicast(
        &mut self,
        packet: Packet,
        destination: IpAddr,
        next_hop: IpAddr,
    ) -> Result<(), Packet> {
        let way = match self.way_to(next_hop) {
            Some(way) => way,
            None if self.neighbours.len() >= MAX_CORE_NEIGHBOURS => {
                Way::Closed(DropReason::TableFull)
            }
            None if self.start_resolving(next_hop) => Way::Pending { overdue: false },
            None => return Err(packet),
        };
        match way {
            Way::Open(..) if self.waiting.has_any_for(next_hop) => {
                self.wait(packet, next_hop, false)
            }
            Way::Open(host, hop) => {
                self.forward(host, &hop, packet)?;
                let needs_checks = self.poller.probe().capturing() || self.is_short_of_buffers();
                self.last = (!needs_checks).then_some(Shortcut { destination, hop });
                Ok(())
            }
            Way::Pending { overdue } => self.wait(packet, next_hop, overdue),
            Way::Closed(reason) => {
                self.count_drop(reason);
                Ok(())
            }
        }
    }

    /// Asks for a neighbour that has no entry. False if there is no room for that now.
    pub(super) fn start_resolving(&mut self, neighbour: IpAddr) -> bool {
        let is_asked =
            self.neighbours.len() < MAX_CORE_NEIGHBOURS && self.ask(Request::Resolve(neighbour));
        if is_asked {
            let pending = Resolution::Pending { overdue: false };
            self.neighbours.insert(neighbour, pending);
        }
        is_asked
    }

    pub(super) fn forward(&mut self, host: Gid, hop: &Hop, packet: Packet) -> Result<(), Packet> {
        if packet.len() <= hop.mtu {
            self.post(hop, packet)
        } else {
            self.send_oversized(packet, host, hop)
        }
    }

    /// `None` if this core has no entry for the neighbour.
    pub(super) fn way_to(&mut self, neighbour: IpAddr) -> Option<Way> {
        Some(match self.use_entry(neighbour)? {
            Resolution::Pending { overdue } => Way::Pending { overdue },
            Resolution::Known { host, .. } => self.way_to_host(host),
        })
    }

    /// The neighbour's entry. A stale one is asked for again, as the address may have moved.
    pub(super) fn use_entry(&mut self, neighbour: IpAddr) -> Option<Resolution> {
        let entry = self.neighbours.get_mut(&neighbour)?;
        if let Resolution::Known { stale, .. } = entry {
            let requests = &self.mailbox.requests;
            *stale = *stale && requests.push(Request::Resolve(neighbour)).is_err();
        }
        Some(*entry)
    }

    pub(super) fn way_to_host(&mut self, host: Gid) -> Way {
        let Some(peer) = self.peers.get_mut(&host) else {
            return Way::Pending { overdue: true };
        };
        let hop = match (peer.view.transport, peer.connection) {
            (Transport::Datagram, _) => datagram_hop(peer, self.datagram_qp),
            (Transport::Connected { mtu, .. }, Some(qp)) => Hop {
                qp,
                datagram: None,
                address: peer.view.address,
                mtu,
            },
            (Transport::Unconnected, _) => {
                match self.mailbox.requests.push(Request::Connect(host)) {
                    Ok(()) => peer.view.transport = Transport::Connecting { overdue: false },
                    Err(_) => self.waiting.may_move = true,
                }
                return Way::Pending { overdue: false };
            }
            (Transport::Connecting { overdue }, _) => return Way::Pending { overdue },
            (Transport::Unreachable | Transport::Connected { .. }, _) => {
                return Way::Closed(DropReason::ConnectFailed);
            }
        };
        // A QP that has just failed takes nothing, and the control path will soon say what follows.
        match self.poller.sender(hop.qp) {
            Some(_) => Way::Open(host, hop),
            None => Way::Pending { overdue: false },
        }
    }

    /// Has the control path answer for a link-local address that the stack above has made up.
    fn claim_source(&mut self, packet: &[u8]) {
        if let Some(source) = ip::ipv6_source(packet)
            && source.is_unicast_link_local()
            && self.claimed != Some(source)
            && self.ask(Request::Claim(source))
        {
            self.claimed = Some(source);
        }
    }
}

pub(super) fn datagram_hop(peer: &Peer, qp: crate::poller::QueueHandle) -> Hop {
    let address = peer.view.address;
    let target = DatagramTarget {
        ah_id: peer.path.ah().0,
        qpn: address.qpn(),
        qkey: Q_KEY,
    };
    Hop {
        qp,
        datagram: Some(target),
        address,
        mtu: peer.view.datagram_mtu,
    }
}
