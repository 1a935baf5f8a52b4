//! The core's side of handing queues over: taking orders, flushing and retiring.

use std::sync::Arc;

use bnxt_diag::CompletionStatus;
use bnxt_hsi::cqe::{receive_status, request_status};

use super::mailbox::{Mailbox, Order, Report};
use super::qp::{IdleQp, OwnQueue, Qp, Tenancy, find, fit};
use super::srq::Srq;
use super::{Common, Failed, Poller, QueueHandle, Sink};

/// The most QPs that one poll flushes or retires, unless the poller has been shut.
const QPS_PER_POLL: usize = 8;

/// Has the next poll finish what a sink's panic cut short.
struct AttendAgainOnPanic<'a>(&'a Mailbox);

impl Drop for AttendAgainOnPanic<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0.ask_attention();
        }
    }
}

impl Poller {
    /// Takes orders and does chores. Returns how many there were.
    #[cold]
    #[inline(never)]
    pub(super) fn attend(&mut self, sink: &mut impl Sink) -> usize {
        let mailbox = Arc::clone(&self.common.mailbox);
        mailbox.clear_attention();
        let _unwinding = AttendAgainOnPanic(&mailbox);
        let orders = self.take_orders() + sink.woken();
        let mut chores = self.common.winding_down.len();
        if self.shut.is_some() {
            // The owner may never poll again, so everything is due now. A failed CQE moves the due
            // point on, so a card that wrote them without end needs a bound of its own.
            let end = self.common.cq.consumed() + u64::from(self.common.cq.size());
            while self.common.cq.consumed() < end.min(self.common.latest_due)
                && let Some(cqe) = self.common.cq.peek()
            {
                self.reap_unusual(cqe, sink);
            }
        } else {
            chores = chores.min(QPS_PER_POLL);
        }
        for _ in 0..chores {
            self.do_chore(sink);
        }
        if self.shut == Some(true) {
            for srq in self.srqs.iter_mut().flatten() {
                self.common.packets -= srq.free_packets();
            }
        }
        if !self.common.winding_down.is_empty() {
            self.common.mailbox.ask_attention();
        }
        orders + chores
    }

    /// Carries out the keeper's orders, which touches no sink. Returns how many there were.
    #[cold]
    #[inline(never)]
    pub(super) fn take_orders(&mut self) -> usize {
        let mut taken = 0;
        while let Some(order) = self.common.mailbox.next_order() {
            taken += 1;
            match order {
                Order::AdoptQp(handle, qp) => self.adopt(handle, qp),
                Order::Connect { qp, psn, mtu } => self.connect(qp, psn, mtu),
                Order::Stopped {
                    qp,
                    cause,
                    confirmed,
                } => self.note_stopped(qp, cause, confirmed),
                Order::AdoptSrq(srq) => {
                    let index = srq.handle.index();
                    self.srqs[index] = Srq::bind(srq);
                }
                Order::DropSrq(handle) => {
                    if let Some(mut srq) = self.srqs[handle.index()].take() {
                        self.common.packets -= srq.free_packets();
                        self.common.mailbox.report(Report::RetiredSrq(srq.unbind()));
                    }
                }
                Order::Shut { confirmed } => self.shut = Some(confirmed),
            }
        }
        taken
    }

    fn adopt(&mut self, QueueHandle(handle): QueueHandle, qp: IdleQp) {
        let (srq, datagram) = (qp.state.srq, qp.state.datagram);
        self.tenancies[QueueHandle(handle).index()] = Tenancy { handle, srq };
        let (qp, own) = qp.bind();
        self.qps.insert(handle, qp);
        self.qps.allow(handle, fit::POSTING, datagram);
        self.qps.allow(handle, fit::DATAGRAMS, datagram);
        if let Some(own) = own {
            self.own_queues.insert(handle, own);
            self.own_queues.allow(handle, fit::POSTING, true);
            self.own_queues.allow(handle, fit::DATAGRAMS, datagram);
        }
    }

    fn connect(&mut self, handle: QueueHandle, psn: u32, mtu: u32) {
        if let Some(qp) = find(&mut self.qps, handle) {
            qp.state.sq.connect(psn, mtu);
            let is_open = !qp.state.end.begun;
            self.qps.allow(handle.0, fit::POSTING, is_open);
            self.qps.allow(handle.0, fit::MESSAGES, true);
            self.own_queues.allow(handle.0, fit::MESSAGES, true);
        }
    }

