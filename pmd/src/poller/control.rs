//! The half of a poller that lives with the device: connecting, stopping and destroying queues.

use std::sync::Arc;

use bnxt_diag::{Class, CompletionStatus, Hub};
use bnxt_driver::queues::WqeMode;
use bnxt_driver::{CqId, Device, Event, PdId, ReceiveSettings, SendSettings, SrqId};

use super::QueueHandle;
use super::mailbox::{Mailbox, Order, Report};
use super::places::Places;
use super::qp::IdleQp;
use super::record::Profile;
use crate::{Error, ErrorKind, Result};

/// A QP that has been destroyed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ended {
    pub qp: QueueHandle,
    /// Its first error, or `Success` if it was closed without one.
    pub status: CompletionStatus,
}

#[derive(Debug)]
pub(super) struct SharedQueue {
    pub id: SrqId,
    /// Whether only its memory is left, with the core.
    pub destroyed: bool,
}

/// The control side of a poller. Its calls may block on firmware.
#[derive(Debug)]
pub(crate) struct PollerControl {
    pub(super) mailbox: Arc<Mailbox>,
    pub(super) hub: Arc<Hub>,
    pub(super) core: usize,
    pub(super) pd: PdId,
    pub(super) cq: CqId,
    pub(super) doorbell_page: u32,
    pub(super) wqe_mode: WqeMode,
    pub(super) qps: Places<Profile>,
    pub(super) srqs: Places<SharedQueue>,
    pub(super) shut: bool,
    /// Whether firmware would neither stop nor destroy some QP, which may thus go on using an SRQ.
    pub(super) has_stray_qp: bool,
}

impl PollerControl {
    /// Lets an RC QP receive from its peer.
    pub(crate) fn start_receiving(
        &mut self,
        device: &mut Device,
        qp: QueueHandle,
        settings: &ReceiveSettings,
    ) -> Result<()> {
        let profile = self.qp_in_state(qp, "init")?;
        device.start_receiving(profile.qpn, settings)?;
        profile.peer = Some((settings.route.destination, settings.peer_qpn));
        (profile.mtu, profile.state) = (settings.mtu, "rtr");
        Ok(())
    }

    /// Lets an RC QP that can receive send too. The core may do so as soon as this returns.
    pub(crate) fn start_sending(
        &mut self,
        device: &mut Device,
        qp: QueueHandle,
        settings: &SendSettings,
    ) -> Result<()> {
        let profile = self.qp_in_state(qp, "rtr")?;
        device.start_sending(profile.qpn, settings)?;
        profile.state = "rts";
        let (psn, mtu) = (settings.psn, profile.mtu.into());
        self.mailbox.order(Order::Connect { qp, psn, mtu });
        Ok(())
    }

    fn qp_in_state(&mut self, qp: QueueHandle, state: &str) -> Result<&mut Profile> {
        match self
            .qps
            .get_mut(qp)
            .filter(|profile| profile.stopped.is_none())
        {
            Some(profile) if profile.state == state => Ok(profile),
            Some(Profile {
                qpn, state: actual, ..
            }) => Err(Error::invalid(format!(
                "connecting QP {}: it is in the state {actual}, not {state}. Only a new RC QP can be connected",
                qpn.0
            ))),
            None => Err(Error::new(
                ErrorKind::Connection,
                "connecting a QP: it is closed. Create another",
            )),
        }
    }

    /// Makes the core's next poll call [`Sink::woken`](super::Sink::woken).
    pub(crate) fn wake(&self) {
        self.mailbox.ask_attention();
    }

    /// Closes a QP, if it is not closing already. Its outstanding work is flushed.
    pub(crate) fn close_qp(&mut self, device: &mut Device, qp: QueueHandle) {
        self.stop(device, qp, CompletionStatus::Success);
    }

    /// Returns whether the card confirmed the stop, now or before.
    fn stop(&mut self, device: &mut Device, qp: QueueHandle, cause: CompletionStatus) -> bool {
        let Some(profile) = self.qps.get_mut(qp) else {
            return true;
        };
        *profile.stopped.get_or_insert_with(|| {
            let outcome = device.stop_qp(profile.qpn);
            if let Err(error) = &outcome {
                tracing::warn!(
                    "{error}; the buffers of QP {} stay out of use",
                    profile.qpn.0
                );
            }
            let confirmed = outcome.is_ok();
            self.mailbox.order(Order::Stopped {
                qp,
                cause,
                confirmed,
            });
            confirmed
        })
    }

    pub(super) fn live_srq(&mut self, srq: QueueHandle) -> Result<&mut SharedQueue> {
        let queue = self.srqs.get_mut(srq).filter(|queue| !queue.destroyed);
        queue.ok_or(Error::invalid("the SRQ is closed, or is another core's"))
    }

