//! What the two ends say to each other, as JSON in UDP datagrams on the IPoIB link.
//!
//! The client asks and the server answers. A request is repeated until it is answered, and a
//! repeated request gets the same answer, so the ends meet on a lossy wire too.

use serde::{Deserialize, Serialize};

use super::outcome::{Outcome, Tally};
use super::plan::{Round, Stage};
use super::verbs::Introduction;

/// Changes whenever ends of two releases could misunderstand each other.
pub(super) const VERSION: u32 = 1;

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Envelope<T> {
    pub version: u32,
    /// Chosen by the client. A server stays with the first that it hears.
    pub token: u64,
    /// Counts the requests from 1; an answer has its request's.
    pub serial: u16,
    pub body: T,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Request {
    Hello {
        stage: Stage,
        simulated: bool,
    },
    Prepare(Round, Option<Introduction>),
    Start,
    Finish,
    Report(Outcome),
    Bye,
    /// The client has failed, for this reason.
    Abort(String),
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Answer {
    Welcome {
        mtu: usize,
        simulated: bool,
    },
    Prepared(Option<Introduction>),
    Done,
    Finished(Tally),
    /// The server has failed, for this reason. It may say so unasked.
    Abort(String),
}

/// The failure of the other end, as it has reported it.
#[derive(Debug, thiserror::Error)]
#[error("the {end} gave up: {reason}")]
pub(super) struct Aborted {
    pub end: &'static str,
    pub reason: String,
}
