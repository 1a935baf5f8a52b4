//! The kernel interface through which ordinary programs use the link.
//!
//! The kernel's view of it is the truth. The settings are put on the interface, and the link then
//! follows the interface, whoever changes it. A notification only says what to read again, because
//! the kernel removes some routes without one, and drops notifications when it has too many.

mod kernel;
mod losses;
mod netlink;
mod routes;
mod setup;
mod tun;

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{io, mem};

use anyhow::{Context, Result};
use bnxt_diag::Hub;
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::link::LinkFlags;
use pmd::internal::LinkControl;
use pmd::{Cidr, Stopper};

use super::lock;
use super::settings::Settings;
use kernel::{Item, Link};
use losses::Losses;
use netlink::{Netlink, Notifications};
use routes::{KernelRoute, Mirror};
use setup::Setup;
pub(super) use tun::{Queue, Queues};

/// How often the kernel's counts of losses are read, and whatever has failed is tried again.
const PERIOD: Duration = Duration::from_millis(200);
/// The least time between two readings, which gathers a burst of changes into one.
const GATHER: Duration = Duration::from_millis(5);
/// A dump that races with changes elsewhere can miss a route, so all is read this often anyway.
const REREAD_PERIOD: Duration = Duration::from_secs(60);
/// The pause after a deleted interface could not be made again.
const ATTACH_PAUSE: Duration = Duration::from_secs(1);
/// A warning names this many cases, and counts the rest.
const EXAMPLES: usize = 3;

/// What may differ from the kernel's.
#[derive(Clone, Copy, Default)]
struct Stale {
    addresses: bool,
    routes: bool,
    /// Going down takes an interface's routes and IPv6 addresses, and ours are to come back.
    setup: bool,
}

/// What a warning is about. Each has one at most.
#[derive(Clone, Copy, Debug)]
enum Subject {
    Following,
    Mtu,
    Addresses,
    RouteTable,
    Routes,
    Setup,
}

/// The interface, and the link's copy of it. Dropping it removes the interface, unless persistent.
pub(super) struct Interface {
    name: String,
    index: u32,
    cores: usize,
    queues: Arc<Queues>,
    setup: Setup,
    netlink: Netlink,
    link: LinkControl,
    hub: Arc<Hub>,
    losses: Losses,
    stale: Stale,
    addresses: Vec<Cidr>,
    mirror: Mirror,
    next_attach: Instant,
    routes_read: Instant,
    /// How long that took. As long again passes before the next, however busy a routing daemon is.
    routes_cost: Duration,
}

/// Keeps the link up to date with an [`Interface`].
pub(super) struct Follower(Notifications);

impl Follower {
    pub(super) fn run(mut self, interface: &Mutex<Interface>, stopper: &Stopper) {
        while !stopper.is_stopped() {
            let patience = {
                let mut interface = lock(interface);
                self.0.read(|message| interface.note(message));
                interface.follow();
                interface.patience()
            };
            std::thread::sleep(GATHER);
            self.0.wait(patience);
        }
    }
}

impl Interface {
    /// Opens the interface `name`, puts the settings on it, and has the link follow it once.
    pub(super) fn open(
        name: &str,
        settings: &Settings,
        nic: &pmd::Nic,
        link: LinkControl,
    ) -> Result<(Self, Follower)> {
        let step = "opening a netlink socket, which --tun needs";
        let follower = Follower(Notifications::open().context(step)?);
        let hub = pmd::internal::hub(nic);
        let mut interface = Self {
            name: name.to_owned(),
            index: 0,
            cores: nic.core_count(),
            queues: Arc::default(),
            setup: Setup::new(settings),
            netlink: Netlink::open().context(step)?,
            link,
            losses: Losses::new(&hub),
            hub,
            stale: Stale::default(),
            addresses: Vec::new(),
            mirror: Mirror::default(),
            next_attach: Instant::now(),
            routes_read: Instant::now(),
            routes_cost: Duration::ZERO,
        };
        interface.attach()?;
        interface.follow();
        Ok((interface, follower))
    }

    pub(super) fn queues(&self) -> Arc<Queues> {
        Arc::clone(&self.queues)
    }

    /// Puts new settings on the interface and calls `commit`, or fails and changes nothing.
    pub(super) fn change(
        &mut self,
        settings: &Settings,
        commit: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let new = Setup::new(settings);
        let link = Link {
            index: self.index,
            name: self.name.clone(),
            ..Link::default()
        };
        self.setup.change(&new, &mut self.netlink, &link, commit)?;
        self.setup = new;
        self.stale.setup = true;
        self.routes_cost = Duration::ZERO;
        self.follow();
        Ok(())
    }