    fn note_stopped(&mut self, handle: QueueHandle, cause: CompletionStatus, confirmed: bool) {
        if let Some(qp) = find(&mut self.qps, handle) {
            let end = &mut qp.state.end;
            end.stopped = Some(confirmed);
            if end.evidence.cqe.is_none() {
                end.evidence.status = cause;
            }
        }
        self.wind_down(handle);
    }

    /// Ends posting on a QP, and lists it for flushing. It may be called any number of times.
    pub(super) fn wind_down(&mut self, handle: QueueHandle) {
        self.qps.allow(handle.0, fit::POSTING, false);
        self.own_queues.allow(handle.0, fit::POSTING, false);
        let Some(Qp { state, sends }) = find(&mut self.qps, handle) else {
            return;
        };
        let common = &mut self.common;
        if !std::mem::replace(&mut state.end.begun, true) {
            let oldest = (state.sq.outstanding() > 0).then(|| sends.note(state.sq.oldest()).wqe);
            let receives = match (find(&mut self.own_queues, handle), state.srq) {
                (Some(own), _) => Some(own.ring.snapshot()),
                (None, srq) => srq.and_then(|srq| Some(Srq::find(&mut self.srqs, srq)?.snapshot())),
            };
            state.end.evidence.queues =
                Some((state.sq.snapshot(oldest), receives, common.cq.snapshot()));
            if state.end.stopped.is_none() {
                common.mailbox.report(Report::Failed(handle));
            }
        }
        common.latest_due = common.cq.consumed() + u64::from(common.cq.size());
        state.end.due = common.latest_due;
        if !std::mem::replace(&mut state.end.listed, true) {
            common.winding_down.push_back(handle);
            common.mailbox.ask_attention();
        }
    }

    /// Takes the first listed QP as far as it can go.
    fn do_chore(&mut self, sink: &mut impl Sink) {
        let common = &mut self.common;
        // It stays listed until it has been flushed, in case the sink panics.
        let Some(&handle) = common.winding_down.front() else {
            return;
        };
        let Some(qp) = find(&mut self.qps, handle) else {
            common.winding_down.pop_front();
            return;
        };
        // Work that succeeded before the QP stopped must not be reported as flushed.
        let end = &mut qp.state.end;
        if !end.terminated && common.cq.consumed() < end.due && common.cq.peek().is_some() {
            return common.winding_down.rotate_left(1);
        }
        common.flush(handle, qp, find(&mut self.own_queues, handle), sink);
        common.winding_down.pop_front();
        qp.state.end.listed = false;
        let Some(confirmed) = qp.state.end.stopped else {
            return;
        };
        let mut own = self.own_queues.remove(handle.0);
        if confirmed {
            common.packets -= qp.sends.drain().count();
            common.packets -= own.as_mut().map_or(0, |own| own.shelf.drain().count());
        }
        let status = qp.state.end.evidence.status;
        if let Some(qp) = self.qps.remove(handle.0) {
            common
                .mailbox
                .report(Report::RetiredQp(handle, qp.unbind(own)));
        }
        sink.closed(handle, status);
    }
}

impl Common {
    /// Reports all of a QP's outstanding work as flushed, leaving its packets shelved.
    fn flush(
        &mut self,
        handle: QueueHandle,
        qp: &mut Qp,
        own: Option<&mut OwnQueue>,
        sink: &mut impl Sink,
    ) {
        const FLUSHED: CompletionStatus = CompletionStatus::WrFlushErr;
        qp.state.end.flushed = true;
        while qp.state.sq.outstanding() > 0 {
            self.fail_send(handle, qp, FLUSHED, request_status::FLUSHED, sink);
        }
        let state = &mut *qp.state;
        let Some(OwnQueue { ring, shelf, .. }) = own else {
            return;
        };
        while ring.outstanding() > 0 {
            let note = &mut shelf.slot(ring.oldest()).note;
            note.length_bound = 0;
            ring.retire();
            state.end.evidence.flushed += 1;
            let failed = Failed::receive(note.id, FLUSHED, receive_status::FLUSHED);
            self.fail(handle, state.qpn, failed, sink);
        }
    }
}
