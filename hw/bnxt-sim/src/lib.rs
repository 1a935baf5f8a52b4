//! A strict software NIC with the card's registers, rings and DMA.
//!
//! A [`Card`] is passive: register writes only queue work, and [`Card::step`] does it. Whatever a
//! real card would not put up with is recorded as a [`Violation`].
//!
//! Internal to bnxt-pmd: this interface may change in any release.

mod card;
mod counters;
mod ethernet;
mod fault;
mod firmware;
mod host;
mod log;
mod model;
mod options;
mod pci;
mod profile;
mod rdma;
mod recovery;
mod recurring;
mod role;
mod server;
mod sleep;
mod sriov;
mod violation;
pub mod wire;

pub use bnxt_hsi::regs::Chip;
pub use card::Card;
pub use counters::Counters;
pub use fault::Fault;
pub use host::{DmaTap, Transfer, Which};
pub use log::{Channel, LoggedCommand};
pub use options::{Options, OptionsError};
pub use rdma::{CqeDamage, RdmaCounters, RdmaFault};
pub use recovery::Recovery;
pub use recurring::RecurringFault;
pub use server::Server;
pub use sriov::PfDriver;
pub use violation::{Violation, ViolationKind};
