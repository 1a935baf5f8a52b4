//! The writing end of one thread's counters, trace and capture.

mod capture;
mod trace;

use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, AtomicUsize};

pub use capture::CapturedPacket;
pub(crate) use capture::{CaptureRing, LINK_ADDRESS_LEN};
pub(crate) use trace::TraceRing;
pub use trace::{Failure, TraceClasses, TraceRecord};

use crate::completion::{KINDS, kind_index};
use crate::{Class, Counter, Direction, DropReason, Gauge};

/// Stands for "not pinned" in [`Slot::cpu`].
const NO_CPU: usize = usize::MAX;

/// The memory that one probe shares with readers. It outlives the probe, so counts never go back.
///
/// The alignment keeps other threads' data out of its cache lines and their prefetch pairs.
#[repr(C, align(128))]
pub(crate) struct Slot {
    pub(crate) trace_classes: AtomicU8,
    pub(crate) capturing: AtomicBool,
    pub(crate) completions: [AtomicU64; KINDS],
    pub(crate) gauges: [AtomicU64; Gauge::ALL.len()],
    pub(crate) counters: [AtomicU64; Counter::ALL.len()],
    pub(crate) drops: [AtomicU64; DropReason::ALL.len()],
    pub(crate) trace: TraceRing,
    pub(crate) capture: CaptureRing,
    /// The core's index, or none for the control thread.
    pub(crate) core: Option<usize>,
    cpu: AtomicUsize,
    has_writer: AtomicBool,
}

impl Slot {
    pub(crate) fn new(core: Option<usize>) -> Self {
        Self {
            trace_classes: AtomicU8::new(TraceClasses::NONE.bits()),
            capturing: AtomicBool::new(false),
            completions: [const { AtomicU64::new(0) }; _],
            gauges: [const { AtomicU64::new(0) }; _],
            counters: [const { AtomicU64::new(0) }; _],
            drops: [const { AtomicU64::new(0) }; _],
            trace: TraceRing::new(),
            capture: CaptureRing::default(),
            core,
            cpu: AtomicUsize::new(NO_CPU),
            has_writer: AtomicBool::new(false),
        }
    }

    /// The slot's one writer, unless it has one already.
    pub(crate) fn claim(self: &Arc<Self>) -> Option<Probe> {
        (!self.has_writer.swap(true, Acquire)).then(|| Probe {
            slot: Arc::clone(self),
            single_writer: PhantomData,
        })
    }

    pub(crate) fn cpu(&self) -> Option<usize> {
        Some(self.cpu.load(Relaxed)).filter(|&cpu| cpu != NO_CPU)
    }
}

/// Adds without a locked instruction, which is exact because there is one writer.
#[inline]
fn add(counter: &AtomicU64, amount: u64) {
    counter.store(counter.load(Relaxed).wrapping_add(amount), Relaxed);
}

/// One thread's counters, trace ring and capture ring. No method allocates, locks or waits.
///
/// A probe can move between threads but not be shared by them. Within a thread, lend it or keep
/// it in an `Rc`.
pub struct Probe {
    slot: Arc<Slot>,
    single_writer: PhantomData<Cell<()>>,
}

impl Probe {
    /// Adds to a counter. Call it once per batch.
    #[inline]
    pub fn add(&self, counter: Counter, amount: u64) {
        add(&self.slot.counters[counter as usize], amount);
    }

    /// Counts `count` completions. Call it once per batch.
    #[inline]
    pub fn completed(&self, direction: Direction, class: Class, count: u64) {
        add(&self.slot.completions[kind_index(direction, class)], count);
    }

    /// Counts `count` dropped packets.
    #[inline]
    pub fn dropped(&self, reason: DropReason, count: u64) {
        add(&self.slot.drops[reason as usize], count);
    }

    /// Sets a level.
    #[inline]
    pub fn set(&self, gauge: Gauge, value: u64) {
        self.slot.gauges[gauge as usize].store(value, Relaxed);
    }

    /// Says which CPU the thread is pinned to.
    pub fn set_cpu(&self, cpu: usize) {
        self.slot.cpu.store(cpu, Relaxed);
    }

    /// The trace classes that are on. Read it once per batch.
    #[inline]
    pub fn tracing(&self) -> TraceClasses {
        TraceClasses::from_bits(self.slot.trace_classes.load(Relaxed))
    }

    /// Traces a successful completion if its class is on. It counts nothing.
    ///
    /// A loop can skip the call for a whole batch by asking [`tracing`](Self::tracing) first.
    #[inline]
    pub fn trace_success(&self, direction: Direction, cq: u32, completion: u64) {
        if self.tracing().contains(direction, Class::Success) {
            self.slot.trace.push_success(direction, cq, completion);
        }
    }

    /// Counts a flush or error completion, and traces it if its class is on.
    #[cold]
    pub fn failed(&self, failure: Failure) {
        let class = failure.status.class();
        self.completed(failure.direction, class, 1);
        if self.tracing().contains(failure.direction, class) {
            self.slot.trace.push_failure(failure);
        }
    }

    /// Whether somebody is capturing packets. Read it once per batch.
    #[inline]
    pub fn capturing(&self) -> bool {
        self.slot.capturing.load(Relaxed)
    }

    /// Copies an IPoIB packet for `pmd-ctl capture`; call it only while
    /// [`capturing`](Self::capturing). `payload` is what follows the 4-byte IPoIB header.
    #[cold]
    pub fn capture(&self, destination: &[u8; LINK_ADDRESS_LEN], ether_type: u16, payload: &[u8]) {
        self.slot.capture.push(destination, ether_type, payload);
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        for &gauge in Gauge::ALL {
            self.set(gauge, 0);
        }
        self.slot.has_writer.store(false, Release);
    }
}

impl std::fmt::Debug for Probe {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut probe = out.debug_struct("Probe");
        probe.field("core", &self.slot.core).finish_non_exhaustive()
    }
}

/// Nanoseconds since 1970, from the vDSO. Only captures and records of failures pay for it.
fn wall_clock() -> u64 {
    let elapsed = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
    elapsed.as_nanos() as u64
}

#[cfg(test)]
mod tests;
