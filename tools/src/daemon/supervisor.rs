//! The thread that turns signals into a stop or a reload, and keeps systemd informed.

use std::io::Read;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bnxt_diag::{Hub, State};
use sd_notify::NotifyState;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};

use super::reload::Reloader;

/// How often the state is looked at while the link starts.
pub(super) const TICK: Duration = Duration::from_millis(20);
/// The same afterwards. A signal does not wait for it.
const SLOW_TICK: Duration = Duration::from_millis(250);
/// The watchdog is fed this many times in each of its periods.
const FEEDS_PER_PERIOD: u32 = 4;

/// What signals have asked for.
pub(super) struct Signals {
    stop: Arc<AtomicBool>,
    reload: Arc<AtomicBool>,
    /// Gets a byte for each.
    arrivals: UnixStream,
}

impl Signals {
    pub(super) fn catch() -> Result<Self> {
        let (arrivals, announcer) = UnixStream::pair().context("making a socket for signals")?;
        let signals = Self {
            stop: Arc::default(),
            reload: Arc::default(),
            arrivals,
        };
        // Caught, so that a log or a dump file at `ulimit -f` only fails to be written.
        let ignored = Arc::default();
        for (signal, flag) in [
            (SIGINT, &signals.stop),
            (SIGTERM, &signals.stop),
            (SIGHUP, &signals.reload),
            (SIGXFSZ, &ignored),
        ] {
            signal_hook::flag::register(signal, Arc::clone(flag))
                .and_then(|_| {
                    signal_hook::low_level::pipe::register(signal, announcer.try_clone()?)
                })
                .with_context(|| format!("installing the handler for signal {signal}"))?;
        }
        Ok(signals)
    }

    /// Sleeps until a signal comes, or for `limit`.
    fn wait(&self, limit: Duration) {
        let mut arrivals = &self.arrivals;
        // The caller looks at the flags, however this ends.
        let _ = arrivals
            .set_read_timeout(Some(limit))
            .and_then(|()| arrivals.read(&mut [0]));
    }
}

/// What the supervisor watches.
pub(super) struct Supervisor<'a> {
    pub hub: Arc<Hub>,
    pub stopper: pmd::Stopper,
    pub signals: &'a Signals,
    pub reloader: &'a Reloader,
    /// One for each core, which sets it on every turn.
    pub alive: &'a [AtomicBool],
}

impl Supervisor<'_> {
    /// Runs until a signal says to stop, or the NIC is stopped.
    pub(super) fn run(&self) {
        let mut period_micros = 0;
        let has_watchdog = sd_notify::watchdog_enabled(false, &mut period_micros);
        let feed_interval = Duration::from_micros(period_micros) / FEEDS_PER_PERIOD;
        let mut fed = Instant::now();
        let mut reported = State::Starting;
        while !self.signals.stop.load(Ordering::Relaxed) && !self.stopper.is_stopped() {
            if self.signals.reload.swap(false, Ordering::Relaxed) {
                // The outcome is in the log and the status.
                let _ = self.reloader.reload();
            }
            let state = self.hub.status().state;
            if state != reported && state != State::Starting {
                // A card without carrier has started too: the link may come at any time.
                notify(&[NotifyState::Ready, NotifyState::Status(state.name())]);
                reported = state;
            }
            if has_watchdog && fed.elapsed() >= feed_interval && self.is_healthy(state) {
                notify(&[NotifyState::Watchdog]);
                fed = Instant::now();
            }
            self.signals.wait(match state {
                State::Starting => TICK,
                _ if has_watchdog => feed_interval.clamp(TICK, SLOW_TICK),
                _ => SLOW_TICK,
            });
        }
        notify(&[NotifyState::Stopping]);
        self.stopper.stop();
    }

    /// Recovery counts as healthy: a restart would lose the interface and do no better.
    fn is_healthy(&self, state: State) -> bool {
        let all_turned = self.alive.iter().all(|alive| alive.load(Ordering::Relaxed));
        if all_turned {
            self.alive
                .iter()
                .for_each(|alive| alive.store(false, Ordering::Relaxed));
        }
        all_turned || matches!(state, State::Failed | State::Starting)
    }
}

fn notify(states: &[NotifyState<'_>]) {
    if let Err(reason) = sd_notify::notify(false, states) {
        tracing::warn!("notifying the service manager: {reason}; check NOTIFY_SOCKET");
    }
}
