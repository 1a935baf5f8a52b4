//! Keeping an address handle for as long as a posted datagram may name it.
//!
//! Firmware gives a destroyed handle's number to the next one, so a datagram that was still waiting
//! would go to another host.

use std::sync::Arc;

use super::Device;
use crate::firmware::Held;
use crate::qp::SendProgress;
use crate::{AhId, Error, Qpn};

/// A handle that its owner has destroyed.
pub(super) struct RetiredAh {
    ah: AhId,
    /// The send queues that were busy then, each with the number of its next request.
    waits_for: Vec<(Arc<SendProgress>, u32)>,
}

impl Device {
    pub(crate) fn watch_datagrams(&mut self, qpn: Qpn, progress: Arc<SendProgress>) {
        if let Some(record) = self.qps.get_mut(&qpn) {
            record.datagrams = Some(progress);
        }
    }

    /// Destroys a handle, as soon as the datagrams that have been posted so far have completed.
    pub fn destroy_ah(&mut self, ah: AhId) -> Result<(), Error> {
        self.firmware.begin("destroying an address handle");
        let queues = self
            .qps
            .values()
            .filter_map(|record| record.datagrams.clone());
        let waits_for: Vec<_> = queues
            .map(|queue| (queue.posted(), queue))
            .filter_map(|(posted, queue)| queue.is_before(posted).then_some((queue, posted)))
            .collect();
        if waits_for.is_empty() {
            return self.firmware.release(Held::Ah(ah));
        }
        self.retired_ahs.push(RetiredAh { ah, waits_for });
        Ok(())
    }

    /// Destroys the retired handles that no request can name any more.
    pub(super) fn collect_ahs(&mut self) {
        let is_unused = |retired: &mut RetiredAh| {
            retired
                .waits_for
                .retain(|(queue, posted)| queue.is_before(*posted));
            retired.waits_for.is_empty()
        };
        for RetiredAh { ah, .. } in self.retired_ahs.extract_if(.., is_unused) {
            self.firmware.begin("destroying an address handle");
            if let Err(error) = self.firmware.release(Held::Ah(ah)) {
                self.firmware.note(error.to_string());
            }
        }
    }
}
