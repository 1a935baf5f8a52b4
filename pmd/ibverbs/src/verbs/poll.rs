//! `ibv_poll_cq`.

use std::hint::cold_path;
use std::{mem, thread};

use bnxt_diag::{Class, Counter, Direction, DropReason, Probe};
use bnxt_driver::qp::{self, Failed, Handler, NoBuffer, Pause, SendCompletion};
use bnxt_driver::queues::{Opcode, RecvCompletion};
use bnxt_driver::{CqId, QpState, Qpn};
use libc::c_int;

use super::cq::{Cq, CqQueue};
use super::qp_table::Lookup;
use crate::abi::*;
use crate::call::{self, Result, within};
use crate::object::Object;

const CALL: &str = "ibv_poll_cq";
/// The most CQEs in one poll, so that a card which wrote them without end could not hold the caller.
const BUDGET: usize = 1 << 20;
/// What libbnxt_re puts in a datagram's `sl`, and UCX reads from it.
const SL_IPV4: u8 = 2;
const SL_IPV6: u8 = 3;

/// The program's array, as far as it is still empty.
#[derive(Clone, Copy)]
struct Room {
    next: *mut ibv_wc,
    entries: c_int,
}

/// Turns what the driver reports into entries of the array.
struct Completions<'a, 'table> {
    room: Room,
    has_failed_qp: bool,
    qps: &'a Lookup<'table>,
    probe: &'a Probe,
}

impl<'a, 'table> Completions<'a, 'table> {
    #[inline(always)]
    fn new(room: Room, qps: &'a Lookup<'table>, probe: &'a Probe) -> Self {
        Self {
            room,
            has_failed_qp: false,
            qps,
            probe,
        }
    }

    /// Counts the successes, and gives the room that is left.
    #[inline(always)]
    fn finish(self, cq: &mut qp::Cq) -> Room {
        let (probe, counts) = (self.probe, mem::take(&mut cq.counts));
        probe.completed(Direction::Send, Class::Success, counts.sends.into());
        probe.completed(Direction::Receive, Class::Success, counts.receives as u64);
        probe.add(Counter::RxPackets, counts.receives as u64);
        self.room
    }

    #[inline(always)]
    fn push(&mut self, completion: ibv_wc) -> &mut ibv_wc {
        debug_assert!(!self.is_full());
        // SAFETY: a poll reports nothing to a full handler, so this is within the array.
        unsafe {
            let place = self.room.next;
            place.write(completion);
            self.room.next = place.add(1);
            self.room.entries -= 1;
            &mut *place
        }
    }
}

#[inline(always)]
fn wc_opcode(opcode: Opcode) -> u32 {
    match opcode {
        Opcode::Send => IBV_WC_SEND,
        Opcode::Write => IBV_WC_RDMA_WRITE,
        Opcode::Read => IBV_WC_RDMA_READ,
        Opcode::CompareSwap => IBV_WC_COMP_SWAP,
        Opcode::FetchAdd => IBV_WC_FETCH_ADD,
        Opcode::Receive => IBV_WC_RECV,
    }
}

impl Handler<NoBuffer> for Completions<'_, '_> {
    #[inline(always)]
    fn sent(&mut self, _: u64, wr_id: u64, sent: SendCompletion, _: Option<NoBuffer>) {
        self.push(ibv_wc {
            wr_id,
            status: IBV_WC_SUCCESS,
            opcode: wc_opcode(sent.opcode),
            byte_len: sent.length,
            qp_num: sent.qpn.0,
            ..Default::default()
        });
    }

    #[inline(always)]
    fn received(
        &mut self,
        qp: u64,
        qpn: Qpn,
        wr_id: u64,
        receive: &RecvCompletion,
        _: Option<NoBuffer>,
    ) {
        if let Some(receiver) = self.qps.latest.get() {
            debug_assert_eq!(receiver.handle, qp);
            receiver.meter.received(1, receive.length.into());
        }
        self.probe.add(Counter::RxBytes, receive.length.into());
        let (src_qp, grh, sl) = match receive.source_qpn {
            Some(source) => (
                source,
                IBV_WC_GRH,
                if receive.is_ipv4() { SL_IPV4 } else { SL_IPV6 },
            ),
            None => (0, 0, 0),
        };
        let pushed = self.push(ibv_wc {
            wr_id,
            status: IBV_WC_SUCCESS,
            opcode: IBV_WC_RECV,
            byte_len: receive.length,
            qp_num: qpn.0,
            src_qp,
            wc_flags: grh,
            sl,
            ..Default::default()
        });
        if let Some(immediate) = receive.immediate {
            cold_path();
            (pushed.imm_data, pushed.wc_flags) = (immediate.to_be(), grh | IBV_WC_WITH_IMM);
            if receive.is_write() {
                pushed.opcode = IBV_WC_RECV_RDMA_WITH_IMM;
            }
        } else if let Some(key) = receive.invalidated_key {
            cold_path();
            (pushed.imm_data, pushed.wc_flags) = (key, IBV_WC_WITH_INV);
        }
    }

