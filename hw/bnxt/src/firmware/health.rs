//! Firmware's status word, heartbeat and count of resets.

use std::time::{Duration, Instant};

use bnxt_hsi::hwrm::{ErrorRecoveryQcfgRequest, ErrorRecoveryQcfgResponse};
use bnxt_hsi::regs::firmware_status::{CODE_MASK, HEALTHY, RECOVERING};
use bnxt_hsi::regs::{
    FALLBACK_STATUS, GrcWindow, Location, STATUS_LOCATOR, STATUS_SIGNATURE, STATUS_SIGNATURE_MASK,
};

use super::Firmware;
use crate::{Error, Failure};

/// Between two looks at the status word of an idle device.
const STATUS_PERIOD: Duration = Duration::from_millis(100);
/// Replaces a shorter period of firmware's between two looks at the heartbeat.
const MIN_HEARTBEAT_PERIOD: Duration = Duration::from_secs(1);
/// Firmware's unit of time.
const DECISECOND: Duration = Duration::from_millis(100);
/// In that unit: the least that a reset takes, if its announcement does not say.
const DEFAULT_RESET_TIME: u8 = 20;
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
    /// When a reset that firmware has announced will be over, at the earliest.
    pub(super) reset_ends: Option<Instant>,
}

#[derive(Clone, Copy)]
struct Watchdog {
    heartbeat: Location,
    resets: Location,
    period: Duration,
    /// Present while firmware wants to be watched.
    last: Option<Sample>,
}

#[derive(Clone, Copy)]
struct Sample {
    time: Instant,
    heartbeat: u32,
    resets: u32,
    missed_beats: u32,
}

impl Firmware {
    pub(super) fn is_removed(&self) -> bool {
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

    /// Completes "firmware ...".
    pub(super) fn describe_status(&self) -> String {
        let status = self
            .health
            .status
            .map_or(0, |location| self.read_register(location));
        let state = match status & CODE_MASK {
            HEALTHY => "is running",
            ..HEALTHY => "is starting",
            _ if status & RECOVERING != 0 => "is recovering from an error",
            _ => "has stopped",
        };
        format!("{state} ({status:#x})")
    }

    /// Gives the device up if it is gone, or if firmware's status word is bad.
    pub(super) fn check_status(&mut self) {
        // Zero comes from a firmware that keeps no status.
        match self
            .health
            .status
            .map(|location| self.read_register(location))
        {
            Some(0) => {}
            Some(status) if status & CODE_MASK == HEALTHY => {}
            _ if self.is_removed() => self.fail(Failure::Removed),
            Some(status) => self.fail(Failure::Unhealthy(status)),
            None => {}
        }
    }

    /// Asks where the heartbeat is. Returns whether firmware told.
    pub(crate) fn locate_watchdog(&mut self) -> Result<bool, Error> {
        let reply = self.call(ErrorRecoveryQcfgRequest::default());
        let Some(reply): Option<ErrorRecoveryQcfgResponse> = self.optional(reply)? else {
            return Ok(false);
        };
        self.health.status = Some(Location::decode(reply.fw_health_status_reg.get()));
        self.health.watchdog = Some(Watchdog {
            heartbeat: Location::decode(reply.fw_heartbeat_reg.get()),
            resets: Location::decode(reply.fw_reset_cnt_reg.get()),
            period: (DECISECOND * reply.driver_polling_freq.get()).max(MIN_HEARTBEAT_PERIOD),
            last: None,
        });
        Ok(true)
    }

    /// Notes that firmware will reset once its drivers have left, and needs at least so long.
    pub(crate) fn expect_reset(&mut self, deciseconds: u8) {
        let deciseconds = if deciseconds == 0 {
            DEFAULT_RESET_TIME
        } else {
            deciseconds
        };
        self.health.reset_ends = Some(self.now() + DECISECOND * deciseconds.into());
    }

    /// Starts or stops watching the heartbeat, as firmware has asked.
    pub(crate) fn enable_watchdog(&mut self, enabled: bool) {
        self.health.watchdog = self.health.watchdog.map(|watchdog| Watchdog {
            last: enabled.then(|| self.sample(&watchdog)),
            ..watchdog
        });
    }

    fn sample(&self, watchdog: &Watchdog) -> Sample {
        Sample {
            time: self.now(),
            heartbeat: self.read_register(watchdog.heartbeat),
            resets: self.read_register(watchdog.resets),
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
        let Some(
            watchdog @ Watchdog {
                last: Some(last), ..
            },
        ) = self.health.watchdog
        else {
            return;
        };
        if now.duration_since(last.time) < watchdog.period {
            return;
        }
        let mut sample = self.sample(&watchdog);
        if sample.heartbeat == last.heartbeat {
            sample.missed_beats = last.missed_beats + 1;
        }
        if sample.resets != last.resets {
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
