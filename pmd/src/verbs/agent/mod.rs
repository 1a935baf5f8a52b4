//! The control side of verbs: each core's queues, and connections that are being made.

mod connections;
mod listeners;
mod requests;

use std::collections::VecDeque;
use std::collections::btree_map::{BTreeMap, Entry};
use std::sync::Arc;

use bnxt_diag::Counter;
use bnxt_driver::Event;
use bnxt_driver::queues::{PSN_MASK, QPN_MASK};
use bnxt_fabric::{Client, Path, PathState, RcSettings, Services, Sleep};
use bnxt_ibcm::{EventKind, Mtu, QpSettings};
use crossbeam_queue::ArrayQueue;

use super::options::check_mtu;
use super::poll::Local;
use super::{Endpoint, Incoming, Listener, QpOptions, QueuePair, SharedQueue, Verbs};
use crate::poller::{Poller, PollerControl, PollerSizes, QueueHandle};
use crate::{Error, ErrorKind, NicBuilder, Result};
use connections::Connections;
use listeners::Listeners;
pub(super) use listeners::Sharing;

/// The most shared receive queues of one core.
const MAX_SHARED_QUEUES: u32 = 64;
/// A core has a slot for a QP for this many of its work requests.
const WORK_REQUESTS_PER_QP: u32 = 8;
/// The most requests on their way to one core. More wait on the control path, so that there is
/// always room for each QP's outcome, which must not be overtaken by its end.
const REQUESTS: usize = 64;

/// A change in a connection, on its way to the core.
#[derive(Debug)]
pub(super) enum Notice {
    /// With the data that the peer accepted with.
    Connected(QueuePair, Vec<u8>),
    /// With the data that the peer rejected with.
    ConnectFailed(QueuePair, Error, Vec<u8>),
    Incoming(Incoming),
}

/// The verbs of all cores.
pub(crate) struct Agent {
    /// By core index, for the cores that have made a queue.
    cores: BTreeMap<usize, CoreAgent>,
    pub(super) listeners: Listeners,
    sizes: PollerSizes,
    /// How far a core's CQ may grow.
    most_work_requests: u32,
}

impl Agent {
    pub(crate) fn new(settings: &NicBuilder) -> Self {
        let (completions, most_work_requests) = settings.work_request_range().into_inner();
        let qps = completions
            .div_ceil(WORK_REQUESTS_PER_QP)
            .min(settings.queue_pairs);
        Self {
            cores: BTreeMap::new(),
            listeners: Listeners::default(),
            sizes: PollerSizes {
                qps,
                srqs: MAX_SHARED_QUEUES,
                completions,
            },
            most_work_requests,
        }
    }

    /// The agent of the core with this index. The first call makes it, and fills `verbs`.
    pub(super) fn of_core(
        &mut self,
        index: usize,
        services: &mut Services,
        verbs: &mut Option<Verbs>,
    ) -> Result<&mut CoreAgent> {
        let vacant = match self.cores.entry(index) {
            Entry::Occupied(agent) => return Ok(agent.into_mut()),
            Entry::Vacant(vacant) => vacant,
        };
        let (poller, idle) = PollerControl::new(services, index, self.sizes)?;
        let notices = Arc::new(ArrayQueue::new(self.sizes.qps as usize + REQUESTS));
        let path_mtu = services.device.info().path_mtu.into();
        *verbs = Some(Verbs {
            poller: Poller::new(idle),
            local: Local {
                notices: Arc::clone(&notices),
                received_bytes: 0,
                paths: services.paths_id(),
                contexts: vec![(QueueHandle::NONE, 0); self.sizes.qps as usize].into(),
            },
            path_mtu,
        });
        Ok(vacant.insert(CoreAgent {
            poller,
            qps: BTreeMap::new(),
            shared_depths: BTreeMap::new(),
            unreserved: self.most_work_requests,
            most_work_requests: self.most_work_requests,
            resolving: Vec::new(),
            connections: Connections::default(),
            notices,
            backlog: VecDeque::new(),
        }))
    }

    /// Stops every queue pair, before the device closes.
    fn shut(&mut self, services: &mut Services) {
        for (&index, core) in &mut self.cores {
            self.listeners.leave(services, index, |_| true);
            core.connections.close_all(services);
            core.poller.shut(&mut services.device);
        }
    }

