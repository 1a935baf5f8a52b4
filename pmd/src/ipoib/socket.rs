//! UDP sockets: a bound port and a bounded queue.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use bnxt_ipoib::ip::udp;

use super::UdpDatagram;
use super::data::{Limit, PortTable};
use crate::{Core, Error, ErrorKind, Result};

/// A UDP port on one core, from [`Core::bind_udp`]. Dropping it frees the port.
///
/// [`Core::poll`] puts the port's datagrams in the socket's queue, reassembled if they came in
/// fragments. All other packets still go to [`Core::recv`], or to smoltcp, except for a UDP
/// fragment that overtakes its datagram's first, which alone has the port, or that comes while 16
/// later datagrams are incomplete.
pub struct UdpSocket {
    port: u16,
    ports: PortTable,
}

impl Core {
    /// Takes the datagrams that this core receives for `port`, at any of this host's addresses and
    /// by broadcast. Port 0 chooses a free one.
    ///
    /// The sender decides which core a datagram arrives on, so bind the port on each.
    pub fn bind_udp(&mut self, port: u16) -> Result<UdpSocket> {
        let link = self.ipoib.as_mut().ok_or_else(no_link)?;
        let ports = link.port_table();
        let port = ports.bind(port)?;
        Ok(UdpSocket { port, ports })
    }
}

impl UdpSocket {
    /// The port that it is bound to.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Also takes the port's datagrams for this multicast group.
    pub fn join(&self, group: IpAddr) -> Result<()> {
        if !group.is_multicast() {
            return Err(Error::invalid(format!(
                "joining {group}: it is not a multicast group; give one such as 239.1.1.1 or ff05::1"
            )));
        }
        self.ports.set_membership(self.port, group, true);
        Ok(())
    }

    /// Undoes [`join`](Self::join). What has been queued can still be read.
    pub fn leave(&self, group: IpAddr) {
        self.ports.set_membership(self.port, group, false);
    }

    /// The oldest datagram in the queue. When that is full, new ones are dropped and counted.
    pub fn recv(&self) -> Option<UdpDatagram> {
        self.ports.pop(self.port)
    }

    /// Sends `payload` from this port to `to` at once, in one packet.
    ///
    /// | Error | Meaning |
    /// |---|---|
    /// | [`Exhausted`](ErrorKind::Exhausted) | There is no room now, or the peer's MTU is still being found out: poll, and try again |
    /// | [`TooBig`](ErrorKind::TooBig) | It is above the MTU of the peer, or of a member of the group. The message has the limit |
    /// | [`Unreachable`](ErrorKind::Unreachable) | No route covers `to`, or its next hop is known not to answer |
    ///
    /// Until a peer is found, it is assumed to take packets of 1,020 bytes, as on 1,500-byte Ethernet,
    /// or as little as a known peer does.
    pub fn send_to(&self, core: &mut Core, to: SocketAddr, payload: &[u8]) -> Result<()> {
        let link = core.ipoib.as_mut().ok_or_else(no_link)?;
        let headers_len = udp::headers_len(to.ip());
        let len = headers_len + payload.len();
        let unreachable = |message| Err(Error::fixed(ErrorKind::Unreachable, message));
        match link.limit_for(to.ip(), len) {
            Limit::Mtu(mtu) if len <= mtu => core.send_udp(self.port, to, payload),
            Limit::Mtu(mtu) => Err(Error::new(
                ErrorKind::TooBig,
                format!(
                    "a UDP payload of {} bytes is above the limit of {} for {to}; split it",
                    payload.len(),
                    mtu.saturating_sub(headers_len)
                ),
            )),
            Limit::Pending => Err(Error::fixed(
                ErrorKind::Exhausted,
                "the peer's MTU is not known yet; poll and try again",
            )),
            Limit::NoAnswer => unreachable(
                "the datagram's next hop does not answer; check that it runs and is a peer",
            ),
            Limit::NoRoute => Err(Error::new(
                ErrorKind::Unreachable,
                format!(
                    "there is no route to {to}; give the IPoIB link an address or a route for it"
                ),
            )),
        }
    }
}

impl Drop for UdpSocket {
    fn drop(&mut self) {
        self.ports.unbind(self.port);
    }
}

impl fmt::Debug for UdpSocket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "UdpSocket({})", self.port)
    }
}

fn no_link() -> Error {
    Error::invalid("UDP needs an IPoIB link; open the NIC with `NicBuilder::ipoib`")
}
