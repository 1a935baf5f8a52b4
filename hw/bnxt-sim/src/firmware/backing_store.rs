//! Context memory. The card keeps its state elsewhere, but checks this as if it did not.

use bnxt_hsi::hwrm::{context_kind as kind, *};
use bnxt_hsi::regs::Chip;

use super::{Outcome, Refusal, Session, done, named, require};
use crate::host::{ContextLimits, Host, Memory, PageList, PageListKind};
use crate::profile;

/// Entries of the QP, SRQ and CQ tables that belong to Ethernet rings.
const L2_ENTRIES: u32 = profile::MAX_RINGS as u32;
const QP1_ENTRIES: u32 = 2;
const VNIC_ENTRIES: u32 = profile::MAX_VNICS as u32;
const RING_TABLE_ENTRIES: u32 = 56;
const MRAV_UNIT: u32 = 64;
const TQM_MULTIPLE: u8 = 32;
const TQM_MIN: u32 = 64;
/// The fast-path rings that version 1 wants, and the instances that version 2 does. DPDK
/// would skip an instance that came after a gap.
const TQM_RINGS_V1: u8 = 4;
const TQM_INSTANCES_V2: u32 = 0b111;

/// DPDK fills a P5's tables with ones, without asking.
const fn initializer(chip: Chip) -> u8 {
    match chip {
        Chip::P5 => 0xff,
        Chip::P7 => 0xa5,
    }
}

/// One kind of table.
struct Shape {
    kind: u16,
    name: &'static str,
    entry_size: u16,
    min_entries: u32,
    max_entries: u32,
    /// In units of [`CONTEXT_INIT_OFFSET_UNIT`], for tables that must be initialised.
    init_offset: Option<u8>,
    /// The entries of each subtype.
    split: &'static [u32],
}

const QP: Shape = Shape {
    kind: kind::QP,
    name: "the QP context table",
    entry_size: 256,
    min_entries: L2_ENTRIES + QP1_ENTRIES,
    max_entries: L2_ENTRIES + QP1_ENTRIES + profile::MAX_QPS,
    init_offset: Some(5),
    split: &[L2_ENTRIES, QP1_ENTRIES],
};
const SRQ: Shape = Shape {
    kind: kind::SRQ,
    name: "the SRQ context table",
    entry_size: 64,
    min_entries: L2_ENTRIES,
    max_entries: L2_ENTRIES + profile::MAX_SRQS,
    init_offset: Some(3),
    split: &[L2_ENTRIES],
};
const CQ: Shape = Shape {
    kind: kind::CQ,
    name: "the CQ context table",
    max_entries: L2_ENTRIES + profile::MAX_CQS,
    init_offset: Some(2),
    ..SRQ
};
const VNIC: Shape = Shape {
    kind: kind::VNIC,
    name: "the VNIC context table",
    entry_size: 128,
    min_entries: VNIC_ENTRIES + RING_TABLE_ENTRIES,
    max_entries: VNIC_ENTRIES + RING_TABLE_ENTRIES,
    init_offset: Some(7),
    split: &[VNIC_ENTRIES],
};
const STAT: Shape = Shape {
    kind: kind::STAT,
    name: "the statistics context table",
    entry_size: 256,
    min_entries: L2_ENTRIES,
    max_entries: L2_ENTRIES,
    init_offset: None,
    split: &[],
};
const SLOW_TQM: Shape = Shape {
    kind: kind::SP_TQM_RING,
    name: "the slow-path TQM ring",
    entry_size: 4,
    min_entries: TQM_MIN,
    max_entries: 4 * profile::MAX_QPS,
    ..STAT
};
const FAST_TQM: Shape = Shape {
    kind: kind::FP_TQM_RING,
    name: "a fast-path TQM ring",
    ..SLOW_TQM
};
const MRAV: Shape = Shape {
    kind: kind::MRAV,
    name: "the MR and AH context table",
    entry_size: 64,
    min_entries: 0,
    max_entries: profile::MAX_MRS + profile::MAX_AHS,
    init_offset: Some(1),
    split: &[profile::MAX_AHS],
};
const TIM: Shape = Shape {
    kind: kind::TIM,
    name: "the timer context table",
    entry_size: 8,
    min_entries: 0,
    max_entries: QP.max_entries,
    ..STAT
};
const SHAPES: [&Shape; 9] = [
    &QP, &SRQ, &CQ, &VNIC, &STAT, &SLOW_TQM, &FAST_TQM, &MRAV, &TIM,
];

