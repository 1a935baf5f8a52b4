//! The way to each peer: an underlay neighbour and an address handle.
//!
//! RoCE has no subnet administrator to ask, so this stands in for path records.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use bnxt_driver::{AhId, Device, Gid, PdId, Route};
use bnxt_underlay::{Event, Mac, Neighbour, Underlay};

use crate::{Error, ErrorKind};

/// An address handle outlives its last use by this long, since a posted send may still name it.
const LINGER: Duration = Duration::from_secs(10);
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
/// The most paths that exist only to answer someone, so that strangers cannot fill the card.
const MAX_REPLY_PATHS: usize = 256;
/// The most replaced address handles that linger, so that a flapping neighbour cannot either.
const MAX_LINGERING: usize = 1024;

/// Names one opening of one device, within which alone an address handle's number has a meaning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PathsId(u64);

impl PathsId {
    /// That of no device.
    pub const NONE: Self = Self(0);

    fn unique() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(PathsId::NONE.0 + 1);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

/// A lease on the way to a peer. Its address handle stays valid while any clone exists.
#[derive(Clone, Debug)]
pub struct Path(Arc<Lease>);

#[derive(Debug)]
struct Lease {
    route: Route,
    ah: AhId,
    issuer: PathsId,
    stale: AtomicBool,
}

impl Path {
    /// For UD sends.
    #[inline]
    pub fn ah(&self) -> AhId {
        self.0.ah
    }

    /// Where [`ah`](Self::ah) is valid.
    #[inline]
    pub fn issuer(&self) -> PathsId {
        self.0.issuer
    }

    /// For an RC QP.
    pub fn route(&self) -> Route {
        self.0.route
    }

    /// Whether the next hop has moved to another Ethernet address, or the device has closed.
    #[inline]
    pub fn is_stale(&self) -> bool {
        self.0.stale.load(Ordering::Relaxed)
    }

    fn mark_stale(&self) {
        self.0.stale.store(true, Ordering::Relaxed);
    }

    fn is_leased(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}

/// The answer to a request for a path.
#[derive(Clone, Debug)]
pub enum PathState {
    /// The next hop is being asked.
    Pending,
    /// It may be used.
    Ready(Path),
    /// There is none for now. Asking again later may give one.
    Failed(Error),
}

/// Why a path is asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Demand {
    /// A client deals with this peer.
    Wanted,
    /// A management datagram is to go there, perhaps only a refusal.
    Reply,
}

struct Entry {
    demand: Demand,
    path: Option<Path>,
    last_used: Instant,
}

impl Entry {
    /// Takes the path out, marked stale, if it leads to another Ethernet address than `mac`.
    fn retire_unless_at(&mut self, mac: Mac, now: Instant) -> Option<(Path, Instant)> {
        let moved = self.path.take_if(|path| path.route().next_hop != mac)?;
        moved.mark_stale();
        Some((moved, now))
    }
}

pub(crate) struct Paths {
    pub id: PathsId,
    pub underlay: Underlay,
    pd: PdId,
    gid: Gid,
    entries: BTreeMap<IpAddr, Entry>,
    reply_paths: usize,
    /// Replaced paths, with their last use.
    lingering: Vec<(Path, Instant)>,
    next_sweep: Instant,
    has_news: bool,
}

impl Paths {
    pub(crate) fn new(underlay: Underlay, pd: PdId, gid: Gid, now: Instant) -> Self {
        let (entries, lingering) = Default::default();
        Self {
            id: PathsId::unique(),
            underlay,
            pd,
            gid,
            entries,
            reply_paths: 0,
            lingering,
            next_sweep: now,
            has_news: false,
        }
    }

