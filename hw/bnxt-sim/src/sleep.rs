//! Sleeping until a card in this process needs its next step.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::time::{Duration, Instant};

use bnxt_vfio::EventFd;

use crate::Card;
use crate::model::Model;
use crate::wire::wait_readable;

/// How soon to try again what a full wire or a delayed command holds up.
const RETRY: Duration = Duration::from_millis(1);
/// An idle card's heartbeat, carrier and statistics are seen to at least this often.
const LONGEST_SLEEP: Duration = Duration::from_millis(200);

impl Card {
    /// Blocks until the card needs a step, one of `others` is readable, or `limit` is over. It may
    /// return early, and may step the card. Only one thread may sleep for a card; any may use it.
    pub fn sleep(&self, others: &[BorrowedFd<'_>], limit: Duration) -> io::Result<()> {
        let mut watched: Vec<RawFd> = others.iter().map(AsRawFd::as_raw_fd).collect();
        let nap = self.model().prepare_sleep(Instant::now(), &mut watched)?;
        if !nap.is_zero() {
            wait_readable(&watched, nap.min(limit));
        }
        self.frontend.alarm.cancel();
        Ok(())
    }
}

impl Model {
    /// Sets the alarms, adds to `watched` what to wait for, and says for how long.
    fn prepare_sleep(&mut self, now: Instant, watched: &mut Vec<RawFd>) -> io::Result<Duration> {
        if self.step(now) {
            return Ok(Duration::ZERO);
        }
        let sleeper = match &mut self.sleeper {
            Some(sleeper) => sleeper,
            none => none.insert(EventFd::new()?),
        };
        sleeper.clear();
        self.frontend.alarm.set(sleeper);
        let is_quiet = self.port.rx.set_alarm(sleeper)
            && (self.family.as_ref()).is_none_or(|family| family.wire.rx.set_alarm(sleeper));
        let has_doorbells = !self.frontend.doorbells.is_empty();
        if !is_quiet || has_doorbells && self.fifo_stalled_until.is_none() {
            // A sender may be in the middle of a burst, and need this CPU to end it.
            std::thread::yield_now();
            return Ok(Duration::ZERO);
        }
        watched.push(sleeper.as_fd().as_raw_fd());
        watched.extend(self.outer_port().rx.descriptors());

        let is_held_up = self.can_work()
            && (has_doorbells
                || self.firmware.has_work()
                || self.ethernet.has_frames()
                || self.engine.has_work());
        let timers = [
            // The switch between functions has no alarm.
            (is_held_up || self.port.tx.is_holding() || self.family.is_some())
                .then_some(now + RETRY),
            self.engine.next_timer().filter(|_| self.can_work()),
        ];
        let until = timers.into_iter().flatten().min();
        Ok(until.map_or(LONGEST_SLEEP, |time| {
            time.saturating_duration_since(now).min(LONGEST_SLEEP)
        }))
    }
}
