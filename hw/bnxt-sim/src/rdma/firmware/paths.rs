//! Commands about source GIDs and address handles.

use std::net::Ipv6Addr;

use bnxt_hsi::rcfw::{AddGid, CreateAh, DeleteGid, DestroyAh, GidEntry, ModifyGid, network};

use super::function::limits;
use super::{Outcome, Refusal, done, require};
use crate::host::Host;
use crate::profile;
use crate::rdma::path::{AddressHandle, Gid, Path, Route, priority_of};
use crate::rdma::qp::Service;
use crate::rdma::{Engine, Shared};

impl Engine {
    pub(super) fn add_gid(&mut self, host: &Host, command: &AddGid) -> Outcome {
        let gid = checked_gid(host, &command.entry)?;
        if self.shared.gids.count() >= host.role.share(profile::MAX_GIDS) as usize {
            return Err(Refusal::FULL);
        }
        done(self.shared.gids.insert(gid))
    }

    pub(super) fn modify_gid(&mut self, host: &Host, command: &ModifyGid) -> Outcome {
        let (index, gid) = (command.gid_index.get(), checked_gid(host, &command.entry)?);
        *self
            .shared
            .gids
            .get_mut(index.into())
            .ok_or_else(|| Refusal::unknown("GID", index))? = gid;
        let connections = self.qps.iter_mut().filter_map(|qp| match &mut qp.service {
            Service::Connected(connection) => Some(&mut connection.path),
            Service::Closed | Service::Datagram { .. } => None,
        });
        let paths = self
            .shared
            .ahs
            .iter_mut()
            .map(|ah| &mut ah.path)
            .chain(connections);
        paths
            .filter(|path| path.route.gid_index == index)
            .for_each(|path| *path = Path::new(path.route, &gid));
        done(index)
    }

    /// Linux deletes a GID as soon as its address goes, whatever still uses it.
    pub(super) fn delete_gid(&mut self, command: &DeleteGid) -> Outcome {
        let index = command.gid_index.get();
        self.shared
            .gids
            .remove(index.into())
            .ok_or_else(|| Refusal::unknown("GID", index))?;
        done(index)
    }

    pub(super) fn create_ah(&mut self, host: &Host, command: &CreateAh) -> Outcome {
        let route = Route {
            gid_index: command.sgid_index.get(),
            destination: command.dgid.into(),
            destination_mac: command.dest_mac,
            traffic_class: command.traffic_class,
            priority: priority_of(host, command.traffic_class),
            hop_limit: command.hop_limit,
            flow_label: command.dest_vlan_id_flow_label.get() & CreateAh::FLOW_LABEL_MASK,
            entropy: 0,
        };
        let path = checked_path(host, &self.shared, route, command.network)?;
        if self.shared.ahs.count() >= limits(host)?.ahs as usize {
            return Err(Refusal::FULL);
        }
        done(self.shared.ahs.insert(AddressHandle {
            pd: command.pd_id.get(),
            path,
        }))
    }

    pub(super) fn destroy_ah(&mut self, command: &DestroyAh) -> Outcome {
        let id = command.ah_id.get();
        self.shared
            .ahs
            .remove(id)
            .ok_or_else(|| Refusal::unknown("address handle", id))?;
        done(id)
    }
}

fn checked_gid(host: &Host, entry: &GidEntry) -> Result<Gid, Refusal> {
    let gid = Gid::new(host, entry);
    let mut reversed = gid.address.octets();
    reversed.reverse();
    require!(
        Ipv6Addr::from(reversed).to_ipv4_mapped().is_none(),
        "the GID {} is not reversed",
        Ipv6Addr::from(reversed)
    );
    // A driver may choose another address, but not this one with its bytes in wire order.
    require!(
        gid.mac == host.mac || entry.src_mac != host.mac,
        "the MAC address's byte pairs are not swapped"
    );
    Ok(gid)
}

pub(super) fn checked_path(
    host: &Host,
    shared: &Shared,
    mut route: Route,
    kind: u8,
) -> Result<Path, Refusal> {
    let source = shared
        .gids
        .get(route.gid_index.into())
        .ok_or_else(|| Refusal::unknown("GID", route.gid_index))?;
    if kind == network::ROCE_V1 {
        return Err(Refusal::NOT_IMPLEMENTED);
    }
    let kind_of = |gid: Ipv6Addr| {
        gid.to_ipv4_mapped()
            .map_or(network::IPV6, |_| network::IPV4)
    };
    require!(
        kind_of(source.address) == kind && kind_of(route.destination) == kind,
        "network type {kind} does not lead from {} to {}",
        source.address,
        route.destination
    );
    route.traffic_class |= host.parent.map_or(shared.ecn, |pf| pf.ecn);
    Ok(Path::new(route, source))
}
