//! A QP as its core holds it.

use bnxt_diag::CompletionStatus;
use bnxt_dma::{EmptyShelf, Packet, Shelf, Slot};
use bnxt_driver::queues::{
    Cqe, HandleTable, Position, ReceiveRing, SendRing, Sge, Snapshot, WqeCopy,
};

use super::QueueHandle;

/// What is remembered of a send.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(super) struct SendNote {
    pub id: u64,
    pub wqe: Position,
    pub kind: u8,
    /// Whether the poster wants to hear of its success.
    pub signalled: bool,
    /// How many sends from this one on are known to leave nothing to do when they succeed: they
    /// are not signalled, and have no packet.
    pub quiet: u16,
}

/// What is remembered of a receive.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct ReceiveNote {
    pub id: u64,
    /// One more than the buffer's length; 0 while nothing is posted. So one comparison checks that
    /// a completion names an outstanding receive, and fits it.
    pub length_bound: u32,
    /// On an SRQ, while nothing is posted: the next free tag.
    pub next_free: u32,
}

/// Puts a receive of less than 4 GiB in a vacant slot.
#[inline(always)]
pub(super) fn fill(slot: &mut Slot<ReceiveNote>, buffer: Sge, id: u64, packet: Option<Packet>) {
    if let Some(packet) = packet {
        slot.put(Some(packet));
    }
    slot.note.id = id;
    slot.note.length_bound = buffer.len + 1;
}

/// What is remembered of a QP until another takes its place.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Tenancy {
    /// Tells its last CQEs from forged ones.
    pub handle: u64,
    /// The card may yet flush a buffer that the QP took from there.
    pub srq: Option<QueueHandle>,
}

/// What a QP, or its own receive queue, may be fit for.
pub(super) mod fit {
    pub const ANYTHING: usize = 0;
    pub const POSTING: usize = 1;
    /// A message that arrives before the core knows of the connection is unusual, and so makes it
    /// catch up before anyone replies.
    pub const MESSAGES: usize = 2;
    pub const DATAGRAMS: usize = 3;
    pub const USES: usize = 4;
}

pub(super) type Qps = HandleTable<Qp, { fit::USES }>;
/// Apart from their QPs, so that finding one also shows that the QP has one.
pub(super) type OwnQueues = HandleTable<OwnQueue, { fit::USES }>;

/// What `handle` names, if it is still there.
#[inline(always)]
pub(super) fn find<T>(
    table: &mut HandleTable<T, { fit::USES }>,
    handle: QueueHandle,
) -> Option<&mut T> {
    table.get::<{ fit::ANYTHING }>(handle.0)
}

/// What `handle` names, if it is fit to receive datagrams, or else RC messages.
#[inline(always)]
pub(super) fn find_receiving<const DATAGRAM: bool, T>(
    table: &mut HandleTable<T, { fit::USES }>,
    handle: u64,
) -> Option<&mut T> {
    if DATAGRAM {
        table.get::<{ fit::DATAGRAMS }>(handle)
    } else {
        table.get::<{ fit::MESSAGES }>(handle)
    }
}

#[derive(Debug)]
pub(super) struct Qp {
    pub state: Box<QpState>,
    pub sends: Shelf<SendNote>,
}

/// A QP's own receive queue.
#[derive(Debug)]
pub(super) struct OwnQueue {
    pub ring: ReceiveRing,
    /// As many slots as the ring has, so that a receive's tag is its slot's index, and the slot
    /// after the last receive is always vacant.
    pub shelf: Shelf<ReceiveNote>,
    pub datagram: bool,
}

impl OwnQueue {
    /// Ends the oldest receive, if it has this tag and `length` bytes fit it.
    #[inline(always)]
    pub(super) fn complete(&mut self, tag: u32, length: u32) -> Option<(u64, Option<Packet>)> {
        let oldest = self.ring.oldest();
        if tag != self.shelf.index(oldest) {
            return None;
        }
        let slot = self.shelf.slot(oldest);
        if length >= slot.note.length_bound {
            return None;
        }
        slot.note.length_bound = 0;
        self.ring.retire();
        Some((slot.note.id, slot.take()))
    }
}

/// A QP that holds no packet, on its way to or from its core.
#[derive(Debug)]
pub(super) struct IdleQp {
    pub state: Box<QpState>,
    pub sends: EmptyShelf<SendNote>,
    /// With `state.rq`.
    pub receives: Option<EmptyShelf<ReceiveNote>>,
}

/// Everything but the packets. The fields that every message needs come first.
#[derive(Debug)]
#[repr(C, align(64))]
pub(super) struct QpState {
    pub datagram: bool,
    pub sq: SendRing,
    pub srq: Option<QueueHandle>,
    pub qpn: u32,
    pub end: End,
    /// While the core has the QP, this is in its [`OwnQueue`] instead.
    pub rq: Option<ReceiveRing>,
}

/// How far a QP has wound down, and why.
#[derive(Debug, Default)]
pub(super) struct End {
    pub begun: bool,
    /// Whether it is in the poller's list of QPs with something left to do.
    pub listed: bool,
    /// Once the poller has consumed this many CQEs, it has seen all that were written before.
    pub due: u64,
    /// Whether the card has said that it will write no more CQEs for it.
    pub terminated: bool,
    /// Whether its outstanding work has been reported as flushed. Later CQEs for it are moot.
    pub flushed: bool,
    /// Once the keeper has stopped it: whether the card confirmed that.
    pub stopped: Option<bool>,
    pub evidence: Evidence,
}

/// What the dump needs from the core.
#[derive(Debug, Default)]
pub(super) struct Evidence {
    /// The first error, or `Success`.
    pub status: CompletionStatus,
    pub vendor_status: u8,
    /// What the driver itself found wrong.
    pub detail: Option<&'static str>,
    pub wqe: Option<WqeCopy>,
    pub cqe: Option<Cqe>,
    pub flushed: u64,
    /// The send, receive and completion queues as the QP began to wind down.
    pub queues: Option<(Snapshot, Option<Snapshot>, Snapshot)>,
}

impl IdleQp {
    pub(super) fn new(state: QpState) -> Self {
        Self {
            sends: EmptyShelf::new(state.sq.room()),
            receives: state.rq.as_ref().map(|ring| EmptyShelf::new(ring.size())),
            state: Box::new(state),
        }
    }

    pub(super) fn bind(mut self) -> (Qp, Option<OwnQueue>) {
        let own = self.state.rq.take().zip(self.receives);
        let own = own.map(|(ring, shelf)| OwnQueue {
            ring,
            shelf: shelf.into_shelf(),
            datagram: self.state.datagram,
        });
        let qp = Qp {
            state: self.state,
            sends: self.sends.into_shelf(),
        };
        (qp, own)
    }

    /// Lets the rings be used again, once firmware has destroyed the QP.
    pub(super) fn release(self) {
        self.state.sq.release();
        if let Some(rq) = self.state.rq {
            rq.release();
        }
    }
}

impl Qp {
    /// Leaks any packet that it still holds.
    pub(super) fn unbind(mut self, own: Option<OwnQueue>) -> IdleQp {
        let (ring, receives) = own.map(|own| (own.ring, own.shelf.into_empty())).unzip();
        self.state.rq = ring;
        IdleQp {
            state: self.state,
            sends: self.sends.into_empty(),
            receives,
        }
    }
}
