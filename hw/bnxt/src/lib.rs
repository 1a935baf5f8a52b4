//! The driver for Broadcom's P5 and P7 RoCE cards.
//!
//! | Type | Is |
//! |---|---|
//! | [`Device`] | An open card. It owns the PCI function and talks to firmware, so its calls block |
//! | [`qp::Qp`], [`qp::Cq`], [`qp::Srq`] | Queues as verbs knows them. Posting and polling need no `Device` |
//! | [`queues`] | The rings, WQEs, CQEs and doorbells under those |
//! | [`DatagramPort`] | A UD QP that copies, for QP1 and other control traffic |
//! | [`Event`] | What the card reports unasked |
//! | [`Probe`] | A trial of a card from reset to loopback |
//!
//! Internal to bnxt-pmd: this interface may change in any release.

mod backing_store;
mod clock;
mod command_log;
mod config;
mod datagram;
mod device;
mod error;
mod ethernet;
mod event;
mod firmware;
mod objects;
mod port;
pub mod qp;
pub mod queues;
mod ring;

pub use bnxt_hsi::regs::Chip;
pub use bnxt_vfio::EventFd;
pub use clock::{Clock, SystemClock};
pub use command_log::CommandLog;
pub use config::Config;
pub use datagram::{Datagram, DatagramPort};
pub use device::{
    Arm, Arming, CompletionChannel, Device, DoorbellPage, DoorbellReplay, Info, Limits, Probe,
    QpChange, QpState, QpStatus, Transition, path_mtu,
};
pub use error::{Error, Failure};
pub use event::{CqFault, Event, Link, QpFault};
pub use objects::*;

/// The logarithm of the size of the pages that firmware is told about, but for a region's.
const PAGE_SHIFT: u32 = bnxt_dma::PAGE_SIZE.ilog2();
