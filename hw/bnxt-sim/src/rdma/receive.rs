//! A received frame's way to its QP, into memory and onto a CQ.

use bnxt_hsi::cqe::{self, ReceiveRc, ReceiveUd, receive_flags};
use bnxt_hsi::rcfw::{mr_access, qp_access};
use bnxt_roce::rc::{ATOMIC_SIZE, Access, Denial, Fault, Message, Requester, Target};
use bnxt_roce::{Header, IpHeader, Malformed, Opcode, Packet, Remote, ud};
use zerocopy::transmute;

use super::counters::Discard;
use super::cq::Completion;
use super::failure::{Cause, SendError};
use super::keys::{AccessError, Claim};
use super::qp::{Identity, Qp, Service};
use super::receive_queue::Receiver;
use super::send_queue::{SendQueue, Work};
use super::{Engine, Shared};
use crate::host::Host;

impl Engine {
    /// Takes a frame, unless it is not RoCEv2. Any answer waits for the next step.
    #[inline(always)]
    pub fn receive(&mut self, host: &mut Host, frame: &[u8]) -> bool {
        if Packet::looks_like_plain_datagram(frame) {
            // The same checks, in a copy from which the compiler drops all other kinds of frame.
            self.take_frame(host, frame)
        } else {
            self.take_any_frame(host, frame)
        }
    }

    #[inline(never)]
    fn take_any_frame(&mut self, host: &mut Host, frame: &[u8]) -> bool {
        self.take_frame(host, frame)
    }

    #[inline(always)]
    fn take_frame(&mut self, host: &mut Host, frame: &[u8]) -> bool {
        let outcome = match Packet::parse(frame) {
            Ok(packet) => self.deliver(host, &packet).map(|()| packet.header.opcode),
            Err(Malformed::NotRoce) => return false,
            Err(_) => Err(Discard::Malformed),
        };
        match outcome {
            Ok(opcode) => self
                .shared
                .statistics
                .count_accepted(host, opcode, frame.len()),
            Err(reason) => self
                .shared
                .statistics
                .count_dropped(host, reason, frame.len()),
        }
        true
    }

    #[inline(always)]
    fn deliver(&mut self, host: &mut Host, packet: &Packet<'_>) -> Result<(), Discard> {
        let (header, shared) = (&packet.header, &mut self.shared);
        let (address, tag) = (packet.destination_gid(), packet.vlan());
        if !header.is_in_default_partition() || !shared.gids.any(|gid| gid.takes(address, tag)) {
            return Err(Discard::Misaddressed);
        }
        let qp = self
            .qps
            .get_mut(header.dest_qpn)
            .filter(|qp| qp.is_receiving());
        let qp = qp.ok_or(Discard::Misaddressed)?;
        match &qp.service {
            Service::Datagram { endpoint, .. } if endpoint.accepts(header) => qp
                .receive_datagram(host, shared, packet)
                .unwrap_or_else(|fault| {
                    qp.fail(host, shared, Cause::Receive(fault));
                    Ok(())
                }),
            Service::Connected(connection)
                if header.opcode.is_rc()
                    && packet.source_gid() == connection.path.route.destination =>
            {
                // A copy, so that a datagram's headers can stay in registers.
                if qp.receive_connected(host, shared, &{ packet.header }, packet.payload) {
                    self.schedule.wake(qp);
                }
                self.schedule.watch(qp);
                Ok(())
            }
            // It is counted, but the wires have no rate to reduce.
            _ if header.opcode == Opcode::CONGESTION_NOTIFICATION => Ok(()),
            _ => Err(Discard::Misaddressed),
        }
    }
}

