//! Receive queues, shared or not, and a QP's hold on one of their requests.

use bnxt_hsi::cqe::{notification, receive_flags};
use bnxt_hsi::rcfw::mr_access;
use bnxt_hsi::wqe::{self, HEADER_SLOTS, Receive};
use bnxt_roce::rc::Fault;

use super::cq::Notifier;
use super::keys::Claim;
use super::position::WorkRing;
use super::qp::Identity;
use super::wqe::{Buffers, USUAL_SLOTS, Wqe};
use crate::host::{Host, PageList, Table};
use crate::violation::ViolationKind;

pub(super) struct ReceiveQueue {
    pub ring: WorkRing,
    pages: PageList,
    /// The slots from one request to the next.
    stride: u32,
}

impl ReceiveQueue {
    pub fn new(pages: PageList, size: u32, stride: u32) -> Self {
        Self {
            ring: WorkRing::new(size),
            pages,
            stride,
        }
    }

    /// Copies the oldest request, which needs `fewest` entries, and returns how many it has.
    #[inline(always)]
    fn peek(&self, host: &mut Host, into: &mut Wqe, fewest: u32) -> Result<Option<usize>, Fault> {
        if self.ring.producer == self.ring.consumer {
            return Ok(None);
        }
        let (first, ring_slots) = (
            self.ring.consumer.index * self.stride,
            self.ring.size * self.stride,
        );
        into.load(
            &mut host.memory,
            &self.pages,
            ring_slots,
            first,
            USUAL_SLOTS,
        )
        .map_err(|_| Fault::LocalMemory)?;
        let header: Receive = into.header();
        let slots = u32::from(header.wqe_size);
        if header.wqe_type != wqe::kind::RECEIVE
            || !(HEADER_SLOTS as u32 + fewest..=self.stride).contains(&slots)
        {
            return Err(self.refuse(host, header.wqe_type, header.wqe_size));
        }
        if slots > USUAL_SLOTS {
            into.load(&mut host.memory, &self.pages, ring_slots, first, slots)
                .map_err(|_| Fault::LocalMemory)?;
        }
        Ok(Some(slots as usize - HEADER_SLOTS))
    }

    #[cold]
    fn refuse(&self, host: &mut Host, kind: u8, slots: u8) -> Fault {
        let message = format!(
            "the receive request at {} has type {kind:#x} and {slots} slots, in a queue of {} slots each",
            self.ring.consumer, self.stride
        );
        host.violation(ViolationKind::Descriptor, message);
        Fault::BadReceive
    }
}

pub(super) struct Srq {
    pub queue: ReceiveQueue,
    pub pd: u32,
    pub dpi: u32,
    pub notifier: Notifier,
    /// Fewer requests than this cause one notification. Zero for none.
    pub limit: u32,
}

impl Srq {
    #[inline]
    pub fn notify_if_low(&mut self, host: &mut Host) {
        if self.limit != 0
            && self.queue.ring.pending() < self.limit
            && self
                .notifier
                .notify(host, notification::SRQ, notification::SRQ_THRESHOLD)
        {
            self.limit = 0;
        }
    }
}

pub(super) enum Source {
    Own(ReceiveQueue),
    Shared { id: u32, pd: u32 },
}

/// The receiving side of a QP.
pub(super) struct Receiver {
    pub source: Source,
    pub cq: u32,
    /// The request has been taken off its queue and not yet completed.
    pub is_holding: bool,
    wqe: Wqe,
    entries: usize,
}

impl Receiver {
    pub fn new(source: Source, cq: u32) -> Self {
        Self {
            source,
            cq,
            is_holding: false,
            wqe: Wqe::new(),
            entries: 0,
        }
    }

    pub fn srq(&self) -> Option<u32> {
        match self.source {
            Source::Own(_) => None,
            Source::Shared { id, .. } => Some(id),
        }
    }

    /// Looks at the oldest request. False if there is none.
    #[inline(always)]
    pub fn peek(&mut self, host: &mut Host, srqs: &Table<Srq>) -> Result<bool, Fault> {
        // Linux gives an empty receive one entry of no length, except on an SRQ.
        let (queue, fewest) = match &self.source {
            Source::Own(queue) => (queue, 1),
            Source::Shared { id, .. } => (&srqs.get(*id).ok_or(Fault::BadReceive)?.queue, 0),
        };
        let entries = queue.peek(host, &mut self.wqe, fewest)?;
        self.entries = entries.unwrap_or(0);
        Ok(entries.is_some())
    }

    /// Takes the request that was looked at.
    #[inline(always)]
    pub fn take(&mut self, host: &mut Host, srqs: &mut Table<Srq>) {
        self.is_holding = true;
        match &mut self.source {
            Source::Own(queue) => queue.ring.consumer.advance(1, queue.ring.size),
            Source::Shared { id, .. } => {
                if let Some(srq) = srqs.get_mut(*id) {
                    srq.queue.ring.consumer.advance(1, srq.queue.ring.size);
                    srq.notify_if_low(host);
                }
            }
        }
    }

    /// The request's buffers. An SRQ's belong to its own protection domain.
    #[inline(always)]
    pub fn buffers(&self, owner: &Identity) -> Buffers<'_> {
        let pd = match self.source {
            Source::Own(_) => owner.pd,
            Source::Shared { pd, .. } => pd,
        };
        Buffers {
            entries: &self.wqe.body[..self.entries],
            claim: Claim {
                pd,
                ..owner.claim(mr_access::LOCAL_WRITE)
            },
        }
    }

    /// Lets go of the request, and returns the tag and flags that its completion carries.
    #[inline(always)]
    pub fn release(&mut self) -> (u32, u16) {
        self.is_holding = false;
        let flags = self.srq().map_or(0, |_| receive_flags::SRQ);
        (
            self.wqe.header::<Receive>().tag.get() & wqe::TAG_MASK,
            flags,
        )
    }
}
