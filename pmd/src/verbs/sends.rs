//! Posting to a send queue.

use std::fmt;
use std::rc::Rc;

use bnxt_driver::queues::{Opcode, Operation, Sge};

use super::poll::Local;
use super::region::MAX_MESSAGE;
use super::request::Reason;
use super::{QueuePair, Rejected, Request, Slice};
use crate::poller::Sender;
use crate::pools::Pools;
use crate::{Core, Error, ErrorKind, Packet, Result};

const ATOMIC_LEN: usize = size_of::<u64>();

/// A batch of requests for one queue pair. Dropping it hands them to the card, with one doorbell.
pub struct Sends<'core> {
    sender: Sender<'core>,
    pools: &'core Rc<Pools>,
    path_mtu: usize,
    /// Borrowed whole, so that only a datagram pays for loading `paths`.
    local: &'core Local,
}

impl Core {
    /// Opens a batch of sends, reads, writes and atomics.
    ///
    /// Fails with [`Connection`](ErrorKind::Connection) unless `qp` is connected, or takes
    /// datagrams, and has neither failed nor been closed.
    #[inline(always)]
    pub fn sends(&mut self, qp: QueuePair) -> Result<Sends<'_>> {
        let verbs = self.verbs.as_mut().ok_or_else(cannot_send)?;
        let sender = verbs.poller.sender(qp.0).ok_or_else(cannot_send)?;
        Ok(Sends {
            sender,
            pools: &self.pools,
            path_mtu: verbs.path_mtu,
            local: &verbs.local,
        })
    }
}

#[inline(always)]
fn cannot_send() -> Error {
    let message = "posting a send: the QP is not connected yet, has closed, or is another core's. \
                   Post between its `Connected` and `Closed` completions";
    Error::fixed(ErrorKind::Connection, message)
}

