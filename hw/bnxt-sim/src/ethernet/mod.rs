//! The Ethernet rings.

mod offload;
mod receive;
mod steering;
mod transmit;

use std::collections::VecDeque;

use bnxt_hsi::cqe::{Notification, notification};
use bnxt_hsi::doorbell::{Doorbell, Kind};
use bnxt_hsi::l2::ENTRY_SIZE;
use bnxt_hsi::regs::Chip;
use zerocopy::transmute;

pub(crate) use steering::{Classes, Filter, Vnic};

use crate::host::{Host, Ring, Table};
use crate::profile;
use crate::role::Role;

const ADDRESSES: usize = 12;
const HEADER: usize = ADDRESSES + 2;
const VLAN_TAG: usize = 4;
/// What a frame may have on top of the MTU.
pub(crate) const LARGEST_HEADER: usize = HEADER + VLAN_TAG;
const TPID_8021Q: u16 = 0x8100;
const TPID_8021AD: u16 = 0x88a8;
pub(crate) const VLAN_ID_MASK: u16 = 0x0fff;
const TOGGLES: u8 = 4;

pub(crate) struct CompletionRing {
    ring: Ring,
    pub nq: u16,
    handle: u64,
    is_armed: bool,
    /// That of the last notification.
    toggle: u8,
}

impl CompletionRing {
    pub fn new(ring: Ring, nq: u16, handle: u64) -> Self {
        Self {
            ring,
            nq,
            handle,
            is_armed: false,
            toggle: 0,
        }
    }

    pub fn post(&mut self, host: &mut Host, entries: &[[u8; ENTRY_SIZE]]) {
        self.ring.post(&mut host.memory, entries);
        self.notify_if_due(host);
    }

    fn doorbell(&mut self, host: &mut Host, doorbell: Doorbell) {
        self.ring
            .ring(&mut host.memory, doorbell, host.chip == Chip::P7);
        // Arming with an old toggle is a doorbell that a notification has overtaken.
        self.is_armed |= doorbell.kind() == Kind::CqArmAll && doorbell.toggle() == self.toggle;
        self.notify_if_due(host);
    }

    fn notify_if_due(&mut self, host: &mut Host) {
        if !self.is_armed || self.ring.pending() == 0 {
            return;
        }
        self.is_armed = false;
        if host.chip == Chip::P7 {
            self.toggle = (self.toggle + 1) % TOGGLES;
        }
        let entry = Notification {
            type_toggle: notification::CQ | self.toggle << notification::TOGGLE_SHIFT,
            handle_low: (self.handle as u32).into(),
            handle_high: ((self.handle >> u32::BITS) as u32).into(),
            ..Notification::default()
        };
        host.notify(self.nq, transmute!(entry));
    }
}

pub(crate) struct TxRing {
    pub ring: Ring,
    pub completion_ring: u16,
    pub stat_context: u32,
    /// A bad descriptor stops a ring for good.
    pub is_halted: bool,
}

/// A receive ring, or an aggregation ring that extends one.
pub(crate) struct RxRing {
    pub ring: Ring,
    pub stat_context: u32,
    pub buffer_size: u16,
    /// Bytes to skip at the start of a frame's first buffer.
    pub padding: u16,
    /// For an aggregation ring, its receive ring.
    pub extends: Option<u16>,
}

pub(crate) struct Ethernet {
    pub completion_rings: Table<CompletionRing>,
    pub tx_rings: Table<TxRing>,
    pub rx_rings: Table<RxRing>,
    pub vnics: Table<Vnic>,
    pub rss_contexts: Table<()>,
    pub filters: Table<Filter>,
    /// Frames that have left their descriptors and wait for the wire.
    outgoing: VecDeque<Vec<u8>>,
    may_have_frames: bool,
}

impl Ethernet {
    pub fn new(role: Role) -> Self {
        Self {
            completion_rings: role.table(profile::FIRST_COMPLETION_RING_ID, profile::MAX_RINGS),
            tx_rings: role.table(profile::FIRST_TX_RING_ID, profile::MAX_RINGS),
            rx_rings: role.table(profile::FIRST_RX_RING_ID, profile::MAX_RINGS),
            vnics: role.table(profile::FIRST_VNIC_ID, profile::MAX_VNICS),
            rss_contexts: role.table(profile::FIRST_RSS_CONTEXT_ID, profile::MAX_VNICS),
            filters: role.table(profile::FIRST_FILTER_ID, profile::MAX_FILTERS),
            outgoing: VecDeque::new(),
            may_have_frames: false,
        }
    }

    /// Whether frames wait for the wire.
    pub fn has_frames(&self) -> bool {
        self.may_have_frames
    }

    pub fn doorbell(&mut self, host: &mut Host, doorbell: Doorbell) -> Result<(), &'static str> {
        let (id, has_epoch) = (doorbell.xid(), host.chip == Chip::P7);
        match doorbell.kind() {
            Kind::Sq => {
                if let Some(tx) = self.tx_rings.doorbell_target(id)? {
                    tx.ring.ring(&mut host.memory, doorbell, has_epoch);
                    self.may_have_frames = true;
                }
            }
            Kind::Srq => {
                if let Some(rx) = self.rx_rings.doorbell_target(id)? {
                    rx.ring.ring(&mut host.memory, doorbell, has_epoch);
                }
            }
            Kind::Cq | Kind::CqArmAll => {
                if let Some(completions) = self.completion_rings.doorbell_target(id)? {
                    completions.doorbell(host, doorbell);
                }
            }
            _ => return Err("is of a kind that no Ethernet ring takes"),
        }
        Ok(())
    }
}

/// The big-endian field at `offset`, if the frame is long enough.
fn field(frame: &[u8], offset: usize) -> Option<u16> {
    frame
        .get(offset..)?
        .first_chunk()
        .copied()
        .map(u16::from_be_bytes)
}

/// The TPID and TCI of a frame's outer VLAN tag.
fn vlan_tag(frame: &[u8]) -> Option<(u16, u16)> {
    let tpid = field(frame, ADDRESSES).filter(|tpid| matches!(*tpid, TPID_8021Q | TPID_8021AD))?;
    Some((tpid, field(frame, HEADER)?))
}

fn insert_tag(frame: &mut Vec<u8>, tpid: u16, tci: u16) {
    frame.splice(
        ADDRESSES..ADDRESSES,
        [tpid, tci].into_iter().flat_map(u16::to_be_bytes),
    );
}
