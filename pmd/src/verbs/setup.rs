//! The calls that make, connect and close queues. They block on firmware.

use std::net::IpAddr;

use bnxt_fabric::{ControlHandle, PathState, Services};

use super::agent::{Agent, CoreAgent};
use super::{Endpoint, Host, QpOptions, QueuePair, SharedQueue, Verbs};
use crate::{Core, Result};

impl Core {
    /// Runs `call` on this core's part of the control side, which the first call makes.
    pub(super) fn with_agent<T>(
        &mut self,
        call: impl FnOnce(&mut CoreAgent, &mut Services) -> Result<T>,
    ) -> Result<T> {
        let index = self.index();
        self.control.check_usable()?;
        with_agents(&self.control, |agents, services| {
            let agent = agents.of_core(index, services, &mut self.verbs)?;
            let outcome = call(agent, services);
            if let Some(verbs) = &mut self.verbs {
                verbs.poller.catch_up();
            }
            outcome
        })?
    }

    /// Grows this core's CQ for a queue of `wanted` work requests, if it must and may.
    fn make_room(&mut self, wanted: u32) -> Result<()> {
        let index = self.index();
        self.control.check_usable()?;
        with_agents(&self.control, |agents, services| {
            let agent = agents.of_core(index, services, &mut self.verbs)?;
            let verbs = self.verbs.as_mut().expect("a core with an agent has verbs");
            agent.make_room(services, &mut verbs.poller, wanted)
        })?
    }

    /// Makes a queue pair. One for datagrams is ready at once; a reliable one must be connected.
    ///
    /// Its queues count against [`NicBuilder::work_requests`](crate::NicBuilder::work_requests).
    pub fn create_qp(&mut self, options: QpOptions) -> Result<QueuePair> {
        self.make_room(options.work_requests())?;
        let context = options.context;
        let qp = self.with_agent(|agent, services| agent.create_qp(services, options))?;
        if let Some(verbs) = &mut self.verbs {
            verbs.local.contexts[qp.0.index()] = (qp.0, context);
        }
        Ok(qp)
    }

    /// What a peer must know to connect to `qp` by hand, or to send it datagrams.
    pub fn endpoint(&mut self, qp: QueuePair) -> Result<Endpoint> {
        self.with_agent(|agent, _| agent.endpoint(qp))
    }

    /// Begins to connect `qp` to a queue pair whose owner does the same with our
    /// [`endpoint`](Self::endpoint). Nothing is exchanged with that queue pair.
    ///
    /// [`Connected`](super::Completion::Connected) or
    /// [`ConnectFailed`](super::Completion::ConnectFailed) follows, once the peer's host has
    /// answered for its address or has not.
    pub fn connect_qp(&mut self, qp: QueuePair, peer: Endpoint) -> Result<()> {
        self.with_agent(|agent, services| agent.connect(services, qp, peer))
    }

    /// Stops a queue pair, unless it has stopped already. Its outstanding work is flushed, and
    /// [`Closed`](super::Completion::Closed) follows.
    pub fn close_qp(&mut self, qp: QueuePair) -> Result<()> {
        self.with_agent(|agent, services| {
            agent.close_qp(services, qp);
            Ok(())
        })
    }

    /// Closes a queue pair once the requests on its send queue have completed, so that a connected
    /// peer has them all. It takes no more, and receives meanwhile. [`Closed`](super::Completion::Closed)
    /// follows, with an error if one of them failed, or
    /// [`FLUSHED`](super::Status::FLUSHED) if either end closed it first.
    ///
    /// A peer that posts no receive can hold it open; [`close_qp`](Self::close_qp) ends the wait.
    #[doc(alias = "drain", alias = "shutdown", alias = "linger")]
    pub fn finish_qp(&mut self, qp: QueuePair) -> Result<()> {
        self.control.check_usable()?;
        let has_sends = self
            .verbs
            .as_mut()
            .is_some_and(|verbs| verbs.poller.finish(qp.0));
        if has_sends { Ok(()) } else { self.close_qp(qp) }
    }

    /// Makes a receive queue for `depth` buffers that several queue pairs of this core can share.
    pub fn create_shared_queue(&mut self, depth: u32) -> Result<SharedQueue> {
        self.make_room(depth)?;
        self.with_agent(|agent, services| agent.create_srq(services, depth))
    }

    /// Closes a shared queue whose queue pairs have all reported that they are closed. Its packets
    /// go back to their pools, with no completions.
    pub fn close_shared_queue(&mut self, queue: SharedQueue) -> Result<()> {
        self.with_agent(|agent, services| agent.close_srq(services, queue))
    }

    /// The way to the host at `address` on the Ethernet, for datagrams.
    ///
    /// `None` means that the host is being asked: poll or [`wait`](Self::wait), and call again.
    /// After a few seconds without an answer the call fails.
    pub fn resolve(&self, address: IpAddr) -> Result<Option<Host>> {
        self.control.check_usable()?;
        match self
            .control
            .with_services(|services| services.path(address))?
        {
            PathState::Pending => Ok(None),
            PathState::Ready(path) => Ok(Some(Host(path))),
            PathState::Failed(error) => Err(error.into()),
        }
    }

    /// Stops this core's queue pairs and frees their packets.
    pub(crate) fn close_verbs(&mut self) {
        self.publish();
        let (index, mut verbs): (_, Option<Verbs>) = (self.index(), self.verbs.take());
        if verbs.is_some() {
            // A device that has closed stopped them first, so dropping the poller is enough.
            let _ = with_agents(&self.control, |agents, services| {
                agents.close_core(index, services, || drop(verbs.take()));
            });
        }
    }
}

/// The poller may drop packets in `call`, while the control thread is held off.
fn with_agents<T>(
    control: &ControlHandle,
    call: impl FnOnce(&mut Agent, &mut Services) -> T,
) -> bnxt_fabric::Result<T> {
    bnxt_dma::deferring_release(|| control.with_client(call))
}
