//! The QPs, listeners and regions that exist, and the traffic with each peer.
//!
//! Whoever makes an object lists it, and keeps the listing for as long as the object lives.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::ops::AddAssign;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};

use crate::hub::lock;

/// With this many peers, those that have no QP left are forgotten.
const MAX_PEERS: usize = 4096;

/// The answer to `pmd-ctl res`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Resources {
    /// By number.
    pub qps: Vec<QpResource>,
    /// By port.
    pub listeners: Vec<ListenerResource>,
    /// Oldest first.
    pub regions: Vec<RegionResource>,
    /// By address.
    pub peers: Vec<PeerResource>,
}

/// Work requests that were posted to send, and receives that have completed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[allow(missing_docs)]
pub struct Traffic {
    pub tx_messages: u64,
    pub tx_bytes: u64,
    pub rx_messages: u64,
    pub rx_bytes: u64,
}

impl AddAssign for Traffic {
    fn add_assign(&mut self, other: Self) {
        self.tx_messages += other.tx_messages;
        self.tx_bytes += other.tx_bytes;
        self.rx_messages += other.rx_messages;
        self.rx_bytes += other.rx_bytes;
    }
}

/// A live queue pair.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct QpResource {
    /// Its number.
    pub qpn: u32,
    /// `rc`, `ud` or `gsi`.
    #[serde(rename = "type")]
    pub kind: String,
    /// As verbs names it, in lower case: `init`, `rts`, `err` and so on.
    pub state: String,
    /// The underlay address of a connection's other end.
    pub peer: Option<IpAddr>,
    /// The QP at that end.
    pub dest_qpn: Option<u32>,
    /// The core that polls it, if one does.
    pub core: Option<usize>,
    /// Filled in from its [`Meter`].
    #[serde(flatten)]
    pub traffic: Traffic,
}

/// A port on which connections are taken.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ListenerResource {
    /// In rdma_cm's TCP port space.
    pub port: u16,
    /// The core that answers, if one does. A shared port is listed for each.
    pub core: Option<usize>,
}

/// Registered memory. Its key is left out, since that is all that a peer needs to reach it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct RegionResource {
    /// In bytes.
    pub size: u64,
    /// Whether peers may read it.
    pub remote_read: bool,
    /// Whether they may write to it.
    pub remote_write: bool,
    /// Whether they may use atomics on it.
    pub remote_atomic: bool,
}

/// The connections with one host, those that have closed included.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PeerResource {
    /// Its underlay address.
    pub address: IpAddr,
    /// How many of its QPs are live.
    pub qps: usize,
    /// Their sum.
    #[serde(flatten)]
    pub traffic: Traffic,
    /// Those that the card counted while we were sending to this host alone.
    pub retransmissions: u64,
    /// Those that it counted while we were sending to others too. It does not say whose they are.
    pub shared_retransmissions: u64,
}

/// One QP's running counts. Only one thread at a time may write them.
#[derive(Debug, Default)]
pub struct Meter([AtomicU64; 4]);

impl Meter {
    /// Counts work requests of the send queue.
    #[inline(always)]
    pub fn sent(&self, messages: u64, bytes: u64) {
        add(&self.0[0], messages);
        add(&self.0[1], bytes);
    }

    /// Counts receives.
    #[inline(always)]
    pub fn received(&self, messages: u64, bytes: u64) {
        add(&self.0[2], messages);
        add(&self.0[3], bytes);
    }

    /// Replaces the counts, for an owner that keeps its own.
    pub fn set(&self, traffic: Traffic) {
        let counts = [
            traffic.tx_messages,
            traffic.tx_bytes,
            traffic.rx_messages,
            traffic.rx_bytes,
        ];
        for (count, value) in self.0.iter().zip(counts) {
            count.store(value, Relaxed);
        }
    }

    fn read(&self) -> Traffic {
        let [tx_messages, tx_bytes, rx_messages, rx_bytes] =
            self.0.each_ref().map(|count| count.load(Relaxed));
        Traffic {
            tx_messages,
            tx_bytes,
            rx_messages,
            rx_bytes,
        }
    }
}

/// With one writer, no locked instruction is needed.
#[inline(always)]
fn add(count: &AtomicU64, more: u64) {
    count.store(count.load(Relaxed).wrapping_add(more), Relaxed);
}