    /// Stops one core's queue pairs, has `drop_poller` hand them back, and destroys them.
    pub(super) fn close_core(
        &mut self,
        index: usize,
        services: &mut Services,
        drop_poller: impl FnOnce(),
    ) {
        self.listeners.leave(services, index, |_| true);
        if let Some(mut core) = self.cores.remove(&index) {
            core.connections.close_all(services);
            core.poller.shut(&mut services.device);
            drop_poller();
            core.collect_ended(services);
        }
    }
}

impl Client for Agent {
    fn step(&mut self, services: &mut Services) -> bnxt_fabric::Result<bool> {
        let cores = self.cores.values_mut();
        Ok(cores.fold(false, |busy, core| core.step(services) | busy))
    }

    fn on_device_event(&mut self, services: &mut Services, event: &Event) {
        for core in self.cores.values_mut() {
            core.poller.handle_event(&mut services.device, event);
        }
    }

    fn on_cm_event(&mut self, services: &mut Services, event: bnxt_ibcm::Event) {
        let index = match event.kind {
            EventKind::Request { listener, .. } => {
                let load =
                    |index: &usize| self.cores.get(index).map(|core| core.connections.count());
                self.listeners.cores_of(Listener(listener)).min_by_key(load)
            }
            _ => self
                .cores
                .iter()
                .find(|(_, core)| core.connections.owns(&event.kind))
                .map(|(&index, _)| index),
        };
        match index.and_then(|index| self.cores.get_mut(&index)) {
            Some(core) => core.on_cm_event(services, event.peer, event.kind),
            None => connections::refuse(services, &event.kind),
        }
    }

    fn prepare_sleep(&mut self, _: &mut Services) -> Sleep {
        let cores = self.cores.values();
        let retries = cores.filter_map(|core| core.connections.next_retry());
        retries.min().into()
    }

    fn on_give_up(&mut self, services: &mut Services) {
        for core in self.cores.values_mut() {
            core.poller.give_up(&mut services.device);
        }
        self.shut(services);
    }

    fn begin_close(&mut self, services: &mut Services) {
        self.shut(services);
    }
}

struct Qp {
    options: QpOptions,
    local: Endpoint,
    /// Whether it is reliable, and nobody has begun to connect it.
    connectable: bool,
    /// Whether it has been counted as an open connection.
    has_connected: bool,
    /// Keeps the peer among the known neighbours.
    path: Option<Path>,
    /// Unless it is connected by hand.
    connection: Option<bnxt_ibcm::ConnectionId>,
}

/// The verbs of one core.
pub(super) struct CoreAgent {
    poller: PollerControl,
    qps: BTreeMap<QueuePair, Qp>,
    shared_depths: BTreeMap<SharedQueue, u32>,
    /// The work requests that the CQ can be given room for, beyond those of the queues that exist.
    unreserved: u32,
    most_work_requests: u32,
    /// The QPs that wait for their peer's host to answer.
    resolving: Vec<(QueuePair, Endpoint)>,
    connections: Connections,
    notices: Arc<ArrayQueue<Notice>>,
    /// At most one for each QP and each unanswered request.
    backlog: VecDeque<Notice>,
}

impl CoreAgent {
    pub(super) fn create_qp(
        &mut self,
        services: &mut Services,
        options: QpOptions,
    ) -> Result<QueuePair> {
        let limits = services.device.limits();
        let plan = options.plan(limits.read_depth_in.min(limits.read_depth_out))?;
        self.check_room("creating a QP", options.work_requests())?;
        let (handle, qpn) = self.poller.create_qp(&mut services.device, &plan)?;
        self.unreserved -= options.work_requests();

        let mut mtu = services.device.info().path_mtu;
        if options.is_reliable() {
            mtu = mtu.min(options.mtu);
        }
        let local = Endpoint::new(
            services.gid.address(),
            qpn.0,
            services.random.u32(..=PSN_MASK),
            mtu,
        );
        let qp = Qp {
            connectable: options.is_reliable(),
            has_connected: false,
            options,
            local,
            path: None,
            connection: None,
        };
        self.qps.insert(QueuePair(handle), qp);
        Ok(QueuePair(handle))
    }

