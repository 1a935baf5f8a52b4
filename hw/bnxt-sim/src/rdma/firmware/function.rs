//! Commands about the RoCE function as a whole.

use bnxt_hsi::doorbell;
use bnxt_hsi::rcfw::{
    DeinitializeFw, FuncAttributes, InitializeFw, MAX_READ_DEPTH, ModifyRoceCc, QueryRoceCc,
    QueryRoceStatsExt, QueryVersion, RoceCc, SLOT_SIZE, TlvHeader, VersionReply, status,
};
use bnxt_hsi::regs::Chip;
use bnxt_hsi::wqe::{STATIC_MAX_SGES, VARIABLE_MAX_SGES};
use zerocopy::transmute;

use super::{Outcome, Refusal, answer, answer_after, done, require};
use crate::host::{ContextLimits, Host};
use crate::profile;
use crate::rdma::path::ECN_MASK;
use crate::rdma::{Engine, has_msn_table};
use crate::violation::ViolationKind;

const FIRMWARE_VERSION: [u8; 4] = [229, 0, 1, 0];

pub(super) fn query_version(_: &QueryVersion) -> Outcome {
    Ok(transmute!(VersionReply {
        firmware: FIRMWARE_VERSION,
        ..VersionReply::default()
    }))
}

pub(super) fn limits(host: &Host) -> Result<ContextLimits, Refusal> {
    match host.parent {
        Some(parent) if !parent.has_roce => Err(Refusal::blameless(status::FAIL)),
        _ => host.context_limits.ok_or_else(|| {
            Refusal::out_of_order("it comes before the backing store is complete".into())
        }),
    }
}

/// `QUERY_FUNC` offers them on a P5's virtual function too, where Linux knows not to use them.
pub(super) fn check_extended_stats(host: &Host) -> Result<(), Refusal> {
    if host.role.is_virtual() && host.chip == Chip::P5 {
        return Err(Refusal::unprivileged(
            "this chip's virtual functions have no extended statistics",
        ));
    }
    Ok(())
}

/// Whether `REGISTER_MR` can allocate its own key.
pub(super) fn registers_in_one_step(chip: Chip) -> bool {
    chip == Chip::P7
}

pub(super) fn attributes(host: &Host) -> Result<FuncAttributes, Refusal> {
    let limits = limits(host)?;
    let mut attributes = FuncAttributes {
        max_mr_size: profile::MAX_MR_SIZE.into(),
        max_qp: limits.qps.into(),
        max_qp_wr: profile::MAX_QUEUE_ENTRIES.into(),
        dev_cap_flags: FuncAttributes::CAP_EXT_STATS.into(),
        max_cq: limits.cqs.into(),
        max_cqe: profile::MAX_CQ_ENTRIES.into(),
        max_pd: profile::MAX_PDS.into(),
        max_sge: STATIC_MAX_SGES as u8,
        max_srq_sge: STATIC_MAX_SGES as u8,
        max_qp_rd_atom: MAX_READ_DEPTH,
        max_qp_init_rd_atom: MAX_READ_DEPTH,
        max_mr: limits.mrs.into(),
        max_mw: limits.mrs.into(),
        max_ah: limits.ahs.into(),
        max_srq_wr: u32::from(profile::MAX_QUEUE_ENTRIES).into(),
        max_pkeys: 1.into(),
        max_inline_data: ((STATIC_MAX_SGES * SLOT_SIZE) as u32).into(),
        l2_db_space_size: (host.role.first_doorbell_page(host.chip) / doorbell::PAGE_SIZE - 1)
            as u8,
        max_srq: u16::try_from(limits.srqs).unwrap_or(u16::MAX).into(),
        max_gid: host.role.share(profile::MAX_GIDS).into(),
        max_dpi: host.role.share(profile::MAX_DOORBELL_PAGES).into(),
        ..FuncAttributes::default()
    };
    if host.chip == Chip::P7 {
        attributes.max_sge_var_wqe = VARIABLE_MAX_SGES as u8;
        attributes.max_inline_data_var_wqe = ((VARIABLE_MAX_SGES * SLOT_SIZE) as u16).into();
    }
    if registers_in_one_step(host.chip) {
        attributes.dev_cap_flags |= FuncAttributes::CAP_MR_REGISTER_ALLOC;
    }
    if has_msn_table(host.chip) {
        attributes.dev_cap_flags |=
            FuncAttributes::CAP_HW_REQUESTER_RETX | FuncAttributes::CAP_HW_RESPONDER_RETX;
        attributes.dev_cap_ext_flags_2 = FuncAttributes::EXT2_HOST_MSN_TABLE.into();
    }
    Ok(attributes)
}

