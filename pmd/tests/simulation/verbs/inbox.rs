//! A receive queue that is kept full, with packets, slices and lists by turns.

use std::collections::VecDeque;

use pmd::Core;
use pmd::verbs::{Completion, QueuePair, Receives, SharedQueue};

use super::DEPTH;
use super::buffers::{LONGEST, Slots};

/// Marks the id of a receive on the queue that a core's connections share.
pub const SHARED: u64 = 1 << 63;
/// The first piece of a receive that scatters.
const HEADER: usize = 100;

#[derive(Clone, Copy, Debug)]
pub enum Queue {
    Own(QueuePair),
    Shared(SharedQueue),
}

impl Queue {
    pub fn open(self, core: &mut Core) -> pmd::Result<Receives<'_>> {
        match self {
            Self::Own(qp) => core.receives(qp),
            Self::Shared(queue) => core.shared_receives(queue),
        }
    }
}

#[derive(Debug)]
pub struct Inbox {
    pub queue: Queue,
    slots: Slots,
    /// The id of each posted receive, oldest first, and its slot unless it has a packet.
    pub posted: VecDeque<(u64, Option<usize>)>,
    next_id: u64,
}

impl Inbox {
    pub fn new(queue: Queue, slots: Slots) -> Self {
        let next_id = match queue {
            Queue::Own(_) => 0,
            Queue::Shared(_) => SHARED,
        };
        Self {
            queue,
            slots,
            posted: VecDeque::new(),
            next_id,
        }
    }

    pub fn refill(&mut self, core: &mut Core) {
        while self.posted.len() < DEPTH && self.post(core).is_some() {}
    }

    fn post(&mut self, core: &mut Core) -> Option<()> {
        let id = self.next_id;
        let packet = id.is_multiple_of(3).then(|| core.alloc(LONGEST)).flatten();
        let mut receives = self
            .queue
            .open(core)
            .ok()
            .filter(|queue| queue.room() > 0)?;
        let slot = match packet {
            Some(packet) => {
                receives.post(id, packet).unwrap();
                None
            }
            None if id.is_multiple_of(5) && receives.try_fill(id, 1, LONGEST).is_ok() => None,
            None => {
                let slot = self.slots.take(&[]).expect("each receive has a slot");
                let slice = |part| self.slots.slice(slot, part);
                if id.is_multiple_of(2) {
                    receives.post_slice(id, slice(0..LONGEST)).unwrap();
                } else {
                    let pieces = [0..HEADER, HEADER..LONGEST].map(slice);
                    receives.post_slices(id, &pieces).unwrap();
                }
                Some(slot)
            }
        };
        self.posted.push_back((id, slot));
        self.next_id += 1;
        Some(())
    }

    /// Ends the receive `id`, and gives its message if it has one.
    pub fn complete(&mut self, id: u64, completion: &Completion) -> Option<Vec<u8>> {
        let index = self.posted.iter().position(|posted| posted.0 == id);
        let index = index.unwrap_or_else(|| panic!("not outstanding: {completion:?}"));
        assert!(
            index == 0 || matches!(self.queue, Queue::Shared(_)),
            "out of turn: {completion:?}"
        );
        let (_, slot) = self.posted.remove(index)?;
        match completion {
            Completion::Received { packet, len, .. } => {
                Some(self.slots.collect(slot, packet.as_ref(), *len))
            }
            _ => {
                self.slots.collect(slot, None, 0);
                None
            }
        }
    }
}
