//! A QP as its core holds it.

use bnxt_diag::CompletionStatus;
use bnxt_dma::{EmptyShelf, Packet, Shelf, Slot};
use bnxt_driver::queues::{
    Cqe, HandleTable, Position, ReceiveRing, Segment, SendRing, Snapshot, WqeCopy,
};

use super::Handle;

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
pub(super) fn fill(slot: &mut Slot<ReceiveNote>, buffer: Segment, id: u64, packet: Option<Packet>) {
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
    pub srq: Option<Handle>,
}

/// What a QP may be fit for.
pub(super) mod fit {
    pub const ANYTHING: usize = 0;
    pub const SENDS: usize = 1;
    pub const RECEIVES: usize = 2;
    /// A message that arrives before the core knows of the connection is unusual, and so makes it
    /// catch up before anyone replies.
    pub const MESSAGES: usize = 3;
    pub const DATAGRAMS: usize = 4;
    pub const USES: usize = 5;
}

pub(super) type Qps = HandleTable<Qp, { fit::USES }>;

/// The QP that `handle` names, if it is still there.
#[inline(always)]
pub(super) fn find(qps: &mut Qps, handle: Handle) -> Option<&mut Qp> {
    qps.get::<{ fit::ANYTHING }>(handle.0)
}

#[derive(Debug)]
pub(super) struct Qp {
    pub state: Box<QpState>,
    pub sends: Shelf<SendNote>,
    pub receives: Shelf<ReceiveNote>,
}

/// A QP that holds no packet, on its way to or from its core.
#[derive(Debug)]
pub(super) struct IdleQp {
    pub state: Box<QpState>,
    pub sends: EmptyShelf<SendNote>,
    pub receives: EmptyShelf<ReceiveNote>,
}

/// Everything but the packets. The fields that every message needs come first.
#[derive(Debug)]
#[repr(C, align(64))]
pub(super) struct QpState {
    pub datagram: bool,
    pub sq: SendRing,
    pub rq: Option<ReceiveRing>,
    pub srq: Option<Handle>,
    pub qpn: u32,
    pub end: End,
}

/// How far a QP has wound down, and why.
#[derive(Debug, Default)]
pub(super) struct End {
    pub begun: bool,
    /// Whether it is in the lane's list of QPs with something left to do.
    pub listed: bool,
    /// Once the lane has consumed this many CQEs, it has seen all that were written before.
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
        // More slots than requests, so that the slot after the last request is always vacant.
        let receives = state.rq.as_ref().map_or(0, ReceiveRing::room) + 1;
        Self {
            sends: EmptyShelf::new(state.sq.room()),
            receives: EmptyShelf::new(receives),
            state: Box::new(state),
        }
    }

    pub(super) fn bind(self) -> Qp {
        Qp {
            state: self.state,
            sends: self.sends.into_shelf(),
            receives: self.receives.into_shelf(),
        }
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
    pub(super) fn unbind(self) -> IdleQp {
        IdleQp {
            state: self.state,
            sends: self.sends.into_empty(),
            receives: self.receives.into_empty(),
        }
    }
}
