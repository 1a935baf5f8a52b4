//! Source addresses and address handles.

use std::net::{IpAddr, Ipv6Addr};

use bnxt_hsi::rcfw::{AddGid, CreateAh, GidEntry, network};

use super::Device;
use crate::error::at_most;
use crate::firmware::Held;
use crate::{AhId, Error, Gid, PdId, Route};

pub(super) const ECN_BITS: u32 = 2;

/// A route as firmware takes it.
pub(super) struct Path {
    pub(super) network: u8,
    pub(super) dgid: [u8; 16],
    pub(super) traffic_class: u8,
}

impl Device {
    /// Makes `address` one that RoCE packets can come from and go to, until the device is closed.
    pub fn add_gid(&mut self, address: IpAddr) -> Result<Gid, Error> {
        let step = self.firmware.begin("adding a GID");
        if let Some(known) = self.gids.iter().find(|gid| gid.address == address) {
            return Ok(*known);
        }
        let limit = self.attributes.max_gid.get();
        if self.gids.len() >= limit as usize {
            return Err(Error::Exhausted {
                step,
                objects: "GIDs",
                limit,
            });
        }
        let entry = GidEntry::new(gid_of(address), self.info.mac, self.config.tag());
        let index = self
            .firmware
            .command(AddGid {
                entry,
                ..Default::default()
            })?
            .xid
            .get() as u16;
        self.firmware.hold(Held::Gid(index));
        let gid = Gid { index, address };
        self.gids.push(gid);
        Ok(gid)
    }

    /// Adds the link-local address of the MAC. Firmware ties datagram QPs to the first GID.
    pub(super) fn add_default_gid(&mut self) -> Result<Gid, Error> {
        const UNIVERSAL: u8 = 0x02;
        let [a, b, c, d, e, f] = self.info.mac;
        let octets = [
            0xfe,
            0x80,
            0,
            0,
            0,
            0,
            0,
            0,
            a ^ UNIVERSAL,
            b,
            c,
            0xff,
            0xfe,
            d,
            e,
            f,
        ];
        self.add_gid(Ipv6Addr::from(octets).into())
    }

    /// Checks a route.
    pub(super) fn path(&self, route: &Route) -> Result<Path, Error> {
        at_most(
            self.firmware.step,
            "the flow label",
            route.flow_label,
            CreateAh::FLOW_LABEL_MASK,
        )?;
        let network = match (route.source.address, route.destination) {
            (IpAddr::V4(_), IpAddr::V4(_)) => network::IPV4,
            (IpAddr::V6(_), IpAddr::V6(_)) => network::IPV6,
            (source, destination) => {
                return Err(self.firmware.unsupported(
                    format!("{destination} cannot be reached from {source}"),
                    "Use addresses of one family",
                ));
            }
        };
        let traffic_class = route
            .traffic_class
            .unwrap_or(self.config.dscp.unwrap_or(0) << ECN_BITS);
        Ok(Path {
            network,
            dgid: gid_of(route.destination),
            traffic_class,
        })
    }

    /// Creates the handle by which datagrams of that domain's QPs take `route`.
    pub fn create_ah(&mut self, pd: PdId, route: &Route) -> Result<AhId, Error> {
        self.firmware.begin("creating an address handle");
        self.firmware
            .check_room("address handles", Held::Ah(AhId(0)), self.limits.ahs)?;
        let path = self.path(route)?;
        let reply = self.firmware.command(CreateAh {
            dgid: path.dgid,
            network: path.network,
            hop_limit: route.hop_limit,
            sgid_index: route.source.index.into(),
            dest_vlan_id_flow_label: (CreateAh::NO_DEST_VLAN | route.flow_label).into(),
            pd_id: pd.0.into(),
            dest_mac: route.next_hop,
            traffic_class: path.traffic_class,
            ..Default::default()
        })?;
        let ah = AhId(reply.xid.get());
        self.firmware.hold(Held::Ah(ah));
        Ok(ah)
    }
}

fn gid_of(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
        IpAddr::V6(address) => address.octets(),
    }
}
