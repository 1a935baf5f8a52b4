//! Firmware's status word, heartbeat and count of resets.

use std::time::{Duration, Instant};

use bnxt_hsi::hwrm::ErrorRecoveryQcfgResponse;
use bnxt_hsi::regs::firmware_status::{CODE_MASK, HEALTHY, RECOVERING};
use bnxt_hsi::regs::{
    FALLBACK_STATUS, GrcWindow, Location, STATUS_LOCATOR, STATUS_SIGNATURE, STATUS_SIGNATURE_MASK,
};

use super::Firmware;
use crate::Failure;

/// Between two looks at the status word of an idle device.
const STATUS_PERIOD: Duration = Duration::from_millis(100);
/// Replaces a shorter period of firmware's between two looks at the heartbeat.
const MIN_HEARTBEAT_PERIOD: Duration = Duration::from_secs(1);
/// Firmware's unit of time.
pub(super) const DECISECOND: Duration = Duration::from_millis(100);
/// After this many looks in a row without a beat, firmware is dead.
const MAX_MISSED_BEATS: u32 = 3;
/// The class code, which is never all ones. Unlike the ids, VFIO reads it from the device.
const CLASS_CODE: Location = Location::Config(0x08);

#[derive(Default)]
pub(super) struct Health {
    /// Unknown while firmware may still be starting, when any status is to be expected.
    status: Option<Location>,
    next_look: Option<Instant>,
    watchdog: Option<Watchdog>,
}

/// What the status word says of firmware.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Status {
    /// The whole card reads as all ones.
    Unreachable,
    Starting,
    Running,
    Recovering,
    Stopped,
}

#[derive(Clone, Copy)]
struct Watchdog {
    heartbeat: Location,
    resets: Location,
    /// Their count when the device was opened.
    first_resets: u32,
    period: Duration,
    /// Present while firmware wants to be watched.
    last: Option<Sample>,
}

#[derive(Clone, Copy)]
struct Sample {
    time: Instant,
    heartbeat: u32,
    missed_beats: u32,
}

impl Firmware {
    /// Whether the card reads as all ones, as it does when it resets or has been removed.
    pub(super) fn is_unreachable(&self) -> bool {
        self.read_register(CLASS_CODE) == u32::MAX
    }

    /// All ones if it cannot be read.
    fn read_register(&self, location: Location) -> u32 {
        match location {
            Location::Config(offset) => {
                let mut word = [0; size_of::<u32>()];
                let read = u16::try_from(offset)
                    .map(|offset| self.function.read_config(offset, &mut word));
                if let Ok(Ok(())) = read {
                    u32::from_le_bytes(word)
                } else {
                    u32::MAX
                }
            }
            Location::Grc(address) => {
                // Chosen anew each time, since a reset of firmware moves the window.
                self.control
                    .write32(GrcWindow::HEALTH.selector, GrcWindow::page_of(address));
                self.control.read32(GrcWindow::HEALTH.offset_of(address))
            }
            Location::ControlBar(offset) => self.control.read32(offset as usize),
            Location::DoorbellBar(offset) => self.doorbells.read32(offset as usize),
        }
    }

    pub(super) fn locate_status(&mut self) {
        let word = |index: u32| {
            self.read_register(Location::Grc(
                STATUS_LOCATOR + index * size_of::<u32>() as u32,
            ))
        };
        self.health.status = Some(match word(0) & STATUS_SIGNATURE_MASK {
            STATUS_SIGNATURE => Location::decode(word(1)),
            _ => Location::ControlBar(FALLBACK_STATUS as u32),
        });
    }

    /// Zero comes from a firmware that keeps no status.
    fn status_word(&self) -> u32 {
        let location = self.health.status;
        location.map_or(0, |location| self.read_register(location))
    }

    fn interpret(&self, word: u32) -> Status {
        match word & CODE_MASK {
            HEALTHY => Status::Running,
            _ if self.is_unreachable() => Status::Unreachable,
            _ if word == 0 => Status::Running,
            ..HEALTHY => Status::Starting,
            _ if word & RECOVERING != 0 => Status::Recovering,
            _ => Status::Stopped,
        }
    }

    pub(super) fn status(&self) -> Status {
        self.interpret(self.status_word())
    }

