//! What is known of a QP and of its end, for a dump.

use std::fmt;
use std::net::IpAddr;

use super::WcStatus;
use crate::queues::{Cqe, Snapshot, WqeCopy, WqeMode};
use crate::{CqFault, CqId, Event, Failure, QpFault, QpKind, QpState, Qpn, SrqId};

/// Why a QP stopped, as far as that is known without its CQEs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Cause {
    /// Firmware reported an error of the QP.
    #[error("{0}")]
    Qp(QpFault),
    /// One of its CQs failed.
    #[error("CQ {} failed: {}", .0.0, .1)]
    Cq(CqId, CqFault),
    /// Its SRQ failed.
    #[error("SRQ {} failed", .0.0)]
    Srq(SrqId),
    /// The device failed.
    #[error("{0}")]
    Device(Failure),
    /// The driver cannot go on using the device.
    #[error("the device was given up")]
    GivenUp,
    /// Its peer answers no keepalive probe, or no longer has the connection.
    #[error("the keepalive found the peer dead or restarted")]
    PeerLost,
    /// The card stopped it, and gave no reason.
    #[error("the card stopped the QP")]
    Unknown,
}

impl Cause {
    pub(crate) fn of_event(event: &Event, qp: Qpn, cqs: [CqId; 2]) -> Option<Self> {
        match *event {
            Event::QpFailed { qpn, fault } if qpn == qp => Some(Self::Qp(fault)),
            Event::CqFailed { cq, fault } if cqs.contains(&cq) => Some(Self::Cq(cq, fault)),
            _ => None,
        }
    }

    /// The status that stands for it.
    pub fn status(self) -> WcStatus {
        match self {
            Self::Qp(fault) => WcStatus::of_fault(fault),
            Self::Unknown => WcStatus::GeneralErr,
            Self::PeerLost => WcStatus::RetryExcErr,
            _ => WcStatus::FatalErr,
        }
    }
}

/// What a QP is.
#[derive(Clone, Copy, Debug)]
pub struct QpInfo {
    /// Its number.
    pub qpn: Qpn,
    /// What its CQEs call it.
    pub handle: u64,
    /// Its service.
    pub kind: QpKind,
    /// The layout of its WQEs.
    pub wqe_mode: WqeMode,
    /// Where its sends complete.
    pub send_cq: CqId,
    /// Where its receives complete.
    pub receive_cq: CqId,
    /// The handle of its SRQ.
    pub srq: Option<u64>,
    /// The peer's address and QP, once it is connected.
    pub peer: Option<(IpAddr, u32)>,
    /// Its path MTU in bytes.
    pub mtu: u16,
}

impl QpInfo {
    /// Why the QP has stopped, if `event` is about it or about one of its CQs.
    pub fn cause_in(&self, event: &Event) -> Option<Cause> {
        Cause::of_event(event, self.qpn, [self.send_cq, self.receive_cq])
    }
}

/// How a QP ended. It is gathered without allocating.
#[derive(Clone, Debug, Default)]
pub struct Evidence {
    /// Its last state before that.
    pub state: QpState,
    /// Its first error: what a CQE said, or else what `cause` stands for.
    pub status: WcStatus,
    /// The card's code for the CQE's error.
    pub vendor_status: u8,
    /// That failed CQE.
    pub cqe: Option<Cqe>,
    /// The CQE with which the card said that the QP had stopped.
    pub terminal: Option<Cqe>,
    /// The request that the failed CQE blames.
    pub wqe: Option<WqeCopy>,
    /// Why the CQE was refused, if it fitted no request.
    pub refusal: Option<&'static str>,
    /// What the control path knew.
    pub cause: Option<Cause>,
    /// How many requests were flushed.
    pub flushed: u64,
    /// Whether a request of its send queue failed or was flushed.
    pub has_lost_send: bool,
    /// Its send, receive and completion queues as it began to fail or stop.
    pub queues: Option<(Snapshot, Option<Snapshot>, Snapshot)>,
}

/// All that a dump says of a QP. `Display` puts the reason for its end in words.
#[derive(Clone, Debug)]
pub struct QpReport {
    /// What it is.
    pub info: QpInfo,
    /// How it ended.
    pub evidence: Evidence,
}

impl QpReport {
    /// What the driver or firmware found wrong, beyond the status.
    pub fn detail(&self) -> Option<String> {
        match (self.evidence.refusal, self.evidence.cause) {
            (Some(refusal), _) => Some(refusal.into()),
            (None, Some(Cause::Unknown)) if self.evidence.cqe.is_some() => None,
            (None, cause) => cause.as_ref().map(Cause::to_string),
        }
    }
}

impl fmt::Display for QpReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.detail(), self.evidence.vendor_status) {
            (Some(detail), _) => f.write_str(&detail),
            (None, status) => write!(f, "a request ended with vendor status {status}"),
        }
    }
}