impl Shape {
    fn is_tqm(&self) -> bool {
        matches!(self.kind, kind::SP_TQM_RING | kind::FP_TQM_RING)
    }

    /// A bit for each table of this kind.
    fn instances(&self, chip: Chip) -> u32 {
        match (self.kind, chip) {
            (kind::FP_TQM_RING, Chip::P5) => (1 << TQM_RINGS_V1) - 1,
            (kind::FP_TQM_RING, Chip::P7) => TQM_INSTANCES_V2,
            _ => 1,
        }
    }
}

/// A table as a command describes it.
struct Offer {
    shape: &'static Shape,
    instance: u16,
    entries: u32,
    entry_size: u16,
    page_attribute: u8,
    page_dir: u64,
    split: Vec<u32>,
}

struct ContextTable {
    offer: Offer,
    pages: PageList,
}

#[derive(Default)]
pub(crate) struct BackingStore {
    tables: Vec<ContextTable>,
    /// What it holds for all functions together, once it is complete.
    pub total: Option<ContextLimits>,
}

impl BackingStore {
    /// Uses each table, as a running card does at any time.
    pub fn touch(&mut self, memory: &mut Memory) {
        self.tables.retain(|table| {
            memory
                .read_paged(&table.pages, 0, &mut [0], table.offer.shape.name)
                .is_ok()
        });
    }

    fn take(&mut self, host: &mut Host, offer: Offer) -> Outcome<()> {
        let (memory, chip) = (&mut host.memory, host.chip);
        let Offer {
            shape,
            entries,
            entry_size,
            ..
        } = offer;
        let Shape {
            name,
            min_entries: least,
            max_entries: most,
            ..
        } = *shape;
        require!(
            self.find(shape, offer.instance).is_none(),
            InUse,
            "{name} was already given"
        );
        require!(
            entry_size == shape.entry_size,
            BackingStore,
            "{name} has {entry_size}-byte entries"
        );
        require!(
            (least.max(1)..=most).contains(&entries),
            BackingStore,
            "{name} has {entries} entries, not {least} to {most}"
        );
        require!(
            !shape.is_tqm() || entries.is_multiple_of(TQM_MULTIPLE.into()),
            BackingStore,
            "{name} has {entries} entries, not a multiple of {TQM_MULTIPLE}"
        );
        let split_fits = match offer.split[..] {
            [handles] if shape.kind == kind::MRAV => handles <= entries,
            _ => offer.split == shape.split,
        };
        require!(
            split_fits,
            BackingStore,
            "{name} cannot be split as {:?}",
            offer.split
        );

        let size_code = offer.page_attribute >> PAGE_ATTRIBUTE_LEVEL_BITS;
        let level = offer.page_attribute - (size_code << PAGE_ATTRIBUTE_LEVEL_BITS);
        let shift = *named(
            PAGE_SHIFTS.get(usize::from(size_code)),
            "page size",
            size_code,
        )?;
        let bytes = u64::from(entries) * u64::from(entry_size);
        let pages = memory.page_list(
            offer.page_dir,
            level,
            shift,
            bytes,
            PageListKind::Plain,
            name,
        )?;
        memory.probe_paged(&pages, name)?;
        if let Some(offset) = shape.init_offset {
            let first = u64::from(offset) * CONTEXT_INIT_OFFSET_UNIT as u64;
            for place in (first..bytes).step_by(entry_size.into()) {
                let mut byte = [0];
                memory.read_paged(&pages, place, &mut byte, name)?;
                require!(
                    byte == [initializer(chip)],
                    BackingStore,
                    "{name} lacks its initialiser at {place}"
                );
            }
        }
        self.tables.push(ContextTable { offer, pages });
        Ok(())
    }

