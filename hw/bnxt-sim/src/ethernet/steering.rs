//! Decides which VNIC, if any, gets a frame.

use bnxt_hsi::hwrm::CfaL2SetRxMaskRequest as RxMask;

use super::{Ethernet, LARGEST_HEADER, vlan_tag};
use crate::host::Traffic;
use crate::wire::Mac;

const DEFAULT_MRU: u16 = 1500 + LARGEST_HEADER as u16;

/// The kinds of traffic that a filter takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Classes {
    pub ethernet: bool,
    pub roce: bool,
}

pub(crate) struct Filter {
    pub address: Mac,
    pub address_mask: Mac,
    /// A VLAN id and its mask; without them any frame matches, tagged or not.
    pub vlan: Option<(u16, u16)>,
    pub classes: Classes,
    pub vnic: u16,
}

impl Filter {
    #[inline]
    fn matches(&self, destination: Mac, frame: &[u8]) -> bool {
        let number = |[a, b, c, d, e, f]: Mac| u64::from_ne_bytes([a, b, c, d, e, f, 0, 0]);
        (number(destination) ^ number(self.address)) & number(self.address_mask) == 0
            && self.vlan.is_none_or(|(id, mask)| {
                vlan_tag(frame).is_some_and(|(_, tag)| (tag ^ id) & mask == 0)
            })
    }
}

pub(crate) struct Vnic {
    /// Its receive ring and that ring's completion ring.
    pub rings: Option<(u16, u16)>,
    pub rss_contexts: Vec<u16>,
    pub mru: u16,
    pub takes_roce: bool,
    pub strips_vlan: bool,
    pub splits_frames: bool,
    pub rx_mask: u32,
    pub multicast: Vec<Mac>,
}

impl Default for Vnic {
    fn default() -> Self {
        Self {
            rings: None,
            rss_contexts: Vec::new(),
            mru: DEFAULT_MRU,
            takes_roce: false,
            strips_vlan: false,
            splits_frames: false,
            rx_mask: 0,
            multicast: Vec::new(),
        }
    }
}

impl Vnic {
    fn mask_admits(&self, destination: Mac) -> bool {
        let has = |bits: u32| self.rx_mask & bits != 0;
        has(RxMask::MASK_PROMISCUOUS)
            || match Cast::of(destination) {
                Cast::Unicast => false,
                Cast::Broadcast => has(RxMask::MASK_BCAST),
                Cast::Multicast => {
                    has(RxMask::MASK_ALL_MCAST)
                        || has(RxMask::MASK_MCAST) && self.multicast.contains(&destination)
                }
            }
    }
}

#[derive(Clone, Copy)]
pub(super) enum Cast {
    Unicast,
    Multicast,
    Broadcast,
}

impl Cast {
    pub fn of(destination: Mac) -> Self {
        match destination {
            [0xff, 0xff, 0xff, 0xff, 0xff, 0xff] => Self::Broadcast,
            [first, ..] if first & 1 == 1 => Self::Multicast,
            _ => Self::Unicast,
        }
    }

    pub fn sent(self) -> Traffic {
        match self {
            Self::Unicast => Traffic::TxUnicast,
            Self::Multicast => Traffic::TxMulticast,
            Self::Broadcast => Traffic::TxBroadcast,
        }
    }

    pub fn received(self) -> Traffic {
        match self {
            Self::Unicast => Traffic::RxUnicast,
            Self::Multicast => Traffic::RxMulticast,
            Self::Broadcast => Traffic::RxBroadcast,
        }
    }
}

#[inline]
pub(super) fn destination_of(frame: &[u8]) -> Mac {
    frame.first_chunk().copied().unwrap_or_default()
}

impl Ethernet {
    /// Whether the RDMA engine may have this frame, should it be RoCE.
    #[inline]
    pub fn admits_roce(&self, frame: &[u8]) -> bool {
        self.filtered_vnic(frame, |classes| classes.roce)
            .is_some_and(|vnic| vnic.takes_roce)
    }

    pub(super) fn vnic_for(&self, frame: &[u8]) -> Option<&Vnic> {
        self.filtered_vnic(frame, |classes| classes.ethernet)
            .or_else(|| {
                let destination = destination_of(frame);
                self.vnics.iter().find(|vnic| vnic.mask_admits(destination))
            })
    }

    #[inline]
    fn filtered_vnic(&self, frame: &[u8], takes: impl Fn(Classes) -> bool) -> Option<&Vnic> {
        let destination = destination_of(frame);
        let mut filters = self.filters.iter();
        let filter =
            filters.find(|filter| takes(filter.classes) && filter.matches(destination, frame))?;
        self.vnics.get(filter.vnic.into())
    }
}