    pub(super) fn create_srq(
        &mut self,
        services: &mut Services,
        depth: u32,
    ) -> Result<SharedQueue> {
        self.check_room("creating a shared queue", depth)?;
        let queue = SharedQueue(self.poller.create_srq(&mut services.device, depth)?);
        self.unreserved -= depth;
        self.shared_depths.insert(queue, depth);
        Ok(queue)
    }

    /// Grows the CQ for a queue of `wanted` work requests, if it must and may.
    pub(super) fn make_room(
        &mut self,
        services: &mut Services,
        poller: &mut Poller,
        wanted: u32,
    ) -> Result<()> {
        self.collect_ended(services);
        let needed = (self.most_work_requests - self.unreserved).saturating_add(wanted);
        if needed <= self.poller.completions() || needed > self.most_work_requests {
            return Ok(());
        }
        let grown = needed.next_power_of_two().min(self.most_work_requests);
        self.poller.grow(&mut services.device, poller, grown)
    }

    /// Every work request may complete at once, so the CQ must have room for all.
    fn check_room(&self, step: &str, wanted: u32) -> Result<()> {
        if wanted <= self.unreserved {
            return Ok(());
        }
        let message = format!(
            "{step}: its depth is {wanted} work requests in all, above the {} that this core has \
             left. Ask for fewer, or raise `NicBuilder::work_requests`",
            self.unreserved
        );
        Err(Error::new(ErrorKind::Exhausted, message))
    }

    pub(super) fn close_qp(&mut self, services: &mut Services, qp: QueuePair) {
        self.resolving.retain(|&(waiting, _)| waiting != qp);
        if let Some(id) = self.qps.get_mut(&qp).and_then(|qp| qp.connection.take()) {
            self.connections.close(services, id);
        }
        self.deliver_notices();
        self.poller.close_qp(&mut services.device, qp.0);
    }

    pub(super) fn close_srq(&mut self, services: &mut Services, queue: SharedQueue) -> Result<()> {
        self.collect_ended(services);
        self.poller.close_srq(&services.device, queue.0)?;
        self.unreserved += self.shared_depths.remove(&queue).unwrap_or(0);
        Ok(())
    }

    fn qp(&mut self, qp: QueuePair) -> Result<&mut Qp> {
        let unknown = Error::new(
            ErrorKind::Connection,
            "the QP has closed, or is another core's",
        );
        self.qps.get_mut(&qp).ok_or(unknown)
    }

    fn unconnected_qp(&mut self, qp: QueuePair) -> Result<&mut Qp> {
        let message = "connecting a QP: only a reliable one can be connected, and only once";
        Some(self.qp(qp)?)
            .filter(|qp| qp.connectable)
            .ok_or(Error::invalid(message))
    }

    /// Takes the first such notice. Only the core may ask, as it alone empties the queue.
    pub(super) fn take_notice(&mut self, wanted: impl Fn(&Notice) -> bool) -> Option<Notice> {
        let mut all: VecDeque<_> = std::iter::from_fn(|| self.notices.pop()).collect();
        all.append(&mut self.backlog);
        let taken = all
            .iter()
            .position(wanted)
            .and_then(|index| all.remove(index));
        self.backlog = all;
        self.deliver_notices();
        taken
    }

    pub(super) fn endpoint(&mut self, qp: QueuePair) -> Result<Endpoint> {
        Ok(self.qp(qp)?.local)
    }

    pub(super) fn connect(
        &mut self,
        services: &mut Services,
        qp: QueuePair,
        peer: Endpoint,
    ) -> Result<()> {
        check_mtu("connecting a QP", peer.mtu)?;
        if peer.qpn > QPN_MASK || peer.psn > PSN_MASK {
            return Err(Error::invalid(format!(
                "connecting a QP: the peer's QPN is {:#x} and its PSN is {:#x}, but each has 24 bits",
                peer.qpn, peer.psn
            )));
        }
        let unconnected = self.unconnected_qp(qp)?;
        if unconnected.options.keepalive.is_some() {
            let message = "connecting a QP by hand: a keepalive needs a connection that both hosts \
                           manage. Use `connect` and `accept`, or leave it out";
            return Err(Error::in_setting("keepalive", message.into()));
        }
        unconnected.connectable = false;
        self.resolving.push((qp, peer));
        self.step(services);
        Ok(())
    }

