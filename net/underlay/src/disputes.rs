//! Telling an address that has moved from one that two hosts use.
//!
//! When a second host claims an address, every claimant is asked for it until only one answers.
//! Both links use this: an `Owner` is an Ethernet address on one, and a GID on the other.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

const ASK_INTERVAL: Duration = Duration::from_millis(250);
/// A claimant that has been silent for this long has let the address go.
const SILENCE_LIMIT: Duration = Duration::from_secs(1);
/// A moving address may have two owners for this long without being called a duplicate.
const HANDOVER_LIMIT: Duration = Duration::from_secs(1);
const MAX_DISPUTES: usize = 256;
const MAX_CLAIMANTS: usize = 4;

/// What the holder of [`Disputes`] must do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step<Owner> {
    /// Ask this host alone whether it has the address.
    Ask(IpAddr, Owner),
    /// A claimant has let go, and these remain, the newest last. There is at least one.
    Remaining(IpAddr, Vec<Owner>),
}

/// The addresses that more than one host has claimed.
#[derive(Debug)]
pub struct Disputes<Owner> {
    this_host: Owner,
    open: BTreeMap<IpAddr, Dispute<Owner>>,
}

#[derive(Debug)]
struct Dispute<Owner> {
    /// Each with the time of its latest claim.
    claimants: Vec<(Owner, Instant)>,
    since: Instant,
    next_ask: Instant,
}

impl<Owner: Copy + Eq> Disputes<Owner> {
    /// None yet, as seen by `this_host`.
    pub fn new(this_host: Owner) -> Self {
        Self {
            this_host,
            open: BTreeMap::new(),
        }
    }

    /// Notes that `claimant` says it has `ip`, which `holder` was thought to have. Returns whether
    /// it is a newcomer: neither the holder nor a known claimant.
    pub fn claim(&mut self, ip: IpAddr, holder: Owner, claimant: Owner, now: Instant) -> bool {
        if holder != claimant && self.open.len() < MAX_DISPUTES {
            self.open.entry(ip).or_insert_with(|| Dispute {
                claimants: Vec::new(),
                since: now,
                next_ask: now,
            });
        }
        let Some(Dispute { claimants, .. }) = self.open.get_mut(&ip) else {
            return holder != claimant;
        };
        let is_known = claimants.iter().any(|&(owner, _)| owner == claimant);
        for owner in [holder, claimant] {
            match claimants.iter().position(|&(known, _)| known == owner) {
                Some(index) if owner == claimant => claimants[index].1 = now,
                None if claimants.len() < MAX_CLAIMANTS => claimants.push((owner, now)),
                _ => {}
            }
        }
        holder != claimant && !is_known
    }

    /// Runs the timers. `owns` says whether this host still has an address.
    pub fn tick(&mut self, now: Instant, owns: impl Fn(IpAddr) -> bool) -> Vec<Step<Owner>> {
        let mut steps = Vec::new();
        self.open.retain(|&ip, dispute| {
            if now < dispute.next_ask {
                return true;
            }
            dispute.next_ask = now + ASK_INTERVAL;
            let before = dispute.claimants.len();
            dispute.claimants.retain_mut(|(owner, heard)| {
                if *owner == self.this_host {
                    *heard = now;
                    return owns(ip);
                }
                now < *heard + SILENCE_LIMIT
            });
            let owners: Vec<_> = dispute.claimants.iter().map(|&(owner, _)| owner).collect();
            let goes_on = owners.len() > 1;
            let asked = owners
                .iter()
                .filter(|&&owner| goes_on && owner != self.this_host);
            steps.extend(asked.map(|&owner| Step::Ask(ip, owner)));
            if (1..before).contains(&owners.len()) {
                steps.push(Step::Remaining(ip, owners));
            }
            goes_on
        });
        steps
    }

    /// When [`tick`](Self::tick) next has work.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.open.values().map(|dispute| dispute.next_ask).min()
    }

    /// The addresses that several hosts go on answering for, with those hosts.
    pub fn duplicates(&self) -> impl Iterator<Item = (IpAddr, Vec<Owner>)> {
        self.open.iter().filter_map(|(&ip, dispute)| {
            let claimants = dispute.claimants.iter();
            let lasting = claimants.filter(|(_, heard)| *heard >= dispute.since + HANDOVER_LIMIT);
            let owners: Vec<_> = lasting.map(|&(owner, _)| owner).collect();
            (owners.len() > 1).then_some((ip, owners))
        })
    }
}