    fn attach(&mut self) -> Result<()> {
        let (link, queues) = tun::open(&mut self.netlink, &self.name, self.cores)?;
        let mtu = self.link.max_mtu();
        self.setup.bring_up(&mut self.netlink, &link, mtu)?;
        self.index = link.index;
        self.losses.start_from(link.tx_dropped);
        self.queues.replace(queues);
        self.doubt_all();
        match link.tun.is_some_and(|tun| tun.is_persistent) {
            true => tracing::info!("using the interface {}", link.name),
            false => tracing::info!("created the interface {} with MTU {mtu}", link.name),
        }
        Ok(())
    }

    fn doubt_all(&mut self) {
        (self.stale.addresses, self.stale.routes) = (true, true);
    }

    /// Notes what a notification puts in doubt.
    fn note(&mut self, message: Option<Message>) {
        match message {
            Some(Message::NewLink(link)) if link.header.index != self.index => {}
            Some(Message::NewLink(link)) => {
                self.stale.setup |= !link.header.flags.contains(LinkFlags::Up);
                self.doubt_all();
            }
            Some(Message::NewAddress(address) | Message::DelAddress(address))
                if address.header.index != self.index => {}
            Some(Message::NewAddress(_)) => self.stale.addresses = true,
            Some(Message::NewRoute(route) | Message::DelRoute(route)) => {
                // A route through another interface may have replaced one of ours.
                let is_known = |range| self.mirror.knows(range);
                self.stale.routes = self.stale.routes
                    || KernelRoute::parse(&route, self.index).is_some()
                    || routes::range(&route).is_some_and(is_known);
            }
            _ => self.doubt_all(),
        }
    }

    /// How long there is nothing to do, unless the kernel says so.
    fn patience(&self) -> Duration {
        let until_due = self.routes_cost.saturating_sub(self.routes_read.elapsed());
        match self.stale.routes && !until_due.is_zero() {
            true => until_due.min(PERIOD),
            false => PERIOD,
        }
    }

    fn follow(&mut self) {
        // Asking for the interface also waits for the end of a change that is under way.
        let outcome = self.netlink.link(self.index).and_then(|link| match link {
            Some(link) => self.follow_link(&link),
            None => self.handle_absence(),
        });
        let error = outcome.err();
        if error.as_ref().map(io::Error::kind) != Some(io::ErrorKind::Interrupted) {
            let describe = |error| format!("changes to {} are not followed: {error}", self.name);
            self.warn(Subject::Following, error.map(describe));
        }
    }

    fn follow_link(&mut self, link: &Link) -> io::Result<()> {
        self.name.clone_from(&link.name);
        self.losses.count(&self.hub, link.tx_dropped);
        if link.is_up && mem::take(&mut self.stale.setup) {
            if let Err(error) = self.setup.install(&mut self.netlink, link) {
                tracing::warn!("{error}");
            }
            self.doubt_all();
        }
        if self.routes_read.elapsed() >= REREAD_PERIOD {
            self.doubt_all();
        }
        let was_stale = self.stale.addresses || self.stale.routes;
        if self.stale.addresses {
            self.follow_mtu(link.mtu)?;
            self.addresses = self.netlink.addresses(self.index)?;
            self.stale.addresses = false;
            self.follow_addresses(link.is_up)?;
            let down = || {
                format!(
                    "the interface {} is down; run {}",
                    link.name,
                    self.ip("link set up")
                )
            };
            self.set_outage((!link.is_up).then(down));
        }
        if self.stale.routes && self.routes_read.elapsed() >= self.routes_cost {
            self.follow_routes()?;
        }
        if was_stale && !self.stale.routes {
            self.report_missing(link.is_up);
        }
        Ok(())
    }

    fn follow_mtu(&self, mtu: usize) -> io::Result<()> {
        let most = self.link.max_mtu();
        let too_large = || {
            format!(
                "{} has an MTU of {mtu}, and the link carries {most} at most; run {}",
                self.name,
                self.ip(&format!("link set mtu {most}"))
            )
        };
        self.warn(Subject::Mtu, (mtu > most).then(too_large));
        let updated = self.link.update(|link| link.mtu = Some(mtu.min(most)));
        updated.map_err(io::Error::other)
    }

