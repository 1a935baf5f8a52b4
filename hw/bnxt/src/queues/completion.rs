//! The completion queue, and the private copies of its entries.

use std::net::IpAddr;

use bnxt_dma::DmaSpace;
use bnxt_hsi::cqe::{self, SIZE, TYPE_TOGGLE_OFFSET, kind, receive_flags};
use bnxt_hsi::doorbell::{Doorbell, Kind};
use bnxt_hsi::layout::{Decode, Value};
use bnxt_hsi::wqe::TAG_MASK;
use zerocopy::transmute;

use super::doorbell::QueueDoorbell;
use super::ring::{Cursor, RingMemory, read_barrier};
use super::{DoorbellWriter, RingAddress, RingError, Snapshot, check_size};

/// The fewest entries consumed between two doorbells. It divides the size of every ring.
const DOORBELL_INTERVAL: u32 = 64;
/// The doorbell's index has 24 bits.
const MAX_CAPACITY: u32 = (1 << 23) - DOORBELL_INTERVAL;

/// A kind of entry that the card does not have, with which the host strikes one out.
const DISCARDED: u8 = 0xc << 1;
/// The whole last word of such an entry, but for its toggle.
const DISCARDED_HEAD: u64 = (u64::MAX << u8::BITS) | DISCARDED as u64;

/// A completion queue.
#[derive(Debug)]
pub struct CompletionRing {
    cursor: Cursor<SIZE, { DOORBELL_INTERVAL as usize * SIZE }>,
    /// The toggle of entries left from the lap before.
    stale: u64,
    doorbell: QueueDoorbell,
    /// How many entries had been consumed when the card began this ring, and its position then.
    origin: (u64, u32),
    /// The entries consumed between two doorbells: a power of two.
    interval: u32,
    memory: RingMemory,
}

impl CompletionRing {
    /// Allocates a ring that cannot overrun while at most `capacity` entries wait in it.
    pub fn new(dma: &DmaSpace, capacity: u32) -> Result<Self, RingError> {
        check_size("the completion queue size", capacity, 1, MAX_CAPACITY)?;
        let size = (capacity + DOORBELL_INTERVAL).next_power_of_two();
        let len = size as usize * SIZE;
        let memory = RingMemory::new(dma, len, "a completion queue")?;
        Ok(Self {
            cursor: Cursor::new(memory.ring(0, len)),
            stale: 0,
            origin: (0, 0),
            interval: DOORBELL_INTERVAL,
            doorbell: QueueDoorbell::new(Kind::Cq, size),
            memory,
        })
    }

    /// The capacity of the largest ring with at most `size` entries.
    pub(crate) fn capacity_of(size: u32) -> u32 {
        (1_u32 << size.max(1).ilog2()).saturating_sub(DOORBELL_INTERVAL)
    }

    /// Its page list, for firmware.
    pub fn address(&self) -> RingAddress {
        self.memory.address()
    }

    /// Its size in entries, for firmware.
    pub fn size(&self) -> u32 {
        self.doorbell.size()
    }

    /// Names the queue that firmware made of it.
    pub fn set_id(&mut self, id: u32) {
        self.doorbell.set_id(id);
    }

    /// Its id.
    pub fn id(&self) -> u32 {
        self.doorbell.id()
    }

    /// How many entries have been consumed.
    #[inline(always)]
    pub fn consumed(&self) -> u64 {
        (self.cursor.position() / SIZE) as u64
    }

    /// How far it has been consumed as the card counts, with the epoch above the index.
    pub(crate) fn position(&self) -> u32 {
        self.position_after(self.consumed())
    }

    fn position_after(&self, consumed: u64) -> u32 {
        let (before, position) = self.origin;
        position.wrapping_add(consumed.saturating_sub(before) as u32)
    }

    /// Starts [`polled`](Self::polled) from 0.
    #[inline(always)]
    pub fn begin_poll(&mut self) {
        self.cursor.mark();
    }

    /// How many entries this poll has consumed.
    #[inline(always)]
    pub fn polled(&self) -> usize {
        self.cursor.since_mark()
    }

