//! What a responder needs of the host's memory and queues, and how that can fail.

use super::Nak;
use crate::Remote;

/// A kind of remote access.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "named as in verbs")]
pub enum Access {
    Write,
    Read,
    Atomic,
}

/// Why a key does not allow an access.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Denial {
    /// There is no such key.
    Key,
    /// It belongs to another protection domain.
    Domain,
    /// It, or the QP, lacks the right.
    Permission,
    /// The bytes are outside its region.
    Range,
}

/// Why a responder ends the connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// A message is longer than [`MAX_MESSAGE`](super::MAX_MESSAGE).
    MessageTooLong,
    /// A payload does not fit the MTU, its opcode or the announced length.
    LengthMismatch,
    /// A send is longer than the receive buffer.
    BufferTooSmall,
    /// The opcode cannot follow the one before.
    OpcodeOrder,
    /// The opcode is reserved, or asks for something that we do not do.
    Unsupported,
    /// An atomic's address is not a multiple of eight.
    Misaligned,
    /// The peer has more reads and atomics in flight than agreed.
    TooManyReads,
    /// The key does not allow it.
    Denied(Access, Denial),
    /// The receive request is malformed.
    BadReceive,
    /// The host's own keys or memory failed.
    LocalMemory,
    /// The completion could not be written.
    Completion,
}

impl Fault {
    /// What the requester is told.
    pub fn nak(self) -> Nak {
        match self {
            Self::Denied(..) => Nak::RemoteAccess,
            Self::BadReceive | Self::LocalMemory | Self::Completion => Nak::RemoteOperation,
            _ => Nak::InvalidRequest,
        }
    }
}

/// A message that has used up a receive request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "named as in verbs")]
pub struct Message {
    pub length: u32,
    pub immediate: Option<u32>,
    /// It was an RDMA write, so the buffer is untouched.
    pub is_write: bool,
    pub solicited: bool,
}

/// The host, as a responder sees it.
pub trait Target {
    /// Takes the next receive request for the message that is arriving. False if there is none.
    fn take_receive(&mut self) -> Result<bool, Fault>;

    /// Stores part of the message in that request's buffer.
    fn scatter(&mut self, offset: u32, bytes: &[u8]) -> Result<(), Fault>;

    /// Completes that request.
    fn complete(&mut self, message: Message) -> Result<(), Fault>;

    /// Checks a whole access before any of it is done.
    fn check(&mut self, remote: Remote, access: Access) -> Result<(), Fault>;

    /// Stores part of an RDMA write.
    fn write(&mut self, key: u32, address: u64, bytes: &[u8]) -> Result<(), Fault>;

    /// Replaces a word by what `change` makes of it, if anything, and returns the old value.
    fn update(
        &mut self,
        key: u32,
        address: u64,
        change: impl FnOnce(u64) -> Option<u64>,
    ) -> Result<u64, Fault>;
}
