//! The loops that are timed, for any transport.
//!
//! A sender keeps within a window of the receiver's credit, so a clean wire loses nothing. When
//! credit stops coming it sends a probe, which the receiver answers with credit for all that was
//! sent before. So losses are found by order, and a slow end is never taken for a lossy one.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use hdrhistogram::Histogram;

use super::args::Workload;
use super::link::{Link, PATIENCE, port};
use super::outcome::Tally;
use super::plan::{Metric, Round};
use super::verbs::Introduction;

const PROBE_AFTER: Duration = Duration::from_millis(5);
/// The receiver gives credit this many times in each window.
const CREDITS_PER_WINDOW: u64 = 4;
/// Large messages get a shorter window, which bounds memory and the time to drain it.
const MAX_WINDOW_BYTES: u64 = 32 << 20;
/// The stretches whose best is the peak.
const PEAK_STRETCH: Duration = Duration::from_millis(20);
const SIGNIFICANT_DIGITS: u8 = 3;
/// What [`Meter::progress`] holds at the end of a round.
pub(super) const FULL_PROGRESS: u64 = 1000;

/// Carries one round's messages.
pub(super) trait Transport {
    /// What the other end needs in order to [`connect`](Self::connect).
    fn introduce(&self, _link: &mut Link) -> Result<Option<Introduction>> {
        Ok(None)
    }

    fn connect(&mut self, _link: &mut Link, _other: Option<Introduction>) -> Result<()> {
        Ok(())
    }

    /// Sends as many of these messages as there is room for, in order, and returns how many.
    /// `is_last` says that no more will follow on their QP until these have arrived.
    fn post(&mut self, link: &mut Link, sequences: Range<u64>, is_last: bool) -> Result<u64>;

    /// Polls the core, counts what has arrived other than by IPoIB, and returns the work done.
    #[inline]
    fn poll(&mut self, link: &mut Link) -> Result<usize> {
        Ok(link.core.poll()?)
    }

    /// Counts all that has arrived, so that a probe overtakes none of it.
    fn drain(&mut self, _link: &mut Link) -> Result<()> {
        Ok(())
    }

    /// Whether messages are still queued here, so that a probe could overtake them.
    fn is_sending(&self) -> bool {
        false
    }

    /// Whether this end counts its own messages as they complete, and the other end does nothing.
    fn is_one_sided(&self) -> bool {
        false
    }

    fn close(&mut self, _link: &mut Link) -> Result<()> {
        Ok(())
    }
}

/// How many messages may be on their way, and how many are posted at once.
#[derive(Clone, Copy)]
pub(super) struct Flow {
    /// Of all QPs together.
    pub window: u64,
    pub batch: u64,
    /// Each takes one batch in turn.
    pub qps: u64,
}

impl Flow {
    pub(super) fn new(round: Round, workload: &Workload) -> Self {
        let qps = u64::from(workload.qps());
        let fitting = (MAX_WINDOW_BYTES / qps / round.size as u64).max(2);
        let window = fitting.min(workload.window(round.test).into());
        // A whole batch must fit in the part of the window that is sure to be credited.
        let batch = (window - window / CREDITS_PER_WINDOW).min(workload.post_list().into());
        Self {
            window: window * qps,
            batch,
            qps,
        }
    }

    /// The index of the QP that carries this message.
    #[inline]
    pub(super) fn qp_of(&self, sequence: u64) -> usize {
        if self.qps == 1 {
            0
        } else {
            (sequence / self.batch % self.qps) as usize
        }
    }

    /// The message that follows this one on its QP.
    #[inline]
    pub(super) fn next_on_qp(&self, sequence: u64) -> u64 {
        let next = sequence + 1;
        match self.qps > 1 && next.is_multiple_of(self.batch) {
            true => next + (self.qps - 1) * self.batch,
            false => next,
        }
    }

