//! Firmware's failures and resets, and who brings it back.

use std::mem;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use bnxt_hsi::hwrm::{self, AsyncEvent, Command, FwResetRequest, ShortRequest, read_padded};
use bnxt_hsi::regs::firmware_status::HEALTHY;
use bnxt_hsi::regs::{self, GrcWindow, Location};

use crate::ViolationKind;
use crate::model::Model;

/// How long firmware that has announced a reset waits for its drivers to leave.
const RESET_GRACE: Duration = Duration::from_secs(2);
/// How long the chip is off the bus during a reset.
const RESET_TIME: Duration = Duration::from_millis(300);
const REBOOT_TIME: Duration = Duration::from_millis(300);
/// How long another function's driver takes to see that firmware is dead, and to reset the chip.
const PEER_REACTION: Duration = Duration::from_secs(1);
/// Codes of the status word.
const STATUS_BOOTING: u32 = 1;
const STATUS_CRASHED: u32 = HEALTHY + 1;

/// The writes that reset the chip, in order: where, what, and the milliseconds to wait after it.
pub(crate) const RESET_SEQUENCE: [(Location, u32, u8); 3] = [
    (Location::Grc(0x0340_8a24), 0x5a, 0),
    (Location::Config(0x70), 0x3, 0),
    (Location::ControlBar(0x540), 0x8000_0001, 10),
];

/// What revives firmware that has died without a word.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Recovery {
    /// A function-level reset.
    #[default]
    Flr,
    /// The physical function's driver, by writing to the registers that firmware has listed.
    Driver,
    /// The physical function's driver, by asking the coprocessor.
    Coprocessor,
    /// The driver of the card's other port.
    Peer,
}

