//! What the control path and a core tell each other. Neither ever waits for the other.

use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;
use std::time::Instant;

use bnxt_fabric::Path;
use bnxt_ipoib::Gid;
use bnxt_ipoib::link::{PeerView, Resolution};
use crossbeam_queue::ArrayQueue;

use super::live::Tables;
use crate::poller::QueueHandle;

/// The length of each queue, and so the most that one poll or one turn takes from it.
pub(super) const DEPTH: usize = 256;

/// From the control path to a core. `None` removes an entry.
#[derive(Debug)]
pub(super) enum Notice {
    Peer(Gid, Option<Peer>),
    Neighbour(IpAddr, Option<Resolution>),
    GroupReady,
    /// [`Mailbox::tables`] may hold new ones.
    Tables,
    /// The time of a [`Request::Alarm`] has come.
    Alarm,
    /// The UD QP has failed, and this one replaces it.
    DatagramQp(QueueHandle),
    Keepalive(QueueHandle),
    /// The echo id whose replies are to be reported instead of delivered.
    WatchEchoes(Option<u16>),
    Ping(Ping),
}

/// All that a core needs to send to a peer.
#[derive(Debug)]
pub(super) struct Peer {
    pub view: PeerView,
    pub path: Path,
    /// The QP of the view's connection, if it has one.
    pub connection: Option<QueueHandle>,
}

/// An echo request for a core to send.
#[derive(Clone, Copy, Debug)]
pub(super) struct Ping {
    pub from: IpAddr,
    pub to: IpAddr,
    pub id: u16,
    pub sequence: u16,
    pub size: usize,
}

/// From a core to the control path.
#[derive(Clone, Copy, Debug)]
pub(super) enum Request {
    Resolve(IpAddr),
    Connect(Gid),
    Claim(Ipv6Addr),
    /// Asks for a notice at this time, so that the core need not read the clock as it polls.
    Alarm(Instant),
    PingSent {
        sequence: u16,
        at: Instant,
    },
    PingAnswered {
        sequence: u16,
        at: Instant,
    },
}

#[derive(Debug)]
pub(super) struct Mailbox {
    pub notices: ArrayQueue<Notice>,
    pub requests: ArrayQueue<Request>,
    /// Only the latest, so that a core which has stopped polling keeps few alive.
    pub tables: ArrayQueue<Arc<Tables>>,
}

impl Mailbox {
    pub fn new() -> Self {
        Self {
            notices: ArrayQueue::new(DEPTH),
            requests: ArrayQueue::new(DEPTH),
            tables: ArrayQueue::new(1),
        }
    }
}
