//! The card's status codes, which differ by queue, in the terms of verbs.

use bnxt_diag::CompletionStatus as Status;
use bnxt_driver::QpFault;
use bnxt_hsi::cqe::{STATUS_OK, receive_status, request_status};
use bnxt_hsi::rcfw::responder_error;

/// The status of a send, read, write or atomic.
pub fn of_send(vendor_status: u8) -> Status {
    use request_status::*;
    match vendor_status {
        STATUS_OK => Status::Success,
        BAD_RESPONSE => Status::BadRespErr,
        LOCAL_LENGTH => Status::LocLenErr,
        LOCAL_QP_OPERATION => Status::LocQpOpErr,
        LOCAL_PROTECTION => Status::LocProtErr,
        MEMORY_OPERATION => Status::MwBindErr,
        REMOTE_INVALID_REQUEST => Status::RemInvReqErr,
        REMOTE_ACCESS => Status::RemAccessErr,
        REMOTE_OPERATION => Status::RemOpErr,
        RNR_RETRIES_EXCEEDED => Status::RnrRetryExcErr,
        RETRIES_EXCEEDED => Status::RetryExcErr,
        FLUSHED => Status::WrFlushErr,
        _ => Status::GeneralErr,
    }
}

/// The status of a receive.
pub fn of_receive(vendor_status: u8) -> Status {
    use receive_status::*;
    match vendor_status {
        STATUS_OK => Status::Success,
        LOCAL_ACCESS => Status::LocAccessErr,
        LOCAL_LENGTH => Status::LocLenErr,
        LOCAL_PROTECTION => Status::LocProtErr,
        LOCAL_QP_OPERATION => Status::LocQpOpErr,
        MEMORY_OPERATION => Status::MwBindErr,
        REMOTE_INVALID_REQUEST => Status::RemInvReqErr,
        FLUSHED | HARDWARE_FLUSHED => Status::WrFlushErr,
        _ => Status::GeneralErr,
    }
}

/// For a fault that no CQE reports: as a rule, one in a peer's one-sided request.
pub fn of_fault(fault: QpFault) -> Status {
    use responder_error::*;
    match fault.responder {
        RX_INVALID_RKEY..=TX_RANGE | INVALID_DUPLICATE_RKEY => Status::LocAccessErr,
        EXCEEDS_MAX | LENGTH_MISMATCH | EXCEEDS_WQE => Status::LocLenErr,
        _ => Status::GeneralErr,
    }
}
