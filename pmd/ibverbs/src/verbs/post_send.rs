//! `ibv_post_send`. A request with one SGE takes a short way; any other, and any mistake, is `Checked`.

use std::hint::cold_path;
use std::{ptr, slice};

use bnxt_diag::{Counter, Probe};
use bnxt_driver::QpState;
use bnxt_driver::qp::{NoBuffer, SendQueue};
use bnxt_driver::queues::{Destination, Operation, Remote, Request, Sge};
use libc::c_int;

use super::ah::Ah;
use super::locks::Held;
use super::post::{List, for_each, posting, single};
use super::qp::{Qp, QpQueues};
use crate::abi::*;
use crate::call::{self, Result, ensure, fail};
use crate::object::Object;

const CALL: &str = "ibv_post_send";
const ATOMIC_LENGTH: u32 = 8;
/// No send queue takes more.
pub(super) const MAX_INLINE: usize = 256;
/// In a datagram's Q_Key: use the QP's own.
const OWN_QKEY: u32 = 1 << 31;

/// A send work request that has passed every check but that for room.
pub(super) struct Checked<'a> {
    id: u64,
    request: Request,
    list: List<'a>,
    is_inline: bool,
}

impl<'a> Checked<'a> {
    /// # Safety
    ///
    /// What `wr` points to must be as for `ibv_post_send`.
    #[inline(never)]
    pub(super) unsafe fn new(queues: &QpQueues, wr: &'a ibv_send_wr) -> Result<Self> {
        let (sq, service) = (&queues.qp.sq, queues.service());
        // SAFETY: the caller's promise.
        let found = unsafe { with_operation(service, wr, |operation, value| (operation, value)) };
        let (operation, immediate) = match (found, service, wr.opcode) {
            (Some(found), ..) => found,
            (_, Service::Datagram { .. }, IBV_WR_SEND | IBV_WR_SEND_WITH_IMM) => {
                return fail!(EINVAL, "wr.ud.ah is NULL");
            }
            (_, Service::Datagram { .. }, opcode) => {
                return fail!(EINVAL, "opcode is {opcode}; a UD QP takes only sends");
            }
            (_, Service::Connected, opcode) => {
                let allowed = "sends, writes, reads and atomics";
                return fail!(EINVAL, "opcode is {opcode}; an RC QP takes {allowed}");
            }
        };
        let is_inline = wr.send_flags & IBV_SEND_INLINE != 0 && sends_data(operation);
        // SAFETY: the caller's promise.
        let list = unsafe {
            List::new(
                wr.sg_list,
                wr.num_sge,
                if is_inline { MAX_INLINE } else { sq.max_sges() },
            )
        }?;
        let length = list.length;
        ensure!(
            !is_inline || length as usize <= sq.max_inline(),
            EINVAL,
            "the inline data has {length} bytes; the QP's max_inline_data is {}",
            sq.max_inline()
        );
        if is_atomic(operation) {
            ensure!(
                list.sges.len() == 1 && length == ATOMIC_LENGTH,
                EINVAL,
                "sg_list has {length} bytes in {} entries; an atomic takes one of {ATOMIC_LENGTH}",
                list.sges.len()
            );
        }
        let flags = queues.flags_of(wr);
        Ok(Self {
            id: wr.wr_id,
            request: Request {
                operation,
                immediate,
                flags,
            },
            list,
            is_inline,
        })
    }

    /// Writes it to a queue that has room, and gives its length.
    ///
    /// # Safety
    ///
    /// Inline data must be readable.
    #[inline(never)]
    unsafe fn write(&self, sq: &mut SendQueue<NoBuffer>) -> u32 {
        if self.is_inline {
            let (mut data, mut filled) = ([0; MAX_INLINE], 0);
            for entry in self.list.iter() {
                // SAFETY: the caller's promise.
                let piece = unsafe { bytes(entry) };
                data[filled..][..piece.len()].copy_from_slice(piece);
                filled += piece.len();
            }
            sq.post_inline(&self.request, self.id, &data[..filled]);
        } else {
            sq.post_gather(&self.request, self.id, self.list.iter(), None);
        }
        self.list.length
    }
}

#[inline(always)]
fn is_atomic(operation: Operation) -> bool {
    matches!(
        operation,
        Operation::FetchAdd { .. } | Operation::CompareSwap { .. }
    )
}

/// Whether its SGEs are read, so that they can be inline.
#[inline(always)]
fn sends_data(operation: Operation) -> bool {
    !is_atomic(operation) && !matches!(operation, Operation::Read(_))
}

