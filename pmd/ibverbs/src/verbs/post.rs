//! `ibv_post_send`, `ibv_post_recv` and `ibv_post_srq_recv`. Each rings once for its whole list.

use std::{ptr, slice};

use bnxt_diag::{Counter, Probe};
use bnxt_driver::QpState;
use bnxt_driver::qp::{NoBuffer, SendQueue};
use bnxt_driver::queues::{Destination, Operation, Remote, Request, Sge};
use libc::c_int;

use super::ah::Ah;
use super::qp::{Qp, QpQueues};
use super::query::MAX_MESSAGE;
use super::srq::{Srq, SrqQueue};
use crate::abi::*;
use crate::call::{self, Result, ensure, fail};
use crate::object::Object;

const ATOMIC_LENGTH: u32 = 8;
/// No send queue takes more.
pub(super) const MAX_INLINE: usize = 256;
/// In a datagram's Q_Key: use the QP's own.
const OWN_QKEY: u32 = 1 << 31;

/// The checked SGEs of a work request.
#[derive(Clone, Copy)]
struct List<'a> {
    sges: &'a [ibv_sge],
    length: u32,
}

impl<'a> List<'a> {
    /// # Safety
    ///
    /// `sges` must be valid for `count` entries, if that is positive.
    #[inline(always)]
    unsafe fn new(sges: *const ibv_sge, count: c_int, most: usize) -> Result<Self> {
        let (sges, length) = if count == 1 {
            // SAFETY: the caller's promise.
            let only = unsafe { &*sges };
            (slice::from_ref(only), only.length.into())
        } else if count == 0 {
            (&[][..], 0)
        } else {
            ensure!(
                (count as usize) <= most,
                EINVAL,
                "num_sge is {count}; this queue takes 0 to {most}"
            );
            // SAFETY: the caller's promise.
            let sges = unsafe { slice::from_raw_parts(sges, count as usize) };
            (sges, sges.iter().map(|sge| u64::from(sge.length)).sum())
        };
        ensure!(
            length <= u64::from(MAX_MESSAGE),
            EINVAL,
            "sg_list has {} bytes; the most is {MAX_MESSAGE}",
            { length }
        );
        Ok(Self {
            sges,
            length: length as u32,
        })
    }

    /// The one entry that most requests have.
    #[inline(always)]
    fn only(self) -> Option<Sge> {
        match self.sges {
            [only] if only.length != 0 => Some(sge(only)),
            _ => None,
        }
    }

    /// An empty entry names no memory, so its key does not matter.
    fn iter(self) -> impl Iterator<Item = Sge> + 'a {
        self.sges.iter().filter(|entry| entry.length != 0).map(sge)
    }
}

#[inline(always)]
fn sge(entry: &ibv_sge) -> Sge {
    Sge {
        address: entry.addr,
        key: entry.lkey,
        len: entry.length,
    }
}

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
    #[inline(always)]
    pub(super) unsafe fn new(queues: &QpQueues, wr: &'a ibv_send_wr) -> Result<Self> {
        let (sq, flags) = (&queues.qp.sq, wr.send_flags);
        // SAFETY: the caller's promise.
        let (operation, immediate) = unsafe {
            if queues.qp.is_datagram() {
                datagram(queues, wr)
            } else {
                connected(wr)
            }
        }?;
        let is_inline = flags & IBV_SEND_INLINE != 0
            && !matches!(
                operation,
                Operation::Read(_) | Operation::FetchAdd { .. } | Operation::CompareSwap { .. }
            );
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
            "the inline data has {} bytes; the QP's max_inline_data is {}",
            { length },
            sq.max_inline()
        );
        if let Operation::FetchAdd { .. } | Operation::CompareSwap { .. } = operation {
            ensure!(
                list.sges.len() == 1 && length == ATOMIC_LENGTH,
                EINVAL,
                "sg_list has {} bytes in {} entries; an atomic takes one of {ATOMIC_LENGTH}",
                { length },
                list.sges.len()
            );
        }
        let flags = queues.request_flags[flags as usize % queues.request_flags.len()];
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
    #[inline(always)]
    pub(super) unsafe fn write(&self, sq: &mut SendQueue<NoBuffer>) -> u32 {
        match self.list.only() {
            Some(only) if !self.is_inline => drop(sq.post(&self.request, self.id, only, None)),
            // SAFETY: the caller's promise.
            Some(only) => drop(sq.post_inline(&self.request, self.id, unsafe { bytes(only) })),
            // SAFETY: the caller's promise.
            None => unsafe { write_gathered(sq, self.request, self.id, self.list, self.is_inline) },
        }
        self.list.length
    }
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

