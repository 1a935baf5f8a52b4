//! The order in which a queue pair reports, and the error with which it ends.

use bnxt_rig::Net;
use pmd::Core;
use pmd::verbs::{Completion, Operation, QpOptions, QueuePair, Sends, Status};

use super::{Ending, Place};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Connecting,
    Ready,
    /// It could not connect.
    Failed,
    /// It has refused a batch of sends.
    Unusable,
    Closed(Option<Status>),
    /// Its host was stopped first.
    Gone,
}

#[derive(Debug)]
pub struct Life {
    pub place: Place,
    pub qp: QueuePair,
    pub qpn: u32,
    context: u64,
    /// Whether it has a keepalive, which faults can make fail.
    pub may_lose_peer: bool,
    pub stage: Stage,
    /// The first status of a work request that is neither success nor a flush.
    pub first_error: Option<Status>,
    /// Whether a request has failed, of the send queue and of the receive queue.
    has_failed: [bool; 2],
    /// Whether a send had failed when it was told to finish, if it was.
    had_failed_at_finish: Option<bool>,
}

impl Life {
    /// None if the device has failed, or has no room while other QPs close.
    pub fn create(net: &mut Net, place: Place, options: QpOptions, stage: Stage) -> Option<Self> {
        let context = net.clock.elapsed().as_nanos() as u64 + place.host as u64;
        let core = place.core(net);
        let qp = core.create_qp(options.context(context)).ok()?;
        Some(Self {
            place,
            qp,
            qpn: core.endpoint(qp).map_or(0, |endpoint| endpoint.qpn),
            context,
            may_lose_peer: false,
            stage,
            first_error: None,
            has_failed: [false; 2],
            had_failed_at_finish: None,
        })
    }

    pub fn finish(&mut self, net: &mut Net) {
        (self.stage, self.had_failed_at_finish) = (Stage::Unusable, Some(self.has_failed[0]));
        // On a lost device this fails, and the QP closes by itself.
        let _ = self.place.core(net).finish_qp(self.qp);
    }

    pub fn is_over(&self) -> bool {
        matches!(self.stage, Stage::Closed(_) | Stage::Gone)
    }

    pub fn is(&self, place: Place, qp: QueuePair) -> bool {
        (self.place, self.qp) == (place, qp) && !self.is_over()
    }

    pub fn close(&self, net: &mut Net) {
        if !self.is_over() {
            // On a lost device this fails, and the QP closes by itself.
            let _ = self.place.core(net).close_qp(self.qp);
        }
    }

    /// A QP takes sends from `Connected` on, and after a refusal never again.
    pub fn sends<'core>(&mut self, core: &'core mut Core) -> Option<Sends<'core>> {
        let sends = core.sends(self.qp).ok();
        match (self.stage, &sends) {
            (Stage::Ready, None) => self.stage = Stage::Unusable,
            (Stage::Unusable, Some(_)) => panic!("sends were refused too early: {self:?}"),
            _ => {}
        }
        sends.filter(|sends| self.stage == Stage::Ready && sends.room() > 0)
    }

    /// `is_trusted` says that no fault has been planned for the host's card.
    pub fn observe(&mut self, completion: &Completion, is_trusted: bool) {
        if let Completion::Done { context, .. }
        | Completion::Received { context, .. }
        | Completion::Failed { context, .. }
        | Completion::Connected { context, .. }
        | Completion::ConnectFailed { context, .. }
        | Completion::Closed { context, .. } = *completion
        {
            assert_eq!(context, self.context, "{completion:?}");
        }
        let mut in_order = true;
        match *completion {
            Completion::Connected { .. } => {
                in_order = self.stage == Stage::Connecting;
                self.stage = Stage::Ready;
            }
            Completion::ConnectFailed { .. } => {
                in_order = self.stage == Stage::Connecting;
                self.stage = Stage::Failed;
            }
            Completion::Done { .. } => in_order = !self.has_failed[0],
            Completion::Received { .. } => in_order = !self.has_failed[1],
            Completion::Failed {
                operation, status, ..
            } => {
                self.has_failed[usize::from(operation == Operation::Receive)] = true;
                self.first_error = self
                    .first_error
                    .or(Some(status).filter(|&status| status != Status::FLUSHED));
            }
            Completion::Closed { error, .. } => {
                self.check_error(error, is_trusted);
                self.stage = Stage::Closed(error);
            }
            _ => panic!("unknown completion {completion:?}"),
        }
        assert!(in_order, "out of order: {completion:?} on {self:?}");
    }

    fn check_error(&self, error: Option<Status>, is_trusted: bool) {
        let is_cut_short = self.had_failed_at_finish == Some(false) && self.has_failed[0];
        let is_right = match (self.first_error, is_trusted) {
            (first, _) if error == Some(Status::FLUSHED) => first.is_none() && is_cut_short,
            _ if is_cut_short && error.is_none() => false,
            _ if self.may_lose_peer && error == Some(Status::RETRIES_EXCEEDED) => true,
            (Some(first), true) => error == Some(first),
            // Only the peer's bad key fails a sound card's QP without failing a request.
            (None, true) => matches!(error, None | Some(Status::LOCAL_ACCESS)),
            (Some(_), false) => error.is_some(),
            (None, false) => true,
        };
        assert!(is_right, "closed with {error:?}: {self:?}");
    }

    pub fn forget(&mut self, host: usize, ending: Ending) {
        if self.place.host == host && !self.is_over() {
            assert!(
                ending != Ending::Lost,
                "a lost device never closed {self:?}"
            );
            self.stage = Stage::Gone;
        }
    }
}
