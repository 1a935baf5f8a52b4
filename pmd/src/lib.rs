//! A kernel-bypass poll-mode driver for Broadcom RoCE cards.

#![forbid(unsafe_code)]

mod affinity;
mod batch;
mod builder;
pub mod cache;
mod cidr;
mod clock;
mod control;
mod core;
mod device_name;
mod error;
mod event;
mod hook;
#[doc(hidden)]
pub mod internal;
mod ipoib;
mod lane;
mod nic;
mod observers;
mod packet;
mod pools;
#[cfg(feature = "smoltcp")]
pub mod smoltcp;
pub mod verbs;

pub use batch::Batch;
pub use builder::NicBuilder;
pub use cidr::Cidr;
pub use error::{Error, ErrorKind, Result};
pub use event::Event;
pub use ipoib::{Ipoib, Mode, UdpDatagram};
pub use nic::{Nic, Stopper};
pub use packet::Packet;

pub use crate::core::{Core, Port};