impl Engine {
    pub(super) fn initialize(&mut self, host: &Host, command: &InitializeFw) -> Outcome {
        limits(host)?;
        if self.is_initialized {
            return Err(Refusal::out_of_order(
                "firmware is initialised already".into(),
            ));
        }
        let context = command.stat_ctx_id.get();
        if !host.is_stat_context(context) {
            return Err(Refusal::unknown("statistics context", context));
        }
        let accepts_retransmission =
            command.header.flags.get() & InitializeFw::FLAG_HW_REQUESTER_RETX != 0;
        require!(
            accepts_retransmission == has_msn_table(host.chip),
            "the flag for hardware retransmission does not match what QUERY_FUNC offers"
        );
        require!(
            command.log2_dbr_pg_size == 0,
            "doorbell pages other than 4 KiB are not modelled"
        );
        self.shared.statistics.context = context;
        self.vf_quota = ContextLimits {
            qps: command.max_qp_per_vf.get(),
            srqs: command.max_srq_per_vf.get(),
            cqs: command.max_cq_per_vf.get(),
            mrs: command.max_mrw_per_vf.get(),
            ahs: 0,
        };
        self.is_initialized = true;
        done(0u32)
    }

    pub(super) fn deinitialize(&mut self, host: &mut Host, _: &DeinitializeFw) -> Outcome {
        let shared = &self.shared;
        let left = [
            ("QPs", self.qps.iter_mut().count()),
            ("CQs", shared.cqs.table.count()),
            ("SRQs", shared.srqs.count()),
            ("keys", shared.keys.count()),
            ("address handles", shared.ahs.count()),
            ("GIDs", shared.gids.count()),
        ];
        for (what, count) in left.into_iter().filter(|(_, count)| *count > 0) {
            host.violation(
                ViolationKind::InUse,
                format!("DEINITIALIZE_FW: {count} {what} still exist"),
            );
        }
        self.forget_objects();
        done(0u32)
    }

    pub(super) fn query_extended_stats(
        &self,
        host: &mut Host,
        query: QueryRoceStatsExt,
    ) -> Outcome {
        check_extended_stats(host)?;
        // Linux 6.12 does not mark a virtual function's query of its own counters as one.
        require!(
            query.function_id.get() & QueryRoceStatsExt::VF_VALID == 0 || host.role.is_virtual(),
            "{:#x} names a virtual function",
            query.function_id
        );
        answer(host, query, self.shared.statistics.extended_stats())
    }

    /// The wires never mark congestion, so only the ECN bits have an effect.
    pub(super) fn modify_congestion_control(
        &mut self,
        host: &Host,
        command: &ModifyRoceCc,
    ) -> Outcome {
        if host.role.is_virtual() {
            return Err(Refusal::unprivileged("it is only for physical functions"));
        }
        let framed = ModifyRoceCc::framed();
        require!(
            (command.tlv, command.gen1_tlv) == (framed.tlv, framed.gen1_tlv),
            "its TLV headers are {:?} and {:?}",
            command.tlv,
            command.gen1_tlv
        );
        if command.modify_mask.get() & ModifyRoceCc::MASK_TOS_ECN != 0 {
            self.shared.ecn = command.tos & ECN_MASK;
        }
        if command.modify_mask.get() & ModifyRoceCc::MASK_ENABLE_CC != 0 {
            self.shared.controls_congestion = command.enable_cc != 0;
        }
        done(0u32)
    }

    pub(super) fn query_congestion_control(&self, host: &mut Host, query: QueryRoceCc) -> Outcome {
        let header_at = size_of::<TlvHeader>();
        let settings = RoceCc {
            tlv: TlvHeader {
                discriminator: TlvHeader::DISCRIMINATOR.into(),
                kind: TlvHeader::ROCE_COMMAND.into(),
                length: ((size_of::<RoceCc>() - header_at) as u16).into(),
                total_slots: (size_of::<RoceCc>() / SLOT_SIZE) as u8,
                ..TlvHeader::default()
            },
            enable_cc: self.shared.controls_congestion.into(),
            tos: self.shared.ecn,
            ..RoceCc::default()
        };
        answer_after(host, query, settings, header_at)
    }
}
