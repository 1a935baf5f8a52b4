//! Packets that leave as several: broadcasts and multicasts, and what must be fragmented.

use bnxt_diag::DropReason;
use bnxt_ipoib::ip::icmp::Outgoing;
use bnxt_ipoib::ip::{self, Fragment};
use bnxt_ipoib::{Gid, LinkAddress};

use super::DataPath;
use super::route::{Way, datagram_hop};
use super::send::Hop;
use super::waiting::Queued;
use crate::Packet;
use crate::pools::SMALL_PAYLOAD;

/// The most copies that one call makes.
const COPY_BUDGET: usize = 64;

/// A packet, and how far its copying has come.
pub(super) struct Job {
    packet: Queued,
    target: Target,
    /// Where the next fragment starts in the payload.
    offset: usize,
    /// For a packet that is fragmented whatever its header says: the fragments' identification.
    forced_id: Option<u32>,
}

#[derive(Clone, Copy)]
enum Target {
    Host(Gid),
    /// Every peer, from this index in the table on.
    Peers(usize),
}

enum Progress {
    /// There is no buffer, or no room in the send queue.
    Blocked,
    Partial,
    /// This peer has had all that it will get.
    Served,
}

impl DataPath {
    pub(super) fn copy_to_peers(
        &mut self,
        packet: Packet,
        group: LinkAddress,
    ) -> Result<(), Packet> {
        self.start_job(packet, group, Target::Peers(0))
    }

    /// Fragments a packet that is above the hop's MTU, or tells its sender.
    pub(super) fn send_oversized(
        &mut self,
        packet: Packet,
        host: Gid,
        hop: &Hop,
    ) -> Result<(), Packet> {
        if Fragment::new(&packet, 0, hop.mtu).is_some() {
            return self.start_job(packet, hop.address, Target::Host(host));
        }
        self.refuse_oversized(&packet, hop.mtu);
        Ok(())
    }

    fn start_job(
        &mut self,
        packet: Packet,
        destination: LinkAddress,
        target: Target,
    ) -> Result<(), Packet> {
        if self.copying.len() >= self.sizes.copying {
            return Err(packet);
        }
        // The kernel takes an interface's MTU to hold for groups, and ignores errors about them.
        let is_forced = self.is_interface && matches!(target, Target::Peers(_));
        self.next_fragment_id = self.next_fragment_id.wrapping_add(1);
        match Queued::new(packet, destination) {
            Some(packet) => self.copying.push_back(Job {
                packet,
                target,
                offset: 0,
                forced_id: is_forced.then_some(self.next_fragment_id),
            }),
            None => self.count_drop(DropReason::SendFailed),
        }
        self.make_copies();
        Ok(())
    }

    /// Works on the oldest jobs for as long as there are buffers and room. Returns how many steps.
    pub(super) fn make_copies(&mut self) -> usize {
        for step in 0..COPY_BUDGET {
            let Some(mut job) = self.copying.pop_front() else {
                return step;
            };
            match self.advance(&mut job) {
                Progress::Served => {}
                Progress::Partial => self.copying.push_front(job),
                Progress::Blocked => {
                    self.copying.push_front(job);
                    return step;
                }
            }
        }
        COPY_BUDGET
    }

    /// Makes one copy or fragment. The job is over when this says `Served`.
    fn advance(&mut self, job: &mut Job) -> Progress {
        match job.target {
            Target::Host(host) => match self.way_to_host(host) {
                Way::Open(_, hop) => self.copy(job, &hop),
                Way::Pending { .. } | Way::Closed(_) => {
                    self.count_drop(DropReason::Flushed);
                    Progress::Served
                }
            },
            Target::Peers(_) if !self.group_ready => Progress::Blocked,
            Target::Peers(index) => {
                let Some((_, peer)) = self.peers.get_index(index) else {
                    if index == 0 {
                        self.count_drop(DropReason::NoPeers);
                    }
                    return Progress::Served;
                };
                let hop = Hop {
                    address: job.packet.destination(),
                    ..datagram_hop(peer, self.datagram_qp)
                };
                match self.copy(job, &hop) {
                    Progress::Served => (job.target, job.offset) = (Target::Peers(index + 1), 0),
                    unfinished => return unfinished,
                }
                Progress::Partial
            }
        }
    }

    fn copy(&mut self, job: &mut Job, hop: &Hop) -> Progress {
        let original = job.packet.ip_packet();
        let Some(mut copy) = self.pools.small.alloc() else {
            return Progress::Blocked;
        };
        let mtu = hop.mtu.min(SMALL_PAYLOAD);
        let cut = || match job.forced_id {
            Some(id) => Fragment::forced(original, job.offset, mtu, id),
            None => Fragment::new(original, job.offset, mtu),
        };
        let next_offset = if original.len() <= mtu && copy.append(original) {
            None
        } else if let Some(fragment) = cut()
            && copy.set_len(fragment.packet_len())
        {
            fragment.write(&mut copy);
            fragment.next_offset()
        } else {
            drop(copy);
            self.refuse_oversized(original, mtu);
            return Progress::Served;
        };
        match (self.post(hop, Packet(copy)), next_offset) {
            (Err(_), _) => Progress::Blocked,
            (Ok(()), None) => Progress::Served,
            (Ok(()), Some(offset)) => {
                job.offset = offset;
                Progress::Partial
            }
        }
    }

    /// Counts the drop, and has the sender receive an ICMP error if the rules and the room allow.
    fn refuse_oversized(&mut self, packet: &[u8], mtu: usize) {
        self.count_drop(DropReason::TooBig);
        let from = ip::destination(packet).and_then(|destination| {
            match self.routes().is_host(destination) {
                // Linux would discard an error that came from one of its own IPv4 addresses.
                true => Some(destination),
                false => self
                    .routes()
                    .source_for(destination)
                    .filter(|own| own.is_ipv6()),
            }
        });
        if let Some(error) = from.and_then(|from| Outgoing::too_big(from, packet, mtu))
            && let Some(mut reply) = self.pools.small.alloc()
            && reply.set_len(error.packet_len())
        {
            error.write(&mut reply);
            let _ = self.loop_back(Packet(reply));
        }
    }
}
