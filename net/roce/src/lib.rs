//! RoCEv2 headers, ICRC and transport, as silicon does them.
//!
//! [`Packet`] parses a frame and [`Envelope`] builds one. [`rc`] and [`ud`] hold the transports;
//! they do no I/O and read no clock.
//!
//! Internal to bnxt-pmd: this interface may change in any release.

mod envelope;
mod header;
mod icrc;
mod opcode;
mod packet;
mod psn;
pub mod rc;
pub mod ud;

pub use envelope::{Envelope, Flow, Network};
pub use header::{DEFAULT_PKEY, Header, Remote};
pub use opcode::Opcode;
pub use packet::{IpHeader, Malformed, Packet};
pub use psn::Psn;

/// The UDP destination port of RoCEv2.
pub const UDP_PORT: u16 = 4791;

/// An Ethernet address.
pub type Mac = [u8; 6];