    /// They are added one by one, so that one that the link refuses costs no other. An interface
    /// that is down answers for none.
    fn follow_addresses(&self, is_up: bool) -> io::Result<()> {
        let wanted = if is_up { &self.addresses[..] } else { &[] };
        let mut kept = Vec::new();
        let updated = self.link.update(|link| {
            link.addresses.retain(|address| wanted.contains(address));
            kept.clone_from(&link.addresses);
        });
        updated.map_err(io::Error::other)?;
        let add = |&address: &Cidr| {
            let error = self
                .link
                .update(|link| link.addresses.push(address))
                .err()?;
            Some(format!("{address}: {error}"))
        };
        let new = wanted.iter().filter(|address| !kept.contains(address));
        let refused: Vec<_> = new.filter_map(add).collect();
        let heading = "has addresses that are not answered for";
        self.warn_of(Subject::Addresses, heading, refused.into_iter());
        Ok(())
    }

    fn follow_routes(&mut self) -> io::Result<()> {
        let start = Instant::now();
        self.mirror = Mirror::of(self.netlink.routes(self.index)?, &self.setup.routers);
        self.stale.routes = false;
        let updated = self.link.update(|link| link.routes = self.mirror.routes());
        (self.routes_read, self.routes_cost) = (Instant::now(), start.elapsed());
        tracing::debug!(
            "read {} routes through {} in {:?}",
            self.mirror.followed.len(),
            self.name,
            self.routes_cost
        );
        let describe =
            |error| format!("the routes through {} are not followed: {error}", self.name);
        self.warn(Subject::RouteTable, updated.err().map(describe));
        let cases = self.mirror.unfollowed.iter();
        let cases = cases.map(|(range, obstacle)| format!("{range}: {obstacle}"));
        self.warn_of(Subject::Routes, "has routes that are not followed", cases);
        Ok(())
    }

    fn report_missing(&self, is_up: bool) {
        let is_missing = |item: &Item| match item {
            Item::Address(address) => !self.addresses.contains(address),
            Item::Route(range, _) => !self.mirror.followed.contains_key(range),
        };
        let missing = self.setup.items().filter(|item| is_up && is_missing(item));
        let cases: Vec<_> = missing
            .map(|item| format!("Run {}", self.ip(&item.command())))
            .collect();
        self.warn_of(
            Subject::Setup,
            "lacks what the settings give it",
            cases.into_iter(),
        );
    }

    /// The interface has been deleted, or moved to another network namespace.
    fn handle_absence(&mut self) -> io::Result<()> {
        let name = self.name.clone();
        for subject in [
            Subject::Mtu,
            Subject::Addresses,
            Subject::Routes,
            Subject::Setup,
        ] {
            self.warn(subject, None);
        }
        if self.queues.are_attached() {
            let route = |(&range, &router)| routes::link_route(range, Some(router));
            let updated = self.link.update(|link| {
                link.addresses.clone_from(&self.setup.addresses);
                link.routes = self.setup.routers.iter().filter_map(route).collect();
            });
            updated.map_err(io::Error::other)?;
            self.set_outage(None);
            return Err(io::Error::other(
                "it is in another network namespace, so the link has the addresses and routes of \
                 the settings; run pmd in that namespace",
            ));
        }
        if self.queues.of_core(0).is_some() {
            tracing::warn!("the interface {name} was deleted; making it again");
            self.queues.replace(Vec::new());
        }
        if Instant::now() < self.next_attach {
            return Ok(());
        }
        if let Err(error) = self.attach() {
            self.next_attach = Instant::now() + ATTACH_PAUSE;
            self.follow_addresses(false)?;
            self.set_outage(Some(format!("the interface {name} was deleted: {error:#}")));
        }
        Ok(())
    }

    /// A command for the operator, of which `arguments` lack only the interface.
    fn ip(&self, arguments: &str) -> String {
        format!(
            "`sudo ip {arguments} dev {}`",
            shell_words::quote(&self.name)
        )
    }

    fn set_outage(&self, reason: Option<String>) {
        if self.hub.set_outage(reason.clone()) {
            match reason {
                Some(reason) => tracing::warn!("{reason}"),
                None => tracing::info!("the interface {} is back", self.name),
            }
        }
    }

    fn warn(&self, subject: Subject, text: Option<String>) {
        if self
            .hub
            .set_warning(&format!("interface {subject:?}"), text.clone())
            && let Some(text) = text
        {
            tracing::warn!("{text}");
        }
    }

    fn warn_of(
        &self,
        subject: Subject,
        heading: &str,
        cases: impl ExactSizeIterator<Item = String>,
    ) {
        let (count, name) = (cases.len(), &self.name);
        let mut examples: Vec<_> = cases.take(EXAMPLES).collect();
        if count > EXAMPLES {
            examples.push(format!("And {} more", count - EXAMPLES));
        }
        let text = || format!("{name} {heading}: {}", examples.join(". "));
        self.warn(subject, (count > 0).then(text));
    }
}