impl Sends<'_> {
    /// How many more requests the queue has room for.
    #[inline(always)]
    pub fn room(&self) -> usize {
        self.sender.room() as usize
    }

    /// As [`Core::alloc`], which cannot be called while a batch is open.
    #[inline(always)]
    pub fn alloc(&self, capacity: usize) -> Option<Packet> {
        self.pools.alloc(capacity).map(Packet)
    }

    /// Posts a request on a packet, which the card keeps until the request has completed.
    ///
    /// The packet then comes back if the request was signalled, and otherwise returns to its pool.
    #[inline(always)]
    pub fn post(&mut self, request: Request<'_>, packet: Packet) -> Result<(), Rejected> {
        let len = packet.len();
        if let Err(reason) = self.check(&request, len, false) {
            return Err(Rejected::new(packet, reason));
        }
        self.sender
            .post(&request.inner, request.id, packet.0)
            .map_err(Rejected::refused)?;
        Ok(())
    }

    /// Posts a request on part of a region. Leave those bytes alone until it has completed.
    #[inline(always)]
    pub fn post_slice(&mut self, request: Request<'_>, slice: Slice<'_>) -> Result<()> {
        self.check(&request, slice.segment.len as usize, false)?;
        self.sender
            .post_registered(&request.inner, request.id, slice.segment)
            .map_err(Reason::Refused)?;
        Ok(())
    }

    /// Posts one request on all of `slices`, in their order. A read scatters into them.
    ///
    /// There may be as many as [`QpOptions::sges`](super::QpOptions::sges) allows.
    #[doc(alias = "sg_list", alias = "sge")]
    #[inline]
    pub fn post_slices(&mut self, request: Request<'_>, slices: &[Slice<'_>]) -> Result<()> {
        let len = self.check_list(&request, None, slices)?;
        self.sender
            .post_list(&request.inner, request.id, None, sges(slices));
        self.sender.count_bytes(len as u64);
        Ok(())
    }

    /// As [`post_slices`](Self::post_slices), with a packet as the first piece: a header, say, for a
    /// payload that lies in a region. The packet is dealt with as by [`post`](Self::post).
    #[inline]
    pub fn post_gather(
        &mut self,
        request: Request<'_>,
        packet: Packet,
        slices: &[Slice<'_>],
    ) -> Result<(), Rejected> {
        let len = match self.check_list(&request, Some(&packet), slices) {
            Ok(len) => len,
            Err(reason) => return Err(Rejected::new(packet, reason)),
        };
        self.sender
            .post_list(&request.inner, request.id, Some(packet.0), sges(slices));
        self.sender.count_bytes(len as u64);
        Ok(())
    }

    /// Returns the list's length in bytes.
    #[inline(always)]
    fn check_list(
        &self,
        request: &Request<'_>,
        packet: Option<&Packet>,
        slices: &[Slice<'_>],
    ) -> Result<usize, Reason> {
        let packet = packet.map(|packet| &packet.0);
        self.sender
            .check_list(packet, slices.len())
            .map_err(Reason::Refused)?;
        let len = sges(slices).map(|sge| sge.len as usize).sum::<usize>()
            + packet.map_or(0, |packet| packet.len());
        let is_atomic = matches!(
            request.inner.opcode(),
            Opcode::FetchAdd | Opcode::CompareSwap
        );
        if is_atomic && slices.len() + usize::from(packet.is_some()) != 1 {
            return Err(Reason::AtomicLength);
        }
        if len > MAX_MESSAGE {
            return Err(Reason::OverMessage);
        }
        self.check(request, len, false).map(|()| len)
    }

    /// Posts a request once for each slice, with ids counting up from its own. That is cheaper than
    /// posting them one by one. If it fails, none has been posted.
    #[inline(always)]
    pub fn post_each(&mut self, request: Request<'_>, slices: &[Slice<'_>]) -> Result<()> {
        let segments = sges(slices);
        let mut bytes = 0;
        for segment in segments.clone() {
            self.check(&request, segment.len as usize, false)?;
            bytes += u64::from(segment.len);
        }
        // The loop may not be inlined, and must not make the rest of the request be stored.
        let Request { inner, id, .. } = request;
        self.sender
            .post_all(&inner, id, segments)
            .map_err(Reason::Refused)?;
        self.sender.count_bytes(bytes);
        Ok(())
    }

    /// Hands the batch to the card. Dropping it does the same, in a few more instructions.
    #[inline(always)]
    pub fn submit(self) {
        self.sender.submit();
    }

    /// Posts a send or a write with a copy of `data`, which spares the card a read of memory.
    #[inline(always)]
    pub fn post_inline(&mut self, request: Request<'_>, data: &[u8]) -> Result<()> {
        self.check(&request, data.len(), true)?;
        self.sender
            .post_inline(&request.inner, request.id, data)
            .map_err(Reason::Refused)?;
        Ok(())
    }

    /// Refuses what would make the card fail the whole QP, or send to the wrong host.
    #[inline(always)]
    fn check(&self, request: &Request<'_>, len: usize, inline: bool) -> Result<(), Reason> {
        let operation = request.inner.operation;
        if matches!(operation, Operation::Datagram(_)) != self.sender.is_datagram() {
            return Err(Reason::WrongService);
        }
        match operation {
            Operation::Datagram(_) if request.issuer != self.local.paths => {
                Err(Reason::ForeignHost)
            }
            Operation::Datagram(_) if len > self.path_mtu => Err(Reason::OverMtu),
            Operation::Datagram(_) | Operation::Send | Operation::Write(_) => Ok(()),
            _ if inline || request.inner.immediate.is_some() => Err(Reason::CannotCarry),
            Operation::Read(_) => Ok(()),
            _ if len != ATOMIC_LEN => Err(Reason::AtomicLength),
            _ => Ok(()),
        }
    }
}

#[inline(always)]
pub(super) fn sges(slices: &[Slice<'_>]) -> impl ExactSizeIterator<Item = Sge> + Clone {
    slices.iter().map(|slice| slice.segment)
}

impl fmt::Debug for Sends<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Sends({} posted, room for {})",
            self.sender.count(),
            self.room()
        )
    }
}
