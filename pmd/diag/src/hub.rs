//! Where everything that can be asked about an instance is kept.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Instant, SystemTime};

use crate::control::Handlers;
use crate::dump::{self, Dump, MAX_QUEUE_BYTES, Record};
use crate::ping::Mailbox;
use crate::probe::Slot;
use crate::{
    CacheOccupancy, CoreStats, DumpLevel, Inventory, Layer, MrRecord, Neighbour, PingOutcome,
    PingRequest, Probe, QpRecord, State, Stats, Status, Tally, TraceClasses,
};

/// The meeting point of an instance's writers and readers. It outlives a reopened device.
///
/// Its locks are held only to copy data, never across I/O, and polling cores take none of them.
pub struct Hub {
    started: Instant,
    heartbeat_ms: AtomicU64,
    pub(crate) trace_overruns: AtomicU64,
    pub(crate) capture_taken: AtomicBool,
    kernel_socket_drops: AtomicU64,
    /// What carries out the control requests that change the instance.
    pub handlers: Handlers,
    /// The QPs, listeners and regions that exist.
    pub inventory: Inventory,
    probes: Mutex<Probes>,
    facts: Mutex<Facts>,
    dumps: Mutex<dump::Ring>,
    pings: Mutex<Mailbox>,
}

struct Probes {
    slots: Vec<Arc<Slot>>,
    classes: TraceClasses,
    /// What each client that is tracing has asked for besides.
    leases: Vec<TraceClasses>,
}

impl Probes {
    fn apply_classes(&self) {
        let leases = self.leases.iter().copied();
        let classes = leases.fold(self.classes, TraceClasses::union);
        for slot in &self.slots {
            slot.trace_classes.store(classes.bits(), Relaxed);
        }
    }
}

/// What the control thread last published.
#[derive(Default)]
struct Facts {
    status: Status,
    /// Why no traffic flows although the device works.
    outage: Option<String>,
    /// By subject.
    warnings: BTreeMap<String, String>,
    neighbours: BTreeMap<Layer, Vec<Neighbour>>,
    device: BTreeMap<String, u64>,
    /// By core.
    cache: BTreeMap<usize, CacheOccupancy>,
}

