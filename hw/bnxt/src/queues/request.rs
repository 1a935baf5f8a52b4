//! What a send queue can be asked to do, and the header that asks it.

use bnxt_hsi::wqe::{self, RESERVED_LKEY, flags, kind};

/// A scatter/gather entry: local memory for a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Sge {
    /// Where it starts, in the terms of `key`.
    pub address: u64,
    /// The local key of its region.
    pub key: u32,
    /// Its size in bytes.
    pub len: u32,
}

impl Sge {
    /// Memory named by its bus address, which needs no region.
    #[inline(always)]
    pub fn at(iova: u64, len: u32) -> Self {
        Self {
            address: iova,
            len,
            key: RESERVED_LKEY,
        }
    }

    #[inline(always)]
    pub(super) fn entry(self) -> wqe::Sge {
        wqe::Sge {
            address: self.address.into(),
            lkey: self.key.into(),
            length: self.len.into(),
        }
    }
}

/// Memory of the peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Remote {
    /// Where it starts, in the terms of `key`.
    pub address: u64,
    /// The remote key of its region.
    pub key: u32,
}

/// Where a datagram goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Destination {
    /// The id of the host's address handle.
    pub ah_id: u32,
    /// The QP on that host.
    pub qpn: u32,
    /// That QP's Q_Key.
    pub qkey: u32,
}

/// What a request does. All but `Datagram` are for RC QPs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names are those of the verbs")]
pub enum Operation {
    Send,
    SendInvalidate {
        key: u32,
    },
    Datagram(Destination),
    Write(Remote),
    Read(Remote),
    FetchAdd {
        target: Remote,
        add: u64,
    },
    CompareSwap {
        target: Remote,
        compare: u64,
        swap: u64,
    },
}

/// The kind of a work request, as its completion names it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u8)]
#[allow(missing_docs, reason = "the names are those of the verbs")]
pub enum Opcode {
    #[default]
    Send,
    Write,
    Read,
    FetchAdd,
    CompareSwap,
    Receive,
}

/// A request for a send queue, without its data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    /// What to do.
    pub operation: Operation,
    /// A word for the peer's completion. Sends and writes can carry one.
    pub immediate: Option<u32>,
    /// Any of [`SIGNAL`](Self::SIGNAL), [`FENCE`](Self::FENCE) and [`SOLICITED`](Self::SOLICITED).
    pub flags: u8,
}

impl Request {
    /// Its success is to be reported.
    pub const SIGNAL: u8 = flags::SIGNAL;
    /// It waits for earlier reads and atomics.
    pub const FENCE: u8 = flags::READ_FENCE;
    /// It wakes a peer that waits for solicited events.
    pub const SOLICITED: u8 = flags::SOLICITED;

    /// An unsignalled request with no immediate.
    #[inline(always)]
    pub const fn new(operation: Operation) -> Self {
        Self {
            operation,
            immediate: None,
            flags: 0,
        }
    }

    /// Whether it has [`SIGNAL`](Self::SIGNAL).
    #[inline(always)]
    pub const fn is_signalled(&self) -> bool {
        self.flags & Self::SIGNAL != 0
    }

    /// What its completion will call it.
    #[inline(always)]
    pub const fn opcode(&self) -> Opcode {
        match self.operation {
            Operation::Send | Operation::SendInvalidate { .. } | Operation::Datagram(_) => {
                Opcode::Send
            }
            Operation::Write(_) => Opcode::Write,
            Operation::Read(_) => Opcode::Read,
            Operation::FetchAdd { .. } => Opcode::FetchAdd,
            Operation::CompareSwap { .. } => Opcode::CompareSwap,
        }
    }

    /// Its [`wqe::kind`].
    #[inline(always)]
    pub(super) const fn kind(&self) -> u8 {
        match (self.operation, self.immediate) {
            (Operation::SendInvalidate { .. }, _) => kind::SEND_WITH_INVALIDATE,
            (Operation::Send | Operation::Datagram(_), None) => kind::SEND,
            (Operation::Send | Operation::Datagram(_), Some(_)) => kind::SEND_WITH_IMMEDIATE,
            (Operation::Write(_), None) => kind::WRITE,
            (Operation::Write(_), Some(_)) => kind::WRITE_WITH_IMMEDIATE,
            (Operation::Read(_), _) => kind::READ,
            (Operation::FetchAdd { .. }, _) => kind::FETCH_AND_ADD,
            (Operation::CompareSwap { .. }, _) => kind::COMPARE_AND_SWAP,
        }
    }

    /// The header's two slots, for a WQE of `wqe_size` slots that moves `length` bytes.
    #[inline(always)]
    pub(super) fn header(&self, wqe_size: u8, length: u32) -> [[u64; 2]; 2] {
        let (wqe_type, flags) = (self.kind(), self.flags);
        let immediate = self.immediate.unwrap_or(0).into();
        let send = wqe::Send {
            wqe_type,
            flags,
            wqe_size,
            immediate,
            length: length.into(),
            ..Default::default()
        };
        let atomic = |target: Remote, compare: u64, swap: u64| wqe::Atomic {
            wqe_type,
            flags,
            wqe_size,
            rkey: target.key.into(),
            remote_address: target.address.into(),
            swap: swap.into(),
            compare: compare.into(),
            ..Default::default()
        };
        match self.operation {
            Operation::Send => zerocopy::transmute!(send),
            Operation::SendInvalidate { key } => zerocopy::transmute!(wqe::Send {
                immediate: key.into(),
                ..send
            }),
            Operation::Datagram(to) => zerocopy::transmute!(wqe::Send {
                qkey: to.qkey.into(),
                dest_qpn: (to.qpn & wqe::QPN_MASK).into(),
                ah_id: (to.ah_id & wqe::AH_MASK).into(),
                ..send
            }),
            Operation::Write(remote) | Operation::Read(remote) => zerocopy::transmute!(wqe::Rdma {
                wqe_type,
                flags,
                wqe_size,
                immediate,
                length: length.into(),
                remote_address: remote.address.into(),
                rkey: remote.key.into(),
                ..Default::default()
            }),
            // Linux's kernel driver and its library put the addend in different fields.
            Operation::FetchAdd { target, add } => zerocopy::transmute!(atomic(target, add, add)),
            Operation::CompareSwap {
                target,
                compare,
                swap,
            } => zerocopy::transmute!(atomic(target, compare, swap)),
        }
    }
}
