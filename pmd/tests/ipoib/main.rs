//! IPoIB from end to end, on software NICs and virtual time.

mod allocation;
#[path = "../allocator/mod.rs"]
mod allocator;
mod card;
mod changes;
mod failures;
mod floods;
mod interface;
mod membership;
mod mtu;
mod operator;
mod set_up;
mod sockets;
mod spy;
mod tcp;
mod traffic;
mod wire;

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::ops::Range;
use std::time::Duration;

use bnxt_diag::{Counter, DropReason};
use bnxt_rig::{CHIPS, Net, underlay};
use pmd::internal::{self, LinkSettings};
use pmd::{Batch, Cidr, Core, Ipoib, Mode, NicBuilder, Packet, UdpDatagram};

const MODES: [Mode; 2] = [Mode::Datagram, Mode::Connected];
const PORT: u16 = 7;
const MOMENT: Duration = Duration::from_millis(200);
/// Pools that are quick to make, and easy to exhaust.
const SMALL_BUFFERS: usize = 512;
const LARGE_BUFFERS: usize = 32;

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

fn chips_and_modes() -> impl Iterator<Item = (&'static str, Mode)> {
    CHIPS
        .into_iter()
        .flat_map(|chip| MODES.map(|mode| (chip, mode)))
}

fn v4(host: usize) -> IpAddr {
    bnxt_rig::ipoib(host).addr()
}

fn v6(host: usize) -> IpAddr {
    Ipv6Addr::new(0x2001, 0xdb8, 1, 0, 0, 0, 0, host as u16 + 1).into()
}

fn cidr(text: &str) -> Cidr {
    text.parse().unwrap()
}

/// The range that holds only `address`.
fn single(address: IpAddr) -> Cidr {
    Cidr::new(address, if address.is_ipv4() { 32 } else { 128 }).unwrap()
}

/// Changes a running link, and lets its core hear of it.
fn change(net: &mut Net, host: usize, edit: impl FnOnce(&mut LinkSettings)) {
    internal::link(&net[host].nic)
        .unwrap()
        .update(edit)
        .unwrap();
    net.step();
}

fn warnings(net: &Net, host: usize) -> String {
    net[host].hub.status().warnings.join("\n")
}

fn ipv4_link(host: usize, mode: Mode) -> Ipoib {
    Ipoib::new(bnxt_rig::ipoib(host)).mode(mode)
}

/// A link with both families, which lists nobody.
fn link(host: usize, mode: Mode) -> Ipoib {
    ipv4_link(host, mode).address(Cidr::new(v6(host), 64).unwrap())
}

fn with_link(builder: NicBuilder, link: Ipoib) -> NicBuilder {
    builder
        .buffers(SMALL_BUFFERS)
        .large_buffers(LARGE_BUFFERS)
        .ipoib(link)
}

fn start(net: &mut Net, host: usize, link: Ipoib) {
    let builder = with_link(net.builder(host), link);
    net.start(host, builder);
}

/// Host 0, and `others` that list it. All have found each other.
fn star(chip: &str, mode: Mode, others: usize) -> Net {
    let mut net = Net::new(chip);
    start(&mut net, 0, link(0, mode));
    (1..=others).for_each(|host| start(&mut net, host, link(host, mode).peer(underlay(0))));
    net.run_for(MOMENT);
    net
}

fn payload(number: u32, len: usize) -> Vec<u8> {
    let mut payload = number.to_be_bytes().repeat(len.div_ceil(4));
    payload.truncate(len);
    payload
}

/// A UDP packet whose payload of `len` bytes repeats its number.
fn numbered(core: &mut Core, to: IpAddr, number: u32, len: usize) -> Option<Packet> {
    core.alloc_udp(PORT, SocketAddr::new(to, PORT), &payload(number, len))
        .ok()
}

/// The number of a packet from [`numbered`], which must be intact.
fn number_of(packet: Packet) -> u32 {
    let datagram = UdpDatagram::parse(packet).expect("a whole datagram");
    let number = u32::from_be_bytes(*datagram.payload().first_chunk().unwrap());
    assert!(datagram.payload() == payload(number, datagram.payload().len()));
    number
}

fn take_all(core: &mut Core) -> Vec<Packet> {
    let mut batch = Batch::with_capacity(4096);
    core.recv(&mut batch);
    batch.drain().collect()
}

fn send_packet(core: &mut Core, packet: Packet) {
    let mut batch = Batch::new();
    batch.push(packet).unwrap();
    assert_eq!(core.send(&mut batch), 1);
}

/// Numbered packets that are offered until the link takes them.
struct Flow {
    to: IpAddr,
    len: usize,
    numbers: Range<u32>,
    batch: Batch,
    taken: u64,
}

impl Flow {
    fn new(to: IpAddr, count: u32, len: usize) -> Self {
        Self {
            to,
            len,
            numbers: 0..count,
            batch: Batch::new(),
            taken: 0,
        }
    }

    fn offer(&mut self, core: &mut Core) {
        while !self.numbers.is_empty()
            && !self.batch.is_full()
            && let Some(packet) = numbered(core, self.to, self.numbers.start, self.len)
        {
            self.numbers.start += 1;
            self.batch.push(packet).unwrap();
        }
        self.taken += core.send(&mut self.batch) as u64;
    }

    fn is_done(&self) -> bool {
        self.numbers.is_empty() && self.batch.is_empty()
    }
}

/// Checks that `count` packets of `len` bytes for `address` reach host `to` once and in order.
#[track_caller]
fn carries(net: &mut Net, from: usize, (to, address): (usize, IpAddr), count: u32, len: usize) {
    let (mut flow, mut arrived) = (Flow::new(address, count, len), Vec::new());
    let done = net.run_until(seconds(30), |net| {
        flow.offer(net[from].core());
        arrived.extend(take_all(net[to].core()).into_iter().map(number_of));
        arrived.len() >= count as usize
    });
    assert!(
        done,
        "{} of {count} arrived; the sender dropped {:?}",
        arrived.len(),
        net[from].hub.stats().total.drops
    );
    assert!(arrived.into_iter().eq(0..count));
}

/// Whether one of the packets that `from` sends, ten a second, reaches `to` within `limit`.
fn reaches(net: &mut Net, from: usize, to: usize, limit: Duration) -> bool {
    (0..limit.as_millis() / 100).any(|_| {
        Flow::new(v4(to), 1, 8).offer(net[from].core());
        net.run_for(Duration::from_millis(100));
        !take_all(net[to].core()).is_empty()
    })
}

fn dropped(net: &Net, host: usize, reason: DropReason) -> u64 {
    net[host].hub.stats().total.dropped(reason)
}

fn counted(net: &Net, host: usize, counter: Counter) -> u64 {
    net[host].hub.stats().total.counter(counter)
}

fn open_connections(net: &Net, host: usize) -> u64 {
    counted(net, host, Counter::ConnectionsOpened) - counted(net, host, Counter::ConnectionsClosed)
}

/// Lets the network go quiet, and checks that each buffer is free or posted for receiving.
#[track_caller]
fn assert_buffers_are_back(net: &mut Net) {
    for _ in 0..2 {
        net.run_for(MOMENT);
        net.hosts
            .iter_mut()
            .flatten()
            .flat_map(|host| &mut host.cores)
            .for_each(|core| drop(take_all(core)));
    }
    net.step();
    for host in net.hosts.iter().flatten() {
        let buffers = host.hub.stats().total.buffers;
        assert_eq!(buffers.free + buffers.posted, buffers.total, "{buffers:?}");
        assert!(buffers.posted <= buffers.total / 2, "{buffers:?}");
    }
}
