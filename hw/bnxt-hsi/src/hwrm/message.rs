//! What all requests and replies have in common.

use crate::layout;
use crate::layout::{U16, U32, U64};

/// The interface version that these layouts describe: major, minor, update.
pub const INTERFACE_VERSION: [u8; 3] = [1, 10, 3];
/// The size of the request window until `VER_GET` has reported it.
pub const DEFAULT_WINDOW_LENGTH: usize = 128;
/// The last byte of a complete reply.
pub const RESPONSE_VALID: u8 = 1;
/// As a function or target id: the sender itself.
pub const SELF_ID: u16 = 0xffff;
/// As a target id: the coprocessor, which Broadcom calls Kong.
pub const COPROCESSOR_ID: u16 = 0xfff9;
/// As a ring id: none.
pub const NO_RING: u16 = 0xffff;

layout! {
    /// The start of every request.
    pub struct RequestHeader: 16 {
        req_type: U16,
        /// The ring that is to get a [`CommandDone`](super::CommandDone), or [`NO_RING`].
        cmpl_ring: U16,
        seq_id: U16,
        target_id: U16,
        resp_addr: U64,
    }

    /// Stands in the window for a request that lies in host memory.
    pub struct ShortRequest: 16 {
        req_type: U16,
        signature: U16,
        target_id: U16,
        size: U16,
        req_addr: U64,
    }

    /// The start of every reply.
    pub struct ResponseHeader: 8 {
        error_code: U16,
        req_type: U16,
        seq_id: U16,
        /// The reply's length; its last byte is [`RESPONSE_VALID`].
        resp_len: U16,
    }

    /// The reply to a command that returns nothing, or nothing that is used here.
    pub struct EmptyResponse: 16 { header: ResponseHeader, _reserved0: [u8; 7], valid: u8 }

    /// The reply to any command that failed.
    pub struct ErrorResponse: 16 {
        header: ResponseHeader,
        opaque_0: U32,
        opaque_1: U16,
        cmd_err: u8,
        valid: u8,
    }
}

impl ShortRequest {
    pub const SIGNATURE: u16 = 0x4321;
}

/// Values of [`ResponseHeader::error_code`].
pub mod status {
    macro_rules! statuses {
        ($($name:ident = $code:literal, $meaning:literal;)*) => {
            $(pub const $name: u16 = $code;)*

            /// What a status means, in a few words.
            pub fn describe(status: u16) -> &'static str {
                match status {
                    $($code => $meaning,)*
                    _ => "unknown error",
                }
            }
        };
    }

    statuses! {
        SUCCESS = 0x0, "success";
        FAIL = 0x1, "general failure";
        INVALID_PARAMS = 0x2, "invalid parameters";
        RESOURCE_ACCESS_DENIED = 0x3, "access denied";
        RESOURCE_ALLOC_ERROR = 0x4, "out of resources";
        INVALID_FLAGS = 0x5, "invalid flags";
        INVALID_ENABLES = 0x6, "invalid enables";
        NO_BUFFER = 0x8, "buffer too small";
        UNSUPPORTED_OPTION = 0x9, "option not supported";
        HOT_RESET_PROGRESS = 0xa, "firmware is resetting";
        HOT_RESET_FAIL = 0xb, "firmware reset failed";
        HWRM_ERROR = 0xf, "internal firmware error";
        BUSY = 0x10, "firmware is busy";
        RESOURCE_LOCKED = 0x11, "resource locked";
        PF_UNAVAILABLE = 0x12, "the physical function's driver is not there to approve it";
        ENTITY_NOT_PRESENT = 0x13, "not present";
        CMD_NOT_SUPPORTED = 0xffff, "command not supported";
    }
}
