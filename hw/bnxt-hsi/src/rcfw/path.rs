//! Commands about source GIDs and address handles.

use super::Header;
use crate::layout::{U16, U32, U64};

/// The kind of packets that an address handle or a QP sends.
pub mod network {
    /// RoCE over Ethernet alone.
    pub const ROCE_V1: u8 = 0;
    /// RoCEv2 over IPv4.
    pub const IPV4: u8 = 2;
    /// RoCEv2 over IPv6.
    pub const IPV6: u8 = 3;
}

crate::layout! {
    /// An entry of the GID table. Use the methods: no field is in wire order.
    pub struct GidEntry: 24 {
        /// With all sixteen bytes reversed.
        gid: [u8; 16],
        /// With each pair of bytes swapped.
        src_mac: [u8; 6],
        vlan: U16,
    }

    /// Adds a source GID. The reply's `xid` is its index.
    pub struct AddGid: 48 { header: Header, entry: GidEntry, ipid: U16, stats_ctx: U16, _pad: U32 }

    /// Replaces a source GID.
    pub struct ModifyGid: 48 {
        header: Header,
        entry: GidEntry,
        ipid: U16,
        gid_index: U16,
        stats_ctx: U16,
        _pad: U16,
    }

    /// Removes a source GID.
    pub struct DeleteGid: 24 { header: Header, gid_index: U16, _pad: [u8; 6] }

    /// Creates an address handle. The reply's `xid` is its id. Addresses are in wire order.
    pub struct CreateAh: 64 {
        header: Header,
        handle: U64,
        dgid: [u8; 16],
        /// One of [`network`].
        network: u8,
        hop_limit: u8,
        sgid_index: U16,
        dest_vlan_id_flow_label: U32,
        pd_id: U32,
        _pad: U32,
        dest_mac: [u8; 6],
        traffic_class: u8,
        enable_cc: u8,
    }

    /// Destroys an address handle.
    pub struct DestroyAh: 24 { header: Header, ah_id: U32, _pad: U32 }
}

impl GidEntry {
    const VLAN_ID_MASK: u16 = 0x0fff;
    const TPID_8100: u16 = 0x1000;
    const VLAN_ENABLE: u16 = 0x8000;

    /// From addresses in wire order. VLAN 0 tags frames with a priority alone.
    pub fn new(mut gid: [u8; 16], mac: [u8; 6], vlan: Option<u16>) -> Self {
        gid.reverse();
        let vlan = vlan.map_or(0, |id| {
            id & Self::VLAN_ID_MASK | Self::TPID_8100 | Self::VLAN_ENABLE
        });
        Self {
            gid,
            src_mac: swap_pairs(mac),
            vlan: vlan.into(),
        }
    }

    /// The GID in wire order.
    pub fn wire_gid(&self) -> [u8; 16] {
        let mut gid = self.gid;
        gid.reverse();
        gid
    }

    /// The source MAC address in wire order.
    pub fn wire_mac(&self) -> [u8; 6] {
        swap_pairs(self.src_mac)
    }

    /// The VLAN of frames from this GID, if they are tagged.
    pub fn vlan_id(&self) -> Option<u16> {
        let vlan = self.vlan.get();
        (vlan & Self::VLAN_ENABLE != 0).then_some(vlan & Self::VLAN_ID_MASK)
    }
}

fn swap_pairs([a, b, c, d, e, f]: [u8; 6]) -> [u8; 6] {
    [b, a, d, c, f, e]
}

impl CreateAh {
    /// The flow label's bits in `dest_vlan_id_flow_label`.
    pub const FLOW_LABEL_MASK: u32 = 0x000f_ffff;
    /// The rest of that field when it names no VLAN; the source GID's then applies.
    pub const NO_DEST_VLAN: u32 = 0xfff0_0000;
}