/// # Safety
///
/// Inline data must be readable.
#[inline(never)]
unsafe fn write_gathered(
    sq: &mut SendQueue<NoBuffer>,
    request: Request,
    id: u64,
    list: List,
    is_inline: bool,
) {
    if !is_inline {
        sq.post_gather(&request, id, list.iter(), None);
        return;
    }
    let (mut data, mut filled) = ([0; MAX_INLINE], 0);
    for entry in list.iter() {
        // SAFETY: the caller's promise.
        let piece = unsafe { bytes(entry) };
        data[filled..][..piece.len()].copy_from_slice(piece);
        filled += piece.len();
    }
    sq.post_inline(&request, id, &data[..filled]);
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

/// # Safety
///
/// The part of the union that the opcode names must have been filled in.
#[inline(always)]
unsafe fn connected(wr: &ibv_send_wr) -> Result<(Operation, Option<u32>)> {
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
    let immediate = || Some(u32::from_be(wr.imm_data));
    Ok(match wr.opcode {
        IBV_WR_SEND => (Operation::Send, None),
        IBV_WR_SEND_WITH_IMM => (Operation::Send, immediate()),
        IBV_WR_SEND_WITH_INV => (Operation::SendInvalidate { key: wr.imm_data }, None),
        IBV_WR_RDMA_WRITE => (Operation::Write(remote()), None),
        IBV_WR_RDMA_WRITE_WITH_IMM => (Operation::Write(remote()), immediate()),
        IBV_WR_RDMA_READ => (Operation::Read(remote()), None),
        IBV_WR_ATOMIC_FETCH_AND_ADD => (
            Operation::FetchAdd {
                target: target(),
                add: atomic().compare_add,
            },
            None,
        ),
        IBV_WR_ATOMIC_CMP_AND_SWP => (
            Operation::CompareSwap {
                target: target(),
                compare: atomic().compare_add,
                swap: atomic().swap,
            },
            None,
        ),
        other => {
            return fail!(
                EINVAL,
                "opcode is {other}; an RC QP takes sends, writes, reads and atomics"
            );
        }
    })
}

/// # Safety
///
/// `wr.ud` must have been filled in, and its `ah` be null or alive.
#[inline(always)]
unsafe fn datagram(queues: &QpQueues, wr: &ibv_send_wr) -> Result<(Operation, Option<u32>)> {
    let immediate = match wr.opcode {
        IBV_WR_SEND => None,
        IBV_WR_SEND_WITH_IMM => Some(u32::from_be(wr.imm_data)),
        other => return fail!(EINVAL, "opcode is {other}; a UD QP takes only sends"),
    };
    // SAFETY: the caller's promise.
    let wr_ud {
        ah,
        remote_qpn: qpn,
        remote_qkey,
    } = unsafe { wr.wr.ud };
    ensure!(!ah.is_null(), EINVAL, "wr.ud.ah is NULL");
    // SAFETY: the caller's promise.
    let ah_id = unsafe { Ah::at(ah) }.id.0;
    let qkey = if remote_qkey & OWN_QKEY == 0 {
        remote_qkey
    } else {
        queues.qkey
    };
    Ok((
        Operation::Datagram(Destination { ah_id, qpn, qkey }),
        immediate,
    ))
}

impl QpQueues {
    /// Whether the card is to hear of a send. In the error state it is flushed instead.
    #[inline(always)]
    pub(super) fn is_sending(&self) -> Result<bool> {
        match self.qp.state() {
            QpState::Rts | QpState::Sqd => Ok(true),
            state if state.has_failed() => Ok(false),
            state => fail!(EINVAL, "the QP is in {state:?}; it takes sends from RTS on"),
        }
    }

    /// Rings for the requests that have been written since `posted`, and counts them.
    #[inline(always)]
    pub(super) fn ring_sends(&mut self, posted: u32, bytes: u64, probe: &Probe) {
        let count = self.qp.sq.posted().wrapping_sub(posted);
        if count != 0 {
            self.qp.sq.ring(&mut self.doorbell);
            probe.add(Counter::TxPackets, count.into());
            probe.add(Counter::TxBytes, bytes);
            self.meter.sent(count.into(), bytes);
        }
    }
}

/// Runs `post`, which moves its argument along the list, and reports where that stopped.
///
/// # Safety
///
/// `bad` must be null, or valid for a write.
#[inline(always)]
unsafe fn posting<Wr>(
    call: &str,
    mut wr: *mut Wr,
    bad: *mut *mut Wr,
    post: impl FnOnce(&mut *mut Wr) -> Result<()>,
) -> c_int {
    let Err(failure) = call::catching(
        #[inline(always)]
        || post(&mut wr),
    ) else {
        return 0;
    };
    if !bad.is_null() {
        // SAFETY: the caller's promise.
        unsafe { bad.write(wr) };
    }
    failure.report(call)
}

/// Writes the list from `next` on, as far as it can, and adds up its `bytes`.
///
/// # Safety
///
/// The list must be as for `ibv_post_send`.
#[inline(always)]
unsafe fn write_sends(
    queues: &mut QpQueues,
    next: &mut *mut ibv_send_wr,
    bytes: &mut u64,
) -> Result<()> {
    // SAFETY: the caller's promise.
    while let Some(wr) = unsafe { next.as_ref() } {
        ensure!(
            queues.qp.sq.room() != 0,
            ENOMEM,
            "the send queue is full; poll its CQ, and signal at least one send in every max_send_wr"
        );
        // SAFETY: the caller's promise.
        *bytes += u64::from(unsafe { Checked::new(queues, wr)?.write(&mut queues.qp.sq) });
        *next = wr.next;
    }
    Ok(())
}

pub(super) unsafe extern "C" fn post_send(
    qp: *mut ibv_qp,
    wr: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the call's contract.
    unsafe {
        let qp = Qp::at(qp);
        posting(
            "ibv_post_send",
            wr,
            bad,
            #[inline(always)]
            |next| {
                qp.post(
                    #[inline(always)]
                    |queues, probe| {
                        let (is_sending, posted, mut bytes) =
                            (queues.is_sending()?, queues.qp.sq.posted(), 0);
                        let outcome = write_sends(queues, next, &mut bytes);
                        if is_sending {
                            queues.ring_sends(posted, bytes, probe);
                        }
                        outcome
                    },
                )
            },
        )
    }
}

/// Writes a list of receives to an RQ or an SRQ, which have the same methods, and rings if told to.
macro_rules! post_receives {
    ($queue:expr, $next:expr, $doorbell:expr) => {{
        let (queue, first) = ($queue, *$next);
        let outcome = loop {
            let Some(wr) = $next.as_ref() else {
                break Ok(());
            };
            if queue.room() == 0 {
                break fail!(
                    ENOMEM,
                    "the receive queue is full; poll its CQ, or make it larger"
                );
            }
            match List::new(wr.sg_list, wr.num_sge, queue.max_sges()) {
                Ok(list) => match list.only() {
                    Some(only) => queue.post(wr.wr_id, only, None),
                    None => queue.post_scatter(wr.wr_id, list.iter(), None),
                },
                Err(failure) => break Err(failure),
            }
            *$next = wr.next;
        };
        if let Some(doorbell) = $doorbell.filter(|_| *$next != first) {
            queue.ring(doorbell);
        }
        outcome
    }};
}

pub(super) unsafe extern "C" fn post_recv(
    qp: *mut ibv_qp,
    wr: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the call's contract.
    unsafe {
        let qp = Qp::at(qp);
        posting(
            "ibv_post_recv",
            wr,
            bad,
            #[inline(always)]
            |next| {
                qp.post(
                    #[inline(always)]
                    |QpQueues { qp, doorbell, .. }, _| {
                        let state = qp.state();
                        ensure!(
                            state != QpState::Reset,
                            EINVAL,
                            "the QP is in RESET; it takes receives from INIT on"
                        );
                        let Some(rq) = &mut qp.rq else {
                            return fail!(EINVAL, "the QP has an SRQ; use ibv_post_srq_recv");
                        };
                        post_receives!(rq, next, (!state.has_failed()).then_some(doorbell))
                    },
                )
            },
        )
    }
}

pub(super) unsafe extern "C" fn post_srq_recv(
    srq: *mut ibv_srq,
    wr: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the call's contract.
    unsafe {
        let srq = Srq::at(srq);
        posting(
            "ibv_post_srq_recv",
            wr,
            bad,
            #[inline(always)]
            |next| {
                srq.queue.with(
                    #[inline(always)]
                    |SrqQueue { srq, doorbell }, _| post_receives!(srq, next, Some(doorbell)),
                )
            },
        )
    }
}
