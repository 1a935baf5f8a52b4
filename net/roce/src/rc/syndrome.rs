//! What an acknowledgement says.

use std::time::Duration;

const KIND_MASK: u8 = 0x60;
const VALUE_MASK: u8 = 0x1f;
const ACK: u8 = 0x00;
const NOT_READY: u8 = 0x20;
const NAK: u8 = 0x60;
/// The credit count of a responder that does not count credits.
const NO_CREDITS: u8 = 0x1f;

/// A refusal that ends the connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Nak {
    /// The request broke the protocol, or did not fit the receive buffer.
    InvalidRequest = 1,
    /// Its key does not allow it.
    RemoteAccess = 2,
    /// The responder failed by itself.
    RemoteOperation = 3,
}

/// The first byte of the acknowledge header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syndrome {
    /// Everything up to and including this PSN arrived.
    Ack,
    /// This PSN found no receive buffer; the value is the code of the time to wait.
    NotReady(u8),
    /// This PSN is missing.
    Sequence,
    /// This PSN was refused.
    Fatal(Nak),
}

impl Syndrome {
    /// `None` for a reserved value.
    #[inline]
    pub fn decode(byte: u8) -> Option<Self> {
        match (byte & KIND_MASK, byte & VALUE_MASK) {
            (ACK, _) => Some(Self::Ack),
            (NOT_READY, timer) => Some(Self::NotReady(timer)),
            (NAK, 0) => Some(Self::Sequence),
            (NAK, code) => [Nak::InvalidRequest, Nak::RemoteAccess, Nak::RemoteOperation]
                .into_iter()
                .find(|nak| *nak as u8 == code)
                .map(Self::Fatal),
            _ => None,
        }
    }

    /// The byte.
    #[inline]
    pub fn encode(self) -> u8 {
        match self {
            Self::Ack => ACK | NO_CREDITS,
            Self::NotReady(timer) => NOT_READY | timer & VALUE_MASK,
            Self::Sequence => NAK,
            Self::Fatal(nak) => NAK | nak as u8,
        }
    }
}

/// The wait that an RNR timer code stands for: 10, 20, 30, 40, 60, 80, 120 µs and so on, doubling
/// every two codes, with 0 as the longest.
pub(super) fn rnr_delay(code: u8) -> Duration {
    let code = if code == 0 { 32 } else { u32::from(code) };
    Duration::from_micros(match code {
        1 => 10,
        _ if code.is_multiple_of(2) => 10 << (code / 2),
        _ => 15 << (code / 2),
    })
}

#[test]
fn rnr_delays_are_those_of_the_specification() {
    let micros = [1, 2, 3, 12, 13, 31, 0].map(|code| rnr_delay(code).as_micros());
    assert_eq!(micros, [10, 20, 30, 640, 960, 491_520, 655_360]);
}
