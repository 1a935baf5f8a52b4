//! Requests to the kernel's routing service, and its notifications.

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use netlink_packet_core::{
    NLM_F_ACK, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NetlinkBuffer, NetlinkMessage,
    NetlinkPayload,
};
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_ROUTE;
use nix::libc;
use nix::poll::{PollFd, PollFlags, ppoll};

/// The kernel puts at most 32 KiB in a datagram of a dump.
const DATAGRAM: usize = 64 << 10;
const ALIGNMENT: usize = 4;
const GROUPS: [u32; 6] = [
    libc::RTNLGRP_LINK,
    libc::RTNLGRP_IPV4_IFADDR,
    libc::RTNLGRP_IPV6_IFADDR,
    libc::RTNLGRP_IPV4_ROUTE,
    libc::RTNLGRP_IPV6_ROUTE,
    libc::RTNLGRP_NEXTHOP,
];
/// So that a flood of notifications cannot keep their reader from acting on them.
const DATAGRAMS_PER_READ: usize = 4096;

fn open() -> io::Result<Socket> {
    let mut socket = Socket::new(NETLINK_ROUTE)?;
    socket.bind_auto()?;
    Ok(socket)
}

/// The messages in a datagram, undecoded.
fn split(mut datagram: &[u8]) -> impl Iterator<Item = NetlinkBuffer<&[u8]>> {
    std::iter::from_fn(move || {
        let message = NetlinkBuffer::new_checked(datagram).ok()?;
        let len = (message.length() as usize).next_multiple_of(ALIGNMENT);
        datagram = datagram.get(len..).unwrap_or_default();
        Some(message)
    })
}

fn decode(message: NetlinkBuffer<&[u8]>) -> io::Result<NetlinkPayload<Message>> {
    let decoded = NetlinkMessage::deserialize(message.into_inner());
    Ok(decoded.map_err(io::Error::other)?.payload)
}

/// Asks, and waits for each answer.
pub(super) struct Netlink {
    socket: Socket,
    buffer: Vec<u8>,
}

impl Netlink {
    pub(super) fn open() -> io::Result<Self> {
        let socket = open()?;
        // Without it, a dump ignores the interface that it names.
        socket.set_netlink_get_strict_chk(true)?;
        Ok(Self {
            socket,
            buffer: Vec::with_capacity(DATAGRAM),
        })
    }

    /// Carries out one request, and gives its answer if it has one.
    pub(super) fn ask(&mut self, request: Message, flags: u16) -> io::Result<Option<Message>> {
        let mut answer = None;
        self.exchange(request, flags | NLM_F_ACK, |message| answer = Some(message))?;
        Ok(answer)
    }

    /// Lists objects. The error is `Interrupted` if a change may have hidden some.
    pub(super) fn dump(&mut self, request: Message, each: impl FnMut(Message)) -> io::Result<()> {
        self.exchange(request, NLM_F_DUMP, each)
    }

    /// Reads to the end even after an error, so that the next exchange starts clean.
    fn exchange(
        &mut self,
        request: Message,
        flags: u16,
        mut each: impl FnMut(Message),
    ) -> io::Result<()> {
        let mut request = NetlinkMessage::from(request);
        request.header.flags = NLM_F_REQUEST | flags;
        request.finalize();
        let mut bytes = vec![0; request.buffer_len()];
        request.serialize(&mut bytes);
        self.socket.send(&bytes, 0)?;
        let mut outcome = Ok(());
        loop {
            self.buffer.clear();
            self.socket.recv(&mut self.buffer, 0)?;
            for message in split(&self.buffer) {
                if message.flags() & NLM_F_DUMP_INTR != 0 {
                    outcome = Err(io::ErrorKind::Interrupted.into());
                }
                let code = match decode(message) {
                    Ok(NetlinkPayload::Done(done)) => done.code,
                    Ok(NetlinkPayload::Error(error)) => error.raw_code(),
                    Ok(NetlinkPayload::InnerMessage(message)) => {
                        each(message);
                        continue;
                    }
                    other => {
                        outcome = outcome.and(other.map(drop));
                        continue;
                    }
                };
                return match code {
                    0 => outcome,
                    _ => Err(io::Error::from_raw_os_error(-code)),
                };
            }
        }
    }
}

/// Hears of changes to interfaces, addresses, routes and next hops.
pub(super) struct Notifications {
    socket: Socket,
    buffer: Vec<u8>,
}

impl Notifications {
    pub(super) fn open() -> io::Result<Self> {
        let socket = open()?;
        socket.set_non_blocking(true)?;
        for group in GROUPS {
            socket.add_membership(group)?;
        }
        Ok(Self {
            socket,
            buffer: Vec::with_capacity(DATAGRAM),
        })
    }

    pub(super) fn wait(&self, limit: Duration) {
        let mut input = [PollFd::new(self.socket.as_fd(), PollFlags::POLLIN)];
        // A signal only makes the caller look early.
        let _ = ppoll(&mut input, Some(limit.into()), None);
    }

    /// Passes on what has come. `None` stands for notifications that were lost or not understood.
    pub(super) fn read(&mut self, mut each: impl FnMut(Option<Message>)) {
        for _ in 0..DATAGRAMS_PER_READ {
            self.buffer.clear();
            match self.socket.recv(&mut self.buffer, 0) {
                Ok(_) => split(&self.buffer).for_each(|message| match decode(message) {
                    Ok(NetlinkPayload::InnerMessage(message)) => each(Some(message)),
                    _ => each(None),
                }),
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => each(None),
                Err(_) => return,
            }
        }
    }
}
