//! The module `verbs`.

use std::net::{IpAddr, SocketAddr};

use pmd::verbs::{
    Access, Address, Completion, Endpoint, Host, Incoming, Listener, Operation, QpOptions,
    QueuePair, Receives, Region, Rejected, Remote, Request, Sends, SharedQueue, Slice, Source,
    Status,
};
use pmd::{Error, Packet, Result};

use crate::any;

fn access() {
    const _: Access = Access::NONE;
    const _: Access = Access::READ;
    const _: Access = Access::WRITE;
    const _: Access = Access::ATOMIC;
}

fn completion() {
    if let Completion::Done {
        qp,
        packet,
        id,
        operation,
        ..
    } = any()
    {
        let _: (QueuePair, Option<Packet>, u64, Operation) = (qp, packet, id, operation);
    }
    if let Completion::Received {
        qp,
        packet,
        id,
        operation,
        len,
        immediate,
        source,
        ..
    } = any()
    {
        let _: (
            QueuePair,
            Option<Packet>,
            u64,
            Operation,
            usize,
            Option<u32>,
            Option<Source>,
        ) = (qp, packet, id, operation, len, immediate, source);
    }
    if let Completion::Failed {
        qp,
        id,
        operation,
        status,
        vendor_status,
        ..
    } = any()
    {
        let _: (QueuePair, u64, Operation, Status, u8) = (qp, id, operation, status, vendor_status);
    }
    if let Completion::Incoming { request, .. } = any() {
        let _: Incoming = request;
    }
    if let Completion::Connected { qp, data, .. } = any() {
        let _: (QueuePair, Vec<u8>) = (qp, data);
    }
    if let Completion::ConnectFailed {
        qp, error, data, ..
    } = any()
    {
        let _: (QueuePair, Error, Vec<u8>) = (qp, error, data);
    }
    if let Completion::Closed { qp, error, .. } = any() {
        let _: (QueuePair, Option<Status>) = (qp, error);
    }
}

fn endpoint() {
    let _: fn(Endpoint) -> IpAddr = |value| value.address;
    let _: fn(Endpoint) -> u32 = |value| value.qpn;
    let _: fn(Endpoint) -> u32 = |value| value.psn;
    let _: fn(Endpoint) -> u16 = |value| value.mtu;
    let _: fn(IpAddr, u32, u32, u16) -> Endpoint = Endpoint::new;
}

fn host<'s>() {
    let _: fn(&Host) -> IpAddr = Host::ip;
    let _: fn(&Host) -> bool = Host::is_stale;
    let _: fn(&'s Host, u32, u32) -> Address<'s> = Host::address;
}

fn incoming<'s>() {
    let _: fn(&Incoming) -> Listener = Incoming::listener;
    let _: fn(&Incoming) -> SocketAddr = Incoming::peer;
    let _: fn(&'s Incoming) -> &'s [u8] = Incoming::data;
}

fn operation() {
    let _ = [
        Operation::Send,
        Operation::Write,
        Operation::Read,
        Operation::FetchAdd,
        Operation::CompareSwap,
        Operation::Receive,
    ];
}

fn qp_options() {
    let _: fn() -> QpOptions = QpOptions::reliable;
    let _: fn(u32) -> QpOptions = QpOptions::datagram;
    let _: fn(QpOptions, u32) -> QpOptions = QpOptions::send_depth;
    let _: fn(QpOptions, u32) -> QpOptions = QpOptions::receive_depth;
    let _: fn(QpOptions, SharedQueue) -> QpOptions = QpOptions::shared_receives;
    let _: fn(QpOptions, u32) -> QpOptions = QpOptions::inline;
    let _: fn(QpOptions, Access) -> QpOptions = QpOptions::remote_access;
    let _: fn(QpOptions, u16) -> QpOptions = QpOptions::mtu;
    let _: fn(QpOptions, u8) -> QpOptions = QpOptions::read_depth;
    let _: fn(QpOptions, u8) -> QpOptions = QpOptions::ack_timeout;
    let _: fn(QpOptions, u8) -> QpOptions = QpOptions::retries;
    let _: fn(QpOptions, u8) -> QpOptions = QpOptions::rnr_timer;
    let _: fn(QpOptions, u8) -> QpOptions = QpOptions::rnr_retries;
}

