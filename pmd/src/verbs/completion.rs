//! What polling reports.

use std::fmt;
use std::net::IpAddr;

use bnxt_diag::CompletionStatus;
use bnxt_driver::queues::Opcode;

use super::{Incoming, QueuePair};
use crate::{Error, Packet};

/// The end of a work request, or a change in a queue pair.
#[derive(Debug)]
#[non_exhaustive]
// A plain tag, and both packets at one offset, keep its drop small enough to be inlined.
#[repr(u8)]
pub enum Completion {
    /// A signalled request succeeded, and so did all that were posted before it on its queue pair.
    #[non_exhaustive]
    Done {
        /// Where it was posted.
        qp: QueuePair,
        /// Its packet, if it was posted with one. A read or an atomic has filled it.
        packet: Option<Packet>,
        /// The request's id.
        id: u64,
        /// What it did.
        operation: Operation,
        /// The queue pair's [`context`](super::QpOptions::context).
        context: u64,
    },
    /// A message arrived, or an RDMA write with an immediate did.
    #[non_exhaustive]
    Received {
        /// Where it arrived.
        qp: QueuePair,
        /// The message, if the receive was posted with a packet.
        packet: Option<Packet>,
        /// The id of the receive that it used.
        id: u64,
        /// [`Operation::Send`], or [`Operation::Write`], which leaves the receive's buffer empty.
        operation: Operation,
        /// The size of the message or the write.
        len: usize,
        /// The sender's immediate.
        immediate: Option<u32>,
        /// The sender of a datagram that arrived in a packet.
        source: Option<Source>,
        /// The queue pair's [`context`](super::QpOptions::context).
        context: u64,
    },
    /// A work request failed, or was flushed, and the card is done with its memory. Its queue pair
    /// is closing, unless this was the receive of a datagram that was too long.
    #[non_exhaustive]
    Failed {
        /// Where it was posted. For a shared queue that is flushed as a whole, it is a queue pair
        /// that used it, or else names none.
        qp: QueuePair,
        /// Its id.
        id: u64,
        /// What it was to do.
        operation: Operation,
        /// Why it did not.
        status: Status,
        /// The card's own code for that.
        vendor_status: u8,
        /// The queue pair's [`context`](super::QpOptions::context).
        context: u64,
    },
    /// A peer asks a listener for a connection.
    #[non_exhaustive]
    Incoming {
        /// What to accept or reject.
        request: Incoming,
    },
    /// A queue pair has connected, and can send.
    #[non_exhaustive]
    Connected {
        /// Which.
        qp: QueuePair,
        /// After [`connect`](crate::Core::connect), the listener's data, padded with zeros.
        data: Vec<u8>,
        /// The queue pair's [`context`](super::QpOptions::context).
        context: u64,
    },
    /// A queue pair could not connect. Close it.
    #[non_exhaustive]
    ConnectFailed {
        /// Which.
        qp: QueuePair,
        /// Why.
        error: Error,
        /// If the peer rejected it, the data that it gave, padded with zeros.
        data: Vec<u8>,
        /// The queue pair's [`context`](super::QpOptions::context).
        context: u64,
    },
    /// A queue pair is gone, and its packets are back in their pools.
    #[non_exhaustive]
    Closed {
        /// Which.
        qp: QueuePair,
        /// Its first error, unless it was closed without one.
        error: Option<Status>,
        /// The queue pair's [`context`](super::QpOptions::context).
        context: u64,
    },
}

/// The sender of a datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Source {
    /// Its address on the Ethernet.
    pub address: IpAddr,
    /// Its queue pair's number.
    pub qpn: u32,
}

/// The kind of a work request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Operation {
    /// A message or a datagram.
    Send,
    /// An RDMA write.
    Write,
    /// An RDMA read.
    Read,
    /// An atomic fetch-and-add.
    FetchAdd,
    /// An atomic compare-and-swap.
    CompareSwap,
    /// A receive.
    Receive,
}

impl Operation {
    #[inline(always)]
    pub(super) fn of(opcode: Opcode) -> Self {
        match opcode {
            Opcode::Send => Self::Send,
            Opcode::Write => Self::Write,
            Opcode::Read => Self::Read,
            Opcode::FetchAdd => Self::FetchAdd,
            Opcode::CompareSwap => Self::CompareSwap,
            Opcode::Receive => Self::Receive,
        }
    }
}

/// Why a work request was not done. It prints as its name, the cause and the likely remedy.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Status(pub(super) CompletionStatus);

impl Status {
    /// Its queue pair had failed or been closed. This is not an error in itself.
    pub const FLUSHED: Self = Self(CompletionStatus::WrFlushErr);
    /// The peer stopped acknowledging.
    pub const RETRIES_EXCEEDED: Self = Self(CompletionStatus::RetryExcErr);
    /// The peer had no receive posted, through every retry.
    pub const RNR_RETRIES_EXCEEDED: Self = Self(CompletionStatus::RnrRetryExcErr);
    /// The peer refused access to its memory.
    pub const REMOTE_ACCESS: Self = Self(CompletionStatus::RemAccessErr);
    /// The peer found the request invalid: too long for its buffer, for one.
    pub const REMOTE_INVALID_REQUEST: Self = Self(CompletionStatus::RemInvReqErr);
    /// A message was longer than our buffer.
    pub const LOCAL_LENGTH: Self = Self(CompletionStatus::LocLenErr);
    /// The request named memory that is not registered.
    pub const LOCAL_PROTECTION: Self = Self(CompletionStatus::LocProtErr);
    /// The peer tried to use our memory without the right to.
    pub const LOCAL_ACCESS: Self = Self(CompletionStatus::LocAccessErr);
    /// The device failed.
    pub const FATAL: Self = Self(CompletionStatus::FatalErr);

    /// Its value in `enum ibv_wc_status`.
    pub fn code(self) -> u8 {
        self.0 as u8
    }

    /// Its name in verbs, in lower case, such as `retry_exc_err`.
    pub fn name(self) -> &'static str {
        self.0.name()
    }
}

impl fmt::Debug for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {} {}", self.name(), self.0.cause(), self.0.remedy())
    }
}

impl std::error::Error for Status {}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        Self::new(crate::ErrorKind::Connection, status.to_string())
    }
}
