//! Completion queues: their entries, their notifications, and overrun.

use bnxt_hsi::cqe::{self, Notification, notification};
use bnxt_hsi::rcfw::{CqErrorEvent, cq_error, entry_kind};
use bnxt_hsi::regs::Chip;
use zerocopy::{IntoBytes, transmute};

use super::fault::PlannedFaults;
use super::position::Position;
use super::qp::Identity;
use crate::host::{Host, PageList, Table};
use crate::profile;
use crate::role::Role;
use crate::violation::ViolationKind;

const TOGGLE_MASK: u8 = 0b11;

pub(super) type Entry = [u8; cqe::SIZE];
/// An entry as it is put together in registers. Copying fields that were just stored one by one
/// would stall until every earlier store had reached the cache, the payload's included.
type Words = [u64; cqe::SIZE / size_of::<u64>()];

/// How a CQ or an SRQ reaches its notification queue.
pub(super) struct Notifier {
    pub nq: u16,
    /// How many notifications it has ever sent.
    pub sent: u16,
    handle: u64,
    /// `None` until first enabled. Each notification disables it again.
    is_enabled: Option<bool>,
    toggle: u8,
}

impl Notifier {
    pub fn new(nq: u16, handle: u64) -> Self {
        Self {
            nq,
            sent: 0,
            handle,
            is_enabled: None,
            toggle: 0,
        }
    }

    pub fn enable(&mut self, chip: Chip, toggle: u8) {
        if self.is_current(chip, toggle) {
            self.is_enabled = Some(true);
        }
    }

    /// Whether a request to arm counts. On P7, one that predates the last notification does not.
    pub fn may_arm(&self, chip: Chip, toggle: u8) -> Result<bool, String> {
        self.is_enabled
            .ok_or("it is armed before arming was enabled")?;
        Ok(self.is_current(chip, toggle))
    }

    /// False if it is not enabled.
    pub fn notify(&mut self, host: &mut Host, kind: u8, event: u8) -> bool {
        if self.is_enabled != Some(true) {
            return false;
        }
        self.is_enabled = Some(false);
        self.sent = self.sent.wrapping_add(1);
        self.toggle = (self.toggle + u8::from(host.chip == Chip::P7)) & TOGGLE_MASK;
        let entry = Notification {
            type_toggle: kind | self.toggle << notification::TOGGLE_SHIFT,
            event,
            handle_low: (self.handle as u32).into(),
            handle_high: ((self.handle >> u32::BITS) as u32).into(),
            ..Notification::default()
        };
        host.notify(self.nq, transmute!(entry));
        true
    }

