//! Creating and freeing rings and statistics contexts.

use std::ops::RangeInclusive;
use std::time::Duration;

use bnxt_hsi::hwrm::{RingAllocRequest as Request, *};
use bnxt_hsi::l2::ENTRY_SIZE;

use super::function::check_reserved;
use super::{Outcome, Refusal, Session, dcb, done, named, require};
use crate::ViolationKind;
use crate::ethernet::{CompletionRing, RxRing, TxRing};
use crate::host::{NotificationQueue, PageList, PageListKind, Ring, StatContext, Writer};

const LENGTHS: RangeInclusive<u32> = 16..=1 << 17;
/// The least that holds an Ethernet header and any padding.
const MIN_BUFFER_SIZE: u16 = 16;
/// What `FLAGS_RX_SOP_PAD` puts before a frame, to align its IP header.
const START_PADDING: u16 = 2;

impl Session<'_> {
    pub(super) fn create_stat_context(
        &mut self,
        request: &StatCtxAllocRequest,
    ) -> Outcome<StatCtxAllocResponse> {
        let reserved = self.firmware.reserved.stat_contexts;
        check_reserved(
            "statistics contexts",
            self.host.stat_contexts.count(),
            reserved,
        )?;
        let (address, length) = (request.stats_dma_addr.get(), request.stats_dma_length.get());
        let period = Duration::from_millis(request.update_period_ms.get().into());
        if !period.is_zero() {
            let size = size_of::<ContextCounters>();
            require!(
                usize::from(length) >= size,
                Command,
                "has {length} bytes for {size}"
            );
            self.host
                .memory
                .probe(address, length.into(), "a statistics context")?;
        }
        let id = self
            .host
            .stat_contexts
            .insert(StatContext::new(address, period, self.host.now));
        Ok(StatCtxAllocResponse {
            stat_ctx_id: u32::from(id).into(),
            ..Default::default()
        })
    }

    pub(super) fn free_stat_context(
        &mut self,
        request: &StatCtxFreeRequest,
    ) -> Outcome<StatCtxFreeResponse> {
        let id = request.stat_ctx_id.get();
        let is_used = self
            .ethernet
            .tx_rings
            .iter()
            .any(|tx| tx.stat_context == id)
            || self
                .ethernet
                .rx_rings
                .iter()
                .any(|rx| rx.stat_context == id)
            || self.engine.uses_stat_context(id);
        require!(!is_used, InUse, "statistics context {id} is still counting");
        named(self.host.stat_contexts.remove(id), "statistics context", id)?;
        Ok(StatCtxFreeResponse {
            stat_ctx_id: id.into(),
            ..Default::default()
        })
    }

    fn stat_counters(&mut self, id: u32) -> Outcome<&mut ContextCounters> {
        let context = named(
            self.host.stat_contexts.get_mut(id),
            "statistics context",
            id,
        )?;
        Ok(&mut context.counters)
    }

    pub(super) fn read_stat_context(
        &mut self,
        request: &StatCtxQueryRequest,
    ) -> Outcome<StatCtxQueryResponse> {
        let all = self.stat_counters(request.stat_ctx_id.get())?;
        Ok(StatCtxQueryResponse {
            tx: [
                all.tx_ucast_pkts,
                all.tx_mcast_pkts,
                all.tx_bcast_pkts,
                all.tx_discard_pkts,
                all.tx_error_pkts,
                all.tx_ucast_bytes,
                all.tx_mcast_bytes,
                all.tx_bcast_bytes,
            ],
            rx: [
                all.rx_ucast_pkts,
                all.rx_mcast_pkts,
                all.rx_bcast_pkts,
                all.rx_discard_pkts,
                all.rx_error_pkts,
                all.rx_ucast_bytes,
                all.rx_mcast_bytes,
                all.rx_bcast_bytes,
            ],
            ..Default::default()
        })
    }

    pub(super) fn clear_stat_context(&mut self, request: &StatCtxClrStatsRequest) -> Outcome {
        *self.stat_counters(request.stat_ctx_id.get())? = ContextCounters::default();
        done()
    }

    pub(super) fn create_ring(&mut self, request: &Request) -> Outcome<RingAllocResponse> {
        let id = match request.ring_type {
            Request::RING_TYPE_NQ => self.create_nq(request),
            Request::RING_TYPE_L2_CMPL => self.create_completion_ring(request),
            Request::RING_TYPE_TX => self.create_tx_ring(request),
            Request::RING_TYPE_RX | Request::RING_TYPE_RX_AGG => self.create_rx_ring(request),
            other => Err(unknown_type(other)),
        }?;
        Ok(RingAllocResponse {
            ring_id: id.into(),
            logical_ring_id: request.logical_id,
            ..RingAllocResponse::default()
        })
    }

    fn ring(&mut self, request: &Request, name: &'static str, writer: Writer) -> Outcome<Ring> {
        let (base, length) = (request.page_tbl_addr.get(), request.length.get());
        require!(
            LENGTHS.contains(&length),
            Command,
            "a ring cannot have {length} entries"
        );
        require!(
            request.fbo == 0,
            Command,
            "a ring cannot start inside its first page"
        );
        let bytes = u64::from(length) * ENTRY_SIZE as u64;
        let memory = &mut self.host.memory;
        let pages = match request.page_tbl_depth {
            0 => {
                require!(
                    base.is_multiple_of(ENTRY_SIZE as u64),
                    PageList,
                    "{base:#x} is misaligned"
                );
                memory.probe(base, bytes as usize, name)?;
                PageList::contiguous(base, bytes)
            }
            depth => {
                require!(
                    depth == 1,
                    PageList,
                    "a ring's page list cannot have depth {depth}"
                );
                memory.page_list(
                    base,
                    depth,
                    request.page_size,
                    bytes,
                    PageListKind::Ring,
                    name,
                )?
            }
        };
        Ok(Ring::new(name, writer, pages, length))
    }

    fn stat_context_of(&self, request: &Request) -> Outcome<u32> {
        let id = request.stat_ctx_id.get();
        require!(
            self.host.is_stat_context(id),
            Command,
            "there is no statistics context {id}"
        );
        Ok(id)
    }

    fn create_nq(&mut self, request: &Request) -> Outcome<u16> {
        let (vector, reserved) = (request.logical_id.get(), self.firmware.reserved.vectors);
        let queues = &self.host.notification_queues;
        check_reserved("MSI-X vectors", queues.count().max(vector.into()), reserved)?;
        let mode = request.int_mode;
        require!(
            matches!(mode, Request::INT_MODE_MSIX | Request::INT_MODE_POLL),
            Command,
            "there is no interrupt mode {mode}"
        );
        let vector = (mode == Request::INT_MODE_MSIX).then_some(vector);
        require!(
            vector.is_none() || queues.iter().all(|queue| queue.vector != vector),
            InUse,
            "another notification queue has vector {}",
            request.logical_id
        );
        let ring = self.ring(request, "notification queue", Writer::Card)?;
        Ok(self
            .host
            .notification_queues
            .insert(NotificationQueue::new(ring, vector)))
    }

    fn create_completion_ring(&mut self, request: &Request) -> Outcome<u16> {
        let reserved = self.firmware.reserved.completion_rings;
        check_reserved(
            "completion rings",
            self.ethernet.completion_rings.count(),
            reserved,
        )?;
        let nq = request.nq_ring_id.get();
        let has_nq = request.enables.get() & Request::ENABLES_NQ_RING_ID_VALID != 0;
        require!(
            has_nq && self.host.is_nq(nq),
            Command,
            "names no notification queue"
        );
        let ring = self.ring(request, "completion ring", Writer::Card)?;
        let ring = CompletionRing::new(ring, nq, request.cq_handle.get());
        Ok(self.ethernet.completion_rings.insert(ring))
    }

    fn create_tx_ring(&mut self, request: &Request) -> Outcome<u16> {
        let reserved = self.firmware.reserved.tx_rings;
        check_reserved("transmit rings", self.ethernet.tx_rings.count(), reserved)?;
        let completion_ring = request.cmpl_ring_id.get();
        self.check_completion_ring(completion_ring)?;
        dcb::queue_index(request.queue_id.get())?;
        let tx = TxRing {
            completion_ring,
            stat_context: self.stat_context_of(request)?,
            ring: self.ring(request, "transmit ring", Writer::Host)?,
            is_halted: false,
        };
        Ok(self.ethernet.tx_rings.insert(tx))
    }

    fn create_rx_ring(&mut self, request: &Request) -> Outcome<u16> {
        let reserved = self.firmware.reserved.rx_rings;
        check_reserved("receive rings", self.ethernet.rx_rings.count(), reserved)?;
        let enables = |bit: u32| request.enables.get() & bit != 0;
        let buffer_size = request.rx_buf_size.get();
        require!(
            enables(Request::ENABLES_RX_BUF_SIZE_VALID) && buffer_size >= MIN_BUFFER_SIZE,
            Command,
            "gives no usable buffer size"
        );
        let is_extension = request.ring_type == Request::RING_TYPE_RX_AGG;
        if is_extension {
            require!(
                enables(Request::ENABLES_RX_RING_ID_VALID),
                Command,
                "names no receive ring"
            );
            self.check_rx_ring(request.rx_ring_id.get())?;
        }
        let is_padded = request.flags.get() & Request::FLAGS_RX_SOP_PAD != 0;
        let rx = RxRing {
            stat_context: self.stat_context_of(request)?,
            ring: self.ring(request, "receive ring", Writer::Host)?,
            buffer_size,
            padding: if is_padded { START_PADDING } else { 0 },
            extends: is_extension.then_some(request.rx_ring_id.get()),
        };
        Ok(self.ethernet.rx_rings.insert(rx))
    }

    pub(super) fn check_completion_ring(&self, id: u16) -> Outcome<()> {
        named(
            self.ethernet.completion_rings.get(id.into()),
            "completion ring",
            id,
        )
        .map(drop)
    }

    pub(super) fn check_rx_ring(&self, id: u16) -> Outcome<()> {
        let rx = self
            .ethernet
            .rx_rings
            .get(id.into())
            .filter(|rx| rx.extends.is_none());
        named(rx, "receive ring", id).map(drop)
    }

    pub(super) fn free_ring(&mut self, request: &RingFreeRequest) -> Outcome {
        let id = request.ring_id.get();
        let ethernet = &mut *self.ethernet;
        let mut vnic_rings = ethernet.vnics.iter().filter_map(|vnic| vnic.rings);
        match request.ring_type {
            Request::RING_TYPE_NQ => {
                let is_used = ethernet.completion_rings.iter().any(|ring| ring.nq == id)
                    || self.engine.uses_nq(id);
                require!(
                    !is_used,
                    InUse,
                    "something still posts to notification queue {id}"
                );
                named(
                    self.host.notification_queues.remove(id.into()),
                    "notification queue",
                    id,
                )?;
                self.firmware.events.queue.take_if(|queue| *queue == id);
            }
            Request::RING_TYPE_L2_CMPL => {
                let is_used = ethernet.tx_rings.iter().any(|tx| tx.completion_ring == id)
                    || vnic_rings.any(|(_, completions)| completions == id);
                require!(
                    !is_used,
                    InUse,
                    "a ring still completes on completion ring {id}"
                );
                named(
                    ethernet.completion_rings.remove(id.into()),
                    "completion ring",
                    id,
                )?;
            }
            Request::RING_TYPE_TX => {
                named(ethernet.tx_rings.remove(id.into()), "transmit ring", id)?;
            }
            Request::RING_TYPE_RX | Request::RING_TYPE_RX_AGG => {
                require!(
                    !vnic_rings.any(|(rx, _)| rx == id),
                    InUse,
                    "a VNIC still has ring {id}"
                );
                let is_extension = request.ring_type == Request::RING_TYPE_RX_AGG;
                let rx = ethernet.rx_rings.get(id.into());
                let rx = rx.filter(|rx| rx.extends.is_some() == is_extension);
                named(rx, "receive ring of that type with id", id)?;
                ethernet.rx_rings.remove(id.into());
            }
            other => return Err(unknown_type(other)),
        }
        done()
    }

    /// It offers no setting, but drivers divide by the timers' unit.
    pub(super) fn coalescing_limits(
        &mut self,
        _request: &RingAggintQcapsRequest,
    ) -> Outcome<RingAggintQcapsResponse> {
        const TIMER_UNIT_NS: u16 = 80;
        Ok(RingAggintQcapsResponse {
            timer_units: TIMER_UNIT_NS.into(),
            ..Default::default()
        })
    }

    /// Checked, but without effect: the card interrupts at once.
    pub(super) fn set_coalescing(
        &mut self,
        request: &RingCmplRingCfgAggintParamsRequest,
    ) -> Outcome {
        let id = request.ring_id.get();
        if request.flags.get() & RingCmplRingCfgAggintParamsRequest::FLAGS_IS_NQ != 0 {
            require!(
                self.host.is_nq(id),
                Command,
                "there is no notification queue {id}"
            );
        } else {
            self.check_completion_ring(id)?;
        }
        done()
    }
}

fn unknown_type(ring_type: u8) -> Refusal {
    Refusal::new(
        ViolationKind::Command,
        format!("there is no ring type {ring_type}"),
    )
}
