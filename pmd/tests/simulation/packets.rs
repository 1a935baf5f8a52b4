//! IP traffic, and the ledger that every packet must be found in.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use bnxt_rig::Host;
use bnxt_sim::wire::{Tap, Verdict};
use pmd::ErrorKind;

use crate::pattern;

const PORT: u16 = 7000;
/// In an untagged RoCEv2 frame over IPv4: the opcode, and in a UD send our UDP port and payload.
const OPCODE_AT: usize = 42;
const PORT_AT: usize = 88;
const PAYLOAD_AT: usize = 94;
const UD_SEND: u8 = 100;

/// One packet that a core took.
#[derive(Clone, Copy, Debug)]
pub struct Sent {
    pub from: usize,
    pub to: usize,
    pub len: usize,
    /// Whether both ends are in connected mode.
    pub reliable: bool,
}

#[derive(Default)]
pub struct Packets {
    /// By id.
    sent: Vec<Sent>,
    received: BTreeSet<u64>,
    repeats: usize,
    /// The latest id that crossed each connection.
    latest: BTreeMap<(usize, usize), u64>,
    /// The ids that a card put on the wire as datagrams, which nothing resends.
    as_datagrams: Arc<Mutex<BTreeSet<u64>>>,
}

/// What was counted, over every life of every host.
#[derive(Clone, Copy, Debug, Default)]
pub struct Drops {
    pub by_hosts: u64,
    pub by_cards_and_wire: u64,
}

impl Packets {
    pub fn tap(&self) -> Tap {
        let seen = Arc::clone(&self.as_datagrams);
        Box::new(move |frame| {
            let is_ours = frame.len() > PAYLOAD_AT
                && frame[OPCODE_AT] == UD_SEND
                && frame[PORT_AT..][..2] == PORT.to_be_bytes();
            if is_ours {
                seen.lock()
                    .unwrap()
                    .extend(pattern::id_of(&frame[PAYLOAD_AT..]));
            }
            Verdict::Pass
        })
    }

    /// The packet's id, unless the core has no room for it.
    pub fn send(&mut self, host: &mut Host, packet: Sent) -> Option<u64> {
        let id = self.sent.len() as u64;
        let to = SocketAddr::new(bnxt_rig::ipoib(packet.to).addr(), PORT);
        // One core for each destination, so that its packets keep their order.
        let core = packet.to % host.cores.len();
        match host.cores[core].send_udp(PORT, to, &pattern::make(id, packet.len)) {
            Ok(()) => self.sent.push(packet),
            Err(error) if error.kind() == ErrorKind::Exhausted => return None,
            Err(error) => panic!("sending {packet:?}: {error}"),
        }
        Some(id)
    }

    pub fn receive(&mut self, index: usize, host: &mut Host) {
        for core in &mut host.cores {
            while let Some(datagram) = core.recv_udp() {
                let id = pattern::id_of(datagram.payload()).expect("a payload holds an id");
                let packet = self.sent[id as usize];
                assert_eq!(packet.to, index, "packet {id} went to the wrong host");
                assert!(
                    datagram.payload() == pattern::make(id, packet.len),
                    "packet {id} is damaged"
                );
                self.repeats += usize::from(!self.received.insert(id));
                if packet.reliable && !self.as_datagrams.lock().unwrap().contains(&id) {
                    let before = self.latest.insert((packet.from, packet.to), id);
                    assert!(before < Some(id), "{packet:?} {id} came after {before:?}");
                }
            }
        }
    }

    pub fn has_arrived(&self, id: u64) -> bool {
        self.received.contains(&id)
    }

    /// The first and last of `ids`, and their number, for each sender and receiver.
    fn by_pair(&self, ids: &[u64]) -> BTreeMap<(usize, usize), (u64, u64, usize)> {
        let mut pairs = BTreeMap::new();
        for &id in ids {
            let Sent { from, to, .. } = self.sent[id as usize];
            let (_, last, count) = pairs.entry((from, to)).or_insert((id, id, 0));
            (*last, *count) = (id, *count + 1);
        }
        pairs
    }

    pub fn totals(&self) -> (usize, usize) {
        (self.sent.len(), self.received.len())
    }

    /// Without faults only our packets are ever dropped, so the books balance to the packet.
    pub fn check_exactly(&self, drops: Drops) {
        let (sent, received) = self.totals();
        assert_eq!(self.repeats, 0);
        assert_eq!(
            (sent - received) as u64,
            drops.by_hosts + drops.by_cards_and_wire,
            "{drops:?}"
        );
    }

    /// With faults, control traffic is dropped too, and a flushed send may yet have arrived. But
    /// the wire excuses only datagrams: any other missing packet needs a drop counted by a host.
    pub fn check_covered(&self, drops: Drops) {
        let datagrams = self.as_datagrams.lock().unwrap();
        let missing = (0..self.sent.len() as u64).filter(|&id| !self.has_arrived(id));
        let (on_wire, in_hosts): (Vec<_>, Vec<_>) = missing.partition(|id| datagrams.contains(id));
        assert!(
            in_hosts.len() as u64 <= drops.by_hosts,
            "{} vanished; {drops:?}",
            in_hosts.len()
        );
        let missing = (on_wire.len() + in_hosts.len()) as u64;
        assert!(
            missing <= drops.by_hosts + drops.by_cards_and_wire,
            "{missing} vanished; {drops:?}; datagrams by sender and receiver: {:?}",
            self.by_pair(&on_wire)
        );
    }
}
