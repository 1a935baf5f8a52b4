//! Datagrams on their way out, and those that are repeated until they are answered.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use super::{Counters, limits};
use crate::codes::timeout;
use crate::mad::{Mad, MadBytes, Message};

#[derive(Debug, Default)]
pub(super) struct Outbox {
    queue: VecDeque<(IpAddr, MadBytes)>,
    /// No deadline is earlier, so the tables need no scan until then.
    alarm: Option<Instant>,
    pub counters: Counters,
}

impl Outbox {
    pub fn send(&mut self, peer: IpAddr, mad: &Mad) {
        if self.queue.len() == limits::MAX_WAITING_MADS {
            self.counters.unsent += 1;
            return;
        }
        self.counters.sent += 1;
        self.counters.rejects_sent += u64::from(matches!(mad.message, Message::Rej(_)));
        self.queue.push_back((peer, mad.encode()));
    }

    pub fn pop(&mut self) -> Option<(IpAddr, MadBytes)> {
        self.queue.pop_front()
    }

    pub fn alarm(&self) -> Option<Instant> {
        self.alarm
    }

    /// Asks for a scan at `deadline`, and returns it. Each scan must ask again.
    pub fn wake_at(&mut self, deadline: Instant) -> Instant {
        self.alarm = Some(self.alarm.map_or(deadline, |alarm| alarm.min(deadline)));
        deadline
    }

    pub fn take_alarm(&mut self, now: Instant) -> bool {
        self.alarm.take_if(|alarm| *alarm <= now).is_some()
    }
}

/// A message that waits for its answer.
#[derive(Debug)]
pub(super) struct Repeat {
    pub peer: IpAddr,
    pub mad: Box<Mad>,
    interval: Duration,
    retries_left: u8,
    due: Instant,
    extended: bool,
}

impl Repeat {
    pub fn start(
        out: &mut Outbox,
        peer: IpAddr,
        mad: Mad,
        timeout_exponent: u8,
        retries: u8,
        now: Instant,
    ) -> Self {
        out.send(peer, &mad);
        let interval = timeout(timeout_exponent);
        Self {
            peer,
            mad: Box::new(mad),
            interval,
            retries_left: retries,
            due: out.wake_at(now + interval),
            extended: false,
        }
    }

    /// Repeats the message if that is due. False once the last repeat has gone unanswered.
    pub fn tick(&mut self, out: &mut Outbox, now: Instant) -> bool {
        if self.due <= now {
            if self.retries_left == 0 {
                return false;
            }
            self.retries_left -= 1;
            self.due = now + self.interval;
            out.counters.repeated += 1;
            out.send(self.peer, &self.mad);
        }
        out.wake_at(self.due);
        true
    }

    /// Grants the time that an MRA asks for, once. It is granted as further repeats rather than as
    /// silence, so that a lost answer costs no more than it does otherwise.
    pub fn extend(&mut self, service_timeout: u8) {
        if !std::mem::replace(&mut self.extended, true) {
            let extra = timeout(service_timeout).min(limits::ANSWER_LIMIT);
            let repeats = extra.div_duration_f64(self.interval).ceil() as u8;
            self.retries_left = self.retries_left.saturating_add(repeats);
        }
    }
}
