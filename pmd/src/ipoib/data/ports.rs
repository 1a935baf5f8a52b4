//! The bound UDP ports of one core, and their queues.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::rc::Rc;

use crate::{Error, ErrorKind, Result, UdpDatagram};

/// The ports that nobody has to register (RFC 6335).
const DYNAMIC_PORTS: RangeInclusive<u16> = 49152..=65535;
const MAX_QUEUED: usize = 1024;
const MAX_SOCKETS: usize = 1024;

/// Where a datagram's buffer comes from.
#[derive(Clone, Copy)]
pub(super) enum Source {
    SmallPool,
    LargePool,
    Reassembly,
}

struct Socket {
    groups: BTreeSet<IpAddr>,
    queue: VecDeque<(UdpDatagram, Source)>,
    /// How many of those each source has lent.
    held: [usize; 3],
}

/// Shared by a core's data path and its sockets.
#[derive(Clone, Default)]
pub(in crate::ipoib) struct PortTable(Rc<RefCell<BTreeMap<u16, Socket>>>);

impl PortTable {
    pub fn bind(&self, port: u16) -> Result<u16> {
        let mut sockets = self.0.borrow_mut();
        if sockets.len() == MAX_SOCKETS {
            let message = format!("binding a UDP port: a core has {MAX_SOCKETS} at most; drop one");
            return Err(Error::new(ErrorKind::Exhausted, message));
        }
        let mut choices = if port == 0 {
            DYNAMIC_PORTS
        } else {
            port..=port
        };
        let port = choices.find(|port| !sockets.contains_key(port)).ok_or_else(|| {
            Error::invalid(format!(
                "binding UDP port {port}: this core has a socket for it; use that one, or drop it"
            ))
        })?;
        let socket = Socket {
            groups: BTreeSet::new(),
            queue: VecDeque::with_capacity(MAX_QUEUED),
            held: [0; 3],
        };
        sockets.insert(port, socket);
        Ok(port)
    }

    pub fn unbind(&self, port: u16) {
        self.0.borrow_mut().remove(&port);
    }

    pub fn set_membership(&self, port: u16, group: IpAddr, is_member: bool) {
        if let Some(socket) = self.0.borrow_mut().get_mut(&port) {
            if is_member {
                socket.groups.insert(group);
            } else {
                socket.groups.remove(&group);
            }
        }
    }

    pub fn pop(&self, port: u16) -> Option<UdpDatagram> {
        let mut sockets = self.0.borrow_mut();
        let socket = sockets.get_mut(&port)?;
        let (datagram, source) = socket.queue.pop_front()?;
        socket.held[source as usize] -= 1;
        Some(datagram)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.borrow().is_empty()
    }

    /// Whether a socket has `port`, and has joined `address` if that is a multicast group.
    pub(super) fn wants(&self, address: IpAddr, port: u16) -> bool {
        let is_member =
            |socket: &Socket| !address.is_multicast() || socket.groups.contains(&address);
        self.0.borrow().get(&port).is_some_and(is_member)
    }

    /// Queues a datagram, or frees it and returns false. A socket holds no more of a source's
    /// buffers than are `free`, so that one which is not read leaves some for the rest.
    pub(super) fn push(&self, datagram: UdpDatagram, source: Source, free: usize) -> bool {
        let mut sockets = self.0.borrow_mut();
        let socket = sockets.get_mut(&datagram.destination().port());
        let has_room = |socket: &&mut Socket| {
            socket.held[source as usize] <= free && socket.queue.len() < MAX_QUEUED
        };
        socket.filter(has_room).is_some_and(|socket| {
            socket.held[source as usize] += 1;
            socket.queue.push_back((datagram, source));
            true
        })
    }
}
