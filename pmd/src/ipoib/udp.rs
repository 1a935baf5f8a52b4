//! UDP on the IPoIB link.

use std::fmt;
use std::net::SocketAddr;

use bnxt_diag::DropReason;
use bnxt_ipoib::Destination;
use bnxt_ipoib::ip::{Envelope, Protocol, reassembly, udp};

use crate::{Core, Error, ErrorKind, Packet, Result};

/// A received UDP datagram, still in the buffer where it arrived or was reassembled.
pub struct UdpDatagram {
    buffer: Buffer,
    headers: udp::Datagram,
}

enum Buffer {
    Packet(Packet),
    Reassembled(reassembly::Buffer),
}

impl fmt::Debug for UdpDatagram {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (len, from, to) = (self.payload().len(), self.source(), self.destination());
        write!(f, "UdpDatagram({len} bytes from {from} to {to})")
    }
}

impl UdpDatagram {
    /// Reads a packet from [`Core::recv`], or hands it back if it is not a whole datagram with
    /// the right checksums.
    pub fn parse(packet: Packet) -> Result<Self, Packet> {
        match udp::Datagram::parse(&packet) {
            Some(headers) => Ok(Self {
                buffer: Buffer::Packet(packet),
                headers,
            }),
            None => Err(packet),
        }
    }

    pub(super) fn reassembled(headers: udp::Datagram, buffer: reassembly::Buffer) -> Self {
        let buffer = Buffer::Reassembled(buffer);
        Self { buffer, headers }
    }

    /// Who sent it.
    pub fn source(&self) -> SocketAddr {
        self.headers.source
    }

    /// The address and port that it was sent to.
    pub fn destination(&self) -> SocketAddr {
        self.headers.destination
    }

    /// What it holds.
    pub fn payload(&self) -> &[u8] {
        let bytes: &[u8] = match &self.buffer {
            Buffer::Packet(packet) => packet,
            Buffer::Reassembled(bytes) => bytes,
        };
        &bytes[self.headers.payload.clone()]
    }
}

/// UDP without a [socket](Self::bind_udp): a core receives on every unbound port, and may send
/// from any.
///
/// Datagrams are not fragmented or reassembled, so one must fit in [`mtu`](Self::mtu).
impl Core {
    /// Sends `payload` from `port` to `to` at once.
    ///
    /// Fails with [`ErrorKind::Exhausted`] if there is no room for it now: poll, and try again.
    pub fn send_udp(&mut self, port: u16, to: SocketAddr, payload: &[u8]) -> Result<()> {
        let packet = self.alloc_udp(port, to, payload)?;
        self.send_one(packet).map_err(|_| {
            Error::new(
                ErrorKind::Exhausted,
                "the link has no room for the datagram; poll and try again",
            )
        })
    }

    /// Makes the packet that [`send_udp`](Self::send_udp) would send, to go in a batch.
    pub fn alloc_udp(&mut self, port: u16, to: SocketAddr, payload: &[u8]) -> Result<Packet> {
        let source = self
            .routes()
            .and_then(|routes| routes.source_for(to.ip()))
            .ok_or_else(|| {
                Error::invalid(format!(
                    "cannot send to {to}: give the IPoIB link an address of that family"
                ))
            })?;
        let headers_len = udp::headers_len(source);
        let longest = self.mtu().saturating_sub(headers_len);
        if payload.len() > longest {
            return Err(Error::invalid(format!(
                "a UDP payload of {} bytes is above this link's limit of {longest}; split it",
                payload.len()
            )));
        }
        let mut packet = self.alloc(headers_len + payload.len()).ok_or_else(|| {
            Error::new(
                ErrorKind::Exhausted,
                "no buffer is free for the datagram; poll and try again",
            )
        })?;
        packet.resize(headers_len)?;
        packet.extend_from_slice(payload)?;
        udp::seal(&mut packet, SocketAddr::new(source, port), to);
        Ok(packet)
    }

    /// The next datagram that [`poll`](Self::poll) has received for this host or for a group.
    ///
    /// Other packets are dropped and counted. To see those too, use [`recv`](Self::recv) and
    /// [`UdpDatagram::parse`].
    pub fn recv_udp(&mut self) -> Option<UdpDatagram> {
        loop {
            let reason = match UdpDatagram::parse(self.recv_one()?) {
                Ok(datagram) => match self.routes()?.lookup(datagram.destination().ip()) {
                    Destination::Local | Destination::Group(_) => return Some(datagram),
                    _ => DropReason::NotForUs,
                },
                Err(packet) => match Envelope::open(&packet) {
                    Some((ip, _)) if ip.protocol == Protocol::Udp => DropReason::BadChecksum,
                    _ => DropReason::NotForUs,
                },
            };
            self.count_drop(reason);
        }
    }
}