    pub(crate) fn get(
        &mut self,
        peer: IpAddr,
        demand: Demand,
        device: &mut Device,
        now: Instant,
    ) -> PathState {
        let known = self.entries.get(&peer).map(|entry| entry.demand);
        match (known, demand) {
            (None, Demand::Reply) if self.reply_paths == MAX_REPLY_PATHS => {
                let message = "too many strangers are being answered";
                return PathState::Failed(Error::new(ErrorKind::Exhausted, message));
            }
            (None, Demand::Reply) => self.reply_paths += 1,
            (Some(Demand::Reply), Demand::Wanted) => self.reply_paths -= 1,
            _ => {}
        }
        let entry = self.entries.entry(peer).or_insert(Entry {
            demand,
            path: None,
            last_used: now,
        });
        entry.last_used = now;
        if demand == Demand::Wanted {
            entry.demand = demand;
        }
        let next_hop = match self.underlay.resolve(peer, now) {
            Ok(Some(mac)) => mac,
            Ok(None) => return PathState::Pending,
            Err(reason) => return PathState::Failed(unreachable(reason)),
        };
        self.lingering.extend(entry.retire_unless_at(next_hop, now));
        if entry.path.is_none() && self.lingering.len() < MAX_LINGERING {
            let route = Route::new(self.gid, peer, next_hop);
            match device.create_ah(self.pd, &route) {
                Ok(ah) => {
                    entry.path = Some(Path(Arc::new(Lease {
                        route,
                        ah,
                        issuer: self.id,
                        stale: false.into(),
                    })))
                }
                Err(error) => return PathState::Failed(error.into()),
            }
        }
        entry
            .path
            .clone()
            .map_or(PathState::Pending, PathState::Ready)
    }

    /// Does what is due, up to the next wanted peer that has become unreachable.
    pub(crate) fn tick(&mut self, device: &mut Device, now: Instant) -> Option<(IpAddr, Error)> {
        self.underlay.tick(now);
        if now >= self.next_sweep {
            self.next_sweep = now + SWEEP_INTERVAL;
            self.sweep(device, now);
        }
        loop {
            match self.underlay.poll_event()? {
                Event::Resolved { peer, mac } | Event::Changed { peer, mac } => {
                    self.has_news |= self.is_wanted(peer);
                    let entry = self.entries.get_mut(&peer);
                    self.lingering
                        .extend(entry.and_then(|entry| entry.retire_unless_at(mac, now)));
                }
                Event::Unreachable { peer, error } if self.is_wanted(peer) => {
                    self.has_news = true;
                    return Some((peer, unreachable(error)));
                }
                Event::Unreachable { .. } => {}
            }
        }
    }

    /// Whether a wanted peer has answered, or been given up, since the last call.
    pub(crate) fn take_news(&mut self) -> bool {
        std::mem::take(&mut self.has_news)
    }

    /// The underlay neighbours of the peers that we deal with.
    pub(crate) fn neighbours(&self) -> impl Iterator<Item = Neighbour> {
        self.underlay
            .neighbours()
            .filter(|neighbour| self.is_wanted(neighbour.peer))
    }

    fn is_wanted(&self, peer: IpAddr) -> bool {
        self.entries
            .get(&peer)
            .is_some_and(|entry| entry.demand == Demand::Wanted)
    }

    fn sweep(&mut self, device: &mut Device, now: Instant) {
        let mut keep = |path: Option<&Path>, last_used: &mut Instant| {
            if path.is_some_and(Path::is_leased) {
                *last_used = now;
            }
            let is_recent = now.duration_since(*last_used) < LINGER;
            if let Some(path) = path.filter(|_| !is_recent)
                && let Err(error) = device.destroy_ah(path.ah())
            {
                tracing::warn!("{error}");
            }
            is_recent
        };
        self.lingering
            .retain_mut(|(path, last_used)| keep(Some(path), last_used));
        self.entries.retain(|&peer, entry| {
            let stays = keep(entry.path.as_ref(), &mut entry.last_used);
            if !stays {
                self.underlay.release(peer);
                self.reply_paths -= usize::from(entry.demand == Demand::Reply);
            }
            stays
        });
    }
}

/// An application's leases may outlive the device. Those that linger are stale already.
impl Drop for Paths {
    fn drop(&mut self) {
        let paths = self
            .entries
            .values()
            .filter_map(|entry| entry.path.as_ref());
        paths.for_each(Path::mark_stale);
    }
}

fn unreachable(reason: bnxt_underlay::ResolveError) -> Error {
    use bnxt_underlay::ResolveError;
    let kind = match reason {
        ResolveError::Unreachable { .. } => ErrorKind::TimedOut,
        ResolveError::Full { .. } => ErrorKind::Exhausted,
        ResolveError::NotAHost { .. } | ResolveError::NoRoute { .. } => ErrorKind::InvalidInput,
    };
    Error::new(kind, reason)
}

pub(crate) fn mac_text(mac: Mac) -> String {
    mac.map(|byte| format!("{byte:02x}")).join(":")
}