/// # Safety
///
/// The entry's memory must be readable for `'a`.
#[inline(always)]
unsafe fn bytes<'a>(entry: Sge) -> &'a [u8] {
    // SAFETY: the caller's promise.
    unsafe {
        slice::from_raw_parts(
            ptr::with_exposed_provenance(entry.address as usize),
            entry.len as usize,
        )
    }
}

/// The card's flags for each value of the low bits of `send_flags`.
pub(super) fn request_flags(signals_all: bool) -> [u8; 8] {
    let meanings = [
        (IBV_SEND_FENCE, Request::FENCE),
        (IBV_SEND_SIGNALED, Request::SIGNAL),
        (IBV_SEND_SOLICITED, Request::SOLICITED),
    ];
    std::array::from_fn(|flags| {
        let flags = flags as u32 | if signals_all { IBV_SEND_SIGNALED } else { 0 };
        meanings
            .iter()
            .filter(|(theirs, _)| flags & theirs != 0)
            .map(|(_, ours)| ours)
            .sum()
    })
}

#[derive(Clone, Copy)]
enum Service {
    Connected,
    Datagram { own_qkey: u32 },
}

/// Calls `then` with what the request does, and its immediate; unless the service has no such
/// operation, or a datagram no address. Each opcode gets a copy of `then` that knows its operation.
///
/// # Safety
///
/// The part of the union that the opcode names must have been filled in, and an `ah` be null or alive.
#[inline(always)]
unsafe fn with_operation<R>(
    service: Service,
    wr: &ibv_send_wr,
    mut then: impl FnMut(Operation, Option<u32>) -> R,
) -> Option<R> {
    let immediate = || Some(u32::from_be(wr.imm_data));
    if let Service::Datagram { own_qkey } = service {
        // SAFETY: the caller's promise.
        let to = unsafe { wr.wr.ud };
        let datagram = Operation::Datagram(Destination {
            // SAFETY: the caller's promise.
            ah_id: (!to.ah.is_null()).then(|| unsafe { Ah::at(to.ah) }.id.0)?,
            qpn: to.remote_qpn,
            qkey: match to.remote_qkey & OWN_QKEY {
                0 => to.remote_qkey,
                _ => own_qkey,
            },
        });
        return match wr.opcode {
            IBV_WR_SEND => Some(then(datagram, None)),
            IBV_WR_SEND_WITH_IMM => Some(then(datagram, immediate())),
            _ => None,
        };
    }
    // SAFETY: the caller's promise.
    let (rdma, atomic) = (|| unsafe { wr.wr.rdma }, || unsafe { wr.wr.atomic });
    let remote = || Remote {
        address: rdma().remote_addr,
        key: rdma().rkey,
    };
    let target = || Remote {
        address: atomic().remote_addr,
        key: atomic().rkey,
    };
    Some(match wr.opcode {
        IBV_WR_SEND => then(Operation::Send, None),
        IBV_WR_SEND_WITH_IMM => then(Operation::Send, immediate()),
        IBV_WR_SEND_WITH_INV => then(Operation::SendInvalidate { key: wr.imm_data }, None),
        IBV_WR_RDMA_WRITE => then(Operation::Write(remote()), None),
        IBV_WR_RDMA_WRITE_WITH_IMM => then(Operation::Write(remote()), immediate()),
        IBV_WR_RDMA_READ => then(Operation::Read(remote()), None),
        IBV_WR_ATOMIC_FETCH_AND_ADD => {
            let (target, add) = (target(), atomic().compare_add);
            then(Operation::FetchAdd { target, add }, None)
        }
        IBV_WR_ATOMIC_CMP_AND_SWP => {
            let (target, compare, swap) = (target(), atomic().compare_add, atomic().swap);
            then(
                Operation::CompareSwap {
                    target,
                    compare,
                    swap,
                },
                None,
            )
        }
        _ => return None,
    })
}

impl QpQueues {
    #[inline(always)]
    fn service(&self) -> Service {
        match self.qp.is_datagram() {
            true => Service::Datagram {
                own_qkey: self.qkey,
            },
            false => Service::Connected,
        }
    }

    #[inline(always)]
    fn flags_of(&self, wr: &ibv_send_wr) -> u8 {
        self.request_flags[wr.send_flags as usize % self.request_flags.len()]
    }

    /// Whether the card is to hear of a send. In the error state it is flushed instead.
    #[inline(always)]
    pub(super) fn is_sending(&self) -> Result<bool> {
        match self.qp.state() {
            QpState::Rts | QpState::Sqd => Ok(true),
            state if state.has_failed() => Ok(false),
            state => fail!(EINVAL, "the QP is in {state:?}; it takes sends from RTS on"),
        }
    }
}