    /// The last word of the next entry, which tells whether the card has written it, and what as.
    #[inline(always)]
    pub fn head(&self) -> Head {
        Head(self.cursor.current().load::<TYPE_TOGGLE_OFFSET>() ^ self.stale)
    }

    /// A copy of the next entry, whose `head` says that it has been written. Of the three words
    /// before the head it reads `WORDS`, and leaves the others 0.
    #[inline(always)]
    pub fn read<const WORDS: usize>(&self, head: Head) -> Cqe {
        debug_assert!(head.is_written());
        let entry = self.cursor.current();
        read_barrier();
        let third = if WORDS > 2 { entry.load::<16>() } else { 0 };
        Cqe([entry.load::<0>(), entry.load::<8>(), third, head.0])
    }

    /// A copy of the next entry, if the card has written it.
    #[inline]
    pub fn peek(&self) -> Option<Cqe> {
        let head = self.head();
        head.is_written().then(|| self.read::<3>(head))
    }

    /// Consumes the next entry. The card hears of it later, in bulk; returns whether it may have now.
    #[inline(always)]
    pub fn advance(&mut self, writer: &mut DoorbellWriter) -> bool {
        let rings = self.cursor.advance();
        if rings {
            self.report(writer);
        }
        rings
    }

    #[cold]
    #[inline(never)]
    fn report(&mut self, writer: &mut DoorbellWriter) {
        self.stale = self.stale_at(self.cursor.position());
        if self.consumed() as u32 & (self.interval - 1) == 0 {
            self.ring(writer);
        }
    }

    /// Rings as seldom as it can while at most `capacity` entries wait.
    pub(crate) fn use_spare_room(&mut self, capacity: u32, writer: &mut DoorbellWriter) {
        let spare = self.size().saturating_sub(capacity.max(1));
        let interval = 1 << spare.max(DOORBELL_INTERVAL).ilog2();
        if std::mem::replace(&mut self.interval, interval) > interval {
            self.ring(writer);
        }
    }

    /// Tells the card how many entries have been consumed, out of turn.
    pub fn ring(&self, writer: &mut DoorbellWriter) {
        writer.ring(self.doorbell.at(self.position()));
    }

    /// The entries that wait, each with its position in bytes.
    pub(crate) fn waiting(&self) -> impl Iterator<Item = (usize, Cqe)> {
        let (start, ring) = (self.cursor.position(), self.cursor.ring());
        (start..start + ring.len())
            .step_by(SIZE)
            .map_while(|position| {
                let entry = ring.words(position);
                let head = Head(entry.load::<TYPE_TOGGLE_OFFSET>() ^ self.stale_at(position));
                read_barrier();
                let words = || {
                    [
                        entry.load::<0>(),
                        entry.load::<8>(),
                        entry.load::<16>(),
                        head.0,
                    ]
                };
                head.is_written().then(|| (position, Cqe(words())))
            })
    }

    fn stale_at(&self, position: usize) -> u64 {
        u64::from(position & self.cursor.ring().len() != 0)
    }

    /// Writes an entry as the card would have.
    fn store(&self, position: usize, Cqe([first, second, third, head]): Cqe) {
        let entry = self.cursor.ring().words(position);
        entry.store::<0>(first);
        entry.store::<8>(second);
        entry.store::<16>(third);
        entry
            .store::<TYPE_TOGGLE_OFFSET>((head | u64::from(cqe::TOGGLE)) ^ self.stale_at(position));
    }

    /// Strikes out those of the waiting entries that `is_unwanted` picks.
    pub fn discard(&mut self, mut is_unwanted: impl FnMut(Cqe) -> bool) {
        for (position, _) in self.waiting().filter(|&(_, cqe)| is_unwanted(cqe)) {
            self.store(position, Cqe([0, 0, 0, DISCARDED_HEAD]));
        }
    }

    /// Whether the card has written the entry with which it leaves a ring that has been resized.
    pub(crate) fn is_cut_off(&self) -> bool {
        self.waiting()
            .any(|(_, cqe)| cqe.cut_off_toggle().is_some())
    }

