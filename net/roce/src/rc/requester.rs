//! The sending side of a connection: segmentation, acknowledgement and go-back-N.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::syndrome::rnr_delay;
use super::{Counters, Fence, Mtu, Nak, Operation, Request, Syndrome};
use crate::{Header, Opcode, Psn};

/// The most packets, and so messages, that await acknowledgement.
const MAX_WINDOW: u32 = 128;
/// Every loss halves the window down to this, since all that follows a gap is sent in vain.
const MIN_WINDOW: u32 = 32;
/// Inside a long message, every so many PSNs ask for an acknowledgement.
const ACK_EVERY: u32 = 16;
/// The timer may run for one to four times its nominal value. We start at one, to recover fast,
/// and double it this often, to outlast a peer that is merely slow.
const MAX_DOUBLINGS: i8 = 2;
/// After recent losses the timer starts this many halvings short, since a lost NAK or last packet
/// would otherwise idle the connection for a whole timeout. These early resends use up no retry.
const EARLY_HALVINGS: i8 = 4;
const TIMEOUT_UNIT_NANOS: u64 = 4096;
const MAX_TIMEOUT_CODE: u8 = 31;
const ENDLESS_RNR_RETRIES: u8 = 7;

/// The attributes that a QP has by RTS.
#[derive(Clone, Copy, Debug)]
pub struct RequesterConfig {
    /// The peer's QP.
    pub dest_qpn: u32,
    /// The PSN of the first packet.
    pub first_psn: Psn,
    /// The path MTU.
    pub mtu: Mtu,
    /// The timer is 4.096 µs times two to this power; 0 turns it off.
    pub timeout: u8,
    /// How often to resend without progress.
    pub retries: u8,
    /// How often to resend to a peer that has no buffer; 7 is endless.
    pub rnr_retries: u8,
    /// The most reads and atomics in flight.
    pub read_depth: u8,
}

/// Why the oldest request that has not completed never will.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// The peer does not acknowledge it.
    RetriesExceeded,
    /// The peer has no buffer for it.
    RnrRetriesExceeded,
    /// The peer refused it.
    Refused(Nak),
    /// Its response is of the wrong kind.
    BadResponse,
    /// Its response has the wrong length.
    BadResponseLength,
}

/// A request packet to send.
#[derive(Debug)]
pub struct Outgoing<T> {
    /// Its headers.
    pub header: Header,
    /// The request that it belongs to.
    pub work: T,
    /// Where its payload starts in the message.
    pub offset: u32,
    /// The size of its payload.
    pub length: u32,
}

/// Where a response's data belongs. Store it, then call [`Requester::placed`].
#[derive(Debug)]
pub struct Placement<T> {
    /// The read or atomic.
    pub work: T,
    /// Where the data starts in its buffer.
    pub offset: u32,
}

struct Entry<T> {
    request: Request,
    first_psn: Psn,
    packets: u32,
    work: T,
}

impl<T> Entry<T> {
    #[inline]
    fn holds(&self, psn: Psn) -> bool {
        psn - self.first_psn < self.packets
    }

    #[inline]
    fn end(&self) -> Psn {
        self.first_psn + self.packets
    }
}

/// Turns requests into packets until they are acknowledged. `T` names a request to the caller.
///
/// The PSNs run in this order: `unacked`, `cursor`, `sent_end`, `next_psn`.
pub struct Requester<T> {
    config: RequesterConfig,
    entries: VecDeque<Entry<T>>,
    /// How many entries have completed and wait to be taken.
    completed: usize,
    /// How many of the others are reads or atomics.
    fetches: u8,
    unacked: Psn,
    /// The next PSN to send, and the entry that holds it.
    cursor: Psn,
    cursor_entry: usize,
    /// The first PSN that has never been sent.
    sent_end: Psn,
    next_psn: Psn,
    window: u32,
    /// Resends, and RNR NAKs, since the last progress.
    retries: u8,
    rnr_retries: u8,
    /// The timer runs for its nominal value times two to this power.
    backoff: i8,
    deadline: Option<Instant>,
    is_waiting_for_buffer: bool,
}

impl<T: Copy> Requester<T> {
    /// An idle requester. It never allocates again.
    pub fn new(config: RequesterConfig) -> Self {
        Self {
            config,
            entries: VecDeque::with_capacity(MAX_WINDOW as usize),
            completed: 0,
            fetches: 0,
            unacked: config.first_psn,
            cursor: config.first_psn,
            cursor_entry: 0,
            sent_end: config.first_psn,
            next_psn: config.first_psn,
            window: MAX_WINDOW,
            retries: 0,
            rnr_retries: 0,
            backoff: 0,
            deadline: None,
            is_waiting_for_buffer: false,
        }
    }

    /// The first PSN of the next request.
    #[inline]
    pub fn next_psn(&self) -> Psn {
        self.next_psn
    }

