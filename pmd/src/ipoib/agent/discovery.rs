//! SIDR lookups, and the path to each peer.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use bnxt_driver::Route;
use bnxt_fabric::{Path, PathState, Services};
use bnxt_ibcm::{LookupAnswer, LookupError, LookupId, LookupStatus, LookupToken, Owner};
use bnxt_ipoib::private_data::DISCOVERY_SERVICE;
use bnxt_ipoib::{Gid, Q_KEY};

use super::{Agent, count_refusal};

/// The most lookups at once of hosts that are not peers, but have sent as if they were.
const MAX_STRANGER_LOOKUPS: usize = 64;
/// How often paths that are missing or stale are asked for again.
const PATH_INTERVAL: Duration = Duration::from_millis(20);

pub(super) struct Discovery {
    /// At most one for each host; the manager repeats it.
    lookups: BTreeMap<Gid, LookupId>,
    /// Every peer, with the latest path that it has had.
    paths: BTreeMap<Gid, Option<Path>>,
    /// Where each peer was last reached, even while it has no path.
    routes: BTreeMap<Gid, Route>,
    /// Peers that have just been found, whose path is asked for on every turn.
    awaited: BTreeSet<Gid>,
    /// Those of them that have got their path in this turn.
    pub found: Vec<Gid>,
    next_refresh: Instant,
}

impl Discovery {
    pub fn new(now: Instant) -> Self {
        Self {
            lookups: BTreeMap::new(),
            paths: BTreeMap::new(),
            routes: BTreeMap::new(),
            awaited: BTreeSet::new(),
            found: Vec::new(),
            next_refresh: now,
        }
    }

    pub fn path(&self, host: Gid) -> Option<&Path> {
        self.paths.get(&host)?.as_ref()
    }

    pub fn forget(&mut self, services: &mut Services, host: Gid) {
        self.paths.remove(&host);
        self.routes.remove(&host);
        self.awaited.remove(&host);
        self.cancel_lookup(services, host);
    }

    fn cancel_lookup(&mut self, services: &mut Services, host: Gid) {
        if let Some(lookup) = self.lookups.remove(&host) {
            services.cm.cancel_lookup(lookup);
        }
    }
}

impl Agent {
    pub(super) fn probe(&mut self, services: &mut Services, host: Gid) {
        if self.link.is_peer(host) {
            self.track_path(services, host);
        } else if self
            .discovery
            .lookups
            .keys()
            .filter(|&&host| !self.link.is_peer(host))
            .count()
            >= MAX_STRANGER_LOOKUPS
        {
            return;
        }
        if !self.discovery.lookups.contains_key(&host) {
            let record = self.link.config().record.encode();
            match services.cm.lookup(
                Owner::of::<Agent>(),
                host.ip(),
                DISCOVERY_SERVICE,
                &record,
                services.now,
            ) {
                Ok(lookup) => drop(self.discovery.lookups.insert(host, lookup)),
                Err(reason) => tracing::debug!("probing {}: {reason}", host.ip()),
            }
        }
    }

    pub(super) fn on_lookup(
        &mut self,
        services: &mut Services,
        host: Gid,
        token: LookupToken,
        service_id: u64,
        data: &[u8],
    ) {
        if service_id != DISCOVERY_SERVICE {
            return services.cm.refuse_lookup(token, LookupStatus::UNSUPPORTED);
        }
        if let Err(refusal) = self.link.host_heard(host, data, services.now) {
            return count_refusal(services, refusal);
        }
        let record = &self.link.config().record;
        let answer = LookupAnswer {
            qpn: record.resolver_qpn,
            qkey: Q_KEY,
            private_data: record.encode(),
        };
        if let Err(reason) = services.cm.answer_lookup(token, &answer) {
            tracing::debug!("answering the probe of {}: {reason}", host.ip());
        }
    }

    pub(super) fn on_lookup_done(
        &mut self,
        services: &Services,
        host: Gid,
        result: Result<LookupAnswer, LookupError>,
    ) {
        self.discovery.lookups.remove(&host);
        if let Ok(answer) = result
            && let Err(refusal) = self
                .link
                .host_heard(host, &answer.private_data, services.now)
        {
            count_refusal(services, refusal);
        }
    }

    /// A peer has been found, or has changed: the link must hear as soon as there is a path.
    pub(super) fn await_path(&mut self, services: &mut Services, host: Gid) {
        self.discovery.awaited.insert(host);
        self.track_path(services, host);
    }

    pub(super) fn refresh_paths(&mut self, services: &mut Services) {
        let discovery = &mut self.discovery;
        let mut due: Vec<_> = discovery.awaited.iter().copied().collect();
        if services.now >= discovery.next_refresh {
            discovery.next_refresh = services.now + PATH_INTERVAL;
            let lacking = discovery
                .paths
                .iter()
                .filter(|(_, path)| path.as_ref().is_none_or(Path::is_stale));
            due.extend(lacking.map(|(&host, _)| host));
        }
        due.into_iter()
            .for_each(|host| self.track_path(services, host));
    }

    /// Keeps a path to `host` from now on, and gets a new one if that is due.
    pub(super) fn track_path(&mut self, services: &mut Services, host: Gid) {
        let held = self.discovery.paths.entry(host).or_default();
        if held.as_ref().is_some_and(|path| !path.is_stale())
            && !self.discovery.awaited.contains(&host)
        {
            return;
        }
        match services.path(host.ip()) {
            PathState::Pending => return,
            // The next refresh asks again.
            PathState::Failed(_) => *held = None,
            PathState::Ready(path) => {
                let route = path.route();
                *held = Some(path);
                let old_route = self.discovery.routes.insert(host, route);
                if old_route.is_some_and(|old| old != route) {
                    // Its repeats are too far apart to find the new machine soon.
                    self.discovery.cancel_lookup(services, host);
                    self.link.path_changed(host, services.now);
                }
                self.link.path_ready(host, services.now);
                if self.discovery.awaited.contains(&host) {
                    self.discovery.found.push(host);
                }
            }
        }
        self.discovery.awaited.remove(&host);
    }
}
