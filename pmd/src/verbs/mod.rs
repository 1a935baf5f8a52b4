//! RDMA verbs: messages, one-sided reads and writes, and atomics, on a [`Core`](crate::Core).
//!
//! | To | Call | It blocks |
//! |---|---|---|
//! | Make a queue pair | [`Core::create_qp`](crate::Core::create_qp) | yes |
//! | Connect it by address and port | [`Core::connect`](crate::Core::connect), or [`Core::listen`](crate::Core::listen) and [`Core::accept`](crate::Core::accept) | yes |
//! | Connect it by hand | [`Core::endpoint`](crate::Core::endpoint), [`Core::connect_qp`](crate::Core::connect_qp) | yes |
//! | Address a datagram | [`Core::resolve`](crate::Core::resolve) | yes |
//! | Register memory | [`Core::register`](crate::Core::register) | yes |
//! | Register the application's own | [`Core::register_owned`](crate::Core::register_owned), [`Core::register_shared`](crate::Core::register_shared), [`Core::register_pool`](crate::Core::register_pool) | yes |
//! | Post receives | [`Core::receives`](crate::Core::receives) | no |
//! | Post sends, reads, writes and atomics | [`Core::sends`](crate::Core::sends) | no |
//! | Get completions | [`Core::poll_with`](crate::Core::poll_with) | no |
//!
//! Calls that block wait for the card's firmware, never for a peer. Only
//! [`Core::wait_incoming`](crate::Core::wait_incoming) and
//! [`Core::wait_connected`](crate::Core::wait_connected) do that, for programs with nothing else to do.
//!
//! Data lies in one of three places. A [`Packet`](crate::Packet) moves to the card when it is
//! posted, and comes back in its completion. Inline data is copied into the request. A [`Region`]
//! stays with the application, which copies into and out of it, since the card or a peer may write
//! there at any time.
//!
//! A queue pair that fails closes by itself: the work request that failed and all later ones end in
//! [`Completion::Failed`], their packets go back to the pool, and [`Completion::Closed`] follows.

mod address;
mod agent;
mod completion;
mod listen;
mod options;
mod own_memory;
mod poll;
mod receives;
mod region;
mod request;
mod sends;
mod setup;

pub use address::{Address, Endpoint, Host};
pub(crate) use agent::Agent;
pub use completion::{Completion, Operation, Source, Status};
pub use listen::{Incoming, Listener};
pub use options::{Access, QpOptions};
pub use own_memory::{OwnedPool, OwnedRegion, Unregistered};
pub(crate) use poll::Verbs;
pub use receives::Receives;
pub use region::{Region, Remote, Slice};
pub use request::{Rejected, Request};
pub use sends::Sends;

use crate::poller::QueueHandle;

/// Names a queue pair of one core. Once that has closed, the name means nothing, to any core.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct QueuePair(QueueHandle);

/// Names a shared receive queue of one core.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SharedQueue(QueueHandle);
