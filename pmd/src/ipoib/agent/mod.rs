//! The link's control path. It runs on the control thread, and carries out what [`Link`] decides.

mod changes;
mod connections;
mod discovery;
mod lanes;
mod operator;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bnxt_diag::DropReason;
use bnxt_driver::QpKind;
use bnxt_fabric::{Client, ControlQp, Role, Services, Sleep};
use bnxt_ibcm::{EventKind, Owner};
use bnxt_ipoib::header::HEADER_LEN;
use bnxt_ipoib::ip::IPV6_MIN_MTU;
use bnxt_ipoib::link::{self, Action, ConnectionId};
use bnxt_ipoib::private_data::{DISCOVERY_SERVICE, HostRecord};
use bnxt_ipoib::{Gid, Link, Q_KEY, Refusal, introduction};

use super::settings::{ETHERNET_MTU_FOR_IPV6, Underlay};
use super::sizes::Sizes;
use super::{IdleDataPath, Ipoib, LinkControl, Mode};
use crate::{Error, ErrorKind, NicBuilder, Result};

const RESOLVER: Role = Role {
    kind: QpKind::Datagram { qkey: Q_KEY },
    // Deep enough for the announcements of a few hundred peers that start together.
    depth: 256,
    max_payload: introduction::MAX_LEN,
    name: "IPoIB's resolver QP",
    consequence: "no address can be found",
};
/// QP1 and the resolver QP.
const CONTROL_QPS: usize = 2;
/// How long ARP and ND wait for the cores to start. An application need not start them all.
const START_LIMIT: Duration = Duration::from_secs(2);

/// One IPoIB link.
pub(crate) struct Agent {
    link: Link,
    lanes: Vec<lanes::Lane>,
    resolver: ControlQp,
    /// A message for which the resolver QP had no room.
    unsent: Option<link::Datagram>,
    start_deadline: Instant,
    discovery: discovery::Discovery,
    connections: BTreeMap<ConnectionId, connections::Connection>,
    by_cm_id: BTreeMap<bnxt_ibcm::ConnectionId, ConnectionId>,
    operator: operator::Operator,
    sizes: Sizes,
    reports_peers: bool,
    changes: changes::Changes,
}

impl Agent {
    /// Makes the link's queues, and a data path for each core. If this fails, closing the device
    /// destroys what was made. The first opening makes `control`, and later ones keep its changes.
    pub(crate) fn open(
        services: &mut Services,
        settings: &Ipoib,
        nic: &NicBuilder,
        control: &mut Option<LinkControl>,
    ) -> Result<(Self, Vec<IdleDataPath>)> {
        let ib_mtu = services.device.info().path_mtu;
        let mtu = settings.mtu(ib_mtu.into())?;
        let control = match control {
            Some(control) => control,
            None => control.insert(LinkControl::new(
                settings.link_settings(),
                Underlay::of(nic),
                mtu,
            )?),
        };
        let tables = control.tables();
        let (cores, connected) = (nic.core_count(), settings.mode == Mode::Connected);
        let spare_qps = (nic.queue_pairs as usize).saturating_sub(CONTROL_QPS + cores);
        let max_connections = if connected {
            settings.max_connections.min(spare_qps)
        } else {
            0
        };
        let sizes = Sizes::new(nic.pool_sizes(), settings.mode);

        let resolver = ControlQp::open(&mut services.device, services.pd, RESOLVER)?;
        listen(services, DISCOVERY_SERVICE)?;
        let (mut lanes, mut data_paths) = (Vec::new(), Vec::new());
        for core in 0..cores {
            let (lane, idle) =
                lanes::Lane::open(services, core, nic.pool_sizes(), sizes, max_connections)?;
            data_paths.push(IdleDataPath {
                poller: idle,
                datagram_qp: lane.datagram.qp,
                srq: lane.srq,
                mailbox: lane.mailbox.clone(),
                tables: Arc::clone(&tables),
                sizes,
                datagram_mtu: usize::from(ib_mtu) - HEADER_LEN,
                is_interface: settings.is_interface,
                first_fragment_id: services.random.u32(..),
                answers_ping: settings.answers_ping,
            });
            lanes.push(lane);
        }
        let record = HostRecord {
            incarnation: services.random.u64(..),
            connected,
            introduces: settings.introduces,
            ib_mtu,
            resolver_qpn: resolver.port.qpn().0,
            lanes: lanes.iter().map(|lane| lane.datagram.qpn).collect(),
        };
        let gid = nic.ip.addr().into();
        let config = link::Config {
            gid,
            record,
            connected_mtu: mtu,
            max_connections,
            routes: tables.routes.clone(),
            admission: tables.admission.clone(),
        };
        let agent = Self {
            link: Link::new(config, services.now),
            lanes,
            resolver,
            unsent: None,
            start_deadline: services.now + START_LIMIT,
            discovery: discovery::Discovery::new(services.now),
            connections: BTreeMap::new(),
            by_cm_id: BTreeMap::new(),
            operator: operator::Operator::new(services, settings),
            sizes,
            reports_peers: settings.reports_peers,
            changes: changes::Changes::new(services, control.clone(), tables),
        };
        Ok((agent, data_paths))
    }
}

