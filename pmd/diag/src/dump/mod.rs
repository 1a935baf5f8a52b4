//! Records that outlive their QP: in a ring in memory, and optionally in a file.

mod record;
mod ring;

pub use record::{
    DumpLevel, Field, FieldValue, MAX_QUEUE_BYTES, MrRecord, QpRecord, QueueRecord, Record,
};
pub(crate) use ring::Ring;
pub use ring::{Dump, RING_RECORDS};
