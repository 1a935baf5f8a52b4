//! A core's verbs, and turning what its lane reaps into completions.

use std::sync::Arc;

use bnxt_diag::{CompletionStatus, Counter};
use bnxt_driver::queues::Receipt;
use bnxt_hsi::cqe::{GRH_SIZE, receive_flags};
use crossbeam_queue::ArrayQueue;

use super::agent::Notice;
use super::{Completion, Operation, QueuePair, Source, Status};
use crate::lane::{Failed, Handle, Lane, Sink};
use crate::{Core, Packet, Result};

/// The most CQEs that one poll takes.
const POLL_BUDGET: usize = 64;

/// What a core has once it has made a queue.
#[derive(Debug)]
pub(crate) struct Verbs {
    pub lane: Lane,
    pub(super) notices: Arc<ArrayQueue<Notice>>,
    pub(super) path_mtu: usize,
}

impl Core {
    /// Does what [`poll`](Self::poll) does, and calls `handle` with each completion of this core's
    /// queue pairs. Those wait until this is called.
    ///
    /// If the device has been lost, all outstanding work is flushed before the error is returned.
    #[inline(always)]
    pub fn poll_with(&mut self, mut handle: impl FnMut(Completion)) -> Result<usize> {
        let polled = self.poll();
        let Some(Verbs { lane, notices, .. }) = &mut self.verbs else {
            return polled;
        };
        let mut sink = Delivery {
            handle: &mut handle,
            notices,
            messages: 0,
            bytes: 0,
        };
        let reaped = lane.poll(POLL_BUDGET, &mut sink);
        if sink.messages > 0 {
            lane.probe().add(Counter::RxPackets, sink.messages);
            lane.probe().add(Counter::RxBytes, sink.bytes);
        }
        Ok(polled? + reaped)
    }
}

struct Delivery<'a, F> {
    handle: &'a mut F,
    notices: &'a Arc<ArrayQueue<Notice>>,
    messages: u64,
    bytes: u64,
}

impl<F: FnMut(Completion)> Sink for Delivery<'_, F> {
    #[inline(always)]
    fn sent(&mut self, qp: Handle, id: u64, kind: u8, packet: Option<bnxt_dma::Packet>) {
        let (qp, operation, packet) = (QueuePair(qp), Operation::of(kind), packet.map(Packet));
        (self.handle)(Completion::Done {
            qp,
            id,
            operation,
            packet,
        });
    }

    #[inline(always)]
    fn received(
        &mut self,
        qp: Handle,
        id: u64,
        receipt: &Receipt,
        mut packet: Option<bnxt_dma::Packet>,
    ) {
        let (mut len, mut operation, mut source) = (receipt.length as usize, Operation::Send, None);
        if let Some(qpn) = receipt.source_qpn {
            len = len.saturating_sub(GRH_SIZE);
            let header = packet.as_mut().and_then(|packet| packet.pull::<GRH_SIZE>());
            source = header.map(|header| Source {
                address: receipt.source_address(header),
                qpn,
            });
        } else if receipt.flags & receive_flags::RDMA_WRITE != 0 {
            operation = Operation::Write;
        }
        self.messages += 1;
        self.bytes += len as u64;
        let (qp, immediate, packet) = (QueuePair(qp), receipt.immediate, packet.map(Packet));
        (self.handle)(Completion::Received {
            qp,
            id,
            operation,
            len,
            immediate,
            source,
            packet,
        });
    }

    fn failed(&mut self, qp: Handle, failed: Failed) {
        (self.handle)(Completion::Failed {
            qp: QueuePair(qp),
            id: failed.id,
            operation: Operation::of(failed.kind),
            status: Status(failed.status),
            vendor_status: failed.vendor_status,
        });
    }

    fn closed(&mut self, qp: Handle, status: CompletionStatus) {
        let error = (status != CompletionStatus::Success).then_some(Status(status));
        (self.handle)(Completion::Closed {
            qp: QueuePair(qp),
            error,
        });
    }

    fn woken(&mut self) -> usize {
        let waiting = self.notices.len();
        for notice in (0..waiting).map_while(|_| self.notices.pop()) {
            (self.handle)(match notice {
                Notice::Incoming(request) => Completion::Incoming { request },
                Notice::Connected(qp, data) => Completion::Connected { qp, data },
                Notice::ConnectFailed(qp, error, data) => {
                    Completion::ConnectFailed { qp, error, data }
                }
            });
        }
        waiting
    }
}