#[derive(Debug, Default)]
struct Peer {
    /// Of the QPs that are gone.
    past: Traffic,
    /// `tx_messages` at the two latest readings of the card's counter, the older first. A lost
    /// packet may be resent in the interval after the one in which it was posted.
    sent_before: [u64; 2],
    retransmissions: u64,
    shared_retransmissions: u64,
}

#[derive(Debug, Default)]
struct Tables {
    last_id: u64,
    qps: BTreeMap<u64, (QpResource, Arc<Meter>)>,
    listeners: BTreeMap<u64, ListenerResource>,
    regions: BTreeMap<u64, RegionResource>,
    peers: BTreeMap<IpAddr, Peer>,
    /// The card's count at the latest reading.
    retransmissions: u64,
    /// Those that it found with no peer sent to. A core may not have published its sends yet.
    unclaimed: u64,
}

impl Tables {
    fn peers(&self) -> BTreeMap<IpAddr, PeerResource> {
        let describe = |(&address, peer): (&IpAddr, &Peer)| {
            let described = PeerResource {
                address,
                qps: 0,
                traffic: peer.past,
                retransmissions: peer.retransmissions,
                shared_retransmissions: peer.shared_retransmissions,
            };
            (address, described)
        };
        let mut peers: BTreeMap<_, _> = self.peers.iter().map(describe).collect();
        for (qp, meter) in self.qps.values() {
            if let Some(peer) = qp.peer.and_then(|address| peers.get_mut(&address)) {
                peer.qps += 1;
                peer.traffic += meter.read();
            }
        }
        peers
    }

    fn meet(&mut self, address: IpAddr) {
        if self.peers.len() >= MAX_PEERS && !self.peers.contains_key(&address) {
            let live: BTreeSet<_> = self.qps.values().filter_map(|(qp, _)| qp.peer).collect();
            self.peers.retain(|address, _| live.contains(address));
        }
        self.peers.entry(address).or_default();
    }
}

/// Where objects are listed. Its lock is for set-up calls and the control thread, not for a poll.
#[derive(Clone, Debug, Default)]
pub struct Inventory(Arc<Mutex<Tables>>);

impl Inventory {
    fn list(&self, insert: impl FnOnce(&mut Tables, u64)) -> Listing {
        let mut tables = lock(&self.0);
        tables.last_id += 1;
        let id = tables.last_id;
        insert(&mut tables, id);
        Listing {
            inventory: self.clone(),
            id,
        }
    }

    /// Lists a QP that has no peer yet. Its traffic is what `meter` counts.
    pub fn list_qp(&self, qp: QpResource, meter: Arc<Meter>) -> Listing {
        self.list(|tables, id| drop(tables.qps.insert(id, (qp, meter))))
    }

    /// Lists a listener.
    pub fn list_listener(&self, listener: ListenerResource) -> Listing {
        self.list(|tables, id| _ = tables.listeners.insert(id, listener))
    }

    /// Lists a region.
    pub fn list_region(&self, region: RegionResource) -> Listing {
        self.list(|tables, id| _ = tables.regions.insert(id, region))
    }

    /// All that is listed.
    pub fn resources(&self) -> Resources {
        let tables = lock(&self.0);
        let metered = |(qp, meter): &(QpResource, Arc<Meter>)| QpResource {
            traffic: meter.read(),
            ..qp.clone()
        };
        let mut resources = Resources {
            qps: tables.qps.values().map(metered).collect(),
            listeners: tables.listeners.values().cloned().collect(),
            regions: tables.regions.values().cloned().collect(),
            peers: tables.peers().into_values().collect(),
        };
        drop(tables);
        resources.qps.sort_by_key(|qp| qp.qpn);
        resources
            .listeners
            .sort_by_key(|listener| (listener.port, listener.core));
        resources
    }