    fn failed(&mut self, _: u64, failed: Failed, _: Option<NoBuffer>) {
        self.probe.failed(bnxt_fabric::record::failure(&failed));
        self.push(ibv_wc {
            wr_id: failed.id,
            status: failed.status as u32,
            opcode: wc_opcode(failed.opcode),
            vendor_err: failed.vendor_status.into(),
            qp_num: failed.qpn.0,
            ..Default::default()
        });
    }

    fn qp_failed(&mut self, _: u64) {
        self.has_failed_qp = true;
    }

    #[inline(always)]
    fn is_full(&self) -> bool {
        self.room.entries == 0
    }

    fn refused(&mut self) {
        self.probe.dropped(DropReason::BadCompletion, 1);
    }

    fn traced(&mut self, is_send: bool, cq: CqId, consumed: u64) {
        let direction = if is_send {
            Direction::Send
        } else {
            Direction::Receive
        };
        self.probe.trace_success(direction, cq.0, consumed);
    }
}

/// Fills the array with plain successes. Gives the room that is left, and whether the CQ has more
/// that only [`take_any`] can report.
///
/// # Safety
///
/// The CQ must be alive, and there must be some room.
#[inline(always)]
unsafe fn take_successes(cq: &Cq, room: Room) -> (Room, bool) {
    let mut held = cq.queue.family.lock();
    // SAFETY: the caller's promise.
    let (CqQueue { cq, qps, .. }, probe) = unsafe { held.own(&cq.queue) };
    if probe.tracing().any_success() || cq.is_flushing() {
        cold_path();
        return (room, cq.has_work());
    }
    let qps = qps.lookup();
    let mut out = Completions::new(room, &qps, probe);
    cq.begin_poll();
    if cq.poll_successes(&mut &qps, BUDGET, &mut out) == Pause::SlowPath {
        cold_path();
        return (out.finish(cq), true);
    }
    // An empty poll leaves the counters' cache lines alone.
    if out.room.entries == room.entries {
        return (out.room, false);
    }
    (out.finish(cq), false)
}

/// Fills as much as it can of the array. Gives the room that is left, and whether some QP must be
/// stopped.
fn take_any(cq: &Cq, room: Room) -> (Room, bool) {
    cq.queue.with(|CqQueue { cq, qps, .. }, probe| {
        let qps = qps.lookup();
        let mut out = Completions::new(room, &qps, probe);
        if probe.tracing().any_success() {
            while !out.is_full() && cq.poll_one(&mut &qps, &mut out) {}
        }
        cq.poll(&mut &qps, &mut out);
        let has_failed_qp = out.has_failed_qp;
        (out.finish(cq), has_failed_qp)
    })
}

/// Goes on with a poll, whatever it meets, and gives how many entries stay empty. It waits for
/// firmware to stop a QP that has failed, so that a program which has had its event finds the
/// failed request.
#[inline(never)]
fn take_rest(cq: &Cq, mut room: Room) -> c_int {
    let mut can_stop = true;
    loop {
        let has_failed_qp;
        (room, has_failed_qp) = take_any(cq, room);
        if !has_failed_qp || !can_stop {
            return room.entries;
        }
        can_stop = call::uncancelled(|| stop_failed_qps(cq)).is_ok();
    }
}

fn stop_failed_qps(cq: &Cq) -> Result<()> {
    cq.context.nic.with(|agent, services| {
        let qps: Vec<_> = cq
            .queue
            .with(|queue, _| queue.qps.iter().cloned().collect());
        for qp in qps.iter().filter(|qp| qp.state() == QpState::Failing) {
            agent.stop(services, qp, None);
        }
        Ok(())
    })
}

/// A software NIC works only while some thread steps it. So a poll that has found nothing does,
/// and looks again.
#[cold]
#[inline(never)]
fn poll_after_step(cq: &Cq, room: Room) -> c_int {
    let nic = &cq.context.nic;
    if let Err(failure) = nic.check_owned() {
        return -failure.report(CALL);
    }
    if !call::uncancelled(|| nic.control.backend.step_software_nic()) {
        // The peer may be waiting for this CPU.
        thread::yield_now();
    }
    room.entries - take_rest(cq, room)
}

#[cold]
#[inline(never)]
fn poll_without_room(entries: c_int) -> c_int {
    within("num_entries", entries, 0..=c_int::MAX).unwrap_or_else(|failure| -failure.report(CALL))
}

pub(super) unsafe extern "C" fn poll_cq(
    cq: *mut ibv_cq,
    entries: c_int,
    next: *mut ibv_wc,
) -> c_int {
    if entries <= 0 {
        return poll_without_room(entries);
    }
    // SAFETY: the call's contract.
    call::guarded::<{ -libc::EIO }>(CALL, || unsafe {
        let cq = Cq::at(cq);
        match take_successes(cq, Room { next, entries }) {
            (left, true) => entries - take_rest(cq, left),
            (left, false) if left.entries == entries && cq.is_simulated => {
                poll_after_step(cq, left)
            }
            (left, false) => entries - left.entries,
        }
    })
}
