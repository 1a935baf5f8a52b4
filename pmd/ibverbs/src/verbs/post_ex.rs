//! The `ibv_wr_*` calls. They gather a batch aside, which `ibv_wr_complete` posts whole or not at all.
//!
//! Programs poll in the middle of a batch, so what is held across it is the mutex in the QP's head.

use std::{ptr, slice};

use bnxt_diag::Probe;
use libc::c_int;

use super::post_send::{self, Checked, Written};
use super::qp::{Qp, QpQueues};
use crate::abi::*;
use crate::call::{self, Failure, Result, ensure, fail};
use crate::object::Object;

pub(super) const DATAGRAM_OPERATIONS: u64 = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;
pub(super) const CONNECTED_OPERATIONS: u64 = DATAGRAM_OPERATIONS
    | IBV_QP_EX_WITH_SEND_WITH_INV
    | IBV_QP_EX_WITH_RDMA_WRITE
    | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM
    | IBV_QP_EX_WITH_RDMA_READ
    | IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP
    | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;

/// Work requests that point into `sges` and `inline`. None of the three ever grows.
pub(super) struct Batch {
    requests: Vec<ibv_send_wr>,
    sges: Vec<ibv_sge>,
    inline: Vec<u8>,
    cap: ibv_qp_cap,
    /// The first mistake, which only `ibv_wr_complete` can report.
    failure: Option<Failure>,
}

impl Batch {
    pub(super) fn new(cap: ibv_qp_cap) -> Self {
        let for_each = |amount: u32| cap.max_send_wr as usize * amount as usize;
        Self {
            requests: Vec::with_capacity(for_each(1)),
            sges: Vec::with_capacity(for_each(cap.max_send_sge)),
            inline: Vec::with_capacity(for_each(cap.max_inline_data)),
            cap,
            failure: None,
        }
    }

    fn latest(&mut self) -> Result<&mut ibv_send_wr> {
        self.requests.last_mut().map_or_else(
            || fail!(EINVAL, "a setter came before any ibv_wr_send or its like"),
            Ok,
        )
    }

    fn set_sges(&mut self, sges: &[ibv_sge]) -> Result<()> {
        let (count, most) = (sges.len(), self.cap.max_send_sge as usize);
        ensure!(
            count <= most,
            EINVAL,
            "num_sge is {count}; the QP's max_send_sge is {most}"
        );
        let start = self.sges.len();
        ensure!(
            self.latest()?.num_sge == 0,
            EINVAL,
            "a request was given its data twice"
        );
        self.sges.extend_from_slice(sges);
        let list = self.sges.as_mut_ptr().wrapping_add(start);
        let wr = self.latest()?;
        (wr.sg_list, wr.num_sge) = (list, count as c_int);
        Ok(())
    }

    /// # Safety
    ///
    /// The pieces must be readable.
    unsafe fn set_inline(&mut self, pieces: &[ibv_data_buf]) -> Result<()> {
        let length = pieces
            .iter()
            .fold(0, |sum: usize, piece| sum.saturating_add(piece.length));
        let most = self.cap.max_inline_data as usize;
        ensure!(
            length <= most,
            EINVAL,
            "the inline data has {length} bytes; the QP's max_inline_data is {most}"
        );
        let addr = self
            .inline
            .as_mut_ptr()
            .wrapping_add(self.inline.len())
            .expose_provenance() as u64;
        self.set_sges(&[ibv_sge {
            addr,
            length: length as u32,
            lkey: 0,
        }])?;
        for piece in pieces {
            // SAFETY: the caller's promise.
            self.inline
                .extend_from_slice(unsafe { array(piece.addr, piece.length) });
        }
        self.latest()?.send_flags |= IBV_SEND_INLINE;
        Ok(())
    }

