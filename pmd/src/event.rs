//! What a NIC tells its owner unasked.

use std::net::IpAddr;
use std::sync::Arc;

use crossbeam_queue::ArrayQueue;

use crate::Error;

/// When this many are unread, the oldest gives way.
const MAX_UNREAD: usize = 256;

/// Something that happened to a [`Nic`](crate::Nic).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// The Ethernet link came up.
    #[non_exhaustive]
    LinkUp {},
    /// The Ethernet link went down. Traffic resumes by itself when it is back.
    #[non_exhaustive]
    LinkDown {},
    /// A peer's underlay address, or the gateway to it, does not answer. It is still asked.
    #[non_exhaustive]
    PeerUnreachable {
        /// The peer's underlay address.
        peer: IpAddr,
        /// Both GIDs and the next hop, in words.
        error: Error,
    },
    /// The device failed, was reset or is gone: call [`Nic::reopen`](crate::Nic::reopen).
    #[non_exhaustive]
    DeviceLost {
        /// What happened to it.
        error: Error,
    },
}

/// Unread events. It outlives a reopened device.
#[derive(Clone, Debug)]
pub(crate) struct Events(Arc<ArrayQueue<Event>>);

impl Events {
    pub(crate) fn new() -> Self {
        Self(Arc::new(ArrayQueue::new(MAX_UNREAD)))
    }

    pub(crate) fn push(&self, event: Event) {
        self.0.force_push(event);
    }

    pub(crate) fn pop(&self) -> Option<Event> {
        self.0.pop()
    }
}