fn receives<'a>() {
    let _: fn(&Receives<'a>) -> usize = Receives::room;
    let _: fn(&mut Receives<'a>, usize, usize) -> usize = Receives::fill;
    let _: fn(&mut Receives<'a>, u64, Packet) -> Result<(), Rejected> = Receives::post;
    let _: fn(&mut Receives<'a>, u64, &[Slice<'_>]) -> Result<()> = Receives::post_each;
    let _: fn(Receives<'a>) = Receives::submit;
    let _: fn(&mut Receives<'a>, u64, Slice<'_>) -> Result<()> = Receives::post_slice;
}

fn region<'s>() {
    let _: fn(&Region) -> usize = Region::size;
    let _: fn(&Region) -> Remote = Region::remote;
    let _: fn(&'s Region, usize, usize) -> Result<Slice<'s>> = Region::slice;
    let _: fn(&Region, usize, &mut [u8]) -> Result<()> = Region::read;
    let _: fn(&Region, usize, &[u8]) -> Result<()> = Region::write;
    let _: fn(&Region, usize) -> Result<u64> = Region::load;
    let _: fn(&Region, usize, u64) -> Result<()> = Region::store;
}

fn rejected() {
    let _: fn(&Rejected) -> bool = Rejected::is_full;
    let _: fn(Rejected) -> Packet = Rejected::into_packet;
}

fn remote() {
    let _: fn(Remote) -> u64 = |value| value.address;
    let _: fn(Remote) -> u32 = |value| value.key;
    let _: fn(u64, u32) -> Remote = Remote::new;
    let _: fn(Remote, u64) -> Remote = Remote::offset;
}

fn request<'a>() {
    let _: fn() -> Request<'a> = Request::send;
    let _: fn(Address<'a>) -> Request<'a> = Request::send_to;
    let _: fn(Remote) -> Request<'a> = Request::write;
    let _: fn(Remote) -> Request<'a> = Request::read;
    let _: fn(Remote, u64) -> Request<'a> = Request::fetch_add;
    let _: fn(Remote, u64, u64) -> Request<'a> = Request::compare_swap;
    let _: fn(Request<'a>, u64) -> Request<'a> = Request::id;
    let _: fn(Request<'a>) -> Request<'a> = Request::signalled;
    let _: fn(Request<'a>, u32) -> Request<'a> = Request::immediate;
    let _: fn(Request<'a>) -> Request<'a> = Request::fenced;
    let _: fn(Request<'a>) -> Request<'a> = Request::solicited;
}

fn sends<'a>() {
    let _: fn(&Sends<'a>) -> usize = Sends::room;
    let _: fn(&Sends<'a>, usize) -> Option<Packet> = Sends::alloc;
    let _: fn(&mut Sends<'a>, Request<'_>, Packet) -> Result<(), Rejected> = Sends::post;
    let _: fn(&mut Sends<'a>, Request<'_>, Slice<'_>) -> Result<()> = Sends::post_slice;
    let _: fn(&mut Sends<'a>, Request<'_>, &[Slice<'_>]) -> Result<()> = Sends::post_each;
    let _: fn(Sends<'a>) = Sends::submit;
    let _: fn(&mut Sends<'a>, Request<'_>, &[u8]) -> Result<()> = Sends::post_inline;
}

fn source() {
    let _: fn(Source) -> IpAddr = |value| value.address;
    let _: fn(Source) -> u32 = |value| value.qpn;
}

fn status() {
    const _: Status = Status::FLUSHED;
    const _: Status = Status::RETRIES_EXCEEDED;
    const _: Status = Status::RNR_RETRIES_EXCEEDED;
    const _: Status = Status::REMOTE_ACCESS;
    const _: Status = Status::REMOTE_INVALID_REQUEST;
    const _: Status = Status::LOCAL_LENGTH;
    const _: Status = Status::LOCAL_PROTECTION;
    const _: Status = Status::LOCAL_ACCESS;
    const _: Status = Status::FATAL;
    let _: fn(Status) -> u8 = Status::code;
    let _: fn(Status) -> &'static str = Status::name;
}
