//! Work requests for a send queue, and why one was not posted.

use std::fmt;
use std::marker::PhantomData;

use bnxt_dma::ThreadBound;
use bnxt_driver::queues::{self, Operation};
use bnxt_fabric::PathsId;

use super::{Address, Host, Remote};
use crate::poller::{Refusal, Refused, rarely};
use crate::{Error, ErrorKind, Packet};

/// What to do with some data. It is posted with that data, by [`Sends`](super::Sends).
///
/// A request that succeeds has no completion unless it is [`signalled`](Self::signalled). One that
/// fails always has.
///
/// A datagram's request borrows its [`Host`]. The others borrow nothing, and can be `'static`.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Request<'a> {
    pub(super) inner: queues::Request,
    pub(super) id: u64,
    /// Of a datagram's address handle.
    pub(super) issuer: PathsId,
    host: PhantomData<&'a Host>,
}

impl<'a> Request<'a> {
    #[inline(always)]
    fn new(operation: Operation) -> Self {
        Self {
            inner: queues::Request::new(operation),
            id: 0,
            issuer: PathsId::NONE,
            host: PhantomData,
        }
    }

    /// Sends the data as a message on a connection.
    #[inline(always)]
    pub fn send() -> Self {
        Self::new(Operation::Send)
    }

    /// Sends the data as a datagram.
    #[inline(always)]
    pub fn send_to(address: Address<'a>) -> Self {
        Self {
            issuer: address.issuer,
            ..Self::new(Operation::Datagram(address.destination))
        }
    }

    /// Writes the data to the peer's memory.
    #[inline(always)]
    pub fn write(target: Remote) -> Self {
        Self::new(Operation::Write(target.for_driver()))
    }

    /// Overwrites the data with as many bytes of the peer's memory.
    #[inline(always)]
    pub fn read(source: Remote) -> Self {
        Self::new(Operation::Read(source.for_driver()))
    }

    /// Adds to an aligned word of the peer's. The data is 8 bytes, which get the word's old value
    /// in little-endian order.
    #[inline(always)]
    pub fn fetch_add(target: Remote, add: u64) -> Self {
        Self::new(Operation::FetchAdd {
            target: target.for_driver(),
            add,
        })
    }

    /// Sets an aligned word of the peer's to `swap` if it equals `compare`. The data is as for
    /// [`fetch_add`](Self::fetch_add).
    #[inline(always)]
    pub fn compare_swap(target: Remote, compare: u64, swap: u64) -> Self {
        Self::new(Operation::CompareSwap {
            target: target.for_driver(),
            compare,
            swap,
        })
    }

    /// The number that its completion will carry. The default is 0.
    #[inline(always)]
    pub fn id(self, id: u64) -> Self {
        Self { id, ..self }
    }

    /// Asks for a [`Completion::Done`](super::Completion::Done), which also hands its packet back.
    #[inline(always)]
    pub fn signalled(self) -> Self {
        self.with_flag(queues::Request::SIGNAL)
    }

    /// Adds a word for the peer's completion to a send or a write. A write then uses up a receive.
    #[inline(always)]
    pub fn immediate(mut self, value: u32) -> Self {
        self.inner.immediate = Some(value);
        self
    }

    /// Holds it back until all earlier reads and atomics have completed.
    #[inline(always)]
    pub fn fenced(self) -> Self {
        self.with_flag(queues::Request::FENCE)
    }

    /// Sets the solicited-event bit, which wakes a peer that sleeps until such a message.
    #[inline(always)]
    pub fn solicited(self) -> Self {
        self.with_flag(queues::Request::SOLICITED)
    }

    #[inline(always)]
    fn with_flag(mut self, flag: u8) -> Self {
        self.inner.flags |= flag;
        self
    }
}

/// Why a work request was not posted. It is small, and making it allocates nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reason {
    Refused(Refusal),
    WrongService,
    ForeignHost,
    OverMtu,
    OverMessage,
    AtomicLength,
    CannotCarry,
}

impl From<Reason> for Error {
    #[inline(always)]
    fn from(reason: Reason) -> Self {
        Self::fixed(
            ErrorKind::InvalidInput,
            match reason {
                Reason::Refused(Refusal::Full) => {
                    let message =
                        "posting: the queue is full. Poll for completions, or make it deeper";
                    return Self::fixed(ErrorKind::Exhausted, message);
                }
                Reason::Refused(Refusal::Foreign) => {
                    "posting: the packet belongs to another NIC. Copy it into one of this core's"
                }
                Reason::Refused(Refusal::TooLong) => {
                    "posting: the data is too long to go inline. Raise `QpOptions::inline`, or post a packet"
                }
                Reason::Refused(Refusal::TooManySges) => {
                    "posting: the list has more pieces than the queue takes. Raise `QpOptions::sges`; a shared queue takes 6"
                }
                Reason::OverMessage => "posting: a message cannot be longer than 2 GiB. Split it",
                Reason::WrongService => {
                    "posting: a datagram QP takes only `Request::send_to`, and a reliable one takes all but that"
                }
                Reason::ForeignHost => {
                    "posting: the datagram's `Host` was resolved on another NIC, or before this one was reopened. Call `Core::resolve` again"
                }
                Reason::OverMtu => {
                    "posting: a datagram cannot be longer than the path MTU, which `Core::endpoint` gives"
                }
                Reason::AtomicLength => {
                    "posting: an atomic needs exactly 8 bytes, in one piece, for the old value"
                }
                Reason::CannotCarry => {
                    "posting: a read or an atomic cannot be inline, or have an immediate"
                }
            },
        )
    }
}

/// A packet that was not posted, with the reason.
///
/// `?` turns it into an [`Error`], or into `anyhow`'s or a boxed one. Those two keep the packet until
/// they are dropped; if that happens on another thread, its buffer stays out of use.
///
/// ```no_run
/// # use pmd::verbs::{QueuePair, Request};
/// fn send(core: &mut pmd::Core, qp: QueuePair, packet: pmd::Packet) -> anyhow::Result<()> {
///     core.sends(qp)?.post(Request::send(), packet)?;
///     Ok(())
/// }
/// ```
pub struct Rejected {
    packet: ThreadBound,
    reason: Reason,
}

impl Rejected {
    /// Whether the only trouble was a full queue, so that it can be posted again after a poll.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.reason == Reason::Refused(Refusal::Full)
    }

    /// The packet, unchanged.
    ///
    /// # Panics
    ///
    /// On another thread than the packet's own.
    #[inline]
    pub fn into_packet(mut self) -> Packet {
        Packet(
            self.packet
                .take()
                .expect("a packet cannot leave its core's thread"),
        )
    }

    #[inline(always)]
    pub(super) fn new(Packet(packet): Packet, reason: Reason) -> Self {
        rarely();
        Self {
            packet: ThreadBound::new(packet),
            reason,
        }
    }

    #[inline(always)]
    pub(super) fn refused(Refused(packet, refusal): Refused) -> Self {
        Self::new(Packet(packet), Reason::Refused(refusal))
    }
}

impl From<Rejected> for Error {
    fn from(rejected: Rejected) -> Self {
        rejected.reason.into()
    }
}

impl fmt::Display for Rejected {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Error::from(self.reason).fmt(f)
    }
}

impl fmt::Debug for Rejected {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&Error::from(self.reason), f)
    }
}

impl std::error::Error for Rejected {}
