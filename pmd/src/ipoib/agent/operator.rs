//! What `pmd-ctl neigh` and `status` show, and what `pmd-ctl ping` asks for.

use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use bnxt_diag::{Layer, Neighbour, PingOutcome, PingRequest};
use bnxt_fabric::{Services, Warnings};
use bnxt_ipoib::ip::icmp::Outgoing;
use bnxt_ipoib::link::{PeerReport, PeerView, Transport};
use bnxt_ipoib::{Destination, Gid, Refusal};

use super::Agent;
use crate::Ipoib;
use crate::ipoib::mailbox::Ping;

const PUBLISH_INTERVAL: Duration = Duration::from_millis(250);
/// Cores look for replies for this long after a request.
const PING_LIFETIME: Duration = Duration::from_secs(30);
const MAX_PINGS: usize = 256;
/// A request does not wake the control thread, so for a while after one it looks for the next.
const NEXT_PING_WATCH: Duration = Duration::from_millis(200);
const NEXT_PING_LOOK: Duration = Duration::from_millis(1);

pub(super) struct Operator {
    echo_id: u16,
    /// By sequence number: when it was sent, or asked for until a core says so.
    pings: BTreeMap<u16, Instant>,
    unsent: VecDeque<Ping>,
    warnings: Warnings,
    next_publish: Instant,
    watches_until: Instant,
}

impl Operator {
    pub fn new(services: &mut Services, settings: &Ipoib) -> Self {
        let mode = Some(settings.mode.to_string());
        services.hub.update_status(|status| status.mode = mode);
        let echo_id = services.random.u16(..);
        Self {
            echo_id,
            pings: BTreeMap::new(),
            unsent: VecDeque::new(),
            warnings: Warnings::new(&services.hub),
            next_publish: services.now,
            watches_until: services.now,
        }
    }

    pub fn watched_echo_id(&self) -> Option<u16> {
        (!self.pings.is_empty()).then_some(self.echo_id)
    }

    pub fn next_look(&self, now: Instant) -> Option<Instant> {
        (now < self.watches_until).then_some(now + NEXT_PING_LOOK)
    }

    pub fn next_ping(&mut self) -> Option<Ping> {
        self.unsent.pop_front()
    }

    pub fn ping_sent(&mut self, sequence: u16, at: Instant) {
        self.pings.entry(sequence).and_modify(|sent| *sent = at);
    }

    pub fn ping_answered(&mut self, services: &Services, sequence: u16, at: Instant) {
        if let Some(sent) = self.pings.remove(&sequence) {
            services.hub.finish_ping(
                sequence,
                PingOutcome::Reply(at.saturating_duration_since(sent)),
            );
        }
    }
}

impl Agent {
    pub(super) fn serve_operator(&mut self, services: &Services) {
        while let Some(request) = services.hub.take_ping() {
            self.operator.watches_until = services.now + NEXT_PING_WATCH;
            match self.plan_ping(request) {
                Ok(ping) => {
                    self.operator.pings.insert(ping.sequence, services.now);
                    self.operator.unsent.push_back(ping);
                }
                Err(reason) => services
                    .hub
                    .finish_ping(request.id, PingOutcome::Failed(reason)),
            }
        }
        if services.now >= self.operator.next_publish {
            self.operator.next_publish = services.now + PUBLISH_INTERVAL;
            self.operator
                .pings
                .retain(|_, sent| services.now < *sent + PING_LIFETIME);
            let known = self.link.peers().into_iter().flat_map(describe);
            let unresolved = self
                .link
                .unresolved()
                .map(|address| entry(address, "incomplete"));
            services
                .hub
                .set_neighbours(Layer::Ipoib, known.chain(unresolved).collect());
            let duplicates = self.link.duplicates().map(name_duplicate);
            let refused = self.link.refused(services.now).map(name_refused);
            let warnings = duplicates.chain(refused).collect();
            self.operator.warnings.replace(warnings);
        }
    }

    fn plan_ping(
        &self,
        PingRequest {
            id: sequence,
            address: to,
            size,
        }: PingRequest,
    ) -> Result<Ping, String> {
        let routes = &self.link.config().routes;
        let from = routes
            .source_for(to)
            .filter(|_| routes.lookup(to) != Destination::Unreachable);
        let from = from.ok_or_else(|| {
            format!(
                "{to} is outside the IPoIB link's subnets and routes; ping a peer's IPoIB address"
            )
        })?;
        let (id, size) = (self.operator.echo_id, usize::from(size));
        let mtu = self.changes.tables.mtu;
        let longest =
            mtu.saturating_sub(Outgoing::echo_request(from, to, id, sequence).packet_len());
        if size > longest {
            Err(format!(
                "{size} bytes of data do not fit the MTU of {mtu}; use {longest} at most"
            ))
        } else if self.operator.pings.len().max(self.operator.unsent.len()) >= MAX_PINGS {
            Err(format!("{MAX_PINGS} pings are unanswered; try again later"))
        } else {
            Ok(Ping {
                from,
                to,
                id,
                sequence,
                size,
            })
        }
    }
}

fn name_duplicate((address, owners): (IpAddr, Vec<Gid>)) -> String {
    let owners: Vec<_> = owners.iter().map(|host| host.ip().to_string()).collect();
    format!(
        "duplicate IPoIB address {address}: the hosts {} use it; give each its own",
        owners.join(" and ")
    )
}

fn name_refused((host, refusal): (Gid, Refusal)) -> String {
    let reason = match refusal {
        Refusal::NotAllowed => {
            "it is neither listed nor allowed; add it as a peer, or allow its range"
        }
        Refusal::NoRoom => "the table of peers is full; narrow the allowed ranges",
        _ => "its host record cannot be read; check what it runs",
    };
    format!("the host {} is refused: {reason}", host.ip())
}

fn entry(address: IpAddr, state: &str) -> Neighbour {
    let layer = Layer::Ipoib;
    Neighbour {
        layer,
        address,
        link_address: None,
        state: state.into(),
        peer: None,
        transport: None,
        mtu: None,
    }
}

fn describe(peer: PeerReport) -> impl Iterator<Item = Neighbour> {
    let is_connected = |view: &&PeerView| matches!(view.transport, Transport::Connected { .. });
    let best = peer.lanes.iter().find(is_connected).or(peer.lanes.first());
    let transport = best.map(|view| match view.transport {
        Transport::Datagram => ("ud", Some(view.datagram_mtu)),
        Transport::Connected { mtu, .. } => ("cm", Some(mtu)),
        Transport::Unconnected => ("idle", None),
        Transport::Connecting { .. } => ("connecting", None),
        Transport::Unreachable => ("failed", None),
    });
    peer.addresses.into_iter().map(move |(address, stale)| {
        let state = match (peer.silent, stale) {
            (true, _) => "silent",
            (false, true) => "stale",
            (false, false) => "reachable",
        };
        Neighbour {
            link_address: peer.lanes.first().map(|view| view.address.to_string()),
            peer: Some(peer.host.ip()),
            transport: transport.map(|(name, _)| name.into()),
            mtu: transport.and_then(|(_, mtu)| mtu).map(|mtu| mtu as u32),
            ..entry(address, state)
        }
    })
}