    fn is_current(&self, chip: Chip, toggle: u8) -> bool {
        chip == Chip::P5 || toggle == self.toggle
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Arming {
    Off,
    Solicited,
    All,
}

pub(super) struct Cq {
    pub dpi: u32,
    pub notifier: Notifier,
    pub arming: Arming,
    pub has_failed: bool,
    pages: PageList,
    size: u32,
    detects_overrun: bool,
    producer: Position,
    /// The entries that the host has not yet announced as read.
    unread: u32,
    /// The entries written since the last solicited or failed one.
    since_solicited: u32,
    /// It has been resized, and the host has yet to reach the end of the old ring.
    is_cut_off: bool,
    /// Whether the host's epoch is the opposite of the ring's lap. It runs on across a resize.
    is_epoch_flipped: bool,
}

impl Cq {
    pub fn new(
        pages: PageList,
        size: u32,
        dpi: u32,
        notifier: Notifier,
        detects_overrun: bool,
    ) -> Self {
        Self {
            dpi,
            notifier,
            arming: Arming::Off,
            has_failed: false,
            pages,
            size,
            detects_overrun,
            producer: Position::default(),
            unread: 0,
            since_solicited: u32::MAX,
            is_cut_off: false,
            is_epoch_flipped: false,
        }
    }

    /// Ends the ring with a cut-off entry, in the place that it keeps free, and goes on in `pages`.
    /// False if it has failed, or the last resize is not over.
    pub fn resize(&mut self, host: &mut Host, pages: PageList, size: u32) -> bool {
        let mut cut_off: Entry = [0; cqe::SIZE];
        cut_off[cqe::TYPE_TOGGLE_OFFSET] = cqe::kind::CUT_OFF;
        if self.has_failed || self.is_cut_off || !self.write(host, transmute!(cut_off), false) {
            return false;
        }
        (self.pages, self.size, self.is_cut_off) = (pages, size, true);
        (self.producer, self.unread) = (Position::default(), 0);
        true
    }

    /// The host has moved to the start of the new ring.
    pub fn acknowledge_cut_off(&mut self, at: Position) -> Result<(), String> {
        if !self.is_cut_off || at.index != 0 {
            return Err(format!(
                "{at} is not the start of a CQ that was just resized"
            ));
        }
        (self.is_cut_off, self.is_epoch_flipped) = (false, at.epoch);
        Ok(())
    }

    #[inline]
    pub fn consume(&mut self, mut to: Position) -> Result<(), String> {
        if self.is_cut_off {
            // It is about the old ring, which takes no more entries.
            return Ok(());
        }
        to.epoch ^= self.is_epoch_flipped;
        let unread = (to.index < self.size).then(|| self.producer.after(to, self.size));
        match unread.filter(|unread| *unread <= self.unread) {
            Some(unread) => self.unread = unread,
            None => {
                let Self {
                    size,
                    producer,
                    unread,
                    ..
                } = self;
                return Err(format!(
                    "{to} is not among the last {unread} entries of a CQ of {size}, whose producer is at {producer}"
                ));
            }
        }
        Ok(())
    }

    /// Entries that came before the CQ was armed count too, or one could slip between a driver's
    /// last look and its doorbell.
    #[inline(always)]
    pub fn notify_if_due(&mut self, host: &mut Host) {
        let is_due = match self.arming {
            Arming::Off => false,
            Arming::Solicited => self.since_solicited < self.unread,
            Arming::All => self.unread > 0,
        };
        if is_due && self.notifier.notify(host, notification::CQ, 0) {
            self.arming = Arming::Off;
        }
    }

    #[inline]
    fn is_full(&self) -> bool {
        self.unread + 1 >= self.size && self.detects_overrun
    }

    #[inline(always)]
    fn write(&mut self, host: &mut Host, mut words: Words, is_solicited: bool) -> bool {
        let toggle = if self.producer.epoch { 0 } else { cqe::TOGGLE };
        words[cqe::TYPE_TOGGLE_OFFSET / size_of::<u64>()] |= u64::from(toggle).to_le();
        let offset = u64::from(self.producer.index) * cqe::SIZE as u64;
        let written = host.memory.publish_paged(
            &self.pages,
            offset,
            words.as_bytes(),
            cqe::TYPE_TOGGLE_OFFSET,
            "a completion",
        );
        host.memory.cqes += 1;
        self.producer.advance(1, self.size);
        self.unread = self.unread.saturating_add(1);
        self.since_solicited = if is_solicited {
            0
        } else {
            self.since_solicited.saturating_add(1)
        };
        self.notify_if_due(host);
        written.is_ok()
    }
}

/// Where an entry goes.
#[derive(Clone, Copy)]
pub(super) struct Completion {
    cq: u32,
    qpn: u32,
    /// An overrun may be an application's doing.
    is_exposed: bool,
    /// The sender asked for an event, or it reports a failure.
    is_solicited: bool,
}

impl Completion {
    #[inline(always)]
    pub fn new(cq: u32, owner: &Identity, is_solicited: bool) -> Self {
        Self {
            cq,
            qpn: owner.number,
            is_exposed: owner.is_exposed,
            is_solicited,
        }
    }
}

pub(super) struct CompletionQueues {
    pub table: Table<Cq>,
    pub planned: PlannedFaults,
    /// The CQs that have failed and whose QPs have yet to.
    new_failures: Vec<u32>,
}

impl CompletionQueues {
    pub fn new(role: Role) -> Self {
        Self {
            table: role.table(profile::FIRST_CQ_ID, profile::MAX_CQS),
            planned: PlannedFaults::default(),
            new_failures: Vec::new(),
        }
    }

    #[inline]
    pub fn has_new_failure(&self) -> bool {
        !self.new_failures.is_empty()
    }

    pub fn take_new_failure(&mut self) -> Option<u32> {
        self.new_failures.pop()
    }

    /// Writes `entry`, whose toggle is clear. False if the CQ has failed, now or before; `creq` is
    /// told of that.
    #[inline(always)]
    pub fn post(
        &mut self,
        host: &mut Host,
        creq: u16,
        completion: Completion,
        entry: Entry,
    ) -> bool {
        let [first, second, third, last]: Words = transmute!(entry);
        match self.table.get_mut(completion.cq) {
            Some(cq) if !cq.has_failed && !cq.is_full() && self.planned.is_empty() => {
                let is_send = entry[cqe::TYPE_TOGGLE_OFFSET] == cqe::kind::REQUEST;
                cq.write(host, [first, second, third, last], completion.is_solicited)
                    || self.fail(host, creq, completion.cq, is_send)
            }
            _ => self.post_with_care(host, creq, completion, [first, second, third, last]),
        }
    }

    #[cold]
    fn post_with_care(
        &mut self,
        host: &mut Host,
        creq: u16,
        completion: Completion,
        words: Words,
    ) -> bool {
        let entry: Entry = transmute!(words);
        let is_send = entry[cqe::TYPE_TOGGLE_OFFSET] == cqe::kind::REQUEST;
        let Some(cq) = self
            .table
            .get_mut(completion.cq)
            .filter(|cq| !cq.has_failed)
        else {
            return false;
        };
        let Some(entries) = self.planned.apply(completion.qpn, entry) else {
            return self.fail(host, creq, completion.cq, is_send);
        };
        for entry in entries {
            if cq.is_full() && !completion.is_exposed {
                let message = format!(
                    "CQ {} of {} entries is overrun by QP {}",
                    completion.cq, cq.size, completion.qpn
                );
                host.violation(ViolationKind::Overflow, message);
            }
            if cq.is_full() || !cq.write(host, transmute!(entry), completion.is_solicited) {
                return self.fail(host, creq, completion.cq, is_send);
            }
        }
        true
    }

    /// Always false, as the completion is lost.
    #[cold]
    fn fail(&mut self, host: &mut Host, creq: u16, id: u32, is_send: bool) -> bool {
        if let Some(cq) = self.table.get_mut(id) {
            cq.has_failed = true;
        }
        self.new_failures.push(id);
        let event = CqErrorEvent {
            kind: entry_kind::QP_EVENT,
            reason: if is_send {
                cq_error::SEND_OVERFLOW
            } else {
                cq_error::RECEIVE_OVERFLOW
            },
            xid: id.into(),
            event: CqErrorEvent::EVENT,
            ..CqErrorEvent::default()
        };
        host.notify(creq, transmute!(event));
        false
    }
}
