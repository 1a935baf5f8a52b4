//! The locks of queues.
//!
//! A poll reaches into the QPs and SRQs that complete on its CQ. So queues that are joined by any
//! QP form a family with one lock, and each post or poll takes just that. Threads that share no
//! queue do not meet, until there are more families than locks.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, Ordering};
use std::time::Duration;
use std::{hint, ptr, thread};

use bnxt_diag::{Hub, Probe};

use crate::call::uncancelled;

/// `pmd-ctl` shows the counters under each lock as those of a core.
const MAX_LOCKS: usize = 32;
/// Longer than any post or poll takes. Beyond that, the holder has lost its CPU or waits for firmware.
const SPINS: u32 = 1000;
const NAP: Duration = Duration::from_micros(20);

/// A spin lock, so that releasing it is a plain store and never a system call.
#[repr(align(128))]
struct Lock {
    is_held: AtomicBool,
    probe: Probe,
    index: usize,
}

// SAFETY: only the holder reaches the probe.
unsafe impl Sync for Lock {}

/// A device's locks. They are never freed, so a stale pointer to one is harmless.
#[derive(Default)]
pub(super) struct Locks {
    locks: Vec<&'static Lock>,
    families: u64,
}

impl Locks {
    /// A new family, on the lock that the fewest of `others` use.
    pub(super) fn new_family<'a>(
        &mut self,
        hub: &Arc<Hub>,
        others: impl Iterator<Item = &'a Family>,
    ) -> Family {
        let mut users = [0_usize; MAX_LOCKS];
        others.for_each(|family| users[family.current().index] += 1);
        let index = (0..MAX_LOCKS)
            .min_by_key(|&index| users[index])
            .unwrap_or(0);
        if index == self.locks.len() {
            self.locks.push(Box::leak(Box::new(Lock {
                is_held: AtomicBool::new(false),
                probe: hub.core_probe(index),
                index,
            })));
        }
        self.families += 1;
        Family {
            lock: AtomicPtr::new(ptr::from_ref(self.locks[index]).cast_mut()),
            id: self.families.into(),
        }
    }

    /// Moves the family of `guest` into that of `host`. `all` must give every queue of the device.
    pub(super) fn join<'a>(
        &mut self,
        host: &Family,
        guest: &Family,
        all: impl Iterator<Item = &'a Family>,
    ) {
        let (old, new) = (guest.id(), host.id());
        if old == new {
            return;
        }
        // Nobody is inside a queue while it moves, or in one that has moved until all have.
        let _leaving = guest.lock();
        let _arriving = (!ptr::eq(host.current(), guest.current())).then(|| host.lock());
        for member in all.filter(|member| member.id() == old) {
            member.id.store(new, Ordering::Relaxed);
            member
                .lock
                .store(host.lock.load(Ordering::Relaxed), Ordering::Release);
        }
    }
}

/// A queue's membership of a family.
pub(super) struct Family {
    lock: AtomicPtr<Lock>,
    id: AtomicU64,
}

impl Family {
    /// The membership of a new queue. No [`Locks::join`] may run until the queue is listed.
    pub(super) fn sibling(&self) -> Self {
        Self {
            lock: self.lock.load(Ordering::Acquire).into(),
            id: self.id().into(),
        }
    }

    /// The core that `pmd-ctl` counts it under.
    pub(super) fn core(&self) -> usize {
        self.current().index
    }

    fn id(&self) -> u64 {
        self.id.load(Ordering::Relaxed)
    }

    #[inline(always)]
    fn current(&self) -> &'static Lock {
        // SAFETY: it only ever holds pointers to leaked locks.
        unsafe { &*self.lock.load(Ordering::Acquire) }
    }

    #[inline(always)]
    pub(super) fn lock(&self) -> Held {
        self.try_lock().unwrap_or_else(|| self.wait())
    }

    #[inline(always)]
    fn try_lock(&self) -> Option<Held> {
        let lock = self.current();
        let held = (!lock.is_held.swap(true, Ordering::Acquire)).then(|| Held {
            lock,
            on_one_thread: PhantomData,
        })?;
        // The queue may have moved to another lock meanwhile.
        ptr::eq(lock, self.lock.load(Ordering::Relaxed)).then_some(held)
    }

    #[cold]
    #[inline(never)]
    fn wait(&self) -> Held {
        loop {
            for _ in 0..SPINS {
                if !self.current().is_held.load(Ordering::Relaxed)
                    && let Some(held) = self.try_lock()
                {
                    return held;
                }
                hint::spin_loop();
            }
            uncancelled(|| thread::sleep(NAP));
        }
    }
}

/// A family's lock, held.
pub(super) struct Held {
    lock: &'static Lock,
    on_one_thread: PhantomData<*const ()>,
}

impl Drop for Held {
    #[inline(always)]
    fn drop(&mut self) {
        self.lock.is_held.store(false, Ordering::Release);
    }
}

impl Held {
    /// A queue, and the family's counters, with no check. It is for the data path.
    ///
    /// # Safety
    ///
    /// The lock must have been taken for this queue, which has not been destroyed.
    #[inline(always)]
    pub(super) unsafe fn own<'a, T>(&'a mut self, queue: &'a Guarded<T>) -> (&'a mut T, &'a Probe) {
        // SAFETY: the caller's promise; and the lock stays borrowed for as long as the result.
        (
            unsafe { queue.unlocked().unwrap_unchecked() },
            &self.lock.probe,
        )
    }

    /// A queue of the family; none once it has been destroyed.
    pub(super) fn slot<'a, T>(&'a mut self, queue: &'a Guarded<T>) -> &'a mut Option<T> {
        assert!(ptr::eq(self.lock, queue.family.current()));
        // SAFETY: its lock is held, and stays borrowed for as long as the result.
        unsafe { &mut *queue.value.get() }
    }

    /// A queue of the family that has not been destroyed.
    pub(super) fn get<'a, T>(&'a mut self, queue: &'a Guarded<T>) -> &'a mut T {
        self.slot(queue).as_mut().expect(DESTROYED)
    }
}

const DESTROYED: &str = "a queue was used after it was destroyed";

/// What a queue's family guards of it.
pub(super) struct Guarded<T> {
    pub family: Family,
    value: UnsafeCell<Option<T>>,
}

// SAFETY: the value is reached only under the family's lock.
unsafe impl<T: Send> Sync for Guarded<T> {}

impl<T> Guarded<T> {
    pub(super) fn new(family: Family, value: T) -> Self {
        Self {
            family,
            value: UnsafeCell::new(Some(value)),
        }
    }

    /// Runs `call` under the lock, with the family's counters.
    #[inline(always)]
    pub(super) fn with<R>(&self, call: impl FnOnce(&mut T, &Probe) -> R) -> R {
        let held = self.family.lock();
        // SAFETY: the lock is held, and nothing else has been borrowed under it.
        call(
            unsafe { self.unlocked() }.expect(DESTROYED),
            &held.lock.probe,
        )
    }

    /// # Safety
    ///
    /// The family's lock must be held, and no other reference to this value may be in use.
    #[inline(always)]
    #[allow(clippy::mut_from_ref, reason = "the caller holds the lock")]
    pub(super) unsafe fn unlocked(&self) -> Option<&mut T> {
        // SAFETY: the caller's promise.
        unsafe { (*self.value.get()).as_mut() }
    }
}
