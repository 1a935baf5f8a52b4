//! Polling for one completion at a time, for owners that are in no hurry.

use super::{Cq, Failed, Handler, NoBuffer, Queues, SendCompletion};
use crate::Qpn;
use crate::queues::RecvCompletion;

/// How a work request ended. A success comes after the request's id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "named as the calls of a handler")]
pub enum Outcome {
    Sent(u64, SendCompletion),
    Received(u64, RecvCompletion),
    Failed(Failed),
}

impl Handler<NoBuffer> for Option<Outcome> {
    fn sent(&mut self, _: u64, id: u64, completion: SendCompletion, _: Option<NoBuffer>) {
        *self = Some(Outcome::Sent(id, completion));
    }

    fn received(
        &mut self,
        _: u64,
        _: Qpn,
        id: u64,
        completion: &RecvCompletion,
        _: Option<NoBuffer>,
    ) {
        *self = Some(Outcome::Received(id, *completion));
    }

    fn failed(&mut self, _: u64, failed: Failed, _: Option<NoBuffer>) {
        *self = Some(Outcome::Failed(failed));
    }

    fn qp_failed(&mut self, _: u64) {}

    fn is_full(&self) -> bool {
        self.is_some()
    }
}

impl Cq {
    /// The next completion. A QP that has failed shows only in its state.
    pub fn next_outcome(&mut self, queues: &mut impl Queues<NoBuffer>) -> Option<Outcome> {
        let mut outcome = None;
        self.poll(queues, &mut outcome);
        outcome
    }
}
