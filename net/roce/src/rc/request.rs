//! A work request, and the packets that it becomes.

use super::Mtu;
use crate::{Header, Opcode, Psn, Remote};

/// What a request asks of the responder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "named as in verbs")]
pub enum Operation {
    Send { immediate: Option<u32> },
    Write { immediate: Option<u32> },
    Read,
    CompareSwap { compare: u64, swap: u64 },
    FetchAdd { add: u64 },
}

impl Operation {
    /// Whether data comes back, so that no later acknowledgement can stand for its response.
    #[inline]
    pub fn fetches(&self) -> bool {
        !matches!(self, Self::Send { .. } | Self::Write { .. })
    }
}

/// What must have completed before a request starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fence {
    /// Nothing.
    None,
    /// Earlier reads and atomics.
    Reads,
    /// All earlier requests.
    All,
}

/// One message to send.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    /// What to do.
    pub operation: Operation,
    /// The message's length, at most [`MAX_MESSAGE`](super::MAX_MESSAGE), and but for a send its
    /// place at the responder.
    pub remote: Remote,
    /// Whether to ask for an event at the responder.
    pub solicited: bool,
    /// What to wait for.
    pub fence: Fence,
}

impl Request {
    /// The headers of packet `index`. For a read, they ask for the responses from `index` on.
    #[inline]
    pub(super) fn header(&self, mtu: Mtu, index: u32, dest_qpn: u32, psn: Psn) -> Header {
        let is_last = index + 1 == mtu.packets(self.remote.length);
        let mut header = Header {
            remote: self.remote,
            ..Header::new(Opcode::READ_REQUEST, dest_qpn, psn)
        };
        match self.operation {
            Operation::Send { immediate } | Operation::Write { immediate } => {
                let is_send = matches!(self.operation, Operation::Send { .. });
                let send = match (index == 0, is_last, immediate.is_some()) {
                    (true, false, _) => Opcode::SEND_FIRST,
                    (false, false, _) => Opcode::SEND_MIDDLE,
                    (false, true, false) => Opcode::SEND_LAST,
                    (false, true, true) => Opcode::SEND_LAST_IMMEDIATE,
                    (true, true, false) => Opcode::SEND_ONLY,
                    (true, true, true) => Opcode::SEND_ONLY_IMMEDIATE,
                };
                // The writes are numbered in the same order as the sends.
                header.opcode = if is_send {
                    send
                } else {
                    Opcode(Opcode::WRITE_FIRST.0 + send.0)
                };
                header.immediate = immediate.unwrap_or(0);
                header.solicited = self.solicited && is_last && (is_send || immediate.is_some());
            }
            Operation::Read => {
                let (offset, _) = mtu.segment(self.remote.length, index);
                header.remote.address = self.remote.address.wrapping_add(offset.into());
                header.remote.length -= offset;
            }
            Operation::CompareSwap { compare, swap } => {
                (header.opcode, header.compare, header.swap) =
                    (Opcode::COMPARE_SWAP, compare, swap);
            }
            Operation::FetchAdd { add } => (header.opcode, header.swap) = (Opcode::FETCH_ADD, add),
        }
        header.ack_request = is_last || self.operation.fetches();
        header
    }
}
