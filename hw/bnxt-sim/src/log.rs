//! The record of firmware commands.

use std::collections::VecDeque;

use bnxt_hsi::layout::Value;
use serde::ser::{Serialize, SerializeStruct, Serializer};

/// The log forgets its oldest command beyond this many.
const MAX_KEPT: usize = 4096;

/// The firmware that a command went to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Channel {
    /// The main firmware.
    Hwrm,
    /// The RoCE firmware.
    Rcfw,
}

/// One command, decoded. It serialises with `fields` as a map, and arrays as hexadecimal text.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LoggedCommand {
    /// Where it went.
    pub channel: Channel,
    /// Its name in Broadcom's headers, or its code in hexadecimal if it has no layout.
    pub name: String,
    /// The answer; 0 is success.
    pub status: u16,
    /// Every field of the request, in layout order.
    pub fields: Vec<(String, Value)>,
}

impl LoggedCommand {
    /// The value of an integer field.
    pub fn number(&self, field: &str) -> Option<u64> {
        self.fields.iter().find_map(|(name, value)| match value {
            Value::Number(number) if name == field => Some(*number),
            _ => None,
        })
    }
}

impl Serialize for LoggedCommand {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut object = serializer.serialize_struct("LoggedCommand", 4)?;
        object.serialize_field("channel", &self.channel)?;
        object.serialize_field("name", &self.name)?;
        object.serialize_field("status", &self.status)?;
        object.serialize_field("fields", &Fields(&self.fields))?;
        object.end()
    }
}

struct Fields<'a>(&'a [(String, Value)]);

impl Serialize for Fields<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        #[derive(serde::Serialize)]
        #[serde(untagged)]
        enum Plain {
            Number(u64),
            Hexadecimal(String),
        }
        serializer.collect_map(self.0.iter().map(|(name, value)| match value {
            Value::Number(number) => (name, Plain::Number(*number)),
            Value::Bytes(bytes) => {
                let digits = bytes.iter().map(|byte| format!("{byte:02x}"));
                (name, Plain::Hexadecimal(digits.collect()))
            }
        }))
    }
}

#[derive(Default)]
pub(crate) struct CommandLog {
    pub kept: VecDeque<LoggedCommand>,
    pub total: u64,
    pub is_stopped: bool,
}

impl CommandLog {
    pub fn push(&mut self, command: LoggedCommand) {
        self.total += 1;
        if self.is_stopped {
            return;
        }
        if self.kept.len() == MAX_KEPT {
            self.kept.pop_front();
        }
        self.kept.push_back(command);
    }
}
