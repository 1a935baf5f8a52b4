//! A QP's way into the error state, and the codes that tell the host why.

use bnxt_hsi::cqe::{self, NO_INDEX, Terminal, receive_status, request_status};
use bnxt_hsi::layout::U64;
use bnxt_hsi::rcfw::{
    QpErrorEvent, RoceStats, entry_kind, qp_state, requester_error, responder_error,
};
use bnxt_roce::rc::{Access, Denial, Failure, Fault, Nak};
use zerocopy::transmute;

use super::Shared;
use super::cq::Completion;
use super::keys::AccessError;
use super::qp::{Identity, Qp, Service};
use super::receive_queue::Source;
use crate::host::{DmaFault, Host};
use crate::violation::ViolationKind;

/// Why the oldest send request fails.
#[derive(Debug)]
pub(super) struct SendError {
    status: u8,
    reason: u8,
    /// What is wrong with the request, if no correct driver would have posted it.
    violation: Option<Box<str>>,
}

impl SendError {
    #[cold]
    pub fn new(status: u8, reason: u8) -> Self {
        Self {
            status,
            reason,
            violation: None,
        }
    }

    #[cold]
    pub fn malformed(reason: u8, problem: String) -> Self {
        Self {
            status: request_status::LOCAL_QP_OPERATION,
            reason,
            violation: Some(problem.into()),
        }
    }

    /// A request that is well formed, and that a driver passes on without looking.
    #[cold]
    pub fn misuse(owner: &Identity, reason: u8, problem: String) -> Self {
        if owner.is_exposed {
            Self::new(request_status::LOCAL_QP_OPERATION, reason)
        } else {
            Self::malformed(reason, problem)
        }
    }

    /// A response could not be stored.
    pub fn storing(error: AccessError) -> Self {
        let reason = if error == AccessError::Dma {
            requester_error::RX_PCI
        } else {
            requester_error::RX_MEMORY
        };
        Self::new(request_status::LOCAL_PROTECTION, reason)
    }

    fn counter<'a>(&self, stats: &'a mut RoceStats) -> &'a mut U64 {
        match self.status {
            request_status::BAD_RESPONSE => &mut stats.bad_resp_err,
            request_status::LOCAL_PROTECTION => &mut stats.local_protection_err,
            request_status::MEMORY_OPERATION => &mut stats.mem_mgmt_op_err,
            request_status::REMOTE_INVALID_REQUEST => &mut stats.remote_invalid_req_err,
            request_status::REMOTE_ACCESS => &mut stats.remote_access_err,
            request_status::REMOTE_OPERATION => &mut stats.remote_op_err,
            request_status::RNR_RETRIES_EXCEEDED | request_status::RETRIES_EXCEEDED => {
                &mut stats.max_retry_exceeded
            }
            _ => &mut stats.local_qp_op_err,
        }
    }
}

impl From<AccessError> for SendError {
    fn from(error: AccessError) -> Self {
        let reason = if error == AccessError::Dma {
            requester_error::TX_PCI
        } else {
            requester_error::TX_MEMORY
        };
        Self::new(request_status::LOCAL_PROTECTION, reason)
    }
}

impl From<DmaFault> for SendError {
    fn from(fault: DmaFault) -> Self {
        AccessError::from(fault).into()
    }
}

impl From<Failure> for SendError {
    fn from(failure: Failure) -> Self {
        use {request_status as status, requester_error as reason};
        match failure {
            Failure::RetriesExceeded => Self::new(status::RETRIES_EXCEEDED, reason::RETRY_LIMIT),
            Failure::RnrRetriesExceeded => {
                Self::new(status::RNR_RETRIES_EXCEEDED, reason::RNR_RETRY_LIMIT)
            }
            Failure::Refused(Nak::InvalidRequest) => {
                Self::new(status::REMOTE_INVALID_REQUEST, reason::NAK_INVALID_REQUEST)
            }
            Failure::Refused(Nak::RemoteAccess) => {
                Self::new(status::REMOTE_ACCESS, reason::NAK_REMOTE_ACCESS)
            }
            Failure::Refused(Nak::RemoteOperation) => {
                Self::new(status::REMOTE_OPERATION, reason::NAK_REMOTE_OPERATION)
            }
            Failure::BadResponse => Self::new(status::BAD_RESPONSE, reason::INVALID_READ_RESPONSE),
            Failure::BadResponseLength => {
                Self::new(status::BAD_RESPONSE, reason::READ_RESPONSE_LENGTH)
            }
        }
    }
}