    /// # Safety
    ///
    /// The QP, and the address handles that the batch names, must be alive.
    unsafe fn post(&mut self, qp: &Qp) -> Result<()> {
        self.failure.take().map_or(Ok(()), Err)?;
        let post = |queues: &mut QpQueues, probe: &Probe| {
            let is_sending = queues.is_sending()?;
            let (count, room) = (self.requests.len(), queues.qp.sq.room());
            ensure!(
                count <= room as usize,
                ENOMEM,
                "the batch has {count} requests; the send queue has room for {room}"
            );
            let mut written = Written::default();
            // SAFETY: the caller's promise; all else that they point to is the batch's own.
            unsafe {
                // A request that fails has written nothing, so the first needs no check of its own.
                for wr in self.requests.iter().skip(1) {
                    Checked::new(queues, wr)?;
                }
                for wr in &self.requests {
                    written.add(post_send::write(queues, wr)?);
                }
            }
            if is_sending && count != 0 {
                qp.ring_sends(queues, written, probe);
            }
            Ok(())
        };
        // SAFETY: the caller's promise.
        unsafe { qp.post(qp.queues.family.lock(), post) }
    }
}

/// # Safety
///
/// Unless `count` is 0, `start` must be valid for that many.
unsafe fn array<'a, T>(start: *const T, count: usize) -> &'a [T] {
    if count == 0 {
        &[]
    } else {
        // SAFETY: the caller's promise.
        unsafe { slice::from_raw_parts(start, count) }
    }
}

/// # Safety
///
/// `qp` must be from `ibv_qp_to_qp_ex`, and this thread must have begun a batch on it.
unsafe fn batch<'a>(qp: *mut ibv_qp_ex) -> &'a mut Batch {
    // SAFETY: the caller's promise, by which the QP has a batch and its head's mutex is held.
    unsafe { &mut *Qp::at(qp.cast()).batch.as_ref().unwrap_unchecked().get() }
}

/// Makes a change to the batch, unless an earlier one has failed.
///
/// # Safety
///
/// As for [`batch`].
unsafe fn change(qp: *mut ibv_qp_ex, change: impl FnOnce(&mut Batch) -> Result<()>) {
    // SAFETY: the caller's promise.
    let batch = unsafe { batch(qp) };
    if batch.failure.is_none() {
        batch.failure = call::catching(|| change(batch)).err();
    }
}

/// # Safety
///
/// As for [`batch`].
unsafe fn add(qp: *mut ibv_qp_ex, opcode: u32, imm_data: u32, wr: wr_target) {
    // SAFETY: the caller's promise.
    unsafe {
        let (wr_id, send_flags) = ((*qp).wr_id, (*qp).wr_flags & !IBV_SEND_INLINE);
        change(qp, |batch| {
            let most = batch.cap.max_send_wr as usize;
            ensure!(
                batch.requests.len() < most,
                ENOMEM,
                "the batch has more requests than the QP's max_send_wr of {most}"
            );
            let (next, sg_list) = (ptr::null_mut(), ptr::null_mut());
            batch.requests.push(ibv_send_wr {
                wr_id,
                next,
                sg_list,
                num_sge: 0,
                opcode,
                send_flags,
                imm_data,
                wr,
            });
            Ok(())
        });
    }
}

fn rdma(rkey: u32, remote_addr: u64) -> wr_target {
    wr_target {
        rdma: wr_rdma { remote_addr, rkey },
    }
}

fn atomic(rkey: u32, remote_addr: u64, compare_add: u64, swap: u64) -> wr_target {
    wr_target {
        atomic: wr_atomic {
            remote_addr,
            compare_add,
            swap,
            rkey,
        },
    }
}

/// A C function with these parameters and this body.
macro_rules! operation {
    (|$qp:ident $(, $name:ident: $type:ty)*| $(-> $result:ty)? $body:block) => {{
        unsafe extern "C" fn operation($qp: *mut ibv_qp_ex $(, $name: $type)*) $(-> $result)? {
            // SAFETY: the call's contract.
            unsafe { $body }
        }
        Some(operation)
    }};
}

