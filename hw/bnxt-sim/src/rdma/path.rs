//! Source GIDs, and the paths that address handles and connections send on.

use std::net::Ipv6Addr;

use bnxt_hsi::rcfw::GidEntry;
use bnxt_roce::{Envelope, Flow, Network};

use crate::ethernet::VLAN_ID_MASK;
use crate::host::Host;
use crate::wire::Mac;

/// Where a VLAN tag has its priority.
pub(super) const PRIORITY_SHIFT: u32 = 13;
/// Where a traffic class has its DSCP, above the ECN bits.
pub(super) const DSCP_SHIFT: u32 = 2;
pub(super) const ECN_MASK: u8 = (1 << DSCP_SHIFT) - 1;
/// RoCEv2 source ports lie in the dynamic range, and vary so that switches spread flows.
const FIRST_SOURCE_PORT: u16 = 0xc000;
const SOURCE_PORT_BITS: u32 = 14;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Gid {
    pub address: Ipv6Addr,
    pub mac: Mac,
    pub vlan: Option<u16>,
}

impl Gid {
    pub fn new(host: &Host, entry: &GidEntry) -> Self {
        Self {
            address: entry.wire_gid().into(),
            mac: entry.wire_mac(),
            vlan: host.imposed_vlan.or(entry.vlan_id()),
        }
    }

    /// Whether it takes a packet for `address` with this tag. VLAN 0 carries only a priority.
    #[inline(always)]
    pub fn takes(&self, address: Ipv6Addr, tag: Option<u16>) -> bool {
        self.address == address && self.vlan.unwrap_or(0) == tag.unwrap_or(0) & VLAN_ID_MASK
    }
}

/// Where a path leads, as a command gives it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Route {
    pub gid_index: u16,
    pub destination: Ipv6Addr,
    pub destination_mac: Mac,
    pub traffic_class: u8,
    /// For the VLAN tag, if the GID has one.
    pub priority: u8,
    pub hop_limit: u8,
    pub flow_label: u32,
    /// Picks the source port where there is no flow label.
    pub entropy: u32,
}

/// The priority of a datagram, whose address handle names none.
pub(super) fn priority_of(host: &Host, traffic_class: u8) -> u8 {
    host.priorities[usize::from(traffic_class >> DSCP_SHIFT)]
}

pub(super) struct Path {
    pub route: Route,
    pub envelope: Envelope,
    source: Gid,
}

impl Path {
    /// It uses IPv4 if both GIDs are IPv4 addresses.
    pub fn new(route: Route, source: &Gid) -> Self {
        let network = match (
            source.address.to_ipv4_mapped(),
            route.destination.to_ipv4_mapped(),
        ) {
            (Some(source), Some(destination)) => Network::V4 {
                source,
                destination,
                identification: 0,
                dont_fragment: true,
            },
            _ => Network::V6 {
                source: source.address,
                destination: route.destination,
                flow_label: route.flow_label,
            },
        };
        let entropy = if route.flow_label == 0 {
            route.entropy
        } else {
            route.flow_label
        };
        let envelope = Envelope::new(&Flow {
            destination_mac: route.destination_mac,
            source_mac: source.mac,
            vlan: source
                .vlan
                .map(|id| id | u16::from(route.priority) << PRIORITY_SHIFT),
            network,
            traffic_class: route.traffic_class,
            hop_limit: route.hop_limit,
            source_port: FIRST_SOURCE_PORT | (entropy ^ entropy >> SOURCE_PORT_BITS) as u16,
            udp_checksum: 0,
        });
        Self {
            route,
            envelope,
            source: *source,
        }
    }

    /// Its envelope, with the DSCP of `tos` in place of its own.
    #[cold]
    pub fn remarked(&self, host: &Host, tos: u8) -> Envelope {
        let route = Route {
            traffic_class: tos & !ECN_MASK | self.route.traffic_class & ECN_MASK,
            priority: priority_of(host, tos),
            ..self.route
        };
        Self::new(route, &self.source).envelope
    }
}

pub(super) struct AddressHandle {
    pub pd: u32,
    pub path: Path,
}
