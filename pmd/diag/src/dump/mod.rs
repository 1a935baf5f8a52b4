//! Records that outlive their QP: in a ring in memory, and optionally in a file.

mod file;
mod record;
mod ring;
mod writer;

pub use file::{FILE_NAME, FORMAT_VERSION, MAX_FILE_BYTES, Stored, read_file};
pub(crate) use record::AnyRecord;
pub use record::{
    DumpLevel, Field, FieldValue, MAX_QUEUE_BYTES, MrRecord, QpRecord, QueueRecord, Record,
};
pub(crate) use ring::Ring;
pub use ring::{Dump, RING_RECORDS};
pub use writer::FileWriter;

#[cfg(test)]
mod tests;
