//! The vocabulary of work completions.

use serde::{Deserialize, Serialize};

/// Which queue a completion, or which way a packet, belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Direction {
    /// Toward the wire.
    Send,
    /// From the wire.
    Receive,
}

impl Direction {
    /// Both, in the order of their indices.
    pub const ALL: [Self; 2] = [Self::Send, Self::Receive];

    /// The name that scripts see.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Send => "send",
            Self::Receive => "receive",
        }
    }
}

/// The three paths that a completion can take.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Class {
    /// The work was done.
    Success,
    /// The work was handed back undone because its QP had stopped. This is not an error.
    Flush,
    /// The work failed.
    Error,
}

impl Class {
    /// All three, in the order of their indices.
    pub const ALL: [Self; 3] = [Self::Success, Self::Flush, Self::Error];

    /// The name that scripts see.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Success => "success",
            Self::Flush => "flush",
            Self::Error => "error",
        }
    }
}

/// How many pairs of a direction and a class there are.
pub(crate) const KINDS: usize = Direction::ALL.len() * Class::ALL.len();

/// A dense index below [`KINDS`].
#[inline]
pub(crate) const fn kind_index(direction: Direction, class: Class) -> usize {
    direction as usize * Class::ALL.len() + class as usize
}

/// Every pair, in the order of [`kind_index`].
pub(crate) fn kinds() -> impl Iterator<Item = (Direction, Class)> {
    Direction::ALL
        .into_iter()
        .flat_map(|direction| Class::ALL.map(|class| (direction, class)))
}

macro_rules! statuses {
    ($($variant:ident = $code:literal $name:literal $cause:literal $remedy:literal,)*) => {
        /// A completion's status, with the codes and names of `enum ibv_wc_status`.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
        #[repr(u8)]
        pub enum CompletionStatus {
            /// The work was done.
            #[default]
            #[serde(rename = "success")]
            Success = 0,
            $(#[doc = $cause] #[serde(rename = $name)] $variant = $code,)*
            /// An error that only a newer program can name. It comes from reading JSON alone, and
            /// its number is no verbs code.
            #[serde(rename = "unknown", other)]
            Unknown,
        }

        impl CompletionStatus {
            /// The status with this verbs code; an unknown code is a general error.
            pub const fn from_code(code: u8) -> Self {
                match code {
                    0 => Self::Success,
                    $($code => Self::$variant,)*
                    _ => Self::GeneralErr,
                }
            }

            /// The verbs name in lower case, such as `retry_exc_err`.
            pub const fn name(self) -> &'static str {
                match self {
                    Self::Success => "success",
                    $(Self::$variant => $name,)*
                    Self::Unknown => "unknown",
                }
            }

            /// What happened, in words.
            pub const fn cause(self) -> &'static str {
                match self {
                    Self::Success => "The QP was closed without an error.",
                    $(Self::$variant => $cause,)*
                    Self::Unknown => "A newer program gave a status that this one does not know.",
                }
            }

            /// What most often mends it.
            pub const fn remedy(self) -> &'static str {
                match self {
                    Self::Success => "None is needed.",
                    $(Self::$variant => $remedy,)*
                    Self::Unknown => "Use a pmd-ctl that is as new as that program.",
                }
            }
        }
    };
}

statuses! {
    LocLenErr = 1 "loc_len_err"
        "A message was longer than the receive buffer, or than the QP can send."
        "Post larger receive buffers or send smaller messages; compare both ends' MTU.",
    LocQpOpErr = 2 "loc_qp_op_err"
        "The card refused a work request as inconsistent with its QP."
        "Compare the WQE with the QP's type and limits. If it looks valid, report it with this dump.",
    LocProtErr = 4 "loc_prot_err"
        "A work request named local memory that its key does not cover."
        "Keep a memory region registered until its work has completed, and check offset and length.",
    WrFlushErr = 5 "wr_flush_err"
        "The QP was stopped while work was still queued."
        "None if the connection was closed on purpose. Otherwise look at the peer's dump.",
    MwBindErr = 6 "mw_bind_err"
        "A memory management operation failed."
        "Check the keys and access rights of the memory region.",
    BadRespErr = 7 "bad_resp_err"
        "The peer answered with a packet that does not fit the request."
        "Capture the wire, and look for a second host that uses the peer's address.",
    LocAccessErr = 8 "loc_access_err"
        "The peer tried to use local memory without the right to."
        "Check the access rights of the memory region, and the key and range that the peer was given.",
    RemInvReqErr = 9 "rem_inv_req_err"
        "The peer rejected the request: too long for its buffer, or an operation that it does not allow."
        "Compare the message size with the peer's receive buffers; its dump has the other half.",
    RemAccessErr = 10 "rem_access_err"
        "The peer refused access to its memory."
        "Check the remote key, the range and the rights that the peer registered, and that the region still exists.",
    RemOpErr = 11 "rem_op_err"
        "The peer could not carry out the request."
        "Look at the dump or the log of the peer, where the fault lies.",
    RetryExcErr = 12 "retry_exc_err"
        "The peer stopped acknowledging, and every retry went unanswered."
        "Check that the peer is running, and that its link is up. If so, look for a switch that drops large frames, or for heavy loss.",
    RnrRetryExcErr = 13 "rnr_retry_exc_err"
        "The peer had no receive buffer, through every retry."
        "Make the peer poll and post receives sooner, or give it more buffers.",
    FatalErr = 19 "fatal_err"
        "The device, or one of the QP's queues, failed."
        "Look in the log for a firmware error or a CQ overrun. If it recurs, stop the program and run `pmd-ctl doctor --probe`.",
    RespTimeoutErr = 20 "resp_timeout_err"
        "The peer's response did not arrive in time."
        "Check that the peer is running, and that its link is up.",
    GeneralErr = 21 "general_err"
        "The card reported an error that verbs has no name for."
        "Report it with this dump: the vendor status tells which error it was.",
}

impl CompletionStatus {
    /// The path that a completion with this status takes.
    #[inline]
    pub const fn class(self) -> Class {
        match self {
            Self::Success => Class::Success,
            Self::WrFlushErr => Class::Flush,
            _ => Class::Error,
        }
    }
}
