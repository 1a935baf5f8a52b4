//! Seeing the card through a reset of its firmware.
//!
//! Firmware that announces a reset carries it out itself. One that dies in silence depends on the
//! driver that it chose as master: until that resets the chip, every port of the card is down.

use std::time::{Duration, Instant};

use bnxt_hsi::hwrm::{AsyncEvent, ErrorRecoveryQcfgRequest, ErrorRecoveryQcfgResponse as Plan};
use bnxt_hsi::regs::{GrcWindow, Location};

use super::Firmware;
use super::health::{DECISECOND, Status};
use crate::{Error, Failure};

/// The least that a reset takes, if firmware does not say.
const DEFAULT_RESET_TIME: Duration = Duration::from_secs(2);
/// The most that it takes, if firmware does not say.
const DEFAULT_RESET_LIMIT: Duration = Duration::from_secs(6);
/// No wait that firmware asks for is taken to be longer.
const MAX_WAIT: Duration = Duration::from_secs(120);
/// Between two looks at a card that is resetting.
const POLL_PERIOD: Duration = Duration::from_millis(10);

#[derive(Default)]
pub(super) struct Recovery {
    /// How to reset the chip and how long to wait, if firmware has told.
    plan: Option<Plan>,
    is_master: bool,
    /// The least and the most time of a reset that firmware has announced.
    announced: Option<(Duration, Duration)>,
    phase: Phase,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Phase {
    #[default]
    Idle,
    /// The master gives the other functions' drivers time to notice the death, and to stop.
    Grace {
        until: Instant,
    },
    /// The card is left alone until `next_look`, and given up at `limit`.
    Resetting {
        next_look: Instant,
        limit: Instant,
    },
    Over,
}

/// A time in firmware's unit, where 0 means that it does not say.
fn period(deciseconds: u32, default: Duration) -> Duration {
    match deciseconds {
        0 => default,
        _ => (DECISECOND * deciseconds).min(MAX_WAIT),
    }
}

impl Firmware {
    /// Learns how firmware is watched and reset. Returns whether the driver can take part.
    pub(crate) fn plan_recovery(&mut self) -> Result<bool, Error> {
        let reply = self.call(ErrorRecoveryQcfgRequest::default());
        self.recovery.plan = self.optional(reply)?.filter(|plan| {
            usize::from(plan.reg_array_cnt) <= plan.reset_reg.len()
                && (plan.flags.get() & Plan::FLAGS_CO_CPU == 0 || self.hwrm.has_coprocessor)
        });
        if let Some(plan) = self.recovery.plan {
            self.locate_watchdog(&plan);
        }
        Ok(self.recovery.plan.is_some())
    }

    /// Acts on an event about recovery or a reset. Returns whether it was one.
    pub(crate) fn on_recovery_event(&mut self, event: &AsyncEvent) -> bool {
        let data = event.event_data1.get();
        match event.event_id.get() {
            AsyncEvent::ERROR_RECOVERY => {
                let enabled = data & AsyncEvent::RECOVERY_ENABLED != 0;
                self.recovery.is_master = enabled && data & AsyncEvent::RECOVERY_MASTER_FUNC != 0;
                self.enable_watchdog(enabled);
            }
            AsyncEvent::RESET_NOTIFY => {
                self.recovery.announced = Some((
                    period(event.timestamp_lo.into(), DEFAULT_RESET_TIME),
                    period(event.timestamp_hi.get().into(), DEFAULT_RESET_LIMIT),
                ));
                if data & AsyncEvent::RESET_REASON_MASK == AsyncEvent::RESET_REASON_FATAL {
                    self.fail(Failure::Crashed);
                }
            }
            _ => return false,
        }
        true
    }

    /// Whether firmware waits for its drivers to leave, in order to reset.
    pub(crate) fn is_about_to_reset(&self) -> bool {
        self.recovery.announced.is_some() && self.failure().is_none()
    }

    /// Takes the next step of a recovery, if one is due. Returns whether more are to come.
    ///
    /// The device must have failed, or be closing.
    pub(crate) fn advance_recovery(&mut self) -> bool {
        let now = self.now();
        self.recovery.phase = match self.recovery.phase {
            Phase::Idle => self.first_phase(),
            Phase::Grace { until } if now >= until => self.lead(),
            Phase::Resetting { next_look, limit } if now >= next_look => {
                if self.has_restarted() {
                    self.note("firmware is running again".into());
                    Phase::Over
                } else if now >= limit {
                    let status = self.describe_status();
                    self.note(format!("giving up waiting for a reset: firmware {status}"));
                    Phase::Over
                } else {
                    let next_look = now + POLL_PERIOD;
                    Phase::Resetting { next_look, limit }
                }
            }
            unchanged => unchanged,
        };
        self.recovery.phase != Phase::Over
    }

