//! HWRM, the command channel of the card's main firmware.
//!
//! Fields keep the names that Broadcom's headers give them. A constant is named after its field.

#![allow(missing_docs, reason = "codes and flags are explained by their names")]

mod backing_store;
mod command;
mod dcb;
mod event;
mod firmware;
mod function;
mod message;
mod port;
mod ring;
mod stats;
mod vnic;

pub use backing_store::*;
pub use command::*;
pub use dcb::*;
pub use event::*;
pub use firmware::*;
pub use function::*;
pub use message::*;
pub use port::*;
pub use ring::*;
pub use stats::*;
pub use vnic::*;
