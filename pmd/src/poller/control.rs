//! The half of a poller that lives with the device: connecting, stopping and destroying queues.

use std::sync::Arc;
use std::time::Instant;

use bnxt_diag::{CompletionStatus, Hub, Listing};
use bnxt_driver::qp::{Cause, Vacant};
use bnxt_driver::{
    CompletionChannel, CqId, Device, DoorbellPage, Event, Failure, PdId, QpState, Qpn, SrqId,
};
use bnxt_fabric::{RcSettings, record};

use super::handles::Handles;
use super::mailbox::{Mailbox, Order, Replacement, Report};
use super::{PollerSizes, Qp, QueueHandle, traffic};
use crate::{Error, ErrorKind, Result};

/// A QP that has been destroyed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ended {
    pub qp: QueueHandle,
    /// Its first error, or `Success` if it was closed without one.
    pub status: CompletionStatus,
}

#[derive(Debug)]
pub(super) struct QpEntry {
    pub qpn: Qpn,
    pub srq: Option<QueueHandle>,
    pub is_stopped: bool,
    pub listing: Listing,
}

#[derive(Debug)]
pub(super) struct SrqEntry {
    /// None once the core has been told to hand it back.
    pub id: Option<SrqId>,
    pub depth: u32,
}

/// The control path of a poller. Its calls may block on firmware.
#[derive(Debug)]
pub(crate) struct PollerControl {
    pub(super) mailbox: Arc<Mailbox>,
    pub(super) hub: Arc<Hub>,
    pub(super) core: usize,
    pub(super) pd: PdId,
    pub(super) page: DoorbellPage,
    pub(super) channel: CompletionChannel,
    pub(super) sizes: PollerSizes,
    /// The CQ of new QPs.
    pub(super) cq: CqId,
    pub(super) qps: Handles<QpEntry>,
    pub(super) srqs: Handles<SrqEntry>,
    /// Whether the core has yet to hand a failed CQ back.
    pub(super) is_replacing: bool,
    pub(super) finished: Vec<QueueHandle>,
    pub(super) is_shut: bool,
    pub(super) traffic_asked: Option<Instant>,
}

impl PollerControl {
    /// Connects a new RC QP. The core may send as soon as this returns.
    pub(crate) fn connect_qp(
        &mut self,
        device: &mut Device,
        qp: QueueHandle,
        settings: &RcSettings,
    ) -> Result<()> {
        let Some(entry) = self.qps.get_mut(qp).filter(|entry| !entry.is_stopped) else {
            let message = "connecting a QP: it is closed. Create another";
            return Err(Error::new(ErrorKind::Connection, message));
        };
        let transition = device.connect_qp(entry.qpn, &settings.receive, &settings.send)?;
        entry.listing.set_state(QpState::Rts.name());
        entry.listing.set_peer(
            settings.receive.route.destination,
            settings.receive.peer_qpn,
        );
        self.mailbox.order(Order::Connect(qp, transition));
        Ok(())
    }

    /// Wakes the core, and makes its next poll call [`Sink::woken`](super::Sink::woken).
    pub(crate) fn wake(&self) {
        self.mailbox.wake();
    }

    /// Closes a QP, if it is not closing already. Its outstanding work is flushed.
    pub(crate) fn close_qp(&mut self, device: &mut Device, qp: QueueHandle) {
        self.stop(device, qp, None);
    }

    /// Closes a QP with an error, as its peer is dead or has restarted.
    pub(crate) fn fail_qp(&mut self, device: &mut Device, qp: QueueHandle) {
        self.stop(device, qp, Some(Cause::PeerLost));
    }

    fn stop(&mut self, device: &mut Device, qp: QueueHandle, cause: Option<Cause>) {
        let Some(entry) = self.qps.get_mut(qp).filter(|entry| !entry.is_stopped) else {
            return;
        };
        entry.is_stopped = true;
        entry.listing.set_state(QpState::Error.name());
        let stopped = device.stop_qp(entry.qpn);
        let is_runaway = stopped.is_err();
        // The QP may have failed before anyone looked, and firmware then knows best why.
        let reported = stopped.unwrap_or(device.failure().map(Cause::Device));
        let cause = match cause {
            None | Some(Cause::Unknown | Cause::GivenUp) => reported.or(cause),
            known => known,
        };
        self.mailbox.order(Order::Stopped {
            qp,
            cause,
            is_runaway,
        });
    }

    fn stop_all(&mut self, device: &mut Device, cause: Option<Cause>) {
        for qp in self.qps.iter().map(|(qp, _)| qp).collect::<Vec<_>>() {
            self.stop(device, qp, cause);
        }
    }

    pub(super) fn open_srq(&mut self, srq: QueueHandle) -> Result<SrqId> {
        let id = self.srqs.get_mut(srq).and_then(|entry| entry.id);
        id.ok_or(Error::invalid("the SRQ is closed, or is another core's"))
    }