impl Qp {
    /// A datagram may be dropped, which is the inner error, or may break the QP.
    #[inline(always)]
    fn receive_datagram(
        &mut self,
        host: &mut Host,
        shared: &mut Shared,
        packet: &Packet<'_>,
    ) -> Result<Result<(), Discard>, Fault> {
        let (receiver, owner, header) = (&mut self.receiver, &self.identity, &packet.header);
        if !receiver.peek(host, &shared.srqs)? {
            return Ok(Err(Discard::NoBuffer));
        }
        let length = ud::GRH_SIZE + packet.payload.len();
        if length as u64 > receiver.buffers(owner).capacity() {
            return Ok(Err(Discard::Oversize));
        }
        receiver.take(host, &mut shared.srqs);
        let (buffers, keys) = (receiver.buffers(owner), &shared.keys);
        // Each arm copies a fixed size. IPv4 leaves the first half of the room undefined.
        let memory = &mut host.memory;
        let stored = match packet.ip_header() {
            IpHeader::V4(ip) => buffers.scatter(memory, keys, (ud::GRH_SIZE - ip.len()) as u32, ip),
            IpHeader::V6(ip) => buffers.scatter(memory, keys, 0, ip),
        };
        stored.map_err(|_| Fault::LocalMemory)?;
        buffers
            .scatter(memory, keys, ud::GRH_SIZE as u32, packet.payload)
            .map_err(|_| Fault::LocalMemory)?;
        let (tag, mut flags) = receiver.release();
        flags |= if packet.is_ipv6() {
            receive_flags::IPV6
        } else {
            receive_flags::IPV4
        };
        flags |= if header.opcode == Opcode::UD_SEND_IMMEDIATE {
            receive_flags::IMMEDIATE
        } else {
            0
        };
        flags |= packet.vlan().map_or(0, |_| receive_flags::VLAN);
        let mut entry = ReceiveUd {
            length: (length as u16).into(),
            metadata: packet.vlan().unwrap_or(0).into(),
            immediate: header.immediate.into(),
            qp_handle: owner.handle.into(),
            source_mac: packet.source_mac(),
            type_toggle: cqe::kind::RECEIVE_UD,
            flags: flags.into(),
            ..ReceiveUd::default()
        };
        entry.set_source_and_tag(header.source_qpn, tag);
        let completion = Completion::new(receiver.cq, owner, header.solicited);
        shared
            .cqs
            .post(host, shared.creq, completion, transmute!(entry))
            .then_some(Ok(()))
            .ok_or(Fault::Completion)
    }

    /// True if the QP now has something to send.
    fn receive_connected(
        &mut self,
        host: &mut Host,
        shared: &mut Shared,
        header: &Header,
        payload: &[u8],
    ) -> bool {
        let Service::Connected(connection) = &mut self.service else {
            return false;
        };
        let owner = &self.identity;
        let outcome = if !header.opcode.is_response() {
            // The target borrows the rest of `shared`.
            let mut counters = shared.statistics.transport;
            let mut target = Inbound {
                host,
                shared,
                owner,
                receiver: &mut self.receiver,
                access: self.attributes.access,
            };
            let outcome = connection
                .responder
                .receive(header, payload, &mut target, &mut counters);
            shared.statistics.transport = counters;
            outcome
                .map(|()| connection.responder.has_packet())
                .map_err(Cause::Receive)
        } else if let Some(requester) = &mut connection.requester {
            let outcome = receive_response(
                host,
                shared,
                owner,
                &mut self.sq,
                requester,
                header,
                payload,
            );
            while let Some(work) = requester.pop_completed() {
                self.sq.complete(work);
            }
            self.sq.report(host, shared, owner);
            outcome.map(|()| self.sq.is_busy()).map_err(Cause::Send)
        } else {
            shared.statistics.transport.stray_responses += 1;
            Ok(false)
        };
        outcome.unwrap_or_else(|cause| {
            self.fail(host, shared, cause);
            true
        })
    }
}

#[inline]
fn receive_response(
    host: &mut Host,
    shared: &mut Shared,
    owner: &Identity,
    sq: &mut SendQueue,
    requester: &mut Requester<Work>,
    header: &Header,
    payload: &[u8],
) -> Result<(), SendError> {
    let counters = &mut shared.statistics.transport;
    let Some(placement) = requester.receive(header, payload.len(), host.now, counters)? else {
        return Ok(());
    };
    let original = header.original.to_le_bytes();
    let data = if header.opcode == Opcode::ATOMIC_ACKNOWLEDGE {
        &original
    } else {
        payload
    };
    sq.reload(&mut host.memory, placement.work)?;
    let buffers = sq.buffers(placement.work, owner.claim(mr_access::LOCAL_WRITE));
    buffers
        .scatter(&mut host.memory, &shared.keys, placement.offset, data)
        .map_err(SendError::storing)?;
    requester.placed(host.now);
    Ok(())
}

/// The fault for a remote access that could not be made.
pub(super) fn refusal(access: Access, error: AccessError) -> Fault {
    match error {
        AccessError::Denied(denial) => Fault::Denied(access, denial),
        AccessError::Dma => Fault::LocalMemory,
    }
}

