//! The sending half's hold on a socket wire.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use super::Socket;
use crate::wire::lock;

/// Less than a frame, so that a wire that was not congested has room for what is gathered.
const MOST_GATHERED: usize = 4000;

/// Gathers small frames, since each turn of the lock waits for the stores to shared memory.
pub(in crate::wire) struct Sender {
    socket: Arc<Mutex<Socket>>,
    bytes: Vec<u8>,
    lengths: Vec<usize>,
    /// Frames that no peer took.
    pub discarded: u64,
}

impl Sender {
    pub fn new(socket: Arc<Mutex<Socket>>) -> Self {
        Self {
            socket,
            bytes: Vec::with_capacity(MOST_GATHERED),
            lengths: Vec::with_capacity(MOST_GATHERED / crate::wire::ETHERNET_HEADER),
            discarded: 0,
        }
    }

    /// Whether the next frame should wait.
    pub fn is_congested(&self, now: Instant) -> bool {
        self.lengths.is_empty() && lock(&self.socket).is_congested(now)
    }

    pub fn has_output(&self) -> bool {
        !self.lengths.is_empty() || lock(&self.socket).has_output()
    }

    /// Queues a frame for every peer.
    pub fn push(&mut self, frame: &[u8]) {
        if self.bytes.len() + frame.len() <= MOST_GATHERED {
            self.bytes.extend_from_slice(frame);
            self.lengths.push(frame.len());
        } else if !self.hand_over(|socket| socket.push(frame)) {
            self.discarded += 1;
        }
    }

    pub fn flush(&mut self, now: Instant) {
        self.hand_over(|socket| socket.flush(now));
    }

    /// Gives the socket what has been gathered, and then calls `next`.
    #[inline]
    fn hand_over<T>(&mut self, next: impl FnOnce(&mut Socket) -> T) -> T {
        let (mut socket, mut start) = (lock(&self.socket), 0);
        for &length in &self.lengths {
            self.discarded += u64::from(!socket.push(&self.bytes[start..start + length]));
            start += length;
        }
        self.lengths.clear();
        self.bytes.clear();
        next(&mut socket)
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        self.hand_over(|_| ());
    }
}
