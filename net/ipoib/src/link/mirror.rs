//! What a lane has yet to be told about a table.

use std::collections::BTreeSet;

/// Tracks one lane's copy of a table by key. Values are read when the lane has room for them, so
/// a lane that stops polling costs a bounded amount and catches up with the latest state.
#[derive(Debug)]
pub(super) struct Mirror<K> {
    held: BTreeSet<K>,
    changed: BTreeSet<K>,
    gone: BTreeSet<K>,
}

impl<K: Copy + Ord> Mirror<K> {
    pub fn new() -> Self {
        Self {
            held: BTreeSet::new(),
            changed: BTreeSet::new(),
            gone: BTreeSet::new(),
        }
    }

    /// The lane has made an entry for `key` and waits to hear about it.
    pub fn subscribe(&mut self, key: K) {
        self.held.insert(key);
        self.offer(key);
    }

    /// Tells the lane about `key`, whether or not it has an entry.
    pub fn offer(&mut self, key: K) {
        self.changed.insert(key);
    }

    /// Tells the lane about `key` if it has an entry.
    pub fn refresh(&mut self, key: K) {
        if self.held.contains(&key) {
            self.offer(key);
        }
    }

    pub fn remove(&mut self, key: K) {
        self.changed.remove(&key);
        if self.held.remove(&key) {
            self.gone.insert(key);
        }
    }

    /// The next key to look up and send. Removals go first, so the copy never outgrows the table.
    pub fn pop(&mut self) -> Option<K> {
        self.gone.pop_first().or_else(|| {
            let key = self.changed.pop_first()?;
            self.held.insert(key);
            Some(key)
        })
    }
}
