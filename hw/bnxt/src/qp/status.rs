//! How a work request ends. The card's status codes differ by queue; these are those of verbs.

use bnxt_hsi::cqe::{STATUS_OK, receive_status, request_status};
use bnxt_hsi::rcfw::responder_error;

use crate::queues::Opcode;
use crate::{CqId, QpFault, Qpn};

/// The values of `enum ibv_wc_status` that this card can cause.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u8)]
#[allow(missing_docs, reason = "named as in verbs")]
pub enum WcStatus {
    #[default]
    Success = 0,
    LocLenErr = 1,
    LocQpOpErr = 2,
    LocProtErr = 4,
    WrFlushErr = 5,
    MwBindErr = 6,
    BadRespErr = 7,
    LocAccessErr = 8,
    RemInvReqErr = 9,
    RemAccessErr = 10,
    RemOpErr = 11,
    RetryExcErr = 12,
    RnrRetryExcErr = 13,
    FatalErr = 19,
    GeneralErr = 21,
}

impl WcStatus {
    /// Whether it is neither a success nor a flush.
    pub fn is_error(self) -> bool {
        !matches!(self, Self::Success | Self::WrFlushErr)
    }

    pub(super) fn of_send(vendor_status: u8) -> Self {
        use request_status::*;
        match vendor_status {
            STATUS_OK => Self::Success,
            BAD_RESPONSE => Self::BadRespErr,
            LOCAL_LENGTH => Self::LocLenErr,
            LOCAL_QP_OPERATION => Self::LocQpOpErr,
            LOCAL_PROTECTION => Self::LocProtErr,
            MEMORY_OPERATION => Self::MwBindErr,
            REMOTE_INVALID_REQUEST => Self::RemInvReqErr,
            REMOTE_ACCESS => Self::RemAccessErr,
            REMOTE_OPERATION => Self::RemOpErr,
            RNR_RETRIES_EXCEEDED => Self::RnrRetryExcErr,
            RETRIES_EXCEEDED => Self::RetryExcErr,
            FLUSHED => Self::WrFlushErr,
            _ => Self::GeneralErr,
        }
    }

    pub(super) fn of_receive(vendor_status: u8) -> Self {
        use receive_status::*;
        match vendor_status {
            STATUS_OK => Self::Success,
            LOCAL_ACCESS => Self::LocAccessErr,
            LOCAL_LENGTH => Self::LocLenErr,
            LOCAL_PROTECTION => Self::LocProtErr,
            LOCAL_QP_OPERATION => Self::LocQpOpErr,
            MEMORY_OPERATION => Self::MwBindErr,
            REMOTE_INVALID_REQUEST => Self::RemInvReqErr,
            FLUSHED | HARDWARE_FLUSHED => Self::WrFlushErr,
            _ => Self::GeneralErr,
        }
    }

    /// For a fault that no CQE reports: as a rule, one in a peer's one-sided request.
    pub(super) fn of_fault(fault: QpFault) -> Self {
        use responder_error::*;
        match fault.responder {
            RX_INVALID_RKEY..=TX_RANGE | INVALID_DUPLICATE_RKEY => Self::LocAccessErr,
            EXCEEDS_MAX | LENGTH_MISMATCH | EXCEEDS_WQE => Self::LocLenErr,
            _ => Self::GeneralErr,
        }
    }
}

/// A signalled request of a send queue that has succeeded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SendCompletion {
    /// Its QP's number.
    pub qpn: Qpn,
    /// What it did.
    pub opcode: Opcode,
    /// The bytes that it moved.
    pub length: u32,
}

/// A work request that was not done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Failed {
    /// Its id.
    pub id: u64,
    /// What it was to do.
    pub opcode: Opcode,
    /// Why it did not.
    pub status: WcStatus,
    /// The card's own code for that.
    pub vendor_status: u8,
    /// Its QP's number, or 0 if there is no such QP any more.
    pub qpn: Qpn,
    /// The CQ that reports it.
    pub cq: CqId,
    /// How many CQEs that had consumed by then.
    pub consumed: u64,
}
