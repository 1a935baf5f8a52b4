//! `ibv_poll_cq`.

use std::thread;

use bnxt_diag::{Class, Counter, Direction, DropReason, Meter, Probe};
use bnxt_driver::qp::{Failed, Handler, NoBuffer, SendCompletion};
use bnxt_driver::queues::{Opcode, RecvCompletion};
use bnxt_driver::{CqId, QpState, Qpn};
use libc::c_int;

use super::cq::{Cq, CqQueue};
use super::qp_table::ByHandle;
use crate::abi::*;
use crate::call::{self, Result, fail};
use crate::object::Object;

/// What libbnxt_re puts in a datagram's `sl`, and UCX reads from it.
const SL_IPV4: u8 = 2;
const SL_IPV6: u8 = 3;

/// The program's array, as far as it is still empty.
struct Completions<'a> {
    next: *mut ibv_wc,
    end: *mut ibv_wc,
    received_bytes: u64,
    has_failed_qp: bool,
    meters: &'a ByHandle<Meter>,
    probe: &'a Probe,
}

impl Completions<'_> {
    #[inline(always)]
    fn push(&mut self, completion: ibv_wc) {
        debug_assert!(!self.is_full());
        // SAFETY: a poll reports nothing to a full handler, so this is within the array.
        unsafe {
            self.next.write(completion);
            self.next = self.next.add(1);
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

impl Handler<NoBuffer> for Completions<'_> {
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
        let (imm_data, flag) = match (receive.immediate, receive.invalidated_key) {
            (Some(immediate), _) => (immediate.to_be(), IBV_WC_WITH_IMM),
            (None, Some(key)) => (key, IBV_WC_WITH_INV),
            (None, None) => (0, 0),
        };
        let (src_qp, grh, sl) = match receive.source_qpn {
            Some(source) => (
                source,
                IBV_WC_GRH,
                if receive.is_ipv4() { SL_IPV4 } else { SL_IPV6 },
            ),
            None => (0, 0, 0),
        };
        if let Some(meter) = self.meters.get(qp) {
            meter.received(1, receive.length.into());
        }
        self.received_bytes += u64::from(receive.length);
        self.push(ibv_wc {
            wr_id,
            status: IBV_WC_SUCCESS,
            opcode: if receive.is_write() {
                IBV_WC_RECV_RDMA_WITH_IMM
            } else {
                IBV_WC_RECV
            },
            byte_len: receive.length,
            imm_data,
            qp_num: qpn.0,
            src_qp,
            wc_flags: flag | grh,
            sl,
            ..Default::default()
        });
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
        self.next == self.end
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

/// Fills as much as it can of the array from `start` to `end`. Gives the end of what it has
/// filled, and whether some QP must be stopped.
#[inline(always)]
fn take(cq: &Cq, start: *mut ibv_wc, end: *mut ibv_wc) -> (*mut ibv_wc, bool) {
    cq.queue.with(
        #[inline(always)]
        |CqQueue {
             cq, qps, meters, ..
         },
         probe| {
            if !cq.has_work() {
                return (start, false);
            }
            let mut out = Completions {
                next: start,
                end,
                received_bytes: 0,
                has_failed_qp: false,
                meters,
                probe,
            };
            if probe.tracing().any_success() {
                while !out.is_full() && cq.poll_one(qps, &mut out) {}
            }
            cq.poll(qps, &mut out);
            let counts = std::mem::take(&mut cq.counts);
            probe.completed(Direction::Send, Class::Success, counts.sends as u64);
            probe.completed(Direction::Receive, Class::Success, counts.receives as u64);
            probe.add(Counter::RxPackets, counts.receives as u64);
            probe.add(Counter::RxBytes, out.received_bytes);
            (out.next, out.has_failed_qp)
        },
    )
}

/// Stops the QPs that a poll has found to have failed, and goes on with that poll. It waits for
/// firmware, so that a program which has had its event finds the failed request.
#[cold]
#[inline(never)]
fn take_after_failure(cq: &Cq, mut next: *mut ibv_wc, end: *mut ibv_wc) -> *mut ibv_wc {
    loop {
        let stopped = call::uncancelled(|| {
            cq.context.nic.with(|agent, services| {
                let qps: Vec<_> = cq
                    .queue
                    .with(|queue, _| queue.qps.iter().cloned().collect());
                for qp in qps.iter().filter(|qp| qp.state() == QpState::Failing) {
                    agent.stop(services, qp, None);
                }
                Ok(())
            })
        });
        let has_failed_qp;
        (next, has_failed_qp) = take(cq, next, end);
        if !has_failed_qp || stopped.is_err() {
            return next;
        }
    }
}

/// A software NIC works only while some thread steps it.
#[cold]
#[inline(never)]
fn step_software_nic(cq: &Cq) -> Result<()> {
    let nic = &cq.context.nic;
    nic.check_owned()?;
    let has_work = || cq.queue.with(|queue, _| queue.cq.has_work());
    if !has_work() && !call::uncancelled(|| nic.control.backend.step_software_nic()) {
        // The peer may be waiting for this CPU.
        thread::yield_now();
    }
    Ok(())
}

pub(super) unsafe extern "C" fn poll_cq(cq: *mut ibv_cq, room: c_int, array: *mut ibv_wc) -> c_int {
    let polled = call::catching(
        #[inline(always)]
        || {
            let Ok(room) = usize::try_from(room) else {
                return fail!(EINVAL, "num_entries is negative");
            };
            // SAFETY: the call's contract.
            let (cq, end) = unsafe { (Cq::at(cq), array.add(room)) };
            if cq.is_simulated {
                step_software_nic(cq)?;
            }
            let (mut next, has_failed_qp) = take(cq, array, end);
            if has_failed_qp {
                next = take_after_failure(cq, next, end);
            }
            // SAFETY: both are in the array.
            Ok(unsafe { next.offset_from_unsigned(array) } as c_int)
        },
    );
    polled.unwrap_or_else(|failure| -failure.report("ibv_poll_cq"))
}
