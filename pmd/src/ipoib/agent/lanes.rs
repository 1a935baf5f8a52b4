//! The control path's side of each lane: its queues, and the messages to and from its core.

use std::sync::Arc;
use std::time::Instant;

use bnxt_driver::QpKind;
use bnxt_fabric::Services;
use bnxt_ibcm::ListenerId;
use bnxt_ipoib::Q_KEY;
use bnxt_ipoib::link::{Ending, Transport, Update};
use bnxt_ipoib::private_data::service_id;

use super::{Agent, listen};
use crate::Result;
use crate::ipoib::mailbox::{self, Mailbox, Notice, Peer, Request};
use crate::ipoib::sizes::{CONNECTION_SEND_DEPTH, DATAGRAM_SEND_DEPTH, Sizes};
use crate::poller::{
    Ended, IdlePoller, PollerControl, PollerSizes, QpPlan, QueueHandle, ReceivePlan,
};
use crate::pools::PoolSizes;

/// Slots for the UD QP, and for QPs that are still draining.
const SPARE_QPS: u32 = 16;

pub(super) struct Lane {
    pub poller: PollerControl,
    pub mailbox: Arc<Mailbox>,
    pub datagram: DatagramQp,
    pub srq: Option<QueueHandle>,
    /// Whether its core has been dropped.
    pub is_gone: bool,
    /// Whether the core has yet to be told of new tables in its mailbox.
    pub has_new_tables: bool,
    /// When the core has asked to be sent [`Notice::Alarm`].
    pub alarm: Option<Instant>,
    /// The echo id that the core has been told to watch for.
    watched_echo_id: Option<u16>,
}

pub(super) struct DatagramQp {
    pub qp: QueueHandle,
    pub qpn: u32,
    listener: ListenerId,
    /// Whether the core has yet to hear of it.
    is_news: bool,
}

impl Lane {
    /// Tells the core, and returns whether its queue had room.
    pub fn notify(&self, notice: Notice) -> bool {
        let is_queued = self.mailbox.notices.push(notice).is_ok();
        self.poller.wake();
        is_queued
    }

    pub fn open(
        services: &mut Services,
        core: usize,
        pools: PoolSizes,
        sizes: Sizes,
        max_connections: usize,
    ) -> Result<(Self, IdlePoller)> {
        let (connections, srq_depth) = (max_connections as u32, sizes.shared_receives.depth);
        let queued = DATAGRAM_SEND_DEPTH
            + sizes.datagram_receives.depth
            + srq_depth
            + connections * CONNECTION_SEND_DEPTH;
        // Every work request but a keepalive has a buffer.
        let completions = queued.min((pools.small + pools.large) as u32 + connections);
        let lane_sizes = PollerSizes {
            qps: connections + SPARE_QPS,
            srqs: 1,
            completions,
        };
        let (mut poller, idle) = PollerControl::new(services, core, lane_sizes)?;
        let srq = (srq_depth > 0)
            .then(|| poller.create_srq(&mut services.device, srq_depth))
            .transpose()?;
        let datagram = DatagramQp::open(services, &mut poller, sizes)?;
        let mailbox = Arc::new(Mailbox::new());
        Ok((
            Self {
                poller,
                mailbox,
                datagram,
                srq,
                is_gone: false,
                has_new_tables: false,
                alarm: None,
                watched_echo_id: None,
            },
            idle,
        ))
    }
}

impl DatagramQp {
    fn open(services: &mut Services, poller: &mut PollerControl, sizes: Sizes) -> Result<Self> {
        let plan = QpPlan {
            kind: QpKind::Datagram { qkey: Q_KEY },
            send_depth: DATAGRAM_SEND_DEPTH,
            inline: 0,
            sges: 1,
            receives: ReceivePlan::Own(sizes.datagram_receives.depth),
        };
        let (qp, qpn) = poller.create_qp(&mut services.device, &plan)?;
        Ok(Self {
            qp,
            qpn: qpn.0,
            listener: listen(services, service_id(qpn.0))?,
            is_news: true,
        })
    }
}

impl Agent {
    /// Ends the connections of a core that is being dropped, and stops its QPs.
    pub(crate) fn shut_lane(&mut self, services: &mut Services, lane: usize) {
        self.lanes[lane].is_gone = true;
        self.end_connections(services, |connection| connection.endpoint.lane == lane);
        self.act(services);
        self.lanes[lane].poller.shut(&mut services.device);
    }

