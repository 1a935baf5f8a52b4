//! What a dump holds. These types are a stored format: fields may be added, never changed.

use std::net::IpAddr;
use std::time::{SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::CompletionStatus;

/// The most bytes of one queue's entries that a record keeps.
pub const MAX_QUEUE_BYTES: usize = 1024;

/// Which objects leave a record when they are destroyed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DumpLevel {
    /// None.
    None,
    /// QPs that had an error.
    #[default]
    Err,
    /// Every QP and memory region.
    All,
}

impl DumpLevel {
    /// The name that scripts see.
    pub const fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Err => "err",
            Self::All => "all",
        }
    }

    /// Whether a QP that did, or did not, have an error is recorded.
    pub fn keeps_qp(self, had_error: bool) -> bool {
        self == Self::All || (self == Self::Err && had_error)
    }
}

/// The value of a [`Field`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum FieldValue {
    /// An integer.
    Number(u64),
    /// A name, or bytes in hexadecimal.
    Text(String),
}

/// One field of a decoded WQE or CQE.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Field {
    /// Its name in the card's interface.
    pub name: String,
    /// What it held.
    pub value: FieldValue,
}

impl Field {
    /// A field that holds an integer.
    pub fn number(name: impl Into<String>, value: u64) -> Self {
        Self {
            name: name.into(),
            value: FieldValue::Number(value),
        }
    }

    /// A field that is best shown as a word, such as an opcode.
    pub fn text(name: impl Into<String>, value: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            value: FieldValue::Text(value.into()),
        }
    }

    /// A field that holds an array.
    pub fn bytes(name: impl Into<String>, value: &[u8]) -> Self {
        Self::text(name, hex::encode(value))
    }
}

/// One of a QP's queues, as it stood when the QP was stopped.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct QueueRecord {
    /// `sq`, `rq`, `srq` or `cq`.
    pub name: String,
    /// The level of its page list: 0, 1 or 2.
    pub level: u8,
    /// Bytes in each entry.
    pub stride: u32,
    /// Entries in the ring.
    pub depth: u32,
    /// The producer's index.
    pub producer: u32,
    /// The consumer's index.
    pub consumer: u32,
    /// The index of the first entry in `entries`.
    pub first: u32,
    /// A copy of consecutive entries, cut to [`MAX_QUEUE_BYTES`].
    #[serde(with = "hex")]
    pub entries: Vec<u8>,
}

/// A QP that is gone.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct QpRecord {
    /// When it was recorded. The hub sets this.
    #[serde(with = "crate::encoding::time")]
    pub time: SystemTime,
    /// Its number.
    pub qpn: u32,
    /// The number of the peer's QP, or 0 if it was not connected.
    pub dest_qpn: u32,
    /// The peer's underlay address.
    pub peer: Option<IpAddr>,
    /// The handle that its completions carried.
    pub handle: u64,
    /// The path MTU in bytes.
    pub mtu: u32,
    /// `rc`, `ud` or `gsi`.
    #[serde(rename = "type")]
    pub qp_type: String,
    /// `static` or `variable`.
    pub wqe_mode: String,
    /// Its state, as verbs names it in lower case: `rts`, `err` and so on.
    pub state: String,
    /// The id of the CQ for its sends.
    pub send_cq: u32,
    /// The id of the CQ for its receives.
    pub recv_cq: u32,
    /// Its first error, or `Success` if it had none.
    pub status: CompletionStatus,
    /// The card's own code for that error.
    pub vendor_status: u8,
    /// What firmware or the driver added, in words, such as the reason in an error event.
    pub detail: Option<String>,
    /// Work requests that were flushed.
    pub flushed: u64,
    /// The WQE that failed, decoded; empty if there was none.
    pub wqe: Vec<Field>,
    /// The CQE that reported it, decoded; empty if there was none.
    pub cqe: Vec<Field>,
    /// Its queues.
    pub queues: Vec<QueueRecord>,
    /// The core that polled it; none for the control thread's.
    pub core: Option<usize>,
    /// That core's latest L3 occupancy, if it is measured. The hub sets this.
    pub cache: Option<crate::CacheOccupancy>,
}

impl Default for QpRecord {
    fn default() -> Self {
        Self {
            time: UNIX_EPOCH,
            qpn: 0,
            dest_qpn: 0,
            peer: None,
            handle: 0,
            mtu: 0,
            qp_type: String::new(),
            wqe_mode: String::new(),
            state: String::new(),
            send_cq: 0,
            recv_cq: 0,
            status: CompletionStatus::Success,
            vendor_status: 0,
            detail: None,
            flushed: 0,
            wqe: Vec::new(),
            cqe: Vec::new(),
            queues: Vec::new(),
            core: None,
            cache: None,
        }
    }
}

impl QpRecord {
    /// Whether the QP had an error. Flushes alone are not one.
    pub fn had_error(&self) -> bool {
        self.status.class() == crate::Class::Error
    }
}

/// A memory region that is gone.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MrRecord {
    /// When it was recorded.
    #[serde(with = "crate::encoding::time")]
    pub time: SystemTime,
    /// What kind of region it was.
    #[serde(rename = "type")]
    pub mr_type: String,
    /// Its local key.
    pub lkey: u32,
    /// Its remote key.
    pub rkey: u32,
    /// Its length in bytes.
    pub size: u64,
}

/// Either kind of record.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[expect(clippy::large_enum_variant, reason = "nearly every record is a QP")]
pub enum Record {
    /// A QP.
    Qp(QpRecord),
    /// A memory region.
    Mr(MrRecord),
}

/// The keys of [`Record`]'s variants.
const KINDS: [&str; 2] = ["qp", "mr"];

/// A record as it is read, perhaps from a newer program: `None` if its kind is unknown.
#[derive(Debug, Deserialize)]
#[serde(try_from = "Value")]
pub(crate) struct AnyRecord(pub(super) Option<Record>);

impl TryFrom<Value> for AnyRecord {
    type Error = serde_json::Error;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        // A known kind that does not parse is damaged, not new.
        let is_new =
            |(kind, body): (&String, &Value)| !KINDS.contains(&&**kind) && body.is_object();
        let is_new_kind = value
            .as_object()
            .is_some_and(|object| object.len() == 1 && object.iter().all(is_new));
        match Record::deserialize(value) {
            Err(_) if is_new_kind => Ok(Self(None)),
            record => record.map(|record| Self(Some(record))),
        }
    }
}
