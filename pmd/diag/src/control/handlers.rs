//! The requests that change an instance, which its owner carries out.

use std::net::IpAddr;
use std::sync::OnceLock;

use serde::{Deserialize, Serialize};

/// A change to the listed peers, which is made whole or not at all.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct PeerChange {
    /// Underlay addresses to list.
    pub add: Vec<IpAddr>,
    /// Underlay addresses that are listed, and should not be.
    pub remove: Vec<IpAddr>,
}

/// It runs on the socket's thread, so it must not take long. An error says why nothing changed.
type Handler<In, Out> = OnceLock<Box<dyn Fn(In) -> Result<Out, String> + Send + Sync>>;

/// A request whose handler is not set is refused.
#[derive(Default)]
pub struct Handlers {
    /// Gives the peers that are listed afterwards.
    pub peers: Handler<PeerChange, Vec<IpAddr>>,
    /// Reads the configuration again, and gives the keys that have changed.
    pub reload: Handler<(), Vec<String>>,
}
