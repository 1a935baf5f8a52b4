//! How much L3 cache a core or a group holds.

use std::fmt;

use bnxt_perfmon::Reading;
use serde::{Deserialize, Serialize};

/// The figure of one L3 cache.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CacheDomain {
    /// The cache's id.
    pub id: u32,
    /// Bytes, if they could be read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bytes: Option<u64>,
    /// Why they could not, as a fixed name such as `timed_out`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

/// One reading of every L3 cache.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct CacheOccupancy {
    /// Whether every domain gave a figure.
    pub complete: bool,
    /// The sum of those that did, if any did.
    pub total_bytes: Option<u64>,
    /// Each L3 cache.
    pub domains: Vec<CacheDomain>,
    /// Why there is no reading at all.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

impl CacheOccupancy {
    /// No reading, for this reason.
    pub fn unmeasured(reason: impl fmt::Display) -> Self {
        Self {
            error: Some(reason.to_string()),
            ..Self::default()
        }
    }
}

impl From<&Reading> for CacheOccupancy {
    fn from(reading: &Reading) -> Self {
        let domains = reading.domains.iter().map(|&(id, figure)| CacheDomain {
            id,
            bytes: figure.ok(),
            error: figure.err().map(|error| error.name().to_owned()),
        });
        Self {
            complete: reading.is_complete(),
            total_bytes: reading.total(),
            domains: domains.collect(),
            error: None,
        }
    }
}
