//! Making a poller and its queues.

use std::sync::Arc;

use bnxt_diag::{QpResource, Traffic};
use bnxt_driver::qp::{Cq, QpConfig, ReceiveConfig};
use bnxt_driver::{CompletionChannel, Device, DoorbellPage, QpKind, Qpn};
use bnxt_fabric::Services;

use super::control::{QpEntry, SrqEntry};
use super::handles::Handles;
use super::mailbox::{Mailbox, Order, Replacement};
use super::{Common, IdlePoller, Poller, PollerControl, Qp, QueueHandle, Srq};
use crate::{Error, ErrorKind, Result};

/// The bounds of a poller.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PollerSizes {
    /// The most QPs, those that are being flushed included.
    pub qps: u32,
    pub srqs: u32,
    /// The most work requests that the owner will have outstanding on all queues together.
    pub completions: u32,
}

impl PollerSizes {
    fn cq_capacity(self) -> u32 {
        // Each QP may add a terminal CQE.
        self.completions.saturating_add(self.qps)
    }
}

/// Where a QP's receive buffers come from.
#[derive(Clone, Copy, Debug)]
pub(crate) enum ReceivePlan {
    /// A queue of its own, this deep.
    Own(u32),
    /// This SRQ of the same poller.
    Shared(QueueHandle),
}

/// A QP to make.
#[derive(Clone, Copy, Debug)]
pub(crate) struct QpPlan {
    pub kind: QpKind,
    pub send_depth: u32,
    /// The most bytes of inline data.
    pub inline: u32,
    /// The most SGEs in a send, and in a receive of its own queue.
    pub sges: u32,
    pub receives: ReceivePlan,
}

impl PollerControl {
    /// Makes a poller for the core with index `core`, with its CQ and a doorbell page.
    pub(crate) fn new(
        services: &mut Services,
        core: usize,
        sizes: PollerSizes,
    ) -> Result<(Self, IdlePoller)> {
        let channel = services.channels()[core].clone();
        let Services {
            device, hub, pd, ..
        } = services;
        let page = device.alloc_doorbell_page();
        let cq = match create_cq(device, &page, &channel, sizes) {
            Ok(cq) => cq,
            Err(error) => {
                device.free_doorbell_page(page);
                return Err(error);
            }
        };
        let common = Common {
            cq,
            doorbell: page.writer(),
            probe: hub.core_probe(core),
            mailbox: Arc::new(Mailbox::new(sizes, channel.event_fd().clone())),
            space: device.dma().id(),
            sent: 0,
            sent_bytes: 0,
        };
        let control = Self {
            mailbox: Arc::clone(&common.mailbox),
            hub: Arc::clone(hub),
            core,
            pd: *pd,
            page,
            channel,
            sizes,
            cq: common.cq.id(),
            qps: Handles::new(sizes.qps),
            srqs: Handles::new(sizes.srqs),
            is_replacing: false,
            finished: Vec::new(),
            is_shut: false,
            traffic_asked: None,
        };
        Ok((control, IdlePoller { common, sizes }))
    }

    /// The most work requests that may be outstanding at once.
    pub(crate) fn completions(&self) -> u32 {
        self.sizes.completions
    }

    /// Raises that number, on the thread of the core that has `poller`.
    pub(crate) fn grow(
        &mut self,
        device: &mut Device,
        poller: &mut Poller,
        completions: u32,
    ) -> Result<()> {
        let sizes = PollerSizes {
            completions,
            ..self.sizes
        };
        poller.catch_up();
        let cq = match &mut poller.replacement {
            Some(replacement) => &mut replacement.cq,
            None => &mut poller.common.cq,
        };
        cq.resize(device, sizes.cq_capacity())?;
        self.sizes = sizes;
        Ok(())
    }

