//! Changing a link while it runs.
//!
//! The caller checks the settings and builds the tables on its own thread. The control thread only
//! picks up the result, and passes it on to the cores.

use std::fmt;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bnxt_diag::control::PeerChange;
use bnxt_fabric::ControlHandle;
use bnxt_ipoib::ip::IPV4_MIN_MTU;
use bnxt_ipoib::link::MAX_PEERS;
use bnxt_ipoib::{Admission, RouteTable, Routes};
use crossbeam_queue::ArrayQueue;

use super::settings::{Underlay, route_error};
use crate::{Cidr, Error, Result};

/// Where packets for a range go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    /// The destinations.
    pub range: Cidr,
    /// A host on the link, of either family. `None` if the destinations are on the link.
    pub router: Option<IpAddr>,
}

/// The settings that can change while a link runs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LinkSettings {
    /// This host's addresses. Their subnets are on the link.
    pub addresses: Vec<Cidr>,
    /// Of several routes for one range, the first counts.
    pub routes: Vec<Route>,
    /// `None` for the largest that the mode and the Ethernet allow.
    pub mtu: Option<usize>,
    /// The listed peers, by underlay address.
    pub peers: Vec<IpAddr>,
    /// The ranges from which other hosts may make contact; if empty, the underlay's subnet.
    pub allowed: Vec<Cidr>,
}

/// Checked settings, in the form that the control thread and the cores use.
#[derive(Clone, Debug)]
pub(super) struct Tables {
    pub routes: Routes,
    pub admission: Admission,
    pub mtu: usize,
}

/// Changes a running link, from any thread. The changes outlast a reopened device.
#[derive(Clone)]
pub struct LinkControl(Arc<Shared>);

impl fmt::Debug for LinkControl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.tables().fmt(f)
    }
}

struct Shared {
    underlay: Underlay,
    max_mtu: usize,
    /// Held for a whole update, which may be long. The control thread never takes it.
    settings: Mutex<LinkSettings>,
    tables: Mutex<Arc<Tables>>,
    found_peers: ArrayQueue<IpAddr>,
    /// To wake it for a change. `None` while the device is closed.
    control_thread: Mutex<Option<ControlHandle>>,
}

impl LinkControl {
    pub(super) fn new(settings: LinkSettings, underlay: Underlay, max_mtu: usize) -> Result<Self> {
        let tables = settings.tables(settings.route_table()?, underlay, max_mtu)?;
        Ok(Self(Arc::new(Shared {
            underlay,
            max_mtu,
            settings: Mutex::new(settings),
            tables: Mutex::new(Arc::new(tables)),
            found_peers: ArrayQueue::new(MAX_PEERS),
            control_thread: Mutex::new(None),
        })))
    }

    /// The settings as they are now.
    pub fn settings(&self) -> LinkSettings {
        lock(&self.0.settings).clone()
    }

    /// The largest MTU that the mode and the Ethernet allow.
    pub fn max_mtu(&self) -> usize {
        self.0.max_mtu
    }

    /// Makes all the changes of `edit`, or fails and makes none.
    ///
    /// They take effect in the control thread's next turn, and each core's next poll after that.
    pub fn update(&self, edit: impl FnOnce(&mut LinkSettings)) -> Result<()> {
        let mut current = lock(&self.0.settings);
        let mut settings = current.clone();
        edit(&mut settings);
        (settings.peers.iter_mut()).for_each(|peer| *peer = peer.to_canonical());
        if settings == *current {
            return Ok(());
        }
        let route_table = if settings.routes == current.routes {
            self.tables().routes.table().clone()
        } else {
            settings.route_table()?
        };
        let tables = settings.tables(route_table, self.0.underlay, self.0.max_mtu)?;
        *lock(&self.0.tables) = Arc::new(tables);
        *current = settings;
        lock(&self.0.control_thread)
            .iter()
            .for_each(ControlHandle::wake);
        Ok(())
    }

    /// Carries out `pmd-ctl peer`, and gives the peers that are listed afterwards.
    pub(crate) fn change_peers(&self, change: &PeerChange) -> Result<Vec<IpAddr>, String> {
        let remove: Vec<_> = change.remove.iter().map(IpAddr::to_canonical).collect();
        let mut outcome = Ok(Vec::new());
        let updated = self.update(|LinkSettings { peers, .. }| {
            if let Some(peer) = remove.iter().find(|peer| !peers.contains(peer)) {
                outcome = Err(format!("{peer} is not listed; see `pmd-ctl peer list`"));
                return;
            }
            peers.retain(|peer| !remove.contains(peer));
            for peer in change.add.iter().map(IpAddr::to_canonical) {
                if !peers.contains(&peer) {
                    peers.push(peer);
                }
            }
            outcome = Ok(peers.clone());
        });
        updated.map_err(|error| error.to_string()).and(outcome)
    }

    /// The peers that the application has yet to hear of as events.
    pub(crate) fn found_peers(&self) -> &ArrayQueue<IpAddr> {
        &self.0.found_peers
    }

    pub(crate) fn set_control_thread(&self, handle: Option<ControlHandle>) {
        *lock(&self.0.control_thread) = handle;
    }

    /// The latest tables. Each update makes a new `Arc`.
    pub(super) fn tables(&self) -> Arc<Tables> {
        Arc::clone(&lock(&self.0.tables))
    }
}

impl LinkSettings {
    fn route_table(&self) -> Result<RouteTable> {
        let routes = self.routes.iter();
        RouteTable::new(routes.map(|route| (route.range.0, route.router))).map_err(route_error)
    }

    pub(super) fn tables(
        &self,
        route_table: RouteTable,
        underlay: Underlay,
        max_mtu: usize,
    ) -> Result<Tables> {
        let nets = |list: &[Cidr]| list.iter().map(|cidr| cidr.0).collect::<Vec<_>>();
        let routes = Routes::new(&nets(&self.addresses), route_table).map_err(route_error)?;
        underlay.check(self)?;
        let mtu = self.mtu.unwrap_or(max_mtu);
        if !(IPV4_MIN_MTU..=max_mtu).contains(&mtu) {
            let message = format!(
                "the IPoIB link cannot have an MTU of {mtu} in this mode and on this Ethernet; \
                 use {IPV4_MIN_MTU} to {max_mtu}"
            );
            return Err(Error::in_setting("mtu", message));
        }
        Ok(Tables {
            routes,
            admission: Admission::new(underlay.ip.0, &self.peers, &nets(&self.allowed)),
            mtu,
        })
    }
}

/// Each value is replaced whole, so it is sound even after a panic.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