impl Client for Agent {
    fn step(&mut self, services: &mut Services) -> bnxt_fabric::Result<bool> {
        let mut busy = self.apply_changes(services);
        for lane in 0..self.lanes.len() {
            busy |= self.hear_from_lane(services, lane).map_err(|error| {
                bnxt_fabric::Error::new(bnxt_fabric::ErrorKind::DeviceLost, error)
            })?;
        }
        if services.device.failure().is_some() {
            return Ok(busy);
        }
        busy |= self.receive(services)?;
        self.link.step(services.now);
        busy |= self.act(services);
        self.refresh_paths(services);
        self.serve_operator(services);
        for lane in 0..self.lanes.len() {
            busy |= self.update_lane(lane, services.now);
        }
        // Only now, so that the cores hear of a peer before the application does.
        for host in self
            .discovery
            .found
            .drain(..)
            .filter(|_| self.reports_peers)
        {
            self.changes.control.found_peers().force_push(host.ip());
            services.announce();
        }
        Ok(busy)
    }

    /// Sends ARP, ND and introductions. A new peer accepts them only once it has our SIDR reply.
    fn transmit(&mut self, services: &Services) -> bool {
        // A peer would answer with datagrams, for which a core has no buffers until it starts.
        if !services.all_cores_started() && services.now < self.start_deadline {
            return false;
        }
        let mut busy = false;
        while let Some(datagram) = self.unsent.take().or_else(|| self.link.next_datagram()) {
            let Some(path) = self.discovery.path(datagram.host) else {
                services.probe.dropped(DropReason::Unresolved, 1);
                continue;
            };
            if !self
                .resolver
                .port
                .send(path.ah(), datagram.qpn, Q_KEY, &datagram.message.encode())
            {
                self.unsent = Some(datagram);
                break;
            }
            busy = true;
        }
        busy
    }

    fn prepare_sleep(&mut self, services: &mut Services) -> Sleep {
        let is_usable = services.end().is_none();
        if is_usable && !self.resolver.port.arm() {
            return Sleep::Until(services.now);
        }
        let alarms = self.lanes.iter().map(|lane| lane.alarm);
        let deadlines = [
            self.link.next_deadline(),
            self.operator.next_look(services.now),
        ];
        alarms
            .chain(deadlines)
            .flatten()
            .filter(|_| is_usable)
            .min()
            .into()
    }

    fn on_device_event(&mut self, services: &mut Services, event: &bnxt_driver::Event) {
        self.resolver.port.handle_event(event);
        for lane in &mut self.lanes {
            lane.poller.handle_event(&mut services.device, event);
        }
    }

    fn on_cm_event(&mut self, services: &mut Services, event: bnxt_ibcm::Event) {
        let host = event.peer.into();
        match event.kind {
            EventKind::LookupRequest {
                token,
                service_id,
                private_data,
                ..
            } => {
                self.on_lookup(services, host, token, service_id, &private_data);
            }
            EventKind::LookupDone { result, .. } => self.on_lookup_done(services, host, result),
            EventKind::Request {
                id,
                service_id,
                qp,
                private_data,
                ..
            } => {
                self.on_request(services, host, id, service_id, &qp, &private_data);
            }
            EventKind::Reply {
                id,
                qp,
                private_data,
            } => self.on_reply(services, id, &qp, &private_data),
            EventKind::Established { id, .. } => self.on_established(services, id),
            EventKind::Closed { id, reason } => self.on_closed(services, id, &reason),
        }
        self.act(services);
    }

