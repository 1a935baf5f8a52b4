//! The ports that this process's ids are bound to.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::process;
use std::sync::Mutex;

use super::address::{is_localhost, is_wildcard};
use crate::call::{Result, fail, lock};

/// Linux's default range.
const EPHEMERAL: RangeInclusive<u16> = 32768..=60999;

/// A process, since a child has none of its parent's ports; a port space; and a port.
type Key = (u32, u32, u16);

static BOUND: Mutex<BTreeMap<Key, Vec<Claim>>> = Mutex::new(BTreeMap::new());

/// The addresses for which an id wants a port.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Claim {
    pub ip: IpAddr,
    /// Keeps the IPv6 wildcard from covering IPv4.
    pub is_family_only: bool,
    /// Whether others that say the same may have the port too.
    pub is_shared: bool,
}

impl Claim {
    pub(super) fn covers(&self, ip: IpAddr) -> bool {
        let is_of_family = self.ip.is_ipv4() == ip.is_ipv4();
        match self.ip {
            ours if is_localhost(ours) => is_of_family || !self.is_family_only,
            ours if is_wildcard(ours) => is_of_family || ours.is_ipv6() && !self.is_family_only,
            ours => ours == ip,
        }
    }

    fn excludes(&self, other: &Self) -> bool {
        (self.covers(other.ip) || other.covers(self.ip)) && !(self.is_shared && other.is_shared)
    }
}

/// The hold on a port.
pub(super) struct Port {
    key: Key,
    pub claim: Claim,
}

impl Port {
    /// Takes that port, or any free one for 0.
    pub(super) fn take(space: u32, number: u16, claim: Claim) -> Result<Self> {
        let mut bound = lock(&BOUND);
        let process = process::id();
        let key = if number == 0 {
            // At random, since 127.0.0.1 finds a process on the default wire by its port alone.
            let first =
                fastrand::Rng::with_seed(fastrand::u64(..) ^ u64::from(process)).u16(EPHEMERAL);
            let mut keys = (first..=*EPHEMERAL.end())
                .chain(*EPHEMERAL.start()..first)
                .map(|number| (process, space, number));
            let Some(free) = keys.find(|key| !bound.contains_key(key)) else {
                return fail!(EADDRNOTAVAIL, "every port is taken; destroy some ids");
            };
            free
        } else {
            (process, space, number)
        };
        let claims = bound.entry(key).or_default();
        if let Some(other) = claims.iter().find(|other| other.excludes(&claim)) {
            let taken = SocketAddr::new(other.ip, number);
            return fail!(
                EADDRINUSE,
                "another id is bound to {taken}; choose another port"
            );
        }
        claims.push(claim);
        Ok(Self { key, claim })
    }

    pub(super) fn number(&self) -> u16 {
        self.key.2
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        let mut bound = lock(&BOUND);
        let claims = bound.entry(self.key).or_default();
        if let Some(ours) = claims.iter().position(|claim| *claim == self.claim) {
            claims.swap_remove(ours);
        }
        if claims.is_empty() {
            bound.remove(&self.key);
        }
    }
}
