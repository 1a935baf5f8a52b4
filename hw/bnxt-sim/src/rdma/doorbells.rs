//! The doorbells of QPs, SRQs and CQs.

use bnxt_hsi::doorbell::{Doorbell, Kind};
use bnxt_hsi::rcfw::qp_state;

use super::Engine;
use super::cq::Arming;
use super::position::Position;
use super::receive_queue::Source;
use crate::host::Host;
use crate::violation::ViolationKind;

/// The page that the kernel keeps for itself.
const PRIVILEGED_PAGE: u32 = 0;
const UNKNOWN: &str = "there is no such queue";

impl Engine {
    /// Takes a doorbell that was rung on doorbell page `page`.
    #[inline]
    pub fn doorbell(&mut self, host: &mut Host, page: u32, doorbell: Doorbell) {
        let outcome = match doorbell.kind() {
            Kind::Sq | Kind::Rq => self.ring_qp(page, doorbell),
            Kind::Srq | Kind::SrqArm | Kind::SrqArmEnable => self.ring_srq(host, page, doorbell),
            Kind::Cq
            | Kind::CqArmSolicited
            | Kind::CqArmAll
            | Kind::CqArmEnable
            | Kind::CqCutoffAck => self.ring_cq(host, page, doorbell),
            _ => Err("the card takes no pushed requests".into()),
        };
        if let Err(problem) = outcome {
            let (kind, xid) = (doorbell.kind(), doorbell.xid());
            host.violation(
                ViolationKind::Doorbell,
                format!("RoCE doorbell {kind:?} for {xid}: {problem}"),
            );
        }
    }

    #[inline]
    fn ring_qp(&mut self, page: u32, doorbell: Doorbell) -> Result<(), String> {
        let qp = self.qps.get_mut(doorbell.xid()).ok_or(UNKNOWN)?;
        expect_page(page, qp.identity.dpi)?;
        let (state, is_send) = (qp.state(), doorbell.kind() == Kind::Sq);
        let ring = match &mut qp.receiver.source {
            _ if is_send => &mut qp.sq.ring,
            Source::Own(queue) => &mut queue.ring,
            Source::Shared { .. } => return Err("the QP receives from an SRQ".into()),
        };
        match state {
            qp_state::RTS | qp_state::SQD => ring.produce(Position::of(doorbell))?,
            qp_state::INIT | qp_state::RTR if !is_send => ring.produce(Position::of(doorbell))?,
            // The host flushes these by itself. Only their epoch matters, after a reset.
            qp_state::ERR => ring.producer.epoch = doorbell.epoch(),
            // Linux's library does not look at the state. The request waits.
            _ if qp.identity.is_exposed => {
                ring.produce(Position::of(doorbell))?;
                qp.sq.was_posted_early |= is_send;
            }
            _ => return Err(format!("the QP is in state {state}")),
        }
        if is_send {
            self.schedule.wake(qp);
        }
        Ok(())
    }

    fn ring_srq(&mut self, host: &mut Host, page: u32, doorbell: Doorbell) -> Result<(), String> {
        let srq = self.shared.srqs.get_mut(doorbell.xid()).ok_or(UNKNOWN)?;
        match doorbell.kind() {
            Kind::Srq => {
                expect_page(page, srq.dpi)?;
                return srq.queue.ring.produce(Position::of(doorbell));
            }
            Kind::SrqArm => {
                expect_page(page, PRIVILEGED_PAGE).or_else(|_| expect_page(page, srq.dpi))?;
                if srq.notifier.may_arm(host.chip, doorbell.toggle())? {
                    srq.limit = doorbell.index();
                }
            }
            _ => {
                expect_page(page, PRIVILEGED_PAGE)?;
                srq.notifier.enable(host.chip, doorbell.toggle());
            }
        }
        srq.notify_if_low(host);
        Ok(())
    }

    #[inline]
    fn ring_cq(&mut self, host: &mut Host, page: u32, doorbell: Doorbell) -> Result<(), String> {
        let (cqs, kind) = (&mut self.shared.cqs.table, doorbell.kind());
        // Linux answers each notification in this way, even one that outlives its CQ.
        let may_be_late = kind == Kind::CqArmEnable && cqs.was_issued(doorbell.xid());
        let Some(cq) = cqs.get_mut(doorbell.xid()) else {
            return if may_be_late {
                Ok(())
            } else {
                Err(UNKNOWN.into())
            };
        };
        if kind == Kind::CqArmEnable {
            expect_page(page, PRIVILEGED_PAGE)?;
            cq.notifier.enable(host.chip, doorbell.toggle());
        } else if kind == Kind::CqCutoffAck {
            expect_page(page, cq.dpi)?;
            cq.acknowledge_cut_off(Position::of(doorbell))?;
        } else {
            expect_page(page, cq.dpi)?;
            cq.consume(Position::of(doorbell))?;
            if kind != Kind::Cq && cq.notifier.may_arm(host.chip, doorbell.toggle())? {
                let is_all = kind == Kind::CqArmAll || cq.arming == Arming::All;
                cq.arming = if is_all {
                    Arming::All
                } else {
                    Arming::Solicited
                };
            }
        }
        cq.notify_if_due(host);
        Ok(())
    }
}

#[inline]
fn expect_page(page: u32, expected: u32) -> Result<(), String> {
    if page == expected {
        Ok(())
    } else {
        Err(format!("it was rung on page {page}, not {expected}"))
    }
}