    /// The first message, from `next` on, that its QP has not `reached` beyond.
    #[inline]
    pub(super) fn first_outstanding(&self, mut next: u64, reached: impl Fn(usize) -> u64) -> u64 {
        if self.qps == 1 {
            return next.max(reached(0));
        }
        loop {
            match reached(self.qp_of(next)) {
                end if end > next => next = end.min((next + 1).next_multiple_of(self.batch)),
                _ => return next,
            }
        }
    }
}

/// One end's part in one round, whatever the transport.
pub(super) trait Part {
    fn transport(&mut self) -> &mut dyn Transport;
    /// Sends this end's messages. A latency test also gives its samples, in nanoseconds.
    fn lead(&mut self, link: &mut Link) -> Result<Option<Histogram<u64>>>;
    /// Receives, and echoes if `echoes`, until the other end asks or answers.
    fn follow(&mut self, link: &mut Link, echoes: bool) -> Result<()>;
    fn tally(&self, link: &Link) -> Tally;
}

pub(super) struct Meter<'a, T> {
    transport: T,
    round: Round,
    flow: Flow,
    progress: &'a AtomicU64,
    /// The credit that this end last gave.
    granted: u64,
    tally: Tally,
}

/// Notices that a count has stopped growing.
struct Stall {
    count: u64,
    since: Instant,
    next_probe: Instant,
}

impl Stall {
    fn new(count: u64, now: Instant) -> Self {
        Self {
            count,
            since: now,
            next_probe: now + PROBE_AFTER,
        }
    }

    /// Whether it is time for a probe. The pause doubles while they go unanswered.
    #[inline]
    fn wants_probe(&mut self, count: u64, now: Instant) -> Result<bool> {
        if count != self.count {
            *self = Self::new(count, now);
        }
        if now < self.next_probe {
            return Ok(false);
        }
        let waited = now - self.since;
        ensure!(
            waited < PATIENCE,
            "no message has got through for {PATIENCE:?}"
        );
        self.next_probe = now + (waited / 2).max(PROBE_AFTER);
        Ok(true)
    }
}

impl<'a, T: Transport> Meter<'a, T> {
    pub(super) fn new(transport: T, round: Round, flow: Flow, progress: &'a AtomicU64) -> Self {
        Self {
            transport,
            round,
            flow,
            progress,
            granted: 0,
            tally: Tally::default(),
        }
    }

    #[inline]
    fn poll(&mut self, link: &mut Link) -> Result<usize> {
        let work = self.transport.poll(link)? + link.receive()?;
        if link.traffic.probe.is_some() {
            self.transport.drain(link)?;
        }
        Ok(work)
    }

    /// Gives credit when it is due or asked for.
    #[inline]
    fn grant(&mut self, link: &mut Link) -> Result<()> {
        let (next, probe) = (link.traffic.inbound.next, link.traffic.probe);
        let is_due = next > self.granted + self.flow.window / CREDITS_PER_WINDOW
            && self.round.test.metric == Metric::Bandwidth
            && !self.transport.is_one_sided();
        let credit = next.max(probe.unwrap_or(0));
        if (is_due || probe.is_some()) && link.signal(port::CREDIT, credit)? {
            (self.granted, link.traffic.probe) = (credit, None);
        }
        Ok(())
    }

    /// How many of this end's messages have arrived or are lost.
    #[inline]
    fn settled(&self, link: &Link) -> u64 {
        let traffic = &link.traffic;
        let settled = if self.transport.is_one_sided() {
            traffic.inbound.next
        } else {
            traffic.credit
        };
        settled.min(self.tally.sent)
    }

    fn probe(&self, link: &mut Link) -> Result<bool> {
        let is_useful = !self.transport.is_one_sided() && !self.transport.is_sending();
        Ok(is_useful && link.signal(port::PROBE, self.tally.sent)?)
    }

    fn show_progress(&self, elapsed: Duration) {
        let share = self.round.limit.progress(self.tally.sent, elapsed).min(1.0);
        self.progress
            .store((share * FULL_PROGRESS as f64) as u64, Ordering::Relaxed);
    }