impl Recovery {
    pub(crate) fn needs_the_driver(self) -> bool {
        matches!(self, Self::Driver | Self::Coprocessor)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Condition {
    Running,
    Hung,
    AboutToReset {
        deadline: Instant,
    },
    /// Reads give all ones, and writes are lost.
    Resetting {
        until: Instant,
    },
    Rebooting {
        until: Instant,
    },
    Crashed,
    Removed,
}

impl Condition {
    pub fn is_alive(self) -> bool {
        matches!(self, Self::Running | Self::Hung | Self::AboutToReset { .. })
    }

    pub fn is_on_the_bus(self) -> bool {
        !matches!(self, Self::Resetting { .. } | Self::Removed)
    }
}

/// How far those who may reset the chip have come.
pub(crate) struct ResetControl {
    /// How many writes of [`RESET_SEQUENCE`] have been made.
    writes_made: usize,
    coprocessor_window: [u8; hwrm::DEFAULT_WINDOW_LENGTH],
    peer_acts_at: Option<Instant>,
}

impl Default for ResetControl {
    fn default() -> Self {
        Self {
            writes_made: 0,
            coprocessor_window: [0; _],
            peer_acts_at: None,
        }
    }
}

impl Model {
    /// Changes firmware's condition, for this function and any virtual ones.
    pub(crate) fn enter(&mut self, condition: Condition) {
        if self.condition == Condition::Removed {
            return;
        }
        let was = mem::replace(&mut self.condition, condition);
        self.frontend
            .is_removed
            .store(!condition.is_on_the_bus(), Relaxed);
        self.firmware.has_faltered |= condition != Condition::Running;
        if matches!(was, Condition::Resetting { .. }) {
            // Linux sets up both again.
            self.config.set_bus_master(false);
            self.frontend.close_windows();
        }
        match condition {
            Condition::Running => {
                if !matches!(was, Condition::Running | Condition::Hung) {
                    self.frontend.firmware_resets.fetch_add(1, Relaxed);
                    self.firmware.has_rebooted = true;
                }
                self.frontend.status.store(HEALTHY, Relaxed);
                self.host.gate.open();
            }
            Condition::Hung => self.host.gate.hang(),
            Condition::AboutToReset { .. } => {}
            Condition::Resetting { .. } | Condition::Rebooting { .. } => self.stop(STATUS_BOOTING),
            Condition::Crashed | Condition::Removed => self.stop(STATUS_CRASHED),
        }
        self.each_vf(|vf| vf.enter(condition));
    }

    fn stop(&mut self, status: u32) {
        self.frontend.status.store(status, Relaxed);
        self.lose_state();
        self.host.memory.violations.state_was_lost = true;
    }

    pub(crate) fn announce_reset(&mut self) {
        self.give_notice(AsyncEvent::RESET_REASON_MANAGEMENT);
        let deadline = self.host.now + RESET_GRACE;
        self.enter(Condition::AboutToReset { deadline });
    }

    /// Linux leaves the reset to firmware that can still say that it has failed.
    pub(crate) fn announce_fatal_error(&mut self) {
        self.give_notice(AsyncEvent::RESET_REASON_FATAL);
        match self.firmware.recovery {
            Recovery::Flr => self.enter(Condition::Crashed),
            _ => self.reset_chip(),
        }
    }

    fn give_notice(&mut self, reason: u32) {
        self.post_event(AsyncEvent::RESET_NOTIFY, reason);
        self.each_vf(|vf| vf.give_notice(reason));
    }

    fn reset_chip(&mut self) {
        let now = self.host.now;
        self.enter(match self.firmware.recovery {
            Recovery::Flr => Condition::Rebooting {
                until: now + REBOOT_TIME,
            },
            _ => Condition::Resetting {
                until: now + RESET_TIME,
            },
        });
    }

    pub(crate) fn advance_condition(&mut self) {
        let now = self.host.now;
        if matches!(
            self.condition,
            Condition::Running | Condition::AboutToReset { .. }
        ) {
            self.frontend.heartbeat.fetch_add(1, Relaxed);
        }
        if self.has_real_parent() {
            return;
        }
        let needs_peer = matches!(self.condition, Condition::Hung | Condition::Crashed)
            && self.firmware.recovery != Recovery::Flr
            && !self.firmware.is_master();
        let peer_acts_at = &mut self.reset_control.peer_acts_at;
        *peer_acts_at = needs_peer.then(|| peer_acts_at.unwrap_or(now + PEER_REACTION));
        let peer_acts = peer_acts_at.is_some_and(|time| now >= time);
        let is_deserted = !self.firmware.is_registered && self.firmware.registered_vfs == 0;
        match self.condition {
            Condition::AboutToReset { deadline } if now >= deadline || is_deserted => {
                self.reset_chip()
            }
            Condition::Resetting { until } if now >= until => {
                self.enter(Condition::Rebooting {
                    until: now + REBOOT_TIME,
                });
            }
            Condition::Rebooting { until } if now >= until => self.enter(Condition::Running),
            _ if peer_acts => self.reset_chip(),
            _ => {}
        }
    }

    /// Takes a write to BAR0 if it is to one of the registers that work without firmware.
    pub(crate) fn write_recovery_register(&mut self, offset: usize, value: u32) -> bool {
        if self.firmware.recovery == Recovery::Coprocessor {
            if offset == regs::COPROCESSOR_TRIGGER {
                self.trigger_coprocessor();
                return true;
            }
            let window = &mut self.reset_control.coprocessor_window;
            let place = window.get_mut(offset.wrapping_sub(regs::COPROCESSOR_WINDOW)..);
            if let Some(word) = place.and_then(<[u8]>::first_chunk_mut) {
                *word = value.to_le_bytes();
                return true;
            }
        }
        let window = GrcWindow::RESET;
        let location = match offset.wrapping_sub(window.base) {
            within @ ..GrcWindow::SIZE => {
                Location::Grc(self.frontend.read(window.selector) | within as u32)
            }
            _ => Location::ControlBar(offset as u32),
        };
        self.write_reset_register(location, value)
    }

    /// Takes a write if it is to a register of [`RESET_SEQUENCE`].
    pub(crate) fn write_reset_register(&mut self, location: Location, value: u32) -> bool {
        if RESET_SEQUENCE
            .iter()
            .all(|(register, ..)| *register != location)
        {
            return false;
        }
        let made = mem::take(&mut self.reset_control.writes_made);
        let (register, expected, _) = RESET_SEQUENCE[made];
        if (location, value) != (register, expected) {
            let message = format!(
                "a chip reset writes {value:#x} to {location:x?}, where {expected:#x} to {register:x?} is next"
            );
            self.host
                .memory
                .violations
                .record_always(ViolationKind::Order, message);
        } else if made + 1 < RESET_SEQUENCE.len() {
            self.reset_control.writes_made = made + 1;
        } else {
            self.lead_reset(Recovery::Driver);
        }
        true
    }

    /// Linux has stopped DMA by then, so a short request is not fetched, and none is answered.
    fn trigger_coprocessor(&mut self) {
        let window = &self.reset_control.coprocessor_window;
        let (short, long): (ShortRequest, FwResetRequest) =
            (read_padded(window), read_padded(window));
        let is_for_the_chip = match short.signature.get() {
            ShortRequest::SIGNATURE => short.target_id == hwrm::COPROCESSOR_ID,
            _ => {
                long.header.target_id == hwrm::COPROCESSOR_ID
                    && long.embedded_proc_type == FwResetRequest::EMBEDDED_PROC_TYPE_CHIP
            }
        };
        if short.req_type == FwResetRequest::CODE && is_for_the_chip {
            self.lead_reset(Recovery::Coprocessor);
        } else {
            let message = format!("the coprocessor only resets the chip, and got {long:x?}");
            self.host
                .memory
                .violations
                .record_always(ViolationKind::Command, message);
        }
    }

    /// A driver resets the chip, and with it every other function.
    fn lead_reset(&mut self, way: Recovery) {
        let firmware = &self.firmware;
        let problem = if !firmware.is_master() || firmware.recovery != way {
            "the chip is reset by a function that is not the master, or not as firmware asked"
        } else if self.condition == Condition::Running && !firmware.has_faltered {
            "the chip is reset while its firmware is healthy"
        } else {
            return self.reset_chip();
        };
        self.host
            .violation(ViolationKind::Privilege, problem.to_owned());
    }
}
