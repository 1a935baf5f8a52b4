//! Completion queues and shared receive queues.

use std::time::Duration;

use bnxt_hsi::rcfw::{CreateCq, CreateSrq, Paging, ResizeCq};

use super::{CompletionChannel, Device};
use crate::error::at_most;
use crate::firmware::Held;
use crate::queues::RingAddress;
use crate::{CqId, Error, Failure, PdId, RingSpec, SrqId};

impl Device {
    /// Packs a ring's level and page size in the way that one command wants them.
    pub(super) fn paging(
        &self,
        ring: RingAddress,
        pack: fn(Paging) -> Option<u8>,
    ) -> Result<u8, Error> {
        pack(Paging {
            level: ring.level,
            page_shift: ring.page_shift,
        })
        .ok_or_else(|| {
            let problem = format!("a queue cannot have pages of 2^{} bytes", ring.page_shift);
            self.firmware
                .unsupported(problem, "Use pages of 4 KiB or 2 MiB")
        })
    }

    /// Creates a CQ, which is rung through the doorbell page with that index.
    pub fn create_cq(&mut self, spec: RingSpec, doorbell_page: u32) -> Result<CqId, Error> {
        self.create_cq_on(None, spec, doorbell_page)
    }

    /// As [`create_cq`](Self::create_cq), for a CQ that may notify a channel instead of an event.
    pub fn create_cq_on(
        &mut self,
        channel: Option<&CompletionChannel>,
        spec: RingSpec,
        doorbell_page: u32,
    ) -> Result<CqId, Error> {
        let step = self.firmware.begin("creating a CQ");
        at_most(
            step,
            "the size of the CQ",
            spec.entries,
            self.limits.cq_depth,
        )?;
        self.firmware
            .check_room("CQs", Held::Cq(CqId(0)), self.limits.cqs)?;
        let subscription = self.notifier.subscription(channel);
        let reply = self.firmware.command(CreateCq {
            handle: subscription.handle.into(),
            pg_size_lvl: u32::from(self.paging(spec.ring, Paging::to_queue_field)?).into(),
            fco_nq_id: u32::from(subscription.nq_id).into(),
            dpi: doorbell_page.into(),
            cq_size: spec.entries.into(),
            pbl: spec.ring.iova.into(),
            ..Default::default()
        })?;
        let cq = CqId(reply.xid.get());
        self.firmware.hold(Held::Cq(cq));
        self.notifier.subscribe(subscription, Held::Cq(cq));
        Ok(cq)
    }

    /// Moves a CQ to a new ring, and waits until the old one `is_cut_off`.
    pub(crate) fn resize_cq(
        &mut self,
        cq: CqId,
        spec: RingSpec,
        is_cut_off: impl Fn() -> bool,
    ) -> Result<(), Error> {
        /// As long as rdma-core waits.
        const CUT_OFF_LIMIT: Duration = Duration::from_secs(2);
        let step = self.firmware.begin("resizing a CQ");
        at_most(
            step,
            "the size of the CQ",
            spec.entries,
            self.limits.cq_depth,
        )?;
        let paging = u32::from(self.paging(spec.ring, Paging::to_queue_field)?);
        self.firmware.command(ResizeCq {
            cq_id: cq.0.into(),
            size_pg_size_lvl: (spec.entries << ResizeCq::SIZE_AT | paging).into(),
            pbl: spec.ring.iova.into(),
            ..Default::default()
        })?;
        if self
            .firmware
            .wait(CUT_OFF_LIMIT, |_| is_cut_off().then_some(()))?
            .is_none()
        {
            // The card may now be using either ring.
            self.firmware.fail(Failure::Stalled("RESIZE_CQ"));
        }
        self.firmware.check_alive()
    }

    /// Destroys a CQ that no QP uses. Its memory is then free.
    pub fn destroy_cq(&mut self, cq: CqId) -> Result<(), Error> {
        self.firmware.begin("destroying a CQ");
        self.destroy_subscriber(Held::Cq(cq))
    }

    /// Creates an SRQ, which is rung through the doorbell page with that index.
    pub fn create_srq(
        &mut self,
        pd: PdId,
        spec: RingSpec,
        doorbell_page: u32,
    ) -> Result<SrqId, Error> {
        let step = self.firmware.begin("creating an SRQ");
        at_most(
            step,
            "the size of the SRQ",
            spec.entries,
            self.limits.srq_depth + 1,
        )?;
        self.firmware
            .check_room("SRQs", Held::Srq(SrqId(0)), self.limits.srqs)?;
        let subscription = self.notifier.subscription(None);
        let reply = self.firmware.command(CreateSrq {
            handle: subscription.handle.into(),
            pg_size_lvl: u16::from(self.paging(spec.ring, Paging::to_queue_field)?).into(),
            nq_id: subscription.nq_id.into(),
            srq_size: (spec.entries as u16).into(),
            dpi: doorbell_page.into(),
            pd_id: pd.0.into(),
            pbl: spec.ring.iova.into(),
            ..Default::default()
        })?;
        let srq = SrqId(reply.xid.get());
        self.firmware.hold(Held::Srq(srq));
        self.notifier.subscribe(subscription, Held::Srq(srq));
        Ok(srq)
    }

    /// Destroys an SRQ that no QP uses. Its memory and its buffers are then free.
    pub fn destroy_srq(&mut self, srq: SrqId) -> Result<(), Error> {
        self.firmware.begin("destroying an SRQ");
        self.destroy_subscriber(Held::Srq(srq))
    }
}