    /// Carries on from a smaller ring that the card has cut off, and tells the card so.
    ///
    /// The card starts at this ring's first entry. What still waits in `old` goes into its last
    /// ones, as if from the lap before, so a poll needs to know nothing of the move.
    pub(crate) fn take_over(&mut self, old: &Self, writer: &mut DoorbellWriter) {
        let mut cqes: Vec<_> = old.waiting().map(|(_, cqe)| cqe).collect();
        let count = cqes
            .iter()
            .position(|cqe| cqe.cut_off_toggle().is_some())
            .unwrap_or(cqes.len());
        let toggle = cqes.drain(count..).find_map(Cqe::cut_off_toggle);
        let size = self.size();
        let cut_off = old.consumed() + count as u64;
        let origin = (cut_off + 1).next_multiple_of(2 * u64::from(size));
        let start = (origin as usize - count) * SIZE;
        for (position, cqe) in (start..).step_by(SIZE).zip(cqes) {
            self.store(position, cqe);
        }
        self.cursor.move_to(start);
        self.stale = self.stale_at(start);
        // As in rdma-core, the epoch runs on, and changes if the index goes back.
        let laps = old.position_after(cut_off).div_ceil(old.size());
        self.origin = (origin, laps % 2 * size);
        self.set_id(old.id());
        let acknowledgement =
            Doorbell::roce(Kind::CqCutoffAck, self.id()).with_epoch(laps % 2 == 1);
        writer.ring(acknowledgement.with_toggle(toggle.unwrap_or(0)));
    }

    /// Writes the entry with this number, as the card would.
    #[cfg(test)]
    pub(crate) fn produce(&self, number: usize, cqe: [u8; SIZE]) {
        let [first, second, third, last]: [u64; 4] = transmute!(cqe);
        let entry = self.cursor.ring().words(number * SIZE);
        entry.store::<0>(first);
        entry.store::<8>(second);
        entry.store::<16>(third);
        entry.store::<TYPE_TOGGLE_OFFSET>(last | u64::from(number & self.size() as usize == 0));
    }

    /// A copy of the ring around the next entry. Only the card knows the producer's index.
    pub fn snapshot(&self) -> Snapshot {
        let position = self.cursor.position();
        Snapshot::of(
            self.cursor.ring(),
            self.address(),
            (self.size(), SIZE),
            position,
            position,
        )
    }

    /// Lets its memory be used again, once firmware has destroyed the queue.
    pub fn release(self) {
        drop(self.cursor);
        self.memory.release();
    }
}

/// The last word of an entry, with its toggle set if the entry is of this lap.
#[derive(Clone, Copy, Debug)]
pub struct Head(u64);

/// A kind of entry that reports success: toggle, kind, status and flags as they lie in a [`Head`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape(u32);

impl Shape {
    const SENT: Self = Self::new(kind::REQUEST | cqe::TOGGLE, cqe::STATUS_OK, 0);
    /// What every kind of entry has.
    const COMMON: Self = Self::new(cqe::KIND_MASK | cqe::TOGGLE, u8::MAX, 0);
    const CHECKED: Self = Self::new(
        cqe::KIND_MASK | cqe::TOGGLE,
        u8::MAX,
        receive_flags::SRQ | receive_flags::RDMA_WRITE,
    );

    #[inline(always)]
    const fn new(type_toggle: u8, status: u8, flags: u16) -> Self {
        let [low, high] = flags.to_le_bytes();
        Self(u32::from_le_bytes([type_toggle, status, low, high]))
    }

    /// The arrival of a datagram or an RC message, in a buffer of an SRQ or of the QP's own queue.
    #[inline(always)]
    pub const fn message(datagram: bool, shared: bool) -> Self {
        let kind = if datagram {
            kind::RECEIVE_UD
        } else {
            kind::RECEIVE_RC
        };
        Self::new(
            kind | cqe::TOGGLE,
            cqe::STATUS_OK,
            if shared { receive_flags::SRQ } else { 0 },
        )
    }
}

impl Head {
    /// An entry that has not been written.
    pub const UNWRITTEN: Self = Self(0);
    /// An entry that has been written, and has no [`Shape`].
    pub const SHAPELESS: Self = Self(u64::MAX);

