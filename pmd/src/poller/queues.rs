//! The queues that a core holds.

use bnxt_dma::Packet;
use bnxt_driver::qp::{HandleTable, Queues, slot_of};

use super::{PollerSizes, Qp, Srq};

#[derive(Debug)]
pub(super) struct QueueTable {
    pub qps: HandleTable<Qp>,
    pub srqs: HandleTable<Srq>,
    /// By slot: the handles of the latest QP there that had an SRQ, and of that SRQ.
    srq_users: Box<[(u64, u64)]>,
    /// By slot: the handle of the latest SRQ there that a datagram QP has used.
    datagram_srqs: Box<[u64]>,
}

impl QueueTable {
    pub(super) fn new(sizes: PollerSizes) -> Self {
        Self {
            qps: HandleTable::new(sizes.qps),
            srqs: HandleTable::new(sizes.srqs),
            srq_users: vec![Default::default(); sizes.qps as usize].into(),
            datagram_srqs: vec![0; sizes.srqs as usize].into(),
        }
    }

    pub(super) fn adopt(&mut self, qp: Box<Qp>) {
        let handle = qp.info().handle;
        if let Some(srq) = qp.info().srq {
            self.srq_users[slot_of(handle)] = (handle, srq);
            if qp.is_datagram() {
                self.datagram_srqs[slot_of(srq)] = srq;
            }
        }
        self.qps.insert(handle, qp);
    }

    #[inline(always)]
    pub(super) fn takes_datagrams(&self, srq: u64) -> bool {
        self.datagram_srqs.get(slot_of(srq)) == Some(&srq)
    }
}

impl Queues<Packet> for QueueTable {
    #[inline(always)]
    fn qp(&mut self, handle: u64) -> Option<&mut Qp> {
        self.qps.get(handle)
    }

    #[inline(always)]
    fn srq(&mut self, handle: u64) -> Option<&mut Srq> {
        self.srqs.get(handle)
    }

    fn former_srq(&mut self, qp: u64) -> Option<u64> {
        let &(user, srq) = self.srq_users.get(slot_of(qp))?;
        (user == qp).then_some(srq)
    }
}
