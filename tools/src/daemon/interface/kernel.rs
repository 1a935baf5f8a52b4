//! An interface, its addresses and its routes, as the kernel has them.

use std::net::IpAddr;
use std::{fmt, io};

use ipnet::IpNet;
use netlink_packet_core::{NLM_F_CREATE, Nla};
use netlink_packet_route::address::{AddressAttribute, AddressHeaderFlags, AddressMessage};
use netlink_packet_route::link::{
    InfoData, InfoTun, LinkAttribute, LinkFlags, LinkInfo, LinkMessage,
};
use netlink_packet_route::route::{
    RouteAttribute, RouteHeader, RouteMessage, RouteProtocol, RouteType,
};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Message};
use nix::errno::Errno;
use nix::libc::IFF_TUN;
use pmd::Cidr;

use super::netlink::Netlink;
use super::routes::KernelRoute;

/// Not the default, so that a route that the operator adds for the same range wins.
const ROUTE_METRIC: u32 = 2000;
/// Longer IPv4 prefixes have no broadcast address (RFC 3021).
const LONGEST_PREFIX_WITH_BROADCAST: u8 = 30;
const IFLA_TUN_TYPE: u16 = 3;
const IFLA_TUN_PERSIST: u16 = 6;
const IFLA_TUN_MULTI_QUEUE: u16 = 7;
const IFLA_TUN_NUM_QUEUES: u16 = 8;

#[derive(Debug, Default)]
pub(super) struct Link {
    pub index: u32,
    pub name: String,
    pub is_up: bool,
    pub mtu: usize,
    /// Packets that found its queue full.
    pub tx_dropped: u64,
    /// `None` for any other kind of interface.
    pub tun: Option<TunInfo>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct TunInfo {
    pub is_persistent: bool,
    pub is_multi_queue: bool,
    /// Told only if it is multi-queue.
    pub queues: usize,
}

impl From<LinkMessage> for Link {
    fn from(message: LinkMessage) -> Self {
        let mut link = Self {
            index: message.header.index,
            is_up: message.header.flags.contains(LinkFlags::Up),
            ..Self::default()
        };
        for attribute in message.attributes {
            match attribute {
                LinkAttribute::IfName(name) => link.name = name,
                LinkAttribute::Mtu(mtu) => link.mtu = mtu as usize,
                LinkAttribute::Stats64(stats) => link.tx_dropped = stats.tx_dropped,
                LinkAttribute::LinkInfo(infos) => link.tun = infos.iter().find_map(TunInfo::of),
                _ => {}
            }
        }
        link
    }
}

impl TunInfo {
    fn of(info: &LinkInfo) -> Option<Self> {
        let LinkInfo::Data(InfoData::Tun(attributes)) = info else {
            return None;
        };
        let number = |attribute: &InfoTun| {
            let mut bytes = vec![0; attribute.value_len()];
            attribute.emit_value(&mut bytes);
            match bytes[..] {
                [byte] => Some(byte.into()),
                _ => bytes.try_into().ok().map(u32::from_ne_bytes),
            }
        };
        let value = |kind| {
            let found = attributes.iter().find(|attribute| attribute.kind() == kind);
            found.and_then(number).unwrap_or(0)
        };
        (value(IFLA_TUN_TYPE) == IFF_TUN as u32).then(|| Self {
            is_persistent: value(IFLA_TUN_PERSIST) != 0,
            is_multi_queue: value(IFLA_TUN_MULTI_QUEUE) != 0,
            queues: value(IFLA_TUN_NUM_QUEUES) as usize,
        })
    }
}

/// What one setting puts on the interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Item {
    Address(Cidr),
    Route(IpNet, IpAddr),
}

impl Item {
    /// The kernel takes a router of the range's own family. Any other is known to the link alone.
    pub(super) fn kernel_router(range: IpNet, router: IpAddr) -> Option<IpAddr> {
        (range.addr().is_ipv4() == router.is_ipv4()).then_some(router)
    }

    /// The arguments of `ip` that add it, up to the interface.
    pub(super) fn command(self) -> String {
        match self {
            Self::Address(address) => format!("address add {address}"),
            Self::Route(range, router) => match Self::kernel_router(range, router) {
                Some(router) => format!("route add {range} via {router}"),
                None => format!("route add {range}"),
            },
        }
    }
}

impl fmt::Display for Item {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(address) => write!(f, "the address {address}"),
            Self::Route(range, router) => write!(f, "the route to {range} via {router}"),
        }
    }
}

pub(super) fn is(error: &io::Error, errno: Errno) -> bool {
    error.raw_os_error() == Some(errno as i32)
}

fn family(address: IpAddr) -> AddressFamily {
    match address {
        IpAddr::V4(_) => AddressFamily::Inet,
        IpAddr::V6(_) => AddressFamily::Inet6,
    }
}

fn link_message(index: u32, attribute: Option<LinkAttribute>) -> LinkMessage {
    let mut message = LinkMessage::default();
    message.header.index = index;
    message.attributes.extend(attribute);
    message
}

