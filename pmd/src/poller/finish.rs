//! Closing a QP once its sends have completed.

use bnxt_driver::QpState;

use super::mailbox::Report;
use super::{Poller, QueueHandle};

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
            // The last batch may have been forgotten, and so never rung.
            qp.sq.signal(qp.sq.newest());
            qp.sq.ring(&mut self.common.doorbell);
            qp.close_send_queue();
            self.finishing.push(handle);
            self.common.mailbox.leave_fast_path();
        }
        !qp.state().has_failed()
    }

    /// The fast path does not look for a QP's last send, so polls take the slow one meanwhile.
    pub(super) fn report_finished(&mut self) {
        self.finishing.retain(|&handle| {
            let qp = self.queues.qps.get(handle.0);
            match qp.filter(|qp| !qp.state().has_failed()) {
                Some(qp) if qp.sq.outstanding() > 0 => return true,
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