    /// Destroys an SRQ that no QP uses. Its buffers go back to their pools, with no completions.
    pub(crate) fn destroy_srq(&mut self, device: &mut Device, srq: QueueHandle) -> Result<()> {
        let users = self
            .qps
            .iter()
            .filter(|(_, profile)| profile.srq == Some(srq))
            .count();
        if users > 0 {
            return Err(Error::invalid(format!(
                "closing an SRQ: {users} QPs still use it. Close them, and poll until they report it"
            )));
        }
        if self.has_stray_qp {
            return Err(Error::new(
                ErrorKind::Device,
                "closing an SRQ: firmware would neither stop nor destroy a QP of this core, which \
                 may still write to the SRQ's buffers. Reopen the device to get them back",
            ));
        }
        let queue = self.live_srq(srq)?;
        device.destroy_srq(queue.id)?;
        queue.destroyed = true;
        self.mailbox.order(Order::DropSrq(srq));
        Ok(())
    }

    /// Acts on an event, if it concerns this poller. One that leaves a CQ, an SRQ or the device
    /// unusable shuts every poller.
    pub(crate) fn handle_event(&mut self, device: &mut Device, event: &Event) {
        match *event {
            Event::QpFailed { qpn, fault } => {
                let found = self.qps.iter().find(|(_, profile)| profile.qpn == qpn);
                if let Some((qp, _)) = found {
                    self.fail(
                        device,
                        qp,
                        super::status::of_fault(fault),
                        fault.to_string(),
                    );
                }
            }
            Event::CqFailed { cq, fault } => {
                self.fail_all(device, &format!("CQ {} failed: {fault}", cq.0))
            }
            Event::SrqFailed(srq) => self.fail_all(device, &format!("SRQ {} failed", srq.0)),
            Event::Failed(failure) => self.fail_all(device, &failure.to_string()),
            _ => {}
        }
    }

    fn fail(
        &mut self,
        device: &mut Device,
        qp: QueueHandle,
        status: CompletionStatus,
        detail: String,
    ) {
        if let Some(profile) = self.qps.get_mut(qp) {
            profile.fault.get_or_insert((status, detail));
        }
        self.stop(device, qp, status);
    }

    fn fail_all(&mut self, device: &mut Device, detail: &str) {
        let running = self
            .qps
            .iter()
            .filter(|(_, profile)| profile.stopped.is_none());
        for qp in running.map(|(qp, _)| qp).collect::<Vec<_>>() {
            self.fail(device, qp, CompletionStatus::FatalErr, detail.into());
        }
        self.shut(device);
    }

    /// Stops every QP for good. The core's next poll, or its drop, flushes and frees everything;
    /// the device destroys what is left when it closes.
    pub(crate) fn shut(&mut self, device: &mut Device) {
        if std::mem::replace(&mut self.shut, true) {
            return;
        }
        let mut confirmed = !self.has_stray_qp;
        for qp in self.qps.iter().map(|(qp, _)| qp).collect::<Vec<_>>() {
            confirmed &= self.stop(device, qp, CompletionStatus::Success);
        }
        self.mailbox.order(Order::Shut { confirmed });
    }

    /// Does what the core has asked for, up to the next QP that ends. Call it until it gives `None`.
    pub(crate) fn step(&mut self, device: &mut Device) -> Option<Ended> {
        loop {
            match self.mailbox.next_report()? {
                Report::Failed(qp) => {
                    self.stop(device, qp, CompletionStatus::GeneralErr);
                }
                Report::RetiredQp(qp, remains) => {
                    let Some((profile, status)) = self.record(qp, &remains) else {
                        continue;
                    };
                    match device.destroy_qp(profile.qpn) {
                        Ok(()) => remains.release(),
                        Err(error) => {
                            self.has_stray_qp |= profile.stopped != Some(true);
                            tracing::warn!("{error}; its rings stay out of use");
                        }
                    }
                    return Some(Ended { qp, status });
                }
                Report::RetiredSrq(remains) => {
                    self.srqs.remove(remains.handle);
                    if let Some((ring, _)) = remains.parts {
                        ring.release();
                    }
                }
            }
        }
    }

    /// Takes a QP out of the table and puts it in the dump.
    fn record(&mut self, qp: QueueHandle, remains: &IdleQp) -> Option<(Profile, CompletionStatus)> {
        let profile = self.qps.remove(qp)?;
        let status = profile.status(&remains.state);
        if self
            .hub
            .dump_level()
            .keeps_qp(status.class() == Class::Error)
        {
            let mut record = profile.record(qp, &remains.state, self.cq, self.wqe_mode);
            record.core = Some(self.core);
            self.hub.record_qp(record);
        }
        Some((profile, status))
    }
}

/// Records the QPs that the core retired after the last step.
impl Drop for PollerControl {
    fn drop(&mut self) {
        while let Some(report) = self.mailbox.next_report() {
            if let Report::RetiredQp(qp, remains) = report {
                self.record(qp, &remains);
            }
        }
    }
}
