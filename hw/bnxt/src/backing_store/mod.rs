//! The host memory that the card keeps its contexts in.
//!
//! Firmware has two ways to describe and to take the tables; how large they are is the same.

mod v1;
mod v2;

use std::collections::BTreeMap;

use bnxt_dma::{DmaBuf, PAGE_SIZE};
use bnxt_hsi::hwrm::CONTEXT_INIT_OFFSET_UNIT;
use bnxt_hsi::hwrm::context_kind::{CQ, FP_TQM_RING, MRAV, QP, SP_TQM_RING, SRQ, STAT, TIM, VNIC};

use crate::error::at_most;
use crate::firmware::Firmware;
use crate::queues::{PageList, PageUse, RingAddress};
use crate::{Config, Error, PAGE_SHIFT};

/// What a page list of two levels can describe.
const MAX_TABLE_SIZE: u64 = 1 << 30;
/// More reserved entries than this cannot be meant, and would overflow the sums.
const MAX_SPLIT: u32 = 1 << 24;
/// The entries that firmware sets aside for address handles unless it is told otherwise.
const STATIC_AH_ENTRIES: u32 = 128 * 1024;
/// Entries for the keys that firmware keeps to itself.
const SPARE_MR_ENTRIES: u32 = 256;

/// One kind of table, as firmware describes it.
#[derive(Clone, Copy, Debug, Default)]
struct Shape {
    entry_size: u16,
    min_entries: u32,
    max_entries: u32,
    /// What the number of entries must be a multiple of; 0 for anything.
    multiple: u32,
    /// A bit for each copy of the table; 0 for just one.
    instances: u32,
    /// The byte that every entry must start out with, and its offset in words.
    initializer: Option<(u8, u8)>,
    /// Entries with a special use; see [`split`].
    splits: [u32; 4],
    split_count: u8,
}

/// Indexes into [`Shape::splits`].
mod split {
    /// Of QPs, SRQs and CQs: those behind Ethernet rings.
    pub const ETHERNET: usize = 0;
    /// Of QPs: those behind QP1.
    pub const QP1: usize = 1;
    /// Of QPs: spares that let firmware destroy QPs faster.
    pub const FAST_DESTROY: usize = 2;
    /// Of VNIC entries: those that are not ring tables.
    pub const VNICS: usize = 0;
    /// Of the table that regions share with address handles: the latter.
    pub const AHS: usize = 0;
    /// Of that table: the unit in which version 1 is told the two parts, if it can be told.
    pub const UNIT: usize = 1;
}

type Shapes = BTreeMap<u16, Shape>;

/// One kind of table, allocated.
struct Table {
    kind: u16,
    shape: Shape,
    entries: u32,
    /// Each copy's number and page list.
    instances: Vec<(u16, RingAddress)>,
}

/// The tables' memory, which the card uses until it is reset.
pub(crate) struct BackingStore {
    _memory: Vec<(DmaBuf, PageList)>,
}

impl BackingStore {
    /// Allocates the tables and hands them over. `queues` counts the port's class-of-service queues.
    pub(crate) fn configure(
        firmware: &mut Firmware,
        config: &Config,
        version_2: bool,
        queues: usize,
    ) -> Result<Self, Error> {
        let mut shapes = if version_2 {
            v2::query(firmware)?
        } else {
            v1::query(firmware, queues)?
        };
        let mut memory = Vec::new();
        let mut tables = Vec::new();
        for (kind, entries, level) in plan(firmware, config, &mut shapes, version_2)? {
            let shape = shapes[&kind];
            let entries = entries
                .checked_next_multiple_of(shape.multiple)
                .unwrap_or(entries);
            let entries = entries.max(shape.min_entries).min(shape.max_entries);
            let mut instances = Vec::new();
            for instance in (0..u32::BITS).filter(|bit| shape.instances.max(1) >> bit & 1 != 0) {
                let (buffer, pages) = allocate(firmware, &shape, entries, level)?;
                instances.push((instance as u16, pages.address()));
                memory.push((buffer, pages));
            }
            tables.push(Table {
                kind,
                shape,
                entries,
                instances,
            });
        }
        if version_2 {
            v2::configure(firmware, &tables)?
        } else {
            v1::configure(firmware, &tables)?
        }
        Ok(Self { _memory: memory })
    }
}

