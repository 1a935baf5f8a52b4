//! A core's verbs, and turning what its poller finds into completions.

use std::sync::Arc;

use bnxt_diag::{CompletionStatus, Counter};
use bnxt_driver::queues::{GRH_SIZE, Opcode, RecvCompletion};
use crossbeam_queue::ArrayQueue;

use super::agent::Notice;
use super::{Completion, Operation, QueuePair, Source, Status};
use crate::poller::{Failed, Poller, QueueHandle, Sink};
use crate::{Core, Error, Packet, Result};

/// After this many CQEs a poll ends soon.
const POLL_BUDGET: usize = 64;

/// What a core has once it has made a queue.
#[derive(Debug)]
pub(crate) struct Verbs {
    pub(super) poller: Poller,
    pub(super) local: Local,
    pub(super) path_mtu: usize,
}

/// The state that posting and polling borrow beside the poller.
#[derive(Debug)]
pub(super) struct Local {
    pub notices: Arc<ArrayQueue<Notice>>,
    /// Since the probe was last told.
    pub received_bytes: u64,
    pub paths: bnxt_fabric::PathsId,
    /// By slot, its latest QP and that QP's context.
    pub contexts: Box<[(QueueHandle, u64)]>,
}

impl Local {
    /// It cannot panic, so it costs nothing where the value is not used.
    #[inline(always)]
    fn context(&self, qp: QueuePair) -> u64 {
        self.contexts.get(qp.0.index()).map_or(0, |slot| slot.1)
    }

    /// A shared queue's receive may be flushed in the name of no QP, or of one whose slot is reused.
    fn context_if_current(&self, qp: QueueHandle) -> u64 {
        let slot = self.contexts.get(qp.index());
        slot.filter(|slot| slot.0 == qp).map_or(0, |slot| slot.1)
    }
}

impl Verbs {
    /// Brings the counters up to date. Returns how many pool buffers the card holds.
    pub(crate) fn publish(&mut self) -> usize {
        let (sent, sent_bytes) = self.poller.take_sent();
        let received_bytes = std::mem::take(&mut self.local.received_bytes);
        let succeeded = self.poller.publish();
        self.poller.watch_tracing();
        let probe = self.poller.probe();
        probe.add(Counter::TxPackets, sent.into());
        probe.add(Counter::TxBytes, sent_bytes);
        probe.add(Counter::RxPackets, succeeded.receives as u64);
        probe.add(Counter::RxBytes, received_bytes);
        self.poller.posted_packets()
    }

    /// Arms its CQ. Returns false if a poll has something to do already.
    pub(crate) fn prepare_wait(&mut self) -> bool {
        self.poller.prepare_wait()
    }

    #[inline(always)]
    fn poll(&mut self, handle: impl FnMut(Completion)) -> usize {
        self.poller.poll_unwatched(
            POLL_BUDGET,
            Delivery {
                handle,
                local: &mut self.local,
            },
        )
    }
}

impl Core {
    /// Does what [`poll`](Self::poll) does, and calls `handle` with each completion of this core's
    /// queue pairs. Those wait until this is called.
    ///
    /// If the device has been lost, all outstanding work is flushed before the error is returned.
    ///
    /// If `handle` panics, the next call goes on with the completion after the one that it had.
    ///
    /// For the least cost, have the closure move the packets out of `Done` and `Received`, and mark
    /// a long one `#[inline(always)]`. The fields that it ignores are then never computed.
    #[inline(always)]
    pub fn poll_with(&mut self, handle: impl FnMut(Completion)) -> Result<usize> {
        let link_work = self.poll_link();
        let work = match &mut self.verbs {
            Some(verbs) => verbs.poll(handle),
            None => {
                std::hint::cold_path();
                0
            }
        };
        if (work == 0 || self.count_busy_poll())
            && let Some(error) = self.check_device()
        {
            return Err(error);
        }
        Ok(link_work + work)
    }

    /// True once in 256 calls: so often, a busy core does what an idle one always does.
    #[inline(always)]
    fn count_busy_poll(&mut self) -> bool {
        self.busy_polls = self.busy_polls.wrapping_add(1);
        self.busy_polls == 0
    }

    /// Brings the counters up to date. Gives the reason why the device is lost, if it is and all
    /// work has been flushed.
    #[cold]
    #[inline(never)]
    fn check_device(&mut self) -> Option<Error> {
        self.publish();
        let error = self.control.end()?;
        let flushes = self
            .verbs
            .as_mut()
            .is_some_and(|verbs| verbs.poller.is_flushing());
        (!flushes).then(|| error.clone().into())
    }
}

struct Delivery<'a, F> {
    handle: F,
    local: &'a mut Local,
}

impl<F: FnMut(Completion)> Sink for Delivery<'_, F> {
    #[inline(always)]
    fn sent(&mut self, qp: QueueHandle, id: u64, opcode: Opcode, packet: Option<bnxt_dma::Packet>) {
        let (qp, operation, packet) = (QueuePair(qp), Operation::of(opcode), packet.map(Packet));
        (self.handle)(Completion::Done {
            context: self.local.context(qp),
            qp,
            id,
            operation,
            packet,
        });
    }

    #[inline(always)]
    fn received(
        &mut self,
        qp: QueueHandle,
        id: u64,
        completion: &RecvCompletion,
        mut packet: Option<bnxt_dma::Packet>,
    ) {
        let (mut len, mut operation, mut source) =
            (completion.length as usize, Operation::Send, None);
        if let Some(qpn) = completion.source_qpn {
            len = len.saturating_sub(GRH_SIZE);
            let header = packet.as_mut().and_then(|packet| packet.pull::<GRH_SIZE>());
            source = header.map(|header| Source {
                address: completion.source_address(header),
                qpn,
            });
        } else if completion.is_write() {
            operation = Operation::Write;
        }
        self.local.received_bytes += len as u64;
        let (qp, immediate, packet) = (QueuePair(qp), completion.immediate, packet.map(Packet));
        (self.handle)(Completion::Received {
            context: self.local.context(qp),
            qp,
            id,
            operation,
            len,
            immediate,
            source,
            packet,
        });
    }

    fn failed(&mut self, qp: QueueHandle, failed: Failed) {
        (self.handle)(Completion::Failed {
            context: self.local.context_if_current(qp),
            qp: QueuePair(qp),
            id: failed.id,
            operation: Operation::of(failed.opcode),
            status: Status(failed.status),
            vendor_status: failed.vendor_status,
        });
    }

    fn closed(&mut self, qp: QueueHandle, status: CompletionStatus) {
        let error = (status != CompletionStatus::Success).then_some(Status(status));
        (self.handle)(Completion::Closed {
            context: self.local.context(QueuePair(qp)),
            qp: QueuePair(qp),
            error,
        });
    }

    fn woken(&mut self, mut is_open: impl FnMut(QueueHandle) -> bool) -> usize {
        let waiting = self.local.notices.len();
        for notice in (0..waiting).map_while(|_| self.local.notices.pop()) {
            (self.handle)(match notice {
                // `Closed` is a queue pair's last completion.
                Notice::Connected(qp, _) | Notice::ConnectFailed(qp, ..) if !is_open(qp.0) => {
                    continue;
                }
                Notice::Incoming(request) => Completion::Incoming { request },
                Notice::Connected(qp, data) => Completion::Connected {
                    context: self.local.context(qp),
                    qp,
                    data,
                },
                Notice::ConnectFailed(qp, error, data) => Completion::ConnectFailed {
                    context: self.local.context(qp),
                    qp,
                    error,
                    data,
                },
            });
        }
        waiting
    }
}
