//! The second way to exchange context tables: a message for each.

use bnxt_hsi::hwrm::context_kind::{QP, TIM};
use bnxt_hsi::hwrm::{
    FuncBackingStoreCfgV2Request as Request, FuncBackingStoreQcapsV2Request,
    FuncBackingStoreQcapsV2Response as Caps,
};

use super::{Shape, Shapes, Table};
use crate::Error;
use crate::firmware::Firmware;

/// Follows firmware's chain of kinds. Those after the timers' are for offloads and debugging.
pub(super) fn query(firmware: &mut Firmware) -> Result<Shapes, Error> {
    let mut shapes = Shapes::new();
    let mut kind = QP;
    while kind <= TIM {
        let caps = firmware.call(FuncBackingStoreQcapsV2Request {
            kind: kind.into(),
            ..Default::default()
        })?;
        if caps.flags.get() & Caps::FLAGS_TYPE_VALID != 0 {
            shapes.insert(kind, shape(&caps));
        }
        // Always onwards, so that a chain with a loop ends too.
        kind = caps.next_valid_type.get().max(kind + 1);
    }
    Ok(shapes)
}

fn shape(caps: &Caps) -> Shape {
    let initialized = caps.flags.get() & Caps::FLAGS_ENABLE_CTX_KIND_INIT != 0;
    let split_count = caps.subtype_valid_cnt.min(caps.split_entries.len() as u8);
    let mut splits = caps.split_entries.map(u32::from);
    splits[split_count.into()..].fill(0);
    Shape {
        entry_size: caps.entry_size.get(),
        min_entries: caps.min_num_entries.get(),
        max_entries: caps.max_num_entries.get(),
        multiple: caps.entry_multiple.into(),
        instances: caps.instance_bit_map.get(),
        initializer: initialized.then_some((caps.ctx_init_value, caps.ctx_init_offset)),
        splits,
        split_count,
    }
}

pub(super) fn configure(firmware: &mut Firmware, tables: &[Table]) -> Result<(), Error> {
    let mut instances = tables
        .iter()
        .flat_map(|table| {
            table
                .instances
                .iter()
                .map(move |instance| (table, instance))
        })
        .peekable();
    while let Some((table, &(instance, address))) = instances.next() {
        let mut splits = table.shape.splits;
        splits[table.shape.split_count.into()..].fill(0);
        let flags = if instances.peek().is_none() {
            Request::FLAGS_BS_CFG_ALL_DONE
        } else {
            0
        };
        firmware.call(Request {
            kind: table.kind.into(),
            instance: instance.into(),
            flags: flags.into(),
            page_dir: address.iova.into(),
            num_entries: table.entries.into(),
            entry_size: table.shape.entry_size.into(),
            page_size_pbl_level: address.level,
            subtype_valid_cnt: table.shape.split_count,
            split_entries: splits.map(Into::into),
            ..Default::default()
        })?;
    }
    Ok(())
}
