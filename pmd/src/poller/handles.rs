//! The control path's tables, which hand out handles.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU32, Ordering};

use bnxt_driver::qp::handle_for;

use super::QueueHandle;

/// A bounded table. A freed slot is the last to be used again, so that its late CQEs are known.
#[derive(Debug)]
pub(super) struct Handles<T> {
    slots: Vec<Option<(QueueHandle, T)>>,
    free: VecDeque<u32>,
}

impl<T> Handles<T> {
    pub(super) fn new(size: u32) -> Self {
        Self {
            slots: (0..size).map(|_| None).collect(),
            free: (0..size).collect(),
        }
    }

    pub(super) fn size(&self) -> usize {
        self.slots.len()
    }

    /// A fresh handle for the slot that [`insert`](Self::insert) will fill, unless all are taken.
    pub(super) fn next_handle(&self) -> Option<QueueHandle> {
        static GENERATION: AtomicU32 = AtomicU32::new(1);
        let index = *self.free.front()?;
        let generation = GENERATION.fetch_add(1, Ordering::Relaxed).max(1);
        Some(QueueHandle(handle_for(index, generation)))
    }

    pub(super) fn insert(&mut self, handle: QueueHandle, value: T) {
        let index = self.free.pop_front();
        debug_assert_eq!(index, Some(handle.index() as u32));
        self.slots[handle.index()] = Some((handle, value));
    }

    pub(super) fn get_mut(&mut self, handle: QueueHandle) -> Option<&mut T> {
        let (held, value) = self.slots.get_mut(handle.index())?.as_mut()?;
        (*held == handle).then_some(value)
    }

    pub(super) fn remove(&mut self, handle: QueueHandle) {
        if self.get_mut(handle).is_some() {
            self.slots[handle.index()] = None;
            self.free.push_back(handle.index() as u32);
        }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (QueueHandle, &T)> {
        self.slots
            .iter()
            .flatten()
            .map(|(handle, value)| (*handle, value))
    }
}