    /// Whether every request has completed and been taken.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.entries.is_empty()
    }

    /// Whether it has sent all that it was given, and has room for more.
    #[inline]
    pub fn wants_request(&self) -> bool {
        self.cursor == self.next_psn && self.may_send() && self.entries.len() < MAX_WINDOW as usize
    }

    /// Adds a request, when [`Self::wants_request`].
    #[inline]
    pub fn push(&mut self, request: Request, work: T) {
        let packets = self.config.mtu.packets(request.remote.length);
        self.entries.push_back(Entry {
            request,
            first_psn: self.next_psn,
            packets,
            work,
        });
        self.fetches += u8::from(request.operation.fetches());
        self.next_psn = self.next_psn + packets;
    }

    /// The next packet, if one may go now. Call [`Self::sent`] once it is on the wire.
    #[inline]
    pub fn next_packet(&self) -> Option<Outgoing<T>> {
        let entry = self
            .entries
            .get(self.cursor_entry)
            .filter(|_| self.may_send())?;
        if entry.first_psn == self.sent_end && !self.may_start(&entry.request) {
            return None;
        }
        let (request, mtu, index) = (
            &entry.request,
            self.config.mtu,
            self.cursor - entry.first_psn,
        );
        let mut header = request.header(mtu, index, self.config.dest_qpn, self.cursor);
        header.ack_request |=
            (index + 1).is_multiple_of(ACK_EVERY) || self.cursor - self.unacked + 1 == self.window;
        let (offset, length) = if request.operation.fetches() {
            (0, 0)
        } else {
            mtu.segment(request.remote.length, index)
        };
        Some(Outgoing {
            header,
            work: entry.work,
            offset,
            length,
        })
    }

    /// Moves past the packet that [`Self::next_packet`] gave.
    #[inline]
    pub fn sent(&mut self, now: Instant, counters: &mut Counters) {
        let Some(entry) = self.entries.get(self.cursor_entry) else {
            return;
        };
        let is_new = self.cursor == self.sent_end;
        self.cursor = if entry.request.operation.fetches() {
            entry.end()
        } else {
            self.cursor + 1
        };
        self.cursor_entry += usize::from(self.cursor == entry.end());
        if is_new {
            self.sent_end = self.cursor;
        } else {
            counters.retransmitted += 1;
        }
        if self.deadline.is_none() {
            self.restart_timer(now);
        }
    }

    /// Takes the oldest request if it has completed.
    #[inline]
    pub fn pop_completed(&mut self) -> Option<T> {
        self.completed = self.completed.checked_sub(1)?;
        self.cursor_entry -= 1;
        self.entries.pop_front().map(|entry| entry.work)
    }

    /// When [`Self::expire`] has something to do.
    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// Ends an RNR wait, or goes back to the oldest unacknowledged packet, if it is time.
    pub fn expire(&mut self, now: Instant, counters: &mut Counters) -> Result<(), Failure> {
        if self.deadline.take_if(|deadline| *deadline <= now).is_none() {
            return Ok(());
        }
        if std::mem::take(&mut self.is_waiting_for_buffer) {
            return Ok(());
        }
        counters.timeouts += 1;
        if self.backoff < 0 {
            self.backoff += EARLY_HALVINGS / 2;
            self.go_back();
            self.restart_timer(now);
            return Ok(());
        }
        self.backoff = (self.backoff + 1).min(MAX_DOUBLINGS);
        self.retry(now)
    }

    /// Acts on a packet from the responder, whose payload has `length` bytes.
    #[inline]
    pub fn receive(
        &mut self,
        header: &Header,
        length: usize,
        now: Instant,
        counters: &mut Counters,
    ) -> Result<Option<Placement<T>>, Failure> {
        let is_in_flight = header.psn - self.unacked < self.sent_end - self.unacked;
        match Syndrome::decode(header.syndrome) {
            Some(Syndrome::Ack) if is_in_flight && header.opcode == Opcode::ACKNOWLEDGE => {
                self.acknowledge_or_retry(header.psn + 1, now, counters)?;
            }
            Some(Syndrome::Ack) if is_in_flight => {
                if self.acknowledge_or_retry(header.psn, now, counters)? {
                    return self.place(header, length).map(Some);
                }
            }
            // Reordering can fill a gap before its NAK is sent, which then only acknowledges.
            Some(Syndrome::Sequence) if header.psn == self.sent_end => {
                self.acknowledge_or_retry(header.psn, now, counters)?;
            }
            Some(Syndrome::Sequence) if is_in_flight && !self.is_waiting_for_buffer => {
                counters.sequence_naks += 1;
                self.acknowledge(header.psn, now);
                self.retry(now)?;
            }
            Some(Syndrome::NotReady(timer)) if is_in_flight && !self.is_waiting_for_buffer => {
                counters.rnr_naks += 1;
                self.acknowledge(header.psn, now);
                self.wait_for_buffer(now + rnr_delay(timer))?;
            }
            Some(Syndrome::Fatal(nak)) if is_in_flight => {
                self.acknowledge(header.psn, now);
                return Err(Failure::Refused(nak));
            }
            _ => counters.stray_responses += 1,
        }
        Ok(None)
    }

    /// Accepts the response whose [`Placement`] has been stored.
    pub fn placed(&mut self, now: Instant) {
        self.advance(1);
        self.note_progress(now);
    }

    fn place(&self, header: &Header, length: usize) -> Result<Placement<T>, Failure> {
        let entry = self
            .entries
            .get(self.completed)
            .ok_or(Failure::BadResponse)?;
        let is_atomic = header.opcode == Opcode::ATOMIC_ACKNOWLEDGE;
        let (offset, expected) = match entry.request.operation {
            Operation::Read if !is_atomic => self
                .config
                .mtu
                .segment(entry.request.remote.length, header.psn - entry.first_psn),
            Operation::CompareSwap { .. } | Operation::FetchAdd { .. } if is_atomic => (0, 0),
            _ => return Err(Failure::BadResponse),
        };
        let placement = Placement {
            work: entry.work,
            offset,
        };
        (length == expected as usize)
            .then_some(placement)
            .ok_or(Failure::BadResponseLength)
    }

    #[inline]
    fn may_send(&self) -> bool {
        !self.is_waiting_for_buffer && self.cursor - self.unacked < self.window
    }

    /// Whether the newest request's fence and the read depth let it begin.
    #[inline]
    fn may_start(&self, request: &Request) -> bool {
        let earlier_fetches = self.fetches - u8::from(request.operation.fetches());
        let is_within_depth =
            !request.operation.fetches() || earlier_fetches < self.config.read_depth;
        is_within_depth
            && match request.fence {
                Fence::None => true,
                Fence::Reads => earlier_fetches == 0,
                Fence::All => self.unacked == self.sent_end,
            }
    }

    /// Takes the PSNs before `end` as acknowledged. False if a lost response stands in the way.
    #[inline]
    fn acknowledge(&mut self, end: Psn, now: Instant) -> bool {
        let before = self.unacked;
        while self.unacked != end
            && let Some(entry) = self.entries.get(self.completed)
            && !entry.request.operation.fetches()
        {
            self.advance((end - self.unacked).min(entry.end() - self.unacked));
        }
        if self.unacked != before {
            self.note_progress(now);
        }
        self.unacked == end
    }

    fn acknowledge_or_retry(
        &mut self,
        end: Psn,
        now: Instant,
        counters: &mut Counters,
    ) -> Result<bool, Failure> {
        let is_whole = self.acknowledge(end, now);
        // Everything after a gap shows the same gap, so only the first sign of it counts.
        if !is_whole && self.retries == 0 && !self.is_waiting_for_buffer {
            counters.missing_responses += 1;
            self.retry(now)?;
        }
        Ok(is_whole)
    }

    /// Moves `unacked` on, no further than the end of its entry.
    #[inline]
    fn advance(&mut self, packets: u32) {
        let overtakes_cursor = self.cursor - self.unacked <= packets;
        self.unacked = self.unacked + packets;
        if let Some(entry) = self
            .entries
            .get(self.completed)
            .filter(|entry| !entry.holds(self.unacked))
        {
            self.fetches -= u8::from(entry.request.operation.fetches());
            self.completed += 1;
        }
        if overtakes_cursor {
            self.rewind();
        }
    }

    #[inline]
    fn note_progress(&mut self, now: Instant) {
        (self.retries, self.rnr_retries) = (0, 0);
        self.window = (self.window + 1).min(MAX_WINDOW);
        self.backoff = if self.window < MAX_WINDOW {
            -EARLY_HALVINGS
        } else {
            0
        };
        self.is_waiting_for_buffer = false;
        self.restart_timer(now);
    }

    #[inline]
    fn rewind(&mut self) {
        (self.cursor, self.cursor_entry) = (self.unacked, self.completed);
    }

    fn retry(&mut self, now: Instant) -> Result<(), Failure> {
        if self.retries >= self.config.retries {
            return Err(Failure::RetriesExceeded);
        }
        self.retries += 1;
        self.go_back();
        self.restart_timer(now);
        Ok(())
    }

    fn wait_for_buffer(&mut self, until: Instant) -> Result<(), Failure> {
        if self.config.rnr_retries != ENDLESS_RNR_RETRIES {
            if self.rnr_retries >= self.config.rnr_retries {
                return Err(Failure::RnrRetriesExceeded);
            }
            self.rnr_retries += 1;
        }
        // The peer is alive.
        self.retries = 0;
        self.go_back();
        (self.is_waiting_for_buffer, self.deadline) = (true, Some(until));
        Ok(())
    }

    fn go_back(&mut self) {
        self.window = (self.window / 2).max(MIN_WINDOW);
        self.rewind();
    }

    #[inline]
    fn restart_timer(&mut self, now: Instant) {
        let runs = self.config.timeout != 0 && self.unacked != self.sent_end;
        self.deadline = runs.then(|| {
            let exponent = self
                .config
                .timeout
                .min(MAX_TIMEOUT_CODE)
                .saturating_add_signed(self.backoff);
            now + Duration::from_nanos(TIMEOUT_UNIT_NANOS << exponent)
        });
    }
}