    /// Puts what the card has resent since the last call down to the peers that were sent to. It
    /// keeps one count for the whole function.
    pub(crate) fn note_retransmissions(&self, total: u64) {
        let tables = &mut *lock(&self.0);
        let before = std::mem::replace(&mut tables.retransmissions, total);
        // A device that has been reopened counts from zero.
        let new = total.checked_sub(before).unwrap_or(total);
        let due = new + std::mem::take(&mut tables.unclaimed);
        let totals = tables.peers().into_values();
        let mut active = Vec::new();
        for (peer, now) in tables.peers.values_mut().zip(totals) {
            let [older, newer] = peer.sent_before;
            peer.sent_before = [newer, now.traffic.tx_messages];
            if now.traffic.tx_messages != older {
                active.push(peer);
            }
        }
        match &mut active[..] {
            [] => tables.unclaimed = new,
            [alone] => alone.retransmissions += due,
            several => several
                .iter_mut()
                .for_each(|peer| peer.shared_retransmissions += due),
        }
    }
}

/// Keeps an object listed, until it is dropped.
#[derive(Debug)]
pub struct Listing {
    inventory: Inventory,
    id: u64,
}

impl Listing {
    /// Changes a QP's state.
    pub fn set_state(&self, state: &str) {
        if let Some((qp, _)) = lock(&self.inventory.0).qps.get_mut(&self.id) {
            state.clone_into(&mut qp.state);
        }
    }

    /// Names the other end of a QP's connection.
    pub fn set_peer(&self, address: IpAddr, qpn: u32) {
        let mut tables = lock(&self.inventory.0);
        if let Some((qp, _)) = tables.qps.get_mut(&self.id) {
            (qp.peer, qp.dest_qpn) = (Some(address), Some(qpn));
            tables.meet(address);
        }
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        let mut tables = lock(&self.inventory.0);
        tables.listeners.remove(&self.id);
        tables.regions.remove(&self.id);
        if let Some((qp, meter)) = tables.qps.remove(&self.id)
            && let Some(peer) = qp.peer.and_then(|address| tables.peers.get_mut(&address))
        {
            peer.past += meter.read();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    fn connect(inventory: &Inventory, host: u32) -> (Listing, Arc<Meter>) {
        let meter = Arc::default();
        let listing = inventory.list_qp(QpResource::default(), Arc::clone(&meter));
        listing.set_peer(Ipv4Addr::from_bits(host).into(), 7);
        (listing, meter)
    }

    #[test]
    fn a_peers_traffic_outlives_its_qps() {
        let inventory = Inventory::default();
        let [first, second] = [1, 1].map(|host| connect(&inventory, host));
        first.1.sent(1, 10);
        second.1.sent(2, 20);
        second.1.received(4, 40);
        drop(first);
        let Resources { qps, peers, .. } = inventory.resources();
        assert_eq!(
            (qps.len(), qps[0].traffic.tx_bytes, peers[0].qps),
            (1, 20, 1)
        );
        let expected = Traffic {
            tx_messages: 3,
            tx_bytes: 30,
            rx_messages: 4,
            rx_bytes: 40,
        };
        assert_eq!(peers[0].traffic, expected);
    }

    #[test]
    fn retransmissions_are_a_peers_own_only_while_it_alone_is_sent_to() {
        let inventory = Inventory::default();
        let [first, second, _idle] = [1, 2, 3].map(|host| connect(&inventory, host));
        first.1.sent(1, 1);
        inventory.note_retransmissions(5);
        second.1.sent(1, 1);
        inventory.note_retransmissions(7);
        inventory.note_retransmissions(1);
        inventory.note_retransmissions(9);
        let peers = inventory.resources().peers;
        let counts = peers
            .iter()
            .map(|peer| (peer.retransmissions, peer.shared_retransmissions));
        assert!(counts.eq([(5, 2), (1, 2), (0, 0)]), "{peers:?}");
    }

    #[test]
    fn retransmissions_wait_one_reading_for_the_sends_that_explain_them() {
        let inventory = Inventory::default();
        let (_listing, meter) = connect(&inventory, 1);
        inventory.note_retransmissions(10);
        inventory.note_retransmissions(13);
        meter.sent(1, 1);
        inventory.note_retransmissions(13);
        assert_eq!(inventory.resources().peers[0].retransmissions, 3);
    }

    #[test]
    fn peers_without_qps_are_forgotten_at_the_limit() {
        let inventory = Inventory::default();
        let _lasting = connect(&inventory, 0);
        (1..=MAX_PEERS as u32).for_each(|host| drop(connect(&inventory, host)));
        let peers = inventory.resources().peers;
        assert!(peers.iter().map(|peer| peer.qps).eq([1, 0]));
    }
}
