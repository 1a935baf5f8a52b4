//! The top of the crate.

use std::fmt::Display;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::time::Duration;

use pmd::verbs::{
    Access, Completion, Endpoint, Host, Incoming, Listener, QpOptions, QueuePair, Receives, Region,
    Sends, SharedQueue,
};
use pmd::{
    Batch, Cidr, Core, Error, ErrorKind, Event, Ipoib, Mode, Nic, NicBuilder, Packet, Port, Result,
    Stopper, UdpDatagram, cache,
};

use crate::any;

fn batch() {
    let _: fn() -> Batch = Batch::new;
    let _: fn(usize) -> Batch = Batch::with_capacity;
    let _: fn(&Batch) -> bool = Batch::is_full;
    let _: fn(&mut Batch, Packet) -> Result<(), Packet> = Batch::push;
    let _: fn(&mut Batch) = Batch::clear;
}

fn batch_retain_mut<A: FnMut(&mut Packet) -> bool>() {
    let _: fn(&mut Batch, A) = Batch::retain_mut;
}

fn batch_drain(value: &mut Batch) -> impl ExactSizeIterator<Item = Packet> {
    Batch::drain(value)
}

fn cidr() {
    let _: fn(IpAddr, u8) -> Result<Cidr, Error> = Cidr::new;
    let _: fn(&Cidr) -> IpAddr = Cidr::addr;
    let _: fn(&Cidr) -> u8 = Cidr::prefix_len;
    let _: fn(&Cidr, IpAddr) -> bool = Cidr::contains;
}

