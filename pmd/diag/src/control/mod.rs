//! The control socket: its protocol, server and client.

mod client;
mod handlers;
mod paths;
mod protocol;
mod server;
mod session;

pub use client::Client;
pub use handlers::{Handlers, PeerChange};
pub use paths::{check_path, default_path, find_instance, instances};
pub use protocol::{CaptureBatch, MAX_SNAP_LEN, TraceBatch, VERSION};
pub use server::{Listener, Server};
pub use session::Session;

pub use crate::serve::{Answer, CLIENT_TIMEOUT, MAX_CLIENTS, MAX_REQUEST};

#[cfg(test)]
mod tests;
