//! Codes that messages carry.

use std::fmt;
use std::time::Duration;

/// The largest payload of one packet on a path. The discriminant is the code on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs)]
pub enum Mtu {
    B256 = 1,
    B512,
    B1024,
    B2048,
    B4096,
}

impl Mtu {
    const ALL: [Self; 5] = [
        Self::B256,
        Self::B512,
        Self::B1024,
        Self::B2048,
        Self::B4096,
    ];

    /// The MTU with this code on the wire.
    pub fn from_code(code: u8) -> Option<Self> {
        Self::ALL.into_iter().find(|mtu| *mtu as u8 == code)
    }

    /// The largest MTU of at most `bytes`.
    pub fn at_most(bytes: usize) -> Option<Self> {
        Self::ALL.into_iter().rfind(|mtu| mtu.bytes() <= bytes)
    }

    /// Its size.
    pub const fn bytes(self) -> usize {
        128 << self as usize
    }
}

/// The time that a five-bit timeout field stands for: 4.096 µs × 2^`exponent`.
pub(crate) fn timeout(exponent: u8) -> Duration {
    Duration::from_nanos(4096 << exponent.min(31))
}

macro_rules! codes {
    ($(#[$doc:meta])* $name:ident($repr:ty) { $($code:ident = $value:literal: $text:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub struct $name(pub $repr);

        impl $name {
            $(#[doc = $text] pub const $code: Self = Self($value);)*
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self.0 {
                    $($value => write!(f, "{} (code {})", $text, $value),)*
                    other => write!(f, "code {other}"),
                }
            }
        }
    };
}

codes! {
    /// Why a REJ was sent.
    RejectReason(u16) {
        NO_QP = 1: "no queue pair is available",
        NO_RESOURCES = 3: "no resources are available",
        TIMEOUT = 4: "it gave up waiting",
        UNSUPPORTED = 5: "the request is not supported",
        INVALID_COMM_ID = 6: "the connection is unknown",
        INVALID_SERVICE_ID = 8: "nothing listens on that service id",
        INVALID_TRANSPORT = 9: "the transport is not supported",
        STALE_CONNECTION = 10: "the queue pair belongs to a stale connection",
        INVALID_GID = 12: "the path names a wrong GID",
        INVALID_MTU = 26: "the path MTU is not supported",
        INSUFFICIENT_RESPONDER_RESOURCES = 27: "too few reads may be outstanding",
        CONSUMER = 28: "the application refused",
    }
}

codes! {
    /// The outcome in a SIDR_REP.
    LookupStatus(u8) {
        SUCCESS = 0: "success",
        UNSUPPORTED = 1: "nothing listens on that service id",
        REJECTED = 2: "the application refused",
        NO_QP = 3: "no queue pair is available",
    }
}
