//! A learning switch between the ports of one process.
//!
//! Its table is locked only when a port changes destination or source address.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use super::ring::{self, Blocked, Reader, Writer};
use super::{Mac, Stall, lock};

/// Addresses beyond this many are not learned, so frames to them are flooded.
const MAX_ADDRESSES: usize = 65_536;
/// How often a flood yields to a sender that is in the middle of a burst to the same port.
const FLOOD_ATTEMPTS: usize = 1000;

static SWITCHES: Mutex<BTreeMap<String, Weak<Switch>>> = Mutex::new(BTreeMap::new());

type PortId = u64;

#[derive(Default)]
struct Switch {
    table: Mutex<Table>,
    /// Changes whenever a route that some port remembers may have become wrong.
    version: AtomicU64,
}

#[derive(Default)]
struct Table {
    ports: BTreeMap<PortId, Writer>,
    addresses: BTreeMap<Mac, PortId>,
    next_id: PortId,
}

/// Adds a port to the switch called `name`.
pub(super) fn join(name: &str, mac: Mac) -> (Uplink, Reader) {
    let switch = {
        let mut switches = lock(&SWITCHES);
        switches.retain(|_, switch| switch.strong_count() > 0);
        let switch = switches
            .get(name)
            .and_then(Weak::upgrade)
            .unwrap_or_default();
        switches.insert(name.to_owned(), Arc::downgrade(&switch));
        switch
    };
    let (writer, reader) = ring::new();
    let id = {
        let mut table = lock(&switch.table);
        let id = table.next_id;
        table.next_id += 1;
        table.ports.insert(id, writer);
        id
    };
    let mut uplink = Uplink {
        switch,
        id,
        source: mac,
        route: None,
        stalls: BTreeMap::new(),
    };
    uplink.learn(mac);
    (uplink, reader)
}

struct Route {
    destination: Mac,
    version: u64,
    port: PortId,
    writer: Writer,
}

/// A port's way into its switch.
pub(super) struct Uplink {
    switch: Arc<Switch>,
    id: PortId,
    /// The source address that was last learned.
    source: Mac,
    /// Where the last unicast frame went.
    route: Option<Route>,
    /// The ports that were full when last tried.
    stalls: BTreeMap<PortId, Stall>,
}

/// Whether a frame can be sent.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Way {
    /// Its one port has room, so it may be built in place.
    Direct,
    /// It will be flooded or discarded.
    Indirect,
    /// Not now.
    Blocked,
}

impl Uplink {
    /// Whether a frame of `length` bytes can go on with the current burst.
    #[inline(always)]
    pub(super) fn continues_burst(&mut self, destination: Mac, length: usize) -> bool {
        let route = self
            .route
            .as_mut()
            .filter(|route| route.destination == destination);
        route
            .is_some_and(|route| route.writer.has_claim() && route.writer.make_room(length).is_ok())
            && self.stalls.is_empty()
    }

    /// Finds the way for a frame of `length` bytes.
    #[inline]
    pub(super) fn way(&mut self, destination: Mac, length: usize, now: Instant) -> Way {
        self.find_route(destination);
        let Some(route) = &mut self.route else {
            return Way::Indirect;
        };
        match route.writer.make_room(length) {
            Ok(()) => {
                if !self.stalls.is_empty() {
                    self.stalls.remove(&route.port);
                }
                Way::Direct
            }
            Err(Blocked::Full) if self.stalls.entry(route.port).or_default().is_stuck(now) => {
                Way::Indirect
            }
            Err(_) => Way::Blocked,
        }
    }

    /// The ring that [`Way::Direct`] spoke of.
    #[inline]
    pub(super) fn writer(&mut self) -> Option<&mut Writer> {
        self.route.as_mut().map(|route| &mut route.writer)
    }

    /// Copies a frame to its port or to all others. False if one of them missed it, or
    /// there is none.
    pub(super) fn push(&mut self, frame: &[u8]) -> bool {
        let ([destination, source, ..], _) = frame.as_chunks::<6>() else {
            return false;
        };
        if *source != self.source {
            self.learn(*source);
        }
        self.find_route(*destination);
        if let Some(writer) = self.writer() {
            return copy_into(writer, frame);
        }
        // The table is not held meanwhile: a sender that we yield to may need it.
        let others = |(id, writer): (&PortId, &Writer)| (*id != self.id).then(|| writer.clone());
        let writers: Vec<_> = lock(&self.switch.table)
            .ports
            .iter()
            .filter_map(others)
            .collect();
        let has_others = !writers.is_empty();
        writers.into_iter().fold(has_others, |all, mut writer| {
            copy_into(&mut writer, frame) & all
        })
    }

    /// Ends the current burst.
    #[inline]
    pub(super) fn flush(&mut self) {
        if let Some(writer) = self.writer() {
            writer.release();
        }
    }

    #[inline]
    fn find_route(&mut self, destination: Mac) {
        let version = self.switch.version.load(Ordering::Acquire);
        let holds = |route: &Route| route.destination == destination && route.version == version;
        if !self.route.as_ref().is_some_and(holds) {
            self.look_up(destination, version);
        }
    }

    fn look_up(&mut self, destination: Mac, version: u64) {
        self.route = None;
        let table = lock(&self.switch.table);
        self.stalls.retain(|port, _| table.ports.contains_key(port));
        let port = table
            .addresses
            .get(&destination)
            .filter(|port| **port != self.id);
        if let Some((&port, writer)) = port.and_then(|port| table.ports.get_key_value(port)) {
            self.route = Some(Route {
                destination,
                version,
                port,
                writer: writer.clone(),
            });
        }
    }

    fn learn(&mut self, source: Mac) {
        self.source = source;
        let is_group = source[0] & 1 != 0;
        let mut table = lock(&self.switch.table);
        if is_group || table.addresses.len() >= MAX_ADDRESSES {
            return;
        }
        if table
            .addresses
            .insert(source, self.id)
            .is_some_and(|old| old != self.id)
        {
            self.switch.version.fetch_add(1, Ordering::Release);
        }
    }
}

impl Drop for Uplink {
    fn drop(&mut self) {
        let mut table = lock(&self.switch.table);
        table.ports.remove(&self.id);
        table.addresses.retain(|_, port| *port != self.id);
        self.switch.version.fetch_add(1, Ordering::Release);
    }
}

fn copy_into(writer: &mut Writer, frame: &[u8]) -> bool {
    for _ in 0..FLOOD_ATTEMPTS {
        match writer.push(frame) {
            Ok(()) => return true,
            Err(Blocked::Busy) => std::thread::yield_now(),
            Err(Blocked::Full) => break,
        }
    }
    false
}
