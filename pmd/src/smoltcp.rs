//! A core as a device of `smoltcp` 0.14, which gives applications TCP.
//!
//! That crate's modules are re-exported here, so a program needs no dependency of its own on it.

use bnxt_diag::DropReason;
use smoltcp::phy::{DeviceCapabilities, Medium};
use smoltcp::time::Instant;
pub use smoltcp::{iface, phy, socket, storage, time, wire};

use crate::{Batch, Core, Packet, Result};

/// A core's IPoIB link as a [`smoltcp::phy::Device`] of [`Medium::Ip`].
///
/// Call [`poll`](Self::poll) before each `Interface::poll`. The interface needs the link's
/// addresses; the link itself finds neighbours and follows [`Ipoib::route`](crate::Ipoib::route).
/// `examples/tcp_echo.rs` shows a server and a client.
#[derive(Debug)]
pub struct Device<'core> {
    core: &'core mut Core,
    outgoing: Batch,
    /// A buffer of full size, so that a token from `transmit` is sure of one.
    spare: Option<Packet>,
    /// Where an answer is written that can only be dropped.
    discard: Box<[u8]>,
}

impl<'core> Device<'core> {
    /// Takes over all that `core` receives, except for the ports of its [`UdpSocket`](crate::UdpSocket)s.
    pub fn new(core: &'core mut Core) -> Self {
        let discard = vec![0; core.mtu()].into();
        Self {
            core,
            outgoing: Batch::new(),
            spare: None,
            discard,
        }
    }

    /// Sends what the interface has written, as one batch, and then calls [`Core::poll`].
    pub fn poll(&mut self) -> Result<usize> {
        self.core.send(&mut self.outgoing);
        self.core.poll()
    }

    /// The core, for verbs, [`Core::running`] or [`Core::wait`]. What the interface has written is
    /// sent first, so that it does not lie here through a wait.
    pub fn core(&mut self) -> &mut Core {
        if !self.outgoing.is_empty() {
            self.core.send(&mut self.outgoing);
        }
        self.core
    }

    fn can_transmit(&mut self) -> bool {
        if self.outgoing.is_full() {
            self.core.send(&mut self.outgoing);
        }
        if self.spare.is_none() {
            self.spare = self.core.alloc(self.core.mtu());
        }
        self.spare.is_some() && !self.outgoing.is_full()
    }

    fn token(&mut self) -> TxToken<'_> {
        TxToken {
            core: self.core,
            outgoing: &mut self.outgoing,
            spare: &mut self.spare,
            discard: &mut self.discard,
        }
    }
}

impl Drop for Device<'_> {
    fn drop(&mut self) {
        self.core.send(&mut self.outgoing);
        self.outgoing
            .drain()
            .for_each(|_| self.core.count_drop(DropReason::SendQueueFull));
    }
}

impl phy::Device for Device<'_> {
    type RxToken<'a>
        = RxToken
    where
        Self: 'a;
    type TxToken<'a>
        = TxToken<'a>
    where
        Self: 'a;

    fn receive(&mut self, _: Instant) -> Option<(RxToken, TxToken<'_>)> {
        // Reading goes on when nothing can be sent: two ends that each waited for the other to
        // read would never move again. TCP makes up for an answer that is lost.
        self.can_transmit();
        let packet = self.core.recv_one()?;
        Some((RxToken(packet), self.token()))
    }

    fn transmit(&mut self, _: Instant) -> Option<TxToken<'_>> {
        self.can_transmit().then(|| self.token())
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ip;
        capabilities.max_transmission_unit = self.core.mtu();
        capabilities
    }
}

/// A received packet.
#[derive(Debug)]
pub struct RxToken(Packet);

impl phy::RxToken for RxToken {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(&self.0)
    }
}

/// The right to send one packet.
#[derive(Debug)]
pub struct TxToken<'a> {
    core: &'a mut Core,
    outgoing: &'a mut Batch,
    spare: &'a mut Option<Packet>,
    discard: &'a mut [u8],
}

impl phy::TxToken for TxToken<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, write: F) -> R {
        if !self.outgoing.is_full()
            && let Some(mut packet) = self.core.alloc(len).or_else(|| self.spare.take())
            && packet.resize(len).is_ok()
        {
            let result = write(&mut packet);
            self.outgoing.packets.push(packet);
            return result;
        }
        self.core.count_drop(DropReason::SendQueueFull);
        write(&mut self.discard[..len])
    }
}