/// Diagnosis matters most after a panic, so poison is ignored.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Hub {
    /// A hub with no probes, in the state `Starting`.
    pub fn new() -> Arc<Self> {
        Arc::new(Self {
            started: Instant::now(),
            heartbeat_ms: AtomicU64::new(0),
            trace_overruns: AtomicU64::new(0),
            capture_taken: AtomicBool::new(false),
            kernel_socket_drops: AtomicU64::new(0),
            handlers: Handlers::default(),
            inventory: Inventory::default(),
            probes: Mutex::new(Probes {
                slots: Vec::new(),
                classes: TraceClasses::ERRORS,
                leases: Vec::new(),
            }),
            facts: Mutex::default(),
            dumps: Mutex::default(),
            pings: Mutex::default(),
        })
    }

    /// A probe for the core with this index. It carries on from the counts of a dropped one.
    pub fn core_probe(&self, index: usize) -> Probe {
        self.probe(Some(index))
    }

    /// A probe for the control thread. There may be several, which are shown as one.
    pub fn control_probe(&self) -> Probe {
        self.probe(None)
    }

    fn probe(&self, core: Option<usize>) -> Probe {
        let mut probes = lock(&self.probes);
        loop {
            let mut slots = probes.slots.iter().filter(|slot| slot.core == core);
            if let Some(probe) = slots.find_map(Slot::claim) {
                return probe;
            }
            probes.slots.push(Arc::new(Slot::new(core)));
            probes.apply_classes();
        }
    }

    /// Every slot. The list only grows, so a position in it is stable.
    pub(crate) fn slots(&self) -> Vec<Arc<Slot>> {
        lock(&self.probes).slots.clone()
    }

    /// Chooses the trace classes that are on when no client asks for more.
    pub fn set_trace_classes(&self, classes: TraceClasses) {
        let mut probes = lock(&self.probes);
        probes.classes = classes;
        probes.apply_classes();
    }

    pub(crate) fn lease_trace_classes(&self, classes: TraceClasses) {
        let mut probes = lock(&self.probes);
        probes.leases.push(classes);
        probes.apply_classes();
    }

    pub(crate) fn return_trace_classes(&self, classes: TraceClasses) {
        let mut probes = lock(&self.probes);
        if let Some(index) = probes.leases.iter().position(|&lease| lease == classes) {
            probes.leases.swap_remove(index);
        }
        probes.apply_classes();
    }

    /// The trace classes that are on when no client asks for more.
    pub fn trace_classes(&self) -> TraceClasses {
        lock(&self.probes).classes
    }

    /// Says that the control thread is not stuck. Call it on each turn of its loop.
    pub fn heartbeat(&self) {
        let now = self.started.elapsed().as_millis() as u64;
        self.heartbeat_ms.store(now, Relaxed);
    }

    /// Changes the published status. `change` must not block.
    pub fn update_status(&self, change: impl FnOnce(&mut Status)) {
        change(&mut lock(&self.facts).status);
    }

    /// The status as last published.
    pub fn status(&self) -> Status {
        let uptime = self.started.elapsed();
        let heartbeat_ms = self.heartbeat_ms.load(Relaxed);
        let facts = lock(&self.facts);
        let mut status = facts.status.clone();
        if status.state == State::Up && facts.outage.is_some() {
            (status.state, status.reason) = (State::LinkDown, facts.outage.clone());
        }
        Status {
            pid: std::process::id(),
            warnings: facts.warnings.values().cloned().collect(),
            driver_version: env!("CARGO_PKG_VERSION").to_owned(),
            uptime_s: uptime.as_secs(),
            control_busy_ms: (uptime.as_millis() as u64).saturating_sub(heartbeat_ms),
            ..status
        }
    }

    /// While there is a `reason`, an instance that is up is shown as `LinkDown`. Returns whether
    /// this is a change.
    pub fn set_outage(&self, reason: Option<String>) -> bool {
        std::mem::replace(&mut lock(&self.facts).outage, reason.clone()) != reason
    }

    /// Sets or clears the status's warning about `subject`. Returns whether that is a change, which
    /// the caller may want to log.
    pub fn set_warning(&self, subject: &str, text: Option<String>) -> bool {
        let warnings = &mut lock(&self.facts).warnings;
        let is_change = warnings.get(subject) != text.as_ref();
        match text {
            Some(text) => warnings.insert(subject.to_owned(), text),
            None => warnings.remove(subject),
        };
        is_change
    }

    /// Adds to [`Stats::kernel_socket_drops`].
    pub fn count_kernel_socket_drops(&self, count: u64) {
        self.kernel_socket_drops.fetch_add(count, Relaxed);
    }

    /// Replaces the neighbours of one layer.
    pub fn set_neighbours(&self, layer: Layer, mut neighbours: Vec<Neighbour>) {
        neighbours.sort_by_key(|neighbour| neighbour.address);
        lock(&self.facts).neighbours.insert(layer, neighbours);
    }

    /// The neighbours as last published, by layer and address.
    pub fn neighbours(&self) -> Vec<Neighbour> {
        let facts = lock(&self.facts);
        facts.neighbours.values().flatten().cloned().collect()
    }

    /// Publishes the device's counters under `snake_case` names, one of them
    /// [`RETRANSMISSIONS`](crate::RETRANSMISSIONS).
    pub fn set_device_counters<N: Into<String>>(&self, counts: impl IntoIterator<Item = (N, u64)>) {
        let named = counts.into_iter().map(|(name, count)| (name.into(), count));
        let named: BTreeMap<String, u64> = named.collect();
        if let Some(&total) = named.get(crate::RETRANSMISSIONS) {
            self.inventory.note_retransmissions(total);
        }
        lock(&self.facts).device = named;
    }

    /// Publishes a core's cache occupancy.
    pub fn set_cache_occupancy(&self, core: usize, occupancy: CacheOccupancy) {
        lock(&self.facts).cache.insert(core, occupancy);
    }

    /// Reads every counter.
    pub fn stats(&self) -> Stats {
        let slots = self.slots();
        let all = || slots.iter().map(Arc::as_ref);
        let of = |core| all().filter(move |slot| slot.core == core);
        let mut indices: Vec<_> = all().filter_map(|slot| slot.core).collect();
        indices.sort_unstable();
        indices.dedup();
        let dump_records = self.dumps().end();
        let facts = lock(&self.facts);
        let core_stats = |core| CoreStats {
            core,
            cpu: of(Some(core)).find_map(Slot::cpu),
            cache: facts.cache.get(&core).cloned(),
            tally: Tally::of(of(Some(core))),
        };
        Stats {
            uptime_us: self.started.elapsed().as_micros() as u64,
            total: Tally::of(all()),
            cores: indices.into_iter().map(core_stats).collect(),
            control: Tally::of(of(None)),
            device: facts.device.clone(),
            dump_records,
            trace_overruns: self.trace_overruns.load(Relaxed),
            log_lines_dropped: crate::log::dropped_lines(),
            kernel_socket_drops: self.kernel_socket_drops.load(Relaxed),
        }
    }

    /// Which objects leave a record. Ask before taking a snapshot that would be thrown away.
    pub fn dump_level(&self) -> DumpLevel {
        self.dumps().level
    }

    /// Chooses which objects leave a record.
    pub fn set_dump_level(&self, level: DumpLevel) {
        self.dumps().level = level;
    }

    /// Stamps the record and keeps it, if the level asks for it. Not for polling cores.
    pub fn record_qp(&self, mut record: QpRecord) {
        if self.dump_level().keeps_qp(record.had_error()) {
            record.time = SystemTime::now();
            let latest = |core| lock(&self.facts).cache.get(&core).cloned();
            record.cache = record
                .core
                .and_then(latest)
                .filter(|cache| cache.error.is_none());
            for queue in &mut record.queues {
                queue.entries.truncate(MAX_QUEUE_BYTES);
                queue.entries.shrink_to_fit();
            }
            self.dumps().push(Record::Qp(record));
        }
    }

    /// Records a destroyed memory region, if the level is `All`. Not for polling cores.
    pub fn record_mr(&self, mr_type: &str, lkey: u32, rkey: u32, size: u64) {
        if self.dump_level() == DumpLevel::All {
            self.dumps().push(Record::Mr(MrRecord {
                time: SystemTime::now(),
                mr_type: mr_type.to_owned(),
                lkey,
                rkey,
                size,
            }));
        }
    }

    /// A copy of the dump ring.
    pub fn dump(&self) -> Dump {
        let (records, overwritten) = self.dumps().since(0);
        let mut dump = Dump {
            overwritten,
            ..Dump::default()
        };
        dump.extend(records.into_iter().map(Arc::unwrap_or_clone));
        dump
    }

    pub(crate) fn dumps(&self) -> MutexGuard<'_, dump::Ring> {
        lock(&self.dumps)
    }

    /// The next echo request that the control thread should send.
    pub fn take_ping(&self) -> Option<PingRequest> {
        self.pings().take_request()
    }

    /// Reports a reply, or why the request could not be sent. A late or repeated report is
    /// ignored, and none is needed for a request that goes unanswered.
    pub fn finish_ping(&self, id: u16, outcome: PingOutcome) {
        self.pings().finish(id, outcome);
    }

    pub(crate) fn pings(&self) -> MutexGuard<'_, Mailbox> {
        lock(&self.pings)
    }
}

impl std::fmt::Debug for Hub {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("Hub").finish_non_exhaustive()
    }
}
