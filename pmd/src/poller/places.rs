//! The keeper's tables, which hand out handles.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU32, Ordering};

use bnxt_driver::queues::handle_for;

use super::QueueHandle;

/// A bounded table. A freed place is the last to be used again, so that its late CQEs are known.
#[derive(Debug)]
pub(super) struct Places<T> {
    places: Vec<Option<(QueueHandle, T)>>,
    free: VecDeque<u32>,
}

impl<T> Places<T> {
    pub(super) fn new(size: u32) -> Self {
        Self {
            places: (0..size).map(|_| None).collect(),
            free: (0..size).collect(),
        }
    }

    pub(super) fn size(&self) -> usize {
        self.places.len()
    }

    /// A fresh handle for the place that [`insert`](Self::insert) will fill, unless all are taken.
    pub(super) fn next_handle(&self) -> Option<QueueHandle> {
        static SERIAL: AtomicU32 = AtomicU32::new(1);
        let index = *self.free.front()?;
        let serial = SERIAL.fetch_add(1, Ordering::Relaxed).max(1);
        Some(QueueHandle(handle_for(index, serial)))
    }

    pub(super) fn insert(&mut self, handle: QueueHandle, value: T) {
        let index = self.free.pop_front();
        debug_assert_eq!(index, Some(handle.index() as u32));
        self.places[handle.index()] = Some((handle, value));
    }

    pub(super) fn get_mut(&mut self, handle: QueueHandle) -> Option<&mut T> {
        let (held, value) = self.places.get_mut(handle.index())?.as_mut()?;
        (*held == handle).then_some(value)
    }

    pub(super) fn remove(&mut self, handle: QueueHandle) -> Option<T> {
        let (_, value) = self
            .places
            .get_mut(handle.index())?
            .take_if(|(held, _)| *held == handle)?;
        self.free.push_back(handle.index() as u32);
        Some(value)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (QueueHandle, &T)> {
        self.places
            .iter()
            .flatten()
            .map(|(handle, value)| (*handle, value))
    }
}