    fn stream(&mut self, link: &mut Link) -> Result<()> {
        let start = Instant::now();
        let (mut stall, mut stretch) = (Stall::new(0, start), (start, 0));
        let (mut total, mut has_probed_end) = (u64::MAX, false);
        loop {
            let mut work = self.poll(link)?;
            self.grant(link)?;
            let (sent, settled) = (self.tally.sent, self.settled(link));
            // Each QP must know which batch is its last.
            let lap_end = sent + self.flow.batch * self.flow.qps;
            total = total.min(self.round.limit.total(lap_end, link.now - start));
            let end = total.min(sent + self.flow.batch);
            if settled == total {
                self.tally.elapsed = start.elapsed();
                return Ok(());
            } else if sent == total {
                has_probed_end = has_probed_end || self.probe(link)?;
            } else if end <= settled + self.flow.window {
                let posted = self.transport.post(link, sent..end, lap_end >= total)?;
                self.tally.sent += posted;
                work += posted as usize;
            }
            link.rest(work)?;
            if stall.wants_probe(settled, link.now)? {
                self.probe(link)?;
            }
            if link.now > stretch.0 + PEAK_STRETCH && settled > stretch.1 {
                let rate = (settled - stretch.1) as f64 / (link.now - stretch.0).as_secs_f64();
                self.tally.peak_rate = self.tally.peak_rate.max(rate);
                stretch = (link.now, settled);
                self.show_progress(link.now - start);
            }
        }
    }

    fn ping(&mut self, link: &mut Link) -> Result<Histogram<u64>> {
        let legs = if self.round.test.is_fetch() { 1 } else { 2 };
        let mut samples = Histogram::new_with_max(PATIENCE.as_nanos() as u64, SIGNIFICANT_DIGITS)?;
        let start = Instant::now();
        while self.tally.sent < self.round.limit.total(1, link.now - start) {
            if let Some(round_trip) = self.exchange(link)? {
                samples.saturating_record(round_trip.as_nanos() as u64 / legs);
            }
            link.rest(1)?;
            self.show_progress(link.now - start);
        }
        self.tally.elapsed = start.elapsed();
        Ok(samples)
    }

    /// Times one message and its reply. None means that either was lost.
    #[inline]
    fn exchange(&mut self, link: &mut Link) -> Result<Option<Duration>> {
        let sequence = self.tally.sent;
        let mut stall = Stall::new(0, link.now);
        let start = Instant::now();
        loop {
            if self.tally.sent == sequence {
                self.tally.sent += self.transport.post(link, sequence..sequence + 1, true)?;
            }
            let work = self.poll(link)?;
            if link.traffic.inbound.next > sequence {
                return Ok(Some(start.elapsed()));
            } else if link.traffic.credit > sequence {
                return Ok(None);
            }
            link.rest(work)?;
            if stall.wants_probe(0, link.now)? {
                self.probe(link)?;
            }
        }
    }
}

impl<T: Transport> Part for Meter<'_, T> {
    fn transport(&mut self) -> &mut dyn Transport {
        &mut self.transport
    }

    fn lead(&mut self, link: &mut Link) -> Result<Option<Histogram<u64>>> {
        match self.round.test.metric {
            Metric::Bandwidth => self.stream(link).map(|()| None),
            Metric::Latency => self.ping(link).map(Some),
        }
    }

    fn follow(&mut self, link: &mut Link, echoes: bool) -> Result<()> {
        let mut echoed = 0;
        while !link.has_message() {
            let work = self.poll(link)?;
            let next = link.traffic.inbound.next;
            if echoes && echoed < next && self.transport.post(link, next - 1..next, true)? > 0 {
                echoed = next;
            }
            // Credit that overtook an echo would make it look lost.
            if !echoes || (echoed == next && !self.transport.is_sending()) {
                self.grant(link)?;
            }
            link.rest(work)?;
        }
        Ok(())
    }

    fn tally(&self, link: &Link) -> Tally {
        let inbound = link.traffic.inbound;
        Tally {
            received: inbound.received,
            corrupt: inbound.corrupt,
            ..self.tally
        }
    }
}