fn core<'s>() {
    let _: fn(&Core) -> usize = Core::index;
    let _: fn(&Core) -> bool = Core::running;
    let _: fn(&Core, usize) -> Option<Packet> = Core::alloc;
    let _: fn(&mut Core) -> Result<usize> = Core::poll;
    let _: fn(&mut Core, u16, SocketAddr, &[u8]) -> Result<()> = Core::send_udp;
    let _: fn(&mut Core, u16, SocketAddr, &[u8]) -> Result<Packet> = Core::alloc_udp;
    let _: fn(&mut Core) -> Option<UdpDatagram> = Core::recv_udp;
    let _: fn(&mut Core, &mut Batch) -> usize = Core::send;
    let _: fn(&mut Core, &mut Batch) -> usize = Core::recv;
    let _: fn(&Core) -> usize = Core::mtu;
    let _: fn(&mut Core, u16) -> Result<Listener> = Core::listen;
    let _: fn(&mut Core, Listener) -> Result<()> = Core::close_listener;
    let _: fn(&mut Core, QueuePair, SocketAddr, &[u8]) -> Result<()> = Core::connect;
    let _: fn(&mut Core, Incoming, QueuePair, &[u8]) -> Result<()> = Core::accept;
    let _: fn(&mut Core, Incoming, &[u8]) -> Result<()> = Core::reject;
    let _: fn(&mut Core, Listener, Duration) -> Result<Incoming> = Core::wait_incoming;
    let _: fn(&mut Core, QueuePair, Duration) -> Result<Vec<u8>> = Core::wait_connected;
    let _: fn(&'s mut Core, QueuePair) -> Result<Receives<'s>> = Core::receives;
    let _: fn(&'s mut Core, SharedQueue) -> Result<Receives<'s>> = Core::shared_receives;
    let _: fn(&Core, usize, Access) -> Result<Region> = Core::register;
    let _: fn(&'s mut Core, QueuePair) -> Result<Sends<'s>> = Core::sends;
    let _: fn(&mut Core, QpOptions) -> Result<QueuePair> = Core::create_qp;
    let _: fn(&mut Core, QueuePair) -> Result<Endpoint> = Core::endpoint;
    let _: fn(&mut Core, QueuePair, Endpoint) -> Result<()> = Core::connect_qp;
    let _: fn(&mut Core, QueuePair) -> Result<()> = Core::close_qp;
    let _: fn(&mut Core, u32) -> Result<SharedQueue> = Core::create_shared_queue;
    let _: fn(&mut Core, SharedQueue) -> Result<()> = Core::close_shared_queue;
    let _: fn(&Core, IpAddr) -> Result<Option<Host>> = Core::resolve;
}

fn core_poll_with<A: FnMut(Completion)>() {
    let _: fn(&mut Core, A) -> Result<usize> = Core::poll_with;
}

fn error<'s>() {
    let _: fn(&Error) -> ErrorKind = Error::kind;
    let _: fn(&'s Error) -> Option<&'s str> = Error::setting;
}

fn error_other<A: Display>() {
    let _: fn(A) -> Error = Error::other;
}

fn error_kind() {
    let _ = [
        ErrorKind::InvalidInput,
        ErrorKind::Host,
        ErrorKind::Device,
        ErrorKind::DeviceLost,
        ErrorKind::Closed,
        ErrorKind::Exhausted,
        ErrorKind::TimedOut,
        ErrorKind::Connection,
        ErrorKind::Other,
    ];
}

fn event() {
    let _ = matches!(any(), Event::LinkUp { .. });
    let _ = matches!(any(), Event::LinkDown { .. });
    if let Event::PeerUnreachable { peer, error, .. } = any() {
        let _: (IpAddr, Error) = (peer, error);
    }
    if let Event::DeviceLost { error, .. } = any() {
        let _: Error = error;
    }
}

fn ipoib() {
    let _: fn(Cidr) -> Ipoib = Ipoib::new;
    let _: fn(Ipoib, Cidr) -> Ipoib = Ipoib::address;
    let _: fn(Ipoib, Mode) -> Ipoib = Ipoib::mode;
    let _: fn(Ipoib, IpAddr) -> Ipoib = Ipoib::peer;
    let _: fn(Ipoib, Cidr) -> Ipoib = Ipoib::allow;
    let _: fn(Ipoib, Cidr, IpAddr) -> Ipoib = Ipoib::route;
    let _: fn(Ipoib, bool) -> Ipoib = Ipoib::answer_ping;
    let _: fn(Ipoib, usize) -> Ipoib = Ipoib::max_connections;
}

fn mode() {
    let _ = [Mode::Connected, Mode::Datagram];
}

fn nic() {
    let _: fn(&str, Cidr) -> NicBuilder = Nic::builder;
    let _: fn(&Nic) -> bool = Nic::is_simulated;
    let _: fn(&Nic) -> usize = Nic::core_count;
    let _: fn(&Nic) -> Option<usize> = Nic::ipoib_mtu;
    let _: fn(&Nic) -> Stopper = Nic::stopper;
    let _: fn(&Nic) -> Option<Event> = Nic::event;
    let _: fn(&Nic) -> Result<Vec<Port>> = Nic::ports;
    let _: fn(&mut Nic) -> Result<()> = Nic::reopen;
    let _: fn(Nic) -> Result<()> = Nic::close;
}

fn nic_run<A: Fn(&mut Core) -> Result<T> + Sync, T: Send>() {
    let _: fn(&Nic, A) -> Result<Vec<T>> = Nic::run;
}

fn nic_builder() {
    let _: fn(NicBuilder, Ipoib) -> NicBuilder = NicBuilder::ipoib;
    let _: fn(NicBuilder, u16) -> NicBuilder = NicBuilder::mtu;
    let _: fn(NicBuilder, IpAddr) -> NicBuilder = NicBuilder::gateway;
    let _: fn(NicBuilder, u16) -> NicBuilder = NicBuilder::vlan;
    let _: fn(NicBuilder, u8) -> NicBuilder = NicBuilder::dscp;
    let _: fn(NicBuilder, u8) -> NicBuilder = NicBuilder::priority;
    let _: fn(NicBuilder, bool) -> NicBuilder = NicBuilder::pfc;
    let _: fn(NicBuilder, usize) -> NicBuilder = NicBuilder::buffers;
    let _: fn(NicBuilder, usize) -> NicBuilder = NicBuilder::large_buffers;
    let _: fn(NicBuilder, u32) -> NicBuilder = NicBuilder::work_requests;
    let _: fn(NicBuilder, u32) -> NicBuilder = NicBuilder::queue_pairs;
    let _: fn(NicBuilder) -> NicBuilder = NicBuilder::control_socket;
    let _: fn(NicBuilder, SocketAddr) -> NicBuilder = NicBuilder::metrics;
    let _: fn(NicBuilder, cache::Source) -> NicBuilder = NicBuilder::cache_occupancy;
    let _: fn(&NicBuilder) -> Result<()> = NicBuilder::check;
    let _: fn(NicBuilder) -> Result<Nic> = NicBuilder::open;
}

fn nic_builder_cpus<A: IntoIterator<Item = usize>>() {
    let _: fn(NicBuilder, A) -> NicBuilder = NicBuilder::cpus;
}

fn nic_builder_control_socket_at<A: AsRef<Path>>() {
    let _: fn(NicBuilder, A) -> NicBuilder = NicBuilder::control_socket_at;
}

fn nic_builder_state_dir<A: AsRef<Path>>() {
    let _: fn(NicBuilder, A) -> NicBuilder = NicBuilder::state_dir;
}

fn packet() {
    let _: fn(&Packet) -> usize = Packet::capacity;
    let _: fn(&mut Packet, &[u8]) -> Result<()> = Packet::extend_from_slice;
    let _: fn(&mut Packet, usize) -> Result<()> = Packet::resize;
}

fn port() {
    let _: fn(&Port) -> usize = Port::index;
    let _: fn(Port) -> Result<Core> = Port::start;
}

fn stopper() {
    let _: fn(&Stopper) = Stopper::stop;
    let _: fn(&Stopper) -> bool = Stopper::is_stopped;
}

fn udp_datagram<'s>() {
    let _: fn(Packet) -> Result<UdpDatagram, Packet> = UdpDatagram::parse;
    let _: fn(&UdpDatagram) -> SocketAddr = UdpDatagram::source;
    let _: fn(&UdpDatagram) -> SocketAddr = UdpDatagram::destination;
    let _: fn(&'s UdpDatagram) -> &'s [u8] = UdpDatagram::payload;
}

fn result<T, E>() {
    let _: Result<T> = any::<std::result::Result<T, Error>>();
    let _: Result<T, E> = any::<std::result::Result<T, E>>();
}
