//! Things that go wrong with a card, on request.

use std::mem;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bnxt_hsi::hwrm::AsyncEvent;

use crate::host::{Mishap, Which};
use crate::model::Model;
use crate::recovery::Condition;
use crate::sriov::Parent;
use crate::wire::Mac;
use crate::{PfDriver, RdmaFault, wire};

/// Something to go wrong. A duration counts from the card's next step.
///
/// The card's [`Recovery`](crate::Recovery) says what cures a hang or a crash.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Fault {
    /// The command is answered with an error, and has no effect.
    FailCommand(Which),
    /// The command is carried out and answered after this long. Later ones on its channel wait.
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
    /// The card stops without a word.
    Crash,
    /// Firmware announces a reset, waits up to 2 s for its drivers to unregister, and resets.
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
    /// The host refuses to turn bus mastering off, once.
    StuckBusMaster,
    /// Other functions' doorbells take up places in the FIFO, which does not drain for a time.
    /// Commands wait too.
    DoorbellFifoFill {
        /// How many places they take.
        entries: u32,
        /// For how long.
        duration: Duration,
    },
    /// So many doorbells of RoCE work queues and CQs are lost, and firmware reports it.
    DropDoorbells(u32),
    /// On a virtual function that is modelled alone: what the physical one's driver does.
    Pf(PfDriver),
    /// On a virtual function: it is given this MAC address.
    VfMac(Mac),
    /// On a virtual function: it is put into this VLAN, or with 0 into none.
    VfVlan(u16),
    /// Changes the random faults on the frames that the card sends.
    Wire(wire::Faults),
    /// As [`Self::Wire`], for this many frames; then the wire is clean.
    WireFor(wire::Faults, u64),
    /// A damaged completion, a CQ overrun, a failed QP or an error of the function.
    Rdma(RdmaFault),
}

impl Fault {
    /// Whether it hits every function of the card.
    fn is_card_wide(&self) -> bool {
        matches!(
            self,
            Self::FirmwareHang
                | Self::FirmwareResume
                | Self::FatalError
                | Self::Crash
                | Self::FirmwareReset
                | Self::LinkDown
                | Self::LinkUp
                | Self::LinkFlap(_)
        )
    }
}

impl Model {
    pub(crate) fn inject(&mut self, fault: Fault) {
        if let Some(faults) = &mut self.faults_for_parent
            && fault.is_card_wide()
        {
            return faults.push(fault);
        }
        match fault {
            Fault::FailCommand(which) => self.host.gate.plan(which, Mishap::Fail),
            Fault::LateAnswer(which, delay) => self.host.gate.plan(which, Mishap::Delay(delay)),
            Fault::HangOn(which) => self.host.gate.plan(which, Mishap::Hang),
            Fault::MapFailure(others) => self.domain.maps_before_failure = Some(others),
            Fault::StuckBusMaster => self.is_bus_master_stuck = true,
            Fault::Wire(faults) => self.port.tx.set_faults(faults),
            Fault::WireFor(faults, frames) => self.port.tx.set_faults_for(faults, frames),
            Fault::DropDoorbells(count) => self.doorbells_to_drop = count,
            Fault::Removal => {
                self.firmware.link.unplug(None);
                self.enter(Condition::Removed);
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
        self.update_vfs();
        true
    }

    fn apply(&mut self, fault: &Fault) {
        let now = self.host.now;
        match *fault {
            Fault::FirmwareHang if self.condition.is_alive() => self.enter(Condition::Hung),
            Fault::FirmwareResume if self.condition == Condition::Hung => {
                self.enter(Condition::Running)
            }
            Fault::FirmwareResume if self.condition.is_alive() => {
                self.host.gate.open();
                self.each_vf(|vf| vf.host.gate.open());
            }
            Fault::NotReady(duration) => self.firmware.not_ready_until = Some(now + duration),
            Fault::FatalError => self.announce_fatal_error(),
            Fault::Crash => self.enter(Condition::Crashed),
            Fault::FirmwareReset if self.condition.is_alive() => self.announce_reset(),
            Fault::Pf(driver) if !self.has_real_parent() => self.follow(Parent::stand_in(driver)),
            Fault::VfMac(mac) if self.host.role.is_virtual() => {
                (self.firmware.administration.mac, self.host.mac) = (Some(mac), mac);
                self.post_event(AsyncEvent::VF_CFG_CHANGE, AsyncEvent::VF_MAC_CHANGE);
            }
            Fault::VfVlan(id) if self.host.role.is_virtual() => {
                self.host.imposed_vlan = Some(id).filter(|id| *id != 0);
                self.post_event(AsyncEvent::VF_CFG_CHANGE, AsyncEvent::VF_VLAN_CHANGE);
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
