//! Collecting events from firmware's two channels and its health registers.

use bnxt_hsi::hwrm::AsyncEvent;
use bnxt_hsi::rcfw::responder_error;

use super::Device;
use crate::port::Phy;
use crate::qp::Cause;
use crate::{Event, Failure, Qpn};

/// The most of firmware's events that one poll looks at.
const EVENT_BUDGET: usize = 64;

impl Device {
    /// The next event. Call it often: it is also what notices that the device has died.
    ///
    /// It only waits for firmware when the link has changed, or an address handle is due to go.
    pub fn poll_event(&mut self) -> Option<Event> {
        if self.reported.is_some() {
            return None;
        }
        self.collect_ahs();
        if self.events.is_empty() {
            self.collect_roce_event();
        }
        if self.events.is_empty() && self.firmware.failure().is_none() {
            self.collect_firmware_events();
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
                    self.link_is_stale = true;
                }
                AsyncEvent::RESET_NOTIFY
                    if data & AsyncEvent::RESET_REASON_MASK == AsyncEvent::RESET_REASON_FATAL =>
                {
                    return self.firmware.fail(Failure::Crashed);
                }
                // Firmware still answers, and waits for the driver to close in good order.
                AsyncEvent::RESET_NOTIFY => {
                    self.firmware.expect_reset(event.timestamp_lo);
                    return self.events.push_back(Event::Failed(Failure::Resetting));
                }
                AsyncEvent::ERROR_RECOVERY => self
                    .firmware
                    .enable_watchdog(data & AsyncEvent::RECOVERY_ENABLED != 0),
                AsyncEvent::ERROR_REPORT
                    if data & AsyncEvent::ERROR_TYPE_MASK
                        == AsyncEvent::ERROR_TYPE_DOORBELL_DROP =>
                {
                    self.firmware.note(
                        "the card's doorbell FIFO overflowed, and doorbells were lost".into(),
                    );
                }
                id => self.firmware.note(format!(
                    "firmware reports event {id:#x}, with {data:#x} and {:#x}",
                    event.event_data2.get()
                )),
            }
        }
        if self.link_is_stale {
            self.refresh_link();
        }
    }

    fn refresh_link(&mut self) {
        self.firmware.begin("reading the state of the link");
        match Phy::link(&mut self.firmware) {
            Ok(link) => {
                self.link_is_stale = false;
                if std::mem::replace(&mut self.link, link) != link {
                    self.events.push_back(Event::Link(link));
                }
            }
            Err(error) => {
                // Asking again ends by itself after a few timeouts, but not after refusals.
                self.link_is_stale = matches!(error, crate::Error::Timeout { .. });
                self.firmware.note(error.to_string());
            }
        }
    }
}
