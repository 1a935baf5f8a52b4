//! How times and bytes are written in JSON.

/// A time as RFC 3339 text in UTC, to the microsecond.
pub(crate) mod time {
    use std::time::{SystemTime, UNIX_EPOCH};

    use serde::{Deserialize, Deserializer, Serializer, de::Error};

    pub(crate) fn serialize<S: Serializer>(time: &SystemTime, out: S) -> Result<S::Ok, S::Error> {
        // The formatter panics on a clock set before 1970.
        out.collect_str(&humantime::format_rfc3339_micros(UNIX_EPOCH.max(*time)))
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<SystemTime, D::Error> {
        humantime::parse_rfc3339(&String::deserialize(input)?).map_err(D::Error::custom)
    }
}

/// `value` as JSON and a newline.
pub(crate) fn json_line(value: &impl serde::Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(value).expect("all our maps have text keys");
    line.push(b'\n');
    line
}