    fn find(&self, shape: &Shape, instance: u16) -> Option<&Offer> {
        let mut offers = self.tables.iter().map(|table| &table.offer);
        offers.find(|offer| offer.shape.kind == shape.kind && offer.instance == instance)
    }

    fn complete(&mut self, host: &mut Host) -> Outcome<()> {
        let total = self.total.insert(self.limits(host.chip)?);
        host.context_limits = Some(total.share(host.role));
        Ok(())
    }

    /// Checks that every table is there, and that they are large enough for each other.
    fn limits(&self, chip: Chip) -> Outcome<ContextLimits> {
        let entries = |shape: &Shape| self.find(shape, 0).map_or(0, |offer| offer.entries);
        let spare = |shape: &Shape| entries(shape).saturating_sub(shape.min_entries);
        let scheduled = L2_ENTRIES + 2 * (spare(&QP) + QP1_ENTRIES);
        for shape in SHAPES {
            let needed = match shape.kind {
                kind::FP_TQM_RING => scheduled,
                kind::SP_TQM_RING => scheduled + VNIC_ENTRIES + TQM_MIN,
                // A driver without RoCE leaves these two out.
                kind::MRAV | kind::TIM if spare(&QP) == 0 => 0,
                kind::TIM => entries(&QP),
                _ => 1,
            };
            for instance in
                (0..u16::BITS as u16).filter(|bit| shape.instances(chip) >> bit & 1 == 1)
            {
                let given = self.find(shape, instance).map_or(0, |offer| offer.entries);
                let name = shape.name;
                require!(
                    given >= needed,
                    BackingStore,
                    "{name} (instance {instance}) has {given} entries, and needs {needed}"
                );
            }
        }
        let ahs = self.find(&MRAV, 0).map_or(0, |offer| offer.split[0]);
        Ok(ContextLimits {
            qps: spare(&QP),
            srqs: spare(&SRQ),
            cqs: spare(&CQ),
            mrs: entries(&MRAV) - ahs,
            ahs,
        })
    }
}

/// The table of a version 1 request whose enable bit is number `bit`.
fn offer_v1(request: &FuncBackingStoreCfgRequest, bit: usize) -> Offer {
    type Request = FuncBackingStoreCfgRequest;
    const FIRST_TQM: usize = Request::ENABLES_TQM_SP.trailing_zeros() as usize;
    let mut instance = 0;
    let (shape, entries, entry_size, split): (_, u32, _, Vec<u32>) = match 1 << bit {
        Request::ENABLES_QP => {
            let split = vec![
                request.qp_num_l2_entries.into(),
                request.qp_num_qp1_entries.into(),
            ];
            (
                &QP,
                request.qp_num_entries.get(),
                request.qp_entry_size,
                split,
            )
        }
        Request::ENABLES_SRQ => {
            let split = vec![request.srq_num_l2_entries.into()];
            (
                &SRQ,
                request.srq_num_entries.get(),
                request.srq_entry_size,
                split,
            )
        }
        Request::ENABLES_CQ => {
            let split = vec![request.cq_num_l2_entries.into()];
            (
                &CQ,
                request.cq_num_entries.get(),
                request.cq_entry_size,
                split,
            )
        }
        Request::ENABLES_VNIC => {
            let vnics = u32::from(request.vnic_num_vnic_entries);
            let entries = vnics + u32::from(request.vnic_num_ring_table_entries);
            (&VNIC, entries, request.vnic_entry_size, vec![vnics])
        }
        Request::ENABLES_STAT => (
            &STAT,
            request.stat_num_entries.get(),
            request.stat_entry_size,
            vec![],
        ),
        Request::ENABLES_MRAV => {
            let count = request.mrav_num_entries.get();
            let (entries, handles) =
                if request.flags.get() & Request::FLAGS_MRAV_RESERVATION_SPLIT == 0 {
                    (count, count / 2)
                } else {
                    let (regions, handles) = (count >> u16::BITS, u32::from(count as u16));
                    ((regions + handles) * MRAV_UNIT, handles * MRAV_UNIT)
                };
            (&MRAV, entries, request.mrav_entry_size, vec![handles])
        }
        Request::ENABLES_TIM => (
            &TIM,
            request.tim_num_entries.get(),
            request.tim_entry_size,
            vec![],
        ),
        _ => {
            let ring = bit - FIRST_TQM;
            instance = ring.saturating_sub(1) as u16;
            let shape = if ring == 0 { &SLOW_TQM } else { &FAST_TQM };
            (
                shape,
                request.tqm_num_entries[ring].get(),
                request.tqm_entry_size,
                vec![],
            )
        }
    };
    Offer {
        shape,
        instance,
        entries,
        entry_size: entry_size.get(),
        page_attribute: request.page_attributes[bit],
        page_dir: request.page_dirs[bit].get(),
        split,
    }
}

