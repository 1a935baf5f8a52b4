//! ARP, neighbour discovery, next hop and echo on Ethernet, without I/O.
//!
//! An [`Underlay`] is the little that a kernel would do for one address on the card's port. Give it
//! frames with [`Underlay::receive`], call [`Underlay::tick`] regularly and send what
//! [`Underlay::poll_transmit`] returns. Frames carry their VLAN tag both ways, and no checksum.
//!
//! Internal to bnxt-pmd: this interface may change in any release.

#![forbid(unsafe_code)]

mod config;
pub mod disputes;
mod frame;
pub mod limits;
mod neighbours;
mod underlay;

pub use config::{Config, ConfigError, Mac, SOFTWARE_SUBNET};
pub use neighbours::{Event, Neighbour, NeighbourState, ResolveError};
pub use underlay::{Counters, Underlay};