    /// Whether the card has written the entry.
    #[inline(always)]
    pub fn is_written(self) -> bool {
        self.0 & u64::from(cqe::TOGGLE) != 0
    }

    /// Whether the card has written the entry, to say that sends have succeeded.
    #[inline(always)]
    pub fn is_sent(self) -> bool {
        self.0 as u32 & Shape::COMMON.0 == Shape::SENT.0
    }

    /// Whether the card has written the entry, for an RC message in the QP's own queue that has no
    /// flag at all: no immediate, for one.
    #[inline(always)]
    pub fn is_bare_message(self) -> bool {
        self.0 as u32 == Shape::message(false, false).0
    }

    /// Whether the card has written the entry, with this shape.
    #[inline(always)]
    pub fn is(self, shape: Shape) -> bool {
        self.0 as u32 & Shape::CHECKED.0 == shape.0
    }
}

/// A copy of one entry. Nothing in it has been checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cqe(pub [u64; 4]);

/// What an entry says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Completion {
    /// Sends have completed.
    Sent {
        /// The QP's handle.
        handle: u64,
        /// For the send ring to interpret.
        consumer: u16,
        /// A [`cqe::request_status`], or 0.
        status: u8,
    },
    /// A receive has completed.
    Received(RecvCompletion),
    /// The QP has stopped.
    Terminal {
        /// The QP's handle.
        handle: u64,
        /// The sends before this index succeeded.
        consumer: Option<u16>,
    },
    /// The host has struck it out.
    Discarded,
    /// A kind of entry that we never cause.
    Unknown,
}

/// The completion of a receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RecvCompletion {
    /// The QP's handle.
    pub handle: u64,
    /// The receive's tag.
    pub tag: u32,
    /// The message's size, with the room for the IP header if it is a datagram.
    pub length: u32,
    /// A [`cqe::receive_status`], or 0.
    pub status: u8,
    /// Bits of [`receive_flags`].
    pub flags: u16,
    /// The immediate, if the message had one.
    pub immediate: Option<u32>,
    /// The key that the message invalidated, if it did.
    pub invalidated_key: Option<u32>,
    /// The sender's QP, if the message is a datagram.
    pub source_qpn: Option<u32>,
}

impl RecvCompletion {
    /// Whether it is that of an RDMA write with an immediate, which leaves the buffer untouched.
    #[inline(always)]
    pub fn is_write(&self) -> bool {
        self.source_qpn.is_none() && self.flags & receive_flags::RDMA_WRITE != 0
    }

    /// Whether the buffer came from an SRQ.
    #[inline(always)]
    pub fn is_from_srq(&self) -> bool {
        self.flags & receive_flags::SRQ != 0
    }

    /// Whether a datagram came over IPv4.
    #[inline(always)]
    pub fn is_ipv4(&self) -> bool {
        self.flags & receive_flags::IP_VERSION_MASK == receive_flags::IPV4
    }

    /// Whether a datagram came over IPv6.
    pub fn is_ipv6(&self) -> bool {
        self.flags & receive_flags::IP_VERSION_MASK == receive_flags::IPV6
    }

    /// Which of our addresses a datagram was sent to, from the same room as its sender.
    pub fn destination_address(&self, header: &[u8; cqe::GRH_SIZE]) -> IpAddr {
        if self.is_ipv4() {
            let [.., destination]: [[u8; 4]; 10] = transmute!(*header);
            destination.into()
        } else {
            let [.., high, low]: [[u8; 8]; 5] = transmute!(*header);
            let destination: [u8; 16] = transmute!([high, low]);
            destination.into()
        }
    }

    /// A datagram's sender, from the room for the IP header at the start of its buffer.
    #[inline(always)]
    pub fn source_address(&self, header: &[u8; cqe::GRH_SIZE]) -> IpAddr {
        // An IPv4 header fills the second half of the room. Either header ends with its source and
        // its destination.
        if self.is_ipv4() {
            let [.., source, _destination]: [[u8; 4]; 10] = transmute!(*header);
            source.into()
        } else {
            let [_, high, low, _, _]: [[u8; 8]; 5] = transmute!(*header);
            let source: [u8; 16] = transmute!([high, low]);
            source.into()
        }
    }
}

