//! IP packets over RDMA.
//!
//! The control path, [`Agent`], runs `bnxt_ipoib`'s state machines on the control thread, and
//! each core has a [`DataPath`]. They talk through a [`mailbox`]. `docs/ipoib.md` specifies the protocol.

mod agent;
mod data;
mod live;
mod mailbox;
mod settings;
mod sizes;
mod socket;
mod udp;

use std::time::Duration;

pub(crate) use agent::Agent;
use bnxt_diag::DropReason;
use bnxt_ipoib::Routes;
pub(crate) use data::{DataPath, IdleDataPath};
pub use live::{LinkControl, LinkSettings, Route};
pub use settings::{Ipoib, Mode};
pub use socket::UdpSocket;
pub use udp::UdpDatagram;

use crate::{Batch, Core, Packet};

/// How long a core that is dropped gives its last packets to leave.
const DRAIN_LIMIT: Duration = Duration::from_millis(250);
const DRAIN_PAUSE: Duration = Duration::from_millis(1);

/// IP packets, on a NIC that was opened with [`ipoib`](crate::NicBuilder::ipoib).
impl Core {
    /// Sends the IPv4 and IPv6 packets in `batch` without copying them, and returns how many it
    /// took.
    ///
    /// What there is no room for stays in the batch, in order: [`poll`](Self::poll), and try again.
    /// A packet that cannot be sent at all is taken, and counted as a drop with its reason.
    #[inline]
    pub fn send(&mut self, batch: &mut Batch) -> usize {
        let offered = batch.len();
        match &mut self.ipoib {
            Some(link) => link.send(&mut batch.packets),
            None => self
                .probe
                .dropped(DropReason::NoRoute, batch.drain().count() as u64),
        }
        offered - batch.len()
    }

    /// Adds the packets that [`poll`](Self::poll) has received to `batch`, as far as they fit, and
    /// returns how many.
    ///
    /// They are not filtered by destination, so that an application can route.
    #[inline]
    pub fn recv(&mut self, batch: &mut Batch) -> usize {
        self.ipoib
            .as_mut()
            .map_or(0, |link| link.recv(&mut batch.packets))
    }

    /// The largest IP packet that the link carries, or 0 without a link. A peer's may be smaller.
    #[inline]
    pub fn mtu(&self) -> usize {
        self.ipoib.as_ref().map_or(0, |link| link.mtu())
    }

    /// Lets the last packets leave, then closes this core's connections and stops its QPs.
    pub(crate) fn close_ipoib(&mut self) {
        let clock = self.control.backend.clock.clone();
        let deadline = clock.now() + DRAIN_LIMIT;
        while self.ipoib.as_mut().is_some_and(DataPath::is_sending) && clock.now() < deadline {
            match self.poll() {
                Ok(0) => clock.sleep(DRAIN_PAUSE),
                Ok(_) => {}
                Err(_) => break,
            }
        }
        let (Some(link), index) = (self.ipoib.take(), self.index()) else {
            return;
        };
        // A device that has closed stopped the QPs first.
        let _ = self
            .control
            .with_client(|agent: &mut Agent, services| agent.shut_lane(services, index));
        link.close();
    }

    fn send_one(&mut self, packet: Packet) -> Result<(), Packet> {
        match &mut self.ipoib {
            Some(link) => link.send_one(packet),
            None => Err(packet),
        }
    }

    pub(crate) fn recv_one(&mut self) -> Option<Packet> {
        self.ipoib.as_mut()?.recv_one()
    }

    fn routes(&self) -> Option<&Routes> {
        self.ipoib.as_ref().map(|link| link.routes())
    }

    pub(crate) fn count_drop(&self, reason: DropReason) {
        self.probe.dropped(reason, 1);
    }
}