/// The event's reason for a responder's fault, and its counter.
fn describe(fault: Fault, stats: &mut RoceStats) -> (u8, &mut U64) {
    use responder_error::*;
    match fault {
        Fault::MessageTooLong => (EXCEEDS_MAX, &mut stats.res_exceed_max),
        Fault::LengthMismatch => (LENGTH_MISMATCH, &mut stats.res_length_mismatch),
        Fault::BufferTooSmall => (EXCEEDS_WQE, &mut stats.res_exceeds_wqe),
        Fault::OpcodeOrder => (OPCODE, &mut stats.res_opcode_err),
        Fault::Unsupported => (UNSUPPORTED_OPCODE, &mut stats.res_unsup_opcode),
        Fault::Misaligned => (UNALIGNED_ATOMIC, &mut stats.res_unaligned_atomic),
        Fault::TooManyReads => (IRRQ_OVERFLOW, &mut stats.res_irrq_oflow),
        Fault::Denied(Access::Write, Denial::Key) => {
            (RX_INVALID_RKEY, &mut stats.res_rx_invalid_rkey)
        }
        Fault::Denied(Access::Write, Denial::Domain) => (RX_DOMAIN, &mut stats.res_rx_domain_err),
        Fault::Denied(Access::Write, Denial::Permission) => {
            (RX_NO_PERMISSION, &mut stats.res_rx_no_perm)
        }
        Fault::Denied(Access::Write, Denial::Range) => (RX_RANGE, &mut stats.res_rx_range_err),
        Fault::Denied(_, Denial::Key) => (TX_INVALID_RKEY, &mut stats.res_tx_invalid_rkey),
        Fault::Denied(_, Denial::Domain) => (TX_DOMAIN, &mut stats.res_tx_domain_err),
        Fault::Denied(_, Denial::Permission) => (TX_NO_PERMISSION, &mut stats.res_tx_no_perm),
        Fault::Denied(_, Denial::Range) => (TX_RANGE, &mut stats.res_tx_range_err),
        Fault::BadReceive => (WQE_FORMAT, &mut stats.res_wqe_format_err),
        Fault::LocalMemory => (MEMORY, &mut stats.res_mem_error),
        Fault::Completion => (COMPLETION, &mut stats.res_cmp_err),
    }
}

#[derive(Debug)]
pub(super) enum Cause {
    /// `MODIFY_QP` asked for it.
    Command,
    Send(SendError),
    Receive(Fault),
    CqOverrun(u32),
    Injected,
}

impl Qp {
    /// Enters the error state: the failed request completes, a terminal entry closes each CQ, and
    /// firmware reports it. The host flushes the rest by itself.
    #[cold]
    pub fn fail(&mut self, host: &mut Host, shared: &mut Shared, cause: Cause) {
        if std::mem::replace(&mut self.attributes.state, qp_state::ERR) == qp_state::ERR {
            return;
        }
        if let Service::Connected(connection) = &mut self.service {
            connection.requester = None;
            connection.responder.stop();
        }
        self.sq.report(host, shared, &self.identity);
        self.abandon_receive(host, shared, &cause);
        let (requester_reason, responder_reason) = self.blame(host, shared, cause);
        let terminal = self.close_cqs(host, shared);
        let event = QpErrorEvent {
            kind: entry_kind::QP_EVENT,
            xid: self.identity.number.into(),
            event: QpErrorEvent::EVENT,
            sq_cons_idx: terminal.sq_consumer,
            rq_cons_idx: terminal.rq_consumer,
            ..QpErrorEvent::default()
        };
        if (requester_reason, responder_reason) != (requester_error::NONE, responder_error::NONE) {
            shared.statistics.qp_errors += 1;
            host.notify(
                shared.creq,
                transmute!(QpErrorEvent {
                    requester_reason,
                    responder_reason,
                    ..event
                }),
            );
        }
        // With no reason, the event says that the QP will take no more from its SRQ.
        if self.receiver.srq().is_some() {
            host.notify(shared.creq, transmute!(event));
        }
    }

