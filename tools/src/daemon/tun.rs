//! The kernel interface through which ordinary programs use the link.

use std::io;
use std::net::IpAddr;

use anyhow::{Error, Result, anyhow};
use pmd::Cidr;
use route_manager::{Route, RouteManager};
use tun_rs::{DeviceBuilder, SyncDevice};

/// Not the default, so that a route that the operator adds for the same range wins.
const ROUTE_METRIC: u32 = 2000;

/// A TUN interface with a queue for each core. It goes away when this is dropped.
pub(super) struct Tun {
    name: String,
    queues: Vec<SyncDevice>,
}

impl Tun {
    /// Creates the interface and brings it up.
    pub(super) fn create(name: &str, addresses: &[Cidr], mtu: u16, queues: usize) -> Result<Self> {
        let builder = DeviceBuilder::new()
            .name(name)
            .mtu(mtu)
            .multi_queue(queues > 1);
        let create = || {
            let first = builder.build_sync()?;
            let others = (1..queues).map(|_| first.try_clone());
            let mut queues = others.collect::<io::Result<Vec<_>>>()?;
            queues.insert(0, first);
            queues
                .iter()
                .try_for_each(|queue| queue.set_nonblocking(true))?;
            Ok(queues)
        };
        let queues = create().map_err(|reason| explain(name, "creating", reason))?;
        for address in addresses {
            let added = match address.addr() {
                IpAddr::V4(ip) => queues[0].add_address_v4(ip, address.prefix_len()),
                IpAddr::V6(ip) => queues[0].add_address_v6(ip, address.prefix_len()),
            };
            allow_existing(added)
                .map_err(|reason| explain(name, &format!("adding {address} to"), reason))?;
        }
        Ok(Self {
            name: name.to_owned(),
            queues,
        })
    }

    /// Has the kernel send `range` here. The next hop is chosen on our side of the interface.
    pub(super) fn add_route(&self, range: Cidr) -> Result<()> {
        let add = || {
            let network = Route::new(range.addr(), range.prefix_len()).network();
            let route = Route::new(network, range.prefix_len()).with_metric(ROUTE_METRIC);
            RouteManager::new()?.add(&route.with_if_index(self.queues[0].if_index()?))
        };
        allow_existing(add())
            .map_err(|reason| explain(&self.name, &format!("routing {range} to"), reason))
    }

    /// The queue of the core with this index.
    pub(super) fn queue(&self, core: usize) -> &SyncDevice {
        &self.queues[core]
    }
}

/// A persistent interface keeps its addresses and routes from an earlier run.
fn allow_existing(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| match error.kind() {
        io::ErrorKind::AlreadyExists => Ok(()),
        _ => Err(error),
    })
}

fn explain(name: &str, step: &str, reason: io::Error) -> Error {
    let remedy = match reason.kind() {
        io::ErrorKind::PermissionDenied => {
            "--tun needs CAP_NET_ADMIN (run as root, or set AmbientCapabilities=CAP_NET_ADMIN in \
             the unit), and an IPv6 address needs net.ipv6.conf.default.disable_ipv6=0"
        }
        io::ErrorKind::NotFound => "Load the driver with `sudo modprobe tun`",
        _ => "If another process or another kind of interface has that name, choose a new one",
    };
    anyhow!("{step} the TUN interface {name}: {reason}. {remedy}")
}
