//! Queue pairs, completion queues and shared receive queues, as verbs knows them.
//!
//! A [`Qp`] has a [`SendQueue`], and either a [`RecvQueue`] or the use of an [`Srq`]. Each remembers
//! its work requests: an id, and perhaps a buffer of the owner's type `B`, which it keeps until the
//! card is done with it. [`Cq::poll`] checks each CQE against those, finds its QP through the
//! owner's [`Queues`], and tells a [`Handler`].
//!
//! Making, changing and destroying a queue takes the [`Device`](crate::Device), and blocks. Posting
//! and polling take only the queue, and never allocate or wait.
//!
//! A QP fails in three steps, so that no request completes while the card can reach its memory:
//!
//! 1. A poll meets a failed or senseless CQE. The QP becomes [`QpState::Failing`], and the handler
//!    hears [`qp_failed`](Handler::qp_failed). An event or the owner's wish may take this step's place.
//! 2. The owner has firmware stop it, with [`Device::stop_qp`](crate::Device::stop_qp).
//! 3. The owner calls [`Cq::flush_qp`]. Later polls report the request that failed, and flush the rest.

mod cq;
mod fast_path;
mod flush;
mod outcome;
mod pair;
mod receive;
mod report;
mod resize;
mod send;
#[allow(unsafe_code)]
mod slots;
mod slow_path;
mod srq;
mod status;
#[allow(unsafe_code)]
mod table;
#[cfg(test)]
mod tests;

pub use cq::{Counts, Cq, Handler, Queues};
pub use fast_path::{Pause, rarely};
pub use outcome::Outcome;
pub use pair::{Qp, QpConfig, QpTraffic, ReceiveConfig};
pub use receive::RecvQueue;
pub use report::{Cause, Evidence, QpInfo, QpReport};
pub(crate) use send::SendProgress;
pub use send::SendQueue;
pub use slots::{NoBuffer, Vacant};
pub use srq::Srq;
pub use status::{Failed, SendCompletion, WcStatus};
pub use table::{HandleTable, handle_for, slot_of};

#[cfg(doc)]
use crate::QpState;
