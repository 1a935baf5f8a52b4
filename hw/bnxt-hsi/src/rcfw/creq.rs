//! Entries of the CREQ: replies to commands, and errors that hardware found.

use crate::layout::{U16, U32};

/// The first byte of a CREQ entry.
pub mod entry_kind {
    /// The bits that hold the kind.
    pub const MASK: u8 = 0x3f;
    /// A reply, or an error of one QP or CQ.
    pub const QP_EVENT: u8 = 0x38;
    /// A [`FuncEvent`](super::FuncEvent).
    pub const FUNC_EVENT: u8 = 0x3a;
}

/// The value of `valid` on the first lap. It flips on each wrap.
pub const VALID: u8 = 0x1;

crate::layout! {
    /// The reply to a command. Every CREQ entry has `kind`, `valid` and `event` where this does.
    pub struct Reply: 16 {
        kind: u8,
        status: u8,
        cookie: U16,
        /// The id of the object, or the size of the answer in the side buffer.
        xid: U32,
        valid: u8,
        /// The command's opcode.
        event: u8,
        detail: [u8; 6],
    }

    /// The reply to [`QueryVersion`](super::QueryVersion).
    pub struct VersionReply: 16 {
        kind: u8,
        status: u8,
        cookie: U16,
        firmware: [u8; 4],
        valid: u8,
        event: u8,
        _reserved: U16,
        interface: [u8; 4],
    }

    /// The reply to [`DestroyCq`](super::DestroyCq).
    pub struct DestroyCqReply: 16 {
        kind: u8,
        status: u8,
        cookie: U16,
        xid: U32,
        valid: u8,
        event: u8,
        arm_level: U16,
        /// How many NQ entries the CQ ever caused.
        total_nq_events: U16,
        _reserved: U16,
    }

    /// A QP failed; or, with no reason on either side, it took its last WQE from an SRQ.
    pub struct QpErrorEvent: 16 {
        kind: u8,
        status: u8,
        requester_state: u8,
        /// One of [`requester_error`].
        requester_reason: u8,
        xid: U32,
        valid: u8,
        event: u8,
        responder_state: u8,
        /// One of [`responder_error`].
        responder_reason: u8,
        sq_cons_idx: U16,
        rq_cons_idx: U16,
    }

    /// A CQ failed.
    pub struct CqErrorEvent: 16 {
        kind: u8,
        status: u8,
        /// One of [`cq_error`].
        reason: u8,
        _pad: u8,
        xid: U32,
        valid: u8,
        event: u8,
        _reserved: [u8; 6],
    }

    /// An error that belongs to no one queue.
    pub struct FuncEvent: 16 {
        kind: u8,
        _pad: [u8; 7],
        valid: u8,
        /// One of [`func_error`].
        event: u8,
        _reserved: [u8; 6],
    }
}

impl QpErrorEvent {
    /// Its value of `event`.
    pub const EVENT: u8 = 0xc0;
}

impl CqErrorEvent {
    /// Its value of `event`.
    pub const EVENT: u8 = 0xc1;
}