    /// Connects a QP to a `peer` that was described by hand.
    fn establish(
        &mut self,
        services: &mut Services,
        handle: QueuePair,
        peer: Endpoint,
        path: Path,
    ) -> Result<()> {
        let qp = self.qp(handle)?;
        let Qp { options, local, .. } = &*qp;
        let agreed = QpSettings {
            dest_qpn: peer.qpn,
            mtu: Mtu::at_most(local.mtu.min(peer.mtu).into()).unwrap_or(Mtu::B256),
            send_psn: local.psn,
            receive_psn: peer.psn,
            responder_resources: options.read_depth,
            initiator_depth: options.read_depth,
            retry_count: options.retries,
            rnr_retry_count: options.rnr_retries,
            ack_timeout: options.ack_timeout,
            traffic_class: 0,
            peer_has_srq: false,
        };
        self.start(services, handle, &agreed, path)
    }

    /// Takes a QP to the state in which it sends.
    fn start(
        &mut self,
        services: &mut Services,
        handle: QueuePair,
        agreed: &QpSettings,
        path: Path,
    ) -> Result<()> {
        let qp = self.qp(handle)?;
        let settings = RcSettings::new(agreed, path.route(), qp.options.rnr_timer);
        qp.path = Some(path);
        self.poller
            .connect_qp(&mut services.device, handle.0, &settings)
    }

    fn collect_ended(&mut self, services: &mut Services) -> bool {
        let mut any = false;
        while let Some(ended) = self.poller.step(&mut services.device) {
            let qp = self.qps.remove(&QueuePair(ended.qp));
            let had_connected = qp.as_ref().is_some_and(|qp| qp.has_connected);
            services
                .probe
                .add(Counter::ConnectionsClosed, had_connected.into());
            if let Some(id) = qp.as_ref().and_then(|qp| qp.connection) {
                self.connections.close(services, id);
            }
            self.unreserved += qp.map_or(0, |qp| qp.options.work_requests());
            self.resolving.retain(|(waiting, _)| waiting.0 != ended.qp);
            any = true;
        }
        while let Some(finished) = self.poller.next_finished() {
            self.close_qp(services, QueuePair(finished));
            any = true;
        }
        any
    }

    fn step(&mut self, services: &mut Services) -> bool {
        self.poller.ask_for_traffic(services.now);
        let ended = self.collect_ended(services);
        self.advance_connections(services);
        for (qp, peer) in std::mem::take(&mut self.resolving) {
            let outcome = match services.path(peer.address) {
                PathState::Pending => {
                    self.resolving.push((qp, peer));
                    continue;
                }
                PathState::Ready(path) => self.establish(services, qp, peer, path),
                PathState::Failed(error) => Err(error.into()),
            };
            match outcome {
                Ok(()) => self.report_connected(services, qp, Vec::new()),
                Err(error) => self.report_failure(services, qp, error, Vec::new()),
            }
        }
        self.deliver_notices() | ended
    }

    fn report_connected(&mut self, services: &Services, handle: QueuePair, data: Vec<u8>) {
        if let Some(qp) = self.qps.get_mut(&handle) {
            qp.has_connected = true;
            services.probe.add(Counter::ConnectionsOpened, 1);
        }
        self.backlog.push_back(Notice::Connected(handle, data));
    }

    fn report_failure(&mut self, services: &Services, qp: QueuePair, error: Error, data: Vec<u8>) {
        services.probe.add(Counter::ConnectionsFailed, 1);
        self.backlog
            .push_back(Notice::ConnectFailed(qp, error, data));
    }

    fn deliver_notices(&mut self) -> bool {
        let waiting = self.backlog.len();
        for notice in std::mem::take(&mut self.backlog) {
            if matches!(notice, Notice::Incoming(_)) && self.notices.len() >= REQUESTS {
                self.backlog.push_back(notice);
            } else if let Err(notice) = self.notices.push(notice) {
                self.backlog.push_back(notice);
            }
        }
        let delivered = self.backlog.len() < waiting;
        if delivered {
            self.poller.wake();
        }
        delivered
    }
}
