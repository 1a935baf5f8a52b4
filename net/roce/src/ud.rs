//! The unreliable datagram service.

use crate::{Header, Opcode, Psn};

/// The room for the IP header at the start of every receive buffer. An IPv4 header takes its
/// second half.
pub const GRH_SIZE: usize = 40;

/// A request whose Q_Key has this bit sends with the QP's own instead.
const CONTROLLED_QKEY: u32 = 1 << 31;

/// A request to send one datagram.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "named as in verbs")]
pub struct Datagram {
    pub dest_qpn: u32,
    pub qkey: u32,
    pub immediate: Option<u32>,
    pub solicited: bool,
}

/// The transport state of a UD or GSI QP.
#[derive(Clone, Copy, Debug, Default)]
pub struct Endpoint {
    /// Its own number.
    pub qpn: u32,
    /// The key that a datagram must bring.
    pub qkey: u32,
    /// The PSN of the next datagram, which no receiver checks.
    pub psn: Psn,
}

impl Endpoint {
    /// The headers of the next datagram. Call [`Self::sent`] once it is on the wire.
    #[inline]
    pub fn header(&self, datagram: &Datagram) -> Header {
        let opcode = datagram
            .immediate
            .map_or(Opcode::UD_SEND, |_| Opcode::UD_SEND_IMMEDIATE);
        Header {
            solicited: datagram.solicited,
            qkey: if datagram.qkey & CONTROLLED_QKEY != 0 {
                self.qkey
            } else {
                datagram.qkey
            },
            source_qpn: self.qpn,
            immediate: datagram.immediate.unwrap_or(0),
            ..Header::new(opcode, datagram.dest_qpn, self.psn)
        }
    }

    /// Moves on to the next PSN.
    #[inline]
    pub fn sent(&mut self) {
        self.psn = self.psn + 1;
    }

    /// Whether this is a datagram with our key.
    #[inline]
    pub fn accepts(&self, header: &Header) -> bool {
        matches!(header.opcode, Opcode::UD_SEND | Opcode::UD_SEND_IMMEDIATE)
            && header.qkey == self.qkey
    }
}