/// Declares a module of codes, each with the words that document it and that users are shown.
macro_rules! explained_codes {
    ($($(#[$meta:meta])* mod $module:ident { $($name:ident = $code:literal, $words:literal;)* })*) => {$(
        $(#[$meta])*
        pub mod $module {
            $(#[doc = concat!("Means: ", $words, ".")] pub const $name: u8 = $code;)*

            /// A code in words.
            pub fn describe(code: u8) -> &'static str {
                match code {
                    $($name => $words,)*
                    _ => "an undocumented reason",
                }
            }
        }
    )*};
}

explained_codes! {
    /// Values of [`Reply::status`].
    mod status {
        SUCCESS = 0, "success";
        FAIL = 1, "the command failed";
        RESOURCES = 2, "firmware is out of resources";
        INVALID_COMMAND = 3, "the command is not valid now";
        NOT_IMPLEMENTED = 4, "firmware does not implement the command";
        INVALID_PARAMETER = 5, "a parameter is not valid";
        HARDWARE_ERROR = 6, "a hardware error";
        INTERNAL_ERROR = 7, "an error inside firmware";
    }

    /// Why a QP's sending side failed.
    mod requester_error {
        NONE = 0x00, "no error";
        OPCODE = 0x01, "a send WQE has an unknown opcode";
        RETRY_LIMIT = 0x02, "the peer did not acknowledge within the retry limit";
        RNR_RETRY_LIMIT = 0x03, "the peer had no receive buffer within the RNR retry limit";
        NAK_INVALID_REQUEST = 0x04, "the peer refused an invalid request";
        NAK_REMOTE_ACCESS = 0x05, "the peer refused access to its memory";
        NAK_REMOTE_OPERATION = 0x06, "the peer could not carry out the operation";
        NAK_INVALID_RD_REQUEST = 0x07, "the peer refused a reliable datagram request";
        RX_MEMORY = 0x08, "a response does not fit its local key or range";
        TX_MEMORY = 0x09, "a send does not fit its local key or range";
        READ_RESPONSE_LENGTH = 0x0a, "a read response has the wrong length";
        INVALID_READ_RESPONSE = 0x0b, "a read response is out of sequence";
        ILLEGAL_BIND = 0x0c, "a window could not be bound";
        ILLEGAL_FAST_REGISTER = 0x0d, "memory could not be registered";
        ILLEGAL_INVALIDATE = 0x0e, "a key could not be invalidated";
        COMPLETION = 0x0f, "a send completion could not be written";
        RETRANSMIT_LOCAL = 0x10, "a local error while resending";
        WQE_FORMAT = 0x11, "a send WQE is malformed";
        ORRQ_FORMAT = 0x12, "the queue of outgoing reads is corrupt";
        INVALID_AH = 0x13, "a send names an unknown address handle";
        AH_DOMAIN = 0x14, "a send names another protection domain's address handle";
        CQ_LOAD = 0x15, "the send CQ's context could not be loaded";
        SERVICE_TYPE = 0x16, "the operation does not suit the QP's type";
        INVALID_OPERATION = 0x17, "the operation is not allowed";
        TX_PCI = 0x18, "a PCI error while reading data to send";
        RX_PCI = 0x19, "a PCI error while writing a response";
        PRODUCER_MISMATCH = 0x1a, "the doorbell's index is not at the end of a WQE";
        PSN_RANGE = 0x1b, "a PSN is out of range";
        RETRANSMIT_SETUP = 0x1c, "the PSN or MSN table does not allow a resend";
    }

    /// Why a QP's receiving side failed.
    mod responder_error {
        NONE = 0x00, "no error";
        EXCEEDS_MAX = 0x01, "a message is longer than 2 GiB";
        LENGTH_MISMATCH = 0x02, "a write's payload is not as long as it announced";
        EXCEEDS_WQE = 0x03, "a message is longer than the receive buffer";
        OPCODE = 0x04, "packets came with opcodes in an impossible order";
        SEQUENCE_RETRY_LIMIT = 0x05, "too many packets were out of sequence";
        RX_INVALID_RKEY = 0x06, "a write names an unknown key";
        RX_DOMAIN = 0x07, "a write names another protection domain's key";
        RX_NO_PERMISSION = 0x08, "a write is not permitted";
        RX_RANGE = 0x09, "a write is outside its region";
        TX_INVALID_RKEY = 0x0a, "a read names an unknown key";
        TX_DOMAIN = 0x0b, "a read names another protection domain's key";
        TX_NO_PERMISSION = 0x0c, "a read is not permitted";
        TX_RANGE = 0x0d, "a read is outside its region";
        IRRQ_OVERFLOW = 0x0e, "the peer has too many reads in flight";
        UNSUPPORTED_OPCODE = 0x0f, "a packet has an unsupported opcode";
        UNALIGNED_ATOMIC = 0x10, "an atomic operation is not aligned";
        REMOTE_INVALIDATE = 0x11, "the peer may not invalidate that key";
        MEMORY = 0x12, "a receive does not fit its local key or range";
        SRQ = 0x13, "the shared receive queue failed";
        COMPLETION = 0x14, "a receive completion could not be written";
        INVALID_DUPLICATE_RKEY = 0x15, "a repeated read names a key that is gone";
        WQE_FORMAT = 0x16, "a receive WQE is malformed";
        IRRQ_FORMAT = 0x17, "the queue of incoming reads is corrupt";
        CQ_LOAD = 0x18, "the receive CQ's context could not be loaded";
        SRQ_LOAD = 0x19, "the shared receive queue's context could not be loaded";
        TX_PCI = 0x1b, "a PCI error while reading a response";
        RX_PCI = 0x1c, "a PCI error while writing received data";
        PSN_NOT_FOUND = 0x1d, "a repeated read is no longer remembered";
    }

    /// Why a CQ failed.
    mod cq_error {
        SEND_INVALID = 1, "a send completed on a CQ that does not exist";
        SEND_OVERFLOW = 2, "the CQ was full when a send completed";
        SEND_LOAD = 3, "the CQ's context could not be loaded for a send";
        RECEIVE_INVALID = 4, "a receive completed on a CQ that does not exist";
        RECEIVE_OVERFLOW = 5, "the CQ was full when a receive completed";
        RECEIVE_LOAD = 6, "the CQ's context could not be loaded for a receive";
    }

    /// Values of [`FuncEvent::event`].
    mod func_error {
        TX_WQE = 0x01, "a send WQE could not be read";
        TX_DATA = 0x02, "data to send could not be read";
        RX_WQE = 0x03, "a receive WQE could not be read";
        RX_DATA = 0x04, "received data could not be written";
        CQ = 0x05, "a completion could not be written";
        TQM = 0x06, "the scheduler's memory could not be reached";
        QP_CONTEXT = 0x07, "a QP's context could not be reached";
        SRQ_CONTEXT = 0x08, "an SRQ's context could not be reached";
        CQ_CONTEXT = 0x09, "a CQ's context could not be reached";
        MR_CONTEXT = 0x0a, "an MR's context could not be reached";
        TIMER = 0x0b, "the timers' memory could not be reached";
        RESOURCE_EXHAUSTED = 0x81, "a resource is exhausted";
    }
}
