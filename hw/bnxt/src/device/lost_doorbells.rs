//! Making good the doorbells that the card dropped because its FIFO was full.
//!
//! A doorbell carries a ring's position, not an increment, so ringing the latest one again is
//! harmless. Only a queue's owner can do that without racing its own next doorbell.

use std::sync::Arc;

use bnxt_hsi::hwrm::{FuncDbrRecoveryCompletedRequest, FuncQcapsResponse};

use super::Device;
use crate::Event;

/// Held by an owner of queues, from [`Event::DoorbellsLost`] until it has rung them again. Firmware
/// hears that all is well once every one has been dropped.
#[derive(Clone, Debug, Default)]
pub struct DoorbellReplay(Arc<()>);

pub(super) struct LostDoorbells {
    /// Whether firmware wants to hear of the end of each replay.
    is_tracked: bool,
    /// Firmware's name for the latest loss, until that has been made good.
    epoch: Option<u32>,
    replay: DoorbellReplay,
    pub(super) count: u64,
}

impl LostDoorbells {
    pub(super) fn new(caps: &FuncQcapsResponse) -> Self {
        const TRACKED: u32 = FuncQcapsResponse::FLAGS_EXT2_SW_DBR_DROP_RECOVERY_SUPPORTED;
        Self {
            is_tracked: caps.flags_ext2.get() & TRACKED != 0,
            epoch: None,
            replay: DoorbellReplay::default(),
            count: 0,
        }
    }
}

impl Device {
    /// For an owner that cannot ring its queues again before the next [`poll_event`](Self::poll_event).
    pub fn doorbell_replay(&self) -> DoorbellReplay {
        self.lost_doorbells.replay.clone()
    }

    /// Rings the device's own rings again, and tells the owners of the others.
    pub(super) fn on_lost_doorbells(&mut self, epoch: u32) {
        if self.lost_doorbells.epoch.replace(epoch).is_none() {
            let note = "the card's doorbell FIFO overflowed; ringing every queue again";
            self.firmware.note(note.into());
        }
        self.lost_doorbells.count += 1;
        self.firmware.ring_creq_again();
        self.notifier.ring_again();
        self.ethernet.ring_again();
        if !self.events.contains(&Event::DoorbellsLost) {
            self.events.push_back(Event::DoorbellsLost);
        }
    }

    /// Call it only while no event waits, so that every owner has heard of the loss.
    pub(super) fn conclude_replay(&mut self) {
        let lost = &mut self.lost_doorbells;
        let is_over = Arc::strong_count(&lost.replay.0) == 1;
        if let Some(epoch) = lost.epoch.take_if(|_| is_over)
            && lost.is_tracked
        {
            self.firmware.begin("ringing lost doorbells again");
            let request = FuncDbrRecoveryCompletedRequest {
                epoch: epoch.into(),
                ..Default::default()
            };
            if let Err(error) = self.firmware.call(request) {
                self.firmware.note(error.to_string());
            }
        }
    }
}
