//! Connecting by address and port, as Linux's rdma_cm does.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bnxt_ibcm::{ConnectionId, ListenerId};

use super::QueuePair;
use super::agent::{Agent, Notice, Sharing};
use crate::{Core, Error, ErrorKind, Result};

/// How long the calls that wait sleep between polls.
const NAP: Duration = Duration::from_micros(200);

/// Names a port on which cores listen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Listener(pub(super) ListenerId);

/// A peer's request for a connection, to [`accept`](Core::accept) or [`reject`](Core::reject).
///
/// Dropping it rejects it. So does a minute without an answer.
#[derive(Debug)]
pub struct Incoming {
    pub(super) id: ConnectionId,
    pub(super) listener: Listener,
    pub(super) peer: SocketAddr,
    /// The control path holds a weak reference, by which it sees the drop.
    pub(super) data: Arc<[u8]>,
}

impl Incoming {
    /// Where it arrived.
    pub fn listener(&self) -> Listener {
        self.listener
    }

    /// Its sender. RoCE authenticates nothing, so any host on the fabric can claim any address.
    pub fn peer(&self) -> SocketAddr {
        self.peer
    }

    /// What the peer gave to `connect`, padded with zeros to 56 bytes.
    pub fn data(&self) -> &[u8] {
        &self.data
    }
}

impl Core {
    /// Takes connections to `port` in rdma_cm's TCP port space, from any host. Each comes to this
    /// core as [`Completion::Incoming`](super::Completion::Incoming).
    pub fn listen(&mut self, port: u16) -> Result<Listener> {
        self.listen_on(port, Sharing::Exclusive)
    }

    /// As [`listen`](Self::listen), on a port that other cores of this NIC may share by the same
    /// call. Each request goes to the one of them that has the fewest connections, not counting
    /// those made by hand.
    #[doc(alias = "SO_REUSEPORT")]
    pub fn listen_shared(&mut self, port: u16) -> Result<Listener> {
        self.listen_on(port, Sharing::Shared)
    }

    fn listen_on(&mut self, port: u16, sharing: Sharing) -> Result<Listener> {
        // Requests need this core's queue of notices, which the first such call makes.
        self.with_agent(|_, _| Ok(()))?;
        self.control.with_client(|agents: &mut Agent, services| {
            agents
                .listeners
                .listen(services, self.index(), port, sharing)
        })?
    }

    /// Stops listening on this core, and frees the port unless others share it. Its connections, and
    /// requests that have arrived, carry on.
    pub fn close_listener(&mut self, listener: Listener) -> Result<()> {
        self.control.check_usable()?;
        Ok(self.control.with_client(|agents: &mut Agent, services| {
            agents
                .listeners
                .leave(services, self.index(), |other| other == listener);
        })?)
    }

    /// Begins to connect a new reliable `qp` to a listener, which gets up to 56 bytes of `data`.
    ///
    /// [`Connected`](super::Completion::Connected) or
    /// [`ConnectFailed`](super::Completion::ConnectFailed) follows, unless `qp` is closed first. A
    /// silent peer is given about 17 seconds. Closing either end closes the other.
    pub fn connect(&mut self, qp: QueuePair, listener: SocketAddr, data: &[u8]) -> Result<()> {
        self.with_agent(|agent, services| agent.request(services, qp, listener, data))
    }

    /// Begins to connect a new reliable `qp` to the sender of `request`, which gets up to 196 bytes
    /// of `data`. If this fails, the request is rejected.
    ///
    /// [`Connected`](super::Completion::Connected) or
    /// [`ConnectFailed`](super::Completion::ConnectFailed) follows. The peer's first message can
    /// overtake that, so post receives first. The peer has chosen the path MTU, the retries and the
    /// ACK timeout.
    pub fn accept(&mut self, request: Incoming, qp: QueuePair, data: &[u8]) -> Result<()> {
        self.with_agent(|agent, services| agent.accept(services, request.id, qp, data))
    }

    /// Refuses `request`. Its sender gets up to 148 bytes of `data`, and none if there are more.
    pub fn reject(&mut self, request: Incoming, data: &[u8]) -> Result<()> {
        self.with_agent(|agent, services| agent.reject(services, request.id, data))
    }

    /// Waits for the next request at `listener`, which then has no completion.
    ///
    /// Other completions wait meanwhile. It fails with [`TimedOut`](ErrorKind::TimedOut) after
    /// `limit`, and with [`Closed`](ErrorKind::Closed) once the core should stop
    /// [`running`](Self::running).
    pub fn wait_incoming(&mut self, listener: Listener, limit: Duration) -> Result<Incoming> {
        let wanted = |notice: &Notice| matches!(notice, Notice::Incoming(request) if request.listener == listener);
        match self.wait_for("waiting for a request", limit, None, wanted)? {
            Notice::Incoming(request) => Ok(request),
            _ => unreachable!("no other notice is wanted"),
        }
    }

    /// Waits until `qp` has connected or failed to, which then has no completion. Returns the data
    /// that the peer accepted with.
    ///
    /// It waits as [`wait_incoming`](Self::wait_incoming) does. After `limit`, the attempt goes on.
    pub fn wait_connected(&mut self, qp: QueuePair, limit: Duration) -> Result<Vec<u8>> {
        let wanted = |notice: &Notice| matches!(notice, Notice::Connected(which, _) | Notice::ConnectFailed(which, ..) if *which == qp);
        match self.wait_for("waiting for a connection", limit, Some(qp), wanted)? {
            Notice::Connected(_, data) => Ok(data),
            Notice::ConnectFailed(_, error, _) => Err(error),
            Notice::Incoming(_) => unreachable!("no request is wanted"),
        }
    }

    fn wait_for(
        &mut self,
        step: &str,
        limit: Duration,
        qp: Option<QueuePair>,
        wanted: impl Fn(&Notice) -> bool,
    ) -> Result<Notice> {
        let clock = self.control.backend.clock.clone();
        let start = clock.now();
        loop {
            let work = self.poll()?;
            let taken = self.with_agent(|agent, _| match (agent.take_notice(&wanted), qp) {
                (None, Some(qp)) if !agent.is_connecting(qp) => Err(Error::invalid(format!(
                    "{step}: the QP is not connecting, or its outcome has been reported already"
                ))),
                (notice, _) => Ok(notice),
            });
            if let Some(notice) = taken? {
                return Ok(notice);
            }
            if !self.running() {
                return Err(Error::new(
                    ErrorKind::Closed,
                    format!("{step}: the core was told to stop"),
                ));
            }
            if clock.now() - start >= limit {
                return Err(Error::new(
                    ErrorKind::TimedOut,
                    format!("{step}: none came in {limit:?}"),
                ));
            }
            if work == 0 {
                clock.sleep(NAP);
            }
        }
    }
}