/// A head with only its functions filled in.
pub(super) fn operations() -> ibv_qp_ex {
    ibv_qp_ex {
        wr_start: operation!(|qp| {
            libc::pthread_mutex_lock(&raw mut (*qp).qp_base.mutex);
        }),
        wr_complete: operation!(|qp| -> c_int {
            let outcome = call::catching(|| batch(qp).post(Qp::at(qp.cast())));
            abort(qp);
            outcome.map_or_else(|failure| failure.report("ibv_wr_complete"), |()| 0)
        }),
        wr_abort: Some(abort),
        wr_send: operation!(|qp| { add(qp, IBV_WR_SEND, 0, wr_target::default()) }),
        wr_send_imm: operation!(|qp, imm: u32| {
            add(qp, IBV_WR_SEND_WITH_IMM, imm, wr_target::default())
        }),
        wr_send_inv: operation!(|qp, key: u32| {
            add(qp, IBV_WR_SEND_WITH_INV, key, wr_target::default())
        }),
        wr_rdma_read: operation!(|qp, key: u32, at: u64| {
            add(qp, IBV_WR_RDMA_READ, 0, rdma(key, at))
        }),
        wr_rdma_write: operation!(|qp, key: u32, at: u64| {
            add(qp, IBV_WR_RDMA_WRITE, 0, rdma(key, at))
        }),
        wr_rdma_write_imm: operation!(|qp, key: u32, at: u64, imm: u32| {
            add(qp, IBV_WR_RDMA_WRITE_WITH_IMM, imm, rdma(key, at))
        }),
        wr_atomic_fetch_add: operation!(|qp, key: u32, at: u64, addend: u64| {
            add(
                qp,
                IBV_WR_ATOMIC_FETCH_AND_ADD,
                0,
                atomic(key, at, addend, 0),
            )
        }),
        wr_atomic_cmp_swp: operation!(|qp, key: u32, at: u64, compare: u64, swap: u64| {
            add(
                qp,
                IBV_WR_ATOMIC_CMP_AND_SWP,
                0,
                atomic(key, at, compare, swap),
            )
        }),
        wr_set_ud_addr: operation!(|qp, ah: *mut ibv_ah, remote_qpn: u32, remote_qkey: u32| {
            let ud = wr_ud {
                ah,
                remote_qpn,
                remote_qkey,
            };
            change(qp, |batch| batch.latest().map(|wr| wr.wr.ud = ud))
        }),
        wr_set_sge: operation!(|qp, lkey: u32, addr: u64, length: u32| {
            change(qp, |batch| {
                batch.set_sges(&[ibv_sge { addr, length, lkey }])
            })
        }),
        wr_set_sge_list: operation!(|qp, count: usize, sges: *const ibv_sge| {
            change(qp, |batch| batch.set_sges(array(sges, count)))
        }),
        wr_set_inline_data: operation!(|qp, addr: *const u8, length: usize| {
            change(qp, |batch| {
                batch.set_inline(&[ibv_data_buf { addr, length }])
            })
        }),
        wr_set_inline_data_list: operation!(|qp, count: usize, pieces: *const ibv_data_buf| {
            change(qp, |batch| batch.set_inline(array(pieces, count)))
        }),
        ..Default::default()
    }
}

unsafe extern "C" fn abort(qp: *mut ibv_qp_ex) {
    // SAFETY: the call's contract, by which this thread holds the head's mutex.
    unsafe {
        let batch = batch(qp);
        batch.requests.clear();
        batch.sges.clear();
        batch.inline.clear();
        batch.failure = None;
        libc::pthread_mutex_unlock(&raw mut (*qp).qp_base.mutex);
    }
}

pub(crate) unsafe extern "C" fn ibv_qp_to_qp_ex(qp: *mut ibv_qp) -> *mut ibv_qp_ex {
    call::pointer("ibv_qp_to_qp_ex", || {
        // SAFETY: the call's contract.
        let has_batch = unsafe { Qp::shared("qp", qp) }?.batch.is_some();
        ensure!(
            has_batch,
            EOPNOTSUPP,
            "the QP was made without IBV_QP_INIT_ATTR_SEND_OPS_FLAGS"
        );
        Ok(qp.cast())
    })
}
