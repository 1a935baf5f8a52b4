//! Which hosts may use the link.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;

use crate::Gid;

/// The listed peers, and the underlay ranges from which others may make contact.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Admission {
    listed: BTreeSet<Gid>,
    ranges: Vec<IpNet>,
}

impl Admission {
    /// Admits `peers` and `allowed`, or with no such range, `peers` and the underlay's subnet.
    pub fn new(underlay: IpNet, peers: &[IpAddr], allowed: &[IpNet]) -> Self {
        Self {
            listed: peers.iter().map(|&peer| peer.into()).collect(),
            ranges: if allowed.is_empty() {
                vec![underlay]
            } else {
                allowed.to_vec()
            },
        }
    }

    /// Whether anything from `host` may be looked at.
    pub fn admits(&self, host: Gid) -> bool {
        let ip = host.ip();
        self.ranges.iter().any(|range| range.contains(&ip)) || self.listed.contains(&host)
    }

    pub(crate) fn listed(&self) -> &BTreeSet<Gid> {
        &self.listed
    }
}
