//! Lets an error that carries a packet cross threads, as errors are expected to.

use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::Packet;

/// A packet that can be moved anywhere, but reached only on its own thread. Dropping it on another
/// keeps its buffer out of use.
#[derive(Debug)]
pub struct ThreadBound {
    packet: ManuallyDrop<Option<Hidden>>,
    thread: u64,
}

/// Not even `Debug` may look at the packet.
struct Hidden(Packet);

impl std::fmt::Debug for Hidden {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Packet")
    }
}

// SAFETY: the packet is reached, and dropped, only through `take`, which checks the thread.
unsafe impl Send for ThreadBound {}
// SAFETY: a shared reference reaches nothing of the packet.
unsafe impl Sync for ThreadBound {}

/// A number that no other thread has or had. Unlike `std::thread::current`, it never allocates.
#[cold]
fn this_thread() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    thread_local!(static NUMBER: u64 = NEXT.fetch_add(1, Ordering::Relaxed));
    NUMBER.with(|number| *number)
}

impl ThreadBound {
    /// Binds the packet to the calling thread, which is its own.
    #[inline]
    pub fn new(packet: Packet) -> Self {
        Self {
            packet: ManuallyDrop::new(Some(Hidden(packet))),
            thread: this_thread(),
        }
    }

    /// The packet, once, and only on its own thread.
    pub fn take(&mut self) -> Option<Packet> {
        let is_home = self.thread == this_thread();
        self.packet.take_if(|_| is_home).map(|hidden| hidden.0)
    }
}

impl Drop for ThreadBound {
    #[cold]
    fn drop(&mut self) {
        drop(self.take());
    }
}