    /// Makes an SRQ for `depth` receives, and hands it to the core.
    pub(crate) fn create_srq(&mut self, device: &mut Device, depth: u32) -> Result<QueueHandle> {
        let handle = self.next_handle("creating an SRQ", &self.srqs)?;
        let srq = Box::new(Srq::new(device, self.pd, &self.page, handle.0, depth)?);
        let id = Some(srq.id());
        self.srqs.insert(handle, SrqEntry { id, depth });
        self.mailbox.order(Order::AdoptSrq(srq.into_vacant()));
        Ok(handle)
    }

    /// Makes a QP and hands it to the core, which may use the handle at once.
    ///
    /// A UD QP is ready. An RC QP takes receives, and needs [`connect_qp`](Self::connect_qp).
    pub(crate) fn create_qp(
        &mut self,
        device: &mut Device,
        plan: &QpPlan,
    ) -> Result<(QueueHandle, Qpn)> {
        let handle = self.next_handle("creating a QP", &self.qps)?;
        let (receives, srq) = match plan.receives {
            ReceivePlan::Own(depth) => (
                ReceiveConfig::Own {
                    depth,
                    sges: plan.sges,
                },
                None,
            ),
            ReceivePlan::Shared(srq) => {
                let id = self.open_srq(srq)?;
                (ReceiveConfig::Shared { id, handle: srq.0 }, Some(srq))
            }
        };
        let config = QpConfig {
            kind: plan.kind,
            pd: self.pd,
            page: &self.page,
            handle: handle.0,
            send_cq: self.cq,
            receive_cq: self.cq,
            send_depth: plan.send_depth,
            send_sges: plan.sges,
            inline: plan.inline,
            receives,
            // Each of a core's QPs takes packets.
            reserved_lkey: true,
        };
        let qp = Box::new(Qp::open(device, &config)?);
        let qpn = qp.qpn();
        let resource = QpResource {
            qpn: qpn.0,
            kind: if qp.is_datagram() { "ud" } else { "rc" }.into(),
            state: qp.state().name().into(),
            core: Some(self.core),
            ..QpResource::default()
        };
        let meter = Arc::clone(self.mailbox.meter(handle));
        meter.set(Traffic::default());
        self.qps.insert(
            handle,
            QpEntry {
                qpn,
                srq,
                is_stopped: false,
                listing: self.hub.inventory.list_qp(resource, meter),
            },
        );
        self.mailbox.order(Order::AdoptQp(qp.into_vacant()));
        Ok((handle, qpn))
    }

    /// Makes a new CQ and new SRQs, which QPs use from now on.
    pub(super) fn create_replacement(&mut self, device: &mut Device) -> Result<Replacement> {
        let cq = create_cq(device, &self.page, &self.channel, self.sizes)?;
        self.cq = cq.id();
        let mut srqs = Vec::new();
        for handle in self
            .srqs
            .iter()
            .map(|(handle, _)| handle)
            .collect::<Vec<_>>()
        {
            if let Some(SrqEntry {
                id: Some(id),
                depth,
            }) = self.srqs.get_mut(handle)
            {
                let srq = Box::new(Srq::new(device, self.pd, &self.page, handle.0, *depth)?);
                *id = srq.id();
                srqs.push(Some(srq.into_vacant()));
            }
        }
        Ok(Replacement { cq, srqs })
    }

    fn next_handle<T>(&self, step: &str, table: &Handles<T>) -> Result<QueueHandle> {
        if self.is_shut {
            let message = format!("{step}: the device has stopped. Open it again");
            return Err(Error::new(ErrorKind::DeviceLost, message));
        }
        table.next_handle().ok_or_else(|| {
            let size = table.size();
            let message =
                format!("{step}: this core has all {size} in use. Close some, or raise `NicBuilder::work_requests` for more QPs");
            Error::new(ErrorKind::Exhausted, message)
        })
    }
}

fn create_cq(
    device: &mut Device,
    page: &DoorbellPage,
    channel: &CompletionChannel,
    sizes: PollerSizes,
) -> Result<Cq> {
    let mut cq = Cq::new(device, page, Some(channel), sizes.cq_capacity())?;
    cq.reserve_flushes(sizes.qps as usize);
    Ok(cq)
}