/// The requests that one call has written.
#[derive(Clone, Copy, Default)]
pub(super) struct Written {
    count: u64,
    bytes: u64,
}

impl Written {
    #[inline(always)]
    pub(super) fn add(&mut self, length: u32) {
        self.count += 1;
        self.bytes += u64::from(length);
    }
}

impl Qp {
    /// Rings for some requests, and counts them.
    #[inline(always)]
    pub(super) fn ring_sends(&self, queues: &mut QpQueues, written: Written, probe: &Probe) {
        queues.qp.sq.ring(&mut queues.doorbell);
        probe.add(Counter::TxPackets, written.count);
        probe.add(Counter::TxBytes, written.bytes);
        self.meter.sent(written.count, written.bytes);
    }
}

/// Writes a request that has one SGE, and is inline if and only if `INLINE`. Gives its length; none
/// if it is of another kind, or wrong.
///
/// # Safety
///
/// The queue must have room, and the request be as for `ibv_post_send`.
#[inline(always)]
unsafe fn write_single<const INLINE: bool>(queues: &mut QpQueues, wr: &ibv_send_wr) -> Option<u32> {
    // SAFETY: the caller's promise.
    let data = unsafe { single(wr.sg_list, wr.num_sge) }?;
    if (wr.send_flags & IBV_SEND_INLINE != 0) != INLINE {
        return None;
    }
    let (flags, service, sq) = (queues.flags_of(wr), queues.service(), &mut queues.qp.sq);
    // SAFETY: the caller's promise.
    unsafe {
        with_operation(
            service,
            wr,
            #[inline(always)]
            |operation, immediate| {
                let request = Request {
                    operation,
                    immediate,
                    flags,
                };
                if INLINE && sends_data(operation) && data.len as usize <= sq.max_inline() {
                    sq.post_inline(&request, wr.wr_id, bytes(data));
                } else if !INLINE && (!is_atomic(operation) || data.len == ATOMIC_LENGTH) {
                    sq.post(&request, wr.wr_id, data, None);
                } else {
                    return None;
                }
                Some(data.len)
            },
        )?
    }
}

/// Writes any request, and gives its length. One that fails has written nothing.
///
/// # Safety
///
/// The request must be as for `ibv_post_send`.
#[inline(never)]
pub(super) unsafe fn write(queues: &mut QpQueues, wr: &ibv_send_wr) -> Result<u32> {
    ensure!(
        queues.qp.sq.room() != 0,
        ENOMEM,
        "the send queue is full; poll its CQ, and signal at least one send in every max_send_wr"
    );
    // SAFETY: the caller's promise.
    unsafe {
        match write_single::<true>(queues, wr).or_else(|| write_single::<false>(queues, wr)) {
            Some(length) => Ok(length),
            None => Ok(Checked::new(queues, wr)?.write(&mut queues.qp.sq)),
        }
    }
}

/// Goes on with a post, whatever it meets.
///
/// # Safety
///
/// As for `ibv_post_send`, and the lock must have been taken for this QP.
#[inline(never)]
unsafe fn post_rest(
    qp: &Qp,
    wr: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
    held: Held,
    mut written: Written,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        posting(CALL, wr, bad, |next| {
            qp.post(held, |queues, probe| {
                let is_sending = queues.is_sending()?;
                let outcome = for_each(next, |wr| {
                    written.add(write(queues, wr)?);
                    Ok(wr.next)
                });
                if is_sending && written.count != 0 {
                    qp.ring_sends(queues, written, probe);
                }
                outcome
            })
        })
    }
}

pub(super) unsafe extern "C" fn post_send(
    qp: *mut ibv_qp,
    mut next: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the call's contract.
    call::guarded::<{ libc::EIO }>(CALL, || unsafe {
        let qp = Qp::at(qp);
        let mut held = qp.queues.family.lock();
        let ((queues, probe), mut written) = (held.own(&qp.queues), Written::default());
        if queues.qp.state() == QpState::Rts && !next.is_null() {
            while queues.qp.sq.room() != 0
                && let Some(length) = write_single::<false>(queues, &*next)
            {
                written.add(length);
                next = (*next).next;
                if next.is_null() {
                    qp.ring_sends(queues, written, probe);
                    return 0;
                }
            }
        }
        cold_path();
        post_rest(qp, next, bad, held, written)
    })
}
