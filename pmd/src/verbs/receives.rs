//! Posting to a receive queue.

use std::fmt;
use std::rc::Rc;

use bnxt_driver::queues::GRH_SIZE;

use super::request::Reason;
use super::sends::sges;
use super::{QueuePair, Rejected, SharedQueue, Slice};
use crate::poller::{Receiver, Refused};
use crate::pools::{HEADROOM, LARGE_PAYLOAD, Pools, SMALL_PAYLOAD};
use crate::{Core, Error, ErrorKind, Packet, Result};

/// A batch of buffers for one receive queue. Dropping it hands them to the card, with one doorbell.
///
/// A message that is longer than the buffer it meets fails the queue pair. The card puts 40 bytes of
/// header before a datagram: a packet of the core's has room for them beyond its capacity, if a
/// datagram queue pair uses the queue by then. Any other buffer must allow for them.
pub struct Receives<'core> {
    receiver: Receiver<'core>,
    pools: &'core Rc<Pools>,
}

impl Core {
    /// Opens a batch of receives on a queue pair's own queue, which may be done before it connects.
    #[inline(always)]
    pub fn receives(&mut self, qp: QueuePair) -> Result<Receives<'_>> {
        let verbs = self.verbs.as_mut().ok_or_else(cannot_receive)?;
        Ok(Receives {
            receiver: verbs.poller.receiver(qp.0).ok_or_else(cannot_receive)?,
            pools: &self.pools,
        })
    }

    /// Opens a batch of receives on a shared queue.
    #[inline(always)]
    pub fn shared_receives(&mut self, queue: SharedQueue) -> Result<Receives<'_>> {
        let receiver = self
            .verbs
            .as_mut()
            .and_then(|verbs| verbs.poller.shared_receiver(queue.0));
        Ok(Receives {
            receiver: receiver.ok_or_else(cannot_receive)?,
            pools: &self.pools,
        })
    }
}

#[inline(always)]
fn cannot_receive() -> Error {
    let message = "posting a receive: the queue has closed or is another core's, or the QP takes \
                   its buffers from a shared queue";
    Error::fixed(ErrorKind::Connection, message)
}

#[cold]
fn no_buffers(capacity: usize, wanted: usize, free: usize, total: usize) -> Error {
    let step = format!("posting {wanted} receives of {capacity} bytes");
    if capacity > LARGE_PAYLOAD {
        return Error::invalid(format!(
            "{step}: a packet holds at most {LARGE_PAYLOAD}. Post slices of a region instead"
        ));
    }
    let setting = if capacity > SMALL_PAYLOAD {
        "large_buffers"
    } else {
        "buffers"
    };
    let message = format!(
        "{step}: {free} of this core's {total} buffers of that size are free. Post fewer, let queue \
         pairs use a shared queue, or raise `NicBuilder::{setting}`"
    );
    Error::new(ErrorKind::Exhausted, message).blaming(setting)
}

impl Receives<'_> {
    /// How many more buffers the queue has room for.
    #[inline(always)]
    pub fn room(&self) -> usize {
        self.receiver.room() as usize
    }

    /// Posts up to `count` packets from the core's pools, for messages of up to `capacity` bytes.
    ///
    /// Returns how many the queue had room for and the pool had free. Their id is 0.
    /// [`try_fill`](Self::try_fill) says why, when the pool falls short.
    #[inline(always)]
    pub fn fill(&mut self, count: usize, capacity: usize) -> usize {
        let (pool, spare) = self.pools.spare(capacity);
        let header = self.header_room();
        let count = count.min(spare) as u32;
        self.receiver.fill(
            pool,
            HEADROOM - header,
            capacity.saturating_add(header),
            count,
        ) as usize
    }

    /// Posts `count` packets from the core's pools, or as many as the queue has room for, with ids
    /// counting up from `first_id`. Returns how many.
    ///
    /// If the pool for `capacity` lacks so many, it posts none, and the error names the setting.
    #[inline]
    pub fn try_fill(&mut self, first_id: u64, count: usize, capacity: usize) -> Result<usize> {
        let (pool, spare) = self.pools.spare(capacity);
        let count = count.min(self.room());
        if capacity > LARGE_PAYLOAD || count > spare {
            return Err(no_buffers(capacity, count, spare, pool.total()));
        }
        let (header, id) = (self.header_room(), |step: u32| {
            first_id.wrapping_add(step.into())
        });
        let filled = self.receiver.fill_with_ids(
            pool,
            HEADROOM - header,
            capacity + header,
            count as u32,
            id,
        );
        Ok(filled as usize)
    }

    /// Posts a packet, for a message of up to its capacity. Its contents are lost.
    #[inline(always)]
    pub fn post(&mut self, id: u64, Packet(mut packet): Packet) -> Result<(), Rejected> {
        let (start, len) = (packet.headroom(), packet.len());
        // From where a fresh one would start, or a datagram's header would shrink it each time.
        let fresh = start.min(HEADROOM).saturating_sub(self.header_room());
        let _ = packet.set_window(fresh, 0);
        self.receiver
            .post(id, packet)
            .map_err(|Refused(mut packet, refusal)| {
                let _ = packet.set_window(start, len);
                Rejected::refused(Refused(packet, refusal))
            })
    }

    /// The room for a datagram's header that a packet has beyond its capacity.
    #[inline(always)]
    fn header_room(&self) -> usize {
        if self.receiver.is_datagram() {
            GRH_SIZE
        } else {
            0
        }
    }

    /// Posts each slice, with ids counting up from `first_id`. That is cheaper than posting them one
    /// by one. If it fails, none has been posted.
    #[inline(always)]
    pub fn post_each(&mut self, first_id: u64, slices: &[Slice<'_>]) -> Result<()> {
        let buffers = sges(slices);
        Ok(self
            .receiver
            .post_all(first_id, buffers)
            .map_err(Reason::Refused)?)
    }

    /// Posts one receive, whose message is scattered over `slices` in their order.
    ///
    /// There may be as many as [`QpOptions::sges`](super::QpOptions::sges) allows. A shared queue
    /// takes at least 6. A datagram's 40 bytes of header come first, and may have a slice of their own.
    #[doc(alias = "sg_list", alias = "scatter")]
    #[inline]
    pub fn post_slices(&mut self, id: u64, slices: &[Slice<'_>]) -> Result<()> {
        Ok(self
            .receiver
            .post_list(id, sges(slices))
            .map_err(Reason::Refused)?)
    }

    /// Hands the batch to the card. Dropping it does the same, in a few more instructions.
    #[inline(always)]
    pub fn submit(self) {
        self.receiver.submit();
    }

    /// Posts part of a region. A datagram will start 40 bytes into it.
    #[inline(always)]
    pub fn post_slice(&mut self, id: u64, slice: Slice<'_>) -> Result<()> {
        Ok(self
            .receiver
            .post_registered(id, slice.segment)
            .map_err(Reason::Refused)?)
    }
}

impl fmt::Debug for Receives<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Receives(room for {})", self.room())
    }
}