/// Each table's kind, entries and least page-list level, by Linux's rules and in its order.
fn plan(
    firmware: &Firmware,
    config: &Config,
    shapes: &mut Shapes,
    version_2: bool,
) -> Result<[(u16, u32, u8); 9], Error> {
    for kind in [QP, SRQ, CQ, VNIC, STAT, SP_TQM_RING, FP_TQM_RING, MRAV, TIM] {
        let usable = |shape: &Shape| {
            shape.entry_size > 0
                && shape.max_entries > 0
                && shape.splits.iter().all(|&split| split <= MAX_SPLIT)
        };
        if !shapes.get(&kind).is_some_and(usable) {
            return Err(
                firmware.implausible(format!("firmware does not describe context table {kind}"))
            );
        }
    }
    let step = firmware.step;
    let (qp, srq, cq) = (shapes[&QP], shapes[&SRQ], shapes[&CQ]);
    let (ethernet_qps, qp1s) = (qp.splits[split::ETHERNET], qp.splits[split::QP1]);
    let (ethernet_srqs, ethernet_cqs) = (srq.splits[split::ETHERNET], cq.splits[split::ETHERNET]);
    at_most(
        step,
        "the number of QPs",
        config.max_qps,
        qp.max_entries.saturating_sub(ethernet_qps + qp1s),
    )?;
    at_most(
        step,
        "the number of SRQs",
        config.max_srqs,
        srq.max_entries.saturating_sub(ethernet_srqs),
    )?;

    let mut mrav = shapes[&MRAV];
    let unit = if version_2 {
        0
    } else {
        mrav.splits[split::UNIT]
    };
    let in_units = |entries: u32| entries.next_multiple_of(unit.max(1));
    let most_ahs = STATIC_AH_ENTRIES.min(mrav.max_entries / 2);
    let ahs = match mrav.splits[split::AHS] {
        0 if unit > 0 => in_units(config.max_ahs).min(most_ahs),
        0 => most_ahs,
        suggested => suggested.min(most_ahs),
    };
    at_most(
        step,
        "the number of memory regions",
        config.max_mrs,
        mrav.max_entries - ahs,
    )?;
    mrav.splits[split::AHS] = ahs;
    mrav.split_count = split::AHS as u8 + 1;
    shapes.insert(MRAV, mrav);

    let roce_qps = config.max_qps + qp.splits[split::FAST_DESTROY];
    let all_qps = ethernet_qps + qp1s + roce_qps;
    let scheduled = ethernet_qps + 2 * (roce_qps + qp1s);
    let slow_path = (scheduled + shapes[&VNIC].splits[split::VNICS])
        .saturating_add(shapes[&SP_TQM_RING].min_entries);
    Ok([
        (QP, all_qps, 2),
        (SRQ, ethernet_srqs + config.max_srqs, 2),
        (CQ, ethernet_cqs + 2 * roce_qps, 2),
        (VNIC, shapes[&VNIC].max_entries, 1),
        (STAT, shapes[&STAT].max_entries, 1),
        (SP_TQM_RING, slow_path, 2),
        (FP_TQM_RING, scheduled, 2),
        (MRAV, in_units(config.max_mrs + SPARE_MR_ENTRIES) + ahs, 2),
        (TIM, all_qps, 1),
    ])
}

fn allocate(
    firmware: &Firmware,
    shape: &Shape,
    entries: u32,
    level: u8,
) -> Result<(DmaBuf, PageList), Error> {
    let size = u64::from(entries) * u64::from(shape.entry_size);
    at_most(
        firmware.step,
        "the size of a context table",
        size,
        MAX_TABLE_SIZE,
    )?;
    let size = (size as usize).next_multiple_of(PAGE_SIZE);
    let buffer = firmware.dma.alloc(size, "the card's context tables")?;
    if let Some((value, words)) = shape.initializer {
        let first = usize::from(words) * CONTEXT_INIT_OFFSET_UNIT;
        // Page by page, as Linux does.
        for page in (0..size).step_by(PAGE_SIZE) {
            for offset in (first..PAGE_SIZE).step_by(shape.entry_size.into()) {
                buffer.store_u8(page + offset, value);
            }
        }
    }
    let pages = PageList::build(
        &firmware.dma,
        buffer.iova(),
        size,
        PAGE_SHIFT,
        PageUse::Plain,
        level,
    )?;
    Ok((buffer, pages))
}
