//! Whether the kernel's network depends on a function.

use super::{Function, Host};
use crate::Problem;

/// More layers than the kernel allows over one interface.
const MAX_STACKING: u32 = 8;
/// Every interface that is up has these IPv6 routes: link-local and multicast.
const AUTOMATIC_PREFIXES: [&str; 2] = ["fe80", "ff"];

impl Host {
    /// Refuses a function whose loss could cut this machine off.
    pub(super) fn check_idle(&self, function: &Function) -> Result<(), Problem> {
        let routed = function.interfaces.iter().find_map(|interface| {
            let through = self.routed_interface(interface, MAX_STACKING)?;
            Some(match through == *interface {
                true => format!("{interface}, which is up and has a route"),
                false => format!("{interface}, which carries the routes of {through}"),
            })
        });
        // sysfs hides the interfaces of other namespaces, but not their folder.
        let hidden = function.interfaces.is_empty() && self.has(&function.file("net"));
        let user = match routed {
            Some(user) => user,
            None if hidden => "an interface in another network namespace".to_owned(),
            None => return Ok(()),
        };
        let address = function.address;
        Err(Problem::new(
            format!("{address} is {user}; binding it would end that traffic"),
            "Take the interface down first or, if this machine can do without it, insist",
        )
        .by(format!("sudo pmd-ctl bind {address} --force")))
    }

    /// The interface itself if it has a route, or else a bond, bridge or VLAN over it that has.
    fn routed_interface(&self, interface: &str, layers: u32) -> Option<String> {
        if self.has_route(interface) {
            return Some(interface.to_owned());
        }
        let below_limit = layers.checked_sub(1)?;
        let entries: Vec<String> = self.list(&format!("/sys/class/net/{interface}"));
        let mut uppers = entries
            .iter()
            .filter_map(|entry| entry.strip_prefix("upper_"));
        uppers.find_map(|upper| self.routed_interface(upper, below_limit))
    }

    /// The kernel drops an interface's routes when it goes down.
    fn has_route(&self, interface: &str) -> bool {
        let is_v4 = |route: &str| route.split_whitespace().next() == Some(interface);
        let is_v6 = |route: &str| {
            route.split_whitespace().next_back() == Some(interface)
                && !AUTOMATIC_PREFIXES
                    .iter()
                    .any(|prefix| route.starts_with(prefix))
        };
        self.read("/proc/net/route").lines().any(is_v4)
            || self.read("/proc/net/ipv6_route").lines().any(is_v6)
    }
}
