//! The driver for Broadcom's P5 and P7 RoCE cards.
//!
//! [`Device`] is the control half: it owns the PCI function, talks to firmware, and blocks while
//! it does. [`queues`] is the data half, which only touches rings and doorbells.
//!
//! Internal to bnxt-pmd: this interface may change in any release.

mod backing_store;
mod clock;
mod config;
mod datagram;
mod device;
mod error;
mod ethernet;
mod event;
mod firmware;
mod journal;
mod objects;
mod port;
pub mod queues;
mod ring;

pub use bnxt_hsi::regs::Chip;
pub use bnxt_vfio::EventFd;
pub use clock::{Clock, SystemClock};
pub use config::Config;
pub use datagram::{Datagram, DatagramPort, PortFailure};
pub use device::{
    Arm, Arming, CompletionChannel, Device, DoorbellPage, Info, Limits, Probe, path_mtu,
};
pub use error::{Error, Failure};
pub use event::{CqFault, Event, Link, QpFault};
pub use journal::Journal;
pub use objects::*;

/// The logarithm of the size of the pages that firmware is told about, but for a region's.
const PAGE_SHIFT: u32 = bnxt_dma::PAGE_SIZE.ilog2();