/// The host, as one QP's responder sees it.
struct Inbound<'a> {
    host: &'a mut Host,
    shared: &'a mut Shared,
    owner: &'a Identity,
    receiver: &'a mut Receiver,
    /// Bits of [`qp_access`].
    access: u8,
}

impl Inbound<'_> {
    /// The claim to make on a key, if the QP allows the access at all.
    #[inline]
    fn claim(&self, access: Access) -> Result<Claim, Fault> {
        let (qp_right, key_right) = match access {
            Access::Write => (qp_access::REMOTE_WRITE, mr_access::REMOTE_WRITE),
            Access::Read => (qp_access::REMOTE_READ, mr_access::REMOTE_READ),
            Access::Atomic if !self.host.does_atomics => return Err(Fault::Unsupported),
            Access::Atomic => (qp_access::REMOTE_ATOMIC, mr_access::REMOTE_ATOMIC),
        };
        let claim = (self.access & qp_right != 0).then(|| self.owner.claim(key_right));
        claim.ok_or(Fault::Denied(access, Denial::Permission))
    }
}

impl Target for Inbound<'_> {
    #[inline]
    fn take_receive(&mut self) -> Result<bool, Fault> {
        let is_there = self.receiver.peek(self.host, &self.shared.srqs)?;
        if is_there {
            self.receiver.take(self.host, &mut self.shared.srqs);
        }
        Ok(is_there)
    }

    #[inline]
    fn scatter(&mut self, offset: u32, bytes: &[u8]) -> Result<(), Fault> {
        let buffers = self.receiver.buffers(self.owner);
        if u64::from(offset) + bytes.len() as u64 > buffers.capacity() {
            return Err(Fault::BufferTooSmall);
        }
        // Linux notes that an RC QP receives only with this right.
        if self.access & qp_access::LOCAL_WRITE == 0 {
            return Err(Fault::LocalMemory);
        }
        buffers
            .scatter(&mut self.host.memory, &self.shared.keys, offset, bytes)
            .map_err(|_| Fault::LocalMemory)
    }

    #[inline]
    fn complete(&mut self, message: Message) -> Result<(), Fault> {
        let (tag, mut flags) = self.receiver.release();
        flags |= message.immediate.map_or(0, |_| receive_flags::IMMEDIATE);
        flags |= if message.is_write {
            receive_flags::RDMA_WRITE
        } else {
            0
        };
        let entry = ReceiveRc {
            length: message.length.into(),
            immediate: message.immediate.unwrap_or(0).into(),
            qp_handle: self.owner.handle.into(),
            type_toggle: cqe::kind::RECEIVE_RC,
            flags: flags.into(),
            tag: tag.into(),
            ..ReceiveRc::default()
        };
        let completion = Completion::new(self.receiver.cq, self.owner, message.solicited);
        self.shared
            .cqs
            .post(self.host, self.shared.creq, completion, transmute!(entry))
            .then_some(())
            .ok_or(Fault::Completion)
    }

    #[inline]
    fn check(&mut self, remote: Remote, access: Access) -> Result<(), Fault> {
        let checked = self.shared.keys.check(
            self.claim(access)?,
            remote.key,
            remote.address,
            remote.length,
        );
        checked.map_err(|denial| Fault::Denied(access, denial))
    }

    #[inline]
    fn write(&mut self, key: u32, address: u64, bytes: &[u8]) -> Result<(), Fault> {
        let claim = self.claim(Access::Write)?;
        (self.shared.keys)
            .write(&mut self.host.memory, claim, key, address, bytes)
            .map_err(|error| refusal(Access::Write, error))
    }

    fn update(
        &mut self,
        key: u32,
        address: u64,
        change: impl FnOnce(u64) -> Option<u64>,
    ) -> Result<u64, Fault> {
        let claim = self.claim(Access::Atomic)?;
        let (keys, memory) = (&self.shared.keys, &mut self.host.memory);
        let refuse = |error| refusal(Access::Atomic, error);
        let mut word = [0; ATOMIC_SIZE as usize];
        keys.read(memory, claim, key, address, &mut word)
            .map_err(refuse)?;
        let original = u64::from_le_bytes(word);
        if let Some(new) = change(original) {
            keys.write(memory, claim, key, address, &new.to_le_bytes())
                .map_err(refuse)?;
        }
        Ok(original)
    }
}
