//! Records that outlive their QP: in a ring in memory, and optionally in a file.

mod file;
mod record;
mod ring;

pub use file::{FILE_NAME, FORMAT_VERSION, FileWriter, MAX_FILE_BYTES, Stored, read_file};
pub(crate) use record::AnyRecord;
pub use record::{
    DumpLevel, Field, FieldValue, MAX_QUEUE_BYTES, MrRecord, QpRecord, QueueRecord, Record,
};
pub(crate) use ring::Ring;
pub use ring::{Dump, RING_RECORDS};

#[cfg(test)]
mod tests;
