//! Puts the addresses and routes of the settings on the interface.

use std::collections::BTreeMap;
use std::fs;
use std::net::IpAddr;

use anyhow::{Error, Result, anyhow};
use ipnet::IpNet;
use nix::errno::Errno;
use pmd::Cidr;

use super::kernel::{Item, Link, is};
use super::netlink::Netlink;
use crate::daemon::settings::Settings;

/// What the settings ask of the interface.
#[derive(Clone, Debug)]
pub(super) struct Setup {
    pub addresses: Vec<Cidr>,
    pub routers: BTreeMap<IpNet, IpAddr>,
}

impl Setup {
    pub(super) fn new(settings: &Settings) -> Self {
        let net = |range: Cidr| IpNet::new_assert(range.addr(), range.prefix_len()).trunc();
        // Of two routes for one range, the first counts.
        let routes = settings.routes.iter().rev();
        Self {
            addresses: settings.ipoib.clone(),
            routers: routes
                .map(|&(range, router)| (net(range), router))
                .collect(),
        }
    }

    /// Addresses come first, since they lead to the routers.
    pub(super) fn items(&self) -> impl Iterator<Item = Item> {
        let routes = self.routers.iter();
        let addresses = self.addresses.iter().copied().map(Item::Address);
        addresses.chain(routes.map(|(&range, &router)| Item::Route(range, router)))
    }

    fn has(&self, item: Item) -> bool {
        match item {
            Item::Address(address) => self.addresses.contains(&address),
            Item::Route(range, router) => self.routers.get(&range) == Some(&router),
        }
    }

    /// Readies an interface that has just been opened, as far as this process may.
    pub(super) fn bring_up(&self, netlink: &mut Netlink, link: &Link, mtu: usize) -> Result<()> {
        let name = &link.name;
        match netlink.bring_up(link.index, mtu) {
            Err(reason) if is(&reason, Errno::EPERM) => return Ok(()),
            done => {
                done.map_err(|reason| anyhow!("bringing {name} up with MTU {mtu}: {reason}"))?
            }
        }
        // Otherwise removing an address removes the others of its subnet. Where /proc/sys is
        // read-only, `install` puts ours back.
        let promotion = format!("/proc/sys/net/ipv4/conf/{name}/promote_secondaries");
        let _ = fs::write(promotion, "1");
        self.install(netlink, link)
    }

    /// Adds whatever is missing and may be added, and gives the first error.
    pub(super) fn install(&self, netlink: &mut Netlink, link: &Link) -> Result<()> {
        let add = |item| match netlink.set(link.index, item, true) {
            Err(reason) if !is(&reason, Errno::EPERM) => Err(explain(link, item, true, reason)),
            _ => Ok(()),
        };
        self.items().map(add).fold(Ok(()), Result::and)
    }

    /// Goes from `self` to `new` and then calls `commit`, or fails and undoes it all.
    ///
    /// Additions come first, so that no packet finds neither the old nor the new.
    pub(super) fn change(
        &self,
        new: &Self,
        netlink: &mut Netlink,
        link: &Link,
        commit: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let added = new.items().filter(|&item| !self.has(item));
        let removed = self.items().filter(|&item| !new.has(item));
        let mut steps = (added.map(|item| (item, true))).chain(removed.map(|item| (item, false)));
        let mut done = Vec::new();
        let outcome = steps.try_for_each(|(item, is_wanted)| {
            let changed = netlink.set(link.index, item, is_wanted);
            if changed.map_err(|reason| explain(link, item, is_wanted, reason))? {
                done.push((item, is_wanted));
            }
            Ok(())
        });
        outcome.and_then(|()| commit()).inspect_err(|_| {
            for (item, was_wanted) in done.into_iter().rev() {
                // What stays missing is reported as such.
                let _ = netlink.set(link.index, item, !was_wanted);
            }
        })
    }
}

fn explain(link: &Link, item: Item, is_wanted: bool, reason: std::io::Error) -> Error {
    let name = &link.name;
    let step = match is_wanted {
        true => format!("adding {item} to {name}"),
        false => format!("removing {item} from {name}"),
    };
    let remedy = match item {
        _ if is(&reason, Errno::EPERM) => {
            "That needs CAP_NET_ADMIN; change the interface with `ip`"
        }
        Item::Address(address) if address.addr().is_ipv6() => {
            "IPv6 needs an MTU of 1280, and net.ipv6.conf.default.disable_ipv6=0"
        }
        _ => "Check that the interface is up, and compare with `ip address` and `ip route`",
    };
    anyhow!("{step}: {reason}. {remedy}")
}