    /// Counts and completes what failed, and returns the requester's and responder's reasons.
    fn blame(&mut self, host: &mut Host, shared: &mut Shared, cause: Cause) -> (u8, u8) {
        let errors = &mut shared.statistics.errors;
        match cause {
            Cause::Command => (requester_error::NONE, responder_error::NONE),
            Cause::Send(error) => {
                *error.counter(errors) += 1;
                if let Some(problem) = error.violation.filter(|_| !self.sq.was_posted_early) {
                    let (number, at) = (self.identity.number, self.sq.ring.consumer);
                    host.violation(
                        ViolationKind::Descriptor,
                        format!("QP {number}: the send request at {at} {problem}"),
                    );
                }
                if self.sq.is_busy() {
                    self.sq
                        .report_failure(host, shared, &self.identity, error.status);
                }
                (error.reason, responder_error::NONE)
            }
            Cause::Receive(fault) => {
                let (reason, counter) = describe(fault, errors);
                *counter += 1;
                (requester_error::NONE, reason)
            }
            Cause::CqOverrun(cq) if cq == self.sq.cq => {
                errors.unrecoverable_err += 1;
                (requester_error::COMPLETION, responder_error::NONE)
            }
            Cause::CqOverrun(_) => self.blame(host, shared, Cause::Receive(Fault::Completion)),
            Cause::Injected => {
                errors.unrecoverable_err += 1;
                (requester_error::RETRANSMIT_LOCAL, responder_error::NONE)
            }
        }
    }

    /// Completes the receive that a message was filling.
    fn abandon_receive(&mut self, host: &mut Host, shared: &mut Shared, cause: &Cause) {
        let status = match cause {
            _ if !self.receiver.is_holding => return,
            Cause::Receive(Fault::BufferTooSmall) => receive_status::LOCAL_LENGTH,
            Cause::Receive(Fault::LocalMemory) => receive_status::LOCAL_PROTECTION,
            Cause::Receive(Fault::Denied(..)) => receive_status::LOCAL_ACCESS,
            Cause::Receive(_) => receive_status::REMOTE_INVALID_REQUEST,
            // The host cannot know which of an SRQ's requests a QP has taken.
            _ if self.receiver.srq().is_some() => receive_status::FLUSHED,
            _ => return,
        };
        let (tag, flags) = self.receiver.release();
        // Both kinds of receive have these fields in the same places.
        let entry = cqe::ReceiveRc {
            qp_handle: self.identity.handle.into(),
            type_toggle: if self.identity.is_rc {
                cqe::kind::RECEIVE_RC
            } else {
                cqe::kind::RECEIVE_UD
            },
            status,
            flags: flags.into(),
            tag: tag.into(),
            ..cqe::ReceiveRc::default()
        };
        self.post_last(host, shared, self.receiver.cq, transmute!(entry));
    }

    /// Writes the terminal entries, and returns one that holds both indices.
    fn close_cqs(&mut self, host: &mut Host, shared: &mut Shared) -> Terminal {
        let rq_consumer = match &self.receiver.source {
            Source::Own(queue) => queue.ring.consumer.index as u16,
            Source::Shared { .. } => NO_INDEX,
        };
        let both = Terminal {
            qp_handle: self.identity.handle.into(),
            sq_consumer: self.sq.finished().into(),
            rq_consumer: rq_consumer.into(),
            type_toggle: cqe::kind::TERMINAL,
            ..Terminal::default()
        };
        if self.sq.cq == self.receiver.cq {
            self.post_last(host, shared, self.sq.cq, transmute!(both));
        } else {
            self.post_last(
                host,
                shared,
                self.sq.cq,
                transmute!(Terminal {
                    rq_consumer: NO_INDEX.into(),
                    ..both
                }),
            );
            self.post_last(
                host,
                shared,
                self.receiver.cq,
                transmute!(Terminal {
                    sq_consumer: NO_INDEX.into(),
                    ..both
                }),
            );
        }
        both
    }

    fn post_last(&self, host: &mut Host, shared: &mut Shared, cq: u32, entry: super::cq::Entry) {
        shared.cqs.post(
            host,
            shared.creq,
            Completion::new(cq, &self.identity, true),
            entry,
        );
    }
}