    pub(super) fn hear_from_lane(&mut self, services: &mut Services, lane: usize) -> Result<bool> {
        let mut busy = false;
        self.lanes[lane].poller.ask_for_traffic(services.now);
        while let Some(Ended { qp, status }) = self.lanes[lane].poller.step(&mut services.device) {
            busy = true;
            if self.lanes[lane].is_gone || services.device.failure().is_some() {
                continue;
            }
            let status = status.name();
            if qp == self.lanes[lane].datagram.qp {
                tracing::warn!("the UD QP of core {lane} failed with {status}; replacing it");
                self.replace_datagram_qp(services, lane)?;
            } else if let Some((&id, failed)) = self
                .connections
                .iter()
                .find(|(_, connection)| connection.qp == qp)
            {
                let peer = failed.host.ip();
                tracing::warn!(
                    "the connection to {peer} failed with {status}; see `pmd-ctl dump qp-errors`"
                );
                self.link.connection_ended(id, Ending::Lost, services.now);
            }
        }
        for _ in 0..mailbox::DEPTH {
            let Some(request) = self.lanes[lane].mailbox.requests.pop() else {
                break;
            };
            match request {
                Request::Resolve(ip) => self.link.resolve(lane, ip, services.now),
                Request::Connect(host) => self.link.connect(lane, host, services.now),
                Request::Claim(ip) => self.link.claim(ip),
                Request::Alarm(at) => self.lanes[lane].alarm = Some(at),
                Request::PingSent { sequence, at } => self.operator.ping_sent(sequence, at),
                Request::PingAnswered { sequence, at } => {
                    self.operator.ping_answered(services, sequence, at)
                }
            }
            busy = true;
        }
        Ok(busy)
    }

    fn replace_datagram_qp(&mut self, services: &mut Services, index: usize) -> Result<()> {
        let lane = &mut self.lanes[index];
        services.cm.unlisten(lane.datagram.listener);
        lane.datagram = DatagramQp::open(services, &mut lane.poller, self.sizes)?;
        self.link
            .replace_lane(index, lane.datagram.qpn, services.now);
        Ok(())
    }

    /// Tells a core what has changed, as far as its queue has room.
    pub(super) fn update_lane(&mut self, lane: usize, now: Instant) -> bool {
        let mut busy = false;
        while !self.lanes[lane].mailbox.notices.is_full()
            && let Some(notice) = self.next_notice(lane, now)
        {
            busy |= self.lanes[lane].notify(notice);
        }
        busy
    }

    fn next_notice(&mut self, index: usize, now: Instant) -> Option<Notice> {
        let (lane, echo_id) = (&mut self.lanes[index], self.operator.watched_echo_id());
        if std::mem::take(&mut lane.datagram.is_news) {
            return Some(Notice::DatagramQp(lane.datagram.qp));
        }
        if std::mem::take(&mut lane.has_new_tables) {
            return Some(Notice::Tables);
        }
        if lane.alarm.take_if(|at| now >= *at).is_some() {
            return Some(Notice::Alarm);
        }
        if std::mem::replace(&mut lane.watched_echo_id, echo_id) != echo_id {
            return Some(Notice::WatchEchoes(echo_id));
        }
        Some(match self.link.next_update(index) {
            Some(Update::Peer(host, view)) => {
                let peer = view
                    .zip(self.discovery.path(host).cloned())
                    .map(|(view, path)| {
                        let connection = match view.transport {
                            Transport::Connected { id, .. } => {
                                self.connections.get(&id).map(|connection| connection.qp)
                            }
                            _ => None,
                        };
                        Peer {
                            view,
                            path,
                            connection,
                        }
                    });
                Notice::Peer(host, peer)
            }
            Some(Update::Neighbour(ip, resolution)) => Notice::Neighbour(ip, resolution),
            Some(Update::GroupReady) => Notice::GroupReady,
            // Only the last core pings: by then every core has been told to watch for the reply.
            None if index + 1 == self.lanes.len() => Notice::Ping(self.operator.next_ping()?),
            None => return None,
        })
    }
}