impl Cqe {
    /// What the answer to it must carry, if it is the last entry of a resized ring.
    fn cut_off_toggle(self) -> Option<u8> {
        const TOGGLE_AT: u32 = 5;
        let first = self.0[3] as u8;
        (first & cqe::KIND_MASK == kind::CUT_OFF).then_some((first >> TOGGLE_AT) & 0b11)
    }

    #[inline(always)]
    fn kind(&self) -> u8 {
        self.0[3] as u8 & cqe::KIND_MASK
    }

    #[inline(always)]
    fn bytes(&self) -> [u8; SIZE] {
        let [first, second, third, last] = self.0;
        transmute!([first.to_le(), second.to_le(), third.to_le(), last.to_le()])
    }

    /// What it says.
    #[inline(always)]
    pub fn parse(&self) -> Completion {
        match self.kind() {
            kind::REQUEST => {
                let entry = self.request();
                Completion::Sent {
                    handle: entry.qp_handle.get(),
                    consumer: entry.sq_consumer.get(),
                    status: entry.status,
                }
            }
            kind::RECEIVE_RC => Completion::Received(self.receive(false)),
            kind::RECEIVE_UD => Completion::Received(self.receive(true)),
            kind::TERMINAL => {
                let entry: cqe::Terminal = transmute!(self.bytes());
                Completion::Terminal {
                    handle: entry.qp_handle.get(),
                    consumer: Some(entry.sq_consumer.get()).filter(|&at| at != cqe::NO_INDEX),
                }
            }
            _ if self.0[3] & !u64::from(cqe::TOGGLE) == DISCARDED_HEAD => Completion::Discarded,
            _ => Completion::Unknown,
        }
    }

    /// An RC receive's tag with the reserved bits above it, for a caller that checks its range.
    #[inline(always)]
    pub fn unmasked_tag(&self) -> u32 {
        let entry: cqe::ReceiveRc = transmute!(self.bytes());
        entry.tag.get()
    }

    /// Reads it as the completion of sends.
    #[inline(always)]
    pub fn request(&self) -> cqe::Request {
        transmute!(self.bytes())
    }

    /// Reads it as the completion of a datagram's receive, or else of an RC message's.
    #[inline(always)]
    pub fn receive(&self, datagram: bool) -> RecvCompletion {
        // The two layouts agree on every field but the length and the source.
        let rc: cqe::ReceiveRc = transmute!(self.bytes());
        let ud: cqe::ReceiveUd = transmute!(self.bytes());
        let flags = rc.flags.get();
        RecvCompletion {
            handle: rc.qp_handle.get(),
            tag: rc.tag.get() & TAG_MASK,
            length: match datagram {
                true => (ud.length.get() & cqe::ReceiveUd::LENGTH_MASK).into(),
                false => rc.length.get(),
            },
            status: rc.status,
            flags,
            immediate: (flags & receive_flags::IMMEDIATE != 0).then_some(rc.immediate.get()),
            invalidated_key: (!datagram && flags & receive_flags::INVALIDATE != 0)
                .then_some(rc.immediate.get()),
            source_qpn: datagram.then(|| ud.source_qpn()),
        }
    }

    /// Its kind in words, and its fields by name.
    pub fn decode(&self) -> (&'static str, Vec<(String, Value)>) {
        macro_rules! fields {
            ($layout:ty) => {{
                let entry: $layout = transmute!(self.bytes());
                entry.decode()
            }};
        }
        match self.kind() {
            kind::REQUEST => ("req", fields!(cqe::Request)),
            kind::RECEIVE_RC => ("res_rc", fields!(cqe::ReceiveRc)),
            kind::RECEIVE_UD => ("res_ud", fields!(cqe::ReceiveUd)),
            kind::TERMINAL => ("terminal", fields!(cqe::Terminal)),
            _ => ("unknown", fields!(cqe::Base)),
        }
    }
}