    /// Sends a DREQ for each connection.
    fn begin_close(&mut self, services: &mut Services) {
        self.link.close();
        self.act(services);
    }

    /// Stops every QP. The device destroys them when it closes.
    fn close(mut self: Box<Self>, services: &mut Services) -> bnxt_fabric::Result<()> {
        for lane in &mut self.lanes {
            lane.poller.shut(&mut services.device);
        }
        Ok(self.resolver.port.close(&mut services.device)?)
    }
}

impl Agent {
    fn receive(&mut self, services: &Services) -> bnxt_fabric::Result<bool> {
        let mut busy = false;
        for _ in 0..RESOLVER.depth {
            let Some(datagram) = self.resolver.port.receive() else {
                break;
            };
            if let Err(refusal) =
                self.link
                    .receive(datagram.source.into(), datagram.payload, services.now)
            {
                count_refusal(services, refusal);
            }
            busy = true;
        }
        self.resolver.check(&services.hub)?;
        Ok(busy)
    }

    fn act(&mut self, services: &mut Services) -> bool {
        let mut busy = false;
        while let Some(action) = self.link.next_action() {
            match action {
                Action::Probe(host) => self.probe(services, host),
                Action::Connect {
                    endpoint,
                    host,
                    service_id,
                    path_mtu,
                } => {
                    self.connect(services, endpoint, host, service_id, path_mtu);
                }
                Action::Keepalive(id) => self.keep_alive(id),
                Action::Close(id) => self.disconnect(services, id),
                Action::Found {
                    host,
                    restarted,
                    datagram_mtu,
                } => {
                    self.await_path(services, host);
                    self.report_found(host, restarted, datagram_mtu);
                }
                Action::Silent(host) => tracing::warn!(
                    "the peer {} does not answer; check that it runs IPoIB, and that it lists or allows {}",
                    host.ip(),
                    self.link.config().gid.ip()
                ),
                Action::Forgotten(host) => {
                    tracing::info!("the peer {} is forgotten", host.ip());
                    self.discovery.forget(services, host);
                }
            }
            busy = true;
        }
        busy
    }

    fn report_found(&self, host: Gid, restarted: bool, datagram_mtu: usize) {
        let peer = host.ip();
        tracing::info!(
            "the peer {peer} {}",
            if restarted {
                "has restarted"
            } else {
                "answers"
            }
        );
        let has_ipv6 = self
            .link
            .config()
            .routes
            .addresses()
            .iter()
            .any(|own| own.addr().is_ipv6());
        if has_ipv6 && datagram_mtu < IPV6_MIN_MTU {
            tracing::warn!(
                "datagrams to {peer} hold {datagram_mtu} bytes and IPv6 needs {IPV6_MIN_MTU}, so longer \
                 multicasts, and longer packets outside a connection, are dropped; raise both hosts' \
                 Ethernet MTU to {ETHERNET_MTU_FOR_IPV6} or more"
            );
        }
    }
}

fn listen(services: &mut Services, service_id: u64) -> Result<bnxt_ibcm::ListenerId> {
    services
        .cm
        .listen(Owner::of::<Agent>(), service_id, u64::MAX)
        .map_err(|reason| {
            Error::new(
                ErrorKind::Exhausted,
                format!("listening for IPoIB's service {service_id:#x}: {reason}"),
            )
        })
}

fn count_refusal(services: &Services, refusal: Refusal) {
    let reason = match refusal {
        Refusal::Malformed | Refusal::PathMtu => DropReason::Malformed,
        Refusal::Unsupported => DropReason::UnsupportedProtocol,
        Refusal::NotAllowed => DropReason::NotAllowed,
        Refusal::UnknownHost => DropReason::UnknownPeer,
        Refusal::NoRoom => DropReason::TableFull,
        Refusal::Crossed | Refusal::Closing => return,
    };
    services.probe.dropped(reason, 1);
}
