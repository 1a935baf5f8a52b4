//! The hosts whose probes are being turned away, for the operator.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::Link;
use crate::{Gid, Refusal};

/// Bounds the log lines and the status that a flood from strangers can cause.
const MAX_REFUSED: usize = 16;
/// A host that is refused keeps probing, so one that has been quiet for this long is gone.
const REMEMBERED_FOR: Duration = Duration::from_secs(30);

/// Why each host was last refused, and until when that is remembered.
pub(super) type Refused = BTreeMap<Gid, (Refusal, Instant)>;

impl Link {
    /// The hosts whose probes have been refused lately, with the reasons.
    pub fn refused(&self, now: Instant) -> impl Iterator<Item = (Gid, Refusal)> {
        let recent = self
            .refused
            .iter()
            .filter(move |(_, (_, until))| now < *until);
        recent.map(|(&host, &(refusal, _))| (host, refusal))
    }

    pub(super) fn note_refusal(&mut self, host: Gid, refusal: Refusal, now: Instant) {
        let has_room = self.refused.len() < MAX_REFUSED || self.refused.contains_key(&host);
        // Hosts that share one list of peers are no fault, nor is this host's own exit.
        if has_room && refusal != Refusal::Closing && host != self.config.gid {
            self.refused.insert(host, (refusal, now + REMEMBERED_FOR));
        }
    }
}