fn address_message(index: u32, address: Cidr) -> AddressMessage {
    let (ip, prefix_len) = (address.addr(), address.prefix_len());
    let mut message = AddressMessage::default();
    message.header.family = family(ip);
    message.header.prefix_len = prefix_len;
    message.header.index = index;
    message.attributes = vec![AddressAttribute::Local(ip), AddressAttribute::Address(ip)];
    if let Ok(IpNet::V4(subnet)) = IpNet::new(ip, prefix_len)
        && prefix_len <= LONGEST_PREFIX_WITH_BROADCAST
    {
        let broadcast = AddressAttribute::Broadcast(subnet.broadcast());
        message.attributes.push(broadcast);
    }
    message
}

fn route_message(index: u32, range: IpNet, router: IpAddr) -> RouteMessage {
    let mut message = RouteMessage::default();
    message.header = RouteHeader {
        address_family: family(range.addr()),
        destination_prefix_length: range.prefix_len(),
        table: RouteHeader::RT_TABLE_MAIN,
        protocol: RouteProtocol::Static,
        kind: RouteType::Unicast,
        ..RouteHeader::default()
    };
    message.attributes = vec![
        RouteAttribute::Destination(range.addr().into()),
        RouteAttribute::Oif(index),
        RouteAttribute::Priority(ROUTE_METRIC),
    ];
    let gateway = Item::kernel_router(range, router).map(|ip| RouteAttribute::Gateway(ip.into()));
    message.attributes.extend(gateway);
    message
}

/// This host's own address in `message`.
fn own_address(message: &AddressMessage) -> Option<Cidr> {
    let (mut local, mut address) = (None, None);
    for attribute in &message.attributes {
        match *attribute {
            AddressAttribute::Local(ip) => local = Some(ip),
            AddressAttribute::Address(ip) => address = Some(ip),
            _ => {}
        }
    }
    let own = local.or(address)?;
    // With `peer`, the prefix is the other end's, and a route leads there.
    let prefix_len = match address == Some(own) {
        true => message.header.prefix_len,
        false => IpNet::from(own).prefix_len(),
    };
    let is_usable = !message.header.flags.contains(AddressHeaderFlags::Dadfailed);
    Cidr::new(own, prefix_len).ok().filter(|_| is_usable)
}

impl Netlink {
    pub(super) fn link_named(&mut self, name: &str) -> io::Result<Option<Link>> {
        self.find_link(link_message(0, Some(LinkAttribute::IfName(name.into()))))
    }

    pub(super) fn link(&mut self, index: u32) -> io::Result<Option<Link>> {
        self.find_link(link_message(index, None))
    }

    fn find_link(&mut self, query: LinkMessage) -> io::Result<Option<Link>> {
        match self.ask(Message::GetLink(query), 0) {
            Ok(Some(Message::NewLink(link))) => Ok(Some(link.into())),
            Err(error) if !is(&error, Errno::ENODEV) => Err(error),
            _ => Ok(None),
        }
    }

    pub(super) fn bring_up(&mut self, index: u32, mtu: usize) -> io::Result<()> {
        let mut message = link_message(index, Some(LinkAttribute::Mtu(mtu as u32)));
        message.header.flags = LinkFlags::Up;
        message.header.change_mask = LinkFlags::Up;
        self.ask(Message::SetLink(message), 0).map(drop)
    }

    pub(super) fn addresses(&mut self, index: u32) -> io::Result<Vec<Cidr>> {
        let (mut query, mut addresses) = (AddressMessage::default(), Vec::new());
        query.header.index = index;
        self.dump(Message::GetAddress(query), |message| match message {
            Message::NewAddress(address) if address.header.index == index => {
                addresses.extend(own_address(&address));
            }
            _ => {}
        })?;
        Ok(addresses)
    }

    /// The routes through the interface, in every table.
    pub(super) fn routes(&mut self, index: u32) -> io::Result<Vec<KernelRoute>> {
        let mut routes = Vec::new();
        for family in [AddressFamily::Inet, AddressFamily::Inet6] {
            let mut query = RouteMessage::default();
            query.header.address_family = family;
            query.attributes.push(RouteAttribute::Oif(index));
            self.dump(Message::GetRoute(query), |message| match message {
                Message::NewRoute(route) if route.header.address_family == family => {
                    routes.extend(KernelRoute::parse(&route, index));
                }
                _ => {}
            })?;
        }
        Ok(routes)
    }

    /// Adds or removes `item`. Returns false if it was so already.
    pub(super) fn set(&mut self, index: u32, item: Item, is_wanted: bool) -> io::Result<bool> {
        let request = match (item, is_wanted) {
            (Item::Address(own), true) => Message::NewAddress(address_message(index, own)),
            (Item::Address(own), false) => Message::DelAddress(address_message(index, own)),
            (Item::Route(to, via), true) => Message::NewRoute(route_message(index, to, via)),
            (Item::Route(to, via), false) => Message::DelRoute(route_message(index, to, via)),
        };
        let (flags, already): (u16, &[Errno]) = match is_wanted {
            true => (NLM_F_CREATE, &[Errno::EEXIST]),
            false => (0, &[Errno::EADDRNOTAVAIL, Errno::ESRCH]),
        };
        match self.ask(request, flags) {
            Err(error) if already.iter().any(|&errno| is(&error, errno)) => Ok(false),
            done => done.map(|_| true),
        }
    }
}
