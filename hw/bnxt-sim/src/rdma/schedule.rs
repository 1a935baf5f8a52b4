//! Which QPs have something to send, and which wait for a timer.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::time::Instant;

use super::qp::{Qp, Qps};

/// A QP's timer moves with every acknowledgement. Its entry does not: when that comes up early, it
/// is put back for the later time.
#[derive(Default)]
pub(super) struct Schedule {
    ready: VecDeque<u32>,
    timers: BinaryHeap<Reverse<(Instant, u32)>>,
}

/// A QP's record of its own entries.
#[derive(Default)]
pub(super) struct Booking {
    is_ready: bool,
    timer: Option<Instant>,
}

impl Schedule {
    /// Makes room for `qps` QPs, so that traffic does not allocate.
    pub fn reserve(&mut self, qps: usize) {
        /// An RNR wait leaves the entry of the longer timer behind.
        const TIMERS_PER_QP: usize = 4;
        self.ready.reserve(qps);
        self.timers.reserve(TIMERS_PER_QP * qps);
    }

    #[inline]
    pub fn ready_count(&self) -> usize {
        self.ready.len()
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.timers.peek().map(|Reverse((time, _))| *time)
    }

    /// Gives `qp` a turn to send.
    #[inline]
    pub fn wake(&mut self, qp: &mut Qp) {
        if !std::mem::replace(&mut qp.booking.is_ready, true) {
            self.ready.push_back(qp.identity.number);
        }
    }

    /// Makes sure that `qp` is looked at by its deadline.
    #[inline]
    pub fn watch(&mut self, qp: &mut Qp) {
        if let Some(deadline) = qp.deadline()
            && qp.booking.timer.is_none_or(|booked| deadline < booked)
        {
            qp.booking.timer = Some(deadline);
            self.timers.push(Reverse((deadline, qp.identity.number)));
        }
    }

    /// Takes the QP whose turn it is, unless that one has been destroyed.
    #[inline]
    pub fn pop_ready<'a>(&mut self, qps: &'a mut Qps) -> Option<&'a mut Qp> {
        let qp = qps.get_mut(self.ready.pop_front()?)?;
        std::mem::take(&mut qp.booking.is_ready).then_some(qp)
    }

    /// Takes a QP whose deadline has come.
    #[inline]
    pub fn pop_expired(&mut self, now: Instant, qps: &mut Qps) -> Option<u32> {
        while let Some(&Reverse((time, number))) =
            self.timers.peek().filter(|first| first.0.0 <= now)
        {
            self.timers.pop();
            let Some(qp) = qps
                .get_mut(number)
                .filter(|qp| qp.booking.timer == Some(time))
            else {
                continue;
            };
            qp.booking.timer = None;
            if qp.deadline().is_some_and(|deadline| deadline <= now) {
                return Some(number);
            }
            self.watch(qp);
        }
        None
    }
}