    fn first_phase(&self) -> Phase {
        if let Some((least, most)) = self.recovery.announced {
            return self.resetting(least, most);
        }
        let plan = self.recovery.plan.unwrap_or_default();
        let bailout = period(plan.max_bailout_time_after_reset.get(), DEFAULT_RESET_LIMIT);
        let has_died = match self.failure() {
            Some(Failure::Unreachable | Failure::WasReset) => {
                return self.resetting(Duration::ZERO, bailout);
            }
            Some(Failure::Unhealthy(_) | Failure::NoHeartbeat) => true,
            Some(Failure::Stalled(_)) => self.has_missed_a_beat(),
            _ => false,
        };
        let grace = period(plan.master_func_wait_period.get(), Duration::ZERO);
        if !has_died {
            Phase::Over
        } else if !self.recovery.is_master {
            let quiet = period(plan.normal_func_wait_period.get(), Duration::ZERO);
            self.resetting(quiet, grace + bailout)
        } else if plan.flags.get() & Plan::FLAGS_CO_CPU != 0 {
            // The coprocessor waits for the others itself.
            Phase::Grace { until: self.now() }
        } else {
            Phase::Grace {
                until: self.now() + grace,
            }
        }
    }

    fn resetting(&self, least: Duration, most: Duration) -> Phase {
        Phase::Resetting {
            next_look: self.now() + least,
            limit: self.now() + most,
        }
    }

    /// Resets the chip, unless firmware has meanwhile begun to recover without help.
    fn lead(&mut self) -> Phase {
        let plan = self.recovery.plan.unwrap_or_default();
        let bailout = period(plan.max_bailout_time_after_reset.get(), DEFAULT_RESET_LIMIT);
        match self.status() {
            Status::Unreachable | Status::Starting | Status::Recovering => {
                return self.resetting(Duration::ZERO, bailout);
            }
            Status::Running if self.has_restarted() || self.beats_again() => return Phase::Over,
            Status::Running | Status::Stopped => {}
        }
        self.note("resetting the chip, as the master of its recovery".into());
        if plan.flags.get() & Plan::FLAGS_HOST != 0 {
            for index in 0..usize::from(plan.reg_array_cnt) {
                let register = Location::decode(plan.reset_reg[index].get());
                self.write_register(register, plan.reset_reg_val[index].get());
                self.pause(Duration::from_millis(plan.delay_after_reset[index].into()));
            }
        } else if plan.flags.get() & Plan::FLAGS_CO_CPU != 0 {
            self.ask_coprocessor_for_reset();
        }
        let quiet = period(
            plan.master_func_wait_period_after_reset.get(),
            Duration::ZERO,
        );
        self.resetting(quiet, bailout)
    }

    fn write_register(&mut self, location: Location, value: u32) {
        match location {
            Location::Config(offset) => {
                if let Ok(offset) = u16::try_from(offset)
                    && let Err(reason) = self.function.write_config(offset, &value.to_le_bytes())
                {
                    self.note(reason.to_string());
                }
            }
            Location::Grc(address) => {
                let window = GrcWindow::RESET;
                self.control
                    .write32(window.selector, GrcWindow::page_of(address));
                self.control.write32(window.offset_of(address), value);
            }
            Location::ControlBar(offset) => self.control.write32(offset as usize, value),
            Location::DoorbellBar(offset) => self.doorbells.write32(offset as usize, value),
        }
    }

    fn pause(&mut self, time: Duration) {
        if !time.is_zero() {
            // A read pushes the earlier writes out to the card.
            self.is_unreachable();
            let end = self.now() + time;
            while self.now() < end {
                self.relax();
            }
        }
    }

    /// Waits for a card that reads as all ones, as it does for a part of each reset.
    pub(super) fn await_presence(&mut self) -> Result<(), Error> {
        let limit = self.now() + DEFAULT_RESET_LIMIT;
        while self.is_unreachable() {
            if self.now() >= limit {
                self.recovery.phase = Phase::Over;
                self.fail(Failure::Removed);
                break;
            }
            self.relax();
        }
        self.check_alive()
    }
}
