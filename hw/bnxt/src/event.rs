//! What a device reports unasked.

use std::fmt;

use bnxt_hsi::rcfw::{cq_error, requester_error, responder_error};

use crate::{CqId, Failure, Qpn, SrqId};

/// The state of the port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Link {
    /// Whether it can carry frames.
    pub up: bool,
    /// In Mb/s; 0 while it is down.
    pub speed: u32,
}

/// Something that happened to a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// The link went up or down, or changed its speed.
    Link(Link),
    /// A QP went into the error state. Its completions may say so earlier, later or never.
    QpFailed {
        /// Which.
        qpn: Qpn,
        /// Why.
        fault: QpFault,
    },
    /// A stopped QP will take no more buffers from its SRQ.
    LastWqeReached(Qpn),
    /// A CQ overflowed or is otherwise unusable, and so are its QPs.
    CqFailed {
        /// Which.
        cq: CqId,
        /// Why.
        fault: CqFault,
    },
    /// An SRQ is unusable. The QP that found it out has a `QpFailed` too.
    SrqFailed(SrqId),
    /// An armed CQ that has no channel has a completion, and is no longer armed.
    CqNotified(CqId),
    /// An SRQ has fallen below its limit, which is now 0.
    SrqLimitReached(SrqId),
    /// The card has dropped doorbells. Each queue's owner must call its `ring_again`.
    DoorbellsLost,
    /// The device must be closed. This comes once, and is the last event.
    Failed(Failure),
}

/// Firmware's codes for why a QP failed, which `Display` puts in words.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QpFault {
    /// One of [`requester_error`].
    pub requester: u8,
    /// One of [`responder_error`].
    pub responder: u8,
}

impl QpFault {
    /// Whether it arose in serving the peer.
    pub fn is_responders(self) -> bool {
        self.responder != responder_error::NONE
    }
}

impl fmt::Display for QpFault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sending = requester_error::describe(self.requester);
        let receiving = responder_error::describe(self.responder);
        match (self.requester, self.responder) {
            (_, responder_error::NONE) => f.write_str(sending),
            (requester_error::NONE, _) => f.write_str(receiving),
            _ => write!(f, "{sending}, and {receiving}"),
        }
    }
}

/// Firmware's code for why a CQ failed, one of [`cq_error`], which `Display` puts in words.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CqFault(pub u8);

impl fmt::Display for CqFault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(cq_error::describe(self.0))
    }
}
