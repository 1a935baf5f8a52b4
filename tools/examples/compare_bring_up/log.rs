//! Logged commands, reduced to what can be compared.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Deserialize;
use serde_json::Value;

/// Commands that stand for several, and the field and bits that tell which.
const VARIANTS: [(&str, &str, u64); 12] = [
    ("CREATE_QP", "kind", u64::MAX),
    ("FUNC_BACKING_STORE_CFG_V2", "kind", u64::MAX),
    ("FUNC_BACKING_STORE_QCAPS_V2", "kind", u64::MAX),
    ("FUNC_CFG", "enables", u64::MAX),
    ("FUNC_DRV_IF_CHANGE", "flags", u64::MAX),
    ("FUNC_VF_CFG", "enables", u64::MAX),
    ("MODIFY_QP", "network_state", 0xf),
    ("MODIFY_ROCE_CC", "enable_cc", u64::MAX),
    ("PORT_PHY_CFG", "flags", u64::MAX),
    ("RING_ALLOC", "ring_type", u64::MAX),
    ("RING_FREE", "ring_type", u64::MAX),
    ("STAT_CTX_ALLOC", "stat_ctx_flags", u64::MAX),
];

/// Fields that only count commands or packets.
const COUNTS: [&str; 4] = ["header.seq_id", "header.cookie", "sq_psn", "rq_psn"];
/// Endings of the fields that hold an address, or a name that firmware or the driver made up. Only
/// whether they are set is compared; the card itself checks what they name.
const NAMES: [&str; 12] = [
    "_addr",
    "_dir",
    "pbl",
    "va",
    "handle",
    "_id",
    "_idx",
    "_cr",
    "_index",
    "key",
    "dpi",
    "page_dirs",
];
/// Fields that end so, but are settings.
const SETTINGS: [&str; 9] = [
    "l2_addr",
    "queue_id",
    "port_id",
    "structure_id",
    "function_id",
    "header.target_id",
    "pkey",
    "qkey",
    "ring_table_pair_index",
];

/// One command, as `pmd-sim` logs it.
#[derive(Clone, Debug, Deserialize)]
pub struct Command {
    name: String,
    fields: BTreeMap<String, Value>,
}

pub fn parse(text: &str) -> Result<Vec<Command>> {
    Ok(serde_json::Deserializer::from_str(text)
        .into_iter()
        .collect::<Result<_, _>>()?)
}

impl Command {
    /// Its name, and which variant it is.
    pub fn title(&self) -> String {
        let variant = VARIANTS.iter().find(|(name, ..)| *name == self.name);
        match variant.and_then(|(_, field, bits)| Some(self.fields.get(*field)?.as_u64()? & bits)) {
            Some(variant) => format!("{}/{}", self.name, number(variant)),
            None => self.name.clone(),
        }
    }

    /// Its fields, with their values as the table spells them.
    pub fn values(&self) -> impl Iterator<Item = (&str, String)> {
        self.fields
            .iter()
            .filter(|(field, _)| !COUNTS.contains(&field.as_str()))
            .map(|(field, value)| {
                let text = match value {
                    Value::String(digits) if digits.bytes().all(|digit| digit == b'0') => {
                        "0".to_owned()
                    }
                    Value::String(digits) => digits.clone(),
                    other => number(other.as_u64().unwrap_or(u64::MAX)),
                };
                let is_name = NAMES.iter().any(|ending| field.ends_with(ending))
                    && !SETTINGS.contains(&field.as_str());
                (
                    field.as_str(),
                    if is_name && text != "0" {
                        "set".to_owned()
                    } else {
                        text
                    },
                )
            })
    }
}

fn number(value: u64) -> String {
    if value < 10 {
        value.to_string()
    } else {
        format!("{value:#x}")
    }
}
