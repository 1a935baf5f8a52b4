//! Starting the RoCE function, and what it can do.

use bnxt_dma::DmaBuf;
use bnxt_hsi::hwrm::FuncQcapsResponse;
use bnxt_hsi::rcfw::{FuncAttributes, InitializeFw, MAX_READ_DEPTH, QueryFunc, QueryVersion};
use bnxt_hsi::wqe::{SLOT_SIZE, STATIC_MAX_SGES, VARIABLE_MAX_SGES};

use super::counters::CounterBlocks;
use super::doorbells::Doorbells;
use super::function::vector;
use crate::firmware::{Firmware, Held};
use crate::queues::{CompletionRing, SendRing, WqeMode};
use crate::ring::{COMPLETIONS, Dialect, Ring};
use crate::{Config, Error};

/// An error and a last WQE for each QP, and an error for each of its two CQs.
const EVENTS_PER_QP: u32 = 4;
/// The size of Linux's CREQ.
const MAX_CREQ_ENTRIES: u32 = 65_536;
/// The most requests that Linux lets a queue of variable WQEs hold.
const VARIABLE_QUEUE_DEPTH: u32 = 4351;
/// The most entries that Linux lets a CQ of any of these chips have.
const MAX_CQ_ENTRIES: u32 = 0xf_ffff;
/// The largest region that Linux registers.
const MAX_MR_SIZE: u64 = 1 << 39;

/// What a device can do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// QPs at once, without QP1.
    pub qps: u32,
    /// CQs at once.
    pub cqs: u32,
    /// SRQs at once.
    pub srqs: u32,
    /// Memory regions at once.
    pub mrs: u32,
    /// Address handles at once.
    pub ahs: u32,
    /// Requests outstanding in a send or receive queue.
    pub queue_depth: u32,
    /// Requests outstanding in a receive queue. With variable WQEs it can hold more than that.
    pub receive_depth: u32,
    /// Requests outstanding in an SRQ.
    pub srq_depth: u32,
    /// Entries of a CQ's ring.
    pub cq_depth: u32,
    /// SGEs in a QP's work request.
    pub sges: u32,
    /// SGEs in an SRQ's work request.
    pub srq_sges: u32,
    /// Bytes of inline data.
    pub inline: u32,
    /// Reads and atomics that a peer may have in flight on one QP.
    pub read_depth_in: u8,
    /// Reads and atomics that one QP may have in flight.
    pub read_depth_out: u8,
    /// Bytes in a memory region.
    pub mr_size: u64,
}

impl Limits {
    /// The most completions that a [`Cq`](crate::qp::Cq) can be asked to hold.
    pub fn completions(&self) -> u32 {
        CompletionRing::capacity_of(self.cq_depth)
    }

    /// The most receives that an [`Srq`](crate::qp::Srq) can be asked to hold.
    pub fn shared_receives(&self) -> u32 {
        (1 << (self.srq_depth + 1).ilog2()) - 1
    }

    /// The most receives that a [`Qp`](crate::qp::Qp) can be asked to hold.
    pub fn receives(&self) -> u32 {
        (1 << (self.receive_depth + 1).ilog2()) - 1
    }

    /// The most requests that both queues of a [`Qp`](crate::qp::Qp) can be asked to hold, unless
    /// each has more SGEs than a static WQE.
    pub fn work_requests(&self) -> u32 {
        ((1 << (self.queue_depth + 1).ilog2()) - 1).min(SendRing::STATIC_DEPTH)
    }

    pub(super) fn new(config: &Config, attributes: &FuncAttributes, mode: WqeMode) -> Self {
        let receive_depth = u32::from(attributes.max_qp_wr.get()).saturating_sub(1);
        let (queue_depth, sges) = match mode {
            WqeMode::Static => (receive_depth, STATIC_MAX_SGES),
            WqeMode::Variable => (
                VARIABLE_QUEUE_DEPTH,
                VARIABLE_MAX_SGES.min(attributes.max_sge_var_wqe.into()),
            ),
        };
        Self {
            qps: config.max_qps.min(attributes.max_qp.get()),
            cqs: (2 * config.max_qps).min(attributes.max_cq.get()),
            srqs: config.max_srqs.min(attributes.max_srq.get().into()),
            mrs: config.max_mrs.min(attributes.max_mr.get()),
            ahs: config.max_ahs.min(attributes.max_ah.get()),
            queue_depth,
            receive_depth,
            srq_depth: attributes
                .max_srq_wr
                .get()
                .min(u16::MAX.into())
                .saturating_sub(1),
            cq_depth: attributes.max_cqe.get().min(MAX_CQ_ENTRIES),
            sges: sges as u32,
            srq_sges: STATIC_MAX_SGES.min(attributes.max_srq_sge.into()) as u32,
            inline: (sges * SLOT_SIZE) as u32,
            read_depth_in: attributes.max_qp_init_rd_atom.min(MAX_READ_DEPTH),
            read_depth_out: attributes.max_qp_rd_atom.min(MAX_READ_DEPTH),
            mr_size: attributes.max_mr_size.get().min(MAX_MR_SIZE),
        }
    }
}

/// What the running RoCE function uses.
pub(super) struct Engine {
    pub(super) counters: DmaBuf,
}

impl Engine {
    pub(super) fn start(
        firmware: &mut Firmware,
        config: &Config,
        caps: &FuncQcapsResponse,
        doorbells: &mut Doorbells,
        counter_blocks: &CounterBlocks,
    ) -> Result<(Self, FuncAttributes), Error> {
        let entries = (config.max_qps * EVENTS_PER_QP).clamp(COMPLETIONS, MAX_CREQ_ENTRIES);
        let creq = Ring::create_nq(
            firmware,
            Held::Creq,
            (doorbells.privileged(), Dialect::Roce),
            entries,
            vector::CREQ,
        )?;
        firmware.start_roce_channel(creq)?;
        doorbells.start_pacing(firmware, caps)?;

        let resends = firmware.query(QueryFunc::default())?.dev_cap_flags.get()
            & (FuncAttributes::CAP_HW_REQUESTER_RETX | FuncAttributes::CAP_HW_RESPONDER_RETX);
        // For the command log.
        let version = firmware.command(QueryVersion::default());
        firmware.optional(version)?;
        let (counters_id, counters) = counter_blocks.for_roce(firmware)?;
        let mut initialize = InitializeFw {
            stat_ctx_id: counters_id.into(),
            ..Default::default()
        };
        if resends != 0 {
            initialize.header.flags = InitializeFw::FLAG_HW_REQUESTER_RETX.into();
        }
        firmware.command(initialize)?;
        firmware.hold(Held::RoceFirmware);

        // Only now are the limits final.
        let attributes = firmware.query(QueryFunc::default())?;
        doorbells.limit_pages(attributes.max_dpi.get());
        Ok((Self { counters }, attributes))
    }
}
