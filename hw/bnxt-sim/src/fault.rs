//! Things that go wrong with a card, on request.

use std::mem;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use bnxt_hsi::hwrm::AsyncEvent;
use bnxt_hsi::regs::firmware_status::HEALTHY;

use crate::host::{Mishap, Which};
use crate::model::Model;
use crate::{RdmaFault, wire};

/// How long firmware that has announced a reset waits for its driver to leave.
const RESET_GRACE: Duration = Duration::from_secs(2);
const REBOOT_TIME: Duration = Duration::from_millis(300);
/// Codes of the status word.
const STATUS_BOOTING: u32 = 1;
const STATUS_CRASHED: u32 = HEALTHY + 1;

/// Something to go wrong. A duration counts from the card's next step.
///
/// A function-level reset cures a hang or a crash, but not a removal.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Fault {
    /// The command is answered with an error, and has no effect.
    FailCommand(Which),
    /// The command is carried out and answered after this long. Later ones wait behind it.
    LateAnswer(Which, Duration),
    /// Neither the command nor any later one is answered. The heartbeat and traffic go on.
    HangOn(Which),
    /// No command is answered, and the heartbeat stops. Traffic goes on.
    FirmwareHang,
    /// Ends either kind of hang; the commands that waited are answered.
    FirmwareResume,
    /// For this long `VER_GET` says "not ready", and other HWRM commands are refused.
    NotReady(Duration),
    /// Firmware reports a fatal error, and the card stops.
    FatalError,
    /// Firmware announces a reset, waits up to 2 s for its driver to unregister, forgets
    /// everything, and is mute for 0.3 s.
    FirmwareReset,
    /// The card is pulled out: reads give all ones, and writes are lost.
    Removal,
    /// The cable is pulled.
    LinkDown,
    /// The cable is put back.
    LinkUp,
    /// The link is down for this long.
    LinkFlap(Duration),
    /// The IOMMU refuses one mapping, after this many others.
    MapFailure(u32),
    /// Other functions' doorbells take up places in the FIFO, which does not drain for a time.
    /// Commands wait too.
    DoorbellFifoFill {
        /// How many places they take.
        entries: u32,
        /// For how long.
        duration: Duration,
    },
    /// Changes the random faults on the frames that the card sends.
    Wire(wire::Faults),
    /// As [`Self::Wire`], for this many frames; then the wire is clean.
    WireFor(wire::Faults, u64),
    /// A damaged completion, a CQ overrun or a failed QP.
    Rdma(RdmaFault),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Condition {
    Running,
    Hung,
    AboutToReset { deadline: Instant },
    Rebooting { until: Instant },
    Crashed,
    Removed,
}

impl Condition {
    pub fn is_alive(self) -> bool {
        matches!(self, Self::Running | Self::Hung | Self::AboutToReset { .. })
    }
}

impl Model {
    pub(crate) fn inject(&mut self, fault: Fault) {
        match fault {
            Fault::FailCommand(which) => self.host.gate.plan(which, Mishap::Fail),
            Fault::LateAnswer(which, delay) => self.host.gate.plan(which, Mishap::Delay(delay)),
            Fault::HangOn(which) => self.host.gate.plan(which, Mishap::Hang),
            Fault::MapFailure(others) => self.domain.maps_before_failure = Some(others),
            Fault::Wire(faults) => self.port.tx.set_faults(faults),
            Fault::WireFor(faults, frames) => self.port.tx.set_faults_for(faults, frames),
            Fault::Removal => {
                self.frontend.is_removed.store(true, Relaxed);
                self.firmware.link.unplug(None);
                self.stop(Condition::Removed, u32::MAX);
            }
            Fault::DoorbellFifoFill { entries, .. } => {
                self.frontend.foreign_doorbells.store(entries, Relaxed);
                self.due_faults.push(fault);
            }
            _ => self.due_faults.push(fault),
        }
    }

    #[cold]
    pub(crate) fn apply_due_faults(&mut self) -> bool {
        for fault in mem::take(&mut self.due_faults) {
            if self.condition != Condition::Removed {
                self.apply(&fault);
            }
            self.announce_link();
        }
        true
    }

    fn apply(&mut self, fault: &Fault) {
        let now = self.host.now;
        match *fault {
            Fault::FirmwareHang if self.condition.is_alive() => {
                self.condition = Condition::Hung;
                self.host.gate.hang();
            }
            Fault::FirmwareResume if self.condition.is_alive() => {
                if self.condition == Condition::Hung {
                    self.condition = Condition::Running;
                }
                self.host.gate.open();
            }
            Fault::NotReady(duration) => self.firmware.not_ready_until = Some(now + duration),
            Fault::FatalError => {
                self.announce_reset(AsyncEvent::RESET_REASON_FATAL);
                self.stop(Condition::Crashed, STATUS_CRASHED);
            }
            Fault::FirmwareReset if self.condition.is_alive() => {
                self.announce_reset(AsyncEvent::RESET_REASON_MANAGEMENT);
                self.condition = Condition::AboutToReset {
                    deadline: now + RESET_GRACE,
                };
            }
            Fault::Rdma(fault) if self.can_work() => self.engine.inject(&mut self.host, fault),
            Fault::LinkDown => self.firmware.link.unplug(None),
            Fault::LinkFlap(duration) => self.firmware.link.unplug(Some(now + duration)),
            Fault::LinkUp => self.firmware.link.plug_in(),
            Fault::DoorbellFifoFill { duration, .. } => {
                self.fifo_stalled_until = Some(now + duration);
                // A command must not overtake the doorbells that were rung before it.
                self.host.gate.close_until(now + duration);
            }
            _ => {}
        }
    }

    fn announce_reset(&mut self, reason: u32) {
        if self.can_work() {
            self.firmware.events.raise(AsyncEvent::RESET_NOTIFY, reason);
            self.firmware.events.post(&mut self.host);
        }
    }

    fn stop(&mut self, condition: Condition, status: u32) {
        self.condition = condition;
        self.frontend.status.store(status, Relaxed);
        self.lose_state();
        self.host.memory.violations.state_was_lost = true;
    }

    /// Firmware is running again.
    pub(crate) fn recover(&mut self) {
        if !matches!(self.condition, Condition::Running | Condition::Hung) {
            self.frontend.firmware_resets.fetch_add(1, Relaxed);
            self.firmware.has_rebooted = true;
        }
        self.condition = Condition::Running;
        self.frontend.status.store(HEALTHY, Relaxed);
        self.host.gate.open();
    }

    pub(crate) fn advance_condition(&mut self) {
        let now = self.host.now;
        match self.condition {
            Condition::AboutToReset { deadline }
                if now >= deadline || !self.firmware.is_registered =>
            {
                self.stop(
                    Condition::Rebooting {
                        until: now + REBOOT_TIME,
                    },
                    STATUS_BOOTING,
                );
            }
            Condition::Rebooting { until } if now >= until => self.recover(),
            Condition::Running | Condition::AboutToReset { .. } => {
                self.frontend.heartbeat.fetch_add(1, Relaxed);
            }
            _ => {}
        }
    }

    #[cold]
    pub(crate) fn fifo_is_stalled(&mut self) -> bool {
        let has_ended = self
            .fifo_stalled_until
            .take_if(|time| *time <= self.host.now)
            .is_some();
        if has_ended {
            self.frontend.foreign_doorbells.store(0, Relaxed);
        }
        !has_ended
    }
}
