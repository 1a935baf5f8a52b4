//! Carries out one client's requests, and undoes what it switched on when it goes.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use serde::Serialize;

use super::protocol::{
    CaptureBatch, DumpPage, MAX_SNAP_LEN, Request, Response, TraceBatch, VERSION, Versioned,
};
use crate::probe::Slot;
use crate::serve::Answer;
use crate::{Hub, TraceClasses};

const RECORDS_PER_PAGE: usize = 32;
/// A read of the capture rings stops once it has this many bytes.
const CAPTURE_BYTES_PER_READ: usize = 1 << 20;

/// One client of the control socket, without the socket.
pub struct Session {
    hub: Arc<Hub>,
    trace: Option<Trace>,
    capture: Option<Capture>,
    ping: Option<u16>,
}

fn ok(value: impl Serialize) -> Answer {
    let bytes = Versioned::line(Response::Ok(value));
    Answer { bytes, last: false }
}

/// An error also ends the connection, so that junk costs one answer.
pub(super) fn refusal(reason: impl Into<String>) -> Answer {
    let bytes = Versioned::line(Response::<()>::Error(reason.into()));
    Answer { bytes, last: true }
}

fn parse(line: &[u8]) -> Result<Request, String> {
    let unreadable = |error| format!("not a request that this version knows: {error}");
    let request: Versioned<serde_json::Value> = serde_json::from_slice(line).map_err(unreadable)?;
    match request.version {
        VERSION => serde_json::from_value(request.body).map_err(unreadable),
        other => Err(format!(
            "it speaks protocol version {VERSION}, not {other}; use the pmd-ctl that came with it"
        )),
    }
}

impl Session {
    /// A client that has just connected.
    pub fn new(hub: Arc<Hub>) -> Self {
        Self {
            hub,
            trace: None,
            capture: None,
            ping: None,
        }
    }

    /// Carries out one line.
    pub fn answer(&mut self, line: &[u8]) -> Answer {
        parse(line).map_or_else(refusal, |request| self.carry_out(request))
    }

    fn carry_out(&mut self, request: Request) -> Answer {
        let hub = &self.hub;
        match request {
            Request::Status => ok(hub.status()),
            Request::Stats => ok(hub.stats()),
            Request::Neighbours => ok(hub.neighbours()),
            Request::Resources => ok(hub.inventory.resources()),
            Request::Dump { from } => dump_page(hub, from),
            Request::DumpLevel { set } => {
                if let Some(level) = set {
                    hub.set_dump_level(level);
                }
                ok(hub.dump_level())
            }
            Request::TraceClasses { set } => {
                if let Some(classes) = set {
                    hub.set_trace_classes(classes);
                }
                ok(hub.trace_classes())
            }
            Request::TraceStart { classes, history } => {
                self.trace = Some(Trace::start(hub, classes, history));
                ok(())
            }
            Request::TraceRead => match &mut self.trace {
                Some(trace) => ok(trace.read()),
                None => refusal("send trace_start first"),
            },
            Request::CaptureStart { snap_len } => {
                self.capture = None;
                self.capture = Capture::start(hub, snap_len);
                match self.capture {
                    Some(_) => ok(()),
                    None => refusal("another capture is running; stop it first"),
                }
            }
            Request::CaptureRead => match &mut self.capture {
                Some(capture) => ok(capture.read()),
                None => refusal("send capture_start first"),
            },
            Request::PingStart { address, size } => {
                self.forget_ping();
                self.ping = Some(self.hub.pings().submit(address, size));
                ok(())
            }
            Request::PingRead => match self.ping {
                Some(id) => ok(hub.pings().outcome(id)),
                None => refusal("send ping_start first"),
            },
            Request::Peers(change) => match hub.handlers.peers.get() {
                Some(handle) => handle(change).map_or_else(refusal, ok),
                None => refusal("it has no IPoIB link, so it lists no peers"),
            },
            Request::Reload => match hub.handlers.reload.get() {
                Some(handle) => handle(()).map_or_else(refusal, ok),
                None => refusal("only a pmd that has finished starting can reload its settings"),
            },
        }
    }

    fn forget_ping(&mut self) {
        if let Some(id) = self.ping.take() {
            self.hub.pings().forget(id);
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.forget_ping();
    }
}

fn dump_page(hub: &Hub, from: u64) -> Answer {
    let (records, overwritten) = hub.dumps().since(from);
    let first = from + overwritten;
    let page: Vec<_> = records
        .iter()
        .take(RECORDS_PER_PAGE)
        .map(Arc::as_ref)
        .collect();
    ok(DumpPage {
        overwritten,
        next: first + page.len() as u64,
        end: first + records.len() as u64,
        records: page,
    })
}

struct Trace {
    hub: Arc<Hub>,
    classes: TraceClasses,
    /// The next position to read in each slot's ring.
    cursors: Vec<u64>,
}

impl Trace {
    fn start(hub: &Arc<Hub>, classes: TraceClasses, history: bool) -> Self {
        let position = |slot: &Arc<Slot>| match history {
            true => slot.trace.oldest(),
            false => slot.trace.written(),
        };
        let cursors = hub.slots().iter().map(position).collect();
        hub.lease_trace_classes(classes);
        Self {
            hub: Arc::clone(hub),
            classes,
            cursors,
        }
    }

    fn read(&mut self) -> TraceBatch {
        let slots = self.hub.slots();
        self.cursors.resize(slots.len(), 0);
        let mut batch = TraceBatch::default();
        for (slot, cursor) in slots.iter().zip(&mut self.cursors) {
            batch.overruns += slot.trace.read(slot.core, cursor, &mut batch.records);
        }
        self.hub.trace_overruns.fetch_add(batch.overruns, Relaxed);
        batch
    }
}

impl Drop for Trace {
    fn drop(&mut self) {
        self.hub.return_trace_classes(self.classes);
    }
}

struct Capture {
    hub: Arc<Hub>,
    snap_len: usize,
    /// The slots that have been switched on, each with what it had missed before.
    armed: Vec<(Arc<Slot>, u64)>,
}

impl Capture {
    fn start(hub: &Arc<Hub>, snap_len: usize) -> Option<Self> {
        if hub.capture_taken.swap(true, Relaxed) {
            return None;
        }
        let mut capture = Self {
            hub: Arc::clone(hub),
            snap_len: snap_len.min(MAX_SNAP_LEN),
            armed: Vec::new(),
        };
        capture.arm_new_slots();
        Some(capture)
    }

    fn arm_new_slots(&mut self) {
        for slot in self.hub.slots().into_iter().skip(self.armed.len()) {
            slot.capture.prepare(self.snap_len);
            let missed_before = slot.capture.missed();
            slot.capturing.store(true, Relaxed);
            self.armed.push((slot, missed_before));
        }
    }

    fn read(&mut self) -> CaptureBatch {
        self.arm_new_slots();
        let mut batch = CaptureBatch::default();
        for (slot, missed_before) in &self.armed {
            let mut budget = CAPTURE_BYTES_PER_READ / self.armed.len();
            while budget > 0
                && let Some(packet) = slot.capture.pop()
            {
                budget = budget.saturating_sub(packet.bytes.len());
                batch.packets.push(packet);
            }
            batch.missed += slot.capture.missed() - missed_before;
        }
        batch.packets.sort_by_key(|packet| packet.time_ns);
        batch
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        for (slot, _) in &self.armed {
            slot.capturing.store(false, Relaxed);
        }
        self.hub.capture_taken.store(false, Relaxed);
    }
}
