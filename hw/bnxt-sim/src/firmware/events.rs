//! Asynchronous events.

use bnxt_hsi::hwrm::AsyncEvent;
use bnxt_hsi::l2::kind;
use zerocopy::transmute;

use crate::host::Host;

/// What a reset notice tells the driver to wait, at least and at most, in tenths of a second.
pub(super) const RESET_WAIT: (u8, u16) = (5, 100);
/// Events gather only while the card cannot do DMA.
const MAX_WAITING: usize = 16;

#[derive(Default)]
pub(crate) struct Events {
    /// The notification queue that gets them.
    pub(super) queue: Option<u16>,
    /// A bit for each id that the driver has registered for.
    pub(super) wanted: [u32; 8],
    /// Counts the reports of lost doorbells.
    pub(super) doorbell_epoch: u32,
    waiting: Vec<AsyncEvent>,
}

impl Events {
    #[inline]
    pub fn has_work(&self) -> bool {
        !self.waiting.is_empty()
    }

    pub fn raise(&mut self, id: u16, data: u32) {
        let word = self.wanted.get((u32::from(id) / u32::BITS) as usize);
        let is_wanted = word.is_some_and(|word| word >> (u32::from(id) % u32::BITS) & 1 == 1);
        if !is_wanted || self.queue.is_none() || self.waiting.len() == MAX_WAITING {
            return;
        }
        let (least, most) = if id == AsyncEvent::RESET_NOTIFY {
            RESET_WAIT
        } else {
            (0, 0)
        };
        self.waiting.push(AsyncEvent {
            kind: kind::ASYNC_EVENT.into(),
            event_id: id.into(),
            event_data1: data.into(),
            timestamp_lo: least,
            timestamp_hi: most.into(),
            ..AsyncEvent::default()
        });
    }

    /// One report covers all the doorbells that were lost before it is posted.
    pub fn report_doorbell_drop(&mut self) {
        if self
            .waiting
            .iter()
            .all(|event| event.event_id != AsyncEvent::ERROR_REPORT)
        {
            self.doorbell_epoch += 1;
            let epoch = self.doorbell_epoch << AsyncEvent::DOORBELL_DROP_EPOCH_SHIFT;
            self.raise(
                AsyncEvent::ERROR_REPORT,
                AsyncEvent::ERROR_TYPE_DOORBELL_DROP | epoch,
            );
        }
    }

    /// Posts the events that wait, and says whether there were any.
    pub fn post(&mut self, host: &mut Host) -> bool {
        let had_work = self.has_work();
        for event in self.waiting.drain(..) {
            if let Some(queue) = self.queue {
                host.notify(queue, transmute!(event));
            }
        }
        had_work
    }
}