    /// Completes "firmware ...".
    pub(super) fn describe_status(&self) -> String {
        let word = self.status_word();
        let state = match self.interpret(word) {
            Status::Unreachable => "cannot be reached",
            Status::Starting => "is starting",
            Status::Running if word == 0 => "keeps no status",
            Status::Running => "is running",
            Status::Recovering => "is recovering from an error",
            Status::Stopped => "has stopped",
        };
        format!("{state} ({word:#x})")
    }

    /// Gives the device up if it does not answer, or if firmware's status word is bad.
    pub(super) fn check_status(&mut self) {
        let word = self.status_word();
        match self.interpret(word) {
            Status::Running => {}
            Status::Unreachable => self.fail(Failure::Unreachable),
            // The card has come back since that word was read.
            _ if word == u32::MAX => self.fail(Failure::WasReset),
            _ => self.fail(Failure::Unhealthy(word)),
        }
    }

    pub(super) fn locate_watchdog(&mut self, plan: &ErrorRecoveryQcfgResponse) {
        let resets = Location::decode(plan.fw_reset_cnt_reg.get());
        self.health.status = Some(Location::decode(plan.fw_health_status_reg.get()));
        self.health.watchdog = Some(Watchdog {
            heartbeat: Location::decode(plan.fw_heartbeat_reg.get()),
            resets,
            first_resets: self.read_register(resets),
            period: (DECISECOND * plan.driver_polling_freq.get()).max(MIN_HEARTBEAT_PERIOD),
            last: None,
        });
    }

    fn was_reset(&self, watchdog: &Watchdog) -> bool {
        self.read_register(watchdog.resets) != watchdog.first_resets
    }

    /// Whether firmware is running and, as far as can be told, is not the one that was opened.
    pub(super) fn has_restarted(&self) -> bool {
        // Configuration space first: it alone may be read while the chip is in reset.
        !self.is_unreachable()
            && self.status() == Status::Running
            && (self.health.watchdog).is_none_or(|watchdog| self.was_reset(&watchdog))
    }

    fn last_sample(&self) -> Option<(Watchdog, Sample)> {
        let watchdog = self.health.watchdog?;
        Some((watchdog, watchdog.last?))
    }

    pub(super) fn has_missed_a_beat(&self) -> bool {
        self.last_sample()
            .is_some_and(|(_, last)| last.missed_beats > 0)
    }

    /// Whether a heartbeat that had stopped has moved since.
    pub(super) fn beats_again(&self) -> bool {
        self.last_sample().is_some_and(|(watchdog, last)| {
            last.missed_beats > 0 && self.read_register(watchdog.heartbeat) != last.heartbeat
        })
    }

    /// Starts or stops watching the heartbeat, as firmware has asked.
    pub(super) fn enable_watchdog(&mut self, enabled: bool) {
        self.health.watchdog = self.health.watchdog.map(|watchdog| Watchdog {
            last: enabled.then(|| self.sample(&watchdog)),
            ..watchdog
        });
    }

    fn sample(&self, watchdog: &Watchdog) -> Sample {
        Sample {
            time: self.now(),
            heartbeat: self.read_register(watchdog.heartbeat),
            missed_beats: 0,
        }
    }

    /// When [`check_health`](Self::check_health) is due, unless it has yet to run.
    pub(crate) fn next_health_check(&self) -> Option<Instant> {
        self.health.next_look
    }

    /// Looks at whichever health registers are due.
    pub(crate) fn check_health(&mut self) {
        let now = self.now();
        if self.health.next_look.is_some_and(|due| now < due) {
            return;
        }
        self.health.next_look = Some(now + STATUS_PERIOD);
        self.check_status();
        let Some((watchdog, last)) = self.last_sample() else {
            return;
        };
        if self.failure().is_some() || now.duration_since(last.time) < watchdog.period {
            return;
        }
        let mut sample = self.sample(&watchdog);
        if sample.heartbeat == last.heartbeat {
            sample.missed_beats = last.missed_beats + 1;
        }
        if self.was_reset(&watchdog) {
            self.fail(Failure::WasReset);
        } else if sample.missed_beats == MAX_MISSED_BEATS {
            self.fail(Failure::NoHeartbeat);
        }
        self.health.watchdog = Some(Watchdog {
            last: Some(sample),
            ..watchdog
        });
    }
}
