//! Collecting events from firmware's two channels and its health registers.

use std::time::Duration;

use bnxt_hsi::hwrm::{AsyncEvent, status};
use bnxt_hsi::rcfw::responder_error;

use super::Device;
use crate::port::Phy;
use crate::qp::Cause;
use crate::{Error, Event, Failure, Qpn};

/// The most of firmware's events that one poll looks at.
const EVENT_BUDGET: usize = 64;
/// Between two attempts to learn the state of the link.
const LINK_RETRY_PERIOD: Duration = Duration::from_secs(1);

impl Device {
    /// The next event. Call it often: it is also what notices that the device has died, and
    /// what then helps the card to recover.
    ///
    /// It only waits for firmware when the link or a virtual function's settings have changed, when
    /// lost doorbells have been made good, or when an address handle is due to go.
    pub fn poll_event(&mut self) -> Option<Event> {
        if self.reported.is_some() {
            if self.firmware.failure().is_some() {
                self.heed_unread_events();
                self.firmware.advance_recovery();
            }
            return None;
        }
        self.collect_ahs();
        if self.events.is_empty() {
            self.collect_roce_event();
        }
        if self.events.is_empty() && self.firmware.failure().is_none() {
            self.collect_firmware_events();
            if self.events.is_empty() {
                self.conclude_replay();
            }
            self.firmware.check_health();
            if self.firmware.failure().is_none() {
                self.collect_notifications();
            }
        }
        let event = self
            .events
            .pop_front()
            .or(self.firmware.failure().map(Event::Failed));
        if let Some(Event::Failed(failure)) = event {
            self.reported = Some(failure);
        }
        event
    }

    /// Why a QP has stopped, if the device has failed or an event that waits its turn says so.
    pub(super) fn pending_cause(&mut self, qpn: Qpn) -> Option<Cause> {
        let spec = self.qps.get(&qpn)?.spec;
        let cqs = [spec.send_cq, spec.receive_cq];
        let cause = self
            .firmware
            .roce_events()
            .find_map(|event| Cause::of_event(event, qpn, cqs));
        cause.or(self.failure().map(Cause::Device))
    }

    /// Whoever gives the device up must still know whether firmware resets it, or expects us to.
    pub(super) fn heed_unread_events(&mut self) {
        while let Some(event) = self.ethernet.take_event_silently() {
            self.firmware.on_recovery_event(&event);
        }
    }

    fn collect_roce_event(&mut self) {
        let event = self.firmware.next_roce_event();
        self.events.extend(event);
        if let Some(Event::QpFailed { qpn, fault }) = event
            && let responder_error::SRQ | responder_error::SRQ_LOAD = fault.responder
        {
            self.events.extend(
                self.qps
                    .get(&qpn)
                    .and_then(|qp| qp.srq())
                    .map(Event::SrqFailed),
            );
        }
    }

    fn collect_firmware_events(&mut self) {
        for _ in 0..EVENT_BUDGET {
            let Some(event) = self.ethernet.next_event() else {
                break;
            };
            let data = event.event_data1.get();
            match event.event_id.get() {
                AsyncEvent::LINK_STATUS_CHANGE
                | AsyncEvent::LINK_SPEED_CHANGE
                | AsyncEvent::LINK_SPEED_CFG_CHANGE
                | AsyncEvent::PORT_PHY_CFG_CHANGE => {
                    self.link_query_due = Some(self.firmware.now());
                }
                _ if self.firmware.on_recovery_event(&event) => {
                    // Firmware still answers, and waits for the driver to close in good order.
                    if self.firmware.is_about_to_reset() {
                        return self.events.push_back(Event::Failed(Failure::Resetting));
                    }
                }
                AsyncEvent::PF_DRVR_UNLOAD => self.firmware.fail(Failure::PfUnloaded),
                AsyncEvent::VF_CFG_CHANGE => match self.was_reconfigured() {
                    Ok(false) => {}
                    Ok(true) => return self.events.push_back(Event::Failed(Failure::Reconfigured)),
                    Err(error) => self.firmware.note(error.to_string()),
                },
                AsyncEvent::ERROR_REPORT
                    if data & AsyncEvent::ERROR_TYPE_MASK
                        == AsyncEvent::ERROR_TYPE_DOORBELL_DROP =>
                {
                    self.on_lost_doorbells(data >> AsyncEvent::DOORBELL_DROP_EPOCH_SHIFT);
                }
                id => self.firmware.note(format!(
                    "firmware reports event {id:#x}, with {data:#x} and {:#x}",
                    event.event_data2.get()
                )),
            }
            if self.firmware.failure().is_some() {
                return;
            }
        }
        if self
            .link_query_due
            .is_some_and(|due| due <= self.firmware.now())
        {
            self.refresh_link();
        }
    }

    fn refresh_link(&mut self) {
        self.firmware.begin("reading the state of the link");
        let retry = Some(self.firmware.now() + LINK_RETRY_PERIOD);
        match Phy::link(&mut self.firmware) {
            Ok(link) => {
                self.link_query_due = None;
                if std::mem::replace(&mut self.link, link) != link {
                    self.events.push_back(Event::Link(link));
                }
            }
            // The PF's driver answers this one, and no event tells when it is back.
            Err(Error::Refused {
                status: status::PF_UNAVAILABLE,
                ..
            }) => self.link_query_due = retry,
            Err(error) => {
                // Asking again ends by itself after a few timeouts, but not after refusals.
                self.link_query_due = retry.filter(|_| matches!(error, Error::Timeout { .. }));
                self.firmware.note(error.to_string());
            }
        }
    }
}