impl Session<'_> {
    /// Each chip speaks one version.
    fn check_version_of(&self, chip: Chip) -> Outcome<()> {
        if self.host.chip == chip {
            Ok(())
        } else {
            Err(Refusal::plain(status::CMD_NOT_SUPPORTED))
        }
    }

    pub(super) fn context_sizes(
        &mut self,
        _request: &FuncBackingStoreQcapsRequest,
    ) -> Outcome<FuncBackingStoreQcapsResponse> {
        type Reply = FuncBackingStoreQcapsResponse;
        self.check_version_of(Chip::P5)?;
        let narrow = |count: u32| (count as u16).into();
        let offset = |shape: Shape| shape.init_offset.unwrap_or(0);
        let initialised = Reply::CTX_INIT_MASK_QP
            | Reply::CTX_INIT_MASK_SRQ
            | Reply::CTX_INIT_MASK_CQ
            | Reply::CTX_INIT_MASK_VNIC
            | Reply::CTX_INIT_MASK_MRAV;
        Ok(Reply {
            qp_max_entries: QP.max_entries.into(),
            qp_min_qp1_entries: narrow(QP1_ENTRIES),
            qp_max_l2_entries: narrow(L2_ENTRIES),
            qp_entry_size: QP.entry_size.into(),
            qp_init_offset: offset(QP),
            srq_max_l2_entries: narrow(L2_ENTRIES),
            srq_max_entries: SRQ.max_entries.into(),
            srq_entry_size: SRQ.entry_size.into(),
            srq_init_offset: offset(SRQ),
            cq_max_l2_entries: narrow(L2_ENTRIES),
            cq_max_entries: CQ.max_entries.into(),
            cq_entry_size: CQ.entry_size.into(),
            cq_init_offset: offset(CQ),
            vnic_max_vnic_entries: narrow(VNIC_ENTRIES),
            vnic_max_ring_table_entries: narrow(RING_TABLE_ENTRIES),
            vnic_entry_size: VNIC.entry_size.into(),
            vnic_init_offset: offset(VNIC),
            stat_max_entries: STAT.max_entries.into(),
            stat_entry_size: STAT.entry_size.into(),
            tqm_entry_size: SLOW_TQM.entry_size.into(),
            tqm_min_entries_per_ring: TQM_MIN.into(),
            tqm_max_entries_per_ring: SLOW_TQM.max_entries.into(),
            tqm_entries_multiple: TQM_MULTIPLE,
            tqm_fp_rings_count: TQM_RINGS_V1,
            mrav_max_entries: MRAV.max_entries.into(),
            mrav_entry_size: MRAV.entry_size.into(),
            mrav_num_entries_units: narrow(MRAV_UNIT),
            mrav_init_offset: offset(MRAV),
            tim_entry_size: TIM.entry_size.into(),
            tim_max_entries: TIM.max_entries.into(),
            ctx_kind_initializer: initializer(Chip::P5),
            ctx_init_mask: initialised.into(),
            ..Reply::default()
        })
    }

    pub(super) fn take_contexts(&mut self, request: &FuncBackingStoreCfgRequest) -> Outcome {
        self.check_version_of(Chip::P5)?;
        require!(
            self.host.context_limits.is_none(),
            InUse,
            "the card has a backing store"
        );
        let mut store = BackingStore::default();
        for bit in (0..request.page_dirs.len()).filter(|bit| request.enables.get() >> bit & 1 == 1)
        {
            store.take(self.host, offer_v1(request, bit))?;
        }
        store.complete(self.host)?;
        self.firmware.backing_store = store;
        done()
    }

    pub(super) fn context_size(
        &mut self,
        request: &FuncBackingStoreQcapsV2Request,
    ) -> Outcome<FuncBackingStoreQcapsV2Response> {
        type Reply = FuncBackingStoreQcapsV2Response;
        self.check_version_of(Chip::P7)?;
        let next = SHAPES
            .iter()
            .map(|shape| shape.kind)
            .find(|kind| *kind > request.kind.get());
        let next_valid_type = next.unwrap_or(kind::INVALID).into();
        let mut reply = Reply {
            kind: request.kind,
            next_valid_type,
            ..Reply::default()
        };
        let Some(shape) = SHAPES.iter().find(|shape| request.kind == shape.kind) else {
            return Ok(reply);
        };
        reply.flags.set(Reply::FLAGS_TYPE_VALID);
        if let Some(offset) = shape.init_offset {
            reply.flags |= Reply::FLAGS_ENABLE_CTX_KIND_INIT;
            reply.ctx_init_value = initializer(Chip::P7);
            reply.ctx_init_offset = offset;
        }
        reply.entry_size.set(shape.entry_size);
        reply.instance_bit_map.set(shape.instances(Chip::P7));
        reply.entry_multiple = if shape.is_tqm() { TQM_MULTIPLE } else { 0 };
        reply.min_num_entries.set(shape.min_entries);
        reply.max_num_entries.set(shape.max_entries);
        reply.subtype_valid_cnt = shape.split.len() as u8;
        for (entry, count) in reply.split_entries.iter_mut().zip(shape.split) {
            entry.set(*count);
        }
        Ok(reply)
    }

    pub(super) fn take_context(&mut self, request: &FuncBackingStoreCfgV2Request) -> Outcome {
        self.check_version_of(Chip::P7)?;
        require!(
            self.host.context_limits.is_none(),
            InUse,
            "came after BS_CFG_ALL_DONE"
        );
        let shape = SHAPES.into_iter().find(|shape| request.kind == shape.kind);
        let shape = named(shape, "context type", request.kind)?;
        let instance = request.instance.get();
        let bit = shape.instances(Chip::P7).checked_shr(instance.into());
        named(bit.filter(|bit| bit & 1 == 1), "instance", instance)?;
        let split = request
            .split_entries
            .iter()
            .take(request.subtype_valid_cnt.into());
        let offer = Offer {
            shape,
            instance,
            entries: request.num_entries.get(),
            entry_size: request.entry_size.get(),
            page_attribute: request.page_size_pbl_level,
            page_dir: request.page_dir.get(),
            split: split.map(|count| count.get()).collect(),
        };
        let store = &mut self.firmware.backing_store;
        store.take(self.host, offer)?;
        if request.flags.get() & FuncBackingStoreCfgV2Request::FLAGS_BS_CFG_ALL_DONE != 0 {
            store.complete(self.host)?;
        }
        done()
    }
}
