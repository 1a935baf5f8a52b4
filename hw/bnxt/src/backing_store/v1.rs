//! The first way to exchange context tables: all in one message.

use bnxt_hsi::hwrm::context_kind::{CQ, FP_TQM_RING, MRAV, QP, SP_TQM_RING, SRQ, STAT, TIM, VNIC};
use bnxt_hsi::hwrm::{
    FuncBackingStoreCfgRequest as Request, FuncBackingStoreQcapsRequest,
    FuncBackingStoreQcapsResponse as Caps,
};
use bnxt_hsi::layout::{U16, U32};

use super::{Shape, Shapes, Table, split};
use crate::Error;
use crate::firmware::Firmware;

/// The scheduler rings that the request has room for.
const MAX_FAST_RINGS: usize = 8;

pub(super) fn query(firmware: &mut Firmware, queues: usize) -> Result<Shapes, Error> {
    let caps = firmware.call(FuncBackingStoreQcapsRequest::default())?;
    let plain = |entry_size: U16, max_entries: U32| Shape {
        entry_size: entry_size.get(),
        max_entries: max_entries.get(),
        ..Shape::default()
    };
    let context = |entry_size, max_entries, flag: u16, offset: u8, reserved: &[U16]| Shape {
        initializer: (caps.ctx_init_mask.get() & flag != 0)
            .then_some((caps.ctx_kind_initializer, offset)),
        splits: std::array::from_fn(|index| {
            reserved
                .get(index)
                .map_or(0, |entries| entries.get().into())
        }),
        ..plain(entry_size, max_entries)
    };
    let qp_splits = [
        caps.qp_max_l2_entries,
        caps.qp_min_qp1_entries,
        caps.fast_qpmd_qp_num_entries,
    ];
    let vnic_entries = u32::from(caps.vnic_max_vnic_entries.get())
        + u32::from(caps.vnic_max_ring_table_entries.get());
    let scheduler = Shape {
        min_entries: caps.tqm_min_entries_per_ring.get(),
        multiple: caps.tqm_entries_multiple.into(),
        ..plain(caps.tqm_entry_size, caps.tqm_max_entries_per_ring)
    };
    let fast_rings = match caps.tqm_fp_rings_count {
        0 => queues,
        rings => rings.into(),
    };
    Ok(Shapes::from([
        (
            QP,
            context(
                caps.qp_entry_size,
                caps.qp_max_entries,
                Caps::CTX_INIT_MASK_QP,
                caps.qp_init_offset,
                &qp_splits,
            ),
        ),
        (
            SRQ,
            context(
                caps.srq_entry_size,
                caps.srq_max_entries,
                Caps::CTX_INIT_MASK_SRQ,
                caps.srq_init_offset,
                &[caps.srq_max_l2_entries],
            ),
        ),
        (
            CQ,
            context(
                caps.cq_entry_size,
                caps.cq_max_entries,
                Caps::CTX_INIT_MASK_CQ,
                caps.cq_init_offset,
                &[caps.cq_max_l2_entries],
            ),
        ),
        (
            VNIC,
            context(
                caps.vnic_entry_size,
                vnic_entries.into(),
                Caps::CTX_INIT_MASK_VNIC,
                caps.vnic_init_offset,
                &[caps.vnic_max_vnic_entries],
            ),
        ),
        (
            STAT,
            context(
                caps.stat_entry_size,
                caps.stat_max_entries,
                Caps::CTX_INIT_MASK_STAT,
                caps.stat_init_offset,
                &[],
            ),
        ),
        (SP_TQM_RING, scheduler),
        (
            FP_TQM_RING,
            Shape {
                instances: (1 << fast_rings.min(MAX_FAST_RINGS)) - 1,
                ..scheduler
            },
        ),
        (
            MRAV,
            context(
                caps.mrav_entry_size,
                caps.mrav_max_entries,
                Caps::CTX_INIT_MASK_MRAV,
                caps.mrav_init_offset,
                &[U16::ZERO, caps.mrav_num_entries_units],
            ),
        ),
        (TIM, plain(caps.tim_entry_size, caps.tim_max_entries)),
    ]))
}

pub(super) fn configure(firmware: &mut Firmware, tables: &[Table]) -> Result<(), Error> {
    let mut request = Request::default();
    for table in tables {
        // A table's slot in the request has the number that version 2 gives its kind.
        for &(instance, address) in &table.instances {
            let slot = usize::from(table.kind + instance);
            request.enables |= 1 << slot;
            request.page_attributes[slot] = address.level;
            request.page_dirs[slot] = address.iova.into();
        }
        describe(&mut request, table);
    }
    firmware.call(request).map(drop)
}

fn describe(request: &mut Request, table: &Table) {
    let (entries, entry_size) = (table.entries.into(), table.shape.entry_size.into());
    let splits = table.shape.splits;
    let reserved = |index: usize| U16::new(splits[index] as u16);
    match table.kind {
        QP => {
            (request.qp_num_entries, request.qp_entry_size) = (entries, entry_size);
            request.qp_num_l2_entries = reserved(split::ETHERNET);
            request.qp_num_qp1_entries = reserved(split::QP1);
            request.qp_num_fast_qpmd_entries = reserved(split::FAST_DESTROY);
            if splits[split::FAST_DESTROY] > 0 {
                request.enables |= Request::ENABLES_QP_FAST_QPMD;
            }
        }
        SRQ => {
            (request.srq_num_entries, request.srq_entry_size) = (entries, entry_size);
            request.srq_num_l2_entries = reserved(split::ETHERNET);
        }
        CQ => {
            (request.cq_num_entries, request.cq_entry_size) = (entries, entry_size);
            request.cq_num_l2_entries = reserved(split::ETHERNET);
        }
        VNIC => {
            request.vnic_entry_size = entry_size;
            request.vnic_num_vnic_entries = reserved(split::VNICS);
            request.vnic_num_ring_table_entries =
                ((table.entries - splits[split::VNICS]) as u16).into();
        }
        STAT => (request.stat_num_entries, request.stat_entry_size) = (entries, entry_size),
        SP_TQM_RING => (request.tqm_num_entries[0], request.tqm_entry_size) = (entries, entry_size),
        FP_TQM_RING => request.tqm_num_entries[1..=table.instances.len()].fill(entries),
        MRAV => {
            (request.mrav_num_entries, request.mrav_entry_size) = (entries, entry_size);
            if let unit @ 1.. = splits[split::UNIT] {
                let (mrs, ahs) = (table.entries - splits[split::AHS], splits[split::AHS]);
                let in_units = |entries: u32| (entries / unit).min(u16::MAX.into());
                request.mrav_num_entries = (in_units(mrs) << u16::BITS | in_units(ahs)).into();
                request.flags |= Request::FLAGS_MRAV_RESERVATION_SPLIT;
            }
        }
        _ => (request.tim_num_entries, request.tim_entry_size) = (entries, entry_size),
    }
}
