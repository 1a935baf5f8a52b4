//! What a device tells its owner unasked.

use std::net::IpAddr;
use std::sync::Arc;

use crossbeam_queue::ArrayQueue;

use crate::Error;

/// When this many are unread, the oldest gives way.
const MAX_UNREAD: usize = 256;

/// Something that happened to an [`Adapter`](crate::Adapter).
#[derive(Clone, Debug)]
pub enum Event {
    /// The Ethernet link came up.
    LinkUp,
    /// The Ethernet link went down.
    LinkDown,
    /// This peer, or the gateway to it, does not answer. It is still asked.
    PeerUnreachable(IpAddr, Error),
    /// The device failed, was reset or is gone.
    DeviceLost(Error),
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