    /// Closes an SRQ that no QP uses. Its buffers go back to their pools, with no completions.
    pub(crate) fn close_srq(&mut self, device: &Device, srq: QueueHandle) -> Result<()> {
        if device.is_runaway() {
            return Err(Error::fixed(
                ErrorKind::DeviceLost,
                "closing an SRQ: the card could not be stopped, and may still write to its \
                 buffers. Reopen the device",
            ));
        }
        let users = self
            .qps
            .iter()
            .filter(|(_, entry)| entry.srq == Some(srq))
            .count();
        if users > 0 {
            return Err(Error::invalid(format!(
                "closing an SRQ: {users} QPs still use it. Close them, and poll until they report it"
            )));
        }
        self.open_srq(srq)?;
        if let Some(entry) = self.srqs.get_mut(srq) {
            entry.id = None;
        }
        self.mailbox.order(Order::CloseSrq(srq));
        Ok(())
    }

    /// Acts on an event, if it concerns this poller.
    pub(crate) fn handle_event(&mut self, device: &mut Device, event: &Event) {
        match *event {
            Event::QpFailed { qpn, fault } => {
                let found = self.qps.iter().find(|(_, entry)| entry.qpn == qpn);
                if let Some((qp, _)) = found {
                    self.stop(device, qp, Some(Cause::Qp(fault)));
                }
            }
            Event::CqFailed { cq, fault } if cq == self.cq => {
                self.replace_queues(device, Cause::Cq(cq, fault));
            }
            Event::SrqFailed(srq) if self.srqs.iter().any(|(_, entry)| entry.id == Some(srq)) => {
                self.replace_queues(device, Cause::Srq(srq));
            }
            Event::DoorbellsLost => {
                self.mailbox.replay.force_push(device.doorbell_replay());
                self.wake();
            }
            Event::Failed(failure) => self.shut_for(device, Some(Cause::Device(failure))),
            _ => {}
        }
    }

    /// Fails every QP, and gives the core a new CQ and new SRQs; or else gives the device up.
    fn replace_queues(&mut self, device: &mut Device, cause: Cause) {
        if self.is_shut {
            return;
        }
        tracing::warn!(
            "{cause}; closing its QPs on core {}, and making another",
            self.core
        );
        self.stop_all(device, Some(cause));
        if std::mem::replace(&mut self.is_replacing, true) {
            return device.give_up(Failure::Irreplaceable);
        }
        match self.create_replacement(device) {
            Ok(replacement) => self.mailbox.order(Order::Replace(Box::new(replacement))),
            Err(error) => {
                tracing::warn!("{error}");
                device.give_up(Failure::Irreplaceable);
            }
        }
    }

    /// Stops every QP for good. The core's next poll, or its drop, flushes and frees everything;
    /// the device destroys what is left when it closes.
    pub(crate) fn shut(&mut self, device: &mut Device) {
        self.shut_for(device, None);
    }

    /// The same, with an error for each QP, as the device is being given up.
    pub(crate) fn give_up(&mut self, device: &mut Device) {
        self.shut_for(device, Some(Cause::GivenUp));
    }

    fn shut_for(&mut self, device: &mut Device, cause: Option<Cause>) {
        if !std::mem::replace(&mut self.is_shut, true) {
            self.stop_all(device, cause);
            let is_runaway = device.is_runaway();
            self.mailbox.order(Order::Shut { is_runaway });
        }
    }

    /// Does what the core has asked for, up to the next QP that ends. Call it until it gives `None`.
    pub(crate) fn step(&mut self, device: &mut Device) -> Option<Ended> {
        loop {
            match self.mailbox.next_report()? {
                Report::Failed(qp) => self.stop(device, qp, Some(Cause::Unknown)),
                Report::Finished(qp) => self.finished.push(qp),
                Report::RetiredQp(qp) => {
                    let ended = self.record(&qp);
                    warn_of_leak(qp.into_inner().destroy(device));
                    return Some(ended);
                }
                Report::RetiredSrq(srq) => {
                    self.srqs.remove(QueueHandle(srq.get().handle()));
                    warn_of_leak(srq.into_inner().destroy(device));
                }
                Report::Replaced(old) => {
                    let Replacement { cq, srqs } = *old;
                    for srq in srqs.into_iter().flatten() {
                        warn_of_leak(srq.into_inner().destroy(device));
                    }
                    warn_of_leak(cq.destroy(device));
                    self.is_replacing = false;
                }
            }
        }
    }

    /// A QP that a step has found to be done with its last sends. It is the owner's to close.
    pub(crate) fn next_finished(&mut self) -> Option<QueueHandle> {
        self.finished.pop()
    }

    /// Takes a QP out of the table and puts it in the dump.
    fn record(&mut self, qp: &Vacant<Qp>) -> Ended {
        let report = qp.get().report();
        let ended = Ended {
            qp: QueueHandle(report.info.handle),
            status: record::status(report.evidence.status),
        };
        self.mailbox.meter(ended.qp).set(traffic::of(qp.get()));
        self.qps.remove(ended.qp);
        record::dump(&self.hub, &report, Some(self.core));
        ended
    }
}

fn warn_of_leak(destroyed: Result<(), bnxt_driver::Error>) {
    if let Err(error) = destroyed {
        tracing::warn!("{error}; its rings stay out of use");
    }
}

/// Records the QPs that the core retired after the last step.
impl Drop for PollerControl {
    fn drop(&mut self) {
        while let Some(report) = self.mailbox.next_report() {
            if let Report::RetiredQp(qp) = report {
                self.record(&qp);
            }
        }
    }
}
