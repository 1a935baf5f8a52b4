//! Closing a QP once its sends have completed.

use bnxt_diag::CompletionStatus;
use bnxt_driver::QpState;
use bnxt_fabric::record;

use super::mailbox::Report;
use super::sender::signal_forgotten_batch;
use super::{Poller, Qp, QueueHandle};

impl Poller {
    /// Refuses further sends, and has the QP closed once those that are posted have completed.
    /// Returns false if it has none outstanding, or has failed. It may allocate.
    pub(crate) fn finish(&mut self, handle: QueueHandle) -> bool {
        self.catch_up();
        let Some(qp) = self
            .queues
            .qps
            .get(handle.0)
            .filter(|qp| qp.sq.outstanding() > 0)
        else {
            return false;
        };
        if qp.state() == QpState::Rts {
            signal_forgotten_batch(qp);
            qp.sq.ring(&mut self.common.doorbell);
            qp.close_send_queue();
        }
        if !self.finishing.contains(&handle) {
            self.finishing.push(handle);
            self.common.mailbox.leave_fast_path();
        }
        !qp.state().has_failed()
    }

    /// What a QP's end is reported with. A flush is an error only where it cut a finish short.
    pub(super) fn closing_status(&self, handle: QueueHandle, qp: &Qp) -> CompletionStatus {
        let is_cut_short = qp.evidence().has_lost_send && self.finishing.contains(&handle);
        match record::status(qp.evidence().status) {
            CompletionStatus::Success if is_cut_short => CompletionStatus::WrFlushErr,
            status => status,
        }
    }

    /// The fast path does not look for a QP's last send, so polls take the slow one meanwhile.
    pub(super) fn report_finished(&mut self) {
        self.finishing.retain(|&handle| {
            match self.queues.qps.get(handle.0) {
                Some(qp) if qp.state().has_failed() || qp.sq.outstanding() > 0 => return true,
                Some(_) => self.common.mailbox.report(Report::Finished(handle)),
                None => {}
            }
            false
        });
        if !self.finishing.is_empty() {
            self.common.mailbox.leave_fast_path();
        }
    }
}
